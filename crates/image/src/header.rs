//! Walks a file's chunks, without allocating, for what decoding it will take. The decoders tell
//! neither that nor, in the case of JPEG, that a file is cut short.

use image::ImageFormat;
use image::metadata::Orientation;

use crate::{MAX_BYTES, MAX_PIXELS, MAX_SIDE, Problem, lossless};

/// The most that a decoder makes of a byte of metadata, as with thousands of empty comments.
const METADATA_GROWTH: u64 = 16;
/// What PNG's decoder may hold of text and of a colour profile once that is inflated.
pub const PNG_METADATA: u64 = 1 << 20;
/// The most that the tables for a group of lossless WebP's five codes take.
const CODE_GROUP_BYTES: u64 = 36 << 10;
/// Lossy WebP's decoder allocates the stated length of a partition before it reads that.
const PARTITION_BYTES: u64 = 16 << 20;

pub struct Header {
    pub format: ImageFormat,
    /// As stored.
    pub size: [usize; 2],
    pub orientation: Orientation,
    /// The most bytes that the decoder writes for a pixel.
    pub pixel_bytes: u64,
    /// What the decoder allocates for itself, apart from some rows.
    pub scratch_bytes: u64,
}

impl Header {
    pub fn read(bytes: &[u8]) -> Result<Self, Problem> {
        if bytes.len() > MAX_BYTES {
            return Err(Problem::TooManyBytes);
        }
        match image::guess_format(bytes) {
            Ok(ImageFormat::Png) => png(bytes),
            Ok(ImageFormat::Jpeg) => jpeg(bytes),
            Ok(ImageFormat::WebP) if bytes.get(8..12) == Some(b"WEBP") => webp(bytes),
            Ok(ImageFormat::Gif) => gif(bytes),
            Ok(ImageFormat::Tiff) => Err(Problem::Unsupported("a TIFF image")),
            Ok(ImageFormat::Avif) => Err(Problem::Unsupported("an AVIF image")),
            _ if bytes.get(4..11) == Some(b"ftyphei") => Err(Problem::Unsupported("a HEIC image")),
            _ => Err(Problem::Unknown),
        }
    }

    fn new(format: ImageFormat, size: [usize; 2], pixel_bytes: u64) -> Result<Self, Problem> {
        if size.contains(&0) {
            return Err(damaged("it has no pixels"));
        }
        if size[0].max(size[1]) > MAX_SIDE || size[0] * size[1] > MAX_PIXELS {
            return Err(Problem::TooManyPixels(size));
        }
        let orientation = Orientation::NoTransforms;
        Ok(Self { format, size, orientation, pixel_bytes, scratch_bytes: 0 })
    }

    pub fn pixels(&self) -> u64 {
        (self.size[0] * self.size[1]) as u64
    }

