// A thread takes one chunk of one row. Its loads share no line with its neighbours', so small
// workgroups spread them over more cores.

@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.chunks {
        return;
    }
    var peak = FLOOR;
    var finite = true;
    for (var at = 0u; at < CHUNK; at++) {
        let logit = logit_at(id.y, id.x * CHUNK + at);
        peak = max(peak, logit);
        finite &= (bitcast<u32>(logit) & 0x7fffffffu) < 0x7f800000u;
    }
    var weight = 0.0;
    for (var at = 0u; at < CHUNK; at++) {
        weight += exp(max(logit_at(id.y, id.x * CHUNK + at) - peak, -80.0));
    }
    let output = p.summaries + 2 * id.y * p.chunks + id.x;
    scratch[output] = peak;
    scratch[output + p.chunks] = select(-1.0, weight, finite);
}
