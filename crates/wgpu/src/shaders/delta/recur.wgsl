// A thread takes one value lane of one memory through a run of rows.

struct Parameters {
    mixed: u32,
    decays: u32,
    strengths: u32,
    decay_rates: u32,
    decay_biases: u32,
    output: u32,
    rows: u32,
    // Whether the sequence begins here, so that the state is stale.
    fresh: u32,
}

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
    var memory = array<f32, KEY_SIZE>();
    for (var lane = 0u; lane < KEY_SIZE && p.fresh == 0; lane++) {
        memory[lane] = bitcast<f32>(data[lane * VALUE_WIDTH + id.x]);
    }
    for (var row = 0u; row < p.rows; row++) {
        let query = p.mixed + row * CHANNELS + key_head * KEY_SIZE;
        let key = query + KEY_WIDTH;
        let value = scratch[p.mixed + row * CHANNELS + 2 * KEY_WIDTH + id.x];
        let rate = softplus(scratch[p.decays + row * VALUE_HEADS + head] + vectors[p.decay_biases + head]);
        let decay = exp(vectors[p.decay_rates + head] * rate);

        var held = 0.0;
        var squares = vec2(LENGTH_EPSILON);
        for (var lane = 0u; lane < KEY_SIZE; lane++) {
            let pair = vec2(scratch[query + lane], scratch[key + lane]);
            squares += pair * pair;
            held += memory[lane] * pair.y;
        }
        let scales = inverseSqrt(squares * vec2(f32(KEY_SIZE), 1));
        let strength = sigmoid(scratch[p.strengths + row * VALUE_HEADS + head]);
        let change = strength * (value - decay * held * scales.y) * scales.y;
        var answer = 0.0;
        for (var lane = 0u; lane < KEY_SIZE; lane++) {
            memory[lane] = memory[lane] * decay + scratch[key + lane] * change;
            answer += memory[lane] * scratch[query + lane];
        }
        scratch[p.output + row * VALUE_WIDTH + id.x] = answer * scales.x;
    }
    for (var lane = 0u; lane < KEY_SIZE; lane++) {
        data[lane * VALUE_WIDTH + id.x] = bitcast<u32>(memory[lane]);
    }
}
