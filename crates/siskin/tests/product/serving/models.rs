//! One server for every model, in one budget.

use std::fs;

use serde_json::{Value, json};

use super::app::with_models;
use super::client::{CHAT, COMPLETIONS, Client, eventually, hello};
use super::owner::Owner;
use super::process::{Serving, cached, prose};
use crate::support::{Siskin, fixture, text};

const MODELS: [&str; 3] = ["gemma4", "granite", "llama"];

fn request(model: &str) -> Value {
    let messages = json!([{ "role": "user", "content": &prose()[..900] }]);
    json!({ "model": model, "messages": messages, "max_tokens": 6, "temperature": 0, "logprobs": true })
}

pub fn loaded(client: Client) -> Vec<String> {
    let models = client.get("/api/ps").json()["models"].take();
    let name = |it: &Value| it["name"].as_str().unwrap().trim_end_matches(":latest").into();
    models.as_array().unwrap().iter().map(name).collect()
}

/// The least budget in which each of the models runs, and so many MiB.
fn budget(siskin: &Siskin, more: u64) -> String {
    let least = |model| {
        let flags = ["--json", "--parallel=8", "--device=cpu", "--threads=1", "--context=2048"];
        siskin.json(&[&["plan", model], &flags[..]].concat())["least_budget_bytes"]
            .as_u64()
            .unwrap()
    };
    format!("--memory={}B", MODELS.map(least).into_iter().max().unwrap() + (more << 20))
}

#[test]
fn a_name_loads_its_model_and_no_request_names_a_path_or_starts_a_download() {
    let siskin = with_models(&MODELS);
    let server = Serving::command(&siskin, &["serve"]);
    let (client, listed) = (server.client, server.client.get("/v1/models").json());
    assert_eq!(
        MODELS.map(|name| json!(name)),
        [0, 1, 2].map(|at| listed["data"][at]["id"].clone())
    );
    assert!(loaded(client).is_empty() && client.get("/health").status == 200);
    client.post(CHAT, &hello(CHAT, json!({}))).refuses(400, &["`model`", "/v1/models"]);
    client.post(CHAT, &request("qwen3")).refuses(404, &["`siskin pull qwen3`"]);
    client.post(CHAT, &request("lama")).refuses(404, &["Did you mean `llama`"]);
    for path in [text(&fixture("granite/hf")), "granite/hf", "../models/llama", "owner/name"] {
        client.post(CHAT, &request(path)).refuses(404, &["not an installed model"]);
    }
    assert!(loaded(client).is_empty() && !siskin.home.path().join("partial/qwen3").exists());

    for (name, model) in [("llama", "llama"), ("granite:latest", "granite"), ("Gemma4", "gemma4")] {
        let alone = Serving::start(&siskin, &siskin.installed(model), &["--prompt-cache=off"]);
        let answer = client.ask(CHAT, &request(name));
        assert_eq!(answer["choices"], alone.client.ask(CHAT, &request(""))["choices"]);
        assert_eq!(answer["model"], model);
    }
    assert_eq!(loaded(client), MODELS);
    assert_eq!(client.ask(CHAT, &request(""))["model"], "gemma4");
}

#[test]
fn the_model_that_is_given_answers_unknown_names_and_stays() {
    let siskin = with_models(&["llama"]);
    let server = Serving::start(&siskin, &fixture("granite/hf"), &["--keep-alive=0"]);
    for (name, model) in [("gpt-4o", "hf"), ("llama", "llama"), ("", "hf")] {
        assert_eq!(server.client.ask(CHAT, &request(name))["model"], model);
    }
    server.client.post(CHAT, &request("gemma4")).refuses(404, &["siskin pull gemma4"]);
    eventually(|| loaded(server.client) == ["hf"]);
}

#[test]
fn a_model_goes_after_its_keep_alive_with_its_prompts_saved() {
    let siskin = with_models(&["granite", "llama"]);
    let server = Serving::command(&siskin, &["serve", "--keep-alive=1s"]);
    let mut staying = request("llama");
    staying["keep_alive"] = (-1).into();
    server.client.ask(CHAT, &staying);
    let first = server.client.ask(CHAT, &request("granite"));
    eventually(|| loaded(server.client) == ["llama"]);
    let second = server.client.ask(CHAT, &request("granite"));
    assert!(cached(&first) == 0 && cached(&second) > 200 && first["choices"] == second["choices"]);
    staying["keep_alive"] = "soon".into();
    server.client.post(CHAT, &staying).refuses(400, &["`keep_alive`", "15m"]);
}

#[test]
fn another_model_leaves_the_chat_its_prompts_in_memory() {
    let siskin = with_models(&MODELS);
    let flags = ["serve", "--prompt-cache=memory", "--context=2048", &budget(&siskin, 100)];
    let server = Serving::command(&siskin, &flags);
    let first = server.client.ask(CHAT, &request("gemma4"));
    for model in ["granite", "llama"] {
        server.client.ask(COMPLETIONS, &json!({ "model": model, "prompt": "fn", "max_tokens": 4 }));
    }
    let second = server.client.ask(CHAT, &request("gemma4"));
    assert!(cached(&second) > 200 && first["choices"] == second["choices"], "{second}");
}

