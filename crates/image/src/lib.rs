//! Images as users send them: checked against limits from the header alone, then decoded and
//! resized in memory that is known beforehand.

mod decode;
mod header;
mod lossless;
mod resize;

use std::fmt;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::header::Header;

pub use resize::{Filter, Rgb};

/// Of an image's file.
pub const MAX_BYTES: usize = 32 << 20;
/// Enough for a camera of 64 megapixels.
pub const MAX_PIXELS: usize = 65_000_000;
/// Pixels along either side.
pub const MAX_SIDE: usize = 32_768;
/// In one request.
pub const MAX_IMAGES: usize = 100;

/// Why an image cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} {problem}")]
pub struct Error {
    pub name: String,
    pub problem: Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("is not a PNG, JPEG, WebP or GIF image. Convert it to one of those.")]
    Unknown,
    #[error("is {0}, which Siskin does not read. Convert it to PNG or JPEG.")]
    Unsupported(&'static str),
    #[error("is larger than {} MiB. Scale it down, or save it as a JPEG.", MAX_BYTES >> 20)]
    TooManyBytes,
    #[error(
        "has {} by {} pixels, and the limits are {} megapixels and {MAX_SIDE} a side. Scale it down.",
        .0[0], .0[1], MAX_PIXELS / 1_000_000
    )]
    TooManyPixels([usize; 2]),
    #[error("is damaged: {0}. Save or download it again.")]
    Damaged(String),
}

/// A PNG, JPEG, WebP or GIF file that is within the limits. Clones share its bytes.
#[derive(Clone)]
pub struct Image(Arc<File>);

struct File {
    bytes: Vec<u8>,
    name: String,
    digest: [u8; 32],
    header: Header,
}

impl Image {
    /// Reads only the header. Errors begin with `name`.
    pub fn new(mut bytes: Vec<u8>, name: impl Into<String>) -> Result<Self, Error> {
        let name = name.into();
        match Header::read(&bytes) {
            Ok(header) => {
                bytes.shrink_to_fit();
                let digest = Sha256::digest(&bytes).into();
                Ok(Self(Arc::new(File { bytes, name, digest, header })))
            }
            Err(problem) => Err(Error { name, problem }),
        }
    }

    /// The width and the height, once it is turned as its EXIF data says.
    pub fn size(&self) -> [usize; 2] {
        let [width, height] = self.0.header.size;
        if self.0.header.is_on_its_side() { [height, width] } else { [width, height] }
    }

    /// The SHA-256 of its bytes.
    pub fn digest(&self) -> [u8; 32] {
        self.0.digest
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Such as `image/png`. It follows from the bytes.
    pub fn media_type(&self) -> &'static str {
        self.0.header.format.to_mime_type()
    }

    /// The most memory that [`Self::decode`] takes, its result included.
    pub fn decoding_bytes(&self) -> u64 {
        decode::peak_bytes(&self.0.header)
    }

    /// The pixels, upright and with transparency laid on white. Of an animation, the first frame.
    pub fn decode(&self) -> Result<Rgb, Error> {
        decode::decode(self.bytes(), &self.0.header)
            .map_err(|problem| Error { name: self.name().into(), problem })
    }
}

/// Images are equal if their bytes are.
impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [width, height] = self.size();
        write!(formatter, "Image({:?}, {}, {width}x{height})", self.name(), self.media_type())
    }
}
