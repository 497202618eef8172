//! Downloads, plans, loads and removes models for the app's page, the commands and Ollama's routes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use parking_lot::Mutex;
use serde_json::{Value, json};
use siskin_server::app::{Description, ModelManager, PullState};
use siskin_server::{Need, Refusal};
use siskin_store::Found;
use siskin_store::settings::LoadSettings;
use siskin_text::SamplingDefaults;

use super::descriptions;
use super::directory::resolve;
use super::downloads::Downloads;
use super::listing::{self, Listed};
use super::loader::{Loader, Resident, Selection, Status};
use super::preferences::{Preferences, settings_of};
use super::previews::Previews;
use crate::advice::Internal;
use crate::files::{name_of, reading_bytes};
use crate::{Abilities, Error, ErrorKind, PlanParts, Resources, Result, Store};

/// Reading a model's headers, without building its tokenizer.
const HEADER_BYTES: u64 = 32 << 20;

pub struct Manager {
    pub store: Store,
    loader: Arc<Loader>,
    pub downloads: Arc<Downloads>,
    preferences: Mutex<Preferences>,
    previews: Mutex<Previews>,
    /// The model that the server was started with, if that is not in the store. The page can name
    /// no other path.
    external_path: OnceLock<PathBuf>,
    /// Measured when the models are first listed.
    disk_speed: OnceLock<Option<f64>>,
    /// The model that the server was started with, which alone gets the user's chat template.
    first: OnceLock<String>,
    /// Whether each of the other programs' models runs, by its path and size.
    verdicts: Mutex<HashMap<(PathBuf, u64), bool>>,
    /// Whether each model makes embeddings, by its path and when that was changed.
    embedders: Mutex<HashMap<(PathBuf, SystemTime), bool>>,
}

impl Manager {
    pub fn new(store: Store, loader: &Arc<Loader>, preferences: Preferences) -> Arc<Self> {
        Arc::new(Self {
            downloads: Downloads::new(store.clone(), loader.clone()),
            store,
            loader: loader.clone(),
            preferences: preferences.into(),
            previews: Mutex::default(),
            external_path: OnceLock::new(),
            disk_speed: OnceLock::new(),
            first: OnceLock::new(),
            verdicts: Mutex::default(),
            embedders: Mutex::default(),
        })
    }

    /// Takes the model that the server is started with.
    pub fn adopt(&self, path: &Path) -> Result<Selection> {
        let name = self.first.get_or_init(|| self.store.name_at(path));
        if self.path_of(name).is_err() {
            self.external_path.get_or_init(|| name.into());
        }
        self.select(name, None)
    }

    /// Has this model loaded, or else the last one if that is still there.
    pub fn resume(&self, model: Option<&Path>) {
        let last = self.preferences.lock().last_model();
        let selection =
            model.map(|path| self.adopt(path)).or_else(|| Some(self.select(&last?, None)));
        if let Some(Ok(selection)) = selection {
            self.loader.choose(selection);
        }
    }

    /// The other programs' models that run. One that there is no memory to look at is left for later.
    pub fn found(&self) -> Vec<Found> {
        let (mut all, mut verdicts) = (Found::all(), self.verdicts.lock());
        all.retain(|found| {
            let key = (found.path.clone(), found.bytes);
            let mut memory = self.loader.registry.ledger.reservation();
            if !verdicts.contains_key(&key) && memory.reserve(HEADER_BYTES).is_ok() {
                pollster::block_on(memory.granted());
                verdicts.insert(key.clone(), found.runs());
            }
            verdicts.get(&key) == Some(&true)
        });
        all
    }

    /// Whether a model makes embeddings, and so is none for the page. One that there is no memory to
    /// look at is left for later.
    fn embeds(&self, name: &str) -> bool {
        let Ok(path) = self.path_of(name) else { return false };
        let Ok(changed) = path.metadata().and_then(|it| it.modified()) else { return false };
        let (key, mut known) = ((path, changed), self.embedders.lock());
        let mut memory = self.loader.registry.ledger.reservation();
        if !known.contains_key(&key)
            && memory.reserve(reading_bytes(&key.0).min(HEADER_BYTES)).is_ok()
        {
            pollster::block_on(memory.granted());
            known.insert(key.clone(), Abilities::read(&key.0).is_ok_and(|it| it.embeds));
        }
        known.get(&key) == Some(&true)
    }

