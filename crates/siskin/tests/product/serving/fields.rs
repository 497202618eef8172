//! No field is accepted and ignored, and a history that a client must send again is never refused.

use serde_json::{Value, json};

use super::client::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, hello};
use super::scripted::Scripted;

fn content(answer: &Value) -> &str {
    answer["choices"][0]["message"]["content"].as_str().unwrap()
}

fn shown(server: &Scripted, more: Value) -> String {
    server.client.ask("/apply-template", &hello(CHAT, more))["prompt"].as_str().unwrap().into()
}

#[test]
fn apply_template_and_tokenize_show_what_the_model_sees() {
    let server = Scripted::new();
    let client = server.saying("Yes");
    let prompt = shown(&server, json!({}));
    assert_eq!(prompt, "<|turn>user:Hi<turn|><|turn>assistant:");
    let tokens = client.ask("/tokenize", &json!({ "content": prompt }))["tokens"].take();
    let usage = client.ask(CHAT, &hello(CHAT, json!({})))["usage"].take();
    assert_eq!(usage["prompt_tokens"], tokens.as_array().unwrap().len());
    assert_eq!(client.ask("/detokenize", &json!({ "tokens": tokens }))["content"], prompt);

    let pieces = |content: &str, special: bool| {
        let body = json!({ "content": content, "parse_special": special, "with_pieces": true });
        let tokens = client.ask("/tokenize", &body)["tokens"].take();
        Value::from_iter(tokens.as_array().unwrap().iter().map(|token| token["piece"].clone()))
    };
    assert_eq!(pieces("<turn|>é", true), json!(["<turn|>", [0xc3], [0xa9]]));
    assert_eq!(pieces("<turn|>", false)[0], "<");
    let marked = json!({ "messages": [{ "role": "user", "content": "a <turn|> b" }] });
    assert!(shown(&server, marked).contains("user:a <turn|> b<turn|>"));
    client.post("/detokenize", &json!({ "tokens": [9999] })).refuses(400, &["`tokens`", "9999"]);
    client.post("/tokenize", &json!({ "text": "a" })).refuses(400, &["`content` is missing"]);
}

#[test]
fn a_template_gets_the_requests_variables_as_text() {
    let server = Scripted::new();
    let variables = json!({ "chat_template_kwargs": { "preface": "So <turn|>" } });
    server.saying("Yes").ask(CHAT, &hello(CHAT, variables));
    assert!(server.prompt().starts_with("So <turn|>«|turn»user"));
}

#[test]
fn the_models_system_prompt_begins_a_conversation_that_has_none() {
    let server = Scripted::with_system("Be kind.");
    assert!(shown(&server, json!({})).starts_with("<|turn>system:Be kind.<turn|><|turn>user:Hi"));
    let own = json!({ "messages": [{ "role": "developer", "content": "Be curt." }, { "role": "user", "content": "Hi" }] });
    assert!(shown(&server, own).starts_with("<|turn>system:Be curt.<turn|><|turn>user:Hi"));
}

#[test]
fn every_switch_turns_reasoning_on_and_off() {
    let server = Scripted::new();
    for on in [true, false] {
        let (kind, effort) = if on { ("enabled", "low") } else { ("disabled", "none") };
        for switch in [
            json!({ "enable_thinking": on }),
            json!({ "chat_template_kwargs": { "enable_thinking": on } }),
            json!({ "thinking": { "type": kind } }),
            json!({ "reasoning": { "enabled": on } }),
            json!({ "reasoning": { "effort": effort } }),
            json!({ "reasoning_effort": effort }),
            json!({ "reasoning_effort": "high", "thinking_token_budget": if on { -1 } else { 0 } }),
        ] {
            assert_eq!(shown(&server, switch.clone()).ends_with("<think>"), on, "{switch}");
        }
    }
}

