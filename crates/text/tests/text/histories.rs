//! An agent's history, through the makers' templates and Siskin's own.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use fastrand::Rng;
use serde_json::json;
use siskin_text::{Call, Chat, Dialect, Message, Text};

use crate::support::{entries, family, text_for, tool};
use crate::templates::templates;

pub fn built_in() -> Vec<(String, String)> {
    let files = entries(Path::new(env!("CARGO_MANIFEST_DIR")).join("templates"));
    let name = |file: &Path| file.file_stem().unwrap().display().to_string();
    let variants = [
        ("qwen38", family("qwen4_exp", json!({}))),
        ("glm5", family("glm", json!({ "model_type": "glm_moe_dsa" }))),
        ("gemma4-small", family("gemma4", json!({ "hidden_size_per_layer_input": 256 }))),
    ];
    let variants =
        variants.map(|(name, text)| (name.into(), text.template.unwrap().source().into()));
    files
        .iter()
        .map(|file| (name(file), fs::read_to_string(file).unwrap()))
        .chain(variants)
        .collect()
}

pub fn sources() -> Vec<(String, String)> {
    templates().into_iter().map(|(name, it)| (name, it.source)).chain(built_in()).collect()
}

/// A history, and its words in the order in which the model must see them.
#[derive(Default)]
struct History {
    messages: Vec<Message>,
    system: Option<String>,
    words: Vec<String>,
    /// Those of earlier turns' reasoning may be dropped.
    thoughts: Vec<String>,
}

impl History {
    fn word(&mut self) -> String {
        self.words.push(format!("W{}W", self.words.len()));
        self.words.last().unwrap().clone()
    }

    fn say(&mut self, role: &str) {
        let message = Message::new(role, self.word());
        self.messages.push(message);
    }

    fn answer(&mut self, random: &mut Rng, calls: usize) {
        let mut message = Message::new("assistant", "");
        if calls == 0 || random.bool() {
            message.content = self.word();
        }
        let thought = format!("T{}T", self.thoughts.len());
        match random.usize(..4) {
            0 => message.reasoning = thought.clone(),
            1 => message.content.insert_str(0, &format!("<think>{thought}</think>")),
            _ => {}
        }
        self.thoughts.push(thought);

        // Some clients number the calls of each message from the start.
        let prefix = if random.bool() { String::new() } else { self.words.len().to_string() };
        let mut results = Vec::new();
        for index in 0..calls {
            let (id, word) = (format!("call_{prefix}_{index}"), self.word());
            let arguments = json!({ "path": format!("{word}A") }).as_object().unwrap().clone();
            results
                .push(Message { call_id: id.clone(), ..Message::new("tool", format!("{word}R")) });
            message.calls.push(Call { id, name: "read".into(), arguments });
        }
        random.shuffle(&mut results);
        self.messages.push(message);
        self.messages.extend(results);
    }

    fn random(random: &mut Rng, has_tools: bool) -> Self {
        let mut history = Self::default();
        if random.bool() {
            history.system = Some("S0S".into());
            history.messages.push(Message::new(["system", "developer"][random.usize(..2)], "S0S"));
        }
        for _ in 0..random.usize(..8) {
            match random.usize(..8) {
                0..3 => history.say("user"),
                3 if !history.words.is_empty() => history.say("system"),
                4..7 if has_tools => {
                    let calls = random.usize(1..4);
                    history.answer(random, calls);
                }
                _ => history.answer(random, 0),
            }
        }
        if history.messages.last().is_none_or(|last| last.role == "assistant") {
            history.say("user");
        }
        history
    }

    fn check(&self, prompt: &str) -> Result<(), String> {
        let place = |word: &str| match Vec::from_iter(prompt.match_indices(word))[..] {
            [(at, _)] => Ok(at),
            ref all => Err(format!("{word} is there {} times", all.len())),
        };
        self.system.iter().try_for_each(|word| place(word).map(drop))?;
        if let Some(thought) = self.thoughts.iter().find(|it| prompt.matches(*it).count() > 1) {
            return Err(format!("{thought} is repeated"));
        }
        // The ends of the last message, call and result.
        let (mut said, mut called, mut answered) = (None, None, None);
        for word in &self.words {
            let is_call = self.messages.iter().any(|it| it.content == format!("{word}R"));
            let in_order = if is_call {
                let (call, result) = (place(&format!("{word}A"))?, place(&format!("{word}R"))?);
                let follows =
                    Some(call) > said.max(called) && Some(result) > answered.max(Some(call));
                (called, answered) = (Some(call), Some(result));
                follows
            } else {
                let earlier = said.replace(place(word)?);
                said > earlier.max(answered)
            };
            if !in_order {
                return Err(format!("{word} is out of order"));
            }
        }
        Ok(())
    }
}

