//! An image for a model to look at.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use siskin_image::{MAX_BYTES, Problem};

use crate::{Error, ErrorKind, Result};

/// A PNG, JPEG, WebP or GIF file of up to 32 MiB and 65 megapixels. It is decoded only when a model
/// needs it, inside that model's budget. Clones share its bytes, and equal bytes make equal images.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image(pub(crate) siskin_image::Image);

impl Image {
    /// The most that a prompt may have.
    pub const MAX_COUNT: usize = siskin_image::MAX_IMAGES;

    /// Takes a file's contents, and checks its header. Errors call it by `name`.
    pub fn new(bytes: Vec<u8>, name: impl Into<String>) -> Result<Self> {
        siskin_image::Image::new(bytes, name).map(Self).map_err(|error| {
            let kind = match error.problem {
                Problem::Unknown | Problem::Unsupported(_) => ErrorKind::Unsupported,
                Problem::TooManyBytes | Problem::TooManyPixels(_) => ErrorKind::InvalidInput,
                Problem::Damaged(_) => ErrorKind::Damaged,
            };
            Error::new(kind, error)
        })
    }

    /// Reads a file, and calls the image by the file's name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = |file: File| {
            let limit = MAX_BYTES as u64 + 1;
            let mut bytes = Vec::with_capacity(file.metadata()?.len().min(limit) as usize);
            file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
        };
        let bytes = File::open(path).and_then(read).map_err(|error| {
            let is_missing = error.kind() == io::ErrorKind::NotFound;
            let kind = if is_missing { ErrorKind::NotFound } else { ErrorKind::Io };
            Error::new(kind, format!("cannot read {}: {error}. Check the path.", path.display()))
        })?;
        Self::new(bytes, path.file_name().unwrap_or_default().to_string_lossy())
    }

    /// What errors call it.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Its width and height in pixels, once it is upright.
    pub fn size(&self) -> [usize; 2] {
        self.0.size()
    }

    /// The file's contents.
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// Such as `image/png`.
    pub fn media_type(&self) -> &'static str {
        self.0.media_type()
    }
}
