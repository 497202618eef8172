//! How tokens are chosen, and when the answer ends.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use siskin_runtime::{Request, SamplingParams};

use super::values::{Alternatives, Count, Limit, Number, TextOr};
use crate::refusal::{Refusal, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const LEAST_REPEAT_PENALTY: f32 = 0.01;

#[derive(Deserialize)]
pub struct Fields {
    temperature: Option<Number<0, 100>>,
    top_k: Option<Limit>,
    top_p: Option<Number<0, 1>>,
    min_p: Option<Number<0, 1>>,
    repeat_penalty: Option<RepeatPenalty>,
    repetition_penalty: Option<RepeatPenalty>,
    repeat_last_n: Option<Limit>,
    presence_penalty: Option<Number<-2, 2>>,
    frequency_penalty: Option<Number<-2, 2>>,
    logit_bias: Option<Biases>,
    seed: Option<Seed>,

    max_completion_tokens: Option<Limit>,
    max_output_tokens: Option<Limit>,
    max_tokens: Option<Limit>,
    n_predict: Option<Limit>,
    min_tokens: Option<Count>,
    ignore_eos: Option<bool>,
    stop: Option<Stops>,
    stop_sequences: Option<Stops>,
    stop_token_ids: Option<Vec<Count>>,
    n_indent: Option<Count>,
    t_max_predict_ms: Option<Number<-1, { i32::MAX }>>,
    prompt_cache_options: Option<CacheOptions>,

    n_probs: Option<Alternatives>,
    truncation: Option<Truncation>,
}

#[derive(Deserialize)]
struct CacheOptions {
    /// Asks for no answer.
    prewarm: Option<bool>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    Auto,
    Disabled,
}

impl Fields {
    pub fn apply(self, request: &mut Request) -> Result<()> {
        request.sampling = SamplingParams {
            temperature: self.temperature.map(|it| it.0),
            top_k: self.top_k.map(|limit| limit.0.unwrap_or(0)),
            top_p: self.top_p.map(|it| it.0),
            min_p: self.min_p.map(|it| it.0),
            repeat_penalty: self.repeat_penalty.or(self.repetition_penalty).map(|it| it.0),
            presence_penalty: self.presence_penalty.map_or(0.0, |it| it.0),
            frequency_penalty: self.frequency_penalty.map_or(0.0, |it| it.0),
            penalty_window: self.repeat_last_n.and_then(|limit| limit.0),
            biases: self.logit_bias.map(|it| it.0).unwrap_or_default(),
            seed: self.seed.and_then(|it| it.0),
        };

        let limits =
            [self.max_completion_tokens, self.max_output_tokens, self.max_tokens, self.n_predict];
        if let Some(limit) = limits.into_iter().flatten().next() {
            request.max_tokens = limit.0;
        }
        if self.prompt_cache_options.and_then(|it| it.prewarm) == Some(true) {
            request.max_tokens = Some(0);
        }
        request.min_tokens = match self.ignore_eos {
            Some(true) => usize::MAX,
            _ => self.min_tokens.map_or(0, |count| count.0),
        };
        request.min_indent = self.n_indent.map_or(0, |count| count.0);
        let milliseconds = self.t_max_predict_ms.filter(|it| it.0 > 0.0);
        request.max_decode_time = milliseconds.map(|it| Duration::from_secs_f32(it.0 / 1e3));
        request.stop =
            self.stop.into_iter().chain(self.stop_sequences).flat_map(|it| it.0).collect();
        request.stop_tokens = self.stop_token_ids.iter().flatten().map(|id| id.0 as u32).collect();
        if request.stop_tokens.len() > MAX_STOPS {
            let problem = format_args!("can have {MAX_STOPS} tokens at most.");
            return Err(Refusal::invalid("stop_token_ids", problem));
        }

        request.logprobs = request.logprobs.or(self.n_probs.map(|it| it.0).filter(|&it| it > 0));
        request.truncates = self.truncation == Some(Truncation::Auto);
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Number<0, 100>")]
struct RepeatPenalty(f32);

impl TryFrom<Number<0, 100>> for RepeatPenalty {
    type Error = Refusal;

    fn try_from(Number(penalty): Number<0, 100>) -> Result<Self> {
        match penalty >= LEAST_REPEAT_PENALTY {
            true => Ok(Self(penalty)),
            false => Err(Refusal::here(format_args!(
                "must be {LEAST_REPEAT_PENALTY} or more. 1 turns it off."
            ))),
        }
    }
}

/// A negative one means none.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Seed(Option<u64>);

impl TryFrom<Value> for Seed {
    type Error = Refusal;

    fn try_from(value: Value) -> Result<Self> {
        match value.as_f64().filter(|it| it.fract() == 0.0) {
            Some(..0.0) => Ok(Self(None)),
            Some(seed) => Ok(Self(value.as_u64().or(Some(seed as u64)))),
            None => Err(Refusal::here("must be a whole number.")),
        }
    }
}

/// An object by token id, or llama.cpp's list of pairs. There, `false` bans a token.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Biases(Vec<(u32, f32)>);

impl TryFrom<Value> for Biases {
    type Error = Refusal;

    fn try_from(value: Value) -> Result<Self> {
        let refusal = || Refusal::here("must map token ids to numbers from -100 to 100.");
        let entry = |token: Option<u32>, bias: &Value| match bias {
            Value::Bool(false) => Some((token?, f32::MIN)),
            _ => Some((token?, Number::<-100, 100>::try_from(bias.clone()).ok()?.0)),
        };
        let id = |token: &Value| u32::try_from(token.as_u64()?).ok();
        let biases = match &value {
            Value::Object(map) => map.iter().map(|(key, it)| entry(key.parse().ok(), it)).collect(),
            Value::Array(pairs) => pairs.iter().map(|it| entry(id(&it[0]), &it[1])).collect(),
            _ => None,
        };
        biases.map(Self).ok_or_else(refusal)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "TextOr<Vec<String>>")]
struct Stops(Vec<String>);

impl TryFrom<TextOr<Vec<String>>> for Stops {
    type Error = Refusal;

    fn try_from(stops: TextOr<Vec<String>>) -> Result<Self> {
        let stops = match stops {
            TextOr::Text(stop) => vec![stop],
            TextOr::Whole(stops) => stops,
        };
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Refusal::here(format_args!(
                "can have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes at most."
            )));
        }
        Ok(Self(stops))
    }
}
