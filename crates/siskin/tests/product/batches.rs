//! `siskin batch`, and the flags of `run` that it shares with the server.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Siskin, copy_of, fixture, temporary, text};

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

fn statuses(path: &Path) -> Vec<Value> {
    results(path).iter().map(|it| it["response"]["status_code"].clone()).collect()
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
        request(2, 2).replace("chat/completions", "moderations"),
        request(3, 2).replace("\"temperature\":0", "\"best_of\":2"),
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
        "line 5: `url`",
        "400",
        "200",
        "line 2: the body is not JSON",
        "line 3",
        "line 4: `custom_id` is \"r1\"",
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
    lines[4] = request(6, 2);
    lines[6] = request(3, 2);
    fs::write(&input, lines.join("\n")).unwrap();
    let outcome = siskin.run_with_input(&arguments(&input, &output), b"");
    assert!(outcome.stderr.contains("8 results, of which 3 are errors"), "{outcome:?}");
    let found =
        Vec::from_iter(results(&output).iter().map(|it| json!([it["custom_id"], brief(it)[..3]])));
    let expected = json!([
        ["r1", "200"],
        ["r2", "lin"],
        ["r3", "200"],
        ["r4", "200"],
        ["r5", "200"],
        ["r6", "200"],
        [null, "lin"],
        [null, "lin"],
    ]);
    assert_eq!(json!(found), expected);
}

#[test]
fn answers_of_another_model_or_other_settings_are_refused_and_left_alone() {
    let (siskin, folder, model) = (Siskin::new(), temporary(), copy_of("granite/hf"));
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    fs::write(&input, request(1, 2)).unwrap();
    siskin.succeeds(&arguments(&input, &output));
    // Not even a torn line is mended in a file that is refused.
    let written = fs::read_to_string(&output).unwrap() + "{\"id\":\"batch_req_0";
    fs::write(&output, &written).unwrap();
    let refuses = |model: &str, flags: &[&str], words: &str| {
        let command = [&["batch", model, text(&input), text(&output)], flags].concat();
        siskin.refuses(&command, &[words, "another file"]);
        assert_eq!(fs::read_to_string(&output).unwrap(), written);
    };
    for lines in [request(1, 2), [request(1, 2), request(2, 2)].join("\n")] {
        fs::write(&input, lines).unwrap();
        refuses("llama/hf", &["--device=cpu"], "another model");
        refuses("granite/hf", &["--device=cpu", "--no-think"], "without --think");
        refuses("granite/hf", &["--device=cpu", "--context=128"], "without --context");
    }
    refuses("granite/hf", &[], "--device cpu");
    for name in ["model.safetensors", "config.json", "chat_template.jinja"] {
        let changed = copy_of("granite/hf");
        let mut bytes = fs::read(changed.path().join(name)).unwrap_or_default();
        let middle = bytes.len() / 2;
        if name.ends_with("safetensors") {
            bytes[middle] ^= 1
        } else {
            bytes.push(b' ')
        }
        fs::write(changed.path().join(name), bytes).unwrap();
        refuses(text(changed.path()), &["--device=cpu"], "another model");
    }

    let copied = ["batch", text(model.path()), text(&input), text(&output), "--device=cpu"];
    siskin.succeeds(&[&copied[..], &["--memory=200MiB", "--threads=2", "--parallel=1"]].concat());
    let finished = fs::read_to_string(&output).unwrap();
    assert!(finished.lines().count() == 2 && finished.lines().next() == written.lines().next());
}

#[test]
fn a_line_that_failed_is_run_again_and_the_exit_code_tells_when_all_fail() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    fs::write(&input, [request(1, 2), request(2, 2)].join("\n")).unwrap();
    for _ in 0..2 {
        let command = [&arguments(&input, &output)[..], &["--context=2"]].concat();
        siskin.refuses(&command, &["2 results, of which 2 are errors", "every line failed"]);
        assert_eq!(statuses(&output), [400, 400]);
    }
    siskin.succeeds(&arguments(&input, &output));
    assert_eq!(statuses(&output), [200, 200]);

    // The answers to lines that are gone stay, and are counted.
    fs::write(&input, "{oops").unwrap();
    siskin.refuses(&arguments(&input, &output), &["3 results, of which 1 are errors"]);
    fs::write(&input, "").unwrap();
    siskin.succeeds(&arguments(&input, &output));
    assert_eq!(statuses(&output), [200, 200]);
}

#[test]
fn a_custom_id_has_one_result_whenever_a_run_that_replaces_them_is_killed() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let [input, whole, output] = ["in", "whole", "out"].map(|name| folder.path().join(name));
    let write = |tokens: usize| {
        let lines = Vec::from_iter((0..40).map(|number| request(number, tokens + number)));
        fs::write(&input, lines.join("\n")).unwrap();
    };
    write(1);
    siskin.succeeds(&arguments(&input, &output));
    let names = || Vec::from_iter(results(&output).iter().map(|it| it["custom_id"].clone()));
    let all = names();
    write(20);
    for _ in 0..3 {
        let before = fs::read(&output).unwrap();
        let mut child = siskin.command(&arguments(&input, &output)).spawn().unwrap();
        while fs::read(&output).unwrap() == before && child.try_wait().unwrap().is_none() {
            assert_eq!(names(), all);
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(names(), all);
    }
    fs::write(folder.path().join("out.siskin-tmp"), "half a copy").unwrap();
    siskin.succeeds(&arguments(&input, &output));
    siskin.succeeds(&arguments(&input, &whole));
    assert_eq!(answers(&output), answers(&whole));
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
}

#[test]
fn results_without_settings_are_kept_for_the_model_that_they_name() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    // The second line was mended, and has both of its results. The third repeats the first's name.
    let stored = fs::read_to_string(fixture("batch/1/out.jsonl")).unwrap();
    fs::copy(fixture("batch/1/in.jsonl"), &input).unwrap();
    fs::write(&output, &stored).unwrap();
    siskin.refuses(
        &["batch", "granite/model.gguf", text(&input), text(&output)],
        &["another model, hf"],
    );
    assert_eq!(fs::read_to_string(&output).unwrap(), stored);

    let outcome = siskin.run_with_input(&arguments(&input, &output), b"");
    assert!(outcome.stderr.contains("3 results, of which 1 are errors"), "{outcome:?}");
    assert!(outcome.stderr.contains("2 of the answers record"), "{outcome:?}");
    let now = fs::read_to_string(&output).unwrap();
    let kept = Vec::from_iter(stored.lines().filter(|line| now.contains(line)));
    assert!(kept.len() == 2 && kept.iter().all(|line| line.contains("\"status_code\":200")));
    assert_eq!(now.lines().count(), 3);
}

#[test]
fn json_that_is_not_one_request_a_line_is_told_so() {
    let (siskin, folder) = (Siskin::new(), temporary());
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    let one: Value = serde_json::from_str(&request(1, 2)).unwrap();
    let array = json!([one, one]);
    let long = json!([one, "x".repeat(5 << 20)]);
    for form in [
        format!("{array}"),
        format!("\u{feff}{array:#}\r\n"),
        format!("{one:#}"),
        format!("{long}"),
    ] {
        fs::write(&input, form).unwrap();
        siskin.refuses(&arguments(&input, &output), &["one request a line"]);
        assert!(!output.exists());
    }
    fs::write(&input, format!("[1]\n{one}")).unwrap();
    siskin.succeeds(&arguments(&input, &output));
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
