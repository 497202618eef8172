use std::borrow::Cow;
use std::ops::Range;

use siskin_model::{Router, Scoring};

/// An expert, and its weight in a row's sum.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub expert: usize,
    pub weight: f32,
}

/// What a preferred expert gains in the ranking, as a share of the range of what it is ranked by.
const PREFERENCE: f32 = 0.2;

/// Turns a router's unscaled logits into the choices of each row in turn. Experts that are
/// `preferred` win near ties, and then have the weights that their own logits give.
pub fn choose(
    router: &Router,
    vectors: &[Vec<f32>],
    logits: &[f32],
    preferred: Option<&[bool]>,
) -> Vec<Choice> {
    let mut choices = Vec::with_capacity(logits.len() / router.matrix.rows * router.top_k);
    for logits in logits.chunks_exact(router.matrix.rows) {
        // A score rises with its logit, so only biases can change the order.
        let ranked = router.biases.map_or(Cow::Borrowed(logits), |biases| {
            let pairs = logits.iter().zip(&vectors[biases.0]);
            pairs.map(|(&logit, bias)| score(router, logit, 0.0) + bias).collect()
        });
        let chosen = match preferred {
            None => largest(&ranked, router.top_k),
            Some(preferred) => largest(&favour(&ranked, preferred), router.top_k),
        };
        choices.extend(weigh(router, vectors, logits, &chosen));
    }
    choices
}

/// Gives one row's chosen experts their weights.
pub fn weigh(
    router: &Router,
    vectors: &[Vec<f32>],
    logits: &[f32],
    chosen: &[usize],
) -> Vec<Choice> {
    let peak = chosen.iter().map(|&expert| logits[expert]).fold(f32::NEG_INFINITY, f32::max);
    let score = |expert: usize| score(router, logits[expert], peak);
    let total = chosen.iter().map(|&expert| score(expert)).sum::<f32>() + Router::LEAST_TOTAL;
    let choice = |&expert: &usize| {
        let scale = router.expert_scales.map_or(1.0, |scales| vectors[scales.0][expert]);
        Choice { expert, weight: score(expert) / total * (scale * router.weight_scale) }
    };
    chosen.iter().map(choice).collect()
}

/// An exponential is taken relative to the `peak` logit, so that it cannot overflow.
fn score(router: &Router, logit: f32, peak: f32) -> f32 {
    let x = logit * router.scale;
    match router.scoring {
        Scoring::Exponential => ((logit - peak) * router.scale).exp(),
        Scoring::Sigmoid => (1.0 + (-x).exp()).recip(),
        Scoring::RootOfSoftplus => (x.max(0.0) + (-x.abs()).exp().ln_1p()).sqrt(),
    }
}

fn favour(logits: &[f32], preferred: &[bool]) -> Vec<f32> {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let lowest = logits.iter().copied().fold(f32::INFINITY, f32::min);
    let bonus = PREFERENCE * (highest - lowest);
    let pairs = logits.iter().zip(preferred);
    pairs.map(|(&logit, &is_preferred)| if is_preferred { logit + bonus } else { logit }).collect()
}

/// The experts that a batch's rows chose in one layer, in ascending order.
///
/// Every row's experts are summed in this order, whenever they arrive from the disk.
pub struct Routing {
    pub groups: Vec<ExpertChoices>,
    /// The row of each choice.
    pub rows: Vec<u32>,
    /// The weight of each choice in its row's sum.
    pub weights: Vec<f32>,
}

/// The choices of one expert.
pub struct ExpertChoices {
    pub expert: usize,
    /// Its part of [`Routing::rows`] and [`Routing::weights`].
    pub choices: Range<usize>,
}

impl Routing {
    /// Takes `top_k` choices for each row.
    pub fn new(top_k: usize, choices: &[Choice]) -> Self {
        // A counting sort by expert. Rows come in order, and so stay in order.
        let mut places = vec![0; choices.iter().map(|it| it.expert + 1).max().unwrap_or(0)];
        choices.iter().for_each(|choice| places[choice.expert] += 1);
        let (mut groups, mut end) = (Vec::new(), 0);
        for (expert, place) in places.iter_mut().enumerate().filter(|it| *it.1 > 0) {
            let start = end;
            end += std::mem::replace(place, start);
            groups.push(ExpertChoices { expert, choices: start..end });
        }
        let (mut rows, mut weights) = (vec![0; end], vec![0.0; end]);
        for (row, choices) in (0..).zip(choices.chunks(top_k)) {
            for &Choice { expert, weight } in choices {
                (rows[places[expert]], weights[places[expert]]) = (row, weight);
                places[expert] += 1;
            }
        }
        Self { groups, rows, weights }.without_repeats()
    }

    /// A table may name an expert twice for a token, and then the weights add up.
    fn without_repeats(mut self) -> Self {
        let mut end = 0;
        for group in &mut self.groups {
            let start = end;
            for at in group.choices.clone() {
                if end > start && self.rows[end - 1] == self.rows[at] {
                    self.weights[end - 1] += self.weights[at];
                } else {
                    (self.rows[end], self.weights[end]) = (self.rows[at], self.weights[at]);
                    end += 1;
                }
            }
            group.choices = start..end;
        }
        self.rows.truncate(end);
        self.weights.truncate(end);
        self
    }

    /// The experts, from the largest total weight to the smallest.
    pub fn by_weight(&self) -> impl Iterator<Item = usize> + use<> {
        let weight =
            |group: &ExpertChoices| self.weights[group.choices.clone()].iter().sum::<f32>();
        let mut experts = Vec::from_iter(self.groups.iter().map(|it| (weight(it), it.expert)));
        experts.sort_by(|a, b| b.0.total_cmp(&a.0));
        experts.into_iter().map(|(_, expert)| expert)
    }

    /// Cuts the groups into runs of at most `staged` choices. Within one, any order will do.
    pub fn waves(&self, staged: usize) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let limit = self.groups.get(start)?.choices.start + staged;
            let wave = start..self.groups.partition_point(|group| group.choices.end <= limit);
            start = wave.end;
            Some(wave)
        })
    }

    /// The choices of a run of groups.
    pub fn choices(&self, groups: &Range<usize>) -> Range<usize> {
        self.groups[groups.start].choices.start..self.groups[groups.end - 1].choices.end
    }
}

/// The indices of the `count` largest values, largest first. Ties go to the lower index.
fn largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut best: Vec<usize> = Vec::with_capacity(count + 1);
    for (index, &value) in values.iter().enumerate() {
        if best.len() < count || value > values[best[count - 1]] {
            best.insert(best.partition_point(|&other| values[other] >= value), index);
            best.truncate(count);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use siskin_model::synthetic::{F32, Synthetic};

    use super::*;

    #[test]
    fn a_preferred_expert_wins_only_a_near_tie_and_keeps_its_own_weight() {
        let router = Router {
            scale: 1.0,
            expert_scales: None,
            ..Synthetic::new(8, F32).experts([2, 4], F32, None).router
        };
        let chosen = |preferred: Option<&[bool]>| {
            let choices = choose(&router, &[], &[10.0, 9.0, 8.8, 0.0], preferred);
            Vec::from_iter(choices.iter().map(|it| (it.expert, (100.0 * it.weight).round())))
        };
        assert_eq!(chosen(None), [(0, 73.0), (1, 27.0)]);
        assert_eq!(chosen(Some(&[false, false, false, true])), chosen(None));
        let mut swapped = chosen(Some(&[false, false, true, true]));
        swapped.sort_by_key(|it| it.0);
        assert_eq!(swapped, [(0, 77.0), (2, 23.0)]);
    }
}
