//! Reads a source's headers, and decides what an install of it holds.

use siskin_model::{Checkpoint, Folder, Role, Usage};
use siskin_pager::Checksums;
use xxhash_rust::xxh3::xxh3_64;

use crate::checksums::RECORD_BYTES;
use crate::contents::{Contents, Selection};
use crate::journal::Opening;
use crate::layout::Layout;
use crate::manifest::{GGUF_HEADER, Provenance, VERSION, WEIGHTS};
use crate::origin::Origin;
use crate::source::Source;
use crate::{Error, Reporter, Result};

/// The disk that a span takes in the journal, at most.
const JOURNAL_SPAN_BYTES: u64 = 64;

/// What to do with an unquantized source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    /// As suits what is installed, and its size.
    Default,
    Bits(usize),
    Never,
}

impl Quantize {
    /// What an earlier pull did.
    pub(crate) fn recorded(provenance: &Provenance) -> Self {
        provenance.quantized_bits.map_or(Self::Never, Self::Bits)
    }
}

/// A source whose headers have been read.
pub struct Prepared<'a> {
    pub origin: Origin<'a>,
    pub checkpoint: Checkpoint,
    pub layout: Layout,
    pub small_files: Vec<SmallFile>,
    pub provenance: Provenance,
}

/// The start of a source file, or all of it, that is copied as it is.
pub struct SmallFile {
    /// In the install. It is never one that the source chose.
    pub name: &'static str,
    pub from: String,
    pub bytes: u64,
}

impl<'a> Prepared<'a> {
    pub fn new(
        source: &Source,
        contents: &Contents,
        quantize: Quantize,
        reporter: &Reporter<'a>,
    ) -> Result<Self> {
        let Selection { origin, checkpoint, usage, files, usual_bits } =
            contents.select(source, reporter)?;
        let bits = match (quantize, unquantized_parameters(&checkpoint, &usage)) {
            (Quantize::Bits(_), None) => return Err(Error::AlreadyQuantized(source.to_string())),
            (Quantize::Never, _) | (_, None) => None,
            (Quantize::Bits(bits), _) => Some(bits),
            (Quantize::Default, Some(parameters)) => usual_bits(parameters),
        };
        let (source, revision) = (source.to_string(), origin.revision());
        Ok(Self {
            layout: Layout::new(&checkpoint, &usage, bits)?,
            small_files: small_files(origin.folder(), &checkpoint, &files)?,
            provenance: Provenance { source, revision, quantized_bits: bits },
            origin,
            checkpoint,
        })
    }

    pub fn opening(&self) -> Result<Opening> {
        let names = self.checkpoint.files.iter().chain(self.small_files.iter().map(|it| &it.from));
        let stamps = names.map(|name| self.origin.stamp(name)).collect::<Result<Vec<_>>>()?;
        let facts = json(&(VERSION, stamps, &self.layout.tensors));
        Ok(Opening { provenance: self.provenance.clone(), fingerprint: xxh3_64(&facts) })
    }

    pub fn disk_bytes(&self) -> u64 {
        let records = self.layout.span_count() * (RECORD_BYTES as u64 + JOURNAL_SPAN_BYTES);
        let small = self.small_files.iter().map(|file| file.bytes);
        small.fold(self.layout.bytes + records, u64::saturating_add)
    }
}

/// What a default pull would install. It takes no weights to tell.
pub struct Preview {
    /// The source's files.
    pub folder: Box<dyn Folder>,
    pub checkpoint: Checkpoint,
    /// The memory that a run takes for the checksums.
    pub checksum_bytes: u64,
}

impl Preview {
    pub(crate) fn of(source: &Source) -> Result<Self> {
        let Prepared { origin, checkpoint, layout, .. } =
            Prepared::new(source, &Contents::Model, Quantize::Default, &Reporter::silent())?;
        Ok(Self {
            folder: origin.into_folder(),
            checksum_bytes: layout.span_count() * Checksums::SPAN_BYTES,
            checkpoint: Checkpoint {
                files: vec![WEIGHTS.into()],
                tensors: layout.tensors,
                ..checkpoint
            },
        })
    }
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

fn small_files(
    folder: &dyn Folder,
    checkpoint: &Checkpoint,
    names: &[&'static str],
) -> Result<Vec<SmallFile>> {
    if checkpoint.is_gguf() {
        let (from, bytes) = (checkpoint.files[0].clone(), checkpoint.header_bytes);
        return Ok(vec![SmallFile { name: GGUF_HEADER, from, bytes }]);
    }
    let mut files = Vec::new();
    for &name in ["config.json"].iter().chain(names) {
        if folder.contains(name)? {
            files.push(SmallFile { name, from: name.into(), bytes: folder.length(name)? });
        }
    }
    Ok(files)
}

pub fn json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it is plain data")
}
