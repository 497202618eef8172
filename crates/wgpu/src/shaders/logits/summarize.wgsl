// A thread takes one chunk of one row. Its loads share no line with its neighbours', so small
// workgroups spread them over more cores.

@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.chunks {
        return;
    }
    var peak = FLOOR;
    var finite = true;
    for (var first = id.x * CHUNK; first < (id.x + 1) * CHUNK; first += 16) {
        @unroll for (var at = 0u; at < 16; at++) {
            let logit = logit_at(id.y, first + at);
            peak = max(peak, logit);
            finite &= (bitcast<u32>(logit) & 0x7fffffffu) < 0x7f800000u;
        }
    }
    var weight = 0.0;
    for (var first = id.x * CHUNK; first < (id.x + 1) * CHUNK; first += 16) {
        @unroll for (var at = 0u; at < 16; at++) {
            weight += exp(max(logit_at(id.y, first + at) - peak, -80.0));
        }
    }
    let output = p.summaries + 2 * id.y * p.chunks + id.x;
    scratch[output] = peak;
    scratch[output + p.chunks] = select(-1.0, weight, finite);
}
