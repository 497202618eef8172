//! BERT, for embeddings: two-way attention and an MLP, each followed by a LayerNorm. nomic-embed has
//! a rope in place of learned positions, and a gated MLP.

use super::{EMBEDDING_SLICE_BYTES, Settings, embedding_model};
use crate::binder::{Binder, LayerBinder, Name, Projections};
use crate::graph::{Function, GraphBuilder, Sum, View};
use crate::*;

const WORDS: Name = ["embeddings.word_embeddings", "token_embd"];
const PROJECTIONS: Projections = Projections {
    apart: [
        ["attention.self.query", "attn_q"],
        ["attention.self.key", "attn_k"],
        ["attention.self.value", "attn_v"],
    ],
    fused: ["attn.Wqkv", "attn_qkv"],
    output: ["attention.output.dense", "attn_output"],
};

/// Where the two differ.
struct Variant {
    family: &'static str,
    first_norm: &'static str,
    norms: [&'static str; 2],
    projections: Projections,
    mlp: fn(&mut LayerBinder, &mut GraphBuilder, &Settings) -> Result<View>,
}

pub fn spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    settings.config.expect("position_embedding_type", "absolute".to_owned())?;
    settings.config.expect("is_decoder", false)?;
    binder.prefix = if binder.has(&format!("bert.{}", WORDS[0])) { "bert." } else { "" };
    binder.layers = ["encoder.layer", "blk"];
    let variant = Variant {
        family: "bert",
        first_norm: "embeddings.LayerNorm",
        norms: ["attention.output.LayerNorm", "output.LayerNorm"],
        projections: PROJECTIONS,
        mlp: plain_mlp,
    };
    assemble(&variant, None, settings, binder)
}

pub fn nomic_spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    let config = &settings.config;
    config.expect("activation_function", "swiglu".to_owned())?;
    config.expect("prenorm", false)?;
    config.expect("rotary_emb_interleaved", false)?;
    config.expect("rotary_emb_fraction", 1.0)?;
    config.expect("num_experts", 0)?;
    (binder.prefix, binder.layers) = ("", ["encoder.layers", "blk"]);
    let base = config.section("rope_parameters").unwrap_or_default().optional("rope_theta")?;
    let base = base.or(config.optional(settings.key(["rotary_emb_base", "rope.freq_base"]))?);
    let variant = Variant {
        family: "nomic_bert",
        first_norm: "emb_ln",
        norms: ["norm1", "norm2"],
        projections: Projections { output: ["attn.out_proj", "attn_output"], ..PROJECTIONS },
        mlp: gated_mlp,
    };
    assemble(&variant, Some(base.unwrap_or(1000.0)), settings, binder)
}

/// nomic's own configs have other names than transformers gives them.
fn key<'n>(settings: &Settings, name: Name<'n>, nomic: &'n str) -> &'n str {
    let has_own = matches!(settings.config.optional::<f64>(nomic), Ok(Some(_)));
    if has_own { nomic } else { settings.key(name) }
}

fn mlp_width(settings: &Settings) -> Result<usize> {
    settings.config.size(key(settings, ["intermediate_size", "feed_forward_length"], "n_inner"))
}

