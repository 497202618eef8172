//! What comes of [`Model::generate`](crate::Model::generate).

use std::time::Duration;

use crate::{Message, ToolCall};

/// What happens while a model answers.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The prompt is being read.
    #[non_exhaustive]
    Prefill {
        /// Tokens' worth of work done.
        done: usize,
        /// The tokens that were not already in the KV cache.
        total: usize,
    },
    /// More of what the model thinks before it answers, in whole characters.
    Reasoning(&'a str),
    /// More of the answer, in whole characters.
    Text(&'a str),
    /// A call, once it is whole.
    ToolCall(&'a ToolCall),
    /// A token of the answer's text, if log-probabilities were asked for.
    Logprob(&'a Logprob),
}

/// A token, under the model's own distribution: before any penalty, filter or schema.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// Its id.
    pub token: u32,
    /// What it spells, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The likeliest tokens at its place, the likeliest first, each with that logarithm.
    pub alternatives: Vec<(u32, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    EndOfTurn,
    /// The model ended it with calls, and waits for their results.
    ToolCalls,
    /// A stop string appeared.
    StopString,
    /// It reached [`GenerateOptions::max_tokens`](crate::GenerateOptions::max_tokens).
    MaxTokens,
    /// The context has no room for more.
    ContextFull,
    /// The callback asked to stop.
    Cancelled,
}

/// An answer, and what it took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// All the [`Event::Text`]s, joined.
    pub text: String,
    /// All the [`Event::Reasoning`]s, joined. Empty for a model that does not reason.
    pub reasoning: String,
    /// All the [`Event::ToolCall`]s. One that was cut short is left out.
    pub calls: Vec<ToolCall>,
    /// All the [`Event::Logprob`]s.
    pub logprobs: Vec<Logprob>,
    /// Why it ended.
    pub finish: Finish,
    /// The tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that were already in the KV cache.
    pub cached_tokens: usize,
    /// The tokens chosen, with the one that ended the answer.
    pub generated_tokens: usize,
    /// Those of them that were drafted, and so took no step of their own.
    pub drafted_tokens: usize,
    /// Until the first token's logits.
    pub prefill_time: Duration,
    /// For the tokens after the first.
    pub decode_time: Duration,
    /// The share of those tokens' experts that were in memory.
    pub hit_rate: f64,
    /// Read from disk for the prompt and the answer.
    pub read_bytes: u64,
}

impl Completion {
    /// What goes back into the conversation: the text and the calls.
    pub fn message(&self) -> Message {
        Message { calls: self.calls.clone(), ..Message::new("assistant", &self.text) }
    }
}
