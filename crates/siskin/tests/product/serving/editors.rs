//! Fill in the middle: `suffix`, and `/infill`.

use serde_json::{Value, json};

use super::client::{COMPLETIONS, hello};
use super::ollama_answers::OLLAMA_GENERATE;
use super::process::Serving;
use super::protocols::joined;
use super::scripted::Scripted;
use crate::support::{Siskin, fixture};

pub const INFILL: &str = "/infill";

fn at_cursor(more: Value) -> Value {
    let mut body = hello(COMPLETIONS, more);
    (body["input_prefix"], body["prompt"], body["input_suffix"]) =
        (json!("a\n"), json!("b"), json!("c"));
    body
}

#[test]
fn every_route_makes_one_prompt_in_which_the_codes_markers_stay_text() {
    let server = Scripted::new();
    let client = server.saying("So<|file_sep|>more");
    let (prefix, suffix) = ("a<|fim_middle|>", "b");
    for (path, body, text) in [
        (COMPLETIONS, json!({ "prompt": prefix, "suffix": suffix }), "/choices/0/text"),
        (
            OLLAMA_GENERATE,
            json!({ "prompt": prefix, "suffix": suffix, "stream": false }),
            "/response",
        ),
        (INFILL, json!({ "input_prefix": prefix, "input_suffix": suffix }), "/content"),
    ] {
        assert_eq!(client.ask(path, &body).pointer(text).unwrap(), "So");
        assert_eq!(server.prompt(), "«|fim_prefix|»a<|fim_middle|>«|fim_suffix|»b«|fim_middle|»");
    }
    client.ask(OLLAMA_GENERATE, &json!({ "prompt": "", "suffix": "b", "stream": false }));
    assert_eq!(server.prompt(), "«|fim_prefix|»«|fim_suffix|»b«|fim_middle|»");
    client.post(COMPLETIONS, &json!({ "prompt": [5], "suffix": "b" })).refuses(400, &["`suffix`"]);
}

#[test]
fn a_model_without_the_markers_is_refused() {
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture("granite/hf"), &[]);
    let body = hello(COMPLETIONS, json!({ "suffix": "b" }));
    server.client.post(COMPLETIONS, &body).refuses(400, &["`suffix`", "code model"]);
    server
        .client
        .post(INFILL, &at_cursor(json!({})))
        .refuses(400, &["`input_suffix`", "code model"]);
}

#[test]
fn infill_takes_what_llama_vim_sends() {
    let server = Scripted::new();
    let client = server.saying("x\n  y\n z");
    let body = at_cursor(json!({
        "input_extra": [{ "filename": "f.py", "text": "d\n", "time": [1, 2] }], "id_slot": 0, "n_predict": 128, "n_cmpl": 1,
        "n_indent": 2, "stop": [], "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "temperature": 0,
        "cache_prompt": true, "t_max_prompt_ms": 500, "t_max_predict_ms": 1e9,
        "response_fields": ["content", "timings/cache_n", "truncated", "stop_type", "absent"],
    }));
    let expected = json!({ "content": "x\n  y\n ", "timings/cache_n": 3, "truncated": false, "stop_type": "limit" });
    assert_eq!(client.ask(INFILL, &body), expected);
    let files = "«|repo_name|»project\n«|file_sep|»f.py\nd\n«|file_sep|»file\n";
    assert_eq!(server.prompt(), format!("{files}«|fim_prefix|»a\nb«|fim_suffix|»c«|fim_middle|»"));

    // A nanosecond has passed once the second token is there.
    let hurried =
        server.saying("qqq\nq").ask(INFILL, &at_cursor(json!({ "t_max_predict_ms": 1e-6 })));
    assert_eq!(hurried["content"], "qqq\n");
    let events = client.stream(INFILL, &at_cursor(json!({ "stop": ["\n"] })));
    assert_eq!(
        (joined(&events, "/content"), joined(&events, "/stopping_word")),
        ("qqq".into(), "\n".into())
    );
    assert!(events.iter().filter(|it| it["stop"] == true).eq(events.last()));
    let both = client.ask(INFILL, &at_cursor(json!({ "n_cmpl": 2, "n_probs": 1 })));
    assert!(both[1]["index"] == 1 && both[1]["completion_probabilities"][0]["token"] == "q");
}

#[test]
fn the_oldest_other_files_make_way_and_the_code_at_the_cursor_is_never_cut() {
    let server = Scripted::new();
    let file = |at: usize| json!({ "filename": format!("#{at}#"), "text": "q".repeat(600) });
    let mut body = at_cursor(json!({ "input_extra": Value::from_iter((0..5).map(file)) }));
    assert_eq!(server.saying("So").ask(INFILL, &body)["truncated"], true);
    let prompt = server.prompt();
    assert_eq!(["#2#", "#3#", "#4#"].map(|it| prompt.contains(it)), [false, true, true]);
    body["input_prefix"] = "q".repeat(2000).into();
    server.client.post(INFILL, &body).refuses(400, &["too long"]);
}
