//! Chooses the next token, in time linear in the vocabulary.

mod scan;

use siskin_engine::{Shortlist, is_image};

use self::scan::Logits;

/// The filters apply in the order of the fields, to the model's own distribution. Temperature
/// then shapes only the draw among the tokens that are left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplerSettings {
    /// Divides the positive logits of tokens in the context, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// Taken from the logit of each token that has been chosen before.
    pub presence_penalty: f32,
    /// The same, for each time that it was chosen.
    pub frequency_penalty: f32,
    /// Keeps the fewest tokens whose probabilities reach this.
    pub top_p: f32,
    /// Zero keeps all.
    pub top_k: usize,
    /// Drops tokens less likely than this share of the most likely one.
    pub min_p: f32,
    /// Zero takes the most likely token.
    pub temperature: f32,
}

impl SamplerSettings {
    pub const GREEDY: Self = Self {
        repeat_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        top_p: 1.0,
        top_k: 0,
        min_p: 0.0,
        temperature: 0.0,
    };
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
    /// Relative to the most likely token.
    probability: f32,
}

pub struct Sampler {
    settings: SamplerSettings,
    random: fastrand::Rng,
}

impl Sampler {
    pub fn new(settings: SamplerSettings, seed: u64) -> Self {
        Self { settings, random: fastrand::Rng::with_seed(seed) }
    }

    /// The context is a prompt of `prompt` tokens, and those chosen since.
    pub fn penalise(&self, logits: &mut [f32], context: &[u32], prompt: usize) {
        let SamplerSettings { repeat_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        let size = logits.len();
        if repeat_penalty != 1.0 {
            for token in distinct(context, size) {
                let logit = logits[token];
                let penalised =
                    if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
                logits[token] = penalised.clamp(f32::MIN, f32::MAX);
            }
        }
        if presence_penalty != 0.0 || frequency_penalty != 0.0 {
            let chosen = &context[prompt..];
            for token in distinct(chosen, size) {
                logits[token] -= presence_penalty;
            }
            for &token in chosen {
                logits[token as usize] -= frequency_penalty;
            }
        }
    }

    /// Whether it can only choose among the tokens of a shortlist, and changes no logit.
    pub fn takes_shortlists(&self) -> bool {
        let SamplerSettings {
            repeat_penalty,
            presence_penalty,
            frequency_penalty,
            top_k,
            temperature,
            ..
        } = self.settings;
        (repeat_penalty, presence_penalty, frequency_penalty) == (1.0, 0.0, 0.0)
            && (temperature == 0.0 || (1..=Shortlist::LEAST).contains(&top_k))
    }

    /// Draws what [`Self::sample`] would from all the logits.
    pub fn sample_shortlist(&mut self, shortlist: &Shortlist) -> u32 {
        shortlist.tokens
            [self.sample_among(&shortlist.logits, Some(shortlist.total_weight)) as usize]
    }

    pub fn sample(&mut self, logits: &[f32]) -> u32 {
        self.sample_among(logits, None)
    }

    /// `total` is the weight of the whole vocabulary, if these are only some of its logits.
    fn sample_among(&mut self, logits: &[f32], total: Option<f64>) -> u32 {
        let SamplerSettings { top_p, top_k, min_p, temperature, .. } = self.settings;
        let scanned = Logits::new(logits);
        if temperature == 0.0 {
            return scanned.most_likely();
        }
        let weigh = |(token, logit)| (token, f64::from(scanned.weight(logit, temperature)));
        let weights = if top_p < 1.0 || top_k > 0 || min_p > 0.0 {
            let mut kept = self.filter(&scanned, logits.len(), total);
            // Their order depends on the tokens that were dropped, which a shortlist lacks.
            if kept.len() <= Shortlist::LEAST {
                kept.sort_unstable_by_key(|it| it.token);
            }
            Vec::from_iter(kept.into_iter().map(|it| weigh((it.token, it.logit))))
        } else {
            // Drawing a chunk first spares listing the whole vocabulary.
            let chunk = self.draw(&Vec::from_iter(scanned.chunk_weights(temperature)));
            Vec::from_iter(scanned.chunk(chunk.unwrap_or(0)).map(weigh))
        };
        self.draw(&weights).unwrap_or_else(|| scanned.most_likely())
    }

    /// Picks an item in proportion to its weight, unless none has any.
    fn draw(&mut self, weights: &[(u32, f64)]) -> Option<u32> {
        let target = self.random.f64() * weights.iter().map(|(_, weight)| weight).sum::<f64>();
        let mut sum = 0.0;
        let reached = weights.iter().find(|(_, weight)| {
            sum += weight;
            sum > target
        });
        reached.map(|&(item, _)| item)
    }

    /// Each filter keeps a run of the most likely tokens, so the cheap ones can go first as long
    /// as top-p measures against the whole distribution.
    fn filter(&self, logits: &Logits, vocabulary: usize, total: Option<f64>) -> Vec<Candidate> {
        let SamplerSettings { top_p, top_k, min_p, .. } = self.settings;
        let (mut least, mut needed) = (min_p, 0.0);
        if top_p < 1.0 {
            let is_whole = total.is_none();
            let total =
                total.unwrap_or_else(|| logits.chunk_weights(1.0).map(|(_, weight)| weight).sum());
            needed = f64::from(top_p) * total;
            if is_whole {
                // All the tokens below this together make up less than top-p leaves out.
                least = least.max(((total - needed) / vocabulary as f64).min(1.0) as f32);
            }
        }
        // The margin is for rounding: the exact cuts follow.
        let floor = logits.floor_of_top(top_k).max(logits.peak + least.ln() - 0.01);
        let candidates = logits.at_least(floor).map(|(token, logit)| Candidate {
            token,
            logit,
            probability: logits.weight(logit, 1.0),
        });
        let mut candidates = Vec::from_iter(candidates.filter(|it| it.probability >= min_p));
        if (1..candidates.len()).contains(&top_k) {
            bring_forward(&mut candidates, top_k);
            candidates.truncate(top_k);
        }
        if top_p < 1.0 {
            // Bisects for the cut. Tokens before `kept` fall short; those up to `end` suffice.
            let (mut kept, mut end) = (0, candidates.len());
            while end - kept > 1 {
                let half = (end - kept) / 2;
                bring_forward(&mut candidates[kept..end], half);
                match mass(&candidates[kept..kept + half]) {
                    enough if enough >= needed => end = kept + half,
                    short => (kept, needed) = (kept + half, needed - short),
                }
            }
            candidates.truncate(end);
        }
        candidates
    }
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.probability)).sum()
}

