use siskin_model::gguf::Vocabulary;
use siskin_model::{Config, Error, Result};

use super::{Added, DIGITS, Parts, Tokenizer, WORDS, looks_like_markup};

const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;

impl Tokenizer {
    pub fn from_gguf(
        config: &Config,
        Vocabulary { tokens, merges, kinds }: Vocabulary,
    ) -> Result<Self> {
        let model: String = config.get("tokenizer.ggml.model")?;
        let splitting = config.optional("tokenizer.ggml.pre")?.unwrap_or_else(String::new);
        let (byte_level, splits): (_, &[&str]) = match (model.as_str(), splitting.as_str()) {
            ("gemma4", _) => (false, &[]),
            ("gpt2", "gpt-2") => (true, &[WORDS]),
            ("gpt2", "refact" | "starcoder" | "smollm") => (true, &[DIGITS, WORDS]),
            _ => {
                let what = format!("the tokenizer `{model}` with the splitting rule `{splitting}`");
                return Err(Error::unsupported(
                    config.file(),
                    what,
                    "Use the model's safetensors files.",
                ));
            }
        };
        let added = (0..).zip(kinds).zip(tokens.iter()).filter_map(|((id, kind), spelling)| {
            let hidden = kind == CONTROL;
            let control = hidden || looks_like_markup(spelling);
            (hidden || kind == USER_DEFINED).then_some(Added { id, control, hidden })
        });
        let (added, splits) = (added.collect(), splits.iter().map(|&split| split.into()).collect());
        Self::new(Parts { tokens, merges, added, byte_level, splits, whole_words: false })
            .map_err(|problem| Error::damaged(config.file(), problem))
    }
}
