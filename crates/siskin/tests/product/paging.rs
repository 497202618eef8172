//! Neither the budget nor the company that a row keeps may change a bit of its logits.

use std::sync::Arc;

use siskin_cpu::{Cpu, Isa};
use siskin_engine::{Backend, Engine, Feed, LOGIT_ROWS, Phase, Plan, Request, Runner};
use siskin_model::{Spec, describe};
use siskin_store::Location;
use siskin_wgpu::{Adapter, Gpu};

use crate::support::{Reference, fixture, has_gpu};

const AMPLE: u64 = 1 << 30;
const MODELS: [&str; 8] = [
    "gemma4/mlx",
    "gemma4/model.gguf",
    "granite/hf",
    "granite/model.gguf",
    "qwen35moe/model.gguf",
    "qwen3moe/hf",
    "gptoss/mxfp4",
    "llama/hf",
];
/// Their shared weights take less than the slots for streaming would.
const TOO_SMALL_TO_STREAM: [&str; 1] = ["granite"];

fn cpu(spec: Arc<Spec>) -> Cpu {
    Cpu::new(spec, 3, Isa::available()[0]).unwrap()
}

fn gpu(spec: Arc<Spec>) -> Gpu {
    Gpu::new(spec, Adapter::best().unwrap()).unwrap()
}

/// With no budget given, takes the least that is accepted, to the byte.
fn engine<B: Backend>(
    model: &str,
    open: fn(Arc<Spec>) -> B,
    budget: Option<u64>,
    sequences: usize,
) -> (Engine<B>, Plan) {
    let location = Location::at(&fixture(model)).unwrap();
    let (spec, storage) = describe(&location.checkpoint().unwrap()).unwrap();
    let spec = Arc::new(spec);
    let backend = open(spec.clone());
    let plan = |budget| {
        Plan::new(
            &spec,
            &storage,
            &backend,
            Request { budget, context: Some(300), sequences, text_bytes: 0, other_bytes: 0 },
        )
    };
    let halves = (0..AMPLE.ilog2()).rev().map(|power| 1 << power);
    let least = || {
        halves.fold(
            AMPLE,
            |budget, half| if plan(budget - half).is_ok() { budget - half } else { budget },
        )
    };
    let plan = plan(budget.unwrap_or_else(least)).unwrap();
    if budget.is_none() {
        let parts = plan.prefilling(&backend);
        assert!(parts.expert_slots < 5 && parts.total() <= plan.budget, "{parts:?}");
        assert!(
            TOO_SMALL_TO_STREAM.iter().any(|it| model.starts_with(it))
                || plan.streamed_bytes(&parts) > 0,
            "{model} {parts:?}"
        );
    }
    (
        Engine::load(
            spec.clone(),
            &storage,
            &location.folder,
            backend,
            plan.clone(),
            Default::default(),
        )
        .unwrap(),
        plan,
    )
}

fn step(engine: &mut impl Runner, phase: Phase, feeds: &[Feed]) -> Vec<u32> {
    engine.step(phase, feeds).unwrap();
    let rows = Vec::from_iter(0..feeds.iter().map(|feed| feed.tokens.len() as u32).sum());
    let bits =
        |rows| Vec::from_iter(engine.logits(rows).unwrap().iter().map(|logit| logit.to_bits()));
    rows.chunks(LOGIT_ROWS).flat_map(bits).collect()
}

/// The bits of every position's logits: a prefill in chunks, and then single tokens.
fn logits(engine: &mut impl Runner, tokens: &[u32], chunk: usize) -> Vec<u32> {
    let (prompt, rest) = tokens.split_at(tokens.len() - 19);
    let steps = (prompt.chunks(chunk).map(|tokens| (Phase::Prefill, tokens)))
        .chain(rest.chunks(1).map(|tokens| (Phase::Decode, tokens)));
    steps.flat_map(|(phase, tokens)| step(engine, phase, &[Feed { sequence: 0, tokens }])).collect()
}

fn tokens() -> Vec<u32> {
    Reference::of("gemma4").get("tokens")
}

fn check_budgets<B: Backend>(open: fn(Arc<Spec>) -> B) {
    for model in MODELS {
        let (mut ample, plan) = engine(model, open, Some(AMPLE), 1);
        let expected = logits(&mut ample, &tokens(), plan.chunk);
        assert!(plan.chunk >= 300 && ample.statistics().experts.misses <= plan.expert_count as u64);

        let (mut tight, plan) = engine(model, open, None, 1);
        for chunk in [plan.chunk, 7] {
            tight.rewind(0, 0).unwrap();
            assert!(
                logits(&mut tight, &tokens(), chunk) == expected,
                "{model} in chunks of {chunk}"
            );
        }
        assert!(
            tight.statistics().total().misses > ample.statistics().total().misses
                && (plan.expert_count == 0
                    || tight.statistics().experts.misses > plan.expert_count as u64),
            "{model} was not paged"
        );
    }
}

fn check_shared_steps<B: Backend>(model: &str, open: fn(Arc<Spec>) -> B) {
    let (mut engine, _) = engine(model, open, Some(AMPLE), 2);
    let tokens = tokens();
    let steps = [(Phase::Prefill, [0..200, 150..240]), (Phase::Decode, [200..201, 240..241])].map(
        |(phase, parts)| {
            (
                phase,
                [0, 1].map(|sequence| Feed { sequence, tokens: &tokens[parts[sequence].clone()] }),
            )
        },
    );
    let together = steps.map(|(phase, feeds)| step(&mut engine, phase, &feeds));
    assert_eq!([0, 1].map(|sequence| engine.rewind(sequence, 0).unwrap()), [0, 0]);
    let apart =
        steps.map(|(phase, feeds)| feeds.map(|feed| step(&mut engine, phase, &[feed])).concat());
    assert!(together == apart);
}

#[test]
fn logits_are_bit_identical_from_the_smallest_budget_to_an_ample_one_on_the_cpu() {
    check_budgets(cpu);
}

#[test]
fn logits_are_bit_identical_from_the_smallest_budget_to_an_ample_one_on_the_gpu() {
    if has_gpu() {
        check_budgets(gpu);
    }
}

#[test]
fn sequences_that_share_a_step_get_their_own_logits_on_the_cpu() {
    check_shared_steps("gemma4/mlx", cpu);
    check_shared_steps("qwen35moe/mlx", cpu);
}

#[test]
fn sequences_that_share_a_step_get_their_own_logits_on_the_gpu() {
    if has_gpu() {
        check_shared_steps("gemma4/mlx", gpu);
        check_shared_steps("qwen35moe/mlx", gpu);
    }
}

#[test]
fn a_chunk_reads_each_expert_once_at_most() {
    let (mut engine, plan) = engine("gemma4/mlx", cpu, None, 1);
    engine.step(Phase::Prefill, &[Feed { sequence: 0, tokens: &tokens()[..plan.chunk] }]).unwrap();
    assert!((1..=plan.expert_count as u64).contains(&engine.statistics().experts.misses));
}
