//! What the tests of the installer share.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use siskin::{Device, Score};

use crate::support::{Reference, Siskin, load, read_json};

pub const PULL: &[&str] = &["pull", "owner/model"];
/// What [`PULL`] installs under.
pub const NAME: &str = "owner--model";

impl Siskin {
    pub fn installed(&self, name: &str) -> PathBuf {
        self.home.path().join("models").join(name)
    }

    pub fn partial(&self) -> PathBuf {
        self.home.path().join("partial").join(NAME)
    }

    /// Every file of the model that [`PULL`] installs.
    pub fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        let entries = self.installed(NAME).read_dir().unwrap().map(Result::unwrap);
        let file = |entry: fs::DirEntry| {
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
        };
        entries.map(file).collect()
    }

    pub fn manifest(&self, name: &str) -> Value {
        read_json(self.installed(name).join("siskin.json"))
    }
}

pub fn score(path: impl AsRef<Path>, family: &str) -> Score {
    load(path, Device::Cpu).score(&Reference::of(family).get::<Vec<u32>>("tokens"), None).unwrap()
}

pub fn edit_bytes(path: impl AsRef<Path>, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Changes the header and the data of a folder's safetensors file.
pub fn edit_safetensors(folder: &Path, change: impl FnOnce(&mut Value, &mut Vec<u8>)) {
    edit_bytes(folder.join("model.safetensors"), |bytes| {
        let mut data =
            bytes.split_off(8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
        let mut header = serde_json::from_slice(&bytes[8..]).unwrap();
        change(&mut header, &mut data);
        let header = header.to_string();
        *bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    });
}