    fn details(&self, Resident { model, plan, .. }: Resident) -> Value {
        let SamplingDefaults { temperature, top_k, top_p, min_p, repeat_penalty } =
            model.served.preparer.text.sampling;
        let sampling = json!({
            "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p,
            "repeat_penalty": repeat_penalty,
        });
        let mut usage = model.usage();
        usage.program += self.loader.registry.ledger.balance().reserved;
        let parts = PlanParts::new(&usage, plan.budget_bytes);
        let usage = json!({ "parts": parts, "expert_slots": usage.expert_slots });
        json!({ "plan": plan, "usage": usage, "sampling": sampling, "activity": model.activity() })
    }

    /// Replaces the catalog's estimate of the least memory where the page shows a plan's too. To
    /// read every model for that would take seconds.
    fn refine_least(&self, model: &mut Listed, budget: u64) {
        let is_short = model.least_memory_bytes > Some(budget);
        let plan_for = |selection: &Selection| {
            self.previews.lock().limits(&self.loader, selection).map(|it| it.least_load_bytes)
        };
        let least = match self.loader.status() {
            Status::Ready(it) if it.selection.name == model.name => Some(it.plan.least_load_bytes),
            Status::Failed(it, _) if it.name == model.name => plan_for(&it),
            Status::Idle | Status::Failed(..) if is_short => {
                self.select(&model.name, None).ok().as_ref().and_then(plan_for)
            }
            _ => None,
        };
        (model.is_least_exact, model.least_memory_bytes) =
            (least.is_some(), least.or(model.least_memory_bytes));
    }

    /// With `loads`, it is loaded once it is whole, unless another is.
    fn pull(self: &Arc<Self>, name: String, source: String, loads: bool) {
        let app = self.clone();
        self.downloads.start(name, source, false, move |installed| {
            app.previews.lock().forget();
            if loads
                && !app.embeds(installed)
                && let Status::Idle | Status::Failed(..) = app.loader.status()
                && let Ok(selection) = app.select(installed, None)
            {
                app.loader.choose(selection);
            }
        });
    }

    /// Returns the name that a source is installed under, and whether it is there already.
    fn begin_download(
        self: Arc<Self>,
        model: String,
        loads: bool,
    ) -> Result<(String, bool), Refusal> {
        let mut listed = Store::catalog().into_iter().map(|entry| entry.name);
        let model =
            listed.find(|name| name.eq_ignore_ascii_case(&model)).map_or(model, String::from);
        // A pull that has yet to write anything is known only here.
        let source = self.downloads.all().remove(&model).map_or(model, |it| it.source);
        let name = self.store.0.name_for_download(&source).map_err(|it| refusal(it.public()))?;
        if let Ok(Some(folder)) = self.store.0.find_own(&source) {
            return Ok((self.store.name_at(&folder), true));
        }
        self.pull(name.clone(), source, loads);
        Ok((name, false))
    }

    /// Only once it has loaded, so that one that crashes is not tried at every start.
    pub fn remember(&self, loaded: &Selection) {
        if !self.embeds(&loaded.name) {
            self.preferences.lock().remember(Some(&loaded.name));
        }
    }

    pub fn select(&self, name: &str, choice: Option<LoadSettings>) -> Result<Selection> {
        let path = self.path_of(name)?;
        let preferences = self.preferences.lock();
        let insists_on_context = choice.is_some() || preferences.has_context_flag();
        let (mut options, keep_alive) = preferences.options(name, choice)?;
        options.chat_template.take_if(|_| self.first.get().is_none_or(|first| first != name));
        let served_name =
            if self.external_path.get() == Some(&path) { name_of(&path) } else { name.into() };
        Ok(Selection {
            name: name.into(),
            served_name,
            path,
            options,
            keep_alive,
            insists_on_context,
        })
    }

