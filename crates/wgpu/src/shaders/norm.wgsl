// A workgroup sets one row: result = (result + share * N(source; weights)) * scale.

struct Parameters {
    source: u32,
    // A table of the source row for each result row, or NONE.
    picks: u32,
    // NONE takes the source as it is.
    weights: u32,
    result: u32,
    keep: u32,
    share: f32,
    // A logit for each row, whose sigmoid scales the share, or NONE.
    gates: u32,
    // A vector of one value, or NONE.
    scale: u32,
    width: u32,
    epsilon: f32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var row = group.x;
    if p.picks != NONE {
        row = tables[p.picks + row];
    }
    let source = p.source + row * p.width;
    let result = p.result + group.x * p.width;

    var squares = 0.0;
    for (var at = thread; at < p.width; at += THREADS) {
        squares += scratch[source + at] * scratch[source + at];
    }
    let inverse = inverseSqrt(workgroup_sum(thread, squares) / f32(p.width) + p.epsilon);

    var share = p.share;
    if p.gates != NONE {
        share *= sigmoid(scratch[p.gates + row]);
    }
    for (var at = thread; at < p.width; at += THREADS) {
        var value = share * scratch[source + at];
        if p.weights != NONE {
            value *= inverse * vectors[p.weights + at];
        }
        if p.keep != 0 {
            value += scratch[result + at];
        }
        if p.scale != NONE {
            value *= vectors[p.scale];
        }
        scratch[result + at] = value;
    }
}
