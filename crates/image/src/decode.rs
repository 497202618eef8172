//! From a file to RGB, as transformers gets there through PIL.

use std::io::Cursor;
use std::panic::catch_unwind;

use image::{ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use crate::header::{Header, PNG_METADATA, damaged};
use crate::{Problem, Rgb};

/// For a decoder's tables and its window of inflated data.
const FIXED_BYTES: u64 = 1 << 20;
/// For the rows that a decoder works on, by the pixel of width.
const ROW_BYTES: u64 = 1 << 10;

/// The decoder's output is beside its scratch, and then beside the RGB. That is beside its turned
/// copy.
pub fn peak_bytes(header: &Header) -> u64 {
    let (raw, rgb) = (header.pixel_bytes * header.pixels(), 3 * header.pixels());
    let scratch = header.scratch_bytes + ROW_BYTES * header.size[0] as u64;
    // A grey JPEG's bytes and their RGB are a third more than is counted for its output.
    let converting = if header.pixel_bytes == 3 { rgb + header.pixels() } else { raw + rgb };
    let turning = if header.is_on_its_side() { 2 * rgb } else { 0 };
    FIXED_BYTES + (raw + scratch).max(converting).max(turning)
}

pub fn decode(bytes: &[u8], header: &Header) -> Result<Rgb, Problem> {
    let (raw, colour) =
        catch_unwind(|| read(bytes, header)).map_err(|_| damaged("its decoder failed"))??;
    let [width, height] = header.size.map(|side| side as u32);
    let rgb = RgbImage::from_raw(width, height, on_white(raw, colour));
    let mut image = DynamicImage::from(rgb.expect("there are three bytes for each pixel"));
    image.apply_orientation(header.orientation);
    let size = [image.width(), image.height()].map(|side| side as usize);
    Ok(Rgb { size, pixels: image.into_bytes() })
}

fn read(bytes: &[u8], header: &Header) -> Result<(Vec<u8>, ColorType), Problem> {
    let mut limits = Limits::no_limits();
    if header.format == ImageFormat::Png {
        limits.max_alloc = Some((header.scratch_bytes / 4).max(PNG_METADATA));
    }
    let mut reader = ImageReader::with_format(Cursor::new(bytes), header.format);
    reader.limits(limits);
    let decoder = reader.into_decoder().map_err(failure)?;
    let (size, colour) = (<[u32; 2]>::from(decoder.dimensions()), decoder.color_type());
    if size.map(|side| side as usize) != header.size
        || u64::from(colour.bytes_per_pixel()) > header.pixel_bytes
    {
        return Err(damaged("its header contradicts itself"));
    }
    let mut raw = vec![0; decoder.total_bytes() as usize];
    decoder.read_image(&mut raw).map_err(failure)?;
    Ok((raw, colour))
}

fn failure(error: image::ImageError) -> Problem {
    let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
    damaged(format!("its decoder says \"{}\"", cause.trim().trim_matches(['.', '"'])))
}

/// Keeps the high byte of a sample of 16 bits.
fn on_white(raw: Vec<u8>, colour: ColorType) -> Vec<u8> {
    if colour == ColorType::Rgb8 {
        return raw;
    }
    let pixel_bytes = usize::from(colour.bytes_per_pixel());
    let channels = usize::from(colour.channel_count());
    let (sample_bytes, has_alpha) = (pixel_bytes / channels, colour.has_alpha());
    let high = if cfg!(target_endian = "little") { sample_bytes - 1 } else { 0 };
    let colours = if colour.has_color() { [0, 1, 2] } else { [0; 3] };
    let mut rgb = Vec::with_capacity(raw.len() / pixel_bytes * 3);
    for pixel in raw.chunks_exact(pixel_bytes) {
        let sample = |channel: usize| u32::from(pixel[channel * sample_bytes + high]);
        let alpha = if has_alpha { sample(channels - 1) } else { 255 };
        let blend = |channel| ((sample(channel) * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
        rgb.extend_from_slice(&colours.map(blend));
    }
    rgb
}
