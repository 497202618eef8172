// Attention. A position of the cache has each head's key and then its value, as f16.

#pragma once

#include "common.cuh"

constexpr u32 MAX_SIZE = 512;
// The query vectors that a block takes through a tile at a time.
constexpr u32 VECTORS = 16;

struct Heads {
    u32 query_heads, kv_heads, size, query_stride;

    // A split's weighted values are followed by its highest score and its total weight.
    DEVICE u32 partial_floats() const {
        return size + 4;
    }
};

DEVICE const AttentionRow& row_at(const u32* tables, Offset rows, u32 row) {
    return (&as<AttentionRow>(tables + rows))[row];
}

// The start of the tile that holds a position.
template <class Launch>
DEVICE u8* tile_at(const Launch& l, const AttentionRow& row, u32 position) {
    return l.data + 16ull * l.tables[row.tiles + position / TILE % l.p.ring_tiles];
}

// A block norms and rotates one head of one row. Queries stay where they are; keys and values go
// to the cache. A thread has two lanes, and the block has only the warps that this takes.
KERNEL(THREADS) rope(const Launch<RopeParams, Heads> l) {
    __shared__ float head[MAX_SIZE];
    const RopeParams& p = l.p;
    const auto [query_heads, kv_heads, size, query_stride] = l.shape;
    const u32 row = blockIdx.y, entry = blockIdx.x - query_heads, lane = 2 * threadIdx.x;
    const bool is_query = blockIdx.x < query_heads, is_value = !is_query && entry % 2;
    float* source = l.scratch + lane + (is_query ? p.queries + (row * query_heads + blockIdx.x) * query_stride
                                                 : (is_value ? p.values : p.keys) + (row * kv_heads + entry / 2) * size);
    const u32 norm = is_query ? p.query_norm : is_value ? NONE : p.key_norm;
    const AttentionRow own = row_at(l.tables, p.rows, row);
    u8* const tile = tile_at(l, own, own.position);

    float2 weights = lane < size && norm != NONE ? as<float2>(l.vectors + norm + lane) : float2{1, 1};
    await_inputs();

    float2 two = lane < size ? as<float2>(source) : float2{};
    float inverse = inverse_rms(two.x * two.x + two.y * two.y, size, p.epsilon, blockDim.x);
    if (norm == NONE && !(is_value && p.value_norm)) inverse = 1;
    head[lane] = two.x * inverse * weights.x, head[lane + 1] = two.y * inverse * weights.y;
    __syncthreads();
    if (lane >= size) return;

    auto rotated = [&](u32 lane) {
        u32 pair = lane / (2 * p.distance) * p.distance + lane % p.distance;
        if (is_value || pair >= p.pairs) return head[lane];
        float2 turn = as<float2>(l.scratch + p.rotations + 2 * (row * p.pairs + pair));
        return head[lane] * turn.x + turn.y * (lane / p.distance % 2 ? head[lane - p.distance] : -head[lane + p.distance]);
    };
    two = {rotated(lane), rotated(lane + 1)};
    if (is_query) {
        as<float2>(source) = two;
    } else {
        as<u32>(tile + 2 * ((own.position % TILE * 2 * kv_heads + entry) * size + lane)) = saturated_halves(two.x, two.y);
    }
}

