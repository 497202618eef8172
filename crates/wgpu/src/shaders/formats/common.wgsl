// What the decoders share. A row is cut into runs of RUN octets, and `octet_in_run` decodes one of those
// octets. Those of a run lie in one block, so a thread that takes them all loads each word only once.

// The byte offsets of a matrix's planes, and its shape.
struct Matrix {
    codes: u32,
    scales: u32,
    biases: u32,
    rows: u32,
    octets: u32,
}

// Eight weights, each of which is `code * scale + bias`.
struct Octet {
    codes: mat2x4<f32>,
    scale: f32,
    bias: f32,
}

fn weights_of(octet: Octet) -> mat2x4<f32> {
    return mat2x4(octet.codes[0] * octet.scale + octet.bias, octet.codes[1] * octet.scale + octet.bias);
}

// The weights of a row from number `8 * octet` on.
fn decode(m: Matrix, row: u32, octet: u32) -> mat2x4<f32> {
    return weights_of(octet_in_run(m, row, octet / RUN, octet % RUN));
}

const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
// These two are for the scales of FP8 alone.
const EXPONENT = 3u;
const UNSCALED = 4u;

// The two floats of 16 bits in a word.
fn float_pair(float: u32, word: u32) -> vec2<f32> {
    if float == F16 {
        return unpack2x16float(word);
    }
    return bitcast<vec2<f32>>(vec2(word << 16, word & 0xffff0000u));
}

fn float_at(float: u32, plane: u32, index: u32) -> f32 {
    if float == F32 {
        return bitcast<f32>(data[plane / 4 + index]);
    }
    return float_pair(float, data[plane / 4 + index / 2] >> (index % 2 * 16)).x;
}

fn byte_at(byte: u32) -> u32 {
    return (data[byte / 4] >> (byte % 4 * 8)) & 255;
}

// Those that begin some whole words after a byte.
fn eight_bytes_after(byte: u32, skipped: u32) -> vec2<u32> {
    let at = byte / 4 + skipped;
    let words = vec2(data[at], data[at + 1]);
    // A branch would hold the loads back. The shift has two steps, because one by 32 is not defined.
    return (words >> vec2(byte % 4 * 8)) | (vec2(words.y, data[at + 2]) << vec2(31 - byte % 4 * 8) << vec2(1u));
}

fn eight_bytes(byte: u32) -> vec2<u32> {
    return eight_bytes_after(byte, 0);
}

fn bytes_of(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
}

// A small whole number is also a subnormal f16, of 1 / SUBNORMALS times its value. GPUs convert those
// faster than integers.
const SUBNORMALS = 16777216.0;

// Those under `mask` in each half of a word.
fn subnormals(word: u32, mask: u32) -> vec2<f32> {
    return unpack2x16float(word & (mask * 0x10001u));
}

fn subnormal_bytes(word: u32) -> vec4<f32> {
    return vec4(subnormals(word, 255), subnormals(word >> 8, 255)).xzyw;
}

// From a code in each byte.
fn scaled(codes: vec2<u32>, scale: f32, bias: f32) -> Octet {
    return Octet(mat2x4(subnormal_bytes(codes.x), subnormal_bytes(codes.y)), scale * SUBNORMALS, bias);
}

// The signed bytes of a table of 16 that four codes name.
fn look_up(table: vec4<u32>, codes: vec4<u32>) -> vec4<f32> {
    let odd = (codes & vec4(4u)) != vec4(0u);
    let words = select(select(table.xxxx, table.yyyy, odd), select(table.zzzz, table.wwww, odd), codes >= vec4(8u));
    return vec4<f32>(bitcast<vec4<i32>>(words << (24 - codes % 4 * 8)) >> vec4(24u));
}

fn mxfp4_values(first: vec4<u32>, last: vec4<u32>, scale: f32) -> Octet {
    return Octet(mat2x4(look_up(MXFP4_VALUES, first), look_up(MXFP4_VALUES, last)), scale / 2, 0);
}

fn power_of_two_at(byte: u32) -> f32 {
    return bitcast<f32>(byte_at(byte) << 23);
}

fn fp8_values(codes: vec4<u32>) -> vec4<f32> {
    let magnitudes = codes & vec4(127u);
    let normal = bitcast<vec4<f32>>((magnitudes << vec4(20u)) + (120u << 23));
    let values = select(normal, vec4<f32>(magnitudes) / 512, magnitudes < vec4(8u));
    return select(values, -values, codes > vec4(127u));
}
