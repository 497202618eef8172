//! Attention, from the normed stream to the output projection, and its KV cache.

use std::ops::Range;

use siskin_engine::{Phase, Result, Step};
use siskin_model::{Attention, Pairing, Spec};

use crate::device::{Bound, Device};
use crate::kernels::Kernel;
use crate::products::{Inputs, Product};
use crate::recorder::{NONE, Recorder, float};
use crate::scratch::STRIP;
use crate::slot::DeviceSlot;

/// The positions that a workgroup takes at a time.
const TILE: usize = 64;
/// A decoded token's context is split among at most this many workgroups for each KV head.
pub const MAX_SPANS: usize = 32;

/// One layer of one sequence, as f16. Each position holds each head's key and then its value.
pub struct LayerCache {
    memory: Bound,
    positions: usize,
}

impl LayerCache {
    /// A strip is written before it attends, so a ring has that much more than its window.
    fn positions(attention: &Attention, context: usize) -> usize {
        attention.window.map_or(context, |window| context.min(window + STRIP))
    }

    pub fn bytes(attention: &Attention, context: usize) -> u64 {
        (4 * Self::positions(attention, context) * attention.shape.kv_width()) as u64
    }

    pub fn new(device: &Device, attention: &Attention, context: usize) -> Result<Self> {
        let memory = device.bound("a layer's KV cache", Self::bytes(attention, context))?;
        Ok(Self { memory, positions: Self::positions(attention, context) })
    }
}

pub struct Block<'a> {
    pub spec: &'a Spec,
    pub layer: usize,
    pub slot: &'a DeviceSlot,
    pub step: &'a Step,
    pub caches: &'a [Vec<LayerCache>],
}

impl Block<'_> {
    pub fn strip(&self, recorder: &mut Recorder, strip: Range<usize>) {
        let Self { spec, slot, step, .. } = *self;
        let attention = &spec.layers[self.layer].attention;
        let (heads, rope) = (attention.shape, &spec.ropes[attention.rope]);
        let queries = recorder.at.projected;
        let keys = queries + strip.len() * heads.query_width();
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
            let queries = queries + skipped * heads.query_width();
            let parameters = [
                queries,
                keys + skipped * heads.kv_width(),
                values + skipped * heads.kv_width(),
                recorder.vector(attention.query_norm),
                recorder.vector(attention.key_norm),
                attention.value_norm.into(),
                float(spec.epsilon),
                recorder.at.rotations[attention.rope] + run.rows.start * rope.pairs * 2,
                rope.pairs,
                (rope.pairing == Pairing::Neighbours).into(),
                position,
                cache.positions,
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
            let parameters =
                [queries, partials, position, window, cache.positions, span_tiles, spans, scale];
            let groups = [heads.kv_heads, run.rows.len(), spans];
            recorder.dispatch(Kernel::Attend(heads), Some(&cache.memory), &parameters, groups);

            let parameters = [partials, spans, recorder.at.hidden + skipped * heads.query_width()];
            recorder.dispatch(
                Kernel::Combine(heads),
                None,
                &parameters,
                [heads.query_heads * run.rows.len(), 1, 1],
            );
        }

        let output = recorder.at.branch + strip.start * spec.width;
        let product = Product::new(attention.output, slot, Inputs::Run(0..strip.len()), output);
        recorder.multiply(step.phase, recorder.at.hidden, [product]);
    }
}
