use std::time::{Duration, Instant};

use serde::Serialize;
use siskin_engine::{LayerProfile, Profile, Stage, Statistics};
use siskin_pager::Access;
use siskin_runtime::{
    Ending, Events, Prompt, Request, Sampler, SamplingParams, SimulatedDrafter, Speculator,
};

use crate::advice::Internal;
use crate::task::ModelTask;
use crate::{Error, ErrorKind, Io, Model, Result};

/// The most tokens that a warm-up prefills.
const WARM_UP_PROMPT_TOKENS: usize = 256;
/// The most tokens that a warm-up decodes.
const WARM_UP_GEN_TOKENS: usize = 16;

/// What to time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchOptions {
    /// 1,024 by default.
    pub prompt_tokens: usize,
    /// 64 by default.
    pub gen_tokens: usize,
    /// Whether to fill the caches first, and run other tokens untimed.
    pub warm: bool,
    /// The requests that run at once, each with those numbers of tokens. 1 by default. The model
    /// must have been loaded with a [`parallel`](crate::LoadOptions::parallel) of at least this.
    pub concurrency: usize,
    /// Replaces drafts by tokens that are right this often, from 0 to 1. A model's drafter still runs, for
    /// its cost.
    pub draft_acceptance: Option<f64>,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self {
            prompt_tokens: 1024,
            gen_tokens: 64,
            warm: false,
            concurrency: 1,
            draft_acceptance: None,
        }
    }
}

/// A model's speed, in total over the requests. It serializes as `siskin bench` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchReport {
    /// From opening the model to being ready for a prompt.
    pub load_seconds: f64,
    /// The prompt's speed.
    pub prefill_tokens_per_second: f64,
    /// The speed of the tokens after it.
    pub decode_tokens_per_second: f64,
    /// The drafted tokens that were verified.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
    /// The share of decoding's experts that were in memory, the host's or a card's.
    pub hit_rate: f64,
    /// Read from disk for each decoded token.
    pub read_bytes_per_token: u64,
    /// Weights sent to a card for each decoded token, from the disk or the host's memory.
    pub bus_bytes_per_token: Option<u64>,
    /// Read from disk for the prompt.
    pub prefill_read_bytes: u64,
    /// The share of decoding's time spent waiting for the disk with nothing to compute.
    pub stall_share: f64,
    /// The part of `read_bytes_per_token` that was prefetched and not used.
    pub wasted_bytes_per_token: u64,
    /// Whether reads were direct or buffered.
    pub io: Io,
    /// How fast random experts, or a dense model's layers, arrive when nothing else runs.
    pub disk_bytes_per_second: f64,
    /// How fast the CPU's threads can merely read the weights. It is not measured on a GPU.
    pub memory_bytes_per_second: Option<f64>,
    /// A decoded token's time, part by part.
    pub phases: Vec<TokenPhase>,
    /// How each layer's router chose while decoding. A dense model has none, and a GPU that
    /// holds every expert does not tell.
    pub routing: Vec<LayerRouting>,
}

/// A part of a decoded token's time.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TokenPhase {
    /// `attention` (with delta nets), `router`, `dense_mlp`, `experts`, `head`, `stall` or `other`
    /// (with the scheduler, the sampler and the detokenizer).
    pub name: String,
    /// Its time.
    pub seconds: f64,
    /// The weights that it goes through.
    pub weight_bytes: u64,
}

/// The choices of one layer's router.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerRouting {
    /// The share of a token's experts that the token before did not use.
    pub change_rate: f64,
    /// The share that was in memory.
    pub hit_rate: f64,
    /// The tokens that used each expert.
    pub uses: Vec<u64>,
}

impl LayerRouting {
    fn new(LayerProfile { traffic, changes, uses }: LayerProfile) -> Self {
        let change_rate = changes as f64 / traffic.uses.max(1) as f64;
        Self { change_rate, hit_rate: traffic.hit_rate(), uses }
    }
}

/// One request's seeded random tokens.
struct Script {
    prompt: Vec<u32>,
    answer: Vec<u32>,
}

/// What one phase of a run took.
struct Measured {
    time: Duration,
    statistics: Statistics,
}

