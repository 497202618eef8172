use std::time::Duration;

use siskin_text::{Chat, Format, Infill, SamplingDefaults};

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a request has one, and most are chats")]
pub enum Prompt {
    Chat(Chat),
    /// Control tokens in it count as such.
    Raw(String),
    Tokens(Vec<u32>),
    Infill(Infill),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    Required,
    /// One call of the tool with this name.
    Named(String),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Prompt,
    /// An earlier prompt and its answer, which go before this one.
    pub earlier_tokens: Vec<u32>,
    pub sampling: SamplingParams,
    /// By default, until the model stops or the context is full.
    pub max_tokens: Option<usize>,
    /// The model cannot end its answer sooner, unless a grammar leaves it nothing else.
    pub min_tokens: usize,
    pub stop: Vec<String>,
    /// Further tokens that end the answer.
    pub stop_tokens: Vec<u32>,
    /// The answer ends where a line after its first is indented by less.
    pub min_indent: usize,
    /// Once decoding has taken this long, the answer ends with its line.
    pub max_decode_time: Option<Duration>,
    pub format: Option<Format>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    /// Asks for each token's log-probability, and for this many alternatives.
    pub logprobs: Option<usize>,
    /// The answer begins with the prompt. Log-probabilities then cover that too, and the token that
    /// ends the answer.
    pub echoes: bool,
    /// Asks for [`Summary::tokens`](crate::Summary::tokens).
    pub returns_tokens: bool,
    /// The tokens after which the reasoning is closed for the model.
    pub reasoning_budget: Option<usize>,
    /// The reasoning is reported as one empty text.
    pub hides_reasoning: bool,
    /// A conversation that does not fit loses its oldest messages, and is not refused.
    pub truncates: bool,
    /// It leaves nothing in the prompt cache.
    pub is_private: bool,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            earlier_tokens: Vec::new(),
            sampling: SamplingParams::default(),
            max_tokens: None,
            min_tokens: 0,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            min_indent: 0,
            max_decode_time: None,
            format: None,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            logprobs: None,
            echoes: false,
            returns_tokens: false,
            reasoning_budget: None,
            hides_reasoning: false,
            truncates: false,
            is_private: false,
        }
    }
}

/// A request's sampling parameters. What is left out comes from the model's files, or else its
/// family.
#[derive(Clone, Debug, Default)]
pub struct SamplingParams {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// The penalties see only this many of the last tokens.
    pub penalty_window: Option<usize>,
    /// Added to these tokens' logits.
    pub biases: Vec<(u32, f32)>,
    pub seed: Option<u64>,
}

impl SamplingParams {
    pub fn resolve(&self, defaults: SamplingDefaults) -> crate::SamplerSettings {
        crate::SamplerSettings {
            temperature: self.temperature.or(defaults.temperature).unwrap_or(1.0),
            top_k: self.top_k.or(defaults.top_k).unwrap_or(0),
            top_p: self.top_p.or(defaults.top_p).unwrap_or(1.0),
            min_p: self.min_p.or(defaults.min_p).unwrap_or(0.0),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty).unwrap_or(1.0),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
        }
    }
}
