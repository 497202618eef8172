//! The file of results, which is also all that a later run needs to carry on.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::BatchError;

const ID_PREFIX: &str = "batch_req_";
/// No result is this long.
const MAX_LINE_BYTES: u64 = 1 << 30;

pub struct Output {
    path: PathBuf,
    file: File,
    /// For each line that earlier runs have answered.
    pub succeeded: HashMap<u128, bool>,
}

impl Output {
    /// Drops a last line that a kill has cut short. Any other file's contents are left alone.
    pub fn open(path: &Path) -> Result<Self, BatchError> {
        let failure = |source| BatchError::Write { path: path.into(), source };
        let unfit = |problem| Err(BatchError::Unfit { path: path.into(), problem });
        // Windows cannot shorten a file that was opened for appending.
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = opened.map_err(failure)?;
        if !file.metadata().map_err(failure)?.is_file() {
            return unfit("is not a plain file, which results must be to be resumed.");
        } else if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return unfit(
                "is being written by another batch. Wait for that, or name another file.",
            );
        }
        let (mut reader, mut succeeded, mut length) = (BufReader::new(&file), HashMap::new(), 0);
        let (opening, mut line) = (format!("{{\"id\":\"{ID_PREFIX}"), Vec::new());
        while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).map_err(failure)?
            > 0
        {
            match outcome(&line) {
                Some((id, success)) => drop(succeeded.insert(id, success)),
                None if line.trim_ascii().is_empty() => {}
                None if !line.ends_with(b"\n")
                    && line.iter().zip(opening.as_bytes()).all(|(a, b)| a == b) =>
                {
                    file.set_len(length)
                        .and_then(|()| (&file).seek(SeekFrom::End(0)))
                        .map_err(failure)?;
                    break;
                }
                None => {
                    return unfit(
                        "holds something other than a batch's results. Name another file.",
                    );
                }
            }
            if !line.ends_with(b"\n") {
                (&file).write_all(b"\n").map_err(failure)?;
            }
            length += std::mem::take(&mut line).len() as u64;
        }
        Ok(Self { path: path.into(), file, succeeded })
    }

    pub fn respond(
        &mut self,
        id: u128,
        custom_id: &Value,
        status: u16,
        body: Value,
    ) -> Result<(), BatchError> {
        let response =
            json!({ "status_code": status, "request_id": format!("req_{id:032x}"), "body": body });
        self.append(id, custom_id, response, Value::Null)
    }

    /// For a line that is no request.
    pub fn fail(&mut self, id: u128, custom_id: &Value, message: &str) -> Result<(), BatchError> {
        self.append(
            id,
            custom_id,
            Value::Null,
            json!({ "code": "invalid_line", "message": message }),
        )
    }

    fn append(
        &mut self,
        id: u128,
        custom_id: &Value,
        response: Value,
        error: Value,
    ) -> Result<(), BatchError> {
        let id = format!("{ID_PREFIX}{id:032x}");
        let line =
            json!({ "id": id, "custom_id": custom_id, "response": response, "error": error });
        let written = self
            .file
            .write_all(format!("{line}\n").as_bytes())
            .and_then(|()| self.file.sync_data());
        written.map_err(|source| BatchError::Write { path: self.path.clone(), source })
    }
}

fn outcome(line: &[u8]) -> Option<(u128, bool)> {
    let result: Value = serde_json::from_slice(line).ok()?;
    let id = u128::from_str_radix(result["id"].as_str()?.strip_prefix(ID_PREFIX)?, 16).ok()?;
    Some((id, result["response"]["status_code"] == 200))
}
