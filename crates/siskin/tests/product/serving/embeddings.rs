//! The routes for embeddings, with a tiny model.

use std::fs;

use serde_json::{Value, json};

use super::app::{app, with_models};
use super::client::{CHAT, hello};
use super::models::loaded;
use super::process::{Serving, cached, prose};
use crate::support::{Siskin, fixture, temporary, text};

const BERT: &str = "bert";
const SOURCE: &str = "embeddings/bert/hf";
const EMBEDDINGS: &str = "/v1/embeddings";

fn with_both() -> Siskin {
    let siskin = with_models(&["granite"]);
    siskin.succeeds(&["pull", SOURCE, "--name", BERT]);
    siskin
}

fn vector(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn a_text_has_one_vector_in_every_form_and_is_cut_only_when_asked() {
    let siskin = with_both();
    let server = Serving::command(&siskin, &["serve", "--context=4096"]);
    let post = |path, mut body: Value| {
        body["model"] = BERT.into();
        server.client.post(path, &body)
    };
    let first = |body| vector(&post(EMBEDDINGS, body).json()["data"][0]["embedding"]);
    let (alone, batch) = (
        first(json!({ "input": "a cat" })),
        post(EMBEDDINGS, json!({ "input": ["no", "a cat"] })).json(),
    );
    assert!(vector(&batch["data"][1]["embedding"]) == alone && batch["data"][1]["index"] == 1);
    assert!(
        vector(&batch["data"][0]["embedding"]) != alone
            && batch["usage"]["total_tokens"].as_u64() > Some(6)
    );
    assert_eq!(
        vector(&post("/api/embeddings", json!({ "prompt": "a cat" })).json()["embedding"]),
        alone
    );
    assert_eq!(first(json!({ "input": [5, 6] })), first(json!({ "input": [[5, 6], [7]] })));

    let short = vector(
        &post("/api/embed", json!({ "input": "a cat", "dimensions": 3 })).json()["embeddings"][0],
    );
    let length = alone[..3].iter().map(|it| it * it).sum::<f32>().sqrt();
    assert!(
        short.len() == 3 && short.iter().zip(&alone).all(|(a, b)| (a - b / length).abs() < 1e-6)
    );
    assert_eq!(post("/api/embed", json!({})).json()["embeddings"], json!([]));

    let long = prose().repeat(3);
    for (body, words) in [
        (json!({ "input": ["a", long] }), "`input[1]` is too long"),
        (json!({ "input": [] }), "`input` is empty"),
        (json!({ "input": ["a", {}] }), "`input[1]` must be a string"),
        (json!({ "input": [4_000_000] }), "`input` cannot be served"),
        (json!({ "input": vec!["a"; 2049] }), "more than 2048"),
        (json!({ "input": "a", "dimensions": 9999 }), "`dimensions` must be"),
        (json!({ "input": "a", "encoding_format": "int8" }), "`encoding_format`"),
    ] {
        post(EMBEDDINGS, body).refuses(400, &[words]);
    }
    post("/api/embed", json!({ "input": long })).refuses(400, &["truncate"]);
    let cut = |text: &str| first(json!({ "input": text, "truncate": true }));
    assert_eq!(cut(&long), cut(&format!("{long} More.")));
    post(CHAT, hello(CHAT, json!({}))).refuses(400, &["writes no text"]);
    let body = json!({ "model": "granite", "input": "a" });
    server.client.post(EMBEDDINGS, &body).refuses(400, &["makes no embeddings"]);

    let folder = temporary();
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    let line =
        |id, input| json!({ "custom_id": id, "url": EMBEDDINGS, "body": { "input": input } });
    fs::write(&input, format!("{}\n{}\n", line("a", &*long), line("b", "a cat"))).unwrap();
    siskin.succeeds(&["batch", BERT, text(&input), text(&output), "--device=cpu"]);
    let results = fs::read_to_string(output).unwrap();
    let results =
        Vec::from_iter(results.lines().map(|it| it.parse::<Value>().unwrap()["response"].take()));
    assert!(
        results[0]["status_code"] == 400
            && vector(&results[1]["body"]["data"][0]["embedding"]) == alone
    );
}

#[test]
fn an_embedding_model_is_never_taken_for_a_chat_and_leaves_that_its_prompts() {
    let siskin = with_both();
    let (server, owner) =
        app(&siskin, &["--prompt-cache=memory", "--memory=200MiB", "--context=2048"]);
    let (client, embed) = (server.client, |model| json!({ "model": model, "input": ["a", "b"] }));
    let messages = json!([{ "role": "user", "content": &prose()[..900] }]);
    let chat = |model| json!({ "model": model, "messages": messages, "max_tokens": 2 });
    assert_eq!(client.ask("/api/show", &embed(BERT))["capabilities"], json!(["embedding"]));
    client.ask(EMBEDDINGS, &embed(BERT));
    client.post(CHAT, &chat("")).refuses(400, &["`model` is missing"]);
    assert_eq!(owner.get("/app/live").json()["phase"], "idle");
    owner.post("/app/load", &json!({ "model": BERT })).refuses(400, &["cannot chat"]);

    client.ask(CHAT, &chat("granite"));
    assert_eq!(client.ask(EMBEDDINGS, &embed(""))["model"], BERT);
    assert_eq!(owner.get("/app/live").json()["model"], "granite");
    assert!(cached(&client.ask(CHAT, &chat(""))) > 200 && loaded(client) == [BERT, "granite"]);

    let alone = Serving::start(&siskin, &fixture(SOURCE), &[]);
    alone.client.ask(EMBEDDINGS, &embed("text-embedding-3-small"));
}
