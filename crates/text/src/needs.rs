//! Finds out what a template cannot take, once, by rendering small conversations with it.

use serde_json::{Value, json};

use crate::Template;
use crate::effort::Efforts;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum System {
    #[default]
    Shown,
    /// Only where the user has the last word, as in Mistral NeMo's.
    WithLastMessage,
    Never,
}

/// The default needs nothing.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub system: System,
    /// A message of the user, anywhere, or it fails or opens no turn for the model.
    pub user: bool,
    /// One before the assistant's first, without tools and with them.
    pub user_first: [bool; 2],
    /// The user and the assistant in strict turns.
    pub alternation: bool,
    /// It ignores `tool_calls`.
    pub calls_in_content: bool,
    /// It has no role for them.
    pub results_from_user: bool,
    pub single_calls: bool,
    /// It drops the text of a message with calls, or puts it after them.
    pub text_apart_from_calls: bool,
    /// It follows no `$ref` of a tool's schema.
    pub flat_schemas: bool,
    /// What it writes after an answer, which begins with the end of the turn.
    pub after_answer: String,
    /// It writes no line breaks beside `<think>` and `</think>`.
    pub tight_reasoning: bool,
    pub efforts: Efforts,
    pub parts: Parts,
}

/// How a template takes content that is a list of parts.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    /// It drops content that is a string, as SmolVLM's first one does.
    pub required: bool,
    /// What it writes for an image.
    pub image_marker: String,
    /// Those in whose messages it does so.
    pub image_roles: Vec<&'static str>,
}

impl Parts {
    fn of(template: &Template) -> Self {
        let render = |messages: Value| template.render(json!({ "messages": messages }));
        let text = |text: &str| json!({ "type": "text", "text": text });
        let parts = json!([text("PRE_8"), { "type": "image" }, text("POST_9")]);
        let say =
            |role: &str| json!({ "role": role, "content": parts, "tool_call_id": "aaaaaaaaa" });
        let shown = render(json!([say("user")])).unwrap_or_default();
        let between = shown.split_once("PRE_8").and_then(|(_, rest)| rest.split_once("POST_9"));
        // A template that knows no parts prints the list.
        let Some((marker, _)) = between.filter(|(between, _)| !between.contains("type")) else {
            return Self::default();
        };
        let user = json!({ "role": "user", "content": "ASK_1" });
        let required = !render(json!([user])).is_ok_and(|prompt| prompt.contains("ASK_1"));
        let (marker, user) = (marker.trim(), json!({ "role": "user", "content": [text("ASK_1")] }));
        let call = json!({ "id": "aaaaaaaaa", "type": "function", "function": { "name": "f", "arguments": {} } });
        let call = json!({ "role": "assistant", "content": "", "tool_calls": [call] });
        let chats = [
            ("system", json!([say("system"), user])),
            ("user", json!([say("user")])),
            ("assistant", json!([user, say("assistant"), user])),
            ("tool", json!([user, call, say("tool")])),
        ];
        let shows = |chat: Value| {
            !marker.is_empty() && render(chat).is_ok_and(|it| it.matches(marker).count() == 1)
        };
        let image_roles = chats.into_iter().filter_map(|(role, chat)| shows(chat).then_some(role));
        Self { required, image_marker: marker.into(), image_roles: image_roles.collect() }
    }
}

impl Needs {
    pub fn of(template: &Template) -> Self {
        let parts = Parts::of(template);
        let render = |messages: &[&Value], tools: &Value| {
            template.render(json!({ "messages": messages, "tools": tools })).unwrap_or_default()
        };
        let content = |text: &str| match parts.required {
            true => json!([{ "type": "text", "text": text }]),
            false => json!(text),
        };
        let [system, user, answer, again] =
            [("system", "SYS_0"), ("user", "ASK_1"), ("assistant", "SAY_2"), ("user", "ASK_3")]
                .map(|(role, text)| json!({ "role": role, "content": content(text) }));
        let plain = |messages: &[&Value]| render(messages, &Value::Null);
        let exchange = plain(&[&user, &answer, &again]);
        let Some((_, after_answer)) = exchange.split_once("SAY_2") else { return Self::default() };
        let alone = plain(&[&system]);
        let unopened =
            template.render(json!({ "messages": [system], "add_generation_prompt": false }));
        let reasoned =
            json!({ "role": "assistant", "content": "SAY_2", "reasoning_content": "WHY_7" });
        let reasoned =
            template.render(json!({ "messages": [user, reasoned], "enable_thinking": true }));
        let mut needs = Self {
            system: match plain(&[&system, &user]).contains("SYS_0") {
                false => System::Never,
                true if plain(&[&system, &user, &answer]).contains("SYS_0") => System::Shown,
                true => System::WithLastMessage,
            },
            user: !alone.contains("SYS_0") || unopened.is_ok_and(|unopened| unopened == alone),
            user_first: [!plain(&[&answer, &user]).contains("SAY_2"); 2],
            alternation: !in_order(&plain(&[&user, &again]), &["ASK_1", "ASK_3"]),
            calls_in_content: true,
            results_from_user: true,
            after_answer: after_answer.into(),
            tight_reasoning: reasoned.is_ok_and(|it| it.contains("<think>WHY_7</think>SAY_2")),
            efforts: Efforts::of(template),
            parts: parts.clone(),
            ..Self::default()
        };
        if template.dialect.is_none() {
            return needs;
        }

        let tools = |parameter: Value| {
            let definitions = json!({ "a": { "type": "string", "enum": ["DEF_4"] } });
            let schema =
                json!({ "type": "object", "properties": { "x": parameter }, "$defs": definitions });
            let function = json!({ "name": "f", "description": "F", "parameters": schema });
            json!([{ "type": "function", "function": function }])
        };
        let simple = tools(json!({ "type": "string", "description": "X" }));
        let equipped = |messages: &[&Value]| render(messages, &simple);
        let calls = |text: &str, ids: &[&str]| {
            let call = |id| {
                let function = json!({ "name": "f", "arguments": { "x": format!("ARG_{id}") } });
                json!({ "id": id, "type": "function", "function": function })
            };
            json!({ "role": "assistant", "content": content(text), "tool_calls": Value::from_iter(ids.iter().map(call)) })
        };
        let ids = ["aaaaaaaaa", "bbbbbbbbb"];
        let [first, second] = ids.map(
            |id| json!({ "role": "tool", "name": "f", "tool_call_id": id, "content": content("OUT_5") }),
        );
        let call = calls("", &ids[..1]);

        let round = equipped(&[&user, &call, &first]);
        needs.calls_in_content = !round.contains("ARG_a");
        needs.results_from_user = !round.contains("OUT_5");
        needs.flat_schemas =
            !render(&[&user], &tools(json!({ "$ref": "#/$defs/a" }))).contains("DEF_4");
        if !needs.calls_in_content {
            needs.user_first[1] |= !equipped(&[&call, &first, &answer, &user]).contains("ARG_a");
            needs.single_calls =
                !equipped(&[&user, &calls("", &ids), &first, &second]).contains("ARG_b");
            let beside = equipped(&[&user, &calls("NOTE_6", &ids[..1]), &first, &answer, &again]);
            needs.text_apart_from_calls = !in_order(&beside, &["NOTE_6", "ARG_a"]);
        }
        needs
    }
}

fn in_order(text: &str, words: &[&str]) -> bool {
    words.iter().try_fold(text, |rest, word| Some(rest.split_once(word)?.1)).is_some()
}
