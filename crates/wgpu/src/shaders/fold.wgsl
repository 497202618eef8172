// Adds staged expert outputs to the sums of their rows, in the order given.

struct Parameters {
    // A table of a row, the offset of its (staged row, share) pairs, their number, and whether the
    // sum has begun.
    rows: u32,
    staged: u32,
    sums: u32,
    width: u32,
    // Where the scratch has the expert and the share of each staged row, or NONE to use the table's.
    choices: u32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.width {
        let entry = p.rows + 4 * id.y;
        let at = p.sums + tables[entry] * p.width + id.x;
        var sum = select(0, scratch[at], tables[entry + 3] != 0);
        for (var term = 0u; term < tables[entry + 2]; term++) {
            let pair = tables[entry + 1] + 2 * term;
            var share = bitcast<f32>(tables[pair + 1]);
            if p.choices != NONE {
                share = scratch[p.choices + 2 * tables[pair] + 1];
            }
            sum = fma(share, scratch[p.staged + tables[pair] * p.width + id.x], sum);
        }
        scratch[at] = sum;
    }
}