/// Moves the `count` most likely candidates to the front, in any order.
fn bring_forward(candidates: &mut [Candidate], count: usize) {
    candidates.select_nth_unstable_by(count, |a, b| {
        b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
    });
}

fn distinct(tokens: &[u32], vocabulary: usize) -> impl Iterator<Item = usize> {
    let mut seen = vec![false; vocabulary];
    let tokens = tokens.iter().filter(|&&token| !is_image(token)).map(|&token| token as usize);
    tokens.filter(move |&token| !std::mem::replace(&mut seen[token], true))
}

/// The first token with the largest logit.
pub fn most_likely(logits: &[f32]) -> u32 {
    Logits::new(logits).most_likely()
}

/// What to subtract from a logit to get its log-probability.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let peak = logits[most_likely(logits) as usize];
    f64::from(peak) + logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    const WARM: SamplerSettings = SamplerSettings { temperature: 1.0, ..SamplerSettings::GREEDY };

    /// The filters as they are defined: by a full sort, one after another.
    fn survivors(logits: &[f32], settings: SamplerSettings) -> Vec<u32> {
        let total = log_sum_exp(logits);
        let probability = |token: u32| (f64::from(logits[token as usize]) - total).exp();
        let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
        tokens.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let mut sum = 0.0;
        let short = tokens.iter().take_while(|&&token| {
            sum += probability(token);
            sum < f64::from(settings.top_p) || settings.top_p == 1.0
        });
        tokens.truncate(short.count() + 1);
        tokens.truncate(if settings.top_k == 0 { usize::MAX } else { settings.top_k });
        let floor = probability(tokens[0]) * f64::from(settings.min_p);
        tokens.retain(|&token| probability(token) >= floor);
        tokens.sort();
        tokens
    }

    #[test]
    fn filters_match_a_full_sort() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let (size, power) = ([300, 9000][random.usize(..2)], [1, 40][random.usize(..2)]);
            let logits =
                Vec::from_iter((0..random.usize(1..size)).map(|_| random.f32().powi(power) * 8.0));
            let settings = SamplerSettings {
                top_p: [0.0, 0.3, 0.95, 1.0][random.usize(0..4)],
                top_k: [0, 1, 5, 64][random.usize(0..4)],
                min_p: [0.0, 0.05, 1.0][random.usize(0..3)],
                ..WARM
            };
            let kept = Sampler::new(settings, 0).filter(&Logits::new(&logits), logits.len(), None);
            let mut kept: Vec<_> = kept.iter().map(|candidate| candidate.token).collect();
            kept.sort();
            assert_eq!(kept, survivors(&logits, settings), "{settings:?}");
        }
    }

    #[test]
    fn a_shortlist_gives_the_draws_that_all_the_logits_do() {
        let mut random = fastrand::Rng::with_seed(6);
        for seed in 0..300 {
            let spread = [3.0, 12.0, 40.0][random.usize(..3)];
            let all = Vec::from_iter((0..3000).map(|_| random.f32().powi(30) * spread));
            let mut tokens = survivors(&all, SamplerSettings { top_k: Shortlist::LEAST, ..WARM });
            tokens.extend((0..20).map(|_| random.u32(..3000)));
            tokens.sort();
            tokens.dedup();
            let logits = Vec::from_iter(tokens.iter().map(|&token| all[token as usize]));
            let total_weight =
                (log_sum_exp(&all) - f64::from(all[most_likely(&all) as usize])).exp();
            let shortlist = Shortlist { tokens, logits, total_weight };
            let settings = SamplerSettings {
                top_p: [0.3, 0.95, 1.0][random.usize(..3)],
                top_k: [1, 20, 64][random.usize(..3)],
                min_p: [0.0, 0.05][random.usize(..2)],
                temperature: [0.0, 0.7, 2.0][random.usize(..3)],
                ..WARM
            };
            let [mut short, mut whole] = [(); 2].map(|()| Sampler::new(settings, seed));
            assert!(short.takes_shortlists());
            for _ in 0..10 {
                assert_eq!(short.sample_shortlist(&shortlist), whole.sample(&all), "{settings:?}");
            }
        }
        let penalised = SamplerSettings { presence_penalty: 1.0, ..SamplerSettings::GREEDY };
        for settings in [WARM, SamplerSettings { top_k: 65, ..WARM }, penalised] {
            assert!(!Sampler::new(settings, 0).takes_shortlists());
        }
    }

    #[test]
    fn temperature_shapes_the_draw_and_not_the_filter() {
        let logits = [0.6f32, 0.3, 0.07, 0.03].map(f32::ln);
        let mut sampler =
            Sampler::new(SamplerSettings { top_p: 0.85, temperature: 2.0, ..WARM }, 1);
        let mut counts = [0.0f32; 4];
        (0..20_000).for_each(|_| counts[sampler.sample(&logits) as usize] += 1.0);
        assert_eq!(counts[2..], [0.0, 0.0]);
        assert!((counts[0] / counts[1] - 2f32.sqrt()).abs() < 0.06, "{counts:?}");
    }

    #[test]
    fn without_filters_draws_follow_the_softmax_and_never_take_a_masked_token() {
        let mut logits = vec![f32::NEG_INFINITY; 1000];
        let shares = [(3, 0.5f32), (127, 0.1), (128, 0.25), (999, 0.15)];
        shares.iter().for_each(|&(token, share)| logits[token] = 0.5 * share.ln());
        let mut sampler = Sampler::new(SamplerSettings { temperature: 0.5, ..WARM }, 2);
        let mut counts = vec![0; logits.len()];
        (0..20_000).for_each(|_| counts[sampler.sample(&logits) as usize] += 1);
        for (token, share) in shares {
            assert!((counts[token] as f32 / 20_000.0 - share).abs() < 0.01, "{token}");
        }
        assert_eq!(shares.iter().map(|&(token, _)| counts[token]).sum::<u32>(), 20_000);
    }

    #[test]
    fn a_seed_fixes_the_draws() {
        let draws = |seed| {
            let mut sampler = Sampler::new(WARM, seed);
            [(); 20].map(|()| sampler.sample(&[0.0; 50]))
        };
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
    }

    #[test]
    fn only_the_frequency_penalty_counts_a_token_twice_and_only_the_repeat_penalty_sees_the_prompt()
    {
        let penalised = |settings| {
            let mut logits = [4.0, -1.0, 3.0];
            Sampler::new(settings, 0).penalise(&mut logits, &[1, 0, 0], 1);
            logits
        };
        assert_eq!(penalised(SamplerSettings { repeat_penalty: 2.0, ..WARM }), [2.0, -2.0, 3.0]);
        assert_eq!(penalised(SamplerSettings { presence_penalty: 1.5, ..WARM }), [2.5, -1.0, 3.0]);
        assert_eq!(penalised(SamplerSettings { frequency_penalty: 1.5, ..WARM }), [1.0, -1.0, 3.0]);
    }
}
