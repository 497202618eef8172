//! llama.cpp's `/infill`, which editors' plug-ins call.

use serde::Deserialize;
use serde_json::{Value, json};
use siskin_runtime::{Finish, Prompt, Request, Served, Summary};
use siskin_text::Infill;

use super::logprobs::Cursors;
use super::{Reporter, Transcript, Update, data, openai, with};
use crate::json;
use crate::refusal::{Refusal, Result};

/// Other files leave this fraction of the context to the answer.
const ANSWER_DIVISOR: usize = 4;
/// Each answer repeats those that are asked for.
const MAX_FIELDS: usize = 64;
const MAX_FIELD_BYTES: usize = 64;

#[derive(Deserialize)]
struct Body {
    input_prefix: String,
    input_suffix: String,
    /// The start of the cursor's line, which follows the prefix.
    prompt: Option<String>,
    input_extra: Option<Vec<Chunk>>,
    response_fields: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Chunk {
    filename: Option<String>,
    text: String,
}

pub fn read(body: &Value, served: &Served) -> Result<(Request, Box<dyn Reporter>)> {
    let body: Body = json::read(body)?;
    let fields = body.response_fields.unwrap_or_default();
    if fields.len() > MAX_FIELDS || fields.iter().any(|it| it.len() > MAX_FIELD_BYTES) {
        let problem =
            format_args!("can have {MAX_FIELDS} names of {MAX_FIELD_BYTES} bytes at most.");
        return Err(Refusal::invalid("response_fields", problem));
    }
    let file = |Chunk { filename, text }| (filename.unwrap_or_else(|| "tmp".into()), text);
    let mut infill = Infill {
        prefix: body.input_prefix + &body.prompt.unwrap_or_default(),
        suffix: body.input_suffix,
        files: body.input_extra.into_iter().flatten().map(file).collect(),
    };
    let is_truncated = drop_oldest_files(&mut infill, served);
    let reporter = Completion { fields, is_truncated, cursors: Cursors::default() };
    Ok((Request::new(Prompt::Infill(infill)), Box::new(reporter)))
}

/// Editors send as many as they have, whatever the context. Tells whether any went.
fn drop_oldest_files(infill: &mut Infill, Served { preparer, .. }: &Served) -> bool {
    let most = preparer.context - preparer.context / ANSWER_DIVISOR;
    let is_too_long = |&first: &usize| {
        let mut rest = infill.clone();
        rest.files.drain(..first);
        preparer.count(Prompt::Infill(rest)).is_ok_and(|tokens| tokens > most)
    };
    let dropped = Vec::from_iter(0..infill.files.len()).partition_point(is_too_long);
    infill.files.drain(..dropped).len() > 0
}

struct Completion {
    /// The paths of the only fields that the client wants, if it names any.
    fields: Vec<String>,
    is_truncated: bool,
    cursors: Cursors,
}

impl Completion {
    /// With the log-probabilities of the tokens from `first` on.
    fn part(transcript: &Transcript, content: &str, first: usize) -> Value {
        let mut part = json!({ "index": transcript.index, "content": content, "stop": false });
        if transcript.has_logprobs {
            part["completion_probabilities"] = openai::logprobs(transcript, first);
        }
        part
    }

    fn last_part(&self, transcript: &Transcript, content: &str, first: usize) -> Value {
        let summary = &transcript.summary;
        let (stop_type, word) = match &summary.finish {
            Finish::EndOfTurn => ("eos", ""),
            Finish::StopString(word) if !word.is_empty() => ("word", &**word),
            _ => ("limit", ""),
        };
        let end = json!({
            "stop": true, "model": transcript.model, "stop_type": stop_type, "stopping_word": word,
            "truncated": self.is_truncated || matches!(summary.finish, Finish::ContextFull),
            "tokens_predicted": summary.generated_tokens, "tokens_evaluated": summary.prompt_tokens,
            "tokens_cached": summary.reuse.tokens, "timings": timings(summary),
        });
        let all = with(Self::part(transcript, content, first), end);
        if self.fields.is_empty() {
            return all;
        }
        let field = |path: &String| Some((path.clone(), all.pointer(&format!("/{path}"))?.clone()));
        Value::Object(self.fields.iter().filter_map(field).collect())
    }
}

fn timings(summary: &Summary) -> Value {
    let phases = [
        ("prompt", summary.prompt_tokens - summary.reuse.tokens, summary.prefill_time),
        ("predicted", summary.generated_tokens, summary.decode_time),
    ];
    let mut timings = json!({ "cache_n": summary.reuse.tokens });
    for (phase, tokens, time) in phases {
        let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
        let seconds = time.as_secs_f64();
        timings[format!("{phase}_n")] = tokens.into();
        timings[format!("{phase}_ms")] = (1e3 * seconds).into();
        timings[format!("{phase}_per_token_ms")] = ratio(1e3 * seconds, tokens as f64).into();
        timings[format!("{phase}_per_second")] = ratio(tokens as f64, seconds).into();
    }
    timings
}

impl Reporter for Completion {
    fn whole(&self, transcript: &Transcript) -> Value {
        self.last_part(transcript, &transcript.texts()[0], 0)
    }

    fn body(&self, transcripts: &[Transcript]) -> Value {
        match transcripts {
            [one] => self.whole(one),
            all => all.iter().map(|it| self.whole(it)).collect(),
        }
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        match update {
            Update::Grew(text) => {
                data(&Self::part(transcript, text, self.cursors.advance(transcript)))
            }
            Update::Ended => {
                let first = self.cursors.advance(transcript);
                data(&self.last_part(transcript, "", first))
            }
            Update::Failed(refusal) => data(&openai::error(refusal)),
            Update::Idle => ": keep-alive\n\n".into(),
            Update::Begun | Update::Opened | Update::Closed => String::new(),
        }
    }
}
