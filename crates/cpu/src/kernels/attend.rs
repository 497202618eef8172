//! Attention of several queries over one KV head, a tile of positions at a time, with a running
//! softmax. Each tile is read once for all the queries.

use std::ops::Range;

use half::f16;
use siskin_model::Float;

use super::rowwise::{exp, reduce};
use crate::cache::{HeadTiles, TILE};
use crate::simd::{Isa, Kernel, MAX_LANES, Simd};

/// Below any score, yet finite, so that a tile that a query cannot see changes nothing.
pub(super) const FLOOR: f32 = -1e30;

pub struct Query<'a> {
    pub values: &'a [f32],
    pub visible: Range<usize>,
}

/// The floats of one query's result: the weighted values, the highest score and the total weight.
pub fn partial_width(head_size: usize) -> usize {
    head_size + 2
}

/// Writes each query's partial result over some splits of tiles. Each split has a softmax of its
/// own, so the bits are the same if other threads take some splits and [`combine`] joins them.
pub fn attend(
    isa: Isa,
    queries: &[Query],
    scale: f32,
    head: HeadTiles,
    splits: &[Range<usize>],
    partials: &mut [f32],
) {
    let isa = isa.narrowed(|lanes| head.size() >= lanes);
    isa.run(Attend { queries, scale, head, tiles: splits[0].clone(), partials });
    let (width, mut later) = (partial_width(head.size()), Vec::new());
    for split in &splits[1..] {
        later.resize(partials.len(), 0.0);
        isa.run(Attend { queries, scale, head, tiles: split.clone(), partials: &mut later });
        isa.vectorize(
            #[inline(always)]
            || {
                for (partial, later) in partials.chunks_exact_mut(width).zip(later.chunks(width)) {
                    let (values, totals) = partial.split_last_chunk_mut().expect("it has totals");
                    merge(values, totals, later);
                }
            },
        );
    }
}

/// Joins one query's partial results, in their order, into its output. A `sink` is one more
/// score, which has no value.
pub fn combine<'a>(
    isa: Isa,
    mut partials: impl Iterator<Item = &'a [f32]>,
    sink: Option<f32>,
    output: &mut [f32],
) {
    let first = partials.next().and_then(<[f32]>::split_last_chunk);
    let (values, &(mut totals)) = first.expect("a query sees its own position");
    output.copy_from_slice(values);
    isa.vectorize(
        #[inline(always)]
        || {
            for later in partials {
                merge(output, &mut totals, later);
            }
            let [top, total] = totals;
            let share = (total + sink.map_or(0.0, |sink| exp(sink - top))).recip();
            output.iter_mut().for_each(|value| *value *= share);
        },
    );
}

/// Adds the partial result of a later split to the values and totals of those before it.
#[inline(always)]
fn merge(values: &mut [f32], [top, total]: &mut [f32; 2], later: &[f32]) {
    let (later_values, &[later_top, later_total]) =
        later.split_last_chunk().expect("a partial has totals");
    let fade = weight(-(later_top - *top).abs());
    let (kept, added, peak) =
        if later_top > *top { (fade, 1.0, later_top) } else { (1.0, fade, *top) };
    for (value, later) in values.iter_mut().zip(later_values) {
        *value = *value * kept + later * added;
    }
    (*top, *total) = (peak, *total * kept + later_total * added);
}

struct Attend<'a> {
    queries: &'a [Query<'a>],
    scale: f32,
    head: HeadTiles<'a>,
    tiles: Range<usize>,
    partials: &'a mut [f32],
}

impl Kernel for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let size = self.head.size();
        for partial in self.partials.chunks_exact_mut(partial_width(size)) {
            partial.fill(0.0);
            partial[size] = FLOOR;
        }
        for tile in self.tiles.clone() {
            let mut query = 0;
            while query < self.queries.len() {
                query += match self.queries.len() - query {
                    6 | 9.. => self.block::<S, 6>(simd, tile, query),
                    4.. => self.block::<S, 4>(simd, tile, query),
                    2.. => self.block::<S, 2>(simd, tile, query),
                    _ => self.block::<S, 1>(simd, tile, query),
                };
            }
        }
    }
}

impl Attend<'_> {
    #[inline(always)]
    fn block<S: Simd, const QUERIES: usize>(
        &mut self,
        simd: S,
        tile: usize,
        first: usize,
    ) -> usize {
        let (size, width) = (self.head.size(), partial_width(self.head.size()));
        let (keys, values) = self.head.tile(tile);
        let queries = &self.queries[first..first + QUERIES];
        let partials = &mut self.partials[first * width..][..QUERIES * width];

        let mut scores = [[0.0; TILE]; QUERIES];
        let mut factors = [queries[0].values; QUERIES];
        for at in 0..QUERIES {
            factors[at] = &queries[at].values[..size];
        }
        add_product(simd, factors, [keys, values], scores.as_flattened_mut(), TILE, TILE);
        for (at, partial) in partials.chunks_exact_mut(width).enumerate() {
            let Range { start, end } = queries[at].visible;
            let within = |position: usize| position.saturating_sub(tile * TILE).min(TILE) as u32;
            weigh(&mut scores[at], self.scale, within(start)..within(end), partial);
        }
        for at in 0..QUERIES {
            factors[at] = &scores[at];
        }
        add_product(simd, factors, [values, self.head.tile(tile + 1).0], partials, width, size);
        QUERIES
    }
}

