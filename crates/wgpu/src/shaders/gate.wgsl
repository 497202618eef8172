// hidden = x * sigmoid(linear * x + cubic * x^3) * (up + shift), where x is the gate.

struct Parameters {
    gates: u32,
    ups: u32,
    // Two where gates and up values alternate.
    stride: u32,
    hidden: u32,
    width: u32,
    linear_term: f32,
    cubic_term: f32,
    shift: f32,
    limit: f32,
}

// Unlike `min`, this keeps a NaN, which is how the engine learns of damaged weights.
fn cut(x: f32) -> f32 {
    return select(x, p.limit, x > p.limit);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.width {
        let at = id.y * p.width + id.x;
        let x = cut(scratch[p.gates + at * p.stride]);
        let up = -cut(-cut(scratch[p.ups + at * p.stride]));
        scratch[p.hidden + at] = x * sigmoid(x * (p.linear_term + p.cubic_term * x * x)) * (up + p.shift);
    }
}
