//! Reads a batch file a line at a time: UTF-8, or UTF-16 with a byte order mark.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use xxhash_rust::xxh3::xxh3_128;

use super::BatchError;
use crate::json::MAX_BODY_BYTES;

pub struct Line {
    /// The hash of its text, so that lines can be added, moved or mended between two runs.
    pub id: u128,
    pub number: usize,
    /// Absent if it is too long.
    pub text: Option<Vec<u8>>,
}

/// Without the blank ones.
pub fn lines(
    path: &Path,
) -> Result<impl Iterator<Item = Result<Line, BatchError>> + use<>, BatchError> {
    let unfit = |problem| Err(BatchError::Unfit { path: path.into(), problem });
    let owned = path.to_path_buf();
    let failure = move |source| BatchError::Read { path: owned.clone(), source };
    if !path.metadata().map_err(&failure)?.is_file() {
        return unfit("is not a plain file, which a batch must be to be resumed.");
    }
    let file = File::open(path).map_err(&failure)?;
    let mut reader = BufReader::new(
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file),
    );
    if reader.fill_buf().map_err(&failure)?.iter().take(4).any(|&byte| byte == 0) {
        return unfit("is not UTF-8 text. Save it as UTF-8.");
    }
    let (mut seen, mut number) = (HashSet::new(), 0);
    let mut next = move || -> io::Result<Option<Line>> {
        let mut text = Vec::new();
        while text.trim_ascii().is_empty() {
            text.clear();
            number += 1;
            if reader.by_ref().take(MAX_BODY_BYTES as u64 + 1).read_until(b'\n', &mut text)? == 0 {
                return Ok(None);
            }
        }
        let too_long = text.len() > MAX_BODY_BYTES;
        if too_long && !text.ends_with(b"\n") {
            reader.skip_until(b'\n')?;
        }
        let mut id = xxh3_128(text.trim_ascii());
        while !seen.insert(id) {
            id = id.wrapping_add(1);
        }
        Ok(Some(Line { id, number, text: (!too_long).then_some(text) }))
    };
    Ok(std::iter::from_fn(move || next().map_err(&failure).transpose()))
}
