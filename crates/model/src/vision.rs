//! How an image becomes tokens: the size that it is given, its tiles and patches, and what stands
//! for it in a prompt. Sizes are a width and a height.

use std::ops::RangeInclusive;

use crate::{Coordinates, Mixer, Spec};

/// What one image may be allowed to take.
pub const IMAGE_TOKENS: RangeInclusive<usize> = 16..=4096;

/// A model's image encoder.
#[derive(Clone, Debug)]
pub struct Vision {
    pub tower: Spec,
    pub style: Style,
    pub patches: Patches,
    /// A token stands for a square of patches with this side.
    pub merge: usize,
    /// The most that an image takes.
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// It scales every image to fill the tokens.
    Gemma,
    /// It scales only one that is too large or too small.
    Qwen,
    /// It cuts square tiles of this side, and adds the whole image as one more.
    Idefics { tile: usize },
}

/// The form of a patch's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patches {
    pub size: usize,
    /// A still image fills all the frames of a kernel for video.
    pub frames: usize,
    /// Whether the order is frame, y, x, channel, and not channel, frame, y, x.
    pub channels_last: bool,
}

impl Patches {
    pub fn floats(self) -> usize {
        3 * self.frames * self.size * self.size
    }
}

/// How one image is cut. Each tile is encoded by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The image is resized to each in turn.
    pub sizes: Vec<[usize; 2]>,
    pub tile: [usize; 2],
}

impl Tiling {
    /// The tiles across and down.
    pub fn grid(&self) -> [usize; 2] {
        let last = self.sizes[self.sizes.len() - 1];
        [last[0] / self.tile[0], last[1] / self.tile[1]]
    }

    /// Those row by row, and then the whole image if there are several.
    pub fn count(&self) -> usize {
        let [across, down] = self.grid();
        across * down + usize::from(across * down > 1)
    }
}

impl Vision {
    /// A language model's spec, once it takes these images.
    pub fn adapt(&self, spec: &Spec, image_token: u32) -> Spec {
        let is_two_way = |mixer: &Mixer| mixer.attention().is_some_and(|it| it.two_way);
        let has_blocks = spec.layers.iter().any(|layer| is_two_way(&layer.mixer));
        let longest_block = if has_blocks { self.tokens } else { 0 };
        Spec { image_token: Some(image_token), longest_block, ..spec.clone() }
    }

    /// The pixels along the side of one token.
    pub fn token_side(&self) -> usize {
        self.merge * self.patches.size
    }

    /// A tile's tokens across and down.
    pub fn token_grid(&self, tiling: &Tiling) -> [usize; 2] {
        tiling.tile.map(|pixels| pixels / self.token_side())
    }

    /// As transformers has it, but that an image never exceeds its tokens, however narrow it is.
    pub fn tiling(&self, size: [usize; 2]) -> Tiling {
        let (side, tokens) = (self.token_side(), self.tokens);
        let scaled = |pixels: usize, round: fn(f64) -> f64| {
            let factor = (pixels as f64 / (size[0] * size[1]) as f64).sqrt();
            size.map(|length| round(factor * length as f64 / side as f64) as usize)
        };
        let most = tokens * side * side;
        let [across, down] = match self.style {
            Style::Idefics { tile } => return split(size, tile, tokens / (tile / side).pow(2)),
            Style::Gemma => scaled(most, f64::floor),
            Style::Qwen => {
                let least = most.min(1 << 16);
                let grid = size.map(|it| (it as f64 / side as f64).round_ties_even() as usize);
                match grid[0] * grid[1] * side * side {
                    pixels if pixels > most => scaled(most, f64::floor),
                    pixels if pixels < least => scaled(least, f64::ceil),
                    _ => grid,
                }
            }
        };
        let shorter = across.min(down).clamp(1, tokens.isqrt());
        let longer = across.max(down).clamp(1, tokens / shorter);
        let tile = if across < down { [shorter, longer] } else { [longer, shorter] };
        let tile = tile.map(|count| count * side);
        Tiling { sizes: vec![tile], tile }
    }

