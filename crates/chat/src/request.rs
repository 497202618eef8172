use serde_json::Value;
use siskin_text::{Chat, SamplingDefaults};

#[derive(Clone, Debug)]
pub enum Prompt {
    Chat(Chat),
    /// Control tokens in it count as such.
    Raw(String),
    Tokens(Vec<u32>),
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
    pub sampling: Sampling,
    /// By default, until the model stops or the context is full.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// A JSON Schema for the answer.
    pub schema: Option<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    /// Asks for each token's log-probability, and for this many alternatives.
    pub logprobs: Option<usize>,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            sampling: Sampling::default(),
            max_tokens: None,
            stop: Vec::new(),
            schema: None,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            logprobs: None,
        }
    }
}

/// What is left out comes from the model's own files.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Added to these tokens' logits.
    pub biases: Vec<(u32, f32)>,
    pub seed: Option<u64>,
}

impl Sampling {
    pub(crate) fn or(&self, defaults: SamplingDefaults) -> siskin_engine::Sampling {
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        siskin_engine::Sampling {
            temperature: self.temperature.or(defaults.temperature).unwrap_or(filtered.into()),
            top_k: self.top_k.or(defaults.top_k).unwrap_or(0),
            top_p: self.top_p.or(defaults.top_p).unwrap_or(1.0),
            min_p: self.min_p.or(defaults.min_p).unwrap_or(0.0),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty).unwrap_or(1.0),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
        }
    }
}
