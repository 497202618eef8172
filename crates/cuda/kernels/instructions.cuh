// The instructions that C++ has no words for. Turing has them all.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

DEVICE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u32 halves(float low, float high) {
    u32 pair;
    asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
    return pair;
}

// `a * b + c`, for pairs of f16.
DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// Adds the products of four signed bytes.
DEVICE int dot_bytes(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// The value of the lane whose number differs by these bits.
template <class T>
DEVICE T exchange(T value, u32 bits) {
    return __shfl_xor_sync(0xffffffffu, value, bits);
}

DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// A warp adds the product of a 16 by 8 and an 8 by 8 matrix of f16. With `g = lane / 4` and
// `t = lane % 4`, a lane gives terms `2t` and `2t + 1` of rows `g` and `g + 8` and of column `g`.
// It gets columns `2t` and `2t + 1` of those two rows.
DEVICE void multiply_tiles(float (&sums)[4], u32 upper, u32 lower, u32 column) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(upper), "r"(lower), "r"(column));
}

// The same over 32 terms, of which a lane has eight adjacent ones. Their order is of no account.
DEVICE void multiply_tiles(float (&sums)[4], uint4 upper, uint4 lower, uint4 column) {
    multiply_tiles(sums, upper.x, lower.x, column.x);
    multiply_tiles(sums, upper.y, lower.y, column.y);
    multiply_tiles(sums, upper.z, lower.z, column.z);
    multiply_tiles(sums, upper.w, lower.w, column.w);
}
