//! All the work on a request that needs no weights.

use std::sync::Arc;

use siskin_engine::Error::ContextFull;
use siskin_engine::check_known;
use siskin_text::{Chat, Demand, Grammars, Message, Reply, Text};

use crate::{Error, Events, Generation, Prompt, Request, Result, ToolChoice};

/// Tokenizing takes many times a text's size, so a long one is first counted in parts of this size.
const PART_BYTES: usize = 64 << 10;
/// The room that a long conversation keeps for its answer, or else a quarter of the context.
const ANSWER_TOKENS: usize = 2048;

pub struct Preparer {
    pub text: Arc<Text>,
    pub context: usize,
    vocabulary: usize,
    grammars: Grammars,
}

impl Preparer {
    pub fn new(text: Arc<Text>, vocabulary: usize, context: usize) -> Self {
        Self { grammars: Grammars::new(text.clone(), vocabulary), text, context, vocabulary }
    }

    /// Returns the prompt's tokens, and the task to submit with them.
    pub fn prepare(&self, mut request: Request) -> Result<(Vec<u32>, Generation, Events)> {
        let tokens = self.encode(request.prompt.clone())?;
        check_known(tokens.iter().copied(), self.vocabulary)?;
        let biased = request.sampling.biases.iter().map(|bias| bias.0);
        check_known(biased, self.vocabulary).map_err(Error::Bias)?;

        let (reply, mut tools, reasons) = match &request.prompt {
            Prompt::Chat(Chat { tools, thinking, opening, .. }) => {
                let reply = Reply::to_chat(&self.text, &tokens, tools.clone(), &request.stop);
                (
                    if opening.is_empty() { reply } else { reply.continued() },
                    tools.clone(),
                    *thinking != Some(false),
                )
            }
            _ => (Reply::to_raw(&self.text, &request.stop), Vec::new(), false),
        };
        if let ToolChoice::Named(name) = &request.tool_choice {
            tools.retain(|tool| tool.name == *name);
            request.parallel_calls = false;
        }
        let must_call = request.tool_choice != ToolChoice::Auto;
        let schema = request.schema.as_ref().filter(|_| !must_call);
        let demand = Demand { schema, tools: &tools, parallel: request.parallel_calls, reasons };
        let constraint =
            (must_call || schema.is_some()).then(|| self.grammars.compile(demand, &reply));
        let constraint =
            constraint.transpose().map_err(if must_call { Error::Calls } else { Error::Text })?;
        let (generation, events) = Generation::new(self, request, tokens.len(), reply, constraint);
        Ok((tokens, generation, events))
    }

    /// The tokens with which a conversation's next prompt will begin, whatever the user says.
    pub fn foresee(&self, chat: &Chat) -> Option<Vec<u32>> {
        let [first, second] = ["a", "b"].map(|next| {
            let mut chat = chat.clone();
            chat.messages.push(Message::new("user", next));
            self.text.render(chat).ok()
        });
        let (first, second) = (first?, second?);
        let same = first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count();
        let mut tokens = self.text.tokenizer.encode_shielded(first.get(..same)?).ok()?;
        tokens.truncate(tokens.iter().rposition(|&token| self.text.ends_message(token))? + 1);
        Some(tokens).filter(|tokens| tokens.len() < self.context)
    }

    /// Drops the oldest turns of a conversation that leaves its answer too little room, and returns
    /// how many messages went. All the rest must then be computed again, so it goes down to half
    /// the context. System messages at its start stay, and so does a conversation whose last turn
    /// would not fit alone.
    pub fn make_room(&self, chat: &mut Chat) -> Result<usize> {
        let first = chat.messages.iter().take_while(|it| it.role == "system").count();
        let from = |cut: usize| {
            let messages = [&chat.messages[..first], &chat.messages[cut..]].concat();
            self.count(Prompt::Chat(Chat { messages, ..chat.clone() }))
        };
        let turns = first + 1..chat.messages.len();
        let cuts = Vec::from_iter(turns.filter(|&at| chat.messages[at].role == "user"));
        let Some((&last, earlier)) = cuts.split_last() else { return Ok(0) };
        let is_crowded = from(first)? + (self.context / 4).min(ANSWER_TOKENS) > self.context;
        if !is_crowded || from(last)? > self.context {
            return Ok(0);
        }
        let is_too_long = |&cut: &usize| from(cut).is_ok_and(|tokens| tokens > self.context / 2);
        Ok(chat.messages.drain(first..cuts[earlier.partition_point(is_too_long)]).count())
    }

    /// The number of a prompt's tokens, even if they would not fit.
    pub fn count(&self, prompt: Prompt) -> Result<usize> {
        match self.encode(prompt) {
            Err(Error::Engine(ContextFull { tokens, .. })) => Ok(tokens),
            outcome => outcome.map(|tokens| tokens.len()),
        }
    }

    fn encode(&self, prompt: Prompt) -> Result<Vec<u32>> {
        let tokens = match prompt {
            Prompt::Chat(chat) if chat.messages.is_empty() => Vec::new(),
            Prompt::Chat(chat) => {
                let text = self.text.render(chat)?;
                self.check_length(&text)?;
                self.text.tokenizer.encode_shielded(&text)?
            }
            Prompt::Raw(text) => self.encode_raw(&text)?,
            Prompt::Tokens(tokens) => tokens,
        };
        match tokens.len() {
            0 => Err(Error::Empty),
            count if count > self.context => {
                Err(ContextFull { tokens: count, context: self.context }.into())
            }
            _ => Ok(tokens),
        }
    }

    /// Refuses only a text that is far too long.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.check_length(text)?;
        Ok(self.text.encode_raw(text)?)
    }

    /// The count may be off by a token or two for each part.
    fn check_length(&self, text: &str) -> Result<()> {
        if text.len() <= PART_BYTES {
            return Ok(());
        }
        let (mut rest, mut tokens) = (text, 0);
        while !rest.is_empty() {
            let (part, later) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
            (rest, tokens) = (later, tokens + self.text.tokenizer.encode_shielded(part)?.len());
        }
        match tokens > self.context + 16 * (text.len() / PART_BYTES) {
            true => Err(ContextFull { tokens, context: self.context }.into()),
            false => Ok(()),
        }
    }
}
