use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use siskin_engine::{InputSpan, Phase, Runner};
use siskin_model::Spec;
use siskin_runtime::{
    CacheGuard, PrefixCache, Preparer, PromptLookup, Scheduler, Speculator, Task,
};
use siskin_store::Location;

use crate::advice::Internal;
use crate::backends::Checks;
use crate::files::ModelFiles;
use crate::load::{Described, Needs};
use crate::memory;
use crate::task::ModelTask;
use crate::working::Overhead;
use crate::{Draft, LoadOptions, Plan, Result};

/// A loaded model. It remembers its last prompt and answer, so that a conversation that
/// continues them prefills only what is new.
pub struct Model {
    pub(crate) scheduler: Scheduler<ModelTask>,
    pub(crate) spec: Arc<Spec>,
    /// A model without a tokenizer can still score ids.
    pub(crate) preparer: Result<Preparer>,
    pub(crate) load_time: Duration,
    pub(crate) files: ModelFiles,
    pub(crate) plan: Plan,
}

/// A model in memory, with a scheduler for any kind of task.
pub(crate) struct Loaded<T> {
    pub scheduler: Scheduler<T>,
    pub preparer: Result<Preparer>,
    pub files: ModelFiles,
    pub plan: Plan,
    /// What it takes to plan the model again.
    pub described: Described,
}

impl<T: Task> Loaded<T> {
    /// `admit` sees each plan before anything large is allocated for it.
    pub fn open(
        path: &Path,
        options: &LoadOptions,
        overhead: Overhead,
        admit: &dyn Fn(Needs) -> Result<()>,
    ) -> Result<Self> {
        let pressure = options.memory.is_none().then(memory::pressure);
        let location = Location::at(path).map_err(Internal::public)?;
        let files = ModelFiles::at(&location)?;
        let mut described = Described::for_options(&location, options)?;
        let files =
            files.watching(described.seeing.iter().flat_map(|it| it.paths(&location.folder)));
        described.overhead = overhead;
        if let Some(source) = options.chat_template.clone() {
            described.text =
                Ok(described.text?.with_checked_template(source).map_err(Internal::public)?);
        }
        if let Ok(text) = &mut described.text {
            options.sampling.apply(&mut text.sampling);
        }
        let (runner, image_encoder, plan) =
            described.on_device(options, Checks::Missing, |planned| {
                admit(described.needs(&planned))?;
                described.start(&location.folder, planned, options)
            })?;
        files.check()?;
        let (described, text) = described.for_planning();
        let vocabulary = described.spec.vocabulary;
        let mut preparer = text.map(|text| Preparer::new(Arc::new(text), vocabulary, plan.context));
        if let Ok(preparer) = &mut preparer {
            (preparer.sight, preparer.embedding_size) = (plan.vision, plan.embedding_size);
            preparer.vision = image_encoder.as_ref().map(|it| it.vision.clone());
        }
        let mut scheduler = Scheduler::new(runner);
        if let Some(encoder) = image_encoder {
            scheduler.set_image_encoder(encoder);
        }
        if let Some(embedder) = described.spec.embedder {
            scheduler.set_embedder(embedder, described.spec.hidden_size);
        }
        if let Some(pressure) = pressure {
            scheduler.set_pressure(pressure);
        }
        if options.draft == Draft::Auto {
            scheduler.set_speculator(Some(Speculator::new(PromptLookup)));
        }
        if options.checkpoints {
            let cache = PrefixCache::new(scheduler.runner());
            scheduler = scheduler.with_cache(Some(cache));
        }
        let guard = CacheGuard { files: files.stamps.clone(), ..CacheGuard::default() };
        Ok(Self { scheduler: scheduler.with_guard(guard), preparer, files, plan, described })
    }
}

impl Model {
    /// Loads a GGUF file, a folder of safetensors files or an installed model, in place.
    /// [`Store::find`](crate::Store::find) turns a name into such a path. Once one of its files
    /// has changed, using the model is an error.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let start = Instant::now();
        let Loaded { scheduler, preparer, files, plan, described } =
            Loaded::open(path.as_ref(), options, Overhead::default(), &|_| Ok(()))?;
        Ok(Self {
            scheduler,
            spec: described.spec,
            preparer,
            load_time: start.elapsed(),
            files,
            plan,
        })
    }

    /// How the model uses its budget.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Reads experts into the part of the cache that is empty, so that the next answer need not. It
    /// is for time that would be idle, and ends early once `goes_on` returns false. With the
    /// default budget, each call also gives memory back if the system has run short.
    pub fn warm(&mut self, goes_on: impl Fn() -> bool) -> Result<()> {
        self.scheduler.warm(&goes_on).map_err(Internal::public)
    }

    /// The tokens of a text as [`Prompt::Raw`](crate::Prompt::Raw) would have them, with the
    /// model's start token if it uses one. A text far too long for the context is refused.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.preparer()?.encode_raw(text).map_err(Internal::public)
    }

    pub(crate) fn preparer(&self) -> Result<&Preparer> {
        self.preparer.as_ref().map_err(Clone::clone)
    }

    pub(crate) fn check_fits(&self, tokens: usize) -> Result<()> {
        match self.plan.context {
            context if tokens > context => {
                Err(siskin_engine::Error::ContextFull { tokens, context }.public())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn runner(&mut self) -> &mut dyn Runner {
        self.scheduler.runner_mut()
    }

    /// Before steps that are run without a request.
    pub(crate) fn clear(&mut self) -> Result<()> {
        if self.spec.embedder.is_some() {
            return Err(siskin_runtime::Error::OnlyEmbeds.public());
        }
        self.files.check()?;
        for sequence in 0..self.plan.parallel {
            self.runner().clear(sequence).map_err(Internal::public)?;
        }
        Ok(())
    }

    pub(crate) fn step(&mut self, phase: Phase, tokens: &[u32]) -> Result<()> {
        self.runner().step(phase, &[InputSpan { sequence: 0, tokens }]).map_err(Internal::public)
    }

    pub(crate) fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]> {
        self.runner().logits(rows).map_err(Internal::public)
    }
}
