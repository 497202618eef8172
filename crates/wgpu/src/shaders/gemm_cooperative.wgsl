// A workgroup multiplies 8 by 4 cooperative matrices of rows by inputs, through tiles of f16 in
// shared memory. Each of its eight subgroups keeps 2 by 2 of them. For a tile, a thread loads SHARE octets
// of one row, and four values each of SHARE inputs.

var<immediate> p: MatmulParams;

const ROWS = 8 * SIDE;
const INPUTS = 4 * SIDE;
// The columns of a tile, which are one run, and the distance between its lines, which spreads them over the banks.
const STEP = SIDES * SIDE;
const STRIDE = STEP + 8;
// Inputs are divided by this, because trained models have activations beyond the range of f16.
const HEADROOM = 16.0;

// The tile has the rows, and then the inputs. NVIDIA's driver does not align it for cooperative loads,
// so everything in shared memory must be a multiple of 16 bytes.
const TILE_VALUES = (ROWS + INPUTS) * STRIDE;

// One matrix for each subgroup, on its way out.
var<workgroup> outputs: array<f32, 8 * SIDE * SIDE>;
// The job's rows and inputs. The compiler must see that all threads have the same.
var<workgroup> sizes: vec4<u32>;

fn put(line: u32, column: u32, values: vec4<f32>) {
    put_halves(line * STRIDE + column, vec4<f16>(values));
}

fn cell(line: u32, column: u32) -> u32 {
    return (line * STRIDE + column) / CELL;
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
    let line = thread * SHARE / 4;
    let row = min(first.x + line, job.weights.rows - 1);
    var inputs: array<u32, SHARE>;
    @unroll for (var turn = 0u; turn < SHARE; turn++) {
        inputs[turn] = operand_at(operand_row(job, first.y + (turn * THREADS + thread) / 8)) + thread % 8 * 4;
    }
    for (var start = 0u; start < p.operand.columns; start += STEP) {
        var loaded: array<vec4<f32>, SHARE>;
        @unroll for (var turn = 0u; turn < SHARE; turn++) {
            loaded[turn] = load4(inputs[turn] + start);
        }
        @unroll for (var turn = 0u; turn < SHARE; turn++) {
            let part = thread % (4 / SHARE) * SHARE + turn;
            let weights = weights_of(octet_in_run(job.weights, row, start / STEP, part));
            put(line, 8 * part, weights[0]);
            put(line, 8 * part + 4, weights[1]);
        }
        @unroll for (var turn = 0u; turn < SHARE; turn++) {
            put(ROWS + (turn * THREADS + thread) / 8, thread % 8 * 4, -cut(-cut(loaded[turn] / HEADROOM, 65504), 65504));
        }
        workgroupBarrier();
        @unroll for (var at = 0u; at < SIDES; at++) {
            let top = coopLoadT<Left>(&tile[cell(own.x, at * SIDE)], STRIDE / CELL);
            let bottom = coopLoadT<Left>(&tile[cell(own.x + SIDE, at * SIDE)], STRIDE / CELL);
            let left = coopLoad<Right>(&tile[cell(ROWS + own.y, at * SIDE)], STRIDE / CELL);
            let right = coopLoad<Right>(&tile[cell(ROWS + own.y + SIDE, at * SIDE)], STRIDE / CELL);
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
