//! One file for each kind of image encoder turns its config into a [`Vision`].

mod gemma4;
mod siglip;

use crate::binder::{Binder, Name};
use crate::graph::{GraphBuilder, Place, Sum, Value, View};
use crate::*;

/// What the names of a tower's tensors begin with, in transformers' files and in MLX's.
const PREFIXES: [&str; 5] = [
    "model.vision_tower.",
    "model.visual.",
    "model.vision_model.",
    "vision_tower.",
    "vision_model.",
];

type Tower = fn(&Shape, &mut Binder) -> Result<Vision>;

/// A tower's config.
struct Shape {
    config: Config,
    /// The whole model's.
    outer: Config,
    is_gguf: bool,
    hidden_size: usize,
    layers: usize,
    heads: Heads,
    intermediate_size: usize,
    patch_size: usize,
    epsilon: f32,
    /// The language model's hidden size.
    outputs: usize,
    /// The most for an image, if the user has said.
    tokens: Option<usize>,
}

/// The tower of a family, and what an mmproj file calls it.
fn tower_of(spec: &Spec) -> Option<(Tower, &'static str)> {
    match spec.family {
        "gemma4" if spec.table.is_none() => Some((gemma4::vision, "gemma4v")),
        "qwen3_5" | "qwen3_5_moe" | "qwen4_exp" => Some((siglip::qwen, "qwen3vl_merger")),
        "llama" => Some((siglip::idefics, "idefics3")),
        _ => None,
    }
}

/// Whether a model was made to take images, whether or not its files have the encoder.
pub fn sees_images(spec: &Spec, checkpoint: &Checkpoint) -> bool {
    let is_smolvlm = match &checkpoint.vocabulary {
        Some(vocabulary) => vocabulary.tokens.iter().any(|it| it == b"<fake_token_around_image>"),
        None => checkpoint.config.section("vision_config").is_some(),
    };
    tower_of(spec).is_some() && (spec.family != "llama" || is_smolvlm)
}

/// Whether these files have an image encoder.
pub fn holds_vision(checkpoint: &Checkpoint) -> bool {
    match checkpoint.is_gguf() {
        true => checkpoint.config.section("clip.vision").is_some(),
        false => {
            checkpoint.config.section("vision_config").is_some() && prefix(checkpoint).is_some()
        }
    }
}

fn prefix(checkpoint: &Checkpoint) -> Option<&'static str> {
    let begins_a_name = |prefix: &&str| {
        let next = checkpoint.tensors.range(prefix.to_string()..).next();
        next.is_some_and(|(name, _)| name.starts_with(prefix))
    };
    PREFIXES.into_iter().find(begins_a_name)
}

/// Tells what the encoder in a checkpoint computes for a model, and where its weights lie. An image
/// takes up to `tokens`, which are among [`IMAGE_TOKENS`], or by default a few hundred.
pub fn describe_vision(
    spec: &Spec,
    checkpoint: &Checkpoint,
    tokens: Option<usize>,
) -> Result<(Vision, Storage)> {
    let outer = &checkpoint.config;
    let Some((tower, projector)) = tower_of(spec).filter(|_| holds_vision(checkpoint)) else {
        let what = format!("showing images to a model of the family {} with it", spec.family);
        let remedy = "Give the model's own safetensors files, or its mmproj file.";
        return Err(Error::unsupported(outer.file(), what, remedy));
    };
    for key in ["clip.projector_type", "clip.vision.projector_type"] {
        outer.expect(key, projector.to_owned())?;
    }
    let mut binder = Binder::new(checkpoint);
    binder.prefix =
        if checkpoint.is_gguf() { "v." } else { prefix(checkpoint).unwrap_or_default() };
    let vision = tower(&Shape::read(checkpoint, spec, tokens)?, &mut binder)?;
    let (tower, storage) = binder.complete(vision.tower);
    Ok((Vision { tower, ..vision }, storage))
}

