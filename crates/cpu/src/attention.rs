//! The attention block.

use std::ops::Range;

use siskin_engine::{Batch, LOGIT_ROWS, Span};
use siskin_model::{Attention, Heads, Rope};
use siskin_pager::HostSlot;

use crate::cache::{KeysAndValues, LayerCache, TILE};
use crate::kernels::attend::{Query, attend, combine, partial_width};
use crate::kernels::matmul::{Matmul, matmul};
use crate::kernels::rowwise;
use crate::machine::Machine;
use crate::scratch::Scratch;

/// A context is cut into this many splits at most, which the threads share for a single row.
const MAX_SPLITS: usize = 32;
/// Joining shorter splits would slow a prefill's attention by more than 3%.
const MIN_SPLIT_TILES: usize = 4;
/// The queries that one prefill task takes through a head's tiles.
const TASK_QUERIES: usize = 32;

/// Enough for a tile of rows with their splits joined, or for a few rows with their splits apart.
pub fn workspace_floats(heads: Heads) -> usize {
    TILE.max(MAX_SPLITS) * heads.query_heads * partial_width(heads.size)
}

pub struct AttentionLayer<'a> {
    pub machine: &'a Machine,
    pub spec: &'a Attention,
    pub rope: &'a Rope,
    pub cache: usize,
    pub slot: &'a HostSlot,
    pub batch: &'a Batch,
    /// The ubatch's rows.
    pub inputs: &'a [u32],
}

/// Rows that continue one sequence, inside one tile of its cache.
struct Run {
    /// Counted from the start of the ubatch.
    rows: Range<usize>,
    /// The first row, counted in the batch.
    batch_row: usize,
    position: usize,
}

