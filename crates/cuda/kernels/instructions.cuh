// The instructions that C++ has no words for.
//
// The PTX is for Turing. Comments in it mark the lines that a later architecture adds, and those
// that it drops, and `target.rs` applies them when a module is loaded.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define FROM_SM(number, line) "\n// from sm_" #number ": " line "\n"
#define BEFORE_SM(number, line) "\n" line " // before sm_" #number "\n"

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

// `condition ? yes : no`, which the compiler cannot turn into a branch.
DEVICE float chosen(bool condition, float yes, float no) {
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %1, %0, p; }" : "+f"(no) : "f"(yes), "r"(u32(condition)));
    return no;
}

// The value of the lane whose number differs by these bits.
template <class T>
DEVICE T exchange(T value, u32 bits) {
    return __shfl_xor_sync(0xffffffffu, value, bits);
}

DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// A kernel may start while those before it still run. Until it has called this, it may read only
// weights, vectors and tables, and write nothing. One block at least must call it.
DEVICE void await_inputs() {
    asm volatile(FROM_SM(90, "griddepcontrol.launch_dependents;") FROM_SM(90, "griddepcontrol.wait;") : : : "memory");
}

// Starts a copy from global to shared memory.
DEVICE void copy_async(uint4& target, const uint4& source) {
    asm volatile(BEFORE_SM(80, "{ .reg .b64 a, b; ld.global.v2.b64 {a, b}, [%1]; st.shared.v2.b64 [%0], {a, b}; }")
                 FROM_SM(80, "cp.async.cg.shared.global [%0], [%1], 16;")
                 :
                 : "r"(u32(__cvta_generic_to_shared(&target))), "l"(&source)
                 : "memory");
}

// Waits for this thread's copies.
DEVICE void await_copies() {
    asm volatile(FROM_SM(80, "cp.async.wait_all;") : : : "memory");
}

// A warp adds the product of a 16 by 16 and a 16 by 8 matrix of f16. With `g = lane / 4` and
// `t = lane % 4`, a lane gives the same four terms of rows `g` and `g + 8` and of column `g`.
// It gets columns `2t` and `2t + 1` of those two rows.
DEVICE void multiply_tiles(float (&sums)[4], uint2 upper, uint2 lower, uint2 column) {
#define MMA(shape, a, b) "mma.sync.aligned." shape ".row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {" a "}, {" b "}, {%0,%1,%2,%3};"
    asm volatile(BEFORE_SM(80, MMA("m16n8k8", "%4,%5", "%8") MMA("m16n8k8", "%6,%7", "%9"))
                 FROM_SM(80, MMA("m16n8k16", "%4,%5,%6,%7", "%8,%9"))
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y));
#undef MMA
}
