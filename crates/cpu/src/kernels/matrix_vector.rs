//! The decode product: weights go from memory through registers once, four rows at a time.
//! The rows' integer sums are folded into one vector, so that they share all the work in floats.

use siskin_model::Float;

use super::decoders::{Decoder, Header, ROWS, Rows};
use super::multiply::Strip;
use crate::operand::{BLOCK, Fields};
use crate::simd::{Kernel, MAX_LANES, Simd};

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
        let ahead = AHEAD.div_ceil(strip.columns() / BLOCK * D::BYTES / 8).max(ROWS);
        for (at, &input) in strip.inputs.iter().enumerate() {
            let input = strip.operand.fields(input, D::ORDER);
            for row in strip.rows.clone().step_by(ROWS) {
                if D::PLANAR {
                    strip.prefetch_factors(simd, row + ahead..row + ahead + ROWS);
                }
                let sums = self.rows(simd, strip.rows_from(row), strip.row_at(row + ahead), input);
                strip.write(at, row, &sums);
            }
        }
    }
}

impl<D: Decoder> MatrixVector<'_, D> {
    #[inline(always)]
    fn rows<S: Simd>(&self, simd: S, rows: Rows, ahead: *const u8, input: Fields) -> [f32; ROWS] {
        let (blocks, quads) = (self.0.columns() / BLOCK, S::SPAN / BLOCK);
        let mut total = simd.splat(0.0);
        // SAFETY: the rows and the input have `blocks` blocks, and each span lies in them.
        unsafe {
            let step = quads.max(D::BLOCKS);
            for first in 0..blocks / step {
                let header = D::header(simd, rows, first * step);
                for span in 0..step / quads {
                    let block = first * step + span * quads;
                    prefetch::<S, D>(simd, ahead, ROWS * block, ROWS * quads);
                    total = simd.add(total, self.span(simd, rows, &header, input, block));
                }
            }
            let done = blocks / step * step;
            if D::BLOCKS < quads && done < blocks {
                // The last span ends with the row, and the blocks that it repeats are masked.
                prefetch::<S, D>(simd, ahead, ROWS * done, ROWS * (quads - 1));
                let ramp = RAMP.as_ptr().cast::<f32>().add(MAX_LANES - 4 * (done + quads - blocks));
                let span = self.span(simd, rows, &D::header(simd, rows, 0), input, blocks - quads);
                total = simd.mul_add(span, simd.load(Float::F32, ramp.cast()), total);
            }
        }
        simd.sum_quads(total)
    }

    /// What each block adds to each row.
    #[inline(always)]
    unsafe fn span<S: Simd>(
        &self,
        simd: S,
        rows: Rows,
        header: &Header<S>,
        input: Fields,
        block: usize,
    ) -> S::Floats {
        // SAFETY: the caller's rows and input have the span.
        unsafe {
            let first = simd.load_bytes(input.halves[0].as_ptr().add(block * (BLOCK / 2)));
            let last = simd.load_bytes(input.halves[1].as_ptr().add(block * (BLOCK / 2)));
            // Unless the halves are split, both go into the second total.
            let mut dots = [[simd.zero(); ROWS]; 2];
            for r in 0..ROWS {
                let codes = D::codes(simd, rows[0][r], block);
                dots[usize::from(!D::SPLIT)][r] = simd.dot(D::CODES, simd.zero(), codes[0], first);
                dots[1][r] = simd.dot(D::CODES, dots[1][r], codes[1], last);
            }
            let scale = simd.spread_blocks(input.scales.as_ptr().add(block));
            let [scales, biases] = self.1.factors(simd, rows, header, block, 1);
            let mut total = simd.mul(biases, simd.spread_blocks(input.sums.as_ptr().add(block)));
            if D::SPLIT {
                let [scales, own_biases] = self.1.factors(simd, rows, header, block, 0);
                let excess = simd.mul_add(biases, simd.splat(-1.0), own_biases);
                total = simd.mul_add(
                    excess,
                    simd.spread_blocks(input.first_sums.as_ptr().add(block)),
                    total,
                );
                total =
                    simd.mul_add(simd.fold_dots(D::CODES, dots[0]), simd.mul(scales, scale), total);
            }
            simd.mul_add(simd.fold_dots(D::CODES, dots[1]), simd.mul(scales, scale), total)
        }
    }
}

/// Asks for `count` blocks from number `first` on, counting through consecutive rows. Hardware
/// prefetchers lose track of several short rows read side by side.
#[inline(always)]
pub fn prefetch<S: Simd, D: Decoder>(simd: S, rows: *const u8, first: usize, count: usize) {
    let codes = rows.wrapping_add(first / ROWS * (ROWS * D::BYTES / 8));
    for line in 0..(count * D::BYTES / 8).div_ceil(64) {
        simd.prefetch(codes.wrapping_add(64 * line));
    }
}
