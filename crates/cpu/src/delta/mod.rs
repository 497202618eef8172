//! The gated delta net. A chunk of rows goes through the projections together, and then through the
//! recurrence.

mod recurrence;
mod tentative;

use std::ops::Range;

use siskin_engine::Batch;
use siskin_model::{Delta, DeltaHeads};
use siskin_pager::HostSlot;

use self::recurrence::{Inputs, Recurrence};
pub use self::tentative::TentativeRows;
use crate::cache::LayerCache;
use crate::kernels::matmul::{Columns, matmul_columns};
use crate::kernels::rowwise::{self, sigmoid};
use crate::kernels::task::Weights;
use crate::machine::Machine;
use crate::scratch::Scratch;

/// Enough for some rows after the convolution, and for their outputs from the states.
pub fn workspace_floats(heads: DeltaHeads, rows: usize) -> usize {
    rows * (heads.channels() + heads.value_width())
}

pub struct DeltaLayer<'a> {
    pub machine: &'a Machine,
    pub spec: &'a Delta,
    pub layer: usize,
    pub cache: usize,
    pub slot: &'a HostSlot,
    pub batch: &'a Batch,
    /// The ubatch's rows.
    pub inputs: &'a [u32],
}

impl DeltaLayer<'_> {
    /// Takes a ubatch of the batch's rows from `scratch.input` to `scratch.intermediate`.
    pub fn run(
        &self,
        scratch: &mut Scratch,
        caches: &mut [Vec<LayerCache>],
        tentative: &mut TentativeRows,
        ubatch: Range<usize>,
    ) {
        let Self { machine, spec, slot, inputs, .. } = *self;
        let (heads, stacks, mut free) =
            (spec.shape, spec.projections(), &mut scratch.projected[..]);
        let mut parts = stacks.map(|(_, width)| {
            free.split_off_mut(..inputs.len() * width).expect("the scratch was sized for them")
        });
        let outputs = stacks.iter().zip(&mut parts).map(|(&(stack, width), part)| {
            let mut end = 0;
            let columns = stack.iter().map(|matrix| {
                end += matrix.rows;
                Columns {
                    weights: Weights::in_slot(matrix, slot),
                    inputs,
                    start: end - matrix.rows,
                }
            });
            (&mut **part, width, columns.collect())
        });
        matmul_columns(machine, &scratch.input, outputs);
        let [qkv, gates, decays, betas] = parts;
        self.finish_rates(decays, betas);

        let recurrence = Recurrence { machine, spec };
        for run in self.batch.runs(ubatch.clone(), |_| ubatch.len()) {
            let rows = |width: usize| {
                (run.rows.start - ubatch.start) * width..(run.rows.end - ubatch.start) * width
            };
            let inputs = Inputs {
                qkv: &qkv[rows(heads.channels())],
                decays: &decays[rows(heads.value_heads)],
                betas: &betas[rows(heads.value_heads)],
            };
            let state = caches[run.sequence][self.cache].state();
            let outputs = &mut scratch.intermediate.values_mut()[rows(heads.value_width())];
            let is_tentative = self.batch.may_rewind(run.sequence);
            recurrence.run(inputs, state, !is_tentative, &mut scratch.workspace, outputs);
            if is_tentative {
                tentative.push(run.sequence, [self.layer, self.cache], run.rows.len(), inputs);
            }
        }

        scratch.intermediate.fill(machine, [inputs.len(), heads.value_width()], |row, outputs| {
            outputs
                .chunks_exact_mut(heads.value_size)
                .for_each(|head| machine.norm(head, spec.head_norm));
            rowwise::scale_by(
                machine.isa,
                outputs,
                &gates[row * outputs.len()..],
                #[inline(always)]
                |x| if spec.sigmoid_gate { 1.0 } else { x } * sigmoid(x),
            );
        });
    }

    /// Turns the projections into what is left of each state, and how far a value replaces it.
    fn finish_rates(&self, decays: &mut [f32], betas: &mut [f32]) {
        let [rates, biases] =
            [self.spec.decay_rates, self.spec.decay_biases].map(|id| &self.machine.vectors[id.0]);
        for (decay, (rate, bias)) in decays.iter_mut().zip(rates.iter().zip(biases).cycle()) {
            let x = *decay + bias;
            *decay = (rate * if x > 20.0 { x } else { x.exp().ln_1p() }).exp();
        }
        betas.iter_mut().for_each(|beta| *beta = sigmoid(*beta));
    }
}
