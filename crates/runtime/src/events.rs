use std::sync::Arc;
use std::time::Duration;

use siskin_engine::Shortage;
use siskin_text::{Output, Text};

use crate::Reuse;

/// Closing or dropping it abandons the request.
pub type Events = tokio::sync::mpsc::UnboundedReceiver<Event>;

#[derive(Clone, Debug)]
pub enum Event {
    /// The request has a slot.
    Begun {
        prompt_tokens: usize,
        cached_tokens: usize,
    },
    /// Progress in tokens, without the cached ones.
    Prefill {
        done: usize,
        total: usize,
    },
    /// A token of the answer's text or of an echoed prompt, and the likeliest at its place. It comes
    /// before the end of its text.
    Token(Logprob, Box<[Alternative]>),
    Output(Output),
    /// Always the last event.
    Ended(Summary),
}

/// Under the model's own distribution, before any penalty, filter or grammar.
#[derive(Clone, Debug)]
pub struct Logprob {
    pub token: u32,
    pub bytes: Vec<u8>,
    /// NaN for a prompt's first token.
    pub logprob: f32,
}

impl Logprob {
    pub fn new(text: &Text, token: u32, logprob: f32) -> Self {
        Self { token, bytes: text.spelled(token), logprob }
    }
}

/// A token that could have come instead. An answer has many, so its text is looked up later.
#[derive(Clone, Copy, Debug)]
pub struct Alternative {
    pub token: u32,
    pub logprob: f32,
}

#[derive(Clone, Debug, Default)]
pub enum Finish {
    EndOfTurn,
    /// The model ended its turn with calls.
    Calls,
    /// An empty one stands for a line that was indented too little.
    StopString(String),
    MaxTokens,
    ContextFull,
    #[default]
    Abandoned,
    Failed(Arc<siskin_engine::Error>),
    /// The grammar went past its limits.
    Unenforceable(String),
    /// The answer or its grammar outgrew the memory that could be had.
    OutOfMemory(Shortage),
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub reuse: Reuse,
    /// With the one that ended the answer, and with those of the reasoning.
    pub generated_tokens: usize,
    pub reasoning_tokens: usize,
    /// The wait for a slot, and the time to restore from the prefix cache.
    pub wait_time: Duration,
    /// From then to the first token.
    pub prefill_time: Duration,
    pub decode_time: Duration,
    /// The prompt's and the answer's, if the request asks for them.
    pub tokens: Box<[u32]>,
}
