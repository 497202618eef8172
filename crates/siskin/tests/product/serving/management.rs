//! Ollama's routes that manage models, and the models that other programs have downloaded.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::app::{app, ready, with_models};
use super::client::{CHAT, hello};
use super::models::loaded;
use super::owner::Owner;
use super::process::Serving;
use crate::hub::{commit, with_hub};
use crate::support::{Siskin, fixture, text};

fn put(path: PathBuf, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
}

fn copy(from: &Path, to: &Path) {
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        put(to.join(entry.file_name()), fs::read(entry.path()).unwrap());
    }
}

/// Returns the folder of its snapshot.
fn cache(siskin: &Siskin, id: &str, commit: &str) -> PathBuf {
    let folder = siskin.home.path().join(format!("huggingface/models--{}", id.replace('/', "--")));
    put(folder.join("refs/main"), commit);
    copy(&fixture("granite/hf"), &folder.join("snapshots").join(commit));
    folder.join("snapshots").join(commit)
}

fn with_other_programs() -> Siskin {
    let siskin = Siskin::new();
    let (home, gguf) = (siskin.home.path(), fs::read(fixture("granite/model.gguf")).unwrap());
    cache(&siskin, "ibm/tiny", "abc123");
    fs::remove_file(cache(&siskin, "ibm/half", "abc123").join("model.safetensors")).unwrap();
    put(
        cache(&siskin, "openai/whisper", "abc123").join("config.json"),
        r#"{"model_type": "whisper"}"#,
    );
    put(home.join(".lmstudio/models/team/tiny-GGUF/tiny-Q8_0.gguf"), &gguf);
    put(home.join(".lmstudio/models/team/tiny-GGUF/mmproj-F16.gguf"), "");
    put(home.join("ollama/blobs/sha256-ab12"), &gguf);
    for (name, digest) in [
        ("library/qwen3/latest", "ab12"),
        ("me/tiny/1b", "ab12"),
        ("me/out/latest", "/../../app-secret"),
    ] {
        let layer = json!({ "mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{digest}") });
        put(
            home.join("ollama/manifests/registry.ollama.ai").join(name),
            json!({ "layers": [layer] }).to_string(),
        );
    }
    siskin
}

fn names(list: &Value, key: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|it| it[key].as_str().unwrap().into()).collect()
}

