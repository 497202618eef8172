//! What each protocol makes of a request, and of an answer.

use serde_json::{Value, json};

use super::client::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, hello};
use super::editors::INFILL;
use super::ollama_answers::{OLLAMA_CHAT, OLLAMA_GENERATE};
use super::scripted::{CACHED, FAIL, STALL, Scripted};

pub const CALL: &str = r#"<tool_call>{"name": "read", "arguments": {"path": "café"}}</tool_call>"#;

/// A request with a tool named `read`.
pub fn equipped(path: &str, more: Value) -> Value {
    let schema = json!({ "type": "object", "properties": { "path": { "type": "string" } }, "required": ["path"] });
    let mut body = hello(path, more);
    body["tools"] = match path {
        CHAT | OLLAMA_CHAT => {
            json!([{ "type": "function", "function": { "name": "read", "parameters": schema } }])
        }
        RESPONSES => json!([{ "type": "function", "name": "read", "parameters": schema }]),
        _ => json!([{ "name": "read", "input_schema": schema }]),
    };
    body
}

pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// Without repeats and keep-alives.
fn kinds(events: &[Value]) -> String {
    let mut kinds = Vec::from_iter(
        events.iter().map(|it| it["type"].as_str().unwrap().trim_start_matches("response.")),
    );
    kinds.retain(|kind| !["ping", "in_progress"].contains(kind));
    kinds.dedup();
    kinds.join(" ")
}

pub fn thought_text_and_calls() -> String {
    format!("<think>Hm, é.</think>So 🐦.\n{CALL}\n{CALL}")
}

