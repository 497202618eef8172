//! Decides how many drafted tokens a step verifies, from their measured cost and acceptance.
//!
//! A draft that is not verified can still be compared with the token that is sampled. That costs
//! nothing for one from the context, and a pass of the drafter for one from the model. Cost takes steps
//! with drafts and without.

use std::time::Duration;

use super::cost::Cost;
use super::drafters::{Draft, LONGEST_MATCH};

/// The weights of the latest sample in the moving averages.
const ACCEPTANCE_RATE: f64 = 1.0 / 32.0;
const TIME_RATE: f64 = 0.25;
/// The first estimate of acceptance counts as this many samples, so that real ones soon outweigh it.
const PRIOR_SAMPLES: f64 = 2.0;
/// What a model's drafts are taken to be worth until that has been measured.
const FIRST_MODEL_ACCEPTANCE: f64 = 0.7;
/// After this many steps with drafts comes one without, to time it.
const LONGEST_RUN: usize = 24;
/// After this many steps without it, the model's drafter guesses one token, to tell how good it is now.
const LONGEST_REST: usize = 8;
/// Drafts must promise this much more than they cost, since both are estimates.
const MARGIN: f64 = 1.2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Context,
    Model,
}

impl Source {
    pub const ALL: [Self; 2] = [Self::Context, Self::Model];
}

pub struct Choice {
    pub source: Source,
    /// For each request, the tokens to verify.
    pub depths: Vec<usize>,
    /// Those that the model is to draft.
    pub model_depths: Vec<usize>,
}

/// What is known of one source.
struct Estimates {
    /// By the length of the match and of the draft so far: the chance that the next token is right.
    acceptance: [f64; LONGEST_MATCH + 1],
    /// How many samples each of those rests on.
    samples: [f64; LONGEST_MATCH + 1],
    /// Longer ones count as this. A model's drafts have just one estimate, which then has all the samples.
    longest: usize,
    cost: Cost,
}

impl Estimates {
    fn new(longest: usize, acceptance: impl Fn(usize) -> f64) -> Self {
        let (acceptance, samples) = (std::array::from_fn(acceptance), [PRIOR_SAMPLES; _]);
        Self { acceptance, samples, longest, cost: Cost::default() }
    }

    /// How many tokens of each draft to verify, with `most` in all, and the speed that this promises. A
    /// draft is the length of its match, and its own. It adds the likeliest next token again and again,
    /// and keeps the fastest of those choices. If rows are `free`, that is the last.
    fn depths(&self, drafts: &[[usize; 2]], most: usize, free: bool) -> (Vec<usize>, f64) {
        let mut depths = vec![0; drafts.len()];
        // The chance that all of a draft so far is right.
        let mut chances = vec![1.0; drafts.len()];
        let (mut best, mut gain) = ((depths.clone(), 1.0), 0.0);
        // To learn that drafts do not pay should cost little.
        let most = if free || self.cost.is_known() { most } else { most.min(1) };
        for rows in 1..=most {
            let open = (0..drafts.len()).filter(|&at| depths[at] < drafts[at][1]);
            let next = open.map(|at| {
                (at, chances[at] * self.acceptance[self.longest.min(drafts[at][0] + depths[at])])
            });
            let Some((at, chance)) = next.max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            (depths[at], chances[at]) = (depths[at] + 1, chance);
            gain += chance / drafts.len() as f64;
            let cost = if free { 0.0 } else { self.cost.of(rows) };
            let speed = (1.0 + gain) / (1.0 + cost);
            if gain >= MARGIN * cost && speed >= best.1 {
                best = (depths.clone(), speed);
            }
        }
        best
    }
}

pub struct Policy {
    sources: [Estimates; 2],
    /// The seconds of a step without drafts, and the requests that it has.
    plain_step: Option<(f64, usize)>,
    steps_with_drafts: usize,
    steps_without_model: usize,
    ignores_cost: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            sources: [
                Estimates::new(LONGEST_MATCH, |matched| matched as f64 / (matched as f64 + 4.0)),
                Estimates::new(0, |_| FIRST_MODEL_ACCEPTANCE),
            ],
            plain_step: None,
            steps_with_drafts: 0,
            steps_without_model: 0,
            ignores_cost: false,
        }
    }
}

impl Policy {
    pub fn regardless_of_cost() -> Self {
        Self { ignores_cost: true, ..Self::default() }
    }

    /// Chooses between the drafts that were `found` in the context, and as many as the model could draft.
    pub fn choose(&mut self, found: &[Draft], model_limits: &[usize], most: usize) -> Choice {
        let is_timed = self.plain_step.is_some_and(|(_, requests)| requests == found.len());
        let free = self.ignores_cost;
        let most =
            if free || (is_timed && self.steps_with_drafts < LONGEST_RUN) { most } else { 0 };
        let found = Vec::from_iter(found.iter().map(|draft| [draft.matched, draft.tokens.len()]));
        let possible = Vec::from_iter(model_limits.iter().map(|&limit| [0, limit]));
        let (depths, speed) = self.sources[Source::Context as usize].depths(&found, most, free);
        let (model_depths, model_speed) =
            self.sources[Source::Model as usize].depths(&possible, most, free);
        if model_depths.iter().any(|&depth| depth > 0) && (model_speed > speed || free) {
            self.steps_without_model = 0;
            return Choice { source: Source::Model, depths: model_depths.clone(), model_depths };
        }
        self.steps_without_model += 1;
        let probes = self.steps_without_model.is_multiple_of(LONGEST_REST);
        let model_depths = model_limits.iter().map(|&limit| limit.min(probes.into())).collect();
        Choice { source: Source::Context, depths, model_depths }
    }

