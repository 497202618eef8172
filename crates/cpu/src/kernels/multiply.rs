//! Splits matrix products into strips, and sends each to the kernel for its format and phase.

use std::ops::Range;

use siskin_engine::Phase;
use siskin_model::{Float, Format, Ggml, Matrix};
use siskin_pager::HostSlot;

use super::decoders::{self, Affine, Decoder, ROWS, Rows};
use super::float::{FloatProduct, TransposedProduct};
use super::matrix_matrix::matrix_matrix;
use super::matrix_vector::MatrixVector;
use crate::machine::Machine;
use crate::operand::Operand;
use crate::simd::{Isa, MAX_LANES, PANELS, Simd};

/// About the weights that one task takes while decoding.
const STRIP_BYTES: usize = 24 << 10;

/// A matrix in memory.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    matrix: Matrix,
    planes: [&'a [u8]; 3],
    row_bytes: [usize; 3],
    bias: Option<(Float, &'a [u8])>,
}

impl<'a> Weights<'a> {
    /// Each plane ends in [`HostSlot::OVERREAD`] spare bytes.
    pub fn new(matrix: &Matrix, planes: [&'a [u8]; 3]) -> Self {
        let row_bytes = matrix.format.row_bytes(matrix.columns);
        let padded = row_bytes.map(|bytes| matrix.rows * bytes + HostSlot::OVERREAD);
        assert_eq!(planes.map(<[u8]>::len), padded);
        assert!(matrix.columns.is_multiple_of(matrix.format.block().max(8)));
        Self { matrix: *matrix, planes, row_bytes, bias: None }
    }

    pub fn in_slot(matrix: &Matrix, slot: &'a HostSlot) -> Self {
        let planes = [0, 1, 2].map(|plane| slot.padded_piece(matrix.first_piece + plane));
        let bias = matrix.bias.map(|float| (float, slot.piece(matrix.first_piece + 3)));
        Self { bias, ..Self::new(matrix, planes) }
    }

    /// The rows that one task takes: whole tiles of the phase's kernel.
    fn strip_rows(&self, phase: Phase) -> usize {
        match phase {
            // Long enough for the part of a column to be read as a run.
            _ if matches!(self.matrix.format, Format::Transposed(_)) => 256,
            Phase::Prefill => PANELS * MAX_LANES,
            Phase::Decode => (STRIP_BYTES / self.row_bytes[0]).max(1).next_multiple_of(ROWS),
        }
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        let planes = self.planes.map(|plane| &plane[..plane.len() - HostSlot::OVERREAD]);
        self.matrix.format.decode_row(planes, row, values);
    }
}

/// `output[i * stride + r]` becomes row `r` of the weights times row `inputs[i]` of the operand.
pub struct Product<'a> {
    pub weights: Weights<'a>,
    pub inputs: &'a [u32],
    pub output: &'a mut [f32],
    pub stride: usize,
}

impl<'a> Product<'a> {
    /// A product whose output rows are adjacent.
    pub fn new(
        matrix: &Matrix,
        slot: &'a HostSlot,
        inputs: &'a [u32],
        output: &'a mut [f32],
    ) -> Self {
        Self { weights: Weights::in_slot(matrix, slot), inputs, output, stride: matrix.rows }
    }
}

/// One task: some rows of the weights against all the inputs. It alone writes those outputs.
#[derive(Clone)]
pub(super) struct Strip<'a> {
    weights: Weights<'a>,
    pub rows: Range<usize>,
    pub operand: &'a Operand,
    pub inputs: &'a [u32],
    output: *mut f32,
    stride: usize,
}

// SAFETY: the pointer is used only to write the strip's own rows, and each task has other rows.
unsafe impl Sync for Strip<'_> {}

