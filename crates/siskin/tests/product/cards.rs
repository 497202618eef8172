//! GPUs that cannot be had here, as faults in one that can: too little memory, limits on pinning,
//! work that is aborted without a word, and a watchdog.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use siskin_engine::{
    DeviceError, Engine, Error, Executor, InputSpan, KvCache, Monitor, Phase, Plan, PlanRequest,
    Result,
};
use siskin_gpu::{
    Address, Buffer, Device, Dispatch, Fence, Gpu, HostPages, Kernel, Memory, Properties, Region,
    Submission,
};
use siskin_model::{Spec, Storage, describe};
use siskin_store::Location;

use crate::support::{adapters, fixture};

const MODEL: &str = "gemma4/model.gguf";

/// What an aborted submission leaves behind.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Abort {
    /// None of its kernels ran.
    Kernels,
    /// Only the first half of them did.
    Halfway,
    /// Nothing was copied back.
    Readback,
    /// Zeros were.
    Zeros,
}

#[derive(Clone, Copy, Default)]
struct Faults {
    free_bytes: Option<usize>,
    /// The driver refuses to pin more.
    pinnable_bytes: Option<usize>,
    /// Whether what is pinned is charged to the card, as on Windows.
    pinning_takes_memory: bool,
    /// The submission with this index is aborted.
    abort: Option<(usize, Abort)>,
    /// Multiply-adds a second.
    speed: Option<f64>,
}

/// A real device, with faults.
struct Faulty {
    device: Arc<dyn Device>,
    properties: Properties,
    faults: Faults,
    allocated: AtomicUsize,
    pinned: AtomicUsize,
    refused_pins: AtomicUsize,
    submissions: AtomicUsize,
    aborted: AtomicBool,
    /// The multiply-adds of the longest submission.
    longest: AtomicU64,
    lost: AtomicBool,
}

impl Faulty {
    fn fits(&self, bytes: usize) -> bool {
        let pinned = usize::from(self.faults.pinning_takes_memory) * self.pinned.load(Relaxed);
        self.faults.free_bytes.is_none_or(|it| self.allocated.load(Relaxed) + pinned + bytes <= it)
    }

    /// Takes as long as a slow GPU would, and gives what runs of a submission.
    fn run<'a>(&self, submission: &Submission<'a>) -> (Submission<'a>, Option<Abort>) {
        let work = submission.dispatches.iter().map(multiply_adds).sum();
        self.longest.fetch_max(work, Relaxed);
        if let Some(speed) = self.faults.speed {
            std::thread::sleep(Duration::from_secs_f64(work as f64 / speed));
        }
        let index = self.submissions.fetch_add(1, Relaxed);
        let abort = self.faults.abort.filter(|it| it.0 == index).map(|it| it.1);
        let count = match abort {
            Some(Abort::Kernels) => 0,
            Some(Abort::Halfway) => submission.dispatches.len() / 2,
            _ => submission.dispatches.len(),
        };
        self.aborted.fetch_or(count < submission.dispatches.len(), Relaxed);
        (Submission { dispatches: &submission.dispatches[..count], ..*submission }, abort)
    }
}

/// From a dispatch's own extent, and so independent of the back end's estimates.
fn multiply_adds(dispatch: &Dispatch) -> u64 {
    let threads: u64 = dispatch.extent.map(u64::from).iter().product();
    match dispatch.kernel {
        Kernel::Gemm(_, params) | Kernel::Gemv(_, params) => {
            threads * u64::from(params.operand.columns)
        }
        // A row sees half of its ring, on average.
        Kernel::Attention(heads, params) => {
            threads * u64::from(64 * params.ring_tiles) * (heads.group() * heads.size) as u64
        }
        _ => 0,
    }
}

