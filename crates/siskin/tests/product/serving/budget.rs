//! Whatever clients send, the process stays inside `--memory`. The measure is the kernel's own: the
//! peak of the resident size, which counts the program's code too.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::client::{Answer, CHAT, COMPLETIONS, Client, RESPONSES, eventually, hello};
use super::connections::connect;
use super::images::{SEEING, gif, showing};
use super::owner::Owner;
use super::process::Serving;
use crate::real::installed;
use crate::support::{Siskin, copy_of, fixture, temporary, text};

const TINY: &str = "granite/hf";
const MIB: u64 = 1 << 20;
const ON_CPU: [&str; 2] = ["--device=cpu", "--threads=1"];

/// A size in `/proc/PID/status`, for as long as the process lives.
fn status(process: u32, key: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(key))?;
    Some(line.trim_matches([':', ' ', '\t', 'k', 'B']).parse::<u64>().ok()? << 10)
}

fn assert_within(peak: u64, budget: u64, what: &str) {
    // An emulator's memory would count too.
    let is_emulated = std::env::var_os("SISKIN_TEST_RUNNER").is_some();
    println!("{what}: {} of {} MiB", peak / MIB, budget / MIB);
    assert!(is_emulated || peak <= budget, "{what}: {} of {} MiB", peak / MIB, budget / MIB);
}

fn least_budget(siskin: &Siskin, flags: &[&str]) -> u64 {
    let plan = siskin.json(&[&["plan", TINY, "--json", "--context=4096"], flags, &ON_CPU].concat());
    plan["least_budget_bytes"].as_u64().unwrap()
}

struct Capped {
    server: Serving,
    budget: u64,
    siskin: Siskin,
}

impl Capped {
    fn new(siskin: Siskin, model: &Path, budget: u64) -> Self {
        let flags = ["--context=4096", &format!("--memory={budget}B")];
        Self { server: Serving::start(&siskin, model, &flags), budget, siskin }
    }

    fn least() -> Self {
        let siskin = Siskin::new();
        let budget = least_budget(&siskin, &["--parallel=8"]);
        Self::new(siskin, &fixture(TINY), budget)
    }

    fn check(&self, what: &str) {
        let client = self.server.client;
        assert_eq!(client.get("/health").status, 200);
        client.ask(CHAT, &hello(CHAT, json!({ "max_tokens": 2 })));
        assert_within(status(self.server.id(), "VmHWM").unwrap(), self.budget, what);
    }
}