// A block takes the query vectors of one KV head over a split of positions, with an online softmax:
// those of one row, or 16 from as many consecutive rows as that needs. Both matmuls run on tensor
// cores, straight from the cache. A head has up to `SLICES` times 256 lanes.
template <u32 SLICES>
DEVICE void attend(const Launch<AttentionParams, Heads>& l) {
    // The padding keeps a warp from meeting a bank twice.
    __shared__ uint4 queries[VECTORS][32 * SLICES + 4];
    __shared__ float4 scores[VECTORS][TILE / 4 + 2];
    __shared__ uint2 weights[VECTORS][TILE / 4 + 4];
    __shared__ float rescales[VECTORS];
    __shared__ Offset partials[VECTORS];

    const AttentionParams& p = l.p;
    const u32 size = l.shape.size, group = l.shape.query_heads / l.shape.kv_heads;
    const u32 warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const u32 block_vectors = p.consecutive || p.shares_splits ? VECTORS : group, first_vector = blockIdx.y * block_vectors;
    const u32 vectors = min(block_vectors, p.row_count * group - first_vector);
    auto row_of = [&](u32 vector) { return (first_vector + min(vector, vectors - 1)) / group; };
    auto head_of = [&](u32 vector) {
        return row_of(vector) * l.shape.query_heads + blockIdx.x * group + (first_vector + vector) % group;
    };
    const AttentionRow first = row_at(l.tables, p.rows, row_of(0));
    const u32 start = first.start, end = row_at(l.tables, p.rows, row_of(VECTORS - 1)).end;
    const u32 first_tile = start / TILE + blockIdx.z * first.split_tiles;
    const u32 end_tile = min(first_tile + first.split_tiles, ceiling(end, TILE));
    if (first_tile >= end_tile) return;

    // Positions that no vector sees get a neighbour's key and value, and no weight.
    auto key_in = [&](const u8* entries, u32 position) {
        return entries + (min(max(position, start), end - 1) % TILE * l.shape.kv_heads + blockIdx.x) * 4 * size;
    };
    auto fetch = [&](u32 tile) {
        if (!p.consecutive) prefetch(key_in(tile_at(l, first, tile), tile + 8 * warp + g), 4 * size, t, 4);
    };
    fetch(first_tile * TILE);
    const u32 own = threadIdx.x / 16, member = threadIdx.x % 16;
    const AttentionRow own_row = row_at(l.tables, p.rows, row_of(own));
    // A later row's window may begin a split later.
    const u32 skipped = (own_row.start / TILE - start / TILE) / first.split_tiles;
    const bool has_split = own < vectors && blockIdx.z >= skipped;
    if (member == 0) {
        partials[own] = has_split ? p.partials + (head_of(own) * p.max_splits + blockIdx.z - skipped) * l.shape.partial_floats() : NONE;
    }
    await_inputs();

    // For the queries and the softmax, each vector has 16 threads.
    UNROLL for (u32 turn = 0; turn < 2 * SLICES; turn++) {
        const u32 octet = 16 * turn + member;
        float4 a = {}, b = {};
        if (own < vectors && 8 * octet < size) {
            const float* query = l.scratch + p.queries + head_of(own) * l.shape.query_stride + 8 * octet;
            a = as<float4>(query), b = as<float4>(query + 4);
        }
        queries[own][octet] = {saturated_halves(a.x, a.y), saturated_halves(a.z, a.w), saturated_halves(b.x, b.y),
                               saturated_halves(b.z, b.w)};
    }

    // For the values, a warp has 32 lanes of each slice, and a thread loads four of those.
    float sums[SLICES][4][4] = {}, peak = FLOOR, total = 0;
    for (u32 tile = first_tile * TILE; tile < end_tile * TILE; tile += TILE) {
        const u8* const entries = tile_at(l, first, tile);
        auto key_at = [&](u32 position) { return key_in(entries, position); };
        // All of a tile's loads are under way before any is needed.
        uint4 keys[8 * SLICES];
        uint2 values[SLICES][TILE / 4];
        UNROLL for (u32 at = 0; at < 8 * SLICES; at++) {
            if (32 * at < size) keys[at] = as<uint4>(key_at(tile + 8 * warp + g) + 2 * min(32 * at + 8 * t, size - 8));
        }
        UNROLL for (u32 at = 0; at < SLICES * TILE / 4; at++) {
            const u32 lane = 32 * (warp + at / 16 * 8), position = tile + at % 16 / 4 * 16 + 4 * t + at % 4;
            if (lane < size) values[at / 16][at % 16] = as<uint2>(key_at(position) + 2 * (size + min(lane + 4 * g, size - 4)));
        }
        if (tile + TILE < end_tile * TILE) fetch(tile + TILE);
        __syncthreads();

        float score[4] = {};
        UNROLL for (u32 at = 0; at < 8 * SLICES; at++) {
            if (32 * at < size) multiply_tiles(score, queries[g][4 * at + t], queries[g + 8][4 * at + t], keys[at]);
        }
        (&as<float2>(scores[g]))[4 * warp + t] = {score[0], score[1]};
        (&as<float2>(scores[g + 8]))[4 * warp + t] = {score[2], score[3]};
        __syncthreads();

        const float4 raw = scores[own][member] * p.scale;
        float four[4] = {raw.x, raw.y, raw.z, raw.w}, highest = peak;
        auto sees = [&](u32 at) { return tile + 4 * member + at >= own_row.start && tile + 4 * member + at < own_row.end; };
        UNROLL for (u32 at = 0; at < 4; at++) highest = sees(at) ? fmaxf(highest, four[at]) : highest;
        highest = team_max(highest, 16);
        UNROLL for (u32 at = 0; at < 4; at++) four[at] = sees(at) ? __expf(four[at] - highest) : 0;
        const float rescale = __expf(peak - highest);
        total = total * rescale + team_sum(four[0] + four[1] + four[2] + four[3], 16), peak = highest;
        weights[own][member] = {halves(four[0], four[1]), halves(four[2], four[3])};
        if (member == 0) rescales[own] = rescale;
        __syncthreads();

        UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
            if (32 * (warp + 8 * slice) >= size) break;
            UNROLL for (u32 at = 0; at < 16; at++) sums[slice][at / 4][at % 4] *= rescales[g + at / 2 % 2 * 8];
            UNROLL for (u32 step = 0; step < TILE / 16; step++) {
                const u32 quad = 4 * step + t;
                const uint2* own = values[slice] + 4 * step;
                UNROLL for (u32 at = 0; at < 4; at++) {
                    auto pair = [&](uint2 even, uint2 odd) {
                        return __byte_perm(at < 2 ? even.x : even.y, at < 2 ? odd.x : odd.y, at % 2 ? 0x7632 : 0x5410);
                    };
                    const uint2 column = {pair(own[0], own[1]), pair(own[2], own[3])};
                    multiply_tiles(sums[slice][at], weights[g][quad], weights[g + 8][quad], column);
                }
            }
        }
    }

    if (has_split && member == 0) as<float2>(l.scratch + partials[own] + size) = {peak, total};
    UNROLL for (u32 at = 0; at < 4 * SLICES; at++) {
        const u32 vector = g + at / 2 % 2 * 8, lane = 32 * (warp + 8 * (at / 4)) + 8 * t + at % 2 * 4;
        const auto& four = sums[at / 4];
        if (partials[vector] != NONE && lane < size) {
            as<float4>(l.scratch + partials[vector] + lane) = {four[0][at % 4], four[1][at % 4], four[2][at % 4], four[3][at % 4]};
        }
    }
}

