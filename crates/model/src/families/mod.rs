//! One file for each family turns its config into a [`Spec`].

mod bert;
mod deepseek_v4;
mod drafters;
mod gemma4;
mod glm;
mod gpt_oss;
mod granite;
mod llama;
mod qwen3;
mod qwen35;
mod qwen4;
mod rope;
mod settings;
mod towers;

pub use drafters::{add_drafter, holds_drafter};
use settings::Settings;
pub use towers::{describe_vision, holds_vision, sees_images};

use crate::binder::{Binder, EMBEDDINGS, LayerBinder};
use crate::{Checkpoint, Config, Embedder, Encoder, Error, Head, Layer, Result, Spec, Storage};

/// The head is too large to be one unit.
const HEAD_SLICE_BYTES: usize = 16 << 20;
/// An embedding that is not also the head may be read from disk, a slice for each token.
const EMBEDDING_SLICE_BYTES: usize = 1 << 20;

type Family = fn(&Settings, &mut Binder) -> Result<Spec>;

/// Tells what a checkpoint computes, and where the weights for it lie.
pub fn describe(checkpoint: &Checkpoint) -> Result<(Spec, Storage)> {
    let (family, settings) = recognize(checkpoint)?;
    let mut binder = Binder::new(checkpoint);
    let spec = family(&settings, &mut binder)?;
    if checkpoint.embedder.is_some() && spec.embedder.is_none() {
        let what = format!("an embedding model of the family {}", spec.family);
        let remedy = "Use one of bert, nomic_bert or qwen3.";
        return Err(Error::unsupported(checkpoint.config.file(), what, remedy));
    }
    Ok(binder.complete(spec))
}

/// Finds the family by the config alone.
pub(crate) fn recognize(checkpoint: &Checkpoint) -> Result<(Family, Settings<'_>)> {
    check_is_a_model(&checkpoint.config)?;
    let (architecture, file) = (Settings::architecture(checkpoint)?, checkpoint.config.file());
    let family = match architecture.as_str() {
        "bert" => bert::spec,
        "nomic_bert" | "nomic-bert" => bert::nomic_spec,
        "deepseek_v4" | "deepseek4" => deepseek_v4::spec,
        "gemma4" | "gemma4_text" => gemma4::spec,
        "glm4_moe_lite" | "deepseek2" => glm::dense_attention_spec,
        "glm_moe_dsa" | "glm-dsa" => glm::sparse_attention_spec,
        "gpt_oss" | "gpt-oss" => gpt_oss::spec,
        "granitemoe" => granite::spec,
        "llama" | "mistral" | "idefics3" | "smolvlm" => llama::spec,
        "qwen3" => qwen3::dense_spec,
        "qwen3_moe" | "qwen3moe" => qwen3::mixture_spec,
        "qwen3_5" | "qwen3_5_text" | "qwen35" => qwen35::dense_spec,
        "qwen3_5_moe" | "qwen3_5_moe_text" | "qwen35moe" => qwen35::mixture_spec,
        "qwen3_next" | "qwen3next" => qwen35::next_spec,
        "qwen4_exp" | "qwen4_exp_text" | "qwen4exp" => qwen4::spec,
        other if drafters::is_assistant(other) => {
            let remedy = "Give the model that it drafts for.";
            return Err(Error::unsupported(file, "running a drafter by itself", remedy));
        }
        other => {
            let remedy = "Siskin runs bert, deepseek_v4, gemma4, glm4_moe_lite, glm_moe_dsa, gpt_oss, \
                          granitemoe, idefics3, llama, mistral, nomic_bert, qwen3, qwen3_moe, qwen3_next, \
                          qwen3_5, qwen3_5_moe and qwen4_exp.";
            return Err(Error::unsupported(file, format!("the architecture `{other}`"), remedy));
        }
    };
    let settings = Settings::new(checkpoint)?;
    settings.check_quantization()?;
    Ok((family, settings))
}

