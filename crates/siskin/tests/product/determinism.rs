//! The request decides the answer: every logit has the same bits whatever the budget, the prompt
//! cache, the other requests, preemption and drafting.

use std::cell::RefCell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use siskin_cpu::{Cpu, Isa};
use siskin_engine::{Backend, Engine, InputSpan, Phase, Plan, PlanRequest};
use siskin_gpu::Gpu;
use siskin_model::Spec;
use siskin_runtime::{
    DiskSettings, Ending, PrefixCache, Reuse, Sampler, SamplerSettings, Scheduler,
    SimulatedDrafter, Speculator, Task,
};
use siskin_store::Location;

use crate::drafters::{describe_all, with_drafter};
use crate::real::{SMOLLM2, installed};
use crate::support::{
    FAMILIES, Reference, WITHOUT_MLX, adapters, copy_of, edit_json, fixture, read_json, temporary,
};

const AMPLE: u64 = 32 << 30;
const CONVERSATIONS: usize = 3;
/// The tokens of a user's message.
const QUESTION: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Budget {
    Least,
    /// The least that runs all the conversations at once, with slots for half of the experts.
    Paged,
    Ample,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cache {
    Off,
    Memory,
    /// The engine restarts between the turns.
    Disk,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Traffic {
    InTurn,
    Together,
    /// Together, with preemptions in mid-answer besides those that the budget forces.
    Preempted,
}

#[derive(Clone, Copy, Debug)]
struct Setup(Budget, Cache, Traffic);

const REFERENCE: Setup = Setup(Budget::Ample, Cache::Off, Traffic::InTurn);
/// With the reference, these have every budget, cache and traffic.
const FEW: [Setup; 3] = [
    Setup(Budget::Ample, Cache::Memory, Traffic::InTurn),
    Setup(Budget::Paged, Cache::Memory, Traffic::Preempted),
    Setup(Budget::Least, Cache::Disk, Traffic::Together),
];

fn every_setup() -> Vec<Setup> {
    let mut setups = Vec::new();
    for budget in [Budget::Least, Budget::Paged, Budget::Ample] {
        for cache in [Cache::Off, Cache::Memory, Cache::Disk] {
            for traffic in [Traffic::InTurn, Traffic::Together, Traffic::Preempted] {
                setups.push(Setup(budget, cache, traffic));
            }
        }
    }
    setups
}

#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    /// The bits of the logits from which each token was drawn.
    logits: Vec<Vec<u32>>,
    reuse: Reuse,
    prompt: Vec<u32>,
}

struct Sampled {
    sampler: Sampler,
    length: usize,
    answer: Rc<RefCell<Answer>>,
}

impl Task for Sampled {
    fn is_abandoned(&self) -> bool {
        false
    }
    fn ends_message(&self, _: u32) -> bool {
        false
    }
    fn begin(&mut self, reuse: Reuse) {
        self.answer.borrow_mut().reuse = reuse;
    }
    fn progress(&mut self, _: usize) {}
    fn next(&mut self, logits: &mut [f32], _: &[u32]) -> Option<u32> {
        let (mut answer, token) = (self.answer.borrow_mut(), self.sampler.sample(logits));
        answer.logits.push(logits.iter().map(|logit| logit.to_bits()).collect());
        answer.tokens.push(token);
        (answer.tokens.len() < self.length).then_some(token)
    }
}

/// A model, and conversations of two turns for it.
struct Case {
    model: PathBuf,
    context: usize,
    /// The prompts are cut from these.
    text: Vec<u32>,
    /// The tokens with which all the conversations begin.
    system: usize,
    answer: usize,
}

impl Case {
    /// Its prompts wrap the rings of sliding layers. Two fit the context, until their answers grow.
    fn tiny(model: PathBuf) -> Self {
        Self { model, context: 640, text: random_tokens(500, 4..450), system: 290, answer: 40 }
    }

    /// Its answers begin in one span of attention and end in two. They too outgrow the least budget.
    fn large(model: PathBuf, reference: &str) -> Self {
        let text = Reference(read_json(fixture(reference))).get("tokens");
        Self { model, context: 512, text, system: 240, answer: 12 }
    }

    fn question(&self, number: usize) -> &[u32] {
        &self.text[self.system + number * QUESTION..][..QUESTION]
    }

    /// On a GPU it is the card's budget that varies.
    fn start<B: Backend + 'static>(
        &self,
        open: &impl Fn(Arc<Spec>) -> B,
        Setup(budget, cache, _): Setup,
        folder: &Path,
    ) -> Scheduler<Sampled> {
        let location = Location::at(&self.model).unwrap();
        let (spec, storage) = describe_all(&location);
        let spec = Arc::new(spec);
        let backend = open(spec.clone());
        let plan = |bytes| {
            let (budget, card_budget) =
                if backend.is_elastic() { (bytes, None) } else { (AMPLE, Some(bytes)) };
            let (context, sequences, shared) = (Some(self.context), CONVERSATIONS, true);
            let request = PlanRequest {
                budget,
                card_budget,
                context,
                sequences,
                shared,
                ..PlanRequest::default()
            };
            Plan::new(&spec, &storage, &backend, request)
        };
        let suffices = |plan: Plan| match budget {
            Budget::Least => true,
            Budget::Paged => {
                let parts = plan.decoding(&backend);
                plan.sequences == CONVERSATIONS
                    && plan.streamed_bytes(&parts) == 0
                    && 2 * parts.expert_slots >= plan.expert_count
            }
            Budget::Ample => false,
        };
        let mut bytes = AMPLE;
        for half in (0..AMPLE.ilog2()).rev().map(|power| 1 << power) {
            bytes -= if plan(bytes - half).is_ok_and(suffices) { half } else { 0 };
        }
        let (plan, reading) = (plan(bytes).unwrap(), Default::default());
        let engine = Engine::load(spec, &storage, &location.folder, backend, plan, reading);
        let engine = Box::new(engine.unwrap());
        let mut prompts = (cache != Cache::Off).then(|| PrefixCache::new(&*engine));
        if let Some(prompts) = prompts.as_mut().filter(|_| cache == Cache::Disk) {
            let disk =
                DiskSettings { folder: folder.into(), limit_bytes: 1 << 30, model: "model".into() };
            prompts.open(disk, b"model").unwrap();
        }
        Scheduler::new(engine).with_cache(prompts)
    }

    fn answer_all(
        &self,
        scheduler: &mut Scheduler<Sampled>,
        traffic: Traffic,
        prompts: &[Vec<u32>],
    ) -> Vec<Answer> {
        let answers = Vec::from_iter(prompts.iter().map(|_| Rc::default()));
        for (seed, (prompt, answer)) in (0..).zip(prompts.iter().zip(&answers)) {
            let sampler =
                Sampler::new(SamplerSettings { temperature: 0.8, ..SamplerSettings::GREEDY }, seed);
            let task = Sampled { sampler, length: self.answer, answer: Rc::clone(answer) };
            scheduler.submit(prompt.clone(), task);
            if traffic == Traffic::InTurn {
                drain(scheduler, &[]);
            }
        }
        let (first, all) = (scheduler.stats().decoded, (prompts.len() * self.answer) as u64);
        let preemptions = [first + all / 4, first + all / 2];
        drain(scheduler, if traffic == Traffic::Preempted { &preemptions } else { &[] });
        let with_prompt = |(answer, prompt): (&Rc<RefCell<Answer>>, &Vec<u32>)| Answer {
            prompt: prompt.clone(),
            ..answer.take()
        };
        answers.iter().zip(prompts).map(with_prompt).collect()
    }

    /// The answers to each conversation's first turn, and then those to its second. It drafts
    /// from the `known` answers, if there are any, with a wrong token here and there.
    fn converse<B: Backend + 'static>(
        &self,
        open: &impl Fn(Arc<Spec>) -> B,
        setup: Setup,
        known: &[Answer],
    ) -> Vec<Answer> {
        let (Setup(_, cache, traffic), folder) = (setup, temporary());
        let start = || {
            let mut scheduler = self.start(open, setup, folder.path());
            let scripts = known.iter().map(|it| [&it.prompt[..], &it.tokens].concat()).collect();
            let speculator = Speculator::regardless_of_cost(SimulatedDrafter::new(scripts, 0.7));
            scheduler.set_speculator((!known.is_empty()).then_some(speculator));
            scheduler
        };
        let mut scheduler = start();
        let opening = |number| [&self.text[..self.system], self.question(number)].concat();
        let mut prompts = Vec::from_iter((0..CONVERSATIONS).map(opening));
        let mut answers = self.answer_all(&mut scheduler, traffic, &prompts);
        if cache == Cache::Disk {
            scheduler.persist().unwrap();
            drop(scheduler);
            scheduler = start();
        }
        for (number, (prompt, answer)) in prompts.iter_mut().zip(&answers).enumerate() {
            // One takes up only a part of its answer.
            prompt.extend(&answer.tokens[..self.answer - if number == 0 { 5 } else { 0 }]);
            prompt.extend(self.question(CONVERSATIONS + number));
        }
        answers.extend(self.answer_all(&mut scheduler, traffic, &prompts));

        let stats = scheduler.stats();
        let has_both = 0 < stats.accepted && stats.accepted < stats.drafted;
        assert_eq!(has_both, !known.is_empty(), "{setup:?}: {stats:?}");
        answers
    }

    fn check<B: Backend + 'static>(&self, open: impl Fn(Arc<Spec>) -> B, setups: &[Setup]) {
        let expected = self.converse(&open, REFERENCE, &[]);
        // Every setup runs without drafts. Some of each budget, cache and traffic run with them too.
        let plain = setups.iter().map(|&setup| (setup, &[][..]));
        let drafting = setups.iter().step_by(if setups.len() > FEW.len() { 4 } else { 1 });
        for (setup, known) in plain.chain(drafting.map(|&setup| (setup, &expected[..]))) {
            println!("{:?}, {setup:?}, drafting: {}", self.model, !known.is_empty());
            let answers = self.converse(&open, setup, known);
            for (number, (answer, expected)) in answers.iter().zip(&expected).enumerate() {
                let label = format!("{:?}, {setup:?}, request {number}", self.model);
                assert_eq!(answer.logits.len(), self.answer, "{label}");
                let differing =
                    answer.logits.iter().zip(&expected.logits).position(|(a, b)| a != b);
                assert_eq!(differing, None, "{label}, {:?}", answer.reuse);

                // The bits would also be the same if nothing were ever reused.
                let is_kept = matches!(
                    setup,
                    Setup(_, Cache::Disk, _) | Setup(Budget::Ample, Cache::Memory, _)
                );
                if is_kept && number >= CONVERSATIONS {
                    assert!(answer.reuse.tokens >= self.system, "{label}, {:?}", answer.reuse);
                }
            }
        }
    }
}

