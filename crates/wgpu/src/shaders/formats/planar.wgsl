// The formats of safetensors files. A run of floats is one octet.

fn floats(m: Matrix, row: u32, octet: u32, part: u32) -> Octet {
    if FLOAT == F32 {
        let at = m.codes / 16 + 2 * (row * m.octets + octet);
        return Octet(mat2x4(bitcast<vec4<f32>>(data_quads[at]), bitcast<vec4<f32>>(data_quads[at + 1])), 1, 0);
    }
    let words = data_quads[m.codes / 16 + row * m.octets + octet];
    let first = vec4(float_pair(FLOAT, words.x), float_pair(FLOAT, words.y));
    return Octet(mat2x4(first, vec4(float_pair(FLOAT, words.z), float_pair(FLOAT, words.w))), 1, 0);
}

fn four_transposed(m: Matrix, row: u32, column: u32) -> vec4<f32> {
    let at = (column + vec4(0u, 1u, 2u, 3u)) * m.rows + row;
    return vec4(float_at(FLOAT, m.codes, at.x), float_at(FLOAT, m.codes, at.y), float_at(FLOAT, m.codes, at.z), float_at(FLOAT, m.codes, at.w));
}

fn transposed(m: Matrix, row: u32, octet: u32, part: u32) -> Octet {
    return Octet(mat2x4(four_transposed(m, row, 8 * octet), four_transposed(m, row, 8 * octet + 4)), 1, 0);
}

// The four codes at the low end of a word.
fn four_codes(word: u32) -> vec4<u32> {
    return (vec4(word) >> (BITS * vec4(0u, 1u, 2u, 3u))) & vec4((1u << BITS) - 1);
}

fn affine(m: Matrix, row: u32, run: u32, part: u32) -> Octet {
    let at = row * (m.octets / RUN) + run;
    // A run fills BITS words.
    let words = eight_bytes_after(part * BITS, m.codes / 4 + at * BITS);
    let scale = float_at(FLOAT, m.scales, at / (GROUP / 32));
    let bias = float_at(FLOAT, m.biases, at / (GROUP / 32));
    if BITS == 4 {
        let pairs = mat4x2(subnormals(words.x, 15), subnormals(words.x >> 4, 15), subnormals(words.x >> 8, 15), subnormals(words.x >> 12, 15));
        return Octet(transpose(pairs), scale * SUBNORMALS, bias);
    }
    // In two steps, because a shift by 32 is not defined.
    let rest = (words.x >> (2 * BITS) >> (2 * BITS)) | (words.y << (32 - 4 * BITS));
    return Octet(mat2x4(vec4<f32>(four_codes(words.x)), vec4<f32>(four_codes(rest))), scale, bias);
}

fn mxfp4(m: Matrix, row: u32, run: u32, part: u32) -> Octet {
    let at = row * (m.octets / RUN) + run;
    let word = data_quads[m.codes / 16 + at][part];
    return mxfp4_values(four_codes(word), four_codes(word >> 16), power_of_two_at(m.scales + at));
}

fn fp8(m: Matrix, row: u32, octet: u32, part: u32) -> Octet {
    let block = row / 128 * ((m.octets + 15) / 16) + octet / 16;
    var scale = 1.0;
    if FLOAT == EXPONENT {
        scale = power_of_two_at(m.scales + block);
    } else if FLOAT != UNSCALED {
        scale = float_at(FLOAT, m.scales, block);
    }
    let at = m.codes / 4 + 2 * (row * m.octets + octet);
    return Octet(mat2x4(fp8_values(bytes_of(data[at])), fp8_values(bytes_of(data[at + 1]))), scale, 0);
}
