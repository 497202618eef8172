//! Many requests on one engine, and the prompt cache. Whatever is reused, paused or moved, the
//! logits must be those of a cold run.

mod erasure;
mod scoring;

use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use siskin_cpu::{Cpu, Isa};
use siskin_engine::{Backend, Engine, ExpertState, Plan, PlanRequest, Presence, Runner};
use siskin_gpu::Gpu;
use siskin_model::{Spec, describe};
use siskin_runtime::{DiskSettings, Ending, PrefixCache, Reuse, Scheduler, Task};
use siskin_store::Location;

use crate::support::{adapters, copy_of, edit_json, fixture, temporary};

const END_OF_MESSAGE: u32 = 3;
/// Full attention alone, with sliding layers, with delta nets, and sliding layers alone.
const KINDS: [&str; 4] = ["granite", "gemma4", "qwen35moe", "mistral"];

#[derive(Default)]
struct Seen {
    reuse: Option<Reuse>,
    progress: Vec<usize>,
    logits: Vec<Vec<f32>>,
    /// The logits of its prompt's own tokens, and how many of them it wants.
    scores: Vec<Vec<f32>>,
    wanted_scores: usize,
    is_private: bool,
    hung_up: bool,
    ending: Option<Ending>,
}

/// Answers with given tokens, and keeps the logits that it was shown.
#[derive(Clone)]
struct Probe {
    answer: Vec<u32>,
    seen: Rc<RefCell<Seen>>,
}

impl Task for Probe {
    fn is_abandoned(&self) -> bool {
        self.seen.borrow().hung_up
    }
    fn is_private(&self) -> bool {
        self.seen.borrow().is_private
    }
    fn ends_message(&self, token: u32) -> bool {
        token == END_OF_MESSAGE
    }
    fn begin(&mut self, reuse: Reuse) {
        assert!(self.seen.borrow_mut().reuse.replace(reuse).is_none());
    }
    fn progress(&mut self, done: usize) {
        self.seen.borrow_mut().progress.push(done);
    }
    fn first_unscored(&self) -> Option<usize> {
        let seen = self.seen.borrow();
        Some(seen.scores.len()).filter(|&scored| scored < seen.wanted_scores)
    }
    fn score(&mut self, logits: &[f32], _: u32) {
        self.seen.borrow_mut().scores.push(logits.to_vec());
    }
    fn next(&mut self, logits: &mut [f32], _: &[u32]) -> Option<u32> {
        let seen = &mut self.seen.borrow_mut().logits;
        seen.push(logits.to_vec());
        self.answer.get(seen.len() - 1).copied()
    }
}

impl Probe {
    fn reuse(&self) -> Reuse {
        self.seen.borrow().reuse.unwrap()
    }
}

#[derive(Clone, Copy)]
struct Setup {
    context: usize,
    slots: usize,
    /// With the least budget, the slots and the cache share one context's memory.
    tight: bool,
}

const ROOMY: Setup = Setup { context: 1024, slots: 4, tight: false };
const TIGHT: Setup = Setup { tight: true, ..ROOMY };

struct Rig {
    scheduler: Scheduler<Probe>,
    /// Has no cache.
    cold: Scheduler<Probe>,
}

fn runner<B: Backend + 'static>(
    model: &Path,
    setup: Setup,
    open: &impl Fn(Arc<Spec>) -> B,
) -> Box<dyn Runner> {
    let location = Location::at(model).unwrap();
    let (spec, storage) = describe(&location.checkpoint().unwrap()).unwrap();
    let spec = Arc::new(spec);
    let backend = open(spec.clone());
    let plan = |budget| {
        let (context, sequences) = (Some(setup.context), setup.slots);
        Plan::new(
            &spec,
            &storage,
            &backend,
            PlanRequest { budget, context, sequences, shared: true, ..PlanRequest::default() },
        )
    };
    let mut budget = 2 << 30;
    for half in (0..31).rev().map(|power| 1 << power).filter(|_| setup.tight) {
        budget -= if plan(budget - half).is_ok() { half } else { 0 };
    }
    let plan = plan(budget).unwrap();
    assert!(plan.prefilling(&backend).total() <= budget);
    Box::new(
        Engine::load(spec.clone(), &storage, &location.folder, backend, plan, Default::default())
            .unwrap(),
    )
}

