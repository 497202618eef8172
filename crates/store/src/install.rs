//! Writes a source into a folder in the installed format: afresh, from where an earlier pull
//! stopped, or where an install is damaged.

use std::path::Path;

use siskin_model::{Checkpoint, Folder, Role, Usage, describe};
use siskin_pager::Checksums;
use xxhash_rust::xxh3::xxh3_64;

use crate::checksums::{FileChecksum, RECORD_BYTES};
use crate::journal::{Fetched, Journal, Opening};
use crate::layout::Layout;
use crate::manifest::{CHECKSUMS, GGUF_HEADER, MANIFEST, Manifest, Provenance, VERSION, WEIGHTS};
use crate::origin::Origin;
use crate::output::{check_room, remove, write_durably};
use crate::source::Source;
use crate::transfer::Transfer;
use crate::verify::{Survey, verify};
use crate::{Error, Reporter, Result};

/// Small models lose much at 4 bits, and gain little.
const FOUR_BIT_PARAMETERS: u64 = 8_000_000_000;
/// The disk that a span takes in the journal, at most.
const JOURNAL_SPAN_BYTES: u64 = 64;

/// What to do with an unquantized source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    /// 8 bits below 8 billion parameters, and 4 from there on.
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
    provenance: Provenance,
}

/// The start of a source file, or all of it, that is copied as it is.
pub struct SmallFile {
    /// In the install. It is never one that the source chose.
    pub name: &'static str,
    pub from: String,
    pub bytes: u64,
}

impl<'a> Prepared<'a> {
    fn new(source: &Source, quantize: Quantize, reporter: &Reporter<'a>) -> Result<Self> {
        let (origin, gguf) = Origin::open(source, reporter)?;
        let checkpoint = Checkpoint::read(origin.folder(), gguf.as_deref())?;
        let (_, storage) = describe(&checkpoint)?;
        let bits = match (quantize, unquantized_parameters(&checkpoint, &storage.usage)) {
            (Quantize::Bits(_), None) => return Err(Error::AlreadyQuantized(source.to_string())),
            (Quantize::Never, _) | (_, None) => None,
            (Quantize::Bits(bits), _) => Some(bits),
            (Quantize::Default, Some(..FOUR_BIT_PARAMETERS)) => Some(8),
            (Quantize::Default, Some(_)) => Some(4),
        };
        let (source, revision) = (source.to_string(), origin.revision());
        Ok(Self {
            layout: Layout::new(&checkpoint, &storage.usage, bits)?,
            small_files: small_files(origin.folder(), &checkpoint)?,
            provenance: Provenance { source, revision, quantized_bits: bits },
            origin,
            checkpoint,
        })
    }

    fn opening(&self) -> Result<Opening> {
        let names = self.checkpoint.files.iter().chain(self.small_files.iter().map(|it| &it.from));
        let stamps = names.map(|name| self.origin.stamp(name)).collect::<Result<Vec<_>>>()?;
        let facts = json(&(VERSION, stamps, &self.layout.tensors));
        Ok(Opening { provenance: self.provenance.clone(), fingerprint: xxh3_64(&facts) })
    }

    fn disk_bytes(&self) -> u64 {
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
            Prepared::new(source, Quantize::Default, &Reporter::silent())?;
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

/// Completes a model in a folder, where `begun` tells of an earlier pull of the same.
pub fn install(
    source: &Source,
    quantize: Quantize,
    begun: Option<&Provenance>,
    folder: &Path,
    reporter: &Reporter,
) -> Result<()> {
    let again =
        |begun| Prepared::new(&Source::recorded(begun), Quantize::recorded(begun), reporter);
    let prepared = match begun.map(again) {
        // A commit may be gone because the repository's history was rewritten.
        None | Some(Err(Error::NoRevision { .. })) => Prepared::new(source, quantize, reporter)?,
        Some(prepared) => prepared?,
    };
    let opening = prepared.opening()?;
    let resumed = Journal::resume(folder, &opening)?;
    if resumed.is_none() {
        remove(folder)?;
    }
    check_room(folder, prepared.disk_bytes())?;
    let (journal, Fetched { files, spans, mut hashes }) = match resumed {
        Some(resumed) => resumed,
        None => (Journal::create(folder, &opening)?, Fetched::default()),
    };

    let held = Survey::new(folder, files, spans, reporter)?;
    let transfer = Transfer::new(&prepared, folder, held, Some(journal), reporter)?;
    let (mut files, spans) = transfer.run(|file| hashes.remove(&file))?;
    let checksums = spans.encode();
    files.insert(CHECKSUMS.into(), FileChecksum::of_bytes(&checksums));
    write_durably(&folder.join(CHECKSUMS), &checksums)?;
    let Prepared { provenance, layout: Layout { tensors, bytes, .. }, .. } = prepared;
    let manifest =
        Manifest { format_version: VERSION, provenance, weight_bytes: bytes, files, tensors };
    write_durably(&folder.join(MANIFEST), &json(&manifest))
}

/// Fetches just what is damaged in an install, from the commit that it came from.
pub fn repair(folder: &Path, manifest: &Manifest, reporter: &Reporter) -> Result<()> {
    let (held, damage) = verify(folder, manifest, reporter)?;
    if damage.is_empty() {
        return Ok(());
    }
    let Manifest { provenance, tensors, weight_bytes, .. } = manifest;
    let beyond_repair = |change| {
        let reason = format!("its source, {}, {change}", provenance.source);
        Error::BeyondRepair { folder: folder.into(), reason }
    };
    let (source, quantize) = (Source::recorded(provenance), Quantize::recorded(provenance));
    let prepared = match Prepared::new(&source, quantize, reporter) {
        Ok(prepared)
            if prepared.layout.tensors == *tensors && prepared.layout.bytes == *weight_bytes =>
        {
            prepared
        }
        Ok(_) | Err(Error::NoRevision { .. }) => return Err(beyond_repair("has changed")),
        Err(Error::NoSuchPath(_)) => return Err(beyond_repair("is gone")),
        Err(error) => return Err(error),
    };
    let (mut files, spans) =
        Transfer::new(&prepared, folder, held, None, reporter)?.run(|_| None)?;
    let checksums = spans.encode();
    files.insert(CHECKSUMS.into(), FileChecksum::of_bytes(&checksums));
    // The old checksums stay, so that what a changed source sent still counts as damage.
    if files != manifest.files {
        return Err(beyond_repair("has changed"));
    }
    write_durably(&folder.join(CHECKSUMS), &checksums)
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

fn small_files(folder: &dyn Folder, checkpoint: &Checkpoint) -> Result<Vec<SmallFile>> {
    if checkpoint.is_gguf() {
        let (from, bytes) = (checkpoint.files[0].clone(), checkpoint.header_bytes);
        return Ok(vec![SmallFile { name: GGUF_HEADER, from, bytes }]);
    }
    let mut files = Vec::new();
    for name in ["config.json"].into_iter().chain(siskin_text::FILES) {
        if folder.contains(name)? {
            files.push(SmallFile { name, from: name.into(), bytes: folder.length(name)? });
        }
    }
    Ok(files)
}

fn json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it is plain data")
}
