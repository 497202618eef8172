//! ggml's IQ1, IQ2 and IQ3 types, in which a superblock names points of a [`Grid`].
//!
//! Points are looked up one by one, as a byte for each value's level. Signs and levels are then
//! applied to whole vectors.

use siskin_model::{Float, Grid};

use super::superblocks::{BLOCKS, BYTES, ByBlock, superblock, words};
use super::{Decoder, Factors, Header, ROWS, Rows, every, shuffle, splat_words};
use crate::simd::{Codes, MAX_LANES, Simd};

const fn points<const COUNT: usize, const VALUES: usize>(grid: Grid) -> [[u8; VALUES]; COUNT] {
    let (mut points, mut at) = ([[0; VALUES]; COUNT], 0);
    while at < COUNT * VALUES {
        points[at / VALUES][at % VALUES] = grid.level(at / VALUES, at % VALUES);
        at += 1;
    }
    points
}

static IQ1: [[u8; 8]; 2048] = points(Grid::IQ1);
static IQ2_XXS: [[u8; 8]; 256] = points(Grid::IQ2_XXS);
static IQ2_XS: [[u8; 8]; 512] = points(Grid::IQ2_XS);
static IQ2_S: [[u8; 8]; 1024] = points(Grid::IQ2_S);
static IQ3_XXS: [[u8; 4]; 256] = points(Grid::IQ3_XXS);
static IQ3_S: [[u8; 4]; 512] = points(Grid::IQ3_S);

/// The levels of a span that begins with block `first` of its superblock. `point` takes a block of
/// that, and the number of a point in the block.
#[inline(always)]
fn levels<S: Simd, const COUNT: usize, const VALUES: usize>(
    simd: S,
    points: &[[u8; VALUES]; COUNT],
    first: usize,
    point: impl Fn(usize, usize) -> usize,
) -> [S::Bytes; 2] {
    let mut halves = [simd.zero(); 2];
    for half in 0..2 {
        let mut places = [points[0].as_ptr(); MAX_LANES];
        for at in 0..4 * S::LANES / VALUES {
            let (quad, own) = (at / (16 / VALUES), at % (16 / VALUES));
            places[at] = points[point(first + quad, 16 / VALUES * half + own) % COUNT].as_ptr();
        }
        // SAFETY: each place is a point.
        halves[half] = unsafe { simd.join::<VALUES>(places) };
    }
    halves
}

/// What the codes of a grid with signs are offset by.
const fn offset(grid: Grid) -> i8 {
    if grid.levels[7] > 0 { grid.levels[7] } else { grid.levels[2] }
}

/// Turns levels into codes. Each quad of `signs` has a byte for each eight values, at these `places`.
#[inline(always)]
fn signed<S: Simd>(
    simd: S,
    grid: Grid,
    levels: [S::Bytes; 2],
    signs: S::Bytes,
    places: [u8; 4],
) -> [S::Bytes; 2] {
    let mut table = [0; 16];
    for at in 0..8 {
        table[at] = (offset(grid) + grid.levels[at]).cast_unsigned();
        table[8 + at] = (offset(grid) - grid.levels[at]).cast_unsigned();
    }
    let masks = splat_words(simd, [0x0804_0201, 0x8040_2010, 0x0804_0201, 0x8040_2010]);
    let mut codes = levels;
    for half in 0..2 {
        let own = shuffle(
            simd,
            signs,
            bytemuck::cast([[places[2 * half]; 8], [places[2 * half + 1]; 8]]),
        );
        codes[half] =
            simd.look_up(simd.splat_quad(&table), simd.flag_where(levels[half], 8, own, masks));
    }
    codes
}

/// Gives each byte of seven signs an eighth, which makes the number of negative ones even.
#[inline(always)]
fn with_parity<S: Simd>(simd: S, signs: S::Bytes) -> S::Bytes {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let [low, high] = simd.nibbles(signs);
    simd.or(signs, simd.look_up(simd.splat_quad(&ODD), simd.xor(low, high)))
}

/// Spreads the four fields of seven signs in the first word of each quad to the first bytes of its lanes.
#[inline(always)]
fn packed_signs<S: Simd>(simd: S, bytes: S::Bytes) -> S::Bytes {
    let word = simd.look_up(bytes, simd.splat_word(0x0302_0100));
    with_parity(simd, simd.field(simd.shift_down(word, splat_words(simd, [0, 7, 14, 21])), 0, 127))
}

/// A header whose small scales stand for `factor * (scale + 0.5)` times the f16 in `half`.
#[inline(always)]
fn header<S: Simd>(simd: S, half: S::Bytes, factor: f32, words: [S::Bytes; 4]) -> Header<S> {
    let scale = simd.mul(simd.widen(Float::F16, half), simd.splat(factor));
    Header { scale, bias: simd.mul(scale, simd.splat(0.5)), words }
}