fn cpu(spec: Arc<Spec>) -> Cpu {
    Cpu::new(spec, 1, Isa::available()[0]).unwrap()
}

impl Rig {
    fn new(family: &str, setup: Setup, disk: Option<&Path>) -> Self {
        Self::on(&fixture(family).join("hf"), setup, disk.map(|it| (it, 1 << 30)), cpu)
    }

    fn on<B: Backend + 'static>(
        model: &Path,
        setup: Setup,
        disk: Option<(&Path, u64)>,
        open: impl Fn(Arc<Spec>) -> B,
    ) -> Self {
        let warm = runner(model, setup, &open);
        let mut cache = PrefixCache::new(&*warm);
        if let Some((folder, limit_bytes)) = disk {
            cache
                .open(
                    DiskSettings { folder: folder.into(), limit_bytes, model: "tiny".into() },
                    format!("{model:?}").as_bytes(),
                )
                .unwrap();
        }
        let cold = runner(model, Setup { slots: 1, tight: false, ..setup }, &open);
        Self {
            scheduler: Scheduler::new(warm).with_cache(Some(cache)),
            cold: Scheduler::new(cold).with_cache(None),
        }
    }

    fn submit(&mut self, prompt: &[u32], answer: &[u32]) -> Probe {
        let probe = Probe { answer: answer.into(), seen: Rc::default() };
        self.scheduler.submit(prompt.into(), probe.clone());
        probe
    }

    fn tick(&mut self) {
        for (probe, ending) in self.scheduler.tick() {
            assert!(!matches!(ending, Ending::Failed(_)), "{ending:?}");
            probe.seen.borrow_mut().ending = Some(ending);
        }
        let runner = self.scheduler.runner();
        let slots = (0..runner.plan().sequences)
            .map(|it| runner.sequence_bytes(runner.sequence(it).allocated));
        assert!(
            slots.sum::<u64>() + self.scheduler.stats().cache.memory_bytes <= runner.kv_capacity()
        );
    }

    fn drain(&mut self) {
        while !self.scheduler.is_idle() {
            self.tick();
        }
    }

    /// The largest difference from a cold run's logits.
    fn error(&mut self, prompt: &[u32], probe: &Probe) -> f32 {
        let cold = Probe { answer: probe.answer.clone(), seen: Rc::default() };
        self.cold.submit(prompt.into(), cold.clone());
        while self.cold.tick().is_empty() {}
        assert_eq!(cold.reuse().tokens, 0);
        let [cold, warm] = [&cold, probe].map(|it| it.seen.borrow().logits.concat());
        assert!(cold.len() == warm.len() || probe.seen.borrow().hung_up);
        cold.iter().zip(warm).map(|(cold, warm)| (cold - warm).abs()).fold(0.0, f32::max)
    }

    fn ask(&mut self, prompt: &[u32], answer: &[u32]) -> Reuse {
        let probe = self.submit(prompt, answer);
        self.drain();
        assert_eq!(self.error(prompt, &probe), 0.0, "{:?}", probe.reuse());
        probe.reuse()
    }
}

fn message(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (1..length).map(|_| random.u32(4..450)).chain([END_OF_MESSAGE]).collect()
}

/// As in Gemma's and Qwen's templates, the answer is opened otherwise than it is later written.
fn opened(conversation: &[u32]) -> Vec<u32> {
    [conversation, &[2, 450, 450]].concat()
}

