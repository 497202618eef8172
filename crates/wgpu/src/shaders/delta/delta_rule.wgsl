// A thread takes one value lane of one head through a run of rows.

var<immediate> p: DeltaRuleParams;

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    // A GPU's logarithm is poor near one.
    return max(x, 0.0) + select(log(1 + small), small * (1 - small * (0.5 - small / 3)), small < 0.02);
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= VALUE_WIDTH {
        return;
    }
    let head = id.x / VALUE_SIZE;
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, ALTERNATING);
    var column = array<f32, KEY_SIZE>();
    for (var lane = 0u; lane < KEY_SIZE && p.fresh == 0; lane++) {
        column[lane] = bitcast<f32>(data[4 * p.state + lane * VALUE_WIDTH + id.x]);
    }
    for (var row = 0u; row < p.rows; row++) {
        let query = p.qkv + row * CHANNELS + key_head * KEY_SIZE;
        let key = query + KEY_WIDTH;
        let value = scratch[p.qkv + row * CHANNELS + 2 * KEY_WIDTH + id.x];
        let rate = softplus(scratch[p.decays + row * VALUE_HEADS + head] + vectors[p.decay_biases + head]);
        let decay = exp(vectors[p.decay_rates + head] * rate);

        var held = 0.0;
        var squares = vec2(LENGTH_EPSILON);
        for (var lane = 0u; lane < KEY_SIZE; lane++) {
            let pair = vec2(scratch[query + lane], scratch[key + lane]);
            squares += pair * pair;
            held += column[lane] * pair.y;
        }
        let scales = inverseSqrt(squares * vec2(f32(KEY_SIZE), 1));
        let beta = sigmoid(scratch[p.betas + row * VALUE_HEADS + head]);
        let change = beta * (value - decay * held * scales.y) * scales.y;
        var output = 0.0;
        for (var lane = 0u; lane < KEY_SIZE; lane++) {
            column[lane] = column[lane] * decay + scratch[key + lane] * change;
            output += column[lane] * scratch[query + lane];
        }
        scratch[p.output + row * VALUE_WIDTH + id.x] = output * scales.x;
    }
    for (var lane = 0u; lane < KEY_SIZE && p.commits != 0; lane++) {
        data[4 * p.state + lane * VALUE_WIDTH + id.x] = bitcast<u32>(column[lane]);
    }
}
