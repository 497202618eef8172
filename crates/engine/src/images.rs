//! The tokens that stand for an image's rows in a sequence.
//!
//! They lie beyond any vocabulary, and each has some bits of the image's digest. So two images never
//! share a prefix, and every cache that goes by tokens knows an image by its content. They also tell
//! where its rows of tokens begin, so positions follow from a sequence's tokens alone.

use std::ops::Range;

use siskin_model::{Coordinates, Spec};

const IS_IMAGE: u32 = 1 << 31;
const BEGINS_IMAGE: u32 = 1 << 30;
const BEGINS_ROW: u32 = 1 << 29;

/// The tokens of an image, or of one tile of it, with this many across and down.
pub fn image_tokens(digest: [u8; 32], [across, down]: [usize; 2]) -> impl Iterator<Item = u32> {
    (0..across * down).map(move |at| {
        let bits = u32::from_le_bytes(digest.as_chunks().0[at % 8]) % BEGINS_ROW;
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        IS_IMAGE | flag(BEGINS_IMAGE, at == 0) | flag(BEGINS_ROW, at % across == 0) | bits
    })
}

pub fn is_image(token: u32) -> bool {
    token & IS_IMAGE != 0
}

/// The token that an embedding or a table has for one of a sequence.
pub(crate) fn plain(spec: &Spec, token: u32) -> u32 {
    spec.image_token.filter(|_| is_image(token)).unwrap_or(token)
}

/// Whether the first `length` tokens end inside an image. Such a prefix is never reused: a few tokens
/// could match by chance, and those of a block have seen the later ones.
pub fn splits_image(tokens: &[u32], length: usize) -> bool {
    tokens.get(length).is_some_and(|token| token & (IS_IMAGE | BEGINS_IMAGE) == IS_IMAGE)
}

/// The tokens of each image, as far as these have them.
pub fn image_runs(tokens: &[u32]) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..tokens.len())
        .filter(|&at| is_image(tokens[at]) && (at == 0 || !splits_image(tokens, at)));
    starts
        .map(|start| start..(start + 1..).find(|&end| !splits_image(tokens, end)).expect("it ends"))
}

/// Qwen's coordinates for each token. An image's count from where it begins, and the text after it
/// goes on from the highest of them.
pub(crate) fn coordinates(tokens: impl Iterator<Item = u32>) -> impl Iterator<Item = Coordinates> {
    tokens.scan(([0; 3], 0), |(own, next): &mut (Coordinates, usize), token| {
        *own = match *own {
            _ if !is_image(token) || token & BEGINS_IMAGE != 0 => [*next; 3],
            [start, row, _] if token & BEGINS_ROW != 0 => [start, row + 1, start],
            [start, row, column] => [start, row, column + 1],
        };
        *next = (*next).max(own[1].max(own[2]) + 1);
        Some(*own)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_tokens_give_its_extent_and_its_coordinates() {
        let [wide, tall] =
            [[3, 2], [1, 2]].map(|grid| Vec::from_iter(image_tokens([255; 32], grid)));
        let tokens = [&[7][..], &wide, &tall, &[7]].concat();
        assert_eq!(Vec::from_iter(image_runs(&tokens)), [1..7, 7..9]);
        assert_eq!(Vec::from_iter(image_runs(&tokens[4..8])), [0..3, 3..4]);
        let expected = [
            [0, 0, 0],
            [1, 1, 1],
            [1, 1, 2],
            [1, 1, 3],
            [1, 2, 1],
            [1, 2, 2],
            [1, 2, 3],
            [4, 4, 4],
            [4, 5, 4],
            [6, 6, 6],
        ];
        assert_eq!(Vec::from_iter(coordinates(tokens.into_iter())), expected);
    }
}
