//! A stream is a line of JSON for each part, and a whole reply is all of them in one.

use std::time::Duration;

use serde_json::{Value, json};
use siskin_text::{Call, Output};

use crate::protocols::logprobs::Cursors;
use crate::protocols::{Reporter, Transcript, Update, openai, with};

#[derive(Clone, Copy)]
pub enum Form {
    Chat,
    Generate,
}

impl Form {
    /// A part that is not the last.
    pub fn saying(self, model: &str, text: &str) -> Value {
        let (key, said) = match self {
            Self::Chat => ("message", json!({ "role": "assistant", "content": text })),
            Self::Generate => ("response", text.into()),
        };
        json!({ "model": model, "created_at": jiff::Timestamp::now().to_string(), key: said, "done": false })
    }
}

pub struct Reply {
    form: Form,
    cursors: Cursors,
}

#[derive(Default)]
struct Part<'a> {
    answer: &'a str,
    reasoning: &'a str,
    calls: Vec<Value>,
    /// Its first token.
    first: usize,
}

impl Reply {
    pub fn new(form: Form) -> Self {
        Self { form, cursors: Cursors::default() }
    }

    fn part(
        &self,
        transcript: &Transcript,
        Part { answer, reasoning, calls, first }: Part,
    ) -> Value {
        let mut part = self.form.saying(&transcript.model, answer);
        let said = match self.form {
            Form::Chat => &mut part["message"],
            Form::Generate => &mut part,
        };
        if !reasoning.is_empty() {
            said["thinking"] = reasoning.into();
        }
        if !calls.is_empty() {
            said["tool_calls"] = calls.into();
        }
        if first < transcript.tokens.len() {
            part["logprobs"] = openai::logprobs(transcript, first);
        }
        part
    }

    fn last_part(&self, transcript: &Transcript, part: Part) -> Value {
        let reason = if transcript.was_cut() { "length" } else { "stop" };
        let mut part =
            with(self.part(transcript, part), json!({ "done": true, "done_reason": reason }));
        let Transcript { summary, start, load_time, .. } = transcript;
        if !summary.tokens.is_empty() {
            part["context"] = summary.tokens[..].into();
        }
        // Clients divide by these.
        let nanoseconds = |time: Duration| (time.as_nanos() as u64).max(1);
        let counts = json!({
            "total_duration": nanoseconds(*load_time + start.elapsed()),
            "load_duration": nanoseconds(*load_time),
            "prompt_eval_count": summary.prompt_tokens,
            "prompt_eval_duration": nanoseconds(summary.prefill_time),
            "eval_count": summary.generated_tokens,
            "eval_duration": nanoseconds(summary.decode_time),
        });
        with(part, counts)
    }
}

fn tool_call((index, call): (usize, &Call)) -> Value {
    let function = json!({ "index": index, "name": call.name, "arguments": call.arguments });
    json!({ "id": openai::call_id(call), "function": function })
}

impl Reporter for Reply {
    fn whole(&self, transcript: &Transcript) -> Value {
        let [answer, reasoning] = &transcript.texts();
        let calls = transcript.calls().enumerate().map(tool_call).collect();
        self.last_part(transcript, Part { answer, reasoning, calls, first: 0 })
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        let empty = Part::default();
        let part = match (update, transcript.blocks.last()) {
            (Update::Grew(reasoning), Some(Output::Reasoning(_))) => Part { reasoning, ..empty },
            (Update::Grew(answer), _) => Part { answer, ..empty },
            (Update::Closed, Some(Output::Call(call))) => {
                Part { calls: vec![tool_call((transcript.calls().count() - 1, call))], ..empty }
            }
            // Clients parse every line, so a keep-alive is a part with nothing in it.
            (Update::Idle | Update::Ended, _) => empty,
            (Update::Failed(refusal), _) => return format!("{}\n", super::error(refusal)),
            (Update::Begun | Update::Opened | Update::Closed, _) => return String::new(),
        };
        let part = Part { first: self.cursors.advance(transcript), ..part };
        match update {
            Update::Ended => format!("{}\n", self.last_part(transcript, part)),
            _ => format!("{}\n", self.part(transcript, part)),
        }
    }
}
