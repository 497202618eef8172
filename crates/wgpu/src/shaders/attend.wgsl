// A workgroup takes all the query heads of one KV head and one row over a span of positions,
// with a running softmax. It writes their weighted values, top scores and total weights.

struct Parameters {
    queries: u32,
    partials: u32,
    position: u32,
    window: u32,
    ring: u32,
    span_tiles: u32,
    spans: u32,
    scale: f32,
}

const TILE = THREADS;
const WORDS = SIZE / 2;
const OWN_WORDS = (WORDS + THREADS - 1) / THREADS;
const FLOOR = -1e30;

var<workgroup> scores: array<array<f32, TILE>, GROUP>;
var<workgroup> tops: array<f32, GROUP>;
var<workgroup> fades: array<f32, GROUP>;
var<workgroup> totals: array<f32, GROUP>;

fn key_at(position: u32, kv_head: u32) -> u32 {
    return (position % p.ring * KV_HEADS + kv_head) * SIZE;
}

fn score(queries: u32, key: u32, place: u32) {
    var sums = array<f32, GROUP>();
    for (var word = 0u; word < WORDS; word += 2) {
        let keys = vec4(unpack2x16float(data[key + word]), unpack2x16float(data[key + word + 1]));
        for (var head = 0u; head < GROUP; head++) {
            sums[head] += dot(keys, load4(queries + head * QUERY_STRIDE + 2 * word));
        }
    }
    for (var head = 0u; head < GROUP; head++) {
        scores[head][place] = sums[head] * p.scale;
    }
}

// Turns one head's scores into weights.
fn weigh(head: u32, count: u32) {
    var top = tops[head];
    for (var place = 0u; place < count; place++) {
        top = max(top, scores[head][place]);
    }
    fades[head] = exp(max(tops[head] - top, -80.0));
    var total = totals[head] * fades[head];
    for (var place = 0u; place < count; place++) {
        let weight = exp(scores[head][place] - top);
        scores[head][place] = weight;
        total += weight;
    }
    tops[head] = top;
    totals[head] = total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first_head = group.y * QUERY_HEADS + group.x * GROUP;
    let end = p.position + group.y + 1;
    let start = end - min(end, p.window);
    let first_tile = start / TILE + group.z * p.span_tiles;
    let end_tile = min(first_tile + p.span_tiles, (end - 1) / TILE + 1);

    for (var head = thread; head < GROUP; head += THREADS) {
        tops[head] = FLOOR;
        totals[head] = 0.0;
    }
    var sums = array<array<vec2<f32>, GROUP>, OWN_WORDS>();
    for (var tile = first_tile; tile < end_tile; tile++) {
        let first = max(start, tile * TILE);
        let count = min(end, (tile + 1) * TILE) - first;
        if thread < count {
            score(p.queries + first_head * QUERY_STRIDE, key_at(first + thread, group.x), thread);
        }
        workgroupBarrier();
        for (var head = thread; head < GROUP; head += THREADS) {
            weigh(head, count);
        }
        workgroupBarrier();
        for (var own = 0u; own < OWN_WORDS; own++) {
            let word = min(own * THREADS + thread, WORDS - 1);
            for (var head = 0u; head < GROUP; head++) {
                sums[own][head] *= fades[head];
            }
            for (var place = 0u; place < count; place++) {
                let values = unpack2x16float(data[key_at(first + place, group.x) + WORDS + word]);
                for (var head = 0u; head < GROUP; head++) {
                    sums[own][head] += scores[head][place] * values;
                }
            }
        }
        workgroupBarrier();
    }

    for (var head = 0u; head < GROUP; head++) {
        let partial = p.partials + ((first_head + head) * p.spans + group.z) * (SIZE + 2);
        for (var own = 0u; own < OWN_WORDS; own++) {
            let word = own * THREADS + thread;
            if word < WORDS {
                scratch[partial + 2 * word] = sums[own][head].x;
                scratch[partial + 2 * word + 1] = sums[own][head].y;
            }
        }
        if thread == 0 {
            scratch[partial + SIZE] = tops[head];
            scratch[partial + SIZE + 1] = totals[head];
        }
    }
}
