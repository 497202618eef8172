//! From a conversation to a prompt: renders it, and mends what the template gets wrong.

use serde_json::{Value, json};
use siskin_image::Image;
use siskin_model::Reasoning;

use crate::images::{self, Tags};
use crate::needs::{Needs, Parts};
use crate::schema::{self, Inliner};
use crate::template::JSON_NULL;
use crate::{Call, Chat, Dialect, Error, Message, Result, Template, Text, Tool, history, python};

/// How the reply is to begin.
pub struct Opening {
    pub reasoning: String,
    /// Absent if the reasoning is to go on.
    pub answer: Option<String>,
}

impl Text {
    /// The text for [`Tokenizer::encode_escaped`](crate::Tokenizer::encode_escaped). Only the
    /// template makes control tokens: one that is spelled out in a message or a tool stays text.
    /// Images are left out.
    pub fn render(&self, chat: Chat) -> Result<String> {
        Ok(self.render_with_images(chat, &|_| String::new())?.0)
    }

    /// The same with `spell(image)`, whose control tokens count as such, in place of the template's
    /// marker for each image. Also returns the images in the prompt's order.
    pub fn render_with_images(
        &self,
        mut chat: Chat,
        spell: &dyn Fn(&Image) -> String,
    ) -> Result<(String, Vec<Image>)> {
        let template = self.template.as_ref().ok_or(Error::NoTemplate)?;
        let (dialect, needs) = (template.dialect, &template.needs);
        if dialect.is_none() && !chat.tools.is_empty() {
            return Err(Error::NoTools);
        }
        let tags = Tags::take(&mut chat);
        let opening = self.opening(&chat);
        if let Some(opening) = &opening {
            chat.thinking = Some(opening.answer.is_none() || !opening.reasoning.is_empty());
        }
        for message in chat.messages.iter_mut().filter(|it| it.role == "assistant") {
            history::split_reasoning(message, self.reasoning);
        }
        history::instruct(&mut chat.messages, &chat.instructions);
        chat.messages = history::adapt(chat.messages, needs, !chat.tools.is_empty());
        if let Some(dialect) = dialect.filter(|_| needs.flat_schemas) {
            let mut inliner = Inliner::new();
            chat.tools.iter_mut().for_each(|tool| schema::flatten(tool, dialect, &mut inliner));
        }
        let preambles = match dialect.filter(|_| needs.text_apart_from_calls) {
            Some(dialect) => Preambles::take(&mut chat.messages, dialect),
            None => Preambles::default(),
        };

        let mut prompt = preambles.insert(self.fill(template, &chat, &tags)?, self);
        if dialect == Some(Dialect::Gemma) {
            prompt = mend_gemma(&prompt, &chat, &tags);
        }
        if !chat.omits_generation_prompt {
            self.begin_reply(&mut prompt, &chat, opening, needs);
        }
        let start = self.markers[0].as_ref().filter(|_| self.starts_chats);
        if let Some(start) = start.filter(|start| !prompt.trim_start().starts_with(*start)) {
            prompt.insert_str(0, start);
        }
        tags.spell(prompt, spell)
    }

    /// Runs the template, with the images' tags where it writes its markers.
    fn fill(&self, template: &Template, chat: &Chat, tags: &Tags) -> Result<String> {
        let Parts { required, image_marker, image_roles } = &template.needs.parts;
        let render = |shows_images: bool| {
            let (mut context, mut shown) = (self.context(chat, template), Vec::new());
            for message in context["messages"].as_array_mut().into_iter().flatten() {
                let Some(text) = message["content"].as_str() else { continue };
                let has_role = image_roles.iter().any(|role| message["role"] == *role);
                if shows_images && has_role && tags.are_in(text) {
                    shown.extend(tags.only(text));
                    message["content"] = tags.parts(text);
                } else if *required {
                    message["content"] = json!([{ "type": "text", "text": text }]);
                }
            }
            template.render(context).map(|prompt| (prompt, shown))
        };
        let (prompt, shown) = render(true)?;
        if shown.is_empty() {
            return Ok(prompt);
        }
        // Where the markers cannot be told apart, the tags go through as text.
        images::retag(&prompt, image_marker, &shown).map_or_else(|| Ok(render(false)?.0), Ok)
    }