/// The same for a superblock that begins with its f16, and has the words from `start` on.
#[inline(always)]
unsafe fn usual_header<S: Simd, D: Decoder>(
    simd: S,
    rows: Rows,
    block: usize,
    factor: f32,
    start: usize,
) -> Header<S> {
    // SAFETY: the caller's rows have the superblock.
    unsafe {
        let half = simd.gather(rows[0], block / BLOCKS * D::BYTES, [0; 4]);
        header(simd, half, factor, words::<S, D>(simd, rows, block, start))
    }
}

/// Of a header whose words have a nibble for each half of each block.
#[inline(always)]
fn half_nibble<S: Simd>(simd: S, header: &Header<S>, block: usize, half: usize) -> S::Bytes {
    const SHIFTS: ByBlock = ByBlock::new([0, 8, 16, 24, 0, 8, 16, 24]);
    let byte = SHIFTS.field(simd, block, header.words[block % BLOCKS / 4], 255);
    simd.field(byte, 4 * half as u32, 15)
}

/// The word at `start + stride * block` for each block of a span, with a row in each lane.
#[inline(always)]
unsafe fn block_words<S: Simd, D: Decoder>(
    simd: S,
    rows: Rows,
    block: usize,
    [start, stride]: [usize; 2],
) -> S::Bytes {
    let mut loaded = [simd.zero(); ROWS];
    for r in 0..ROWS {
        // SAFETY: the caller's rows have the span, and are padded.
        loaded[r] = unsafe {
            let own = superblock::<D>(rows[0][r], block).add(start + block % BLOCKS * stride);
            simd.load_quads(own, every(stride))
        };
    }
    simd.transpose_quads(loaded)[0]
}

/// A superblock, for reading the numbers of its points.
#[derive(Clone, Copy)]
struct Superblock(*const u8);

impl Superblock {
    #[inline(always)]
    unsafe fn byte(self, at: usize) -> usize {
        // SAFETY: the caller's superblock has it.
        unsafe { self.0.add(at).read().into() }
    }

    #[inline(always)]
    unsafe fn two_bytes(self, at: usize) -> usize {
        // SAFETY: as above.
        u16::from_le_bytes(unsafe { self.0.add(at).cast::<[u8; 2]>().read() }).into()
    }
}

/// The superblock of a span, and the span's first block in it.
#[inline(always)]
unsafe fn locate<D: Decoder>(row: *const u8, block: usize) -> (Superblock, usize) {
    // SAFETY: the caller's row has the block.
    (Superblock(unsafe { superblock::<D>(row, block) }), block % BLOCKS)
}

#[derive(Clone, Copy)]
pub struct Iq1S;

impl Decoder for Iq1S {
    const CODES: Codes = Codes::Nibbles;
    const BYTES: usize = 50;
    const BLOCKS: usize = BLOCKS;

    decoder! {
        codes(simd, row, block) {
            let (own, first) = locate::<Self>(row, block);
            levels(simd, &IQ1, first, #[inline(always)] |block, at| {
                own.byte(2 + 4 * block + at) | own.two_bytes(34 + 2 * block) >> (3 * at) << 8
            })
        }
        header(simd, rows, block) { usual_header::<S, Self>(simd, rows, block, 2.0, 0) }
        factors(self, simd, rows, header, block, _) {
            let word = block_words::<S, Self>(simd, rows, block, [34, 2]);
            let [scale, _] = header.centred(simd, simd.field(word, 12, 7), 0.0);
            // Every value is moved by an eighth, down if the last bit is set.
            let shift = simd.mul_add(simd.to_floats(simd.field(word, 15, 1)), simd.splat(-0.25), simd.splat(-0.875));
            [scale, simd.mul(scale, shift)]
        }
    }
}

/// Its codes count eighths, since each eight values are moved up or down by one.
#[derive(Clone, Copy)]
pub struct Iq1M;

impl Decoder for Iq1M {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 56;
    const BLOCKS: usize = BLOCKS;
    const SPLIT: bool = true;

    decoder! {
        codes(simd, row, block) {
            let (own, first) = locate::<Self>(row, block);
            let mut codes = levels(simd, &IQ1, first, #[inline(always)] |block, at| {
                own.byte(4 * block + at) | own.two_bytes(32 + 2 * block) >> (4 * at) << 8
            });
            let ups = simd.xor(simd.load_quads(own.0.add(32 + 2 * first), every(2)), simd.splat_word(!0));
            let masks = splat_words(simd, [8 * BYTES, 8 * BYTES, 128 * BYTES, 128 * BYTES]);
            for half in 0..2 {
                codes[half] = simd.flag_where(simd.shift_up(codes[half], 3), 2, shuffle(simd, ups, [half as u8; 16]), masks);
            }
            codes
        }
        header(simd, rows, block) {
            let words = words::<S, Self>(simd, rows, block, 48);
            let low = simd.or(simd.field(words[0], 12, 0xf), simd.field(words[0], 24, 0xf0));
            let high = simd.or(simd.field(words[1], 4, 0xf00), simd.field(words[1], 16, 0xf000));
            header(simd, simd.or(low, high), 0.25, words)
        }
        factors(self, simd, _, header, block, half) {
            const SHIFTS: ByBlock = ByBlock::new([0, 6, 16, 22, 0, 6, 16, 22]);
            let both = SHIFTS.field(simd, block, header.words[block % BLOCKS / 4], 63);
            header.centred(simd, simd.field(both, 3 * half as u32, 7), 9.0)
        }
    }
}

