use siskin_engine::Phase;
use siskin_model::VectorId;

use crate::kernels::rowwise;
use crate::simd::Isa;
use crate::threads::Threads;

/// What every block needs and none changes.
pub struct Machine {
    pub threads: Threads,
    pub isa: Isa,
    pub phase: Phase,
    pub vectors: Vec<Vec<f32>>,
    /// The batch's, as the phase is.
    pub hidden_size: usize,
    pub epsilon: f32,
    /// Whether the model never decodes, so that its kernels need not agree with those that do.
    pub is_encoder: bool,
    /// For each [`Order`](crate::operand::Order), whether any matrix takes its inputs in it.
    pub orders: [bool; 2],
}

impl Machine {
    /// Norms with these weights, if there are any.
    pub fn norm(&self, values: &mut [f32], weights: impl Into<Option<VectorId>>) {
        if let Some(weights) = weights.into() {
            rowwise::norm(self.isa, values, Some(&self.vectors[weights.0]), self.epsilon);
        }
    }
}
