// The rows that a matrix multiplies, normed or gated as they are read.

struct Parameters {
    start: u32,
    columns: u32,
    // The weights of a norm, or NONE.
    norm: u32,
    epsilon: f32,
    // From a gate to its up value: 1 if they alternate, and 0 if there are no gates.
    up: u32,
    linear_term: f32,
    cubic_term: f32,
    shift: f32,
    limit: f32,
    // A product's table of jobs, or where the rows are expanded to.
    last: u32,
}

// Of the values that this thread has read.
var<private> squares = 0.0;

fn operand_at(row: u32) -> u32 {
    return p.start + row * p.columns * select(2u, 1u, p.up == 0);
}

fn gated(gates: vec4<f32>, ups: vec4<f32>) -> vec4<f32> {
    let x = cut(gates, p.limit);
    let logits = x * (p.linear_term + p.cubic_term * x * x);
    return x / (1 + exp(min(-logits, vec4(80.0)))) * (p.shift - cut(-cut(ups, p.limit), p.limit));
}

// Four values of a row, without a norm's own scale.
fn operand_quad(row: u32, column: u32) -> vec4<f32> {
    if p.up == 1 {
        let pairs = mat2x4(load4(row + 2 * column), load4(row + 2 * column + 4));
        return gated(vec4(pairs[0].xz, pairs[1].xz), vec4(pairs[0].yw, pairs[1].yw));
    }
    let values = load4(row + column);
    if p.up != 0 {
        return gated(values, load4(row + column + p.up));
    }
    if p.norm == NONE {
        return values;
    }
    squares += dot(values, values);
    return values * vector4(p.norm + column);
}

// That scale, once the workgroup has read the whole row.
fn operand_scale(thread: u32) -> f32 {
    if p.norm == NONE {
        return 1;
    }
    return inverse_rms(thread, squares, p.columns, p.epsilon);
}
