//! Splits matmuls into tasks, and sends each to the kernel for its format and phase.

use siskin_engine::Phase;
use siskin_model::{Float, Format, Ggml, Matrix};
use siskin_pager::HostSlot;

use super::decoders::{self, Affine, Decoder};
use super::float::{FloatMatmul, Fp8Matmul, TransposedMatmul};
use super::float_gemm::{F32Tile, FloatGemm};
use super::gemm::gemm;
use super::gemv::Gemv;
use super::q16_gemm::Q16Tile;
use super::task::{Task, Weights};
use crate::machine::{FloatKernel, Machine};
use crate::operand::{Operand, Order};
use crate::simd::Isa;

/// `output[i * stride + r]` becomes row `r` of the weights times row `inputs[i]` of the operand.
pub struct Matmul<'a> {
    pub weights: Weights<'a>,
    pub inputs: &'a [u32],
    pub output: &'a mut [f32],
    pub stride: usize,
}

impl<'a> Matmul<'a> {
    /// A matmul whose output rows are adjacent.
    pub fn new(
        matrix: &Matrix,
        slot: &'a HostSlot,
        inputs: &'a [u32],
        output: &'a mut [f32],
    ) -> Self {
        Self { weights: Weights::in_slot(matrix, slot), inputs, output, stride: matrix.rows }
    }
}

impl Task<'_> {
    fn run(&self, &Machine { isa, phase, float_kernel, .. }: &Machine) {
        const F32: usize = Float::F32 as usize;
        const F16: usize = Float::F16 as usize;
        const BF16: usize = Float::BF16 as usize;
        let whole = isa.narrowed(|lanes| self.columns().is_multiple_of(lanes));
        let is_encoder = float_kernel != FloatKernel::Rows;
        let is_q16 = float_kernel.quantizes(self.columns());
        match self.weights.matrix.format {
            Format::Float(Float::F16) if is_q16 => whole.run(FloatGemm(self, Q16Tile::<F16>)),
            Format::Float(Float::BF16) if is_q16 => whole.run(FloatGemm(self, Q16Tile::<BF16>)),
            Format::Float(Float::F32) if is_encoder => whole.run(FloatGemm(self, F32Tile::<F32>)),
            Format::Float(Float::F16) if is_encoder => whole.run(FloatGemm(self, F32Tile::<F16>)),
            Format::Float(Float::BF16) if is_encoder => whole.run(FloatGemm(self, F32Tile::<BF16>)),
            Format::Float(Float::F32) => whole.run(FloatMatmul::<F32>(self)),
            Format::Float(Float::F16) => whole.run(FloatMatmul::<F16>(self)),
            Format::Float(Float::BF16) => whole.run(FloatMatmul::<BF16>(self)),
            Format::Fp8(scales) => whole.run(Fp8Matmul(self, scales)),
            Format::Transposed(float) => isa.run(TransposedMatmul(self, float)),
            Format::Ggml(kind) => match kind {
                Ggml::Q4_0 => self.quantized(decoders::Q4::<false>, isa, phase),
                Ggml::Q4_1 => self.quantized(decoders::Q4::<true>, isa, phase),
                Ggml::Q5_0 => self.quantized(decoders::Q5::<false>, isa, phase),
                Ggml::Q5_1 => self.quantized(decoders::Q5::<true>, isa, phase),
                Ggml::Q8_0 => self.quantized(decoders::Q8, isa, phase),
                Ggml::Q2_K => self.quantized(decoders::Q2K, isa, phase),
                Ggml::Q3_K => self.quantized(decoders::Q3K, isa, phase),
                Ggml::Q4_K => self.quantized(decoders::Q4K::<false>, isa, phase),
                Ggml::Q5_K => self.quantized(decoders::Q4K::<true>, isa, phase),
                Ggml::Q6_K => self.quantized(decoders::Q6K, isa, phase),
                Ggml::IQ4_NL => self.quantized(decoders::Iq4Nl, isa, phase),
                Ggml::IQ4_XS => self.quantized(decoders::Iq4Xs, isa, phase),
                Ggml::MXFP4 => self.quantized(decoders::Mxfp4, isa, phase),
                Ggml::Q2_0 => self.quantized(decoders::Q2, isa, phase),
                Ggml::IQ1_S => self.quantized(decoders::Iq1S, isa, phase),
                Ggml::IQ1_M => self.quantized(decoders::Iq1M, isa, phase),
                Ggml::IQ2_XXS => self.quantized(decoders::Iq2Xxs, isa, phase),
                Ggml::IQ2_XS => self.quantized(decoders::Iq2Xs, isa, phase),
                Ggml::IQ2_S => self.quantized(decoders::Iq2S, isa, phase),
                Ggml::IQ3_XXS => self.quantized(decoders::Iq3Xxs, isa, phase),
                Ggml::IQ3_S => self.quantized(decoders::Iq3S, isa, phase),
                Ggml::NVFP4 => self.quantized(decoders::Nvfp4, isa, phase),
            },
            Format::Affine { bits, group, scales } => match bits {
                2 => self.quantized(Affine::<2>::new(group, scales), isa, phase),
                3 => self.quantized(Affine::<3>::new(group, scales), isa, phase),
                4 => self.quantized(Affine::<4>::new(group, scales), isa, phase),
                5 => self.quantized(Affine::<5>::new(group, scales), isa, phase),
                6 => self.quantized(Affine::<6>::new(group, scales), isa, phase),
                8 => self.quantized(Affine::<8>::new(group, scales), isa, phase),
                _ => unreachable!("the binder refuses other widths"),
            },
            Format::Mxfp4 => self.quantized(decoders::PlanarMxfp4, isa, phase),
        }
        self.scale_and_bias();
    }

    fn quantized<D: Decoder>(&self, decoder: D, isa: Isa, phase: Phase) {
        assert!(Order::of(self.weights.matrix.format) == Some(D::ORDER));
        let isa = isa.narrowed(|lanes| self.columns() >= 8 * lanes);
        match phase {
            Phase::Prefill => gemm(isa, self, decoder),
            Phase::Decode => isa.run(Gemv(self, decoder)),
        }
    }
}

