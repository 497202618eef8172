//! Writes a source into a folder in the installed format: afresh, from where an earlier pull
//! stopped, or where an install is damaged.

use std::path::Path;

use crate::checksums::FileChecksum;
use crate::contents::Contents;
use crate::journal::{Fetched, Journal};
use crate::layout::Layout;
use crate::manifest::{CHECKSUMS, MANIFEST, Manifest, Provenance, VERSION};
use crate::output::{check_room, remove, write_durably};
use crate::prepared::{Prepared, Quantize, json};
use crate::source::Source;
use crate::transfer::Transfer;
use crate::verify::{Survey, verify};
use crate::{Error, Reporter, Result};

/// Completes a model in a folder, where `begun` tells of an earlier pull of the same.
pub fn install(
    source: &Source,
    contents: &Contents,
    quantize: Quantize,
    begun: Option<&Provenance>,
    folder: &Path,
    reporter: &Reporter,
) -> Result<()> {
    let again = |begun| {
        Prepared::new(&Source::recorded(begun), contents, Quantize::recorded(begun), reporter)
    };
    let prepared = match begun.map(again) {
        // A commit may be gone because the repository's history was rewritten.
        None | Some(Err(Error::NoRevision { .. })) => {
            Prepared::new(source, contents, quantize, reporter)?
        }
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
pub fn repair(
    folder: &Path,
    manifest: &Manifest,
    contents: &Contents,
    reporter: &Reporter,
) -> Result<()> {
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
    let mut prepared = match Prepared::new(&source, contents, quantize, reporter) {
        Ok(prepared)
            if prepared.layout.tensors == *tensors && prepared.layout.bytes == *weight_bytes =>
        {
            prepared
        }
        Ok(_) | Err(Error::NoRevision { .. }) => return Err(beyond_repair("has changed")),
        Err(Error::NoSuchPath(_)) => return Err(beyond_repair("is gone")),
        Err(error) => return Err(error),
    };
    // An earlier Siskin may have kept fewer.
    prepared.small_files.retain(|file| manifest.files.contains_key(file.name));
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
