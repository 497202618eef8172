//! `siskin batch`, and the flags of `run` that it shares with the server.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Siskin, copy_of, temporary, text};

fn request(number: usize, tokens: usize) -> String {
    let body = json!({ "messages": [{ "role": "user", "content": format!("Café {number}") }], "max_tokens": tokens, "temperature": 0, "repeat_penalty": 2 });
    json!({ "custom_id": format!("r{number}"), "method": "POST", "url": "/v1/chat/completions", "body": body }).to_string()
}

fn arguments<'a>(input: &'a Path, output: &'a Path) -> [&'a str; 6] {
    ["batch", "granite/hf", text(input), text(output), "--device=cpu", "--threads=1"]
}

fn results(path: &Path) -> Vec<Value> {
    let lines = fs::read_to_string(path).unwrap();
    let mut results =
        Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    results.sort_by_key(|it| (it["custom_id"].to_string(), it["error"].to_string()));
    results
}

fn answers(path: &Path) -> Vec<Value> {
    results(path)
        .iter()
        .map(|it| json!([it["custom_id"], it["response"]["body"]["choices"]]))
        .collect()
}

#[test]
fn a_batch_that_is_killed_again_and_again_ends_as_a_whole_run_does() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let [input, whole, output] = ["in", "whole", "out"].map(|name| folder.path().join(name));
    fs::write(
        &input,
        Vec::from_iter((0..60).map(|number| request(number, 20 + number))).join("\n"),
    )
    .unwrap();
    siskin.succeeds(&arguments(&input, &whole));
    for lines in [5, 20, 35] {
        let mut child = siskin.command(&arguments(&input, &output)).spawn().unwrap();
        while fs::read_to_string(&output).unwrap_or_default().lines().count() < lines
            && child.try_wait().unwrap().is_none()
        {
            std::thread::yield_now();
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        let torn = fs::read(&output).unwrap();
        fs::write(&output, &torn[..torn.len() - lines % 7]).unwrap();
    }
    siskin.succeeds(&arguments(&input, &output));
    assert!(answers(&output) == answers(&whole) && answers(&whole).len() == 60);
    let finished = fs::read(&output).unwrap();
    siskin.succeeds(&arguments(&input, &output));
    assert_eq!(fs::read(&output).unwrap(), finished);
}

#[test]
fn a_bad_line_fails_alone_and_runs_once_it_is_mended() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    let mut lines = vec![
        request(1, 2),
        "{oops".into(),
        "{oops".into(),
        request(1, 3),
        request(2, 2).replace("chat/completions", "embeddings"),
        request(3, 2).replace("\"temperature\":0", "\"n\":2"),
        "x".repeat(5 << 20),
        request(4, 2).replace("chat/completions", "messages"),
    ];
    fs::write(&input, lines.join("\n")).unwrap();
    let outcome = siskin.run_with_input(&arguments(&input, &output), b"");
    assert!(
        outcome.code == Some(0) && outcome.stderr.contains("8 results, of which 6 are errors"),
        "{outcome:?}"
    );
    let brief = |it: &Value| {
        it["error"]["message"]
            .as_str()
            .map_or(it["response"]["status_code"].to_string(), String::from)
    };
    let expected = [
        "200",
        "line 4: `custom_id`",
        "line 5: `url`",
        "400",
        "200",
        "line 2: the body is not JSON",
        "line 3",
        "line 7: the body is larger",
    ];
    let found = Vec::from_iter(results(&output).iter().map(brief));
    assert!(
        found.len() == 8
            && found.iter().zip(expected).all(|(found, expected)| found.starts_with(expected)),
        "{found:?}"
    );

    lines[1] = request(5, 2);
    lines.insert(0, String::new());
    fs::write(&input, lines.join("\n")).unwrap();
    siskin.succeeds(&arguments(&input, &output));
    assert_eq!(results(&output).len(), 9);
}

#[test]
fn a_batch_may_have_a_byte_order_mark_crlf_blank_lines_or_utf_16() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let windows = format!("\u{feff}{}\r\n\r\n{}\r\n \r\n", request(1, 4), request(2, 4));
    let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(windows.encode_utf16().flat_map(order));
    let forms = [
        format!("{}\n{}", request(1, 4), request(2, 4)).into(),
        windows.clone().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    let mut all = Vec::from_iter(forms.iter().enumerate().map(|(at, bytes)| {
        let [input, output] = ["in", "out"].map(|name| folder.path().join(format!("{name}{at}")));
        fs::write(&input, bytes).unwrap();
        siskin.succeeds(&arguments(&input, &output));
        answers(&output)
    }));
    all.dedup();
    assert!(all.len() == 1 && all[0].len() == 2, "{all:?}");
}

#[test]
fn a_file_that_is_not_a_batchs_results_is_never_written_to() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let [input, notes, absent] = ["in", "notes", "absent"].map(|name| folder.path().join(name));
    fs::write(&input, request(1, 2)).and(fs::write(&notes, "Mine")).unwrap();
    siskin.refuses(&arguments(&input, &notes), &["notes", "another file"]);
    siskin.refuses(&arguments(&input, &input), &["another file"]);
    siskin.refuses(&arguments(&absent, &notes), &["cannot read", "absent"]);
    assert_eq!(
        [input, notes].map(|it| fs::read_to_string(it).unwrap()),
        [request(1, 2), "Mine".into()]
    );
}

#[test]
fn run_takes_a_schema_and_a_switch_for_thinking() {
    let (siskin, model) = (Siskin::new(), copy_of("granite/hf"));
    let run = ["run", text(model.path()), "Hi", "--device=cpu", "--max-tokens=40"];
    let (schema, file) =
        (r#"{"type": "integer", "minimum": 40, "maximum": 42}"#, model.path().join("schema.json"));
    fs::write(&file, schema).unwrap();
    for given in [schema, text(&file)] {
        assert!((40..=42).contains(
            &siskin.json(&[&run[..], &["--json-schema", given]].concat()).as_i64().unwrap()
        ));
    }
    siskin.refuses(&[&run[..], &["--json-schema", "{oops"]].concat(), &["--json-schema"]);

    fs::write(
        model.path().join("chat_template.jinja"),
        "{{ raise_exception('told ' ~ enable_thinking ~ '!') }}",
    )
    .unwrap();
    siskin.refuses(&run, &["told !"]);
    siskin.refuses(&[&run[..], &["--think"]].concat(), &["told True!"]);
    siskin.refuses(&[&run[..], &["--no-think"]].concat(), &["told False!"]);
}