/// Runs every request to its end, and preempts one once each of these counts of tokens is decoded.
fn drain(scheduler: &mut Scheduler<Sampled>, mut preemptions: &[u64]) {
    while !scheduler.is_idle() {
        for (_, ending) in scheduler.tick() {
            assert!(matches!(ending, Ending::Done), "{ending:?}");
        }
        let is_due = preemptions.first().is_some_and(|&due| scheduler.stats().decoded >= due);
        if is_due && scheduler.preempt() {
            preemptions = &preemptions[1..];
        }
    }
    assert!(preemptions.is_empty());
}

fn random_tokens(count: usize, vocabulary: Range<u32>) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(|_| random.u32(vocabulary.clone())).collect()
}

pub fn cpu(spec: Arc<Spec>) -> Cpu {
    Cpu::new(spec, 2, Isa::available()[0]).unwrap()
}

/// Each is opened once, since it then compiles its kernels. It keeps every engine's memory.
pub fn gpus() -> impl Iterator<Item = impl Fn(Arc<Spec>) -> Gpu> {
    let devices = adapters().into_iter().map(|(_, adapter)| adapter.open().unwrap());
    devices.map(|device| move |spec| Gpu::new(spec, device.clone(), true).unwrap())
}

fn check_family<B: Backend + 'static>(family: &str, open: impl Fn(Arc<Spec>) -> B) {
    Case::tiny(fixture(family).join("model.gguf")).check(&open, &every_setup());
    let other = if WITHOUT_MLX.contains(&family) { "hf" } else { "mlx" };
    Case::tiny(fixture(family).join(other)).check(&open, &FEW);
}

