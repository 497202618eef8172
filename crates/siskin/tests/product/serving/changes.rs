//! A model whose files change is never answered from, and `/health` tells.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::ops::ControlFlow;
use std::path::Path;

use serde_json::{Value, json};
use siskin::{Device, ErrorKind, GenerateOptions, Prompt};

use super::app::with_models;
use super::client::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, eventually, hello};
use super::process::{Serving, prose};
use crate::installs::edit_safetensors;
use crate::support::{Siskin, copy_of, load, text};

/// Overwrites a part of a file, and leaves it its size and its modification time.
fn overwrite(path: &Path, offset: usize, bytes: &[u8]) {
    let mut file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.seek(SeekFrom::Start(offset as u64)).unwrap();
    file.write_all(bytes).and_then(|()| file.set_modified(modified)).unwrap();
}

/// Zeroes the last quarter, and returns what the file held.
fn zero(path: &Path) -> Vec<u8> {
    let bytes = fs::read(path).unwrap();
    overwrite(path, bytes.len() / 4 * 3, &vec![0; bytes.len() / 4]);
    bytes
}

/// Long enough to be kept on disk.
fn request() -> Value {
    let messages = json!([{ "role": "user", "content": &prose()[..900] }]);
    json!({ "messages": messages, "max_tokens": 8, "temperature": 0, "logprobs": true })
}

fn wait_until_healthy(server: &Serving) {
    eventually(|| server.client.get("/health").status == 200);
}

fn assert_unhealthy(server: &Serving, reason: &str) {
    let answer = server.client.get("/health");
    assert!(answer.status == 503 && answer.body.contains(reason), "{answer:?}");
}

/// The flags with which a tiny model's experts do not all fit.
fn streaming(siskin: &Siskin, model: &Path) -> [String; 2] {
    let flags = ["--json", "--parallel=8", "--context=8192", "--device=cpu", "--threads=1"];
    let planning = [&["plan", text(model)], &flags[..]].concat();
    // A budget in whole MiB would leave room for all of them.
    let accepts = |budget: u64| {
        let memory = format!("--memory={budget}B");
        siskin.run_with_input(&[&planning[..], &[&memory]].concat(), b"").code == Some(0)
    };
    let least = siskin.json(&planning)["least_budget_bytes"].as_u64().unwrap();
    let least = (12..20)
        .rev()
        .fold(least, |it, power| if accepts(it - (1 << power)) { it - (1 << power) } else { it });
    [flags[2].into(), format!("--memory={least}B")]
}

#[test]
fn a_change_to_any_file_fails_every_request_until_it_is_undone() {
    let (siskin, in_place) = (with_models(&["granite"]), copy_of("granite/hf"));
    for (folder, names) in [
        (&*siskin.installed("granite"), &["weights.bin", "checksums.bin", "siskin.json"][..]),
        (in_place.path(), &["model.safetensors", "tokenizer.json", "config.json"]),
    ] {
        let server = Serving::start(&siskin, folder, &[]);
        let before = server.client.ask(CHAT, &request());
        for name in names {
            let bytes = zero(&folder.join(name));
            assert_unhealthy(&server, "files have changed");
            for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES] {
                let body = hello(path, json!({ "stream": true }));
                server.client.post(path, &body).refuses(503, &[name, "has been changed"]);
            }
            overwrite(&folder.join(name), 0, &bytes);
            wait_until_healthy(&server);
            assert_eq!(server.client.ask(CHAT, &request())["choices"], before["choices"]);
        }
    }
}

#[test]
fn a_change_in_the_middle_of_an_answer_ends_it_with_an_error() {
    let (siskin, model) = (Siskin::new(), copy_of("granite/hf"));
    let flags = streaming(&siskin, model.path());
    let server = Serving::start(&siskin, model.path(), &flags.each_ref().map(String::as_str));
    let endless = hello(CHAT, json!({ "stream": true, "logit_bias": { "70": 100 } }));
    let mut connection = server.client.open(CHAT, &endless);
    connection.wait_for("content");
    fs::write(model.path().join("model.safetensors"), b"").unwrap();
    assert!(connection.rest().contains("model.safetensors has been changed"));
}

