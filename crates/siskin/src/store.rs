use std::ops::ControlFlow;
use std::path::PathBuf;

use siskin_store::{CATALOG, Installed, Location, Progress};

use crate::error::Internal;
use crate::load::Described;
use crate::{LoadOptions, Plan, Result};

/// The folder of installed models.
#[derive(Clone, Debug)]
pub struct Store(siskin_store::Store);

/// A model in a [`Store`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InstalledModel {
    /// Its name.
    pub name: String,
    /// What to give [`Model::load`](crate::Model::load).
    pub path: PathBuf,
    /// The hub id or path that it came from.
    pub source: String,
    /// The size of its weights.
    pub bytes: u64,
}

/// A model that can be pulled by a short name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CatalogModel {
    /// The short name.
    pub name: &'static str,
    /// Its hub id.
    pub source: &'static str,
    /// What it is, in a line.
    pub summary: &'static str,
}

/// What to do with an unquantized source. Quantized values are always moved as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// 8 bits below 8 billion parameters, and 4 bits from there on.
    #[default]
    Auto,
    /// Round to 4 bits.
    Four,
    /// Round to 8 bits.
    Eight,
    /// Keep the source's floats.
    None,
}

/// How to install a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PullOptions {
    /// By default the catalog name, or one made from the source.
    pub name: Option<String>,
    /// Whether to quantize.
    pub quantize: Quantize,
}

/// How far a pull has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PullProgress {
    /// Weights fetched so far.
    pub done_bytes: u64,
    /// Weights to fetch in all.
    pub total_bytes: u64,
}

impl Store {
    /// The store at `SISKIN_HOME`, or in the user's data folder.
    pub fn open() -> Result<Self> {
        siskin_store::Store::from_environment().map(Self).map_err(Internal::public)
    }

    /// The store in this folder, which the first pull creates.
    pub fn at(home: impl Into<PathBuf>) -> Self {
        Self(siskin_store::Store::at(home.into()))
    }

    /// The models that have short names.
    pub fn catalog() -> Vec<CatalogModel> {
        let entries = CATALOG.iter();
        entries
            .map(|it| CatalogModel { name: it.name, source: it.repository, summary: it.summary })
            .collect()
    }

    /// The installed models by name, with an error in place of any that cannot be read.
    pub fn list(&self) -> Vec<Result<InstalledModel>> {
        self.0.names().iter().map(|name| public(self.0.installed(name))).collect()
    }

    /// The path of an installed name, a catalog name, a hub id or a path. `None` means that the
    /// model has to be pulled first.
    pub fn find(&self, model: &str) -> Result<Option<PathBuf>> {
        self.0.find(model).map_err(Internal::public)
    }

    /// Installs a catalog name, a hub id or a path, unless it is installed already. The model
    /// becomes visible only when complete. `HF_ENDPOINT` and `HF_TOKEN` are honoured.
    pub fn pull(
        &self,
        source: &str,
        options: &PullOptions,
        mut on_progress: impl FnMut(PullProgress) -> ControlFlow<()>,
    ) -> Result<InstalledModel> {
        let quantize = match options.quantize {
            Quantize::Auto => siskin_store::Quantize::Default,
            Quantize::Four => siskin_store::Quantize::Bits(4),
            Quantize::Eight => siskin_store::Quantize::Bits(8),
            Quantize::None => siskin_store::Quantize::Never,
        };
        let mut report = |Progress { done, total }| {
            on_progress(PullProgress { done_bytes: done, total_bytes: total })
        };
        public(self.0.pull(source, options.name.as_deref(), quantize, &mut report))
    }

    /// How a model would use its budget. This reads no weights, so a model that has not been
    /// pulled is planned from its headers on the hub.
    pub fn plan(&self, model: &str, options: &LoadOptions) -> Result<Plan> {
        let read = |path: PathBuf| {
            let location = Location::at(&path)?;
            location.checkpoint().map(|checkpoint| (Box::new(location.folder) as _, checkpoint))
        };
        let found = self.find(model)?.map_or_else(|| siskin_store::preview(model), read);
        let (folder, checkpoint) = found.map_err(Internal::public)?;
        Described::new(&*folder, checkpoint)?.on_device(options, |planned| Ok(planned.summary))
    }
}

fn public(installed: siskin_store::Result<Installed>) -> Result<InstalledModel> {
    let Installed { name, folder, source, bytes, .. } = installed.map_err(Internal::public)?;
    Ok(InstalledModel { name, path: folder, source, bytes })
}
