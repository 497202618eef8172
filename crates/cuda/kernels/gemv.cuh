// A block norms or gates a few inputs into shared memory, and multiplies rows by them. The grid's
// warps take turns along the matrix. Each team of a warp's lanes has a few rows, and its lanes take
// turns along those.
//
// An input must get the same bits alone as among others, so no sum is left to the compiler to fuse.

#pragma once

#include "jobs.cuh"

constexpr u32 VECTOR_THREADS = 512;
// The columns of which each thread stages eight.
constexpr u32 ROUND = 8 * VECTOR_THREADS;

// `PASS` columns of one of a block's `INPUTS`. A lane loads `DEPTH` steps of its `ROWS` at once, since
// it mostly waits for memory. The depth changes no sum.
template <class Format, bool BATCH, bool = Format::QUANTIZED>
struct Staged;

// Signed bytes, with a scale for each chunk.
template <class Format, bool BATCH>
struct Staged<Format, BATCH, true> {
    static constexpr u32 INPUTS = BATCH ? 4 : 1, PASS = 8192, STEP = 32, ROWS = 2, DEPTH = 2;
    // Halves of chunks lie apart, so that a warp's loads meet no bank twice.
    uint4 codes[2][PASS / 32];
    // A chunk's scale and its sum, and the sum of its second half.
    float2 scales[PASS / 32];
    float second_sums[PASS / 32];

    // The whole warp must call it, with adjacent columns.
    DEVICE void put(u32 column, const float4 (&quads)[2]) {
        // As integers, so that a NaN is the largest.
        auto size = [](float value) { return __float_as_uint(value) & 0x7fffffff; };
        u32 top = 0;
        UNROLL for (float4 it : quads) top = max(top, max(max(size(it.x), size(it.y)), max(size(it.z), size(it.w))));
        UNROLL for (u32 distance = 1; distance < 4; distance *= 2) top = max(top, exchange(top, distance));
        const float scale = __uint_as_float(top) * (1.0f / 127), inverse = scale > 1e-35f ? __fdividef(1, scale) : 0;
        // Adding this leaves the nearest integer in the low byte.
        auto code = [&](float value) { return __float_as_uint(fmaf(value, inverse, 3 << 22)); };
        auto word = [&](float4 it) {
            return __byte_perm(__byte_perm(code(it.x), code(it.y), 0x40), __byte_perm(code(it.z), code(it.w), 0x40), 0x5410);
        };
        const uint2 words = {word(quads[0]), word(quads[1])};
        const int exact = dot_bytes(words.x, ONES, dot_bytes(words.y, ONES, 0));
        const int half = exact + exchange(exact, 1), other = exchange(half, 2);
        (&as<uint2>(&codes[column / 16 % 2][column / 32]))[column / 8 % 2] = words;
        if (column % 32 == 0) scales[column / 32] = {scale, scale * (half + other)}, second_sums[column / 32] = scale * other;
    }

    // Those of a lane that has gone on from `column` by some steps of its team.
    static DEVICE Chunk weights(const Matrix& m, u32 row, u32 column, u32 steps) {
        return Format::chunk(m, row, column, steps * (blockDim.x / (SPAN / STEP)));
    }

    DEVICE float add_dot(const Chunk& chunk, u32 column, float sum) const {
        const auto [scale, total] = scales[column / 32];
        auto exact = [&](u32 half, int rest) {
            const uint4 input = codes[half][column / 32];
            const u32* own = chunk.codes + 4 * half;
            return dot_bytes(own[0], input.x, dot_bytes(own[1], input.y, dot_bytes(own[2], input.z, dot_bytes(own[3], input.w, rest))));
        };
        sum = fmaf(chunk.bias[0], total, sum);
        if (chunk.is_even) return fmaf(chunk.scale[0] * exact(0, exact(1, 0)), scale, sum);
        sum = fmaf(fmaf(chunk.bias[0], -1, chunk.bias[1]), second_sums[column / 32], sum);
        return fmaf(fmaf(chunk.scale[0], exact(0, 0), chunk.scale[1] * exact(1, 0)), scale, sum);
    }
};

