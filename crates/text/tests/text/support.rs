use std::fs;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde_json::Value;
use siskin_model::{Config, Folder, Result};
use siskin_text::Tokenizer;

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> T {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

pub fn config(values: Value) -> Config {
    Config::new("model.gguf".into(), serde_json::from_value(values).unwrap())
}

pub fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8(tokens.iter().flat_map(|&token| tokenizer.bytes(token)).collect()).unwrap()
}

/// The `tokenizer.json` of a vocabulary that `scripts/make_tokenizers.py` wrote, in one of its
/// pipelines.
pub fn tokenizer_file(alphabet: &str, pipeline: &str) -> Value {
    let fixture = tokenizer_fixture(alphabet);
    let (mut file, pipeline) = (fixture["tokenizer"].clone(), &fixture["pipelines"][pipeline]);
    for stage in ["normalizer", "pre_tokenizer"] {
        file[stage] = pipeline[stage].clone();
    }
    file["model"]["ignore_merges"] = pipeline["ignore_merges"].clone();
    file
}

pub fn tokenizer_fixture(alphabet: &str) -> Value {
    read_json(fixtures().join(format!("tokenizers/{alphabet}.json")))
}

pub fn parse(file: impl AsRef<[u8]>) -> Result<(Tokenizer, Option<u32>)> {
    Tokenizer::from_json(&OneFile(file.as_ref()), "tokenizer.json")
}

struct OneFile<'a>(&'a [u8]);

impl Folder for OneFile<'_> {
    fn locate(&self, name: &str) -> String {
        name.into()
    }

    fn size(&self, _: &str) -> io::Result<Option<u64>> {
        Ok(Some(self.0.len() as u64))
    }

    fn open(&self, _: &str, range: Range<u64>) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(&self.0[range.start as usize..range.end as usize]))
    }
}
