//! Between text and tokens: the tokenizer, the chat template, grammars, and the reply as it
//! streams.

mod calls;
mod chat;
mod defaults;
mod grammar;
mod prompt;
mod python;
mod reasoning;
mod reply;
mod stream;
mod template;
mod tokenizer;

use siskin_model::{Checkpoint, Config, Folder, Reasoning, Spec};

use crate::reasoning::Harmony;

pub use calls::{Dialect, parse_arguments};
pub use chat::{Call, Chat, Message, Tool};
pub use defaults::SamplingDefaults;
pub use grammar::{Constraint, Demand, Grammars};
pub use reply::{Output, Reply};
pub use template::Template;
pub use tokenizer::Tokenizer;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The files beside a safetensors model's weights that this crate reads.
pub const FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] siskin_model::Error),
    #[error("this model has no chat template. Use --raw to have it continue plain text.")]
    NoTemplate,
    #[error("the model's chat template failed: {0}. Check the messages, or use --raw.")]
    Template(String),
    #[error("the tokenizer cannot split this text: {0}. Shorten its longest run of spaces.")]
    Split(String),
    #[error(
        "this model's chat template has no tools that Siskin knows of. Send none, or use another model."
    )]
    NoTools,
    #[error("the schema cannot be enforced: {0}. Simplify it.")]
    Grammar(String),
}

/// All that a model's files say about text.
pub struct Text {
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    /// Begins a raw prompt.
    pub start_token: Option<u32>,
    pub stop_tokens: Vec<u32>,
    pub reasoning: Reasoning,
    pub sampling: SamplingDefaults,
}

impl Text {
    pub fn load(folder: &dyn Folder, checkpoint: Checkpoint, spec: &Spec) -> Result<Self> {
        let mut text = match checkpoint.vocabulary {
            Some(vocabulary) => Self::from_gguf(&checkpoint.config, vocabulary, spec)?,
            None => Self::from_files(folder, &checkpoint.config, spec)?,
        };
        text.stop_tokens
            .extend(spec.stop_markers.iter().filter_map(|&marker| text.tokenizer.id(marker)));
        if spec.reasoning == Reasoning::Harmony {
            // Some files call it the end of a turn, which would stop before the answer.
            let end = text.tokenizer.id(Harmony::END);
            text.stop_tokens.retain(|&token| Some(token) != end);
        }
        Ok(text)
    }

    fn from_gguf(
        config: &Config,
        vocabulary: siskin_model::gguf::Vocabulary,
        spec: &Spec,
    ) -> Result<Self> {
        let (tokenizer, adds_start) = Tokenizer::from_gguf(config, vocabulary)?;
        let id = |name: &str| config.optional::<u32>(&format!("tokenizer.ggml.{name}_token_id"));
        // SentencePiece has these unless it says otherwise.
        let has_defaults = config.get::<String>("tokenizer.ggml.model")? == "llama";
        let start = id("bos")?.or(has_defaults.then_some(1));
        let end = id("eos")?.or(has_defaults.then_some(2));
        let markers = [start, end].map(|id| id.and_then(|id| tokenizer.spelling(id)));
        Ok(Self {
            template: config
                .optional("tokenizer.chat_template")?
                .map(|source| Template::new(source, markers)),
            start_token: start.filter(|_| adds_start || spec.needs_start_token),
            stop_tokens: [end, id("eot")?, id("eom")?].into_iter().flatten().collect(),
            reasoning: spec.reasoning,
            sampling: SamplingDefaults::from_gguf(config)?,
            tokenizer,
        })
    }

    fn from_files(folder: &dyn Folder, config: &Config, spec: &Spec) -> Result<Self> {
        let [tokenizer, settings, generation, template] = FILES;
        let (tokenizer, prefix) = Tokenizer::from_json(folder, tokenizer)?;
        let (settings, generation) =
            (Config::read(folder, settings)?, Config::read(folder, generation)?);
        // A special token is named by its text, or by an object that holds the text.
        let marker = |key| match settings.section(key) {
            Some(token) => token.optional::<String>("content"),
            None => settings.optional(key),
        };
        let markers = [marker("bos_token")?, marker("eos_token")?];
        let [mut start, end] = markers.each_ref().map(|marker| tokenizer.id(marker.as_ref()?));
        // A model that also sees images keeps its language model's settings apart.
        let language = config.section("text_config").unwrap_or_default();
        let mut stop_tokens = Vec::from_iter(end);
        for source in [&generation, config, &language] {
            start = start.or(source.optional("bos_token_id")?);
            stop_tokens.extend(source.list::<u32>("eos_token_id")?);
        }
        let adds_start = settings.optional("add_bos_token")?.unwrap_or(false);
        let source = match folder.text(template)? {
            Some(source) => Some(source),
            None => template::source_in(&settings)?,
        };
        Ok(Self {
            template: source.map(|source| Template::new(source, markers)),
            start_token: prefix.or(start.filter(|_| adds_start || spec.needs_start_token)),
            stop_tokens,
            reasoning: spec.reasoning,
            sampling: SamplingDefaults::from_generation_config(&generation)?,
            tokenizer,
        })
    }

    /// Tokens for text that the model is to continue. Control tokens in it count as such.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode(text)?;
        if let Some(start) = self.start_token.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        Ok(tokens)
    }

    pub fn ends_message(&self, token: u32) -> bool {
        self.stop_tokens.contains(&token)
            || self.reasoning == Reasoning::Harmony
                && self.tokenizer.id(Harmony::END) == Some(token)
    }

    /// How the model calls tools, if it does.
    pub fn dialect(&self) -> Option<Dialect> {
        Dialect::of(self.template.as_ref()?.source())
    }
}
