//! Drops the oldest messages of a conversation that has outgrown the context.

use std::ops::Range;

use siskin_text::{Chat, Message};

use crate::{Preparer, Prompt, Result};

/// The tokens that a long conversation keeps free for its answer, or a quarter of the context if
/// that is less.
const ANSWER_TOKENS: usize = 2048;
/// The latest exchange may take all but this fraction of those.
const LEAST_ANSWER_DIVISOR: usize = 8;
/// Stands for the middle of a message that was shortened.
const GAP: &str = "\n[...]\n";

/// What the model no longer sees of a conversation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Truncation {
    /// The number of messages that went, after the system messages.
    pub messages: usize,
    /// Whether the latest exchange has lost its middle.
    pub shortened: bool,
}

impl Preparer {
    /// Drops the oldest turns of a conversation that leaves its answer too few tokens. System
    /// messages at its start stay, and so does a conversation whose last turn would not fit alone.
    ///
    /// The exchange before the last message, which that is most likely about, stays if it fits. If
    /// not, it is shortened, unless the last message itself takes half the context.
    pub fn fit_conversation(&self, chat: &mut Chat) -> Result<Truncation> {
        let first = system_messages(chat);
        let Some(cut) = self.cut(chat)? else { return Ok(Truncation::default()) };
        let latest = indices_of_role(chat, first, "user").into_iter().rev().nth(1).unwrap_or(first);
        let shortened = cut > latest && self.count_without(chat, first..cut)? <= self.context / 2;
        let messages = chat.messages.drain(first..if shortened { latest } else { cut }).count();
        if shortened {
            self.shorten(chat, first..cut - messages)?;
        }
        Ok(Truncation { messages, shortened })
    }

    /// Drops whole messages of a conversation that does not fit at all. Where one turn is too long,
    /// as an agent's can be, the user's message stays and the oldest steps after it go.
    pub(crate) fn truncate(&self, chat: &mut Chat) -> Result<()> {
        if self.count_without(chat, 0..0)? < self.context {
            return Ok(());
        }
        let first = system_messages(chat);
        if let Some(cut) = self.cut(chat)? {
            chat.messages.drain(first..cut);
            return Ok(());
        }
        let user = indices_of_role(chat, first, "user").pop();
        chat.messages.drain(first..user.unwrap_or(first));
        let steps = first + usize::from(user.is_some());
        let cuts = indices_of_role(chat, steps + 1, "assistant");
        if !cuts.is_empty() {
            chat.messages.drain(steps..self.cut_to_half(chat, steps, &cuts));
        }
        Ok(())
    }

    fn answer_tokens(&self) -> usize {
        (self.context / 4).min(ANSWER_TOKENS)
    }

    /// The first turn that stays, if the conversation is too long and dropping turns helps.
    fn cut(&self, chat: &Chat) -> Result<Option<usize>> {
        let first = system_messages(chat);
        let mut cuts = indices_of_role(chat, first + 1, "user");
        cuts.insert(0, first);
        let [.., latest, last] = cuts[..] else { return Ok(None) };
        let is_too_long = self.count_without(chat, 0..0)? + self.answer_tokens() > self.context;
        if !is_too_long || self.count_without(chat, first..last)? > self.context {
            return Ok(None);
        }
        let least = self.answer_tokens().div_ceil(LEAST_ANSWER_DIVISOR);
        if self.count_without(chat, first..latest)? + least > self.context {
            return Ok(Some(last));
        }
        Ok(Some(self.cut_to_half(chat, first, &cuts[..cuts.len() - 1])))
    }

    /// The first of the cuts that leaves half the context free, or else the last. All that follows
    /// a cut must be computed again, so cuts are large and rare.
    fn cut_to_half(&self, chat: &Chat, first: usize, cuts: &[usize]) -> usize {
        let is_too_long = |&cut: &usize| {
            self.count_without(chat, first..cut).is_ok_and(|tokens| tokens > self.context / 2)
        };
        cuts[cuts[..cuts.len() - 1].partition_point(is_too_long)]
    }

    /// Cuts these messages to the greatest common length that leaves the answer its tokens.
    fn shorten(&self, chat: &mut Chat, exchange: Range<usize>) -> Result<()> {
        let within = |bytes: usize| {
            let mut chat = chat.clone();
            for message in &mut chat.messages[exchange.clone()] {
                cut_middle(message, bytes);
            }
            chat
        };
        let longest = chat.messages[exchange.clone()].iter().map(|it| it.content.len()).max();
        let (mut fitting, mut too_long) = (0, longest.unwrap_or(0));
        while fitting + 1 < too_long {
            let bytes = fitting.midpoint(too_long);
            if self.count(Prompt::Chat(within(bytes)))? + self.answer_tokens() > self.context {
                too_long = bytes;
            } else {
                fitting = bytes;
            }
        }
        *chat = within(fitting);
        Ok(())
    }

    fn count_without(&self, chat: &Chat, dropped: Range<usize>) -> Result<usize> {
        let mut chat = chat.clone();
        chat.messages.drain(dropped);
        self.count(Prompt::Chat(chat))
    }
}

/// Keeps about so many bytes, and most of them from the end, where an answer is continued.
fn cut_middle(Message { content: text, images, .. }: &mut Message, bytes: usize) {
    if text.len() > bytes + GAP.len() {
        let start = text.floor_char_boundary(bytes / 4);
        let end = text.ceil_char_boundary(text.len() - (bytes - bytes / 4));
        text.replace_range(start..end, GAP);
        for (offset, _) in images.iter_mut().filter(|(offset, _)| *offset > start) {
            *offset = start + GAP.len() + offset.saturating_sub(end);
        }
    }
}

/// The number of system messages at the start.
fn system_messages(chat: &Chat) -> usize {
    chat.messages.iter().take_while(|message| message.is_system()).count()
}

fn indices_of_role(chat: &Chat, from: usize, role: &str) -> Vec<usize> {
    (from..chat.messages.len()).filter(|&at| chat.messages[at].role == role).collect()
}
