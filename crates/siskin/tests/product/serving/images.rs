//! The ways in for images, with a tiny model.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::app::{CONVERSATION, app, with_models};
use super::client::{CHAT, MESSAGES, RESPONSES, hello};
use super::models::loaded;
use super::process::Serving;
use crate::support::{Siskin, fixture, temporary, text};

pub const SEEING: &str = "vision/gemma4/hf";

/// A GIF of one grey pixel.
pub fn gif(grey: u8) -> Vec<u8> {
    let pixel = b"\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02\x44\x01\0;";
    [&b"GIF89a\x01\0\x01\0\x80\0\0"[..], &[grey; 3], pixel].concat()
}

fn url(bytes: &[u8]) -> String {
    format!("data:image/gif;base64,{}", STANDARD.encode(bytes))
}

pub fn showing(bytes: &[u8]) -> Value {
    let parts = json!([{ "type": "image_url", "image_url": { "url": url(bytes) } }, { "type": "text", "text": "Hi" }]);
    json!({ "messages": [{ "role": "user", "content": parts }], "max_tokens": 1, "temperature": 0, "logprobs": true })
}

fn first_logprob(answer: &Value) -> f64 {
    answer["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap()
}

#[test]
fn every_protocol_shows_the_model_the_same_image() {
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture(SEEING), &[]);
    let (client, data) = (server.client, STANDARD.encode(gif(250)));
    let answer = client.ask(CHAT, &showing(&gif(250)));
    let (expected, tokens) = (first_logprob(&answer), &answer["usage"]["prompt_tokens"]);
    assert_ne!(first_logprob(&client.ask(CHAT, &showing(&gif(0)))), expected);

    let escaped =
        showing(&gif(250)).to_string().replace('/', r"\/").replace("base64,", r"base64,\n");
    let utf16 =
        Vec::from_iter(format!("\u{feff}{escaped}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(first_logprob(&client.send("POST", CHAT, &[], &utf16).json()), expected);
    let options = json!({ "num_predict": 1, "temperature": 0 });
    let body = json!({ "prompt": "Hi", "images": [data], "options": options, "stream": false });
    let ollamas = client.ask("/api/generate", &body);
    assert!(ollamas["prompt_eval_count"] == *tokens && ollamas["context"].is_null(), "{ollamas}");

    let image = json!({ "type": "image", "source": { "type": "base64", "data": data } });
    let count = |messages: Value| {
        let body = json!({ "messages": messages });
        client.ask(&format!("{MESSAGES}/count_tokens"), &body)["input_tokens"].as_u64().unwrap()
    };
    let [plain, shown] = [json!([]), json!([image])]
        .map(|content| count(json!([{ "role": "user", "content": content }])));
    let [empty, screenshot] = [json!([]), json!([image])].map(|content| {
        count(json!([
            { "role": "user", "content": "Look." },
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "t", "name": "look" }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "t", "content": content }] },
        ]))
    });
    assert!(
        shown > plain + 2 && screenshot - empty >= shown - plain,
        "{plain} {shown} {empty} {screenshot}"
    );

    // A stored response brings its image back, also to a model that has been unloaded since.
    let parts = json!([{ "type": "input_image", "image_url": url(&gif(250)) }, "Hi"]);
    let first = client.ask(
        RESPONSES,
        &json!({ "input": [{ "role": "user", "content": parts }], "max_output_tokens": 1 }),
    );
    assert_eq!(first["usage"]["input_tokens"], *tokens);
    siskin.succeeds(&["stop"]);
    let second = client.ask(
        RESPONSES,
        &json!({ "input": "And?", "previous_response_id": first["id"], "max_output_tokens": 1 }),
    );
    assert!(second["usage"]["input_tokens"].as_u64() > tokens.as_u64(), "{second}");

    let folder = temporary();
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    let line = |id, bytes: &[u8]| json!({ "custom_id": id, "url": CHAT, "body": showing(bytes) });
    let padded = [gif(250), vec![0; 5 << 20]].concat();
    fs::write(&input, format!("{}\n{}\n", line("a", &gif(0)[..31]), line("b", &padded))).unwrap();
    siskin.succeeds(&["batch", SEEING, text(&input), text(&output), "--device=cpu", "--threads=1"]);
    let results = fs::read_to_string(output).unwrap();
    let results =
        Vec::from_iter(results.lines().map(|it| it.parse::<Value>().unwrap()["response"].take()));
    assert!(results[0]["status_code"] == 400 && first_logprob(&results[1]["body"]) == expected);
}