#[test]
fn tiny_models_give_the_same_bits_on_the_cpu() {
    FAMILIES.into_iter().for_each(|family| check_family(family, cpu));
}

/// A drafter's own tokens would all be wrong, so it runs and the known ones are verified.
fn check_drafters<B: Backend + 'static>(open: impl Fn(Arc<Spec>) -> B, answer: usize) {
    for family in ["gemma4", "qwen35moe"] {
        let folder = with_drafter(&format!("{family}/mlx"), family);
        let expected = Case { answer, ..Case::tiny(fixture(family).join("mlx")) };
        let case = Case { answer, ..Case::tiny(folder.path().into()) };
        let expected = expected.converse(&open, REFERENCE, &[]);
        for setup in FEW {
            for (actual, expected) in case.converse(&open, setup, &expected).iter().zip(&expected) {
                assert!(actual.logits == expected.logits, "{family}, {setup:?}");
            }
        }
    }
}

#[test]
fn a_drafter_changes_no_bit_on_the_cpu() {
    check_drafters(cpu, 40);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_drafter_changes_no_bit_on_the_gpu() {
    gpus().for_each(|open| check_drafters(open, 10));
}

/// A GPU in software is slow, so these are only the kinds of layer that forget.
#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn tiny_models_give_the_same_bits_on_the_gpu() {
    for open in gpus() {
        for family in ["gemma4", "qwen4", "deepseek4"] {
            let case = Case { answer: 10, ..Case::tiny(fixture(family).join("model.gguf")) };
            case.check(&open, &FEW);
        }
    }
}

