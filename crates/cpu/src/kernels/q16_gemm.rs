//! A tower's matmul with weights of 16 bits. Both sides are [quantized](super::q16), since x86
//! multiplies such integers twice as fast as floats. A tile of weights has a row in each lane.

use siskin_model::Float;

use super::float_gemm::{TileFormat, Vector, widen};
use super::q16::{self, BLOCK};
use super::rowwise::ROUNDER;
use super::task::Task;
use crate::simd::{PANELS, Simd};

/// The vectors of each block and panel: those with two codes a lane, and then the scales.
const RECORD: usize = BLOCK / 2 + 1;

#[inline(always)]
fn vector<S: Simd>(tile: *mut f32, block: usize, index: usize, panel: usize) -> *mut u8 {
    tile.wrapping_add(((block * RECORD + index) * PANELS + panel) * S::LANES).cast()
}

/// `FLOAT` is the weights' [`Float`] as a number.
pub(super) struct Q16Tile<const FLOAT: usize>;

impl<const FLOAT: usize> TileFormat for Q16Tile<FLOAT> {
    fn vectors(columns: usize) -> usize {
        columns.div_ceil(BLOCK) * RECORD
    }

    #[inline(always)]
    unsafe fn fill<S: Simd>(simd: S, task: &Task, first: usize, tile: *mut f32) {
        let mut widened = [Vector::ZERO; BLOCK * PANELS];
        let widened = widened.as_mut_ptr().cast::<f32>();
        for (block, start) in (0..task.columns()).step_by(BLOCK).enumerate() {
            let columns = start..task.columns().min(start + BLOCK);
            // SAFETY: `widened` has room for a block, and the caller's tile has its record.
            unsafe {
                widen::<S, FLOAT>(simd, task, first, columns.clone(), widened);
                for panel in 0..PANELS {
                    let place = |column| widened.add((column * PANELS + panel) * S::LANES);
                    let mut squares = [simd.splat(0.0); 4];
                    for column in (0..columns.len()).step_by(4) {
                        for at in 0..4 {
                            let weights = simd.load(Float::F32, place(column + at).cast());
                            squares[at] = simd.mul_add(weights, weights, squares[at]);
                        }
                    }
                    let ([a, b, c, d], mut lanes) = (squares, Vector::ZERO.0);
                    simd.store(lanes.as_mut_ptr(), simd.add(simd.add(a, b), simd.add(c, d)));
                    let scales = vector::<S>(tile, block, RECORD - 1, panel).cast::<f32>();
                    for lane in 0..S::LANES {
                        *scales.add(lane) = q16::scale(lanes[lane]);
                        lanes[lane] = (*scales.add(lane)).recip();
                    }
                    let inverse = simd.load(Float::F32, lanes.as_ptr().cast());
                    for pair in 0..columns.len() / 2 {
                        let mut codes = [simd.zero(); 2];
                        for at in 0..2 {
                            let weights = simd.load(Float::F32, place(2 * pair + at).cast());
                            let rounded = simd.mul_add(weights, inverse, simd.splat(ROUNDER));
                            simd.store(lanes.as_mut_ptr(), rounded);
                            codes[at] = simd.load_bytes(lanes.as_ptr().cast());
                        }
                        let low = simd.and(codes[0], simd.splat_word(0xffff));
                        let both = simd.or(low, simd.shift_up(codes[1], 16));
                        simd.store_bytes(vector::<S>(tile, block, pair, panel), both);
                    }
                }
            }
        }
    }

    /// Each result is summed from the first block to the last, whichever inputs are beside it.
    #[inline(always)]
    unsafe fn multiply<S: Simd, const INPUTS: usize>(
        simd: S,
        task: &Task,
        row: usize,
        tile: *mut f32,
        first: usize,
    ) -> usize {
        let (mut codes, mut scales) = ([std::ptr::null(); INPUTS], [&[][..]; INPUTS]);
        for at in 0..INPUTS {
            let input = task.operand.q16(task.inputs[first + at]);
            (codes[at], scales[at]) = (input.codes.as_ptr(), input.scales);
        }
        let mut totals = [[simd.splat(0.0); PANELS]; INPUTS];
        for (block, start) in (0..task.columns()).step_by(BLOCK).enumerate() {
            let mut dots = [[simd.zero(); PANELS]; INPUTS];
            // SAFETY: the caller's tile and the inputs have this block.
            unsafe {
                for pair in 0..BLOCK.min(task.columns() - start) / 2 {
                    let mut weights = [simd.zero(); PANELS];
                    for panel in 0..PANELS {
                        weights[panel] = simd.load_bytes(vector::<S>(tile, block, pair, panel));
                    }
                    for at in 0..INPUTS {
                        let values = simd.splat_bytes(codes[at].add(start + 2 * pair).cast());
                        for panel in 0..PANELS {
                            dots[at][panel] =
                                simd.dot_pairs(dots[at][panel], weights[panel], values);
                        }
                    }
                }
                for at in 0..INPUTS {
                    let input_scale = simd.splat(*scales[at].get_unchecked(block));
                    for panel in 0..PANELS {
                        let scale =
                            simd.load(Float::F32, vector::<S>(tile, block, RECORD - 1, panel));
                        let dot = simd.mul(simd.to_floats(dots[at][panel]), scale);
                        totals[at][panel] = simd.mul_add(dot, input_scale, totals[at][panel]);
                    }
                }
            }
        }
        for at in 0..INPUTS {
            task.write_panels(simd, first + at, row, totals[at]);
        }
        INPUTS
    }
}