#[test]
fn a_chat_completion_has_reasoning_text_and_calls_streamed_or_not() {
    let server = Scripted::new();
    let (client, body) = (server.saying(&thought_text_and_calls()), equipped(CHAT, json!({})));
    let whole = client.ask(CHAT, &body);
    let (message, usage) = (&whole["choices"][0]["message"], &whole["usage"]);
    assert_eq!(
        (&message["reasoning_content"], &message["content"]),
        (&json!("Hm, é."), &json!("So 🐦."))
    );
    let function = json!({ "name": "read", "arguments": r#"{"path":"café"}"# });
    assert!(
        message["tool_calls"][1]["function"] == function
            && message["tool_calls"][0]["id"] != message["tool_calls"][1]["id"]
    );
    assert_eq!(whole["choices"][0]["finish_reason"], "tool_calls");
    assert!(
        usage["prompt_tokens_details"]["cached_tokens"] == CACHED
            && usage["completion_tokens_details"]["reasoning_tokens"] != 0
    );

    let events = client
        .stream(CHAT, &equipped(CHAT, json!({ "stream_options": { "include_usage": true } })));
    assert_eq!(joined(&events, "/choices/0/delta/content"), "So 🐦.");
    assert_eq!(joined(&events, "/choices/0/delta/reasoning_content"), "Hm, é.");
    let [.., call, last, counted, done] = &events[..] else { panic!("{events:?}") };
    let call = &call["choices"][0]["delta"]["tool_calls"][0];
    assert!(
        call["index"] == 1
            && call["function"] == function
            && last["choices"][0]["finish_reason"] == "tool_calls"
    );
    assert!(counted["usage"] == *usage && done == "[DONE]");

    let single = client.ask(CHAT, &equipped(CHAT, json!({ "parallel_tool_calls": false })));
    assert_eq!(single["choices"][0]["message"]["tool_calls"].as_array().unwrap().len(), 1);
}

#[test]
fn an_anthropic_message_has_blocks_streamed_or_not() {
    let server = Scripted::new();
    let (client, body) = (
        server.saying(&thought_text_and_calls()),
        equipped(MESSAGES, json!({ "max_tokens": 500 })),
    );
    let whole = client.ask(MESSAGES, &body);
    let blocks = whole["content"].as_array().unwrap();
    assert_eq!((kinds(blocks), blocks.len()), ("thinking text tool_use".into(), 4));
    assert!(blocks[2]["input"] == json!({ "path": "café" }) && whole["stop_reason"] == "tool_use");
    let counted = client.ask("/v1/messages/count_tokens", &body)["input_tokens"].as_u64().unwrap();
    assert!(
        whole["usage"]["input_tokens"] == counted - CACHED as u64
            && whole["usage"]["cache_read_input_tokens"] == CACHED
    );

    let events = client.stream(MESSAGES, &body);
    let block = "content_block_start content_block_delta content_block_stop ";
    assert_eq!(
        kinds(&events),
        format!("message_start {}message_delta message_stop", block.repeat(4))
    );
    assert_eq!(
        [joined(&events, "/delta/thinking"), joined(&events, "/delta/text")],
        ["Hm, é.", "So 🐦."]
    );
    assert_eq!(joined(&events, "/delta/partial_json"), r#"{"path":"café"}"#.repeat(2));
    assert_eq!(events[events.len() - 2]["usage"], whole["usage"]);
}

#[test]
fn a_response_has_items_streamed_or_not() {
    let server = Scripted::new();
    let (client, body) = (server.saying(&thought_text_and_calls()), equipped(RESPONSES, json!({})));
    let whole = client.ask(RESPONSES, &body);
    let items = whole["output"].as_array().unwrap();
    assert_eq!(
        (kinds(items), joined(items, "/content/0/text")),
        ("reasoning message function_call".into(), "Hm, é.So 🐦.".into())
    );
    assert!(
        whole["status"] == "completed"
            && whole["usage"]["input_tokens_details"]["cached_tokens"] == CACHED
    );

    let events = client.stream(RESPONSES, &body);
    let text = |kind| {
        format!(
            "output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done"
        )
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(
        kinds(&events),
        format!(
            "created {} {} {call} {call} completed",
            text("reasoning_text"),
            text("output_text")
        )
    );
    assert!(events.iter().enumerate().all(|(at, event)| event["sequence_number"] == at));
    let done = events
        .iter()
        .filter(|it| it["type"] == "response.output_item.done")
        .map(|it| it["item"].clone());
    assert_eq!(events.last().unwrap()["response"]["output"], Value::from_iter(done));
}

#[test]
fn a_character_or_a_stop_string_may_span_tokens() {
    let server = Scripted::new();
    let client = server.saying("café 🐦 EN the END of it");
    for (path, stop, whole, delta, reason) in [
        (CHAT, "stop", "/choices/0/message/content", "/choices/0/delta/content", "\"stop\""),
        (COMPLETIONS, "stop", "/choices/0/text", "/choices/0/text", "\"stop\""),
        (
            MESSAGES,
            "stop_sequences",
            "/content/0/text",
            "/delta/text",
            r#""stop_sequence":"e END""#,
        ),
    ] {
        let body = hello(path, json!({ stop: ["e END", "never"], "max_tokens": 100 }));
        let answer = client.ask(path, &body);
        assert!(
            answer.pointer(whole).unwrap() == "café 🐦 EN th"
                && answer.to_string().contains(reason),
            "{answer}"
        );
        assert_eq!(joined(&client.stream(path, &body), delta), "café 🐦 EN th");
    }
}

#[test]
fn a_call_cut_short_ends_in_length_with_none_of_it_in_the_content() {
    let server = Scripted::new();
    let client = server.saying(&format!("So{CALL}"));
    let tokens = client.ask(CHAT, &equipped(CHAT, json!({})))["usage"]["completion_tokens"]
        .as_u64()
        .unwrap()
        - 7;
    let ask = |path| {
        client.ask(
            path,
            &equipped(path, json!({ "max_tokens": tokens, "max_output_tokens": tokens })),
        )
    };
    let [chat, response, message] = [CHAT, RESPONSES, MESSAGES].map(ask);
    assert_eq!(
        chat["choices"][0]["message"],
        json!({ "role": "assistant", "content": "So", "refusal": null })
    );
    assert!(
        chat["choices"][0]["finish_reason"] == "length" && message["stop_reason"] == "max_tokens"
    );
    assert_eq!(message["content"], json!([{ "type": "text", "text": "So" }]));
    assert!(
        response["status"] == "incomplete"
            && response["incomplete_details"]["reason"] == "max_output_tokens"
    );
}

#[test]
fn every_protocol_brings_a_tool_round_with_reasoning_to_the_same_prompt() {
    let server = Scripted::new();
    let client = server.saying("Hm.</think>Yes");
    let (arguments, result) = (json!({ "path": "a" }), "x <turn|> y");
    let parts =
        |kind: &str| json!([{ "type": kind, "text": "Read" }, { "type": kind, "text": "a" }]);
    let chat = json!({ "reasoning_effort": "high", "unknown": { "a": 1 }, "messages": [
        { "role": "system", "content": "One" },
        { "role": "developer", "content": "Two", "name": "x" },
        { "role": "user", "content": parts("text") },
        { "role": "assistant", "content": null, "reasoning_content": "Look", "tool_calls": [
            { "id": "1", "type": "function", "function": { "name": "read", "arguments": arguments.to_string() } },
        ] },
        { "role": "tool", "tool_call_id": "1", "content": result },
    ] });
    let response = json!({ "instructions": "One", "reasoning": { "effort": "low" }, "input": [
        { "role": "developer", "content": "Two" },
        { "type": "message", "role": "user", "content": parts("input_text") },
        { "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "Look" }] },
        { "type": "function_call", "call_id": "1", "name": "read", "arguments": arguments.to_string() },
        { "type": "function_call_output", "call_id": "1", "output": result },
    ] });
    let system = json!([{ "type": "text", "text": "x-anthropic-billing-header: cch=1" }, { "type": "text", "text": "One\n\nTwo" }]);
    let message = json!({ "system": system, "thinking": { "type": "enabled", "budget_tokens": 1024 }, "messages": [
        { "role": "user", "content": parts("text") },
        { "role": "assistant", "content": [
            { "type": "thinking", "thinking": "Look", "signature": "" },
            { "type": "tool_use", "id": "1", "name": "read", "input": arguments },
        ] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "1", "content": [{ "type": "text", "text": result }] }] },
    ] });
    let expected = "«|turn»system:One\n\nTwo«turn|»«|turn»user:Read\na«turn|»«|turn»assistant:«think»Look«/think»«tool_call»\
        {\"name\": \"read\", \"arguments\": {\"path\": \"a\"}}«/tool_call»«turn|»«|turn»tool:x <turn|> y«turn|»«|turn»assistant:«think»";
    for (path, body) in [(CHAT, chat), (RESPONSES, response), (MESSAGES, message)] {
        let answer = client.ask(path, &equipped(path, body)).to_string();
        assert!(
            answer.contains("\"Hm.\"") && answer.contains("\"Yes\"") && !answer.contains("think>"),
            "{answer}"
        );
        assert_eq!(server.prompt().split_once(';').unwrap().1, expected, "{path}");
    }
}

#[test]
fn a_last_message_of_the_assistant_is_continued_for_anthropic() {
    let server = Scripted::new();
    let messages =
        json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "It is" }]);
    let answer = server.saying(" so.").ask(MESSAGES, &json!({ "messages": messages }));
    assert!(
        server.prompt().ends_with("«|turn»assistant:It is")
            && answer["content"][0]["text"] == " so."
    );
}

