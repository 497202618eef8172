//! Each protocol reads its body into a [`Request`], and reports a [`Transcript`] in its own form.

mod app;
mod chat;
mod choices;
mod completions;
mod exchange;
mod fields;
mod infill;
mod logprobs;
mod messages;
mod ollama;
mod openai;
mod responses;
pub mod tokens;
mod transcript;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use siskin_engine::Reservation;
use siskin_runtime::{
    Generation, InputSize, Prompt, Request, Reserve, Served, SharedReservation, Sight,
    share_reservation,
};
use siskin_text::Message;

use self::choices::Choices;
pub use self::exchange::Exchange;
pub use self::fields::values;
use self::responses::Recalled;
pub use self::responses::ResponseStore;
use self::transcript::{Reporter, Transcript, Update};
use crate::images::Images;
use crate::json;
use crate::refusal::{Names, Refusal, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Messages,
    OllamaChat,
    OllamaGenerate,
    Infill,
    /// The web app's own.
    App,
}

/// A body, as its protocol understands it.
struct Reading {
    request: Request,
    choices: Choices,
    reporter: Box<dyn Reporter>,
    names: Names,
}

/// A request that can be submitted.
pub struct Prepared {
    /// One for each answer, with its prompt. A request that only loads a model has none.
    pub generations: Vec<(Vec<u32>, Generation)>,
    pub exchange: Exchange,
    /// Of each answer's input, if there are several.
    sizes: Vec<InputSize>,
    /// What the request's references have added to its size.
    recalled: InputSize,
    image_bytes: u64,
}

impl Prepared {
    /// As [`share_reservation`], for a body of this size.
    pub fn attach_reservation(
        &mut self,
        memory: Reservation,
        size: InputSize,
        other_bytes: u64,
    ) -> Result<SharedReservation> {
        let sizes = self.sizes.iter().copied().chain([size + self.recalled]);
        let generations = self.generations.iter_mut().map(|(_, it)| it).zip(sizes);
        let other_bytes = other_bytes + self.image_bytes + self.exchange.echo_bytes();
        Ok(share_reservation(generations, memory, other_bytes)?)
    }
}

/// What shows of a request's size only once its body is parsed. Returns the size with the calls'
/// arguments, which are JSON in strings, and the bytes that preparing takes beyond those for `size`.
pub fn expand(body: &Value, size: InputSize, served: &Served) -> (InputSize, u64) {
    /// Each reference may double a schema that is written out for a template, up to this.
    const INLINED_BYTES: u64 = 256 << 10;
    let (mut kept, mut references, mut pending) = (size, 0, vec![body]);
    while let Some(value) = pending.pop() {
        pending.extend(value.as_array().into_iter().flatten());
        for (key, value) in value.as_object().into_iter().flatten() {
            pending.push(value);
            references += u32::from(key == "$ref");
            if let ("arguments", Some(text)) = (&**key, value.as_str()) {
                let inner = json::measure(text.as_bytes());
                kept.structure += inner.map_or(160 * text.len() as u64, |it| it.structure);
            }
        }
    }
    let inlined = (size.text * ((1 << references.min(16)) - 1)).min(INLINED_BYTES);
    let prepared =
        InputSize { text: kept.text + inlined, structure: kept.structure + 12 * inlined };
    let [before, after] = [size, prepared].map(|size| served.preparer.preparation_bytes(size));
    (kept, after - before)
}