    fn path_of(&self, name: &str) -> Result<PathBuf> {
        if let Some(path) =
            self.external_path.get().filter(|path| path.display().to_string() == name)
        {
            return Ok(path.clone());
        }
        let found = || Found::all().into_iter().find(|it| it.name == name).map(|it| it.path);
        self.installed(name).or_else(|error| found().ok_or(error))
    }

    fn installed(&self, name: &str) -> Result<PathBuf> {
        self.store.0.folder_of(name).map_err(Internal::public)
    }
}

impl ModelManager for Manager {
    fn home(&self) -> PathBuf {
        self.store.home().into()
    }

    fn status(&self) -> Value {
        match self.loader.status() {
            Status::Idle => json!({ "phase": "idle" }),
            Status::Loading(it) => json!({ "phase": "loading", "model": it.name }),
            Status::Failed(it, error) => {
                let is_damaged = error.kind() == ErrorKind::Damaged;
                json!({ "phase": "failed", "model": it.name, "error": error.command_message(), "is_damaged": is_damaged })
            }
            Status::Ready(it) => {
                let name = it.selection.name.clone();
                json!({ "phase": "ready", "model": name, "loaded": self.details(*it) })
            }
        }
    }

    fn list(&self) -> Value {
        let memory = self.loader.memory();
        let preferences = self.preferences.lock();
        let settings = preferences.settings(None);
        let budget = settings.as_ref().ok().and_then(|it| it.memory).unwrap_or(memory.spare);
        let problem =
            preferences.problem().or(settings.err().map(|it| it.command_message().into()));
        drop(preferences);
        let resources = Resources {
            memory_bytes: budget,
            free_disk_bytes: self.store.0.free_bytes(),
            disk_bytes_per_second: *self.disk_speed.get_or_init(|| self.store.0.read_speed()),
        };
        let mut models = listing::all(&self.store, &self.downloads, &resources);
        models.extend(self.found().into_iter().map(|Found { name, program, bytes, .. }| Listed {
            name,
            bytes: Some(bytes),
            is_file: true,
            program: Some(program),
            ..Listed::default()
        }));
        if let Some(path) = self.external_path.get() {
            let name = path.display().to_string();
            models.push(Listed { name, is_file: true, ..Listed::default() });
        }
        for model in &mut models {
            model.embeds |= (model.is_file || model.bytes.is_some()) && self.embeds(&model.name);
            self.refine_least(model, budget);
        }
        json!({
            "models": models,
            "memory_bytes": memory.limit,
            "budget_bytes": budget,
            "free_disk_bytes": resources.free_disk_bytes,
            "home": self.store.home().display().to_string(),
            "settings_error": problem,
        })
    }

    fn download(self: Arc<Self>, source: String) -> Result<String, Refusal> {
        match self.begin_download(source.clone(), true)? {
            (name, false) => Ok(name),
            (name, true) => {
                Err(Refusal::bad_request(format!("`{source}` is installed already, as `{name}`.")))
            }
        }
    }

    fn add_vision(self: Arc<Self>, name: String) -> Result<(), Refusal> {
        self.installed(&name).map_err(refusal)?;
        let app = self.clone();
        self.downloads.start(name.clone(), name, true, move |installed| {
            app.previews.lock().forget();
            app.loader.add_vision(installed);
        });
        Ok(())
    }

    fn repair(self: Arc<Self>, name: String) -> Result<(), Refusal> {
        self.installed(&name).map_err(refusal)?;
        self.loader.dismiss(&name);
        self.loader.unload(&name);
        self.pull(name.clone(), name, true);
        Ok(())
    }

    fn pause(&self, name: &str) {
        self.downloads.pause(name);
    }

    fn remove(&self, name: &str) -> Result<(), Refusal> {
        let was_begun = self.downloads.forget(name);
        if !was_begun && !self.store.unfinished().iter().any(|it| it == name) {
            self.installed(name).map_err(refusal)?;
        }
        self.loader.dismiss(name);
        self.loader.unload(name);
        self.previews.lock().forget();
        self.preferences.lock().forget(name);
        match self.store.remove(name) {
            Err(error) if was_begun && error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.map_err(refusal),
        }
    }

