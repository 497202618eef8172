//! Qwen3, dense or with experts (30B-A3B): Llama with a norm on each query and key. Qwen3-Embedding
//! is the dense model without its head.

use super::rope::{self, Bounds};
use super::{Settings, assemble, embedding_model};
use crate::binder::{Binder, ExpertShape, ExpertTensors, LayerBinder};
use crate::graph::GraphBuilder;
use crate::*;

const LAYOUTS: &[ExpertTensors] = &[
    ExpertTensors::Apart(["mlp.experts.gate_proj", "mlp.experts.up_proj", "mlp.experts.down_proj"]),
    ExpertTensors::Fused(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
    ExpertTensors::Apart([
        "mlp.switch_mlp.gate_proj",
        "mlp.switch_mlp.up_proj",
        "mlp.switch_mlp.down_proj",
    ]),
];

pub fn dense_spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    let (heads, activation) = (heads(settings)?, settings.silu()?);
    let intermediate_size = settings.size(["intermediate_size", "feed_forward_length"])?;
    let spec = assemble("qwen3", settings, binder, |layer| {
        let mixer = attention(layer, heads)?;
        let norm = layer.norm(["post_attention_layernorm", "ffn_norm"])?;
        let dense = layer.dense(["mlp", ""], norm, intermediate_size, activation)?;
        Ok(Layer::new(mixer, Some(dense), None))
    })?;
    let spec = finish(spec, settings, binder)?;
    match binder.embedder().or(Embedder::of_gguf(&settings.config)?) {
        Some(embedder) => Ok(without_head(spec, embedder)),
        None => Ok(spec),
    }
}

fn without_head(mut spec: Spec, embedder: Embedder) -> Spec {
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.kv = KvSource::in_encoder(index);
        }
    }
    let mut epilogue = GraphBuilder::new(None, spec.hidden_size, spec.epsilon);
    epilogue.norm_in_place(epilogue.residual, spec.head.norm);
    let encoder = Encoder::of_text(spec.hidden_size, epilogue.finish());
    embedding_model(spec, encoder, embedder)
}

pub fn mixture_spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    if !settings.is_gguf {
        // transformers takes its absence for false.
        settings.config.get::<bool>("norm_topk_prob")?;
    }
    let (heads, shape) = (heads(settings)?, expert_shape(settings)?);
    let spec = assemble("qwen3_moe", settings, binder, |layer| {
        let mixer = attention(layer, heads)?;
        let norm = layer.norm(["post_attention_layernorm", "ffn_norm"])?;
        Ok(Layer::new(mixer, None, Some(experts(layer, norm, shape)?)))
    })?;
    finish(spec, settings, binder)
}

fn heads(settings: &Settings) -> Result<Heads> {
    settings.config.expect("use_sliding_window", false)?;
    settings.heads()
}

pub fn expert_shape(settings: &Settings) -> Result<ExpertShape> {
    settings.config.expect("norm_topk_prob", true)?;
    settings.config.expect("decoder_sparse_step", 1)?;
    settings.config.expect("mlp_only_layers", Vec::<usize>::new())?;
    settings.experts(["moe_intermediate_size", "expert_feed_forward_length"], settings.silu()?)
}

pub fn attention(layer: &mut LayerBinder, heads: Heads) -> Result<Mixer> {
    let attention = layer.attention(heads)?;
    layer.with_head_norms(attention).map(Mixer::Attention)
}

pub fn experts(
    layer: &mut LayerBinder,
    norm: impl Into<Option<VectorId>>,
    shape: ExpertShape,
) -> Result<Experts> {
    layer.experts("mlp.gate", LAYOUTS, norm, shape)
}

/// Adds the rope and the markers.
pub fn finish(spec: Spec, settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    Ok(Spec {
        ropes: vec![rope::read(settings, binder, settings.heads()?.size, Bounds::Rounded)?],
        stop_markers: &["<|im_end|>", "<|endoftext|>"],
        reasoning: Reasoning::Between("<think>", "</think>"),
        ..spec
    })
}
