//! Ollama's `/api/chat` and `/api/generate`.

use serde_json::{Value, json};

use super::client::{CHAT, Client, hello};
use super::protocols::{equipped, joined, thought_text_and_calls};
use super::scripted::{FAIL, STALL, Scripted};

pub const OLLAMA_CHAT: &str = "/api/chat";
pub const OLLAMA_GENERATE: &str = "/api/generate";

fn lines(client: Client, path: &str, body: &Value) -> Vec<Value> {
    let answer = client.post(path, body);
    assert_eq!(answer.headers["content-type"], "application/x-ndjson", "{answer:?}");
    answer.body.lines().map(|line| line.parse().unwrap()).collect()
}

fn whole(client: Client, path: &str, mut body: Value) -> Value {
    body["stream"] = false.into();
    client.ask(path, &body)
}

fn chat(client: Client, more: Value) -> Value {
    whole(client, OLLAMA_CHAT, hello(CHAT, more))
}

#[test]
fn a_chat_has_thinking_text_and_calls_streamed_by_default_or_not() {
    let server = Scripted::new();
    let (client, body) =
        (server.saying(&thought_text_and_calls()), equipped(OLLAMA_CHAT, json!({})));
    let reply = whole(client, OLLAMA_CHAT, body.clone());
    let function = json!({ "index": 1, "name": "read", "arguments": { "path": "café" } });
    let message = &reply["message"];
    assert!(message["thinking"] == "Hm, é." && message["content"] == "So 🐦.", "{reply}");
    assert!(message["tool_calls"][1]["function"] == function && reply["done_reason"] == "stop");
    let usage = client.ask(CHAT, &body)["usage"].take();
    assert!(
        reply["prompt_eval_count"] == usage["prompt_tokens"]
            && reply["eval_count"] == usage["completion_tokens"]
    );

    let parts = lines(client, OLLAMA_CHAT, &body);
    assert_eq!(
        [joined(&parts, "/message/thinking"), joined(&parts, "/message/content")],
        ["Hm, é.", "So 🐦."]
    );
    let calls =
        Vec::from_iter(parts.iter().filter_map(|it| it.pointer("/message/tool_calls/0/function")));
    assert!(calls.len() == 2 && *calls[1] == function);
    assert!(parts.iter().filter(|it| it["done"] == true).eq(parts.last()));
    assert_eq!(parts.last().unwrap()["eval_count"], reply["eval_count"]);
}

#[test]
fn results_find_their_calls_by_name_or_id_and_a_last_answer_is_continued() {
    let server = Scripted::new();
    let call = |name: &str| json!({ "id": format!("id-{name}"), "function": { "name": name, "arguments": {} } });
    for (key, prefix) in [("tool_name", ""), ("tool_call_id", "id-")] {
        let result =
            |name: &str| json!({ "role": "tool", key: format!("{prefix}{name}"), "content": name });
        let messages = json!([
            { "role": "User", "content": "Hi" },
            { "role": "assistant", "thinking": "Hm", "tool_calls": [call("a"), call("b")] },
            result("b"), result("a"),
            { "role": "assistant", "content": "So" },
        ]);
        chat(server.saying("Yes"), json!({ "messages": messages }));
        let prompt = server.prompt();
        let end = "tool:a«turn|»«|turn»tool:b«turn|»«|turn»assistant:So";
        assert!(prompt.contains("«think»Hm") && prompt.ends_with(end), "{prompt}");
    }
}

#[test]
fn options_format_think_and_logprobs_are_honoured() {
    let server = Scripted::new();
    let client = server.saying("qq7q");
    let content = |more| chat(client, more)["message"]["content"].take();
    let options = |options: Value| content(json!({ "options": options }));
    assert_eq!(
        options(json!({ "num_predict": -2, "num_ctx": 9999, "num_gpu": 1, "mirostat": 0 })),
        "qq7q"
    );
    assert_eq!(options(json!({ "stop": ["7"] })), "qq");
    assert_eq!(options(json!({ "presence_penalty": 1.5 })), "q");
    let cut = chat(
        client,
        json!({ "options": { "num_predict": 1 }, "logprobs": true, "top_logprobs": 2 }),
    );
    assert!(cut["done_reason"] == "length" && cut["logprobs"][0]["top_logprobs"][1].is_object());
    assert_eq!(content(json!({ "format": { "const": 77 }, "think": false })), "77");
    assert_eq!(content(json!({ "format": "" })), "qq7q");
    let object = content(json!({ "format": "json", "think": false }));
    assert!(object.as_str().unwrap().parse::<Value>().unwrap().is_object());
    for (think, is_on) in [(json!(true), true), (json!("high"), true), (json!(false), false)] {
        assert_eq!(chat(client, json!({ "think": think }))["message"]["thinking"] == "qq7q", is_on);
    }
}