impl Shape {
    fn read(checkpoint: &Checkpoint, spec: &Spec, tokens: Option<usize>) -> Result<Self> {
        let is_gguf = checkpoint.is_gguf();
        let config = checkpoint.config.require_section(if is_gguf {
            "clip.vision"
        } else {
            "vision_config"
        })?;
        // Each has a name of Qwen's too.
        let key = |names: [&'static str; 3]| {
            let is_there = |name: &&str| !matches!(config.optional::<f64>(name), Ok(None));
            names.into_iter().find(is_there).unwrap_or(names[usize::from(is_gguf)])
        };
        let hidden_size = config.size(key(["hidden_size", "embedding_length", "hidden_size"]))?;
        let count =
            config.size(key(["num_attention_heads", "attention.head_count", "num_heads"]))?;
        let heads = Heads {
            query_heads: count,
            kv_heads: config.size_or("num_key_value_heads", count)?,
            size: config.size_or("head_dim", hidden_size / count)?,
            gated: false,
        };
        let epsilon = key(["layer_norm_eps", "attention.layer_norm_epsilon", "rms_norm_eps"]);
        let width = if is_gguf { "feed_forward_length" } else { "intermediate_size" };
        Ok(Self {
            outer: checkpoint.config.clone(),
            is_gguf,
            hidden_size,
            layers: config.size(key(["num_hidden_layers", "block_count", "depth"]))?,
            heads,
            intermediate_size: config.size(width)?,
            patch_size: config.size("patch_size")?,
            epsilon: config.optional(epsilon)?.unwrap_or(1e-6),
            outputs: spec.hidden_size,
            tokens,
            config,
        })
    }

    /// The side of the square of patches that makes a token.
    fn merge(config: &Config, key: &str, default: usize) -> Result<usize> {
        match config.size_or(key, default)? {
            merge @ 1..=8 => Ok(merge),
            _ => Err(config.invalid(key, "is above 8")),
        }
    }

    fn rope_base(&self, default: f32) -> Result<f32> {
        let parameters = self.config.section("rope_parameters").unwrap_or_default();
        Ok(parameters.optional("rope_theta")?.unwrap_or(default))
    }

    /// Half of its pairs turn by each of two coordinates.
    fn rope(&self, base: f32, axes: [usize; 2], pairing: Pairing) -> Rope {
        let half = Rope::new(base, self.heads.size / 2);
        let axes = axes.into_iter().flat_map(|axis| vec![axis; half.pairs()]).collect();
        Rope {
            lanes: self.heads.size,
            frequencies: half.frequencies.repeat(2),
            pairing,
            axes,
            ..half
        }
    }

    /// Begins the graph that adds each patch to its position in the residual.
    fn prologue(&self, binder: &mut Binder, name: Name) -> Result<(GraphBuilder, Patches, View)> {
        let (mut graph, name) = (binder.graph(self.hidden_size, self.epsilon), binder.name(name));
        let (kernel, patches) = binder.patch_kernel(&name, self.hidden_size, self.patch_size)?;
        let mut kernels = vec![kernel];
        // GGUF has a tensor for each frame.
        let second = format!("{name}.weight.1");
        if binder.has(&second) {
            kernels.push(binder.patch_kernel(&second, self.hidden_size, self.patch_size)?.0);
        }
        let pixels = binder.carry(1, patches.floats());
        let frames = graph.project(pixels, &kernels).grouped(kernels.len());
        let sum = Sum::of(frames.by_group()).over(kernels.len()).plus(graph.residual);
        graph.assign(graph.residual, sum);
        Ok((graph, patches, pixels))
    }

    /// Ends a tower's epilogue, whose result overwrites the carried values.
    fn encoder(
        &self,
        binder: &mut Binder,
        (mut epilogue, result): (GraphBuilder, View),
        positions: Positions,
        pixels: View,
    ) -> Encoder {
        let joined_rows = epilogue.residual.floats() / self.hidden_size;
        let carried: usize = binder.carried.iter().map(|value| value.width).sum();
        if let lacking @ 1.. = self.outputs.div_ceil(joined_rows).saturating_sub(carried) {
            binder.carry(1, lacking);
        }
        let output = Value { place: Place::Carried(0), width: self.outputs };
        epilogue.assign(output.into(), Sum::of(result));
        Encoder {
            positions: Some((Value { place: Place::Residual, width: self.hidden_size }, positions)),
            pixels: Some(pixels.value),
            joined_rows,
            epilogue: epilogue.finish(),
            output,
        }
    }

    /// For tiles of up to this many patches.
    fn spec(&self, patches: usize) -> Spec {
        Spec {
            longest_block: patches,
            ..Spec::new("tower", self.hidden_size, patches, self.epsilon)
        }
    }
}
