//! Streams what an install lacks from its source, each file in order and in few requests.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;

use siskin_model::{AFFINE_GROUP, quantize_group};
use siskin_pager::Span;

use crate::checksums::{FileChecksum, FileChecksums, Spans};
use crate::journal::{Entry, Journal, RunningHash};
use crate::layout::{Piece, Rounding};
use crate::output::Output;
use crate::prepared::{Prepared, SmallFile};
use crate::verify::Survey;
use crate::{Error, Progress, Reporter, Result, Stage};

const BUFFER_BYTES: u64 = 1 << 20;
/// A gap up to this long is read and dropped, which is quicker than a new request.
const SKIPPED_BYTES: u64 = 8 << 20;
/// One part in this many of a file may be fetched only so that its SHA-256 can be checked.
const HASHED_WASTE: u64 = 10;
/// A pull that is killed loses this much at most, and no more than a hundredth of a file.
const UNRECORDED_BYTES: u64 = 8 << 20;

pub struct Transfer<'a> {
    prepared: &'a Prepared<'a>,
    folder: &'a Path,
    reporter: &'a Reporter<'a>,
    /// A repair keeps none: the install's own checksums tell how far it came.
    journal: Option<Journal>,
    held: Survey,
    output: Output,
    buffer: Vec<u8>,
}

impl<'a> Transfer<'a> {
    pub fn new(
        prepared: &'a Prepared<'a>,
        folder: &'a Path,
        held: Survey,
        journal: Option<Journal>,
        reporter: &'a Reporter<'a>,
    ) -> Result<Self> {
        let output = Output::open(folder, prepared.layout.bytes)?;
        Ok(Self { prepared, folder, reporter, journal, held, output, buffer: Vec::new() })
    }

    /// Returns the checksums of the small files and of the weights. `hash_so_far` gives the
    /// state that an earlier pull left for a source file.
    pub fn run(
        mut self,
        mut hash_so_far: impl FnMut(usize) -> Option<RunningHash>,
    ) -> Result<(FileChecksums, Spans)> {
        let Prepared { layout, checkpoint, small_files, .. } = self.prepared;
        let files = 0..checkpoint.files.len();
        let pieces = || files.clone().flat_map(|file| layout.pieces(file));
        let done = pieces().filter(|piece| self.has(piece)).map(|piece| length(&piece.source));
        let total = files.clone().map(|file| layout.source_bytes(file));
        self.reporter.begin(Stage::Fetching, done.sum(), total.sum());

        let copy = |file: &SmallFile| Ok((file.name.into(), self.copy(file)?));
        let copied = small_files.iter().map(copy).collect::<Result<_>>()?;
        for file in files.clone() {
            let outcome = self.move_file(file, hash_so_far(file).unwrap_or_default());
            if let Err(Error::WrongHash(_) | Error::WrongInCache(_) | Error::Changed(_)) = outcome {
                self.record(Entry::Discarded { file })?;
            }
            outcome?;
        }
        self.output.flush()?;
        let targets = pieces().flat_map(|piece| piece.targets);
        let span = |target| self.held.intact_spans.get(&target).expect("every piece was moved");
        Ok((copied, targets.map(span).collect()))
    }

    fn has(&self, piece: &Piece) -> bool {
        piece.targets.iter().all(|target| self.held.intact_spans.get(target).is_some())
    }