    pub fn opening(&self, chat: &Chat) -> Option<Opening> {
        let mut message = chat.opening.clone()?;
        let is_open = history::split_reasoning(&mut message, self.reasoning);
        let was_split = Some(&message) != chat.opening.as_ref();
        let Message { reasoning, content, .. } = message;
        let reasoning = if self.reasoning == Reasoning::None { String::new() } else { reasoning };
        let answer = Some(content).filter(|content| !content.is_empty() || was_split && !is_open);
        (is_open || answer.is_some() || !reasoning.is_empty())
            .then_some(Opening { reasoning, answer })
    }

    /// Writes the opening, and turns reasoning off where the template has no switch for that.
    fn begin_reply(
        &self,
        prompt: &mut String,
        chat: &Chat,
        opening: Option<Opening>,
        needs: &Needs,
    ) {
        let Opening { reasoning, answer } = match opening {
            Some(opening) => opening,
            None if chat.thinking == Some(false) => {
                Opening { reasoning: String::new(), answer: Some(String::new()) }
            }
            None => return,
        };
        let reasons = answer.is_none() || !reasoning.is_empty();
        let reasoning = self.tokenizer.escape(&reasoning);
        match self.reasoning {
            Reasoning::Between(open, close) => {
                let is_open = prompt.trim_end().ends_with(open.trim_end());
                let (inside, after) = match close {
                    _ if needs.tight_reasoning => ("", ""),
                    "</think>" => ("\n", "\n\n"),
                    _ => ("\n", ""),
                };
                if reasons && !is_open {
                    *prompt += &format!("{}{inside}", open.trim_end());
                }
                *prompt += &reasoning;
                if answer.is_some() && (reasons || is_open) {
                    *prompt += &format!("{inside}{close}{after}");
                }
            }
            Reasoning::Harmony if prompt.ends_with("<|start|>assistant") => {
                if reasons {
                    *prompt += &format!("<|channel|>analysis<|message|>{reasoning}");
                }
                if reasons && answer.is_some() {
                    *prompt += "<|end|><|start|>assistant";
                }
                // A call needs a channel of its own.
                if answer.as_ref().is_some_and(|it| !it.is_empty() || chat.tools.is_empty()) {
                    *prompt += "<|channel|>final<|message|>";
                }
            }
            _ => {}
        }
        *prompt += &self.tokenizer.escape(&answer.unwrap_or_default());
    }

    fn context(&self, chat: &Chat, template: &Template) -> Value {
        let messages = chat.messages.iter().map(|message| self.message(message, template));
        let mut context = json!({
            "messages": Vec::from_iter(messages),
            "add_generation_prompt": !chat.omits_generation_prompt,
            JSON_NULL: template.dialect == Some(Dialect::Gemma),
        });
        let declare = |Tool { name, description, parameters, .. }: &Tool| {
            let function =
                json!({ "name": name, "description": description, "parameters": parameters });
            json!({ "type": "function", "function": self.escaped(function) })
        };
        if !chat.tools.is_empty() {
            context["tools"] = chat.tools.iter().map(declare).collect();
        }
        if let Some(effort) = if chat.thinking == Some(false) { Some("low") } else { chat.effort } {
            context["reasoning_effort"] = template.needs.efforts.word(effort).into();
        }
        if let Some(keeps) = chat.variables.get("preserve_thinking").and_then(Value::as_bool) {
            // GLM's and DeepSeek's templates ask the opposite.
            for name in ["clear_thinking", "drop_thinking"] {
                context[name] = (!keeps).into();
            }
        }
        for (name, value) in &chat.variables {
            context[name] = self.escaped(value.clone());
        }
        if let Some(thinking) = chat.thinking {
            // Granite's and DeepSeek's templates have the second name.
            (context["enable_thinking"], context["thinking"]) = (thinking.into(), thinking.into());
        }
        context
    }

    fn message(&self, message: &Message, template: &Template) -> Value {
        let Message { role, name, content, reasoning, calls, call_id, .. } = message;
        let escape = |text: &str| self.tokenizer.escape(text);
        let mut json = json!({ "role": escape(role), "content": escape(content) });
        let function =
            |call: &Call| self.escaped(json!({ "name": call.name, "arguments": call.arguments }));
        if !calls.is_empty() && template.needs.calls_in_content {
            let functions = Vec::from_iter(calls.iter().map(function));
            json["content"] = (escape(content) + &spell_calls(&functions, template.dialect)).into();
        } else if !calls.is_empty() {
            let call = |call: &Call| json!({ "id": call.id, "type": "function", "function": function(call) });
            json["tool_calls"] = calls.iter().map(call).collect();
        }
        let thought =
            if self.reasoning == Reasoning::Harmony { "thinking" } else { "reasoning_content" };
        for (key, text) in [("name", name), ("tool_call_id", call_id), (thought, reasoning)] {
            if !text.is_empty() {
                json[key] = escape(text).into();
            }
        }
        json
    }

