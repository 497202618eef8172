//! What a request takes of memory, from its input to the last of its answer.

use std::sync::Arc;

use parking_lot::Mutex;

use siskin_engine::{Reservation, Shortage};
use siskin_text::Output;

use crate::echo::Echo;
use crate::{Event, Generation, Preparer, Request};

/// How many copies of a request's text, and of its structure, exist at the worst moment of its
/// preparation: as parsed, as read, as a template's variables and as rendered.
const PREPARED_COPIES: InputSize = InputSize { text: 8, structure: 3 };
/// And while it is answered.
const KEPT_COPIES: InputSize = InputSize { text: 3, structure: 1 };
/// What any request takes to prepare.
const BASE_BYTES: u64 = 256 << 10;
/// Merging takes this much for each byte of a word, and a whole text may be one word.
const MERGE_BYTES: u64 = 32;
/// Only a text that could fit in the context is tokenized whole, and tokens are no longer than this.
pub(crate) const TOKEN_TEXT_BYTES: u64 = 128;
/// An answer's text is kept by both ends, and a protocol may repeat it, escaped, four times.
const OUTPUT_COPIES: u64 = 24;
/// A token's id in the summary, as a JSON value, and in a response's text.
const RETURNED_TOKEN_BYTES: u64 = 128;
/// The tokens that are reserved for before an answer begins.
const EXPECTED_TOKENS: usize = 256;
const EXPECTED_TOKENS_WITH_LOGPROBS: usize = 8192;
/// After those, its reservation grows by this much at least.
const GROWTH_BYTES: u64 = 64 << 10;

/// The bytes of one copy of an input in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InputSize {
    pub text: u64,
    /// The lists, maps and messages around the text.
    pub structure: u64,
}

impl InputSize {
    pub fn times(self, copies: Self) -> u64 {
        self.text * copies.text + self.structure * copies.structure
    }
}

impl std::ops::Add for InputSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { text: self.text + other.text, structure: self.structure + other.structure }
    }
}

impl Preparer {
    /// The most that it takes to prepare a request of this size, without a large grammar.
    pub fn preparation_bytes(&self, size: InputSize) -> u64 {
        let merged = size.text.min(self.context as u64 * TOKEN_TEXT_BYTES);
        BASE_BYTES + size.times(PREPARED_COPIES) + merged * MERGE_BYTES
    }
}

/// A reservation that lasts for as long as either end of an answer does.
pub type SharedReservation = Arc<Mutex<Reservation>>;

/// Takes over the reservation with which a request was prepared, and has it follow its answers from
/// now on. Each comes with the size of its input. `other_bytes` is what the caller holds beside them.
pub fn share_reservation<'a>(
    generations: impl IntoIterator<Item = (&'a mut Generation, InputSize)>,
    reservation: Reservation,
    other_bytes: u64,
) -> Result<SharedReservation, Shortage> {
    let (shared, mut wanted) = (SharedReservation::new(reservation.into()), other_bytes);
    for (generation, size) in generations {
        let needs = generation.needs(size);
        wanted += needs.total();
        let (used, covered) = (needs.input, needs.total());
        generation.memory =
            Some(RequestMemory { reservation: shared.clone(), size, used, covered });
    }
    let mut reservation = shared.lock();
    reservation.shrink_to(wanted);
    if let lacking @ 1.. = wanted - reservation.bytes() {
        reservation.reserve(lacking)?;
    }
    Ok(shared.clone())
}

/// What a generation that has been prepared takes, in bytes.
pub(crate) struct Needs {
    input: u64,
    /// Its grammar, an echo, and the start of its answer.
    output: u64,
}

impl Needs {
    pub fn new(
        size: InputSize,
        request: &Request,
        [prompt, context]: [usize; 2],
        echo: Option<&Echo>,
        grammar_bytes: u64,
    ) -> Self {
        let expected = if request.logprobs.is_some() {
            EXPECTED_TOKENS_WITH_LOGPROBS
        } else {
            EXPECTED_TOKENS
        };
        let most = request.max_tokens.unwrap_or(usize::MAX).min(context + 1 - prompt);
        let logprob = request.logprobs.map_or(0, logprob_bytes);
        let answer = most.min(expected) as u64 * (output_bytes(4) + logprob);
        let echo = echo.map_or(0, |echo| output_bytes(echo.bytes) + prompt as u64 * logprob);
        // The scheduler has the prompt's tokens, in a list that doubles.
        let each = 8 + if request.returns_tokens { RETURNED_TOKEN_BYTES } else { 0 };
        Self {
            input: size.times(KEPT_COPIES) + prompt as u64 * each,
            output: grammar_bytes + echo + answer,
        }
    }

    pub fn total(&self) -> u64 {
        self.input + self.output
    }
}

/// Keeps a request's reservation in step with one of its answers. Events count from when they are
/// sent, since their reader may be slow.
pub(crate) struct RequestMemory {
    reservation: SharedReservation,
    pub size: InputSize,
    /// All but the grammar.
    used: u64,
    /// This answer's share of the reservation.
    covered: u64,
}

impl RequestMemory {
    pub fn count_returned_token(&mut self) {
        self.used += RETURNED_TOKEN_BYTES;
    }

    pub fn count(&mut self, event: &Event) {
        self.used += match event {
            Event::Token(_, likeliest) => logprob_bytes(likeliest.len()),
            Event::Output(Output::Answer(text) | Output::Reasoning(text)) => {
                output_bytes(text.len())
            }
            Event::Output(Output::Call(call)) => {
                2 * output_bytes(serde_json::to_vec(&call.arguments).map_or(0, |json| json.len()))
            }
            Event::Begun { .. } | Event::Prefill { .. } | Event::Ended(_) => 0,
        };
    }

    /// Grows the reservation to cover what has been counted. The ledger keeps enough free for the
    /// tokens of one step, and the engine evicts weights before the next.
    pub fn cover(&mut self, grammar_bytes: u64) -> Result<(), Shortage> {
        if let lacking @ 1.. = (self.used + grammar_bytes).saturating_sub(self.covered) {
            let more = lacking.max(GROWTH_BYTES);
            self.reservation.lock().reserve_urgent(more)?;
            self.covered += more;
        }
        Ok(())
    }
}

fn output_bytes(length: usize) -> u64 {
    size_of::<Event>() as u64 + 48 + OUTPUT_COPIES * length as u64
}

fn logprob_bytes(alternatives: usize) -> u64 {
    (size_of::<Event>() + 64 + alternatives * size_of::<crate::Alternative>()) as u64
}
