//! One thread's part of a matmul.

use std::ops::Range;

use siskin_engine::Phase;
use siskin_model::{Float, Format, Matrix};
use siskin_pager::HostSlot;

use super::decoders::{ROWS, Rows};
use crate::operand::Operand;
use crate::simd::{MAX_LANES, PANELS, Simd};

/// About the weights that one task takes while decoding.
const TASK_BYTES: usize = 24 << 10;

/// A matrix in memory.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub(super) matrix: Matrix,
    planes: [&'a [u8]; 3],
    row_bytes: [usize; 3],
    bias: Option<(Float, &'a [u8])>,
    scale: f32,
}

impl<'a> Weights<'a> {
    /// Each plane ends in [`HostSlot::OVERREAD`] spare bytes.
    pub fn new(matrix: &Matrix, planes: [&'a [u8]; 3]) -> Self {
        let row_bytes = matrix.format.row_bytes(matrix.columns);
        let ranges = matrix.format.plane_ranges(0..matrix.rows, matrix.columns);
        let padded = ranges.map(|bytes| bytes.len() + HostSlot::OVERREAD);
        assert_eq!(planes.map(<[u8]>::len), padded);
        assert!(matrix.columns.is_multiple_of(matrix.format.block().max(8)));
        Self { matrix: *matrix, planes, row_bytes, bias: None, scale: 1.0 }
    }

    pub fn in_slot(matrix: &Matrix, slot: &'a HostSlot) -> Self {
        let planes = [0, 1, 2].map(|plane| slot.padded_piece(matrix.first_piece + plane));
        let bias = matrix.bias.zip(matrix.bias_piece().map(|piece| slot.piece(piece)));
        let scale = matrix.scale_piece().map_or(1.0, |piece| Float::F32.get(slot.piece(piece), 0));
        Self { bias, scale, ..Self::new(matrix, planes) }
    }

    /// The rows that one task takes: whole tiles of the phase's kernel.
    pub(super) fn task_rows(&self, phase: Phase) -> usize {
        match phase {
            // Long enough for the part of a column to be read as a run.
            _ if matches!(self.matrix.format, Format::Transposed(_)) => 256,
            Phase::Prefill => PANELS * MAX_LANES,
            Phase::Decode => (TASK_BYTES / self.row_bytes[0]).max(1).next_multiple_of(ROWS),
        }
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        let planes = self.planes.map(|plane| &plane[..plane.len() - HostSlot::OVERREAD]);
        self.matrix.format.decode_row(planes, row, values);
        values.iter_mut().for_each(|value| *value *= self.scale);
    }

    /// What a row has in each plane.
    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> [&'a [u8]; 3] {
        let [codes, scales, biases] =
            self.matrix.format.plane_ranges(row..row + 1, self.matrix.columns);
        [&self.planes[0][codes], &self.planes[1][scales], &self.planes[2][biases]]
    }
}

/// One task: some rows of the weights against all the inputs. It alone writes those outputs.
#[derive(Clone)]
pub(super) struct Task<'a> {
    pub weights: Weights<'a>,
    pub rows: Range<usize>,
    pub operand: &'a Operand,
    pub inputs: &'a [u32],
    pub output: *mut f32,
    pub stride: usize,
}

// SAFETY: the pointer is used only to write the task's own rows, and each task has other rows.
unsafe impl Sync for Task<'_> {}

impl Task<'_> {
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
        // SAFETY: `matmul` checked the output's size, and these rows are this task's own.
        unsafe {
            let to = self.output.add(input * self.stride + row);
            match row + values.len() <= self.rows.end {
                true => to.copy_from_nonoverlapping(values.as_ptr(), values.len()),
                false => write_part(to, &values[..self.rows.end - row]),
            }
        }
    }

    /// The same for results with a row in each lane.
    #[inline(always)]
    pub fn write_panels<S: Simd>(
        &self,
        simd: S,
        input: usize,
        row: usize,
        panels: [S::Floats; PANELS],
    ) {
        let mut values = [0.0; PANELS * MAX_LANES];
        for panel in 0..PANELS {
            // SAFETY: `values` has room for every panel.
            unsafe { simd.store(values.as_mut_ptr().add(panel * S::LANES), panels[panel]) };
        }
        self.write(input, row, &values[..PANELS * S::LANES]);
    }

    /// Finishes the outputs of a matrix that has a scale or a bias of its own.
    pub fn scale_and_bias(&self) {
        let Weights { bias, scale, .. } = self.weights;
        if bias.is_none() && scale == 1.0 {
            return;
        }
        const RUN: usize = PANELS * MAX_LANES;
        for first in self.rows.clone().step_by(RUN) {
            let (count, mut biases) = (RUN.min(self.rows.end - first), [0.0; RUN]);
            if let Some((float, bias)) = bias {
                (0..count).for_each(|at| biases[at] = float.get(bias, first + at));
            }
            for input in 0..self.inputs.len() {
                // SAFETY: as in `write`.
                let outputs = unsafe {
                    std::slice::from_raw_parts_mut(
                        self.output.add(input * self.stride + first),
                        count,
                    )
                };
                outputs.iter_mut().zip(biases).for_each(|(it, bias)| *it = *it * scale + bias);
            }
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