#[cfg(unix)]
#[test]
fn a_server_whose_model_has_changed_stores_nothing() {
    let siskin = with_models(&["granite"]);
    let server = Serving::start(&siskin, &siskin.installed("granite"), &[]);
    server.client.ask(CHAT, &request());
    zero(&siskin.installed("granite").join("weights.bin"));
    server.stop();
    assert_eq!(siskin.home.path().join("prompts").read_dir().unwrap().count(), 0);
}

/// The file is too large to be hashed whole, and its samples miss the change.
#[cfg(unix)]
#[test]
fn the_cache_tells_apart_files_of_one_path_size_and_time() {
    use super::process::cached;

    let (siskin, folder) = (Siskin::new(), crate::support::temporary());
    let model = folder.path().join("model.gguf");
    let bytes = fs::read(crate::support::fixture("granite/model.gguf")).unwrap();
    fs::write(&model, &bytes).unwrap();
    File::options().write(true).open(&model).unwrap().set_len(256 << 20).unwrap();
    let ask = || {
        let server = Serving::start(&siskin, &model, &[]);
        let answer = server.client.ask(CHAT, &request());
        server.stop();
        answer
    };
    let (start, end) = (bytes.len() / 2, bytes.len());
    overwrite(&model, start, &vec![0; end - start]);
    let [wrong, repeated] = [ask(), ask()];
    assert!(cached(&wrong) == 0 && cached(&repeated) > 0);
    overwrite(&model, start, &bytes[start..]);
    let right = ask();
    assert!(cached(&right) == 0 && right["choices"] != wrong["choices"], "{right}");

    // Nor does a running server take it for the model that it had.
    let (server, owner) = super::app::app(&siskin, &[text(&model)]);
    wait_until_healthy(&server);
    overwrite(&model, start, &vec![0; end - start]);
    eventually(|| owner.get("/app/live").json()["phase"] == "failed");
    for _ in 0..20 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        assert_unhealthy(&server, "files have changed");
    }
}

#[test]
fn a_repair_needs_no_restart() {
    let siskin = with_models(&["granite"]);
    let server = Serving::start(&siskin, &siskin.installed("granite"), &[]);
    zero(&siskin.installed("granite").join("weights.bin"));
    server.client.post(CHAT, &request()).refuses(503, &["weights.bin"]);
    siskin.succeeds(&["pull", "granite"]);
    wait_until_healthy(&server);
    server.client.ask(CHAT, &request());
}

#[test]
fn health_fails_while_the_engine_does() {
    let (siskin, model) = (Siskin::new(), copy_of("granite/hf"));
    edit_safetensors(model.path(), |header, data| {
        let start = header["model.norm.weight"]["data_offsets"][0].as_u64().unwrap() as usize;
        data[start..][..4].fill(0xff);
    });
    let server = Serving::start(&siskin, model.path(), &[]);
    for _ in 0..2 {
        server.client.post(CHAT, &request()).refuses(500, &["not a number"]);
        assert_unhealthy(&server, "the engine is failing");
    }
}

#[test]
fn a_model_that_a_request_loaded_is_loaded_anew_after_a_change() {
    let siskin = with_models(&["granite"]);
    let (server, mut body) = (Serving::command(&siskin, &["serve"]), request());
    body["model"] = "granite".into();
    let before = server.client.ask(CHAT, &body);
    siskin.succeeds(&["rm", "granite"]);
    server.client.post(CHAT, &body).refuses(404, &["siskin pull granite"]);
    siskin.succeeds(&["pull", "gemma4/hf", "--name=granite"]);
    assert_ne!(server.client.ask(CHAT, &body)["choices"], before["choices"]);
    assert_eq!(server.client.get("/health").json(), json!({ "status": "ok" }));
}

#[test]
fn a_model_that_is_all_in_memory_neither_generates_nor_scores_after_a_change() {
    let folder = copy_of("llama/hf");
    let mut model = load(folder.path(), Device::Cpu);
    model.score(&[5, 6, 7], None).unwrap();
    zero(&folder.path().join("model.safetensors"));
    let on_event = |_: siskin::Event| -> ControlFlow<()> { panic!("nothing is sent") };
    let generated = model.generate(Prompt::Raw("Hi"), &GenerateOptions::default(), on_event);
    for error in [generated.unwrap_err(), model.score(&[5, 6, 7], None).unwrap_err()] {
        assert!(
            error.kind() == ErrorKind::Damaged && error.to_string().contains("has been changed")
        );
    }
}
