//! A tower's matmul with weights of 16 bits. Both sides are [quantized](super::q16), since x86
//! multiplies such integers twice as fast as floats. A tile of weights has a row in each lane.

use std::cell::RefCell;

use siskin_model::Float;

use super::float_gemm::{Vector, widen};
use super::q16::{self, BLOCK};
use super::rowwise::ROUNDER;
use super::task::Task;
use crate::simd::{Kernel, PANELS, Simd};

/// The vectors of each block and panel: those with two codes a lane, and then the scales.
const RECORD: usize = BLOCK / 2 + 1;

thread_local! {
    static TILE: RefCell<Vec<Vector>> = const { RefCell::new(Vec::new()) };
}

/// `FLOAT` is a [`Float`] as a number.
pub struct Q16Gemm<'a, const FLOAT: usize>(pub &'a Task<'a>);

impl<const FLOAT: usize> Kernel for Q16Gemm<'_, FLOAT> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (task, mut memory) = (self.0, TILE.take());
        assert!(task.columns().is_multiple_of(S::LANES));
        let vectors = task.columns().div_ceil(BLOCK) * RECORD * PANELS;
        memory.resize(memory.len().max(vectors), Vector::ZERO);
        let tile = Tile(memory.as_mut_ptr().cast());
        for row in task.rows.clone().step_by(PANELS * S::LANES) {
            // SAFETY: the tile has a record for each block and panel.
            unsafe {
                self.quantize(simd, row, tile);
                let mut input = 0;
                while input < task.inputs.len() {
                    input += match task.inputs.len() - input {
                        12.. if S::ROOMY => self.multiply::<S, 12>(simd, row, tile, input),
                        6.. => self.multiply::<S, 6>(simd, row, tile, input),
                        4.. => self.multiply::<S, 4>(simd, row, tile, input),
                        _ => self.multiply::<S, 1>(simd, row, tile, input),
                    };
                }
            }
        }
        TILE.set(memory);
    }
}

#[derive(Clone, Copy)]
struct Tile(*mut u8);

impl Tile {
    #[inline(always)]
    fn vector<S: Simd>(self, block: usize, index: usize, panel: usize) -> *mut u8 {
        self.0.wrapping_add(((block * RECORD + index) * PANELS + panel) * 4 * S::LANES)
    }
}

impl<const FLOAT: usize> Q16Gemm<'_, FLOAT> {
    /// Fills the tile with the rows from `first` on.
    #[inline(always)]
    unsafe fn quantize<S: Simd>(&self, simd: S, first: usize, tile: Tile) {
        let (task, mut widened) = (self.0, [Vector::ZERO; BLOCK * PANELS]);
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
                    let scales = tile.vector::<S>(block, RECORD - 1, panel).cast::<f32>();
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
                        simd.store_bytes(tile.vector::<S>(block, pair, panel), both);
                    }
                }
            }
        }
    }

    /// Each result is summed from the first block to the last, whichever inputs are beside it.
    #[inline(always)]
    unsafe fn multiply<S: Simd, const INPUTS: usize>(
        &self,
        simd: S,
        row: usize,
        tile: Tile,
        first: usize,
    ) -> usize {
        let task = self.0;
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
                        weights[panel] = simd.load_bytes(tile.vector::<S>(block, pair, panel));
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
                            simd.load(Float::F32, tile.vector::<S>(block, RECORD - 1, panel));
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
