// A workgroup multiplies some rows by one input, which it first norms or gates into shared memory.
// Each team takes two rows, and its threads take turns along them.

var<immediate> p: MatmulParams;

// The octets in shared memory at a time.
const PASS = 512u;

// Halves of octets lie apart, so that a team's loads meet no bank twice.
var<workgroup> staged: array<array<vec4<f32>, PASS>, 2>;

fn row_dot(job: Job, row: u32, octet: u32, values: mat2x4<f32>) -> f32 {
    let weights = decode(job.weights, min(row, job.weights.rows - 1), octet);
    return dot(weights[0], values[0]) + dot(weights[1], values[1]);
}

fn rows_dot(job: Job, row: u32, start: u32, octet: u32) -> vec2<f32> {
    let values = mat2x4(staged[0][octet], staged[1][octet]);
    return vec2(row_dot(job, row, start + octet, values), row_dot(job, row + 1, start + octet, values));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = job_at(p.jobs, group.z, p.operand.columns);
    let first_row = group.x * (THREADS / TEAM * 2);
    if first_row >= job.weights.rows || group.y >= job.inputs {
        return;
    }
    let input = operand_at(operand_row(job, group.y));
    let row = first_row + thread / TEAM * 2;
    var sums = vec2(0.0);
    for (var start = 0u; start < p.operand.columns / 8; start += PASS) {
        let count = min(PASS, p.operand.columns / 8 - start);
        if start > 0 {
            workgroupBarrier();
        }
        for (var quad = thread; quad < 2 * count; quad += THREADS) {
            staged[quad % 2][quad / 2] = operand_quad(input, 8 * start + 4 * quad);
        }
        workgroupBarrier();
        // Four turns at once keep enough loads in flight.
        var octet = thread % TEAM;
        for (; octet + 3 * TEAM < count; octet += 4 * TEAM) {
            sums += rows_dot(job, row, start, octet) + rows_dot(job, row, start, octet + TEAM)
                + rows_dot(job, row, start, octet + 2 * TEAM) + rows_dot(job, row, start, octet + 3 * TEAM);
        }
        for (; octet < count; octet += TEAM) {
            sums += rows_dot(job, row, start, octet);
        }
    }
    let totals = team_sums(thread, vec4(sums, 0, 0)) * operand_scale(thread);
    if thread % TEAM == 0 {
        write_output(job, group.y, row, totals.x);
        write_output(job, group.y, row + 1, totals.y);
    }
}
