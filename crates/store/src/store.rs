use std::fs::{self, File, TryLockError};
use std::ops::ControlFlow;
use std::path::PathBuf;

use crate::install::install;
use crate::manifest::{Manifest, WEIGHTS};
use crate::source::{Source, is_name};
use crate::{Error, Progress, Quantize, Result};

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
    pub quantized_bits: Option<usize>,
    pub bytes: u64,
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

    fn folder(&self, name: &str) -> PathBuf {
        self.home.join("models").join(name)
    }

    /// The names of the installed models, in order.
    pub fn names(&self) -> Vec<String> {
        let entries = self.home.join("models").read_dir().into_iter().flatten();
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut names: Vec<_> = names.filter(|name| self.has(name)).collect();
        names.sort();
        names
    }

    fn has(&self, name: &str) -> bool {
        is_name(name) && Manifest::is_in(&self.folder(name))
    }

    pub fn installed(&self, name: &str) -> Result<Installed> {
        let folder = self.folder(name);
        let Manifest { source, quantized_bits, .. } = Manifest::read(&folder)?;
        let bytes = folder.join(WEIGHTS).metadata().map_or(0, |file| file.len());
        Ok(Installed { name: name.into(), folder, source, quantized_bits, bytes })
    }

    /// Finds an installed name, a catalog name, a path or a hub id. `None` means: pull it first.
    pub fn find(&self, model: &str) -> Result<Option<PathBuf>> {
        let name = match self.has(model) {
            true => model.into(),
            false => match Source::parse(model)? {
                Source::Local(_) => return Ok(Some(model.into())),
                hub => {
                    let source = hub.to_string();
                    let from_there =
                        |name: &String| self.installed(name).is_ok_and(|it| it.source == source);
                    let mut names = [hub.default_name()].into_iter().chain(self.names());
                    let Some(name) = names.find(from_there) else { return Ok(None) };
                    name
                }
            },
        };
        Ok(Some(self.folder(&name)))
    }

    /// Installs a model, which becomes visible only once it is complete. Does nothing if the
    /// same is already there.
    pub fn pull(
        &self,
        source: &str,
        name: Option<&str>,
        quantize: Quantize,
        report: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Installed> {
        let source = Source::parse(source)?;
        let name = name.map_or_else(|| source.default_name(), String::from);
        if !is_name(&name) {
            return Err(Error::BadName(name));
        }
        let partial = self.home.join("partial").join(&name);
        let _lock = self.lock(&name)?;
        if self.has(&name) {
            return self.same_as(&name, &source, quantize);
        }

        // What a killed pull left is of no use, and nor is what a failed one leaves.
        let _ = fs::remove_dir_all(&partial);
        let folder = self.folder(&name);
        let outcome = fs::create_dir_all(&partial)
            .and_then(|()| fs::create_dir_all(self.home.join("models")))
            .map_err(Error::writing(&self.home))
            .and_then(|()| install(&source, quantize, &partial, report))
            .and_then(|()| fs::rename(&partial, &folder).map_err(Error::writing(&folder)));
        let _ = fs::remove_dir_all(&partial);
        outcome.and_then(|()| self.installed(&name))
    }

    fn same_as(&self, name: &str, source: &Source, quantize: Quantize) -> Result<Installed> {
        let installed = self.installed(name)?;
        let same_bits = match quantize {
            Quantize::Default => true,
            Quantize::Bits(bits) => installed.quantized_bits == Some(bits),
            Quantize::Never => installed.quantized_bits.is_none(),
        };
        if same_bits && installed.source == source.to_string() {
            return Ok(installed);
        }
        let Installed { name, folder, source, quantized_bits, .. } = installed;
        let bits = quantized_bits.map_or(String::new(), |bits| format!(" at {bits} bits"));
        Err(Error::Taken { name, installed: source + &bits, folder })
    }

    /// The system releases the lock when the process ends, however it ends.
    fn lock(&self, name: &str) -> Result<File> {
        let folder = self.home.join("locks");
        fs::create_dir_all(&folder).map_err(Error::writing(&folder))?;
        let path = folder.join(name);
        let file = File::create(&path).map_err(Error::writing(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => Err(Error::Busy(name.into())),
            Err(TryLockError::Error(error)) => Err(Error::writing(&path)(error)),
        }
    }
}
