//! The ways in which people already have, or name, a model.

mod folders;
mod gguf_file;
mod network;
mod ollama;
mod parts;

use std::fs;
use std::path::Path;

use crate::hub::with_hub;
use crate::installs::{NAME, PULL, score};
use crate::support::{Siskin, copy_of, fixture, temporary, text};

fn part(number: usize) -> String {
    format!("granite-{number:05}-of-00003.gguf")
}

fn is_granite(path: impl AsRef<Path>) -> bool {
    score(path, "granite") == score(fixture("granite/model.gguf"), "granite")
}

#[test]
fn a_split_gguf_runs_in_place_by_any_part_and_can_be_pulled() {
    let split = fixture("split");
    assert!([split.join(part(1)), split.join(part(3)), split.clone()].iter().all(is_granite));
    let (siskin, _hub) = with_hub(&split);
    siskin.succeeds(PULL);
    siskin.succeeds(&["pull", text(&split.join(part(1)))]);
    assert!(is_granite(siskin.installed(NAME)) && is_granite(siskin.installed("granite")));
}

#[test]
fn a_part_that_is_missing_renamed_or_misplaced_is_named() {
    let (siskin, split) = (Siskin::new(), copy_of("split"));
    let [first, second, third] = [1, 2, 3].map(|number| split.path().join(part(number)));
    fs::copy(&second, &third).unwrap();
    siskin.refuses(&["plan", text(&first)], &[&part(3), "does not match"]);
    fs::remove_file(&third).unwrap();
    siskin.refuses(&["plan", text(&first)], &[&part(3), "is missing"]);
    let renamed = split.path().join("model.gguf");
    fs::rename(first, &renamed).unwrap();
    siskin.refuses(&["plan", text(&renamed)], &["3 parts", "-00001-of-00003.gguf"]);
}

#[test]
fn a_tag_chooses_a_gguf_file() {
    let (siskin, hub) = with_hub(&fixture("granite"));
    let files = ["mmproj-Q4_K_M.gguf", "tiny-Q4_K_M.gguf", "Q8_0/tiny-Q8_0.gguf"];
    hub.state().aliases = files.map(String::from).into();
    for (source, file) in [("owner/model", files[1]), ("hf.co/owner/model:q8_0", files[2])] {
        siskin.succeeds(&["pull", source]);
        let served = std::mem::take(&mut hub.state().served);
        assert!(served[1..].iter().all(|it| it.url.ends_with(file)), "{served:?}");
    }
    siskin.succeeds(&["plan", "owner/model:Q8_0"]);
    assert!(hub.state().served.is_empty() && is_granite(siskin.installed("owner--model-Q8_0")));
    siskin.refuses(&["pull", "owner/model:Q2_K"], &files[1..]);
}

#[test]
fn an_ollama_blob_needs_no_extension() {
    let (siskin, blobs) = (Siskin::new(), temporary());
    let name = format!("sha256-{}", "0123abcd".repeat(8));
    let blob = blobs.path().join(&name);
    fs::copy(fixture("granite/model.gguf"), &blob).unwrap();
    siskin.succeeds(&["pull", text(&blob)]);
    assert!(is_granite(blob) && is_granite(siskin.installed(&name)));
    siskin.refuses(&["pull", text(&siskin.installed(&name)), "--name", "b"], &["installed model"]);
}

#[cfg(unix)]
#[test]
fn the_hugging_face_cache_is_read_through_its_links() {
    for (source, whole) in [("granite/hf", "granite/hf"), ("split", "granite/model.gguf")] {
        let (siskin, cache) = (Siskin::new(), temporary());
        let repository = cache.path().join("models--owner--model");
        let [blobs, refs, snapshot] = ["blobs", "refs", "snapshots/0123abcd"].map(|name| {
            fs::create_dir_all(repository.join(name)).map(|()| repository.join(name)).unwrap()
        });
        fs::write(refs.join("main"), "0123abcd").unwrap();
        for (index, entry) in fixture(source).read_dir().unwrap().map(Result::unwrap).enumerate() {
            fs::copy(entry.path(), blobs.join(index.to_string())).unwrap();
            let link = snapshot.join(entry.file_name());
            std::os::unix::fs::symlink(format!("../../blobs/{index}"), link).unwrap();
        }
        siskin.succeeds(&["pull", text(&snapshot), "--quantize", "none"]);
        for path in [snapshot, repository, siskin.installed(NAME)] {
            assert!(score(&path, "granite") == score(fixture(whole), "granite"), "{path:?}");
        }
    }
}

#[test]
fn list_gives_the_download_the_least_memory_and_an_estimate_for_each_catalog_name() {
    let list = Siskin::new().succeeds(&["list"]);
    for name in siskin::Store::catalog().iter().map(|model| model.name) {
        let line = list.lines().find(|line| line.starts_with(&format!("{name} "))).unwrap();
        let words = Vec::from_iter(line.split_whitespace());
        assert!(["MB", "GB"].contains(&words[2]) && words[4] == "MiB", "{line}");
        assert!(["tokens/s", "short of", "fits"].iter().any(|it| line.contains(it)), "{line}");
    }
}
