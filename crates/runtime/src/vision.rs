//! Takes an image from its file's bytes to rows for the language model, a layer of its tower at a time.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use serde::Serialize;
use siskin_engine::{Error, Result, Runner};
use siskin_image::{Filter, Image, Rgb};
use siskin_model::{Coordinates, Patches, Style, Tiling, Vision};
use siskin_pager::Pages;
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// Whether a model takes images.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sight {
    /// It was not made to.
    Blind,
    /// It would with its encoder, which its files lack.
    NotInstalled,
    /// It will once it is loaded with its encoder.
    NotLoaded,
    /// It does.
    Loaded,
}

/// The tokens of each tile of an image, one tile after another.
pub(crate) fn tokens_of(vision: &Vision, image: &Image) -> Vec<u32> {
    let (tiling, own) = (vision.tiling(image.size()), image.digest());
    let of_tile = |tile: usize| {
        // The same file gives other rows at another size.
        let salt = xxh3_128_with_seed(format!("{tiling:?}").as_bytes(), tile as u64).to_le_bytes();
        let digest = std::array::from_fn(|at| own[at] ^ salt[at % salt.len()]);
        siskin_engine::image_tokens(digest, vision.token_grid(&tiling))
    };
    (0..tiling.count()).flat_map(of_tile).collect()
}

/// Where the engine for a tower comes from.
pub enum Tower {
    /// One that stays, on a device that cannot give memory back.
    Loaded(Box<dyn Runner>),
    /// One for each image, which takes this much memory.
    OnDemand { bytes: u64, load: Box<dyn Fn() -> Result<Box<dyn Runner>> + Send> },
}

pub struct ImageEncoder {
    pub vision: Arc<Vision>,
    pub tower: Tower,
}

/// An image that is being encoded.
pub(crate) struct Encoding {
    tiling: Tiling,
    /// The image at its last size, and as one tile if that is not all.
    pictures: Vec<Rgb>,
    engine: Option<Box<dyn Runner>>,
    /// Counted over all the tiles.
    layers_done: usize,
    rows: Pages,
}

impl ImageEncoder {
    /// Of a row.
    pub(crate) fn width(&self) -> usize {
        self.vision.tower.encoder.as_ref().expect("a tower is an encoder").output.width
    }

    /// The memory of an image's rows.
    pub(crate) fn rows_bytes(&self, image: &Image) -> u64 {
        let tiling = self.vision.tiling(image.size());
        let tokens = tiling.count() * self.vision.token_grid(&tiling).iter().product::<usize>();
        (4 * tokens * self.width()) as u64
    }

    /// The most memory that it takes to make them, with their own.
    pub(crate) fn peak_bytes(&self, image: &Image) -> u64 {
        let tiling = self.vision.tiling(image.size());
        let rgb = |[width, height]: [usize; 2]| 3 * (width * height) as u64;
        let sizes = [&[image.size()], &tiling.sizes[..], &[tiling.tile]].concat();
        let resizing = sizes.windows(2).map(|it| rgb(it[0]) + Rgb::resizing_bytes(it[0], it[1]));
        let tower = if let Tower::OnDemand { bytes, .. } = self.tower { bytes } else { 0 };
        let encoding = tower + sizes[1..].iter().copied().map(rgb).sum::<u64>();
        self.rows_bytes(image) + resizing.fold(image.decoding_bytes().max(encoding), u64::max)
    }

    pub(crate) fn begin(&self, image: &Image) -> Result<Encoding> {
        let (vision, tiling) = (&self.vision, self.vision.tiling(image.size()));
        let filter = if let Style::Idefics { .. } = vision.style {
            Filter::Lanczos
        } else {
            Filter::Bicubic
        };
        let decoded = image.decode().map_err(|error| Error::Image(error.to_string()))?;
        let whole =
            tiling.sizes.iter().fold(decoded, |picture, &size| picture.resized(size, filter));
        let thumbnail = (tiling.count() > 1).then(|| whole.resized(tiling.tile, filter));
        Ok(Encoding {
            pictures: [whole].into_iter().chain(thumbnail).collect(),
            engine: match &self.tower {
                Tower::Loaded(_) => None,
                Tower::OnDemand { load, .. } => Some(load()?),
            },
            layers_done: 0,
            rows: Pages::new(self.rows_bytes(image) as usize)?,
            tiling,
        })
    }

    /// Runs one layer, and returns the share of the work that is done.
    pub(crate) fn advance(&mut self, encoding: &mut Encoding) -> Result<f32> {
        let Encoding { tiling, pictures, engine, layers_done, rows } = encoding;
        let (vision, layers) = (&self.vision, self.vision.tower.layers.len());
        let engine = match &mut self.tower {
            Tower::Loaded(engine) => engine,
            Tower::OnDemand { .. } => engine.as_mut().expect("it was loaded"),
        };
        let (tile, [across, down]) = (*layers_done / layers, tiling.grid());
        if layers_done.is_multiple_of(layers) {
            let (picture, corner) = match tile < across * down {
                true => {
                    (&pictures[0], [tile % across * tiling.tile[0], tile / across * tiling.tile[1]])
                }
                false => (&pictures[1], [0, 0]),
            };
            let pixels =
                |at, values: &mut [f32]| patch(picture, corner, vision.patches, at, values);
            engine.begin_patches(&vision.coordinates(tiling), &pixels)?;
        }
        if !engine.advance()? {
            let rows: &mut [f32] = cast_slice_mut(rows);
            let length = rows.len() / tiling.count();
            engine.read_encoding(&mut rows[tile * length..][..length])?;
            engine.clear(0)?;
        }
        *layers_done += 1;
        Ok(*layers_done as f32 / (layers * tiling.count()) as f32)
    }
}

impl Encoding {
    /// Returns the rows, and frees all else.
    pub fn finish(self) -> Pages {
        self.rows
    }
}

/// Writes a patch of the tile at this corner, with its bytes brought to between -1 and 1.
fn patch(
    picture: &Rgb,
    [left, top]: [usize; 2],
    Patches { size, frames, channels_last }: Patches,
    [_, row, column]: Coordinates,
    values: &mut [f32],
) {
    let area = size * size;
    let [per_frame, per_channel, per_pixel] =
        if channels_last { [3 * area, 1, 3] } else { [area, frames * area, 1] };
    for y in 0..size {
        let start = 3 * ((top + row * size + y) * picture.size[0] + left + column * size);
        for (at, &byte) in picture.pixels[start..][..3 * size].iter().enumerate() {
            let place = (y * size + at / 3) * per_pixel + at % 3 * per_channel;
            (0..frames).for_each(|frame| {
                values[place + frame * per_frame] = f32::from(byte) / 127.5 - 1.0
            });
        }
    }
}
