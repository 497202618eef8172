use std::io;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rayon_core::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

use crate::file::WeightFile;
use crate::layout::{ALIGNMENT, ReadLayout};
use crate::{Access, Checksums, Error, Extent, Pages, READ_THREADS, Result, Span};

const PARTS: usize = 6;
/// A shorter read would not repay waking a thread for it.
const SHORTEST_PART: usize = 512 << 10;
/// The most threads of a split read. A unit that lies in many places has more than [`PARTS`].
const THREADS: usize = 2 * PARTS;
/// Windows serialises the reads on one handle, so there each of those threads has its own.
const HANDLES: usize = if cfg!(windows) { THREADS } else { 1 };

/// The threads that take the other parts of split reads. Starting one can take as long as its read.
static HELPERS: LazyLock<std::result::Result<ThreadPool, ThreadPoolBuildError>> =
    LazyLock::new(|| {
        let builder = ThreadPoolBuilder::new().num_threads(READ_THREADS * (PARTS - 1));
        builder.thread_name(|_| "siskin-part".into()).build()
    });

/// One thread's access to the files.
pub struct Reader {
    /// Each with its handles, all opened at the start so that they are of the same file.
    files: Vec<(PathBuf, Vec<WeightFile>)>,
    checksums: Arc<Checksums>,
    staging: Option<Pages>,
}

impl Reader {
    /// The memory that [`stream`](Self::stream) takes on each thread.
    pub const STAGING_BYTES: usize = 4 << 20;

    pub fn open(paths: &[PathBuf], access: Access, checksums: Arc<Checksums>) -> Result<Self> {
        let open =
            |path: &PathBuf| match (0..HANDLES).map(|_| WeightFile::open(path, access)).collect() {
                Ok(handles) => Ok((path.clone(), handles)),
                Err(source) => Err(Error::Read { path: path.clone(), source }),
            };
        Ok(Self { files: paths.iter().map(open).collect::<Result<_>>()?, checksums, staging: None })
    }

    /// Reads extents into memory as their layout says, and checks what was never read before.
    pub(crate) fn read(
        &self,
        extents: &[Extent],
        layout: &ReadLayout,
        memory: &mut [u8],
    ) -> Result<()> {
        self.read_unchecked(layout, memory)?;
        self.check_pieces(extents, layout, memory)
    }

    /// The same in a few parts at once, which keeps the disk's queue full even for a single unit.
    /// It is for when the cores have nothing else to do.
    pub fn read_in_parts(
        &self,
        extents: &[Extent],
        layout: &ReadLayout,
        memory: &mut [u8],
    ) -> Result<()> {
        let longest = layout.bytes.div_ceil(PARTS).max(SHORTEST_PART).next_multiple_of(ALIGNMENT);
        let parts = buffers(layout, memory).flat_map(|(read, buffer)| {
            buffer.chunks_mut(longest).zip((0..).step_by(longest)).map(move |(buffer, start)| {
                let (offset, length) =
                    (read.offset + start as u64, longest.min(read.length - start));
                (Extent { offset, length, ..read }, buffer)
            })
        });
        in_parallel(parts, |thread, (read, buffer)| self.read_extent(thread, read, buffer))?;
        self.check_pieces(extents, layout, memory)
    }

    /// Checks several extents at once. It is for small ones, whose spans take longer to read than they do.
    pub fn check_all(&self, extents: &[Extent]) -> Result<()> {
        let extents = extents.iter().filter(|&&extent| !self.checksums.has_passed(extent));
        in_parallel(extents, |_, &extent| self.check(extent, &[]))
    }

    fn read_unchecked(&self, layout: &ReadLayout, memory: &mut [u8]) -> Result<()> {
        buffers(layout, memory).try_for_each(|(read, buffer)| self.read_extent(0, read, buffer))
    }

    fn read_extent(&self, thread: usize, read: Extent, buffer: &mut [u8]) -> Result<()> {
        let (path, handles) = &self.files[read.file];
        let file = &handles[thread % handles.len()];
        let outcome = file.read(read.offset, read.length, buffer);
        if file.has_changed() {
            return Err(Error::Changed(path.clone()));
        }
        outcome.map_err(|source| Error::Read { path: path.clone(), source })
    }

    fn check_pieces(&self, extents: &[Extent], layout: &ReadLayout, memory: &[u8]) -> Result<()> {
        let mut pieces = extents.iter().zip(&layout.pieces);
        pieces.try_for_each(|(&extent, place)| self.check(extent, &memory[place.clone()]))
    }