    fn copy(&mut self, SmallFile { name, from, bytes }: &SmallFile) -> Result<FileChecksum> {
        if let Some(&checksum) = self.held.intact_files.get(*name) {
            return Ok(checksum);
        }
        let (origin, path) = (&self.prepared.origin, self.folder.join(name));
        let mut reader = origin.folder().stream(from, 0..*bytes)?;
        let created =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(&path));
        let mut file = created.map_err(Error::writing(&path))?;
        let mut hash = RunningHash::default();
        while hash.bytes < *bytes {
            self.fill(&mut reader, from, BUFFER_BYTES.min(bytes - hash.bytes))?;
            hash.update(&self.buffer);
            file.write_all(&self.buffer).map_err(Error::writing(&path))?;
        }
        file.sync_all().map_err(Error::writing(&path))?;
        let is_whole = *bytes == origin.folder().length(from)?;
        if is_whole && origin.sha256(from)?.is_some_and(|expected| expected != hash.finish()) {
            return Err(origin.wrong_hash(from));
        }
        let checksum = FileChecksum::of(&path)?.ok_or(Error::Damaged(path))?;
        self.record(Entry::Copied { name: name.to_string(), checksum }).map(|()| checksum)
    }

    /// Fetches what is missing before the point that the hash has reached, and then all the rest
    /// of the file through the hash. A file that is not hashed has only the first step.
    fn move_file(&mut self, file: usize, mut hash: RunningHash) -> Result<()> {
        let Prepared { origin, checkpoint, layout, .. } = self.prepared;
        let name = &checkpoint.files[file];
        let size = origin.folder().length(name)?;
        let expected = if self.should_hash(file, size) { origin.sha256(name)? } else { None };

        let mut reached = expected.map_or(u64::MAX, |_| hash.bytes);
        let (ahead, mut behind): (Vec<_>, Vec<_>) = layout.pieces(file).partition(|piece| {
            // Tensors that share bytes cannot both be taken from one stream.
            let is_ahead = piece.source.start >= reached;
            reached = if is_ahead { piece.source.end } else { reached };
            is_ahead
        });
        behind.retain(|piece| !self.has(piece));
        let longest_gap = if origin.can_seek() { SKIPPED_BYTES } else { u64::MAX };
        let are_close = |a: &Piece, b: &Piece| {
            b.source.start.checked_sub(a.source.end).is_some_and(|gap| gap <= longest_gap)
        };
        for run in behind.chunk_by(are_close) {
            self.stream(file, run[0].source.start..run[run.len() - 1].source.end, run, None)?;
        }
        if let Some(expected) = expected {
            self.stream(file, hash.bytes.min(size)..size, &ahead, Some(&mut hash))?;
            if hash.finish() != expected {
                return Err(origin.wrong_hash(name));
            }
        }
        Ok(())
    }

    fn should_hash(&self, file: usize, size: u64) -> bool {
        let Prepared { origin, checkpoint, layout, .. } = self.prepared;
        let header = if file == 0 { checkpoint.header_bytes } else { 0 };
        let unused = size.saturating_sub(header + layout.source_bytes(file));
        let is_cheap = unused <= SKIPPED_BYTES.max(size / HASHED_WASTE) || !origin.can_seek();
        self.journal.is_some() && is_cheap
    }

    /// Reads a range in one request, and stores the pieces that lie in it.
    fn stream(
        &mut self,
        file: usize,
        range: Range<u64>,
        pieces: &[Piece],
        mut hash: Option<&mut RunningHash>,
    ) -> Result<()> {
        let Prepared { origin, checkpoint, layout, .. } = self.prepared;
        let name = &checkpoint.files[file];
        let interval = UNRECORDED_BYTES.min(layout.source_bytes(file) / 100);
        let mut reader = origin.folder().stream(name, range.clone())?;
        let (mut position, mut recorded) = (range.start, range.start);
        let (mut pieces, mut spans) = (pieces.iter().peekable(), Vec::new());
        while position < range.end {
            let piece = pieces.next_if(|piece| piece.source.start == position);
            let gap_end = pieces.peek().map_or(range.end, |next| next.source.start);
            let end = piece.map_or(gap_end.min(position + BUFFER_BYTES), |it| it.source.end);
            self.fill(&mut reader, name, end - position)?;
            position = end;
            hash.iter_mut().for_each(|hash| hash.update(&self.buffer));

            let piece = piece.filter(|piece| !self.has(piece));
            if let Some(piece) = piece {
                let stored = self.store(piece, name)?;
                spans.extend(stored.iter().map(|span| (span.offset, span.length, span.checksum)));
            }
            let bytes = piece.map_or(0, |piece| length(&piece.source));
            if position - recorded >= interval || position == range.end {
                let (spans, hash) = (std::mem::take(&mut spans), hash.as_ref().map(|it| it.save()));
                let Progress { done, total, .. } = self.reporter.progress();
                self.record(Entry::Moved {
                    file,
                    spans,
                    hash,
                    progress: Some([done + bytes, total]),
                })?;
                recorded = position;
            }
            self.reporter.advance(bytes)?;
        }
        Ok(())
    }

    fn fill(&mut self, reader: &mut impl Read, name: &str, bytes: u64) -> Result<()> {
        self.buffer.resize(bytes as usize, 0);
        let failed = |error| self.prepared.origin.folder().failure(name, error).into();
        reader.read_exact(&mut self.buffer).map_err(failed)
    }

    /// Writes the piece that is in the buffer.
    fn store(&mut self, piece: &Piece, name: &str) -> Result<Vec<Span>> {
        let rounded = piece.rounding.map(|rounding| round(&self.buffer, rounding));
        let parts = rounded.as_ref().map_or(std::slice::from_ref(&self.buffer), |planes| planes);
        let mut spans = Vec::new();
        for (target, bytes) in piece.targets.iter().zip(parts) {
            let span = Span::of(target.start, bytes);
            // Bytes that were hashed once and then lost must come back the same.
            let lost = self.held.damaged_spans.get(target);
            if self.journal.is_some() && lost.is_some_and(|lost| lost != span) {
                return Err(Error::Changed(self.prepared.origin.folder().locate(name)));
            }
            self.output.write(target.start, bytes)?;
            self.held.intact_spans.insert(span);
            spans.push(span);
        }
        Ok(spans)
    }

    fn record(&mut self, entry: Entry) -> Result<()> {
        self.journal.as_mut().map_or(Ok(()), |journal| journal.append(&entry))
    }
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// Returns the codes, scales and biases of whole groups.
fn round(bytes: &[u8], Rounding { from, bits }: Rounding) -> [Vec<u8>; 3] {
    let [mut codes, mut scales, mut biases] = [(); 3].map(|()| Vec::new());
    for group in bytes.chunks_exact(AFFINE_GROUP * from.bytes()) {
        let [scale, bias] =
            quantize_group(&std::array::from_fn(|at| from.get(group, at)), bits, &mut codes);
        scales.extend(scale.to_le_bytes());
        biases.extend(bias.to_le_bytes());
    }
    [codes, scales, biases]
}