    fn escaped(&self, value: Value) -> Value {
        let escape = |text: &str| self.tokenizer.escape(text);
        match value {
            Value::String(text) => escape(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.escaped(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, it)| (escape(&key), self.escaped(it))).collect()
            }
            other => other,
        }
    }
}

/// Calls as the model would have written them, for a template that ignores them.
fn spell_calls(functions: &[Value], dialect: Option<Dialect>) -> String {
    let dumps = |value: &Value| python::dumps(value, None).expect("it is JSON");
    match dialect {
        Some(Dialect::Qwen) => {
            let each =
                functions.iter().map(|it| format!("<tool_call>\n{}\n</tool_call>", dumps(it)));
            Vec::from_iter(each).join("\n")
        }
        Some(Dialect::Granite) => format!("<|tool_call|>{}", dumps(&functions.into())),
        _ => dumps(&functions.into()),
    }
}

/// The templates from before Google's fix of July 2026 leave a turn open when the user follows a
/// result, and give no cue to reason after one.
fn mend_gemma(prompt: &str, chat: &Chat, tags: &Tags) -> String {
    const RESULT_END: &str = "<tool_response|>";
    let mut stretches = prompt.split(RESULT_END);
    let (mut mended, mut ends_with_result) = (String::from_iter(stretches.next()), false);
    for stretch in stretches {
        // A result's images follow it.
        let (images, rest) = tags.split_leading(stretch);
        let closer = if rest.starts_with("<|turn>") { "<turn|>\n" } else { "" };
        mended.extend([RESULT_END, images, closer, rest]);
        ends_with_result = rest.is_empty();
    }
    let reasons_next = chat.thinking == Some(true) && !chat.omits_generation_prompt;
    if reasons_next && ends_with_result { mended + "<|channel>thought\n" } else { mended }
}

/// What the model said before its calls. Templates that drop it, or put it after the results,
/// get the messages without it, and it goes into the prompt where the model wrote it.
#[derive(Default)]
struct Preambles {
    /// What begins a call in the prompt.
    marker: &'static str,
    /// What goes before and after a text.
    frame: [&'static str; 2],
    /// One for each time that the marker stands there.
    texts: Vec<String>,
}

impl Preambles {
    fn take(messages: &mut Vec<Message>, dialect: Dialect) -> Self {
        let (marker, frame) = match dialect {
            Dialect::Harmony => (
                "<|start|>assistant to=functions.",
                ["<|start|>assistant<|channel|>commentary<|message|>", "<|end|>"],
            ),
            // A call is the whole of a message here, so the text gets its own.
            Dialect::Llama => {
                for mut message in std::mem::take(messages) {
                    if !message.calls.is_empty() && !message.content.is_empty() {
                        messages
                            .push(Message::new("assistant", std::mem::take(&mut message.content)));
                    }
                    messages.push(message);
                }
                return Self::default();
            }
            _ => (dialect.openers()[0], ["", ""]),
        };
        let mut texts = Vec::new();
        for message in messages.iter_mut().filter(|it| !it.calls.is_empty()) {
            texts.push(std::mem::take(&mut message.content));
            if !matches!(dialect, Dialect::MistralList | Dialect::Granite | Dialect::Dsml) {
                texts.extend(message.calls[1..].iter().map(|_| String::new()));
            }
        }
        Self { marker, frame, texts }
    }

    /// Counts from the end, since the template's instructions may name the marker too.
    fn insert(self, prompt: String, text: &Text) -> String {
        let Self { marker, frame: [before, after], texts } = self;
        let (mut parts, mut rest) = (Vec::new(), prompt.as_str());
        for (preamble, (at, _)) in texts.iter().rev().zip(prompt.rmatch_indices(marker)) {
            if !preamble.trim().is_empty() {
                let preamble = text.tokenizer.escape(preamble.trim());
                parts.push(format!("{before}{preamble}{after}{}", &rest[at..]));
                rest = &rest[..at];
            }
        }
        parts.push(rest.into());
        parts.into_iter().rev().collect()
    }
}