    /// Checks the spans that an extent touches. `at_hand` has its bytes, or none of them; a span
    /// that reaches beyond those is read for the purpose.
    pub fn check(&self, extent: Extent, at_hand: &[u8]) -> Result<()> {
        self.checksums.check_once(extent, |span @ &Span { offset, length, .. }| {
            let start = offset.checked_sub(extent.offset).map(|start| start as usize);
            let intact = match start.and_then(|start| at_hand.get(start..start + length as usize)) {
                Some(bytes) => span.matches(bytes),
                None => {
                    let layout =
                        ReadLayout::of(&[Extent { offset, length: length as usize, ..extent }]);
                    let mut memory = Pages::sparse(layout.bytes)?;
                    self.read_unchecked(&layout, &mut memory)?;
                    span.matches(&memory[layout.pieces[0].clone()])
                }
            };
            let path = || self.files[extent.file].0.clone();
            if intact { Ok(()) } else { Err(Error::Damaged { path: path(), offset, length }) }
        })
    }

    /// Passes a unit through a small buffer, for slots that a read cannot land in. `deliver`
    /// gets batches of parts: a piece's index, a sector-aligned offset in it, and the bytes.
    pub fn stream(
        &mut self,
        unit: &[Extent],
        mut deliver: impl FnMut(&[(usize, usize, &[u8])]),
    ) -> Result<()> {
        const PART: usize = Reader::STAGING_BYTES - 2 * ALIGNMENT;
        let (mut places, mut parts) = (Vec::new(), Vec::new());
        for (piece, extent) in unit.iter().enumerate() {
            for start in (0..extent.length).step_by(PART) {
                let length = PART.min(extent.length - start);
                places.push((piece, start));
                parts.push(Extent { offset: extent.offset + start as u64, length, ..*extent });
            }
        }

        let mut staging =
            self.staging.take().map_or_else(|| Pages::new(Self::STAGING_BYTES), Ok)?;
        let mut first = 0;
        while first < parts.len() {
            let layout = (first + 1..=parts.len())
                .map(|end| ReadLayout::of(&parts[first..end]))
                .take_while(|layout| layout.bytes <= Self::STAGING_BYTES)
                .last()
                .expect("one part always fits");
            self.read(&parts[first..], &layout, &mut staging)?;
            let batch: Vec<_> = (places[first..].iter().zip(layout.pieces))
                .map(|(&(piece, start), range)| (piece, start, &staging[range]))
                .collect();
            deliver(&batch);
            first += batch.len();
        }
        self.staging = Some(staging);
        Ok(())
    }
}

/// Deals the items out to a few threads, of which this is the first. `work` gets its thread's number.
fn in_parallel<T: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(usize, T) -> Result<()> + Sync,
) -> Result<()> {
    let mut batches: [Vec<_>; THREADS] = Default::default();
    items.enumerate().for_each(|(index, item)| batches[index % THREADS].push(item));
    let mut outcomes = [const { Ok(()) }; THREADS];
    let mut jobs = (batches.into_iter().zip(&mut outcomes).enumerate())
        .take_while(|(_, (batch, _))| !batch.is_empty())
        .map(|(thread, (batch, outcome))| {
            let work = &work;
            move || *outcome = batch.into_iter().try_for_each(|item| work(thread, item))
        })
        .peekable();
    let own = jobs.next();
    if jobs.peek().is_none() {
        own.into_iter().for_each(|job| job());
    } else {
        let helpers =
            HELPERS.as_ref().map_err(|error| Error::Thread(io::Error::other(error.to_string())))?;
        helpers.in_place_scope(|scope| {
            jobs.by_ref().for_each(|job| scope.spawn(|_| job()));
            own.into_iter().for_each(|job| job());
        });
    }
    drop(jobs);
    outcomes.into_iter().collect()
}

/// Each read of a layout, with the memory that it lands in.
fn buffers<'a>(
    layout: &ReadLayout,
    mut memory: &'a mut [u8],
) -> impl Iterator<Item = (Extent, &'a mut [u8])> {
    layout.reads.iter().map(move |&read| {
        let buffer = memory.split_off_mut(..read.length.next_multiple_of(ALIGNMENT));
        (read, buffer.expect("the memory holds the layout"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each handle is of another file, whose bytes tell which one a part was read through.
    #[test]
    fn each_thread_of_a_split_read_has_its_own_handle() {
        let (folder, length) = (tempfile::tempdir().unwrap(), PARTS * SHORTEST_PART);
        let open = |handle: usize| {
            let path = folder.path().join(handle.to_string());
            std::fs::write(&path, vec![handle as u8; length]).unwrap();
            WeightFile::open(&path, Access::Buffered).unwrap()
        };
        let files = vec![(PathBuf::new(), (0..THREADS).map(open).collect())];
        let reader = Reader { files, checksums: Arc::default(), staging: None };
        let unit = [Extent { file: 0, offset: 0, length }];
        let layout = ReadLayout::of(&unit);
        let mut memory = Pages::new(layout.bytes).unwrap();
        reader.read_in_parts(&unit, &layout, &mut memory).unwrap();
        let mut handles = memory[layout.pieces[0].clone()].to_vec();
        handles.dedup();
        assert_eq!(handles, [0, 1, 2, 3, 4, 5]);
    }
}
