//! The MTP layer of Qwen3.5 and 3.6: one more layer of gated attention, with a cache of its own.
//!
//! A position's input joins its token's embedding with the hidden state of the position before, or
//! with zeros at the start. So its keys and values depend on no later token, and can be cached.

use super::{HIDDEN, hidden_cache};
use crate::binder::{Binder, LayerBinder};
use crate::families::Settings;
use crate::families::qwen35::{MLP_NORM, with_dense, with_experts};
use crate::graph::{Entry, Function, GraphBuilder, Source, Sum, View};
use crate::*;

/// The cache of its keys and values.
const KV: usize = 1;

pub fn drafts_for(spec: &Spec) -> bool {
    matches!(spec.family, "qwen3_5" | "qwen3_5_moe")
}

pub fn is_in(spec: &Spec, checkpoint: &Checkpoint) -> bool {
    let names = ["mtp.fc.weight".into(), format!("blk.{}.nextn.eh_proj.weight", spec.depth())];
    names.iter().any(|name| checkpoint.tensors.contains_key(name))
}

pub fn add(spec: &mut Spec, settings: &Settings, binder: &mut Binder) -> Result<()> {
    let (hidden_size, depth, epsilon) = (spec.hidden_size, spec.depth(), spec.epsilon);
    let like = spec.layers.iter().find_map(|layer| layer.mixer.attention());
    let like = like.ok_or_else(|| binder.unrecognized("the model has no attention".into()))?;
    (binder.prefix, binder.centred_norms) = binder.pick([("mtp.", true), ("", false)]);
    let embedding = binder.carry(1, hidden_size);
    let index = binder.pick([0, depth]);
    let mut layer = binder.layer(index, hidden_size);
    let weights = Weights::bind(&mut layer, like.shape, spec.ropes[like.rope].lanes)?;
    let kv = CacheLayout::Rows { width: 2 * like.shape.kv_width(), window: None, period: 1 };
    let caches = [hidden_cache(spec), kv];
    let graph = |unit| GraphBuilder::new(unit, hidden_size, epsilon).with_caches(&caches);

    let mut prologue = GraphBuilder::new(None, hidden_size, epsilon);
    prologue.assign(embedding, Sum::of(prologue.residual));

    let mut record = graph(Some(weights.attention.unit));
    let norm = spec.head.norm.map(|norm| View::vector(norm, hidden_size));
    let hidden = record.norm(record.residual, norm);
    weights.store(&mut record, embedding, hidden);

    // The hidden state of a drafted position comes only with the epilogue, so any value stands in.
    let mut mixer = graph(Some(weights.attention.unit));
    let residual = mixer.residual;
    let [input, normed] = weights.store(&mut mixer, residual, residual);
    let output = weights.attend(&mut mixer, normed);
    mixer.assign(residual, Sum::of(input).plus(output));

    let (mixer, norm) = (Mixer::Graph(mixer.finish()), layer.norm(MLP_NORM)?);
    let built = match spec.top_k() {
        0 => with_dense(mixer, norm, settings, &mut layer)?,
        _ => with_experts(mixer, Some(norm), settings, &mut layer)?,
    };
    let mut epilogue = graph(None);
    let name = outer_name(&layer, ["norm", "shared_head_norm"]);
    epilogue.norm_in_place(residual, layer.binder.norm(&name, hidden_size)?);
    epilogue.store_in(HIDDEN, residual);

    spec.prologue = Some(prologue.finish());
    spec.layers.push(Layer { epilogue: Some(epilogue.finish()), ..built });
    spec.drafter = Some(Drafter {
        first_layer: depth,
        hidden_size,
        record: record.finish(),
        prologue: None,
        head: Head { norm: None, ..spec.head.clone() },
        advances: true,
    });
    Ok(())
}

/// Of a tensor that safetensors files have beside the layer, and GGUF inside it.
fn outer_name(layer: &LayerBinder, [safetensors, gguf]: [&str; 2]) -> String {
    layer.binder.pick([format!("mtp.{safetensors}"), layer.name([&format!("nextn.{gguf}"); 2])])
}

/// Those before the MLP. The model's steps need only the keys and values, so they run in graphs.
struct Weights {
    attention: Attention,
    rope_lanes: usize,
    /// Of the embedding, and of the hidden state.
    norms: [View; 2],
    join: Matrix,
}

impl Weights {
    fn bind(layer: &mut LayerBinder, heads: Heads, rope_lanes: usize) -> Result<Self> {
        let (attention, size) = (layer.attention(heads)?, layer.hidden_size);
        let attention = layer.with_head_norms(attention)?;
        let name = outer_name(layer, ["fc", "eh_proj"]);
        let join = layer.binder.matrix(&name, [size, 2 * size], Role::Dense)?;
        let mut norm = |name| {
            let name = outer_name(layer, name);
            layer.binder.norm(&name, size).map(|norm| View::vector(norm, size))
        };
        let norms =
            [norm(["pre_fc_norm_embedding", "enorm"])?, norm(["pre_fc_norm_hidden", "hnorm"])?];
        Ok(Self { attention, rope_lanes, norms, join })
    }

    /// Stores a position's hidden state, keys and values. Returns the layer's input, and that normed.
    fn store(&self, graph: &mut GraphBuilder, embedding: View, hidden: View) -> [View; 2] {
        graph.store_in(HIDDEN, hidden);
        let [own, both] = [1, 2].map(|taps| graph.mean_of_latest(HIDDEN, taps));
        graph.assign(both, Sum::of(both).gain(2.0));
        let previous = graph.compute(Sum::of(own).gain(-1.0).plus(both));
        let parts = [(embedding, self.norms[0]), (previous, self.norms[1])];
        let parts = parts.map(|(part, norm)| graph.norm(part, Some(norm)));
        let joined = graph.join(parts);
        let input = graph.project(joined, &[self.join]);

        let Attention { norm, shape, key_norm, .. } = self.attention;
        let normed = graph.norm(input, norm.map(|norm| View::vector(norm, input.lanes)));
        let entry = graph.project(normed, &Vec::from_iter(self.attention.projections().skip(1)));
        self.turn(graph, entry.part(0..shape.kv_width()).grouped(shape.kv_heads), key_norm);
        graph.store_in(KV, entry);
        [input, normed]
    }

    fn attend(&self, graph: &mut GraphBuilder, normed: View) -> View {
        let Attention { query, output, shape, query_norm, score_scale, .. } = self.attention;
        let both = graph.project(normed, &[query]).grouped(shape.query_heads);
        let [queries, gates] = both.split([shape.size; 2]);
        self.turn(graph, queries, query_norm);
        let (kv_heads, value_start) = (shape.kv_heads, shape.kv_width());
        let entry = Entry { kv_heads, value_start, value_size: shape.size };
        let source = Source { cache: KV, selection: None };
        let mixed = graph.attend(queries, entry, &[source], score_scale, None);
        graph.assign(mixed, Sum::through(Function::Sigmoid, 1.0, gates).times(mixed));
        graph.project(mixed, &[output])
    }

    fn turn(&self, graph: &mut GraphBuilder, heads: View, norm: Option<VectorId>) {
        graph.norm_in_place(heads, norm);
        graph.rotate(heads.part(0..self.rope_lanes), self.attention.rope);
    }
}
