use std::fs;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use siskin_model::{Checkpoint, Config, Folder, LocalFolder, Reasoning, Result, describe};
use siskin_text::{Output, Reply, Text, Tokenizer, Tool};

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

/// The folder that `benchmarks/standin.py vocabulary` wrote.
pub fn material() -> PathBuf {
    std::env::var_os("SISKIN_TEST_VOCABULARY").expect("SISKIN_TEST_VOCABULARY is set").into()
}

pub fn entries(folder: PathBuf) -> Vec<PathBuf> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub const THINK: Reasoning = Reasoning::Between("<think>", "</think>");
pub const GEMMA: Reasoning = Reasoning::Between("<|channel>thought\n", "<channel|>");
pub const END: u32 = 1000;
pub const VOCABULARY: usize = 1030;
const MARKERS: &str = "<|return|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> \
    <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> <turn|> <tool_call> </tool_call> \
    <|tool_call|> <|python_tag|> [TOOL_CALLS] [CALL_ID] [ARGS] <|end_of_text|> \
    <arg_key> </arg_key> <arg_value> </arg_value> ｜DSML｜";

/// A small vocabulary with every family's markers.
pub fn text(alphabet: &str, pipeline: &str, reasoning: Reasoning, template: &str) -> Arc<Text> {
    let mut file = tokenizer_file(alphabet, pipeline);
    for (id, marker) in (END..).zip(MARKERS.split(' ')) {
        // As in DeepSeek's own file.
        let token = json!({ "id": id, "content": marker, "special": marker != "｜DSML｜" });
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    let markers = ["<s>", "</s>"].map(|it| Some(it.into()));
    let tokenizer = parse(file.to_string()).unwrap().0;
    let mut text = Text::new(tokenizer, markers, Vec::new()).with_template(template.into());
    (text.stop_tokens, text.reasoning) = (vec![END], reasoning);
    Arc::new(text)
}

/// The reasoning that goes with a template.
pub fn text_for(template: &str) -> Arc<Text> {
    let reasoning = match template {
        _ if template.contains("<|channel|>") => Reasoning::Harmony,
        _ if template.contains("<|tool_call>") => GEMMA,
        _ => THINK,
    };
    text("bytes", "qwen2", reasoning, template)
}

/// Loads a tiny model's vocabulary as that of another family, from a GGUF file with these settings.
pub fn family(name: &'static str, mut settings: Value) -> Text {
    let folder = LocalFolder(fixtures().join("granite"));
    let mut checkpoint = Checkpoint::read(&folder, Some("model.gguf")).unwrap();
    let mut spec = describe(&checkpoint).unwrap().0;
    settings["tokenizer.ggml.model"] = "gpt2".into();
    settings["tokenizer.ggml.pre"] = "qwen2".into();
    (spec.family, checkpoint.config) = (name, config(settings));
    Text::load(&folder, checkpoint, &spec).unwrap()
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), description: String::new(), parameters, strict: false }
}

/// All that a reply makes of some tokens, with neighbouring texts joined.
pub fn outputs(mut reply: Reply, tokens: &[u32], cut: bool) -> Vec<Output> {
    let mut all = Vec::from_iter(tokens.iter().flat_map(|&token| reply.push(token)));
    all.extend(reply.finish(cut));
    all.dedup_by(|later, earlier| match (earlier, later) {
        (Output::Answer(earlier), Output::Answer(later))
        | (Output::Reasoning(earlier), Output::Reasoning(later)) => {
            *earlier += later;
            true
        }
        _ => false,
    });
    all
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

pub fn parse(file: impl AsRef<[u8]>) -> Result<(Tokenizer, [Vec<u32>; 2])> {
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
