//! Embedding models against sentence-transformers.

use std::fs;
use std::path::Path;

use siskin::{Device, EmbedOptions, ErrorKind, LoadOptions, Model, Prompt};

use crate::real::installed;
use crate::support::{Reference, copy_of, edit_json, fixture, gpus, load, read_json};

const TINY: [&str; 3] = ["bert", "nomic", "qwen3"];

fn open(path: impl AsRef<Path>, device: Device, memory: u64) -> siskin::Result<Model> {
    let mut options = LoadOptions::default();
    (options.device, options.memory) = (device, Some(memory));
    Model::load(path, &options)
}

fn embed(model: &mut Model, texts: &[String]) -> Vec<Vec<f32>> {
    let mut options = EmbedOptions::default();
    options.truncate = true;
    model.embed(texts, &options).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn check(path: &Path, reference: &str, device: Device) {
    let reference = Reference(read_json(fixture(reference)));
    let (texts, mut model) =
        (reference.get::<Vec<String>>("texts"), open(path, device, 3 << 30).unwrap());
    let vectors = embed(&mut model, &texts);
    for ((text, ours), theirs) in
        texts.iter().zip(&vectors).zip(reference.get::<Vec<Vec<f32>>>("vectors"))
    {
        let [own, other] = [ours, &theirs].map(|it| dot(it, it).sqrt());
        let cosine = dot(ours, &theirs) / own / other;
        println!("{path:?} on {device}: {cosine}");
        assert!(cosine > 0.9999, "{path:?} on {device}: {cosine} for {text:?}");
        // A GGUF file cannot say that it is not to be normalized.
        let length = if path.is_dir() { other } else { 1.0 };
        assert!((own / length - 1.0).abs() < 2e-3, "{path:?}: a length of {own}");
        assert!(
            embed(&mut model, std::slice::from_ref(text))[0] == *ours,
            "it depends on the others"
        );
    }
}

fn check_tiny(device: Device) {
    for name in TINY {
        for form in ["hf", "model.gguf"] {
            let path = fixture(&format!("embeddings/{name}/{form}"));
            check(&path, &format!("embeddings/{name}/reference.json"), device);
        }
    }
}

#[test]
fn tiny_embedding_models_match_sentence_transformers() {
    check_tiny(Device::Cpu);
    let published = copy_of("embeddings/nomic/hf");
    fs::copy(
        fixture("embeddings/nomic/published-config.json"),
        published.path().join("config.json"),
    )
    .unwrap();
    check(published.path(), "embeddings/nomic/reference.json", Device::Cpu);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn tiny_embedding_models_match_sentence_transformers_on_the_gpu() {
    gpus().for_each(check_tiny);
}

#[test]
#[ignore = "needs trained models"]
fn trained_embedding_models_match_sentence_transformers() {
    for (name, reference) in [
        ("sentence-transformers--all-MiniLM-L6-v2", "real-minilm.json"),
        ("intfloat--e5-small-v2", "real-e5.json"),
    ] {
        check(&installed(name), reference, Device::Cpu);
    }
}

#[test]
fn a_vector_has_the_same_bits_in_the_least_budget() {
    for name in TINY {
        let path = fixture(&format!("embeddings/{name}/hf"));
        let texts: Vec<String> = Reference::of(&format!("embeddings/{name}")).get("texts");
        let mut ample = open(&path, Device::Cpu, 3 << 30).unwrap();
        let mut least = open(&path, Device::Cpu, ample.plan().least_budget_bytes).unwrap();
        assert!(embed(&mut least, &texts) == embed(&mut ample, &texts), "{name}");
    }
}

#[test]
fn a_long_text_is_cut_only_with_leave_and_markers_in_a_text_stay_text() {
    let mut model = open(fixture("embeddings/bert/hf"), Device::Cpu, 1 << 30).unwrap();
    let long = ["word ".repeat(400), "word ".repeat(400_000)];
    for text in &long {
        assert_eq!(
            model.embed(&[text], &Default::default()).unwrap_err().kind(),
            ErrorKind::ContextFull
        );
    }
    let cut = embed(&mut model, &long);
    assert_eq!(cut[0], cut[1]);
    let spelled = embed(&mut model, &["[CLS] a [SEP]", "[cls] a [sep]", "a"].map(String::from));
    assert!(spelled[0] == spelled[1] && spelled[0] != spelled[2]);
    assert!(embed(&mut model, &[]).is_empty());
}

#[test]
fn each_kind_of_model_refuses_the_others_work() {
    let mut embedder = open(fixture("embeddings/qwen3/hf"), Device::Cpu, 1 << 30).unwrap();
    let answer = embedder.generate(Prompt::Raw("a"), &Default::default(), |_| unreachable!());
    assert!(answer.unwrap_err().to_string().contains("only makes embeddings"));
    assert_eq!(embedder.score(&[5, 6], None).unwrap_err().kind(), ErrorKind::Unsupported);
    let error =
        load(fixture("qwen3/hf"), Device::Cpu).embed(&["a"], &Default::default()).unwrap_err();
    assert!(error.to_string().contains("makes no embeddings"), "{error}");
}

#[test]
fn a_pooling_or_a_module_that_is_not_implemented_is_refused_by_name() {
    let refusal = |file: &str, change: fn(&mut serde_json::Value)| {
        let copy = copy_of("embeddings/bert/hf");
        edit_json(copy.path().join(file), change);
        open(copy.path(), Device::Cpu, 1 << 30).err().unwrap().to_string()
    };
    assert!(
        refusal("1_Pooling/config.json", |it| it["pooling_mode"] = "max".into())
            .contains("pooling by max")
    );
    assert!(refusal("modules.json", |it| it[1]["type"] = "models.Dense".into()).contains("Dense"));
}
