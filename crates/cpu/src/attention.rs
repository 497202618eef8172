//! The attention block.

use std::ops::Range;

use siskin_engine::{Phase, Segment, Step};
use siskin_model::{Attention, Heads, Rope};
use siskin_pager::HostSlot;

use crate::cache::{LayerCache, TILE};
use crate::kernels::attend::{Query, attend, combine, partial_width};
use crate::kernels::multiply::{Product, multiply};
use crate::kernels::rowwise;
use crate::machine::Machine;
use crate::scratch::{STRIP, Scratch};

/// A decoded token's context is split among workers into about this many spans at most.
const MAX_SPANS: usize = 32;
/// The queries that one prefill task takes through a head's tiles.
const TASK_QUERIES: usize = 32;

/// Room for a tile of rows with one span each, or for one row with all its spans.
pub fn partial_floats(heads: Heads) -> usize {
    TILE.max(MAX_SPANS + 1) * heads.query_heads * partial_width(heads.size)
}

pub struct Block<'a> {
    pub machine: &'a Machine,
    pub spec: &'a Attention,
    pub rope: &'a Rope,
    pub layer: usize,
    pub slot: &'a HostSlot,
    pub step: &'a Step,
    /// The numbers from zero up.
    pub counting: &'a [u32],
}

/// Rows that continue one sequence, inside one tile of its cache.
struct Run {
    /// Counted from the start of the strip.
    rows: Range<usize>,
    position: usize,
}

