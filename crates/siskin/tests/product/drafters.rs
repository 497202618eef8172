//! Gemma's assistant and Qwen's MTP layer: their arithmetic against transformers, and their way from
//! `pull` to an answer.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use serde_json::Value;
use siskin_engine::{Backend, Engine, Executor, InputSpan, KvCache, Phase, Plan, PlanRequest};
use siskin_model::{Spec, Storage, add_drafter, describe};
use siskin_store::{FoundPart, Location, Part};
use tempfile::TempDir;

use crate::determinism::{cpu, gpus};
use crate::support::{Reference, Siskin, copy_of, fixture, read_json, text};

/// Only the caches round, to f16.
const WORST_ERROR: f32 = 0.02;
const FORMS: [[&str; 2]; 5] = [
    ["gemma4", "gemma4"],
    ["gemma4", "gemma4-gguf"],
    ["qwen35", "qwen35"],
    ["qwen35moe", "qwen35moe"],
    ["qwen35moe", "qwen35moe-gguf"],
];

/// A copy of a fixture's folder, with a drafter in it.
pub fn with_drafter(model: &str, drafter: &str) -> TempDir {
    let folder = copy_of(model);
    fs::rename(copy_of(&format!("drafters/{drafter}")).keep(), folder.path().join("drafter"))
        .unwrap();
    folder
}

/// With the drafter in the model's folder, if it has one.
pub fn describe_all(location: &Location) -> (Spec, Storage) {
    let (spec, storage) = describe(&location.checkpoint().unwrap()).unwrap();
    match location.part(Part::Drafter).unwrap() {
        Some(FoundPart { prefix, checkpoint, .. }) => {
            add_drafter(&spec, &storage, &checkpoint, &prefix).unwrap()
        }
        None => (spec, storage),
    }
}

