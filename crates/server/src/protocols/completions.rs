//! `/v1/completions`

use serde_json::{Map, Value, json};
use siskin_chat::{Logprob, Prompt, Request};

use super::fields::{self, MAX_LOGPROBS};
use super::openai::Envelope;
use super::{Reporter, Transcript, Update};
use crate::json::Field;
use crate::refusal::Result;

/// The protocol's own default.
const MAX_TOKENS: usize = 16;

pub fn read(body: &Field) -> Result<(Request, Box<dyn Reporter>)> {
    let envelope = Envelope::new(body, ["cmpl", "text_completion", "text_completion"])?;
    body.get("best_of").unsupported(&[1.into()], "Send a request for each answer.")?;
    body.get("echo")
        .unsupported(&[false.into()], "`siskin score` gives a prompt's log-probabilities.")?;
    body.get("suffix")
        .unsupported(&["".into()], "Write the model's own markers for that into the prompt.")?;
    body.get("tool_choice").unsupported(&["none".into()], "Use /v1/chat/completions.")?;

    let (format, max_tokens) = (body.get("response_format"), body.get("max_tokens"));
    let mut request =
        fields::request(body, prompt(body.get("prompt"))?, max_tokens.clone(), body.get("stop"))?;
    request.max_tokens = if max_tokens.is_absent() { Some(MAX_TOKENS) } else { request.max_tokens };
    request.schema = fields::format(format.clone(), format.get("json_schema"))?;
    request.logprobs = body.get("logprobs").count(MAX_LOGPROBS)?;
    let logprobs = request.logprobs.is_some();
    Ok((request, Box::new(Completion { envelope, logprobs })))
}

fn prompt(field: Field) -> Result<Prompt> {
    let id = |token: &Value| u32::try_from(token.as_u64()?).ok();
    let one = match field.value.as_array().map(Vec::as_slice) {
        Some([one]) if !one.is_number() => one,
        _ => field.value,
    };
    let tokens = || Some(Prompt::Tokens(one.as_array()?.iter().map(id).collect::<Option<_>>()?));
    match one.as_str().map(|text| Prompt::Raw(text.into())).or_else(tokens) {
        Some(prompt) => Ok(prompt),
        None => field.refuse("must be one string, or one list of token ids."),
    }
}

struct Completion {
    envelope: Envelope,
    logprobs: bool,
}

impl Completion {
    fn choice(&self, transcript: &Transcript, text: &str) -> Value {
        let spell = |token: &Logprob| String::from_utf8_lossy(&token.bytes).into_owned();
        let (sent, tokens) = transcript.tokens.split_at(self.envelope.sent_tokens);
        // Every byte begins a character but those that continue one.
        let characters =
            |it: &(Logprob, _)| it.0.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
        let offsets =
            tokens.iter().scan(sent.iter().map(characters).sum(), |offset: &mut usize, token| {
                Some(std::mem::replace(offset, *offset + characters(token)))
            });
        let likeliest = |(token, others): &(Logprob, Vec<Logprob>)| {
            Map::from_iter(others.iter().chain([token]).map(|it| (spell(it), it.logprob.into())))
        };
        let logprobs = self.logprobs.then(|| {
            json!({
                "tokens": Vec::from_iter(tokens.iter().map(|it| spell(&it.0))),
                "token_logprobs": Vec::from_iter(tokens.iter().map(|it| it.0.logprob)),
                "top_logprobs": Vec::from_iter(tokens.iter().map(likeliest)),
                "text_offset": Vec::from_iter(offsets),
            })
        });
        json!({ "text": text, "logprobs": logprobs })
    }
}

impl Reporter for Completion {
    fn whole(&self, transcript: &Transcript) -> Value {
        self.envelope.whole(transcript, self.choice(transcript, &transcript.texts()[0]))
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        let choice = match update {
            Update::Grew(text) => self.choice(transcript, text),
            Update::Ended => self.choice(transcript, ""),
            _ => return self.envelope.stream(transcript, update, None),
        };
        self.envelope.sent_tokens = transcript.tokens.len();
        self.envelope.stream(transcript, update, Some(choice))
    }
}
