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

    // What eight values of a row are made from: themselves and a norm's weights, or gates and up values.
    struct Sources {
        float4 a, b, c, d;
    };

    DEVICE Sources sources(const float* row, const float* vectors, u32 column) const {
        const float* first = row + (up == 1 ? 2 * column : column);
        const float* second = up == 1 ? first + 8 : up ? first + up : vectors + norm + column;
        Sources it = {as<float4>(first), as<float4>(first + 4), {1, 1, 1, 1}, {1, 1, 1, 1}};
        if (up || norm != NONE) it.c = as<float4>(second), it.d = as<float4>(second + 4);
        return it;
    }

    // Those values. A norm's own scale is left out, and their squares are summed for it.
    DEVICE void octet(float4 (&quads)[2], const Sources& sources, float& squares) const {
        const auto [a, b, c, d] = sources;
        if (up == 0) {
            squares += dot(a, a) + dot(b, b);
            quads[0] = a * c, quads[1] = b * d;
            return;
        }
        const bool alternate = up == 1;
        quads[0] = gate(alternate ? float4{a.x, a.z, b.x, b.z} : a, alternate ? float4{a.y, a.w, b.y, b.w} : c);
        quads[1] = gate(alternate ? float4{c.x, c.z, d.x, d.z} : b, alternate ? float4{c.y, c.w, d.y, d.w} : d);
    }

    // Turns each thread's sums of squares into those scales. A kernel may call it once.
    template <u32 BLOCK, u32 COUNT>
    DEVICE void into_scales(float (&squares)[COUNT]) const {
        if (norm != NONE) block_sums<BLOCK>(squares);
        UNROLL for (float& it : squares) it = norm == NONE ? 1 : rsqrtf(it / columns + epsilon);
    }

    DEVICE float4 gate(float4 x, float4 ups) const {
        return {gate(x.x, ups.x), gate(x.y, ups.y), gate(x.z, ups.z), gate(x.w, ups.w)};
    }

    DEVICE float gate(float x, float up_value) const {
        x = x > limit ? limit : x;
        return x * sigmoid(x * (linear_term + cubic_term * x * x)) * (clamp(up_value, limit) + shift);
    }
};
