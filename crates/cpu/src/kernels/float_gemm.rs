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

/// How a tile holds its weights, and meets the inputs.
pub(super) trait TileFormat {
    /// The vectors of a panel.
    fn vectors(columns: usize) -> usize;

    /// Fills the tile with the rows from `first` on.
    unsafe fn fill<S: Simd>(simd: S, task: &Task, first: usize, tile: *mut f32);

    /// Takes the inputs from `first` on through the tile of the rows from `row` on. Returns `INPUTS`.
    unsafe fn multiply<S: Simd, const INPUTS: usize>(
        simd: S,
        task: &Task,
        row: usize,
        tile: *mut f32,
        first: usize,
    ) -> usize;
}

pub(super) struct FloatGemm<'a, T>(pub &'a Task<'a>, pub T);

impl<T: TileFormat> Kernel for FloatGemm<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (task, mut memory) = (self.0, TILE.take());
        assert!(task.columns().is_multiple_of(S::LANES));
        memory.resize(memory.len().max(T::vectors(task.columns()) * PANELS), Vector::ZERO);
        let tile = memory.as_mut_ptr().cast::<f32>();
        for row in task.rows.clone().step_by(PANELS * S::LANES) {
            // SAFETY: the tile has its format's vectors for each panel.
            unsafe {
                T::fill(simd, task, row, tile);
                let mut input = 0;
                while input < task.inputs.len() {
                    input += match task.inputs.len() - input {
                        12.. if S::ROOMY => T::multiply::<S, 12>(simd, task, row, tile, input),
                        6.. => T::multiply::<S, 6>(simd, task, row, tile, input),
                        4.. => T::multiply::<S, 4>(simd, task, row, tile, input),
                        _ => T::multiply::<S, 1>(simd, task, row, tile, input),
                    };
                }
            }
        }
        TILE.set(memory);
    }
}

/// `FLOAT` is the weights' [`Float`] as a number.
pub(super) struct F32Tile<const FLOAT: usize>;

impl<const FLOAT: usize> TileFormat for F32Tile<FLOAT> {
    fn vectors(columns: usize) -> usize {
        columns
    }

    #[inline(always)]
    unsafe fn fill<S: Simd>(simd: S, task: &Task, first: usize, tile: *mut f32) {
        // SAFETY: the caller's tile has every column.
        unsafe { widen::<S, FLOAT>(simd, task, first, 0..task.columns(), tile) }
    }

    /// Each result is summed from the first column to the last, whichever inputs are beside it.
    #[inline(always)]
    unsafe fn multiply<S: Simd, const INPUTS: usize>(
        simd: S,
        task: &Task,
        row: usize,
        tile: *mut f32,
        first: usize,
    ) -> usize {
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
