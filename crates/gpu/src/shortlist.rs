//! Finds the likeliest tokens without reading all the logits back.
//!
//! The vocabulary is cut into chunks. The likeliest tokens all lie in as many chunks with the
//! highest peaks, so the device returns those whole, and only the total weight of all.

use siskin_engine::{Error, LOGIT_ROWS, Result, Shortlist};

use crate::Kernel;
use crate::params::ShortlistParams;
use crate::recorder::Recorder;

const CHUNK: usize = 128;

#[derive(Clone, Copy)]
pub struct Shortlists {
    vocabulary: usize,
    chunks: usize,
}

impl Shortlists {
    pub fn new(vocabulary: usize) -> Self {
        Self { vocabulary, chunks: vocabulary.div_ceil(CHUNK) }
    }

    /// For the output, its receipt, and the summaries.
    pub fn scratch_floats(self) -> usize {
        LOGIT_ROWS * (self.row_floats() + 2 * self.chunks) + 1
    }

    /// Of the output.
    fn row_floats(self) -> usize {
        1 + self.chunks.min(Shortlist::LEAST) * (1 + CHUNK)
    }

    /// Of the logits in the scratch.
    pub fn read(self, recorder: &mut Recorder, rows: usize) -> Result<Vec<Shortlist>> {
        let params = ShortlistParams {
            logits: recorder.scratch.logits,
            vocabulary: self.vocabulary as u32,
            chunks: self.chunks as u32,
            summaries: recorder.scratch.shortlists + (rows * self.row_floats() + 1),
            output: recorder.scratch.shortlists,
            stride: self.row_floats() as u32,
        };
        for kernel in [Kernel::Summarize, Kernel::Shortlist] {
            recorder.dispatch(kernel(params), None, [self.chunks, rows, 1]);
        }
        let output = recorder.read(params.output, rows * self.row_floats())?;
        output.chunks(self.row_floats()).map(|row| self.parse(row)).collect()
    }

    fn parse(self, row: &[f32]) -> Result<Shortlist> {
        if row[0] < 0.0 {
            return Err(Error::NotFinite);
        }
        let mut listed =
            Vec::from_iter(row[1..].chunks(1 + CHUNK).map(|it| (it[0] as usize, &it[1..])));
        let last = listed.get(Shortlist::LEAST - 1).map_or(&[][..], |last| last.1);
        let floor = last.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        listed.sort_unstable_by_key(|&(number, _)| number);
        let usual = 2 * Shortlist::LEAST;
        let (mut tokens, mut logits) = (Vec::with_capacity(usual), Vec::with_capacity(usual));
        for (number, chunk) in listed {
            // Few reach the floor. Unlike a branch for each, a mask of them vectorises.
            for (first, run) in (number * CHUNK..).step_by(32).zip(chunk.as_chunks::<32>().0) {
                let mut mask = (0..32).fold(0, |mask, at| mask | u32::from(run[at] >= floor) << at);
                while let at @ 0..32 = mask.trailing_zeros() as usize
                    && first + at < self.vocabulary
                {
                    tokens.push((first + at) as u32);
                    logits.push(run[at]);
                    mask &= mask - 1;
                }
            }
        }
        Ok(Shortlist { tokens, logits, total_weight: row[0].into() })
    }
}
