//! Checks each part of a file when it is first read.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use xxhash_rust::xxh3::xxh3_64;

use crate::{Extent, Result};

/// A run of bytes in a file, and their XXH3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub offset: u64,
    pub length: u32,
    pub checksum: u64,
}

impl Span {
    /// Spans are short, so that checking one of which a unit has only a part costs little.
    pub const MAX_BYTES: u32 = 1 << 20;

    pub fn of(offset: u64, bytes: &[u8]) -> Self {
        Self { offset, length: bytes.len() as u32, checksum: xxh3_64(bytes) }
    }

    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.length.into())
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        *self == Self::of(self.offset, bytes)
    }
}

/// The spans of each file that has any, and which of them have passed. They need not begin or end
/// where units do.
#[derive(Debug, Default)]
pub struct Checksums {
    files: Vec<Arc<FileSpans>>,
}

#[derive(Debug, Default)]
struct FileSpans {
    spans: Vec<Span>,
    passed: Vec<AtomicBool>,
}

impl Checksums {
    /// The memory that each span takes.
    pub const SPAN_BYTES: u64 = (size_of::<Span>() + size_of::<AtomicBool>()) as u64;

    /// Takes the spans of the first file, which are in order and do not overlap.
    pub fn new(spans: Vec<Span>) -> Self {
        let passed = spans.iter().map(|_| AtomicBool::new(false)).collect();
        Self { files: vec![FileSpans { spans, passed }.into()] }
    }

    /// These for the first `count` files, and those for the files after them.
    pub fn followed_by(&self, count: usize, others: &Self) -> Self {
        let mut files = self.files.clone();
        files.resize_with(count, Arc::default);
        Self { files: [files, others.files.clone()].concat() }
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.spans.len() as u64 * Self::SPAN_BYTES).sum()
    }

    /// Calls `check` for each span that the extent touches, unless it has passed before.
    pub(crate) fn check_once(
        &self,
        extent: Extent,
        mut check: impl FnMut(&Span) -> Result<()>,
    ) -> Result<()> {
        // Two threads may check a span at once, which does no harm.
        self.pending(extent)
            .try_for_each(|(span, passed)| check(span).map(|()| passed.store(true, Relaxed)))
    }

    pub(crate) fn has_passed(&self, extent: Extent) -> bool {
        self.pending(extent).next().is_none()
    }

    fn pending(&self, extent: Extent) -> impl Iterator<Item = (&Span, &AtomicBool)> {
        let (spans, passed) = match self.files.get(extent.file) {
            Some(file) => (&file.spans[..], &file.passed[..]),
            None => Default::default(),
        };
        let first = spans.partition_point(|span| span.end() <= extent.offset);
        let touches = move |span: &&Span| {
            extent.length > 0 && span.offset < extent.offset + extent.length as u64
        };
        let spans = spans[first..].iter().take_while(touches).zip(&passed[first..]);
        spans.filter(|(_, passed)| !passed.load(Relaxed))
    }
}