#[test]
#[cfg(unix)]
fn an_image_is_encoded_once_wherever_it_stands_until_the_cache_is_cleared_or_damaged() {
    let siskin = Siskin::new();
    // Each prompt parts from the others before the image, and is long enough for the disk.
    let ask = |server: &Serving, word: &str, grey| {
        let mut body = showing(&gif(grey));
        let system = json!({ "role": "system", "content": format!("{word} ").repeat(40) });
        body["messages"].as_array_mut().unwrap().insert(0, system);
        first_logprob(&server.client.ask(CHAT, &body))
    };
    let start = |cache| Serving::start(&siskin, &fixture(SEEING), &["--vision", cache]);
    let encoded = |server: Serving| server.stop().matches("to encode").count();
    let words = ["north", "south", "east", "west"];

    let server = start("--prompt-cache=off");
    let cold = words.map(|word| ask(&server, word, 1));
    assert_eq!(encoded(server), 4);

    let server = start("--prompt-cache=disk");
    assert!(ask(&server, words[0], 1) == cold[0] && ask(&server, words[1], 1) == cold[1]);
    assert_ne!(ask(&server, words[1], 200), cold[1]);
    assert_eq!(encoded(server), 2);

    let server = start("--prompt-cache=disk");
    assert_eq!(ask(&server, words[2], 1), cold[2]);
    assert_eq!(encoded(server), 0);

    for file in fs::read_dir(siskin.home.path().join("prompts")).unwrap() {
        let path = file.unwrap().path();
        if path.extension().is_some_and(|it| it == "kv") {
            let mut bytes = fs::read(&path).unwrap();
            *bytes.iter_mut().nth_back(20).unwrap() ^= 1;
            fs::write(path, bytes).unwrap();
        }
    }
    let server = start("--prompt-cache=disk");
    assert_eq!(ask(&server, words[3], 1), cold[3]);
    siskin.succeeds(&["clear-cache"]);
    assert_eq!(ask(&server, words[0], 1), cold[0]);
    assert_eq!(encoded(server), 2);
}

#[test]
fn only_a_sound_inline_image_is_taken() {
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture(SEEING), &[]);
    let (client, part) = (server.client, "`messages[0].content[0]`");
    client.post(CHAT, &showing(b"plain text")).refuses(400, &[part, "PNG"]);
    client.post(CHAT, &showing(&gif(0)[..31])).refuses(400, &[part, "damaged"]);
    let file = siskin.home.path().join("grey.gif");
    fs::write(&file, gif(9)).unwrap();
    for address in
        [text(&file).into(), format!("file://{}", text(&file)), format!("http://{}/", client.0)]
    {
        let mut body = showing(b"");
        body["messages"][0]["content"][0]["image_url"]["url"] = (&*address).into();
        client.post(CHAT, &body).refuses(400, &[part, "no address"]);
        client
            .post("/api/generate", &json!({ "images": [address] }))
            .refuses(400, &["`images[0]`"]);
    }
    let images = vec![STANDARD.encode(gif(0)); 101];
    client.post("/api/generate", &json!({ "images": images })).refuses(400, &["101 images"]);
    client
        .post("/api/generate", &json!({ "images": images[..1], "raw": true }))
        .refuses(400, &["`raw`"]);
    // A text that spells an image stays text.
    let spelled = json!({ "messages": [{ "role": "user", "content": url(&gif(0)) }] });
    assert!(
        client.ask("/apply-template", &spelled)["prompt"].as_str().unwrap().contains(&url(&gif(0)))
    );
}

