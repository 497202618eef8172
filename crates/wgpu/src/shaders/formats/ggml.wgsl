// ggml's types. Each decoder takes the offset of a block, and the number of a value in it.

fn ggml(m: Matrix, row: u32, run: u32, part: u32) -> Octet {
    let at = row * (m.octets / RUN) + run;
    return decode_block(m.codes + at / BLOCK_RUNS * BLOCK_BYTES, 8 * (at % BLOCK_RUNS * RUN + part));
}

fn half_at(byte: u32) -> f32 {
    return float_at(F16, 0, byte / 2);
}

// Codes of `bits` fill the low ends of `span` bytes, then the next bits of the same bytes, and
// move on to the next span when those are full. This gives the byte and the shift of one.
fn place(start: u32, span: u32, bits: u32, index: u32) -> vec2<u32> {
    let turn = index / span;
    return vec2(start + turn / (8 / bits) * span + index % span, turn % (8 / bits) * bits);
}

fn field(start: u32, span: u32, bits: u32, index: u32) -> u32 {
    let at = place(start, span, bits, index);
    return (byte_at(at.x) >> at.y) & ((1u << bits) - 1);
}

// Eight codes, each in a byte.
fn fields(start: u32, span: u32, bits: u32, index: u32) -> vec2<u32> {
    let at = place(0, span, bits, index);
    return (eight_bytes_after(start, at.x / 4) >> vec2(at.y)) & vec2(((1u << bits) - 1) * 0x01010101u);
}

fn five_bits(start: u32, at: u32) -> vec2<u32> {
    let bits = byte_at(start + at / 8);
    // The product moves each of four bits to a byte of its own.
    let fifths = (vec2(bits & 15, bits >> 4) * 0x00204081u) & vec2(0x01010101u);
    return fields(start + 4, 16, 4, at) | (fifths << vec2(4u));
}

fn centred(codes: vec2<u32>, scale: f32, offset: f32) -> Octet {
    return scaled(codes, scale, -offset * scale);
}

fn iq4_values(codes: vec2<u32>, scale: f32) -> Octet {
    return Octet(mat2x4(look_up(IQ4_VALUES, bytes_of(codes.x)), look_up(IQ4_VALUES, bytes_of(codes.y))), scale, 0);
}

// For Q4_K and Q5_K, whose twelve bytes hold eight pairs of 6-bit numbers.
fn with_pair(codes: vec2<u32>, block: u32, pair: u32) -> Octet {
    let at = block / 4;
    let bytes = (vec3(data[at + 1], data[at + 2], data[at + 3]) >> vec3(pair % 4 * 8)) & vec3(255u);
    let split = vec2(bytes.z & 15, bytes.z >> 4) | (bytes.xy >> vec2(6u) << vec2(4u));
    let factors = unpack2x16float(data[at]) * vec2<f32>(select(split, bytes.xy & vec2(63u), pair < 4));
    return scaled(codes, factors.x, -factors.y);
}

fn Q4_0(block: u32, at: u32) -> Octet {
    return centred(fields(block + 2, 16, 4, at), half_at(block), 8);
}

fn Q4_1(block: u32, at: u32) -> Octet {
    return scaled(fields(block + 4, 16, 4, at), half_at(block), half_at(block + 2));
}

fn Q5_0(block: u32, at: u32) -> Octet {
    return centred(five_bits(block + 2, at), half_at(block), 16);
}

fn Q5_1(block: u32, at: u32) -> Octet {
    return scaled(five_bits(block + 4, at), half_at(block), half_at(block + 2));
}

fn Q8_0(block: u32, at: u32) -> Octet {
    return centred(eight_bytes_after(block + 2, at / 4) ^ vec2(0x80808080u), half_at(block), 128);
}

fn IQ4_NL(block: u32, at: u32) -> Octet {
    return iq4_values(fields(block + 2, 16, 4, at), half_at(block));
}

fn MXFP4(block: u32, at: u32) -> Octet {
    let codes = fields(block + 1, 16, 4, at);
    return mxfp4_values(bytes_of(codes.x), bytes_of(codes.y), power_of_two_at(block));
}

fn Q2_K(block: u32, at: u32) -> Octet {
    let pair = byte_at(block + at / 16);
    return scaled(fields(block + 16, 32, 2, at), half_at(block + 80) * f32(pair & 15), -half_at(block + 82) * f32(pair >> 4));
}

fn Q3_K(block: u32, at: u32) -> Octet {
    let scale = field(block + 96, 8, 4, at / 16) | (field(block + 104, 4, 2, at / 16) << 4);
    let codes = fields(block + 32, 32, 2, at) | (fields(block, 32, 1, at) << vec2(2u));
    return centred(codes, half_at(block + 108) * (f32(scale) - 32), 4);
}

fn Q4_K(block: u32, at: u32) -> Octet {
    return with_pair(fields(block + 16, 32, 4, at), block, at / 32);
}

fn Q5_K(block: u32, at: u32) -> Octet {
    return with_pair(fields(block + 48, 32, 4, at) | (fields(block + 16, 32, 1, at) << vec2(4u)), block, at / 32);
}

fn Q6_K(block: u32, at: u32) -> Octet {
    let codes = fields(block, 64, 4, at) | (fields(block + 128, 32, 2, at) << vec2(4u));
    return centred(codes, half_at(block + 208) * (f32(byte_at(block + 192 + at / 16) ^ 128) - 128), 32);
}

fn IQ4_XS(block: u32, at: u32) -> Octet {
    let scale = field(block + 4, 1, 4, at / 32) | (field(block + 2, 1, 2, at / 32) << 4);
    return iq4_values(fields(block + 8, 16, 4, at), half_at(block) * (f32(scale) - 32));
}

fn Q2_0(block: u32, at: u32) -> Octet {
    let bytes = vec2(byte_at(block + 2 + at / 4), byte_at(block + 3 + at / 4));
    let spread = bytes | (bytes << vec2(6u)) | (bytes << vec2(12u)) | (bytes << vec2(18u));
    return centred(spread & vec2(0x03030303u), half_at(block), 1);
}

fn NVFP4(block: u32, at: u32) -> Octet {
    let codes = fields(block + 4, 8, 4, at);
    return mxfp4_values(bytes_of(codes.x), bytes_of(codes.y), fp8_values(vec4(byte_at(block + at / 16) & 127)).x);
}
