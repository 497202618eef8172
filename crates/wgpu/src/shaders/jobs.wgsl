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

// The table counts offsets in 16 bytes. It ends with where the scratch has the number of an expert,
// or NONE, and how much further on each number is.
fn job_at(table: u32, index: u32, columns: u32) -> Job {
    let at = table + 13 * index;
    let pieces = vec4(tables[at], tables[at + 1], tables[at + 2], tables[at + 3]);
    var offsets = 16 * pieces;
    if tables[at + 11] != NONE {
        offsets += 16 * tables[at + 12] * u32(scratch[tables[at + 11]]);
    }
    let weights = Matrix(offsets.x, offsets.y, offsets.z, tables[at + 5], columns / 8);
    let bias = select(offsets.w, NONE, pieces.w == NONE);
    return Job(weights, bias, tables[at + 4], tables[at + 6], tables[at + 7], tables[at + 8], tables[at + 9], tables[at + 10]);
}

// The operand's row for an input. Those past the end get the last one's.
fn operand_row(job: Job, input: u32) -> u32 {
    if job.list == NONE {
        return job.first + min(input, job.inputs - 1);
    }
    return tables[job.list + min(input, job.inputs - 1)];
}

fn write_output(job: Job, input: u32, row: u32, sum: f32) {
    if input < job.inputs && row < job.weights.rows {
        var output = sum;
        if job.bias != NONE {
            output += float_at(job.bias_float, job.bias, row);
        }
        scratch[job.output + input * job.stride + row] = output;
    }
}
