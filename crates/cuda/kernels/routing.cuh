// Choosing experts, and summing their outputs. A choice is an expert's number and its routing weight.

#pragma once

#include "common.cuh"

constexpr u32 MAX_TOP_K = 64;

enum Scoring : u32 { EXPONENTIAL, SIGMOID, ROOT_OF_SOFTPLUS };

DEVICE float score_of(const TopKParams& p, float logit, float peak) {
    if (p.scoring == EXPONENTIAL) return expf((logit - peak) * p.scale);
    return p.scoring == SIGMOID ? 1 / (1 + expf(-logit * p.scale)) : sqrtf(softplus(logit * p.scale));
}

// A warp takes one row, and finds its experts one after another.
KERNEL(WARP, 1) top_k(const Launch<TopKParams, AnyShape> l) {
    __shared__ u32 best[MAX_TOP_K];
    __shared__ float scores[MAX_TOP_K];
    const TopKParams& p = l.p;
    if (p.expert_scales != NONE) prefetch(l.vectors + p.expert_scales, 4 * p.experts, threadIdx.x, WARP);
    await_inputs();

    // A score rises with its logit, so only biases can change the order.
    const float* logits = l.scratch + p.logits + blockIdx.x * p.experts;
    float* ranked = l.scratch + p.logits + (p.biases == NONE ? blockIdx.x : gridDim.x + blockIdx.x) * p.experts;
    for (u32 expert = threadIdx.x; expert < p.experts && p.biases != NONE; expert += WARP) {
        ranked[expert] = score_of(p, logits[expert], 0) + l.vectors[p.biases + expert];
    }
    // No two keys are equal, since the lower expert wins a tie. Each lane keeps its best two.
    u64 own[2] = {}, last = ~0ull;
    auto value_of = [&](u32 expert) { return ranked[expert]; };
    auto scan = [&] {
        own[0] = own[1] = 0;
        each_loaded<4>(threadIdx.x, p.experts, WARP, value_of, [&](float value, u32 expert, bool counts) {
            u64 key = u64(u32(sort_key(value)) ^ 0x80000000u) << 32 | (NONE - 1 - expert);
            key *= counts & (key < last);
            own[1] = max(own[1], min(own[0], key)), own[0] = max(own[0], key);
        });
    };
    _Pragma("unroll 1") for (u32 rank = 0; rank < p.top_k; rank++) {
        if (own[0] == 0) scan();
        last = own[0];
        UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) last = max(last, exchange(last, distance));
        if (own[0] == last) best[rank] = NONE - 1 - u32(last), own[0] = own[1], own[1] = 0;
    }
    __syncthreads();

    for (u32 rank = threadIdx.x; rank < p.top_k; rank += WARP) scores[rank] = score_of(p, logits[best[rank]], logits[best[0]]);
    __syncthreads();
    for (u32 rank = threadIdx.x; rank < p.top_k; rank += WARP) {
        const u32 expert = best[rank];
        const float scale = p.weight_scale * (p.expert_scales == NONE ? 1 : l.vectors[p.expert_scales + expert]);
        float total = 1e-20f;
        u32 place = 0;
        for (u32 other = 0; other < p.top_k; other++) total += scores[other], place += best[other] < expert;
        as<float2>(l.scratch + p.choices + 2 * (blockIdx.x * p.top_k + place)) = {float(expert), scores[rank] / total * scale};
    }
}

// Adds staged expert outputs to the sums of their rows, in the order given.
KERNEL(2 * WARP, 1) weighted_sum(const Launch<WeightedSumParams, AnyShape> l) {
    const WeightedSumParams& p = l.p;
    const u32 lane = 4 * (blockIdx.x * 2 * WARP + threadIdx.x);
    if (lane >= p.hidden_size) return;
    const SumRow own = (&as<SumRow>(l.tables + p.rows))[blockIdx.y];
    prefetch(l.tables + own.terms);
    await_inputs();
    float4& target = as<float4>(l.scratch + p.sums + own.row * p.hidden_size + lane);
    float4 sum = own.begun ? target : float4{};
    struct Term {
        float weight;
        float4 values;
    };
    auto term_at = [&](u32 term) {
        const auto [staged_row, given] = (&as<SumTerm>(l.tables + own.terms))[term];
        const float weight = p.choices == NONE ? given : l.scratch[p.choices + 2 * staged_row + 1];
        return Term{weight, as<float4>(l.scratch + p.staged + staged_row * p.hidden_size + lane)};
    };
    each_loaded<8>(0, own.count, 1, term_at, [&](Term it, u32, bool counts) {
        auto add = [&](float value, float sum) { return chosen(counts, fmaf(it.weight, value, sum), sum); };
        sum = {add(it.values.x, sum.x), add(it.values.y, sum.y), add(it.values.z, sum.z), add(it.values.w, sum.w)};
    });
    target = sum;
}
