//! `/v1/chat/completions`

use serde_json::{Value, json};
use siskin_chat::{Prompt, Request};
use siskin_text::{Call, Chat, Message, Output, Tool, parse_arguments};

use super::fields::{self, MAX_LOGPROBS};
use super::openai::{self, Envelope};
use super::{Reporter, Transcript, Update};
use crate::json::Field;
use crate::refusal::Result;

pub fn read(body: &Field) -> Result<(Request, Box<dyn Reporter>)> {
    let envelope = Envelope::new(body, ["chatcmpl", "chat.completion", "chat.completion.chunk"])?;
    body.get("modalities").unsupported(&[json!(["text"])], "Siskin writes only text.")?;
    body.get("audio").unsupported(&[], "Siskin writes only text.")?;
    body.get("web_search_options").unsupported(&[], "Give the model a function that searches.")?;
    body.get("functions").unsupported(&[json!([])], "Use `tools`.")?;
    body.get("function_call").unsupported(&["none".into()], "Use `tool_choice`.")?;

    let mut chat = Chat {
        messages: body.get("messages").items()?.map(message).collect::<Result<_>>()?,
        tools: body.get("tools").items()?.map(tool).collect::<Result<_>>()?,
        ..Chat::default()
    };
    fields::effort(
        body.get("reasoning_effort").or(body.get("reasoning").get("effort")),
        &mut chat,
    )?;
    chat.thinking =
        body.get("chat_template_kwargs").get("enable_thinking").flag()?.or(chat.thinking);
    let name = |choice: &Field| Ok(choice.get("function").get("name").required_text()?.into());
    let tool_choice = openai::tool_choice(&body.get("tool_choice"), &mut chat.tools, name)?;

    let (format, max_tokens) =
        (body.get("response_format"), body.get("max_completion_tokens").or(body.get("max_tokens")));
    let alternatives = body.get("top_logprobs").count(MAX_LOGPROBS)?;
    let logprobs = body.get("logprobs").flag()?.unwrap_or(alternatives > Some(0));
    let request = Request {
        schema: fields::format(format.clone(), format.get("json_schema"))?,
        tool_choice,
        parallel_calls: body.get("parallel_tool_calls").flag()?.unwrap_or(true),
        logprobs: logprobs.then_some(alternatives.unwrap_or(0)),
        ..fields::request(body, Prompt::Chat(chat), max_tokens, body.get("stop"))?
    };
    Ok((request, Box::new(Completion { envelope, logprobs })))
}

fn message(field: Field) -> Result<Message> {
    let call = |call: Field| {
        let (function, id) = (call.get("function"), call.get("id").text()?.unwrap_or_default());
        let arguments = match function.get("arguments").value {
            Value::Object(arguments) => arguments.clone(),
            _ => parse_arguments(function.get("arguments").text()?.unwrap_or_default()),
        };
        Ok(Call { id: id.into(), name: function.get("name").required_text()?.into(), arguments })
    };
    Ok(Message {
        reasoning: field
            .get("reasoning_content")
            .or(field.get("reasoning"))
            .value
            .as_str()
            .unwrap_or_default()
            .into(),
        calls: field.get("tool_calls").items()?.map(call).collect::<Result<_>>()?,
        call_id: field.get("tool_call_id").text()?.unwrap_or_default().into(),
        ..fields::message(field.get("role"), fields::content(&field.get("content"))?)?
    })
}

fn tool(field: Field) -> Result<Tool> {
    field.get("type").unsupported(&["function".into()], "Only functions are.")?;
    fields::tool(&field.get("function"), field.get("function").get("parameters"))
}

struct Completion {
    envelope: Envelope,
    logprobs: bool,
}

impl Completion {
    fn logprobs(&self, transcript: &Transcript) -> Option<Value> {
        let tokens = &transcript.tokens[self.envelope.sent_tokens..];
        self.logprobs.then(|| json!({ "content": openai::logprobs(tokens), "refusal": null }))
    }
}

fn tool_call(call: &Call) -> Value {
    let function = json!({ "name": call.name, "arguments": openai::arguments(call) });
    json!({ "id": openai::call_id(call), "type": "function", "function": function })
}

impl Reporter for Completion {
    fn whole(&self, transcript: &Transcript) -> Value {
        let ([answer, reasoning], calls) =
            (transcript.texts(), Vec::from_iter(transcript.calls().map(tool_call)));
        let content = Some(answer).filter(|answer| !answer.is_empty() || calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        self.envelope
            .whole(transcript, json!({ "message": message, "logprobs": self.logprobs(transcript) }))
    }

    fn stream(&mut self, transcript: &Transcript, update: Update) -> String {
        let delta = match (update, transcript.blocks.last()) {
            (Update::Begun, _) => json!({ "role": "assistant", "content": "" }),
            (Update::Grew(text), Some(Output::Reasoning(_))) => {
                json!({ "reasoning_content": text })
            }
            (Update::Grew(text), _) => json!({ "content": text }),
            (Update::Closed, Some(Output::Call(call))) => {
                let mut call = tool_call(call);
                call["index"] = (transcript.calls().count() - 1).into();
                json!({ "tool_calls": [call] })
            }
            (Update::Ended, _) => json!({}),
            _ => return self.envelope.stream(transcript, update, None),
        };
        let choice = json!({ "delta": delta, "logprobs": self.logprobs(transcript) });
        self.envelope.sent_tokens = transcript.tokens.len();
        self.envelope.stream(transcript, update, Some(choice))
    }
}
