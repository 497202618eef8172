// The rows that a matrix multiplies, normed or gated as they are read.

// Of the values that this thread has read, for each of up to four inputs.
var<private> squares = vec4(0.0);

fn operand_at(row: u32) -> u32 {
    return p.operand.start + row * p.operand.columns * select(2u, 1u, p.operand.up == 0);
}

fn gated(gates: vec4<f32>, ups: vec4<f32>) -> vec4<f32> {
    let x = cut(gates, p.operand.limit);
    let logits = x * (p.operand.linear_term + p.operand.cubic_term * x * x);
    return x / (1 + exp(min(-logits, vec4(80.0)))) * (p.operand.shift - cut(-cut(ups, p.operand.limit), p.operand.limit));
}

// What four values of a row are made from: themselves and a norm's weights, or gates and up values.
// A branch would hold the loads back.
fn load_operand(row: u32, column: u32) -> mat2x4<f32> {
    let first = row + select(column, 2 * column, p.operand.up == 1);
    let second = load4(first + select(p.operand.up, 4, p.operand.up == 1));
    let weights = vector4(select(p.operand.norm + column, 0, p.operand.norm == NONE));
    return mat2x4(load4(first), select(weights, second, p.operand.norm == NONE));
}

// Those values, without a norm's own scale.
fn operand_quad(loaded: mat2x4<f32>, input: u32) -> vec4<f32> {
    if p.operand.up != 0 {
        let alternate = p.operand.up == 1;
        let gates = select(loaded[0], vec4(loaded[0].xz, loaded[1].xz), alternate);
        return gated(gates, select(loaded[1], vec4(loaded[0].yw, loaded[1].yw), alternate));
    }
    squares[input] += dot(loaded[0], loaded[0]);
    return select(loaded[0] * loaded[1], loaded[0], p.operand.norm == NONE);
}

// Those scales, once the workgroup has read the whole rows.
fn operand_scales(thread: u32) -> vec4<f32> {
    if p.operand.norm == NONE {
        return vec4(1.0);
    }
    return inverse_rms4(thread, squares, p.operand.columns, p.operand.epsilon);
}
