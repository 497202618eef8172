// A workgroup takes one chunk of one row. Its rank is the number of those that beat it.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let output = p.output + group.y * p.stride;
    let peak = scratch[output + group.x];
    var beaten = 0.0;
    for (var other = thread; other < p.chunks; other += THREADS) {
        let rival = scratch[output + other];
        beaten += f32(rival > peak || (rival == peak && other < group.x));
    }
    let rank = u32(workgroup_sums(thread, vec4(beaten, 0, 0, 0)).x);
    if rank >= LISTED {
        return;
    }
    let listed = output + 2 * p.chunks + rank * (1 + CHUNK);
    if thread == 0 {
        scratch[listed] = f32(group.x);
    }
    for (var at = thread; at < CHUNK; at += THREADS) {
        scratch[listed + 1 + at] = logit_at(group.y, group.x * CHUNK + at);
    }
}
