//! Gemma 4 with experts (26B-A4B), text only: sliding and full attention, and a dense MLP beside
//! the routed experts in every layer.

use std::collections::HashMap;

use super::{expert_counts, gguf_vocabulary};
use crate::binder::{Binder, Projections};
use crate::*;

const SLIDING: usize = 0;
const FULL: usize = 1;

struct Shape {
    width: usize,
    vocabulary: usize,
    context: usize,
    /// Whether each layer is [`SLIDING`] or [`FULL`], and its heads.
    layers: Vec<(usize, Heads)>,
    window: usize,
    /// By kind of layer.
    rope_bases: [f32; 2],
    /// The share of a full layer's lanes that rotate.
    rotated_share: f32,
    dense_width: usize,
    experts: (usize, usize),
    expert_width: usize,
    epsilon: f32,
    logit_cap: Option<f32>,
}

fn from_transformers(outer: &Config) -> Result<Shape> {
    let config = &outer.section("text_config").unwrap_or_else(|| outer.clone());
    config.expect("enable_moe_block", true)?;
    config.expect("hidden_activation", "gelu_pytorch_tanh".to_owned())?;
    config.expect("attention_bias", false)?;
    config.expect("hidden_size_per_layer_input", 0)?;
    config.expect("num_kv_shared_layers", 0)?;
    config.expect("use_bidirectional_attention", "vision".to_owned())?;
    let ropes = config.require_section("rope_parameters")?;
    let sliding_rope = ropes.require_section("sliding_attention")?;
    let full_rope = ropes.require_section("full_attention")?;
    sliding_rope.expect("rope_type", "default".to_owned())?;
    full_rope.expect("rope_type", "proportional".to_owned())?;
    full_rope.expect("factor", 1.0)?;

    let query_heads = config.size("num_attention_heads")?;
    let (kv_heads, size) = (config.size("num_key_value_heads")?, config.size("head_dim")?);
    let sliding = Heads { query_heads, kv_heads, size };
    let full = Heads {
        query_heads,
        kv_heads: match config.optional("attention_k_eq_v")? {
            Some(true) => config.size_or("num_global_key_value_heads", kv_heads)?,
            _ => kv_heads,
        },
        size: config.size_or("global_head_dim", size)?,
    };
    // transformers now saves overrides by layer in place of the `global` keys.
    let overrides = config.section("per_layer_config").unwrap_or_default();
    let layer = |(index, name): (usize, &String)| {
        let (kind, heads) = match name.as_str() {
            "sliding_attention" => (SLIDING, sliding),
            "full_attention" => (FULL, full),
            _ => return Err(config.invalid("layer_types", &format!("has the unknown `{name}`"))),
        };
        let own = (1..=3).find_map(|digits| overrides.section(&format!("{index:0digits$}")));
        let own = own.unwrap_or_default();
        let kv_heads = own.size_or("num_key_value_heads", heads.kv_heads)?;
        Ok((kind, Heads { query_heads, kv_heads, size: own.size_or("head_dim", heads.size)? }))
    };
    let kinds: Vec<String> = config.get("layer_types")?;
    if kinds.len() != config.size("num_hidden_layers")? {
        return Err(config.invalid("layer_types", "does not list every layer once"));
    }
    Ok(Shape {
        width: config.size("hidden_size")?,
        vocabulary: config.size("vocab_size")?,
        context: config.size("max_position_embeddings")?,
        layers: kinds.iter().enumerate().map(layer).collect::<Result<_>>()?,
        window: config.size("sliding_window")?,
        rope_bases: [sliding_rope.get("rope_theta")?, full_rope.get("rope_theta")?],
        rotated_share: full_rope.optional("partial_rotary_factor")?.unwrap_or(1.0),
        dense_width: config.size("intermediate_size")?,
        experts: expert_counts(config, "num_experts", "top_k_experts")?,
        expert_width: config.size("moe_intermediate_size")?,
        epsilon: config.get("rms_norm_eps")?,
        logit_cap: config.optional("final_logit_softcapping")?,
    })
}

