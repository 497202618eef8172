//! `/v1/chat/completions`

use serde::Deserialize;
use serde_json::{Value, json};
use siskin_runtime::{Prompt, Request};
use siskin_text::{Call, Chat, Message, Output};

use super::fields::content::{Content, Role, present};
use super::fields::tools::Function;
use super::fields::values::{Alternatives, kind_of};
use super::openai::{self, Arguments, Choice, Envelope, StreamOptions};
use super::{Reporter, Transcript, Update};
use crate::images::Images;
use crate::json;
use crate::refusal::{Refusal, Result};

#[derive(Deserialize)]
struct Body {
    messages: Vec<Turn>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<Choice>,
    parallel_tool_calls: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<Alternatives>,
    stream_options: Option<StreamOptions>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
}

pub fn read(body: &Value, images: &Images) -> Result<(Request, Box<dyn Reporter>)> {
    let body: Body = json::read(body)?;
    let (mut chat, count) = (Chat::default(), body.messages.len());
    for (index, Turn { message, content }) in body.messages.into_iter().enumerate() {
        if index + 1 == count && message.role == "user" {
            content.refuse_in_question(&format!("messages[{index}]"), &chat.messages, images)?;
        }
        chat.messages.push(content.fill(message, images)?);
    }
    if body.continue_final_message == Some(true) {
        chat.opening =
            chat.messages.pop_if(|last| last.role == "assistant" && last.calls.is_empty());
        if chat.opening.is_none() {
            let problem = "needs a last message of the assistant, with no calls.";
            return Err(Refusal::invalid("continue_final_message", problem));
        }
    } else {
        chat.omits_generation_prompt = body.add_generation_prompt == Some(false);
    }
    chat.tools = body.tools.into_iter().flatten().map(Into::into).collect();

    let alternatives = body.top_logprobs.map_or(0, |count| count.0);
    let request = Request {
        tool_choice: openai::tool_choice(body.tool_choice, &mut chat.tools)?,
        parallel_calls: body.parallel_tool_calls.unwrap_or(true),
        logprobs: body.logprobs.unwrap_or(alternatives > 0).then_some(alternatives),
        ..Request::new(Prompt::Chat(chat))
    };
    let names = ["chatcmpl", "chat.completion", "chat.completion.chunk"];
    Ok((request, Box::new(Completion { envelope: Envelope::new(body.stream_options, names) })))
}

/// A message, whose content is still in parts.
#[derive(Deserialize)]
#[serde(try_from = "TurnFields")]
struct Turn {
    message: Message,
    content: Content,
}

#[derive(Deserialize)]
struct TurnFields {
    role: Role,
    name: Option<String>,
    #[serde(default, deserialize_with = "present")]
    content: Option<Content>,
    refusal: Option<Content>,
    reasoning_content: Option<String>,
    /// Some servers have an object here, which holds no text.
    reasoning: Option<Value>,
    tool_calls: Option<Vec<ToolCall>>,
    tool_call_id: Option<String>,
    function_call: Option<Value>,
}

#[derive(Deserialize)]
pub struct ToolCall {
    id: Option<String>,
    function: Called,
}

#[derive(Deserialize)]
struct Called {
    name: String,
    arguments: Arguments,
}

impl From<ToolCall> for Call {
    fn from(ToolCall { id, function }: ToolCall) -> Self {
        let arguments = openai::read_arguments(function.arguments);
        Self { id: id.unwrap_or_default(), name: function.name, arguments }
    }
}

impl TryFrom<TurnFields> for Turn {
    type Error = Refusal;

    fn try_from(fields: TurnFields) -> Result<Self> {
        if fields.function_call.is_some() {
            return Err(Refusal::invalid("function_call", "is not supported. Use `tool_calls`."));
        }
        let reasoning = fields.reasoning.as_ref().and_then(Value::as_str).map(String::from);
        let message = Message {
            name: fields.name.unwrap_or_default(),
            reasoning: fields.reasoning_content.or(reasoning).unwrap_or_default(),
            calls: fields.tool_calls.into_iter().flatten().map(Call::from).collect(),
            call_id: fields.tool_call_id.unwrap_or_default(),
            ..fields.role.says("")
        };
        let is_empty = message.calls.is_empty() && message.reasoning.is_empty();
        if is_empty && fields.content.is_none() && fields.refusal.is_none() {
            return Err(Refusal::missing("content"));
        }
        let parts = fields.content.into_iter().chain(fields.refusal).flat_map(|it| it.0);
        Ok(Self { message, content: Content(parts.collect()) })
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Tool(Function);

impl From<Tool> for siskin_text::Tool {
    fn from(tool: Tool) -> Self {
        tool.0.into()
    }
}

impl TryFrom<Value> for Tool {
    type Error = Refusal;

    fn try_from(tool: Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            function: Function,
        }
        match kind_of(&tool)? {
            None | Some("function") => Ok(Self(json::read::<Fields>(&tool)?.function)),
            Some(_) => Err(Refusal::invalid("type", "is not supported. Only functions are.")),
        }
    }
}

struct Completion {
    envelope: Envelope,
}

fn logprobs(transcript: &Transcript, first: usize) -> Option<Value> {
    let logprobs = || json!({ "content": openai::logprobs(transcript, first), "refusal": null });
    transcript.has_logprobs.then(logprobs)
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
        json!({ "message": message, "logprobs": logprobs(transcript, 0) })
    }

    fn body(&self, transcripts: &[Transcript]) -> Value {
        self.envelope.body(transcripts, |it| self.whole(it))
    }

    fn trailer(&self, transcripts: &[Transcript]) -> String {
        self.envelope.trailer(transcripts)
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
        let first = self.envelope.cursors.advance(transcript);
        let choice = json!({ "delta": delta, "logprobs": logprobs(transcript, first) });
        self.envelope.stream(transcript, update, Some(choice))
    }
}
