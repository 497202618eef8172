// Choosing experts, and summing their outputs. A choice is an expert's number and its share.

#pragma once

#include "common.cuh"

constexpr u32 MAX_TOP = 64;

struct Choose {
    u32 logits, experts, top;
    float scale;
    // A factor for each expert's share, or NONE.
    u32 expert_scales, choices;
};

// Orders all floats, NaN too, so that no two experts can share a rank.
DEVICE int sort_key(float logit) {
    int bits = __float_as_int(logit);
    return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// A block takes one row. An expert's rank is the number of those that beat it.
KERNEL(THREADS) choose(const Launch<Choose, Shapeless> l) {
    __shared__ u32 best[MAX_TOP];
    const Choose& p = l.p;
    const float* logits = l.scratch + p.logits + blockIdx.x * p.experts;
    for (u32 expert = threadIdx.x; expert < p.experts; expert += THREADS) {
        const int key = sort_key(logits[expert]);
        u32 rank = 0;
        _Pragma("unroll 16") for (u32 other = 0; other < p.experts; other++) {
            int rival = sort_key(logits[other]);
            rank += rival > key || (rival == key && other < expert);
        }
        if (rank < p.top) best[rank] = expert;
    }
    __syncthreads();
    if (threadIdx.x >= p.top) return;

    auto weight = [&](u32 expert) { return expf((logits[expert] - logits[best[0]]) * p.scale); };
    const u32 expert = best[threadIdx.x];
    const float scale = p.expert_scales == NONE ? 1 : l.vectors[p.expert_scales + expert];
    float total = 0;
    u32 place = 0;
    for (u32 rank = 0; rank < p.top; rank++) {
        total += weight(best[rank]);
        place += best[rank] < expert;
    }
    as<float2>(l.scratch + p.choices + 2 * (blockIdx.x * p.top + place)) = {float(expert), weight(expert) / total * scale};
}

struct Fold {
    // A table of `Sum`.
    u32 rows, staged, sums, width;
    // Where the scratch has the share of each staged row, or NONE if the terms have them.
    u32 choices;
};

struct Sum {
    // `terms` is a table of `count` staged rows, each with its share.
    u32 row, terms, count, begun;
};

// Adds staged expert outputs to the sums of their rows, in the order given.
KERNEL(THREADS) fold(const Launch<Fold, Shapeless> l) {
    const Fold& p = l.p;
    const u32 lane = blockIdx.x * THREADS + threadIdx.x;
    if (lane >= p.width) return;
    const Sum own = (&as<Sum>(l.tables + p.rows))[blockIdx.y];
    float& target = l.scratch[p.sums + own.row * p.width + lane];
    float sum = own.begun ? target : 0;
    _Pragma("unroll 8") for (u32 term = 0; term < own.count; term++) {
        const u32* pair = l.tables + own.terms + 2 * term;
        float share = p.choices == NONE ? __uint_as_float(pair[1]) : l.scratch[p.choices + 2 * pair[0] + 1];
        sum = fmaf(share, l.scratch[p.staged + pair[0] * p.width + lane], sum);
    }
    target = sum;
}
