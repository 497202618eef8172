use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use crate::{Error, Result};

/// The largest config, index or template that is read whole.
const MAX_SMALL_FILE: u64 = 16 << 20;

/// The files of one model, on a disk or on a hub.
pub trait Folder {
    /// How messages name a file.
    fn locate(&self, name: &str) -> String;

    /// The file's length, or `None` if there is no such file.
    fn size(&self, name: &str) -> io::Result<Option<u64>>;

    /// Streams a part of a file.
    fn open(&self, name: &str, range: Range<u64>) -> io::Result<Box<dyn Read + '_>>;
}

impl dyn Folder + '_ {
    pub fn contains(&self, name: &str) -> Result<bool> {
        Ok(self.size(name).map_err(|error| self.failure(name, error))?.is_some())
    }

    /// The length of a file that must be there.
    pub fn length(&self, name: &str) -> Result<u64> {
        self.size(name).map_err(|error| self.failure(name, error))?.ok_or_else(|| Error::Missing {
            file: self.locate(name),
            remedy: "Check the path, or download the whole model again.",
        })
    }

    pub fn stream(&self, name: &str, range: Range<u64>) -> Result<impl Read + '_> {
        let reader = self.open(name, range).map_err(|error| self.failure(name, error))?;
        Ok(BufReader::with_capacity(1 << 16, reader))
    }

    /// Reads a small text file, if it is there.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        if !self.contains(name)? {
            return Ok(None);
        }
        let length = self.length(name)?;
        if length > MAX_SMALL_FILE {
            return Err(Error::damaged(self.locate(name), "it is larger than 16 MiB"));
        }
        let mut text = String::with_capacity(length as usize);
        let mut reader = self.stream(name, 0..length)?;
        reader.read_to_string(&mut text).map_err(|error| self.failure(name, error))?;
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        Ok(Some(text))
    }

    pub fn failure(&self, name: &str, error: io::Error) -> Error {
        Error::io(self.locate(name), error)
    }
}

#[derive(Clone, Debug)]
pub struct LocalFolder(pub PathBuf);

impl Folder for LocalFolder {
    fn locate(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    fn size(&self, name: &str) -> io::Result<Option<u64>> {
        match self.0.join(name).metadata() {
            Ok(metadata) => Ok(Some(metadata.len())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn open(&self, name: &str, range: Range<u64>) -> io::Result<Box<dyn Read + '_>> {
        let mut file = File::open(self.0.join(name))?;
        file.seek(SeekFrom::Start(range.start))?;
        Ok(Box::new(file.take(range.end - range.start)))
    }
}
