//! Runs a synthetic model on a back end.

use std::sync::Arc;

use siskin_engine::{InputSpan, Phase, Plan, PlanRequest, Runner, Shortlist};
use siskin_model::LocalFolder;
use siskin_model::synthetic::{Synthetic, VOCABULARY};
use tempfile::TempDir;

use crate::advice::Internal;
use crate::backends::AnyBackend;
use crate::{Error, ErrorKind, Result};

/// Only what the model needs is taken.
const AMPLE_BYTES: u64 = 4 << 30;

pub struct Trial {
    runner: Box<dyn Runner>,
    /// It comes last, so that its file is closed before it is removed.
    _folder: TempDir,
}

impl Trial {
    pub fn new(model: &Synthetic, backend: Box<dyn AnyBackend>, context: usize) -> Result<Self> {
        let write = || {
            let folder = tempfile::tempdir()?;
            std::fs::write(folder.path().join(&model.storage.files[0]), &model.bytes)?;
            std::io::Result::Ok(folder)
        };
        let folder = write().map_err(|error| {
            let cause = format!("cannot write a temporary file to test the GPU: {error}.");
            Error::new(ErrorKind::Device, cause + " Set TMPDIR to a folder that can be written.")
        })?;
        let context = Some(context);
        let request =
            PlanRequest { budget: AMPLE_BYTES, context, sequences: 1, ..PlanRequest::default() };
        let (spec, files) = (Arc::new(model.spec.clone()), LocalFolder(folder.path().into()));
        let runner = Plan::new(&spec, &model.storage, &*backend, request).and_then(|plan| {
            backend.load_engine(spec, &model.storage, &files, plan, Default::default())
        });
        Ok(Self { runner: runner.map_err(Internal::public)?, _folder: folder })
    }

    /// Appends `count` tokens, which the position alone decides. Returns the logits of these rows.
    pub fn step(&mut self, phase: Phase, count: usize, rows: &[u32]) -> Result<&[f32]> {
        let start = self.runner.sequence(0).written;
        let tokens = Vec::from_iter((start..start + count).map(|at| (37 * at % VOCABULARY) as u32));
        let span = InputSpan { sequence: 0, tokens: &tokens };
        self.runner.step(phase, &[span]).map_err(Internal::public)?;
        Ok(self.runner.logits(rows).map_err(Internal::public)?)
    }

    /// Takes back the last step's tokens from this position on.
    pub fn rewind(&mut self, length: usize) {
        self.runner.rewind(0, length);
    }

    /// Of rows of the last step.
    pub fn shortlists(&mut self, rows: &[u32]) -> Result<Vec<Shortlist>> {
        self.runner.shortlists(rows).map_err(Internal::public)
    }
}