/// Past 8,192 positions, the spans into which attention is cut grow longer.
#[test]
fn the_cpu_decodes_as_it_prefills_with_every_instruction_set_and_count_of_threads() {
    let model = copy_of("gptoss/mlx");
    edit_json(model.path().join("config.json"), |it| it["max_position_embeddings"] = 9000.into());
    let short = Isa::available().into_iter().map(|isa| (isa, 600));
    for (isa, length) in short.chain([(Isa::available()[0], 8250)]) {
        let tokens = random_tokens(length, 4..450);
        let last_logits = |threads, phase, rows| {
            let open = |spec| Cpu::new(spec, threads, isa).unwrap();
            let case = Case { context: length, ..Case::tiny(model.path().into()) };
            let mut scheduler = case.start(&open, REFERENCE, temporary().path());
            let (engine, (prompt, rest)) = (scheduler.runner_mut(), tokens.split_at(length - 120));
            for tokens in prompt.chunks(500) {
                engine.step(Phase::Prefill, &[InputSpan { sequence: 0, tokens }]).unwrap();
            }
            for tokens in rest.chunks(rows) {
                engine.step(phase, &[InputSpan { sequence: 0, tokens }]).unwrap();
            }
            engine.logits(&[rows as u32 - 1]).unwrap().to_vec()
        };
        let prefilled = last_logits(1, Phase::Prefill, 120);
        assert!(last_logits(2, Phase::Decode, 1) == prefilled, "{}", isa.name());
    }
}

#[test]
#[ignore = "needs trained models"]
fn smollm2_gives_the_same_bits() {
    let model = installed(SMOLLM2);
    Case::large(model, "real-smollm2.json").check(cpu, &FEW);
}

#[test]
#[ignore = "needs trained models"]
fn granite_gives_the_same_bits() {
    let model = installed("granite");
    Case::large(model, "real-granite.json").check(cpu, &FEW);
}

#[test]
#[ignore = "too slow without a real card"]
fn tiny_models_give_the_same_bits_on_a_real_card_in_every_setup() {
    std::thread::scope(|scope| {
        for family in FAMILIES {
            scope.spawn(move || gpus().for_each(|open| check_family(family, open)));
        }
    });
}

#[test]
#[ignore = "needs a card of 16 GiB, and SISKIN_TEST_STANDIN to name what benchmarks/standin.py wrote"]
fn the_stand_in_gives_the_same_bits_on_a_real_card() {
    let model = PathBuf::from(std::env::var_os("SISKIN_TEST_STANDIN").unwrap());
    let text = random_tokens(1500, 1000..200_000);
    // Its sliding layers have rings of 1,280 positions.
    let case = Case { model, context: 2048, text, system: 1250, answer: 24 };
    for (_, adapter) in adapters() {
        case.check(|spec| Gpu::new(spec, adapter.open().unwrap(), true).unwrap(), &FEW);
    }
}
