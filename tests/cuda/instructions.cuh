// Stands in for the kernels' header of this name, which says what each instruction does.

#pragma once

#include "builtins.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE inline
#define UNROLL

DEVICE float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

namespace emulator {

template <class Float>
u32 round_pair(Float low, Float high) {
    return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high)))
                                                        << 16;
}

// An `mma` in which each lane gives this many pairs of f16 to each of its two rows and its column.
template <u32 PAIRS>
[[gnu::noinline]] void mma(float (&sums)[4], const u32* upper, const u32* lower,
                           const u32* column) {
    struct Fragment {
        float rows[2][2 * PAIRS], column[2 * PAIRS];
    } own;
    for (u32 at = 0; at < 2 * PAIRS; at++) {
        auto term = [&](const u32* pairs) { return from_half(pairs[at / 2] >> at % 2 * 16); };
        own.rows[0][at] = term(upper), own.rows[1][at] = term(lower), own.column[at] = term(column);
    }
    const Fragment* warp = gather(own);
    const u32 g = lane / 4, t = lane % 4;
    for (u32 at = 0; at < 4; at++) {
        const Fragment *row = warp + 4 * g, *column = warp + 4 * (2 * t + at % 2);
        float sum = sums[at];
        for (u32 holder = 0; holder < 4; holder++) {
            for (u32 term = 0; term < 2 * PAIRS; term++) {
                sum += row[holder].rows[at / 2][term] * column[holder].column[term];
            }
        }
        sums[at] = sum;
    }
}

}  // namespace emulator

DEVICE u32 halves(float low, float high) { return emulator::round_pair(low, high); }

DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
    auto fma = [](u16 a, u16 b, u16 c) {
        return double(from_half(a)) * from_half(b) + from_half(c);
    };
    return emulator::round_pair(fma(a, b, c), fma(a >> 16, b >> 16, c >> 16));
}

DEVICE int dot_bytes(u32 a, u32 b, int sum) {
    using i8 = signed char;
    for (u32 shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
    return sum;
}

DEVICE float chosen(bool condition, float yes, float no) { return condition ? yes : no; }

template <class T>
DEVICE T exchange(T value, u32 bits) {
    const T* warp = emulator::gather(value);
    return warp[(emulator::lane ^ bits) % emulator::LANES];
}

// A card ignores a bad address here too.
DEVICE void prefetch(const void*) {}

// Kernels run one after another, and a copy ends at once.
DEVICE void await_inputs() {}
DEVICE void copy_async(uint4& target, const uint4& source) { target = source; }
DEVICE void await_copies() {}

DEVICE void multiply_tiles(float (&sums)[4], uint2 upper, uint2 lower, uint2 column) {
    emulator::mma<2>(sums, &upper.x, &lower.x, &column.x);
}
