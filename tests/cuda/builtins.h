// What NVIDIA's compiler gives a kernel, as far as ours use it.

#pragma once

#include "threads.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time. A module has no other variables, so these make up its `.bss`.
#define __shared__ static

extern "C" [[gnu::visibility("hidden")]] char __bss_start[], _end[];

namespace emulator {

template <class Argument>
Argument argument_of(void (*)(Argument));

// The numbers are those that the PTX declares for the entry point.
template <auto FUNCTION, unsigned ARGUMENT_BYTES, unsigned THREADS>
constexpr Kernel describe(const char* name) {
    using Argument = decltype(argument_of(FUNCTION));
    static_assert(sizeof(Argument) == ARGUMENT_BYTES, "the PTX is stale: run scripts/make_ptx.py");
    auto run = [](const void* argument) { FUNCTION(*static_cast<const Argument*>(argument)); };
    return {name, run, ARGUMENT_BYTES, THREADS, __bss_start, _end};
}

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
    T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) Vector4 {
    T x, y, z, w;
};

}  // namespace emulator

using float2 = emulator::Vector2<float>;
using float4 = emulator::Vector4<float>;
using uint2 = emulator::Vector2<unsigned>;
using uint4 = emulator::Vector4<unsigned>;

inline void __syncthreads() { emulator::wait_for(emulator::BARRIER); }

template <class T>
T __ldg(const T* address) {
    return *address;
}

template <class A, class B>
auto min(A a, B b) {
    const decltype(a + b) x = a, y = b;
    return x < y ? x : y;
}

template <class A, class B>
auto max(A a, B b) {
    const decltype(a + b) x = a, y = b;
    return x > y ? x : y;
}

extern "C" {
float expf(float), log1pf(float), tanhf(float), erff(float), sqrtf(float), fabsf(float);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
}

inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline int __float2int_rn(float x) {
    if (__builtin_isnan(x)) return 0;
    return min(max(__builtin_rint(x), -0x1p31), 0x1p31 - 1);
}

inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return (static_cast<unsigned long long>(high) << 32 | low) >> min(shift, 32);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_rc(low, high, shift % 32);
}

inline int __clz(unsigned word) { return word == 0 ? 32 : __builtin_clz(word); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const auto bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned word = 0;
    for (unsigned at = 0; at < 4; at++)
        word |= (bytes >> 8 * (selector >> 4 * at & 7) & 255) << 8 * at;
    return word;
}
