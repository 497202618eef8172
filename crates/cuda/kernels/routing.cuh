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
    __shared__ u32 best[MAX_TOP_K];
    await_inputs();
    const TopKParams& p = l.p;
    const float* logits = l.scratch + p.logits + blockIdx.x * p.experts;
    // A score rises with its logit, so only biases can change the order.
    const float* ranked = logits;
    if (p.biases != NONE) {
        float* biased = l.scratch + p.logits + (gridDim.x + blockIdx.x) * p.experts;
        for (u32 expert = threadIdx.x; expert < p.experts; expert += THREADS) {
            biased[expert] = score_of(p, logits[expert], 0) + l.vectors[p.biases + expert];
        }
        ranked = biased;
        __syncthreads();
    }
    for (u32 expert = threadIdx.x; expert < p.experts; expert += THREADS) {
        const int key = sort_key(ranked[expert]);
        u32 rank = 0;
        _Pragma("unroll 16") for (u32 other = 0; other < p.experts; other++) {
            int rival = sort_key(ranked[other]);
            rank += rival > key || (rival == key && other < expert);
        }
        if (rank < p.top_k) best[rank] = expert;
    }
    __syncthreads();
    if (threadIdx.x >= p.top_k) return;

    auto weight = [&](u32 expert) { return score_of(p, logits[expert], logits[best[0]]); };
    const u32 expert = best[threadIdx.x];
    const float scale = p.weight_scale * (p.expert_scales == NONE ? 1 : l.vectors[p.expert_scales + expert]);
    float total = 1e-20f;
    u32 place = 0;
    for (u32 rank = 0; rank < p.top_k; rank++) {
        total += weight(best[rank]);
        place += best[rank] < expert;
    }
    as<float2>(l.scratch + p.choices + 2 * (blockIdx.x * p.top_k + place)) = {float(expert), weight(expert) / total * scale};
}

// Adds staged expert outputs to the sums of their rows, in the order given.
KERNEL(THREADS) weighted_sum(const Launch<WeightedSumParams, AnyShape> l) {
    const WeightedSumParams& p = l.p;
    const u32 lane = blockIdx.x * THREADS + threadIdx.x;
    if (lane >= p.hidden_size) return;
    const SumRow own = (&as<SumRow>(l.tables + p.rows))[blockIdx.y];
    prefetch(l.tables + own.terms);
    await_inputs();
    float& target = l.scratch[p.sums + own.row * p.hidden_size + lane];
    float sum = own.begun ? target : 0;
    _Pragma("unroll 8") for (u32 term = 0; term < own.count; term++) {
        const auto [staged_row, given] = (&as<SumTerm>(l.tables + own.terms))[term];
        const float weight = p.choices == NONE ? given : l.scratch[p.choices + 2 * staged_row + 1];
        sum = fmaf(weight, l.scratch[p.staged + staged_row * p.hidden_size + lane], sum);
    }
    target = sum;
}