    /// Compares a draft with the tokens that were then sampled, up to its first wrong one.
    pub fn record_tokens(&mut self, source: Source, draft: &Draft, sampled: &[u32]) {
        let Estimates { acceptance, samples, longest, .. } = &mut self.sources[source as usize];
        for (at, (drafted, sampled)) in draft.tokens.iter().zip(sampled).enumerate() {
            let class = (draft.matched + at).min(*longest);
            samples[class] += 1.0;
            let rate = samples[class].recip().max(ACCEPTANCE_RATE);
            acceptance[class] += rate * (f64::from(drafted == sampled) - acceptance[class]);
            if drafted != sampled {
                return;
            }
        }
    }

    /// The time includes the drafting.
    pub fn record_time(&mut self, source: Source, requests: usize, rows: usize, time: Duration) {
        let seconds = time.as_secs_f64();
        let plain = self.plain_step.filter(|it| it.1 == requests).map_or(seconds, |it| it.0);
        if rows == 0 {
            self.plain_step = Some((plain + TIME_RATE * (seconds - plain), requests));
            self.sources.iter_mut().for_each(|it| it.cost.age());
            self.steps_with_drafts = 0;
        } else {
            self.sources[source as usize].cost.record(rows, seconds / plain - 1.0);
            self.steps_with_drafts += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::speculation::{Drafter, SimulatedDrafter};

    /// What a pass of the model's drafter costs, as a share of a step.
    const DRAFTER_COST: f64 = 0.04;

    /// The speed, against not drafting, on a machine where drafted rows add these shares of a step. The
    /// first step of each size takes `setup` more.
    fn simulate(from: Source, tokens: usize, acceptance: f64, costs: [f64; 8], setup: f64) -> f64 {
        let mut setups = [0, 1, 1, 1, 1, 1, 1, 1].map(|it| setup * f64::from(it));
        let script = Vec::from_iter(0..3000);
        let mut drafter = SimulatedDrafter::new(vec![script.clone()], acceptance);
        let (mut policy, mut noise) = (Policy::default(), fastrand::Rng::with_seed(1));
        let (mut length, mut total) = (1, 0.0);
        let limits = Source::ALL.map(|source| if source == from { 7 } else { 0 });
        while length < tokens {
            let mut draft = drafter.propose(&script[..length], limits[0]);
            let choice = policy.choose(std::slice::from_ref(&draft), &limits[1..], 7);
            let (depth, passes) = (choice.depths[0], choice.model_depths[0]);
            if from == Source::Model {
                draft = Draft { matched: 0, ..drafter.propose(&script[..length], passes) };
                total += if depth == 0 { DRAFTER_COST * passes as f64 } else { 0.0 };
            }
            let pairs = draft.tokens[..depth].iter().zip(&script[length..]);
            let sampled = 1 + pairs.take_while(|(a, b)| a == b).count();
            let time = (1.0 + costs[depth]) * (0.85 + 0.3 * noise.f64());
            let time = time + std::mem::take(&mut setups[depth]);
            policy.record_tokens(from, &draft, &script[length..][..sampled]);
            policy.record_time(choice.source, 1, depth, Duration::from_secs_f64(time));
            (length, total) = (length + sampled, total + time);
        }
        length as f64 / total
    }

    fn even(row_cost: f64) -> [f64; 8] {
        std::array::from_fn(|rows| row_cost * rows as f64)
    }

    fn best_speed(acceptance: f64, costs: [f64; 8]) -> f64 {
        let tokens = |depth| (0..=depth).map(|it| acceptance.powi(it)).sum::<f64>();
        (0..).zip(costs).map(|(depth, cost)| tokens(depth) / (1.0 + cost)).fold(0.0, f64::max)
    }

    #[test]
    fn it_comes_near_the_best_depth_and_loses_little_where_none_pays() {
        for acceptance in [0.0, 0.3, 0.6, 0.8, 0.97] {
            for costs in [0.05, 0.2, 0.4, 0.8, 1.2].map(even) {
                let best = best_speed(acceptance, costs);
                for source in Source::ALL {
                    let actual = simulate(source, 2900, acceptance, costs, 0.0);
                    let least = (0.9 * best).max(0.97);
                    assert!(
                        actual >= least,
                        "{source:?}, {acceptance}, {costs:?}: {actual} of {best}"
                    );
                }
            }
        }
    }

    /// On a card the first drafted row costs more than the next, a fifth row starts a second batch, and
    /// each size of step is built once.
    #[test]
    fn it_comes_near_the_best_depth_where_rows_cost_unevenly() {
        let costs = [0.0, 0.39, 0.65, 0.86, 1.4, 1.7, 1.9, 2.1];
        for acceptance in [0.8, 0.9] {
            let best = best_speed(acceptance, costs);
            for source in Source::ALL {
                let actual = simulate(source, 2900, acceptance, costs, 0.7);
                assert!(actual >= 0.94 * best, "{source:?}, {acceptance}: {actual} of {best}");
            }
        }
    }

    #[test]
    fn a_long_match_in_the_context_is_preferred_to_the_model_and_a_short_one_is_not() {
        let mut policy = Policy::default();
        policy.record_time(Source::Context, 1, 0, Duration::from_secs(1));
        for (matched, expected) in [(LONGEST_MATCH, Source::Context), (1, Source::Model)] {
            let found = Draft { tokens: vec![0; 7], matched };
            assert_eq!(policy.choose(&[found], &[7], 7).source, expected);
        }
    }

    #[test]
    fn a_short_answer_loses_little_while_it_learns_that_drafts_are_wrong() {
        for acceptance in [0.0, 0.3] {
            for source in Source::ALL {
                let speed = simulate(source, 128, acceptance, even(0.4), 0.0);
                assert!(speed >= 0.97, "{source:?}, {acceptance}: {speed}");
            }
        }
    }
}