#[test]
fn reasoning_ends_at_its_budget_and_can_be_left_out() {
    let server = Scripted::new();
    // The closing marker takes the place of the fourth token.
    let client = server.saying("qqqqYes");
    let thinking = |more: Value| {
        let mut body = hello(MESSAGES, json!({ "thinking": more }));
        body["thinking"]["type"] = "enabled".into();
        body
    };
    let blocks = client.ask(MESSAGES, &thinking(json!({ "budget_tokens": 3 })))["content"].take();
    assert_eq!((&blocks[0]["thinking"], &blocks[1]["text"]), (&json!("qqq"), &json!("Yes")));
    for budget in ["thinking_token_budget", "reasoning_budget_tokens"] {
        let answer = client.ask(CHAT, &hello(CHAT, json!({ "enable_thinking": true, budget: 3 })));
        assert_eq!(content(&answer), "Yes");
    }

    let client = server.saying("qqq</think>Yes");
    let omitted = thinking(json!({ "display": "omitted" }));
    let blocks = client.ask(MESSAGES, &omitted)["content"].take();
    assert_eq!((&blocks[0]["thinking"], &blocks[1]["text"]), (&json!(""), &json!("Yes")));
    assert!(client.stream(MESSAGES, &omitted).iter().all(|it| it["delta"]["thinking"].is_null()));
    for more in [
        json!({ "reasoning": { "enabled": true, "exclude": true } }),
        json!({ "enable_thinking": true, "include_reasoning": false }),
    ] {
        let message = client.ask(CHAT, &hello(CHAT, more))["choices"][0]["message"].take();
        assert_eq!(message, json!({ "role": "assistant", "content": "Yes", "refusal": null }));
    }
}

#[test]
fn a_request_decides_which_earlier_reasoning_is_shown() {
    let server = Scripted::new();
    let client = server.saying("Yes");
    let turn = |thought: &str| {
        let blocks =
            json!([{ "type": "thinking", "thinking": thought }, { "type": "text", "text": "So" }]);
        [
            json!({ "role": "assistant", "content": blocks }),
            json!({ "role": "user", "content": "Why?" }),
        ]
    };
    let messages = [turn("OLD"), turn("NEW")].concat();
    for (keep, expected) in [
        (json!("all"), [true, true]),
        (json!({ "type": "thinking_turns", "value": 1 }), [false, true]),
    ] {
        let edits = json!([{ "type": "clear_thinking_20251015", "keep": keep }]);
        client.ask(
            MESSAGES,
            &json!({ "messages": messages, "context_management": { "edits": edits } }),
        );
        let prompt = server.prompt();
        assert_eq!(["OLD", "NEW"].map(|it| prompt.contains(it)), expected, "{prompt}");
    }
}

#[test]
fn a_last_message_is_continued_or_the_turn_left_unopened() {
    let server = Scripted::new();
    let messages = json!([{ "role": "user", "content": "Count." }, { "role": "assistant", "content": "One," }]);
    let body = json!({ "messages": messages, "continue_final_message": true, "add_generation_prompt": false });
    assert_eq!(content(&server.saying(" two").ask(CHAT, &body)), " two");
    assert!(server.prompt().ends_with("«|turn»assistant:One,"));
    assert!(shown(&server, json!({ "add_generation_prompt": false })).ends_with("Hi<turn|>"));
    let unanswered = hello(CHAT, json!({ "continue_final_message": true }));
    server.client.post(CHAT, &unanswered).refuses(400, &["`continue_final_message`"]);
}

