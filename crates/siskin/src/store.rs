use std::cell::RefCell;
use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use siskin_model::describe;
use siskin_store::settings::AppSettings;
use siskin_store::{Found, Installed, Location, Part, Progress, Reporter, Stage};

use crate::advice::Internal;
use crate::backends::Checks;
use crate::files::name_of;
use crate::load::Described;
use crate::memory::Memory;
use crate::vision::sight_at;
use crate::{Error, ErrorKind, LoadOptions, Plan, Result, Sight};

/// The folder of installed models.
#[derive(Clone, Debug)]
pub struct Store(pub(crate) siskin_store::Store);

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
    /// The size of its weights, with those of its parts.
    pub bytes: u64,
    /// The optional parts that it has: `drafter` and `vision`.
    pub parts: Vec<&'static str>,
}

/// A model that another program has downloaded. It runs in place, and is never changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FoundModel {
    /// As that program calls it. [`Store::find`] takes it.
    pub name: String,
    /// What to give [`Model::load`](crate::Model::load).
    pub path: PathBuf,
    /// `Hugging Face`, `LM Studio` or `Ollama`.
    pub program: &'static str,
    /// The size of its weights.
    pub bytes: u64,
}

/// What a model can do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Abilities {
    /// Whether it takes images, and has its encoder. It is never [`Sight::Loaded`].
    pub sight: Sight,
    /// Whether it makes embeddings, and no answers.
    pub embeds: bool,
    /// The longest context that it allows.
    pub max_context: usize,
}

impl Abilities {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let location = Location::at(path).map_err(Internal::public)?;
        let checkpoint = location.checkpoint().map_err(Internal::public)?;
        let (spec, _) = describe(&checkpoint).map_err(Internal::public)?;
        Ok(Self {
            sight: sight_at(Some(&location), &spec, &checkpoint),
            embeds: spec.embedder.is_some(),
            max_context: spec.max_context,
        })
    }
}

/// What to do with an unquantized source. Quantized values are always moved as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// 8 bits below 8 billion parameters, and 4 bits from there on. An embedding model of under a
    /// billion keeps its floats.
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
    /// A drafter to add to the model, whether that is installed already or not.
    pub drafter: Option<PartSource>,
    /// The same for its vision encoder, which is never quantized.
    pub vision: Option<PartSource>,
}

/// Where an optional part of a model comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PartSource {
    /// The place that the catalog names, or else the model's own source.
    Usual,
    /// A hub id, a link or a path.
    Given(String),
}

impl PartSource {
    fn given(&self) -> Option<&str> {
        match self {
            Self::Usual => None,
            Self::Given(source) => Some(source),
        }
    }
}

/// How far a pull, or a check of an installed model, has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PullProgress {
    /// What is going on.
    pub stage: PullStage,
    /// Weights checked or fetched so far. Those that an earlier pull fetched count too.
    pub done_bytes: u64,
    /// Weights to check or fetch in all, or 0 while that is not known.
    pub total_bytes: u64,
}

/// What a pull is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PullStage {
    /// Waiting for another pull under the same name to end.
    Waiting,
    /// Checking what is on the disk already.
    Checking,
    /// Fetching weights.
    Fetching,
    /// Pausing before it repeats a request that failed.
    Retrying,
}

/// A file or a tensor that fails its checksum. It displays as its name, and the experts affected.
#[derive(Clone, Debug)]
pub struct Damage(String);

