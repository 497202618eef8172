use std::ops::Range;

use siskin_model::{Attention, Coordinates, Rope};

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
    /// The rows of each [block](siskin_model::Spec::longest_block), in order.
    pub blocks: Vec<Range<usize>>,
    /// The rows that scratch is sized for.
    pub capacity: usize,
    /// For each rope, row and pair: the cosine and the sine. They are computed here because a
    /// GPU's own are poor at large angles.
    pub rotations: Vec<Vec<[f32; 2]>>,
}

impl Batch {
    /// With no blocks, and no rotations yet.
    pub(crate) fn new(
        phase: Phase,
        hidden_size: usize,
        tokens: Vec<u32>,
        spans: Vec<Span>,
    ) -> Self {
        let capacity = capacity_for(tokens.len());
        Self {
            phase,
            hidden_size,
            tokens,
            spans,
            blocks: Vec::new(),
            capacity,
            rotations: Vec::new(),
        }
    }

    /// `locate` gives the coordinates by which a position of a span is turned.
    pub(crate) fn rotate<B: Backend>(
        &mut self,
        ropes: &[Rope],
        locate: impl Fn(usize, usize) -> Coordinates,
    ) {
        let table = |Rope { frequencies, magnitude, lag, axes, .. }: &Rope| {
            let mut table = Vec::with_capacity(self.tokens.len() * frequencies.len());
            for (at, span) in self.spans.iter().enumerate() {
                for row in span.rows.clone() {
                    let own = locate(at, span.position(row).saturating_sub(*lag));
                    table.extend(frequencies.iter().enumerate().map(|(pair, frequency)| {
                        let position = own[axes.get(pair).copied().unwrap_or(0)];
                        B::cos_sin(position as f32 * frequency).map(|it| it * magnitude)
                    }));
                }
            }
            table
        };
        self.rotations = ropes.iter().map(table).collect();
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// The positions of its own sequence that a row attends to. Back ends have no mask of their own.
    pub fn visible(&self, row: usize, attention: &Attention) -> Range<usize> {
        let position = self.locate(row).1;
        let Range { start, end } = attention.visible(position);
        match self.block_of(row).filter(|_| attention.two_way) {
            Some(block) => start..position + block.end - row,
            None => start..end,
        }
    }

    fn block_of(&self, row: usize) -> Option<&Range<usize>> {
        let next = self.blocks.get(self.blocks.partition_point(|block| block.end <= row));
        next.filter(|block| block.start <= row)
    }

    /// Cuts its rows into ubatches of `most`, or more where that keeps a block whole.
    pub fn ubatches(&self, most: usize) -> Vec<Range<usize>> {
        let (mut ubatches, mut start) = (Vec::new(), 0);
        while start < self.rows() {
            let end = match self.block_of(start + most) {
                Some(block) if block.start > start => block.start,
                Some(block) => block.end,
                None => self.rows().min(start + most),
            };
            ubatches.push(start..end);
            start = end;
        }
        ubatches
    }

    /// Cuts a ubatch into the rows that are stored together before they attend: each block, and
    /// between blocks the pieces that `cut` makes.
    pub fn stages(
        &self,
        ubatch: Range<usize>,
        cut: impl Fn(Range<usize>) -> Vec<Range<usize>>,
    ) -> Vec<Range<usize>> {
        let (mut stages, mut start) = (Vec::new(), ubatch.start);
        let inside = self.blocks.iter().filter(|block| ubatch.contains(&block.start));
        for block in inside.cloned().chain(std::iter::once(ubatch.end..ubatch.end)) {
            if start < block.start {
                stages.extend(cut(start..block.start));
            }
            start = block.end;
            stages.extend(Some(block).filter(|block| !block.is_empty()));
        }
        stages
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