#[test]
fn the_map_agrees_with_the_traffic_while_the_system_is_short_of_memory_and_afterwards() {
    let (mut rig, prompt) = (Rig::new("qwen3moe", ROOMY, None), message(0, 40));
    let probe = rig.submit(&prompt, &message(1, 40));
    let mut misses = Vec::new();
    for is_short in [false, true, false] {
        let available = if is_short { 0 } else { 2 << 30 };
        rig.scheduler.set_pressure(siskin_runtime::MemoryPressure::new(1 << 30, move || available));
        (0..10).for_each(|_| rig.tick());
        let before = rig.scheduler.runner().statistics();
        rig.tick();
        let step = rig.scheduler.runner().statistics().since(&before).experts;
        let map = rig.scheduler.runner().expert_map().concat();
        let count = |which: fn(&&ExpertState) -> bool| map.iter().filter(which).count() as u64;
        assert_eq!(count(|it| it.missed.is_some()), step.uses);
        assert_eq!(count(|it| it.missed == Some(true)), step.misses);
        assert_eq!(count(|it| it.presence == Presence::Resident) < step.uses, is_short);
        misses.push(step.misses);
    }
    assert!(misses[1] > misses[0].max(misses[2]), "{misses:?}");
    rig.drain();
    assert_eq!(rig.error(&prompt, &probe), 0.0);
}

#[test]
fn weights_make_way_for_a_reservation_between_any_two_layers_and_the_answer_stays() {
    for family in ["qwen3moe", "llama"] {
        let (mut rig, prompt) = (Rig::new(family, ROOMY, None), message(0, 40));
        let (probe, ledger) =
            (rig.submit(&prompt, &message(1, 20)), rig.scheduler.ledger().clone());
        for tick in 0..20 {
            let mut memory = ledger.reservation();
            let siskin_engine::Balance { capacity, working, .. } = ledger.balance();
            memory.reserve_urgent(if tick % 3 == 1 { capacity } else { 0 }).unwrap();
            rig.tick();
            assert_eq!(ledger.balance().reclaimed, memory.bytes().saturating_sub(working));
        }
        rig.drain();
        assert_eq!(rig.error(&prompt, &probe), 0.0);
    }
}

fn check_conversations<B: Backend + 'static>(family: &str, open: impl Fn(Arc<Spec>) -> B) {
    let mut rig = Rig::on(&fixture(family).join("hf"), Setup { slots: 2, ..ROOMY }, None, open);
    let (system, answer) = (message(0, 300), message(1, 280));
    let mut chats = [2, 3, 4].map(|seed| [system.clone(), message(seed, 40)].concat());
    for (at, chat) in chats.iter().enumerate() {
        // A delta net needs one prompt to show where the others part.
        let reuse = rig.ask(&opened(chat), &answer[..if at == 0 { 280 } else { 3 }]);
        assert_eq!(reuse.matched, 300 * at.min(1), "{family}");
        assert!(at < 2 || reuse.tokens == 300, "{family}: {reuse:?}");
    }
    for chat in &mut chats {
        let before = chat.len();
        chat.extend([message(5, 50), message(6, 20)].concat());
        assert_eq!(rig.ask(&opened(chat), &answer[..3]).tokens, before, "{family}");
    }
    // An agent's loop repeats the answer just as it was made. A GPU prefills it meanwhile.
    let answered = [&opened(&chats[2]), &answer[..3]].concat();
    assert_eq!(rig.scheduler.needs_prefill(), (!B::PHASES_AGREE).then_some(&answered[..]));
    if !B::PHASES_AGREE {
        assert!(rig.ask(&answered, &[]).tokens >= chats[2].len(), "{family}");
    }
    let longer = [&answered[..], &message(7, 20)].concat();
    assert_eq!(rig.ask(&longer, &[]).tokens, answered.len(), "{family}");
}

