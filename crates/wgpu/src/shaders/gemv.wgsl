// A workgroup multiplies some rows by INPUTS inputs, which it first norms or gates into shared memory,
// PASS octets at a time. Each team takes ROWS rows in a round. Its threads take turns along them, a run
// of RUN octets each, and load for TURNS of those at once.
//
// None of those numbers changes the order of a sum.

var<immediate> p: MatmulParams;

// By the place in a run, and then by run, so that a team's loads meet no bank twice.
var<workgroup> staged: array<array<array<vec4<f32>, PASS / RUN + 1>, 2 * RUN>, INPUTS>;
// The sum of each octet, which multiplies the bias of its weights.
var<workgroup> totals: array<array<array<f32, PASS / RUN + 1>, RUN>, INPUTS>;

// A thread has the same octets of a row however that is cut into passes. It loads LOADS at once, by
// octet and then by input.
fn stage(thread: u32, inputs: vec4<u32>, start: u32, count: u32) {
    for (var first = (thread - start) % THREADS; first < count; first += LOADS / INPUTS * THREADS) {
        var loaded: array<mat2x4<f32>, 2 * LOADS>;
        @unroll for (var at = 0u; at < LOADS; at++) {
            let column = 8 * (start + min(first + at / INPUTS * THREADS, count - 1));
            loaded[2 * at] = load_operand(inputs[at % INPUTS], column);
            loaded[2 * at + 1] = load_operand(inputs[at % INPUTS], column + 4);
        }
        @unroll for (var at = 0u; at < LOADS; at++) {
            const input = at % INPUTS;
            let octet = first + at / INPUTS * THREADS;
            if octet < count {
                let values = mat2x4(operand_quad(loaded[2 * at], input), operand_quad(loaded[2 * at + 1], input));
                staged[input][octet % RUN * 2][octet / RUN] = values[0];
                staged[input][octet % RUN * 2 + 1][octet / RUN] = values[1];
                totals[input][octet % RUN][octet / RUN] = dot(values[0] + values[1], vec4(1.0));
            }
        }
    }
}

fn add_products(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, sum))));
}

// What one of the staged runs adds, by input and then by row.
fn run_sums(weights: Matrix, row: u32, start: u32, run: u32) -> mat4x4<f32> {
    var sums = mat4x4<f32>();
    @unroll for (var part = 0u; part < RUN; part++) {
        @unroll for (var own = 0u; own < ROWS; own++) {
            let octet = octet_in_run(weights, min(row + own, weights.rows - 1), start / RUN + run, part);
            @unroll for (var input = 0u; input < INPUTS; input++) {
                let values = mat2x4(staged[input][2 * part][run], staged[input][2 * part + 1][run]);
                let sum = add_products(octet.codes[0], values[0], dot(octet.codes[1], values[1]));
                sums[input][own] = fma(octet.scale, sum, fma(octet.bias, totals[input][part][run], sums[input][own]));
            }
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
    let first_input = group.y * INPUTS;
    if first_input >= job.inputs {
        return;
    }
    var inputs = vec4(0u);
    @unroll for (var input = 0u; input < INPUTS; input++) {
        inputs[input] = operand_at(operand_row(job, first_input + input));
    }
    var scales = vec4(1.0);
    for (var round = group.x; round * round_rows < job.weights.rows; round += groups.x) {
        let row = round * round_rows + thread / team * ROWS;
        var sums = mat4x4<f32>();
        for (var start = 0u; start < octets; start += PASS) {
            let runs = min(PASS, octets - start) / RUN;
            if round == group.x || octets > PASS {
                workgroupBarrier();
                stage(thread, inputs, start, RUN * runs);
                workgroupBarrier();
            }
            for (var first = thread % team; first < runs; first += TURNS * team) {
                @unroll for (var turn = 0u; turn < TURNS; turn++) {
                    let run = first + turn * team;
                    let terms = run_sums(job.weights, row, start, min(run, runs - 1));
                    @unroll for (var input = 0u; input < INPUTS; input++) {
                        sums[input] += select(vec4(0.0), terms[input], run < runs);
                    }
                }
            }
        }
        if round == group.x {
            scales = operand_scales(thread);
        }
        @unroll for (var input = 0u; input < INPUTS; input++) {
            let outputs = team_sums(thread, team, sums[input]) * scales[input];
            if thread % team == 0 {
                @unroll for (var own = 0u; own < ROWS; own++) {
                    write_output(job, first_input + input, row + own, outputs[own]);
                }
            }
        }
    }
}
