//! Prefills the start of a conversation's next prompt while its user reads.
//!
//! Many templates write an earlier answer otherwise than it was made: without its reasoning, or
//! without the markers that opened it. All of it must then be computed again. So must any answer
//! on a GPU, whose decoded positions differ from prefilled ones.

use std::collections::VecDeque;

use siskin_engine::{common_prefix, is_image};
use siskin_text::Chat;

use crate::{Events, Generation, Preparer, Prompt, Request, Scheduler};

const MAX_CONVERSATIONS: usize = 4;
/// Fewer tokens than these add little to the next prompt's own step.
const LEAST_GAIN: usize = 8;

#[derive(Default)]
pub struct BackgroundPrefill {
    /// The oldest first, each with the length of its prefix that was cached already.
    prompts: VecDeque<(Vec<u32>, usize)>,
    /// The first prompt's events, while it runs. Dropping them abandons it.
    events: Option<Events>,
}

impl BackgroundPrefill {
    pub fn has_work(&self) -> bool {
        !self.prompts.is_empty()
    }

    /// The length of the prompt that would start next.
    pub fn next_length(&self) -> Option<usize> {
        self.prompts.front().map(|(tokens, _)| tokens.len())
    }

    /// Queues what follows an answer that has just ended. `chat` is its conversation, if it is now
    /// the user's turn.
    pub fn enqueue(
        &mut self,
        chat: Option<&Chat>,
        preparer: &Preparer,
        scheduler: &Scheduler<Generation>,
    ) {
        let tokens = match chat {
            Some(chat) => preparer.next_turn_prefix(chat),
            // A program repeats an answer as it was made, such as one that called a tool.
            None => scheduler.needs_prefill().map(<[u32]>::to_vec),
        };
        let Some(tokens) = tokens else { return };
        let Some(known) = scheduler.longest_match(&tokens) else { return };
        if tokens.len() >= known + LEAST_GAIN {
            self.prompts.push_back((tokens, known));
            self.prompts.drain(..self.prompts.len().saturating_sub(MAX_CONVERSATIONS));
        }
    }

    /// Queues one token, which tells whether an engine that failed works again.
    pub fn enqueue_probe(&mut self) {
        if self.prompts.is_empty() {
            self.prompts.push_back((vec![0], 0));
        }
    }

    /// Submits the oldest prompt to a scheduler that is idle.
    pub fn start(&mut self, preparer: &Preparer, scheduler: &mut Scheduler<Generation>) {
        let Some((tokens, _)) = self.prompts.front() else { return };
        // It has no images, and so ends at once unless the cache still has all of them.
        let known = tokens.iter().map(|&token| if is_image(token) { 0 } else { token });
        let request =
            Request { max_tokens: Some(0), ..Request::new(Prompt::Tokens(known.collect())) };
        match preparer.prepare(request) {
            Ok((_, mut generation, events)) => {
                generation.is_background = true;
                scheduler.submit(tokens.clone(), generation);
                self.events = Some(events);
            }
            Err(_) => drop(self.prompts.pop_front()),
        }
    }

    /// Called when a background request has ended. One that was abandoned stays in the queue.
    pub fn end(&mut self) {
        if self.events.take().is_some() {
            self.prompts.pop_front();
        }
    }

    /// Stops for a client's request, which takes over the step if it is the next turn.
    pub fn yield_to(&mut self, request: &[u32]) {
        self.events = None;
        self.prompts.retain(|(tokens, known)| common_prefix(tokens, request) < *known);
    }
}
