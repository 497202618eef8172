// A workgroup multiplies eight rows by one input. Each half of it takes four rows, and its
// threads take turns along them.

const TEAM = THREADS / 2;

var<workgroup> sums: array<vec4<f32>, THREADS>;

fn row_dot(job: Job, row: u32, octet: u32, values: mat2x4<f32>) -> f32 {
    let weights = decode(job.weights, min(row, job.weights.rows - 1), octet);
    return dot(weights[0], values[0]) + dot(weights[1], values[1]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = job_at(group.z);
    if 8 * group.x >= job.weights.rows || group.y >= job.inputs {
        return;
    }
    let input = input_at(job, group.y);
    let row = 8 * group.x + thread / TEAM * 4;
    var sum = vec4(0.0);
    for (var octet = thread % TEAM; octet < p.columns / 8; octet += TEAM) {
        let values = mat2x4(load4(input + 8 * octet), load4(input + 8 * octet + 4));
        sum += vec4(
            row_dot(job, row, octet, values),
            row_dot(job, row + 1, octet, values),
            row_dot(job, row + 2, octet, values),
            row_dot(job, row + 3, octet, values),
        );
    }
    sums[thread] = sum;
    workgroupBarrier();

    if thread < 8 && 8 * group.x + thread < job.weights.rows {
        var total = 0.0;
        for (var member = 0u; member < TEAM; member++) {
            total += sums[thread / 4 * TEAM + member][thread % 4];
        }
        write_output(job, group.y, 8 * group.x + thread, total);
    }
}
