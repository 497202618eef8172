use siskin_engine::Phase;
use siskin_model::VectorId;

use crate::kernels::{q16, rowwise};
use crate::simd::Isa;
use crate::threads::Threads;

/// The matmul for unquantized weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FloatKernel {
    /// A language model's, which is the same in both phases.
    Rows,
    /// An encoder's, which never decodes.
    Gemm,
    /// The same, but that weights of 16 bits meet their inputs as integers. Quantizing a tile pays only
    /// for an image's many rows, and those inputs take the room of the 8-bit ones.
    Q16Gemm,
}

impl FloatKernel {
    /// Whether it takes inputs of this width in 16 bits.
    pub fn quantizes(self, columns: usize) -> bool {
        self == Self::Q16Gemm && columns >= q16::BLOCK
    }
}

/// What every block needs and none changes.
pub struct Machine {
    pub threads: Threads,
    pub isa: Isa,
    pub phase: Phase,
    pub vectors: Vec<Vec<f32>>,
    /// The batch's, as the phase is.
    pub hidden_size: usize,
    pub epsilon: f32,
    pub float_kernel: FloatKernel,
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
