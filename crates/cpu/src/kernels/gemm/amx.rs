//! Multiplies an unpacked tile by sixteen inputs at a time, with AMX making the integer sums.
//!
//! Every block has scales of its own, so its sums must come back to the vector registers. A run of
//! blocks goes through the matrix unit while the run before it is scaled and added.

use std::mem::MaybeUninit;

use siskin_model::Float;

use super::{Tile, Totals, add_all};
use crate::kernels::q8::{BLOCK, Q8Block};
use crate::kernels::summation::{Term, blocks_of, partials};
use crate::simd::amx::{Amx, Dots, INPUTS, Inputs, Tiles};
use crate::simd::{Kernel, MAX_LANES, PANELS, Simd};

/// Fewer inputs are not worth a tile.
const FEWEST: usize = 10;
/// The blocks whose sums wait in the first-level cache together.
const RUN: usize = 4;
/// The inputs whose totals fit in the registers.
const HALF: usize = INPUTS / 2;

/// Returns how many of the first inputs it took.
pub(super) fn multiply(amx: Amx, tile: Tile) -> usize {
    match tile.task.inputs.len() {
        ..FEWEST => 0,
        _ => amx.enter(Multiply(tile, amx.tiles())),
    }
}

struct Multiply<'a>(Tile<'a>, Tiles);

impl Kernel for Multiply<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> usize {
        let (count, mut first) = (self.0.task.inputs.len(), 0);
        while first + FEWEST <= count {
            self.group(simd, first);
            first += INPUTS;
        }
        first.min(count)
    }
}

impl Multiply<'_> {
    /// In the order of [`crate::kernels::summation`]. Inputs past the end stand for the last one.
    #[inline(always)]
    fn group<S: Simd>(&self, simd: S, first: usize) {
        let Tile { task, row, order, .. } = self.0;
        let count = INPUTS.min(task.inputs.len() - first);
        let mut inputs = [&[][..]; INPUTS];
        for at in 0..INPUTS {
            inputs[at] = task.operand.blocks(task.inputs[first + at.min(count - 1)], order);
        }
        let zeros = [[[simd.splat(0.0); PANELS]; HALF]; 2];
        let (mut results, mut dots) =
            (zeros, [const { [const { MaybeUninit::uninit() }; RUN] }; 2]);
        let mut staged = [Inputs([[0; BLOCK]; INPUTS]); RUN];
        for partial in 0..partials::<S>() {
            let (mut blocks, mut totals) = (blocks_of::<S>(partial, task.columns() / BLOCK), zeros);
            let (mut earlier, mut earlier_count) = ([0; RUN], 0);
            for turn in 0.. {
                let (mut run, mut length) = ([0; RUN], 0);
                for (place, block) in run.iter_mut().zip(&mut blocks) {
                    (*place, length) = (block, length + 1);
                }
                // SAFETY: the tile and the inputs have these blocks, and each sum is made before it is read.
                unsafe {
                    self.start::<S>(&inputs, &run[..length], &mut staged, &mut dots[turn % 2]);
                    for half in 0..2 {
                        self.add(
                            simd,
                            &inputs,
                            half,
                            &earlier[..earlier_count],
                            &dots[1 - turn % 2],
                            &mut totals[half],
                        );
                    }
                }
                if length == 0 {
                    break;
                }
                (earlier, earlier_count) = (run, length);
            }
            for half in 0..2 {
                add_all(simd, &mut results[half], &totals[half]);
            }
        }
        for at in 0..count {
            let mut values = [0.0; PANELS * MAX_LANES];
            for panel in 0..PANELS {
                // SAFETY: `values` has room for every panel.
                unsafe {
                    simd.store(
                        values.as_mut_ptr().add(panel * S::LANES),
                        results[at / HALF][at % HALF][panel],
                    )
                };
            }
            task.write(first + at, row, &values);
        }
    }

    /// An expert's inputs lie anywhere, and a tile needs them evenly spaced.
    #[inline(always)]
    unsafe fn start<S: Simd>(
        &self,
        inputs: &[&[Q8Block]; INPUTS],
        run: &[usize],
        staged: &mut [Inputs; RUN],
        dots: &mut [MaybeUninit<Dots>; RUN],
    ) {
        // SAFETY: the caller's tile and inputs have the blocks.
        unsafe {
            for (staged, &block) in staged.iter_mut().zip(run) {
                for at in 0..INPUTS {
                    staged.0[at] = bytemuck::cast(inputs[at].get_unchecked(block).halves);
                }
            }
            for (at, &block) in run.iter().enumerate() {
                let (codes, dots) = (self.0.vector::<S>(false, block, 0, 0), dots[at].as_mut_ptr());
                match at % 2 {
                    0 => self.1.dot_block::<0>(codes, &staged[at], dots),
                    _ => self.1.dot_block::<1>(codes, &staged[at], dots),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add<S: Simd>(
        &self,
        simd: S,
        inputs: &[&[Q8Block]; INPUTS],
        half: usize,
        run: &[usize],
        dots: &[MaybeUninit<Dots>; RUN],
        totals: &mut Totals<S, HALF>,
    ) {
        let mut own = *totals;
        for (&block, dots) in run.iter().zip(dots) {
            // SAFETY: the caller's tile and inputs have the block, and its sums have been made.
            unsafe {
                for at in 0..HALF {
                    let input = inputs[half * HALF + at].get_unchecked(block);
                    for panel in 0..PANELS {
                        let dot = dots.assume_init_ref().0[panel][half * HALF + at].as_ptr();
                        let term = Term {
                            dot: simd.to_floats(simd.load_bytes(dot.cast())),
                            scale: simd
                                .load(Float::F32, self.0.vector::<S>(false, block, panel, 8)),
                            bias: simd.load(Float::F32, self.0.vector::<S>(false, block, panel, 9)),
                            input_scale: simd.splat(input.scale),
                            input_sum: simd.splat(input.sum),
                        };
                        own[at][panel] = term.add_to(simd, own[at][panel]);
                    }
                }
            }
        }
        *totals = own;
    }
}