impl Model {
    /// Times requests on their whole path: the scheduler, the sampler with a temperature of 1, a
    /// top-k of 64 and a top-p of 0.95, and the detokenizer if the model has one. Prompts are seeded
    /// random tokens, and each sampled token is replaced by another such: a model's own output
    /// tends to loop, which would flatter the cache. Afterwards the cache of experts is cold.
    pub fn bench(&mut self, options: &BenchOptions) -> Result<BenchReport> {
        let BenchOptions { prompt_tokens, gen_tokens, warm, concurrency, draft_acceptance } =
            *options;
        if let Some(share) = draft_acceptance.filter(|share| !(0.0..=1.0).contains(share)) {
            let (option, problem) =
                ("BenchOptions::draft_acceptance", format!("is {share}, and must be from 0 to 1."));
            return Err(Error::invalid_option("--draft-acceptance", option, problem));
        }
        if prompt_tokens == 0 || gen_tokens == 0 || concurrency == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "there is nothing to time.").advise(
                "--prompt-tokens, --gen-tokens and --concurrency must be 1 or more.",
                "`BenchOptions::prompt_tokens`, `gen_tokens` and `concurrency` must be 1 or more.",
            ));
        }
        if concurrency > self.plan.parallel {
            let cause = format!(
                "{concurrency} requests are to run at once, but the plan runs only {}.",
                self.plan.parallel
            );
            return Err(Error::new(ErrorKind::InvalidInput, cause).advise(
                "Lower --concurrency or --context, or give more memory.",
                "Lower `BenchOptions::concurrency` or the context, or give more memory.",
            ));
        }
        self.check_fits(prompt_tokens.saturating_add(gen_tokens))?;
        if warm {
            let prompt_tokens = prompt_tokens.min(WARM_UP_PROMPT_TOKENS);
            let gen_tokens = gen_tokens.min(WARM_UP_GEN_TOKENS);
            self.measure(&self.scripts(1, concurrency, prompt_tokens, gen_tokens))?;
            self.runner().warm(&|| true).map_err(Internal::public)?;
        }
        let scripts = self.scripts(0, concurrency, prompt_tokens, gen_tokens);
        let before = self.scheduler.stats();
        let (prefill, decode, profile) = match draft_acceptance {
            Some(acceptance) => self.measure_with_drafts(&scripts, acceptance)?,
            None => self.measure(&scripts)?,
        };
        let after = self.scheduler.stats();
        let prompt_tokens = concurrency * prompt_tokens;
        let gen_tokens = concurrency * gen_tokens;

        let traffic = decode.statistics.total();
        let mut phases =
            Vec::from(Stage::ALL.map(|it| (it.name(), profile.times[it], profile.bytes[it])));
        phases.push(("stall", traffic.stalled, 0));
        phases.push(("other", decode.time.saturating_sub(phases.iter().map(|it| it.1).sum()), 0));
        let phases = phases.into_iter().map(|(name, time, weight_bytes)| TokenPhase {
            name: name.into(),
            seconds: time.as_secs_f64() / gen_tokens as f64,
            // The requests share a step's weights, but for the experts.
            weight_bytes: if name == Stage::Experts.name() {
                weight_bytes
            } else {
                weight_bytes / concurrency as u64
            },
        });
        Ok(BenchReport {
            load_seconds: self.load_time.as_secs_f64(),
            prefill_tokens_per_second: prompt_tokens as f64 / prefill.time.as_secs_f64(),
            decode_tokens_per_second: gen_tokens as f64 / decode.time.as_secs_f64(),
            drafted_tokens: after.drafted - before.drafted,
            accepted_tokens: after.accepted - before.accepted,
            hit_rate: decode.statistics.experts.hit_rate(),
            read_bytes_per_token: traffic.read_bytes / gen_tokens as u64,
            bus_bytes_per_token: (self.plan().gpu.as_ref())
                .map(|_| (traffic.read_bytes + traffic.copied_bytes) / gen_tokens as u64),
            prefill_read_bytes: prefill.statistics.total().read_bytes,
            stall_share: traffic.stalled.div_duration_f64(decode.time),
            wasted_bytes_per_token: traffic.wasted_bytes / gen_tokens as u64,
            io: if self.runner().access() == Access::Direct { Io::Direct } else { Io::Buffered },
            memory_bytes_per_second: self.runner().memory_bandwidth(),
            disk_bytes_per_second: self.runner().disk_bandwidth().map_err(Internal::public)?,
            phases: phases.collect(),
            routing: profile
                .layers
                .into_iter()
                .filter(|it| it.traffic.uses > 0)
                .map(LayerRouting::new)
                .collect(),
        })
    }

    fn scripts(&self, seed: u64, count: usize, prompt: usize, answer: usize) -> Vec<Script> {
        let mut random = fastrand::Rng::with_seed(seed);
        let vocabulary = self.spec.vocabulary as u32;
        let mut draw = |length| (0..length).map(|_| random.u32(..vocabulary)).collect();
        (0..count).map(|_| Script { prompt: draw(prompt), answer: draw(answer) }).collect()
    }

    /// A model that was loaded not to draft does not do so here either.
    fn measure_with_drafts(
        &mut self,
        scripts: &[Script],
        acceptance: f64,
    ) -> Result<(Measured, Measured, Profile)> {
        let own = self.scheduler.set_speculator(None);
        let known = scripts.iter().map(|it| [&it.prompt[..], &it.answer].concat()).collect();
        let simulated = Speculator::new(SimulatedDrafter::new(known, acceptance));
        self.scheduler.set_speculator(own.is_some().then_some(simulated));
        let measured = self.measure(scripts);
        self.scheduler.set_speculator(own);
        measured
    }

    /// Runs the scripts at once. Returns their prefill, their decode, and the decode's profile.
    fn measure(&mut self, scripts: &[Script]) -> Result<(Measured, Measured, Profile)> {
        self.clear()?;
        let start = Instant::now();
        let before = self.scheduler.runner().statistics();
        // Otherwise the first answers would end while the last prompts are still being prefilled.
        if scripts.len() > 1 && scripts[0].prompt.len() > 1 {
            let mut events = Vec::new();
            for Script { prompt, .. } in scripts {
                events.extend(self.submit(&prompt[..prompt.len() - 1], &[])?);
            }
            while !self.scheduler.is_idle() {
                self.tick(&mut events)?;
            }
        }

        let mut events = Vec::new();
        for Script { prompt, answer } in scripts {
            events.extend(self.submit(prompt, answer)?);
        }
        let decoded_before = self.scheduler.stats().decoded;
        let mut decode_start = start;
        let mut prefilled = before;
        while !self.scheduler.is_idle() {
            self.tick(&mut events)?;
            if self.scheduler.stats().decoded == decoded_before {
                self.scheduler.take_profile();
                prefilled = self.scheduler.runner().statistics();
                decode_start = Instant::now();
            }
        }
        let decode = Measured {
            time: decode_start.elapsed(),
            statistics: self.scheduler.runner().statistics().since(&prefilled),
        };
        let prefill = Measured { time: decode_start - start, statistics: prefilled.since(&before) };
        Ok((prefill, decode, self.scheduler.take_profile()))
    }

    /// Submits a request that decodes exactly these tokens after its prompt.
    fn submit(&mut self, prompt: &[u32], answer: &[u32]) -> Result<Option<Events>> {
        let sampling = SamplingParams {
            temperature: Some(1.0),
            top_k: Some(64),
            top_p: Some(0.95),
            min_p: Some(0.0),
            repeat_penalty: Some(1.0),
            seed: Some(0),
            ..SamplingParams::default()
        };
        let Ok(preparer) = &self.preparer else {
            let sampler = Sampler::new(sampling.resolve(Default::default()), 0);
            let forced_tokens = Vec::from(answer).into_iter();
            self.scheduler.submit(prompt.into(), ModelTask::SampleOnly { sampler, forced_tokens });
            return Ok(None);
        };
        // The last token of an answer is sampled, and never decoded.
        let max_tokens = Some(answer.len() + 1);
        let request =
            Request { sampling, max_tokens, ..Request::new(Prompt::Tokens(prompt.into())) };
        let (tokens, mut generation, events) =
            preparer.prepare(request).map_err(Internal::public)?;
        generation.force_tokens(answer.into());
        self.scheduler.submit(tokens, ModelTask::Generation(generation.into()));
        Ok(Some(events))
    }

    fn tick(&mut self, events: &mut [Events]) -> Result<()> {
        for (_, ending) in self.scheduler.tick() {
            if let Ending::Failed(error) = ending {
                self.scheduler.abandon();
                return Err(error.to_public());
            }
        }
        for events in events {
            while events.try_recv().is_ok() {}
        }
        Ok(())
    }
}
