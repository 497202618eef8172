use std::collections::HashMap;

use serde_json::{Value, json};
use siskin_runtime::InputSize;
use siskin_text::{Call, Output};

use super::recall::Keeper;
use super::tools::{INPUT, Origin};
use crate::protocols::{Reporter, Transcript, Update, named, openai, with};

pub struct Response {
    /// The request's settings, which a response repeats. Parsed, they can be far larger.
    settings: String,
    origins: HashMap<String, Origin>,
    /// Until the response has been stored, if it is to be.
    keeper: Option<Keeper>,
    sent_events: usize,
    sent_tokens: usize,
}

impl Response {
    pub(super) fn new(
        body: &Value,
        origins: HashMap<String, Origin>,
        keeper: Option<Keeper>,
    ) -> Self {
        let mut settings = json!({
            "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
            "reasoning": null, "temperature": null, "text": { "format": { "type": "text" } },
            "tool_choice": "auto", "tools": [], "top_p": null, "truncation": "disabled",
            "previous_response_id": null,
        });
        for (key, value) in
            settings.as_object_mut().into_iter().flatten().filter(|it| !body[it.0].is_null())
        {
            *value = body[key].clone();
        }
        settings["store"] = keeper.is_some().into();
        Self { settings: settings.to_string(), origins, keeper, sent_events: 0, sent_tokens: 0 }
    }

    fn response(&self, transcript: &Transcript, status: &str) -> Value {
        let Transcript { id, created, model, summary, .. } = transcript;
        let usage = json!({
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": { "cached_tokens": summary.reuse.tokens, "cache_write_tokens": 0 },
            "output_tokens": summary.generated_tokens,
            "output_tokens_details": { "reasoning_tokens": summary.reasoning_tokens },
            "total_tokens": summary.prompt_tokens + summary.generated_tokens,
        });
        let ended = matches!(status, "completed" | "incomplete");
        let items = (0..transcript.blocks.len())
            .filter(|_| ended)
            .map(|index| self.item(transcript, index));
        let response = json!({
            "id": format!("resp_{id}"), "object": "response", "created_at": created, "model": model,
            "status": status, "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({ "reason": "max_output_tokens" })),
            "output": Vec::from_iter(items), "usage": ended.then_some(usage),
        });
        with(response, self.settings.parse().unwrap_or_default())
    }

    fn item(&self, transcript: &Transcript, index: usize) -> Value {
        let block = &transcript.blocks[index];
        let cut = transcript.was_cut()
            && index + 1 == transcript.blocks.len()
            && !matches!(block, Output::Call(_));
        let item = match block {
            Output::Answer(_) => {
                json!({ "type": "message", "role": "assistant", "content": [part(transcript, block)] })
            }
            Output::Reasoning(_) => {
                json!({ "type": "reasoning", "summary": [], "content": [part(transcript, block)] })
            }
            Output::Call(call) => self.call(call),
        };
        let id = item_id(transcript, index);
        with(item, json!({ "id": id, "status": if cut { "incomplete" } else { "completed" } }))
    }

    fn call(&self, call: &Call) -> Value {
        let unknown = || Origin { name: call.name.clone(), ..Origin::default() };
        let Origin { name, namespace, custom } =
            self.origins.get(&call.name).cloned().unwrap_or_else(unknown);
        // A model may misname a custom tool's only parameter.
        let input =
            call.arguments.get(INPUT).or(call.arguments.values().next()).and_then(Value::as_str);
        let mut item = match custom {
            true => json!({ "type": "custom_tool_call", "input": input.unwrap_or_default() }),
            false => json!({ "type": "function_call", "arguments": openai::arguments(call) }),
        };
        namespace.into_iter().for_each(|namespace| item["namespace"] = namespace.into());
        with(item, json!({ "call_id": openai::call_id(call), "name": name }))
    }