#[test]
fn other_programs_models_are_listed_and_run_in_place_by_name() {
    const FOUND: [&str; 4] = ["ibm/tiny", "me/tiny:1b", "qwen3:latest", "team/tiny-GGUF:Q8_0"];
    let siskin = with_other_programs();
    let list = siskin.succeeds(&["list"]);
    assert!(FOUND.iter().all(|it| list.contains(it)) && !list.contains("whisper"), "{list}");
    let run = |model| {
        siskin.succeeds(&["run", model, "Hi", "--max-tokens=5", "--temperature=0", "--device=cpu"])
    };
    assert_eq!(run("ibm/tiny"), run("granite/hf"));
    for name in ["qwen3:latest", "team/tiny-GGUF", "hf.co/team/tiny-GGUF:q8_0"] {
        assert_eq!(run(name), run("granite/model.gguf"), "{name}");
    }
    siskin.refuses(&["rm", "qwen3:latest"], &["not an installed model"]);
    assert!(!siskin.home.path().join("models").exists());

    let (server, owner) = app(&siskin, &[]);
    assert_eq!(names(&server.client.get("/v1/models").json()["data"], "id"), FOUND);
    let ask =
        |model| server.client.post(CHAT, &hello(CHAT, json!({ "model": model, "max_tokens": 1 })));
    assert_eq!(ask("qwen3:latest").json()["model"], "qwen3:latest");
    ask("qwen3").refuses(404, &["siskin pull qwen3"]);
    ask("me/out").refuses(404, &[]);
    assert!(
        names(&owner.get("/app/models").json()["models"], "name")
            .ends_with(&FOUND.map(String::from))
    );
    owner.ask("/app/load", &json!({ "model": "ibm/tiny" }));
    ready(&owner, "ibm/tiny");
    owner.post("/app/remove", &json!({ "model": "ibm/tiny" })).refuses(404, &[]);
    owner.send("DELETE", "/api/delete", br#"{"model": "me/tiny:1b"}"#).refuses(404, &[]);
    assert_eq!(siskin.succeeds(&["list"]).matches("tiny").count(), 3);
}

#[test]
fn ollamas_routes_list_and_show_models_without_loading_them() {
    let siskin = with_models(&["granite"]);
    let server = Serving::command(&siskin, &["serve", "--context=600"]);
    let (client, granite) = (server.client, json!({ "model": "granite:latest" }));
    let tag = client.get("/api/tags").json()["models"][0].take();
    assert!(tag["name"] == "granite:latest" && tag["size"].as_u64() > Some(10_000), "{tag}");
    let shown = client.ask("/api/show", &granite);
    let family = shown["model_info"]["general.architecture"].as_str().unwrap();
    assert_eq!(shown["model_info"][format!("{family}.context_length")], 600);
    assert!(shown["capabilities"][0] == "completion" && loaded(client).is_empty());
    client.post("/api/show", &json!({ "name": "absent" })).refuses(404, &["absent"]);
    client.post("/api/show", &json!({})).refuses(400, &["`model`"]);

    assert_eq!(
        client.ask("/api/generate", &json!({ "model": "granite", "stream": false }))["done_reason"],
        "load"
    );
    let process = client.get("/api/ps").json()["models"][0].take();
    assert!(process["context_length"] == 600 && process["digest"] == tag["digest"], "{process}");
    assert_eq!(client.ask("/api/show", &granite), shown);
    let unload = json!({ "model": "granite", "keep_alive": 0, "stream": false });
    assert_eq!(client.ask("/api/chat", &unload)["done_reason"], "unload");
    super::client::eventually(|| loaded(client).is_empty());
}

#[test]
fn the_owner_pulls_and_deletes_through_ollamas_routes() {
    let (siskin, _hub) = with_hub(&fixture("granite/hf"));
    let server = Serving::command(&siskin, &["serve"]);
    let (owner, granite) = (Owner::of(&siskin, &server), json!({ "model": "granite:latest" }));
    for source in [text(&fixture("granite/hf")), "llama3.2"] {
        owner.post("/api/pull", &json!({ "model": source })).refuses(400, &["no catalog name"]);
    }
    let lines = owner.post("/api/pull", &granite);
    assert!(lines.body.ends_with("{\"status\":\"success\"}\n"), "{lines:?}");
    assert_eq!(
        owner.ask("/api/pull", &json!({ "model": "granite", "stream": false }))["status"],
        "success"
    );
    assert!(loaded(server.client).is_empty());
    server.client.ask(CHAT, &hello(CHAT, json!({ "model": "granite", "max_tokens": 1 })));
    assert_eq!(owner.send("DELETE", "/api/delete", granite.to_string().as_bytes()).status, 200);
    assert!(loaded(server.client).is_empty() && !siskin.installed("granite").exists());
}

#[test]
fn a_pull_takes_what_the_cache_has_and_still_checks_it() {
    let (siskin, hub) = with_hub(&fixture("granite/hf"));
    siskin.succeeds(&["pull", "owner/model", "--name=fetched"]);
    let (whole, snapshot) = (hub.take_fetched(), cache(&siskin, "owner/model", &commit(0)));
    siskin.succeeds(&["pull", "owner/model", "--name=copied"]);
    assert!(whole > 100_000 && hub.take_fetched() < 100);
    let weights = |name| fs::read(siskin.installed(name).join("weights.bin")).unwrap();
    assert!(weights("fetched") == weights("copied"));

    let mut damaged = fs::read(snapshot.join("model.safetensors")).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    put(snapshot.join("model.safetensors"), &damaged);
    siskin
        .refuses(&["pull", "owner/model", "--name=third"], &["Hugging Face cache", "HF_HUB_CACHE"]);
    put(snapshot.join("model.safetensors"), &damaged[..100]);
    siskin.succeeds(&["pull", "owner/model", "--name=third"]);
    assert!(weights("fetched") == weights("third"));
}