#[test]
fn a_long_chat_loses_its_start_unless_its_client_forbids_that_or_counts_on_more_context() {
    let server = Scripted::new();
    let turn = |at: usize| json!({ "role": (["user", "assistant"][at % 2]), "content": format!("#{at}#{}", "q".repeat(300)) });
    let messages = Value::from_iter((0..11).map(turn));
    chat(server.saying("Yes"), json!({ "messages": messages, "options": { "num_ctx": 2000 } }));
    let prompt = server.prompt();
    assert_eq!(["#0#", "#10#"].map(|it| prompt.contains(it)), [false, true]);
    for (key, value) in [("truncate", json!(false)), ("options", json!({ "num_ctx": 8192 }))] {
        let answer = server.client.post(OLLAMA_CHAT, &json!({ "messages": messages, key: value }));
        assert!(answer.status == 400 && answer.body.contains("--context"), "{answer:?}");
    }
}

#[test]
fn generate_uses_the_template_unless_raw_and_goes_on_from_its_context() {
    let server = Scripted::new();
    let client = server.saying("Yes");
    let parts = lines(client, OLLAMA_GENERATE, &json!({ "prompt": "Hi", "system": "Be brief." }));
    let first = "«|turn»system:Be brief.«turn|»«|turn»user:Hi«turn|»«|turn»assistant:";
    assert_eq!((joined(&parts, "/response"), server.prompt()), ("Yes".into(), first.into()));
    whole(
        client,
        OLLAMA_GENERATE,
        json!({ "prompt": "Why?", "context": parts.last().unwrap()["context"] }),
    );
    assert_eq!(
        server.prompt(),
        format!("{first}Yes«turn|»«|turn»user:Why?«turn|»«|turn»assistant:")
    );

    let raw = whole(client, OLLAMA_GENERATE, json!({ "prompt": "<|turn>Hi", "raw": true }));
    assert!(raw["response"] == "Yes" && raw["context"].is_null() && server.prompt() == "«|turn»Hi");
}

#[test]
fn a_request_without_a_prompt_only_loads_or_unloads() {
    let client = Scripted::new().saying(FAIL);
    let loaded = client.ask(OLLAMA_CHAT, &json!({ "messages": [], "keep_alive": "10m" }));
    assert!(
        loaded["done"] == true
            && loaded["done_reason"] == "load"
            && loaded["message"]["content"] == ""
    );
    let unloaded = client.ask(OLLAMA_GENERATE, &json!({ "keep_alive": "0s" }));
    assert!(unloaded["done_reason"] == "unload" && unloaded["response"] == "");
}

#[test]
fn errors_are_one_string_and_a_silent_stream_has_empty_parts() {
    let server = Scripted::new();
    let picture = json!({ "role": "user", "content": "What?", "images": ["AA=="] });
    for (path, more, words) in [
        (
            OLLAMA_CHAT,
            json!({ "messages": [picture] }),
            "`messages[0].images[0]` is of type `image`",
        ),
        (OLLAMA_GENERATE, json!({ "images": ["AA=="] }), "`images[0]` is of type `image`"),
        (OLLAMA_CHAT, json!({ "options": { "temperature": "hot" } }), "`options.temperature`"),
        (OLLAMA_CHAT, json!({ "options": { "mirostat": 2 } }), "`options.mirostat`"),
        (OLLAMA_CHAT, json!({ "format": "yaml" }), "`format`"),
        (OLLAMA_CHAT, json!({ "format": { "not": {} } }), "`format`"),
        (OLLAMA_CHAT, json!({ "think": 3 }), "`think`"),
        (OLLAMA_GENERATE, json!({ "prompt": "a", "template": "{{ .Prompt }}" }), "`template`"),
        (OLLAMA_GENERATE, json!({ "prompt": "a", "raw": true, "system": "b" }), "`raw`"),
        (OLLAMA_GENERATE, json!({ "prompt": "a", "context": [9999] }), "9999"),
    ] {
        let answer = server.client.post(path, &hello(path, more));
        assert!(
            answer.status == 400 && answer.json()["error"].as_str().unwrap().contains(words),
            "{answer:?}"
        );
    }
    chat(
        server.saying("Yes"),
        json!({ "messages": [picture, { "role": "user", "content": "Hi" }] }),
    );
    assert!(server.prompt().contains("type image was left out"));

    let parts = lines(server.saying(&format!("So{FAIL}")), OLLAMA_CHAT, &hello(CHAT, json!({})));
    assert_eq!(
        parts.last(),
        Some(&json!({ "error": "cannot read weights.bin: the disk is gone." }))
    );
    let mut connection = server.saying(STALL).open(OLLAMA_CHAT, &hello(CHAT, json!({})));
    (0..2).for_each(|_| connection.wait_for(r#""content":""},"done":false}"#));
    drop(connection);
    server.wait_for_log("cancelled");
}
