//! Writes a source into a folder, in the installed format.

use std::fs::File;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::path::Path;

use siskin_model::{Checkpoint, Folder, Role, Usage, describe, gguf};

use crate::layout::Layout;
use crate::manifest::{GGUF_HEADER, MANIFEST, Manifest, VERSION, WEIGHTS};
use crate::source::{Opened, Source};
use crate::transfer::transfer;
use crate::{Error, Result};

/// Small models lose much at 4 bits, and gain little.
const FOUR_BIT_PARAMETERS: u64 = 8_000_000_000;

/// What to do with an unquantized source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    /// 8 bits below 8 billion parameters, and 4 from there on.
    Default,
    Bits(usize),
    Never,
}

/// Bytes of weights fetched.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

/// A source whose headers have been read.
struct Prepared {
    opened: Opened,
    checkpoint: Checkpoint,
    bits: Option<usize>,
    layout: Layout,
}

fn prepare(source: &Source, quantize: Quantize) -> Result<Prepared> {
    let opened = source.open()?;
    let checkpoint = Checkpoint::read(&*opened.folder, opened.gguf.as_deref())?;
    let (_, storage) = describe(&checkpoint)?;
    let bits = match (quantize, unquantized_parameters(&checkpoint, &storage.usage)) {
        (Quantize::Bits(_), None) => return Err(Error::AlreadyQuantized(source.to_string())),
        (Quantize::Never, _) | (_, None) => None,
        (Quantize::Bits(bits), _) => Some(bits),
        (Quantize::Default, Some(count)) => Some(if count < FOUR_BIT_PARAMETERS { 8 } else { 4 }),
    };
    Ok(Prepared {
        layout: Layout::new(&checkpoint, &storage.usage, bits),
        opened,
        checkpoint,
        bits,
    })
}

/// The checkpoint that a default pull would install, and the source's files. It reads no weights.
pub fn preview(source: &str) -> Result<(Box<dyn Folder>, Checkpoint)> {
    let Prepared { opened, checkpoint, layout, .. } =
        prepare(&Source::parse(source)?, Quantize::Default)?;
    Ok((
        opened.folder,
        Checkpoint { files: vec![WEIGHTS.into()], tensors: layout.tensors, ..checkpoint },
    ))
}

pub fn install(
    source: &Source,
    quantize: Quantize,
    target: &Path,
    report: &mut dyn FnMut(Progress) -> ControlFlow<()>,
) -> Result<()> {
    let Prepared { opened, checkpoint, bits, layout } = prepare(source, quantize)?;
    let Opened { folder, gguf, revision } = opened;
    if let Some(name) = &gguf {
        copy(&*folder, name, gguf::read(&*folder, name)?.length, &target.join(GGUF_HEADER))?;
    } else {
        for name in ["config.json"].into_iter().chain(siskin_text::FILES) {
            if folder.contains(name)? {
                copy(&*folder, name, folder.length(name)?, &target.join(name))?;
            }
        }
    }

    let mut progress =
        Progress { done: 0, total: layout.moves.iter().map(|each| each.source.length).sum() };
    transfer(&*folder, &checkpoint.files, &layout, &target.join(WEIGHTS), |bytes| {
        progress.done += bytes;
        if report(progress).is_break() { Err(Error::Cancelled) } else { Ok(()) }
    })?;

    let manifest = Manifest {
        format_version: VERSION,
        source: source.to_string(),
        revision,
        quantized_bits: bits,
        gguf: gguf.is_some(),
        tensors: layout.tensors,
    };
    let json = serde_json::to_vec(&manifest).expect("a manifest is plain data");
    let path = target.join(MANIFEST);
    write_durably(&path, &mut json.as_slice()).map(drop).map_err(Error::writing(&path))
}

/// The number of weights, unless some are quantized.
fn unquantized_parameters(checkpoint: &Checkpoint, usage: &[Usage]) -> Option<u64> {
    let matrices = usage.iter().filter(|usage| usage.role != Role::Vector);
    let count = |usage: &Usage| {
        let tensor = &checkpoint.tensors[&usage.tensor];
        tensor.dtype.float().map(|_| tensor.shape.iter().product::<u64>())
    };
    matrices.map(count).sum()
}

fn copy(source: &dyn Folder, name: &str, length: u64, path: &Path) -> Result<()> {
    let copied =
        write_durably(path, &mut source.stream(name, 0..length)?).map_err(Error::writing(path))?;
    if copied < length {
        return Err(source.failure(name, io::ErrorKind::UnexpectedEof.into()).into());
    }
    Ok(())
}

fn write_durably(path: &Path, contents: &mut impl Read) -> io::Result<u64> {
    let mut file = File::create(path)?;
    let copied = io::copy(contents, &mut file)?;
    file.sync_all().map(|()| copied)
}
