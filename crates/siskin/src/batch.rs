use std::ops::ControlFlow;
use std::path::Path;

use siskin_engine::Ledger;
use siskin_runtime::{Epoch, Served, WORKING_BYTES};
use siskin_server::{BatchSettings, Tally};
use xxhash_rust::xxh3::xxh3_64;

use crate::advice::Internal;
use crate::serve::{Shared, load_shared};
use crate::working::Overhead;
use crate::{Abilities, LoadOptions, PromptCache, Result, Routing, Sight};

/// How to run a batch.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BatchOptions {
    /// Whether the model reasons when a request does not say.
    pub think: Option<bool>,
}

/// How far a batch has come, in requests, with those of earlier runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchProgress {
    /// The input's lines, without the blank ones.
    pub total: usize,
    /// Those that an earlier run answered, or that this run has finished.
    pub done: usize,
    /// Those that have failed in this run. An earlier run's failures are tried again.
    pub failed: usize,
    /// The tokens of the answers that this run has finished.
    pub generated_tokens: usize,
    /// The results in the output file, also for requests that the input no longer has. This and
    /// the next two are counted before and after a run.
    pub results: usize,
    /// The errors among those results.
    pub errors: usize,
    /// The answers among them that record their model's name, and not its settings.
    pub without_settings: usize,
}

impl BatchProgress {
    fn new(tally: Tally) -> Self {
        let Tally { total, done, failed, generated_tokens, results, errors, without_settings } =
            tally;
        Self { total, done, failed, generated_tokens, results, errors, without_settings }
    }
}

/// A file of requests in OpenAI's batch format, and the file for their results.
pub struct Batch(siskin_server::Batch);

impl Batch {
    /// Checks both files. Answers that an earlier run wrote are kept, and are not made again.
    pub fn open(input: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<Self> {
        siskin_server::Batch::open(input.as_ref(), output.as_ref())
            .map(Self)
            .map_err(Internal::public)
    }

    /// What earlier runs have done.
    pub fn progress(&self) -> BatchProgress {
        BatchProgress::new(self.0.tally())
    }

    /// Loads a model as [`Model::load`](crate::Model::load) does, and answers the rest, several at
    /// once. An output with answers of another model or other settings is refused and left alone.
    /// `on_progress` may stop the run.
    pub fn run(
        self,
        model: impl AsRef<Path>,
        load: &LoadOptions,
        options: &BatchOptions,
        mut on_progress: impl FnMut(BatchProgress) -> ControlFlow<()>,
    ) -> Result<BatchProgress> {
        Ledger::limit_heap_retention();
        let working_bytes = self.0.held_bytes() + WORKING_BYTES * 3 / 4;
        let overhead = Overhead { working_bytes, ..Overhead::default() };
        let sees =
            self.0.has_images() && Abilities::read(model.as_ref())?.sight == Sight::NotLoaded;
        let load = &LoadOptions { vision: load.vision || sees, ..load.clone() };
        let Shared { mut scheduler, mut served, files, .. } = load_shared(
            model.as_ref(),
            load,
            PromptCache::Memory,
            Epoch::default(),
            overhead,
            &|_| Ok(()),
        )?;
        served.thinking = options.think;
        let settings = settings(files.fingerprint()?, &served, load);
        let on_tally = |tally| on_progress(BatchProgress::new(tally));
        let tally = self.0.run(&served, &settings, &mut scheduler, on_tally);
        tally.map(BatchProgress::new).map_err(Internal::public)
    }
}

fn settings(model: String, served: &Served, load: &LoadOptions) -> BatchSettings {
    let text = &served.preparer.text;
    let hash = |source: &str| format!("{:016x}", xxh3_64(source.as_bytes()));
    BatchSettings {
        model,
        chat_template: text.template.as_ref().map(|template| hash(template.source())),
        sampling: hash(&format!(
            "{:?}{}",
            text.sampling,
            load.system.as_deref().unwrap_or_default()
        )),
        think: served.thinking,
        context: load.context,
        device: match load.routing {
            Routing::Exact => load.device.to_string(),
            Routing::Cached => format!("{} --routing cached", load.device),
        },
    }
}
