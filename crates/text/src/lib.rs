//! Between text and tokens: the tokenizer, the chat template, grammars, and the reply as it
//! streams.

mod calls;
mod chat;
mod defaults;
mod effort;
mod grammar;
mod history;
mod images;
mod infill;
mod load;
mod needs;
mod prompt;
mod python;
mod reasoning;
mod reply;
mod schema;
mod stream;
mod template;
mod tokenizer;

use siskin_model::Reasoning;

use crate::reasoning::Harmony;

pub use calls::{Dialect, parse_arguments};
pub use chat::{Call, Chat, Message, Tool};
pub use defaults::SamplingDefaults;
pub use grammar::{Constraint, Demand, Format, Grammars};
pub use infill::Infill;
pub use load::FILES;
pub use prompt::Opening;
pub use reply::{Output, Reply};
pub use schema::close_objects;
pub use siskin_image::Image;
pub use template::Template;
pub use tokenizer::Tokenizer;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] siskin_model::Error),
    #[error("this model has no chat template.")]
    NoTemplate,
    #[error("the model's chat template failed: {0}.")]
    Template(String),
    #[error("the model's chat template leaves out {0}. Send it in a message of the user.")]
    ImageDropped(String),
    #[error("the tokenizer cannot split this text: {0}. Shorten its longest run of spaces.")]
    Split(String),
    #[error(
        "this model's chat template has no tools that Siskin knows of. Send none, or use another model."
    )]
    NoTools,
    #[error(
        "this model has no tokens for filling in the middle. Send only the text before the cursor, or use a code model."
    )]
    NoInfill,
    #[error("the schema cannot be enforced: {0}. Correct that keyword, or leave it out.")]
    Schema(String),
    #[error(
        "the schema of the tool `{tool}` cannot be enforced: {problem}. Correct that keyword, or leave it out."
    )]
    ToolSchema { tool: String, problem: String },
    #[error("the grammar cannot be enforced: {0}. Correct or simplify it.")]
    Grammar(String),
}

/// All that a model's files say about text.
pub struct Text {
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    /// Begins a raw prompt.
    pub start_token: Option<u32>,
    pub stop_tokens: Vec<u32>,
    /// The tokens that go before and after a text that is to be embedded.
    pub frame: [Vec<u32>; 2],
    pub reasoning: Reasoning,
    pub sampling: SamplingDefaults,
    /// The spellings of the start and end tokens.
    markers: [Option<String>; 2],
    /// Whether a chat begins with the start token even if its template writes none.
    starts_chats: bool,
}

impl Text {
    /// With no template, and greedy.
    pub fn new(tokenizer: Tokenizer, markers: [Option<String>; 2], stop_tokens: Vec<u32>) -> Self {
        Self {
            tokenizer,
            template: None,
            start_token: None,
            stop_tokens,
            frame: Default::default(),
            reasoning: Reasoning::None,
            sampling: SamplingDefaults { temperature: Some(0.0), ..Default::default() },
            markers,
            starts_chats: false,
        }
    }

    /// Takes a chat template, and from it the format of reasoning and the end of a turn.
    pub fn with_template(mut self, source: String) -> Self {
        self.reasoning = reasoning::of_template(&source).unwrap_or(self.reasoning);
        let template = Template::new(source, self.markers.clone());
        let after_answer = self.tokenizer.encode(template.needs.after_answer.trim_start());
        let end_of_turn = after_answer.ok().and_then(|tokens| tokens.first().copied());
        let is_new =
            |token: &u32| self.tokenizer.is_control(*token) && !self.stop_tokens.contains(token);
        self.stop_tokens.extend(end_of_turn.filter(is_new));
        if self.reasoning == Reasoning::Harmony {
            // It ends the reasoning too, which would stop before the answer.
            let end = self.tokenizer.id(Harmony::END);
            self.stop_tokens.retain(|&token| Some(token) != end);
        }
        Self { template: Some(template), ..self }
    }

    /// The same for a user's own, which must compile.
    pub fn with_checked_template(self, source: String) -> Result<Self> {
        let text = self.with_template(source);
        text.template.iter().try_for_each(|template| template.compiled().map(drop))?;
        Ok(text)
    }

    /// Tokens for text that the model is to continue. Control tokens in it count as such.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode(text)?;
        self.add_start(&mut tokens);
        Ok(tokens)
    }

    /// Puts the start token first, if the model has one and it is not there yet.
    pub fn add_start(&self, tokens: &mut Vec<u32>) {
        if let Some(start) = self.start_token.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
    }

    pub fn ends_message(&self, token: u32) -> bool {
        self.stop_tokens.contains(&token)
            || self.reasoning == Reasoning::Harmony
                && self.tokenizer.id(Harmony::END) == Some(token)
    }

    /// How the model calls tools, if it does.
    pub fn dialect(&self) -> Option<Dialect> {
        self.template.as_ref()?.dialect
    }

    /// A token's bytes, or the spelling of a control token that has none.
    pub fn spelled(&self, token: u32) -> Vec<u8> {
        match self.tokenizer.bytes(token) {
            bytes if bytes.is_empty() => self.tokenizer.spelling(token).unwrap_or_default().into(),
            bytes => bytes,
        }
    }

    /// The tokens with which a model would end its reasoning, and then answer or maybe call.
    pub fn end_of_reasoning(&self, may_call: bool) -> Result<Vec<u32>> {
        self.tokenizer.encode(match self.reasoning {
            Reasoning::None => "",
            Reasoning::Between(_, close) => close,
            Reasoning::Harmony if may_call => "<|end|><|start|>assistant<|channel|>",
            Reasoning::Harmony => "<|end|><|start|>assistant<|channel|>final<|message|>",
        })
    }
}
