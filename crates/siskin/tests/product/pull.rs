use std::fs;
use std::ops::ControlFlow::{Break, Continue};
use std::path::Path;

use serde_json::{Value, json};
use siskin::{Device, ErrorKind, Score, Store};

use crate::hub::{COMMIT, Hub, Manner};
use crate::support::{
    Reference, Siskin, copy_of, edit_json, fixture, load, read_json, temporary, text,
};

fn with_hub(folder: &Path) -> (Siskin, Hub) {
    let hub = Hub::serving(folder);
    (Siskin { endpoint: hub.endpoint(), ..Siskin::new() }, hub)
}

fn score(path: impl AsRef<Path>, family: &str) -> Score {
    load(path, Device::Cpu).score(&Reference::of(family).get::<Vec<u32>>("tokens"), None).unwrap()
}

#[test]
fn an_install_computes_exactly_what_its_source_does() {
    for (folder, file, flags) in [
        ("gemma4/mlx", "", &[][..]),
        ("gemma4", "model.gguf", &[]),
        ("gemma4/hf", "", &["--quantize", "none"]),
    ] {
        let (siskin, hub) = with_hub(&fixture(folder));
        siskin.succeeds(&[&["pull", "owner/model", "--name", "mine"], flags].concat());
        let installed = siskin.home.path().join("models/mine");
        assert!(
            score(&installed, "gemma4") == score(fixture(folder).join(file), "gemma4"),
            "{folder}"
        );

        let manifest = read_json(installed.join("siskin.json"));
        assert_eq!(
            (&manifest["format_version"], &manifest["revision"]),
            (&1.into(), &COMMIT.into())
        );
        assert!(
            siskin
                .succeeds(&["list"])
                .lines()
                .any(|line| line.starts_with("mine") && line.ends_with("owner/model"))
        );
        assert!(hub.served.lock().unwrap().iter().all(|(url, _)| !url.contains("/resolve/main")));
    }
}

#[test]
fn each_expert_is_one_aligned_extent() {
    let home = temporary();
    let installed =
        Store::at(home.path())
            .pull(text(&fixture("gemma4/mlx")), &Default::default(), |_| Continue(()));
    let checkpoint =
        siskin_store::Location::at(&installed.unwrap().path).unwrap().checkpoint().unwrap();
    let (spec, storage) = siskin_model::describe(&checkpoint).unwrap();
    for unit in spec.layers.iter().flat_map(|layer| &layer.experts.units) {
        let pieces = &storage.units[unit.0];
        assert_eq!(pieces[0].offset % (16 << 10), 0);
        assert!(pieces.windows(2).all(|pair| pair[0].range().end == pair[1].offset), "{pieces:?}");
    }
}

#[test]
fn an_unquantized_source_is_rounded_to_the_bits_asked_for() {
    let (siskin, _hub) = with_hub(&fixture("granite/hf"));
    let error = |name: &str, flags: &[&str]| {
        siskin.succeeds(&[&["pull", "owner/model", "--name", name], flags].concat());
        let installed = siskin.home.path().join("models").join(name);
        let agreement = Reference::of("granite").compare("hf", &score(&installed, "granite"));
        (read_json(installed.join("siskin.json"))["quantized_bits"].clone(), agreement.mean_error)
    };
    let (eight, four) = (error("default", &[]), error("four", &["--quantize", "4"]));
    assert_eq!((eight.0, four.0), (8.into(), 4.into()));
    // Steps 17 times as large, in a model whose log-probabilities spread over several units.
    assert!(eight.1 < 0.05 && (eight.1..17.0 * 0.05).contains(&four.1), "{} {}", eight.1, four.1);

    siskin.refuses(
        &["pull", "owner/model", "--name", "four", "--quantize", "8"],
        &["already installed", "4 bits"],
    );
    siskin.refuses(&["pull", "granite/mlx", "--quantize", "4"], &["quantized already"]);
    siskin.refuses(&["pull", "owner/model", "--name", "../outside"], &["cannot name"]);
}

