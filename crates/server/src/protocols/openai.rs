//! What OpenAI's three protocols have in common.

use std::collections::HashSet;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use siskin_runtime::{Finish, Logprob, ToolChoice};
use siskin_text::{Call, Tool, parse_arguments};

use super::fields::tools;
use super::fields::values::TextOr;
use super::logprobs::Cursors;
use super::{Transcript, Update, data};
use crate::refusal::{Refusal, Result};

pub fn error(refusal: &Refusal) -> Value {
    let (kind, code) = match refusal.status {
        StatusCode::UNAUTHORIZED => {
            ("invalid_request_error", refusal.code.or(Some("invalid_api_key")))
        }
        StatusCode::TOO_MANY_REQUESTS => ("rate_limit_error", Some("rate_limit_exceeded")),
        status if status.is_server_error() => ("server_error", Some("server_error")),
        _ => ("invalid_request_error", refusal.code),
    };
    json!({ "error": { "message": refusal.message, "type": kind, "param": refusal.field, "code": code } })
}

/// `tool_choice`: a mode, one tool, or a mode among some tools.
pub type Choice = TextOr<ChoiceFields>;

#[derive(Deserialize)]
pub struct ChoiceFields {
    r#type: String,
    name: Option<String>,
    namespace: Option<String>,
    mode: Option<String>,
    tools: Option<Vec<ChoiceFields>>,
    /// Chat completions have the name in here, and the mode and the tools in the next.
    function: Option<Named>,
    allowed_tools: Option<Allowed>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
struct Allowed {
    mode: Option<String>,
    tools: Option<Vec<ChoiceFields>>,
}

impl ChoiceFields {
    fn name(self) -> Option<String> {
        let name = self.function.map(|function| function.name).or(self.name)?;
        Some(flat_name(self.namespace.as_deref(), &name))
    }
}

pub fn tool_choice(choice: Option<Choice>, tools: &mut Vec<Tool>) -> Result<ToolChoice> {
    let refusal = |problem| Refusal::invalid("tool_choice", problem);
    let mode = |mode: Option<String>| match mode.as_deref() {
        None | Some("auto") => Ok(Some(ToolChoice::Auto)),
        Some("required") => Ok(Some(ToolChoice::Required)),
        Some("none") => Ok(None),
        Some(_) => Err(refusal("must be auto, none or required, or name a function.")),
    };
    let choice = match choice {
        None => mode(None)?,
        Some(TextOr::Text(name)) => mode(Some(name))?,
        Some(TextOr::Whole(choice)) => match choice.r#type.as_str() {
            "function" | "custom" => {
                Some(ToolChoice::Named(choice.name().ok_or_else(|| refusal("has no name."))?))
            }
            "allowed_tools" => {
                let allowed = choice
                    .allowed_tools
                    .unwrap_or(Allowed { mode: choice.mode, tools: choice.tools });
                let names = allowed.tools.into_iter().flatten().filter_map(ChoiceFields::name);
                let names = HashSet::<String>::from_iter(names);
                tools.retain(|tool| names.contains(&tool.name));
                mode(allowed.mode)?
            }
            _ => {
                return Err(refusal(
                    "asks for a tool that only its provider can run. Name a function.",
                ));
            }
        },
    };
    tools::choose(choice, tools)
}

/// The name that the model sees.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// A call's arguments: the text of a JSON object, or the object.
pub type Arguments = Option<TextOr<Map<String, Value>>>;

pub fn read_arguments(arguments: Arguments) -> Map<String, Value> {
    match arguments {
        Some(TextOr::Text(text)) => parse_arguments(&text),
        Some(TextOr::Whole(arguments)) => arguments,
        None => Map::new(),
    }
}

/// The id that a client sees.
pub fn call_id(call: &Call) -> String {
    format!("call_{}", call.id)
}

pub fn arguments(call: &Call) -> String {
    Value::from(call.arguments.clone()).to_string()
}

/// Of the answer's tokens from `first` on.
pub fn logprobs(transcript: &Transcript, first: usize) -> Value {
    transcript.tokens.list(first, |token| {
        let one = |Logprob { bytes, logprob, .. }: &Logprob| {
            json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes })
        };
        let mut json = one(token.chosen);
        json["top_logprobs"] = token.likeliest().map(|it| one(&it)).collect();
        json
    })
}

/// The body and the chunks of a chat completion or a text completion, around their choices.
pub struct Envelope {
    /// The id's prefix, and the `object` of the body and of a chunk.
    names: [&'static str; 3],
    streams_usage: bool,
    pub cursors: Cursors,
}

#[derive(Deserialize)]
pub struct StreamOptions {
    include_usage: Option<bool>,
}

impl Envelope {
    pub fn new(options: Option<StreamOptions>, names: [&'static str; 3]) -> Self {
        let streams_usage = options.and_then(|options| options.include_usage) == Some(true);
        Self { names, streams_usage, cursors: Cursors::default() }
    }

    pub fn body(&self, transcripts: &[Transcript], choice: impl Fn(&Transcript) -> Value) -> Value {
        let choices = transcripts.iter().map(|it| indexed(choice(it), it, true)).collect();
        let mut body = self.around(&transcripts[0], self.names[1], choices);
        body["usage"] = usage(transcripts);
        body
    }

    /// `choice` is what the update adds, if anything.
    pub fn stream(&self, transcript: &Transcript, update: Update, choice: Option<Value>) -> String {
        match (update, choice) {
            (_, Some(choice)) => {
                let choice = indexed(choice, transcript, matches!(update, Update::Ended));
                data(&self.around(transcript, self.names[2], vec![choice]))
            }
            (Update::Idle, _) => ": keep-alive\n\n".into(),
            (Update::Failed(refusal), _) => data(&error(refusal)),
            _ => String::new(),
        }
    }

    pub fn trailer(&self, transcripts: &[Transcript]) -> String {
        let mut chunk = self.around(&transcripts[0], self.names[2], Vec::new());
        chunk["usage"] = usage(transcripts);
        let usage = if self.streams_usage { data(&chunk) } else { String::new() };
        usage + "data: [DONE]\n\n"
    }

    fn around(
        &self,
        Transcript { id, created, model, .. }: &Transcript,
        object: &str,
        choices: Vec<Value>,
    ) -> Value {
        let id = format!("{}-{id}", self.names[0]);
        json!({ "id": id, "object": object, "created": created, "model": model, "choices": choices })
    }
}

fn indexed(mut choice: Value, transcript: &Transcript, has_ended: bool) -> Value {
    let reason = has_ended.then(|| match transcript.summary.finish {
        Finish::Calls => "tool_calls",
        _ if transcript.was_cut() => "length",
        _ => "stop",
    });
    (choice["index"], choice["finish_reason"]) = (transcript.index.into(), reason.into());
    choice
}

/// A prompt counts once, however many answers it has.
fn usage(transcripts: &[Transcript]) -> Value {
    let answers = || transcripts.iter().map(|it| &it.summary);
    let prompts = || transcripts.iter().filter(|it| !it.repeats_prompt).map(|it| &it.summary);
    let prompt: usize = prompts().map(|it| it.prompt_tokens).sum();
    let generated: usize = answers().map(|it| it.generated_tokens).sum();
    let cached: usize = prompts().map(|it| it.reuse.tokens).sum();
    let reasoning: usize = answers().map(|it| it.reasoning_tokens).sum();
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": { "cached_tokens": cached },
        "completion_tokens_details": { "reasoning_tokens": reasoning },
    })
}
