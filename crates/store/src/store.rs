use std::fs::{self, File, TryLockError};
use std::io::ErrorKind::PermissionDenied;
use std::path::{Path, PathBuf};

use crate::contents::Contents;
use crate::install::{install, repair};
use crate::journal::{JOURNAL, Journal};
use crate::manifest::{Manifest, Provenance};
use crate::names::{is_name, is_portable_name};
use crate::output::{free_bytes, read_speed, remove};
use crate::parts::{Part, installed_parts, repair_part};
use crate::progress::TICK;
use crate::similar::similar;
use crate::source::Source;
use crate::verify::verify;
use crate::{CATALOG, Error, Found, Preview, Progress, Quantize, Reporter, Result, Stage};

const MODELS: &str = "models";
const PARTIAL: &str = "partial";
const LOCKS: &str = "locks";

/// The folder that holds installed models.
#[derive(Clone, Debug)]
pub struct Store {
    home: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Installed {
    pub name: String,
    pub folder: PathBuf,
    pub source: String,
    /// Of its weights and its parts'.
    pub bytes: u64,
    pub parts: Vec<Part>,
}

impl Store {
    pub fn at(home: PathBuf) -> Self {
        Self { home }
    }

    /// The store at `SISKIN_HOME`, or in the user's data folder.
    pub fn from_environment() -> Result<Self> {
        let chosen =
            std::env::var_os("SISKIN_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
        let home = chosen.or_else(|| Some(dirs::data_local_dir()?.join("siskin")));
        home.map(Self::at).ok_or(Error::NoHome)
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    /// What its disk has left, if that can be told.
    pub fn free_bytes(&self) -> Option<u64> {
        free_bytes(&self.home)
    }

    /// Measures the bytes a second that its disk reads, if that can be done.
    pub fn read_speed(&self) -> Option<f64> {
        read_speed(&self.home)
    }

    fn path(&self, area: &str, name: &str) -> PathBuf {
        self.home.join(area).join(name)
    }

    fn has(&self, area: &str, name: &str) -> bool {
        is_name(name) && self.path(area, name).is_dir()
    }

    fn names_in(&self, area: &str) -> Vec<String> {
        let entries = self.home.join(area).read_dir().into_iter().flatten();
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut names: Vec<_> = names.filter(|name| self.has(area, name)).collect();
        names.sort();
        names
    }

    /// The names of the installed models, in order.
    pub fn names(&self) -> Vec<String> {
        self.names_in(MODELS)
    }

    /// The names of the models whose pull has begun and not ended, in order.
    pub fn unfinished(&self) -> Vec<String> {
        self.names_in(PARTIAL)
    }

    /// How far an unfinished pull has come, if that is known.
    pub fn progress_of(&self, name: &str) -> Progress {
        let [done, total] = Journal::progress(&self.path(PARTIAL, name)).unwrap_or_default();
        Progress { done, total, stage: Stage::Fetching }
    }

    /// Takes nothing but an installed model's name.
    pub fn folder_of(&self, name: &str) -> Result<PathBuf> {
        self.has(MODELS, name)
            .then(|| self.path(MODELS, name))
            .ok_or_else(|| self.not_installed(name))
    }

    pub fn installed(&self, name: &str) -> Result<Installed> {
        let folder = self.path(MODELS, name);
        let Manifest { provenance, weight_bytes, .. } = Manifest::read(&folder)?;
        let parts = Vec::from_iter(installed_parts(&folder));
        let manifests = parts.iter().flat_map(|part| Manifest::read(&folder.join(part.folder())));
        let bytes = manifests.map(|it| it.weight_bytes).fold(weight_bytes, u64::saturating_add);
        Ok(Installed { name: name.into(), folder, source: provenance.source, bytes, parts })
    }

    /// Where the model of this name came from, or is coming from.
    fn provenance(&self, area: &str, name: &str) -> Option<Provenance> {
        let folder = self.has(area, name).then(|| self.path(area, name))?;
        match area {
            MODELS => Manifest::read(&folder).ok().map(|manifest| manifest.provenance),
            _ => Journal::opening(&folder).map(|opening| opening.provenance),
        }
    }

    /// The name of a model that came from this source, by preference the default one.
    fn name_of(&self, area: &str, source: &Source) -> Option<String> {
        let mut names = [source.default_name()].into_iter().chain(self.names_in(area));
        names.find(|name| self.provenance(area, name).is_some_and(|from| source.matches(&from)))
    }

    fn parse(&self, text: &str) -> Result<Source> {
        Source::parse(text).map_err(|error| match error {
            Error::Unknown { name, .. } => {
                let listed = CATALOG.iter().map(|entry| entry.name.into());
                let similar = similar(&name, self.names().into_iter().chain(listed));
                Error::Unknown { name, similar }
            }
            other => other,
        })
    }

    fn not_installed(&self, name: &str) -> Error {
        let others = [self.names(), self.unfinished()].concat().into_iter().filter(|it| it != name);
        Error::NotInstalled { name: name.into(), similar: similar(name, others) }
    }

    /// The name that a pull would install under, for a source that is no path.
    pub fn name_for_download(&self, source: &str) -> Result<String> {
        match self.resolve(source, None) {
            Ok((Source::Hub { .. }, name)) => Ok(name),
            // Whoever asks need not be allowed to learn which paths exist.
            Ok(_) | Err(Error::NoSuchPath(_) | Error::Unknown { .. } | Error::BadName(_)) => {
                Err(Error::NotRemote(source.into()))
            }
            Err(error) => Err(error),
        }
    }

    /// The name and the path of the model that a request names. It is installed or
    /// [found](Found), and never a path. Case does not count, nor does Ollama's `:latest`.
    pub fn look_up(&self, text: &str) -> Result<(String, PathBuf)> {
        let installed = |name: &str| {
            let name = match self.has(MODELS, name) {
                true => name.into(),
                false => self.names().into_iter().find(|it| it.eq_ignore_ascii_case(name))?,
            };
            Some((name.clone(), self.path(MODELS, &name)))
        };
        let found = |name: &str| Found::named(name).map(|it| (it.name, it.path));
        let bare = text.strip_suffix(":latest").unwrap_or(text);
        let by_source = || installed(&Source::remote(bare).ok()?.default_name());
        let listed = CATALOG.iter().find(|entry| entry.name.eq_ignore_ascii_case(bare));
        // Ollama's `qwen3:latest` is another model than the catalog's `qwen3`. Its embedding
        // model is the same.
        let elsewhere =
            || found(text).filter(|_| listed.is_none_or(|it| it.embeds) || bare != text);
        let model = match bare == text {
            true => installed(text).or_else(by_source).or_else(elsewhere),
            false => elsewhere().or_else(|| installed(bare)).or_else(by_source),
        };
        model.ok_or_else(|| match listed {
            Some(entry) => Error::NotPulled(entry.name.into()),
            None => self.not_installed(bare),
        })
    }

    /// Finds what [`Self::find_own`] does, or else a model that another program has downloaded.
    pub fn find(&self, model: &str) -> Result<Option<PathBuf>> {
        let own = self.find_own(model);
        if matches!(own, Ok(Some(_))) || CATALOG.iter().any(|entry| entry.name == model) {
            return own;
        }
        // What the hub could give is pulled if its copy here is not whole.
        let is_usable = |found: &Found| own.is_err() || found.runs();
        match self.look_up(model) {
            Ok((name, path)) if self.has(MODELS, &name) && model.ends_with(":latest") => {
                Ok(Some(path))
            }
            _ => Found::named(model).filter(is_usable).map_or(own, |found| Ok(Some(found.path))),
        }
    }

    /// Finds an installed name, a catalog name, a path or a hub id. `None` means: pull it first.
    pub fn find_own(&self, model: &str) -> Result<Option<PathBuf>> {
        if self.has(MODELS, model) {
            return Ok(Some(self.path(MODELS, model)));
        }
        Ok(match self.parse(model) {
            Ok(Source::Local(_)) => Some(model.into()),
            Ok(hub) => self.name_of(MODELS, &hub).map(|name| self.path(MODELS, &name)),
            Err(_) if self.provenance(PARTIAL, model).is_some() => None,
            Err(error) => return Err(error),
        })
    }

    /// Installs a model, which becomes visible only once it is complete. Carries on from an
    /// earlier pull of the same, and repairs the same if it is already there.
    pub fn pull(
        &self,
        source: &str,
        name: Option<&str>,
        quantize: Quantize,
        reporter: &Reporter,
    ) -> Result<Installed> {
        let (source, name) = self.resolve(source, name)?;
        let _lock = self.await_lock(&name, reporter)?;
        let folder = self.path(MODELS, &name);
        let outcome = if self.has(MODELS, &name) {
            let manifest = Manifest::read(&folder)?;
            check_same(&name, &manifest.provenance, true, &source, quantize)?;
            repair(&folder, &manifest, &Contents::Model, reporter).and_then(|()| {
                installed_parts(&folder).try_for_each(|part| repair_part(&folder, part, reporter))
            })
        } else {
            let (partial, begun) = (self.path(PARTIAL, &name), self.provenance(PARTIAL, &name));
            begun
                .iter()
                .try_for_each(|begun| check_same(&name, begun, false, &source, quantize))?;
            install(&source, &Contents::Model, quantize, begun.as_ref(), &partial, reporter)
                .and_then(|()| relocate(&partial, &folder).map_err(Error::writing(&folder)))
        };
        outcome.map_err(|error| reporter.explain(error))?;
        // Only now, so that a pull that is killed at the very end loses nothing.
        let _ = fs::remove_file(folder.join(JOURNAL));
        self.installed(&name)
    }

    /// What a default pull would install.
    pub fn preview(&self, source: &str) -> Result<Preview> {
        Preview::of(&self.resolve(source, None)?.0)
    }

    /// What to pull, and under which name. A model's name stands for its source.
    fn resolve(&self, text: &str, name: Option<&str>) -> Result<(Source, String)> {
        let parsed = self.parse(text);
        if name.is_none() && !matches!(parsed, Ok(Source::Local(_))) {
            let known = match self.has(MODELS, text) {
                true => Some(Manifest::read(&self.path(MODELS, text))?.provenance),
                false => self.provenance(PARTIAL, text).filter(|_| parsed.is_err()),
            };
            if let Some(known) = known {
                return Ok((Source::named(&known), text.into()));
            }
        }
        let source = parsed?;
        match name.map_or_else(|| source.default_name(), String::from) {
            name if is_portable_name(&name) => Ok((source, name)),
            name => Err(Error::BadName(name)),
        }
    }

    /// Reads a whole install, and names each file and tensor that is damaged.
    pub fn verify(&self, model: &str, reporter: &Reporter) -> Result<Vec<String>> {
        let is_installed = |folder: &PathBuf| self.has(MODELS, model) || Manifest::is_in(folder);
        let folder = self.find_own(model)?.filter(is_installed);
        let folder = folder.ok_or_else(|| self.not_installed(model))?;
        let damage_in = |folder: &Path| verify(folder, &Manifest::read(folder)?, reporter);
        let mut damage = damage_in(&folder)?.1;
        for part in installed_parts(&folder).map(Part::folder) {
            damage
                .extend(damage_in(&folder.join(part))?.1.iter().map(|it| format!("{part}: {it}")));
        }
        Ok(damage)
    }

    /// Removes a model or an unfinished pull, by its name or its hub id.
    pub fn remove(&self, model: &str) -> Result<()> {
        let areas = [MODELS, PARTIAL];
        let by_source = || {
            let source = Source::parse(model).ok().filter(|it| matches!(it, Source::Hub { .. }))?;
            areas.iter().find_map(|area| self.name_of(area, &source))
        };
        let by_name = areas.iter().any(|area| self.has(area, model)).then(|| model.into());
        let name = by_name.or_else(by_source).ok_or_else(|| self.not_installed(model))?;

        let _lock = self.lock(&name)?;
        let [folder, partial] = areas.map(|area| self.path(area, &name));
        remove(&partial)?;
        if self.has(MODELS, &name) {
            // Out of sight first, so that a removal that is cut short leaves no half of a model.
            relocate(&folder, &partial).map_err(|source| Error::Remove { path: folder, source })?;
            remove(&partial)?;
        }
        Ok(())
    }

    pub(crate) fn await_lock(&self, name: &str, reporter: &Reporter) -> Result<File> {
        loop {
            match self.lock(name) {
                Err(Error::Busy(_)) => reporter.pause(Stage::Waiting, TICK)?,
                lock => return lock,
            }
        }
    }

    /// The system releases the lock when the process ends, however it ends.
    fn lock(&self, name: &str) -> Result<File> {
        let (folder, path) = (self.home.join(LOCKS), self.path(LOCKS, name));
        fs::create_dir_all(&folder).map_err(Error::writing(&folder))?;
        let file = File::create(&path).map_err(Error::writing(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => Err(Error::Busy(name.into())),
            Err(TryLockError::Error(error)) => Err(Error::writing(&path)(error)),
        }
    }
}

/// Refuses a pull under a name that something else has.
pub(crate) fn check_same(
    name: &str,
    there: &Provenance,
    whole: bool,
    source: &Source,
    quantize: Quantize,
) -> Result<()> {
    let same_bits = [Quantize::Default, Quantize::recorded(there)].contains(&quantize);
    if same_bits && source.matches(there) {
        return Ok(());
    }
    let bits = there.quantized_bits.map_or(String::new(), |bits| format!(" at {bits} bits"));
    Err(Error::Taken { name: name.into(), from: format!("{}{bits}", there.source), whole })
}

pub(crate) fn relocate(from: &Path, to: &Path) -> std::io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Windows moves no folder in which a file is open, and a virus scanner opens each new one.
    let retries = if cfg!(windows) { 100 } else { 0 };
    for _ in 0..retries {
        match fs::rename(from, to) {
            Err(error) if error.kind() == PermissionDenied => std::thread::sleep(TICK),
            outcome => return outcome,
        }
    }
    fs::rename(from, to)
}
