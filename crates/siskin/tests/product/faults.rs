//! Whatever goes wrong during a pull, it ends in an install that is identical to a clean one.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;

use crate::hub::{Fault, Hub, TOKEN, commit, with_hub};
use crate::installs::{NAME, PULL, edit_bytes, edit_safetensors};
use crate::support::{Siskin, copy_of, edit_json, fixture, text};

const SOURCE: &str = "granite/hf";
/// About the size of its weights.
const WEIGHT_BYTES: usize = 404_000;
const AT_ONCE: &str = "Retry-After: 0";

fn setting() -> (Siskin, Hub) {
    with_hub(&fixture(SOURCE))
}

fn assert_clean(siskin: &Siskin) {
    let (clean, _hub) = setting();
    clean.succeeds(PULL);
    assert!(siskin.contents() == clean.contents());
    assert!(!siskin.partial().exists());
}

/// Starts a pull, and returns once it has printed a line that `is_awaited`.
fn start(siskin: &Siskin, is_awaited: impl Fn(&str) -> bool) -> Child {
    let mut child = siskin.command(PULL).env("HF_HUB_DOWNLOAD_TIMEOUT", "600").spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| is_awaited(&line.unwrap())), "the pull ended");
    child
}

/// A pull that has half of the weights, and waits for more.
fn stalled(siskin: &Siskin, hub: &Hub) -> Child {
    hub.state().faults.push_back(Fault::Stalls(230_000));
    start(siskin, |line| line.contains(": 50%"))
}

fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

fn kill_halfway(siskin: &Siskin, hub: &Hub) {
    kill(stalled(siskin, hub));
    hub.take_fetched();
}

/// The same model with another first and last weight.
fn other_version() -> TempDir {
    let version = copy_of(SOURCE);
    edit_safetensors(version.path(), |_, data| {
        let last = data.len() - 2;
        [0, last].into_iter().for_each(|at| data[at] ^= 0x40);
    });
    version
}

#[test]
fn a_file_comes_in_one_request() {
    let (siskin, hub) = setting();
    siskin.succeeds(PULL);
    let state = hub.state();
    let requests = state.served.iter().filter(|it| !it.by_hub && it.url.ends_with(".safetensors"));
    // Its size, the length of its header, the header, and all of it.
    assert_eq!(Vec::from_iter(requests.map(|it| it.bytes)), [1, 8, 2160, 406_136]);
}