    /// The events of the last block, each with its type.
    fn block_events(&mut self, transcript: &Transcript, update: Update) -> Vec<(String, Value)> {
        let index = transcript.blocks.len() - 1;
        let block = &transcript.blocks[index];
        let place = json!({ "item_id": item_id(transcript, index), "output_index": index, "content_index": 0 });
        let event = |kind: &str, fields| (kind.to_string(), with(place.clone(), fields));
        let text = if let Output::Answer(_) = block { "output_text" } else { "reasoning_text" };
        if let Update::Grew(delta) = update {
            let sent = std::mem::replace(&mut self.sent_tokens, transcript.tokens.len());
            let logprobs = openai::logprobs(transcript, sent);
            return vec![event(
                &format!("{text}.delta"),
                json!({ "delta": delta, "logprobs": logprobs }),
            )];
        }
        let item = self.item(transcript, index);
        let whole =
            |kind: &str, item| (kind.to_string(), json!({ "output_index": index, "item": item }));
        let added = |empty| {
            whole(
                "output_item.added",
                with(with(item.clone(), empty), json!({ "status": "in_progress" })),
            )
        };
        let (call, key) = match item.get("input") {
            Some(_) => ("custom_tool_call_input", "input"),
            None => ("function_call_arguments", "arguments"),
        };
        let part = &item["content"][0];
        match (update, block) {
            (Update::Opened, Output::Call(_)) => {
                vec![
                    added(json!({ key: "" })),
                    event(&format!("{call}.delta"), json!({ "delta": item[key] })),
                ]
            }
            (Update::Opened, _) => vec![
                added(json!({ "content": [] })),
                event("content_part.added", json!({ "part": part })),
            ],
            (_, Output::Call(_)) => vec![
                event(&format!("{call}.done"), json!({ key: item[key], "name": item["name"] })),
                whole("output_item.done", item.clone()),
            ],
            _ => vec![
                event(
                    &format!("{text}.done"),
                    json!({ "text": part["text"], "logprobs": openai::logprobs(transcript, 0) }),
                ),
                event("content_part.done", json!({ "part": part })),
                whole("output_item.done", item.clone()),
            ],
        }
    }
}

impl Reporter for Response {
    /// A stream begins with two events that repeat the settings, each parsed and then written.
    fn echo_bytes(&self) -> u64 {
        let size = crate::json::measure(self.settings.as_bytes()).unwrap_or_default();
        size.times(InputSize { text: 6, structure: 2 })
            + self.keeper.as_ref().map_or(0, Keeper::bytes)
    }

    fn keep(&mut self, transcript: &Transcript) {
        let Some(keeper) = self.keeper.take() else { return };
        let items = transcript.blocks.iter().enumerate().map(|(index, block)| {
            let item = match block {
                Output::Answer(text) => {
                    json!({ "type": "message", "role": "assistant", "content": text })
                }
                Output::Reasoning(text) => json!({ "type": "reasoning", "content": text }),
                Output::Call(call) => self.call(call),
            };
            with(item, json!({ "id": item_id(transcript, index) }))
        });
        keeper.keep(format!("resp_{}", transcript.id), items.collect());
    }

    fn whole(&self, transcript: &Transcript) -> Value {
        self.response(transcript, status(transcript))
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        let state = |kind: &str, response| (kind.to_string(), json!({ "response": response }));
        let running = |kind| state(kind, self.response(transcript, "in_progress"));
        let mut events = Vec::from_iter((self.sent_events == 0).then(|| running("created")));
        match update {
            // Some clients' idle timers count only events, and not comments.
            Update::Begun | Update::Idle => events.push(running("in_progress")),
            Update::Opened | Update::Grew(_) | Update::Closed => {
                events.extend(self.block_events(transcript, update))
            }
            Update::Ended => events.push(state(status(transcript), self.whole(transcript))),
            Update::Failed(refusal) => {
                let code = if refusal.status.is_server_error() {
                    "server_error"
                } else {
                    "invalid_prompt"
                };
                let error = json!({ "error": { "code": code, "message": refusal.message } });
                events.push(state("failed", with(self.response(transcript, "failed"), error)));
            }
        }
        let frames = events.into_iter().map(|(kind, fields)| {
            self.sent_events += 1;
            named(&with(json!({ "type": format!("response.{kind}"), "sequence_number": self.sent_events - 1 }), fields))
        });
        frames.collect()
    }
}

fn status(transcript: &Transcript) -> &'static str {
    if transcript.was_cut() { "incomplete" } else { "completed" }
}

fn item_id(transcript: &Transcript, index: usize) -> String {
    let prefix = match transcript.blocks[index] {
        Output::Answer(_) => "msg",
        Output::Reasoning(_) => "rs",
        Output::Call(_) => "fc",
    };
    format!("{prefix}_{}{index}", transcript.id)
}

fn part(transcript: &Transcript, block: &Output) -> Value {
    match block {
        Output::Answer(text) => {
            let first = if text.is_empty() { transcript.tokens.len() } else { 0 };
            json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": openai::logprobs(transcript, first) })
        }
        Output::Reasoning(text) => json!({ "type": "reasoning_text", "text": text }),
        Output::Call(_) => Value::Null,
    }
}
