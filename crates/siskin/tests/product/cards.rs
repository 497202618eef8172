//! A card that runs out of memory, cannot pin the host's, or is lost.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use siskin_engine::{Engine, Feed, Phase, Plan, Request, Result, Runner};
use siskin_gpu::{Batch, Buffer, Device, Facts, Fence, Gpu, HostMemory, Place};
use siskin_model::describe;
use siskin_store::Location;

use crate::support::{adapters, fixture};

/// A real device, with faults.
struct Faulty {
    device: Arc<dyn Device>,
    free_bytes: usize,
    allocated: AtomicUsize,
    pins: bool,
    lost: AtomicBool,
}

impl Device for Faulty {
    fn facts(&self) -> &Facts {
        self.device.facts()
    }
    fn allocate(&self, bytes: usize) -> Option<Buffer> {
        let fits = self.allocated.fetch_add(bytes, Relaxed) + bytes <= self.free_bytes;
        fits.then(|| self.device.allocate(bytes))?
    }
    fn share(&self, memory: &Arc<HostMemory>) -> Option<Buffer> {
        self.pins.then(|| self.device.share(memory))?
    }
    fn write(&self, target: Place, bytes: &[u8]) {
        self.device.write(target, bytes);
    }
    fn finish_writes(&self) {
        self.device.finish_writes();
    }
    fn copy(&self, source: Place, target: Place, bytes: usize, after: Fence) -> Fence {
        self.device.copy(source, target, bytes, after)
    }
    fn submit(&self, batch: &Batch) -> Fence {
        self.device.submit(batch)
    }
    fn submit_and_read(&self, batch: &Batch, source: Place, bytes: &mut [u8]) {
        self.device.submit_and_read(batch, source, bytes);
    }
    fn wait(&self, fence: Fence) {
        self.device.wait(fence);
    }
    fn failure(&self) -> Option<String> {
        self.lost.load(Relaxed).then(|| "it fell off the bus".into())
    }
}

fn cards(free_bytes: usize, pins: bool) -> impl Iterator<Item = Arc<Faulty>> {
    adapters().into_iter().map(move |(_, adapter)| {
        let (device, allocated, lost) = (adapter.open().unwrap(), 0.into(), false.into());
        Arc::new(Faulty { device, free_bytes, allocated, pins, lost })
    })
}

/// Loads a model with few slots on the card, and returns what the plan puts there too.
fn load(card: &Arc<Faulty>) -> Result<(Engine<Gpu>, u64)> {
    let location = Location::at(&fixture("gemma4/model.gguf")).unwrap();
    let (spec, storage) = describe(&location.checkpoint().unwrap()).unwrap();
    let spec = Arc::new(spec);
    let gpu = Gpu::new(spec.clone(), card.clone(), true)?;
    let plan = |card_budget| {
        let (budget, context) = (1 << 30, Some(64));
        let request = Request { budget, card_budget, context, sequences: 1, ..Request::default() };
        Plan::new(&spec, &storage, &gpu, request)
    };
    let plan = (1..).find_map(|pages: u64| plan(Some(pages << 14)).ok()).unwrap();
    let parts = plan.decoding(&gpu);
    let engine =
        Engine::load(spec.clone(), &storage, &location.folder, gpu, plan, Default::default())?;
    Ok((engine, parts.total() - parts.program))
}

fn logits(engine: &mut Engine<Gpu>) -> Result<Vec<f32>> {
    engine.step(Phase::Prefill, &[Feed { sequence: 0, tokens: &[5, 6, 7, 8, 9] }])?;
    engine.step(Phase::Decode, &[Feed { sequence: 0, tokens: &[5] }])?;
    Ok(engine.logits(&[0])?.into())
}

#[test]
fn a_card_that_is_full_names_the_flag_to_lower() {
    for card in cards(1000, true) {
        let error = load(&card).err().unwrap().to_string();
        assert!(error.contains("out of memory") && error.contains("Lower --"), "{error}");
    }
}

#[test]
fn a_card_gets_what_the_plan_says_and_the_same_answer_without_pinned_memory() {
    for pair in cards(usize::MAX, true).zip(cards(usize::MAX, false)) {
        let [pinned, copied] = <[_; 2]>::from(pair).map(|card| {
            let (mut engine, planned) = load(&card).unwrap();
            let logits = logits(&mut engine).unwrap();
            assert!(engine.statistics().total().copied_bytes > 0);
            assert!(card.allocated.load(Relaxed) as u64 <= planned, "{:?}", card.allocated);
            logits
        });
        assert_eq!(pinned, copied);
    }
}

#[test]
fn a_card_that_is_lost_ends_the_run_with_its_cause() {
    for card in cards(usize::MAX, true) {
        let (mut engine, _) = load(&card).unwrap();
        card.lost.store(true, Relaxed);
        let error = logits(&mut engine).unwrap_err().to_string();
        assert!(error.contains("fell off the bus") && error.contains("--device cpu"), "{error}");
    }
}
