//! What a [`Model`](crate::Model) submits to its scheduler.

use siskin_engine::Shortlist;
use siskin_runtime::{Ending, Generation, Reuse, Sampler, Summary, Task};

pub enum ModelTask {
    Generation(Box<Generation>),
    /// A benchmark's request to a model without a tokenizer, which can have no [`Generation`].
    SampleOnly {
        sampler: Sampler,
        forced_tokens: std::vec::IntoIter<u32>,
    },
}

impl ModelTask {
    /// Sends a generation's last event, and returns its summary.
    pub fn end(self, ending: Ending) -> Option<Summary> {
        match self {
            Self::Generation(generation) => Some(generation.end(ending)),
            Self::SampleOnly { .. } => None,
        }
    }
}

impl Task for ModelTask {
    fn is_abandoned(&self) -> bool {
        matches!(self, Self::Generation(generation) if generation.is_abandoned())
    }

    fn images(&self) -> &[siskin_text::Image] {
        if let Self::Generation(generation) = self { generation.images() } else { &[] }
    }

    fn ends_message(&self, token: u32) -> bool {
        matches!(self, Self::Generation(generation) if generation.ends_message(token))
    }

    fn begin(&mut self, reuse: Reuse) {
        if let Self::Generation(generation) = self {
            generation.begin(reuse);
        }
    }

    fn progress(&mut self, done: usize) {
        if let Self::Generation(generation) = self {
            generation.progress(done);
        }
    }

    fn next(&mut self, logits: &mut [f32], tokens: &[u32]) -> Option<u32> {
        match self {
            Self::Generation(generation) => generation.next(logits, tokens),
            Self::SampleOnly { sampler, forced_tokens } => {
                std::hint::black_box(sampler.sample(logits));
                forced_tokens.next()
            }
        }
    }

    fn takes_shortlists(&self) -> bool {
        match self {
            Self::Generation(generation) => generation.takes_shortlists(),
            Self::SampleOnly { sampler, .. } => sampler.takes_shortlists(),
        }
    }

    fn next_from_shortlist(&mut self, shortlist: &Shortlist, tokens: &[u32]) -> Option<u32> {
        match self {
            Self::Generation(generation) => generation.next_from_shortlist(shortlist, tokens),
            Self::SampleOnly { sampler, forced_tokens } => {
                std::hint::black_box(sampler.sample_shortlist(shortlist));
                forced_tokens.next()
            }
        }
    }
}