template <class Format, bool BATCH>
struct Staged<Format, BATCH, false> {
    static constexpr u32 INPUTS = BATCH ? 2 : 1, PASS = BATCH ? 4096 : 8192, STEP = 4, ROWS = 1, DEPTH = 8;
    float4 values[PASS / 4];

    DEVICE void put(u32 column, const float4 (&quads)[2]) {
        values[column / 4] = quads[0], values[column / 4 + 1] = quads[1];
    }

    static DEVICE float4 weights(const Matrix& m, u32 row, u32 column, u32 steps) {
        return Format::quad(m, row, column + steps * blockDim.x * STEP);
    }

    DEVICE float add_dot(float4 weights, u32 column, float sum) const {
        return sum + dot(weights, values[column / 4]);
    }
};

// Gives each lane its team's sum of the term at `threadIdx.x % COUNT`. While it has several terms, a lane
// hands half of them to a neighbour. The order of the additions is the same for any `COUNT`.
template <u32 COUNT>
DEVICE float scattered_sum(float (&terms)[COUNT], u32 team) {
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const bool is_upper = threadIdx.x & distance;
        UNROLL for (u32 at = 0; at + distance < COUNT; at += 2 * distance) {
            const float low = terms[at], high = terms[at + distance];
            terms[at] = (is_upper ? high : low) + exchange(is_upper ? low : high, distance);
        }
        if (distance >= COUNT) terms[0] = chosen(distance < team, terms[0] + exchange(terms[0], distance), terms[0]);
    }
    return terms[0];
}

// Adds a lane's products for the `count` columns that are staged, which begin at `start`.
template <u32 DEPTH, class Stage, u32 INPUTS, u32 SUMS>
DEVICE void add_products(float (&sums)[SUMS], const Stage (&staged)[INPUTS], const Matrix& m, u32 row, u32 start, u32 count) {
    constexpr u32 STEP = Stage::STEP, ROWS = Stage::ROWS;
    const u32 stride = STEP * blockDim.x;
    _Pragma("unroll 1") for (u32 first = STEP * threadIdx.x; first < count; first += DEPTH * stride) {
        // A step past the end repeats the last. The stride is a power of two.
        const u32 last = (count - 1 - first) >> (31 - __clz(stride));
        u32 steps[DEPTH];
        UNROLL for (u32 at = 0; at < DEPTH; at++) steps[at] = min(at, last);
        auto counts = [&](u32 at) { return first + at / ROWS * stride < count; };
        decltype(Stage::weights(m, 0, 0, 0)) weights[DEPTH * ROWS];
        UNROLL for (u32 at = 0; at < DEPTH * ROWS; at++) {
            weights[at] = Stage::weights(m, min(row + at % ROWS, m.rows - 1), start + first, steps[at / ROWS]);
        }
        UNROLL for (u32 input = 0; input < INPUTS; input++) {
            UNROLL for (u32 at = 0; at < DEPTH * ROWS; at++) {
                // A branch here would make the compiler put off the load.
                float& sum = sums[input * ROWS + at % ROWS];
                sum = chosen(counts(at), staged[input].add_dot(weights[at], first + steps[at / ROWS] * stride, sum), sum);
            }
        }
    }
}