    fn plan(&self, name: &str, choice: Option<LoadSettings>) -> Result<Value, Refusal> {
        let selection = self.select(name, choice).map_err(refusal)?;
        let mut previews = self.previews.lock();
        let plan = previews.plan(&self.loader, &selection);
        let max_context = match &plan {
            Ok(plan) => plan["max_context"].clone(),
            Err(_) => json!(previews.limits(&self.loader, &selection).map(|it| it.max_context)),
        };
        let error = plan.as_ref().err().map(Error::command_message).map(String::from);
        Ok(json!({
            "choice": settings_of(&selection.options),
            "plan": plan.ok(),
            "error": error,
            "max_context": max_context,
        }))
    }

    fn load(&self, name: &str, choice: Option<LoadSettings>) -> Result<(), Refusal> {
        let selection = self.select(name, choice.clone()).map_err(refusal)?;
        if self.embeds(name) {
            return Err(Refusal::bad_request(format!(
                "{name} makes embeddings, and cannot chat. It is loaded when a program asks for it."
            )));
        }
        // A repair that was paused, or failed.
        self.downloads.forget(name);
        if let Some(choice) = choice {
            self.preferences.lock().choose(name, choice);
        }
        self.loader.choose(selection);
        Ok(())
    }

    fn unload(&self) {
        match self.loader.status() {
            Status::Idle => {
                self.loader.default().iter().for_each(|it| self.loader.dismiss(&it.name))
            }
            Status::Loading(it) | Status::Failed(it, _) => self.loader.dismiss(&it.name),
            Status::Ready(it) => self.loader.dismiss(&it.selection.name),
        }
        self.preferences.lock().remember(None);
    }

    fn clear_prompts(&self) -> Result<(), String> {
        self.loader.clear_prompts().map_err(|error| error.command_message().into())
    }

    fn stop(&self, name: &str) -> Result<Vec<String>, Refusal> {
        let mut models =
            Vec::from_iter(self.loader.residents().into_iter().map(|it| it.0.selection));
        if !name.is_empty() {
            let own = resolve(&self.loader, Some(&self.store), name, None).map(|it| it.own).ok();
            models.retain(|it| it.name == name || Some(&it.name) == own.as_ref());
        }
        models.iter().for_each(|it| self.loader.unload(&it.name));
        Ok(models.into_iter().map(|it| it.served_name).collect())
    }

    fn shut_down(&self) {
        self.loader.shut_down();
    }

    fn install(self: Arc<Self>, source: String) -> Result<String, Refusal> {
        match self.store.0.look_up(&source) {
            // A client may pull whatever it is about to use, and that may be Ollama's own.
            Ok((name, _)) if self.installed(&name).is_ok() || !source.contains('/') => Ok(name),
            _ => Ok(self.begin_download(source.trim_end_matches(":latest").into(), false)?.0),
        }
    }

    fn pull_state(&self, name: &str) -> PullState {
        match self.downloads.all().get(name) {
            Some(download) => download.state(),
            None => self
                .path_of(name)
                .map_or_else(|it| PullState::Failed(refusal(it)), |_| PullState::Done),
        }
    }

    fn uninstall(&self, name: &str) -> Result<(), Refusal> {
        self.remove(&self.store.0.look_up(name).map_err(|it| refusal(it.public()))?.0)
    }

    fn describe(&self, name: &str) -> Result<Description, Refusal> {
        let name = resolve(&self.loader, Some(&self.store), name, Some(Need::Text))?.own;
        let selection = self.select(&name, None).map_err(refusal)?;
        descriptions::describe(&self.loader, &mut self.previews.lock(), &selection).map_err(refusal)
    }
}

fn refusal(error: Error) -> Refusal {
    match error.kind() {
        ErrorKind::NotFound => Refusal::not_found(error.command_message()),
        ErrorKind::Io => Refusal::internal(error.command_message()),
        _ => Refusal::bad_request(error.command_message()),
    }
}
