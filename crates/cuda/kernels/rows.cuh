// Kernels on whole rows of the residual.

#pragma once

#include "operand.cuh"

// These are a chain of dependent loads, so a thread should have one turn.
constexpr u32 ROW_THREADS = 1024;

// A block norms or gates one row, and splits it into f16.
KERNEL(THREADS) materialize(const Launch<MaterializeParams, AnyShape> l) {
    await_inputs();
    const Operand operand{l.p.operand};
    const float* row = l.scratch + operand.row_at(blockIdx.x);
    float scale[1] = {}, unused = 0;
    for (u32 at = 4 * threadIdx.x; at < operand.columns && operand.norm != NONE; at += 4 * THREADS) {
        operand.quad(row, l.vectors, at, scale[0]);
    }
    operand.into_scales<THREADS>(scale);
    auto quad = [&](u32 at) { return operand.quad(row, l.vectors, at, unused) * (scale[0] / HEADROOM); };
    uint4* target = &as<uint4>(l.scratch + l.p.output + blockIdx.x * operand.columns);
    for (u32 octet = threadIdx.x; octet < operand.columns / 8; octet += THREADS) {
        const Split split(quad(8 * octet), quad(8 * octet + 4));
        target[octet] = split.parts[0], target[operand.columns / 8 + octet] = split.parts[1];
    }
}

// A block adds the branches to one row of the residual.
KERNEL(ROW_THREADS) add_residual(const Launch<AddResidualParams, AnyShape> l) {
    const AddResidualParams& p = l.p;
    auto each_quad = [&](auto work) {
        for (u32 at = 4 * threadIdx.x; at < p.hidden_size; at += 4 * ROW_THREADS) work(at);
    };
    auto row = [&](u32 start, u32 at) {
        return start == NONE ? float4{} : as<float4>(l.scratch + start + blockIdx.x * p.hidden_size + at);
    };
    auto weights = [&](u32 norm, u32 at) { return norm == NONE ? float4{1, 1, 1, 1} : as<float4>(l.vectors + norm + at); };
    auto inverse = [&](u32 norm, float squares) { return norm == NONE ? 1 : rsqrtf(squares / p.hidden_size + p.epsilon); };

    each_quad([&](u32 at) {
        auto fetch = [&](u32 norm) { if (norm != NONE) prefetch(l.vectors + norm + at); };
        fetch(p.first_norm), fetch(p.second_norm), fetch(p.norm);
    });
    await_inputs();

    // The squares of the sum follow from those of its terms, so one pass does for all three norms.
    float sums[5] = {};
    each_quad([&](u32 at) {
        float4 a = row(p.first, at), b = row(p.second, at);
        sums[0] += dot(a, a), sums[1] += dot(b, b);
        a = a * weights(p.first_norm, at), b = b * weights(p.second_norm, at);
        sums[2] += dot(a, a), sums[3] += dot(a, b), sums[4] += dot(b, b);
    });
    const float gate = p.gates == NONE ? 1 : sigmoid(l.scratch[p.gates + blockIdx.x]);
    const float scale = p.residual_scale == NONE ? 1 : l.vectors[p.residual_scale];
    block_sums<ROW_THREADS>(sums);
    const float a = gate * inverse(p.first_norm, sums[0]), b = inverse(p.second_norm, sums[1]);
    const float branch_scale = p.branch_scale * inverse(p.norm, fabsf(a * a * sums[2] + 2 * a * b * sums[3] + b * b * sums[4]));
    each_quad([&](u32 at) {
        float4 sum = row(p.first, at) * weights(p.first_norm, at) * a + row(p.second, at) * weights(p.second_norm, at) * b;
        float4& residual = as<float4>(l.scratch + p.residual + blockIdx.x * p.hidden_size + at);
        residual = ((p.replaces ? float4{} : residual) + sum * weights(p.norm, at) * branch_scale) * scale;
    });
}