fn from_gguf(checkpoint: &Checkpoint) -> Result<Shape> {
    let config = checkpoint.config.require_section("gemma4")?;
    config.expect("embedding_length_per_layer_input", 0)?;
    config.expect("attention.shared_kv_layers", 0)?;
    let layer = |(index, &slides): (usize, &bool)| {
        let (kind, suffix) = if slides { (SLIDING, "_swa") } else { (FULL, "") };
        let heads = Heads {
            query_heads: config.layer_size("attention.head_count", index)?,
            kv_heads: config.layer_size("attention.head_count_kv", index)?,
            size: config.size(&format!("attention.key_length{suffix}"))?,
        };
        Ok((kind, heads))
    };
    let pattern: Vec<bool> = config.get("attention.sliding_window_pattern")?;
    if pattern.len() != config.size("block_count")? {
        let problem = "does not list every layer once";
        return Err(config.invalid("attention.sliding_window_pattern", problem));
    }
    Ok(Shape {
        width: config.size("embedding_length")?,
        vocabulary: gguf_vocabulary(checkpoint)?,
        context: config.size("context_length")?,
        layers: pattern.iter().enumerate().map(layer).collect::<Result<_>>()?,
        window: config.size("attention.sliding_window")?,
        rope_bases: [config.get("rope.freq_base_swa")?, config.get("rope.freq_base")?],
        // The divisors in `rope_freqs` stop the other lanes.
        rotated_share: 1.0,
        dense_width: config.layer_size("feed_forward_length", 0)?,
        experts: expert_counts(&config, "expert_count", "expert_used_count")?,
        expert_width: config.size("expert_feed_forward_length")?,
        epsilon: config.get("attention.layer_norm_rms_epsilon")?,
        logit_cap: config.optional("final_logit_softcapping")?,
    })
}

pub fn spec(checkpoint: &Checkpoint, binder: &mut Binder) -> Result<Spec> {
    let shape = match checkpoint.is_gguf() {
        true => from_gguf(checkpoint)?,
        false => from_transformers(&checkpoint.config)?,
    };
    let Shape { width, vocabulary, .. } = shape;
    let prefix = ["model.language_model.", "language_model.model."]
        .into_iter()
        .find(|prefix| binder.has(&format!("{prefix}embed_tokens")))
        .unwrap_or("model.");

    let name = binder.pick(format!("{prefix}embed_tokens"), "token_embd".into());
    let embedding = binder.slabs(&name, vocabulary, width)?;
    let mut ropes = Vec::new();
    let mut layers = Vec::new();
    let mut rope_of = HashMap::new();
    for (index, &(kind, heads)) in shape.layers.iter().enumerate() {
        let own = *rope_of.entry((kind, heads.size)).or_insert(ropes.len());
        if own == ropes.len() {
            ropes.push(rope(binder, &shape, kind, heads.size)?);
        }
        layers.push(layer(binder, &shape, prefix, index, own)?);
    }
    let untied = ["lm_head", "language_model.lm_head", "output"];
    let head = Head {
        norm: binder.vector(&binder.pick(format!("{prefix}norm"), "output_norm".into()), width)?,
        slabs: match untied.into_iter().find(|name| binder.has(name)) {
            Some(name) => binder.slabs(name, vocabulary, width)?,
            None => embedding.clone(),
        },
        scale: 1.0,
        cap: shape.logit_cap,
    };
    Ok(Spec {
        family: "gemma4",
        width,
        vocabulary,
        max_context: shape.context,
        epsilon: shape.epsilon,
        embedding,
        embedding_scale: (width as f32).sqrt(),
        ropes,
        layers,
        head,
        stop_markers: &["<eos>", "<turn|>", "<|tool_response>"],
        needs_start_token: true,
        reasoning: Reasoning::Between("<|channel>thought\n", "<channel|>"),
    })
}