#[test]
fn more_conversations_than_slots_stay_warm_and_share_their_start_on_the_cpu() {
    KINDS.into_iter().for_each(|family| check_conversations(family, cpu));
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn more_conversations_than_slots_stay_warm_and_share_their_start_on_the_gpu() {
    for (_, adapter) in adapters() {
        let open = |spec| Gpu::new(spec, adapter.open().unwrap(), false).unwrap();
        ["gemma4", "qwen35moe"].into_iter().for_each(|family| check_conversations(family, open));
    }
}

#[test]
fn an_edit_500_tokens_back_in_3000_on_a_window_of_1024_restarts_from_a_checkpoint() {
    let wide = copy_of("gemma4/hf");
    edit_json(wide.path().join("config.json"), |json| json["sliding_window"] = 1024.into());
    let chat = Vec::from_iter((0..12).flat_map(|seed| message(seed, 250)));
    let mut edited = chat.clone();
    edited[2510] = 450;
    for (model, whole) in
        [(wide.path(), true), (wide.path(), false), (&fixture("qwen35moe/hf"), false)]
    {
        let mut rig = Rig::on(model, Setup { context: 4096, ..ROOMY }, None, cpu);
        for length in (250..=3000).step_by(250).filter(|&length| !whole || length == 3000) {
            rig.submit(&opened(&chat[..length]), &[9; 70]);
            rig.drain();
        }
        let reuse = rig.ask(&opened(&edited), &[9]);
        assert!(reuse.matched == 2510 && (2500..=2510).contains(&reuse.tokens), "{reuse:?}");
    }
}

#[test]
fn a_retry_takes_over_a_half_finished_chunk() {
    for family in KINDS {
        let (mut rig, prompt) = (Rig::new(family, ROOMY, None), message(0, 900));
        let first = rig.submit(&prompt, &[]);
        rig.tick();
        first.seen.borrow_mut().hung_up = true;
        rig.tick();
        assert!(rig.scheduler.is_idle() && first.seen.borrow().progress.len() == 1);

        rig.ask(&message(1, 20), &[9, 9]);
        let retry = rig.submit(&prompt, &[9]);
        rig.drain();
        let done = first.seen.borrow().progress[0];
        assert!(
            done > 0 && retry.reuse().resumed == done && retry.seen.borrow().progress[0] > done
        );
        assert_eq!(rig.error(&prompt, &retry), 0.0, "{family}");
    }
}

fn check_yielding<B: Backend + 'static>(open: impl Fn(Arc<Spec>) -> B) {
    use siskin_engine::{InputSpan, Phase};
    let (long, short) = (message(0, 60), message(1, 20));
    for family in ["gemma4", "qwen35moe"] {
        let mut engine = runner(&fixture(family).join("hf"), ROOMY, &open);
        engine.step(Phase::Prefill, &[InputSpan { sequence: 2, tokens: &long }]).unwrap();
        let expected = engine.logits(&[59]).unwrap().to_vec();
        engine.begin(Phase::Prefill, &[InputSpan { sequence: 0, tokens: &long }], &[]).unwrap();
        while engine.advance().unwrap() {
            engine.step(Phase::Prefill, &[InputSpan { sequence: 1, tokens: &short }]).unwrap();
            engine.resume(0).unwrap();
        }
        assert!(engine.logits(&[59]).unwrap() == expected, "{family}");
    }
}