impl Endpoint {
    /// The public ones.
    pub const ALL: [Self; 7] = [
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Messages,
        Self::OllamaChat,
        Self::OllamaGenerate,
        Self::Infill,
    ];

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::OllamaChat => "/api/chat",
            Self::OllamaGenerate => "/api/generate",
            Self::Infill => "/infill",
            Self::App => "/app/answer",
        }
    }

    pub fn is_ollamas(self) -> bool {
        matches!(self, Self::OllamaChat | Self::OllamaGenerate)
    }

    /// The content type of its streams.
    pub fn stream_type(self) -> &'static str {
        if self.is_ollamas() { "application/x-ndjson" } else { "text/event-stream" }
    }

    /// The reply to a body that only asks for its model to be unloaded, which needs no model.
    pub fn unloading(self, body: &[u8]) -> Option<Value> {
        /// Such a body is short, and nothing has been reserved for parsing a long one.
        const MAX_BYTES: usize = 1 << 10;
        let body = (body.len() <= MAX_BYTES).then(|| json::parse(body).ok())??;
        let loading = ollama::Loading::read(self, &body).filter(|it| it.unloads)?;
        Some(loading.reply(body["model"].as_str().unwrap_or_default()))
    }

    /// The caller has reserved what that takes, but for a large grammar, further answers, and what
    /// the request has from the store.
    pub fn prepare(
        self,
        mut body: Value,
        images: Images,
        served: &Served,
        store: Option<&Arc<ResponseStore>>,
        reserve: Reserve,
    ) -> Result<Prepared> {
        #[derive(Deserialize)]
        struct Delivery {
            stream: Option<bool>,
        }
        let streams = json::read::<Delivery>(&body)?.stream.unwrap_or(self.is_ollamas());
        let (mut generations, mut events, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
        if let Some(loading) = ollama::Loading::read(self, &body) {
            let transcripts = Transcript::all(served, false, 1, 1);
            let exchange = Exchange::new(transcripts, Box::new(loading), events, streams);
            return Ok(Prepared {
                generations,
                exchange,
                sizes,
                recalled: InputSize::default(),
                image_bytes: 0,
            });
        }
        let mut images = images.for_model(served.preparer.sight);
        let recalled = match self {
            Self::Responses => responses::recall(&mut body, &mut images, store, served, reserve)?,
            _ => Recalled::default(),
        };
        let recalled_size = recalled.size;
        let Reading { request, choices, reporter, names } =
            self.read(body, &images, served, recalled)?;
        let (has_logprobs, count, per_prompt) =
            (request.logprobs.is_some(), choices.count(), choices.per_prompt);

        // What compiling one answer's grammar takes is free again for the next.
        let mut scratch = 0;
        for (request, size) in choices.requests(request) {
            let mut wanted = 0;
            let mut reserve_scratch = |bytes| {
                wanted += bytes;
                reserve(wanted - scratch.min(wanted)).map(|()| scratch = wanted.max(scratch))
            };
            let prepared = served.preparer.prepare_within(request, &mut reserve_scratch);
            let (tokens, generation, own_events) =
                prepared.map_err(|error| Refusal::unprepared(error, &names))?;
            if let Some(size) = size {
                // With those that remain, a shortage tells whether trying again could help.
                let (bytes, remaining) = (generation.expected_bytes(size), count - sizes.len());
                reserve(bytes).or_else(|_| reserve(bytes * remaining as u64))?;
                sizes.push(size);
            }
            generations.push((tokens, generation));
            events.push(own_events);
        }
        let transcripts = Transcript::all(served, has_logprobs, count, per_prompt);
        let exchange = Exchange::new(transcripts, reporter, events, streams);
        Ok(Prepared {
            generations,
            exchange,
            sizes,
            recalled: recalled_size,
            image_bytes: images.bytes(),
        })
    }

    fn read(
        self,
        body: Value,
        images: &Images,
        served: &Served,
        recalled: Recalled,
    ) -> Result<Reading> {
        if served.preparer.embedding_size.is_some() {
            return Err(Refusal::only_embeds(&served.name));
        }
        fields::refuse_unsupported(&body, self)?;
        let mut more_prompts = Vec::new();
        let (mut request, mut reporter) = match self {
            Self::Chat => chat::read(&body, images),
            Self::App => app::read(&body, images),
            Self::Completions => completions::read(&body, &mut more_prompts),
            Self::Responses => responses::read(&body, images, recalled),
            Self::Messages => messages::read(&body, images),
            Self::OllamaChat => ollama::read_chat(&body, images),
            Self::OllamaGenerate => ollama::read_generate(&body, images),
            Self::Infill => infill::read(&body, served),
        }?;
        match &mut request.prompt {
            Prompt::Chat(chat) => {
                if served.preparer.sight == Sight::NotInstalled && chat.images().next().is_some() {
                    return Err(Refusal::no_encoder(&served.name));
                }
                chat.thinking = served.thinking.or((self == Self::Messages).then_some(false));
                // Ollama's `context` has it already.
                let has_system = chat.messages.first().is_none_or(Message::is_system)
                    || !request.earlier_tokens.is_empty();
                if let Some(system) = served.system.as_ref().filter(|_| !has_system) {
                    chat.messages.insert(0, Message::new("system", system));
                }
            }
            Prompt::Infill(_) if !served.preparer.text.can_infill() => {
                let field = if self == Self::Infill { "input_suffix" } else { "suffix" };
                let names = Names { prompt: field, format: field };
                return Err(Refusal::unprepared(siskin_text::Error::NoInfill.into(), &names));
            }
            _ => {}
        }
        let format = match self.is_ollamas() {
            true => ollama::apply(&body, &mut request, served),
            false => fields::apply(&body, &mut request),
        }?;
        if self == Self::App {
            reporter = app::truncate(&mut request, served)?;
        }
        let choices = Choices::read(body, more_prompts, served)?;
        Ok(Reading { request, choices, reporter, names: self.names(format) })
    }

    fn names(self, format: Option<&'static str>) -> Names {
        let prompt = match self {
            Self::Chat | Self::App | Self::Messages | Self::OllamaChat => "messages",
            Self::Completions | Self::OllamaGenerate => "prompt",
            Self::Responses => "input",
            Self::Infill => "input_prefix",
        };
        Names { prompt, format: format.unwrap_or("tools") }
    }
}

/// An error's body, in the form of the protocol that this path belongs to.
pub fn error(path: &str, refusal: &Refusal) -> Value {
    if path.starts_with(Endpoint::Messages.path()) {
        messages::error(refusal)
    } else if path.starts_with(ollama::PREFIX) {
        ollama::error(refusal)
    } else {
        openai::error(refusal)
    }
}

/// An object with another's fields too.
fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// An event without a name.
fn data(value: &Value) -> String {
    format!("data: {value}\n\n")
}

/// An event that is named after its `type`.
fn named(value: &Value) -> String {
    format!("event: {}\n{}", value["type"].as_str().unwrap_or_default(), data(value))
}