    pub fn is_on_its_side(&self) -> bool {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        matches!(self.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
    }

    fn oriented(self, exif: Option<&[u8]>) -> Self {
        let tiff = exif.map(|exif| exif.strip_prefix(EXIF).unwrap_or(exif));
        let orientation = tiff.and_then(Orientation::from_exif_chunk);
        Self { orientation: orientation.unwrap_or(Orientation::NoTransforms), ..self }
    }
}

const EXIF: &[u8] = b"Exif\0\0";

pub fn damaged(cause: impl ToString) -> Problem {
    Problem::Damaged(cause.to_string())
}

/// The bytes that are left.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8], Problem> {
        self.0.split_off(..count).ok_or_else(|| damaged("it is cut short"))
    }

    fn big_endian(&mut self, bytes: usize) -> Result<usize, Problem> {
        Ok(self.take(bytes)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    fn little_endian(&mut self, bytes: usize) -> Result<usize, Problem> {
        Ok(self.take(bytes)?.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    /// The name and the contents of a WebP file's next chunk.
    fn riff_chunk(&mut self) -> Result<(&'a [u8], Reader<'a>), Problem> {
        let (name, length) = (self.take(4)?, self.little_endian(4)?);
        let contents = Reader(self.take(length)?);
        self.0 = self.0.get(length % 2..).unwrap_or_default();
        Ok((name, contents))
    }
}

fn png(bytes: &[u8]) -> Result<Header, Problem> {
    let mut file = Reader(bytes);
    file.take(16)?;
    let size = [file.big_endian(4)?, file.big_endian(4)?];
    let (depth, colour) = (file.big_endian(1)?, file.big_endian(1)?);
    file.take(7)?;
    let (mut exif, mut metadata, mut has_alpha) = (None, 0, colour & 4 != 0);
    // Some files lack the closing chunk.
    while !file.0.is_empty() {
        let (length, name) = (file.big_endian(4)?, file.take(4)?);
        let (contents, _checksum) = (file.take(length)?, file.take(4)?);
        match name {
            b"IEND" => break,
            b"IDAT" | b"fdAT" => continue,
            b"eXIf" => exif = Some(contents),
            b"tRNS" => has_alpha = true,
            _ => {}
        }
        metadata += 12 + length as u64;
    }
    let channels = if colour & 2 == 0 { 1 } else { 3 } + u64::from(has_alpha);
    let header = Header::new(ImageFormat::Png, size, channels * depth.div_ceil(8) as u64)?;
    let scratch_bytes = METADATA_GROWTH * metadata + 4 * PNG_METADATA;
    Ok(Header { scratch_bytes, ..header.oriented(exif) })
}

fn jpeg(bytes: &[u8]) -> Result<Header, Problem> {
    let mut file = Reader(&bytes[2..]);
    let (mut frame, mut exif) = (None, None);
    let mut scan = loop {
        // Decoders pass over stray bytes before a marker.
        while file.big_endian(1)? != 0xff {}
        let marker = loop {
            match file.big_endian(1)? {
                0xff => {}
                marker => break marker,
            }
        };
        match marker {
            0 => continue,
            1 | 0xd0..=0xd9 => return Err(damaged("a marker is out of place")),
            _ => {}
        }
        let length = file.big_endian(2)?.saturating_sub(2);
        let segment = Reader(file.take(length)?);
        match marker {
            0xc0..=0xc2 if frame.is_some() => return Err(damaged("it has two sizes")),
            0xc0..=0xc2 => frame = Some((segment, marker == 0xc2)),
            0xc3 | 0xc5..=0xc7 | 0xc9..=0xcf => {
                return Err(Problem::Unsupported("a lossless or arithmetic-coded JPEG"));
            }
            0xe1 if segment.0.starts_with(EXIF) => exif = exif.or(Some(segment.0)),
            0xda => break segment,
            _ => {}
        }
    };
    let (mut frame, is_progressive) = frame.ok_or_else(|| damaged("it has no size"))?;
    frame.take(1)?;
    let (height, width) = (frame.big_endian(2)?, frame.big_endian(2)?);
    let components = frame.big_endian(1)?;
    let header = Header::new(ImageFormat::Jpeg, [width, height], 3)?;
    if !file.0.windows(2).any(|marker| marker == [0xff, 0xd9]) {
        return Err(damaged("it is cut short"));
    }

    // The decoder copies the file, and the metadata out of that.
    let metadata = (bytes.len() - file.0.len()) as u64;
    let mut scratch_bytes = bytes.len() as u64 + METADATA_GROWTH * metadata;
    if is_progressive || scan.big_endian(1)? != components {
        // Every block's coefficients are held until the last scan: 16 bits each, and a mask.
        let factors = frame.take(3 * components)?.chunks(3).map(|it| [it[1] >> 4, it[1] & 15]);
        let factors = factors.map(|factors| factors.map(usize::from));
        let units = |axis: usize| {
            let most = factors.clone().map(|factors| factors[axis]).max().unwrap_or(1);
            header.size[axis].div_ceil(8 * most.max(1)) as u64
        };
        let blocks: usize = factors.clone().map(|[across, down]| across * down).sum();
        scratch_bytes += units(0) * units(1) * blocks as u64 * (128 + 8);
    }
    Ok(Header { scratch_bytes, ..header.oriented(exif) })
}

/// The chunks that make a WebP file's first frame.
#[derive(Default)]
struct Frame<'a> {
    lossy: Option<Reader<'a>>,
    lossless: Option<Reader<'a>>,
    alpha: Option<Reader<'a>>,
}

impl<'a> Frame<'a> {
    fn add(&mut self, name: &[u8], chunk: Reader<'a>) -> Result<(), Problem> {
        let place = match name {
            b"VP8 " => &mut self.lossy,
            b"VP8L" => &mut self.lossless,
            b"ALPH" => &mut self.alpha,
            _ => return Ok(()),
        };
        place.replace(chunk).map_or(Ok(()), |_| Err(damaged("a chunk comes twice")))
    }

    /// Its size, and the bytes that its decoder takes.
    fn measure(self) -> Result<([usize; 2], u64), Problem> {
        let (size, lossy_bytes, lossless) = match (self.lossy, self.lossless) {
            (Some(mut chunk), None) => {
                let bytes = 3 * chunk.0.len() as u64 + PARTITION_BYTES;
                chunk.take(6)?;
                let size = [chunk.little_endian(2)? & 0x3fff, chunk.little_endian(2)? & 0x3fff];
                (size, bytes, self.alpha.and_then(|alpha| alpha.0.split_first()))
            }
            (None, Some(mut chunk)) if self.alpha.is_none() => {
                let bits = chunk.take(1).and_then(|_| chunk.little_endian(4))?;
                ([(bits & 0x3fff) + 1, (bits >> 14 & 0x3fff) + 1], 0, Some((&1, chunk.0)))
            }
            _ => return Err(damaged("it has no frame")),
        };
        let groups = match lossless {
            Some((method, stream)) if method & 3 == 1 => lossless::code_groups(stream, size),
            _ => Some(0),
        };
        let groups = groups.ok_or_else(|| damaged("its codes are not valid"))? as u64;
        // The planes of YUV; and RGBA, alpha and the tables of the transforms.
        let pixel_bytes =
            if lossy_bytes > 0 { 2 } else { 0 } + if lossless.is_some() { 6 } else { 0 };
        let [width, height] = size.map(|side| side.next_multiple_of(16) as u64);
        Ok((size, lossy_bytes + groups * CODE_GROUP_BYTES + pixel_bytes * width * height))
    }
}

fn webp(bytes: &[u8]) -> Result<Header, Problem> {
    let (_, mut file) = Reader(bytes).riff_chunk()?;
    file.take(4)?;
    let size = |chunk: &mut Reader, offset| -> Result<_, Problem> {
        chunk.take(offset)?;
        Ok([chunk.little_endian(3)? + 1, chunk.little_endian(3)? + 1])
    };
    let (mut frame, mut canvas, mut animated, mut exif) = (Frame::default(), None, None, None);
    while !file.0.is_empty() {
        let (name, mut chunk) = file.riff_chunk()?;
        match name {
            b"VP8X" if canvas.is_none() => canvas = Some(size(&mut chunk, 4)?),
            b"EXIF" => exif = Some(chunk.0),
            b"ANMF" if animated.is_none() => {
                animated = Some(size(&mut chunk, 6)?);
                chunk.take(4)?;
                while !chunk.0.is_empty() {
                    chunk.riff_chunk().and_then(|(name, chunk)| frame.add(name, chunk))?;
                }
            }
            _ => frame.add(name, chunk)?,
        }
    }
    let (size, mut scratch_bytes) = frame.measure()?;
    let header = Header::new(ImageFormat::WebP, canvas.unwrap_or(size), 4)?;
    if size != animated.unwrap_or(header.size) {
        return Err(damaged("it has two sizes"));
    }
    // An animation's frame and canvas are buffers of their own.
    scratch_bytes += if animated.is_some() { 8 * header.pixels() } else { 0 };
    Ok(Header { scratch_bytes, ..header.oriented(exif) })
}

fn gif(bytes: &[u8]) -> Result<Header, Problem> {
    let mut file = Reader(&bytes[6..]);
    let size = [file.little_endian(2)?, file.little_endian(2)?];
    let header = Header::new(ImageFormat::Gif, size, 4)?;
    let flags = file.take(3)?[0];
    let palette = if flags & 0x80 == 0 { 0 } else { 6 << (flags & 7) };
    file.take(palette)?;
    // Extensions, each a label and blocks, stand before the first frame.
    loop {
        match file.big_endian(1)? {
            0x21 => file.take(1)?,
            0x2c => break,
            _ => return Err(damaged("it has no frame")),
        };
        while let length @ 1.. = file.big_endian(1)? {
            file.take(length)?;
        }
    }
    let metadata = (bytes.len() - file.0.len()) as u64;
    file.take(4)?;
    let frame = Header::new(ImageFormat::Gif, [file.little_endian(2)?, file.little_endian(2)?], 4)?;
    // The frame's indices, and its colours before they are placed on the canvas.
    Ok(Header { scratch_bytes: 5 * frame.pixels() + METADATA_GROWTH * metadata, ..header })
}
