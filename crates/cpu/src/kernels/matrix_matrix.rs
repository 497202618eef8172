//! The prefill product. A tile of weights is unpacked once, with a row in each lane, and then
//! meets all the inputs, a few at a time, in registers.

use std::cell::RefCell;

use siskin_model::Float;

use super::decoders::{Decoder, ROWS, Rows};
use super::matrix_vector::prefetch;
use super::multiply::Strip;
use crate::operand::BLOCK;
use crate::simd::{Kernel, MAX_LANES, PANELS, Simd};

/// For each block and panel: eight vectors of four codes a lane, the scales and the biases.
const RECORD: usize = 10;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "read through pointers")] [u8; 64]);

thread_local! {
    static TILE: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

pub struct MatrixMatrix<'a, D>(pub &'a Strip<'a>, pub D);

impl<D: Decoder> Kernel for MatrixMatrix<'_, D> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let strip = self.0;
        assert!(strip.columns() >= S::SPAN);
        let mut memory = TILE.take();
        let lines = strip.columns() / BLOCK * PANELS * RECORD;
        memory.resize(memory.len().max(lines), Line([0; 64]));
        let tile = Tile { simd, bytes: memory.as_mut_ptr().cast() };

        for row in strip.rows.clone().step_by(PANELS * S::LANES) {
            self.unpack(tile, row);
            let mut input = 0;
            while input < strip.inputs.len() {
                input += match strip.inputs.len() - input {
                    6.. if S::ROOMY => self.block::<S, 6>(tile, row, input),
                    4.. => self.block::<S, 4>(tile, row, input),
                    2.. => self.block::<S, 2>(tile, row, input),
                    _ => self.block::<S, 1>(tile, row, input),
                };
            }
        }
        TILE.set(memory);
    }
}

/// Has a record for each panel and each block of the strip's columns.
#[derive(Clone, Copy)]
struct Tile<S> {
    simd: S,
    bytes: *mut u8,
}

impl<S: Simd> Tile<S> {
    #[inline(always)]
    fn vector(self, block: usize, panel: usize, index: usize) -> *mut u8 {
        self.bytes.wrapping_add(((block * RECORD + index) * PANELS + panel) * 4 * S::LANES)
    }
}

impl<D: Decoder> MatrixMatrix<'_, D> {
    #[inline(always)]
    fn unpack<S: Simd>(&self, tile: Tile<S>, first_row: usize) {
        let (strip, simd) = (self.0, tile.simd);
        let (blocks, quads) = (strip.columns() / BLOCK, S::SPAN / BLOCK);
        for panel in 0..PANELS {
            let (start, end) = (first_row + panel * S::LANES, first_row + (panel + 1) * S::LANES);
            let mut rows = [strip.rows_from(start); MAX_LANES / ROWS];
            for quad in 1..quads {
                rows[quad] = strip.rows_from(start + quad * ROWS);
            }
            if D::PLANAR {
                strip.prefetch_factors(simd, end..end + S::LANES);
            }
            for done in (0..blocks).step_by(quads) {
                // The last span ends with the row, and so may unpack some blocks again.
                let block = done.min(blocks - quads);
                prefetch::<S, D>(simd, strip.row_at(end), S::LANES * done, S::LANES * quads);
                // SAFETY: the span lies inside the rows, and the tile has its blocks.
                unsafe {
                    unpack_codes::<S, D, 0>(tile, &rows, panel, block);
                    unpack_codes::<S, D, 1>(tile, &rows, panel, block);
                    for quad in 0..quads {
                        let factors = self.1.factors(simd, rows[quad], block);
                        for kind in 0..2 {
                            let place = tile.vector(block, panel, 8 + kind).add(16 * quad);
                            simd.store_quads(place, RECORD * PANELS * 4 * S::LANES, factors[kind]);
                        }
                    }
                }
            }
        }
    }

    /// Multiplies the tile by `INPUTS` inputs. Each result is summed block by block, the same
    /// whichever inputs are beside it.
    #[inline(always)]
    fn block<S: Simd, const INPUTS: usize>(
        &self,
        tile: Tile<S>,
        row: usize,
        first: usize,
    ) -> usize {
        let (strip, simd) = (self.0, tile.simd);
        let mut inputs = [&[][..]; INPUTS];
        for at in 0..INPUTS {
            inputs[at] = strip.operand.blocks(strip.inputs[first + at], D::ORDER);
        }
        let mut totals = [[simd.splat(0.0); PANELS]; INPUTS];
        for block in 0..strip.columns() / BLOCK {
            // SAFETY: the tile and the inputs have this block.
            unsafe {
                let mut codes = [std::ptr::null(); INPUTS];
                for at in 0..INPUTS {
                    codes[at] = inputs[at].get_unchecked(block).halves.as_ptr().cast();
                }
                let dots = simd.dot_block(D::CODES, tile.vector(block, 0, 0), codes);
                for at in 0..INPUTS {
                    let input = inputs[at].get_unchecked(block);
                    let (scale, sum) = (simd.splat(input.scale), simd.splat(input.sum));
                    for panel in 0..PANELS {
                        let scales = simd.load(Float::F32, tile.vector(block, panel, 8));
                        let biases = simd.load(Float::F32, tile.vector(block, panel, 9));
                        let dot = simd.mul(simd.finish_dot(D::CODES, dots[at][panel]), scales);
                        let total = simd.mul_add(biases, sum, totals[at][panel]);
                        totals[at][panel] = simd.mul_add(dot, scale, total);
                    }
                }
            }
        }
        for at in 0..INPUTS {
            let mut values = [0.0; PANELS * MAX_LANES];
            for panel in 0..PANELS {
                // SAFETY: `values` has room for every panel.
                unsafe { simd.store(values.as_mut_ptr().add(panel * S::LANES), totals[at][panel]) };
            }
            strip.write(first + at, row, &values[..PANELS * S::LANES]);
        }
        INPUTS
    }
}

/// Transposes one half of each block in a span. That fills the registers, and the compiler drops
/// the decoding of the other half.
#[inline(always)]
unsafe fn unpack_codes<S: Simd, D: Decoder, const HALF: usize>(
    tile: Tile<S>,
    rows: &[Rows; MAX_LANES / ROWS],
    panel: usize,
    block: usize,
) {
    let simd = tile.simd;
    let mut vectors = [simd.zero(); MAX_LANES];
    for lane in 0..S::LANES {
        // SAFETY: the caller's rows have the span.
        vectors[lane] = unsafe { D::codes(simd, rows[lane / ROWS][0][lane % ROWS], block)[HALF] };
    }
    simd.transpose(&mut vectors);
    for lane in (0..S::LANES).step_by(2) {
        [vectors[lane], vectors[lane + 1]] = simd.arrange([vectors[lane], vectors[lane + 1]]);
    }
    for lane in 0..S::LANES {
        let place = tile.vector(block + lane / 4, panel, 4 * HALF + lane % 4);
        // SAFETY: the caller's tile has the span's blocks.
        unsafe { simd.store_bytes(place, vectors[lane]) };
    }
}
