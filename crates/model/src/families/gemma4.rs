//! Gemma 4: sliding and full attention, and a dense MLP.
//!
//! 26B-A4B has routed experts beside the MLP in every layer. E2B and E4B give each layer an embedding
//! of its own, and their later layers borrow keys and values.

use super::{Settings, assemble};
use crate::binder::{Binder, ExpertShape, ExpertTensors, LayerBinder};
use crate::graph::{Function, Sum, View};
use crate::*;

const LAYOUTS: &[ExpertTensors] = &[
    ExpertTensors::Fused(["experts.gate_up_proj", "experts.down_proj"]),
    ExpertTensors::Apart([
        "experts.switch_glu.gate_proj",
        "experts.switch_glu.up_proj",
        "experts.switch_glu.down_proj",
    ]),
];

pub struct Shape {
    /// Whether each layer slides, and its heads.
    pub layers: Vec<(bool, Heads)>,
    sliding_base: f32,
    full_base: f32,
    /// The share of a full layer's lanes that rotate.
    rotated_share: f32,
}

impl Shape {
    pub fn read(settings: &Settings) -> Result<Self> {
        if settings.is_gguf { from_gguf(settings) } else { from_transformers(settings) }
    }
}

fn from_transformers(settings: &Settings) -> Result<Shape> {
    let config = &settings.config;
    config.expect("hidden_activation", "gelu_pytorch_tanh".to_owned())?;
    config.expect("use_bidirectional_attention", "vision".to_owned())?;
    let ropes = config.require_section("rope_parameters")?;
    let sliding_rope = ropes.require_section("sliding_attention")?;
    let full_rope = ropes.require_section("full_attention")?;
    sliding_rope.expect("rope_type", "default".to_owned())?;
    full_rope.expect("rope_type", "proportional".to_owned())?;
    full_rope.expect("factor", 1.0)?;

    let sliding = settings.heads()?;
    let full = Heads {
        kv_heads: match config.optional("attention_k_eq_v")? {
            Some(true) => config.size_or("num_global_key_value_heads", sliding.kv_heads)?,
            _ => sliding.kv_heads,
        },
        size: config.size_or("global_head_dim", sliding.size)?,
        ..sliding
    };
    // transformers now saves overrides by layer in place of the `global` keys.
    let overrides = config.section("per_layer_config").unwrap_or_default();
    let layer = |(index, slides): (usize, bool)| {
        let heads = if slides { sliding } else { full };
        let own = (1..=3).find_map(|digits| overrides.section(&format!("{index:0digits$}")));
        let own = own.unwrap_or_default();
        let kv_heads = own.size_or("num_key_value_heads", heads.kv_heads)?;
        Ok((slides, Heads { kv_heads, size: own.size_or("head_dim", heads.size)?, ..heads }))
    };
    let kinds = settings.layer_kinds("sliding_attention")?;
    let kinds = kinds.ok_or_else(|| config.invalid("layer_types", "is missing"))?;
    Ok(Shape {
        layers: kinds.into_iter().enumerate().map(layer).collect::<Result<_>>()?,
        sliding_base: sliding_rope.get("rope_theta")?,
        full_base: full_rope.get("rope_theta")?,
        rotated_share: full_rope.optional("partial_rotary_factor")?.unwrap_or(1.0),
    })
}

fn from_gguf(settings: &Settings) -> Result<Shape> {
    let config = &settings.config;
    let layer = |(index, slides): (usize, bool)| {
        let heads = Heads {
            query_heads: config.layer_size("attention.head_count", index)?,
            kv_heads: config.layer_size("attention.head_count_kv", index)?,
            size: config.size(if slides {
                "attention.key_length_swa"
            } else {
                "attention.key_length"
            })?,
            gated: false,
        };
        Ok((slides, heads))
    };
    let pattern: Vec<bool> = config.get("attention.sliding_window_pattern")?;
    if pattern.len() != settings.layers()? {
        let problem = "does not list every layer once";
        return Err(config.invalid("attention.sliding_window_pattern", problem));
    }
    Ok(Shape {
        layers: pattern.into_iter().enumerate().map(layer).collect::<Result<_>>()?,
        sliding_base: config.get("rope.freq_base_swa")?,
        full_base: config.get("rope.freq_base")?,
        // The divisors in `rope_freqs` stop the other lanes.
        rotated_share: 1.0,
    })
}

