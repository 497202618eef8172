// A workgroup multiplies some rows by one input, which it first norms or gates into shared memory.
// Each team takes ROWS rows, and its threads take turns along them, four octets at a time. Those of
// a QUANTIZED format are adjacent, so that they share their loads.

var<immediate> p: MatmulParams;

// The octets in shared memory at a time.
const PASS = 512u;

// Halves of octets lie apart, so that a team's loads meet no bank twice.
var<workgroup> staged: array<array<vec4<f32>, PASS + 4>, 2>;

fn place_of(octet: u32) -> u32 {
    return select(octet, octet % 4 * (PASS / 4 + 1) + octet / 4, QUANTIZED);
}

fn rows_dot(job: Job, row: u32, start: u32, octet: u32) -> vec4<f32> {
    let values = mat2x4(staged[0][place_of(octet)], staged[1][place_of(octet)]);
    var sums = vec4(0.0);
    for (var at = 0u; at < ROWS; at++) {
        let weights = decode(job.weights, min(row + at, job.weights.rows - 1), start | octet);
        sums[at] = dot(weights[0], values[0]) + dot(weights[1], values[1]);
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = job_at(p.jobs, group.z, p.operand.columns);
    let first_row = group.x * (THREADS / TEAM * ROWS);
    if first_row >= job.weights.rows || group.y >= job.inputs {
        return;
    }
    let input = operand_at(operand_row(job, group.y));
    let row = first_row + thread / TEAM * ROWS;
    var sums = vec4(0.0);
    for (var turn = 0u; turn * PASS < p.operand.columns / 8; turn++) {
        let start = turn * PASS;
        let count = min(PASS, p.operand.columns / 8 - start);
        if start > 0 {
            workgroupBarrier();
        }
        for (var quad = thread; quad < 2 * count; quad += THREADS) {
            staged[quad % 2][place_of(quad / 2)] = operand_quad(input, 8 * start + 4 * quad);
        }
        workgroupBarrier();
        let gap = select(TEAM, 1u, QUANTIZED);
        var at = thread % TEAM;
        for (; select(at + 3 * TEAM, 4 * at, QUANTIZED) < count; at += select(4 * TEAM, TEAM, QUANTIZED)) {
            let octet = select(at, 4 * at, QUANTIZED);
            sums += rows_dot(job, row, start, octet) + rows_dot(job, row, start, octet + gap)
                + rows_dot(job, row, start, octet + 2 * gap) + rows_dot(job, row, start, octet + 3 * gap);
        }
        for (; !QUANTIZED && at < count; at += TEAM) {
            sums += rows_dot(job, row, start, at);
        }
    }
    let totals = team_sums(thread, sums) * operand_scale(thread);
    for (var at = 0u; at < ROWS && thread % TEAM == 0; at++) {
        write_output(job, group.y, row + at, totals[at]);
    }
}
