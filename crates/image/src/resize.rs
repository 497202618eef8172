//! Resampling with antialiasing, as PIL does it.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

/// Three bytes for each pixel, row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rgb {
    /// The width and the height.
    pub size: [usize; 2],
    pub pixels: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Bicubic,
    Lanczos,
}

impl Rgb {
    /// The rows are resampled first, and then the columns, as in torchvision. The order shows, since each pass clips
    /// its overshoot at an edge.
    pub fn resized(&self, size: [usize; 2], filter: Filter) -> Self {
        match size[0] == self.size[0] || size[1] == self.size[1] {
            true => self.pass(size, filter),
            false => self.pass([size[0], self.size[1]], filter).pass(size, filter),
        }
    }

    /// The most memory that [`Self::resized`] takes, with its result and without its source.
    pub fn resizing_bytes(from: [usize; 2], to: [usize; 2]) -> u64 {
        let [from, to] = [from, to].map(|size| size.map(|side| side as u64));
        // A pixel of the result has some six weights for each one that it covers.
        let weights = |axis: usize| 128 * from[axis] + 256 * to[axis];
        3 * to[0] * (from[1] + to[1]) + weights(0).max(weights(1)) + (4 << 10)
    }

    /// Changes at most one side.
    fn pass(&self, size: [usize; 2], filter: Filter) -> Self {
        const FITS: &str = "there are three bytes for each pixel";
        let filter = match filter {
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        };
        let mut pixels = vec![0; 3 * size[0] * size[1]];
        let [from, to] = [self.size, size].map(|size| size.map(|side| side as u32));
        let source =
            TypedImageRef::<U8x3>::from_buffer(from[0], from[1], &self.pixels).expect(FITS);
        let mut target = TypedImage::<U8x3>::from_buffer(to[0], to[1], &mut pixels).expect(FITS);
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        Resizer::new().resize_typed(&source, &mut target, &options).expect("nothing is cropped");
        Self { size, pixels }
    }
}
