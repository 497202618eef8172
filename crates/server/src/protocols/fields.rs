//! The fields that several protocols spell alike.

use serde_json::{Value, json};
use siskin_chat::{Prompt, Request, Sampling, ToolChoice};
use siskin_text::{Chat, Message, Tool};

use crate::Served;
use crate::json::Field;
use crate::refusal::Result;

pub const MAX_LOGPROBS: usize = 20;
const MAX_SCHEMA_BYTES: usize = 128 << 10;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A request with the sampling fields, which every protocol takes whether it defines them or not.
pub fn request(body: &Field, prompt: Prompt, max_tokens: Field, stop: Field) -> Result<Request> {
    let seed = |value: &Value| value.as_u64().or(value.as_i64().map(i64::cast_unsigned));
    let top_k = body.get("top_k");
    let sampling = Sampling {
        temperature: body.get("temperature").number(0.0..=100.0)?,
        // Other servers take -1 for all.
        top_k: if top_k.value == -1 { Some(0) } else { top_k.count(u32::MAX as usize)? },
        top_p: body.get("top_p").number(0.0..=1.0)?,
        min_p: body.get("min_p").number(0.0..=1.0)?,
        repeat_penalty: body
            .get("repeat_penalty")
            .or(body.get("repetition_penalty"))
            .number(0.01..=100.0)?,
        presence_penalty: body.get("presence_penalty").number(-2.0..=2.0)?.unwrap_or(0.0),
        frequency_penalty: body.get("frequency_penalty").number(-2.0..=2.0)?.unwrap_or(0.0),
        biases: biases(body.get("logit_bias").object()?)?,
        seed: body.get("seed").read(seed, "a whole number")?,
    };
    let max_tokens =
        if max_tokens.value == -1 { None } else { max_tokens.count(u32::MAX as usize)? };
    Ok(Request { sampling, max_tokens, stop: stops(stop)?, ..Request::new(prompt) })
}

fn biases(field: Field) -> Result<Vec<(u32, f32)>> {
    let bias = |key: &String| match key.parse() {
        Ok(token) => Ok((token, field.get(key).number(-100.0..=100.0)?.unwrap_or(0.0))),
        Err(_) => field.refuse("must have token ids for its keys."),
    };
    field.value.as_object().into_iter().flat_map(|biases| biases.keys()).map(bias).collect()
}

fn stops(field: Field) -> Result<Vec<String>> {
    let stops = match field.value.as_str() {
        Some(stop) => vec![stop.into()],
        None => field
            .items()?
            .map(|stop| stop.required_text().map(String::from))
            .collect::<Result<_>>()?,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop: &String| stop.len() > MAX_STOP_BYTES) {
        return field.refuse(format_args!(
            "can have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes at most."
        ));
    }
    Ok(stops)
}

/// A string, or a list of parts that are all text.
pub fn content(field: &Field) -> Result<String> {
    match field.value.as_str() {
        Some(text) => Ok(text.into()),
        None => Ok(field.items()?.map(|it| text_part(&it)).collect::<Result<Vec<_>>>()?.join("\n")),
    }
}

pub fn text_part<'a>(part: &Field<'a>) -> Result<&'a str> {
    if let Some(text) = part.value.as_str() {
        return Ok(text);
    }
    match part.get("type").required_text()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            part.get("text").required_text()
        }
        "refusal" => part.get("refusal").required_text(),
        other => part.refuse(format_args!(
            "is of type `{other:.40}`, and Siskin reads only text. Leave it out."
        )),
    }
}

pub fn message(role: Field, content: String) -> Result<Message> {
    match role.required_text()? {
        name @ ("system" | "developer" | "user" | "assistant" | "tool") => {
            Ok(Message::new(name, content))
        }
        _ => role.refuse("must be system, developer, user, assistant or tool."),
    }
}

pub fn schema(field: &Field) -> Result<Value> {
    if !(field.value.is_object() || field.value.is_boolean()) {
        return field.refuse("must be a JSON Schema.");
    } else if field.value.to_string().len() > MAX_SCHEMA_BYTES {
        return field.refuse("is larger than 128 KiB. Simplify it.");
    }
    Ok(field.value.clone())
}

/// What an answer must be. `definition` has the `schema`, if the format's type takes one.
pub fn format(field: Field, definition: Field) -> Result<Option<Value>> {
    match field.clone().object()?.get("type").text()? {
        None if field.is_absent() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({ "type": "object" }))),
        Some("json_schema") => schema(&definition.get("schema")).map(Some),
        _ => field.get("type").refuse("must be text, json_object or json_schema."),
    }
}

/// `field` has the `name` and the `description`.
pub fn tool(field: &Field, parameters: Field) -> Result<Tool> {
    let name = field.get("name").required_text()?;
    if !(1..=128).contains(&name.len())
        || !name.chars().all(|it| it.is_alphanumeric() || "_-.:/".contains(it))
    {
        return field.get("name").refuse("must be 1 to 128 letters, digits or any of _-.:/.");
    }
    let parameters = if parameters.is_absent() { Value::Null } else { schema(&parameters)? };
    let none = || json!({ "type": "object", "properties": {} });
    Ok(Tool {
        name: name.into(),
        description: field.get("description").text()?.unwrap_or_default().into(),
        parameters: Some(parameters).filter(Value::is_object).unwrap_or_else(none),
    })
}

pub fn skip_hosted_tool(kind: &str, served: &Served) {
    (served.log)(&format!(
        "warning: skipped a tool of type {:?}, which only its provider can run",
        format!("{kind:.40}")
    ));
}

/// Checks a choice against the tools. No choice at all takes the tools away.
pub fn choose(
    field: &Field,
    choice: Option<ToolChoice>,
    tools: &mut Vec<Tool>,
) -> Result<ToolChoice> {
    match choice {
        None => {
            tools.clear();
            Ok(ToolChoice::Auto)
        }
        Some(ToolChoice::Required) if tools.is_empty() => {
            field.refuse("requires a call, but there is no function in `tools`.")
        }
        Some(ToolChoice::Named(name)) if tools.iter().all(|tool| tool.name != name) => {
            field.refuse("names a function that is not in `tools`.")
        }
        Some(choice) => Ok(choice),
    }
}

/// Sets how hard a model thinks, and so whether it does.
pub fn effort(field: Field, chat: &mut Chat) -> Result<()> {
    let Some(name) = field.text()? else { return Ok(()) };
    chat.effort = match name {
        "none" => None,
        "minimal" | "low" => Some("low"),
        "medium" => Some("medium"),
        "high" | "xhigh" | "max" => Some("high"),
        _ => return field.refuse("must be none, minimal, low, medium, high, xhigh or max."),
    };
    chat.thinking = Some(chat.effort.is_some());
    Ok(())
}
