//! An answer as blocks, and what a protocol makes of them.

use std::time::{Duration, Instant};

use serde_json::Value;
use siskin_runtime::{Finish, Served, Summary};
use siskin_text::{Call, Output};

use super::logprobs::Logprobs;
use crate::refusal::Refusal;

/// An answer so far.
pub struct Transcript {
    /// Its request's.
    pub id: String,
    /// Among its request's answers.
    pub index: usize,
    /// Whether the answer before it has the same prompt.
    pub repeats_prompt: bool,
    /// In seconds since 1970.
    pub created: i64,
    /// When it was submitted, and how long that was after its request came.
    pub start: Instant,
    pub load_time: Duration,
    pub model: String,
    /// Neighbouring texts of one kind are joined.
    pub blocks: Vec<Output>,
    /// Whether the request asks for the next.
    pub has_logprobs: bool,
    pub tokens: Logprobs,
    /// Until the end, it has only the prompt's counts.
    pub summary: Summary,
}

impl Transcript {
    /// For a request with `count` answers, of which `per_prompt` in a row have one prompt.
    pub fn all(served: &Served, has_logprobs: bool, count: usize, per_prompt: usize) -> Vec<Self> {
        let (id, created) = (random_id(), jiff::Timestamp::now().as_second());
        let one = |index| Self {
            id: id.clone(),
            index,
            repeats_prompt: index % per_prompt > 0,
            created,
            start: Instant::now(),
            load_time: Duration::ZERO,
            model: served.name.clone(),
            blocks: Vec::new(),
            has_logprobs,
            tokens: Logprobs::new(served.preparer.text.clone(), random_id(), count),
            summary: Summary::default(),
        };
        (0..count).map(one).collect()
    }

    /// All the answer's text, and all its reasoning.
    pub fn texts(&self) -> [String; 2] {
        let [mut answer, mut reasoning] = [String::new(), String::new()];
        for block in &self.blocks {
            match block {
                Output::Answer(text) => answer += text,
                Output::Reasoning(text) => reasoning += text,
                Output::Call(_) => {}
            }
        }
        [answer, reasoning]
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.blocks
            .iter()
            .filter_map(|it| if let Output::Call(call) = it { Some(call) } else { None })
    }

    pub fn was_cut(&self) -> bool {
        matches!(self.summary.finish, Finish::MaxTokens | Finish::ContextFull)
    }
}

/// What has just happened. A block is always the transcript's last.
#[derive(Clone, Copy)]
pub enum Update<'a> {
    /// Nothing, for so long that a client might give up.
    Idle,
    Begun,
    /// A call is whole by now, and a text is still empty.
    Opened,
    Grew(&'a str),
    Closed,
    Ended,
    Failed(&'a Refusal),
}

pub trait Reporter: Send {
    /// A finished answer that is not streamed.
    fn whole(&self, transcript: &Transcript) -> Value;

    /// The body around those, for a protocol that can have several.
    fn body(&self, transcripts: &[Transcript]) -> Value {
        self.whole(&transcripts[0])
    }

    /// What an update adds to a stream.
    fn stream(&mut self, transcript: &Transcript, update: Update) -> String;

    /// What follows the last answer in a stream.
    fn trailer(&self, _transcripts: &[Transcript]) -> String {
        String::new()
    }

    /// Stores an answer for later requests, before its client learns that it has ended. Only the
    /// first call counts.
    fn keep(&mut self, _transcript: &Transcript) {}

    /// What the progress of a prompt adds to a stream, for which public protocols have no event.
    fn prefill(&self, _done: usize, _total: usize) -> String {
        String::new()
    }

    /// The memory that it takes to repeat parts of the request.
    fn echo_bytes(&self) -> u64 {
        0
    }
}

/// It cannot be guessed, since a response's id is all that it takes to go on from that.
pub fn random_id() -> String {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    hex::encode(bytes)
}
