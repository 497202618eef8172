// A workgroup starts one row of the stream.

struct Parameters {
    codes: u32,
    scales: u32,
    biases: u32,
    rows: u32,
    // A table of the row of the stream and the row of the slab, for each workgroup.
    pairs: u32,
    stream: u32,
    width: u32,
    scale: f32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = p.stream + tables[p.pairs + 2 * group.x] * p.width;
    let slab = Matrix(p.codes, p.scales, p.biases, p.rows, p.width / 8);
    for (var octet = thread; octet < p.width / 8; octet += THREADS) {
        let values = decode(slab, tables[p.pairs + 2 * group.x + 1], octet) * p.scale;
        for (var at = 0u; at < 8; at++) {
            scratch[row + 8 * octet + at] = values[at / 4][at % 4];
        }
    }
}
