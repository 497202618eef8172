//! Gemma 4's tower, whose layers are like the language model's. A token is the mean of some patches.

use super::Shape;
use crate::binder::{Binder, LayerBinder, Projections};
use crate::graph::{Sum, View};
use crate::*;

const DEFAULT_TOKENS: usize = 280;
const PROJECTIONS: Projections = Projections {
    apart: [
        ["self_attn.q_proj.linear", "attn_q"],
        ["self_attn.k_proj.linear", "attn_k"],
        ["self_attn.v_proj.linear", "attn_v"],
    ],
    fused: ["self_attn.qkv_proj.linear", "attn_qkv"],
    output: ["self_attn.o_proj.linear", "attn_out"],
};

pub(super) fn vision(shape: &Shape, binder: &mut Binder) -> Result<Vision> {
    let Shape { ref config, hidden_size, .. } = *shape;
    config.expect("use_clipped_linears", false)?;
    config.expect("hidden_activation", "gelu_pytorch_tanh".to_owned())?;
    let merge =
        Shape::merge(config, binder.pick(["pooling_kernel_size", "projector.scale_factor"]), 3)?;
    binder.layers = ["encoder.layers", "blk"];

    let (prologue, patches, pixels) =
        shape.prologue(binder, ["patch_embedder.input_proj", "patch_embd"])?;
    // Only as much of the tables is read as the narrowest image could need.
    let name = binder.name(["patch_embedder.position_embedding_table", "position_embd"]);
    let length =
        binder.shape(&name).and_then(|it| it.get(1)).map_or(0, |&it| it as usize).max(merge);
    let tokens = shape.tokens.unwrap_or(DEFAULT_TOKENS).min(length / merge);
    let [columns, rows] = [0, length].map(|first| {
        binder.vector_rows(
            &name,
            &[2, length, hidden_size],
            first..first.saturating_add(tokens * merge),
        )
    });
    let positions = Positions::ByAxis([None, Some(rows?), Some(columns?)]);
    let layers = (0..shape.layers).map(|index| layer(shape, &mut binder.layer(index, hidden_size)));
    let layers = layers.collect::<Result<_>>()?;

    let mut epilogue = binder.graph(merge * merge * hidden_size, shape.epsilon);
    let each = epilogue.residual.grouped(merge * merge).by_group();
    let gain = (hidden_size as f32).sqrt() / (merge * merge) as f32;
    let token = epilogue.compute(Sum::of(each).over(merge * merge).gain(gain));
    let [bias, scale] = ["std_bias", "std_scale"].map(|name| binder.name([name; 2]));
    if binder.has(&bias) {
        let bias = View::vector(binder.vector(&bias, &[hidden_size])?, hidden_size);
        let scale = View::vector(binder.vector(&scale, &[hidden_size])?, hidden_size);
        epilogue.assign(token, Sum::of(bias).gain(-1.0).plus(token));
        epilogue.assign(token, Sum::of(token).times(scale));
    }
    epilogue.norm_in_place(token, None);
    let name = binder.prefix.replace("vision_tower.", "embed_vision.embedding_projection");
    let name = binder.pick([name.as_str(), "mm.input_projection"]);
    let result =
        epilogue.project(token, &[binder.matrix(name, [shape.outputs, hidden_size], Role::Dense)?]);

    let tower = Spec {
        prologue: Some(prologue.finish()),
        ropes: vec![shape.rope(shape.rope_base(100.0)?, [2, 1], Pairing::Quarters)],
        layers,
        encoder: Some(shape.encoder(binder, (epilogue, result), positions, pixels)),
        ..shape.spec(tokens * merge * merge)
    };
    Ok(Vision { tower, style: Style::Gemma, patches, merge, tokens })
}

fn layer(shape: &Shape, layer: &mut LayerBinder) -> Result<Layer> {
    let attention = layer.encoder_attention(&PROJECTIONS, shape.heads)?;
    let attention = Attention {
        norm: Some(layer.norm(["input_layernorm", "ln1"])?),
        value_norm: true,
        score_scale: 1.0,
        output_norm: Some(layer.norm(["post_attention_layernorm", "attn_post_norm"])?),
        ..layer.with_head_norms(attention)?
    };
    let names = [
        ["mlp.gate_proj.linear", "ffn_gate"],
        ["mlp.up_proj.linear", "ffn_up"],
        ["mlp.down_proj.linear", "ffn_down"],
    ];
    let norm = Some(layer.norm(["pre_feedforward_layernorm", "ln2"])?);
    let dense = layer.dense_named(names, norm, shape.intermediate_size, Activation::GELU)?;
    let output_norm = Some(layer.norm(["post_feedforward_layernorm", "ffn_post_norm"])?);
    Ok(Layer::new(Mixer::Attention(attention), Some(Dense { output_norm, ..dense }), None))
}
