//! The prefill matmul. A tile of weights is unpacked once, with a row in each lane, and then
//! meets all the inputs, a few at a time, in registers. Only the unpacking knows the format.

use std::cell::RefCell;

use siskin_model::Float;

use super::decoders::{Decoder, ROWS, Rows};
use super::gemv::prefetch;
use super::summation::{Term, blocks_of, partial_of, partials};
use super::task::Task;
use crate::kernels::q8::{BLOCK, Q8Block};
use crate::operand::Order;
use crate::simd::{Codes, Isa, Kernel, MAX_LANES, PANELS, Simd};

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "read through pointers")] [u8; 64]);

thread_local! {
    static TILE: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

pub fn gemm<D: Decoder>(isa: Isa, task: &Task, decoder: D) {
    const NIBBLES: usize = Codes::Nibbles as usize;
    const SMALL: usize = Codes::Small as usize;
    const BYTES: usize = Codes::Bytes as usize;
    let mut memory = TILE.take();
    let lines = task.columns() / BLOCK * PANELS * record(D::SPLIT);
    memory.resize(memory.len().max(lines), Line([0; 64]));
    let mut tile =
        Tile { task, row: task.rows.start, order: D::ORDER, bytes: memory.as_mut_ptr().cast() };
    while tile.row < task.rows.end {
        isa.run(Unpack(tile, decoder));
        tile.row += match (D::CODES, D::SPLIT) {
            (Codes::Nibbles, false) => isa.run(Multiply::<NIBBLES, false>(tile)),
            (Codes::Nibbles, true) => isa.run(Multiply::<NIBBLES, true>(tile)),
            (Codes::Small, false) => isa.run(Multiply::<SMALL, false>(tile)),
            (Codes::Small, true) => isa.run(Multiply::<SMALL, true>(tile)),
            (Codes::Bytes, false) => isa.run(Multiply::<BYTES, false>(tile)),
            (Codes::Bytes, true) => unreachable!("no format is like that"),
        };
    }
    TILE.set(memory);
}

/// The vectors of each block and panel: eight of four codes a lane, the scales and the biases.
/// A split block adds the scales of its first half, and what that half's biases exceed those by.
const fn record(split: bool) -> usize {
    if split { 12 } else { 10 }
}

/// Some rows of a task. Its memory has a record for each panel and each block.
#[derive(Clone, Copy)]
struct Tile<'a> {
    task: &'a Task<'a>,
    row: usize,
    order: Order,
    bytes: *mut u8,
}

impl Tile<'_> {
    #[inline(always)]
    fn vector<S: Simd>(self, split: bool, block: usize, panel: usize, index: usize) -> *mut u8 {
        self.bytes.wrapping_add(((block * record(split) + index) * PANELS + panel) * 4 * S::LANES)
    }
}

struct Unpack<'a, D>(Tile<'a>, D);

impl<D: Decoder> Kernel for Unpack<'_, D> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { task, row, .. } = self.0;
        let (blocks, quads) = (task.columns() / BLOCK, S::SPAN / BLOCK);
        let step = quads.max(D::BLOCKS);
        assert!(blocks >= step);
        for panel in 0..PANELS {
            let (start, end) = (row + panel * S::LANES, row + (panel + 1) * S::LANES);
            let mut rows = [task.rows_from(start); MAX_LANES / ROWS];
            for quad in 1..quads {
                rows[quad] = task.rows_from(start + quad * ROWS);
            }
            if D::PLANAR {
                task.prefetch_factors(simd, end..end + S::LANES);
            }
            for done in (0..blocks).step_by(step) {
                // The last span ends with the row, and so may unpack some blocks again.
                let first = if D::BLOCKS < quads { done.min(blocks - quads) } else { done };
                // SAFETY: the spans lie inside the rows, and the tile has their blocks.
                unsafe {
                    for span in 0..step / quads {
                        prefetch::<S, D>(
                            simd,
                            task.row_at(end),
                            S::LANES * (done + span * quads),
                            S::LANES * quads,
                        );
                        self.codes::<S, 0>(simd, &rows, panel, first + span * quads);
                        self.codes::<S, 1>(simd, &rows, panel, first + span * quads);
                    }
                    for quad in 0..quads {
                        self.factors(simd, rows[quad], panel, quad, first);
                    }
                }
            }
        }
    }
}

