use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use siskin_server::Tally;

use crate::error::Internal;
use crate::serve::load_shared;
use crate::{LoadOptions, PromptCache, Result};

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
    /// Those that have a result.
    pub done: usize,
    /// Those of them whose result is an error.
    pub failed: usize,
    /// The tokens of the answers that this run has finished.
    pub generated_tokens: usize,
}

impl BatchProgress {
    fn new(Tally { total, done, failed, generated_tokens }: Tally) -> Self {
        Self { total, done, failed, generated_tokens }
    }
}

/// A file of requests in OpenAI's batch format, and the file for their results.
pub struct Batch(siskin_server::Batch);

impl Batch {
    /// Checks both files. Results that an earlier run wrote are kept, and are not made again.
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
    /// once. Each result is on the disk before it counts. `on_progress` may stop the run.
    pub fn run(
        self,
        model: impl AsRef<Path>,
        load: &LoadOptions,
        options: &BatchOptions,
        mut on_progress: impl FnMut(BatchProgress) -> ControlFlow<()>,
    ) -> Result<BatchProgress> {
        let (mut scheduler, mut served, _) =
            load_shared(model.as_ref(), load, PromptCache::Memory, Arc::new(|_| {}))?;
        served.thinking = options.think;
        let tally =
            self.0.run(&served, &mut scheduler, |tally| on_progress(BatchProgress::new(tally)));
        tally.map(BatchProgress::new).map_err(Internal::public)
    }
}
