//! The header of a safetensors file: a length, then that much JSON.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde_json::Value;

use crate::{DType, Error, Folder, Result, Tensor};

const MAX_HEADER: u64 = 16 << 20;

#[derive(Deserialize)]
struct Entry {
    dtype: DType,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

pub fn read(folder: &dyn Folder, name: &str) -> Result<BTreeMap<String, Tensor>> {
    let damaged = |problem: String| Error::damaged(folder.locate(name), problem);
    let size = folder.length(name)?;
    let read = |start: u64, length: u64| {
        if start + length > size {
            return Err(damaged("it is truncated inside its header".into()));
        }
        let mut bytes = vec![0; length as usize];
        let mut reader = folder.stream(name, start..start + length)?;
        reader.read_exact(&mut bytes).map_err(|error| folder.failure(name, error))?;
        Ok(bytes)
    };

    let length = u64::from_le_bytes(read(0, 8)?.try_into().expect("eight bytes were read"));
    if !(2..=MAX_HEADER).contains(&length) {
        return Err(damaged("it does not begin with a safetensors header of up to 16 MiB".into()));
    }
    let mut entries: BTreeMap<String, Value> = serde_json::from_slice(&read(8, length)?)
        .map_err(|error| damaged(format!("its header is not valid ({error})")))?;
    entries.remove("__metadata__");

    let tensor = |(name, entry): (String, Value)| {
        let Entry { dtype, shape, data_offsets: [start, end] } = serde_json::from_value(entry)
            .map_err(|error| damaged(format!("the entry of `{name}` is not valid ({error})")))?;
        let offset = start.saturating_add(8 + length);
        let tensor = Tensor { dtype, shape, file: 0, offset, stride: None };
        if !matches!(tensor.dtype, DType::Other(_)) && tensor.bytes() != end.checked_sub(start) {
            return Err(damaged(format!("the shape of `{name}` does not match its size")));
        }
        Ok((name, tensor))
    };
    entries.into_iter().map(tensor).collect()
}
