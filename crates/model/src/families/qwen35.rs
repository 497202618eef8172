//! Qwen3.5 and later, and Qwen3-Next, text only: gated delta nets, with gated attention in every
//! fourth layer. Each layer has a dense MLP, or a shared expert beside routed ones.

use super::{Settings, assemble, qwen3};
use crate::binder::{Binder, LayerBinder, Name};
use crate::*;

const CONVOLUTION: Name = ["linear_attn.conv1d", "ssm_conv1d"];
pub const MLP_NORM: Name = ["post_attention_layernorm", "post_attention_norm"];

pub fn dense_spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    let mixers = Mixers::new(settings, binder)?;
    let spec = assemble("qwen3_5", settings, binder, |layer| {
        let (mixer, norm) = (mixers.mixer(layer)?, layer.norm(MLP_NORM)?);
        with_dense(mixer, norm, settings, layer)
    })?;
    qwen3::finish(spec, settings, binder)
}

pub fn mixture_spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    mixture("qwen3_5_moe", Mixers::new(settings, binder)?, settings, binder)
}

pub fn next_spec(settings: &Settings, binder: &mut Binder) -> Result<Spec> {
    let mut mixers = Mixers::new(settings, binder)?;
    mixers.delta_heads.alternating = false;
    mixture("qwen3_next", mixers, settings, binder)
}

fn mixture(
    family: &'static str,
    mixers: Mixers,
    settings: &Settings,
    binder: &mut Binder,
) -> Result<Spec> {
    let spec = assemble(family, settings, binder, |layer| {
        let (mixer, norm) = (mixers.mixer(layer)?, layer.norm(MLP_NORM)?);
        with_experts(mixer, Some(norm), settings, layer)
    })?;
    qwen3::finish(spec, settings, binder)
}

/// A layer with a dense MLP.
pub fn with_dense(
    mixer: Mixer,
    norm: VectorId,
    settings: &Settings,
    layer: &mut LayerBinder,
) -> Result<Layer> {
    let intermediate_size = settings.size(["intermediate_size", "feed_forward_length"])?;
    let dense = layer.dense(["mlp", ""], norm, intermediate_size, settings.silu()?)?;
    Ok(Layer::new(mixer, Some(dense), None))
}

/// A layer with a gated shared expert, and the routed ones.
pub fn with_experts(
    mixer: Mixer,
    norm: Option<VectorId>,
    settings: &Settings,
    layer: &mut LayerBinder,
) -> Result<Layer> {
    let shape = qwen3::expert_shape(settings)?;
    let shared =
        settings.size(["shared_expert_intermediate_size", "expert_shared_feed_forward_length"])?;
    let mut dense = layer.dense(["mlp.shared_expert", "_shexp"], norm, shared, shape.activation)?;
    dense.output_gate = Some(layer.steering(["mlp.shared_expert_gate", "ffn_gate_inp_shexp"], 1)?);
    Ok(Layer::new(mixer, Some(dense), Some(qwen3::experts(layer, norm, shape)?)))
}

/// The two kinds of mixer, and which each layer has.
pub struct Mixers {
    pub heads: Heads,
    pub delta_heads: DeltaHeads,
    pub is_delta: Vec<bool>,
    is_gguf: bool,
}

impl Mixers {
    /// Also tells the binder how the files have their norms.
    pub fn new(settings: &Settings, binder: &mut Binder) -> Result<Self> {
        let config = &settings.config;
        config.expect("attn_output_gate", true)?;
        let listed = settings
            .layer_kinds("linear_attention")?
            .or(config.optional("attention.recurrent_layers")?);
        let (listed, interval) =
            (listed.unwrap_or_default(), config.size_or("full_attention_interval", 4)?);
        let is_delta = |index: usize| {
            listed.get(index).copied().unwrap_or(!(index + 1).is_multiple_of(interval))
        };
        let is_delta = Vec::from_iter((0..settings.layers()?).map(is_delta));

        // mlx-lm adds the one to the norms when it turns the convolutions, and llama.cpp always does.
        let first =
            binder.layer(is_delta.iter().position(|&it| it).unwrap_or(0), 0).name(CONVOLUTION);
        binder.centred_norms =
            !settings.is_gguf && !matches!(binder.shape(&first), Some([_, (2..), 1]));

        let delta_heads = DeltaHeads {
            key_heads: settings.size(["linear_num_key_heads", "ssm.group_count"])?,
            key_size: settings.size(["linear_key_head_dim", "ssm.state_size"])?,
            value_heads: settings.size(["linear_num_value_heads", "ssm.time_step_rank"])?,
            value_size: settings.size(["linear_value_head_dim", "ssm.state_size"])?,
            taps: settings.size(["linear_conv_kernel_dim", "ssm.conv_kernel"])?,
            // GGUF's converters reorder the value heads, unless Ollama's says otherwise.
            alternating: config.optional("ssm.v_head_reordered")?.unwrap_or(settings.is_gguf),
        };
        let heads = Heads { gated: true, ..settings.heads()? };
        Ok(Self { heads, delta_heads, is_delta, is_gguf: settings.is_gguf })
    }

