use std::ops::ControlFlow;
use std::time::Instant;

use serde::Serialize;
use siskin_engine::Phase;

use crate::error::Internal;
use crate::{Error, ErrorKind, Model, Result};

/// The most tokens that warming prefills, and decodes.
const WARMING: [usize; 2] = [256, 16];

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
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { prompt_tokens: 1024, gen_tokens: 64, warm: false }
    }
}

/// A model's speed. It serializes as `siskin bench` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchReport {
    /// From opening the model to being ready for a prompt.
    pub load_seconds: f64,
    /// The prompt's speed.
    pub prefill_tokens_per_second: f64,
    /// The speed of the tokens after it.
    pub decode_tokens_per_second: f64,
    /// The share of decoding's experts that were in memory.
    pub hit_rate: f64,
    /// Read from disk for each decoded token.
    pub read_bytes_per_token: u64,
    /// Read from disk for the prompt.
    pub prefill_read_bytes: u64,
    /// The share of decoding's time spent waiting for the disk with nothing to compute.
    pub stall_share: f64,
}

impl Model {
    /// Times a prompt and then single tokens. All are seeded random ones: a model's own output
    /// tends to loop, which would flatter the cache.
    pub fn bench(&mut self, options: &BenchOptions) -> Result<BenchReport> {
        let BenchOptions { prompt_tokens, gen_tokens, warm } = *options;
        if prompt_tokens == 0 || gen_tokens == 0 {
            let message = "--prompt-tokens and --gen-tokens must be 1 or more.";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.check_fits(prompt_tokens.saturating_add(gen_tokens))?;
        if warm {
            self.timed_run(1, prompt_tokens.min(WARMING[0]), gen_tokens.min(WARMING[1]))?;
            self.runner.warm().map_err(Internal::public)?;
        }
        self.timed_run(0, prompt_tokens, gen_tokens)
    }

    fn timed_run(
        &mut self,
        seed: u64,
        prompt_tokens: usize,
        gen_tokens: usize,
    ) -> Result<BenchReport> {
        let (mut random, vocabulary) =
            (fastrand::Rng::with_seed(seed), self.spec.vocabulary as u32);
        let mut draw = |count| Vec::from_iter((0..count).map(|_| random.u32(..vocabulary)));
        self.rewind(0)?;

        let (start, before) = (Instant::now(), self.runner.statistics());
        let row = self.prefill(&draw(prompt_tokens), |_| ControlFlow::Continue(()))?;
        self.logits(row.as_slice())?;
        let (prefill_time, prefilled) = (start.elapsed(), self.runner.statistics());

        for token in draw(gen_tokens) {
            self.step(Phase::Decode, &[token])?;
            self.logits(&[0])?;
        }
        let (decode_time, decode) =
            (start.elapsed() - prefill_time, self.runner.statistics().since(&prefilled));
        Ok(BenchReport {
            load_seconds: self.load_time.as_secs_f64(),
            prefill_tokens_per_second: prompt_tokens as f64 / prefill_time.as_secs_f64(),
            decode_tokens_per_second: gen_tokens as f64 / decode_time.as_secs_f64(),
            hit_rate: decode.hit_rate(),
            read_bytes_per_token: decode.read_bytes / gen_tokens as u64,
            prefill_read_bytes: prefilled.since(&before).read_bytes,
            stall_share: decode.stalled.div_duration_f64(decode_time),
        })
    }
}