    /// The coordinates of a tile's patches, with those of each token together.
    pub fn coordinates(&self, tiling: &Tiling) -> Vec<Coordinates> {
        let ([across, down], merge) = (self.token_grid(tiling), self.merge);
        let patch = |at: usize| {
            let (token, own) = (at / (merge * merge), at % (merge * merge));
            [0, token / across * merge + own / merge, token % across * merge + own % merge]
        };
        (0..across * down * merge * merge).map(patch).collect()
    }

    /// The control token that stands for each row.
    pub fn placeholder(&self) -> &'static str {
        match self.style {
            Style::Gemma => "<|image|>",
            Style::Qwen => "<|image_pad|>",
            Style::Idefics { .. } => "<image>",
        }
    }

    /// What a prompt has for an image.
    pub fn spelling(&self, tiling: &Tiling) -> String {
        const AROUND: &str = "<fake_token_around_image>";
        let rows = self.placeholder().repeat(self.token_grid(tiling).iter().product());
        match self.style {
            Style::Gemma => format!("<|image>{rows}<image|>"),
            Style::Qwen => format!("<|vision_start|>{rows}<|vision_end|>"),
            Style::Idefics { .. } => {
                let ([across, down], mut text) = (tiling.grid(), String::new());
                if tiling.count() > 1 {
                    for row in 1..=down {
                        text.extend(
                            (1..=across).map(|it| format!("{AROUND}<row_{row}_col_{it}>{rows}")),
                        );
                        text.push('\n');
                    }
                    text.push('\n');
                }
                format!("{text}{AROUND}<global-img>{rows}{AROUND}")
            }
        }
    }
}

/// Scales the longer side to whole tiles, and then stretches the shorter one to whole tiles too.
fn split([width, height]: [usize; 2], tile: usize, most_tiles: usize) -> Tiling {
    /// transformers' default, and what the models were trained on.
    const MOST_ACROSS: usize = 4;
    let longer = tile * most_tiles.saturating_sub(1).isqrt().clamp(1, MOST_ACROSS);
    let shorter = (longer * width.min(height) / width.max(height)).next_multiple_of(2).max(1);
    let turned = |shorter| if width < height { [shorter, longer] } else { [longer, shorter] };
    Tiling { sizes: vec![turned(shorter), turned(shorter.next_multiple_of(tile))], tile: [tile; 2] }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vision(style: Style, merge: usize, tokens: usize) -> Vision {
        let patches = Patches { size: 16, frames: 1, channels_last: true };
        Vision { tower: Spec::new("tower", 8, 8, 0.0), style, patches, merge, tokens }
    }

    fn tokens(vision: &Vision, size: [usize; 2]) -> usize {
        vision.spelling(&vision.tiling(size)).matches(vision.placeholder()).count()
    }

    #[test]
    fn common_sizes_take_as_many_tokens_as_in_transformers() {
        for (vision, expected) in [
            (vision(Style::Gemma, 3, 280), [266, 264]),
            (vision(Style::Qwen, 2, 4096), [300, 2040]),
            (vision(Style::Idefics { tile: 512 }, 4, 4096), [832, 832]),
        ] {
            assert_eq!([[640, 480], [1920, 1080]].map(|size| tokens(&vision, size)), expected);
        }
    }

    #[test]
    fn no_shape_exceeds_its_tokens() {
        let lengths = [1, 2, 15, 17, 48, 100, 333, 1000, 5000, 32768];
        for (style, merge) in
            [(Style::Gemma, 3), (Style::Qwen, 2), (Style::Idefics { tile: 64 }, 1)]
        {
            for vision in [16, 17, 64, 280, 4096].map(|most| vision(style, merge, most)) {
                for size in lengths.iter().flat_map(|&width| lengths.map(|height| [width, height]))
                {
                    assert!(
                        (1..=vision.tokens).contains(&tokens(&vision, size)),
                        "{style:?} {size:?}"
                    );
                }
            }
        }
    }
}
