// A workgroup multiplies 8 by 4 cooperative matrices of rows by inputs, through tiles of f16 in
// shared memory. Each of its eight subgroups keeps 2 by 2 of them.

var<immediate> p: MatmulParams;

const ROWS = 8 * SIDE;
const INPUTS = 4 * SIDE;
// The columns of a tile, and the distance between its lines, which spreads them over the banks.
const STEP = 32u;
const STRIDE = STEP + 8;
// Inputs are divided by this, because trained models have activations beyond the range of f16.
const HEADROOM = 16.0;

// The rows, and then the inputs. NVIDIA's driver does not align these for cooperative loads, so
// everything in shared memory must be a multiple of 16 bytes.
var<workgroup> tile: array<f16, (ROWS + INPUTS) * STRIDE>;
// One matrix for each subgroup, on its way out.
var<workgroup> outputs: array<f32, 8 * SIDE * SIDE>;
// The job's rows and inputs. The compiler must see that all threads have the same.
var<workgroup> sizes: vec4<u32>;

fn put(line: u32, column: u32, values: vec4<f32>) {
    let halves = vec4<f16>(-cut(-cut(values, 65504), 65504));
    let at = line * STRIDE + column;
    tile[at] = halves.x;
    tile[at + 1] = halves.y;
    tile[at + 2] = halves.z;
    tile[at + 3] = halves.w;
}

// Writes the matrix that a subgroup has stored.
fn write(job: Job, thread: u32, row: u32, input: u32) {
    workgroupBarrier();
    for (var at = thread % TEAM; at < SIDE * SIDE; at += TEAM) {
        write_output(job, input + at / SIDE, row + at % SIDE, outputs[thread / TEAM * SIDE * SIDE + at] * HEADROOM);
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let job = job_at(p.jobs, group.z, p.operand.columns);
    let first = group.xy * vec2(ROWS, INPUTS);
    if thread == 0 {
        sizes = vec4(job.weights.rows, job.inputs, 0, 0);
    }
    if any(first >= workgroupUniformLoad(&sizes).xy) {
        return;
    }
    let own = vec2(thread / TEAM % 4, thread / TEAM / 4) * 2 * SIDE;
    var top_left = Sums();
    var top_right = Sums();
    var bottom_left = Sums();
    var bottom_right = Sums();
    for (var start = 0u; start < p.operand.columns; start += STEP) {
        for (var turn = 0u; turn < ROWS * 4 / THREADS; turn++) {
            let line = (turn * THREADS + thread) / 4;
            let weights = decode(job.weights, min(first.x + line, job.weights.rows - 1), start / 8 + thread % 4);
            put(line, thread % 4 * 8, weights[0]);
            put(line, thread % 4 * 8 + 4, weights[1]);
        }
        for (var turn = 0u; turn < INPUTS * 8 / THREADS; turn++) {
            let line = (turn * THREADS + thread) / 8;
            let input = operand_at(operand_row(job, first.y + line));
            put(ROWS + line, thread % 8 * 4, load4(input + start + thread % 8 * 4) / HEADROOM);
        }
        workgroupBarrier();
        for (var column = 0u; column < STEP; column += SIDE) {
            let top = coopLoadT<Left>(&tile[own.x * STRIDE + column], STRIDE);
            let bottom = coopLoadT<Left>(&tile[(own.x + SIDE) * STRIDE + column], STRIDE);
            let left = coopLoad<Right>(&tile[(ROWS + own.y) * STRIDE + column], STRIDE);
            let right = coopLoad<Right>(&tile[(ROWS + own.y + SIDE) * STRIDE + column], STRIDE);
            top_left = coopMultiplyAdd(top, left, top_left);
            top_right = coopMultiplyAdd(top, right, top_right);
            bottom_left = coopMultiplyAdd(bottom, left, bottom_left);
            bottom_right = coopMultiplyAdd(bottom, right, bottom_right);
        }
        workgroupBarrier();
    }
    let corner = first + own;
    let place = thread / TEAM * SIDE * SIDE;
    coopStore(top_left, &outputs[place], SIDE);
    write(job, thread, corner.x, corner.y);
    coopStore(top_right, &outputs[place], SIDE);
    write(job, thread, corner.x, corner.y + SIDE);
    coopStore(bottom_left, &outputs[place], SIDE);
    write(job, thread, corner.x + SIDE, corner.y);
    coopStore(bottom_right, &outputs[place], SIDE);
    write(job, thread, corner.x + SIDE, corner.y + SIDE);
}
