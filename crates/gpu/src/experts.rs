//! Runs a layer's experts, and sums their outputs.

use bytemuck::Zeroable;
use siskin_engine::{ExpertSum, ExpertWork, Phase, Result};
use siskin_model::{Mlp, Spec};

use crate::Kernel;
use crate::matmul::{ChosenExpert, Inputs, MlpWork, TILE_INPUTS, Weights};
use crate::params::{Offset, OperandParams, SumRow, SumTerm, WeightedSumParams};
use crate::recorder::Recorder;
use crate::scratch::CHOICE_FLOATS;
use crate::slot::{GpuSlot, PIECE_ALIGNMENT};
use crate::watchdog::{matmul_work, mlp_weights, row_work};

pub struct Experts<'a> {
    recorder: &'a mut Recorder,
    moe: &'a siskin_model::Experts,
    input: OperandParams,
    /// For each row, whether its sum has any terms yet.
    begun: Vec<bool>,
}

impl<'a> Experts<'a> {
    pub fn new(recorder: &'a mut Recorder, spec: &'a Spec, layer: usize, rows: usize) -> Self {
        let moe = spec.experts(layer);
        let input = recorder.normed(spec, moe.norm, rows);
        Self { recorder, moe, input, begun: vec![false; rows] }
    }

    /// Runs and sums the experts that the device chose, which lie evenly from the first slot to the last.
    pub fn run_chosen(mut self, [first, last]: [&GpuSlot; 2]) -> Result<()> {
        let (top_k, gaps) = (self.moe.router.top_k, (self.moe.units.len() - 1).max(1));
        let stride =
            ((last.address().offset - first.address().offset) / gaps / PIECE_ALIGNMENT) as u32;
        let choices = self.recorder.scratch.choices;
        let rows = Vec::from_iter((0..self.begun.len() * top_k).map(|at| (at / top_k) as u32));
        self.run_mlps(rows.chunks(1).enumerate().map(|(at, row)| {
            let chosen = Some(ChosenExpert { choice: choices + at * CHOICE_FLOATS, stride });
            (Weights { slot: first, chosen }, row, at)
        }))?;
        self.sum(&rows, &vec![0.0; rows.len()], choices)
    }

    /// Takes each expert's weights, its rows, and its first staged row. As many as fit in a
    /// submission run side by side.
    fn run_mlps<'b>(
        &mut self,
        experts: impl Iterator<Item = (Weights<'b>, &'b [u32], usize)>,
    ) -> Result<()> {
        let Self { recorder, moe, input, .. } = self;
        let mlp: &Mlp = &moe.mlp;
        // Every job of a dispatch gets the threads that the largest needs, so none may stand out.
        let most_rows =
            recorder.limit.most_rows(row_work(mlp_weights(mlp), recorder.phase)).min(TILE_INPUTS);
        let mut together = Vec::new();
        for (weights, rows, first) in experts {
            for (rows, first) in rows.chunks(most_rows).zip((first..).step_by(most_rows)) {
                let work = matmul_work(mlp_weights(mlp), rows.len(), recorder.phase);
                if !recorder.limit.fits(work) && !together.is_empty() {
                    recorder.mlps(mlp, *input, &std::mem::take(&mut together));
                }
                recorder.begin_work(work, &[weights.slot])?;
                let inputs = match *rows {
                    [row] => Inputs::Range(row as usize..row as usize + 1),
                    _ => Inputs::List(rows.into()),
                };
                let output = recorder.scratch.staged + first * mlp.down.rows;
                together.push(MlpWork { weights, inputs, output });
            }
        }
        recorder.mlps(mlp, *input, &together);
        Ok(())
    }

    /// Adds staged row `i` to the sum of `rows[i]`. The device's `choices`, if given, replace the weights.
    fn sum(&mut self, rows: &[u32], weights: &[f32], choices: Offset) -> Result<()> {
        let Self { recorder, moe, begun, .. } = self;
        // A counting sort by row, which keeps the order of each row's terms.
        let mut counts = vec![0; begun.len()];
        rows.iter().for_each(|&row| counts[row as usize] += 1);
        let mut end = 0;
        let mut places = Vec::from_iter(counts.iter().map(|count| {
            end += count;
            end - count
        }));
        let mut terms = vec![SumTerm::zeroed(); rows.len()];
        for (staged_row, (&row, &weight)) in (0..).zip(rows.iter().zip(weights)) {
            terms[places[row as usize]] = SumTerm { staged_row, weight };
            places[row as usize] += 1;
        }
        let table = recorder.table(&terms);
        let sums =
            Vec::from_iter((0..begun.len()).filter(|&row| counts[row] > 0).map(|row| SumRow {
                row: row as u32,
                terms: table + (places[row] - counts[row]) * size_of::<SumTerm>() / 4,
                count: counts[row] as u32,
                begun: std::mem::replace(&mut begun[row], true).into(),
            }));
        let hidden_size = moe.mlp.down.rows;
        let params = WeightedSumParams {
            rows: recorder.table(&sums),
            staged: recorder.scratch.staged,
            sums: recorder.scratch.sum,
            hidden_size: hidden_size as u32,
            choices,
        };
        recorder.dispatch(Kernel::WeightedSum(params), None, [hidden_size, sums.len(), 1]);
        recorder.end_call(&[])
    }
}

impl ExpertSum<GpuSlot> for Experts<'_> {
    fn staged_rows(&self) -> usize {
        self.recorder.scratch.staged_rows
    }

    fn run(&mut self, work: &[ExpertWork<GpuSlot>]) -> Result<()> {
        self.run_mlps(work.iter().map(|it| (it.slot.into(), it.rows, it.first_staged)))?;
        self.recorder.end_call(&Vec::from_iter(work.iter().map(|it| it.slot)))?;
        // The device has little else to do while the host records the rest.
        if self.recorder.phase == Phase::Prefill {
            self.recorder.submit()?;
        }
        Ok(())
    }

    fn accumulate(&mut self, rows: &[u32], weights: &[f32]) -> Result<()> {
        self.sum(rows, weights, Offset::NONE)
    }
}