impl Device for Faulty {
    fn properties(&self) -> &Properties {
        &self.properties
    }
    fn allocate(&self, bytes: usize) -> Option<Buffer> {
        self.fits(bytes).then(|| self.allocated.fetch_add(bytes, Relaxed))?;
        self.device.allocate(bytes)
    }
    fn share(&self, memory: &Arc<HostPages>) -> Option<Buffer> {
        let bytes = memory.bytes().len();
        if self.faults.pinnable_bytes.is_some_and(|it| self.pinned.load(Relaxed) + bytes > it)
            || self.faults.pinning_takes_memory && !self.fits(bytes)
        {
            self.refused_pins.fetch_add(1, Relaxed);
            return None;
        }
        self.pinned.fetch_add(bytes, Relaxed);
        self.device.share(memory)
    }
    fn write(&self, target: Address, bytes: &[u8]) {
        self.device.write(target, bytes);
    }
    fn clear(&self, regions: &[Region]) {
        self.device.clear(regions);
    }
    fn finish_writes(&self) {
        self.device.finish_writes();
    }
    fn copy(&self, source: Address, target: Address, bytes: usize, after: Fence) -> Fence {
        self.device.copy(source, target, bytes, after)
    }
    fn submit(&self, submission: &Submission) -> Fence {
        self.device.submit(&self.run(submission).0)
    }
    fn submit_and_read(&self, submission: &Submission, reads: &mut [(Address, &mut [u8])]) {
        let (submission, abort) = self.run(submission);
        if let Some(Abort::Readback | Abort::Zeros) = abort {
            self.aborted.store(true, Relaxed);
            self.device.wait(self.device.submit(&submission));
            reads.iter_mut().filter(|_| abort == Some(Abort::Zeros)).for_each(|it| it.1.fill(0));
        } else {
            self.device.submit_and_read(&submission, reads);
        }
    }
    fn wait(&self, fence: Fence) {
        self.device.wait(fence);
    }
    fn failure(&self) -> Option<String> {
        self.lost.load(Relaxed).then(|| "it fell off the bus".into())
    }
}

fn devices() -> impl Iterator<Item = Arc<dyn Device>> {
    adapters().into_iter().map(|(_, adapter)| adapter.open().unwrap())
}

fn faulty(
    device: &Arc<dyn Device>,
    faults: Faults,
    change: impl FnOnce(&mut Properties),
) -> Arc<Faulty> {
    let mut properties = device.properties().clone();
    change(&mut properties);
    Arc::new(Faulty {
        device: device.clone(),
        properties,
        faults,
        allocated: 0.into(),
        pinned: 0.into(),
        refused_pins: 0.into(),
        submissions: 0.into(),
        aborted: false.into(),
        longest: 0.into(),
        lost: false.into(),
    })
}

fn sound(device: &Arc<dyn Device>) -> Arc<Faulty> {
    faulty(device, Faults::default(), |_| {})
}

fn model(name: &str) -> (Location, Arc<Spec>, Storage) {
    let location = Location::at(&fixture(name)).unwrap();
    let (spec, storage) = describe(&location.checkpoint().unwrap()).unwrap();
    (location, Arc::new(spec), storage)
}

fn request(budget: u64, context: Option<usize>) -> PlanRequest {
    PlanRequest { budget, context, sequences: 1, ..PlanRequest::default() }
}

/// Loads a model with few slots on the card, and returns what the plan puts there too.
fn load_pinning(card: &Arc<Faulty>, most: u64) -> Result<(Engine<Gpu>, u64)> {
    let (location, spec, storage) = model(MODEL);
    let gpu = Gpu::new(spec.clone(), card.clone(), true)?.pinning_at_most(most);
    let plan = |card_budget| {
        Plan::new(&spec, &storage, &gpu, PlanRequest { card_budget, ..request(1 << 30, Some(64)) })
    };
    let plan = (1..).find_map(|pages: u64| plan(Some(pages << 14)).ok()).unwrap();
    let parts = plan.decoding(&gpu);
    let engine =
        Engine::load(spec.clone(), &storage, &location.folder, gpu, plan, Default::default())?;
    Ok((engine, parts.total() - parts.program))
}

fn load(card: &Arc<Faulty>) -> Result<Engine<Gpu>> {
    Ok(load_pinning(card, u64::MAX)?.0)
}

fn load_whole(device: &Arc<Faulty>, name: &str) -> Engine<Gpu> {
    let (location, spec, storage) = model(name);
    let gpu = Gpu::new(spec.clone(), device.clone(), false).unwrap();
    let plan = Plan::new(&spec, &storage, &gpu, request(2 << 30, Some(256))).unwrap();
    Engine::load(spec, &storage, &location.folder, gpu, plan, Default::default()).unwrap()
}

fn logits_after(engine: &mut Engine<Gpu>, tokens: &[u32]) -> Result<Vec<f32>> {
    engine.step(Phase::Prefill, &[InputSpan { sequence: 0, tokens }])?;
    let mut logits = engine.logits(&[0])?.to_vec();
    engine.step(Phase::Decode, &[InputSpan { sequence: 0, tokens: &[5] }])?;
    logits.extend(&*engine.logits(&[0])?);
    Ok(logits)
}

