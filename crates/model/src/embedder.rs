//! How an embedding model makes one vector of a text's rows, as sentence-transformers and GGUF say it.

use serde::Deserialize;

use crate::{Config, Error, Folder, Result};

/// What sentence-transformers saves beside a model.
pub const EMBEDDER_FILES: [&str; 3] =
    ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"];
const MAX_MODULES_BYTES: u64 = 64 << 10;
const USE_ANOTHER: &str = "Use a model that pools by the mean, the first token or the last.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedder {
    pub pooled: Pooled,
    /// Whether a vector is cut to unit length.
    pub normalizes: bool,
    /// The longest text that it was trained on, if it says.
    pub max_tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooled {
    Mean,
    First,
    Last,
}

impl Embedder {
    /// What sentence-transformers makes of an encoder that says nothing.
    pub(crate) const PLAIN: Self =
        Self { pooled: Pooled::Mean, normalizes: false, max_tokens: None };

    pub(crate) fn read(folder: &dyn Folder) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Module {
            r#type: String,
        }
        let [modules, pooling, settings] = EMBEDDER_FILES;
        let Some(text) = folder.text_up_to(modules, MAX_MODULES_BYTES)? else { return Ok(None) };
        let listed: Vec<Module> = serde_json::from_str(&text)
            .map_err(|error| Error::json(folder.locate(modules), error))?;
        let kinds = Vec::from_iter(listed.iter().filter_map(|it| it.r#type.rsplit('.').next()));
        let normalizes = match kinds[..] {
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            _ => {
                let what = format!("a model with the modules {:.100}", kinds.join(", "));
                return Err(Error::unsupported(folder.locate(modules), what, USE_ANOTHER));
            }
        };
        if !folder.contains(pooling)? {
            return Err(folder.missing(pooling));
        }
        let settings = Config::read(folder, settings)?;
        let key = "max_seq_length";
        let max_tokens =
            settings.optional::<usize>(key)?.map(|_| settings.size(key)).transpose()?;
        Ok(Some(Self { pooled: pooled(&Config::read(folder, pooling)?)?, normalizes, max_tokens }))
    }

    /// From the section of the model's architecture. llama.cpp and Ollama both normalize.
    pub(crate) fn of_gguf(config: &Config) -> Result<Option<Self>> {
        let pooled = match config.optional::<u32>("pooling_type")? {
            None | Some(0) => return Ok(None),
            Some(1) => Pooled::Mean,
            Some(2) => Pooled::First,
            Some(3) => Pooled::Last,
            Some(_) => return Err(Error::unsupported(config.file(), "a reranker", USE_ANOTHER)),
        };
        Ok(Some(Self { pooled, normalizes: true, max_tokens: None }))
    }

    /// The vector of a text whose rows have this width.
    pub fn pool(&self, rows: &[f32], width: usize) -> Vec<f32> {
        let taken = match self.pooled {
            Pooled::Mean => rows,
            Pooled::First => &rows[..width],
            Pooled::Last => &rows[rows.len() - width..],
        };
        let mut vector = vec![0.0; width];
        for row in taken.chunks_exact(width) {
            vector.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
        let divisor = match self.normalizes {
            true => vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12),
            false => (taken.len() / width) as f32,
        };
        vector.iter().map(|value| value / divisor).collect()
    }
}

/// Older files have a flag for each mode.
fn pooled(config: &Config) -> Result<Pooled> {
    let mut modes: Vec<String> = config.list("pooling_mode")?;
    let flags = ["cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens"];
    for flag in flags.into_iter().chain(["weightedmean_tokens", "lasttoken"]) {
        if config.optional(&format!("pooling_mode_{flag}"))? == Some(true) {
            modes.push(flag.into());
        }
    }
    match Vec::from_iter(modes.iter().map(String::as_str))[..] {
        [] | ["mean" | "mean_tokens"] => Ok(Pooled::Mean),
        ["cls" | "cls_token"] => Ok(Pooled::First),
        ["lasttoken"] => Ok(Pooled::Last),
        _ => {
            let what = format!("pooling by {:.100}", modes.join(" and "));
            Err(Error::unsupported(config.file(), what, USE_ANOTHER))
        }
    }
}