KERNEL(THREADS, 2) attention(const Launch<AttentionParams, Heads> l) {
    attend<1>(l);
}

KERNEL(THREADS, 1) attention_wide(const Launch<AttentionParams, Heads> l) {
    attend<MAX_SIZE / 256>(l);
}

// A block joins the splits of 256 lanes of one query head of one row. A thread has four lanes of
// every fourth split.
KERNEL(THREADS, 4) combine(const Launch<CombineParams, Heads> l) {
    constexpr u32 QUADS = 64, PARTS = THREADS / QUADS;
    __shared__ float4 sums[PARTS][QUADS];
    __shared__ float2 ends[PARTS];
    const CombineParams& p = l.p;
    const u32 size = l.shape.size, stride = l.shape.partial_floats(), part = threadIdx.x / QUADS, quad = threadIdx.x % QUADS;
    const u32 lane = 4 * (blockIdx.y * QUADS + quad);
    const u32 splits = row_at(l.tables, p.rows, blockIdx.x / l.shape.query_heads).splits;
    const float* partials = l.scratch + p.partials + blockIdx.x * p.max_splits * stride;
    const float sink = p.sinks == NONE ? FLOOR : l.vectors[p.sinks + blockIdx.x % l.shape.query_heads];
    await_inputs();

    float4 sum = {};
    float peak = FLOOR, total = 0;
    auto add = [&](float4 values, float2 end) {
        const float highest = fmaxf(peak, end.x), fade = __expf(peak - highest), weight = __expf(end.x - highest);
        sum = sum * fade + values * weight, total = total * fade + end.y * weight, peak = highest;
    };
    struct Partial {
        float4 values;
        float2 end;
    };
    auto partial_at = [&](u32 split) {
        const float* start = partials + split * stride;
        return Partial{as<float4>(start + min(lane, size - 4)), as<float2>(start + size)};
    };
    each_loaded<5>(part, splits, PARTS, partial_at, [&](Partial it, u32, bool counts) {
        add(it.values, {chosen(counts, it.end.x, FLOOR), it.end.y});
    });
    sums[part][quad] = sum;
    if (quad == 0) ends[part] = {peak, total};
    __syncthreads();
    if (part > 0 || lane >= size) return;

    UNROLL for (u32 other = 1; other < PARTS; other++) add(sums[other][quad], ends[other]);
    add({}, {sink, 1});
    if (l.shape.query_stride > size) {
        const float4 gates = as<float4>(l.scratch + p.queries + blockIdx.x * l.shape.query_stride + size + lane);
        sum = sum * float4{sigmoid(gates.x), sigmoid(gates.y), sigmoid(gates.z), sigmoid(gates.w)};
    }
    as<float4>(l.scratch + p.output + blockIdx.x * size + lane) = sum * (1 / total);
}
