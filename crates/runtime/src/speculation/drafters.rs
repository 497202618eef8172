//! Where drafts come from.

use siskin_engine::{Error, Executor, InputSpan, Result, is_image};

use super::Continuation;

/// A longer match than this says no more about what follows it.
pub const LONGEST_MATCH: usize = 12;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Draft {
    pub tokens: Vec<u32>,
    /// How many tokens before them are the same as before their source. Longer matches are more
    /// often right.
    pub matched: usize,
}

pub trait Drafter: Send {
    /// Up to `most` tokens that may follow these.
    fn propose(&mut self, tokens: &[u32], most: usize) -> Draft;

    /// Whether its tokens stand for those of a model's drafter, which then runs only for its cost.
    fn is_simulated(&self) -> bool {
        false
    }
}

/// Has the model's drafter continue each request by that many of its likeliest tokens.
pub(super) fn run_model(
    executor: &mut dyn Executor,
    requests: &[Continuation],
    depths: &[usize],
) -> Result<Vec<Draft>> {
    let newest = |request: &Continuation| request.tokens[request.tokens.len() - 1..].to_vec();
    let mut chains = Vec::from_iter(requests.iter().map(newest));
    for depth in 0..depths.iter().copied().max().unwrap_or(0) {
        let open = Vec::from_iter((0..requests.len()).filter(|&at| depth < depths[at]));
        let span = |&at: &usize| InputSpan { sequence: requests[at].sequence, tokens: &chains[at] };
        executor.draft(&Vec::from_iter(open.iter().map(span)))?;
        let tokens = match likeliest(executor, open.len()) {
            // An answer needs no drafts.
            Err(Error::NotFinite) => break,
            tokens => tokens?,
        };
        open.into_iter().zip(tokens).for_each(|(at, token)| chains[at].push(token));
    }
    let draft = |chain: &Vec<u32>| Draft { tokens: chain[1..].into(), matched: 0 };
    Ok(chains.iter().map(draft).collect())
}

/// The likeliest token of each row of the step.
fn likeliest(executor: &mut dyn Executor, rows: usize) -> Result<Vec<u32>> {
    let highest = |logits: &[f32]| {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        logits.iter().position(|&logit| logit == top).unwrap_or(0)
    };
    let rows = Vec::from_iter(0..rows as u32);
    if executor.has_shortlists() {
        let shortlists = executor.shortlists(&rows)?;
        return Ok(shortlists.iter().map(|it| it.tokens[highest(&it.logits)]).collect());
    }
    let logits = executor.logits(&rows)?;
    Ok(logits.chunks(logits.len() / rows.len()).map(|row| highest(row) as u32).collect())
}

/// Finds the longest earlier match of the latest tokens, and proposes what followed it. That is
/// right wherever an answer copies: in edits of code, quotations and tool calls.
pub struct PromptLookup;

impl Drafter for PromptLookup {
    fn propose(&mut self, tokens: &[u32], most: usize) -> Draft {
        let Some((last, earlier)) = tokens.split_last() else { return Draft::default() };
        let (mut matched, mut source) = (0, tokens.len());
        for (at, _) in earlier.iter().enumerate().rev().filter(|&(_, token)| token == last) {
            let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev());
            let length = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
            if length > matched {
                (matched, source) = (length, at + 1);
            }
            if matched == LONGEST_MATCH {
                break;
            }
        }
        // A source that runs into the present goes on repeating.
        let following = tokens[source..].iter().copied().cycle().take(most);
        Draft { tokens: following.take_while(|&token| !is_image(token)).collect(), matched }
    }
}

/// For benchmarks and tests: it knows each request's tokens, and is right as often as it is told.
pub struct SimulatedDrafter {
    scripts: Vec<Vec<u32>>,
    acceptance: f64,
}

impl SimulatedDrafter {
    /// A script is a prompt with its answer.
    pub fn new(scripts: Vec<Vec<u32>>, acceptance: f64) -> Self {
        Self { scripts, acceptance }
    }
}

impl Drafter for SimulatedDrafter {
    fn propose(&mut self, tokens: &[u32], most: usize) -> Draft {
        let answer = self.scripts.iter().find_map(|script| script.strip_prefix(tokens));
        let drafted =
            (tokens.len() as u64..).zip(answer.unwrap_or_default()).map(|(at, &token)| {
                let is_right = fastrand::Rng::with_seed(at).f64() < self.acceptance;
                if is_right { token } else { token.checked_sub(1).unwrap_or(1) }
            });
        Draft { tokens: drafted.take(most).collect(), matched: LONGEST_MATCH }
    }

    fn is_simulated(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookup_takes_the_longest_match_and_then_the_latest() {
        let propose = |tokens: &[u32]| {
            let Draft { tokens, matched } = PromptLookup.propose(tokens, 3);
            (tokens, matched)
        };
        assert_eq!(propose(&[1, 2, 3, 4, 5, 9, 2, 8, 1, 2]), (vec![3, 4, 5], 2));
        assert_eq!(propose(&[2, 3, 2, 4, 5, 6, 2]), (vec![4, 5, 6], 1));
        assert_eq!(propose(&[7, 8, 7, 8]), (vec![7, 8, 7], 2));
        assert_eq!(propose(&[1, 2, 3]), (vec![], 0));
        assert_eq!(propose(&[]), (vec![], 0));
    }
}
