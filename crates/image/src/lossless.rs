//! Counts the groups of prefix codes in a lossless WebP stream (RFC 9649). The decoder builds tables
//! for all of them at once, and a small file can ask for 65,536.

/// Of green with its lengths, red, blue, alpha and distances. A colour cache adds to the first.
const ALPHABETS: [usize; 5] = [256 + 24, 256, 256, 256, 40];
const MAX_CACHE_BITS: usize = 11;
const MAX_SYMBOLS: usize = ALPHABETS[0] + (1 << MAX_CACHE_BITS);
/// In which the lengths of the code for lengths are stored.
const ORDER: [usize; 19] = [17, 18, 0, 1, 2, 3, 4, 5, 16, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

/// `stream` begins at the transforms. `None` if it is damaged.
pub fn code_groups(stream: &[u8], [mut width, height]: [usize; 2]) -> Option<usize> {
    let mut bits = Bits { stream, position: 0 };
    let mut seen = [false; 4];
    while bits.read(1)? == 1 {
        let transform = bits.read(2)?;
        match transform {
            _ if seen[transform] => return None,
            0 | 1 => _ = bits.block_image([width, height])?,
            2 => {}
            _ => {
                let colours = bits.read(8)? + 1;
                bits.image(colours)?;
                // A small palette packs several pixels into one.
                let packed = [2, 4, 16].into_iter().filter(|&most| colours <= most).count();
                width = width.div_ceil(1 << packed);
            }
        }
        seen[transform] = true;
    }
    bits.cache_size()?;
    Some(1 + if bits.read(1)? == 1 { bits.block_image([width, height])? } else { 0 })
}

struct Bits<'a> {
    stream: &'a [u8],
    position: usize,
}

/// A canonical prefix code.
struct Code {
    /// By length. A lone symbol has length 0.
    counts: [u16; 16],
    symbols: [u16; MAX_SYMBOLS],
}

impl Code {
    fn new(lengths: &[u8]) -> Self {
        let mut code = Self { counts: [0; 16], symbols: [0; MAX_SYMBOLS] };
        let mut total = 0;
        for length in 1..16 {
            for (symbol, _) in (0..).zip(lengths).filter(|&(_, &it)| usize::from(it) == length) {
                code.symbols[total] = symbol;
                code.counts[length] += 1;
                total += 1;
            }
        }
        code.counts[0] = (total == 1).into();
        code
    }
}

impl Bits<'_> {
    fn read(&mut self, count: usize) -> Option<usize> {
        let mut value = 0;
        for place in 0..count {
            let byte = self.stream.get(self.position / 8)?;
            value |= usize::from(byte >> (self.position % 8) & 1) << place;
            self.position += 1;
        }
        Some(value)
    }

    fn symbol(&mut self, code: &Code) -> Option<usize> {
        // `rank` is the word's place among those of this length and the longer ones' beginnings.
        let (mut rank, mut shorter) = (0, 0);
        for count in code.counts.map(usize::from) {
            if rank < count {
                return Some(code.symbols[shorter + rank].into());
            }
            (rank, shorter) = (2 * (rank - count) + self.read(1)?, shorter + count);
        }
        None
    }

    fn code(&mut self, alphabet: usize) -> Option<Code> {
        if self.read(1)? == 1 {
            let (mut code, is_pair, is_wide) = (Code::new(&[]), self.read(1)?, self.read(1)?);
            code.counts[is_pair] = 1 << is_pair;
            code.symbols[0] = self.read(1 + 7 * is_wide)? as u16;
            code.symbols[1] = self.read(8 * is_pair)? as u16;
            return Some(code);
        }
        let mut lengths = [0; MAX_SYMBOLS];
        for &symbol in &ORDER[..4 + self.read(4)?] {
            lengths[symbol] = self.read(3)? as u8;
        }
        let of_lengths = Code::new(&lengths[..ORDER.len()]);
        let mut entries = alphabet;
        if self.read(1)? == 1 {
            let width = 2 + 2 * self.read(3)?;
            entries = 2 + self.read(width)?;
        }
        let (mut done, mut previous) = (0, 8);
        while done < alphabet && entries > 0 {
            let (length, repeats) = match self.symbol(&of_lengths)? {
                16 => (previous, 3 + self.read(2)?),
                17 => (0, 3 + self.read(3)?),
                18 => (0, 11 + self.read(7)?),
                length => (length as u8, 1),
            };
            lengths[..alphabet].get_mut(done..done + repeats)?.fill(length);
            previous = if length == 0 { previous } else { length };
            (done, entries) = (done + repeats, entries - 1);
        }
        Some(Code::new(&lengths[..done]))
    }

    fn cache_size(&mut self) -> Option<usize> {
        match self.read(1)? {
            0 => Some(0),
            _ => self.read(4).filter(|&bits| bits <= MAX_CACHE_BITS).map(|bits| 1 << bits),
        }
    }

    /// A length or a distance.
    fn number(&mut self, prefix: usize) -> Option<usize> {
        match prefix {
            0..4 => Some(prefix + 1),
            4..40 => Some(((2 + prefix % 2) << (prefix / 2 - 1)) + self.read(prefix / 2 - 1)? + 1),
            _ => None,
        }
    }

    /// The same as [`Self::image`], for one with a pixel for each block of a picture.
    fn block_image(&mut self, size: [usize; 2]) -> Option<usize> {
        let block = 4 << self.read(3)?;
        self.image(size[0].div_ceil(block) * size[1].div_ceil(block))
    }

    /// Passes over an image, and returns the largest of its pixels' red and green as one number.
    /// Copies and the cache only repeat pixels, so nothing has to be kept.
    fn image(&mut self, pixels: usize) -> Option<usize> {
        let cache = self.cache_size()?;
        let green = self.code(ALPHABETS[0] + cache)?;
        let mut next = |index: usize| self.code(ALPHABETS[index]);
        let [red, blue, alpha, distance] = [next(1)?, next(2)?, next(3)?, next(4)?];
        let (mut done, mut largest) = (0, 0);
        while done < pixels {
            let start = self.position;
            done += match self.symbol(&green)? {
                green @ 0..256 => {
                    largest = largest.max(self.symbol(&red)? << 8 | green);
                    self.symbol(&blue).and(self.symbol(&alpha)).map(|_| 1)?
                }
                prefix @ 256..280 => {
                    let (length, prefix) = (self.number(prefix - 256)?, self.symbol(&distance)?);
                    self.number(prefix).map(|_| length)?
                }
                _ => 1,
            };
            if self.position == start {
                // The rest is the same, and takes no bits either.
                break;
            }
        }
        Some(largest)
    }
}
