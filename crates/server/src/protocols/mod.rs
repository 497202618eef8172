//! Each protocol reads its body into a [`Request`], and reports a [`Transcript`] in its own form.

mod app;
mod chat;
mod completions;
mod fields;
mod messages;
mod openai;
mod responses;
mod transcript;

use serde_json::Value;
use siskin_chat::{Generation, Prompt, Request};

pub use self::transcript::Exchange;
use self::transcript::{Reporter, Transcript, Update};
use crate::Served;
use crate::json::Field;
use crate::refusal::{Names, Refusal, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Messages,
    /// The web app's own.
    App,
}

/// A request that can be submitted.
pub struct Prepared {
    pub tokens: Vec<u32>,
    pub generation: Generation,
    pub exchange: Exchange,
}

impl Endpoint {
    /// The public ones.
    pub const ALL: [Self; 4] = [Self::Chat, Self::Completions, Self::Responses, Self::Messages];

    pub fn path(self) -> &'static str {
        ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/app/answer"]
            [self as usize]
    }

    pub fn prepare(self, body: Value, served: &Served) -> Result<Prepared> {
        let streams = Field::root(&body).get("stream").flag()? == Some(true);
        let (request, reporter) = self.read(&Field::root(&body), served)?;
        drop(body);
        let prepared = served.preparer.prepare(request);
        let (tokens, mut generation, events) =
            prepared.map_err(|it| Refusal::unprepared(it, &self.names()))?;
        generation.route = Some(self.path());
        Ok(Prepared {
            tokens,
            generation,
            exchange: Exchange::new(&served.name, reporter, events, streams),
        })
    }

    pub fn count_tokens(self, body: Value, served: &Served) -> Result<usize> {
        let (request, _) = self.read(&Field::root(&body), served)?;
        served
            .preparer
            .count(request.prompt)
            .map_err(|error| Refusal::unprepared(error, &self.names()))
    }

    fn read(self, body: &Field, served: &Served) -> Result<(Request, Box<dyn Reporter>)> {
        let (mut request, reporter) = match self {
            Self::Chat => chat::read(body),
            Self::Completions => completions::read(body),
            Self::Responses => responses::read(body, served),
            Self::Messages => messages::read(body, served),
            Self::App => app::read(body, served),
        }?;
        if let Prompt::Chat(chat) = &mut request.prompt {
            chat.thinking = chat.thinking.or(served.thinking);
        }
        Ok((request, reporter))
    }

    fn names(self) -> Names {
        let (prompt, schema) = match self {
            Self::Chat | Self::App => ("messages", "response_format"),
            Self::Completions => ("prompt", "response_format"),
            Self::Responses => ("input", "text.format"),
            Self::Messages => ("messages", "output_config.format"),
        };
        Names { prompt, schema }
    }
}

/// An error's body, in the form of the protocol that this path belongs to.
pub fn error(path: &str, refusal: &Refusal) -> Value {
    match path.starts_with(Endpoint::Messages.path()) {
        true => messages::error(refusal),
        false => openai::error(refusal),
    }
}

/// An event without a name.
fn data(value: &Value) -> String {
    format!("data: {value}\n\n")
}

/// An event that is named after its `type`.
fn named(value: &Value) -> String {
    format!("event: {}\n{}", value["type"].as_str().unwrap_or_default(), data(value))
}
