//! Speculative decoding: a step takes some drafted tokens too, and verifies them in the same pass.
//!
//! Each token is still sampled from the model's own logits, in order, and a draft is kept only while
//! it agrees. So drafting changes how many steps an answer takes, and nothing else.

mod cost;
mod drafters;
mod policy;

use std::time::Instant;

use siskin_engine::{Executor, Result};

use self::drafters::run_model;
pub use self::drafters::{Draft, Drafter, PromptLookup, SimulatedDrafter};
use self::policy::{Choice, Policy, Source};

pub struct Speculator {
    drafter: Box<dyn Drafter>,
    policy: Policy,
}

/// A request that is about to decode.
pub(crate) struct Continuation<'a> {
    pub sequence: usize,
    /// The last has not been through the layers.
    pub tokens: &'a [u32],
    /// The most drafted tokens that it has room for.
    pub limit: usize,
}

/// What a step verifies, and what is needed to learn from it.
pub(crate) struct Proposal {
    source: Source,
    depths: Vec<usize>,
    /// By source, for each request. Those that are not verified still show whether they were right.
    drafts: [Vec<Draft>; 2],
    start: Instant,
}

impl Proposal {
    pub fn tokens(&self, request: usize) -> &[u32] {
        &self.drafts[self.source as usize][request].tokens[..self.depths[request]]
    }
}

impl Speculator {
    /// Verifies as many tokens as measure to pay, which may be none. They come from this drafter, or from
    /// the model's own if it has one.
    pub fn new(drafter: impl Drafter + 'static) -> Self {
        Self { drafter: Box::new(drafter), policy: Policy::default() }
    }

    /// Verifies as many as fit, so that no timing decides what a test covers.
    pub fn regardless_of_cost(drafter: impl Drafter + 'static) -> Self {
        Self { drafter: Box::new(drafter), policy: Policy::regardless_of_cost() }
    }

    /// Drafts up to `most` tokens in all.
    pub(crate) fn propose(
        &mut self,
        executor: &mut dyn Executor,
        requests: &[Continuation],
        most: usize,
    ) -> Result<Proposal> {
        let (start, has_model) = (Instant::now(), executor.has_drafter());
        let replaces_model = has_model && self.drafter.is_simulated();
        let mut propose = |request: &Continuation, most| self.drafter.propose(request.tokens, most);
        let found =
            requests.iter().map(|it| propose(it, if replaces_model { 0 } else { it.limit }));
        let found = Vec::from_iter(found);
        let limits = requests.iter().map(|it| if has_model { it.limit } else { 0 });
        let Choice { source, mut depths, model_depths } =
            self.policy.choose(&found, &Vec::from_iter(limits), most);

        let mut modelled = run_model(executor, requests, &model_depths)?;
        for (at, draft) in modelled.iter_mut().enumerate() {
            if replaces_model {
                draft.tokens = propose(&requests[at], draft.tokens.len()).tokens;
            }
            if source == Source::Model {
                depths[at] = depths[at].min(draft.tokens.len());
            }
        }
        // The time of a draft that only tests the model is no part of a plain step's.
        let start = if source == Source::Model { start } else { Instant::now() };
        Ok(Proposal { source, depths, drafts: [found, modelled], start })
    }

    /// Takes the tokens that each request then sampled.
    pub(crate) fn record(&mut self, proposal: &Proposal, sampled: &[Vec<u32>]) {
        let Proposal { source, depths, drafts, start } = proposal;
        self.policy.record_time(*source, depths.len(), depths.iter().sum(), start.elapsed());
        for (source, drafts) in Source::ALL.into_iter().zip(drafts) {
            for (draft, sampled) in drafts.iter().zip(sampled) {
                self.policy.record_tokens(source, draft, sampled);
            }
        }
    }
}
