//! An encoder's matmul with unquantized weights. A tile of them is widened once, with a row in each
//! lane, and then meets all the inputs, a few at a time, in registers.
//!
//! It sums in another order than [`super::float`], which a language model must keep for both phases.

use std::cell::RefCell;
use std::ops::Range;

use siskin_model::Float;

use super::task::Task;
use crate::simd::{Kernel, MAX_LANES, PANELS, Simd};

#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Vector(pub [f32; MAX_LANES]);

impl Vector {
    pub const ZERO: Self = Self([0.0; MAX_LANES]);
}

thread_local! {
    static TILE: RefCell<Vec<Vector>> = const { RefCell::new(Vec::new()) };
}

/// `FLOAT` is a [`Float`] as a number.
pub struct FloatGemm<'a, const FLOAT: usize>(pub &'a Task<'a>);

impl<const FLOAT: usize> Kernel for FloatGemm<'_, FLOAT> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (task, mut memory) = (self.0, TILE.take());
        assert!(task.columns().is_multiple_of(S::LANES));
        memory.resize(memory.len().max(task.columns() * PANELS), Vector::ZERO);
        let tile = memory.as_mut_ptr().cast::<f32>();
        for row in task.rows.clone().step_by(PANELS * S::LANES) {
            // SAFETY: the tile has a vector for each column and panel.
            unsafe {
                widen::<S, FLOAT>(simd, task, row, 0..task.columns(), tile);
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

impl<const FLOAT: usize> FloatGemm<'_, FLOAT> {
    /// Each result is summed from the first column to the last, whichever inputs are beside it.
    #[inline(always)]
    unsafe fn multiply<S: Simd, const INPUTS: usize>(
        &self,
        simd: S,
        row: usize,
        tile: *const f32,
        first: usize,
    ) -> usize {
        let task = self.0;
        let mut inputs = [std::ptr::null::<f32>(); INPUTS];
        for at in 0..INPUTS {
            inputs[at] = task.operand.values(task.inputs[first + at]).as_ptr();
        }
        let mut totals = [[simd.splat(0.0); PANELS]; INPUTS];
        for column in 0..task.columns() {
            let mut weights = [simd.splat(0.0); PANELS];
            // SAFETY: the caller's tile and the inputs have this column.
            unsafe {
                for panel in 0..PANELS {
                    let place = tile.add((column * PANELS + panel) * S::LANES);
                    weights[panel] = simd.load(Float::F32, place.cast());
                }
                for at in 0..INPUTS {
                    let value = simd.splat(*inputs[at].add(column));
                    for panel in 0..PANELS {
                        totals[at][panel] = simd.mul_add(weights[panel], value, totals[at][panel]);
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

/// Lays some columns of the rows from `first` on out by column and panel.
#[inline(always)]
pub(super) unsafe fn widen<S: Simd, const FLOAT: usize>(
    simd: S,
    task: &Task,
    first: usize,
    columns: Range<usize>,
    tile: *mut f32,
) {
    let float = Float::ALL[FLOAT];
    for panel in 0..PANELS {
        for column in columns.clone().step_by(S::LANES) {
            let (mut vectors, mut floats) = ([simd.zero(); MAX_LANES], Vector::ZERO);
            // SAFETY: the columns are a whole number of vectors, and the caller's tile has them.
            unsafe {
                for lane in 0..S::LANES {
                    let row = (first + panel * S::LANES + lane).min(task.rows.end - 1);
                    let weights = task.row_at(row).add(column * float.bytes());
                    simd.prefetch(weights.wrapping_add(256));
                    simd.store(floats.0.as_mut_ptr(), simd.load(float, weights));
                    vectors[lane] = simd.load_bytes(floats.0.as_ptr().cast());
                }
                simd.transpose(&mut vectors);
                for lane in 0..S::LANES {
                    let place = ((column - columns.start + lane) * PANELS + panel) * S::LANES;
                    simd.store_bytes(tile.add(place).cast(), vectors[lane]);
                }
            }
        }
    }
}
