//! What attention and the delta net both work from, and end with.

use siskin_engine::Batch;
use siskin_model::{Matrix, Spec};

use crate::kv::KvPool;
use crate::matmul::{Inputs, Matmul};
use crate::params::{Offset, OperandParams};
use crate::recorder::Recorder;
use crate::slot::GpuSlot;

#[derive(Clone, Copy)]
pub struct MixerInput<'a> {
    pub spec: &'a Spec,
    pub cache: usize,
    pub slot: &'a GpuSlot,
    /// The ubatch's normed rows.
    pub input: OperandParams,
    pub batch: &'a Batch,
    pub kv: &'a KvPool,
}

impl MixerInput<'_> {
    /// Takes what the mixer left in the scratch through its output matrix.
    pub fn output(&self, matrix: Matrix, recorder: &mut Recorder, rows: usize, output: Offset) {
        let mixed = recorder.plain(recorder.scratch.intermediate, matrix.columns, rows);
        recorder.matmul(mixed, [Matmul::new(matrix, self.slot, Inputs::Range(0..rows), output)]);
    }
}