impl AttentionLayer<'_> {
    /// Takes a ubatch of the batch's rows from `scratch.input` to `scratch.intermediate`.
    pub fn run(&self, scratch: &mut Scratch, caches: &mut [Vec<LayerCache>], ubatch: Range<usize>) {
        let Self { machine, spec, slot, inputs, .. } = *self;
        let (query_width, kv_width) = (spec.query.rows, spec.shape.kv_width());
        let (queries, rest) = scratch.projected.split_at_mut(ubatch.len() * query_width);
        let (keys, values) =
            rest[..2 * ubatch.len() * kv_width].split_at_mut(ubatch.len() * kv_width);

        let matmuls = [
            Some(Matmul::new(&spec.query, slot, inputs, queries)),
            spec.key.map(|key| Matmul::new(&key, slot, inputs, keys)),
            spec.value.map(|value| Matmul::new(&value, slot, inputs, values)),
        ];
        matmul(machine, &scratch.input, matmuls.into_iter().flatten());
        let rows = (queries.chunks_exact_mut(query_width).zip(keys.chunks_exact_mut(kv_width)))
            .zip(values.chunks_exact_mut(kv_width));
        machine.threads.each(ubatch.clone().zip(rows), |(row, ((queries, keys), values))| {
            self.finish_heads(row, queries, keys, values);
        });

        // Writing and attending alternate, so that no row overwrites what another still needs.
        let longest = |position| TILE - position % TILE;
        let by_tile = |rows| self.batch.runs(rows, longest).into_iter().map(|it| it.rows).collect();
        for stage in self.batch.stages(ubatch.clone(), by_tile) {
            let spans = self.batch.runs(stage, longest);
            let LayerCache::Attention(cache) = &mut caches[spans[0].sequence][self.cache] else {
                unreachable!("the cache was made for this layer")
            };
            let runs = spans.iter().map(|Span { rows, first_position, .. }| Run {
                rows: rows.start - ubatch.start..rows.end - ubatch.start,
                batch_row: rows.start,
                position: *first_position,
            });
            if spec.key.is_some() {
                runs.clone().for_each(|run| self.store(&run, cache, keys, values));
            }
            let output = scratch.intermediate.values_mut();
            runs.for_each(|run| self.attend(&run, cache, queries, &mut scratch.workspace, output));
        }

        scratch.intermediate.fill(machine, [ubatch.len(), spec.output.columns], |row, outputs| {
            if spec.shape.gated {
                let size = spec.shape.size;
                let heads = queries[row * query_width..].chunks_exact(2 * size);
                for (output, head) in outputs.chunks_exact_mut(size).zip(heads) {
                    rowwise::scale_by(machine.isa, output, &head[size..], rowwise::sigmoid);
                }
            }
        });
    }

    /// Norms and rotates one row's heads.
    fn finish_heads(&self, row: usize, queries: &mut [f32], keys: &mut [f32], values: &mut [f32]) {
        let Self { machine, spec, rope, .. } = *self;
        let owned = if spec.key.is_some() { keys.len() } else { 0 };
        let (keys, values) = (&mut keys[..owned], &mut values[..owned]);
        if spec.value.is_none() {
            values.copy_from_slice(keys);
        }
        let rotations = &self.batch.rotations[spec.rope][row * rope.pairs()..][..rope.pairs()];
        let (size, stride) = (spec.shape.size, spec.shape.query_stride());
        for (heads, stride, norm) in
            [(queries, stride, spec.query_norm), (keys, size, spec.key_norm)]
        {
            for head in heads.chunks_exact_mut(stride) {
                machine.norm(&mut head[..size], norm);
                rowwise::rotate(machine.isa, &mut head[..rope.lanes], rope.pairing, rotations);
            }
        }
        if spec.value_norm {
            for head in values.chunks_exact_mut(spec.shape.size) {
                rowwise::norm(machine.isa, head, None, machine.epsilon);
            }
        }
    }

    fn store(&self, run: &Run, cache: &mut KeysAndValues, keys: &[f32], values: &[f32]) {
        let Heads { kv_heads, size, .. } = self.spec.shape;
        self.machine.threads.each(cache.tile_mut(run.position).enumerate(), |(head, mut tile)| {
            for (position, row) in (run.position..).zip(run.rows.clone()) {
                let at = (row * kv_heads + head) * size;
                tile.write(position, &keys[at..at + size], &values[at..at + size]);
            }
        });
    }

    /// The tiles that a run sees, cut alike for every position of its own tile. So a row's splits
    /// are the same whether it is decoded, or prefilled with any others.
    fn splits(&self, run: &Run) -> Vec<Range<usize>> {
        let end = self.batch.visible(run.batch_row, self.spec).end.div_ceil(TILE);
        let tiles = self.spec.visible(run.position / TILE * TILE).start / TILE..end;
        let length = tiles.len().div_ceil(MAX_SPLITS).max(MIN_SPLIT_TILES);
        tiles.clone().step_by(length).map(|start| start..tiles.end.min(start + length)).collect()
    }

    fn attend(
        &self,
        run: &Run,
        cache: &KeysAndValues,
        queries: &[f32],
        partials: &mut [f32],
        output: &mut [f32],
    ) {
        let Self { machine, spec, .. } = *self;
        let (Heads { query_heads, kv_heads, size, .. }, group) = (spec.shape, spec.shape.group());
        let (splits, width) = (self.splits(run), partial_width(size));

        // Many rows make tasks enough, and each then takes its queries through all the splits.
        let is_few = run.rows.len() <= LOGIT_ROWS && run.rows.len() * splits.len() <= TILE;
        let split_groups = splits.chunks(if is_few { 1 } else { splits.len() });
        let split_groups = Vec::from_iter(split_groups);

        // Partial results are laid out by group of splits, KV head, row and query head.
        let head_queries = run.rows.len() * group;
        let partials = &mut partials[..split_groups.len() * kv_heads * head_queries * width];
        let heads = partials.chunks_exact_mut(head_queries * width).enumerate();
        let tasks = heads.flat_map(|(at, partials)| {
            let blocks = partials.chunks_mut(TASK_QUERIES * width).enumerate();
            blocks.map(move |(block, partials)| {
                (at / kv_heads, at % kv_heads, block * TASK_QUERIES, partials)
            })
        });
        machine.threads.each(tasks, |(split_group, head, first, partials)| {
            let query = |at: usize| {
                let start =
                    ((run.rows.start + at / group) * query_heads + head * group + at % group)
                        * spec.shape.query_stride();
                Query {
                    values: &queries[start..start + size],
                    visible: self.batch.visible(run.batch_row + at / group, spec),
                }
            };
            let queries: Vec<_> = (first..first + partials.len() / width).map(query).collect();
            attend(
                machine.isa,
                &queries,
                spec.score_scale,
                cache.head(head),
                split_groups[split_group],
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
                let sink = spec.sinks.map(|sinks| machine.vectors[sinks.0][head]);
                combine(machine.isa, parts, sink, output);
            },
        );
    }
}
