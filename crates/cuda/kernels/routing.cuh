// Choosing experts, and summing their outputs. A choice is an expert's number and its routing weight.

#pragma once

#include "common.cuh"

constexpr u32 MAX_TOP_K = 64;

enum Scoring : u32 { EXPONENTIAL, SIGMOID, ROOT_OF_SOFTPLUS };

DEVICE float score_of(const TopKParams& p, float logit, float peak) {
    if (p.scoring == EXPONENTIAL) return expf((logit - peak) * p.scale);
    return p.scoring == SIGMOID ? 1 / (1 + expf(-logit * p.scale)) : sqrtf(softplus(logit * p.scale));
}

// A block takes one row. An expert's rank is the number of those that beat it.
KERNEL(THREADS) top_k(const Launch<TopKParams, AnyShape> l) {
    __shared__ uint4 keys[THREADS / 4];
    __shared__ u32 best[MAX_TOP_K];
    __shared__ float scores[MAX_TOP_K];
    const TopKParams& p = l.p;
    if (p.expert_scales != NONE) prefetch(l.vectors + p.expert_scales, 4 * p.experts, threadIdx.x, THREADS);
    await_inputs();

    const float* logits = l.scratch + p.logits + blockIdx.x * p.experts;
    // A score rises with its logit, so only biases can change the order. Past the end a key is zero.
    auto key_of = [&](u32 expert) {
        if (expert >= p.experts) return 0u;
        const float ranked = p.biases == NONE ? logits[expert] : score_of(p, logits[expert], 0) + l.vectors[p.biases + expert];
        return max(u32(sort_key(ranked)) ^ 0x80000000u, 1u);
    };
    _Pragma("unroll 1") for (u32 first = 0; first < p.experts; first += THREADS) {
        const u32 expert = first + threadIdx.x, key = key_of(expert);
        u32 rank = 0;
        _Pragma("unroll 1") for (u32 start = 0; start < p.experts; start += THREADS) {
            __syncthreads();
            (&as<u32>(keys))[threadIdx.x] = start == first ? key : key_of(start + threadIdx.x);
            __syncthreads();
            _Pragma("unroll 1") for (u32 other = start; other < min(start + THREADS, p.experts) && key; other += WARP) {
                UNROLL for (u32 at = 0; at < WARP; at += 4) {
                    const uint4 four = keys[(other - start + at) / 4];
                    auto beats = [&](u32 rival, u32 lane) { return rival > key - (other + at + lane < expert); };
                    rank += beats(four.x, 0) + beats(four.y, 1) + beats(four.z, 2) + beats(four.w, 3);
                }
            }
        }
        if (key && rank < p.top_k) best[rank] = expert;
    }
    __syncthreads();

    const u32 expert = best[min(threadIdx.x, p.top_k - 1)];
    const float score = score_of(p, logits[expert], logits[best[0]]);
    const float scale = p.weight_scale * (p.expert_scales == NONE ? 1 : l.vectors[p.expert_scales + expert]);
    if (threadIdx.x < p.top_k) scores[threadIdx.x] = score;
    __syncthreads();
    if (threadIdx.x >= p.top_k) return;
    float total = 1e-20f;
    u32 place = 0;
    for (u32 rank = 0; rank < p.top_k; rank++) total += scores[rank], place += best[rank] < expert;
    as<float2>(l.scratch + p.choices + 2 * (blockIdx.x * p.top_k + place)) = {float(expert), score / total * scale};
}

// Adds staged expert outputs to the sums of their rows, in the order given.
KERNEL(THREADS) weighted_sum(const Launch<WeightedSumParams, AnyShape> l) {
    const WeightedSumParams& p = l.p;
    const u32 lane = 4 * (blockIdx.x * THREADS + threadIdx.x);
    if (lane >= p.hidden_size) return;
    const SumRow own = (&as<SumRow>(l.tables + p.rows))[blockIdx.y];
    prefetch(l.tables + own.terms);
    await_inputs();
    float4& target = as<float4>(l.scratch + p.sums + own.row * p.hidden_size + lane);
    float4 sum = own.begun ? target : float4{};
    _Pragma("unroll 8") for (u32 term = 0; term < own.count; term++) {
        const auto [staged_row, given] = (&as<SumTerm>(l.tables + own.terms))[term];
        const float weight = p.choices == NONE ? given : l.scratch[p.choices + 2 * staged_row + 1];
        const float4 it = as<float4>(l.scratch + p.staged + staged_row * p.hidden_size + lane);
        sum = {fmaf(weight, it.x, sum.x), fmaf(weight, it.y, sum.y), fmaf(weight, it.z, sum.z), fmaf(weight, it.w, sum.w)};
    }
    target = sum;
}
