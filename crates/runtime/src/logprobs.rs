//! Log-probabilities, which cover exactly the text that is returned.

use std::collections::VecDeque;

use siskin_text::Text;

use crate::{Alternative, Event, Logprob, log_sum_exp};

/// A token, and the likeliest at its place.
pub type TokenLogprobs = (Logprob, Box<[Alternative]>);

pub fn logprobs(text: &Text, logits: &[f32], token: u32, count: usize) -> TokenLogprobs {
    let total = log_sum_exp(logits);
    let mut best = Vec::<u32>::new();
    for (candidate, &logit) in (0..).zip(logits) {
        let place =
            best.iter().rposition(|&it| logits[it as usize] >= logit).map_or(0, |at| at + 1);
        if place < count {
            best.truncate(count - 1);
            best.insert(place, candidate);
        }
    }
    let logprob = |token: u32| (f64::from(logits[token as usize]) - total) as f32;
    let best = best.into_iter().map(|token| Alternative { token, logprob: logprob(token) });
    (Logprob::new(text, token, logprob(token)), best.collect())
}

/// Holds tokens back for as long as their text is held back, since it may begin a stop string.
#[derive(Default)]
pub struct Logprobs {
    /// Each with the length of its text.
    pending: VecDeque<(usize, Logprob, Box<[Alternative]>)>,
}

impl Logprobs {
    /// Takes a token of the answer, with the `count` likeliest at its place.
    pub fn push(&mut self, text: &Text, logits: &[f32], token: u32, count: usize) {
        let (chosen, likeliest) = logprobs(text, logits, token, count);
        self.pending.push_back((text.tokenizer.bytes(token).len(), chosen, likeliest));
    }

    /// The tokens that have no part in the answer's last `withheld` bytes.
    pub fn release(&mut self, withheld: usize) -> Vec<Event> {
        let mut count = self.pending.len();
        let mut bytes = 0;
        while count > 0 && bytes < withheld {
            count -= 1;
            bytes += self.pending[count].0;
        }
        self.pending.drain(..count).map(|(_, token, best)| Event::Token(token, best)).collect()
    }

    /// Forgets the answer's last bytes, which a stop string took. A token that reaches into them
    /// keeps the rest of its own.
    pub fn cut(&mut self, mut bytes: usize) {
        while let Some((length, token, _)) = self.pending.back_mut() {
            if *length > bytes {
                *length -= bytes;
                token.bytes.truncate(*length);
                return;
            }
            bytes -= *length;
            self.pending.pop_back();
        }
    }
}
