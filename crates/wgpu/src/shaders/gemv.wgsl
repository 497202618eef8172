// A workgroup multiplies some rows by one input, which it first norms or gates into shared memory.
// Each team takes ROWS rows in a round. Its threads take turns along them, a run of RUN octets each,
// and load for TURNS of those at once.
//
// Adjacent workgroups have the same rows and different inputs, so all but one find the weights in the cache.

var<immediate> p: MatmulParams;

// The octets in shared memory at a time.
const PASS = 512u;

// By the place in a run, and then by run, so that a team's loads meet no bank twice.
var<workgroup> staged: array<array<vec4<f32>, PASS / RUN + 1>, 2 * RUN>;
// The sum of each octet, which multiplies the bias of its weights.
var<workgroup> totals: array<array<f32, PASS / RUN + 1>, RUN>;

fn stage(thread: u32, input: u32, start: u32, count: u32) {
    for (var first = thread; first < count; first += 2 * THREADS) {
        var loaded: array<mat2x4<f32>, 4>;
        @unroll for (var at = 0u; at < 4; at++) {
            let octet = min(first + at / 2 * THREADS, count - 1);
            loaded[at] = load_operand(input, 8 * (start + octet) + at % 2 * 4);
        }
        @unroll for (var turn = 0u; turn < 2; turn++) {
            let octet = first + turn * THREADS;
            if octet < count {
                let values = mat2x4(operand_quad(loaded[2 * turn]), operand_quad(loaded[2 * turn + 1]));
                staged[octet % RUN * 2][octet / RUN] = values[0];
                staged[octet % RUN * 2 + 1][octet / RUN] = values[1];
                totals[octet % RUN][octet / RUN] = dot(values[0] + values[1], vec4(1.0));
            }
        }
    }
}

fn add_products(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, sum))));
}

// What one of the staged runs adds to each row.
fn run_sums(weights: Matrix, row: u32, start: u32, run: u32) -> vec4<f32> {
    var sums = vec4(0.0);
    @unroll for (var part = 0u; part < RUN; part++) {
        let values = mat2x4(staged[2 * part][run], staged[2 * part + 1][run]);
        let total = totals[part][run];
        @unroll for (var own = 0u; own < ROWS; own++) {
            let octet = octet_in_run(weights, min(row + own, weights.rows - 1), start / RUN + run, part);
            let sum = add_products(octet.codes[0], values[0], dot(octet.codes[1], values[1]));
            sums[own] = fma(octet.scale, sum, fma(octet.bias, total, sums[own]));
        }
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let job = job_at(p.jobs, group.z, p.operand.columns);
    let octets = p.operand.columns / 8;
    let team = select(TEAM, SMALL_TEAM, p.operand.columns <= SHORT_ROW);
    let round_rows = THREADS / team * ROWS;
    if group.x >= job.inputs {
        return;
    }
    let input = operand_at(operand_row(job, group.x));
    var scale = 1.0;
    for (var round = group.y; round * round_rows < job.weights.rows; round += groups.y) {
        let row = round * round_rows + thread / team * ROWS;
        var sums = vec4(0.0);
        for (var start = 0u; start < octets; start += PASS) {
            let runs = min(PASS, octets - start) / RUN;
            if round == group.y || octets > PASS {
                workgroupBarrier();
                stage(thread, input, start, RUN * runs);
                workgroupBarrier();
            }
            for (var first = thread % team; first < runs; first += TURNS * team) {
                @unroll for (var turn = 0u; turn < TURNS; turn++) {
                    let run = first + turn * team;
                    sums += select(vec4(0.0), run_sums(job.weights, row, start, min(run, runs - 1)), run < runs);
                }
            }
        }
        if round == group.y {
            scale = operand_scale(thread);
        }
        sums = team_sums(thread, team, sums) * scale;
        if thread % team == 0 {
            @unroll for (var own = 0u; own < ROWS; own++) {
                write_output(job, group.x, row + own, sums[own]);
            }
        }
    }
}
