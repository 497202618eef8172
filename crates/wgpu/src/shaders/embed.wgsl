// A workgroup starts one row of the residual.

var<immediate> p: EmbedParams;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = job_at(p.jobs, group.x, p.hidden_size);
    for (var octet = thread; octet < p.hidden_size / 8; octet += THREADS) {
        let values = decode(job.weights, job.first, octet) * (p.scale * job.scale);
        store4(job.output + 8 * octet, values[0]);
        store4(job.output + 8 * octet + 4, values[1]);
    }
}
