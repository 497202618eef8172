//! From a conversation to a prompt: puts it in the form that this model's template expects.

use serde_json::{Map, Value, json};
use siskin_model::Reasoning;
use xxhash_rust::xxh3::xxh3_64;

use crate::calls::types;
use crate::{Call, Chat, Dialect, Error, Message, Result, Text, Tool, python};

impl Text {
    /// The text for [`Tokenizer::encode_shielded`](crate::Tokenizer::encode_shielded). Only the
    /// template makes control tokens: one that is spelled out in a message or a tool stays text.
    pub fn render(&self, mut chat: Chat) -> Result<String> {
        let (template, dialect) =
            (self.template.as_ref().ok_or(Error::NoTemplate)?, self.dialect());
        if dialect.is_none() && !chat.tools.is_empty() {
            return Err(Error::NoTools);
        }
        gather_instructions(&mut chat.messages);
        if matches!(dialect, Some(Dialect::Harmony | Dialect::Llama)) {
            chat.messages = one_call_at_a_time(chat.messages);
        }
        if !chat.opening.is_empty() {
            chat.thinking = Some(false);
        }
        // Many templates fail on a schema or an order of turns that the APIs allow.
        let render = |chat: &Chat| template.render(self.context(chat, dialect));
        let mut prompt = render(&chat).or_else(|error| {
            chat.messages.dedup_by(|later, earlier| join(earlier, later));
            render(&chat).or_else(|_| {
                chat.tools.iter_mut().for_each(simplify);
                render(&chat).map_err(|_| error)
            })
        })?;
        // This template has no switch, so the answer's channel is opened for it.
        let answers_now =
            chat.thinking == Some(false) && chat.tools.is_empty() || !chat.opening.is_empty();
        if self.reasoning == Reasoning::Harmony
            && prompt.ends_with("<|start|>assistant")
            && answers_now
        {
            prompt += "<|channel|>final<|message|>";
        }
        Ok(prompt + &self.tokenizer.shield(&chat.opening))
    }

    fn context(&self, chat: &Chat, dialect: Option<Dialect>) -> Value {
        let messages = chat.messages.iter().map(|message| self.message(message, dialect));
        let mut context = json!({ "messages": Vec::from_iter(messages) });
        let declare = |Tool { name, description, parameters }: &Tool| {
            let function =
                json!({ "name": name, "description": description, "parameters": parameters });
            json!({ "type": "function", "function": self.shielded(function) })
        };
        if !chat.tools.is_empty() {
            context["tools"] = chat.tools.iter().map(declare).collect();
        }
        if let Some(thinking) = chat.thinking {
            context["enable_thinking"] = thinking.into();
        }
        if let Some(effort) = if chat.thinking == Some(false) { Some("low") } else { chat.effort } {
            context["reasoning_effort"] = effort.into();
        }
        context
    }

    fn message(&self, message: &Message, dialect: Option<Dialect>) -> Value {
        let Message { role, content, reasoning, calls, call_id } = message;
        let mut content = self.tokenizer.shield(content);
        let mut json = json!({ "role": self.tokenizer.shield(role), "content": content });
        let function =
            |call: &Call| self.shielded(json!({ "name": call.name, "arguments": call.arguments }));
        // Mistral's templates insist on nine letters or digits.
        let id = |id: &str| format!("{:09x}", xxh3_64(id.as_bytes()) >> 28);
        match dialect {
            _ if calls.is_empty() => {}
            // These templates ignore calls, so they are written as the model would have.
            Some(Dialect::Granite) | None => {
                content += if dialect.is_some() { "<|tool_call|>" } else { "" };
                content += &python::dumps(&Vec::from_iter(calls.iter().map(function)), None)
                    .expect("it is JSON");
                json["content"] = content.into();
            }
            Some(_) => {
                let call = |call: &Call| json!({ "id": id(&call.id), "type": "function", "function": function(call) });
                json["tool_calls"] = calls.iter().map(call).collect();
            }
        }
        if role == "tool" {
            json["tool_call_id"] = id(call_id).into();
        }
        match dialect {
            _ if reasoning.is_empty() => {}
            // It takes a call's reasoning or its text, and refuses both.
            Some(Dialect::Harmony) if !calls.is_empty() && !message.content.is_empty() => {
                json["content"] =
                    self.tokenizer.shield(&format!("{reasoning}\n\n{}", message.content)).into();
            }
            Some(Dialect::Harmony) => json["thinking"] = self.tokenizer.shield(reasoning).into(),
            _ => json["reasoning_content"] = self.tokenizer.shield(reasoning).into(),
        }
        json
    }

    fn shielded(&self, value: Value) -> Value {
        let shield = |text: &str| self.tokenizer.shield(text);
        match value {
            Value::String(text) => shield(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.shielded(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, it)| (shield(&key), self.shielded(it))).collect()
            }
            other => other,
        }
    }
}

/// Leaves one system message, at the start. A later one becomes the user's, since templates refuse
/// or drop it, and moving it forward would change the prompt's start.
fn gather_instructions(messages: &mut Vec<Message>) {
    let is_system = |message: &Message| matches!(&*message.role, "system" | "developer");
    let leading = messages.iter().take_while(|message| is_system(message)).count();
    messages[leading..]
        .iter_mut()
        .filter(|it| is_system(it))
        .for_each(|it| it.role = "user".into());
    if leading > 0 {
        let texts = Vec::from_iter(messages.drain(..leading).map(|message| message.content));
        messages.insert(0, Message::new("system", texts.join("\n\n")));
    }
}

/// Follows each of a message's calls with its result.
fn one_call_at_a_time(messages: Vec<Message>) -> Vec<Message> {
    let (mut rest, mut ordered) = (messages.into_iter().peekable(), Vec::new());
    while let Some(mut message) = rest.next() {
        if message.calls.len() < 2 {
            ordered.push(message);
            continue;
        }
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| rest.next_if(|it| it.role == "tool")));
        for call in std::mem::take(&mut message.calls) {
            let result = results.iter().position(|result| result.call_id == call.id);
            let first = std::mem::replace(&mut message, Message::new("assistant", ""));
            ordered.push(Message { calls: vec![call], ..first });
            ordered.extend(result.map(|at| results.remove(at)));
        }
        ordered.extend(results);
    }
    ordered
}

/// Adds a message to the one before, if they are of one role.
fn join(earlier: &mut Message, later: &mut Message) -> bool {
    let joins = earlier.role == later.role && later.role != "tool" && earlier.calls.is_empty();
    if joins {
        earlier.content = format!("{}\n\n{}", earlier.content, later.content);
        earlier.calls.append(&mut later.calls);
    }
    joins
}

/// Leaves each parameter one type, and moves the rest of its schema into its description.
fn simplify(tool: &mut Tool) {
    let simple = |(name, schema): (&String, &Value)| {
        let kind = types(schema).first().copied().unwrap_or("string");
        let mut simple = json!({ "type": kind, "description": format!("JSON Schema: {schema}") });
        if kind == "object" {
            simple["properties"] = json!({});
        }
        (name.clone(), simple)
    };
    let properties =
        Map::from_iter(tool.parameters["properties"].as_object().into_iter().flatten().map(simple));
    let required =
        tool.parameters["required"].as_array().into_iter().flatten().filter(|it| it.is_string());
    tool.parameters =
        json!({ "type": "object", "properties": properties, "required": Vec::from_iter(required) });
}
