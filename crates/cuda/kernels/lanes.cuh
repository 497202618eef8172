// The operations of a graph that work lane by lane. Unless it says otherwise, a thread has one output.

#pragma once

#include "views.cuh"

constexpr u32 MAX_STREAMS = 8;

enum class Function : u32 { IDENTITY, SIGMOID, SILU, GELU, SIGMOID_OF_ROOT, EXACT_GELU };

DEVICE float apply(Function function, float x) {
    switch (function) {
    case Function::SIGMOID: return sigmoid(x);
    case Function::SILU: return x * sigmoid(x);
    case Function::GELU: return x * sigmoid(1.595769f * x * (1 + 0.044715f * x * x));
    case Function::SIGMOID_OF_ROOT: return sigmoid(((x > 0) - (x < 0)) * sqrtf(fmaxf(fabsf(x), 1e-6f)));
    case Function::EXACT_GELU: return 0.5f * x * (1 + erff(0.70710678f * x));
    default: return x;
    }
}

KERNEL(THREADS) map_lanes(const Launch<MapParams, AnyShape> l) {
    await_inputs();
    const MapParams& p = l.p;
    const u32 at = blockIdx.x * THREADS + threadIdx.x, row = blockIdx.y, group = at / p.lanes, lane = at % p.lanes;
    if (group >= p.groups) return;
    float sum = 0;
    for (u32 term = 0; term < p.terms; term++) {
        const float first = apply(Function(p.kind), p.scale * value_of(l, p.first, row, group, lane, term));
        sum += p.second.start == NONE ? first : first * value_of(l, p.second, row, group, lane, term);
    }
    const float addend = p.addend.start == NONE ? 0 : value_of(l, p.addend, row, group, lane);
    l.scratch[place_of(p.output, row, group, lane)] = addend + p.gain * sum;
}

// A block norms one group of one row.
KERNEL(THREADS, 4) norm_groups(const Launch<NormParams, AnyShape> l) {
    await_inputs();
    const NormParams& p = l.p;
    auto input = [&](u32 lane) { return value_of(l, p.input, blockIdx.y, blockIdx.x, lane); };
    float mean[1] = {}, squares = 0;
    if (p.centred) {
        for (u32 lane = threadIdx.x; lane < p.lanes; lane += THREADS) mean[0] += input(lane) / p.lanes;
        block_sums<THREADS>(mean);
        __syncthreads();
    }
    each_loaded<5>(threadIdx.x, p.lanes, THREADS, input, [&](float value, u32, bool counts) {
        squares += chosen(counts, (value - mean[0]) * (value - mean[0]), 0);
    });
    const float inverse = inverse_rms(squares, p.lanes, p.epsilon);
    auto with_weight = [&](u32 lane) {
        return float2{input(lane), p.weights.start == NONE ? 1 : value_of(l, p.weights, blockIdx.y, blockIdx.x, lane)};
    };
    each_loaded<5>(threadIdx.x, p.lanes, THREADS, with_weight, [&](float2 it, u32 lane, bool counts) {
        if (counts) l.scratch[place_of(p.output, blockIdx.y, blockIdx.x, lane)] = (it.x - mean[0]) * inverse * it.y;
    });
}

// A thread turns one pair.
KERNEL(THREADS) rotate_heads(const Launch<RotateParams, AnyShape> l) {
    await_inputs();
    const RotateParams& p = l.p;
    const u32 at = blockIdx.x * THREADS + threadIdx.x, head = at / p.pairs, pair = at % p.pairs;
    if (head >= p.groups) return;
    float* first = l.scratch + place_of(p.heads, blockIdx.y, head, p.distance == 1 ? 2 * pair : pair);
    const float2 turn = as<float2>(l.scratch + p.rotations + 2 * (blockIdx.y * p.pairs + pair));
    const float x = first[0], y = first[p.distance];
    first[0] = x * turn.x - y * turn.y, first[p.distance] = y * turn.x + x * turn.y;
}

// A thread takes one row.
KERNEL(THREADS) connect_streams(const Launch<ConnectParams, AnyShape> l) {
    await_inputs();
    const ConnectParams& p = l.p;
    const u32 row = blockIdx.x * THREADS + threadIdx.x, n = p.streams;
    if (row >= p.rows) return;
    float* logits = l.scratch + p.logits + row * p.width;
    auto scaled = [&](u32 part, u32 at) { return logits[part * n + at] * l.vectors[p.scales + part] + l.vectors[p.biases + part * n + at]; };
    for (u32 at = 0; at < n; at++) logits[at] = sigmoid(scaled(0, at)) + p.epsilon;
    if (p.width == n) return;
    for (u32 at = 0; at < n; at++) logits[n + at] = 2 * sigmoid(scaled(1, at));

    float square[MAX_STREAMS * MAX_STREAMS];
    for (u32 first = 0; first < n * n; first += n) {
        float peak = FLOOR, total = 0;
        for (u32 at = first; at < first + n; at++) peak = fmaxf(peak, square[at] = scaled(2, at));
        for (u32 at = first; at < first + n; at++) total += square[at] = expf(square[at] - peak);
        for (u32 at = first; at < first + n; at++) square[at] = square[at] / total + p.epsilon;
    }
    for (u32 turn = 1; turn < 2 * p.iterations; turn++) {
        const u32 across = turn % 2 ? 1 : n, along = turn % 2 ? n : 1;
        for (u32 line = 0; line < n; line++) {
            float total = p.epsilon;
            for (u32 at = 0; at < n; at++) total += square[line * across + at * along];
            for (u32 at = 0; at < n; at++) square[line * across + at * along] /= total;
        }
    }
    for (u32 at = 0; at < n * n; at++) logits[2 * n + at] = square[at];
}
