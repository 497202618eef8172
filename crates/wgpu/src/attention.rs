//! Attention, from the normed stream to the input of its output matrix.

use std::ops::Range;

use siskin_engine::Phase;
use siskin_model::{Attention, Pairing};

use crate::kernels::Kernel;
use crate::mixer::Block;
use crate::products::{Inputs, Product};
use crate::recorder::{NONE, Recorder, float};
use crate::scratch::STRIP;

/// The positions that a workgroup takes at a time.
const TILE: usize = 64;
/// A decoded token's context is split among at most this many workgroups for each KV head.
pub const MAX_SPANS: usize = 32;

/// A strip is written before it attends, so a ring has that much more than its window.
pub fn ring_positions(attention: &Attention, context: usize) -> usize {
    attention.window.map_or(context, |window| context.min(window + STRIP))
}

impl Block<'_> {
    pub fn attention(&self, attention: &Attention, recorder: &mut Recorder, strip: Range<usize>) {
        let Self { spec, slot, step, .. } = *self;
        let (heads, rope) = (attention.shape, &spec.ropes[attention.rope]);
        let queries = recorder.at.projected;
        let keys = queries + strip.len() * attention.query.rows;
        let values = keys + attention.value.map_or(0, |value| strip.len() * value.rows);

        let product =
            |matrix, output| Product::new(matrix, slot, Inputs::Run(strip.clone()), output);
        let value = attention.value.map(|matrix| product(matrix, values));
        let products = [product(attention.query, queries), product(attention.key, keys)];
        recorder.multiply(step.phase, recorder.at.input, products.into_iter().chain(value));

        let longest = if step.phase == Phase::Prefill { STRIP } else { 1 };
        for run in step.runs(strip.clone(), |_| longest) {
            let cache = &self.caches[run.sequence][self.layer];
            let (skipped, position) = (run.rows.start - strip.start, run.first_position);
            let queries = queries + skipped * attention.query.rows;
            let ring = ring_positions(attention, cache.context);
            let parameters = [
                queries,
                keys + skipped * heads.kv_width(),
                values + skipped * heads.kv_width(),
                recorder.vector(attention.query_norm),
                recorder.vector(attention.key_norm),
                attention.value_norm.into(),
                float(spec.epsilon),
                recorder.at.rotations[attention.rope] + run.rows.start * rope.pairs() * 2,
                rope.pairs(),
                if rope.pairing == Pairing::Neighbours { 1 } else { rope.lanes / 2 },
                position,
                ring,
            ];
            let groups = [heads.query_heads + 2 * heads.kv_heads, run.rows.len(), 1];
            recorder.dispatch(Kernel::Heads(heads), Some(&cache.memory), &parameters, groups);

            let tiles = position / TILE + 1 - attention.visible(position).start / TILE;
            let (span_tiles, spans) = match step.phase {
                Phase::Prefill => (NONE / 2, 1),
                Phase::Decode => {
                    (tiles.div_ceil(MAX_SPANS), tiles.div_ceil(tiles.div_ceil(MAX_SPANS)))
                }
            };
            let (window, partials) = (attention.window.unwrap_or(NONE), recorder.at.partials);
            let scale = float(attention.score_scale);
            let parameters = [queries, partials, position, window, ring, span_tiles, spans, scale];
            let groups = [heads.kv_heads, run.rows.len(), spans];
            recorder.dispatch(Kernel::Attend(heads), Some(&cache.memory), &parameters, groups);

            let parameters = [
                partials,
                spans,
                queries,
                recorder.vector(attention.sinks),
                recorder.at.hidden + skipped * heads.query_width(),
            ];
            recorder.dispatch(
                Kernel::Combine(heads),
                None,
                &parameters,
                [heads.query_heads * run.rows.len(), 1, 1],
            );
        }
    }
}