pub fn spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    let shape = Shape::read(settings)?;
    binder.reserved = &["ffn_gate_inp.scale", "ffn_down_exps.scale"];
    let window = settings.size(["sliding_window", "attention.sliding_window"])?;
    let (experts, sources) = (experts(settings)?, kv_sources(settings, &shape)?);
    let inputs = LayerInputs::new(settings, binder)?;
    let doubles = settings.config.optional("use_double_wide_mlp")? == Some(true);
    let sees_ahead = match settings.is_gguf {
        true => inputs.is_none(),
        false => settings.config.optional::<String>("use_bidirectional_attention")?.is_some(),
    };
    // Layers of one kind share a rope.
    let mut kinds =
        Vec::from_iter(shape.layers.iter().map(|(slides, heads)| (*slides, heads.size)));
    kinds.sort_unstable();
    kinds.dedup();

    let spec = assemble("gemma4", settings, binder, |layer| {
        let (slides, heads) = shape.layers[layer.index];
        let kv = sources[layer.index];
        let rope = kinds.partition_point(|&kind| kind < (slides, heads.size));
        let mut mixer = attention(layer, heads, kv, rope, slides.then_some(window))?;
        if let Mixer::Attention(attention) = &mut mixer {
            attention.two_way = slides && sees_ahead;
        }
        let key = settings.key(["intermediate_size", "feed_forward_length"]);
        let width = settings.config.layer_size(key, layer.index)?
            << u8::from(doubles && matches!(kv, KvSource::Borrowed(_)));
        let built = feed_forward(layer, mixer, width, experts)?;
        match &inputs {
            Some(inputs) => inputs.add_to(built, layer),
            None => Ok(built),
        }
    })?;
    let ropes = kinds.iter().map(|&(slides, size)| match slides {
        true => Ok(Rope::new(shape.sliding_base, size)),
        false => full_rope(settings, binder, &shape, size),
    });
    let ropes = ropes.collect::<Result<_>>()?;
    let spec = match inputs {
        Some(inputs) => inputs.start(spec, binder)?,
        None => spec,
    };
    Ok(Spec {
        embedding_scale: (spec.hidden_size as f32).sqrt(),
        ropes,
        head: Head { softcap: settings.config.optional("final_logit_softcapping")?, ..spec.head },
        stop_markers: &["<eos>", "<turn|>", "<|tool_response>"],
        needs_start_token: true,
        reasoning: Reasoning::Between("<|channel>thought\n", "<channel|>"),
        ..spec
    })
}

pub fn attention(
    layer: &mut LayerBinder,
    heads: Heads,
    kv: KvSource,
    rope: usize,
    window: Option<usize>,
) -> Result<Mixer> {
    let attention = match kv {
        KvSource::Borrowed(_) => layer.attention_from(kv, heads)?,
        _ if window.is_some() || layer.has(["self_attn.v_proj", "attn_v"]) => {
            layer.attention(heads)?
        }
        _ => layer.attention_without_values(heads)?,
    };
    Ok(Mixer::Attention(Attention {
        kv,
        value_norm: true,
        rope,
        score_scale: 1.0,
        window,
        output_norm: Some(layer.norm(["post_attention_layernorm", "post_attention_norm"])?),
        ..layer.with_head_norms(attention)?
    }))
}

fn experts(settings: &Settings) -> Result<Option<ExpertShape>> {
    let config = &settings.config;
    let counts = ["num_experts", "num_local_experts", "expert_count"]
        .map(|key| config.optional::<usize>(key));
    let has_experts = counts.iter().any(|count| !matches!(count, Ok(None | Some(0))));
    let width = ["moe_intermediate_size", "expert_feed_forward_length"];
    (has_experts && config.optional("enable_moe_block")? != Some(false))
        .then(|| settings.experts(width, Activation::GELU))
        .transpose()
}

/// Each of the last layers borrows from the latest layer of its kind before those.
fn kv_sources(settings: &Settings, Shape { layers, .. }: &Shape) -> Result<Vec<KvSource>> {
    let key = settings.key(["num_kv_shared_layers", "attention.shared_kv_layers"]);
    let owners = layers.len().saturating_sub(settings.config.optional(key)?.unwrap_or(0));
    let mut sources = vec![KvSource::Own; layers.len()];
    for layer in owners..layers.len() {
        let owner = layers[..owners].iter().rposition(|kind| *kind == layers[layer]);
        let owner =
            owner.ok_or_else(|| settings.config.invalid(key, "leaves no layer to borrow from"))?;
        (sources[owner], sources[layer]) = (KvSource::Lent, KvSource::Borrowed(owner));
    }
    Ok(sources)
}

fn full_rope(settings: &Settings, binder: &mut Binder, shape: &Shape, size: usize) -> Result<Rope> {
    let mut rope = Rope::new(shape.full_base, size);
    rope.frequencies.truncate((shape.rotated_share * size as f32) as usize / 2);
    rope.divisors =
        settings.is_gguf.then(|| binder.vector("rope_freqs", &[size / 2])).transpose()?;
    Ok(rope)
}

