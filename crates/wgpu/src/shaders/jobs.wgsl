// One product among those of a dispatch.
struct Job {
    weights: Matrix,
    // The byte offset of the values to add to the outputs, or NONE, and their type.
    bias: u32,
    bias_float: u32,
    // A table of the operand's rows to use, or NONE for those from `first` on.
    list: u32,
    first: u32,
    inputs: u32,
    output: u32,
    stride: u32,
}

struct Parameters {
    jobs: u32,
    operand: u32,
    columns: u32,
}

fn job_at(index: u32) -> Job {
    let at = p.jobs + 11 * index;
    let weights = Matrix(tables[at], tables[at + 1], tables[at + 2], tables[at + 3], p.columns / 8);
    return Job(weights, tables[at + 4], tables[at + 5], tables[at + 6], tables[at + 7], tables[at + 8], tables[at + 9], tables[at + 10]);
}

// Where an input begins in the scratch buffer.
fn input_at(job: Job, input: u32) -> u32 {
    if job.list == NONE {
        return p.operand + (job.first + input) * p.columns;
    }
    return p.operand + tables[job.list + input] * p.columns;
}

fn write_output(job: Job, input: u32, row: u32, sum: f32) {
    var output = sum;
    if job.bias != NONE {
        output += float_at(job.bias_float, job.bias, row);
    }
    scratch[job.output + input * job.stride + row] = output;
}