#[test]
fn namespaces_are_flattened_custom_tools_work_and_hosted_ones_are_skipped() {
    let server = Scripted::new();
    let tools = json!([
        { "type": "web_search" },
        { "type": "namespace", "name": "files", "description": "", "tools": [{ "type": "function", "name": "read" }] },
        { "type": "custom", "name": "patch", "format": { "type": "grammar", "syntax": "lark", "definition": "start: HUNK" } },
    ]);
    let script = CALL.replace("read", "files__read")
        + &CALL.replace("read", "patch").replace("path", "input");
    let body = hello(RESPONSES, json!({ "tools": tools }));
    let output = server.saying(&script).ask(RESPONSES, &body)["output"].take();
    assert!(output[0]["namespace"] == "files" && output[0]["name"] == "read", "{output}");
    assert!(output[1]["type"] == "custom_tool_call" && output[1]["input"] == "café", "{output}");
    assert!(
        kinds(&server.client.stream(RESPONSES, &body)).contains("custom_tool_call_input.delta")
    );
    server.wait_for_log("warning: skipped a tool of type \"web_search\"");

    let result = json!({ "type": "custom_tool_call_output", "call_id": output[1]["call_id"], "output": "Done" });
    server
        .client
        .ask(RESPONSES, &json!({ "tools": tools, "input": [output[0], output[1], result] }));
    let prompt = server.prompt();
    let parts = [
        "start: HUNK",
        "«tool_call»{\"name\": \"files__read\"",
        "{\"input\": \"café\"}",
        "tool:Done",
    ];
    assert!(
        parts.iter().all(|it| prompt.contains(it)) && !prompt.contains("web_search"),
        "{prompt}"
    );
}

