//! `/app/answer`: a chat completion's request, with the events that the web app and the terminal show.

use serde::Deserialize;
use serde_json::{Value, json};
use siskin_runtime::{Finish, Prompt, Request, Served, Truncation};
use siskin_text::Output;

use super::{Endpoint, Reporter, Transcript, Update, chat, data, openai};
use crate::images::Images;
use crate::json;
use crate::refusal::{Refusal, Result};

#[derive(Deserialize)]
struct Fields {
    /// Plain text to continue, in place of the messages.
    prompt: Option<String>,
    private: Option<bool>,
}

pub fn read(body: &Value, images: &Images) -> Result<(Request, Box<dyn Reporter>)> {
    let Fields { prompt, private } = json::read(body)?;
    let request = match prompt {
        Some(text) => Request::new(Prompt::Raw(text)),
        None => chat::read(body, images)?.0,
    };
    Ok((Request { is_private: private == Some(true), ..request }, Box::new(Events::default())))
}

/// Drops the messages that no longer fit, and has the page told of them.
pub fn truncate(request: &mut Request, served: &Served) -> Result<Box<dyn Reporter>> {
    let forgotten = match &mut request.prompt {
        Prompt::Chat(chat) => served.preparer.fit_conversation(chat),
        _ => Ok(Truncation::default()),
    };
    let forgotten = forgotten.map_err(|it| Refusal::unprepared(it, &Endpoint::App.names(None)))?;
    Ok(Box::new(Events { forgotten, context: served.preparer.context }))
}

#[derive(Default)]
struct Events {
    forgotten: Truncation,
    context: usize,
}

impl Reporter for Events {
    fn whole(&self, Transcript { summary, .. }: &Transcript) -> Value {
        let finish = match summary.finish {
            Finish::MaxTokens => "length",
            Finish::ContextFull => "context",
            Finish::StopString(_) => "stop",
            _ => "end",
        };
        json!({
            "type": "end", "finish": finish, "context": self.context,
            "tokens": summary.generated_tokens, "seconds": summary.decode_time.as_secs_f64(),
            "prompt_tokens": summary.prompt_tokens, "cached_tokens": summary.reuse.tokens,
            "prefill_seconds": summary.prefill_time.as_secs_f64(),
        })
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        let summary = &transcript.summary;
        data(&match (update, transcript.blocks.last()) {
            (Update::Begun, _) => {
                let total = summary.prompt_tokens - summary.reuse.tokens;
                let Truncation { messages, shortened } = self.forgotten;
                json!({ "type": "begun", "forgotten": messages, "shortened": shortened, "total": total })
            }
            (Update::Grew(text), Some(Output::Reasoning(_))) => {
                json!({ "type": "reasoning", "text": text })
            }
            (Update::Grew(text), _) => json!({ "type": "text", "text": text }),
            (Update::Ended, _) => self.whole(transcript),
            (Update::Failed(refusal), _) => openai::error(refusal),
            (Update::Idle, _) => return ": keep-alive\n\n".into(),
            (Update::Opened | Update::Closed, _) => return String::new(),
        })
    }

    fn prefill(&self, done: usize, total: usize) -> String {
        data(&json!({ "type": "prefill", "done": done, "total": total }))
    }
}
