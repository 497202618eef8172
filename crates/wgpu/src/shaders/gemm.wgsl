// A workgroup multiplies 64 rows by 32 inputs, through tiles of 32 columns in shared memory.
// A thread keeps four rows by eight inputs.

var<immediate> p: MatmulParams;

// By quad of columns, then by row or input.
var<workgroup> weight_tile: array<array<vec4<f32>, 64>, 8>;
var<workgroup> input_tile: array<array<vec4<f32>, 32>, 8>;

fn four_inputs(quad: u32, first: u32) -> mat4x4<f32> {
    let inputs = &input_tile[quad];
    return mat4x4((*inputs)[first], (*inputs)[first + 1], (*inputs)[first + 2], (*inputs)[first + 3]);
}

// Column `c` of the sums is input `input + c`, and its lanes are rows 16 apart.
fn write(job: Job, row: u32, input: u32, sums: mat4x4<f32>) {
    for (var at = 0u; at < 16; at++) {
        write_output(job, input + at / 4, row + at % 4 * 16, sums[at / 4][at % 4]);
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = job_at(p.jobs, group.z, p.operand.columns);
    let first_row = 64 * group.x;
    let first_input = 32 * group.y;
    if first_row >= job.weights.rows || first_input >= job.inputs {
        return;
    }
    let octets = p.operand.columns / 8;
    let loaded_row = min(first_row + thread, job.weights.rows - 1);
    let loaded_input = operand_at(operand_row(job, first_input + thread % 32));
    let row = thread % 16;
    let input = thread / 16 * 8;

    var first_sums = mat4x4<f32>();
    var last_sums = mat4x4<f32>();
    for (var start = 0u; start < octets; start += 4) {
        let quads = 2 * min(4, octets - start);
        @unroll for (var turn = 0u; turn < 4; turn++) {
            let octet = min(start + turn, octets - 1);
            let weights = decode(job.weights, loaded_row, octet);
            weight_tile[2 * turn][thread] = weights[0];
            weight_tile[2 * turn + 1][thread] = weights[1];
            input_tile[2 * turn + thread / 32][thread % 32] = load4(loaded_input + 8 * octet + thread / 32 * 4);
        }
        workgroupBarrier();
        if first_input + input < job.inputs {
            for (var quad = 0u; quad < quads; quad++) {
                let rows = &weight_tile[quad];
                let weights = transpose(mat4x4((*rows)[row], (*rows)[row + 16], (*rows)[row + 32], (*rows)[row + 48]));
                first_sums += weights * four_inputs(quad, input);
                last_sums += weights * four_inputs(quad, input + 4);
            }
        }
        workgroupBarrier();
    }
    write(job, first_row + row, first_input + input, first_sums);
    write(job, first_row + row, first_input + input + 4, last_sums);
}
