//! Finds the likeliest tokens without reading all the logits back.
//!
//! The vocabulary is cut into chunks. The likeliest tokens all lie in as many chunks with the
//! highest peaks, so the device returns those whole, and only the peak and the weight of the others.

use siskin_engine::{Error, Result, Shortlist};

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

    /// Of the kernels' output.
    pub fn row_floats(self) -> usize {
        2 * self.chunks + self.chunks.min(Shortlist::LEAST) * (1 + CHUNK)
    }

    /// Of the logits in the scratch.
    pub fn read(self, recorder: &mut Recorder, rows: usize) -> Result<Vec<Shortlist>> {
        let params = ShortlistParams {
            logits: recorder.scratch.logits,
            vocabulary: self.vocabulary as u32,
            chunks: self.chunks as u32,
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
        let (summaries, listed) = row.split_at(2 * self.chunks);
        let (peaks, weights) = summaries.split_at(self.chunks);
        if weights.iter().any(|&weight| weight < 0.0) {
            return Err(Error::NotFinite);
        }
        let mut listed =
            Vec::from_iter(listed.chunks(1 + CHUNK).map(|it| (it[0] as usize, &it[1..])));
        let peak = peaks[listed[0].0];
        let floor =
            listed.get(Shortlist::LEAST - 1).map_or(f32::NEG_INFINITY, |last| peaks[last.0]);
        listed.sort_unstable_by_key(|&(number, _)| number);
        let all = listed
            .iter()
            .flat_map(|&(number, logits)| (number * CHUNK..self.vocabulary).zip(logits));
        let (tokens, logits) =
            all.filter(|it| *it.1 >= floor).map(|(token, &logit)| (token as u32, logit)).unzip();
        let weights = peaks.iter().zip(weights).map(|(own, weight)| weight * (own - peak).exp());
        Ok(Shortlist { tokens, logits, total_weight: weights.map(f64::from).sum() })
    }
}
