//! Against what PIL and transformers make of the files that `scripts/make_images.py` wrote.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{DynamicImage, ImageBuffer, ImageFormat, Luma, Rgba};
use siskin_image::{Filter, Image, MAX_BYTES, Problem, Rgb};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/decoding")
}

fn read(name: &str) -> Vec<u8> {
    fs::read(folder().join(name)).unwrap()
}

fn names(is_wanted: impl Fn(&str) -> Option<&str>) -> Vec<String> {
    let all = folder().read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(all.filter_map(|name| is_wanted(&name).map(String::from)));
    names.sort();
    assert!(names.len() > 5);
    names
}

fn samples() -> Vec<String> {
    names(|name| name.strip_suffix(".rgb.png"))
}

fn reference(name: &str) -> Rgb {
    let image = image::load_from_memory(&read(name)).unwrap().into_rgb8();
    Rgb { size: [image.width(), image.height()].map(|it| it as usize), pixels: image.into_raw() }
}

fn worst_error(actual: &Rgb, expected: &Rgb) -> u8 {
    assert_eq!((actual.size, actual.pixels.len()), (expected.size, expected.pixels.len()));
    actual.pixels.iter().zip(&expected.pixels).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

/// Also checks the memory that it took.
fn decode(image: &Image) -> Result<Rgb, siskin_image::Error> {
    let mut decoded = None;
    let peak = allocation_counter::measure(|| decoded = Some(image.decode())).bytes_max;
    assert!(peak <= image.decoding_bytes(), "{image:?} took {peak} of {}", image.decoding_bytes());
    decoded.unwrap()
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn problem(bytes: Vec<u8>) -> Problem {
    let error =
        Image::new(bytes, "cat.png").and_then(|image| decode(&image)).map(drop).unwrap_err();
    assert!(error.to_string().starts_with("cat.png "), "{error}");
    error.problem
}

#[test]
fn every_kind_of_file_gives_the_pixels_of_transformers() {
    for name in samples() {
        let image = Image::new(read(&name), &name).unwrap();
        let expected = reference(&format!("{name}.rgb.png"));
        assert_eq!(image.size(), expected.size, "{name}");
        // JPEG leaves the rounding of its transform and of its colours to the decoder.
        let allowed = if name.ends_with(".jpg") { 4 } else { 0 };
        let error = worst_error(&decode(&image).unwrap(), &expected);
        assert!(error <= allowed, "{name}: {error}");
    }
}

#[test]
fn sixteen_bits_keep_their_high_byte() {
    let grey = ImageBuffer::from_pixel(1, 1, Luma([0x80ff_u16]));
    let clear = ImageBuffer::from_pixel(1, 1, Rgba([0x12ff_u16, 0x3400, 0, 0x80ff]));
    for (image, expected) in [(DynamicImage::from(grey), [128; 3]), (clear.into(), [136, 153, 127])]
    {
        let image = Image::new(encoded(image, ImageFormat::Png), "deep").unwrap();
        assert_eq!(decode(&image).unwrap().pixels, expected);
    }
}

#[test]
fn resizing_is_within_one_level_of_pil_for_each_side_that_changes() {
    let source = reference("rgb.png");
    for name in names(|name| name.starts_with("resized-").then_some(name)) {
        let filter = if name.contains("bicubic") { Filter::Bicubic } else { Filter::Lanczos };
        let expected = reference(&name);
        let passes = source.size.iter().zip(expected.size).filter(|(from, to)| *from != to).count();
        let error = worst_error(&source.resized(expected.size, filter), &expected);
        assert!(usize::from(error) <= passes, "{name}: {error}");
    }
    assert_eq!(source.resized(source.size, Filter::Lanczos), source);
}

#[test]
fn resizing_keeps_to_its_stated_memory() {
    let sizes = [[1, 1], [3, 9000], [9000, 2], [700, 500], [48, 1200]];
    for (from, to) in sizes.into_iter().flat_map(|from| sizes.map(|to| (from, to))) {
        let source = Rgb { size: from, pixels: vec![7; 3 * from[0] * from[1]] };
        let bound = Rgb::resizing_bytes(from, to);
        let peak = allocation_counter::measure(|| {
            assert!(source.resized(to, Filter::Lanczos).pixels.iter().all(|&it| it == 7));
        });
        assert!(peak.bytes_max <= bound, "{from:?} to {to:?}: {peak:?} of {bound}");
    }
}

#[test]
fn large_images_keep_to_their_stated_memory() {
    let files = names(|name| name.starts_with("large-").then_some(name));
    let deep = encoded(DynamicImage::new_rgba16(1500, 1000), ImageFormat::Png);
    let wide = encoded(DynamicImage::new_rgba16(32_768, 40), ImageFormat::Png);
    let grey = encoded(DynamicImage::new_luma8(1500, 1000), ImageFormat::Jpeg);
    for bytes in files.iter().map(|name| read(name)).chain([deep, wide, grey]) {
        let image = Image::new(bytes, "large").unwrap();
        let pixels = decode(&image).unwrap().pixels.len() as u64 / 3;
        assert!(image.decoding_bytes() < 20 * pixels + (40 << 20), "{image:?}");
    }
}

#[test]
fn the_limits_are_checked_from_the_header_and_allow_48_megapixels() {
    let sized = |[width, height]: [u16; 2]| {
        let mut file = read("plain.jpg");
        let frame = file.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
        file[frame + 5..][..4].copy_from_slice(&[height, width].map(u16::to_be_bytes).concat());
        file
    };
    let photograph = Image::new(sized([8064, 6048]), "photograph").unwrap();
    assert!(photograph.decoding_bytes() < 200 << 20);
    assert_eq!(problem(sized([9000, 8000])), Problem::TooManyPixels([9000, 8000]));
    assert_eq!(problem(sized([40_000, 1])), Problem::TooManyPixels([40_000, 1]));
    assert!(matches!(problem(sized([0, 8])), Problem::Damaged(_)));
    assert_eq!(problem(vec![0; MAX_BYTES + 1]), Problem::TooManyBytes);
    assert_eq!(problem(b"<svg/>".into()), Problem::Unknown);
    assert_eq!(problem(b"\0\0\0\x18ftypheic".into()), Problem::Unsupported("a HEIC image"));
}

/// One pixel, whose block names the last of 65,536 groups of codes.
#[test]
fn a_small_webp_with_many_codes_states_its_memory() {
    let lone = |symbol| [(1, 1), (0, 1), (1, 1), (symbol, 8)];
    let pair = [(1, 1), (1, 1), (0, 1), (0, 1), (1, 8)];
    let mut fields = vec![(0x2f, 8), (0, 32), (0, 1), (0, 1), (1, 1), (0, 3), (0, 1)];
    fields.extend([255, 255, 0, 0, 0].into_iter().flat_map(lone));
    fields.extend(pair.repeat(5 << 16));
    fields.push((0, 32));
    let bits = |(value, count): (u32, u32)| (0..count).map(move |at| (value >> at & 1) as u8);
    let bits = Vec::from_iter(fields.into_iter().flat_map(bits));
    let stream = bits.chunks_exact(8).map(|byte| byte.iter().rfold(0, |sum, bit| sum << 1 | bit));
    let chunk = |name: &[u8], contents: Vec<u8>| {
        [name, &(contents.len() as u32).to_le_bytes(), &contents, &[0][..contents.len() % 2]]
            .concat()
    };
    let file = chunk(b"RIFF", [b"WEBP".into(), chunk(b"VP8L", stream.collect())].concat());
    let image = Image::new(file, "codes").unwrap();
    assert_eq!(decode(&image).unwrap().size, [1, 1]);
    assert!(image.decoding_bytes() > 1 << 30);
}

#[test]
fn a_file_that_is_cut_short_is_damaged() {
    for name in samples() {
        let mut file = read(&name);
        // That is inside the first frame of an animation.
        file.truncate((file.len() / 2).min(300));
        assert!(matches!(problem(file), Problem::Damaged(_)), "{name}");
    }
}

#[test]
fn changed_bytes_never_cause_a_panic_or_take_more_than_the_stated_memory() {
    let (mut random, mut decoded) = (fastrand::Rng::with_seed(1), 0);
    for name in samples() {
        let intact = read(&name);
        for _ in 0..300 {
            let mut file = intact.clone();
            for _ in 0..random.usize(1..4) {
                let reach = if random.bool() { file.len().min(200) } else { file.len() };
                file[random.usize(..reach)] = random.u8(..);
            }
            let image = Image::new(file, &name).ok().filter(|it| it.decoding_bytes() < 40 << 20);
            if let Some((rgb, image)) = image.and_then(|it| Some((decode(&it).ok()?, it))) {
                assert_eq!(
                    (rgb.size, rgb.pixels.len()),
                    (image.size(), 3 * rgb.size[0] * rgb.size[1])
                );
                decoded += 1;
            }
        }
    }
    assert!(decoded > 500, "{decoded}");
}
