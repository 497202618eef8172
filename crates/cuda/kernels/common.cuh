// Comes before every kernel. Offsets into `scratch` and `vectors` count floats.

#pragma once

#include "params.cuh"

constexpr u32 NONE = 0xffffffffu;
constexpr u32 WARP = 32;
// Of a block, unless its kernel says otherwise.
constexpr u32 THREADS = 256;

// Every kernel's only argument. `Shape` is what a model fixes, and `Parameters` the rest.
template <class Parameters, class Shape>
struct Launch {
    float* scratch;
    const float* vectors;
    const u32* tables;
    // A buffer of weights, or of KV caches.
    u8* data;
    union {
        Shape shape;
        u32 shape_words[6];
    };
    union {
        Parameters p;
        u32 parameter_words[27];
    };
};

// The entries of a cache that lie together.
constexpr u32 TILE = 64;
// Below any score.
constexpr float FLOOR = -1e30f;

struct AnyShape {};

// Takes the threads of a block, and may take the blocks that should fit on a multiprocessor. Without
// those the compiler spares registers, at the cost of loads in flight.
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void

template <class T>
DEVICE T& as(void* address) {
    return *static_cast<T*>(address);
}

template <class T>
DEVICE const T& as(const void* address) {
    return *static_cast<const T*>(address);
}

DEVICE u32 ceiling(u32 count, u32 unit) {
    return (count + unit - 1) / unit;
}

// Several lanes share the prefetching of some bytes.
DEVICE void prefetch(const void* start, u32 bytes, u32 lane, u32 lanes) {
    constexpr u32 LINE = 128;
    _Pragma("unroll 1") for (u32 at = LINE * lane; at < bytes; at += LINE * lanes) prefetch(static_cast<const u8*>(start) + at);
}

// A loop that starts `DEPTH` loads before it uses any, which the compiler does not do by itself.
// Past the end it loads the last index again, and tells `use` that the value does not count.
template <u32 DEPTH, class Load, class Use>
DEVICE void each_loaded(u32 start, u32 end, u32 step, Load load, Use use) {
    _Pragma("unroll 1") for (u32 first = start; first < end; first += DEPTH * step) {
        decltype(load(0)) values[DEPTH];
        UNROLL for (u32 at = 0; at < DEPTH; at++) values[at] = load(min(first + at * step, end - 1));
        UNROLL for (u32 at = 0; at < DEPTH; at++) use(values[at], min(first + at * step, end - 1), first + at * step < end);
    }
}

DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 operator*(float4 a, float b) {
    return a * float4{b, b, b, b};
}

DEVICE float dot(float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x)));
}

// As the instruction, but over 32 terms, of which a lane has eight.
DEVICE void multiply_tiles(float (&sums)[4], uint4 upper, uint4 lower, uint4 column) {
    multiply_tiles(sums, uint2{upper.x, upper.y}, uint2{lower.x, lower.y}, uint2{column.x, column.y});
    multiply_tiles(sums, uint2{upper.z, upper.w}, uint2{lower.z, lower.w}, uint2{column.z, column.w});
}

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

DEVICE float softplus(float x) {
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

// Orders all floats, NaN too, so that no two can share a rank by accident.
DEVICE int sort_key(float value) {
    int bits = __float_as_int(value);
    return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// Unlike `fminf` and `fmaxf`, this keeps a NaN, which is how the engine learns of damaged weights.
DEVICE float clamp(float x, float limit) {
    return x > limit ? limit : x < -limit ? -limit : x;
}

DEVICE u32 saturated_halves(float low, float high) {
    return halves(clamp(low, 65504), clamp(high, 65504));
}

// The sum over each `team` adjacent lanes. The whole warp must call it.
DEVICE float team_sum(float term, u32 team = WARP) {
    UNROLL for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
        if (distance < team) term += exchange(term, distance);
    }
    return term;
}

DEVICE float team_max(float term, u32 team = WARP) {
    UNROLL for (u32 distance = 1; distance < team; distance *= 2) term = fmaxf(term, exchange(term, distance));
    return term;
}

// The sums over the block, in a fixed order. It has at most BLOCK threads.
template <u32 BLOCK, u32 COUNT>
DEVICE void block_sums(float (&terms)[COUNT], u32 threads = BLOCK) {
    __shared__ float warps[COUNT][BLOCK / WARP];
    const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
    UNROLL for (u32 at = 0; at < COUNT; at++) {
        float sum = team_sum(terms[at]);
        if (thread % WARP == 0) warps[at][thread / WARP] = sum;
    }
    __syncthreads();
    UNROLL for (u32 at = 0; at < COUNT; at++) {
        const u32 warp = thread % (BLOCK / WARP);
        terms[at] = team_sum(warp < threads / WARP ? warps[at][warp] : 0, BLOCK / WARP);
    }
}

// What an RMS norm scales by, given each thread's sum of squares. A kernel may call it once.
template <u32 BLOCK = THREADS>
DEVICE float inverse_rms(float squares, u32 count, float epsilon, u32 threads = BLOCK) {
    float sums[1] = {squares};
    block_sums<BLOCK>(sums, threads);
    return rsqrtf(sums[0] / count + epsilon);
}