fn at_once(client: Client, count: usize, path: &str, body: &Value) -> Vec<Answer> {
    let body = body.to_string();
    thread::scope(|scope| {
        let send = |_| scope.spawn(|| client.send("POST", path, &[], body.as_bytes()));
        Vec::from_iter((0..count).map(send)).into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn messages(count: usize, content: &str) -> Value {
    let message =
        |at: usize| json!({ "role": (["user", "assistant"][at % 2]), "content": content });
    (0..count).map(message).collect()
}

fn prose(bytes: usize) -> String {
    let prose = fs::read_to_string(fixture("prose.txt")).unwrap();
    prose.repeat(bytes / prose.len())
}

fn many_logprobs() -> Value {
    json!({ "max_tokens": 3500, "top_logprobs": 20, "logit_bias": { "70": 100 } })
}

/// Keeps those that the server has not closed, since this process has a limit too.
fn open_many(client: Client, count: usize, send: impl Fn(&mut TcpStream)) -> Vec<TcpStream> {
    let mut streams = Vec::new();
    for index in 0..count {
        let mut stream = connect(client);
        send(&mut stream);
        stream.set_nonblocking(true).unwrap();
        streams.push(stream);
        if index % 64 == 63 {
            let is_open = |stream: &TcpStream| stream.peek(&mut [0]).is_err();
            while streams.len() > 192 {
                streams.retain(is_open);
                thread::sleep(Duration::from_millis(10));
            }
        }
    }
    streams
}

fn check_connections_and_bodies(capped: Capped) {
    let client = capped.server.client;
    let idle = open_many(client, 1583, |stream| {
        stream.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        let (mut answer, mut byte) = (Vec::new(), [0]);
        while !answer.ends_with(b"}") {
            stream.read_exact(&mut byte).unwrap();
            answer.extend(byte);
        }
    });
    capped.check("idle connections");

    let body = json!({ "messages": messages(49_000, &"word ".repeat(10)) });
    assert!(body.to_string().len() > 3_900_000);
    for answer in at_once(client, 2, CHAT, &body) {
        match (answer.status, capped.budget) {
            (429, _) => answer.refuses(429, &["Try again"]),
            (_, ..=0xfff_ffff) => answer.refuses(413, &["Raise --memory"]),
            _ => answer.refuses(400, &["prompt is too long"]),
        }
    }
    capped.check("49,000 messages");

    let (secret, part) = (Owner::of(&capped.siskin, &capped.server).secret, vec![b' '; 2_900_000]);
    let upload = || {
        let mut stream = connect(client);
        let head =
            format!("Host: localhost\r\nAuthorization: Bearer {secret}\r\nContent-Length: 4000000");
        write!(stream, "POST /app/conversations/search HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        let _ = stream.write_all(&part);
        stream
    };
    let uploads = thread::scope(|scope| {
        let uploads = Vec::from_iter((0..56).map(|_| scope.spawn(upload)));
        capped.check("beside uploads");
        Vec::from_iter(uploads.into_iter().map(|it| it.join().unwrap()))
    });
    capped.check("unfinished uploads");
    drop((idle, uploads));
}

#[test]
fn idle_connections_large_bodies_and_unfinished_uploads_stay_inside_the_least_budget() {
    check_connections_and_bodies(Capped::least());
}

/// Granite's experts fill whatever is not reserved.
#[test]
#[ignore = "needs trained models"]
fn idle_connections_large_bodies_and_unfinished_uploads_stay_inside_granites_budget() {
    check_connections_and_bodies(Capped::new(Siskin::new(), &installed("granite"), 1 << 30));
}

#[test]
fn silent_connections_do_not_use_up_the_descriptors() {
    for limit in [1024, 128] {
        let siskin = Siskin::new();
        let server = Serving::after(&siskin, &format!("ulimit -n {limit}"), &["serve", TINY]);
        let _silent = open_many(server.client, if limit == 1024 { 1100 } else { 150 }, |_| {});
        assert_eq!(server.client.get("/health").status, 200);
        server.client.ask(CHAT, &hello(CHAT, json!({ "max_tokens": 2 })));
    }
}

#[test]
fn a_connection_beyond_the_limit_is_told_so() {
    let siskin = Siskin::new();
    let server = Serving::after(&siskin, "ulimit -n 96", &["serve", TINY]);
    let busy = Vec::from_iter((0..48).map(|_| {
        let mut stream = connect(server.client);
        let head = "Host: localhost\r\nExpect: 100-continue\r\nContent-Length: 9";
        write!(stream, "POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    }));
    server.client.get("/health").refuses(503, &["connections", "ulimit"]);
    drop(busy);
    eventually(|| server.client.get("/health").status == 200);
}

#[test]
fn thousands_of_tokens_with_twenty_alternatives_fit_in_the_least_budget() {
    let capped = Capped::least();
    let client = capped.server.client;
    let answer = client.ask(CHAT, &hello(CHAT, many_logprobs()));
    let tokens = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert!(tokens.len() == 3500 && tokens.iter().all(|it| it["top_logprobs"][19].is_object()));
    capped.check("logprobs");

    let more =
        json!({ "max_output_tokens": 1000, "top_logprobs": 20, "logit_bias": { "70": 100 } });
    let events = client.stream(RESPONSES, &hello(RESPONSES, more));
    let whole = &events.last().unwrap()["response"]["output"][0]["content"][0]["logprobs"];
    assert_eq!(whole.as_array().unwrap().len(), 1000);
    capped.check("logprobs, repeated");
}

#[test]
fn a_long_list_of_logprobs_is_the_same_as_its_streamed_parts() {
    let siskin = Siskin::new();
    let server = Serving::start(&siskin, &fixture(TINY), &[]);
    let lists = [
        (CHAT, "top_logprobs", &["content"][..]),
        (COMPLETIONS, "logprobs", &["tokens", "token_logprobs", "top_logprobs", "text_offset"]),
    ];
    for (path, field, keys) in lists {
        let body = hello(path, json!({ "max_tokens": 43, "min_tokens": 43, "seed": 1, field: 3 }));
        let (whole, events) = (server.client.ask(path, &body), server.client.stream(path, &body));
        for key in keys {
            let list = |it: &Value| it["choices"][0]["logprobs"][key].as_array().cloned();
            let parts = Vec::from_iter(events.iter().filter_map(list).flatten());
            assert!(parts.len() > 16 && list(&whole) == Some(parts), "{key}: {whole}");
        }
    }
}

fn schema(schema: Value) -> Value {
    let format =
        json!({ "type": "json_schema", "json_schema": { "name": "it", "schema": schema } });
    hello(CHAT, json!({ "response_format": format, "max_tokens": 200, "seed": 1 }))
}

/// Schemas that are large as text, as a compiled grammar, or once their lexer has been used.
fn intricate_schemas() -> [Value; 8] {
    let field = |at: usize| {
        (format!("field{at}"), json!({ "type": "string", "pattern": format!("^[a-f]{{{at}}}x+$") }))
    };
    let object = |count| json!({ "type": "object", "properties": serde_json::Map::from_iter((0..count).map(field)) });
    let both = ["^[ab]*a[ab]{14}$", "^[ab]*b[ab]{15}$"]
        .map(|it| json!({ "type": "string", "pattern": it }));
    let list = |at: usize| {
        (
            format!("f{at}"),
            json!({ "type": "array", "minItems": 9000 + at, "maxItems": 90_000, "items": { "type": "integer", "minimum": at } }),
        )
    };
    let repeated =
        json!({ "type": "object", "properties": serde_json::Map::from_iter((0..550).map(list)) });
    let either = |at| json!({ "anyOf": (["a", "b"].map(|it| json!({ "required": [format!("{it}{at}")] }))) });
    let large = json!({ "large": { "const": "a".repeat(50_000) } });
    let combined = json!({ "type": "object", "properties": large, "allOf": Value::from_iter((0..10).map(either)) });
    // The same, behind references and inside a property.
    let part = |at| if at == 0 { json!({ "properties": large }) } else { either(at) };
    let parts = (0..12).map(|at| (at.to_string(), part(at)));
    let links = (0..12).map(|at| json!({ "$ref": format!("#/$defs/{at}") }));
    let words =
        Vec::from_iter((0..9000u64).map(|at| format!("{:x}", at * 2_654_435_761 % (1 << 32))));
    [
        object(100),
        object(1500),
        json!({ "allOf": both }),
        json!({ "enum": words }),
        repeated,
        combined,
        json!({ "allOf": Value::from_iter(links), "$defs": Value::from_iter(parts.clone()) }),
        json!({ "allOf": Value::from_iter(parts.map(|it| json!({ "properties": { "x": it.1 } }))) }),
    ]
    .map(schema)
}

#[test]
fn many_intricate_schemas_at_once_stay_inside_the_least_budget() {
    let capped = Capped::least();
    for body in intricate_schemas() {
        for answer in at_once(capped.server.client, 12, CHAT, &body) {
            assert!([200, 400, 413, 429].contains(&answer.status), "{answer:?}");
        }
        capped.check("schemas");
    }
    let ordinary =
        json!({ "type": "object", "properties": { "name": { "type": "string", "maxLength": 9 } } });
    let answers = at_once(capped.server.client, 16, CHAT, &schema(ordinary));
    assert!(answers.iter().all(|it| it.status == 200), "{answers:?}");
    let reserved = || metric(capped.server.client, "siskin_memory_reserved_bytes");
    eventually(|| reserved() == 80 << 10);
}

#[test]
fn an_ambiguous_grammar_reserves_more_as_its_chart_grows() {
    let peak = |grammar: &str| {
        let capped = Capped::least();
        let body = json!({ "grammar": grammar, "max_tokens": 200, "min_tokens": 200 });
        capped.server.client.ask(CHAT, &hello(CHAT, body));
        metric(capped.server.client, "siskin_memory_reserved_peak_bytes")
    };
    // Each row of the chart has an item for each earlier one, and each item has 8 bytes at least.
    let chart = 200 * 200 / 2 * 8;
    assert!(peak(r#"root ::= root root | "q""#) > peak(r#"root ::= root "q" | "q""#) + chart);
}

fn metric(client: Client, name: &str) -> u64 {
    let page = client.get("/metrics").body;
    page.lines().find_map(|it| it.strip_prefix(name)?.trim().parse().ok()).unwrap()
}

/// The reservations are arithmetic, and this holds them against what a process really takes.
#[test]
fn no_shape_of_request_takes_more_than_it_reserves() {
    let nested = |open: &str, close: &str| {
        format!("{}0{}", open.repeat(50), close.repeat(50)).parse::<Value>().unwrap()
    };
    let call = json!({ "id": "a", "function": { "name": "f", "arguments": json!({ "a": vec![0; 150_000] }).to_string() } });
    let tool = |at| json!({ "type": "function", "function": { "name": format!("f{at}"), "parameters": { "type": "object", "properties": { "a": { "type": "string" } } } } });
    let chat = |more| (CHAT, hello(CHAT, more));
    let mut bodies = vec![
        chat(json!({ "messages": messages(20_001, "a") })),
        chat(json!({ "messages": messages(1, &prose(3 << 20)) })),
        chat(json!({ "messages": messages(1, &"<turn|>".repeat(200_000)) })),
        chat(json!({ "messages": messages(3, &"e".repeat(500_000)), "truncation": "auto" })),
        chat(
            json!({ "messages": [{ "role": "assistant", "tool_calls": [call] }, { "role": "tool", "content": "" }] }),
        ),
        chat(json!({ "tools": Value::from_iter((0..5000).map(tool)) })),
        chat(
            json!({ "max_tokens": 1, "chat_template_kwargs": { "a": vec![nested("{\"a\":", "}"); 1000] } }),
        ),
        chat(
            json!({ "max_tokens": 1, "chat_template_kwargs": { "a": vec![nested("[", "]"); 1000] } }),
        ),
        chat(json!({ "max_tokens": 1, "chat_template_kwargs": { "a": vec!["a"; 70_000] } })),
        (
            RESPONSES,
            hello(
                RESPONSES,
                json!({ "max_output_tokens": 1, "stream": true, "metadata": { "a": vec![nested("{\"a\":", "}"); 1000] } }),
            ),
        ),
        chat(
            json!({ "n": 128, "max_tokens": 8, "top_logprobs": 20, "chat_template_kwargs": { "a": vec!["a"; 2000] } }),
        ),
        (COMPLETIONS, json!({ "prompt": vec![vec![70; 120]; 128], "echo": true, "logprobs": 20 })),
        (RESPONSES, json!({ "input": prose(3 << 20) })),
        ("/tokenize", json!({ "content": "\u{1}".repeat(330_000), "with_pieces": true })),
        ("/detokenize", json!({ "tokens": vec![70; 140_000] })),
        ("/app/conversations/search", json!({ "words": vec!["a"; 70_000] })),
    ];
    bodies.extend(intricate_schemas().map(|body| (CHAT, body)));

    let (siskin, model) = (Siskin::new(), copy_of(TINY));
    let template = "{{ tools | tojson(indent=1) }}{% for it in messages %}<|turn>{{ it.content }}\
        {% for call in it.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<turn|>{% endfor %}";
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let mut overdrawn = Vec::new();
    for (index, (path, body)) in bodies.into_iter().enumerate() {
        let server = Serving::start(
            &siskin,
            model.path(),
            &["--context=4096", "--memory=2GiB", "--prompt-cache=off"],
        );
        let owner = Owner::of(&siskin, &server);
        server.client.ask(CHAT, &schema(json!({ "type": "null" })));
        let before = status(server.id(), "VmRSS").unwrap();
        let answer = owner.post(path, &body);
        assert!([200, 400].contains(&answer.status), "{index}: {answer:?}");
        let taken = status(server.id(), "VmHWM").unwrap().saturating_sub(before);
        // A small grammar is compiled in the server's own memory.
        let reserved = metric(server.client, "siskin_memory_reserved_peak_bytes") + 6 * MIB;
        println!(
            "{index}: {} of {} MiB; {} {:.150}",
            taken / MIB,
            reserved / MIB,
            answer.status,
            answer.body
        );
        overdrawn.extend((taken > reserved).then_some((index, taken, reserved)));
    }
    overdrawn
        .iter()
        .for_each(|(index, taken, reserved)| assert_within(*taken, *reserved, &index.to_string()));
}

/// Runs a command in its least budget, and returns its exit code and standard error.
fn run_in_least(arguments: &[&str], plan_flags: &[&str], input: Stdio) -> (Option<i32>, String) {
    let siskin = Siskin::new();
    let budget = least_budget(&siskin, plan_flags);
    let flags = ["--context=4096", &format!("--memory={budget}B")];
    let mut command = siskin.command(&[arguments, &flags, &ON_CPU].concat());
    let (child, mut peak) = (command.stdin(input).stdout(Stdio::null()).spawn().unwrap(), 0);
    while let Some(bytes) = status(child.id(), "VmHWM") {
        peak = bytes;
        thread::sleep(Duration::from_millis(1));
    }
    assert_within(peak, budget, &arguments.join(" "));
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn large_images_at_once_stay_inside_the_budget_and_one_counts_as_no_text() {
    let capped = Capped::new(Siskin::new(), &fixture(SEEING), 160 * MIB);
    let body = showing(&[gif(1), vec![0; 24 << 20]].concat());
    let answers = at_once(capped.server.client, 5, CHAT, &body);
    assert!(answers.iter().all(|it| [200, 429].contains(&it.status)), "{answers:?}");
    capped.server.client.ask(CHAT, &body);
    capped.check("images");
}

#[test]
fn a_batch_of_large_lines_and_large_results_stays_inside_the_least_budget() {
    let folder = temporary();
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    let line = |(at, body): (usize, &Value)| {
        json!({ "custom_id": at.to_string(), "url": CHAT, "body": body }).to_string() + "\n"
    };
    let mut bodies = vec![
        hello(CHAT, many_logprobs()),
        json!({ "messages": messages(49_000, &"word ".repeat(9)) }),
    ];
    // Each holds several MiB, so that they must take turns.
    let heavy = json!({ "max_tokens": 2, "chat_template_kwargs": { "a": vec![0; 30_000] } });
    bodies.extend(vec![hello(CHAT, heavy); 16]);
    fs::write(&input, String::from_iter(bodies.iter().enumerate().map(line))).unwrap();
    for _ in 0..2 {
        let (code, log) = run_in_least(
            &["batch", TINY, text(&input), text(&output), "--quiet"],
            &["--parallel=8"],
            Stdio::null(),
        );
        assert_eq!(code, Some(0), "{log}");
    }
    let results = fs::read_to_string(output).unwrap();
    assert_eq!(results.lines().count(), bodies.len());
    for result in results.lines().map(|line| line.parse::<Value>().unwrap()) {
        let (id, response) = (result["custom_id"].as_str().unwrap(), &result["response"]);
        assert_eq!(
            response["status_code"],
            if id == "1" { 413 } else { 200 },
            "{id}: {:.300}",
            response.to_string()
        );
        assert_eq!(
            response["body"]["choices"][0]["logprobs"]["content"][3499].is_object(),
            id == "0"
        );
    }
}

#[test]
fn run_refuses_huge_inputs_inside_the_least_budget() {
    let folder = temporary();
    let path = folder.path().join("input");
    let utf16 = |text: &str| {
        [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
    };
    let inputs: [(bool, Vec<u8>); 6] = [
        (true, messages(200_001, "a").to_string().into()),
        (true, messages(1, &prose(7_500_000)).to_string().into()),
        (false, prose(7_900_000).into()),
        (false, prose(7_500_000).replace('\n', "\r\n").into()),
        (false, vec![b'e'; 7_900_000]),
        (false, utf16(&"語".repeat(3_900_000))),
    ];
    for (is_file, bytes) in inputs {
        fs::write(&path, bytes).unwrap();
        let (code, log) = match is_file {
            true => run_in_least(&["run", TINY, "--messages", text(&path)], &[], Stdio::null()),
            false => {
                run_in_least(&["run", TINY, "Sum up."], &[], fs::File::open(&path).unwrap().into())
            }
        };
        assert!(code == Some(1) && log.contains("context") && log.contains("Shorten"), "{log}");
    }
    // A conversation that can be read is continued without its oldest turns.
    fs::write(&path, json!({ "messages": messages(50_001, "a") }).to_string()).unwrap();
    let arguments = ["run", TINY, "--messages", text(&path), "--max-tokens=3"];
    let (code, log) = run_in_least(&arguments, &[], Stdio::null());
    assert!(code == Some(0) && log.contains("forgets the oldest"), "{log}");
    let arguments = ["run", TINY, "Hi", "--json-schema", r#"{"type":"boolean"}"#];
    assert_eq!(run_in_least(&arguments, &[], Stdio::null()).0, Some(0));
}

#[test]
fn a_job_that_the_budget_has_no_room_for_is_refused_and_the_loaded_model_can_still_be_planned() {
    let capped = Capped::least();
    let owner = Owner::of(&capped.siskin, &capped.server);
    let name = owner.get("/app/live").json()["model"].take();
    let plan =
        |device| owner.ask("/app/plan", &json!({ "model": name, "choice": { "device": device } }));
    assert_eq!(plan("cpu")["plan"]["experts"], 12);
    assert!(plan("vulkan")["error"].as_str().unwrap().contains("no memory for graphics drivers"));
    owner.ask("/app/download", &json!({ "model": "granite" }));
    eventually(|| owner.get("/app/models").body.contains("no memory for a download"));
    capped.check("jobs");
}

/// A control group below this process's own, and programs that take memory in it.
struct Group {
    folder: PathBuf,
    neighbours: Vec<Child>,
}

impl Group {
    fn new(limit: u64) -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own =
            |controller| memberships.lines().find_map(|it| Some(it.split_once(controller)?.1));
        let (parent, file) = match own(":memory:") {
            Some(path) => (format!("/sys/fs/cgroup/memory{path}"), "memory.limit_in_bytes"),
            None => (format!("/sys/fs/cgroup{}", own("::")?), "memory.max"),
        };
        let folder = Path::new(&parent).join(format!("siskin-test-{}", std::process::id()));
        let group =
            fs::create_dir(&folder).ok().map(|()| Self { folder, neighbours: Vec::new() })?;
        fs::write(group.folder.join(file), limit.to_string()).ok().map(|()| group)
    }

    fn join(&self) -> String {
        format!("echo $$ > '{}/cgroup.procs'", self.folder.display())
    }

    /// `dd` keeps its block for as long as nobody reads it.
    fn take(&mut self, mib: u64) {
        let script = format!("{} && exec dd if=/dev/zero bs={mib}M count=1", self.join());
        let mut dd =
            Command::new("sh").args(["-c", &script]).stdout(Stdio::piped()).spawn().unwrap();
        let filled = dd.stdout.as_mut().unwrap().read_exact(&mut [0]);
        self.neighbours.push(dd);
        filled.unwrap();
    }

    fn release(&mut self) {
        self.neighbours.drain(..).for_each(|mut it| drop(it.kill().and_then(|()| it.wait())));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.release();
        let _ = fs::remove_dir(&self.folder);
    }
}

#[test]
#[ignore = "needs trained models"]
fn the_default_budget_gives_way_to_another_program_and_comes_back() {
    let granite = installed("granite");
    let Some(mut group) = Group::new(1 << 30) else {
        // `scheduling` has the same with a made-up system, which needs no rights.
        return eprintln!("not run: this user cannot make a control group");
    };
    let siskin = Siskin::new();
    let server =
        Serving::after(&siskin, &group.join(), &["serve", text(&granite), "--prompt-cache=off"]);
    let resident = || status(server.id(), "VmRSS").expect("the server lives") / MIB;
    let ask = || {
        let body = json!({ "messages": messages(1, &prose(2600)[..300]), "max_tokens": 4, "temperature": 0, "logprobs": true });
        server.client.ask(CHAT, &body)["choices"].take()
    };
    let (expected, at_first) = (ask(), resident());
    assert!(at_first > 700, "{at_first}");
    for taken in [200, 400] {
        group.take(200);
        eventually(|| resident() + taken < at_first + 50);
    }
    assert_eq!(ask(), expected);
    group.release();
    eventually(|| ask() == expected && resident() + 100 > at_first);
}
