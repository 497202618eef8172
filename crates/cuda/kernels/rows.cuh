// Kernels on whole rows of the residual.

#pragma once

#include "operand.cuh"

// A block norms or gates one row, and splits it into f16.
KERNEL(THREADS) materialize(const Launch<MaterializeParams, AnyShape> l) {
    await_inputs();
    const Operand operand{l.p.operand};
    const float* row = l.scratch + operand.row_at(blockIdx.x);
    float4 quads[2];
    float scale[1] = {}, unused = 0;
    for (u32 at = 8 * threadIdx.x; at < operand.columns && operand.norm != NONE; at += 8 * THREADS) {
        operand.octet(quads, operand.sources(row, l.vectors, at), scale[0]);
    }
    operand.into_scales<THREADS>(scale);
    uint4* target = &as<uint4>(l.scratch + l.p.output + blockIdx.x * operand.columns);
    for (u32 octet = threadIdx.x; octet < operand.columns / 8; octet += THREADS) {
        operand.octet(quads, operand.sources(row, l.vectors, 8 * octet), unused);
        const Split split(quads[0] * (scale[0] / HEADROOM), quads[1] * (scale[0] / HEADROOM));
        target[octet] = split.parts[0], target[operand.columns / 8 + octet] = split.parts[1];
    }
}

// A block adds the branches to one row of the residual.
KERNEL(THREADS) add_residual(const Launch<AddResidualParams, AnyShape> l) {
    // The quads that a thread has at a time. For most models those are all that it has.
    constexpr u32 OWN = 4, ROUND = 4 * OWN * THREADS;
    const AddResidualParams& p = l.p;
    float4 first[OWN], second[OWN], residual[OWN], first_norm[OWN], second_norm[OWN], norm[OWN];
    auto load = [&](float4 (&quads)[OWN], const float* buffer, u32 offset, u32 start, float absent) {
        UNROLL for (u32 at = 0; at < OWN; at++) {
            const u32 lane = start + 4 * (at * THREADS + threadIdx.x);
            quads[at] = {absent, absent, absent, absent};
            if (offset != NONE && lane < p.hidden_size) quads[at] = as<float4>(buffer + offset + lane);
        }
    };
    auto load_norms = [&](u32 start) {
        load(first_norm, l.vectors, p.first_norm, start, 1), load(second_norm, l.vectors, p.second_norm, start, 1);
        load(norm, l.vectors, p.norm, start, 1);
    };
    float* const rows = l.scratch + blockIdx.x * p.hidden_size;
    auto load_rows = [&](u32 start) {
        load(first, rows, p.first, start, 0), load(second, rows, p.second, start, 0);
        load(residual, rows, p.replaces ? NONE : p.residual, start, 0);
    };
    auto inverse = [&](u32 norm, float squares) { return norm == NONE ? 1 : rsqrtf(squares / p.hidden_size + p.epsilon); };
    load_norms(0);
    const float scale = p.residual_scale == NONE ? 1 : l.vectors[p.residual_scale];
    await_inputs();

    // The squares of the sum follow from those of its terms, so one pass does for all three norms.
    const float gate = p.gates == NONE ? 1 : sigmoid(l.scratch[p.gates + blockIdx.x]);
    float sums[5] = {};
    _Pragma("unroll 1") for (u32 start = 0; start < p.hidden_size; start += ROUND) {
        if (start > 0) load_norms(start);
        load_rows(start);
        UNROLL for (u32 at = 0; at < OWN; at++) {
            const float4 a = first[at] * first_norm[at], b = second[at] * second_norm[at];
            sums[0] += dot(first[at], first[at]), sums[1] += dot(second[at], second[at]);
            sums[2] += dot(a, a), sums[3] += dot(a, b), sums[4] += dot(b, b);
        }
    }
    block_sums<THREADS>(sums);
    const float a = gate * inverse(p.first_norm, sums[0]), b = inverse(p.second_norm, sums[1]);
    const float branch_scale = p.branch_scale * inverse(p.norm, fabsf(a * a * sums[2] + 2 * a * b * sums[3] + b * b * sums[4]));
    _Pragma("unroll 1") for (u32 start = 0; start < p.hidden_size; start += ROUND) {
        if (p.hidden_size > ROUND) load_norms(start), load_rows(start);
        UNROLL for (u32 at = 0; at < OWN; at++) {
            const u32 lane = start + 4 * (at * THREADS + threadIdx.x);
            const float4 sum = first[at] * first_norm[at] * a + second[at] * second_norm[at] * b;
            if (lane < p.hidden_size) as<float4>(rows + p.residual + lane) = (residual[at] + sum * norm[at] * branch_scale) * scale;
        }
    }
}