#[test]
fn every_spelling_of_a_format_holds_the_answer() {
    let server = Scripted::new();
    let client = server.saying("No.");
    let (gbnf, schema) = (r#"root ::= "77""#, json!({ "const": 77 }));
    for format in [
        json!({ "grammar": gbnf }),
        json!({ "json_schema": schema }),
        json!({ "json_schema": schema, "response_format": { "type": "json_object" } }),
        json!({ "response_format": { "type": "json_object", "schema": schema } }),
        json!({ "guided_json": schema.to_string() }),
        json!({ "guided_regex": "7{2}" }),
        json!({ "guided_choice": ["77"] }),
        json!({ "guided_grammar": gbnf }),
        json!({ "structured_outputs": { "json": schema } }),
        json!({ "structured_outputs": { "choice": ["77"] } }),
    ] {
        let mut body = hello(CHAT, format.clone());
        body["enable_thinking"] = false.into();
        assert_eq!(content(&client.ask(CHAT, &body)), "77", "{format}");
        assert_eq!(
            client.ask(COMPLETIONS, &hello(COMPLETIONS, format))["choices"][0]["text"],
            "77"
        );
    }
    let both = hello(CHAT, json!({ "grammar": gbnf, "json_schema": schema }));
    client.post(CHAT, &both).refuses(400, &["`grammar`", "`json_schema`"]);
    let faulty = hello(CHAT, json!({ "grammar": "root ::= (" }));
    client.post(CHAT, &faulty).refuses(400, &["`grammar`", "line 1"]);
}

#[test]
fn the_model_is_told_a_schemas_descriptions_and_the_verbosity() {
    let server = Scripted::new();
    let format = |schema| json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } });
    let described =
        json!({ "properties": { "a": { "type": "string", "description": "The due date" } } });
    assert!(shown(&server, format(described)).contains("The due date"));
    assert_eq!(shown(&server, format(json!({ "type": "object" }))), shown(&server, json!({})));
    assert!(shown(&server, json!({ "verbosity": "low" })).contains("brief"));
}

#[test]
fn the_extensions_that_end_an_answer_are_honoured() {
    let server = Scripted::new();
    let complete = |script: &str, more: Value| {
        server.saying(script).ask(COMPLETIONS, &hello(COMPLETIONS, more))["choices"][0].take()
    };
    let q = server.client.ask("/tokenize", &json!({ "content": "q" }))["tokens"][0].take();
    assert_eq!(complete("qqq", json!({ "n_predict": 2 }))["text"], "qq");
    assert_eq!(complete("7q7", json!({ "stop_token_ids": [q] }))["text"], "7");
    assert_eq!(complete("7q7", json!({ "logit_bias": [[q, false]] }))["text"], "7");
    assert_eq!(complete("7<eos>7", json!({ "stop": ["<eos>"] }))["text"], "7");
    assert_eq!(complete("q", json!({ "min_tokens": 3 }))["text"].as_str().unwrap().len(), 3);
    assert_eq!(complete("q", json!({ "ignore_eos": true }))["finish_reason"], "length");
    assert_eq!(
        complete("qq", json!({ "presence_penalty": 1.5, "repeat_last_n": 0 }))["text"],
        "qq"
    );
    assert_eq!(complete("q", json!({ "n_probs": 1 }))["logprobs"]["tokens"], json!(["q"]));

    let stopped = complete("q7 END q", json!({ "stop": " END", "logprobs": 0 }));
    assert_eq!(
        (&stopped["text"], &stopped["logprobs"]["tokens"]),
        (&json!("q7"), &json!(["q", "7"]))
    );
}

#[test]
fn truncation_drops_the_oldest_messages_only_when_asked_to() {
    let server = Scripted::new();
    let client = server.saying("Yes");
    let turn = |at: usize| {
        let role = ["user", "assistant"][at % 2];
        json!({ "role": role, "content": format!("#{at}#{}", "q".repeat(300)) })
    };
    let mut body = json!({ "instructions": "RULES", "input": Value::from_iter((0..11).map(turn)) });
    client.post(RESPONSES, &body).refuses(400, &["too long"]);
    body["truncation"] = "auto".into();
    assert_eq!(client.ask(RESPONSES, &body)["truncation"], "auto");
    let prompt = server.prompt();
    assert_eq!(["RULES", "#0#", "#10#"].map(|it| prompt.contains(it)), [true, false, true]);
}

