//! The checksums of an install's files and weights, and which of them hold.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use siskin_model::Tensor;
use siskin_pager::{Span, forget_cached};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::{Error, Reporter, Result, Stage};

/// A span's offset, length and checksum.
pub const RECORD_BYTES: usize = 8 + 4 + 8;
/// Pages that were read count as the process's memory until they are dropped.
const CACHED_BYTES: u64 = 32 << 20;

/// The XXH3 of a whole file. It is written as text, because JSON's numbers are often doubles.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileChecksum(#[serde(with = "hex")] [u8; 8]);

pub type FileChecksums = BTreeMap<String, FileChecksum>;

impl FileChecksum {
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(xxh3_64(bytes).to_be_bytes())
    }

    /// `None` if there is no such file.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        let Some(mut reader) = open(path)?.map(BufReader::new) else { return Ok(None) };
        let mut hasher = Xxh3Default::new();
        while let bytes @ [_, ..] = reader.fill_buf().map_err(Error::reading(path))? {
            hasher.update(bytes);
            let count = bytes.len();
            reader.consume(count);
        }
        Ok(Some(Self(hasher.digest().to_be_bytes())))
    }
}

/// The names of those that are missing, or are not as they were.
pub fn damaged_files(folder: &Path, files: &FileChecksums) -> Result<Vec<String>> {
    let mut damaged = Vec::new();
    for (name, &checksum) in files {
        if FileChecksum::of(&folder.join(name))? != Some(checksum) {
            damaged.push(name.clone());
        }
    }
    Ok(damaged)
}

/// Spans of the weights, by their offsets.
#[derive(Default)]
pub struct Spans(BTreeMap<u64, Span>);

impl Spans {
    /// Takes what records there are. A damaged one merely fails to match.
    pub fn read(path: &Path) -> Result<Self> {
        let mut spans = Self::default();
        let Some(mut reader) = open(path)?.map(BufReader::new) else { return Ok(spans) };
        loop {
            match read_record(&mut reader) {
                Ok(span) => spans.insert(span),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(spans),
                Err(error) => return Err(Error::reading(path)(error)),
            }
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.len() * RECORD_BYTES);
        for Span { offset, length, checksum } in self.0.values() {
            bytes.extend(offset.to_le_bytes());
            bytes.extend(length.to_le_bytes());
            bytes.extend(checksum.to_le_bytes());
        }
        bytes
    }

    pub fn insert(&mut self, span: Span) {
        if (1..=Span::MAX_BYTES).contains(&span.length) {
            self.0.insert(span.offset, span);
        }
    }

    /// The span of just these bytes.
    pub fn get(&self, range: &Range<u64>) -> Option<Span> {
        self.0.get(&range.start).copied().filter(|span| span.end() == range.end)
    }

    /// In order, without any that overlaps the one before.
    pub fn into_vec(self) -> Vec<Span> {
        let mut spans = Vec::from_iter(self.0.into_values());
        spans.dedup_by(|next, kept| next.offset < kept.end());
        spans
    }

    /// The slices of a tensor that these spans do not cover exactly. A dense tensor has one.
    pub fn gaps_in(&self, tensor: &Tensor) -> impl Iterator<Item = u64> {
        let slices = tensor.stride.and(tensor.shape.first().copied()).unwrap_or(1).max(1);
        let length = tensor.bytes().map(|bytes| bytes / slices).filter(|&length| length > 0);
        let is_covered = move |slice: u64| {
            let mut at =
                slice.checked_mul(tensor.stride.unwrap_or(0))?.checked_add(tensor.offset)?;
            let end = at.checked_add(length?)?;
            while at < end {
                at = self.0.get(&at)?.end();
            }
            (at == end).then_some(())
        };
        (0..slices).filter(move |&slice| is_covered(slice).is_none())
    }

    /// Reads the weights, and takes out and returns the spans that do not match them.
    pub fn take_damaged(&mut self, weights: &Path, reporter: &Reporter) -> Result<Self> {
        let Some(mut file) = open(weights)? else { return Ok(std::mem::take(self)) };
        reporter.begin(
            Stage::Checking,
            0,
            self.0.values().map(|span| u64::from(span.length)).sum(),
        );
        let (mut damaged, mut bytes, mut cached) = (Self::default(), Vec::new(), 0);
        for span in self.0.values() {
            bytes.resize(span.length as usize, 0);
            // What the disk cannot read is damaged too, and writing it again may cure it.
            let read =
                file.seek(SeekFrom::Start(span.offset)).and_then(|_| file.read_exact(&mut bytes));
            if read.is_err() || !span.matches(&bytes) {
                damaged.insert(*span);
            } else if span.offset >= cached + CACHED_BYTES {
                forget_cached(&file, cached..span.offset);
                cached = span.offset;
            }
            reporter.advance(span.length.into())?;
        }
        self.0.retain(|offset, _| !damaged.0.contains_key(offset));
        Ok(damaged)
    }
}

impl FromIterator<Span> for Spans {
    fn from_iter<I: IntoIterator<Item = Span>>(items: I) -> Self {
        let mut spans = Self::default();
        items.into_iter().for_each(|span| spans.insert(span));
        spans
    }
}

fn read_record(reader: &mut impl Read) -> io::Result<Span> {
    let (mut offset, mut length, mut checksum) = ([0; 8], [0; 4], [0; 8]);
    for field in [&mut offset[..], &mut length, &mut checksum] {
        reader.read_exact(field)?;
    }
    Ok(Span {
        offset: u64::from_le_bytes(offset),
        length: u32::from_le_bytes(length),
        checksum: u64::from_le_bytes(checksum),
    })
}

fn open(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => file.map(Some).map_err(Error::reading(path)),
    }
}