impl<D: Decoder> Unpack<'_, D> {
    /// Transposes one half of each block in a span. That fills the registers, and the compiler
    /// drops the decoding of the other half.
    #[inline(always)]
    unsafe fn codes<S: Simd, const HALF: usize>(
        &self,
        simd: S,
        rows: &[Rows; MAX_LANES / ROWS],
        panel: usize,
        block: usize,
    ) {
        let mut vectors = [simd.zero(); MAX_LANES];
        for lane in 0..S::LANES {
            // SAFETY: the caller's rows have the span.
            vectors[lane] =
                unsafe { D::codes(simd, rows[lane / ROWS][0][lane % ROWS], block)[HALF] };
        }
        simd.transpose(&mut vectors);
        for lane in (0..S::LANES).step_by(2) {
            [vectors[lane], vectors[lane + 1]] = simd.arrange([vectors[lane], vectors[lane + 1]]);
        }
        for lane in 0..S::LANES {
            let place = self.0.vector::<S>(D::SPLIT, block + lane / 4, panel, 4 * HALF + lane % 4);
            // SAFETY: the caller's tile has the span's blocks.
            unsafe { simd.store_bytes(place, vectors[lane]) };
        }
    }

    /// Stores one quad of the factors of each block in a span, or in a superblock if that is longer.
    #[inline(always)]
    unsafe fn factors<S: Simd>(
        &self,
        simd: S,
        rows: Rows,
        panel: usize,
        quad: usize,
        first: usize,
    ) {
        let (quads, stride) = (S::SPAN / BLOCK, record(D::SPLIT) * PANELS * 4 * S::LANES);
        // SAFETY: the caller's rows and tile have these blocks.
        unsafe {
            let header = D::header(simd, rows, first);
            for span in 0..D::BLOCKS.div_ceil(quads) {
                let block = first + span * quads;
                let [scales, biases] = self.1.factors(simd, rows, &header, block, 1);
                let [own_scales, own_biases] = if D::SPLIT {
                    self.1.factors(simd, rows, &header, block, 0)
                } else {
                    [scales, biases]
                };
                let all = [
                    scales,
                    biases,
                    own_scales,
                    simd.mul_add(biases, simd.splat(-1.0), own_biases),
                ];
                for index in 8..record(D::SPLIT) {
                    let place = self.0.vector::<S>(D::SPLIT, block, panel, index).add(16 * quad);
                    simd.store_quads(place, stride, all[index - 8]);
                }
            }
        }
    }
}

/// For each input and panel.
type Totals<S, const INPUTS: usize> = [[<S as Simd>::Floats; PANELS]; INPUTS];

#[inline(always)]
fn add_all<S: Simd, const INPUTS: usize>(
    simd: S,
    totals: &mut Totals<S, INPUTS>,
    more: &Totals<S, INPUTS>,
) {
    for at in 0..INPUTS {
        for panel in 0..PANELS {
            totals[at][panel] = simd.add(totals[at][panel], more[at][panel]);
        }
    }
}

/// `CODES` is a [`Codes`] as a number. The output is the tile's height.
struct Multiply<'a, const CODES: usize, const SPLIT: bool>(Tile<'a>);

impl<const CODES: usize, const SPLIT: bool> Kernel for Multiply<'_, CODES, SPLIT> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> usize {
        let (inputs, mut input) = (self.0.task.inputs.len(), 0);
        while input < inputs {
            input += match inputs - input {
                6.. if S::ROOMY => self.block::<S, 6>(simd, input),
                4.. => self.block::<S, 4>(simd, input),
                2.. => self.block::<S, 2>(simd, input),
                _ => self.block::<S, 1>(simd, input),
            };
        }
        PANELS * S::LANES
    }
}