#[test]
fn a_step_that_is_paused_after_every_layer_gives_the_same_bits_on_the_cpu() {
    check_yielding(cpu);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_step_that_is_paused_after_every_layer_gives_the_same_bits_on_the_gpu() {
    for (_, adapter) in adapters() {
        check_yielding(|spec| Gpu::new(spec, adapter.open().unwrap(), false).unwrap());
    }
}

/// Takes a whole turn's time over each layer of its prompt.
struct Slow(Probe, bool);

impl Task for Slow {
    fn is_abandoned(&self) -> bool {
        false
    }
    fn ends_message(&self, _: u32) -> bool {
        false
    }
    fn begin(&mut self, _: Reuse) {}
    fn progress(&mut self, done: usize) {
        std::thread::sleep(std::time::Duration::from_millis(if self.1 { 210 } else { 0 }));
        self.0.progress(done);
    }
    fn next(&mut self, logits: &mut [f32], tokens: &[u32]) -> Option<u32> {
        self.0.next(logits, tokens)
    }
}

#[test]
fn a_short_request_is_answered_in_the_midst_of_a_long_prefill() {
    let mut scheduler = Scheduler::new(runner(&fixture("gemma4/hf"), ROOMY, &cpu));
    let [long, short] = [(); 2].map(|()| Probe { answer: vec![9], seen: Rc::default() });
    scheduler.submit(message(0, 900), Slow(long.clone(), true));
    scheduler.tick();
    scheduler.submit(message(1, 20), Slow(short.clone(), false));
    while short.seen.borrow().progress.is_empty() {
        scheduler.tick();
    }
    assert_eq!(long.seen.borrow().progress.len(), 1);
}

#[test]
fn requests_that_come_together_share_their_steps_and_compute_a_common_start_once() {
    for family in KINDS {
        let mut rig = Rig::new(family, ROOMY, None);
        let prompts = [1, 2, 3, 4].map(|seed| [message(0, 200), message(seed, 20)].concat());
        let probes = prompts.each_ref().map(|prompt| rig.submit(prompt, &[9; 30]));
        let mut ticks = 0;
        while !rig.scheduler.is_idle() {
            rig.tick();
            ticks += 1;
        }
        assert!(ticks < 60 + 4 * rig.scheduler.runner().plan().layers, "{family}: {ticks}");
        assert_eq!(probes.each_ref().map(|it| it.reuse().tokens), [0, 200, 200, 200], "{family}");
        prompts
            .iter()
            .zip(&probes)
            .for_each(|(prompt, probe)| assert_eq!(rig.error(prompt, probe), 0.0));
    }
}

#[test]
fn side_requests_do_not_evict_a_long_conversation() {
    for family in KINDS {
        let mut rig = Rig::new(family, Setup { context: 4096, ..TIGHT }, None);
        let chat = message(0, 1500);
        rig.ask(&chat, &[]);
        for seed in 1..12 {
            rig.ask(&[&chat[..10], &message(seed, 40)].concat(), &[9]);
        }
        // Without full attention a side request takes all the memory, and only a disk would help.
        let kept = if family == "mistral" { 0 } else { 1500 };
        assert!(rig.ask(&[chat, message(20, 20)].concat(), &[]).tokens >= kept, "{family}");
    }
}

#[test]
fn a_long_answer_outlasts_another_question_under_the_same_system_prompt() {
    for (family, slots) in KINDS.into_iter().flat_map(|family| [(family, 1), (family, 4)]) {
        let mut rig = Rig::new(family, Setup { slots, ..ROOMY }, None);
        let [first, other] = [1, 2].map(|seed| [message(0, 60), message(seed, 15)].concat());
        rig.ask(&first, &message(3, 500));
        rig.ask(&other, &[]);
        assert_eq!(
            rig.ask(&[first, message(3, 500), message(4, 9)].concat(), &[]).tokens,
            575,
            "{family}"
        );
    }
}

#[test]
fn without_a_disk_stale_slots_give_way_to_a_common_start() {
    let mut rig = Rig::new("granite", TIGHT, None);
    for seed in [5, 6] {
        rig.ask(&message(seed, 380), &[]);
    }
    let probes =
        [1, 2].map(|seed| rig.submit(&[message(0, 200), message(seed, 20)].concat(), &[9]));
    rig.drain();
    // The second does not wait for a chunk that has only 8 more of its tokens.
    assert_eq!(probes[1].reuse().tokens, 192);
}

#[test]
fn a_disk_that_is_too_small_keeps_a_conversations_start_even_if_its_folder_was_deleted() {
    let (folder, model, chat) = (temporary(), fixture("granite/hf"), message(0, 1000));
    let position_bytes = runner(&model, ROOMY, &cpu).layer_groups()[0].position_bytes() as u64;
    let rig = || Rig::on(&model, ROOMY, Some((folder.path(), 600 * position_bytes)), cpu);
    let mut first = rig();
    first.ask(&chat, &[]);
    fs::remove_dir(folder.path()).unwrap();
    first.scheduler.persist().unwrap();
    assert_eq!(rig().ask(&chat, &[]).tokens, 512);
}

fn files(folder: &Path) -> Vec<std::path::PathBuf> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_disk_outlasts_a_restart_is_written_once_and_is_private() {
    for family in KINDS {
        let (folder, chat) = (temporary(), message(0, 600));
        let next = opened(&[chat.clone(), message(1, 20)].concat());
        let mut rig = Rig::new(family, ROOMY, Some(folder.path()));
        rig.ask(&opened(&chat), &[9; 100]);
        assert_eq!(files(folder.path()).len(), 0);
        rig.scheduler.persist().unwrap();
        let stored = rig.scheduler.stats().cache;
        rig.scheduler.persist().unwrap();
        assert_eq!(rig.scheduler.stats().cache.written_bytes, stored.disk_bytes);
        assert_eq!(
            files(folder.path()).iter().map(|it| it.metadata().unwrap().len()).sum::<u64>(),
            stored.disk_bytes
        );
        #[cfg(unix)]
        for path in files(folder.path()).into_iter().chain([folder.path().into()]) {
            assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o77, 0);
        }

        let reuse = Rig::new(family, TIGHT, Some(folder.path())).ask(&next, &[9]);
        assert_eq!((reuse.tokens, reuse.from_disk), (600, true), "{family}");
        let other = copy_of(&format!("{family}/hf"));
        assert_eq!(
            Rig::on(other.path(), ROOMY, Some((folder.path(), 1 << 30)), cpu)
                .ask(&next, &[])
                .matched,
            0
        );
    }
}

