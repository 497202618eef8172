//! The towers of Qwen3.5 and SmolVLM, which both descend from SigLIP: a LayerNorm before attention and
//! before a plain MLP. A token is made from some patches side by side.
//!
//! The stream is a carried value, and the residual has its norm, ready for the next attention.

use super::Shape;
use crate::binder::{Binder, Name, Projections};
use crate::graph::{Function, Sum, View};
use crate::*;

const DEFAULT_TOKENS: usize = 320;
const PROJECTIONS: Projections = Projections {
    apart: [
        ["self_attn.q_proj", "attn_q"],
        ["self_attn.k_proj", "attn_k"],
        ["self_attn.v_proj", "attn_v"],
    ],
    fused: ["attn.qkv", "attn_qkv"],
    output: ["self_attn.out_proj", "attn_out"],
};

/// What safetensors files call a tower's tensors.
struct Names {
    kernel: &'static str,
    positions: &'static str,
    layers: &'static str,
    norms: [&'static str; 2],
    projections: Projections,
    mlp: [&'static str; 2],
    last_norm: &'static str,
}

/// A tower up to its last norm.
struct Body {
    prologue: Graph,
    layers: Vec<Layer>,
    patches: Patches,
    pixels: View,
    positions: Positions,
}

pub(super) fn qwen(shape: &Shape, binder: &mut Binder) -> Result<Vision> {
    shape.config.expect("deepstack_visual_indexes", Vec::<usize>::new())?;
    if shape.config.list::<bool>("is_deepstack_layers")?.contains(&true) {
        return Err(
            binder.unsupported("Qwen3-VL's encoder".into(), "Give the model's own mmproj file.")
        );
    }
    let merge = Shape::merge(&shape.config, "spatial_merge_size", 2)?;
    let tokens = shape.tokens.unwrap_or(DEFAULT_TOKENS);
    let names = Names {
        kernel: "patch_embed.proj",
        positions: "pos_embed",
        layers: "blocks",
        norms: ["norm1", "norm2"],
        projections: Projections { output: ["attn.proj", "attn_out"], ..PROJECTIONS },
        mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
        last_norm: "merger.norm",
    };
    let Body { prologue, layers, patches, pixels, positions } = body(&names, shape, binder)?;

    let joined = merge * merge * shape.hidden_size;
    let mut epilogue = binder.graph(joined, shape.epsilon);
    let [up, down] = [["merger.linear_fc1", "mm.0"], ["merger.linear_fc2", "mm.2"]]
        .map(|name| if shape.is_gguf { name[1].into() } else { binder.name(name) });
    let (from, sizes) = (epilogue.residual, [joined, shape.outputs]);
    let result = binder.plain_mlp(&mut epilogue, [&up, &down], from, sizes, Function::ExactGelu)?;
    let tower = Spec {
        prologue: Some(prologue),
        ropes: vec![shape.rope(shape.rope_base(10_000.0)?, [1, 2], Pairing::Halves)],
        layers,
        encoder: Some(shape.encoder(binder, (epilogue, result), positions, pixels)),
        ..shape.spec(tokens * merge * merge)
    };
    Ok(Vision { tower, style: Style::Qwen, patches, merge, tokens })
}

pub(super) fn idefics(shape: &Shape, binder: &mut Binder) -> Result<Vision> {
    let names = Names {
        kernel: "embeddings.patch_embedding",
        positions: "embeddings.position_embedding",
        layers: "encoder.layers",
        norms: ["layer_norm1", "layer_norm2"],
        projections: PROJECTIONS,
        mlp: ["mlp.fc1", "mlp.fc2"],
        last_norm: "post_layernorm",
    };
    let Body { prologue, layers, patches, pixels, positions } = body(&names, shape, binder)?;

    let name = binder.prefix.replace("vision_model.", "connector.modality_projection.proj");
    let name = binder.pick([name.as_str(), "mm.model.fc"]);
    let merge = match shape.is_gguf {
        true => Shape::merge(&shape.config, "projector.scale_factor", 2)?,
        false => Shape::merge(&shape.outer, "scale_factor", 2)?,
    };
    let tile = shape.config.size("image_size")?;
    let across = tile / shape.patch_size;
    if !matches!(positions, Positions::Square(_, side) if side == across)
        || !tile.is_multiple_of(merge * shape.patch_size)
    {
        return Err(shape.config.invalid("image_size", "does not suit the patches"));
    }
    let joined = merge * merge * shape.hidden_size;
    let mut epilogue = binder.graph(joined, shape.epsilon);
    let projector = binder.matrix(name, [shape.outputs, joined], Role::Dense)?;
    let result = epilogue.project(epilogue.residual, &[projector]);
    let tower = Spec {
        prologue: Some(prologue),
        ropes: vec![Rope::new(1.0, 0)],
        layers,
        encoder: Some(shape.encoder(binder, (epilogue, result), positions, pixels)),
        ..shape.spec(across * across)
    };
    let tokens = shape.tokens.unwrap_or(DEFAULT_TOKENS).max((across / merge).pow(2));
    Ok(Vision { tower, style: Style::Idefics { tile }, patches, merge, tokens })
}

fn body(names: &Names, shape: &Shape, binder: &mut Binder) -> Result<Body> {
    let Shape { hidden_size, intermediate_size, .. } = *shape;
    shape.config.expect("hidden_act", "gelu_pytorch_tanh".to_owned())?;
    binder.layers = [names.layers, "blk"];
    let first_norm = |binder: &mut Binder, index: usize| match index < shape.layers {
        true => binder.layer(index, hidden_size).name([names.norms[0], "ln1"]),
        false => binder.name([names.last_norm, "post_ln"]),
    };

    let (mut prologue, patches, pixels) = shape.prologue(binder, [names.kernel, "patch_embd"])?;
    let name = binder.name([names.positions, "position_embd"]);
    let side =
        binder.shape(&name).and_then(<[u64]>::first).map_or(1, |it| it.isqrt().max(1) as usize);
    let positions = Positions::Square(binder.vector(&name, &[side * side, hidden_size])?, side);
    let (residual, stream) = (prologue.residual, binder.carry(1, hidden_size));
    prologue.assign(stream, Sum::of(residual));
    let name = first_norm(binder, 0);
    binder.layer_norm(&mut prologue, &name, [stream, residual])?;

    let layers = (0..shape.layers).map(|index| {
        let mut layer = binder.layer(index, hidden_size);
        let attention = layer.encoder_attention(&names.projections, shape.heads)?;
        let mlp: [Name; 2] = [[names.mlp[0], "ffn_up"], [names.mlp[1], "ffn_down"]];
        let (norm, [mut up, mut down]) =
            (layer.name([names.norms[1], "ln2"]), mlp.map(|it| layer.name(it)));
        // Old mmproj files have the two names the wrong way round.
        if intermediate_size != hidden_size
            && binder.shape(&up).is_some_and(|it| it.first() == Some(&(hidden_size as u64)))
        {
            std::mem::swap(&mut up, &mut down);
        }
        let mut graph = binder.graph(hidden_size, shape.epsilon);
        graph.assign(stream, Sum::of(residual).plus(stream));
        binder.layer_norm(&mut graph, &norm, [stream, residual])?;
        let sizes = [intermediate_size, hidden_size];
        let branch = binder.plain_mlp(&mut graph, [&up, &down], residual, sizes, Function::Gelu)?;
        graph.assign(stream, Sum::of(branch).plus(stream));
        let next = first_norm(binder, index + 1);
        binder.layer_norm(&mut graph, &next, [stream, residual])?;
        let mixer = Mixer::Attention(Attention { replaces: true, ..attention });
        Ok(Layer { epilogue: Some(graph.finish()), ..Layer::new(mixer, None, None) })
    });
    let layers = layers.collect::<Result<_>>()?;
    Ok(Body { prologue: prologue.finish(), layers, patches, pixels, positions })
}