impl Block<'_> {
    pub fn run(&self, scratch: &mut Scratch, caches: &mut [Vec<LayerCache>]) {
        let Self { machine, spec, .. } = *self;
        let (rows, width) = (self.step.rows(), spec.output.rows);
        scratch.input.fill_normed(machine, &scratch.stream, &self.counting[..rows], spec.norm);
        for start in (0..rows).step_by(STRIP) {
            self.strip(scratch, caches, start..rows.min(start + STRIP));
        }
        let stream = scratch.stream[..rows * width].chunks_exact_mut(width);
        machine.threads.each(
            stream.zip(scratch.branch.chunks_exact_mut(width)),
            |(stream, branch)| {
                machine.norm(branch, spec.output_norm);
                rowwise::accumulate(machine.isa, stream, branch, spec.branch_scale, 1.0);
            },
        );
    }

    fn strip(&self, scratch: &mut Scratch, caches: &mut [Vec<LayerCache>], strip: Range<usize>) {
        let Self { machine, spec, slot, .. } = *self;
        let (query_width, kv_width) = (spec.shape.query_width(), spec.shape.kv_width());
        let (queries, rest) = scratch.projected.split_at_mut(strip.len() * query_width);
        let (keys, values) =
            rest[..2 * strip.len() * kv_width].split_at_mut(strip.len() * kv_width);

        let inputs = &self.counting[strip.clone()];
        let products = [
            Some(Product::new(&spec.query, slot, inputs, queries)),
            Some(Product::new(&spec.key, slot, inputs, keys)),
            spec.value.map(|value| Product::new(&value, slot, inputs, values)),
        ];
        multiply(machine, &scratch.input, products.into_iter().flatten());
        let rows = (queries.chunks_exact_mut(query_width).zip(keys.chunks_exact_mut(kv_width)))
            .zip(values.chunks_exact_mut(kv_width));
        machine.threads.each(strip.clone().zip(rows), |(row, ((queries, keys), values))| {
            self.finish_heads(row, queries, keys, values);
        });

        // Writing and attending alternate, so that no row overwrites what another still needs.
        let prefill = self.step.phase == Phase::Prefill;
        let longest = |position| if prefill { TILE - position % TILE } else { 1 };
        for Segment { sequence, rows, first_position } in self.step.runs(strip.clone(), longest) {
            let rows = rows.start - strip.start..rows.end - strip.start;
            let run = Run { rows, position: first_position };
            let cache = &mut caches[sequence][self.layer];
            self.store(&run, cache, keys, values);
            self.attend(&run, cache, queries, &mut scratch.partials, scratch.hidden.values_mut());
        }

        scratch.hidden.fill(machine, [strip.len(), query_width], |_, _| {});
        let output = &mut scratch.branch[strip.start * spec.output.rows..];
        let product = Product::new(&spec.output, slot, &self.counting[..strip.len()], output);
        multiply(machine, &scratch.hidden, [product]);
    }

    /// Norms and rotates one row's heads.
    fn finish_heads(&self, row: usize, queries: &mut [f32], keys: &mut [f32], values: &mut [f32]) {
        let Self { machine, spec, rope, .. } = *self;
        if spec.value.is_none() {
            values.copy_from_slice(keys);
        }
        let rotations = &self.step.rotations[spec.rope][row * rope.pairs..][..rope.pairs];
        for (heads, norm) in [(queries, spec.query_norm), (keys, spec.key_norm)] {
            for head in heads.chunks_exact_mut(spec.shape.size) {
                machine.norm(head, norm);
                rowwise::rotate(machine.isa, head, rope.pairing, rotations);
            }
        }
        if spec.value_norm {
            for head in values.chunks_exact_mut(spec.shape.size) {
                rowwise::norm(machine.isa, head, None, machine.epsilon);
            }
        }
    }

    fn store(&self, run: &Run, cache: &mut LayerCache, keys: &[f32], values: &[f32]) {
        let Heads { kv_heads, size, .. } = self.spec.shape;
        self.machine.threads.each(cache.tile_mut(run.position).enumerate(), |(head, mut tile)| {
            for (position, row) in (run.position..).zip(run.rows.clone()) {
                let at = (row * kv_heads + head) * size;
                tile.write(position, &keys[at..at + size], &values[at..at + size]);
            }
        });
    }

    /// The tiles that a run sees, cut at places that only its position decides.
    fn spans(&self, run: &Run) -> Vec<Range<usize>> {
        let tiles = self.spec.visible(run.position).start / TILE..run.position / TILE + 1;
        let length = match self.step.phase {
            Phase::Prefill => tiles.len(),
            Phase::Decode => tiles.len().div_ceil(MAX_SPANS).max(2),
        };
        tiles.clone().step_by(length).map(|start| start..tiles.end.min(start + length)).collect()
    }

    fn attend(
        &self,
        run: &Run,
        cache: &LayerCache,
        queries: &[f32],
        partials: &mut [f32],
        output: &mut [f32],
    ) {
        let Self { machine, spec, .. } = *self;
        let (Heads { query_heads, kv_heads, size }, group) = (spec.shape, spec.shape.group());
        let (spans, width) = (self.spans(run), partial_width(size));

        // Partial results are laid out by span, KV head, row and query head.
        let head_queries = run.rows.len() * group;
        let partials = &mut partials[..spans.len() * kv_heads * head_queries * width];
        let heads = partials.chunks_exact_mut(head_queries * width).enumerate();
        let tasks = heads.flat_map(|(at, partials)| {
            let blocks = partials.chunks_mut(TASK_QUERIES * width).enumerate();
            blocks.map(move |(block, partials)| {
                (at / kv_heads, at % kv_heads, block * TASK_QUERIES, partials)
            })
        });
        machine.threads.each(tasks, |(span, head, first, partials)| {
            let query = |at: usize| {
                let start =
                    ((run.rows.start + at / group) * query_heads + head * group + at % group)
                        * size;
                Query {
                    values: &queries[start..start + size],
                    visible: spec.visible(run.position + at / group),
                }
            };
            let queries: Vec<_> = (first..first + partials.len() / width).map(query).collect();
            attend(
                machine.isa,
                &queries,
                spec.score_scale,
                cache.head(head),
                spans[span].clone(),
                partials,
            );
        });

        let heads = output[run.rows.start * query_heads * size..].chunks_exact_mut(size);
        machine.threads.each(
            heads.take(run.rows.len() * query_heads).enumerate(),
            |(at, output)| {
                let (row, head) = (at / query_heads, at % query_heads);
                let first = head / group * head_queries + row * group + head % group;
                let parts =
                    partials.chunks_exact(width).skip(first).step_by(kv_heads * head_queries);
                combine(parts, output);
            },
        );
    }
}
