//! The routes behind the web app. `tests/app` drives the page itself.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::client::{CHAT, PATIENCE, hello};
use super::owner::Owner;
use super::process::Serving;
use crate::hub::with_hub;
use crate::support::{Siskin, fixture, read_json, text};

pub const CONVERSATION: &str = "/app/conversations/0123456789abcdef01234567";
const OWNERS_ONLY: [(&str, &str); 23] = [
    ("POST", "/app/add-vision"),
    ("GET", "/app/conversations/01234567/images/01234567"),
    ("PUT", "/app/conversations/01234567/images/01234567"),
    ("GET", "/app/live"),
    ("GET", "/app/models"),
    ("GET", "/app/conversations"),
    ("POST", "/app/conversations/search"),
    ("GET", "/app/chat-settings"),
    ("PUT", "/app/chat-settings"),
    ("GET", CONVERSATION),
    ("PUT", CONVERSATION),
    ("DELETE", CONVERSATION),
    ("POST", "/app/download"),
    ("POST", "/app/pause"),
    ("POST", "/app/remove"),
    ("POST", "/app/plan"),
    ("POST", "/app/load"),
    ("POST", "/app/unload"),
    ("GET", "/app/process"),
    ("POST", "/app/stop"),
    ("POST", "/app/shut-down"),
    ("POST", "/api/pull"),
    ("DELETE", "/api/delete"),
];

pub fn app(siskin: &Siskin, flags: &[&str]) -> (Serving, Owner) {
    let server = Serving::command(siskin, &[&["app", "--no-browser"], flags].concat());
    let owner = Owner::of(siskin, &server);
    (server, owner)
}

pub fn with_models(names: &[&str]) -> Siskin {
    let siskin = Siskin::new();
    for name in names {
        siskin.succeeds(&["pull", &format!("{name}/hf"), "--name", name]);
    }
    siskin
}

