//! The decode product: weights go from memory through registers once, a few rows at a time.

use siskin_model::Float;

use super::decoders::Decoder;
use super::multiply::Strip;
use crate::operand::{BLOCK, Fields};
use crate::simd::{Kernel, MAX_LANES, Simd};

pub const ROWS: usize = 4;
/// Weights are asked for at least this many bytes before their use.
const AHEAD: usize = 4096;

/// Zeros, then ones. A vector loaded from inside it masks its first lanes.
static RAMP: [[f32; MAX_LANES]; 2] = [[0.0; MAX_LANES], [1.0; MAX_LANES]];

pub struct MatrixVector<'a, D>(pub &'a Strip<'a>, pub D);

impl<D: Decoder> Kernel for MatrixVector<'_, D> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let strip = self.0;
        assert!(strip.columns() >= S::SPAN);
        let ahead = AHEAD.div_ceil(strip.columns() / BLOCK * D::BLOCK_BYTES).max(ROWS);
        for (at, &input) in strip.inputs.iter().enumerate() {
            let input = strip.operand.fields(input, D::ORDER);
            for row in strip.rows.clone().step_by(ROWS) {
                strip.write(at, row, &self.rows(simd, row, ahead, input));
            }
        }
    }
}

impl<D: Decoder> MatrixVector<'_, D> {
    #[inline(always)]
    fn rows<S: Simd>(&self, simd: S, row: usize, ahead: usize, input: Fields) -> [f32; ROWS] {
        let (strip, columns) = (self.0, self.0.columns());
        let rows = [strip.row(row), strip.row(row + 1), strip.row(row + 2), strip.row(row + 3)];
        let ahead = strip.planes_at(row + ahead);
        let mut totals = [simd.splat(0.0); ROWS];

        let mut done = 0;
        while done < columns {
            // The last span ends with the row, and the blocks that it repeats are masked.
            let column = done.min(columns - S::SPAN);
            prefetch::<S, D>(simd, ahead, ROWS * done, ROWS * S::SPAN);
            // SAFETY: the rows and the input have `columns` values, and the span lies in them.
            unsafe {
                let first = simd.load_bytes(input.halves[0].as_ptr().add(column / 2));
                let last = simd.load_bytes(input.halves[1].as_ptr().add(column / 2));
                let mut scales = simd.spread_blocks(input.scales.as_ptr().add(column / BLOCK));
                let sums = simd.spread_blocks(input.sums.as_ptr().add(column / BLOCK));
                // A block has four lanes, and its sum must count once.
                let mut sums = simd.mul(sums, simd.splat(0.25));
                if column < done {
                    let ramp = RAMP.as_ptr().cast::<f32>().add(MAX_LANES - (done - column) / 8);
                    let mask = simd.load(Float::F32, ramp.cast());
                    (scales, sums) = (simd.mul(scales, mask), simd.mul(sums, mask));
                }
                let offsets = simd.mul(sums, simd.splat(D::offset::<S>()));

                for r in 0..ROWS {
                    let span = D::decode(simd, rows[r], column);
                    let dot = simd.dot(D::WIDE, simd.zero(), span.codes[0], first);
                    let dot = simd.finish_dot(D::WIDE, simd.dot(D::WIDE, dot, span.codes[1], last));
                    totals[r] =
                        simd.mul_add(simd.mul_add(dot, scales, offsets), span.scales, totals[r]);
                    if D::BIASED {
                        totals[r] = simd.mul_add(span.biases, sums, totals[r]);
                    }
                }
            }
            done += S::SPAN;
        }
        [simd.sum(totals[0]), simd.sum(totals[1]), simd.sum(totals[2]), simd.sum(totals[3])]
    }
}

/// Asks for `count` weights from number `first` on, counting through consecutive rows. Hardware
/// prefetchers lose track of several short rows read side by side.
#[inline(always)]
pub fn prefetch<S: Simd, D: Decoder>(simd: S, planes: [*const u8; 3], first: usize, count: usize) {
    let codes = planes[0].wrapping_add(first / BLOCK * D::BLOCK_BYTES);
    for line in 0..(count / BLOCK * D::BLOCK_BYTES).div_ceil(64) {
        simd.prefetch(codes.wrapping_add(64 * line));
    }
    if D::BIASED {
        for line in 0..count.div_ceil(32 * 64) {
            simd.prefetch(planes[1].wrapping_add(first / 32 + 64 * line));
            simd.prefetch(planes[2].wrapping_add(first / 32 + 64 * line));
        }
    }
}
