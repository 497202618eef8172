//! Anthropic's `/v1/messages`

use axum::http::StatusCode;
use serde_json::{Value, json};
use siskin_chat::{Finish, Prompt, Request, Summary, ToolChoice};
use siskin_text::{Call, Chat, Message, Output};

use super::{Reporter, Transcript, Update, fields, named};
use crate::Served;
use crate::json::Field;
use crate::refusal::{Refusal, Result};

/// Begins a system block that differs in every request, and would spoil the cache.
const BILLING: &str = "x-anthropic-billing-header:";

pub fn read(body: &Field, served: &Served) -> Result<(Request, Box<dyn Reporter>)> {
    body.get("mcp_servers").unsupported(&[json!([])], "Give their tools in `tools`.")?;
    let mut chat =
        Chat { messages: Vec::from_iter(system(body.get("system"))?), ..Chat::default() };
    body.get("messages").items()?.try_for_each(|turn| add_turn(turn, &mut chat.messages))?;
    if let Some(last) =
        chat.messages.pop_if(|last| last.role == "assistant" && last.calls.is_empty())
    {
        chat.opening = last.content;
    }
    for tool in body.get("tools").items()? {
        match tool.get("type").text()? {
            None | Some("custom") => {
                chat.tools.push(fields::tool(&tool, tool.get("input_schema"))?)
            }
            Some(kind) => fields::skip_hosted_tool(kind, served),
        }
    }
    let (choice, output) = (body.get("tool_choice").object()?, body.get("output_config").object()?);
    fields::effort(output.get("effort"), &mut chat)?;
    chat.thinking = match body.get("thinking").object()?.get("type").text()? {
        None => served.thinking.or(Some(false)),
        Some(kind) => Some(kind != "disabled"),
    };
    let chosen = match choice.get("type").text()? {
        None | Some("auto") => Some(ToolChoice::Auto),
        Some("any") => Some(ToolChoice::Required),
        Some("tool") => Some(ToolChoice::Named(choice.get("name").required_text()?.into())),
        Some("none") => None,
        Some(_) => return choice.get("type").refuse("must be auto, any, tool or none."),
    };
    let format = output.get("format").or(body.get("output_format"));
    let request = Request {
        schema: fields::format(format.clone(), format)?,
        tool_choice: fields::choose(&choice, chosen, &mut chat.tools)?,
        parallel_calls: choice.get("disable_parallel_tool_use").flag()? != Some(true),
        ..fields::request(
            body,
            Prompt::Chat(chat),
            body.get("max_tokens"),
            body.get("stop_sequences"),
        )?
    };
    Ok((request, Box::new(Answer)))
}

fn system(field: Field) -> Result<Option<Message>> {
    let mut texts = match field.value.as_str() {
        Some(text) if text.starts_with(BILLING) => {
            Vec::from_iter(text.split_once('\n').map(|it| it.1))
        }
        Some(text) => vec![text],
        None => field.items()?.map(|block| fields::text_part(&block)).collect::<Result<_>>()?,
    };
    texts.retain(|text| !text.starts_with(BILLING) && !text.is_empty());
    Ok((!texts.is_empty()).then(|| Message::new("system", texts.join("\n"))))
}

/// A user's turn holds the tools' results, which templates take as messages of their own.
fn add_turn(turn: Field, messages: &mut Vec<Message>) -> Result<()> {
    let (content, before) = (turn.get("content"), messages.len());
    let mut message = fields::message(turn.get("role"), String::new())?;
    let mut texts = Vec::from_iter(content.value.as_str());
    for block in if texts.is_empty() { Vec::from_iter(content.items()?) } else { Vec::new() } {
        match block.get("type").text()? {
            Some("thinking") => message.reasoning += block.get("thinking").required_text()?,
            Some("redacted_thinking") => {}
            Some("tool_use") => message.calls.push(Call {
                id: block.get("id").required_text()?.into(),
                name: block.get("name").required_text()?.into(),
                arguments: block
                    .get("input")
                    .object()?
                    .value
                    .as_object()
                    .cloned()
                    .unwrap_or_default(),
            }),
            Some("tool_result") => {
                let error =
                    if block.get("is_error").flag()? == Some(true) { "Error: " } else { "" };
                let result = Message::new(
                    "tool",
                    error.to_string() + &fields::content(&block.get("content"))?,
                );
                messages.push(Message {
                    call_id: block.get("tool_use_id").required_text()?.into(),
                    ..result
                });
            }
            _ => texts.push(fields::text_part(&block)?),
        }
    }
    if !texts.is_empty() || messages.len() == before {
        messages.push(Message { content: texts.join("\n"), ..message });
    }
    Ok(())
}

