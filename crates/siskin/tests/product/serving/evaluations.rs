//! `echo`, several prompts and `n`.

use serde_json::{Value, json};
use siskin::Device;

use super::client::{CHAT, COMPLETIONS, Client, hello};
use super::process::{Serving, prose};
use super::protocols::joined;
use super::scripted::{FAIL, STALL, Scripted};
use crate::support::{Siskin, fixture, load};

fn choices(client: Client, path: &str, body: Value) -> Vec<Value> {
    serde_json::from_value(client.ask(path, &body)["choices"].take()).unwrap()
}

fn list<'a>(choice: &'a Value, key: &str) -> &'a [Value] {
    choice["logprobs"][key].as_array().unwrap()
}

/// The chunks' choices that belong to one answer.
fn parts(events: &[Value], index: usize) -> Vec<Value> {
    events.iter().map(|it| it["choices"][0].clone()).filter(|it| it["index"] == index).collect()
}

#[test]
fn an_echo_has_the_scores_of_its_prompt_alone_or_among_others_cold_or_cached() {
    let (siskin, path) = (Siskin::new(), fixture("granite/hf"));
    let (server, mut model) =
        (Serving::start(&siskin, &path, &["--context=1024"]), load(&path, Device::Cpu));
    let tokens = model.tokenize(&prose()).unwrap();
    let prompts = [&tokens[..300], &tokens[..1], &tokens[..120]];
    let body = |prompt: Value| json!({ "prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0 });
    let cold = choices(server.client, COMPLETIONS, body(json!(prompts[0]))).remove(0);
    let all = choices(server.client, COMPLETIONS, body(json!(prompts)));
    assert_eq!(all[0], cold);

    for (index, (prompt, choice)) in prompts.iter().zip(&all).enumerate() {
        let (logprobs, top) = (list(choice, "token_logprobs"), list(choice, "top_logprobs"));
        assert!(choice["index"] == index && logprobs[0].is_null() && top[0].is_null());
        assert_eq!(logprobs.len(), prompt.len() + 1);
        let Ok(score) = model.score(prompt, None) else { continue };
        let echoed = logprobs[1..prompt.len()].iter().map(|it| it.as_f64().unwrap() as f32);
        assert_eq!(Vec::from_iter(echoed), score.logprobs);
        for at in 1..prompt.len() {
            let greatest =
                top[at].as_object().unwrap().values().filter_map(Value::as_f64).reduce(f64::max);
            assert_eq!(greatest == logprobs[at].as_f64(), score.top[at - 1] == prompt[at]);
        }
    }

    let events = server.client.stream(COMPLETIONS, &body(json!(prompts)));
    for (index, choice) in all.iter().enumerate() {
        let parts = parts(&events, index);
        let streamed =
            Vec::from_iter(parts.iter().flat_map(|it| list(it, "token_logprobs")).cloned());
        assert!(
            streamed == list(choice, "token_logprobs") && choice["text"] == joined(&parts, "/text")
        );
    }
}

#[test]
fn an_echos_tokens_spell_its_text_and_include_the_one_that_ends_the_answer() {
    // Gemma's tokenizer puts a start token first.
    let (siskin, text) = (Siskin::new(), "Where do siskins nest?");
    let server = Serving::start(&siskin, &fixture("gemma4/hf"), &[]);
    let ask = |more| choices(server.client, COMPLETIONS, hello(COMPLETIONS, more)).remove(0);
    let choice = ask(json!({ "prompt": text, "echo": true, "logprobs": 0, "max_tokens": 0 }));
    let tokens = list(&choice, "tokens");
    assert!(choice["text"] == text && tokens[0] == "" && joined(tokens, "") == text, "{choice}");
    for (token, offset) in tokens.iter().zip(list(&choice, "text_offset")) {
        assert!(text[offset.as_u64().unwrap() as usize..].starts_with(token.as_str().unwrap()));
    }

    let ends = json!({ "logit_bias": { "70": 100 }, "stop_token_ids": [70], "prompt": text, "echo": true, "logprobs": 0 });
    let ended = ask(ends);
    assert!(ended["text"] == text && ended["finish_reason"] == "stop");
    assert_eq!(list(&ended, "token_logprobs").len(), tokens.len() + 1);
    let plain = ask(json!({ "prompt": text, "echo": true, "max_tokens": 0 }));
    assert!(plain["text"] == text && plain["logprobs"].is_null());
}

#[test]
fn n_answers_are_those_of_consecutive_seeds_and_their_prompt_counts_once() {
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture("granite/hf"), &["--parallel=2"]);
    for (path, logprobs, text) in
        [(CHAT, json!(true), "/message/content"), (COMPLETIONS, json!(2), "/text")]
    {
        let body = |n: usize, seed: usize| {
            hello(
                path,
                json!({ "n": n, "seed": seed, "temperature": 2, "max_tokens": 6, "ignore_eos": true, "logprobs": logprobs }),
            )
        };
        let all = server.client.ask(path, &body(5, 40));
        for index in 0..5 {
            let mut alone = server.client.ask(path, &body(1, 40 + index));
            alone["choices"][0]["index"] = index.into();
            assert_eq!(all["choices"][index], alone["choices"][0]);
            assert_eq!(all["usage"]["prompt_tokens"], alone["usage"]["prompt_tokens"]);
        }
        assert_ne!(all["choices"][0].pointer(text), all["choices"][1].pointer(text));
        assert_eq!(all["usage"]["completion_tokens"], 30);
    }
}

#[test]
fn a_stream_of_several_answers_ends_once_and_so_does_one_that_fails_or_is_left() {
    let server = Scripted::new();
    let body = hello(
        CHAT,
        json!({ "n": 3, "stream_options": { "include_usage": true }, "guided_choice": ["Yes"] }),
    );
    let events = server.saying("Yes").stream(CHAT, &body);
    for parts in (0..3).map(|index| parts(&events, index)) {
        assert!(
            parts[0]["delta"]["role"] == "assistant" && joined(&parts, "/finish_reason") == "stop"
        );
        assert_eq!(joined(&parts, "/delta/content"), "Yes");
    }
    let ends = events.iter().filter(|it| *it == "[DONE]" || it["usage"].is_object());
    assert!(ends.eq(&events[events.len() - 2..]));

    let events = server.saying(FAIL).stream(CHAT, &body);
    assert!(events.iter().filter(|it| it["error"].is_object()).eq(events.last()));
    server.client.post(CHAT, &body).refuses(500, &["the disk is gone"]);

    let server = Scripted::new();
    let connection = server.saying(STALL).open(CHAT, &body);
    server.prompt();
    drop(connection);
    (0..3).for_each(|_| server.wait_for_log("cancelled"));
}

#[test]
fn more_answers_than_the_memory_could_ever_hold_are_not_told_to_try_again() {
    let body = hello(CHAT, json!({ "n": 128, "top_logprobs": 20 }));
    Scripted::new().client.post(CHAT, &body).refuses(413, &["Raise --memory"]);
}
