// A workgroup joins the spans of one query head of one row.

struct Parameters {
    partials: u32,
    // A table that ends with the number of spans.
    place: u32,
    queries: u32,
    // A score for each head that joins its softmax, or NONE.
    sinks: u32,
    output: u32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = p.partials + group.x * tables[p.place + 2] * PARTIAL_FLOATS;
    let end = first + tables[p.place + 2] * PARTIAL_FLOATS;
    var sink = -1e30;
    if p.sinks != NONE {
        sink = vectors[p.sinks + group.x % QUERY_HEADS];
    }
    var top = sink;
    for (var partial = first; partial < end; partial += PARTIAL_FLOATS) {
        top = max(top, scratch[partial + SIZE]);
    }
    for (var lane = thread; lane < SIZE; lane += THREADS) {
        var sum = 0.0;
        var total = exp(max(sink - top, -80.0));
        for (var partial = first; partial < end; partial += PARTIAL_FLOATS) {
            let share = exp(scratch[partial + SIZE] - top);
            sum += share * scratch[partial + lane];
            total += share * scratch[partial + SIZE + 1];
        }
        if QUERY_STRIDE > SIZE {
            sum *= sigmoid(scratch[p.queries + group.x * QUERY_STRIDE + SIZE + lane]);
        }
        scratch[p.output + group.x * SIZE + lane] = sum / total;
    }
}
