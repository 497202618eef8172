// The IQ1, IQ2 and IQ3 types, whose blocks name points of the grid at GRID in the tables. A point has a
// nibble for each of its values, which picks one of the LEVELS.

// Some bits of the little-endian stream that begins at `start`.
fn bits_at(start: u32, first: u32, count: u32) -> u32 {
    return (eight_bytes(start + first / 8).x >> (first % 8)) & ((1u << count) - 1);
}

fn levels(nibbles: u32) -> mat2x4<f32> {
    let first = vec4(nibbles) >> vec4(0u, 4u, 8u, 12u);
    return mat2x4(look_up(LEVELS, first & vec4(7u)), look_up(LEVELS, (first >> vec4(16u)) & vec4(7u)));
}

fn signed_levels(nibbles: u32, signs: u32) -> mat2x4<f32> {
    let values = levels(nibbles);
    let bits = vec4(1u, 2u, 4u, 8u);
    return mat2x4(
        select(values[0], -values[0], (vec4(signs) & bits) != vec4(0u)),
        select(values[1], -values[1], (vec4(signs >> 4) & bits) != vec4(0u)),
    );
}

// Every value is moved up or down by an eighth.
fn moved_levels(nibbles: u32, down: u32) -> mat2x4<f32> {
    let shift = vec4(select(0.125, -0.125, down != 0));
    return levels(nibbles) + mat2x4(shift, shift);
}

// Gives seven signs an eighth, which makes the number of negative ones even.
fn with_parity(signs: u32) -> u32 {
    return signs | (countOneBits(signs) << 7);
}

fn odd(scale: u32) -> f32 {
    return f32(2 * scale + 1);
}

fn IQ1_S(block: u32, at: u32) -> Octet {
    let own = bits_at(block + 34, at / 32 * 16, 16);
    let point = byte_at(block + 2 + at / 8) | (((own >> (at / 8 % 4 * 3)) & 7) << 8);
    return Octet(moved_levels(tables[GRID + point], own >> 15), half_at(block) * odd((own >> 12) & 7), 0);
}

fn IQ1_M(block: u32, at: u32) -> Octet {
    let words = eight_bytes(block + 48);
    let spread = ((words.x >> 12) & 0xf) | ((words.x >> 24) & 0xf0) | ((words.y >> 4) & 0xf00) | ((words.y >> 16) & 0xf000);
    let own = bits_at(block + 32, at / 2, 4);
    let scale = unpack2x16float(spread).x * odd(bits_at(block + 48, at / 64 * 16 + at / 16 % 4 * 3, 3));
    return Octet(moved_levels(tables[GRID + (byte_at(block + at / 8) | ((own & 7) << 8))], own >> 3), scale, 0);
}

fn IQ2_XXS(block: u32, at: u32) -> Octet {
    let own = eight_bytes(block + 2 + at / 32 * 8);
    let signs = with_parity((own.y >> (at / 8 % 4 * 7)) & 127);
    return Octet(signed_levels(tables[GRID + ((own.x >> (at % 32)) & 255)], signs), half_at(block) * odd(own.y >> 28) / 8, 0);
}

fn IQ2_XS(block: u32, at: u32) -> Octet {
    let own = bits_at(block + 2, 2 * at, 16);
    let scale = half_at(block) * odd(bits_at(block + 66, at / 16 * 4, 4)) / 8;
    return Octet(signed_levels(tables[GRID + (own & 511)], with_parity(own >> 9)), scale, 0);
}

fn IQ2_S(block: u32, at: u32) -> Octet {
    let point = byte_at(block + 2 + at / 8) | (bits_at(block + 66, at / 4, 2) << 8);
    let scale = half_at(block) * odd(bits_at(block + 74, at / 16 * 4, 4)) / 8;
    return Octet(signed_levels(tables[GRID + point], byte_at(block + 34 + at / 8)), scale, 0);
}

// Two points of four values, whose numbers have their low bytes in `low`, and a bit each in `high`.
fn two_points(low: u32, high: u32) -> u32 {
    return tables[GRID + (low & 255) + ((high & 1) << 8)] | (tables[GRID + (low >> 8) + ((high >> 1) << 8)] << 16);
}

fn IQ3_XXS(block: u32, at: u32) -> Octet {
    let own = eight_bytes(block + 66 + at / 32 * 4).x;
    let signs = with_parity((own >> (at / 8 % 4 * 7)) & 127);
    return Octet(signed_levels(two_points(bits_at(block + 2, 2 * at, 16), 0), signs), half_at(block) * odd(own >> 28) / 4, 0);
}

fn IQ3_S(block: u32, at: u32) -> Octet {
    let nibbles = two_points(bits_at(block + 2, 2 * at, 16), bits_at(block + 66, at / 4, 2));
    return Octet(signed_levels(nibbles, byte_at(block + 74 + at / 8)), half_at(block) * odd(bits_at(block + 106, at / 32 * 4, 4)), 0);
}