    fn mixer(&self, layer: &mut LayerBinder) -> Result<Mixer> {
        if !self.is_delta[layer.index] {
            return qwen3::attention(layer, self.heads);
        }
        let (unit, norm) = (layer.open_unit(), layer.norm(["input_layernorm", "attn_norm"])?);
        Ok(Mixer::Delta(Delta { norm: Some(norm), ..self.delta(layer, unit)? }))
    }

    /// A delta net without a norm, in the open unit.
    pub fn delta(&self, layer: &mut LayerBinder, unit: UnitId) -> Result<Delta> {
        let shape = self.delta_heads;
        layer.check_heads(shape.value_size, shape.value_heads, shape.key_heads)?;
        let ([qkv, gate], [decay, beta]) = (values_and_gates(layer, shape)?, rates(layer, shape)?);
        let delta = Delta {
            unit,
            norm: None,
            qkv,
            gate,
            decay,
            beta,
            output: layer.matrix(
                ["linear_attn.out_proj", "ssm_out"],
                [layer.hidden_size, shape.value_width()],
            )?,
            shape,
            convolution: layer.vector(CONVOLUTION, &[shape.channels(), shape.taps])?,
            decay_rates: layer.vector(["linear_attn.A_log", "ssm_a"], &[shape.value_heads])?,
            decay_biases: layer
                .vector(["linear_attn.dt_bias", "ssm_dt.bias"], &[shape.value_heads])?,
            head_norm: layer.vector(["linear_attn.norm", "ssm_norm"], &[shape.value_size])?,
            sigmoid_gate: false,
        };
        layer.adjust(delta.convolution, Adjustment::Transpose(shape.taps));
        if !self.is_gguf {
            layer.adjust(delta.decay_rates, Adjustment::NegativeExp);
        }
        Ok(delta)
    }
}

/// The matrices of the queries, keys and values, and those of the gates.
fn values_and_gates(layer: &mut LayerBinder, shape: DeltaHeads) -> Result<[Vec<Matrix>; 2]> {
    const GROUPED: Name = ["linear_attn.in_proj_qkvz", "ssm_in"];
    const JOINED: Name = ["attn_qkv_gate"; 2];
    let (channels, width, hidden_size) = (shape.channels(), shape.value_width(), layer.hidden_size);
    if layer.has(GROUPED) {
        let own = width / shape.key_heads;
        let sizes = [shape.key_size, shape.key_size, own, own];
        let [query, key, value, gate] =
            interleaved(layer, GROUPED, Role::Dense, shape.key_heads, sizes)?;
        Ok([[query, key, value].concat(), gate])
    } else if layer.has(JOINED) {
        interleaved(layer, JOINED, Role::Dense, 1, [channels, width])
    } else {
        let qkv = layer.matrix(["linear_attn.in_proj_qkv", "attn_qkv"], [channels, hidden_size])?;
        Ok([
            vec![qkv],
            vec![layer.matrix(["linear_attn.in_proj_z", "attn_gate"], [width, hidden_size])?],
        ])
    }
}

/// The matrices of the decays, and those of the betas.
fn rates(layer: &mut LayerBinder, shape: DeltaHeads) -> Result<[Vec<Matrix>; 2]> {
    const GROUPED: Name = ["linear_attn.in_proj_ba", "ssm_ba"];
    const JOINED: Name = ["ssm_beta_alpha"; 2];
    let heads = shape.value_heads;
    let [beta, decay] = if layer.has(GROUPED) {
        interleaved(layer, GROUPED, Role::Router, shape.key_heads, [heads / shape.key_heads; 2])?
    } else if layer.has(JOINED) {
        interleaved(layer, JOINED, Role::Router, 1, [heads; 2])?
    } else {
        let decay = layer.steering(["linear_attn.in_proj_a", "ssm_alpha"], heads)?;
        [vec![layer.steering(["linear_attn.in_proj_b", "ssm_beta"], heads)?], vec![decay]]
    };
    Ok([decay, beta])
}

/// Takes apart a matrix in which each of some `groups` has runs of rows of these sizes.
fn interleaved<const COUNT: usize>(
    layer: &mut LayerBinder,
    name: Name,
    role: Role,
    groups: usize,
    sizes: [usize; COUNT],
) -> Result<[Vec<Matrix>; COUNT]> {
    let mut end = 0;
    let run = |size: &usize| {
        end += size;
        end - size..end
    };
    let shape = [groups * sizes.iter().sum::<usize>(), layer.hidden_size];
    let all = layer.parts(name, shape, role, sizes.iter().cycle().take(groups * COUNT).map(run))?;
    Ok(std::array::from_fn(|first| all.iter().skip(first).step_by(COUNT).copied().collect()))
}
