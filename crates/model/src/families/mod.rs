//! One file for each family turns its config into a [`Spec`].

mod gemma4;
mod granite;

use crate::binder::Binder;
use crate::{Checkpoint, Config, Error, Result, Spec, Storage};

/// Tells what a checkpoint computes, and where the weights for it lie.
pub fn describe(checkpoint: &Checkpoint) -> Result<(Spec, Storage)> {
    let config = &checkpoint.config;
    let mut binder = Binder::new(checkpoint);
    if let Some(quantization) = config.section("quantization") {
        quantization.expect("mode", "affine".to_owned())?;
    }
    let architecture: String = config.get(binder.pick("model_type", "general.architecture"))?;
    let spec = match architecture.as_str() {
        "gemma4" | "gemma4_text" => gemma4::spec(checkpoint, &mut binder)?,
        "granitemoe" => granite::spec(checkpoint, &mut binder)?,
        other => {
            let what = format!("the architecture `{other}`");
            let remedy = "Siskin runs gemma4 (with experts) and granitemoe.";
            return Err(Error::unsupported(config.file(), what, remedy));
        }
    };
    Ok((spec, binder.finish()))
}

/// The number of experts in a layer, and of those that a token uses.
fn expert_counts(config: &Config, all: &str, used: &str) -> Result<(usize, usize)> {
    match (config.size(all)?, config.size(used)?) {
        (count, top) if top <= count => Ok((count, top)),
        _ => Err(config.invalid(used, &format!("is larger than `{all}`"))),
    }
}

/// GGUF states the size of the vocabulary only through the embedding's shape.
fn gguf_vocabulary(checkpoint: &Checkpoint) -> Result<usize> {
    let embedding = checkpoint.tensors.get("token_embd.weight");
    match embedding.and_then(|tensor| tensor.shape.first()) {
        Some(&rows @ 1..=0x100_0000) => Ok(rows as usize),
        _ => Err(checkpoint.config.invalid("token_embd.weight", "is missing or misshapen")),
    }
}