fn logits(engine: &mut Engine<Gpu>) -> Result<Vec<f32>> {
    logits_after(engine, &[5, 6, 7, 8, 9])
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_card_that_is_full_is_out_of_memory() {
    for device in devices() {
        let card = faulty(&device, Faults { free_bytes: Some(1000), ..Faults::default() }, |_| {});
        let error = load(&card).err().unwrap();
        assert!(matches!(error, Error::Device(DeviceError::OutOfMemory { .. })), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_card_gets_what_the_plan_says_and_the_same_answer_whatever_can_be_pinned() {
    for device in devices() {
        let run = |faults, most| {
            let card = faulty(&device, faults, |_| {});
            let (mut engine, planned) = load_pinning(&card, most).unwrap();
            let logits = logits(&mut engine).unwrap();
            assert!(engine.statistics().total().copied_bytes > 0);
            assert!(card.allocated.load(Relaxed) as u64 <= planned, "{:?}", card.allocated);
            (logits, card)
        };
        let (expected, ample) = run(Faults::default(), u64::MAX);
        let (all, allocated) = (ample.pinned.load(Relaxed), ample.allocated.load(Relaxed));
        for limit in [0, all - 1] {
            let (logits, card) = run(Faults::default(), limit as u64);
            assert!(logits == expected && card.pinned.load(Relaxed) <= limit);
            assert_eq!(card.pinned.load(Relaxed) > 0, limit > 0);

            let (logits, card) =
                run(Faults { pinnable_bytes: Some(limit), ..Faults::default() }, u64::MAX);
            assert!(logits == expected && card.refused_pins.load(Relaxed) == 1);
        }
        let free_bytes = Some(allocated);
        let charged = Faults { free_bytes, pinning_takes_memory: true, ..Faults::default() };
        assert_eq!(run(charged, u64::MAX).0, expected);
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_card_that_is_lost_ends_the_run_with_its_cause() {
    for device in devices() {
        let card = sound(&device);
        let mut engine = load(&card).unwrap();
        card.lost.store(true, Relaxed);
        let error = logits(&mut engine).unwrap_err();
        assert!(matches!(error, Error::Device(DeviceError::Lost { .. })), "{error}");
        assert!(error.to_string().contains("fell off the bus"), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn whichever_submission_is_aborted_nothing_stale_is_returned() {
    for device in devices() {
        let run = |abort| {
            let faults = Faults { abort, ..Faults::default() };
            let card = faulty(&device, faults, |it| it.stops_at_failure = false);
            let mut engine = load_whole(&card, MODEL);
            let outcome = logits(&mut engine).and_then(|_| {
                let mut position = vec![0; 4 * 2 * 16];
                engine.snapshot(0, 0, 0..1, &mut position)
            });
            (outcome, card, engine)
        };
        let (outcome, card, _) = run(None);
        outcome.unwrap();
        for kind in [Abort::Kernels, Abort::Halfway, Abort::Readback, Abort::Zeros] {
            let mut failures = 0;
            for index in 0..card.submissions.load(Relaxed) {
                let (outcome, card, _) = run(Some((index, kind)));
                assert_eq!(outcome.is_err(), card.aborted.load(Relaxed), "{kind:?} {index}");
                if let Err(error) = outcome {
                    assert!(error.to_string().contains("aborted some work"), "{error}");
                    failures += 1;
                }
            }
            assert!(failures >= 3, "{kind:?}");
        }
        // Keys and values may be missing from then on, so a later step must fail too.
        let (_, _, mut engine) = run(Some((0, Abort::Kernels)));
        engine.clear(0).unwrap();
        assert!(logits(&mut engine).is_err());
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_readback_is_checked_even_where_the_driver_reports_failures() {
    for device in devices() {
        let faults = Faults { abort: Some((0, Abort::Kernels)), ..Faults::default() };
        let card = faulty(&device, faults, |it| it.stops_at_failure = true);
        let error = logits(&mut load_whole(&card, MODEL)).unwrap_err().to_string();
        assert!(error.contains("aborted some work"), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_slow_gpu_gets_short_batches_and_the_same_answer() {
    const SPEED: f64 = 5e6;
    let tokens = Vec::from_iter((0..200).map(|at| 5 + at * 7 % 300));
    for device in devices() {
        for name in [MODEL, "qwen35moe/hf"] {
            let fast = sound(&device);
            let expected = logits_after(&mut load_whole(&fast, name), &tokens).unwrap();
            let faults = Faults { speed: Some(SPEED), ..Faults::default() };
            let slow = faulty(&device, faults, |it| it.submission_work = 400_000);
            assert_eq!(logits_after(&mut load_whole(&slow, name), &tokens).unwrap(), expected);
            let [uncut, cut] = [fast, slow].map(|it| it.longest.load(Relaxed) as f64 / SPEED);
            assert!(cut < 0.7 && uncut > 1.5, "{name}: {cut} s against {uncut} s");
        }
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_gpu_that_shares_memory_stays_in_its_working_set_and_grows_its_context() {
    let (_, spec, storage) = model(MODEL);
    for device in devices() {
        let plan = |working_set_bytes, max_buffer_bytes| {
            let mac = faulty(&device, Faults::default(), |it| {
                let memory = Memory::Shared { in_place: true };
                *it = Properties { memory, working_set_bytes, max_buffer_bytes, ..it.clone() };
            });
            let gpu = Gpu::new(spec.clone(), mac, false).unwrap();
            let plan = Plan::new(&spec, &storage, &gpu, request(128 << 30, None))?;
            Result::Ok((plan.context, plan.host(&gpu).budget, plan.prefilling(&gpu).total()))
        };
        assert_eq!(plan(None, 1 << 30).unwrap().0, spec.max_context);
        // The full layer takes 128 bytes a position.
        assert_eq!(plan(None, 8191 * 128).unwrap().0, 4096);
        let (_, budget, taken) = plan(Some(500 << 20), 1 << 30).unwrap();
        assert!(budget == 500 << 20 && taken <= budget);
        let error: Error = plan(Some(100 << 20), 1 << 30).unwrap_err();
        assert!(error.to_string().contains("only 100 MiB"), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn weights_are_copied_where_shared_memory_is_refused() {
    let (location, spec, storage) = model(MODEL);
    for device in devices() {
        let faults = Faults { pinnable_bytes: Some(0), ..Faults::default() };
        let mac = faulty(&device, faults, |it| it.memory = Memory::Shared { in_place: true });
        let gpu = Gpu::new(spec.clone(), mac.clone(), false).unwrap();
        let plan = |pages: u64| Plan::new(&spec, &storage, &gpu, request(pages << 14, Some(64)));
        let plan = (16_000..).find_map(|pages| plan(pages).ok()).unwrap();
        let (folder, reading) = (&location.folder, Default::default());
        let mut engine = Engine::load(spec.clone(), &storage, folder, gpu, plan, reading).unwrap();
        assert!(mac.refused_pins.load(Relaxed) > 0);
        assert_eq!(
            logits(&mut engine).unwrap(),
            logits(&mut load(&sound(&device)).unwrap()).unwrap()
        );
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn another_driver_or_gpu_has_another_identity() {
    let (_, spec, _) = model(MODEL);
    for device in devices() {
        let identity = |change: fn(&mut Properties)| {
            let gpu = Gpu::new(spec.clone(), faulty(&device, Faults::default(), change), false);
            gpu.unwrap().arithmetic()
        };
        assert!(device.properties().driver.contains(|it: char| it.is_ascii_digit()));
        assert_eq!(identity(|_| {}), identity(|it| it.submission_work += 1));
        assert_ne!(identity(|_| {}), identity(|it| it.driver += ".1"));
        assert_ne!(identity(|_| {}), identity(|it| it.kernels += " and matrices"));
        assert_ne!(identity(|_| {}), identity(|it| it.description += " Ti"));
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn the_disk_can_be_timed_whichever_weights_a_card_streams() {
    let (location, spec, storage) = model("llama/hf");
    for device in devices() {
        let mut seen = Vec::new();
        for pages in 1.. {
            let gpu = Gpu::new(spec.clone(), device.clone(), true).unwrap();
            let request =
                PlanRequest { card_budget: Some(pages << 12), ..request(1 << 30, Some(64)) };
            let Ok(plan) = Plan::new(&spec, &storage, &gpu, request) else { continue };
            let parts = plan.decoding(&gpu);
            if !seen.contains(&parts.resident_units) {
                seen.push(parts.resident_units);
                let engine = Engine::load(
                    spec.clone(),
                    &storage,
                    &location.folder,
                    gpu,
                    plan,
                    Default::default(),
                );
                assert!(engine.unwrap().disk_bandwidth().unwrap() > 0.0);
            }
            if parts.stream_slots == 0 {
                break;
            }
        }
        assert!(seen.len() > 2, "{seen:?}");
    }
}
