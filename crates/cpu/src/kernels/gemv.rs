//! The decode matmul: weights go from memory through registers once, four rows at a time.
//! The rows' integer sums are packed into one vector, so that they share all the work in floats.
//! That work is in the order of [`super::summation`]. Several inputs share the unpacking.

use siskin_model::Float;

use super::decoders::{Decoder, Header, ROWS, Rows};
use super::summation::Term;
use super::task::Task;
use crate::kernels::q8::BLOCK;
use crate::operand::Fields;
use crate::simd::{Kernel, MAX_LANES, Simd};

/// Weights are asked for at least this many bytes before their use.
const AHEAD: usize = 4096;
/// The most inputs that share a pass over the weights.
const MAX_INPUTS: usize = 8;

/// Zeros, then ones. A vector loaded from inside it masks its first lanes.
static RAMP: [[f32; MAX_LANES]; 2] = [[0.0; MAX_LANES], [1.0; MAX_LANES]];

pub struct Gemv<'a, D>(pub &'a Task<'a>, pub D);

impl<D: Decoder> Kernel for Gemv<'_, D> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let task = self.0;
        assert!(task.columns() >= S::SPAN);
        let fields = |&input: &u32| task.operand.fields(input, D::ORDER);
        // A single input has a loop of its own, which keeps its total in a register.
        if let [input] = task.inputs {
            return self.pass::<S, 1>(simd, 0, &[fields(input)]);
        }
        for (first, inputs) in (0..).step_by(MAX_INPUTS).zip(task.inputs.chunks(MAX_INPUTS)) {
            let mut all = [fields(&inputs[0]); MAX_INPUTS];
            for (place, input) in all.iter_mut().zip(inputs) {
                *place = fields(input);
            }
            self.pass::<S, MAX_INPUTS>(simd, first, &all[..inputs.len()]);
        }
    }
}

impl<D: Decoder> Gemv<'_, D> {
    /// Multiplies all the task's rows by up to `N` inputs, from number `first` on.
    #[inline(always)]
    fn pass<S: Simd, const N: usize>(&self, simd: S, first: usize, inputs: &[Fields]) {
        let task = self.0;
        let ahead = AHEAD.div_ceil(task.columns() / BLOCK * D::BYTES / 8).max(ROWS);
        for row in task.rows.clone().step_by(ROWS) {
            if D::PLANAR {
                task.prefetch_factors(simd, row + ahead..row + ahead + ROWS);
            }
            let mut totals = [simd.splat(0.0); N];
            self.rows(simd, task.rows_from(row), task.row_at(row + ahead), inputs, &mut totals);
            for (at, &total) in totals[..inputs.len()].iter().enumerate() {
                task.write(first + at, row, &simd.sum_quads(total));
            }
        }
    }

    #[inline(always)]
    fn rows<S: Simd>(
        &self,
        simd: S,
        rows: Rows,
        ahead: *const u8,
        inputs: &[Fields],
        totals: &mut [S::Floats],
    ) {
        let (blocks, quads) = (self.0.columns() / BLOCK, S::SPAN / BLOCK);
        // SAFETY: the rows and the inputs have `blocks` blocks, and each span lies in them.
        unsafe {
            let step = quads.max(D::BLOCKS);
            for first in 0..blocks / step {
                let header = D::header(simd, rows, first * step);
                for span in 0..step / quads {
                    let block = first * step + span * quads;
                    prefetch::<S, D>(simd, ahead, ROWS * block, ROWS * quads);
                    self.add_span(simd, rows, &header, inputs, block, None, totals);
                }
            }
            let done = blocks / step * step;
            if D::BLOCKS < quads && done < blocks {
                // The last span ends with the row, and the blocks that it repeats are masked.
                prefetch::<S, D>(simd, ahead, ROWS * done, ROWS * (quads - 1));
                let ramp = RAMP.as_ptr().cast::<f32>().add(MAX_LANES - 4 * (done + quads - blocks));
                let (header, mask) = (D::header(simd, rows, 0), simd.load(Float::F32, ramp.cast()));
                self.add_span(simd, rows, &header, inputs, blocks - quads, Some(mask), totals);
            }
        }
    }

    /// Adds each block's terms to its quad of each input's total, where the mask allows.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "they are the registers of one loop")]
    unsafe fn add_span<S: Simd>(
        &self,
        simd: S,
        rows: Rows,
        header: &Header<S>,
        inputs: &[Fields],
        block: usize,
        mask: Option<S::Floats>,
        totals: &mut [S::Floats],
    ) {
        // SAFETY: the caller's rows and inputs have the span.
        unsafe {
            // Written out, because the compiler leaves a loop over a long decoder, and its results in memory.
            let codes: [_; ROWS] = [
                D::codes(simd, rows[0][0], block),
                D::codes(simd, rows[0][1], block),
                D::codes(simd, rows[0][2], block),
                D::codes(simd, rows[0][3], block),
            ];
            let [scale, bias] = self.1.factors(simd, rows, header, block, 1);
            let [first_scale, own_bias] =
                if D::SPLIT { self.1.factors(simd, rows, header, block, 0) } else { [scale, bias] };
            let first_bias = simd.mul_add(bias, simd.splat(-1.0), own_bias);
            for (input, total) in inputs.iter().zip(totals) {
                let first = simd.load_bytes(input.halves[0].as_ptr().add(block * (BLOCK / 2)));
                let last = simd.load_bytes(input.halves[1].as_ptr().add(block * (BLOCK / 2)));
                // Unless the halves are split, both go into the second total.
                let mut dots = [[simd.zero(); ROWS]; 2];
                for r in 0..ROWS {
                    dots[usize::from(!D::SPLIT)][r] =
                        simd.dot(D::CODES, simd.zero(), codes[r][0], first);
                    dots[1][r] = simd.dot(D::CODES, dots[1][r], codes[r][1], last);
                }
                let input_scale = simd.spread_blocks(input.scales.as_ptr().add(block));
                if D::SPLIT {
                    let input_sum = simd.spread_blocks(input.first_sums.as_ptr().add(block));
                    let dot = simd.fold_dots(D::CODES, dots[0]);
                    let term =
                        Term { dot, scale: first_scale, bias: first_bias, input_scale, input_sum };
                    *total = term.masked(simd, mask).add_to(simd, *total);
                }
                let input_sum = simd.spread_blocks(input.sums.as_ptr().add(block));
                let dot = simd.fold_dots(D::CODES, dots[1]);
                let term = Term { dot, scale, bias, input_scale, input_sum };
                *total = term.masked(simd, mask).add_to(simd, *total);
            }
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