impl fmt::Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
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

    /// The folder that holds it all.
    pub fn home(&self) -> &Path {
        self.0.home()
    }

    /// The installed models by name, with an error in place of any that cannot be read.
    pub fn list(&self) -> Vec<Result<InstalledModel>> {
        self.0.names().iter().map(|name| public(self.0.installed(name))).collect()
    }

    /// The names of the models whose pull has begun and not ended.
    pub fn unfinished(&self) -> Vec<String> {
        self.0.unfinished()
    }

    /// The models in the Hugging Face cache and in Ollama's and LM Studio's folders that Siskin can
    /// run. This reads their headers.
    pub fn found(&self) -> Vec<FoundModel> {
        let public =
            |Found { name, path, program, bytes }| FoundModel { name, path, program, bytes };
        Found::all().into_iter().filter(Found::runs).map(public).collect()
    }

    /// The name by which settings know the model at this path: an installed or a found model's, or
    /// else the whole path.
    pub fn name_at(&self, path: &Path) -> String {
        let real = path.canonicalize().ok();
        let is_here = |other: &Path| real.is_some() && other.canonicalize().ok() == real;
        let is_installed = |name: &String| self.0.folder_of(name).is_ok_and(|it| is_here(&it));
        let own = path.file_name().map(|name| name.to_string_lossy().into_owned());
        let installed = own.into_iter().chain(self.0.names()).find(is_installed);
        let found = || Found::all().into_iter().find(|it| is_here(&it.path)).map(|it| it.name);
        let whole = || std::path::absolute(path).unwrap_or_else(|_| Path::new(".").join(path));
        installed.or_else(found).unwrap_or_else(|| whole().display().to_string())
    }

    /// The path of an installed name, a catalog name, a hub id, a [found](Self::found) model's name
    /// or a path. `None` means that the model has to be pulled first.
    pub fn find(&self, model: &str) -> Result<Option<PathBuf>> {
        self.0.find(model).map_err(Internal::public)
    }

    /// Installs a catalog name, a hub id, a link or a path. The model becomes visible only when
    /// complete, and a pull that failed or was cancelled carries on where it stopped. A model that
    /// is installed already is read whole, and repaired if it is damaged.
    ///
    /// `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_DOWNLOAD_TIMEOUT` are honoured, as are the token of
    /// `hf auth login` and the usual settings of a proxy.
    pub fn pull(
        &self,
        source: &str,
        options: &PullOptions,
        on_progress: impl FnMut(PullProgress) -> ControlFlow<()>,
    ) -> Result<InstalledModel> {
        if let Some(listed) = Self::catalog().iter().find(|it| it.name.eq_ignore_ascii_case(source))
        {
            listed.check_memory(Memory::detect().limit)?;
        }
        let quantize = match options.quantize {
            Quantize::Auto => siskin_store::Quantize::Default,
            Quantize::Four => siskin_store::Quantize::Bits(4),
            Quantize::Eight => siskin_store::Quantize::Bits(8),
            Quantize::None => siskin_store::Quantize::Never,
        };
        let name = options.name.as_deref();
        public(reporting(on_progress, |reporter| {
            let name = self.0.pull(source, name, quantize, reporter)?.name;
            for (part, from) in [(Part::Drafter, &options.drafter), (Part::Vision, &options.vision)]
            {
                from.iter()
                    .try_for_each(|it| self.0.pull_part(&name, part, it.given(), reporter))?;
            }
            self.0.installed(&name)
        }))
    }

    /// Adds the vision encoder to an installed model, as [`PullOptions::vision`] does, but without
    /// reading the rest of the model.
    pub fn pull_vision(
        &self,
        name: &str,
        source: &PartSource,
        on_progress: impl FnMut(PullProgress) -> ControlFlow<()>,
    ) -> Result<()> {
        let pull =
            |reporter: &Reporter| self.0.pull_part(name, Part::Vision, source.given(), reporter);
        reporting(on_progress, pull).map_err(Internal::public)
    }

    /// What the model at this path can do. This reads its headers, and not its tokenizer.
    pub fn abilities(&self, path: &Path) -> Result<Abilities> {
        Abilities::read(path)
    }

    /// Reads an installed model whole, and returns what is damaged. [`Self::pull`] repairs that.
    pub fn verify(
        &self,
        model: &str,
        on_progress: impl FnMut(PullProgress) -> ControlFlow<()>,
    ) -> Result<Vec<Damage>> {
        let damage = reporting(on_progress, |reporter| self.0.verify(model, reporter));
        Ok(damage.map_err(Internal::public)?.into_iter().map(Damage).collect())
    }

    /// Removes an installed model or an unfinished pull, given its name or its hub id. A model's
    /// cached prompts and the app's settings for it go too.
    pub fn remove(&self, model: &str) -> Result<()> {
        // A folder that is a link is served under the name of its target.
        let served = |name: String| Some((name_of(&self.0.folder_of(&name).ok()?), name));
        let before = Vec::from_iter(self.0.names().into_iter().filter_map(served));
        self.0.remove(model).map_err(Internal::public)?;
        for (served, name) in before.iter().filter(|it| self.0.folder_of(&it.1).is_err()) {
            self.remove_prompts_of(served)?;
            AppSettings::remove_model(self.home(), name)
                .map_err(|it| Error::new(ErrorKind::Io, it))?;
        }
        Ok(())
    }

    /// How a model would use its budget. This reads no weights, so a model that has not been
    /// pulled is planned from its headers on the hub.
    pub fn plan(&self, model: &str, options: &LoadOptions) -> Result<Plan> {
        let described = match self.find(model)? {
            Some(path) => {
                Described::for_options(&Location::at(&path).map_err(Internal::public)?, options)
            }
            None if options.vision => {
                let message =
                    format!("{model} has to be installed for a plan with its vision encoder.");
                return Err(Error::new(ErrorKind::NotFound, message).advise(
                    format!("Run `siskin pull {model} --vision`, or leave --vision out."),
                    "Pull it with `PullOptions::vision`, or plan without `LoadOptions::vision`.",
                ));
            }
            None => Described::before_pull(self.0.preview(model).map_err(Internal::public)?),
        };
        described?.on_device(options, Checks::None, |planned| Ok(planned.summary))
    }
}

fn reporting<T>(
    on_progress: impl FnMut(PullProgress) -> ControlFlow<()>,
    work: impl FnOnce(&Reporter) -> T,
) -> T {
    let on_progress = RefCell::new(on_progress);
    work(&Reporter::new(&|Progress { stage, done, total }| {
        let stage = match stage {
            Stage::Waiting => PullStage::Waiting,
            Stage::Checking => PullStage::Checking,
            Stage::Fetching => PullStage::Fetching,
            Stage::Retrying => PullStage::Retrying,
        };
        on_progress.borrow_mut()(PullProgress { stage, done_bytes: done, total_bytes: total })
    }))
}

fn public(installed: siskin_store::Result<Installed>) -> Result<InstalledModel> {
    let Installed { name, folder, source, bytes, parts } = installed.map_err(Internal::public)?;
    let parts = parts.into_iter().map(Part::folder).collect();
    Ok(InstalledModel { name, path: folder, source, bytes, parts })
}
