// A thread takes one channel through a run of rows, in place. The state keeps its last inputs.

var<immediate> p: ConvParams;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= CHANNELS {
        return;
    }
    let history = 4 * p.state + KEY_SIZE * VALUE_WIDTH + id.x;
    var window = array<f32, TAPS>();
    for (var tap = 1u; tap < TAPS && p.fresh == 0; tap++) {
        window[tap] = bitcast<f32>(data[history + (tap - 1) * CHANNELS]);
    }
    for (var row = 0u; row < p.rows; row++) {
        let at = p.qkv + row * CHANNELS + id.x;
        for (var tap = 1u; tap < TAPS; tap++) {
            window[tap - 1] = window[tap];
        }
        window[TAPS - 1] = scratch[at];
        var sum = 0.0;
        for (var tap = 0u; tap < TAPS; tap++) {
            sum += window[tap] * vectors[p.weights + tap * CHANNELS + id.x];
        }
        scratch[at] = sum * sigmoid(sum);
    }
    for (var tap = 1u; tap < TAPS && p.commits != 0; tap++) {
        data[history + (tap - 1) * CHANNELS] = bitcast<u32>(window[tap]);
    }
}
