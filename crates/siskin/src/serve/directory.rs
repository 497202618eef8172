//! The models that a request can name: the default, the installed ones, and other programs'.

use std::path::Path;
use std::sync::Arc;

use siskin_runtime::Unavailable;
use siskin_server::{ModelEntry, Models, Need, PendingLease, Refusal, Residency, Wanted};

use super::loader::Loader;
use super::manager::Manager;
use crate::advice::Internal;
use crate::working::IDLE_BYTES;

pub struct Directory {
    pub loader: Arc<Loader>,
    /// Without one, there is only the default.
    pub manager: Option<Arc<Manager>>,
}

/// The name by which the loader knows a model, and the one by which clients do.
pub struct Names {
    pub own: String,
    pub served: String,
}

/// Finds the model that has this name. Only for a request, which has a need, does the default take
/// any other.
pub fn resolve(
    loader: &Loader,
    store: Option<&crate::Store>,
    text: &str,
    need: Option<Need>,
) -> Result<Names, Refusal> {
    let fallback =
        if text.is_empty() { loader.unnamed(need.unwrap_or_default()) } else { loader.default() };
    let fallback = fallback.map(|it| Names { own: it.name, served: it.served_name });
    let bare = text.strip_suffix(":latest");
    let is_named = |it: &Names| text.is_empty() || text == it.served || text == it.own;
    let found =
        store.filter(|_| !fallback.as_ref().is_some_and(is_named)).map(|it| it.0.look_up(text));
    match (found, fallback) {
        (Some(Ok((name, _))), _) => Ok(Names { own: name.clone(), served: name }),
        (None, Some(fallback)) => Ok(fallback),
        (_, Some(fallback)) if bare == Some(&fallback.served) => Ok(fallback),
        (Some(Err(siskin_store::Error::NotInstalled { .. })), Some(fallback)) if need.is_some() => {
            Ok(fallback)
        }
        (Some(Err(error)), _) if !text.is_empty() => {
            Err(Refusal::no_such_model(error.public().command_message()))
        }
        _ => Err(Refusal::invalid(
            "model",
            "is missing, and no model is loaded for this route. Name one of those that /v1/models lists.",
        )),
    }
}

impl Directory {
    fn names(&self, text: &str, need: Option<Need>) -> Result<Names, Refusal> {
        resolve(&self.loader, self.manager.as_ref().map(|it| &it.store), text, need)
    }
}

impl Models for Directory {
    fn lease(&self, wanted: &Wanted) -> Result<PendingLease, Refusal> {
        let (name, default) =
            (self.names(&wanted.name, Some(wanted.need))?.own, self.loader.default());
        self.loader.lease(&name, wanted, || {
            let Some(manager) = &self.manager else { return default.ok_or_else(Refusal::stopping) };
            manager
                .select(&name, None)
                .map_err(|error| Refusal::unavailable(error.command_message()))
        })
    }

    fn retire(&self, name: &str) -> Result<(), Refusal> {
        self.names(name, None).map(|names| self.loader.retire(&names.own))
    }

    fn list(&self) -> Vec<ModelEntry> {
        let (default, mut all) = (self.loader.default(), Vec::new());
        all.extend(default.iter().map(|it| entry(&it.served_name, &it.path, None)));
        let residents = self.loader.residents();
        all.extend(
            residents
                .iter()
                .map(|(it, _)| entry(&it.selection.served_name, &it.selection.path, None)),
        );
        if let Some(manager) = &self.manager {
            let store = &manager.store.0;
            all.extend(
                store
                    .names()
                    .iter()
                    .filter_map(|it| Some(entry(it, &store.folder_of(it).ok()?, None))),
            );
            all.extend(manager.found().iter().map(|it| entry(&it.name, &it.path, Some(it.bytes))));
        }
        let is_other =
            |it: &ModelEntry| default.as_ref().is_none_or(|first| first.served_name != it.name);
        all.sort_by_key(|it| (is_other(it), it.name.clone()));
        all.dedup_by(|later, first| later.name == first.name);
        for (resident, time_left) in residents {
            let plan = &resident.plan;
            let residency = Residency {
                family: plan.family.clone(),
                device: plan.device.clone(),
                context: plan.context,
                memory_bytes: resident.model.usage().total().saturating_sub(IDLE_BYTES),
                gpu_bytes: plan
                    .gpu
                    .as_ref()
                    .map_or(0, |it| it.budget_bytes - it.parts.unused_bytes),
                is_busy: resident.model.unused_for().is_none(),
                seconds_left: time_left.map(|it| it.as_secs()),
            };
            let entry = all.iter_mut().find(|it| it.name == resident.selection.served_name);
            entry.expect("it was listed").loaded = Some(residency);
        }
        all
    }

    fn resolve(&self, name: &str) -> Result<String, Refusal> {
        self.names(name, Some(Need::Text)).map(|names| names.served)
    }

    fn check_health(&self) -> Result<(), Unavailable> {
        self.loader.check_health()
    }
}

fn entry(name: &str, path: &Path, bytes: Option<u64>) -> ModelEntry {
    let metadata = path.metadata().ok();
    let size = || match path.read_dir() {
        Ok(files) => {
            files.flatten().filter_map(|it| it.path().metadata().ok()).map(|it| it.len()).sum()
        }
        Err(_) => metadata.as_ref().map_or(0, |file| file.len()),
    };
    let modified = metadata.as_ref().and_then(|it| it.modified().ok()?.try_into().ok());
    ModelEntry {
        name: name.into(),
        path: path.canonicalize().unwrap_or_else(|_| path.into()).display().to_string(),
        bytes: bytes.unwrap_or_else(size),
        modified: modified.unwrap_or_default(),
        loaded: None,
    }
}
