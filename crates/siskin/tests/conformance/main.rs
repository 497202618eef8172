//! Every block on every back end, through prefill and decode, against a scalar reference.

mod cases;
mod graphs;
mod reference;

use std::sync::Arc;

use siskin_cpu::{Cpu, Isa};
use siskin_cuda::Card;
use siskin_engine::{
    Backend, Engine, Executor, InputSpan, KvCache, LOGIT_ROWS, Phase, Plan, PlanRequest, Shortlist,
};
use siskin_gpu::{Adapter, Gpu};
use siskin_model::synthetic::{Synthetic, VOCABULARY};
use siskin_model::{LocalFolder, Spec};
use siskin_wgpu::{Level, Portable};
use tempfile::TempDir;

use crate::cases::{Case, blocks, each_format};
use crate::reference::Reference;

// The most that a row of logits may be off, as a share of its length, by the coarsest number
// on its way. Each is some ten roundings of that kind.
const F32: f64 = 2e-5;
const F16: f64 = 5e-3;
const INT8: f64 = 4e-2;

const DECODED: usize = LOGIT_ROWS;
/// The rows of a prompt whose logits are compared.
const COMPARED: usize = 72;

/// What quantized weights are multiplied in, by phase.
type Precision = [f64; 2];

fn check<B: Backend>(
    cases: impl IntoIterator<Item = Case>,
    precision: Precision,
    open: impl Fn(Arc<Spec>) -> B,
) {
    let mut failures = Vec::new();
    for case in cases {
        let errors = worst_errors(&case, &open);
        let least = if case.attends { F16 } else { F32 };
        let limits = precision.map(|limit| if case.quantized { limit } else { least });
        let label =
            format!("{}: {:.1e} and {:.1e}, of {limits:?}", case.name, errors[0], errors[1]);
        println!("{label}");
        failures.extend((errors[0] > limits[0] || errors[1] > limits[1]).then_some(label));
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

fn load<B: Backend>(
    model: &Synthetic,
    context: usize,
    open: impl Fn(Arc<Spec>) -> B,
) -> (Engine<B>, TempDir) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(folder.path().join("weights"), &model.bytes).unwrap();
    let (spec, storage) = (Arc::new(model.spec.clone()), &model.storage);
    let (backend, context) = (open(spec.clone()), Some(context));
    let request = PlanRequest { budget: 4 << 30, context, sequences: 1, ..PlanRequest::default() };
    let plan = Plan::new(&spec, storage, &backend, request).unwrap();
    let files = LocalFolder(folder.path().into());
    (Engine::load(spec, storage, &files, backend, plan, Default::default()).unwrap(), folder)
}

/// A shortlist must have the very logits that the same device gives in full. A low cap makes many tie.
fn check_shortlists(open: impl Fn(Arc<Spec>) -> Gpu) {
    for (vocabulary, cap) in [(91, 9.0), (8192, 9.0), (20_001, 9.0), (20_001, 0.01)] {
        let mut model = Synthetic::new(16, siskin_model::synthetic::F32);
        model.widen_head(vocabulary);
        model.spec.head.softcap = Some(cap);
        let (mut engine, _folder) = load(&model, 3, &open);
        engine.step(Phase::Prefill, &[InputSpan { sequence: 0, tokens: &[3, 70, 8] }]).unwrap();
        let shortlists = engine.shortlists(&[2, 0]).unwrap();
        for (shortlist, all) in
            shortlists.iter().zip(engine.logits(&[2, 0]).unwrap().chunks(vocabulary))
        {
            assert!(shortlist.tokens.is_sorted() && shortlist.tokens.len() <= 8192);
            assert!(
                shortlist.tokens.iter().map(|&token| &all[token as usize]).eq(&shortlist.logits)
            );
            let mut order = Vec::from_iter(0..vocabulary as u32);
            order.sort_by(|&a, &b| all[b as usize].total_cmp(&all[a as usize]));
            assert!(order[..Shortlist::LEAST].iter().all(|token| shortlist.tokens.contains(token)));
            let total: f64 =
                all.iter().map(|logit| f64::from(logit - all[order[0] as usize]).exp()).sum();
            assert!((shortlist.total_weight / total - 1.0).abs() < F32);
        }
    }
}

/// By phase. A row that is decoded alone must also have the bits that it has among drafted ones.
fn worst_errors<B: Backend>(case: &Case, open: impl Fn(Arc<Spec>) -> B) -> [f64; 2] {
    let (mut engine, _folder) = load(&case.model, case.prompt_tokens + DECODED, open);
    let mut random = fastrand::Rng::with_seed(1);
    let tokens =
        Vec::from_iter((0..case.prompt_tokens + DECODED).map(|_| random.u32(..VOCABULARY as u32)));
    let (prompt, rest) = tokens.split_at(case.prompt_tokens);
    let steps = prompt.chunks(engine.plan().chunk).map(|tokens| (Phase::Prefill, tokens));
    let (mut reference, mut worst) = (Reference::new(&case.model), [0.0f64; 2]);
    for (phase, tokens) in steps.chain([(Phase::Decode, rest)]) {
        engine.step(phase, &[InputSpan { sequence: 0, tokens }]).unwrap();
        let expected = Vec::from_iter(tokens.iter().map(|&token| reference.logits(token as usize)));
        let rows =
            Vec::from_iter((0..tokens.len() as u32).rev().step_by(tokens.len().div_ceil(COMPARED)));
        for rows in rows.chunks(LOGIT_ROWS) {
            for (logits, &row) in engine.logits(rows).unwrap().chunks(VOCABULARY).zip(rows) {
                let error = relative_error(logits, &expected[row as usize]);
                worst[phase as usize] = worst[phase as usize].max(error);
            }
        }
    }

    let together = engine.logits(&Vec::from_iter(1..DECODED as u32)).unwrap().to_vec();
    engine.rewind(0, prompt.len() + 1);
    let mut together = &together[..];
    for tokens in [&rest[1..2], &rest[2..5], &rest[5..7], &rest[7..]] {
        engine.step(Phase::Decode, &[InputSpan { sequence: 0, tokens }]).unwrap();
        let apart = engine.logits(&Vec::from_iter(0..tokens.len() as u32)).unwrap();
        assert!(*apart == *together.split_off(..apart.len()).unwrap(), "{}", case.name);
    }
    worst
}

fn relative_error(values: &[f32], exact: &[f64]) -> f64 {
    let errors = values.iter().zip(exact).map(|(&value, exact)| (f64::from(value) - exact).powi(2));
    (errors.sum::<f64>() / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt()
}

fn check_gpu(cases: impl IntoIterator<Item = Case>, precision: Precision, adapter: &dyn Adapter) {
    let device = adapter.open().unwrap();
    let open = |spec| Gpu::new(spec, device.clone(), false).unwrap();
    check(cases, precision, open);
    check_shortlists(open);
}

fn portable() -> Portable {
    Portable::all().into_iter().next().expect("there is a Vulkan or Metal adapter")
}

#[test]
fn the_cpu_conforms() {
    let open = |spec| Cpu::new(spec, 3, Isa::available()[0]).unwrap();
    check(each_format().chain(blocks()), [INT8; 2], open);
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn cuda_conforms_for_each_architecture_up_to_its_own() {
    let card: Box<dyn Adapter> = Box::new(Card::all().unwrap().remove(0));
    for card in std::iter::successors(Some(card), |card| card.fallback()) {
        check_gpu(each_format().chain(blocks()), [F16, INT8], &*card);
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn wgpu_conforms_with_all_that_the_adapter_has() {
    let adapter = portable();
    let prefill = if adapter.level == Level::CooperativeMatrices { F16 } else { F32 };
    check_gpu(each_format().chain(blocks()), [prefill, F32], &adapter);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn wgpu_conforms_without_subgroups_or_cooperative_matrices() {
    let mut adapter = portable();
    adapter.level = Level::Plain;
    check_gpu(blocks(), [F32; 2], &adapter);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn wgpu_conforms_with_subgroups_alone() {
    let mut adapter = portable();
    adapter.level = adapter.level.min(Level::Subgroups);
    check_gpu(each_format().skip(6).take(2), [F32; 2], &adapter);
}