/// In the least budget they replace each other, and in a little more they take turns.
#[test]
fn clients_that_switch_and_hang_up_all_get_their_own_models_answers_in_any_budget() {
    let siskin = with_models(&MODELS);
    let expected = {
        let server = Serving::command(&siskin, &["serve", "--context=2048", "--prompt-cache=off"]);
        MODELS.map(|model| server.client.ask(CHAT, &request(model))["choices"].take())
    };
    for (more, most_loaded) in [(0, 1), (100, 3)] {
        let server =
            Serving::command(&siskin, &["serve", "--context=2048", &budget(&siskin, more)]);
        let client = |seed| {
            let mut draw = fastrand::Rng::with_seed(seed);
            for _ in 0..12 {
                let at = draw.usize(..3);
                if draw.u8(..4) == 0 {
                    let endless =
                        json!({ "model": MODELS[at], "stream": true, "logit_bias": { "70": 100 } });
                    server.client.open(CHAT, &hello(CHAT, endless)).wait_for("content");
                } else {
                    assert_eq!(
                        server.client.ask(CHAT, &request(MODELS[at]))["choices"],
                        expected[at]
                    );
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || client(seed)))));
        assert_eq!(loaded(server.client).len(), most_loaded, "{more} MiB");
    }
}

#[test]
fn a_model_that_cannot_load_is_refused_and_the_others_go_on() {
    let siskin = with_models(&["granite", "llama"]);
    fs::write(siskin.installed("llama").join("weights.bin"), b"").unwrap();
    let server = Serving::command(&siskin, &["serve"]);
    server.client.ask(CHAT, &request("granite"));
    server.client.post(CHAT, &request("llama")).refuses(503, &["cannot load llama", "damaged"]);
    assert!(cached(&server.client.ask(CHAT, &request("granite"))) > 0);
}

#[test]
fn flags_outrank_the_app_which_outranks_the_config_and_plan_says_so() {
    let siskin = with_models(&["granite", "llama"]);
    let config = "memory = '400MiB'\r\ncontext = 900\r\ntemperature = 0\r\ndevice = 'cpu'\r\n\
                  [models.granite]\r\ncontext = 800\r\nthreads = 3\r\nsystem = 'Be brief.'\r\n";
    let utf16 =
        format!("\u{feff}{config}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    fs::write(siskin.home.path().join("config.toml"), utf16).unwrap();
    let origins = |arguments: &[&str]| {
        let plan = siskin.json(&[&["plan", "--json"], arguments].concat());
        let origin = |name| {
            let mut settings = plan["settings"].as_array().unwrap().iter();
            settings.find(|it| it["name"] == name).map_or(Value::Null, |it| it["origin"].clone())
        };
        json!([plan["context"], origin("context"), origin("memory")])
    };
    assert_eq!(origins(&["llama"]), json!([900, "config", "config"]));
    assert_eq!(origins(&["granite"]), json!([800, "config_model", "config"]));
    assert_eq!(origins(&["llama", "--no-config"])[1], Value::Null);

    let server = Serving::command(&siskin, &["serve"]);
    let owner = Owner::of(&siskin, &server);
    let greedy =
        |_| server.client.ask(CHAT, &hello(CHAT, json!({ "model": "granite", "max_tokens": 20 })));
    assert_eq!(greedy(0)["choices"], greedy(1)["choices"]);
    let rendered =
        server.client.ask("/apply-template", &hello(CHAT, json!({ "model": "granite" })));
    assert!(rendered["prompt"].as_str().unwrap().contains("Be brief."), "{rendered}");
    assert_eq!(server.client.get("/v1/models/granite").json()["max_input_tokens"], 800);
    owner.ask("/app/load", &json!({ "model": "granite", "choice": { "context": 700 } }));
    greedy(2);
    assert_eq!(origins(&["granite"]), json!([700, "app", "config"]));
    assert_eq!(origins(&["granite", "--context=600"]), json!([600, "flag", "config"]));
    assert!(siskin.succeeds(&["plan", "granite"]).contains("700  from the app"));
    let restarted = Serving::command(&siskin, &["serve", "granite"]);
    assert_eq!(restarted.client.get("/v1/models/granite").json()["max_input_tokens"], 700);
}

#[test]
fn a_config_that_is_wrong_is_refused_with_its_line() {
    let siskin = with_models(&["granite"]);
    for (config, words) in [
        ("\ncontxt = 5", &["line 2", "unknown key `contxt`"][..]),
        ("memory = 2048", &["line 1", "2GiB"]),
        ("[models.granite]\ndevice = 'tpu'", &["line 2", "vulkan"]),
        ("[models.other]\ntop_p = 2", &["`other`", "`top_p` is 2"]),
        ("context = ", &["line 1"]),
    ] {
        fs::write(siskin.home.path().join("config.toml"), config).unwrap();
        siskin.refuses(&["plan", "granite"], &[&["config.toml"], words].concat());
    }
    siskin.refuses(&["serve", "--port=0"], &["config.toml"]);
}