#[test]
fn the_encoder_is_installed_by_the_user_and_loaded_at_the_first_image_after_the_running_requests() {
    let siskin = Siskin::new();
    siskin.succeeds(&["pull", SEEING, "--name", "eyes"]);
    let (server, owner) = app(&siskin, &["eyes"]);
    let (client, image) = (server.client, showing(&gif(1)));
    let sight = || owner.get("/app/live").json()["loaded"]["plan"]["vision"].take();
    let sees = || {
        client.ask("/api/show", &json!({ "model": "eyes" }))["capabilities"]
            .to_string()
            .contains("vision")
    };
    client.post(CHAT, &image).refuses(400, &["`siskin pull eyes --vision`"]);
    assert!(sight() == "not_installed" && !sees());

    siskin.succeeds(&["pull", "eyes", "--vision"]);
    let long = json!({ "stream": true, "max_tokens": 1500, "logit_bias": { "70": 100 } });
    let mut running = client.open(CHAT, &hello(CHAT, long));
    running.wait_for("content");
    let rest = std::thread::spawn(|| running.rest());
    client.ask(CHAT, &image);
    let rest = rest.join().unwrap();
    assert!(rest.contains(r#""finish_reason":"length""#) && !rest.contains("error"));
    client.ask(CHAT, &hello(CHAT, json!({ "max_tokens": 1 })));
    assert!(sight() == "loaded" && sees());
}

#[test]
fn other_models_stay_beside_one_that_sees_only_if_that_leaves_room_for_a_photograph() {
    let siskin = with_models(&["granite"]);
    siskin.succeeds(&["pull", SEEING, "--name", "eyes", "--vision"]);
    let mut image = showing(&gif(1));
    image["model"] = "eyes".into();
    let words = hello(CHAT, json!({ "model": "granite", "max_tokens": 1 }));
    for (memory, count) in [("--memory=250MiB", 1), ("--memory=600MiB", 2)] {
        let server = Serving::command(&siskin, &["serve", "--context=2048", memory]);
        server.client.ask(CHAT, &words);
        for body in [&image, &words] {
            server.client.ask(CHAT, body);
            assert_eq!(loaded(server.client).len(), count, "{memory}");
        }
    }
}

#[test]
fn a_conversations_images_last_as_long_as_a_message_has_them() {
    let siskin = Siskin::new();
    let (_server, owner) = app(&siskin, &[]);
    let save = |revision, files: &[&str]| {
        let images =
            Vec::from_iter(files.iter().map(|file| json!({ "name": "a.gif", "file": file })));
        let messages = json!([{ "role": "user", "content": "", "images": images }]);
        owner.put(CONVERSATION, &json!({ "title": "", "revision": revision, "messages": messages }))
    };
    let upload =
        |file, bytes: &[u8]| owner.send("PUT", &format!("{CONVERSATION}/images/{file}"), bytes);
    let folder = siskin.home.path().join(CONVERSATION.trim_start_matches("/app/"));
    assert_eq!(upload("aaaaaaaa", &gif(1)).status, 410);
    save(0, &["../app-secret"]).refuses(400, &["`file`"]);
    assert_eq!(
        save(0, &["aaaaaaaa", "bbbbbbbb"]).json()["missing"],
        json!(["aaaaaaaa", "bbbbbbbb"])
    );
    upload("aaaaaaaa", b"<html>").refuses(400, &["PNG"]);
    assert!(upload("aaaaaaaa", &gif(1)).status == 200 && upload("bbbbbbbb", &gif(2)).status == 200);
    assert_eq!(save(1, &["bbbbbbbb"]).json()["missing"], json!([]));
    assert!(
        fs::read(folder.join("bbbbbbbb")).unwrap() == gif(2) && !folder.join("aaaaaaaa").exists()
    );
    assert!(owner.send("DELETE", CONVERSATION, b"").status == 200 && !folder.exists());
}
