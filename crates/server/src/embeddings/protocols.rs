//! `/v1/embeddings`, and Ollama's `/api/embed` and `/api/embeddings`.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use siskin_engine::Error::ContextFull;
use siskin_runtime::{Error, Prompt, Served};

use crate::json;
use crate::protocols::values::{Count, Limit};
use crate::refusal::{Names, Refusal, Result};

const MAX_INPUTS: usize = 2048;
/// The lists around a text's tokens and its vector.
const INPUT_BYTES: u64 = 128;
/// One value of a vector, as JSON in a string that doubles.
const SPELLED_BYTES: u64 = 32;
/// Vectors are spelled one at a time, and a connection queues this many pieces at most.
const QUEUED_PIECES: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmbeddingRoute {
    OpenAi,
    Ollama,
    /// It takes one text.
    OllamaLegacy,
}

#[derive(Deserialize)]
struct Fields {
    encoding_format: Option<Encoding>,
    dimensions: Option<Count>,
    truncate: Option<bool>,
    /// vLLM's.
    truncate_prompt_tokens: Option<Limit>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Float,
    /// Of f32s, in little-endian order.
    Base64,
}

/// How a request wants its vectors.
pub struct Reply {
    route: EmbeddingRoute,
    model: String,
    encoding: Encoding,
    count: usize,
    pub tokens: usize,
    /// The model's, and those that are kept.
    size: usize,
    dimensions: usize,
    arrival: Instant,
    load_time: Duration,
}

impl EmbeddingRoute {
    pub const ALL: [Self; 3] = [Self::OpenAi, Self::Ollama, Self::OllamaLegacy];

    pub fn path(self) -> &'static str {
        ["/v1/embeddings", "/api/embed", "/api/embeddings"][self as usize]
    }

    /// Returns each input's tokens.
    pub fn prepare(
        self,
        body: &Value,
        served: &Served,
        arrival: Instant,
    ) -> Result<(Vec<Vec<u32>>, Reply)> {
        let (load_time, fields) = (arrival.elapsed(), json::read::<Fields>(body)?);
        let size =
            served.preparer.embedding_size.ok_or_else(|| Refusal::no_embedder(&served.name))?;
        let dimensions = match fields.dimensions {
            Some(Count(0)) if self != Self::OpenAi => size,
            Some(Count(count)) if !(1..=size).contains(&count) => {
                let problem = format_args!("must be from 1 to {size} for this model.");
                return Err(Refusal::invalid("dimensions", problem));
            }
            count => count.map_or(size, |it| it.0),
        };
        let truncates = match fields.truncate_prompt_tokens {
            None => fields.truncate == Some(true),
            Some(Limit(None)) => true,
            Some(_) => {
                let problem = "can only be -1, which cuts a text to what the model takes.";
                return Err(Refusal::invalid("truncate_prompt_tokens", problem));
            }
        };
        let tokenize = |(path, input): (String, &Value)| {
            let prepared = served.preparer.prepare_embedding(prompt(&path, input)?, truncates);
            let mut tokens = prepared.map_err(|error| unprepared(error, &path))?;
            tokens.shrink_to_fit();
            Ok(tokens)
        };
        let texts = self.inputs(body)?.into_iter().map(tokenize).collect::<Result<Vec<_>>>()?;
        let encoding = fields.encoding_format.filter(|_| self == Self::OpenAi);
        let reply = Reply {
            route: self,
            model: served.name.clone(),
            encoding: encoding.unwrap_or(Encoding::Float),
            count: texts.len(),
            tokens: texts.iter().map(Vec::len).sum(),
            size,
            dimensions,
            arrival,
            load_time,
        };
        Ok((texts, reply))
    }

    /// Each with its path. With none, a client of Ollama's has the model loaded.
    fn inputs(self, body: &Value) -> Result<Vec<(String, &Value)>> {
        let field = if self == Self::OllamaLegacy { "prompt" } else { "input" };
        let input = &body[field];
        let is_empty =
            input.is_null() || input == "" || input.as_array().is_some_and(Vec::is_empty);
        match input {
            _ if is_empty && self != Self::OpenAi => Ok(Vec::new()),
            Value::Null => Err(Refusal::missing(field)),
            _ if is_empty => Err(Refusal::invalid(field, "is empty. Give some text.")),
            Value::String(_) => Ok(vec![(field.into(), input)]),
            _ if self == Self::OllamaLegacy => Err(Refusal::invalid(field, "must be a string.")),
            Value::Array(all) if !all[0].is_number() && all.len() > MAX_INPUTS => {
                let problem = format_args!("has more than {MAX_INPUTS} texts. Send them in parts.");
                Err(Refusal::invalid(field, problem))
            }
            Value::Array(all) if !all[0].is_number() => {
                Ok(all.iter().enumerate().map(|(at, it)| (format!("{field}[{at}]"), it)).collect())
            }
            _ => Ok(vec![(field.into(), input)]),
        }
    }
}

