// The rows that a matrix multiplies, normed or gated as they are read.

#pragma once

#include "common.cuh"

// A materialized row is divided by this, because trained models have activations beyond the range of f16.
constexpr float HEADROOM = 16;

// Eight floats as f16, and what that rounding lost. A materialized row has all its first parts, and
// then all its second ones.
struct Split {
    uint4 parts[2];

    DEVICE Split(float4 first, float4 last) {
        pair(first.x, first.y, &uint4::x), pair(first.z, first.w, &uint4::y);
        pair(last.x, last.y, &uint4::z), pair(last.z, last.w, &uint4::w);
    }

    DEVICE void pair(float low, float high, u32 uint4::*word) {
        u32 near = parts[0].*word = saturated_halves(low, high);
        parts[1].*word = halves(low - from_half(near), high - from_half(near >> 16));
    }
};

struct Operand : OperandParams {
    DEVICE u32 row_at(u32 row) const {
        return start + row * columns * (up ? 2 : 1);
    }

    // Four values of a row. A norm's own scale is left out, and their squares are summed for it.
    DEVICE float4 quad(const float* row, const float* vectors, u32 column, float& squares) const {
        if (up == 1) {
            float4 a = as<float4>(row + 2 * column), b = as<float4>(row + 2 * column + 4);
            return {gate(a.x, a.y), gate(a.z, a.w), gate(b.x, b.y), gate(b.z, b.w)};
        }
        float4 a = as<float4>(row + column);
        if (up) {
            float4 b = as<float4>(row + column + up);
            return {gate(a.x, b.x), gate(a.y, b.y), gate(a.z, b.z), gate(a.w, b.w)};
        }
        squares += dot(a, a);
        return norm == NONE ? a : a * as<float4>(vectors + norm + column);
    }

    // Turns each thread's sums of squares into those scales. A kernel may call it once.
    template <u32 BLOCK, u32 COUNT>
    DEVICE void into_scales(float (&squares)[COUNT]) const {
        if (norm != NONE) block_sums<BLOCK>(squares);
        UNROLL for (float& it : squares) it = norm == NONE ? 1 : rsqrtf(it / columns + epsilon);
    }

    DEVICE float gate(float x, float up_value) const {
        x = x > limit ? limit : x;
        return x * sigmoid(x * (linear_term + cubic_term * x * x)) * (clamp(up_value, limit) + shift);
    }
};
