// Comes before every kernel. Offsets into `scratch` and `vectors` count floats.

@group(0) @binding(0) var<storage, read_write> scratch: array<f32>;
@group(0) @binding(1) var<storage, read> vectors: array<f32>;
@group(0) @binding(2) var<storage, read> tables: array<u32>;
// A slab of weights, or a layer's KV cache.
@group(1) @binding(0) var<storage, read_write> data: array<u32>;

var<immediate> p: Parameters;

const NONE = 0xffffffffu;
const THREADS = 64u;

var<workgroup> terms: array<f32, THREADS>;

// The sum of every thread's term, in a fixed order. A kernel may call it once.
fn workgroup_sum(thread: u32, term: f32) -> f32 {
    terms[thread] = term;
    workgroupBarrier();
    var sum = 0.0;
    for (var at = 0u; at < THREADS; at++) {
        sum += terms[at];
    }
    return sum;
}

fn load4(at: u32) -> vec4<f32> {
    return vec4(scratch[at], scratch[at + 1], scratch[at + 2], scratch[at + 3]);
}

fn sigmoid(x: f32) -> f32 {
    return 1 / (1 + exp(min(-x, 80.0)));
}