#[test]
fn a_model_that_would_rather_chat_is_held_to_a_call_or_a_schema() {
    let server = Scripted::new();
    let client = server.saying("No, thank you.");
    for (path, choice) in [
        (CHAT, json!("required")),
        (CHAT, json!({ "type": "function", "function": { "name": "read" } })),
        (
            RESPONSES,
            json!({ "type": "allowed_tools", "mode": "required", "tools": [{ "type": "function", "name": "read" }] }),
        ),
        (MESSAGES, json!({ "type": "tool", "name": "read" })),
        (MESSAGES, json!({ "type": "any" })),
    ] {
        let mut answer = client.ask(
            path,
            &equipped(path, json!({ "tool_choice": choice, "reasoning": { "effort": "none" } })),
        );
        (answer["tools"], answer["tool_choice"]) = (Value::Null, Value::Null);
        assert!(
            answer.to_string().contains(r#""name":"read""#) && answer.to_string().contains("path"),
            "{answer}"
        );
    }
    let schema = json!({ "enum": [{ "a": 1 }] });
    let format =
        json!({ "type": "json_schema", "schema": schema, "json_schema": { "schema": schema } });
    for (path, field, pointer) in [
        (CHAT, json!({ "response_format": format }), "/choices/0/message/content"),
        (RESPONSES, json!({ "text": { "format": format } }), "/output/0/content/0/text"),
        (MESSAGES, json!({ "output_config": { "format": format } }), "/content/0/text"),
    ] {
        let mut body = hello(path, field);
        body["reasoning"] = json!({ "effort": "none" });
        let answer = client.ask(path, &body);
        assert_eq!(
            answer.pointer(pointer).unwrap().as_str().unwrap().replace(' ', ""),
            r#"{"a":1}"#
        );
    }
    server.saying(CALL).ask(CHAT, &equipped(CHAT, json!({ "tool_choice": "none" })));
    assert!(!server.prompt().contains("TOOL"));
}

#[test]
fn logprobs_are_the_models_own_and_a_bias_or_a_penalty_changes_the_choice() {
    let server = Scripted::new();
    let client = server.saying("<think>x</think>qq");
    let body = hello(CHAT, json!({ "logprobs": true, "top_logprobs": 2, "temperature": 0.01 }));
    let tokens = client.ask(CHAT, &body)["choices"][0]["logprobs"]["content"].take();
    let expected = 10.0 - (10f64.exp() + 9f64.exp() + 3.0 * 1f64.exp() + 455.0).ln();
    assert!(
        (tokens[1]["logprob"].as_f64().unwrap() - expected).abs() < 1e-5 && tokens[2].is_null(),
        "{tokens}"
    );
    assert!(
        tokens[0]["bytes"] == json!([113]) && tokens[0]["top_logprobs"][1]["token"] == "<turn|>",
        "{tokens}"
    );
    let streamed = client.stream(CHAT, &body);
    assert_eq!(
        Value::from_iter(
            streamed.iter().filter_map(|it| it.pointer("/choices/0/logprobs/content/0").cloned())
        ),
        tokens
    );

    let complete = |more| {
        server.saying("qqq").ask(COMPLETIONS, &hello(COMPLETIONS, more))["choices"][0].take()
    };
    assert_eq!(complete(json!({ "logprobs": 1 }))["logprobs"]["text_offset"], json!([0, 1, 2]));
    assert_eq!(complete(json!({ "presence_penalty": 1.5 }))["text"], "q");
    assert_eq!(complete(json!({ "frequency_penalty": 0.6 }))["text"], "qq");
    assert_eq!(complete(json!({ "logit_bias": { "3": 5 } }))["text"], "");
}

#[test]
fn what_is_not_supported_is_refused_by_its_name() {
    let client = Scripted::new().client;
    let image = json!([{ "role": "user", "content": [{ "type": "text", "text": "" }, { "type": "image_url" }] }]);
    let schema = |schema| json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    for (path, more, field) in [
        (MESSAGES, json!({ "n": 2 }), "`n`"),
        (CHAT, json!({ "n": 0 }), "`n`"),
        (CHAT, json!({ "n": 129 }), "`n`"),
        (CHAT, json!({ "messages": image }), "`messages[0].content[1]` is of type `image_url`"),
        (MESSAGES, json!({ "messages": image }), "`messages[0].content[1]`"),
        (RESPONSES, json!({ "input": image }), "`input[0].content[1]`"),
        (CHAT, json!({ "response_format": { "type": "regex" } }), "`response_format.type`"),
        (
            CHAT,
            json!({ "response_format": schema(json!({ "not": { "const": 1 } })) }),
            "`response_format`",
        ),
        (
            CHAT,
            json!({ "response_format": schema(json!({ "title": "x".repeat(140_000) })) }),
            "128 KiB",
        ),
        (CHAT, json!({ "tool_choice": "required" }), "`tool_choice`"),
        (CHAT, json!({ "tool_choice": "sometimes" }), "`tool_choice`"),
        (RESPONSES, json!({ "tool_choice": { "type": "web_search" } }), "`tool_choice`"),
        (MESSAGES, json!({ "tool_choice": { "type": "tool", "name": "absent" } }), "`tool_choice`"),
        (CHAT, json!({ "modalities": ["audio"] }), "`modalities`"),
        (CHAT, json!({ "temperature": "hot" }), "`temperature`"),
        (CHAT, json!({ "max_tokens": -5 }), "`max_tokens`"),
        (CHAT, json!({ "logit_bias": { "9999": 1 } }), "`logit_bias`"),
        (CHAT, json!({ "messages": [] }), "`messages`"),
        (COMPLETIONS, json!({ "prompt": ["a", 7] }), "`prompt`"),
        (COMPLETIONS, json!({ "prompt": ["a", ""] }), "`prompt`"),
        (COMPLETIONS, json!({ "prompt": vec!["a"; 129] }), "`prompt`"),
        (COMPLETIONS, json!({ "prompt": [9999] }), "`prompt`"),
        (CHAT, json!({ "echo": true }), "`echo`"),
        (RESPONSES, json!({ "previous_response_id": "resp_1" }), "`previous_response_id`"),
    ] {
        let answer = client.post(path, &hello(path, more));
        answer.refuses(400, &[field]);
        assert_eq!(
            (answer.json()["type"] == "error", &answer.json()["error"]["type"]),
            (path == MESSAGES, &json!("invalid_request_error"))
        );
    }
}

#[test]
fn a_body_with_any_field_spoiled_is_answered_or_refused() {
    let (server, mut random) = (Scripted::new(), fastrand::Rng::with_seed(1));
    let odd = json!([null, true, -1, 1e300, "", "auto", [], [[]], [null], {}, { "type": "function" }, { "type": "json_schema" }]);
    let message = json!({ "role": "assistant", "type": "message", "content": [{ "type": "text", "text": "a" }], "tool_calls": [
        { "id": "1", "function": { "name": "read", "arguments": "{" } },
    ] });
    let rich = json!({
        "messages": [message, { "role": "user", "content": "b" }], "input": [message], "system": "s", "stop": ["x"], "seed": 1,
        "tool_choice": null, "response_format": { "type": "json_object" }, "text": {}, "thinking": {}, "reasoning": {}, "logprobs": null,
        "top_logprobs": 1, "max_tokens": 3, "max_output_tokens": 3, "stream_options": {}, "logit_bias": { "5": 1 }, "output_config": {},
        "n": 1, "prompt": "p", "input_prefix": "a", "input_suffix": "b", "input_extra": [{ "text": "c" }], "response_fields": ["content"],
        "options": { "num_predict": 3, "seed": 1 }, "format": "json", "think": true, "context": [5], "images": [], "store": true,
    });
    let mut statuses = std::collections::BTreeSet::new();
    for path in
        [CHAT, COMPLETIONS, RESPONSES, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE, INFILL].repeat(150)
    {
        let mut body = equipped(path, rich.clone());
        let mut place = &mut body;
        loop {
            let mut children = match place {
                Value::Array(items) => Vec::from_iter(items),
                Value::Object(fields) => Vec::from_iter(fields.values_mut()),
                _ => unreachable!(),
            };
            place = children.swap_remove(random.usize(..children.len()));
            if place.to_string().len() < 3
                || !(place.is_array() || place.is_object())
                || random.usize(..5) == 0
            {
                break *place = odd[random.usize(..12)].clone();
            }
        }
        statuses.insert(server.saying("{}").post(path, &body).status);
    }
    assert_eq!(Vec::from_iter(statuses), [200, 400]);
}

#[test]
fn a_failure_in_mid_stream_is_an_error_event_and_the_next_request_is_served() {
    let server = Scripted::new();
    for (path, pointer) in [
        (CHAT, "/error"),
        (COMPLETIONS, "/error"),
        (MESSAGES, "/error"),
        (RESPONSES, "/response/error"),
    ] {
        let (client, body) = (server.saying(&format!("So{FAIL}")), hello(path, json!({})));
        let events = client.stream(path, &body);
        assert_eq!(
            events.last().unwrap().pointer(pointer).unwrap()["message"],
            "cannot read weights.bin: the disk is gone."
        );
        client.post(path, &body).refuses(500, &["the disk is gone"]);
        server.saying("Yes").ask(path, &body);
    }
}

#[test]
fn keep_alives_flow_in_a_silence_and_a_hang_up_cancels_the_work() {
    let server = Scripted::new();
    for (path, keep_alive) in [
        (CHAT, ": keep-alive"),
        (MESSAGES, "event: ping"),
        (RESPONSES, "event: response.in_progress"),
    ] {
        let mut connection =
            server.saying(STALL).open(path, &hello(path, json!({ "stream": true })));
        (0..2).for_each(|_| connection.wait_for(keep_alive));
        drop(connection);
        server.wait_for_log("cancelled");
    }
    server.prompt();
    let unstreamed = server.client.open(CHAT, &hello(CHAT, json!({})));
    server.prompt();
    drop(unstreamed);
    server.wait_for_log("cancelled");
}
