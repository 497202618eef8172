//! `previous_response_id` and `item_reference`.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use super::client::{Client, RESPONSES, hello};
use super::process::Serving;
use super::protocols::{CALL, equipped};
use super::scripted::{STALL, Scripted};
use crate::support::{Siskin, fixture};

const GONE: [&str; 2] = ["`previous_response_id`", "not stored"];

fn after(response: &Value, input: Value) -> Value {
    json!({ "previous_response_id": response["id"], "input": input, "max_output_tokens": 50 })
}

fn is_stored(client: Client, response: &Value) -> bool {
    let body =
        json!({ "previous_response_id": response["id"], "store": false, "max_output_tokens": 0 });
    client.post(RESPONSES, &body).status == 200
}

#[test]
fn references_and_a_previous_response_make_the_prompt_of_the_whole_conversation() {
    let server = Scripted::new();
    let client = server.saying(&format!("<think>Hm</think>So{CALL}"));
    let first = client.ask(RESPONSES, &equipped(RESPONSES, json!({ "instructions": "OLD" })));
    let items = first["output"].as_array().unwrap();
    let result =
        json!({ "type": "function_call_output", "call_id": items[2]["call_id"], "output": "text" });
    let around = |items: Vec<Value>| {
        let question = json!({ "role": "user", "content": "Hi" });
        json!({ "input": ([vec![question], items, vec![result.clone()]].concat()) })
    };
    let references = items.iter().map(|it| json!({ "type": "item_reference", "id": it["id"] }));

    let client = server.saying("Yes");
    let bodies =
        [around(items.clone()), around(references.collect()), after(&first, json!([result]))];
    let prompts = bodies.map(|body| {
        let second = client.stream(RESPONSES, &body).pop().unwrap()["response"].take();
        assert!(
            second["store"] == true
                && second["previous_response_id"] == body["previous_response_id"]
        );
        client.ask(RESPONSES, &after(&second, json!("Why?")));
        server.prompt()
    });
    assert!(prompts.iter().all(|it| *it == prompts[0]), "{prompts:?}");
    let words = ["user:Hi", "«think»Hm", "café", "tool:text", "assistant:Yes", "user:Why?"];
    assert!(words.iter().all(|it| prompts[0].contains(it)) && !prompts[0].contains("OLD"));
}

#[test]
fn what_is_not_to_be_stored_or_has_been_deleted_is_gone_with_all_that_builds_on_it() {
    let client = Scripted::new().saying("Yes");
    let unstored = client.ask(RESPONSES, &hello(RESPONSES, json!({ "store": false })));
    assert!(unstored["store"] == false && !is_stored(client, &unstored));

    let first = client.ask(RESPONSES, &hello(RESPONSES, json!({})));
    let second = client.ask(RESPONSES, &after(&first, json!("Why?")));
    let (path, item) =
        (format!("{RESPONSES}/{}", first["id"].as_str().unwrap()), &first["output"][0]);
    client.post(RESPONSES, &after(item, json!("a"))).refuses(400, &GONE);
    assert_eq!(client.send("DELETE", &path, &[], b"").json()["deleted"], true);
    client.send("DELETE", &path, &[], b"").refuses(404, &["no response"]);
    let refused = client.post(RESPONSES, &after(&second, json!("a")));
    refused.refuses(400, &GONE);
    assert_eq!(refused.json()["error"]["code"], "previous_response_not_found");
    client
        .post(RESPONSES, &json!({ "input": [{ "id": item["id"] }] }))
        .refuses(400, &["`input[0]`"]);
}

#[test]
fn what_a_stream_had_said_when_its_client_left_is_stored() {
    let server = Scripted::new();
    let body = hello(RESPONSES, json!({ "stream": true }));
    let url = format!("http://{}{RESPONSES}", server.saying(&format!("q{STALL}")).0);
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let stream = agent.post(url).send(body.to_string()).unwrap().into_body().into_reader();
    let delta =
        BufReader::new(stream).lines().map(Result::unwrap).find(|it| it.contains(r#""delta":"q""#));
    let delta: Value = delta.unwrap().strip_prefix("data: ").unwrap().parse().unwrap();
    server.wait_for_log("cancelled");
    let input = json!([{ "id": delta["item_id"] }, { "role": "user", "content": "Go on." }]);
    server.saying("Yes").ask(RESPONSES, &json!({ "input": input }));
    assert!(server.prompt().contains("assistant:q«turn|»"));
}

#[test]
fn many_references_to_one_item_reserve_what_they_take() {
    let client = Scripted::new().saying(&"q".repeat(1500));
    let item = client.ask(RESPONSES, &hello(RESPONSES, json!({})))["output"][0]["id"].take();
    let body = json!({ "input": vec![json!({ "id": item }); 4000] });
    client.post(RESPONSES, &body).refuses(413, &["Raise --memory"]);
}

#[test]
fn clearing_the_prompt_cache_clears_the_stored_responses() {
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture("granite/hf"), &[]);
    let response =
        server.client.ask(RESPONSES, &hello(RESPONSES, json!({ "max_output_tokens": 2 })));
    assert!(is_stored(server.client, &response));
    siskin.succeeds(&["clear-cache"]);
    assert!(!is_stored(server.client, &response));
}
