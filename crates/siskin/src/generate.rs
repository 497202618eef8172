use std::ops::ControlFlow;

use siskin_engine::Reservation;
use siskin_runtime::{self as chat, InputSize, Request, SamplingParams};
use siskin_text::{Chat, Format, Output};

use crate::advice::Internal;
use crate::task::ModelTask;
use crate::{
    Completion, Error, ErrorKind, Event, Finish, Image, Logprob, Model, Result, Tool, ToolCall,
    ToolChoice,
};

/// What a message takes beside its text, once it is a template's variable.
const MESSAGE_BYTES: u64 = 768;
/// What each byte of JSON takes once it is parsed.
const PARSED_BYTES: u64 = 16;
const MAX_ALTERNATIVES: usize = 20;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`. The results of an assistant's calls follow it as
    /// messages of `tool`, in the order of the calls.
    pub role: String,
    /// Plain text. It cannot spell a control token.
    pub content: String,
    /// They stand before the text, and need a model that was loaded with
    /// [`LoadOptions::vision`](crate::LoadOptions::vision).
    pub images: Vec<Image>,
    /// Those that the assistant made after its text.
    pub calls: Vec<ToolCall>,
}

impl Message {
    /// A message of this role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), images: Vec::new(), calls: Vec::new() }
    }
}

/// What a model is to answer or continue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// A conversation, which goes through the model's chat template.
    Chat(&'a [Message]),
    /// Text that is taken as it is, control tokens included. What follows it is not split into
    /// reasoning and answer.
    Raw(&'a str),
    /// The same as token ids. No start token is added.
    Tokens(&'a [u32]),
}

/// How to choose tokens, and when to stop. What is left out comes from the model's own files, or
/// else is as its family's makers recommend.
///
/// Top-p, top-k and min-p filter the model's own distribution, and temperature then shapes the
/// draw among what is left.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// Counts the reasoning too. By default, until the model stops or the context is full.
    pub max_tokens: Option<usize>,
    /// Zero is greedy.
    pub temperature: Option<f32>,
    /// Keeps this many tokens. Zero keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens whose probabilities reach this.
    pub top_p: Option<f32>,
    /// Drops tokens less likely than this share of the most likely one.
    pub min_p: Option<f32>,
    /// Above one, makes tokens that are in the context less likely.
    pub repeat_penalty: Option<f32>,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
    /// The answer ends before the first of these. They are not looked for in the reasoning.
    pub stop: Vec<String>,
    /// Whether a model that can reason before it answers does so. By default, as its chat template
    /// has it.
    pub think: Option<bool>,
    /// The text of a JSON Schema. The answer is then JSON that meets it, unless it is cut short.
    pub json_schema: Option<String>,
    /// The functions that the model may call in a conversation. With a schema too, it either calls
    /// or answers in that.
    pub tools: Vec<Tool>,
    /// Whether it must.
    pub tool_choice: ToolChoice,
    /// Asks for [`Completion::logprobs`], each with this many alternatives: 20 at most.
    pub logprobs: Option<usize>,
}

impl GenerateOptions {
    /// Checks the ranges, as [`Model::generate`] does, without needing a model.
    pub fn validate(&self) -> Result<()> {
        let ranges = [
            ("--temperature", "GenerateOptions::temperature", self.temperature, 0.0..=100.0),
            ("--top-p", "GenerateOptions::top_p", self.top_p, 0.0..=1.0),
            ("--min-p", "GenerateOptions::min_p", self.min_p, 0.0..=1.0),
            (
                "--repeat-penalty",
                "GenerateOptions::repeat_penalty",
                self.repeat_penalty,
                0.01..=100.0,
            ),
        ];
        for (flag, option, value, range) in ranges {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                let message =
                    format!("is {value}, and must be from {} to {}.", range.start(), range.end());
                return Err(Error::invalid_option(flag, option, message));
            }
        }
        if let Some(count) = self.logprobs.filter(|&count| count > MAX_ALTERNATIVES) {
            let problem = format!("is {count}, and must be from 0 to {MAX_ALTERNATIVES}.");
            return Err(Error::invalid_option("logprobs", "GenerateOptions::logprobs", problem));
        }
        self.tools.iter().try_for_each(|tool| tool.parse().map(drop))?;
        self.tool_choice.among(&self.tools)?;
        self.schema().map(drop)
    }

    fn size(&self) -> InputSize {
        let tools = self.tools.iter().flat_map(|it| [&it.name, &it.description, &it.parameters]);
        size_of_json(tools.chain(&self.json_schema))
    }

    fn schema(&self) -> Result<Option<serde_json::Value>> {
        let refusal = |cause| {
            let problem = format!("is not a JSON Schema: {cause}.");
            Error::invalid_option("--json-schema", "GenerateOptions::json_schema", problem)
        };
        self.json_schema.as_deref().map(serde_json::from_str).transpose().map_err(refusal)
    }

    fn request(&self, prompt: Prompt) -> Result<Request> {
        let Self { max_tokens, temperature, top_k, top_p, min_p, repeat_penalty, seed, .. } = *self;
        let sampling = SamplingParams {
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            seed,
            ..SamplingParams::default()
        };
        let prompt = match prompt {
            Prompt::Chat(messages) if images(messages).count() > Image::MAX_COUNT => {
                let message = format!("a prompt may have {} images. Send fewer.", Image::MAX_COUNT);
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            Prompt::Chat(messages) => {
                let tools = self.tools.iter().map(Tool::parse).collect::<Result<_>>()?;
                chat::Prompt::Chat(Chat { thinking: self.think, tools, ..chat_of(messages) })
            }
            _ if !self.tools.is_empty() => {
                let problem = "needs a conversation. Give a `Prompt::Chat`.";
                return Err(Error::invalid_option("a tool", "GenerateOptions::tools", problem));
            }
            Prompt::Raw(text) => chat::Prompt::Raw(text.into()),
            Prompt::Tokens(tokens) => chat::Prompt::Tokens(tokens.into()),
        };
        Ok(Request {
            sampling,
            max_tokens,
            stop: self.stop.clone(),
            format: self.schema()?.map(Format::Json),
            tool_choice: self.tool_choice.among(&self.tools)?,
            logprobs: self.logprobs,
            ..Request::new(prompt)
        })
    }
}

impl Model {
    /// Drops the oldest turns of a conversation that leaves too little of the context for an
    /// answer, and returns how many messages went. System messages at its start stay. If even the
    /// last turn would not fit, nothing is dropped, and [`Self::generate`] refuses it.
    ///
    /// The exchange before the last message stays whenever it fits. If it does not, and the last
    /// message is short, it stays with the middle of its long messages cut out. The declarations of
    /// tools are not counted.
    pub fn make_room(&self, messages: &mut Vec<Message>) -> Result<usize> {
        let preparer = self.preparer()?;
        let first = messages.iter().take_while(|it| it.role == "system").count();
        // Copies of a huge conversation would not fit, so its turns beyond the context go first.
        let bytes = preparer.preparation_bytes(size_of_prompt(Prompt::Chat(messages)));
        let (mut start, mut tokens) = (first, 0);
        if bytes > self.scheduler.ledger().balance().working {
            start = messages.len();
            for at in (first..messages.len()).rev() {
                tokens +=
                    1 + preparer.count_in_parts(&messages[at].content).map_err(Internal::public)?;
                if tokens > preparer.context {
                    break;
                } else if messages[at].role == "user" || at == first {
                    start = at;
                }
            }
        }
        if start == messages.len() {
            return Ok(0);
        }
        let mut chat = chat_of(&[&messages[..first], &messages[start..]].concat());
        let forgotten = preparer.fit_conversation(&mut chat).map_err(Internal::public)?;
        let dropped = messages.drain(first..start + forgotten.messages).count();
        for (message, kept) in messages.iter_mut().zip(chat.messages) {
            message.content = kept.content;
        }
        Ok(dropped)
    }

    /// Reserves what preparing takes. A prompt that there is no memory for is most likely too long
    /// anyway, and is told so.
    fn reserve_for(
        &mut self,
        prompt: Prompt,
        options: &GenerateOptions,
    ) -> Result<(Reservation, InputSize)> {
        let size = size_of_prompt(prompt) + options.size();
        let (mut memory, bytes) =
            (self.scheduler.ledger().reservation(), self.preparer()?.preparation_bytes(size));
        if let Err(shortage) = self.scheduler.reserve(&mut memory, bytes) {
            self.preparer()?.check_parts(texts(prompt)).map_err(Internal::public)?;
            return Err(no_memory(shortage));
        }
        Ok((memory, size))
    }

    /// Answers a prompt. `on_event` sees the answer as it comes, and may stop it.
    pub fn generate(
        &mut self,
        prompt: Prompt,
        options: &GenerateOptions,
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Completion> {
        options.validate()?;
        let mut files = self.scheduler.ledger().reservation();
        if let Prompt::Chat(messages) = prompt {
            let bytes = images(messages).map(|image| image.bytes().len() as u64).sum();
            self.scheduler.reserve(&mut files, bytes).map_err(no_memory)?;
        }
        let (mut memory, size) = self.reserve_for(prompt, options)?;
        let preparer = self.preparer.as_ref().map_err(Clone::clone)?;
        let mut reserve = |bytes| self.scheduler.reserve(&mut memory, bytes);
        let prepared = preparer.prepare_within(options.request(prompt)?, &mut reserve);
        let (tokens, mut generation, mut events) = prepared.map_err(Internal::public)?;
        let _memory = generation.attach_reservation(memory, size, 0).map_err(no_memory)?;
        let before = self.scheduler.runner().statistics();
        let accepted_before = self.scheduler.stats().accepted;
        let (mut prefilled, mut text, mut reasoning) = (before, String::new(), String::new());
        let (mut calls, mut logprobs) = (Vec::new(), Vec::new());
        let (mut summary, mut cancelled, mut in_prompt) = (None, false, true);
        self.scheduler.submit(tokens, ModelTask::Generation(generation.into()));
        while summary.is_none() {
            let ended = if cancelled { self.scheduler.abandon() } else { self.scheduler.tick() };
            summary = ended.into_iter().next().and_then(|(task, ending)| task.end(ending));
            while !cancelled && let Ok(event) = events.try_recv() {
                let event = match &event {
                    &chat::Event::Prefill { done, total } => {
                        prefilled = self.scheduler.runner().statistics();
                        Event::Prefill { done, total }
                    }
                    chat::Event::Output(Output::Reasoning(more)) => {
                        reasoning += more;
                        Event::Reasoning(more)
                    }
                    chat::Event::Output(Output::Answer(more)) => {
                        text += more;
                        Event::Text(more)
                    }
                    chat::Event::Output(Output::Call(call)) => {
                        calls.push(ToolCall::of(call));
                        Event::ToolCall(&calls[calls.len() - 1])
                    }
                    &chat::Event::Token(
                        chat::Logprob { token, ref bytes, logprob },
                        ref likeliest,
                    ) => {
                        let alternatives =
                            likeliest.iter().map(|it| (it.token, it.logprob)).collect();
                        logprobs.push(Logprob {
                            token,
                            bytes: bytes.clone(),
                            logprob,
                            alternatives,
                        });
                        Event::Logprob(&logprobs[logprobs.len() - 1])
                    }
                    chat::Event::Begun { .. } | chat::Event::Ended(_) => continue,
                };
                cancelled = on_event(event).is_break();
                in_prompt = matches!(event, Event::Prefill { .. });
            }
        }
        let (summary, after) =
            (summary.expect("the loop has ended"), self.scheduler.runner().statistics());
        Ok(Completion {
            text,
            reasoning,
            calls,
            logprobs,
            finish: if cancelled { Finish::Cancelled } else { finish(summary.finish)? },
            prompt_tokens: summary.prompt_tokens,
            cached_tokens: summary.reuse.tokens,
            // The prompt's last layer brings the first token with it, wanted or not.
            generated_tokens: if cancelled && in_prompt { 0 } else { summary.generated_tokens },
            drafted_tokens: (self.scheduler.stats().accepted - accepted_before) as usize,
            prefill_time: summary.prefill_time,
            decode_time: summary.decode_time,
            hit_rate: after.since(&prefilled).experts.hit_rate(),
            read_bytes: after.since(&before).total().read_bytes,
        })
    }
}

fn texts(prompt: Prompt<'_>) -> impl Iterator<Item = &str> {
    let (raw, messages) = match prompt {
        Prompt::Raw(text) => (Some(text), &[][..]),
        Prompt::Chat(messages) => (None, messages),
        Prompt::Tokens(_) => (None, &[][..]),
    };
    raw.into_iter().chain(messages.iter().flat_map(|it| [&*it.role, &*it.content]))
}

fn images(messages: &[Message]) -> impl Iterator<Item = &Image> {
    messages.iter().flat_map(|message| &message.images)
}

fn size_of_prompt(prompt: Prompt) -> InputSize {
    let text = texts(prompt).map(|text| text.len() as u64).sum();
    match prompt {
        Prompt::Raw(_) => InputSize { text, structure: 0 },
        Prompt::Tokens(tokens) => InputSize { text, structure: size_of_val(tokens) as u64 },
        Prompt::Chat(messages) => {
            let calls = messages.iter().flat_map(|it| &it.calls);
            let count = messages.len() + calls.clone().count() + images(messages).count();
            let own = InputSize { text, structure: count as u64 * MESSAGE_BYTES };
            own + size_of_json(calls.flat_map(|it| [&it.name, &it.arguments]))
        }
    }
}

fn size_of_json<'a>(texts: impl Iterator<Item = &'a String>) -> InputSize {
    let text = texts.map(|text| text.len() as u64).sum();
    InputSize { text, structure: PARSED_BYTES * text }
}

fn no_memory(shortage: siskin_engine::Shortage) -> Error {
    chat::Error::Memory(shortage).public()
}

fn chat_of(messages: &[Message]) -> Chat {
    let messages = messages.iter().map(|it| siskin_text::Message {
        images: it.images.iter().map(|image| (0, image.0.clone())).collect(),
        calls: it.calls.iter().map(ToolCall::parse).collect(),
        ..siskin_text::Message::new(&it.role, &it.content)
    });
    Chat { messages: messages.collect(), ..Chat::default() }
}

fn finish(finish: chat::Finish) -> Result<Finish> {
    match finish {
        chat::Finish::EndOfTurn => Ok(Finish::EndOfTurn),
        chat::Finish::Calls => Ok(Finish::ToolCalls),
        chat::Finish::StopString(_) => Ok(Finish::StopString),
        chat::Finish::MaxTokens => Ok(Finish::MaxTokens),
        chat::Finish::ContextFull => Ok(Finish::ContextFull),
        chat::Finish::Abandoned => Ok(Finish::Cancelled),
        chat::Finish::Failed(error) => Err(error.to_public()),
        chat::Finish::OutOfMemory(shortage) => Err(no_memory(shortage)),
        chat::Finish::Unenforceable(cause) => Err(Error::new(ErrorKind::InvalidInput, cause)),
    }
}
