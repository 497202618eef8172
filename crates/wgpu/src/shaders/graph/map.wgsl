// A thread sums the terms of one lane.

var<immediate> p: MapParams;

const SIGMOID = 1u;
const SILU = 2u;
const GELU = 3u;
const SIGMOID_OF_ROOT = 4u;
const EXACT_GELU = 5u;

// Within 1e-7 (Abramowitz and Stegun, 7.1.26).
fn normal_cdf(x: f32) -> f32 {
    let t = 1 / (1 + 0.2316419 * abs(x));
    let series = (((0.5307027 * t - 0.726576) * t + 0.7107069) * t - 0.14224837) * t + 0.1274148;
    let tail = series * t * exp(max(-0.5 * x * x, -60.0));
    return select(1 - tail, tail, x < 0);
}

fn apply(x: f32) -> f32 {
    switch p.kind {
        case SIGMOID: { return sigmoid(x); }
        case SILU: { return x * sigmoid(x); }
        case GELU: { return x * sigmoid(1.595769 * x * (1 + 0.044715 * x * x)); }
        case SIGMOID_OF_ROOT: { return sigmoid(sign(x) * sqrt(max(abs(x), 1e-6))); }
        case EXACT_GELU: { return x * normal_cdf(x); }
        default: { return x; }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let group = id.x / p.lanes;
    let lane = id.x % p.lanes;
    if group >= p.groups {
        return;
    }
    var sum = 0.0;
    for (var term = 0u; term < p.terms; term++) {
        var product = apply(p.scale * term_of(p.first, id.y, group, lane, term));
        if p.second.start != NONE {
            product *= term_of(p.second, id.y, group, lane, term);
        }
        sum += product;
    }
    sum *= p.gain;
    if p.addend.start != NONE {
        sum += value_of(p.addend, id.y, group, lane);
    }
    scratch[place_of(p.output, id.y, group, lane)] = sum;
}
