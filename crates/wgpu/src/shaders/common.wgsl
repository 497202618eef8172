// Comes before every kernel. Offsets into `scratch` and `vectors` count floats.

@group(0) @binding(0) var<storage, read_write> scratch: array<f32>;
@group(0) @binding(1) var<storage, read> vectors: array<f32>;
@group(0) @binding(2) var<storage, read> tables: array<u32>;
// The same buffers again, because a driver does not join four loads into one. A compiler takes them
// for other memory, so no kernel may read through one binding what it has written through the other.
@group(0) @binding(3) var<storage, read_write> scratch_quads: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> vector_quads: array<vec4<f32>>;

const NONE = 0xffffffffu;

var<workgroup> team_totals: array<vec4<f32>, THREADS / TEAM>;

// The sums of every thread's terms, in a fixed order. A barrier must part two calls.
fn workgroup_sums(thread: u32, terms: vec4<f32>) -> vec4<f32> {
    let own = team_sums(thread, TEAM, terms);
    if thread % TEAM == 0 {
        team_totals[thread / TEAM] = own;
    }
    workgroupBarrier();
    var sums = vec4(0.0);
    for (var team = 0u; team < THREADS / TEAM; team++) {
        sums += team_totals[team];
    }
    return sums;
}

// What RMS norms scale four rows by, given each thread's sums of squares.
fn inverse_rms4(thread: u32, squares: vec4<f32>, count: u32, epsilon: f32) -> vec4<f32> {
    return inverseSqrt(workgroup_sums(thread, squares) / f32(count) + epsilon);
}

fn inverse_rms(thread: u32, squares: f32, count: u32, epsilon: f32) -> f32 {
    return inverse_rms4(thread, vec4(squares, 0, 0, 0), count, epsilon).x;
}

// Unlike `min`, this keeps a NaN, which is how the engine learns of damaged weights.
fn cut(x: vec4<f32>, limit: f32) -> vec4<f32> {
    return select(x, vec4(limit), x > vec4(limit));
}

// These three take a multiple of four.
fn store4(at: u32, values: vec4<f32>) {
    scratch_quads[at / 4] = values;
}

fn vector4(at: u32) -> vec4<f32> {
    return vector_quads[at / 4];
}

fn load4(at: u32) -> vec4<f32> {
    return scratch_quads[at / 4];
}

fn sigmoid(x: f32) -> f32 {
    return 1 / (1 + exp(min(-x, 80.0)));
}