#[test]
fn a_damaged_or_missing_file_is_a_miss() {
    let (chat, mut random) = (message(0, 600), fastrand::Rng::with_seed(1));
    for round in 0..24 {
        let (folder, family) = (temporary(), KINDS[round % 3]);
        let mut rig = Rig::new(family, ROOMY, Some(folder.path()));
        rig.submit(&chat, &[]);
        rig.drain();
        rig.scheduler.persist().unwrap();
        let mut all = files(folder.path());
        all.sort();
        let damage = |random: &mut fastrand::Rng, path: &Path| {
            let mut bytes = fs::read(path).unwrap();
            let at = random.usize(..if round % 8 < 3 { 60 } else { bytes.len() });
            match round % 4 {
                0 => return fs::remove_file(path).unwrap(),
                1 => bytes.truncate(at),
                _ => bytes[at] ^= 1 << random.u8(..8),
            }
            fs::write(path, bytes).unwrap();
        };
        // Before the start, or while it runs.
        let path = random.choice(&all).unwrap();
        if round < 12 {
            damage(&mut random, path);
        }
        let mut rig = Rig::new(family, ROOMY, Some(folder.path()));
        if round >= 12 {
            damage(&mut random, path);
        }
        // The others have files that this prompt does without.
        let reuse = rig.ask(&[chat.clone(), message(1, 20)].concat(), &[]);
        assert!(reuse.tokens < 600 || family != "granite", "{round}");
    }
}

#[test]
fn a_crowd_in_the_least_memory_and_a_small_disk_gets_the_logits_of_cold_runs() {
    for (seed, family) in (0..).zip(KINDS.repeat(2)) {
        let (folder, limit, mut random) = (temporary(), 1 << 20, fastrand::Rng::with_seed(seed));
        let setup = Setup { context: 600, slots: 3, tight: seed < 4 };
        let mut rig =
            Rig::on(&fixture(family).join("hf"), setup, Some((folder.path(), limit)), cpu);
        let mut asked: Vec<(Vec<u32>, Probe)> = Vec::new();
        for _ in 0..40 {
            let mut prompt =
                random.choice(&asked).map_or(Vec::new(), |it| [&it.0[..], &it.1.answer].concat());
            prompt.truncate(random.usize(..600).min(400));
            if prompt.is_empty() || random.bool() {
                prompt.extend(message(random.u64(..), random.usize(1..120)));
            }
            let probe = rig.submit(&prompt, &message(random.u64(..), random.usize(1..80)));
            asked.push((prompt, probe));
            (0..random.usize(..60)).for_each(|_| rig.tick());
            if random.usize(..4) == 0 {
                asked.last().unwrap().1.seen.borrow_mut().hung_up = true;
            }
        }
        rig.drain();
        assert!(rig.scheduler.stats().cache.disk_bytes <= limit);
        let reused: usize =
            asked.iter().filter_map(|it| Some(it.1.seen.borrow().reuse?.tokens)).sum();
        assert!(reused > 500, "{family}: {reused}");
        for (prompt, probe) in &asked {
            let error = rig.error(prompt, probe);
            assert!(
                probe.seen.borrow().ending.is_some() && error == 0.0,
                "{family} {seed}: {error}"
            );
        }
    }
}