fn rope(binder: &mut Binder, shape: &Shape, kind: usize, head_size: usize) -> Result<Rope> {
    let share = if kind == FULL { shape.rotated_share.min(1.0) } else { 1.0 };
    let divided = kind == FULL && binder.pick(false, true);
    Ok(Rope {
        base: shape.rope_bases[kind],
        head_size,
        pairs: (share * head_size as f32) as usize / 2,
        divisors: divided.then(|| binder.vector("rope_freqs", head_size / 2)).transpose()?,
        pairing: Pairing::Halves,
    })
}

fn layer(
    binder: &mut Binder,
    shape: &Shape,
    prefix: &str,
    index: usize,
    rope: usize,
) -> Result<Layer> {
    let Shape { width, experts: (count, top), .. } = *shape;
    let (kind, heads) = shape.layers[index];
    let name = binder.layer_names(prefix, index);
    let norm =
        |binder: &mut Binder, stem: &str, gguf: &str| binder.vector(&name(stem, gguf), width);

    let value = name("self_attn.v_proj", "attn_v");
    let Projections { unit, query, key, value, output } = binder.projections(
        [
            &name("self_attn.q_proj", "attn_q"),
            &name("self_attn.k_proj", "attn_k"),
            &name("self_attn.o_proj", "attn_output"),
        ],
        (kind == SLIDING || binder.has(&value)).then_some(&value),
        heads,
        width,
    )?;
    let attention = Attention {
        unit,
        norm: norm(binder, "input_layernorm", "attn_norm")?,
        query,
        key,
        value,
        output,
        shape: heads,
        query_norm: Some(binder.vector(&name("self_attn.q_norm", "attn_q_norm"), heads.size)?),
        key_norm: Some(binder.vector(&name("self_attn.k_norm", "attn_k_norm"), heads.size)?),
        value_norm: true,
        rope,
        score_scale: 1.0,
        window: (kind == SLIDING).then_some(shape.window),
        output_norm: Some(norm(binder, "post_attention_layernorm", "post_attention_norm")?),
        branch_scale: 1.0,
    };

    let (unit, matrix) = binder.router(&name("router.proj", "ffn_gate_inp"), count, width)?;
    let expert_scales = name("router.per_expert_scale", "ffn_down_exps.scale");
    let router = Router {
        unit,
        norm: norm(binder, "router.scale", "ffn_gate_inp.scale")?,
        matrix,
        scale: (width as f32).sqrt().recip(),
        top,
        expert_scales: Some(binder.vector(&expert_scales, count)?),
    };

    let (unit, mlp) = binder.mlp(
        [
            &name("mlp.gate_proj", "ffn_gate"),
            &name("mlp.up_proj", "ffn_up"),
            &name("mlp.down_proj", "ffn_down"),
        ],
        [shape.dense_width, width],
        Activation::Gelu,
    )?;
    let dense = Dense {
        unit,
        norm: norm(binder, "pre_feedforward_layernorm", "ffn_norm")?,
        mlp,
        output_norm: Some(norm(binder, "post_feedforward_layernorm_1", "post_ffw_norm_1")?),
    };

    let published_down = name("experts.down_proj", "ffn_down_exps");
    let mlx_down = name("experts.switch_glu.down_proj", "ffn_down_exps");
    let (units, mlp) = binder.experts(
        index,
        &name("experts.gate_up_proj", "ffn_gate_up_exps"),
        [
            &name("experts.switch_glu.gate_proj", "ffn_gate_exps"),
            &name("experts.switch_glu.up_proj", "ffn_up_exps"),
            if binder.has(&mlx_down) { &mlx_down } else { &published_down },
        ],
        [count, shape.expert_width, width],
        Activation::Gelu,
    )?;
    let experts = Experts {
        units,
        norm: norm(binder, "pre_feedforward_layernorm_2", "pre_ffw_norm_2")?,
        mlp,
        output_norm: Some(norm(binder, "post_feedforward_layernorm_2", "post_ffw_norm_2")?),
    };

    let merge = Merge {
        norm: Some(norm(binder, "post_feedforward_layernorm", "post_ffw_norm")?),
        branch_scale: 1.0,
        stream_scale: Some(binder.vector(&name("layer_scalar", "layer_output_scale"), 1)?),
    };
    Ok(Layer { attention, router, dense: Some(dense), experts, merge })
}