/// Other things come as GGUF files too, some under the architecture of the model that they go with.
fn check_is_a_model(config: &Config) -> Result<()> {
    let kind = config.optional::<String>("general.type")?.unwrap_or_default();
    let architecture = config.optional::<String>("general.architecture")?.unwrap_or_default();
    let (what, remedy) = match (kind.as_str(), architecture.as_str()) {
        ("adapter", _) => ("a LoRA adapter", "Merge it into its base model, and give that."),
        ("imatrix", _) => ("running an importance matrix", "Give the model that it goes with."),
        ("mmproj", _) | (_, "clip") => ("a vision projector", "Give the model that it goes with."),
        _ => return Ok(()),
    };
    Err(Error::unsupported(config.file(), what, remedy))
}

fn embedding_name(binder: &Binder) -> String {
    let [usual, other] = EMBEDDINGS.map(|name| binder.name([name, "token_embd"]));
    if binder.has(&other) { other } else { usual }
}

/// GGUF states the size of the vocabulary only through the embedding's shape.
fn vocabulary(settings: &Settings, binder: &Binder) -> Result<usize> {
    let table = embedding_name(binder);
    match (settings.is_gguf, binder.shape(&table)) {
        (false, _) => settings.size(["vocab_size"; 2]),
        (true, Some(&[rows @ 1..=0x100_0000, _])) => Ok(rows as usize),
        (true, Some(_)) => Err(settings.outer.invalid(&table, "is misshapen")),
        (true, None) => {
            let what = "a file without `token_embd`, such as a vocabulary or a drafter,";
            Err(Error::unsupported(settings.outer.file(), what, "Give the whole model."))
        }
    }
}

/// An embedding, the layers and a head. It has no rope yet, and none of a family's habits.
fn assemble(
    family: &'static str,
    settings: &Settings,
    binder: &mut Binder,
    mut layer: impl FnMut(&mut LayerBinder) -> Result<Layer>,
) -> Result<Spec> {
    let (hidden_size, table) = (settings.hidden_size()?, embedding_name(binder));
    let vocabulary = vocabulary(settings, binder)?;
    let untied = settings.outer.optional("tie_word_embeddings")? == Some(false);
    let untied = untied && binder.embedder().is_none();
    let own_head = ["lm_head", "language_model.lm_head", "output", "head"]
        .into_iter()
        .find(|name| binder.has(name));
    let own_head = own_head.or(untied.then_some("lm_head"));

    let shape = [vocabulary, hidden_size];
    let embedding = binder.slices(
        &table,
        shape,
        own_head.map_or(HEAD_SLICE_BYTES, |_| EMBEDDING_SLICE_BYTES),
    )?;
    let layers = (0..settings.layers()?).map(|index| layer(&mut binder.layer(index, hidden_size)));
    let layers: Vec<Layer> = layers.collect::<Result<_>>()?;
    // Layers that leave all norms to their graphs leave this one too.
    let is_normed = layers[0].dense.as_ref().is_none_or(|dense| dense.norm.is_some());
    let head = Head {
        norm: is_normed
            .then(|| binder.norm(&binder.name(["norm", "output_norm"]), hidden_size))
            .transpose()?,
        slices: match own_head {
            Some(name) => binder.slices(name, shape, HEAD_SLICE_BYTES)?,
            None => embedding.clone(),
        },
        scale: 1.0,
        softcap: None,
    };
    let max_context = settings.size(["max_position_embeddings", "context_length"])?;
    let spec = Spec::new(family, hidden_size, max_context, settings.epsilon()?);
    Ok(Spec { vocabulary, embedding, layers, head, ..spec })
}

/// Makes a spec that of an embedding model, which takes each text whole.
fn embedding_model(spec: Spec, encoder: Encoder, embedder: Embedder) -> Spec {
    let max_context = spec.max_context.min(embedder.max_tokens.unwrap_or(usize::MAX));
    let head = Head { norm: None, slices: Vec::new(), ..spec.head };
    let (encoder, embedder) = (Some(encoder), Some(embedder));
    Spec { max_context, longest_block: max_context, head, encoder, embedder, ..spec }
}