fn assemble(
    variant: &Variant,
    rope_base: Option<f32>,
    settings: &Settings,
    binder: &mut Binder,
) -> Result<Spec> {
    if ["classifier", "cls", "cls.output"].iter().any(|name| binder.has(name)) {
        return Err(
            binder.unsupported("a classifier or a reranker".into(), "Use an embedding model.")
        );
    }
    let config = &settings.config;
    let size = |name, nomic| config.size(key(settings, name, nomic));
    let hidden_size = size(["hidden_size", "embedding_length"], "n_embd")?;
    let count = size(["num_attention_heads", "attention.head_count"], "n_head")?;
    let context = size(["max_position_embeddings", "context_length"], "max_trained_positions")?;
    let epsilon = ["layer_norm_eps", "attention.layer_norm_epsilon"];
    let epsilon = config.get(key(settings, epsilon, "layer_norm_epsilon"))?;
    let head_size = (hidden_size / count).max(1);
    let heads = Heads { query_heads: count, kv_heads: count, size: head_size, gated: false };
    // A table with one row may have lost that dimension.
    let rows = |binder: &Binder, name: &str| match binder.shape(name) {
        Some(&[rows @ 1..=0x100_0000, _]) => rows as usize,
        _ => 1,
    };

    let words = binder.name(WORDS);
    let vocabulary = rows(binder, &words);
    let embedding = binder.slices(&words, [vocabulary, hidden_size], EMBEDDING_SLICE_BYTES)?;
    let mut prologue = GraphBuilder::new(None, hidden_size, epsilon);
    let (residual, mut encoder) =
        (prologue.residual, Encoder::of_text(hidden_size, Graph::default()));
    // Every token is of the first type.
    let types = binder.name(["embeddings.token_type_embeddings", "token_types"]);
    let first_type = binder.vector_rows(&types, &[rows(binder, &types), hidden_size], 0..1)?;
    prologue.assign(residual, Sum::of(residual).plus(View::vector(first_type, hidden_size)));
    if rope_base.is_none() {
        let name = binder.name(["embeddings.position_embeddings", "position_embd"]);
        let (table, own) =
            (binder.vector(&name, &[context, hidden_size])?, binder.carry(1, hidden_size));
        encoder.positions = Some((own.value, Positions::ByAxis([Some(table), None, None])));
        prologue.assign(residual, Sum::of(residual).plus(own));
    }
    let name = binder.name([variant.first_norm, "token_embd_norm"]);
    binder.layer_norm(&mut prologue, &name, [residual; 2])?;

    let layers = 0..size(["num_hidden_layers", "block_count"], "n_layer")?;
    let layers = layers.map(|index| {
        let mut layer = binder.layer(index, hidden_size);
        let mixer = Mixer::Attention(layer.encoder_attention(&variant.projections, heads)?);
        let first = layer.name([variant.norms[0], "attn_output_norm"]);
        let second = layer.name([variant.norms[1], "layer_output_norm"]);
        let mut graph = layer.binder.graph(hidden_size, epsilon);
        layer.binder.layer_norm(&mut graph, &first, [residual; 2])?;
        let branch = (variant.mlp)(&mut layer, &mut graph, settings)?;
        graph.assign(branch, Sum::of(branch).plus(residual));
        layer.binder.layer_norm(&mut graph, &second, [branch, residual])?;
        Ok(Layer { epilogue: Some(graph.finish()), ..Layer::new(mixer, None, None) })
    });
    let spec = Spec {
        vocabulary,
        embedding,
        prologue: Some(prologue.finish()),
        layers: layers.collect::<Result<_>>()?,
        ropes: vec![rope_base.map_or(Rope::new(1.0, 0), |base| Rope::new(base, head_size))],
        ..Spec::new(variant.family, hidden_size, context, epsilon)
    };
    let embedder = binder.embedder().or(Embedder::of_gguf(config)?);
    Ok(embedding_model(spec, encoder, embedder.unwrap_or(Embedder::PLAIN)))
}

fn plain_mlp(
    layer: &mut LayerBinder,
    graph: &mut GraphBuilder,
    settings: &Settings,
) -> Result<View> {
    let activation = match settings.config.optional::<String>("hidden_act")?.as_deref() {
        Some("gelu_new" | "gelu_pytorch_tanh") => Function::Gelu,
        _ => {
            settings.config.expect("hidden_act", "gelu".to_owned()).map(|()| Function::ExactGelu)?
        }
    };
    let (up, down) =
        (layer.name(["intermediate.dense", "ffn_up"]), layer.name(["output.dense", "ffn_down"]));
    let sizes = [mlp_width(settings)?, layer.hidden_size];
    layer.binder.plain_mlp(graph, [&up, &down], graph.residual, sizes, activation)
}

fn gated_mlp(
    layer: &mut LayerBinder,
    graph: &mut GraphBuilder,
    settings: &Settings,
) -> Result<View> {
    let (width, hidden_size) = (mlp_width(settings)?, layer.hidden_size);
    let gate = layer.matrix(["mlp.fc12", "ffn_gate"], [width, hidden_size])?;
    let up = layer.matrix(["mlp.fc11", "ffn_up"], [width, hidden_size])?;
    let [gates, ups] = graph.project(graph.residual, &[gate, up]).split([width; 2]);
    let hidden = graph.compute(Sum::through(Function::Silu, 1.0, gates).times(ups));
    Ok(graph.project(hidden, &[layer.matrix(["mlp.fc2", "ffn_down"], [hidden_size, width])?]))
}