/// Computes all the matmuls of one operand in one parallel step.
pub fn matmul<'a>(
    machine: &Machine,
    operand: &Operand,
    matmuls: impl IntoIterator<Item = Matmul<'a>>,
) {
    let whole = |Matmul { weights, inputs, output, stride }: Matmul<'a>| {
        let rows = weights.matrix.rows;
        assert!(rows <= stride && inputs.len() * stride <= output.len() + (stride - rows));
        Task { weights, rows: 0..rows, operand, inputs, output: output.as_mut_ptr(), stride }
    };
    run(machine, matmuls.into_iter().map(whole));
}

/// A part of the rows of an output.
pub struct Columns<'a> {
    pub weights: Weights<'a>,
    pub inputs: &'a [u32],
    pub start: usize,
}

/// The same for outputs whose rows, of a given width, are each filled by several matrices from left to right.
pub fn matmul_columns<'a>(
    machine: &Machine,
    operand: &Operand,
    outputs: impl IntoIterator<Item = (&'a mut [f32], usize, Vec<Columns<'a>>)>,
) {
    let wholes = outputs.into_iter().flat_map(|(output, stride, parts)| {
        let (length, output, mut end) = (output.len(), output.as_mut_ptr(), 0);
        parts.into_iter().map(move |Columns { weights, inputs, start }| {
            assert!(end <= start && inputs.len() * stride <= length);
            end = start + weights.matrix.rows;
            assert!(end <= stride);
            Task {
                weights,
                rows: 0..weights.matrix.rows,
                operand,
                inputs,
                output: output.wrapping_add(start),
                stride,
            }
        })
    });
    run(machine, wholes);
}

/// Cuts whole matrices into tasks.
fn run<'a>(machine: &Machine, wholes: impl Iterator<Item = Task<'a>>) {
    let mut tasks = 0;
    let wholes = Vec::from_iter(wholes.map(|whole| {
        assert_eq!(whole.columns(), whole.operand.columns());
        let first_task = tasks;
        tasks += whole.rows.len().div_ceil(whole.weights.task_rows(machine.phase));
        (first_task, whole)
    }));
    machine.threads.run(tasks, |task| {
        let (first_task, whole) = &wholes[wholes.partition_point(|whole| whole.0 <= task) - 1];
        let height = whole.weights.task_rows(machine.phase);
        let start = (task - first_task) * height;
        let rows = start..whole.rows.end.min(start + height);
        Task { rows, ..whole.clone() }.run(machine);
    });
}