pub fn error(refusal: &Refusal) -> Value {
    let kind = match refusal.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    json!({ "type": "error", "error": { "type": kind, "message": refusal.message } })
}

struct Answer;

fn block(output: &Output) -> Value {
    match output {
        Output::Answer(text) => json!({ "type": "text", "text": text }),
        Output::Reasoning(text) => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Output::Call(Call { id, name, arguments }) => {
            json!({ "type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": arguments })
        }
    }
}

/// Here the input does not count what was cached.
fn usage(summary: &Summary) -> Value {
    json!({
        "input_tokens": summary.prompt_tokens - summary.reuse.tokens,
        "cache_read_input_tokens": summary.reuse.tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": summary.generated_tokens,
    })
}

/// The reason, and the stop sequence.
fn stop(finish: &Finish) -> (Option<&str>, Option<&str>) {
    match finish {
        Finish::EndOfTurn => (Some("end_turn"), None),
        Finish::Calls => (Some("tool_use"), None),
        Finish::StopString(stop) => (Some("stop_sequence"), Some(stop)),
        Finish::MaxTokens => (Some("max_tokens"), None),
        Finish::ContextFull => (Some("model_context_window_exceeded"), None),
        Finish::Abandoned | Finish::Failed(_) | Finish::Unenforceable(_) => (None, None),
    }
}

impl Reporter for Answer {
    fn whole(&self, Transcript { id, model, blocks, summary, .. }: &Transcript) -> Value {
        let (reason, sequence) = stop(&summary.finish);
        json!({
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model,
            "content": Vec::from_iter(blocks.iter().map(block)),
            "stop_reason": reason, "stop_sequence": sequence, "usage": usage(summary),
        })
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        let index = transcript.blocks.len().saturating_sub(1);
        let start = |block| json!({ "type": "content_block_start", "index": index, "content_block": block });
        let delta =
            |delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        let events = match (update, transcript.blocks.last()) {
            (Update::Idle, _) => vec![json!({ "type": "ping" })],
            (Update::Begun, _) => {
                vec![json!({ "type": "message_start", "message": self.whole(transcript) })]
            }
            (Update::Opened, Some(call @ Output::Call(_))) => {
                let mut block = block(call);
                let input = std::mem::replace(&mut block["input"], json!({})).to_string();
                vec![
                    start(block),
                    delta(json!({ "type": "input_json_delta", "partial_json": input })),
                ]
            }
            (Update::Opened, text) => Vec::from_iter(text.map(block).map(start)),
            (Update::Grew(text), Some(Output::Reasoning(_))) => {
                vec![delta(json!({ "type": "thinking_delta", "thinking": text }))]
            }
            (Update::Grew(text), _) => vec![delta(json!({ "type": "text_delta", "text": text }))],
            (Update::Closed, _) => vec![json!({ "type": "content_block_stop", "index": index })],
            (Update::Ended, _) => {
                let (reason, sequence) = stop(&transcript.summary.finish);
                let delta = json!({ "stop_reason": reason, "stop_sequence": sequence });
                let usage = usage(&transcript.summary);
                vec![
                    json!({ "type": "message_delta", "delta": delta, "usage": usage }),
                    json!({ "type": "message_stop" }),
                ]
            }
            (Update::Failed(refusal), _) => vec![error(refusal)],
        };
        events.iter().map(named).collect()
    }
}