/// Turns scores into weights, and rescales what came before if the highest score rises.
#[inline(always)]
pub(super) fn weigh(
    scores: &mut [f32; TILE],
    scale: f32,
    visible: Range<u32>,
    partial: &mut [f32],
) {
    let (values, [top, total]) = partial.split_last_chunk_mut().expect("a partial has totals");
    for (at, score) in (0..).zip(scores.iter_mut()) {
        *score = if visible.contains(&at) { *score * scale } else { FLOOR };
    }
    let peak = reduce(scores, *top, |score| score, |a, b| if b > a { b } else { a });
    if peak > *top {
        let fade = weight(*top - peak);
        values.iter_mut().for_each(|value| *value *= fade);
        (*top, *total) = (peak, *total * fade);
    }
    for score in scores.iter_mut() {
        *score = if *score == FLOOR { 0.0 } else { weight(*score - peak) };
    }
    *total += reduce(scores, 0.0, |weight| weight, |a, b| a + b);
}

/// Weights too small to matter become zero, because denormal products are slow.
#[inline(always)]
fn weight(score: f32) -> f32 {
    if score < -40.0 { 0.0 } else { exp(score) }
}

/// Adds `factors[q] * matrix` to the first `columns` of row `q` of `sums`. It asks meanwhile
/// for the next matrix, since hardware prefetchers cannot follow a walk down narrow panels.
#[inline(always)]
fn add_product<S: Simd, const QUERIES: usize>(
    simd: S,
    factors: [&[f32]; QUERIES],
    [matrix, next]: [&[f16]; 2],
    sums: &mut [f32],
    stride: usize,
    columns: usize,
) {
    let depth = matrix.len() / columns;
    assert!(factors.iter().all(|row| row.len() == depth) && columns >= S::LANES);
    assert!(sums.len() >= (QUERIES - 1) * stride + columns);
    let mut column = 0;
    while column + S::LANES <= columns {
        let ahead = next[column * depth..].as_ptr();
        let panel = Panel { factors, matrix: &matrix[column..], ahead, columns, stride };
        let sums = sums[column..].as_mut_ptr();
        // SAFETY: the sizes were checked above, and this many vectors of columns are left.
        column += unsafe {
            match (columns - column) / S::LANES {
                4.. if S::ROOMY || QUERIES <= 2 => panel.add_to::<S, 4>(simd, sums),
                2.. => panel.add_to::<S, 2>(simd, sums),
                _ => panel.add_to::<S, 1>(simd, sums),
            }
        };
    }
    if column < columns {
        // The last vector ends with the row, and only its new lanes count.
        let (start, mut last) = (columns - S::LANES, [[0.0; MAX_LANES]; QUERIES]);
        let (matrix, ahead) = (&matrix[start..], next.as_ptr());
        let panel = Panel { factors, matrix, ahead, columns, stride: MAX_LANES };
        // SAFETY: that vector is inside the rows, and `last` has one for each query.
        unsafe { panel.add_to::<S, 1>(simd, last.as_mut_ptr().cast()) };
        for at in 0..QUERIES {
            let new = &last[at][column - start..S::LANES];
            sums[at * stride + column..].iter_mut().zip(new).for_each(|(sum, new)| *sum += new);
        }
    }
}

struct Panel<'a, const QUERIES: usize> {
    factors: [&'a [f32]; QUERIES],
    matrix: &'a [f16],
    ahead: *const f16,
    columns: usize,
    stride: usize,
}

impl<const QUERIES: usize> Panel<'_, QUERIES> {
    #[inline(always)]
    unsafe fn add_to<S: Simd, const VECTORS: usize>(&self, simd: S, sums: *mut f32) -> usize {
        let mut totals = [[simd.splat(0.0); VECTORS]; QUERIES];
        // SAFETY: the matrix has a row for each factor, and it and the sums have these vectors.
        unsafe {
            for step in 0..self.factors[0].len() {
                let row = self.matrix.as_ptr().add(step * self.columns);
                for line in 0..(VECTORS * S::LANES).div_ceil(32) {
                    simd.prefetch(self.ahead.add(step * VECTORS * S::LANES + 32 * line).cast());
                }
                let mut values = [simd.splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    values[vector] = simd.load(Float::F16, row.add(vector * S::LANES).cast());
                }
                for at in 0..QUERIES {
                    let factor = simd.splat(*self.factors[at].get_unchecked(step));
                    for vector in 0..VECTORS {
                        totals[at][vector] =
                            simd.mul_add(factor, values[vector], totals[at][vector]);
                    }
                }
            }
            for at in 0..QUERIES {
                for vector in 0..VECTORS {
                    let sum = sums.add(at * self.stride + vector * S::LANES);
                    simd.store(
                        sum,
                        simd.add(simd.load(Float::F32, sum.cast()), totals[at][vector]),
                    );
                }
            }
        }
        VECTORS * S::LANES
    }
}
