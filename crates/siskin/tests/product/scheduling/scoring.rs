//! The logits of a prompt's own tokens are those of a cold run, whatever is cached or running.

use std::sync::Arc;

use siskin_engine::Backend;
use siskin_gpu::Gpu;
use siskin_model::Spec;

use super::{KINDS, Probe, ROOMY, Rig, Setup, TIGHT, cpu, message};
use crate::support::{adapters, fixture};

fn scoring(prompt: &[u32]) -> Probe {
    let probe = Probe { answer: vec![7, 8], seen: Default::default() };
    probe.seen.borrow_mut().wanted_scores = prompt.len() - 1;
    probe
}

impl Rig {
    fn submit_scoring(&mut self, prompt: &[u32]) -> Probe {
        let probe = scoring(prompt);
        self.scheduler.submit(prompt.into(), probe.clone());
        probe
    }

    fn check_scores(&mut self, prompt: &[u32], probe: &Probe) {
        let cold = scoring(prompt);
        self.cold.submit(prompt.into(), cold.clone());
        while self.cold.tick().is_empty() {}
        let (cold, seen) = (cold.seen.borrow(), probe.seen.borrow());
        assert_eq!(seen.scores.len(), prompt.len() - 1);
        assert!(seen.scores == cold.scores && seen.logits == cold.logits);
        // They are what a request that ends there samples from.
        for length in [1, prompt.len() / 2, prompt.len() - 1] {
            let shorter = Probe { answer: Vec::new(), seen: Default::default() };
            self.cold.submit(prompt[..length].into(), shorter.clone());
            while self.cold.tick().is_empty() {}
            assert!(shorter.seen.borrow().logits[0] == seen.scores[length - 1], "{length}");
        }
    }
}

fn check_beside_others<B: Backend + 'static>(family: &str, open: impl Fn(Arc<Spec>) -> B) {
    let mut rig = Rig::on(&fixture(family).join("hf"), ROOMY, None, open);
    let prompts = [message(0, 100), message(1, 2), message(2, 37)];
    rig.ask(&prompts[0], &[9]);
    let other = rig.submit(&message(3, 21), &[9]);
    let probes = prompts.each_ref().map(|prompt| rig.submit_scoring(prompt));
    rig.drain();
    for (prompt, probe) in prompts.iter().zip(&probes) {
        assert_eq!(probe.reuse().tokens, 0);
        rig.check_scores(prompt, probe);
    }
    assert_eq!(rig.error(&message(3, 21), &other), 0.0);
}

#[test]
fn prompts_that_share_a_step_are_scored_whole_although_they_are_cached() {
    KINDS.into_iter().for_each(|family| check_beside_others(family, cpu));
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn prompts_are_scored_alike_on_a_gpu() {
    for (_, adapter) in adapters() {
        check_beside_others("granite", |spec| {
            Gpu::new(spec, adapter.open().unwrap(), false).unwrap()
        });
    }
}

#[test]
fn a_prompt_is_scored_once_across_chunks_a_preemption_and_a_step_that_was_left() {
    for family in KINDS {
        let mut rig = Rig::new(family, Setup { slots: 2, ..TIGHT }, None);
        let chunk = rig.scheduler.runner().plan().chunk;
        let prompt = message(0, 2 * chunk + 20);
        // A client hangs up in the second chunk, which has no logits for the first.
        let left = rig.submit(&prompt, &[]);
        while left.seen.borrow().progress.last() <= Some(&chunk) {
            rig.tick();
        }
        left.seen.borrow_mut().hung_up = true;
        rig.tick();

        let probe = rig.submit_scoring(&prompt);
        while probe.seen.borrow().scores.is_empty() {
            rig.tick();
        }
        assert!(probe.reuse().resumed == 0 && rig.scheduler.preempt(), "{family}");
        rig.drain();
        rig.check_scores(&prompt, &probe);
    }
}