impl Strip<'_> {
    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.weights.matrix.columns
    }

    #[inline(always)]
    pub fn all_rows(&self) -> usize {
        self.weights.matrix.rows
    }

    /// Kernels work in whole tiles, so a row past the end stands for the last one.
    #[inline(always)]
    pub fn rows_from(&self, first: usize) -> Rows {
        let Weights { planes, row_bytes, .. } = &self.weights;
        let mut rows = [[std::ptr::null(); ROWS]; 3];
        for plane in 0..3 {
            for r in 0..ROWS {
                let row = (first + r).min(self.rows.end - 1);
                rows[plane][r] = planes[plane].as_ptr().wrapping_add(row * row_bytes[plane]);
            }
        }
        rows
    }

    /// Where a row's codes would start.
    #[inline(always)]
    pub fn row_at(&self, row: usize) -> *const u8 {
        self.weights.planes[0].as_ptr().wrapping_add(row * self.weights.row_bytes[0])
    }

    /// Asks for the scales and biases of some rows.
    #[inline(always)]
    pub fn prefetch_factors<S: Simd>(&self, simd: S, rows: Range<usize>) {
        let Weights { planes, row_bytes, .. } = &self.weights;
        let mut at = rows.start * row_bytes[1];
        while at < rows.end * row_bytes[1] {
            simd.prefetch(planes[1].as_ptr().wrapping_add(at));
            simd.prefetch(planes[2].as_ptr().wrapping_add(at));
            at += 64;
        }
    }

    /// Writes an input's results from `row` on, dropping those past the end.
    #[inline(always)]
    pub fn write(&self, input: usize, row: usize, values: &[f32]) {
        assert!(input < self.inputs.len() && self.rows.contains(&row));
        // SAFETY: `multiply` checked the output's size, and these rows are this task's own.
        unsafe {
            let to = self.output.add(input * self.stride + row);
            match row + values.len() <= self.rows.end {
                true => to.copy_from_nonoverlapping(values.as_ptr(), values.len()),
                false => write_part(to, &values[..self.rows.end - row]),
            }
        }
    }

    fn run(&self, isa: Isa, phase: Phase) {
        const F32: usize = Float::F32 as usize;
        const F16: usize = Float::F16 as usize;
        const BF16: usize = Float::BF16 as usize;
        let whole = isa.narrowed(|lanes| self.columns().is_multiple_of(lanes));
        match self.weights.matrix.format {
            Format::Float(Float::F32) => whole.run(FloatProduct::<F32>(self)),
            Format::Float(Float::F16) => whole.run(FloatProduct::<F16>(self)),
            Format::Float(Float::BF16) => whole.run(FloatProduct::<BF16>(self)),
            Format::Transposed(float) => isa.run(TransposedProduct(self, float)),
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
        if let Some((float, bias)) = self.weights.bias {
            self.add_bias(float, bias);
        }
    }

    fn add_bias(&self, float: Float, bias: &[u8]) {
        for row in self.rows.clone() {
            let bias = float.get(bias, row);
            for input in 0..self.inputs.len() {
                // SAFETY: as in `write`.
                unsafe { *self.output.add(input * self.stride + row) += bias };
            }
        }
    }

    fn quantized(&self, decoder: impl Decoder, isa: Isa, phase: Phase) {
        let isa = isa.narrowed(|lanes| self.columns() >= 8 * lanes);
        match phase {
            Phase::Prefill => matrix_matrix(isa, self, decoder),
            Phase::Decode => isa.run(MatrixVector(self, decoder)),
        }
    }
}

/// Kept apart, so that a whole write has a fixed size and needs no call.
#[cold]
#[inline(never)]
unsafe fn write_part(to: *mut f32, values: &[f32]) {
    // SAFETY: the caller has room for the values.
    unsafe { to.copy_from_nonoverlapping(values.as_ptr(), values.len()) }
}

/// Computes all the products of one operand in one parallel step.
pub fn multiply<'a>(
    machine: &Machine,
    operand: &Operand,
    products: impl IntoIterator<Item = Product<'a>>,
) {
    let mut tasks = 0;
    let whole = |Product { weights, inputs, output, stride }: Product<'a>| {
        let Matrix { rows, columns, .. } = weights.matrix;
        assert!(columns == operand.columns() && rows <= stride);
        assert!(inputs.len() * stride <= output.len() + (stride - rows));
        let first_task = tasks;
        tasks += rows.div_ceil(weights.strip_rows(machine.phase));
        let output = output.as_mut_ptr();
        (first_task, Strip { weights, rows: 0..rows, operand, inputs, output, stride })
    };
    let wholes: Vec<_> = products.into_iter().map(whole).collect();
    machine.threads.run(tasks, |task| {
        let (first_task, whole) = &wholes[wholes.partition_point(|whole| whole.0 <= task) - 1];
        let height = whole.weights.strip_rows(machine.phase);
        let start = (task - first_task) * height;
        let rows = start..whole.rows.end.min(start + height);
        Strip { rows, ..whole.clone() }.run(machine.isa, machine.phase);
    });
}