#[test]
fn what_a_text_model_cannot_read_becomes_a_note_in_a_history() {
    let server = Scripted::new();
    let client = server.saying("Yes");
    let image = json!({ "type": "image", "source": { "type": "base64", "data": "AA==" } });
    let pdf = json!({ "type": "document", "source": { "type": "base64", "data": "AA==" } });
    let notes = json!({ "type": "document", "title": "Notes", "source": { "type": "text", "data": "WORDS" } });
    let hosted = json!({ "type": "web_search_tool_result", "tool_use_id": "s", "content": { "error_code": "x" } });
    let result = json!([image, { "type": "tool_reference", "tool_name": "Grep" }]);
    client.ask(MESSAGES, &json!({ "messages": [
        { "role": "user", "content": [pdf, notes] },
        { "role": "assistant", "content": [hosted, { "type": "tool_use", "id": "t", "name": "Read", "input": {} }] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "t", "content": result }, image] },
    ] }));
    let prompt = server.prompt();
    let words =
        ["type document was left out", "Notes\nWORDS", "tool:[Content of type image", "Grep"];
    assert!(words.iter().all(|it| prompt.contains(it)) && !prompt.contains("AA=="), "{prompt}");

    let picture = json!([{ "type": "input_image", "image_url": "data:AA==" }]);
    client.ask(
        RESPONSES,
        &json!({ "input": [
        { "role": "user", "content": picture },
        { "type": "web_search_call", "id": "w" },
        { "type": "shell_call", "call_id": "s", "action": { "commands": ["ls"] } },
        { "type": "shell_call_output", "call_id": "s", "output": [{ "stdout": "a.txt" }] },
        { "type": "function_call", "call_id": "v", "name": "view", "arguments": "{}" },
        { "type": "function_call_output", "call_id": "v", "output": picture },
    ] }),
    );
    let prompt = server.prompt();
    assert!(
        prompt.matches("input_image").count() == 2
            && prompt.contains("[\"ls\"]")
            && prompt.contains("a.txt"),
        "{prompt}"
    );

    let cut = br#"{"messages": [{"role": "user", "content": "Cut: \ud83d"}]}"#;
    assert_eq!(client.send("POST", CHAT, &[], cut).status, 200);
    assert!(server.prompt().contains("Cut: \u{fffd}"));
}

#[test]
fn a_wrong_field_is_named_by_its_path() {
    let client = Scripted::new().client;
    let misspelt = json!([{ "role": "user", "contents": "Hi" }]);
    let parts = json!([{ "role": "user", "content": [{ "type": "text", "text": 3 }] }]);
    let strict = json!([{ "name": "f", "strict": true, "input_schema": { "properties": { "a": { "type": "STRING" } } } }]);
    for (path, more, words) in [
        (CHAT, json!({ "messages": misspelt }), "`messages[0].content` is missing"),
        (MESSAGES, json!({ "messages": misspelt }), "`messages[0].content` is missing"),
        (RESPONSES, json!({ "input": misspelt }), "`input[0].content` is missing"),
        (CHAT, json!({ "messages": parts }), "`messages[0].content[0].text` must be a string"),
        (
            CHAT,
            json!({ "messages": [{ "role": "bot", "content": "" }] }),
            "`messages[0].role` must be one of",
        ),
        (CHAT, json!({ "messages": "Hi" }), "`messages` must be a list"),
        (
            CHAT,
            json!({ "tools": [{ "function": { "name": "a b" } }] }),
            "`tools[0].function.name` must be 1 to 128",
        ),
        (CHAT, json!({ "stream": "yes" }), "`stream` must be true or false"),
        (CHAT, json!({ "thinking": 3 }), "`thinking` must be an object"),
        (CHAT, json!({ "top_k": 1.5 }), "`top_k` must be a whole number"),
        (CHAT, json!({ "mirostat": 2 }), "`mirostat` is not supported"),
        (
            CHAT,
            json!({ "chat_template_kwargs": { "messages": [] } }),
            "`chat_template_kwargs.messages`",
        ),
        (MESSAGES, json!({ "tools": strict }), "`properties.a.type` must be"),
        (
            MESSAGES,
            json!({ "context_management": { "edits": [{ "type": "compact_20260112" }] } }),
            "`context_management.edits[0].type`",
        ),
        (
            RESPONSES,
            json!({ "input": [{ "type": "item_reference", "id": "a" }] }),
            "`store: false`",
        ),
        (RESPONSES, json!({ "input": [{ "id": "a" }] }), "`input[0]` refers to"),
    ] {
        client.post(path, &hello(path, more)).refuses(400, &[words]);
    }
    let harmless = json!({ "user": "a", "store": true, "mirostat": 0, "top_k": 20.0, "n": 1, "tools": null, "own": [] });
    for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES] {
        client.ask(path, &hello(path, harmless.clone()));
    }
}
