//! Splits matrix products into strips, and sends each to the kernel for its format and phase.

use std::ops::Range;

use siskin_engine::Phase;
use siskin_model::{Float, Format, Matrix};
use siskin_pager::HostSlot;

use super::decoders::{Affine, Decoder, Ggml, ROWS, Rows};
use super::float::FloatProduct;
use super::matrix_matrix::MatrixMatrix;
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
}

impl<'a> Weights<'a> {
    /// Each plane ends in [`HostSlot::OVERREAD`] spare bytes.
    pub fn new(matrix: &Matrix, planes: [&'a [u8]; 3]) -> Self {
        let row_bytes = matrix.format.row_bytes(matrix.columns);
        let padded = row_bytes.map(|bytes| matrix.rows * bytes + HostSlot::OVERREAD);
        assert_eq!(planes.map(<[u8]>::len), padded);
        assert!(matrix.columns.is_multiple_of(matrix.format.block().max(8)));
        Self { matrix: *matrix, planes, row_bytes }
    }

    pub fn in_slot(matrix: &Matrix, slot: &'a HostSlot) -> Self {
        Self::new(matrix, [0, 1, 2].map(|plane| slot.padded_piece(matrix.first_piece + plane)))
    }

    /// The rows that one task takes: whole tiles of the phase's kernel.
    fn strip_rows(&self, phase: Phase) -> usize {
        match phase {
            Phase::Prefill => PANELS * MAX_LANES,
            Phase::Decode => (STRIP_BYTES / self.row_bytes[0]).max(1).next_multiple_of(ROWS),
        }
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        self.matrix.format.decode_row(self.planes, row, values);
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

    /// Where a row's codes would start, for hints.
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
            Format::Q4_0 => self.quantized(Ggml::<false>, isa, phase),
            Format::Q8_0 => self.quantized(Ggml::<true>, isa, phase),
            Format::Affine { bits: 4, scales } => {
                self.quantized(Affine::<false>(scales), isa, phase)
            }
            Format::Affine { scales, .. } => self.quantized(Affine::<true>(scales), isa, phase),
        }
    }

    fn quantized(&self, decoder: impl Decoder, isa: Isa, phase: Phase) {
        let isa = isa.narrowed(|lanes| self.columns() >= 8 * lanes);
        match phase {
            Phase::Prefill => isa.run(MatrixMatrix(self, decoder)),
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