#[derive(Clone, Copy)]
pub struct Iq2Xxs;

impl Decoder for Iq2Xxs {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 66;
    const BLOCKS: usize = BLOCKS;

    decoder! {
        codes(simd, row, block) {
            let (own, first) = locate::<Self>(row, block);
            let levels = levels(simd, &IQ2_XXS, first, #[inline(always)] |block, at| own.byte(2 + 8 * block + at));
            let signs = packed_signs(simd, simd.load_quads(own.0.add(6 + 8 * first), every(8)));
            signed(simd, Grid::IQ2_XXS, levels, signs, [0, 4, 8, 12])
        }
        header(simd, rows, block) { usual_header::<S, Self>(simd, rows, block, 0.25, 0) }
        factors(self, simd, rows, header, block, _) {
            let word = block_words::<S, Self>(simd, rows, block, [6, 8]);
            header.centred(simd, simd.field(word, 28, 15), offset(Grid::IQ2_XXS).into())
        }
    }
}

#[derive(Clone, Copy)]
pub struct Iq2Xs;

impl Decoder for Iq2Xs {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 74;
    const BLOCKS: usize = BLOCKS;
    const SPLIT: bool = true;

    decoder! {
        codes(simd, row, block) {
            let (own, first) = locate::<Self>(row, block);
            let levels = levels(simd, &IQ2_XS, first, #[inline(always)] |block, at| own.two_bytes(2 + 8 * block + 2 * at));
            let signs = simd.field(simd.load_quads(own.0.add(2 + 8 * first), every(8)), 1, 127 * BYTES);
            signed(simd, Grid::IQ2_XS, levels, with_parity(simd, signs), [1, 3, 5, 7])
        }
        header(simd, rows, block) { usual_header::<S, Self>(simd, rows, block, 0.25, 66) }
        factors(self, simd, _, header, block, half) {
            header.centred(simd, half_nibble(simd, header, block, half), offset(Grid::IQ2_XS).into())
        }
    }
}

#[derive(Clone, Copy)]
pub struct Iq2S;

impl Decoder for Iq2S {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 82;
    const BLOCKS: usize = BLOCKS;
    const SPLIT: bool = true;

    decoder! {
        codes(simd, row, block) {
            let (own, first) = locate::<Self>(row, block);
            let levels = levels(simd, &IQ2_S, first, #[inline(always)] |block, at| {
                own.byte(2 + 4 * block + at) | own.byte(66 + block) >> (2 * at) << 8
            });
            signed(simd, Grid::IQ2_S, levels, simd.load_quads(own.0.add(34 + 4 * first), every(4)), [0, 1, 2, 3])
        }
        header(simd, rows, block) { usual_header::<S, Self>(simd, rows, block, 0.25, 74) }
        factors(self, simd, _, header, block, half) {
            header.centred(simd, half_nibble(simd, header, block, half), offset(Grid::IQ2_S).into())
        }
    }
}

#[derive(Clone, Copy)]
pub struct Iq3Xxs;

impl Decoder for Iq3Xxs {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 98;
    const BLOCKS: usize = BLOCKS;

    decoder! {
        codes(simd, row, block) {
            let (own, first) = locate::<Self>(row, block);
            let levels = levels(simd, &IQ3_XXS, first, #[inline(always)] |block, at| own.byte(2 + 8 * block + at));
            let signs = packed_signs(simd, simd.load_quads(own.0.add(66 + 4 * first), every(4)));
            signed(simd, Grid::IQ3_XXS, levels, signs, [0, 4, 8, 12])
        }
        header(simd, rows, block) { usual_header::<S, Self>(simd, rows, block, 0.5, 0) }
        factors(self, simd, rows, header, block, _) {
            let word = block_words::<S, Self>(simd, rows, block, [66, 4]);
            header.centred(simd, simd.field(word, 28, 15), offset(Grid::IQ3_XXS).into())
        }
    }
}

#[derive(Clone, Copy)]
pub struct Iq3S;

impl Decoder for Iq3S {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 110;
    const BLOCKS: usize = BLOCKS;

    decoder! {
        codes(simd, row, block) {
            let (own, first) = locate::<Self>(row, block);
            let levels = levels(simd, &IQ3_S, first, #[inline(always)] |block, at| {
                own.byte(2 + 8 * block + at) | own.byte(66 + block) >> at << 8
            });
            signed(simd, Grid::IQ3_S, levels, simd.load_quads(own.0.add(74 + 4 * first), every(4)), [0, 1, 2, 3])
        }
        header(simd, rows, block) { usual_header::<S, Self>(simd, rows, block, 2.0, 106) }
        factors(self, simd, _, header, block, _) {
            const SHIFTS: ByBlock = ByBlock::new([0, 4, 8, 12, 16, 20, 24, 28]);
            header.centred(simd, SHIFTS.field(simd, block, header.words[0], 15), offset(Grid::IQ3_S).into())
        }
    }
}
