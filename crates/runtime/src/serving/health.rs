//! Why the server cannot answer, if it cannot.

use std::sync::Arc;

use siskin_engine::{Error, FileStamps};

use crate::Ending;

/// Anyone may ask for it, so it names no file.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("the model's files have changed")]
    FilesChanged,
    #[error("no model is loaded")]
    NoModel,
    #[error("the engine is failing")]
    Failing,
}

#[derive(Default)]
pub struct Health {
    pub files: Arc<FileStamps>,
    /// The error of the engine's latest step, unless that succeeded.
    failure: Option<Arc<Error>>,
}

impl Health {
    pub fn new(files: Arc<FileStamps>) -> Self {
        Self { files, failure: None }
    }

    /// Records the outcome of a scheduler's tick.
    pub fn record<'a>(&mut self, decoded: u64, endings: impl Iterator<Item = &'a Ending>) {
        if decoded > 0 {
            self.failure = None;
        }
        for ending in endings {
            match ending {
                Ending::Done => self.failure = None,
                Ending::Failed(error) if matches!(**error, Error::Image(_)) => {}
                Ending::Failed(error) => self.failure = Some(error.clone()),
                Ending::Abandoned | Ending::OutOfMemory(_) => {}
            }
        }
    }

    /// Whether there is a failure that may pass by itself. Damage does not, even if a probe misses it.
    pub fn needs_probe(&self) -> bool {
        self.failure.as_ref().is_some_and(|error| !error.is_damage())
    }

    pub fn check(&self) -> Result<(), Unavailable> {
        if self.files.check().is_err() {
            Err(Unavailable::FilesChanged)
        } else if self.failure.is_some() {
            Err(Unavailable::Failing)
        } else {
            Ok(())
        }
    }
}
