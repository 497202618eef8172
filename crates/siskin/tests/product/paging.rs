//! Neither the budget nor the company that a row keeps may change a bit of its logits.

use std::sync::Arc;

use siskin_cpu::{Cpu, Isa};
use siskin_engine::{
    Backend, Engine, Executor, InputSpan, KvCache, LOGIT_ROWS, Monitor, Phase, Plan, PlanRequest,
    Presence, Runner,
};
use siskin_gpu::Gpu;
use siskin_model::{Spec, describe};
use siskin_store::Location;

use crate::support::{Reference, adapters, fixture};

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

/// Opens a back end on each GPU. With `as_card`, its memory is a tier of its own.
fn gpus(as_card: bool) -> impl Iterator<Item = impl Clone + Fn(Arc<Spec>) -> Gpu> {
    adapters().into_iter().map(move |(_, adapter)| {
        let device = adapter.open().unwrap();
        move |spec| Gpu::new(spec, device.clone(), as_card).unwrap()
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Budget {
    Ample,
    /// The least that is accepted, to the byte.
    Least,
    /// The least on a card, with this many KiB of the host's for slots.
    LeastCard(u64),
}

fn least(accepts: impl Fn(u64) -> bool) -> u64 {
    let halves = (0..AMPLE.ilog2()).rev().map(|power| 1 << power);
    halves.fold(AMPLE, |budget, half| if accepts(budget - half) { budget - half } else { budget })
}

fn engine<B: Backend>(
    model: &str,
    open: impl Fn(Arc<Spec>) -> B,
    budget: Budget,
    sequences: usize,
) -> (Engine<B>, Plan) {
    let location = Location::at(&fixture(model)).unwrap();
    let (spec, storage) = describe(&location.checkpoint().unwrap()).unwrap();
    let spec = Arc::new(spec);
    let backend = open(spec.clone());
    let plan = |budget, card_budget| {
        let context = Some(300);
        let request =
            PlanRequest { budget, card_budget, context, sequences, ..PlanRequest::default() };
        Plan::new(&spec, &storage, &backend, request)
    };
    let plan = match budget {
        Budget::Ample => plan(AMPLE, None),
        Budget::Least => plan(least(|budget| plan(budget, None).is_ok()), None),
        Budget::LeastCard(kibibytes) => {
            let card = Some(least(|card| plan(AMPLE, Some(card)).is_ok()));
            plan(least(|budget| plan(budget, card).is_ok()) + (kibibytes << 10), card)
        }
    };
    let plan = plan.unwrap();
    if budget != Budget::Ample {
        let parts = plan.prefilling(&backend);
        assert!(
            parts.expert_slots < 5 && parts.total() <= plan.budget(plan.compute_tier()),
            "{parts:?}"
        );
        assert!(
            TOO_SMALL_TO_STREAM.iter().any(|it| model.starts_with(it))
                || plan.streamed_bytes(&parts) > 0,
            "{model} {parts:?}"
        );
        let host = plan.host(&backend);
        assert!(host.parts.total() <= host.budget);
    }
    let (folder, reading) = (&location.folder, Default::default());
    (Engine::load(spec.clone(), &storage, folder, backend, plan.clone(), reading).unwrap(), plan)
}

fn step(engine: &mut impl Runner, phase: Phase, feeds: &[InputSpan]) -> Vec<u32> {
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
    steps
        .flat_map(|(phase, tokens)| step(engine, phase, &[InputSpan { sequence: 0, tokens }]))
        .collect()
}

fn tokens() -> Vec<u32> {
    Reference::of("gemma4").get("tokens")
}

fn check_budgets<B: Backend>(open: impl Fn(Arc<Spec>) -> B) {
    for model in MODELS {
        let (mut ample, plan) = engine(model, &open, Budget::Ample, 1);
        let expected = logits(&mut ample, &tokens(), plan.chunk);
        assert!(plan.chunk >= 300 && ample.statistics().experts.misses <= plan.expert_count as u64);

        let (mut tight, plan) = engine(model, &open, Budget::Least, 1);
        for chunk in [plan.chunk, 7] {
            tight.clear(0).unwrap();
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

fn check_shared_steps<B: Backend>(model: &str, open: impl Fn(Arc<Spec>) -> B) {
    let (mut engine, _) = engine(model, open, Budget::Ample, 2);
    let tokens = tokens();
    let steps = [(Phase::Prefill, [0..200, 150..240]), (Phase::Decode, [200..201, 240..241])].map(
        |(phase, parts)| {
            (
                phase,
                [0, 1].map(|sequence| InputSpan {
                    sequence,
                    tokens: &tokens[parts[sequence].clone()],
                }),
            )
        },
    );
    let together = steps.map(|(phase, feeds)| step(&mut engine, phase, &feeds));
    (0..2).for_each(|sequence| engine.clear(sequence).unwrap());
    let apart =
        steps.map(|(phase, feeds)| feeds.map(|feed| step(&mut engine, phase, &[feed])).concat());
    assert!(together == apart);
}

#[test]
fn logits_are_bit_identical_from_the_smallest_budget_to_an_ample_one_on_the_cpu() {
    check_budgets(cpu);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn logits_are_bit_identical_from_the_smallest_budget_to_an_ample_one_on_the_gpu() {
    gpus(false).for_each(check_budgets);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_small_card_gets_the_same_logits_whatever_the_host_holds_behind_it() {
    // The pieces of a GGUF file are aligned, and those of safetensors files have to be moved.
    for (open, model) in
        gpus(true).flat_map(|open| ["gemma4/model.gguf", "gemma4/mlx"].map(|it| (open.clone(), it)))
    {
        let run = |budget| {
            let (mut engine, plan) = engine(model, &open, budget, 1);
            (logits(&mut engine, &tokens()[..90], plan.chunk), engine.statistics().total())
        };
        let (expected, whole) = run(Budget::Ample);
        let [none, some, all] = [0, 300, 30_000].map(|kibibytes| {
            let (logits, traffic) = run(Budget::LeastCard(kibibytes));
            assert!(logits == expected, "{model} with {kibibytes} KiB");
            traffic
        });
        assert!(none.copied_bytes == 0 && some.copied_bytes > 0, "{none:?} {some:?}");
        assert!(none.read_bytes > some.read_bytes && some.read_bytes > all.read_bytes);
        assert!(all.read_bytes <= whole.read_bytes, "nothing is read twice");
    }
}

#[test]
fn sequences_that_share_a_step_get_their_own_logits_on_the_cpu() {
    check_shared_steps("gemma4/mlx", cpu);
    check_shared_steps("qwen35moe/mlx", cpu);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn sequences_that_share_a_step_get_their_own_logits_on_the_gpu() {
    for open in gpus(false) {
        check_shared_steps("gemma4/mlx", &open);
        check_shared_steps("qwen35moe/mlx", &open);
    }
}

#[test]
fn a_chunk_reads_each_expert_once_at_most() {
    let (mut engine, plan) = engine("gemma4/mlx", cpu, Budget::Least, 1);
    engine
        .step(Phase::Prefill, &[InputSpan { sequence: 0, tokens: &tokens()[..plan.chunk] }])
        .unwrap();
    assert!((1..=plan.expert_count as u64).contains(&engine.statistics().experts.misses));
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_cards_kv_cache_holds_experts_until_a_sequence_needs_it() {
    let (model, tokens) = ("granite/model.gguf", tokens().repeat(2));
    for open in gpus(true) {
        let expected = logits(&mut engine(model, &open, Budget::Ample, 1).0, &tokens[..300], 64);
        let (mut tight, plan) = engine(model, &open, Budget::LeastCard(1 << 10), 1);
        let resident = |engine: &Engine<Gpu>| {
            engine
                .expert_map()
                .concat()
                .iter()
                .filter(|it| it.presence == Presence::Resident)
                .count()
        };
        for _ in 0..2 {
            tight.clear(0).unwrap();
            step(&mut tight, Phase::Prefill, &[InputSpan { sequence: 0, tokens: &tokens[..60] }]);
            let while_short = resident(&tight);
            tight.clear(0).unwrap();
            assert!(logits(&mut tight, &tokens[..300], plan.chunk) == expected);
            assert!(resident(&tight) < 5 && while_short > resident(&tight), "{while_short}");
        }
    }
}
