//! Streams tensors from their source into the installed file, through a buffer of 1 MiB.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use siskin_model::{AFFINE_GROUP, Float, Folder, quantize_group};
use siskin_pager::forget_cached;

use crate::layout::{Layout, Move};
use crate::{Error, Result};

const BUFFER_BYTES: u64 = 1 << 20;
/// A gap up to this long is read and dropped, which is quicker than a new request.
const SKIPPED_BYTES: u64 = 8 << 20;
/// Written pages count as the process's memory until they are flushed and dropped.
const FLUSH_BYTES: u64 = 48 << 20;

/// Calls `advance` with the source bytes just moved.
pub fn transfer(
    source: &dyn Folder,
    files: &[String],
    layout: &Layout,
    path: &Path,
    mut advance: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let mut output = Output::create(path, layout.bytes).map_err(Error::writing(path))?;
    let mut buffer = vec![0; BUFFER_BYTES as usize];
    let close = |a: &Move, b: &Move| {
        let gap = b.source.offset.checked_sub(a.source.range().end);
        a.source.file == b.source.file && gap.is_some_and(|gap| gap <= SKIPPED_BYTES)
    };
    for run in layout.moves.chunk_by(close) {
        let name = &files[run[0].source.file];
        let failed = |error| source.failure(name, error);
        let mut position = run[0].source.offset;
        let mut reader = source.stream(name, position..run[run.len() - 1].source.range().end)?;
        for each in run {
            let mut gap = reader.by_ref().take(each.source.offset - position);
            io::copy(&mut gap, &mut io::sink()).map_err(failed)?;
            position = each.source.range().end;

            let slice_bytes = each.source.length / each.slices;
            for slice in 0..each.slices {
                let start = |(_, to): &(_, siskin_model::Tensor)| {
                    to.offset + slice * to.stride.unwrap_or(0)
                };
                let mut offsets: Vec<_> = each.targets.iter().map(start).collect();
                for done in (0..slice_bytes).step_by(BUFFER_BYTES as usize) {
                    let bytes = &mut buffer[..BUFFER_BYTES.min(slice_bytes - done) as usize];
                    reader.read_exact(bytes).map_err(failed)?;
                    match each.quantize {
                        None => output.append(&mut offsets, &[&*bytes]),
                        Some((float, bits)) => {
                            output.append(&mut offsets, &quantize(bytes, float, bits))
                        }
                    }
                    .map_err(Error::writing(path))?;
                    advance(bytes.len() as u64)?;
                }
            }
        }
    }
    output.flush().map_err(Error::writing(path))
}

/// Returns the codes, scales and biases of whole groups.
fn quantize(bytes: &[u8], float: Float, bits: usize) -> [Vec<u8>; 3] {
    let [mut codes, mut scales, mut biases] = [(); 3].map(|()| Vec::new());
    for group in bytes.chunks_exact(AFFINE_GROUP * float.bytes()) {
        let [scale, bias] =
            quantize_group(&std::array::from_fn(|at| float.get(group, at)), bits, &mut codes);
        scales.extend(scale.to_le_bytes());
        biases.extend(bias.to_le_bytes());
    }
    [codes, scales, biases]
}

struct Output {
    file: File,
    bytes: u64,
    unflushed: u64,
}

impl Output {
    /// Claims the space first. A full disk then fails at once, and experts are not fragmented
    /// by the order in which their parts arrive.
    fn create(path: &Path, bytes: u64) -> io::Result<Self> {
        let file = File::create(path)?;
        #[cfg(target_os = "linux")]
        if let Err(rustix::io::Errno::NOSPC) =
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes)
        {
            return Err(io::Error::other(format!(
                "the disk lacks the {} MiB that it takes",
                bytes >> 20
            )));
        }
        file.set_len(bytes)?;
        Ok(Self { file, bytes, unflushed: 0 })
    }

    /// Writes each part at its offset, and moves the offset past it.
    fn append(&mut self, offsets: &mut [u64], parts: &[impl AsRef<[u8]>]) -> io::Result<()> {
        for (offset, part) in offsets.iter_mut().zip(parts.iter().map(AsRef::as_ref)) {
            self.file.seek(SeekFrom::Start(*offset))?;
            self.file.write_all(part)?;
            *offset += part.len() as u64;
            self.unflushed += part.len() as u64;
        }
        if self.unflushed >= FLUSH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        forget_cached(&self.file, 0..self.bytes);
        self.unflushed = 0;
        Ok(())
    }
}
