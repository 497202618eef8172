//! A request with nothing to answer, with which a client has a model loaded or unloaded.

use serde_json::{Value, json};

use super::report::Form;
use crate::protocols::{Endpoint, Reporter, Transcript, Update, with};

pub struct Loading {
    form: Form,
    pub unloads: bool,
}

impl Loading {
    pub fn read(endpoint: Endpoint, body: &Value) -> Option<Self> {
        let (form, fields) = match endpoint {
            Endpoint::OllamaChat => (Form::Chat, &["messages"][..]),
            // A cursor at the start of a file has only a suffix.
            Endpoint::OllamaGenerate => (Form::Generate, &["prompt", "suffix", "images"][..]),
            _ => return None,
        };
        let is_empty = |it: &Value| it.is_null() || it == "" || *it == json!([]);
        let unloads = match &body["keep_alive"] {
            Value::String(time) => {
                time.contains('0') && !time.contains(|it| matches!(it, '1'..='9'))
            }
            seconds => seconds.as_f64() == Some(0.0),
        };
        fields.iter().all(|field| is_empty(&body[field])).then_some(Self { form, unloads })
    }

    pub fn reply(&self, model: &str) -> Value {
        let reason = if self.unloads { "unload" } else { "load" };
        with(self.form.saying(model, ""), json!({ "done": true, "done_reason": reason }))
    }
}

impl Reporter for Loading {
    fn whole(&self, transcript: &Transcript) -> Value {
        self.reply(&transcript.model)
    }

    fn stream(&mut self, _: &Transcript, _: Update) -> String {
        unreachable!("a request without an answer is not streamed")
    }
}
