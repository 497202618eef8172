// A block multiplies some rows by a few inputs, which it first norms or gates into shared memory.
// Each team of lanes takes a few rows, and its lanes take turns along them.
//
// An input must get the same bits alone as among others, so no sum is left to the compiler to fuse.

#pragma once

#include "jobs.cuh"

constexpr u32 VECTOR_THREADS = 512;

// `PASS` columns of one of a block's inputs.
template <class Format, u32 INPUTS, bool = Format::QUANTIZED>
struct Staged;

// Signed bytes, with a scale for each chunk.
template <class Format, u32 INPUTS>
struct Staged<Format, INPUTS, true> {
    static constexpr u32 PASS = INPUTS == 1 ? 8192 : 4096, STEP = 32;
    static constexpr u32 ROWS = INPUTS == 1 ? 2 : 4, UNROLLED = INPUTS == 1 ? 2 : 1;
    // Halves of chunks lie apart, so that a warp's loads meet no bank twice.
    uint4 codes[2][PASS / 32];
    // The scale, and the sum of each half.
    float4 scales[PASS / 32];

    // The whole warp must call it, with adjacent columns.
    DEVICE void put(u32 column, float4 values) {
        // As integers, so that a NaN is the largest.
        auto size = [](float value) { return __float_as_uint(value) & 0x7fffffff; };
        u32 top = max(max(size(values.x), size(values.y)), max(size(values.z), size(values.w)));
        UNROLL for (u32 distance = 1; distance < 8; distance *= 2) top = max(top, exchange(top, distance));
        float scale = __uint_as_float(top) * (1.0f / 127), inverse = scale > 1e-35f ? __fdividef(1, scale) : 0;
        auto code = [&](float value) { return __float2int_rn(value * inverse) & 255; };
        u32 word = code(values.x) | code(values.y) << 8 | code(values.z) << 16 | code(values.w) << 24;
        int exact = dot_bytes(word, ONES, 0);
        UNROLL for (u32 distance = 1; distance < 4; distance *= 2) exact += exchange(exact, distance);
        float sum = scale * exact, other = exchange(sum, 4);
        (&codes[column / 16 % 2][column / 32].x)[column / 4 % 4] = word;
        if (column % 32 == 0) scales[column / 32] = {scale, sum, other, 0};
    }

    static DEVICE Chunk weights(const Matrix& m, u32 row, u32 column) {
        return Format::chunk(m, row, column);
    }

    DEVICE float add_dot(const Chunk& chunk, u32 column, float sum) const {
        const float4 scale = scales[column / 32];
        float exact[2];
        UNROLL for (u32 half = 0; half < 2; half++) {
            const uint4 input = codes[half][column / 32];
            const u32* own = chunk.codes + 4 * half;
            exact[half] = dot_bytes(own[0], input.x, dot_bytes(own[1], input.y, dot_bytes(own[2], input.z, dot_bytes(own[3], input.w, 0))));
        }
        sum = fmaf(chunk.bias[0], scale.y, fmaf(chunk.bias[1], scale.z, sum));
        return fmaf(fmaf(chunk.scale[0], exact[0], chunk.scale[1] * exact[1]), scale.x, sum);
    }
};

template <class Format, u32 INPUTS>
struct Staged<Format, INPUTS, false> {
    static constexpr u32 PASS = 8192 / INPUTS, STEP = 4, ROWS = 1, UNROLLED = 8;
    float4 quads[PASS / 4];

    DEVICE void put(u32 column, float4 values) {
        quads[column / 4] = values;
    }

    static DEVICE float4 weights(const Matrix& m, u32 row, u32 column) {
        return Format::quad(m, row, column);
    }

    DEVICE float add_dot(float4 weights, u32 column, float sum) const {
        return sum + dot(weights, quads[column / 4]);
    }
};

template <class Format, u32 INPUTS>
DEVICE void multiply_vectors(const Launch<MatmulParams, Groups>& l) {
    using Stage = Staged<Format, INPUTS>;
    constexpr u32 PASS = Stage::PASS, STEP = Stage::STEP, ROWS = Stage::ROWS;
    __shared__ Stage staged[INPUTS];
    const Operand operand{l.p.operand};
    const Job job(l, l.p.jobs, blockIdx.z, operand.columns);
    // The launch chooses the size of a team.
    const u32 team = blockDim.x, thread = threadIdx.y * team + threadIdx.x;
    const u32 first_row = blockIdx.x * blockDim.y * ROWS, own_row = first_row + threadIdx.y * ROWS;
    const u32 first_input = blockIdx.y * INPUTS;
    if (first_row >= job.rows || first_input >= job.inputs) return;
    auto each_input = [&](auto work) {
        UNROLL for (u32 at = 0; at < INPUTS; at++) {
            if (at == 0 || first_input + at < job.inputs) work(at);
        }
    };

    // The weights travel while the inputs are awaited and staged.
    const u8* end = Format::codes(job.matrix, min(first_row + blockDim.y * ROWS, job.rows), 0);
    for (const u8* line = Format::codes(job.matrix, first_row, 0) + 128 * thread; line < end; line += 128 * VECTOR_THREADS) {
        prefetch(line);
    }
    if (operand.norm != NONE && 32 * thread < operand.columns) prefetch(l.vectors + operand.norm + 32 * thread);
    u32 inputs[INPUTS];
    each_input([&](u32 at) { inputs[at] = operand.row_at(job.operand_row(l.tables, first_input + at)); });
    await_inputs();

    float sums[INPUTS][ROWS] = {}, squares[INPUTS] = {};
    for (u32 start = 0; start < operand.columns; start += PASS) {
        const u32 count = min(PASS, operand.columns - start);
        if (start > 0) __syncthreads();
        for (u32 column = 4 * thread; column < ceiling(count, 4 * WARP) * 4 * WARP; column += 4 * VECTOR_THREADS) {
            float4 values[INPUTS] = {};
            if (column < count) each_input([&](u32 at) { values[at] = operand.quad(l.scratch + inputs[at], l.vectors, start + column, squares[at]); });
            each_input([&](u32 at) { staged[at].put(column, values[at]); });
        }
        __syncthreads();
        _Pragma("unroll Stage::UNROLLED") for (u32 column = STEP * threadIdx.x; column < count; column += STEP * team) {
            decltype(Stage::weights(job.matrix, 0, 0)) weights[ROWS];
            UNROLL for (u32 row = 0; row < ROWS; row++) weights[row] = Stage::weights(job.matrix, min(own_row + row, job.rows - 1), start + column);
            each_input([&](u32 at) {
                UNROLL for (u32 row = 0; row < ROWS; row++) sums[at][row] = staged[at].add_dot(weights[row], column, sums[at][row]);
            });
        }
    }
    operand.into_scales<VECTOR_THREADS>(squares);
    each_input([&](u32 at) {
        // A team's first lanes write a row each.
        float own = 0;
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            const float sum = team_sum(sums[at][row], team);
            if (threadIdx.x == row) own = sum;
        }
        const u32 row = own_row + threadIdx.x;
        if (threadIdx.x >= ROWS || row >= job.rows) return;
        l.scratch[job.output + (first_input + at) * job.stride + row] = fmaf(own, squares[at] * job.own_scale(), job.bias_of(row));
    });
}