fn prompt(path: &str, input: &Value) -> Result<Prompt> {
    if let Value::String(text) = input {
        return Ok(Prompt::Raw(text.clone()));
    }
    let wrong = |_| Refusal::invalid(path, "must be a string or a list of token ids.");
    let ids = Vec::<Count>::deserialize(input).map_err(wrong)?;
    Ok(Prompt::Tokens(ids.into_iter().map(|id| id.0 as u32).collect()))
}

fn unprepared(error: Error, path: &str) -> Refusal {
    match error {
        Error::Engine(ContextFull { tokens, context }) => {
            let problem = format_args!(
                "is too long: {tokens} tokens > {context} maximum. \
                 Split it, or send `truncate: true` to embed only its start."
            );
            Refusal { code: Some("context_length_exceeded"), ..Refusal::invalid(path, problem) }
        }
        Error::Memory(_) => Refusal::unprepared(error, &Names { prompt: "input", format: "input" }),
        _ => Refusal::invalid(path, format_args!("cannot be served: {error}")),
    }
}

impl Reply {
    /// The memory for the tokens, the vectors, and the pieces that are on their way.
    pub fn bytes(&self) -> u64 {
        let [count, tokens, size] = [self.count, self.tokens, self.size].map(|it| it as u64);
        count * (INPUT_BYTES + 4 * size)
            + 8 * tokens
            + count.min(QUEUED_PIECES) * size * SPELLED_BYTES
    }

    /// What [`Self::whole`] takes beyond that: text, values in lists that double, a copy of those, and text again.
    pub fn whole_bytes(&self) -> u64 {
        (self.count * self.dimensions) as u64 * (2 * SPELLED_BYTES + 3 * size_of::<Value>() as u64)
    }

    pub fn whole(self, vectors: Vec<Vec<f32>>) -> Result<Value> {
        Ok(String::from_iter(self.pieces(vectors)?).parse().expect("the pieces are JSON"))
    }

    /// The response's JSON, in pieces.
    pub fn pieces(self, vectors: Vec<Vec<f32>>) -> Result<impl Iterator<Item = String>> {
        if vectors.iter().flatten().any(|it| !it.is_finite()) {
            return Err(Refusal::internal(
                "the model gave a vector that is not finite. Check its files with `siskin verify`.",
            ));
        }
        let (model, tokens) = (json!(self.model), self.tokens);
        let [total, load] = [self.arrival.elapsed(), self.load_time].map(|it| it.as_nanos());
        let (opening, closing) = match self.route {
            EmbeddingRoute::OpenAi => {
                let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
                (format!(r#"{{"object":"list","model":{model},"usage":{usage},"data":["#), "]}")
            }
            EmbeddingRoute::Ollama => {
                let times = format!(r#""total_duration":{total},"load_duration":{load}"#);
                (
                    format!(
                        r#"{{"model":{model},{times},"prompt_eval_count":{tokens},"embeddings":["#
                    ),
                    "]}",
                )
            }
            EmbeddingRoute::OllamaLegacy => {
                (r#"{"embedding":"#.into(), if vectors.is_empty() { "[]}" } else { "}" })
            }
        };
        let items = vectors.into_iter().enumerate().map(move |(at, it)| self.item(at, it));
        Ok([opening].into_iter().chain(items).chain([closing.into()]))
    }

    fn item(&self, index: usize, mut vector: Vec<f32>) -> String {
        vector.truncate(self.dimensions);
        let length = vector.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt();
        let is_scaled = self.dimensions < self.size || self.route == EmbeddingRoute::Ollama;
        if is_scaled && length > 0.0 {
            vector.iter_mut().for_each(|it| *it = (f64::from(*it) / length) as f32);
        }
        let values = match self.encoding {
            Encoding::Float => serde_json::to_string(&vector).expect("they are numbers"),
            Encoding::Base64 => {
                let bytes = Vec::from_iter(vector.iter().flat_map(|it| it.to_le_bytes()));
                format!("\"{}\"", STANDARD.encode(bytes))
            }
        };
        let comma = if index > 0 { "," } else { "" };
        match self.route {
            EmbeddingRoute::OpenAi => {
                format!(r#"{comma}{{"object":"embedding","index":{index},"embedding":{values}}}"#)
            }
            _ => format!("{comma}{values}"),
        }
    }
}
