//! Attention, from the normed residual to the input of its output matrix.

use std::ops::Range;

use siskin_engine::{Phase, Span};
use siskin_model::Attention;

use crate::Kernel;
use crate::kv::TILE;
use crate::matmul::{Inputs, Matmul};
use crate::mixer::MixerInput;
use crate::params::{AttentionParams, AttentionRow, CombineParams, Offset, RopeParams};
use crate::recorder::Recorder;
use crate::scratch::{MAX_SPLITS, STRIP};

/// Some rows of a batch, and where the scratch has them.
struct Strip {
    rows: Range<usize>,
    spans: Vec<Span>,
    /// Of its [`AttentionRow`]s.
    table: Offset,
    /// Whether it has decoded rows that can read the cache together, as drafted ones do.
    shares_splits: bool,
    queries: Offset,
    keys: Offset,
    values: Offset,
    output: Offset,
}

/// Whether these consecutive rows, if they are cut into splits together, each keep their own, and so their bits.
fn share_splits(rows: &[AttentionRow]) -> bool {
    let [first, .., last] = rows else { return false };
    let first_tile = |row: &AttentionRow| row.start / TILE as u32;
    let tiles = last.end.div_ceil(TILE as u32) - first_tile(first);
    rows.iter().all(|row| {
        row.split_tiles == tiles.div_ceil(MAX_SPLITS as u32)
            && (first_tile(row) - first_tile(first)).is_multiple_of(row.split_tiles)
    })
}

impl MixerInput<'_> {
    pub fn attention(&self, attention: &Attention, recorder: &mut Recorder, ubatch: Range<usize>) {
        let queries = recorder.scratch.projected;
        let keys = queries + ubatch.len() * attention.query.rows;
        let values = keys + attention.value.map_or(0, |value| ubatch.len() * value.rows);

        let project =
            |matrix, output| Matmul::new(matrix, self.slot, Inputs::Range(0..ubatch.len()), output);
        let matmuls = attention.projections().zip([queries, keys, values]);
        recorder.matmul(self.input, matmuls.map(|(matrix, output)| project(matrix, output)));

        let strips = |recorder: &Recorder, rows: Range<usize>| {
            let cuts = recorder.ubatches(rows.len(), 0, STRIP);
            Vec::from_iter(cuts.map(|cut| rows.start + cut.start..rows.start + cut.end))
        };
        for stage in self.batch.stages(ubatch.clone(), |rows| strips(recorder, rows)) {
            let strips = Vec::from_iter(strips(recorder, stage).into_iter().map(|rows| {
                let (skipped, shape) = (rows.start - ubatch.start, attention.shape);
                let spans = self.batch.runs(rows.clone(), |_| rows.len());
                let table =
                    Vec::from_iter(spans.iter().flat_map(|span| self.rows(attention, span)));
                Strip {
                    shares_splits: spans.len() == 1 && share_splits(&table),
                    table: recorder.table(&table),
                    queries: queries + skipped * attention.query.rows,
                    keys: keys + skipped * shape.kv_width(),
                    values: values + skipped * shape.kv_width(),
                    output: recorder.scratch.intermediate + skipped * shape.query_width(),
                    rows,
                    spans,
                }
            }));
            strips.iter().for_each(|strip| self.store(attention, recorder, strip));
            strips.into_iter().for_each(|strip| self.attend(attention, recorder, strip));
        }
    }

    /// Norms and rotates a strip's heads, and writes its keys and values to the cache.
    fn store(&self, attention: &Attention, recorder: &mut Recorder, strip: &Strip) {
        let Self { spec, cache, kv, .. } = *self;
        let Strip { rows: ref strip, table: rows, queries, keys, values, .. } = *strip;
        let (heads, rope) = (attention.shape, &spec.ropes[attention.rope]);
        let (ring_tiles, cache) = (kv.ring_tiles(cache), Some(kv.buffer(cache)));
        let params = RopeParams {
            queries,
            keys,
            values,
            query_norm: recorder.vector(attention.query_norm),
            key_norm: recorder.vector(attention.key_norm),
            value_norm: attention.value_norm.into(),
            epsilon: spec.epsilon,
            rotations: recorder.scratch.rotations[attention.rope] + strip.start * rope.pairs() * 2,
            pairs: rope.pairs() as u32,
            distance: rope.distance() as u32,
            rows,
            ring_tiles: ring_tiles as u32,
        };
        let stored = attention.key.map_or(0, |_| 2 * heads.kv_heads);
        let extent = [heads.query_heads + stored, strip.len(), 1];
        recorder.dispatch(Kernel::Rope(heads, params), cache, extent);
    }

    fn attend(&self, attention: &Attention, recorder: &mut Recorder, strip: Strip) {
        let Self { cache, batch, kv, .. } = *self;
        let Strip { rows: strip, spans, table: rows, shares_splits, queries, output, .. } = strip;
        let (heads, ring_tiles, cache) =
            (attention.shape, kv.ring_tiles(cache), Some(kv.buffer(cache)));
        // A prefill has a dispatch for each sequence. Decode takes any sequences together, and
        // always asks for as many splits, so that its dispatches recur from token to token.
        let (groups, max_splits) = match batch.phase {
            Phase::Prefill => (Vec::from_iter(spans.into_iter().map(|span| span.rows)), 1),
            Phase::Decode => {
                let max_splits = MAX_SPLITS.min(ring_tiles);
                let length = recorder.scratch.partial_rows / max_splits;
                let starts = strip.clone().step_by(length);
                (starts.map(|start| start..strip.end.min(start + length)).collect(), max_splits)
            }
        };
        for group in groups {
            let skipped = group.start - strip.start;
            let params = AttentionParams {
                queries: queries + skipped * attention.query.rows,
                partials: recorder.scratch.partials,
                rows: rows + skipped * size_of::<AttentionRow>() / 4,
                row_count: group.len() as u32,
                consecutive: (batch.phase == Phase::Prefill).into(),
                shares_splits: shares_splits.into(),
                ring_tiles: ring_tiles as u32,
                max_splits: max_splits as u32,
                scale: attention.score_scale,
            };
            let extent = [heads.kv_heads, group.len(), max_splits];
            recorder.dispatch(Kernel::Attention(heads, params), cache, extent);

            let params = CombineParams {
                partials: params.partials,
                rows: params.rows,
                max_splits: params.max_splits,
                queries: params.queries,
                sinks: recorder.vector(attention.sinks),
                output: output + skipped * heads.query_width(),
            };
            let extent = [heads.query_heads * group.len(), 1, 1];
            recorder.dispatch(Kernel::Combine(heads, params), None, extent);
        }
    }

    /// Only a row's position decides where its splits fall.
    fn rows(&self, attention: &Attention, span: &Span) -> impl Iterator<Item = AttentionRow> {
        span.rows.clone().map(move |row| {
            let visible = self.batch.visible(row, attention);
            let tiles = visible.end.div_ceil(TILE) - visible.start / TILE;
            let split_tiles = match self.batch.phase {
                // Its one split must also cover the later rows that share its loads.
                Phase::Prefill => i32::MAX as usize,
                Phase::Decode => tiles.div_ceil(MAX_SPLITS),
            };
            AttentionRow {
                position: span.position(row) as u32,
                start: visible.start as u32,
                end: visible.end as u32,
                tiles: self.kv.tile_table(span.sequence, self.cache),
                splits: tiles.div_ceil(split_tiles) as u32,
                split_tiles: split_tiles as u32,
            }
        })
    }
}
