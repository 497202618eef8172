//! `/v1/completions`

use serde::Deserialize;
use serde_json::{Map, Value, json};
use siskin_runtime::{Logprob, Prompt, Request};
use siskin_text::Infill;

use super::fields::values::Alternatives;
use super::logprobs::Token;
use super::openai::{Envelope, StreamOptions};
use super::{Reporter, Transcript, Update};
use crate::json;
use crate::refusal::{Refusal, Result};

/// The protocol's own default.
const MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
struct Body {
    prompt: Prompts,
    suffix: Option<String>,
    echo: Option<bool>,
    logprobs: Option<Alternatives>,
    stream_options: Option<StreamOptions>,
}

/// The request has the first prompt, and `more` gets the others.
pub fn read(body: &Value, more: &mut Vec<Prompt>) -> Result<(Request, Box<dyn Reporter>)> {
    let body: Body = json::read(body)?;
    let (Prompts(mut prompts), echoes) = (body.prompt, body.echo == Some(true));
    if let Some(suffix) = body.suffix.filter(|it| !it.is_empty()) {
        let ([Prompt::Raw(prefix)], false) = (&mut prompts[..], echoes) else {
            return Err(Refusal::invalid("suffix", "needs one `prompt` of text, and no `echo`."));
        };
        let infill = Infill { prefix: std::mem::take(prefix), suffix, files: Vec::new() };
        prompts = vec![Prompt::Infill(infill)];
    }
    let request = Request {
        max_tokens: Some(MAX_TOKENS),
        logprobs: body.logprobs.map(|count| count.0),
        echoes,
        ..Request::new(prompts.remove(0))
    };
    *more = prompts;
    let names = ["cmpl", "text_completion", "text_completion"];
    Ok((request, Box::new(Completion { envelope: Envelope::new(body.stream_options, names) })))
}

/// One at least.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Prompts(Vec<Prompt>);

impl TryFrom<Value> for Prompts {
    type Error = Refusal;

    fn try_from(prompts: Value) -> Result<Self> {
        let id = |token: &Value| u32::try_from(token.as_u64()?).ok();
        let one = |prompt: &Value| match prompt {
            Value::String(text) => Some(Prompt::Raw(text.clone())),
            _ => prompt.as_array()?.iter().map(id).collect::<Option<_>>().map(Prompt::Tokens),
        };
        let several = || prompts.as_array()?.iter().map(one).collect();
        let problem = "must be a string, a list of token ids, or a list of either.";
        one(&prompts)
            .map(|it| vec![it])
            .or_else(several)
            .map(Self)
            .ok_or_else(|| Refusal::here(problem))
    }
}

struct Completion {
    envelope: Envelope,
}

/// With the log-probabilities of the tokens from `first` on.
fn choice(transcript: &Transcript, text: &str, first: usize) -> Value {
    let tokens = &transcript.tokens;
    let logprobs = transcript.has_logprobs.then(|| {
        json!({
            "tokens": tokens.list(first, |token| spell(token.chosen).into()),
            "token_logprobs": tokens.list(first, |token| token.chosen.logprob.into()),
            "top_logprobs": tokens.list(first, likeliest),
            "text_offset": tokens.list(first, |token| token.offset.into()),
        })
    });
    json!({ "text": text, "logprobs": logprobs })
}

fn spell(token: &Logprob) -> String {
    String::from_utf8_lossy(&token.bytes).into_owned()
}

/// Parts of characters are all spelled alike. The likeliest of them stays, since evaluations look
/// for the greatest value.
fn likeliest(token: &Token) -> Value {
    if token.chosen.logprob.is_nan() {
        return Value::Null;
    }
    let mut all = Map::new();
    for it in token.likeliest().chain([token.chosen.clone()]) {
        all.entry(spell(&it)).or_insert(it.logprob.into());
    }
    all.into()
}

impl Reporter for Completion {
    fn whole(&self, transcript: &Transcript) -> Value {
        choice(transcript, &transcript.texts()[0], 0)
    }

    fn body(&self, transcripts: &[Transcript]) -> Value {
        self.envelope.body(transcripts, |it| self.whole(it))
    }

    fn trailer(&self, transcripts: &[Transcript]) -> String {
        self.envelope.trailer(transcripts)
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        let text = match update {
            Update::Grew(text) => text,
            Update::Ended => "",
            _ => return self.envelope.stream(transcript, update, None),
        };
        let first = self.envelope.cursors.advance(transcript);
        self.envelope.stream(transcript, update, Some(choice(transcript, text, first)))
    }
}
