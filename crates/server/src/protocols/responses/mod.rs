//! `/v1/responses`, without state: every request brings its whole conversation.

mod report;

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use siskin_chat::{Prompt, Request};
use siskin_text::{Call, Chat, Message, Tool, parse_arguments};

use self::report::Response;
use super::fields::{self, MAX_LOGPROBS};
use super::{Reporter, openai};
use crate::Served;
use crate::json::Field;
use crate::refusal::Result;

/// The one parameter that a custom tool has for the model.
const INPUT: &str = "input";

/// How the client knows a tool, which the model sees as a plain function.
#[derive(Clone, Default)]
struct Origin {
    name: String,
    namespace: Option<String>,
    custom: bool,
}

pub fn read(body: &Field, served: &Served) -> Result<(Request, Box<dyn Reporter>)> {
    for stored in ["previous_response_id", "conversation", "prompt"] {
        body.get(stored)
            .unsupported(&[], "Nothing is stored, so send the whole conversation as `input`.")?;
    }
    body.get("background").unsupported(&[false.into()], "Use `siskin batch`.")?;
    body.get("truncation").unsupported(&["disabled".into()], "Shorten the input yourself.")?;

    let (mut chat, mut origins) = (Chat::default(), HashMap::new());
    chat.messages.extend(body.get("instructions").text()?.map(|text| Message::new("system", text)));
    match body.get("input") {
        Field { value: Value::String(text), .. } => chat.messages.push(Message::new("user", text)),
        input => input.items()?.try_for_each(|item| add_item(item, &mut chat.messages))?,
    }
    for field in body.get("tools").items()? {
        let (namespace, members) = match field.get("type").required_text()? {
            "namespace" => (
                Some(field.get("name").required_text()?),
                Vec::from_iter(field.get("tools").items()?),
            ),
            _ => (None, vec![field]),
        };
        for member in members {
            let Some((tool, custom)) = tool(&member, served)? else { continue };
            let name = flat_name(namespace, &tool.name);
            origins.insert(
                name.clone(),
                Origin { name: tool.name.clone(), namespace: namespace.map(String::from), custom },
            );
            chat.tools.push(Tool { name, ..tool });
        }
    }
    fields::effort(body.get("reasoning").object()?.get("effort"), &mut chat)?;
    let tool_choice = openai::tool_choice(&body.get("tool_choice"), &mut chat.tools, called_name)?;

    let format = body.get("text").object()?.get("format");
    let alternatives = body.get("top_logprobs").count(MAX_LOGPROBS)?;
    let logprobs =
        body.get("include").items()?.any(|it| it.value == "message.output_text.logprobs");
    let request = Request {
        schema: fields::format(format.clone(), format)?,
        tool_choice,
        parallel_calls: body.get("parallel_tool_calls").flag()?.unwrap_or(true),
        logprobs: alternatives.filter(|&count| count > 0).or(logprobs.then_some(0)),
        ..fields::request(
            body,
            Prompt::Chat(chat),
            body.get("max_output_tokens"),
            body.get("stop"),
        )?
    };
    Ok((request, Box::new(Response::new(body.value, origins))))
}

/// With whether it is a custom one.
fn tool(field: &Field, served: &Served) -> Result<Option<(Tool, bool)>> {
    match field.get("type").required_text()? {
        "function" => Ok(Some((fields::tool(field, field.get("parameters"))?, false))),
        "custom" => {
            let grammar = field.get("format").get("definition").text()?;
            let description =
                grammar.map_or("Plain text.".into(), |it| format!("Text in this grammar:\n{it}"));
            let properties = json!({ INPUT: { "type": "string", "description": description } });
            let parameters =
                json!({ "type": "object", "properties": properties, "required": [INPUT] });
            Ok(Some((Tool { parameters, ..fields::tool(field, field.get("parameters"))? }, true)))
        }
        hosted => {
            fields::skip_hosted_tool(hosted, served);
            Ok(None)
        }
    }
}

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

fn called_name(field: &Field) -> Result<String> {
    Ok(flat_name(field.get("namespace").text()?, field.get("name").required_text()?))
}

fn add_item(item: Field, messages: &mut Vec<Message>) -> Result<()> {
    let call = |arguments| {
        Result::<_>::Ok(Call {
            id: item.get("call_id").required_text()?.into(),
            name: called_name(&item)?,
            arguments,
        })
    };
    match item.get("type").text()?.unwrap_or("message") {
        "message" => {
            match fields::message(item.get("role"), fields::content(&item.get("content"))?)? {
                Message { role, content, .. } if role == "assistant" => {
                    assistant(messages, |it| it.content.is_empty()).content = content;
                }
                message => messages.push(message),
            }
        }
        "reasoning" => {
            let text = Some(fields::content(&item.get("content"))?).filter(|text| !text.is_empty());
            assistant(messages, |_| false).reasoning =
                text.map_or_else(|| fields::content(&item.get("summary")), Ok)?;
        }
        "function_call" => {
            let arguments = parse_arguments(item.get("arguments").required_text()?);
            assistant(messages, |_| true).calls.push(call(arguments)?);
        }
        "custom_tool_call" => {
            let arguments =
                Map::from_iter([(INPUT.into(), item.get(INPUT).required_text()?.into())]);
            assistant(messages, |_| true).calls.push(call(arguments)?);
        }
        "function_call_output" | "custom_tool_call_output" => messages.push(Message {
            call_id: item.get("call_id").required_text()?.into(),
            ..Message::new("tool", fields::content(&item.get("output"))?)
        }),
        "web_search_call" => {}
        other => {
            return item.refuse(format_args!(
                "is of type `{other:.40}`, which is not supported. Leave it out."
            ));
        }
    }
    Ok(())
}

/// One turn comes as several items. Returns the assistant's last message if the item `continues`
/// it, and else a new one.
fn assistant(messages: &mut Vec<Message>, continues: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == "assistant" && continues(last)) {
        messages.push(Message::new("assistant", ""));
    }
    messages.last_mut().expect("there is a message")
}