#[test]
fn a_killed_pull_fetches_only_the_rest() {
    let (siskin, hub) = setting();
    kill_halfway(&siskin, &hub);
    assert!(siskin.succeeds(&["list"]).contains(&format!("`siskin rm`: {NAME}")));
    // A crash may tear the journal's last line.
    edit_bytes(siskin.partial().join("journal.jsonl"), |bytes| bytes.extend(br#"{"Moved":{"fi"#));
    siskin.succeeds(&["pull", NAME]);
    assert!(hub.take_fetched() < WEIGHT_BYTES * 55 / 100);
    assert_clean(&siskin);
}

#[test]
fn a_resumed_pull_fetches_what_was_damaged_meanwhile() {
    let (siskin, hub) = setting();
    kill_halfway(&siskin, &hub);
    edit_bytes(siskin.partial().join("weights.bin"), |bytes| bytes[2000] ^= 1);
    fs::write(siskin.partial().join("config.json"), "").unwrap();
    siskin.succeeds(PULL);
    assert!(hub.take_fetched() < WEIGHT_BYTES * 70 / 100);
    assert_clean(&siskin);
}

#[test]
fn a_connection_that_drops_is_made_again_where_it_broke() {
    let (siskin, hub) = setting();
    siskin.succeeds(&["pull", "owner/model", "--name", "undisturbed"]);
    let undisturbed = hub.take_fetched();
    hub.state().faults.extend([Fault::Drops(100_001), Fault::Drops(0), Fault::Drops(77)]);
    siskin.succeeds(PULL);
    assert_eq!(hub.take_fetched(), undisturbed);
    assert_clean(&siskin);
}

#[test]
fn a_connection_that_stalls_is_made_again() {
    let (siskin, hub) = setting();
    hub.state().faults.push_back(Fault::Stalls(100_000));
    let pull = siskin.command(PULL).env("HF_HUB_DOWNLOAD_TIMEOUT", "0.5").output().unwrap();
    assert!(pull.status.success() && hub.state().faults.is_empty(), "{pull:?}");
    assert_clean(&siskin);
}

#[test]
fn a_busy_hub_is_asked_again_no_sooner_than_it_says() {
    let (siskin, hub) = setting();
    hub.state().faults.extend([
        Fault::Refuses(500, "Server: broken"),
        Fault::Refuses(503, AT_ONCE),
        Fault::Refuses(429, "Retry-After: 2"),
    ]);
    let start = Instant::now();
    siskin.succeeds(PULL);
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_clean(&siskin);
}

#[test]
fn the_very_first_request_is_repeated_too() {
    let (siskin, hub) = setting();
    hub.state().refusals.extend([0, 502, 429]);
    siskin.succeeds(PULL);
    assert_clean(&siskin);
}

#[test]
fn a_hub_that_stays_busy_ends_the_pull_and_nothing_is_lost() {
    let (siskin, hub) = setting();
    hub.state().faults.push_back(Fault::Drops(230_000));
    hub.state().faults.extend([Fault::Refuses(503, AT_ONCE); 8]);
    siskin.refuses(PULL, &["model.safetensors", "503", "9 attempts", "Try again"]);
    hub.state().faults.push_back(Fault::Refuses(429, "Retry-After: 7200"));
    siskin.refuses(PULL, &["429", "120 minutes"]);
    hub.take_fetched();
    siskin.succeeds(PULL);
    assert!(hub.take_fetched() < WEIGHT_BYTES * 55 / 100);
    assert_clean(&siskin);
}

#[test]
fn a_link_that_has_expired_is_renewed() {
    let (siskin, hub) = setting();
    hub.state().faults.extend([Fault::Drops(100_000), Fault::Expires]);
    siskin.succeeds(PULL);
    assert!(hub.state().faults.is_empty());
    assert_clean(&siskin);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let (siskin, hub) = setting();
    hub.state().gated = true;
    let pull = ["pull", "owner/renamed", "--name", NAME];
    assert!(siskin.command(&pull).env("HF_TOKEN", TOKEN).output().unwrap().status.success());
    let state = hub.state();
    assert!(state.served.iter().any(|it| !it.by_hub));
    assert!(state.served.iter().all(|it| it.has_token == it.by_hub), "{:?}", state.served);
}

#[test]
fn a_gated_or_missing_repository_is_explained_and_leaves_nothing() {
    let (siskin, hub) = setting();
    siskin.refuses(&["pull", "owner/absent"], &["no model owner/absent", "private", "HF_TOKEN"]);
    hub.state().gated = true;
    siskin.refuses(PULL, &["is gated", "Accept its terms", "set HF_TOKEN"]);
    let pull = |token| siskin.command(PULL).env("HF_TOKEN", token).output().unwrap();
    assert!(String::from_utf8_lossy(&pull("another").stderr).contains("check that HF_TOKEN"));
    assert!(!siskin.home.path().join("partial").exists());
    assert!(pull(TOKEN).status.success());
    assert_clean(&siskin);
    Siskin::new().refuses(PULL, &["owner/model", "Check the connection"]);
}

#[test]
fn a_server_may_ignore_ranges() {
    let (siskin, hub) = setting();
    hub.state().ignores_ranges = true;
    kill_halfway(&siskin, &hub);
    hub.state().faults.push_back(Fault::Drops(300_000));
    siskin.succeeds(PULL);
    assert_clean(&siskin);
}

#[test]
fn a_repository_that_moves_cannot_mix_versions() {
    let ((siskin, hub), newer) = (setting(), other_version());
    kill_halfway(&siskin, &hub);
    hub.state().commits.push(newer.path().into());
    siskin.succeeds(PULL);
    assert_clean(&siskin);

    edit_bytes(siskin.installed(NAME).join("weights.bin"), |bytes| bytes.fill(0));
    siskin.succeeds(PULL);
    assert_clean(&siskin);
}

#[test]
fn a_pull_whose_commit_is_gone_starts_again_from_the_newest() {
    let older = other_version();
    let (siskin, hub) = with_hub(older.path());
    kill_halfway(&siskin, &hub);
    hub.state().commits.push(fixture(SOURCE));
    drop(older);
    siskin.succeeds(PULL);
    assert_eq!(siskin.manifest(NAME)["revision"], commit(1));
    let clean = hub.client();
    clean.succeeds(PULL);
    assert!(siskin.contents() == clean.contents());
}

#[test]
fn a_file_that_fails_its_sha256_is_fetched_anew() {
    let (siskin, hub) = setting();
    // The hash is carried over from the first pull, which makes the second one's check possible.
    kill_halfway(&siskin, &hub);
    hub.state().faults.push_back(Fault::Corrupts);
    siskin.refuses(PULL, &["model.safetensors", "SHA-256", "Pull again"]);
    assert!(hub.take_fetched() < WEIGHT_BYTES * 55 / 100 && !siskin.installed(NAME).exists());
    siskin.succeeds(PULL);
    assert_clean(&siskin);
}

#[test]
fn a_small_file_is_checked_against_its_sha256_too() {
    let source = copy_of(SOURCE);
    edit_bytes(source.path().join("tokenizer.json"), |bytes| bytes.extend([b' '; 60_000]));
    let (siskin, hub) = with_hub(source.path());
    hub.state().faults.push_back(Fault::Corrupts);
    siskin.refuses(PULL, &["tokenizer.json", "SHA-256"]);
    siskin.succeeds(PULL);
    let expected = fs::read(source.path().join("tokenizer.json")).unwrap();
    assert!(siskin.contents()["tokenizer.json"] == expected);
}

#[test]
fn a_second_pull_waits_for_the_first_and_takes_over_from_it() {
    let (siskin, hub) = setting();
    let first = stalled(&siskin, &hub);
    hub.take_fetched();
    let rivals = [(); 2].map(|()| start(&siskin, |line| line.contains("another pull")));
    siskin.refuses(&["rm", NAME], &["another process"]);
    assert!(hub.state().served.is_empty());
    kill(first);
    for rival in rivals {
        assert!(rival.wait_with_output().unwrap().status.success());
    }
    assert!(hub.take_fetched() < WEIGHT_BYTES * 55 / 100);
    assert_clean(&siskin);
}

#[test]
fn an_unfinished_pull_is_not_thrown_away_for_another() {
    let (siskin, hub) = setting();
    kill_halfway(&siskin, &hub);
    siskin.refuses(&["pull", "owner/other", "--name", NAME], &["partly installed", "siskin rm"]);
    siskin.refuses(&["pull", "owner/model", "--quantize", "4"], &["at 8 bits"]);
    siskin.succeeds(&["rm", "owner/model"]);
    assert!(!siskin.partial().exists());
}

#[test]
fn a_model_that_is_too_large_for_the_disk_is_refused_first() {
    const EXPERTS: u64 = 16_384;
    const HIDDEN: u64 = 1 << 24;
    let source = copy_of(SOURCE);
    edit_json(source.path().join("config.json"), |json| {
        (json["num_local_experts"], json["intermediate_size"]) = (EXPERTS.into(), HIDDEN.into());
    });
    edit_safetensors(source.path(), |header, _| {
        for (name, tensor) in header.as_object_mut().unwrap() {
            let shape = match name.rsplit('.').nth(1) {
                Some("input_linear") => vec![EXPERTS, 2 * HIDDEN, 64],
                Some("output_linear") => vec![EXPERTS, 64, HIDDEN],
                Some("layer") => vec![EXPERTS, 64],
                _ => continue,
            };
            tensor["data_offsets"] = json!([0, 2 * shape.iter().product::<u64>()]);
            tensor["shape"] = json!(shape);
        }
    });
    let (siskin, hub) = with_hub(source.path());
    hub.state().padding = 1 << 50;
    siskin.refuses(PULL, &["MiB more", "MiB free", "SISKIN_HOME"]);
    assert!(hub.take_fetched() < 10_000 && !siskin.partial().exists());
}

/// A limit on the size of files stands in for a disk that fills: writes beyond it fail.
#[cfg(unix)]
#[test]
fn a_pull_that_fills_the_disk_carries_on_once_there_is_room() {
    let (siskin, hub) = setting();
    let pull_until_full = || {
        let pull = siskin.command(PULL);
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", r#"trap "" XFSZ; ulimit -f 200; exec "$@""#, "-"]);
        shell.arg(pull.get_program()).args(pull.get_args()).env_remove("HF_TOKEN");
        shell.envs(pull.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let message = String::from_utf8(shell.output().unwrap().stderr).unwrap();
        assert!(message.contains("weights.bin") && message.contains("free space"), "{message}");
    };
    // Once as the space is claimed, and once in the middle of the writes.
    pull_until_full();
    kill_halfway(&siskin, &hub);
    pull_until_full();
    hub.take_fetched();
    siskin.succeeds(PULL);
    assert!(hub.take_fetched() < WEIGHT_BYTES * 55 / 100);
    assert_clean(&siskin);
}

#[test]
fn no_name_from_the_hub_leaves_the_models_folder() {
    let (siskin, hub) = with_hub(&fixture("granite"));
    let outside = siskin.home.path().join("outside-Q8_0.gguf");
    hub.state().aliases = [
        "../../outside-Q8_0.gguf",
        "a/../../../outside-Q8_0.gguf",
        "..\\..\\outside-Q8_0.gguf",
        "\x1b[2J-Q8_0.gguf",
        text(&outside),
        "in a folder/what? #1 100%-Q4_0.gguf",
    ]
    .map(String::from)
    .into();
    assert!(!siskin.refuses(&["pull", "owner/model:Q8_0"], &["what? #1"]).contains("Q8_0"));
    siskin.succeeds(&["pull", "owner/model:Q4_0", "--name", NAME]);
    let names = Vec::from_iter(siskin.contents().into_keys());
    assert_eq!(names, ["checksums.bin", "gguf-header.bin", "siskin.json", "weights.bin"]);

    let source = copy_of(SOURCE);
    let index = json!({"weight_map": {"a": "../../outside-Q8_0.gguf"}}).to_string();
    fs::write(source.path().join("model.safetensors.index.json"), index).unwrap();
    hub.state().commits.push(source.path().into());
    siskin.refuses(&["pull", "owner/sharded"], &["another folder"]);
    assert!(!outside.exists() && hub.state().served.iter().all(|it| !it.url.contains("outside")));
}