template <class Format, bool BATCH>
DEVICE void multiply_vectors(const Launch<MatmulParams, Groups>& l) {
    using Stage = Staged<Format, BATCH>;
    constexpr u32 INPUTS = Stage::INPUTS, PASS = Stage::PASS, STEP = Stage::STEP, ROWS = Stage::ROWS;
    __shared__ Stage staged[INPUTS];
    const Operand operand{l.p.operand};
    const Job job(l, l.p.jobs, blockIdx.z, operand.columns);
    // The launch chooses the size of a team.
    const u32 team = blockDim.x, thread = threadIdx.y * team + threadIdx.x, first_input = blockIdx.y * INPUTS;
    // A smaller job takes fewer of its blocks, and leaves their room to the others.
    const u32 blocks = max(gridDim.x * job.rows / l.p.most_rows, 1u);
    const u32 warp_rows = WARP / team * ROWS, grid_rows = blocks * (VECTOR_THREADS / WARP) * warp_rows;
    const u32 warp_offset = thread / WARP * blocks * warp_rows, team_offset = threadIdx.y % (WARP / team) * ROWS;
    if (blockIdx.x >= blocks || blockIdx.x * warp_rows >= job.rows || first_input >= job.inputs) return;
    auto fetch = [&](u32 row) {
        if (row >= job.rows) return;
        const u8* start = Format::codes(job.matrix, row, 0);
        prefetch(start, Format::codes(job.matrix, min(row + warp_rows, job.rows), 0) - start, thread % WARP, WARP);
    };

    // The weights travel while the inputs are awaited. A chosen expert's would only hold those up.
    if (job.choice == NONE) fetch(blockIdx.x * warp_rows + warp_offset);
    if (operand.norm != NONE) prefetch(l.vectors + operand.norm, 4 * operand.columns, thread, VECTOR_THREADS);
    // The last input stands in for absent ones, since a branch for each would make the loads wait in turn.
    u32 inputs[INPUTS];
    UNROLL for (u32 at = 0; at < INPUTS; at++) inputs[at] = operand.row_at(job.operand_row(l.tables, min(first_input + at, job.inputs - 1)));
    await_inputs();

    auto stage = [&](u32 start, u32 count, float (&squares)[INPUTS]) {
        __syncthreads();
        _Pragma("unroll 1") for (u32 column = 8 * thread; column < ceiling(count, 8 * WARP) * 8 * WARP; column += ROUND) {
            float4 quads[INPUTS][2] = {};
            if (column < count) {
                Operand::Sources sources[INPUTS];
                UNROLL for (u32 at = 0; at < INPUTS; at++) sources[at] = operand.sources(l.scratch + inputs[at], l.vectors, start + column);
                UNROLL for (u32 at = 0; at < INPUTS; at++) operand.octet(quads[at], sources[at], squares[at]);
            }
            UNROLL for (u32 at = 0; at < INPUTS; at++) staged[at].put(column, quads[at]);
        }
        __syncthreads();
    };

    // A team's first lanes write an output each.
    const u32 own_input = threadIdx.x / ROWS;
    float scale = 0;
    for (u32 block_row = blockIdx.x * warp_rows; block_row < job.rows; block_row += grid_rows) {
        const u32 warp_row = block_row + warp_offset, own_row = warp_row + team_offset;
        const bool is_first = block_row < grid_rows;
        fetch(warp_row + grid_rows);
        float sums[INPUTS * ROWS] = {}, squares[INPUTS] = {};
        for (u32 start = 0; start < operand.columns; start += PASS) {
            const u32 count = min(PASS, operand.columns - start);
            if (is_first || operand.columns > PASS) stage(start, count, squares);
            if (warp_row >= job.rows) continue;
            if (Format::IS_LIGHT && count > 2 * STEP * team && count <= 3 * STEP * team) {
                add_products<3>(sums, staged, job.matrix, own_row, start, count);
            } else {
                add_products<Stage::DEPTH>(sums, staged, job.matrix, own_row, start, count);
            }
        }
        if (is_first) {
            operand.into_scales<VECTOR_THREADS>(squares);
            UNROLL for (u32 at = 0; at < INPUTS; at++) scale = chosen(at == own_input, squares[at], scale);
            scale *= job.own_scale();
        }
        if (warp_row >= job.rows) continue;
        const float sum = scattered_sum(sums, team);
        const u32 row = own_row + threadIdx.x % ROWS, input = first_input + own_input;
        if (own_input < INPUTS && input < job.inputs && row < job.rows) {
            l.scratch[job.output + input * job.stride + row] = fmaf(sum, scale, job.bias_of(row));
        }
    }
}