/// By what the template itself writes to open the model's turn after a user's message.
fn is_open(text: &Text, prompt: &str) -> bool {
    let render = |opens: bool| {
        let messages = json!([{ "role": "user", "content": "Hi" }]);
        let context = json!({ "messages": messages, "add_generation_prompt": opens });
        text.template.as_ref().unwrap().render(context).unwrap()
    };
    let without_reasoning = |prompt: &str| {
        let markers = [
            "<think>",
            "</think>",
            "<|channel>thought",
            "<channel|>",
            "<|channel|>final<|message|>",
        ];
        markers
            .iter()
            .fold(prompt.to_string(), |it, marker| it.replace(marker, ""))
            .trim_end()
            .to_string()
    };
    let (closed, open) = (render(false), render(true));
    let opener = without_reasoning(open.strip_prefix(&closed).unwrap_or_default());
    let prompt = without_reasoning(prompt);
    match text.dialect() {
        // Its results stand within the model's turn.
        Some(Dialect::Gemma) => {
            let turn = prompt.rsplit_once("<|turn>").unwrap().1;
            let is_closed_once =
                prompt.matches("<|turn>").count() == prompt.matches("<turn|>").count() + 1;
            turn.starts_with("model")
                && is_closed_once
                && (turn == "model" || turn.ends_with("<tool_response|>"))
        }
        _ if opener.is_empty() => {
            ["[/INST]", "[/TOOL_RESULTS]"].iter().any(|it| prompt.ends_with(it))
        }
        _ => prompt.ends_with(opener.trim_start()),
    }
}