fn wait_for(owner: &Owner, wanted: impl Fn(&Value) -> bool) -> Value {
    let start = Instant::now();
    loop {
        let live = owner.get("/app/live").json();
        if wanted(&live) {
            return live;
        }
        assert!(start.elapsed() < PATIENCE, "{live}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns its plan.
pub fn ready(owner: &Owner, model: &str) -> Value {
    wait_for(owner, |it| it["phase"] == "ready" && it["model"] == model)["loaded"]["plan"].take()
}

#[test]
fn without_a_key_only_the_local_page_may_manage() {
    let flags = ["--allow-origin=http://chat.example", "--allow-host=llm.example"];
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture("granite/hf"), &flags);
    let body = hello(CHAT, json!({ "max_tokens": 1 })).to_string();
    for other in
        [("origin", "http://chat.example"), ("host", "llm.example"), ("x-forwarded-for", "::1")]
    {
        assert_eq!(server.client.send("POST", CHAT, &[other], body.as_bytes()).status, 200);
        for (method, path) in OWNERS_ONLY {
            server.client.send(method, path, &[other], b"").refuses(403, &["--api-key"]);
        }
    }
    assert_eq!(Owner::of(&siskin, &server).get("/app/live").json()["phase"], "ready");
}

#[test]
fn with_a_key_only_the_page_itself_is_open() {
    let siskin = Siskin::new();
    let (server, owner) = app(&siskin, &["--api-key=secret"]);
    for (method, path) in OWNERS_ONLY {
        server.client.send(method, path, &[], b"").refuses(401, &["key"]);
    }
    let remote = [("authorization", "Bearer secret"), ("x-forwarded-for", "::1")];
    assert_eq!(server.client.send("GET", "/app/models", &remote, b"").status, 200);
    assert_eq!(owner.get("/app/models").status, 200);
    owner.get("/v1/models").refuses(401, &["key"]);
    let page = server.client.get("/");
    let policy = page.headers["content-security-policy"].to_str().unwrap();
    assert!(page.body.contains("<title>Siskin") && policy.starts_with("default-src 'none'"));
}

#[test]
fn a_budget_that_the_page_alone_would_pass_is_refused() {
    Siskin::new()
        .refuses(&["app", "--no-browser", "--port=0", "--memory=67MiB"], &["68 MiB", "--memory"]);
}

#[test]
fn a_second_app_leads_to_the_first() {
    let siskin = Siskin::new();
    let (first, _) = app(&siskin, &[]);
    let port = format!("--port={}", first.client.0.port());
    let second = siskin.run_with_input(&["app", "--no-browser", &port], b"");
    let page = format!("already at http://{}/", first.client.0);
    assert!(second.code == Some(0) && second.stderr.contains(&page), "{second:?}");
}

#[test]
fn an_app_whose_usual_port_is_taken_keeps_to_the_next_free_one() {
    let (siskin, _program) = (Siskin::new(), std::net::TcpListener::bind("127.0.0.1:8080"));
    let start = || Serving::spawn(&siskin, &["app", "--no-browser"]);
    let bookmark = start().client.0;
    let restarted = start();
    assert!(restarted.client.0 == bookmark && bookmark.port() > 8080);
    let second = siskin.run_with_input(&["app", "--no-browser"], b"");
    assert!(second.stderr.contains(&format!("already at http://{bookmark}/")), "{second:?}");
}

#[test]
fn the_apps_routes_need_a_secret_that_only_the_owner_can_read() {
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture("granite/hf"), &[]);
    let owner = Owner::of(&siskin, &server);
    for (method, path) in OWNERS_ONLY.into_iter().chain([("POST", "/app/answer")]) {
        for headers in [&[][..], &[("authorization", "Bearer wrong")], &[("x-api-key", "")]] {
            server.client.send(method, path, headers, b"").refuses(401, &["siskin app"]);
        }
    }
    assert_eq!(owner.get("/app/conversations").json(), json!([]));
    server.client.ask(CHAT, &hello(CHAT, json!({ "max_tokens": 1 })));
    for path in ["/", "/web/challenge", "/metrics", "/health"] {
        let answer = server.client.get(path);
        assert!(answer.status == 200 && !format!("{answer:?}").contains(&owner.secret), "{path}");
    }

    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        let home = siskin.home.path();
        let launcher = home.join(format!("servers/127.0.0.1-{}.html", server.client.0.port()));
        for path in [&home.join("app-secret"), &launcher] {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
        assert!(!server.stop().contains(&owner.secret) && !launcher.exists());
        assert_eq!(app(&siskin, &[]).1.secret, owner.secret);
        fs::set_permissions(home.join("app-secret"), PermissionsExt::from_mode(0o644)).unwrap();
        assert_ne!(app(&siskin, &[]).1.secret, owner.secret);
    }
}

#[test]
fn only_a_server_of_the_same_home_is_given_the_secret() {
    let (siskin, other) = (Siskin::new(), Siskin::new());
    let (server, _) = app(&other, &[]);
    let port = server.client.0.port();
    siskin.refuses(&["app", "--no-browser", &format!("--port={port}")], &["cannot listen"]);

    // A server that was killed leaves its launcher, and any program may take its port.
    drop(server);
    let _program = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    other.refuses(&["app", "--no-browser", &format!("--port={port}")], &["cannot listen"]);
}

#[test]
fn of_two_servers_that_save_one_revision_only_one_succeeds() {
    let siskin = Siskin::new();
    let servers = [app(&siskin, &[]), app(&siskin, &[])];
    for revision in 0..150 {
        let start = std::sync::Barrier::new(2);
        let save = |at: usize| {
            start.wait();
            let conversation =
                json!({ "title": at.to_string(), "messages": [], "revision": revision });
            servers[at].1.put(CONVERSATION, &conversation).status
        };
        let statuses = std::thread::scope(|scope| {
            let second = scope.spawn(|| save(1));
            [save(0), second.join().unwrap()]
        });
        let title = servers[0].1.get(CONVERSATION).json()["title"].take();
        assert_eq!(statuses, if title == "0" { [200, 409] } else { [409, 200] });
    }
}

#[test]
fn the_page_can_name_no_path() {
    let siskin = Siskin::new();
    let (_server, owner) = app(&siskin, &[]);
    for model in [text(&fixture("granite/hf")), "granite/hf", "../absent", "..", ""] {
        let post = |path| owner.post(path, &json!({ "model": model }));
        post("/app/download").refuses(400, &["no catalog name"]);
        for path in ["/app/load", "/app/plan", "/app/remove"] {
            post(path).refuses(404, &["not an installed model"]);
        }
    }
    let conversation = json!({ "title": "", "messages": [] });
    owner.put("/app/conversations/..%2F..%2Fsettings", &conversation).refuses(400, &["id"]);
    owner.post("/app/load", &json!({ "model": 3 })).refuses(400, &["`model`", "string"]);
    let conversation = json!({ "title": "", "messages": [{ "role": "user", "content": 3 }] });
    owner.put(CONVERSATION, &conversation).refuses(400, &["`messages[0].content`"]);
}

#[test]
fn clients_follow_the_model_that_is_loaded() {
    let (siskin, _hub) = with_hub(&fixture("granite/hf"));
    siskin.succeeds(&["pull", "gemma4/hf", "--name", "other"]);
    let (server, owner) = app(&siskin, &["--context=8192"]);
    let (client, request) =
        (server.client, hello(CHAT, json!({ "max_tokens": 4, "temperature": 0 })));
    client.post(CHAT, &request).refuses(400, &["`model`", "no model is loaded"]);
    assert_eq!(client.get("/v1/models").json()["data"][0]["id"], "other");

    owner.ask("/app/download", &json!({ "model": "granite" }));
    ready(&owner, "granite");
    let first = client.ask(CHAT, &request);
    let endless = hello(CHAT, json!({ "stream": true, "logit_bias": { "70": 100 } }));
    let mut running = Vec::from_iter((0..8).map(|_| client.open(CHAT, &endless)));
    running.iter_mut().for_each(|it| it.wait_for("content"));

    owner.ask("/app/load", &json!({ "model": "other" }));
    assert!(running.pop().unwrap().rest().contains("the model was unloaded"));
    ready(&owner, "other");
    assert_eq!(client.ask(CHAT, &request)["model"], "other");

    // Of several commands in a row, the last holds.
    for model in ["granite", "other", "granite"] {
        owner.ask("/app/unload", &json!({}));
        owner.ask("/app/load", &json!({ "model": model }));
    }
    ready(&owner, "granite");
    assert_eq!(client.ask(CHAT, &request)["choices"], first["choices"]);
    owner.ask("/app/remove", &json!({ "model": "granite" }));
    client.post(CHAT, &request).refuses(400, &["`model`", "no model is loaded"]);
    assert!(!siskin.home.path().join("models/granite").exists());
}

#[test]
fn a_choice_is_planned_as_it_loads_and_outlasts_a_restart_but_not_a_flag() {
    let siskin = with_models(&["granite"]);
    let choice = json!({ "memory_bytes": 300 << 20, "context": 777, "device": "cpu" });
    let command = json!({ "model": "granite", "choice": choice });
    let (_server, owner) = app(&siskin, &["--context=500"]);
    let planned = owner.ask("/app/plan", &command)["plan"].take();
    owner.ask("/app/load", &command);
    assert_eq!((ready(&owner, "granite"), &planned["context"]), (planned.clone(), &777.into()));

    // It is stored before the first request is served.
    owner.ask(CHAT, &hello(CHAT, json!({ "max_tokens": 1 })));
    assert_eq!(ready(&app(&siskin, &[]).1, "granite"), planned);
    let flagged = ready(&app(&siskin, &["--context=500"]).1, "granite");
    assert_eq!([&flagged["context"], &flagged["budget_bytes"]], [500, 300 << 20]);
}

#[test]
fn what_the_first_format_stored_opens_whole() {
    let (siskin, stored) = (with_models(&["granite"]), fixture("app/1"));
    let file = format!("{}.json", &CONVERSATION["/app/".len()..]);
    fs::create_dir(siskin.home.path().join("conversations")).unwrap();
    for name in ["settings.json", &file] {
        fs::copy(stored.join(name), siskin.home.path().join(name)).unwrap();
    }
    let (_server, owner) = app(&siskin, &[]);
    assert_eq!(ready(&owner, "granite")["context"], 2048);
    assert_eq!(owner.get(CONVERSATION).json(), read_json(stored.join(file)));
    assert_eq!(owner.get("/app/conversations").json()[0]["title"], "Where do siskins nest?");
}

#[test]
fn files_that_are_newer_damaged_or_changed_are_never_overwritten() {
    let siskin = with_models(&["granite"]);
    let settings = siskin.home.path().join("settings.json");
    let file = siskin.home.path().join(format!("{}.json", &CONVERSATION["/app/".len()..]));
    let ((_server, owner), conversation) =
        (app(&siskin, &[]), json!({ "title": "a", "messages": [] }));
    assert_eq!(owner.put(CONVERSATION, &conversation).json()["revision"], 1);
    assert_eq!(read_json(&file)["format_version"], 1);
    owner.put(CONVERSATION, &conversation).refuses(409, &["changed elsewhere"]);

    for (contents, cause) in [(r#"{"format_version": 2}"#, "newer Siskin"), ("{", "damaged")] {
        [&file, &settings].iter().for_each(|path| fs::write(path, contents).unwrap());
        owner.get(CONVERSATION).refuses(500, &[cause]);
        owner.put(CONVERSATION, &conversation).refuses(500, &[cause]);
        assert_eq!(owner.get("/app/conversations").json().as_array().unwrap().len(), 1);
        owner.ask("/app/load", &json!({ "model": "granite" }));
        ready(&owner, "granite");
        owner.ask(CHAT, &hello(CHAT, json!({ "max_tokens": 1 })));
        assert_eq!([&file, &settings].map(|path| fs::read_to_string(path).unwrap()), [contents; 2]);
    }
}
