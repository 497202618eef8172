// A workgroup takes one chunk of one row. Its rank is the number of those that beat it.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let peaks = p.summaries + 2 * group.y * p.chunks;
    let peak = scratch[peaks + group.x];
    // Those that beat it, the total weight if none does, and those that are not finite.
    var sums = vec4(0.0);
    for (var other = thread; other < p.chunks; other += THREADS) {
        let rival = scratch[peaks + other];
        let weight = scratch[peaks + p.chunks + other];
        let beats = rival > peak || (rival == peak && other < group.x);
        sums += vec4(f32(beats), weight * exp(clamp(rival - peak, -80.0, 0.0)), f32(weight < 0), 0);
    }
    sums = workgroup_sums(thread, sums);
    let rank = u32(sums.x);
    if rank >= LISTED {
        return;
    }
    let output = p.output + group.y * p.stride;
    let listed = output + 1 + rank * (1 + CHUNK);
    if thread == 0 {
        scratch[listed] = f32(group.x);
        if rank == 0 {
            scratch[output] = select(sums.y, -1.0, sums.z > 0);
        }
    }
    for (var at = thread; at < CHUNK; at += THREADS) {
        scratch[listed + 1 + at] = logit_at(group.y, group.x * CHUNK + at);
    }
}
