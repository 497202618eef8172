//! GraniteMoe: attention and routed experts, with four constants that scale the stream.

use super::{expert_counts, gguf_vocabulary};
use crate::binder::{Binder, Projections};
use crate::*;

struct Shape {
    layers: usize,
    width: usize,
    vocabulary: usize,
    context: usize,
    query_heads: usize,
    kv_heads: usize,
    experts: (usize, usize),
    expert_width: usize,
    epsilon: f32,
    rope_base: f32,
    embedding_scale: f32,
    score_scale: f32,
    branch_scale: f32,
    logit_divisor: f32,
}

fn from_transformers(config: &Config) -> Result<Shape> {
    config.expect("hidden_act", "silu".to_owned())?;
    config.expect("attention_bias", false)?;
    let rope = config.section("rope_parameters").or_else(|| config.section("rope_scaling"));
    let rope = rope.unwrap_or_default();
    rope.expect("rope_type", "default".to_owned())?;
    rope.expect("type", "default".to_owned())?;
    let query_heads = config.size("num_attention_heads")?;
    Ok(Shape {
        layers: config.size("num_hidden_layers")?,
        width: config.size("hidden_size")?,
        vocabulary: config.size("vocab_size")?,
        context: config.size("max_position_embeddings")?,
        query_heads,
        kv_heads: config.size_or("num_key_value_heads", query_heads)?,
        experts: expert_counts(config, "num_local_experts", "num_experts_per_tok")?,
        expert_width: config.size("intermediate_size")?,
        epsilon: config.get("rms_norm_eps")?,
        rope_base: rope.optional("rope_theta")?.map_or_else(|| config.get("rope_theta"), Ok)?,
        embedding_scale: config.get("embedding_multiplier")?,
        score_scale: config.get("attention_multiplier")?,
        branch_scale: config.get("residual_multiplier")?,
        logit_divisor: config.get("logits_scaling")?,
    })
}

fn from_gguf(checkpoint: &Checkpoint) -> Result<Shape> {
    let config = checkpoint.config.require_section("granitemoe")?;
    config.expect("rope.scaling.type", "none".to_owned())?;
    config.expect("expert_shared_feed_forward_length", 0)?;
    Ok(Shape {
        layers: config.size("block_count")?,
        width: config.size("embedding_length")?,
        vocabulary: gguf_vocabulary(checkpoint)?,
        context: config.size("context_length")?,
        query_heads: config.size("attention.head_count")?,
        kv_heads: config.size("attention.head_count_kv")?,
        experts: expert_counts(&config, "expert_count", "expert_used_count")?,
        expert_width: config.size("feed_forward_length")?,
        epsilon: config.get("attention.layer_norm_rms_epsilon")?,
        rope_base: config.get("rope.freq_base")?,
        embedding_scale: config.get("embedding_scale")?,
        score_scale: config.get("attention.scale")?,
        branch_scale: config.get("residual_scale")?,
        logit_divisor: config.get("logit_scale")?,
    })
}

pub fn spec(checkpoint: &Checkpoint, binder: &mut Binder) -> Result<Spec> {
    let shape = match checkpoint.is_gguf() {
        true => from_gguf(checkpoint)?,
        false => from_transformers(&checkpoint.config)?,
    };
    let Shape { width, vocabulary, query_heads, kv_heads, .. } = shape;
    let heads = Heads { query_heads, kv_heads, size: width / query_heads };

    let embedding =
        binder.slabs(binder.pick("model.embed_tokens", "token_embd"), vocabulary, width)?;
    let layers = (0..shape.layers).map(|index| layer(binder, &shape, heads, index));
    let layers = layers.collect::<Result<_>>()?;
    let untied = binder.pick("lm_head", "output");
    let head = Head {
        norm: binder.vector(binder.pick("model.norm", "output_norm"), width)?,
        slabs: match binder.has(untied) {
            true => binder.slabs(untied, vocabulary, width)?,
            false => embedding.clone(),
        },
        scale: shape.logit_divisor.recip(),
        cap: None,
    };
    let rope = Rope {
        base: shape.rope_base,
        head_size: heads.size,
        pairs: heads.size / 2,
        divisors: None,
        // llama.cpp's converter permutes the rows of the query and key matrices.
        pairing: binder.pick(Pairing::Halves, Pairing::Neighbours),
    };
    Ok(Spec {
        family: "granitemoe",
        width,
        vocabulary,
        max_context: shape.context,
        epsilon: shape.epsilon,
        embedding,
        embedding_scale: shape.embedding_scale,
        ropes: vec![rope],
        layers,
        head,
        stop_markers: &[],
        needs_start_token: false,
        reasoning: Reasoning::None,
    })
}

fn layer(binder: &mut Binder, shape: &Shape, heads: Heads, index: usize) -> Result<Layer> {
    let Shape { width, branch_scale, experts: (count, top), .. } = *shape;
    let name = binder.layer_names("model.", index);
    let moe = |safetensors: &str, gguf| name(&format!("block_sparse_moe.{safetensors}"), gguf);

    let Projections { unit, query, key, value, output } = binder.projections(
        [
            &name("self_attn.q_proj", "attn_q"),
            &name("self_attn.k_proj", "attn_k"),
            &name("self_attn.o_proj", "attn_output"),
        ],
        Some(&name("self_attn.v_proj", "attn_v")),
        heads,
        width,
    )?;
    let attention = Attention {
        unit,
        norm: binder.vector(&name("input_layernorm", "attn_norm"), width)?,
        query,
        key,
        value,
        output,
        shape: heads,
        query_norm: None,
        key_norm: None,
        value_norm: false,
        rope: 0,
        score_scale: shape.score_scale,
        window: None,
        output_norm: None,
        branch_scale,
    };

    let norm = binder.vector(&name("post_attention_layernorm", "ffn_norm"), width)?;
    let (unit, matrix) = binder.router(&moe("router.layer", "ffn_gate_inp"), count, width)?;
    let router = Router { unit, norm, matrix, scale: 1.0, top, expert_scales: None };

    let published_down = moe("output_linear", "ffn_down_exps");
    let mlx_down = moe("switch_mlp.down_proj", "ffn_down_exps");
    let (units, mlp) = binder.experts(
        index,
        &moe("input_linear", "ffn_gate_up_exps"),
        [
            &moe("switch_mlp.gate_proj", "ffn_gate_exps"),
            &moe("switch_mlp.up_proj", "ffn_up_exps"),
            if binder.has(&mlx_down) { &mlx_down } else { &published_down },
        ],
        [count, shape.expert_width, width],
        Activation::Silu,
    )?;
    let experts = Experts { units, norm, mlp, output_norm: None };
    let merge = Merge { norm: None, branch_scale, stream_scale: None };
    Ok(Layer { attention, router, dense: None, experts, merge })
}