impl<const CODES: usize, const SPLIT: bool> Multiply<'_, CODES, SPLIT> {
    /// Multiplies the tile by `INPUTS` inputs. Each result is summed in the order of
    /// [`super::summation`], whichever inputs are beside it.
    #[inline(always)]
    fn block<S: Simd, const INPUTS: usize>(&self, simd: S, first: usize) -> usize {
        let Tile { task, row, order, .. } = self.0;
        let mut inputs = [&[][..]; INPUTS];
        for at in 0..INPUTS {
            inputs[at] = task.operand.blocks(task.inputs[first + at], order);
        }
        let (blocks, zeros) = (task.columns() / BLOCK, [[simd.splat(0.0); PANELS]; INPUTS]);
        let mut results = zeros;
        if S::ROOMY && !SPLIT {
            // One partial sum at a time stays in registers, which is a quarter faster.
            for partial in 0..partials::<S>() {
                let mut totals = zeros;
                for block in blocks_of::<S>(partial, blocks) {
                    // SAFETY: the tile and the inputs have this block.
                    unsafe { self.add_block(simd, &inputs, block, &mut totals) };
                }
                add_all(simd, &mut results, &totals);
            }
        } else {
            // They would spill all the same, so the blocks may as well be read in order.
            let mut totals = [zeros; MAX_LANES / ROWS];
            for block in 0..blocks {
                let totals = &mut totals[partial_of::<S>(block, blocks)];
                // SAFETY: as above.
                unsafe { self.add_block(simd, &inputs, block, totals) };
            }
            for totals in &totals[..partials::<S>()] {
                add_all(simd, &mut results, totals);
            }
        }
        for at in 0..INPUTS {
            task.write_panels(simd, first + at, row, results[at]);
        }
        INPUTS
    }

    #[inline(always)]
    unsafe fn add_block<S: Simd, const INPUTS: usize>(
        &self,
        simd: S,
        inputs: &[&[Q8Block]; INPUTS],
        block: usize,
        totals: &mut Totals<S, INPUTS>,
    ) {
        // SAFETY: the caller's tile and inputs have this block.
        unsafe {
            if SPLIT {
                self.add::<S, INPUTS, 1>(simd, inputs, block, 0, totals);
                self.add::<S, INPUTS, 1>(simd, inputs, block, 1, totals);
            } else {
                self.add::<S, INPUTS, 2>(simd, inputs, block, 0, totals);
            }
        }
    }

    /// Adds `HALVES` of a block, from number `half` on.
    #[inline(always)]
    unsafe fn add<S: Simd, const INPUTS: usize, const HALVES: usize>(
        &self,
        simd: S,
        inputs: &[&[Q8Block]; INPUTS],
        block: usize,
        half: usize,
        totals: &mut Totals<S, INPUTS>,
    ) {
        let (tile, size, is_last) = (self.0, Codes::ALL[CODES], half + HALVES == 2);
        let factors = if is_last { 8 } else { 10 };
        // SAFETY: the caller's tile and inputs have this block.
        unsafe {
            let mut codes = [std::ptr::null(); INPUTS];
            for at in 0..INPUTS {
                codes[at] = inputs[at].get_unchecked(block).halves[half..].as_ptr().cast();
            }
            let dots = simd.dot_block::<INPUTS, HALVES>(
                size,
                tile.vector::<S>(SPLIT, block, 0, 4 * half),
                codes,
            );
            for at in 0..INPUTS {
                let input = inputs[at].get_unchecked(block);
                let input_scale = simd.splat(input.scale);
                let input_sum = simd.splat(if is_last { input.sum } else { input.first_sum });
                for panel in 0..PANELS {
                    let scale = tile.vector::<S>(SPLIT, block, panel, factors);
                    let bias = tile.vector::<S>(SPLIT, block, panel, factors + 1);
                    let term = Term {
                        dot: simd.finish_dot(size, dots[at][panel]),
                        scale: simd.load(Float::F32, scale),
                        bias: simd.load(Float::F32, bias),
                        input_scale,
                        input_sum,
                    };
                    totals[at][panel] = term.add_to(simd, totals[at][panel]);
                }
            }
        }
    }
}