#[test]
fn unused_tensors_are_not_fetched() {
    const VISION_BYTES: u64 = 20 << 20;
    let source = copy_of("gemma4/hf");
    let path = source.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let (header, data) =
        bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    let offsets = [data.len() as u64, data.len() as u64 + VISION_BYTES];
    header["vision_tower.weight"] =
        json!({"dtype": "U8", "shape": [VISION_BYTES], "data_offsets": offsets});
    let header = header.to_string();
    let vision = vec![0; VISION_BYTES as usize];
    fs::write(
        path,
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data, &vision].concat(),
    )
    .unwrap();

    let (siskin, hub) = with_hub(source.path());
    let fetched = || hub.served.lock().unwrap().iter().map(|answer| answer.1).sum::<usize>();
    assert!(siskin.succeeds(&["plan", "owner/model"]).contains("18 of 18 experts"));
    assert!(fetched() < data.len() / 10);
    siskin.succeeds(&["pull", "owner/model"]);
    assert!((data.len()..2 * data.len()).contains(&fetched()));
}

#[test]
fn run_pulls_a_catalog_name_once() {
    let (siskin, hub) = with_hub(&fixture("gemma4/hf"));
    let run = |model| siskin.succeeds(&["run", model, "Hi", "--max-tokens", "5"]);
    let first = run("gemma4");
    let served = std::mem::take(&mut *hub.served.lock().unwrap());
    let pinned =
        "mlx-community/gemma-4-26b-a4b-it-4bit/revision/0d77464eeb233a2da68ebf9d7dc4edaac7db956d";
    assert!(served[0].0.ends_with(pinned), "{served:?}");
    assert_eq!(
        [run("gemma4"), run("mlx-community/gemma-4-26b-a4b-it-4bit")],
        [first.clone(), first]
    );
    assert!(hub.served.lock().unwrap().is_empty());
}

#[test]
fn a_pull_that_fails_leaves_nothing_and_can_be_repeated() {
    let (siskin, hub) = with_hub(&fixture("granite/hf"));
    let behave = |manner| *hub.manner.lock().unwrap() = manner;
    siskin.refuses(&["pull", "owner/absent"], &["no model owner/absent"]);
    behave(Manner::BreaksOff);
    siskin.refuses(&["pull", "owner/model"], &["model.safetensors"]);
    behave(Manner::Gated);
    siskin.refuses(&["pull", "owner/model"], &["401", "HF_TOKEN"]);
    for folder in ["models", "partial"] {
        assert_eq!(siskin.home.path().join(folder).read_dir().unwrap().count(), 0);
    }

    assert!(
        siskin
            .command(&["pull", "owner/model"])
            .env("HF_TOKEN", "secret")
            .output()
            .unwrap()
            .status
            .success()
    );
    behave(Manner::IgnoresRanges);
    siskin.succeeds(&["pull", "owner/model", "--name", "again"]);
    let weights = |name: &str| {
        fs::read(siskin.home.path().join("models").join(name).join("weights.bin")).unwrap()
    };
    assert!(weights("owner--model") == weights("again"));
}

#[test]
fn a_model_is_invisible_and_locked_while_it_is_pulled() {
    let (home, source) = (temporary(), fixture("granite/hf"));
    let (store, source, options) = (Store::at(home.path()), text(&source), Default::default());
    let cancelled = store.pull(source, &options, |progress| {
        assert!(store.list().is_empty());
        let rival = store.pull(source, &options, |_| Continue(())).unwrap_err();
        assert!(rival.to_string().contains("another process"));
        if progress.done_bytes == progress.total_bytes { Break(()) } else { Continue(()) }
    });
    assert_eq!((cancelled.unwrap_err().kind(), store.list().len()), (ErrorKind::Cancelled, 0));
}

#[test]
fn a_newer_format_is_refused_by_its_version() {
    let siskin = Siskin::new();
    siskin.succeeds(&["pull", "granite/hf", "--name", "future"]);
    edit_json(siskin.home.path().join("models/future/siskin.json"), |json| {
        *json = json!({"format_version": 99})
    });
    siskin.refuses(&["run", "future", "Hi"], &["format 99", "Upgrade"]);
}
