//! Gathers the events of a request's answers into transcripts, and has a protocol report them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

use serde_json::Value;
use siskin_runtime::{Event, Events, Summary};
use siskin_text::{Call, Output};

use super::logprobs::Piece;
use super::transcript::{Reporter, Transcript, Update, random_id};
use crate::refusal::{Refusal, Result};

/// The receiving end of a request. Dropping it abandons the request.
pub struct Exchange {
    pub streams: bool,
    reporter: Box<dyn Reporter>,
    /// One for each answer, and at least one.
    transcripts: Vec<Transcript>,
    /// Of the answers that have not ended, each with its index.
    events: Vec<(usize, Events)>,
    /// What has not been sent.
    pieces: VecDeque<Piece>,
    failure: Option<Refusal>,
}

impl Exchange {
    /// Without events, it has ended already.
    pub fn new(
        transcripts: Vec<Transcript>,
        reporter: Box<dyn Reporter>,
        events: Vec<Events>,
        streams: bool,
    ) -> Self {
        let streams = streams && !events.is_empty();
        let events = events.into_iter().enumerate().collect();
        Self { streams, reporter, transcripts, events, pieces: VecDeque::new(), failure: None }
    }

    /// For a request that came earlier than it was prepared, since its model had to be loaded.
    pub fn set_arrival(&mut self, arrival: Instant) {
        for transcript in &mut self.transcripts {
            transcript.load_time = transcript.start.duration_since(arrival);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.events.is_empty()
    }

    /// Takes the next event of any answer. It loses none if it is cancelled.
    pub async fn receive(&mut self) {
        let next = poll_fn(|context| {
            let mut polls = self
                .events
                .iter_mut()
                .map(|(index, it)| it.poll_recv(context).map(|it| (*index, it)));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        let (index, event) = next.await;
        // There is none if the engine has gone.
        self.take(index, event.unwrap_or(Event::Ended(Summary::default())));
    }

    /// Takes all the events that are there.
    pub fn receive_ready(&mut self) {
        let next = |(index, events): &mut (usize, Events)| Some((*index, events.try_recv().ok()?));
        while let Some((index, event)) = self.events.iter_mut().find_map(next) {
            self.take(index, event);
        }
    }

    pub fn idle(&mut self) {
        self.send(0, Update::Idle);
    }

    /// Adds text to what is to be sent.
    pub fn queue(&mut self, text: String) {
        if !text.is_empty() {
            let cut = |pieces, it: &Transcript| it.tokens.cut(pieces, it.index);
            self.pieces.extend(self.transcripts.iter().fold(vec![Piece::Text(text)], cut));
        }
    }

    /// The next of what is to be sent.
    pub fn next_piece(&mut self) -> Option<String> {
        Some(match self.pieces.pop_front()? {
            Piece::Text(text) => text,
            Piece::List(list) => {
                let (text, rest) = self.transcripts[list.answer].tokens.spell(list);
                rest.into_iter().for_each(|rest| self.pieces.push_front(Piece::List(rest)));
                text
            }
        })
    }

    pub fn put_back(&mut self, piece: String) {
        self.pieces.push_front(Piece::Text(piece));
    }

    pub fn has_pieces(&self) -> bool {
        !self.pieces.is_empty()
    }

    pub fn echo_bytes(&self) -> u64 {
        self.reporter.echo_bytes()
    }

    /// Once it has ended. It may have placeholders, so its text must go through [`Self::queue`].
    pub fn whole(&self) -> Result<Value> {
        self.failure.clone().map_or_else(|| Ok(self.reporter.body(&self.transcripts)), Err)
    }

    fn take(&mut self, index: usize, event: Event) {
        match event {
            Event::Begun { prompt_tokens, cached_tokens } => {
                let summary = &mut self.transcripts[index].summary;
                (summary.prompt_tokens, summary.reuse.tokens) = (prompt_tokens, cached_tokens);
                self.send(index, Update::Begun);
            }
            Event::Prefill { done, total } if self.streams => {
                self.queue(self.reporter.prefill(done, total));
            }
            Event::Prefill { .. } => {}
            Event::Token(token, likeliest) => self.transcripts[index].tokens.push(token, likeliest),
            Event::Output(output) => self.add(index, output),
            Event::Ended(summary) => self.end(index, summary),
        }
    }

    /// One answer that fails ends them all.
    fn end(&mut self, index: usize, summary: Summary) {
        if let Some(refusal) = Refusal::unfinished(&summary.finish) {
            self.events.clear();
            self.send(index, Update::Failed(&refusal));
            self.failure = Some(refusal);
            return;
        }
        self.events.retain(|&(other, _)| other != index);
        self.transcripts[index].summary = summary;
        self.reporter.keep(&self.transcripts[index]);
        self.close_text(index);
        self.send(index, Update::Ended);
        if self.streams && self.has_ended() {
            self.queue(self.reporter.trailer(&self.transcripts));
        }
    }

    fn add(&mut self, index: usize, output: Output) {
        let (block, text) = match output {
            Output::Answer(text) => (Output::Answer(String::new()), Some(text)),
            Output::Reasoning(text) => (Output::Reasoning(String::new()), Some(text)),
            Output::Call(call) => (Output::Call(Call { id: random_id(), ..call }), None),
        };
        let kind = std::mem::discriminant;
        if text.is_none() || self.transcripts[index].blocks.last().map(kind) != Some(kind(&block)) {
            self.close_text(index);
            self.transcripts[index].blocks.push(block);
            self.send(index, Update::Opened);
        }
        match (self.transcripts[index].blocks.last_mut(), text) {
            // Reasoning that is hidden leaves an empty block.
            (_, Some(text)) if text.is_empty() => {}
            (Some(Output::Answer(all) | Output::Reasoning(all)), Some(text)) => {
                *all += &text;
                self.send(index, Update::Grew(&text));
            }
            _ => self.send(index, Update::Closed),
        }
    }

    fn close_text(&mut self, index: usize) {
        if let Some(Output::Answer(_) | Output::Reasoning(_)) =
            self.transcripts[index].blocks.last()
        {
            self.send(index, Update::Closed);
        }
    }

    fn send(&mut self, index: usize, update: Update) {
        if self.streams {
            let frames = self.reporter.stream(&self.transcripts[index], update);
            self.queue(frames);
        }
    }
}

/// A client that stops a stream may still refer to what it has seen of it.
impl Drop for Exchange {
    fn drop(&mut self) {
        if self.streams {
            self.reporter.keep(&self.transcripts[0]);
        }
    }
}
