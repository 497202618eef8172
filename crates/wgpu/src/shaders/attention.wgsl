// A workgroup takes all the query heads of one KV head, in ROWS consecutive rows, over a split of
// positions, with an online softmax. It writes their weighted values, highest scores and total weights.
//
// What a row does not see gets a weight of zero, so its bits do not depend on the other rows.

var<immediate> p: AttentionParams;

const OCTETS = SIZE / 8;
// The threads that share a position's scores, and those that share an octet of the values.
const SCORERS = THREADS / TILE;
const SUMMERS = min(THREADS / OCTETS, 8u);
// The loads from the cache that a thread has under way at once.
const TURNS = 4u;
const FLOOR = -1e30;

// The queries, and at the end one vector's sums.
var<workgroup> quads: array<vec4<f32>, max(VECTORS, SUMMERS) * SIZE / 4>;
var<workgroup> scores: array<array<f32, TILE>, VECTORS>;
var<workgroup> weights: array<array<f32, TILE>, VECTORS>;
var<workgroup> peaks: array<array<f32, VECTORS>, 2>;
var<workgroup> totals: array<f32, SUMMERS>;

// A tile's first word, and the places in it that some row sees.
struct Entries {
    start: u32,
    first: u32,
    last: u32,
}

// Eight lanes of a position's key, or of its value from octet OCTETS on. A place that no row sees gets
// a neighbour's.
fn cached(entries: Entries, place: u32, kv_head: u32, octet: u32) -> mat2x4<f32> {
    let words = data_quads[entries.start / 4 + (clamp(place, entries.first, entries.last) * KV_HEADS + kv_head) * 2 * OCTETS + octet];
    return mat2x4(vec4(unpack2x16float(words.x), unpack2x16float(words.y)), vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
}

// `seen` has the positions that each row sees.
fn score(thread: u32, entries: Entries, kv_head: u32, tile: u32, seen: array<vec2<u32>, ROWS>) {
    let place = thread / SCORERS;
    var sums = array<f32, VECTORS>();
    for (var first = 0u; first < OCTETS; first += TURNS * SCORERS) {
        @unroll for (var turn = 0u; turn < TURNS; turn++) {
            let octet = first + turn * SCORERS + thread % SCORERS;
            if OCTETS % (TURNS * SCORERS) == 0 || octet < OCTETS {
                let key = cached(entries, place, kv_head, octet);
                @unroll for (var vector = 0u; vector < VECTORS; vector++) {
                    let query = vector * SIZE / 4 + 2 * octet;
                    sums[vector] += dot(key[0], quads[query]) + dot(key[1], quads[query + 1]);
                }
            }
        }
    }
    let position = tile * TILE + place;
    for (var scorer = 0u; scorer < SCORERS; scorer++) {
        if thread % SCORERS == scorer {
            @unroll for (var vector = 0u; vector < VECTORS; vector++) {
                let sum = fma(sums[vector], p.scale, select(scores[vector][place], 0, scorer == 0));
                let range = seen[vector / GROUP];
                scores[vector][place] = select(FLOOR, sum, position >= range.x && position < range.y);
            }
        }
        workgroupBarrier();
    }
}

// Turns the scores into weights. The peaks so far are at `turn`, and the new ones go beside them.
// A vector has 16 threads, so that few repeat the search for its peak.
fn weigh(thread: u32, turn: u32) {
    for (var at = thread; at < VECTORS * 16; at += THREADS) {
        let vector = at / 16;
        var peak = peaks[turn][vector];
        for (var place = 0u; place < TILE; place++) {
            peak = max(peak, scores[vector][place]);
        }
        for (var place = at % 16; place < TILE; place += 16) {
            weights[vector][place] = select(exp(scores[vector][place] - peak), 0, scores[vector][place] == FLOOR);
        }
        if at % 16 == 0 {
            peaks[1 - turn][vector] = peak;
        }
    }
    workgroupBarrier();
}

// Its number among the query heads of all rows.
fn head_of(group: vec3<u32>, vector: u32) -> u32 {
    return min(group.y * ROWS + vector / GROUP, p.row_count - 1) * QUERY_HEADS + group.x * GROUP + vector % GROUP;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = row_at(group.y * ROWS);
    if group.z >= row.splits {
        return;
    }
    var seen: array<vec2<u32>, ROWS>;
    @unroll for (var own = 0u; own < ROWS; own++) {
        let it = row_at(min(group.y * ROWS + own, p.row_count - 1));
        seen[own] = vec2(it.start, it.end);
    }
    let start = row.start;
    let end = row_at(min(group.y * ROWS + ROWS, p.row_count) - 1).end;
    let first_tile = start / TILE + group.z * row.split_tiles;
    let end_tile = min(first_tile + row.split_tiles, (end - 1) / TILE + 1);

    for (var quad = thread; quad < VECTORS * SIZE / 4; quad += THREADS) {
        quads[quad] = load4(p.queries + head_of(group, 4 * quad / SIZE) * QUERY_STRIDE + 4 * quad % SIZE);
    }
    if thread < VECTORS {
        peaks[0][thread] = FLOOR;
    }
    workgroupBarrier();

    let summer = thread / OCTETS;
    var sums = array<mat2x4<f32>, VECTORS>();
    var own_totals = array<f32, VECTORS>();
    var turn = 0u;
    for (var tile = first_tile; tile < end_tile; tile++) {
        let places = vec2(max(start, tile * TILE), min(end, (tile + 1) * TILE) - 1) % TILE;
        let entries = Entries(entry_at(row, tile * TILE, p.ring_tiles), places.x, places.y);
        score(thread, entries, group.x, tile, seen);
        weigh(thread, turn);
        @unroll for (var vector = 0u; vector < VECTORS; vector++) {
            let rescale = exp(max(peaks[turn][vector] - peaks[1 - turn][vector], -80.0));
            sums[vector] *= rescale;
            own_totals[vector] *= rescale;
        }
        turn = 1 - turn;
        for (var first = 0u; first < TILE; first += TURNS * SUMMERS) {
            @unroll for (var step = 0u; step < TURNS; step++) {
                let place = first + step * SUMMERS + summer;
                if (TILE % (TURNS * SUMMERS) == 0 || place < TILE) && (SUMMERS * OCTETS == THREADS || summer < SUMMERS) {
                    let value = cached(entries, place, group.x, OCTETS + thread % OCTETS);
                    @unroll for (var vector = 0u; vector < VECTORS; vector++) {
                        let weight = vec4(weights[vector][place]);
                        sums[vector] = mat2x4(fma(value[0], weight, sums[vector][0]), fma(value[1], weight, sums[vector][1]));
                        own_totals[vector] += weight.x;
                    }
                }
            }
        }
    }

    @unroll for (var vector = 0u; vector < VECTORS; vector++) {
        workgroupBarrier();
        if summer < SUMMERS {
            quads[2 * thread] = sums[vector][0];
            quads[2 * thread + 1] = sums[vector][1];
            if thread % OCTETS == 0 {
                totals[summer] = own_totals[vector];
            }
        }
        workgroupBarrier();
        let partial = p.partials + (head_of(group, vector) * p.max_splits + group.z) * PARTIAL_FLOATS;
        for (var quad = thread; quad < SIZE / 4 && group.y * ROWS + vector / GROUP < p.row_count; quad += THREADS) {
            var sum = vec4(0.0);
            var total = 0.0;
            for (var other = 0u; other < SUMMERS; other++) {
                sum += quads[other * SIZE / 4 + quad];
                total += totals[other];
            }
            store4(partial + 4 * quad, sum);
            if quad == 0 {
                store4(partial + SIZE, vec4(peaks[turn][vector], total, 0, 0));
            }
        }
    }
}
