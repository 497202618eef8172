// One decoder for each format. It takes the byte offsets of a matrix's planes, and returns the
// eight weights from number `8 * octet` on, counting through the rows.

const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;

// The two floats of 16 bits in a word.
fn float_pair(word: u32) -> vec2<f32> {
    if FLOAT == F16 {
        return unpack2x16float(word);
    }
    return bitcast<vec2<f32>>(vec2(word << 16, word & 0xffff0000u));
}

fn float_at(plane: u32, index: u32) -> f32 {
    if FLOAT == F32 {
        return bitcast<f32>(data[plane / 4 + index]);
    }
    return float_pair(data[plane / 4 + index / 2] >> (index % 2 * 16)).x;
}

fn bytes_of(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
}

// Eight bytes at an even offset.
fn two_words(byte: u32) -> vec2<u32> {
    let at = byte / 4;
    if byte % 4 == 0 {
        return vec2(data[at], data[at + 1]);
    }
    let middle = data[at + 1];
    return vec2((data[at] >> 16) | (middle << 16), (middle >> 16) | (data[at + 2] << 16));
}

fn floats(planes: vec3<u32>, octet: u32) -> mat2x4<f32> {
    if FLOAT == F32 {
        let at = planes.x / 4 + 8 * octet;
        return mat2x4(
            bitcast<vec4<f32>>(vec4(data[at], data[at + 1], data[at + 2], data[at + 3])),
            bitcast<vec4<f32>>(vec4(data[at + 4], data[at + 5], data[at + 6], data[at + 7])),
        );
    }
    let at = planes.x / 4 + 4 * octet;
    return mat2x4(
        vec4(float_pair(data[at]), float_pair(data[at + 1])),
        vec4(float_pair(data[at + 2]), float_pair(data[at + 3])),
    );
}

fn scaled(first: vec4<u32>, last: vec4<u32>, scale: f32, bias: f32) -> mat2x4<f32> {
    return mat2x4(vec4<f32>(first) * scale + bias, vec4<f32>(last) * scale + bias);
}

fn q4_0(planes: vec3<u32>, octet: u32) -> mat2x4<f32> {
    let block = planes.x + octet / 4 * 18;
    let words = (two_words(block + 2 + octet % 2 * 8) >> vec2(octet % 4 / 2 * 4)) & vec2(0x0f0f0f0fu);
    let scale = float_at(0, block / 2);
    return scaled(bytes_of(words.x), bytes_of(words.y), scale, -8 * scale);
}

fn q8_0(planes: vec3<u32>, octet: u32) -> mat2x4<f32> {
    let block = planes.x + octet / 4 * 34;
    let words = two_words(block + 2 + octet % 4 * 8) ^ vec2(0x80808080u);
    let scale = float_at(0, block / 2);
    return scaled(bytes_of(words.x), bytes_of(words.y), scale, -128 * scale);
}

fn affine4(planes: vec3<u32>, octet: u32) -> mat2x4<f32> {
    let word = vec4(data[planes.x / 4 + octet]);
    let first = (word >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    let last = (word >> vec4(16u, 20u, 24u, 28u)) & vec4(15u);
    return scaled(first, last, float_at(planes.y, octet / 8), float_at(planes.z, octet / 8));
}

fn affine8(planes: vec3<u32>, octet: u32) -> mat2x4<f32> {
    let at = planes.x / 4 + 2 * octet;
    let scale = float_at(planes.y, octet / 8);
    return scaled(bytes_of(data[at]), bytes_of(data[at + 1]), scale, float_at(planes.z, octet / 8));
}

// One product among those of a dispatch.
struct Job {
    planes: vec3<u32>,
    rows: u32,
    // A table of the operand's rows to use, or NONE for those from `first` on.
    list: u32,
    first: u32,
    inputs: u32,
    output: u32,
    stride: u32,
}

fn job_at(jobs: u32, index: u32) -> Job {
    let at = jobs + 9 * index;
    let planes = vec3(tables[at], tables[at + 1], tables[at + 2]);
    return Job(planes, tables[at + 3], tables[at + 4], tables[at + 5], tables[at + 6], tables[at + 7], tables[at + 8]);
}

fn input_row(job: Job, input: u32) -> u32 {
    if job.list == NONE {
        return job.first + input;
    }
    return tables[job.list + input];
}
