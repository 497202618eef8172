//! The fields that both of Ollama's routes have.

use serde::Deserialize;
use serde_json::{Value, json};
use siskin_runtime::{Prompt, Request, Served};
use siskin_text::{Format, close_objects};

use crate::json;
use crate::protocols::fields::values::{Alternatives, Count, Limit, Schema};
use crate::protocols::fields::{Effort, Sampling};
use crate::refusal::{Refusal, Result};

/// Ollama's default. Its users choose their penalties for it.
const PENALTY_WINDOW: usize = 64;

#[derive(Deserialize)]
struct Fields {
    options: Option<Options>,
    format: Option<AnswerFormat>,
    think: Option<Think>,
    truncate: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<Alternatives>,
}

/// Those that no other protocol has, or that have another default here.
#[derive(Default, Deserialize)]
struct Options {
    num_predict: Option<NumPredict>,
    num_ctx: Option<Limit>,
    repeat_last_n: Option<Limit>,
}

#[derive(Deserialize)]
struct SharedOptions {
    options: Option<Sampling>,
}

/// Completes a request that has its prompt and tools. Returns the field that asked for a format.
pub fn apply(body: &Value, request: &mut Request, served: &Served) -> Result<Option<&'static str>> {
    if let Some(sampling) = json::read::<SharedOptions>(body)?.options {
        sampling.apply(request)?;
    }
    let fields: Fields = json::read(body)?;
    let options = fields.options.unwrap_or_default();
    request.max_tokens = options.num_predict.map_or(request.max_tokens, |it| it.0);
    request.sampling.penalty_window = options.repeat_last_n.map_or(Some(PENALTY_WINDOW), |it| it.0);
    // A client that counts on a larger context must learn that it has not got it.
    let has_context = options.num_ctx.and_then(|it| it.0) <= Some(served.preparer.context);
    request.truncates = fields.truncate.unwrap_or(has_context);
    let alternatives = fields.top_logprobs.map_or(0, |count| count.0);
    request.logprobs = (fields.logprobs == Some(true)).then_some(alternatives);
    if let (Prompt::Chat(chat), Some(think)) = (&mut request.prompt, fields.think) {
        (chat.thinking, chat.effort) = match think {
            Think::Switch(is_on) => (Some(is_on), None),
            Think::Effort(effort) => (Some(effort != Effort::None), effort.level()),
        };
    }
    request.format = fields.format.and_then(|it| it.0).map(Format::Json);
    Ok(request.format.as_ref().map(|_| "format"))
}

/// Any negative one means no limit.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct NumPredict(Option<usize>);

impl TryFrom<Value> for NumPredict {
    type Error = Refusal;

    fn try_from(value: Value) -> Result<Self> {
        match value.as_f64() {
            Some(..0.0) => Ok(Self(None)),
            _ => <Count>::try_from(value).map(|count| Self(Some(count.0))),
        }
    }
}

/// The schema, unless any text will do.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct AnswerFormat(Option<Value>);

impl TryFrom<Value> for AnswerFormat {
    type Error = Refusal;

    fn try_from(value: Value) -> Result<Self> {
        match value.as_str() {
            Some("") => Ok(Self(None)),
            Some("json") => Ok(Self(Some(json!({ "type": "object" })))),
            _ if value.is_object() => {
                let Schema(mut schema) = value.try_into()?;
                close_objects(&mut schema);
                Ok(Self(Some(schema)))
            }
            _ => Err(Refusal::here("must be \"json\" or a JSON Schema.")),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum Think {
    Switch(bool),
    Effort(Effort),
}

impl TryFrom<Value> for Think {
    type Error = Refusal;

    fn try_from(value: Value) -> Result<Self> {
        let effort = || Effort::deserialize(&value).ok().map(Self::Effort);
        let problem = r#"must be true, false, "low", "medium", "high" or "max"."#;
        value.as_bool().map(Self::Switch).or_else(effort).ok_or_else(|| Refusal::here(problem))
    }
}
