// A workgroup sets one row:
// stream = (stream + share * N(sigmoid(gate) * N(first) + N(second); norm)) * scale.

// Any of the branches, norms, gates and the scale may be NONE.
struct Parameters {
    stream: u32,
    width: u32,
    epsilon: f32,
    first: u32,
    first_norm: u32,
    gates: u32,
    second: u32,
    second_norm: u32,
    norm: u32,
    share: f32,
    scale: u32,
}

fn branch(start: u32, at: u32) -> vec4<f32> {
    if start == NONE {
        return vec4(0.0);
    }
    return load4(start + at);
}

fn weights(norm: u32, lane: u32) -> vec4<f32> {
    if norm == NONE {
        return vec4(1.0);
    }
    return vector4(norm + lane);
}

fn inverse(norm: u32, squares: f32) -> f32 {
    return select(inverseSqrt(squares / f32(p.width) + p.epsilon), 1, norm == NONE);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x * p.width;
    // The squares of the sum follow from those of its terms, so one pass does for all three norms.
    var plain = vec4(0.0);
    var weighted = vec4(0.0);
    for (var lane = 4 * thread; lane < p.width; lane += 4 * THREADS) {
        var a = branch(p.first, row + lane);
        var b = branch(p.second, row + lane);
        plain += vec4(dot(a, a), dot(b, b), 0, 0);
        a *= weights(p.first_norm, lane);
        b *= weights(p.second_norm, lane);
        weighted += vec4(dot(a, a), 2 * dot(a, b), dot(b, b), 0);
    }
    plain = workgroup_sums(thread, plain);
    workgroupBarrier();
    weighted = workgroup_sums(thread, weighted);

    var factors = vec2(inverse(p.first_norm, plain.x), inverse(p.second_norm, plain.y));
    if p.gates != NONE {
        factors.x *= sigmoid(scratch[p.gates + group.x]);
    }
    let share = p.share * inverse(p.norm, abs(dot(weighted.xyz, factors.xxy * factors.xyy)));
    var scale = 1.0;
    if p.scale != NONE {
        scale = vectors[p.scale];
    }
    for (var lane = 4 * thread; lane < p.width; lane += 4 * THREADS) {
        let a = branch(p.first, row + lane) * weights(p.first_norm, lane);
        let b = branch(p.second, row + lane) * weights(p.second_norm, lane);
        let added = (a * factors.x + b * factors.y) * weights(p.norm, lane) * share;
        store4(p.stream + row + lane, (load4(p.stream + row + lane) + added) * scale);
    }
}