fn logprob(logits: &[f32], token: u32) -> f32 {
    logits[token as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln()
}

fn check_against_transformers<B: Backend>(open: impl Fn(Arc<Spec>) -> B) {
    let reference = Reference(read_json(fixture("drafters/reference.json")));
    for [family, form] in FORMS {
        let folder = with_drafter(&format!("{family}/hf"), form);
        let location = Location::at(folder.path()).unwrap();
        let (spec, storage) = describe_all(&location);
        let spec = Arc::new(spec);
        let backend = open(spec.clone());
        let (budget, context) = (1 << 30, Some(512));
        let request = PlanRequest { budget, context, sequences: 1, ..PlanRequest::default() };
        let plan = Plan::new(&spec, &storage, &backend, request).unwrap();
        let mut engine =
            Engine::load(spec, &storage, &location.folder, backend, plan, Default::default())
                .unwrap();

        let tokens: Vec<u32> = Reference::of(family).get("tokens");
        let expected: BTreeMap<usize, Vec<f32>> = reference.get(family);
        for (length, expected) in expected {
            // What was drafted before leaves no trace, nor does a rejected token.
            let (done, wrong) = (engine.sequence(0).written, [tokens[length - 1], 5]);
            let spans = [(Phase::Prefill, &tokens[done..length - 1]), (Phase::Decode, &wrong[..])];
            for (phase, tokens) in spans.into_iter().filter(|(_, tokens)| !tokens.is_empty()) {
                engine.step(phase, &[InputSpan { sequence: 0, tokens }]).unwrap();
            }
            engine.rewind(0, length);
            for (end, expected) in (length + 1..).zip(expected) {
                engine.draft(&[InputSpan { sequence: 0, tokens: &tokens[length..end] }]).unwrap();
                let actual = logprob(engine.logits(&[0]).unwrap(), tokens[end]);
                let label = format!("{form}, {length} tokens and {}", end - length);
                assert!(
                    (actual - expected).abs() < WORST_ERROR,
                    "{label}: {actual}, not {expected}"
                );
            }
        }
    }
}

#[test]
fn drafters_match_transformers_on_the_cpu() {
    check_against_transformers(cpu);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn drafters_match_transformers_on_the_gpu() {
    gpus().for_each(check_against_transformers);
}

fn plan(siskin: &Siskin, model: &str, more: &[&str]) -> Value {
    siskin.json(&[&["plan", model, "--device", "cpu", "--json"], more].concat())
}

fn answer(siskin: &Siskin, model: &str, draft: &str) -> String {
    let flags = ["--device", "cpu", "--max-tokens", "60", "--seed", "3", "--draft", draft];
    siskin.succeeds(&[&["run", model, "Hello"], &flags[..]].concat())
}

#[test]
fn pull_adds_a_drafter_to_an_install_and_repairs_it() {
    let siskin = Siskin::new();
    siskin.succeeds(&["pull", "gemma4/hf", "--name", "tiny"]);
    let (before, folder) =
        (answer(&siskin, "tiny", "auto"), siskin.home.path().join("models/tiny"));
    assert_eq!(plan(&siskin, "tiny", &[])["drafter"], Value::Null);
    siskin.refuses(&["pull", "tiny", "--drafter"], &["Gemma 4 takes its assistant"]);
    siskin
        .refuses(&["pull", "tiny", "--drafter=drafters/qwen35"], &["Gemma 4 takes its assistant"]);

    let modified = || folder.join("weights.bin").metadata().unwrap().modified().unwrap();
    let installed = modified();
    siskin.succeeds(&["pull", "tiny", "--drafter=drafters/gemma4"]);
    assert_eq!(modified(), installed);
    assert_eq!(plan(&siskin, "tiny", &[])["drafter"], true);
    assert_eq!(plan(&siskin, "tiny", &["--draft", "off"])["drafter"], Value::Null);
    assert_eq!(answer(&siskin, "tiny", "auto"), before);

    let weights = folder.join("drafter/weights.bin");
    let intact = fs::read(&weights).unwrap();
    fs::write(&weights, vec![0; intact.len()]).unwrap();
    let outcome = siskin.run_with_input(&["verify", "tiny"], b"");
    assert!(outcome.stdout.contains("drafter: pre_projection"), "{outcome:?}");
    siskin.refuses(&["run", "tiny", "Hello", "--device", "cpu"], &["drafter", "damaged"]);
    siskin.succeeds(&["pull", "tiny"]);
    assert_eq!(fs::read(&weights).unwrap(), intact);
}

#[test]
fn qwens_drafter_comes_from_its_own_files_and_gives_way_in_a_small_budget() {
    let siskin = Siskin::new();
    let model = "qwen35moe/model.gguf";
    let ample = plan(&siskin, model, &["--context", "512"]);
    assert_eq!(ample["drafter"], true);
    assert_eq!(answer(&siskin, model, "auto"), answer(&siskin, model, "off"));
    let least =
        plan(&siskin, model, &["--context", "512", "--draft", "off"])["least_budget_bytes"].clone();
    assert_eq!(ample["least_budget_bytes"], least);
    let small = plan(&siskin, model, &["--context", "512", "--memory", &format!("{least}B")]);
    assert!(small["drafter"].is_boolean(), "{small}");

    siskin.succeeds(&["pull", model, "--name", "tiny"]);
    assert_eq!(plan(&siskin, "tiny", &[])["drafter"], Value::Null);
    siskin.succeeds(&["pull", "tiny", "--drafter"]);
    assert_eq!(plan(&siskin, "tiny", &[])["drafter"], true);
    assert_eq!(answer(&siskin, "tiny", "auto"), answer(&siskin, model, "off"));
}

#[test]
fn a_drafter_for_another_model_is_passed_over_and_none_runs_by_itself() {
    let (siskin, folder) = (Siskin::new(), with_drafter("llama/hf", "gemma4"));
    let passed_over = plan(&siskin, text(folder.path()), &[])["passed_over"].to_string();
    assert!(passed_over.contains("its drafter"), "{passed_over}");
    assert_eq!(answer(&siskin, text(folder.path()), "auto"), answer(&siskin, "llama/hf", "off"));
    siskin.refuses(&["run", "drafters/gemma4", "Hello"], &["Give the model that it drafts for."]);
}
