// Adds staged expert outputs to the sums of their rows, in the order given.

struct Parameters {
    // A table of a row, the offset of its (staged row, share) pairs, and their number.
    rows: u32,
    staged: u32,
    sums: u32,
    width: u32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.width {
        let entry = p.rows + 3 * id.y;
        let at = p.sums + tables[entry] * p.width + id.x;
        var sum = scratch[at];
        for (var term = 0u; term < tables[entry + 2]; term++) {
            let pair = tables[entry + 1] + 2 * term;
            sum += bitcast<f32>(tables[pair + 1]) * scratch[p.staged + tables[pair] * p.width + id.x];
        }
        scratch[at] = sum;
    }
}
