//! The commands that use a running server: `run`, `ps` and `stop`.

use serde_json::json;

use super::app::with_models;
use super::client::{CHAT, hello};
use super::models::loaded;
use super::process::{Serving, prose};

const SHORT: [&str; 3] = ["--max-tokens=9", "--seed=1", "--temperature=3"];

#[test]
fn run_answers_through_the_server_as_it_would_alone_and_leaves_nothing_there() {
    let (siskin, text) = (with_models(&["granite"]), prose()[..900].to_string());
    let schema = r#"--json-schema={"enum": ["yes", "no"]}"#;
    let variants = [
        &[&*text][..],
        &["--raw", &text],
        &["Hi", schema],
        &["Hi", "--stop=e", "--system=Be brief."],
    ];
    let run = |flags: &[&str]| {
        siskin.run_with_input(&[&["run", "granite"], &SHORT[..], flags].concat(), b"")
    };
    let alone = variants.map(|flags| run(&[flags, &["--device=cpu"]].concat()).stdout);

    let server = Serving::command(&siskin, &["serve", "--api-key=key"]);
    for (flags, expected) in variants.into_iter().zip(&alone) {
        let served = run(flags);
        assert!(
            served.stdout == *expected && served.stderr.contains("; the server at"),
            "{served:?}"
        );
    }
    let own = run(&["Hi", "--context=500", "--device=cpu"]).stderr;
    assert!(
        own.contains("already holds") && own.contains("for granite") && own.contains("CPU"),
        "{own}"
    );
    siskin.succeeds(&["stop", "--server"]);
    assert_eq!(siskin.home.path().join("prompts").read_dir().unwrap().count(), 0);
    drop(server);
}

#[test]
fn ps_shows_and_stop_ends_what_a_server_holds() {
    let siskin = with_models(&["granite", "llama"]);
    assert!(siskin.succeeds(&["ps"]).contains("No server"));
    let server = Serving::command(&siskin, &["serve", "llama", "--context=8192"]);
    let endless = json!({ "model": "granite", "stream": true, "logit_bias": { "70": 100 } });
    let mut connection = server.client.open(CHAT, &hello(CHAT, endless));
    connection.wait_for("content");
    let models = siskin.json(&["ps", "--json"])[0]["models"].take();
    assert_eq!([&models[0]["name"], &models[1]["name"]], ["llama", "granite"]);
    assert!(
        models[0]["loaded"]["seconds_left"].is_null() && models[1]["loaded"]["context"] == 8192
    );
    assert!(siskin.succeeds(&["ps"]).contains("for ever"));

    siskin.succeeds(&["stop", "granite:latest"]);
    assert_eq!(loaded(server.client), ["llama"]);
    siskin.refuses(&["stop", "granite"], &["not loaded"]);
    siskin.succeeds(&["stop"]);
    assert!(loaded(server.client).is_empty());
    assert_eq!(server.client.ask(CHAT, &hello(CHAT, json!({ "max_tokens": 1 })))["model"], "llama");
    siskin.succeeds(&["stop", "--server"]);
    assert_eq!(siskin.json(&["ps", "--json"]), json!([]));
}

#[cfg(unix)]
#[test]
fn a_server_is_the_users_own_only_by_a_private_file_that_it_holds() {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use crate::support::Siskin;

    let (siskin, count) =
        (Siskin::new(), |it: &Siskin| it.json(&["ps", "--json"]).as_array().unwrap().len());
    let server = Serving::command(&siskin, &["serve"]);
    let file =
        siskin.home.path().join(format!("servers/127.0.0.1-{}.html", server.client.0.port()));
    assert_eq!([count(&siskin), count(&Siskin::new())], [1, 0]);
    fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
    assert_eq!(count(&siskin), 0);
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    drop(server);
    assert!(file.exists() && count(&siskin) == 0);
}