pub fn feed_forward(
    layer: &mut LayerBinder,
    mixer: Mixer,
    intermediate_size: usize,
    shape: Option<ExpertShape>,
) -> Result<Layer> {
    let norm = layer.norm(["pre_feedforward_layernorm", "ffn_norm"])?;
    let mut dense = layer.dense(["mlp", ""], norm, intermediate_size, Activation::GELU)?;
    let experts = shape.map(|shape| routed(layer, &mut dense, shape)).transpose()?;
    let merge = Merge {
        norm: Some(layer.norm(["post_feedforward_layernorm", "post_ffw_norm"])?),
        residual_scale: Some(layer.vector(["layer_scalar", "layer_output_scale"], &[1])?),
        ..Merge::SUM
    };
    Ok(Layer { merge, ..Layer::new(mixer, Some(dense), experts) })
}

/// Beside experts, the dense MLP has a norm of its own too.
fn routed(layer: &mut LayerBinder, dense: &mut Dense, shape: ExpertShape) -> Result<Experts> {
    dense.output_norm = Some(layer.norm(["post_feedforward_layernorm_1", "post_ffw_norm_1"])?);
    let norm = layer.norm(["pre_feedforward_layernorm_2", "pre_ffw_norm_2"])?;
    let mut experts = layer.experts("router.proj", LAYOUTS, norm, shape)?;
    experts.output_norm = Some(layer.norm(["post_feedforward_layernorm_2", "post_ffw_norm_2"])?);
    experts.router = Router {
        norm: Some(layer.norm(["router.scale", "ffn_gate_inp.scale"])?),
        scale: (layer.hidden_size as f32).sqrt().recip(),
        expert_scales: Some(
            layer.vector(["router.per_expert_scale", "ffn_down_exps.scale"], &[shape.count])?,
        ),
        ..experts.router
    };
    Ok(experts)
}

/// The small embedding that each layer gets.
struct LayerInputs {
    /// With a group for each layer.
    all: View,
    epsilon: f32,
}

impl LayerInputs {
    fn new(settings: &Settings, binder: &mut Binder) -> Result<Option<Self>> {
        let key = settings.key(["hidden_size_per_layer_input", "embedding_length_per_layer_input"]);
        if settings.config.optional(key)?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let all = binder.carry(settings.layers()?, settings.config.size(key)?);
        Ok(Some(Self { all, epsilon: settings.epsilon()? }))
    }

    /// They are a row of a table, mixed with a projection of the token's embedding.
    fn start(self, spec: Spec, binder: &mut Binder) -> Result<Spec> {
        let (Self { all, epsilon }, hidden_size) = (self, spec.hidden_size);
        let (name, mut slices) =
            (binder.name(["embed_tokens_per_layer", "per_layer_token_embd"]), Vec::new());
        binder.table(&name, all.floats(), &mut slices)?;
        let table = Table { slices, scale: None, ngrams: None, to: all.value };
        if table.row_count() < spec.vocabulary {
            return Err(binder.unrecognized(format!("`{name}` lacks some tokens")));
        }

        // A norm would undo the projection's scale, so its epsilon takes the inverse.
        let mut graph = binder.graph(hidden_size, epsilon * hidden_size as f32);
        let name = binder.name(["per_layer_model_projection", "per_layer_model_proj"]);
        let matrix = binder.matrix(&name, [all.floats(), hidden_size], Role::Dense)?;
        let projected = graph.project(graph.residual, &[matrix]).grouped(all.groups);
        let name = binder.name(["per_layer_projection_norm", "per_layer_proj_norm"]);
        graph.norm_in_place(projected, binder.norm(&name, all.lanes)?);
        graph.assign(all, Sum::of(all).gain((all.lanes as f32).sqrt()).plus(projected));
        Ok(Spec { table: Some(table), prologue: Some(graph.finish()), ..spec })
    }

    /// The layer's own gates the residual, and what comes of that is added before the layer's scale.
    fn add_to(&self, mut built: Layer, layer: &mut LayerBinder) -> Result<Layer> {
        let (hidden_size, size) = (layer.hidden_size, self.all.lanes);
        let own = self.all.grouped(1).part(self.all.group(layer.index));
        let mut graph = layer.binder.graph(hidden_size, self.epsilon);
        let residual = graph.residual;
        let gate = graph.project(
            residual,
            &[layer.matrix(["per_layer_input_gate", "inp_gate"], [size, hidden_size])?],
        );
        graph.assign(gate, Sum::through(Function::Gelu, 1.0, gate).times(own).gain(0.5f32.sqrt()));
        let branch = graph
            .project(gate, &[layer.matrix(["per_layer_projection", "proj"], [hidden_size, size])?]);
        graph.norm_in_place(branch, layer.norm(["post_per_layer_input_norm", "post_norm"])?);
        graph.assign(branch, Sum::of(residual).plus(branch));
        let scale = built.merge.residual_scale.take().map(|scale| View::vector(scale, 1));
        graph.assign(residual, Sum { second: scale, ..Sum::of(branch) });
        Ok(Layer { epilogue: Some(graph.finish()), ..built })
    }
}
