// A workgroup starts one row of the stream.

struct Parameters {
    // Its list has the row of the stream and the row of the slab, for each workgroup.
    job: u32,
    width: u32,
    scale: f32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = job_at(p.job, 0, p.width);
    let row = job.output + tables[job.list + 2 * group.x] * p.width;
    for (var octet = thread; octet < p.width / 8; octet += THREADS) {
        let values = decode(job.weights, tables[job.list + 2 * group.x + 1], octet) * p.scale;
        store4(row + 8 * octet, values[0]);
        store4(row + 8 * octet + 4, values[1]);
    }
}
