// Kernels on whole rows of the residual stream, and of logits.

#pragma once

#include "operand.cuh"

// These are a chain of dependent loads, so a thread should have one turn.
constexpr u32 ROW_THREADS = 1024;

struct Expand {
    Operand operand;
    u32 target;
};

// A block norms or gates one row.
KERNEL(THREADS) expand(const Launch<Expand, Shapeless> l) {
    const Operand& operand = l.p.operand;
    const float* row = l.scratch + operand.row_at(blockIdx.x);
    float* target = l.scratch + l.p.target + blockIdx.x * operand.columns;
    float squares = 0;
    for (u32 at = 4 * threadIdx.x; at < operand.columns; at += 4 * THREADS) {
        as<float4>(target + at) = operand.quad(row, l.vectors, at, squares);
    }
    if (operand.norm == NONE) return;
    const float scale = operand.scale<THREADS>(squares);
    for (u32 at = 4 * threadIdx.x; at < operand.columns; at += 4 * THREADS) {
        as<float4>(target + at) = as<float4>(target + at) * scale;
    }
}

// stream = (stream + share * N(sigmoid(gate) * N(first) + N(second); norm)) * scale.
// Any of the branches, norms, gates and the scale may be NONE.
struct Merge {
    u32 stream, width;
    float epsilon;
    u32 first, first_norm, gates, second, second_norm, norm;
    float share;
    u32 scale;
};

// A block takes one row.
KERNEL(ROW_THREADS) merge(const Launch<Merge, Shapeless> l) {
    const Merge& p = l.p;
    auto each_quad = [&](auto work) {
        for (u32 at = 4 * threadIdx.x; at < p.width; at += 4 * ROW_THREADS) work(at);
    };
    auto row = [&](u32 start, u32 at) {
        return start == NONE ? float4{} : as<float4>(l.scratch + start + blockIdx.x * p.width + at);
    };
    auto weights = [&](u32 norm, u32 at) { return norm == NONE ? float4{1, 1, 1, 1} : as<float4>(l.vectors + norm + at); };
    auto inverse = [&](u32 norm, float squares) { return norm == NONE ? 1 : rsqrtf(squares / p.width + p.epsilon); };

    // The squares of the sum follow from those of its terms, so one pass does for all three norms.
    float sums[5] = {};
    each_quad([&](u32 at) {
        float4 a = row(p.first, at), b = row(p.second, at);
        sums[0] += dot(a, a), sums[1] += dot(b, b);
        a = a * weights(p.first_norm, at), b = b * weights(p.second_norm, at);
        sums[2] += dot(a, a), sums[3] += dot(a, b), sums[4] += dot(b, b);
        prefetch(l.scratch + p.stream + blockIdx.x * p.width + at);
        if (p.norm != NONE) prefetch(l.vectors + p.norm + at);
    });
    const float gate = p.gates == NONE ? 1 : sigmoid(l.scratch[p.gates + blockIdx.x]);
    const float scale = p.scale == NONE ? 1 : l.vectors[p.scale];
    block_sums<ROW_THREADS>(sums);
    const float a = gate * inverse(p.first_norm, sums[0]), b = inverse(p.second_norm, sums[1]);
    const float share = p.share * inverse(p.norm, fabsf(a * a * sums[2] + 2 * a * b * sums[3] + b * b * sums[4]));
    each_quad([&](u32 at) {
        float4 sum = row(p.first, at) * weights(p.first_norm, at) * a + row(p.second, at) * weights(p.second_norm, at) * b;
        float4& stream = as<float4>(l.scratch + p.stream + blockIdx.x * p.width + at);
        stream = (stream + sum * weights(p.norm, at) * share) * scale;
    });
}

struct Soften {
    u32 logits, vocabulary;
    float scale, cap;
};

// Scales logits, and then limits them with a tanh if there is a cap.
KERNEL(THREADS) soften(const Launch<Soften, Shapeless> l) {
    const u32 token = blockIdx.x * THREADS + threadIdx.x;
    if (token >= l.p.vocabulary) return;
    float& logit = l.scratch[l.p.logits + blockIdx.y * l.p.vocabulary + token];
    const float scaled = logit * l.p.scale;
    logit = l.p.cap != 0 && isfinite(scaled) ? l.p.cap * tanhf(scaled / l.p.cap) : scaled;
}
