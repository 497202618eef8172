//! Repeats a prompt before its answer, with the log-probability of each of its tokens.

use siskin_text::Text;

use crate::logprobs::{TokenLogprobs, logprobs};
use crate::{Logprob, Prompt};

pub(crate) struct Echo {
    /// The length of the prompt's text.
    pub bytes: usize,
    /// How many of the prompt's tokens have been reported.
    pub reported: usize,
    first_token: u32,
    /// What the tokenizer put before the text, in bytes: a start token's spelling, and a space. They
    /// are taken off the first tokens, so that the tokens spell exactly the text.
    added_bytes: usize,
}

impl Echo {
    pub fn new(text: &Text, prompt: &Prompt, tokens: &[u32]) -> Self {
        let spelled = tokens.iter().map(|&token| text.spelled(token).len()).sum();
        let bytes = if let Prompt::Raw(raw) = prompt { raw.len() } else { spelled };
        let start = text.start_token.map_or(0, |token| text.spelled(token).len());
        let added_bytes =
            spelled.saturating_sub(bytes).min(start + usize::from(text.tokenizer.adds_space()));
        Self { bytes, reported: 0, first_token: tokens[0], added_bytes }
    }

    /// The prompt as it was given, or as its tokens spell it.
    pub fn text(text: &Text, prompt: &Prompt, tokens: &[u32]) -> String {
        if let Prompt::Raw(raw) = prompt {
            return raw.clone();
        }
        let bytes = Vec::from_iter(tokens.iter().flat_map(|&token| text.spelled(token)));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The first token, which nothing predicts.
    pub fn first(&mut self, text: &Text) -> TokenLogprobs {
        let token = self.first_token;
        self.report((Logprob::new(text, token, f32::NAN), Box::default()))
    }

    /// The next token, given the logits of the one before, with `count` alternatives.
    pub fn next(&mut self, text: &Text, logits: &[f32], token: u32, count: usize) -> TokenLogprobs {
        self.report(logprobs(text, logits, token, count))
    }

    fn report(&mut self, (mut token, likeliest): TokenLogprobs) -> TokenLogprobs {
        self.added_bytes -= token.bytes.drain(..self.added_bytes.min(token.bytes.len())).len();
        self.reported += 1;
        (token, likeliest)
    }
}
