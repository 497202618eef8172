// hidden = x * sigmoid(linear * x + cubic * x^3) * up, where x is the gate.

struct Parameters {
    gates: u32,
    ups: u32,
    hidden: u32,
    width: u32,
    linear_term: f32,
    cubic_term: f32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.width {
        let at = id.y * p.width + id.x;
        let x = scratch[p.gates + at];
        let exponent = min(-x * (p.linear_term + p.cubic_term * x * x), 80.0);
        scratch[p.hidden + at] = x / (1 + exp(exponent)) * scratch[p.ups + at];
    }
}
