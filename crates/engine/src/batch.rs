use std::ops::Range;

use siskin_model::{Attention, Rope};

use crate::{Backend, LOGIT_ROWS};

/// Chooses the kernels. The two round differently, unless a back end's
/// [phases agree](crate::Backend::PHASES_AGREE). Either takes any number of a sequence's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Prefill,
    Decode,
}

/// Consecutive rows of a batch that continue one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    pub sequence: usize,
    pub rows: Range<usize>,
    pub first_position: usize,
}

impl Span {
    pub fn position(&self, row: usize) -> usize {
        self.first_position + row - self.rows.start
    }
}

/// The input of one forward pass: rows of one sequence or of several.
#[derive(Debug)]
pub struct Batch {
    pub phase: Phase,
    /// Of the residual: the model's, or its drafter's.
    pub hidden_size: usize,
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// For each rope, row and pair: the cosine and the sine. They are computed here because a
    /// GPU's own are poor at large angles.
    pub rotations: Vec<Vec<[f32; 2]>>,
}

impl Batch {
    /// The ropes turn each row as if it were `lead` positions further on.
    pub(crate) fn new<B: Backend>(
        phase: Phase,
        hidden_size: usize,
        tokens: Vec<u32>,
        spans: Vec<Span>,
        ropes: &[Rope],
        lead: usize,
    ) -> Self {
        let table = |Rope { frequencies, magnitude, lag, .. }: &Rope| {
            let mut table = Vec::with_capacity(tokens.len() * frequencies.len());
            for span in &spans {
                for row in span.rows.clone() {
                    let position = (span.position(row) + lead).saturating_sub(*lag);
                    let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
                    table.extend(angles.map(|angle| B::cos_sin(angle).map(|it| it * magnitude)));
                }
            }
            table
        };
        let rotations = ropes.iter().map(table).collect();
        Self { phase, hidden_size, tokens, spans, rotations }
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// The positions of its own sequence that a row attends to. Back ends have no mask of their own.
    pub fn visible(&self, row: usize, attention: &Attention) -> Range<usize> {
        attention.visible(self.locate(row).1)
    }

    /// A row's sequence, and its position in that.
    pub fn locate(&self, row: usize) -> (usize, usize) {
        let span = &self.spans[self.spans.partition_point(|span| span.rows.end <= row)];
        (span.sequence, span.position(row))
    }

    /// Whether some of a span's rows may be [taken back](crate::KvStore::rewind) after this batch.
    pub fn may_rewind(&self, sequence: usize) -> bool {
        let has_drafts = |span: &Span| span.sequence == sequence && span.rows.len() > 1;
        self.phase == Phase::Decode
            && self.rows() <= LOGIT_ROWS
            && self.spans.iter().any(has_drafts)
    }

    /// The furthest that any row is in its sequence.
    pub fn last_position(&self) -> usize {
        self.spans.iter().map(|span| span.position(span.rows.end - 1)).max().unwrap_or(0)
    }

    /// Cuts some rows into spans of one sequence, each no longer than `longest` allows for the
    /// position at which it begins.
    pub fn runs(&self, rows: Range<usize>, longest: impl Fn(usize) -> usize) -> Vec<Span> {
        let mut runs = Vec::new();
        for span in &self.spans {
            let (mut row, end) = (span.rows.start.max(rows.start), span.rows.end.min(rows.end));
            while row < end {
                let first_position = span.position(row);
                let rows = row..end.min(row + longest(first_position));
                row = rows.end;
                runs.push(Span { sequence: span.sequence, rows, first_position });
            }
        }
        runs
    }

    /// The rows that scratch is sized for.
    pub fn capacity(&self) -> usize {
        capacity_for(self.rows())
    }
}

/// Rounds up, so that batches of like size keep their scratch.
pub(crate) fn capacity_for(rows: usize) -> usize {
    rows.next_multiple_of(if rows <= 16 { 16 } else { 64 })
}

/// The same rope, with its divisors applied to its frequencies.
pub(crate) fn divided(rope: &Rope, vectors: &[Vec<f32>]) -> Rope {
    let mut rope = rope.clone();
    let divisors = rope.divisors.take().map_or(&[][..], |divisors| &vectors[divisors.0]);
    rope.frequencies
        .iter_mut()
        .zip(divisors)
        .for_each(|(frequency, divisor)| *frequency /= divisor);
    rope
}