#[test]
#[ignore = "needs real vocabularies"]
fn every_message_call_and_result_is_there_once_and_in_order_and_the_model_speaks_next() {
    let parameters = json!({ "type": "object", "properties": { "path": { "type": "string" } } });
    let mut failures = Vec::new();
    for (name, source) in sources() {
        let (text, mut random) = (text_for(&source), Rng::with_seed(12));
        let failure = (0..150).filter_map(|_| {
            let has_tools = text.dialect().is_some() && random.usize(..4) > 0;
            // A client may take the tools away, and keep their calls.
            let has_calls = has_tools || random.usize(..4) == 0;
            let history = History::random(&mut random, has_calls);
            let chat = Chat {
                messages: history.messages.clone(),
                tools: Vec::from_iter(has_tools.then(|| tool("read", parameters.clone()))),
                thinking: [None, Some(false), Some(true)][random.usize(..3)],
                ..Chat::default()
            };
            let roles = Vec::from_iter(chat.messages.iter().map(|it| it.role.clone()));
            let problem = match text.render(chat) {
                Ok(prompt) if !is_open(&text, &prompt) => format!("no open turn: {prompt:?}"),
                Ok(prompt) => format!("{}: {prompt:?}", history.check(&prompt).err()?),
                Err(error) => error.to_string(),
            };
            Some(format!("{name} {roles:?}: {problem}"))
        });
        failures.extend(failure.min_by_key(String::len));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
#[ignore = "needs real vocabularies"]
fn each_built_in_template_writes_a_conversation_as_its_makers_do() {
    let (makers, own) = (templates(), HashMap::<_, _>::from_iter(built_in()));
    let call = |id: &str| Call {
        id: id.into(),
        name: "read".into(),
        arguments: json!({ "n": 7, "path": "a b" }).as_object().unwrap().clone(),
    };
    let result = |id: &str| Message { call_id: id.into(), ..Message::new("tool", "Text") };
    let plain =
        [("system", "Be brief."), ("user", "QUESTION"), ("assistant", "So."), ("user", "Why?")];
    let plain = plain.map(|(role, content)| Message::new(role, content)).to_vec();
    let step = Message {
        calls: vec![call("a"), call("b")],
        reasoning: "Hm.".into(),
        ..Message::new("assistant", "")
    };
    let agent = [plain.clone(), vec![step, result("a"), result("b")]].concat();
    for (name, maker) in [
        ("gemma4", "google-gemma-4-31B-it"),
        ("harmony", "openai-gpt-oss-120b"),
        ("qwen3", "Qwen-Qwen3-0.6B"),
        ("qwen35", "Qwen3.5-4B"),
        ("qwen38", "Qwen3.8-27B"),
        ("glm", "GLM-4.7-Flash"),
        ("glm5", "GLM-5.2"),
        ("deepseek4", "deepseek-ai-DeepSeek-V4-Flash-0731"),
        ("llama3", "meta-llama-Llama-3.1-8B-Instruct"),
        ("chatml", "SmolLM2"),
        ("granite", "granite-3.1"),
        ("mistral", "Mistral-Small-3.2-24B-Instruct-2506"),
    ] {
        let Some((_, maker)) = makers.iter().find(|it| it.0 == maker) else { continue };
        let texts = [&own[name], &maker.source].map(|source| text_for(source));
        assert!(texts[0].dialect().is_none() || texts[0].dialect() == texts[1].dialect(), "{name}");
        let tools = Vec::from_iter(
            texts[0].dialect().map(|_| tool("read", json!({ "type": "object", "properties": {} }))),
        );
        let chats = [(&plain, Vec::new()), (if tools.is_empty() { &plain } else { &agent }, tools)];
        for ((messages, tools), thinking) in
            chats.iter().flat_map(|it| [None, Some(false), Some(true)].map(|on| (it, on)))
        {
            let chat = Chat {
                messages: messages.to_vec(),
                tools: tools.clone(),
                thinking,
                ..Chat::default()
            };
            // The instructions before the first question are in Siskin's own words.
            let [ours, theirs] = texts.each_ref().map(|text| {
                text.render(chat.clone()).unwrap().split_once("QUESTION").unwrap().1.to_string()
            });
            assert_eq!(ours, theirs, "{name}, thinking {thinking:?}");
        }
    }
}

#[test]
#[ignore = "needs real vocabularies"]
fn the_built_in_templates_of_glm_and_deepseek_write_any_history_as_their_makers_do() {
    let own = HashMap::<_, _>::from_iter(built_in());
    for (maker, template) in templates() {
        let name = match maker.as_str() {
            "GLM-4.7-Flash" => "glm",
            "GLM-5.2" => "glm5",
            "deepseek-ai-DeepSeek-V4" | "deepseek-ai-DeepSeek-V4-Flash-0731" => "deepseek4",
            _ => continue,
        };
        let texts = [&own[name], &template.source].map(|source| text_for(source));
        let mut random = Rng::with_seed(13);
        for _ in 0..150 {
            // Without tools to explain, all of the prompt is the same.
            let has_calls = random.bool();
            let chat = Chat {
                messages: History::random(&mut random, has_calls).messages,
                thinking: [None, Some(false), Some(true)][random.usize(..3)],
                ..Chat::default()
            };
            let [ours, theirs] = texts.each_ref().map(|text| text.render(chat.clone()).unwrap());
            assert_eq!(ours, theirs, "{maker}");
        }
    }
}

#[test]
#[ignore = "needs real vocabularies"]
fn reasoning_left_in_an_earlier_answer_is_treated_as_reasoning() {
    for (name, source) in sources() {
        let text = text_for(&source);
        let render = |answer: Message| {
            let messages =
                vec![Message::new("user", "Pick."), answer, Message::new("user", "Again.")];
            text.render(Chat { messages, ..Chat::default() }).unwrap()
        };
        let apart = Message { reasoning: "The wren.".into(), ..Message::new("assistant", "Done.") };
        for inline in ["<think>The wren.</think>Done.", "The wren.\n</think>\n\nDone."] {
            assert_eq!(render(Message::new("assistant", inline)), render(apart.clone()), "{name}");
        }
        let mention = "Models end with `</think>` there.";
        let prompt = render(Message::new("assistant", mention));
        assert!(text.tokenizer.unescape(&prompt).contains(mention), "{name}: {prompt}");
    }
}

#[test]
#[ignore = "needs real vocabularies"]
fn the_model_is_shown_the_types_behind_references_and_optional_values() {
    let parameters = json!({
        "type": "object",
        "properties": {
            "size": { "$ref": "#/$defs/Size" },
            "to": { "allOf": [{ "$ref": "#/$defs/Place" }], "description": "Where" },
            "count": { "anyOf": [{ "type": "integer" }, { "type": "null" }] },
            "tint": { "anyOf": [{ "$ref": "#/$defs/Tint" }, { "type": "null" }], "default": null },
            "tree": { "$ref": "#/$defs/Tree" },
        },
        "required": ["size", "to", "count"],
        "$defs": {
            "Size": { "type": "string", "enum": ["small", "large"] },
            "Tint": { "enum": ["ochre"] },
            "Place": { "type": "object", "properties": { "street": { "type": "string" } } },
            "Tree": { "type": "object", "properties": { "twigs": { "type": "array", "items": { "$ref": "#/$defs/Tree" } } } },
        },
    });
    for (name, source) in sources() {
        let text = text_for(&source);
        if text.dialect().is_none() {
            continue;
        }
        let (messages, tools) =
            (vec![Message::new("user", "Hi")], vec![tool("order", parameters.clone())]);
        let prompt =
            text.render(Chat { messages, tools, ..Chat::default() }).unwrap().to_lowercase();
        let words = ["small", "large", "street", "ochre", "twigs"];
        assert!(words.iter().all(|word| prompt.contains(word)), "{name}: {prompt}");
        assert!(prompt.contains("integer") || prompt.contains("count: number"), "{name}: {prompt}");
    }
}
