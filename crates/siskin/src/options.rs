use serde::Serialize;
use siskin_text::SamplingDefaults;

use crate::{Device, Store};

/// How weights are read from disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Io {
    /// Direct, unless buffered reads measure clearly faster or direct ones do not work.
    #[default]
    Auto,
    /// Around the system's page cache.
    Direct,
    /// Through the system's page cache, which the budget does not bound.
    Buffered,
}

/// Whether tokens are drafted. That never changes an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// Looks up how the text went on earlier in the context, and verifies as many of those tokens in
    /// a step as measure to pay.
    #[default]
    Auto,
    /// One token a step.
    Off,
}

/// How a token's experts are chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Routing {
    /// As the model says.
    #[default]
    Exact,
    /// While decoding, an expert in memory wins over one on disk that nearly ties with it. That
    /// reads less, but the answer is worse, and depends on the budget and on what ran before.
    Cached,
}

/// Defaults in place of the model's own, each as in [`GenerateOptions`](crate::GenerateOptions).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
}

impl Sampling {
    /// Fills what is absent from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repeat_penalty: self.repeat_penalty.or(other.repeat_penalty),
        }
    }

    pub(crate) fn apply(self, defaults: &mut SamplingDefaults) {
        let SamplingDefaults { temperature, top_k, top_p, min_p, repeat_penalty } = *defaults;
        let Self { temperature, top_k, top_p, min_p, repeat_penalty } =
            self.or(Self { temperature, top_k, top_p, min_p, repeat_penalty });
        *defaults = SamplingDefaults { temperature, top_k, top_p, min_p, repeat_penalty };
    }
}

/// How to load a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The budget in bytes, for a process that holds this model and little else. By default,
    /// what is available less a margin for the system.
    pub memory: Option<u64>,
    /// The budget in bytes for a card's own memory. By default, what is free less a margin for
    /// the desktop. Where a GPU shares the host's memory, this is a part of `memory`.
    pub gpu_memory: Option<u64>,
    /// The most tokens in a prompt and its answer. By default 4,096, or more if that costs little.
    pub context: Option<usize>,
    /// Where to compute.
    pub device: Device,
    /// Compute threads on the CPU. By default one for each core, but for a Mac's efficiency cores.
    pub threads: Option<usize>,
    /// How to read the weights.
    pub io: Io,
    /// Whether to draft tokens.
    pub draft: Draft,
    /// Whether the cache may sway the choice of experts.
    pub routing: Routing,
    /// Whether to load the model's image encoder too. A prompt with images needs that.
    pub vision: bool,
    /// The most tokens that an image takes, from 16 to 4,096. By default a few hundred.
    pub image_tokens: Option<usize>,
    /// Plans for a server or a batch that runs up to this many requests at once. A
    /// `Server` and a `Batch` take 8 by default.
    pub parallel: Option<usize>,
    /// For a conversation: saves the layers that forget at the end of each message, inside the
    /// budget. Without it, a turn on Gemma or Qwen3.5 may have to prefill the earlier ones again.
    pub checkpoints: bool,
    /// The source of a Jinja chat template, in place of the model's own.
    pub chat_template: Option<String>,
    /// How to sample where a request does not say.
    pub sampling: Sampling,
    /// For a server or a batch: the system prompt of a conversation that has none.
    pub system: Option<String>,
    /// Where to remember that a GPU's kernels have been checked. Without it, each process checks them.
    pub store: Option<Store>,
}
