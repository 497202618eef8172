//! No header or config, however damaged, may panic or describe bytes that are not there.

use std::collections::HashMap;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use siskin_model::{Checkpoint, Folder, Result, describe};

struct Files(HashMap<&'static str, Vec<u8>>);

impl Files {
    fn read(folder: &str, names: &[&'static str]) -> Self {
        let folder =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(folder);
        Self(names.iter().map(|&name| (name, std::fs::read(folder.join(name)).unwrap())).collect())
    }

    fn bytes(&mut self, name: &str) -> &mut Vec<u8> {
        self.0.get_mut(name).unwrap()
    }

    fn describe(&self) -> Result<()> {
        let gguf = self.0.contains_key("model.gguf").then_some("model.gguf");
        let (_, storage) = describe(&Checkpoint::read(self, gguf)?)?;
        for extent in
            storage.units.iter().flatten().chain(storage.vectors.iter().map(|vector| &vector.1))
        {
            assert!(extent.range().end <= self.0[&*storage.files[extent.file]].len() as u64);
        }
        Ok(())
    }
}

impl Folder for Files {
    fn locate(&self, name: &str) -> String {
        name.into()
    }

    fn size(&self, name: &str) -> io::Result<Option<u64>> {
        Ok(self.0.get(name).map(|bytes| bytes.len() as u64))
    }

    fn open(&self, name: &str, range: Range<u64>) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.0[name][range.start as usize..].take(range.end - range.start)))
    }
}

const SAFETENSORS: [&str; 2] = ["config.json", "model.safetensors"];

fn absurd_numbers() -> impl Strategy<Value = u64> {
    select(&[0, 1, 3, 9, 65, 1 << 24, 1 << 32, 1 << 62, u64::MAX][..])
}

fn absurd_values() -> impl Strategy<Value = Value> {
    let others =
        vec![json!(null), json!(-1), json!(0.5), json!("U32"), json!([]), json!({}), json!(true)];
    prop_oneof![3 => absurd_numbers().prop_map(Value::from), 1 => select(others)]
}

/// Replaces the value that the choices lead to, going as deep as they last.
fn replace(json: &mut Value, path: &[Index], with: Value) {
    let mut children: Vec<_> = match json {
        Value::Object(map) => map.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    match path.split_first() {
        Some((choice, rest)) if !children.is_empty() => {
            replace(children.swap_remove(choice.index(children.len())), rest, with)
        }
        _ => *json = with,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_gguf_header(
        family in select(&["gemma4", "granite"][..]),
        damage in prop::collection::vec((any::<Index>(), absurd_numbers(), select(&[1, 4, 8][..])), 1..3),
    ) {
        let mut files = Files::read(family, &["model.gguf"]);
        let length = siskin_model::gguf::read(&files, "model.gguf").unwrap().length as usize;
        for (place, number, size) in damage {
            // The settings come before the vocabulary, and the tensors after it.
            let at = (length - 2000 + place.index(3000)) % length;
            files.bytes("model.gguf")[at..at + size].copy_from_slice(&number.to_le_bytes()[..size]);
        }
        if let Err(error) = files.describe() {
            prop_assert!(error.to_string().contains("model.gguf"), "{error}");
        }
    }

    #[test]
    fn a_damaged_config_or_safetensors_header(
        model in select(&["gemma4/hf", "gemma4/mlx", "granite/hf", "granite/mlx"][..]),
        in_config: bool,
        path in prop::collection::vec(any::<Index>(), 1..5),
        value in absurd_values(),
    ) {
        let mut files = Files::read(model, &SAFETENSORS);
        let bytes = files.bytes(SAFETENSORS[usize::from(!in_config)]);
        let header_end = || 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let place = if in_config { 0..bytes.len() } else { 8..header_end() };
        let mut json: Value = serde_json::from_slice(&bytes[place.clone()]).unwrap();
        replace(&mut json, &path, value);
        let text = json.to_string();
        bytes.splice(place, text.bytes());
        if !in_config {
            bytes[..8].copy_from_slice(&(text.len() as u64).to_le_bytes());
        }
        if let Err(error) = files.describe() {
            prop_assert!(SAFETENSORS.iter().any(|name| error.to_string().contains(name)), "{error}");
        }
    }
}

#[test]
fn deep_nesting_and_shards_in_other_folders_are_refused() {
    let mut files = Files::read("granite/hf", &SAFETENSORS);
    files.describe().unwrap();
    files.0.insert("model.safetensors.index.json", br#"{"weight_map": {"a": "../secret"}}"#.into());
    assert!(files.describe().unwrap_err().to_string().contains("another folder"));
    *files.bytes("config.json") = r#"{"a":"#.repeat(100_000).into();
    assert!(files.describe().unwrap_err().to_string().contains("recursion limit"));
}
