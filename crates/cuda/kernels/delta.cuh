// The gated delta net. Its state is each head's matrix by value lane, and then the last inputs, as f32.

#pragma once

#include "common.cuh"

constexpr u32 MAX_TAPS = 8, MAX_KEY_SIZE = 256;
// Added to the square of a query's or a key's length.
constexpr float LENGTH_EPSILON = 1e-6f;

struct DeltaHeads {
    u32 key_heads, key_size, value_heads, value_size, taps, alternating;

    DEVICE u32 key_width() const {
        return key_heads * key_size;
    }

    DEVICE u32 value_width() const {
        return value_heads * value_size;
    }

    DEVICE u32 channels() const {
        return 2 * key_width() + value_width();
    }
};

// A thread takes one channel through a run of rows, in place.
KERNEL(THREADS) conv(const Launch<ConvParams, DeltaHeads> l) {
    await_inputs();
    const u32 channel = blockIdx.x * THREADS + threadIdx.x, channels = l.shape.channels(), taps = l.shape.taps;
    if (channel >= channels) return;
    float* history = &as<float>(l.data + 16ull * l.p.state) + l.shape.key_size * l.shape.value_width() + channel;
    // Both by age.
    float window[MAX_TAPS] = {}, weights[MAX_TAPS] = {};
    UNROLL for (u32 age = 0; age < MAX_TAPS; age++) {
        if (age < taps) weights[age] = l.vectors[l.p.weights + (taps - 1 - age) * channels + channel];
        if (age + 1 < taps && !l.p.fresh) window[age] = history[age * channels];
    }
    for (u32 row = 0; row < l.p.rows; row++) {
        float& value = l.scratch[l.p.qkv + row * channels + channel];
        UNROLL for (u32 age = MAX_TAPS - 1; age > 0; age--) window[age] = age < taps ? window[age - 1] : 0;
        window[0] = value;
        float sum = 0;
        UNROLL for (u32 age = 0; age < MAX_TAPS; age++) sum += window[age] * weights[age];
        value = sum * sigmoid(sum);
    }
    UNROLL for (u32 age = 0; age < MAX_TAPS; age++) {
        if (age + 1 < taps && l.p.commits) history[age * channels] = window[age];
    }
}

// A warp takes one value lane of one head through a run of rows.
KERNEL(THREADS) delta_rule(const Launch<DeltaRuleParams, DeltaHeads> l) {
    constexpr u32 OWN = MAX_KEY_SIZE / WARP;
    await_inputs();
    const DeltaRuleParams& p = l.p;
    const DeltaHeads& s = l.shape;
    const u32 value_lane = (blockIdx.x * THREADS + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (value_lane >= s.value_width()) return;
    const u32 head = value_lane / s.value_size;
    const u32 key_head = s.alternating ? head % s.key_heads : head / (s.value_heads / s.key_heads);
    float* state = &as<float>(l.data + 16ull * l.p.state) + value_lane * s.key_size + lane;
    auto has = [&](u32 at) { return at * WARP + lane < s.key_size; };

    float column[OWN];
    UNROLL for (u32 at = 0; at < OWN; at++) column[at] = has(at) && !p.fresh ? state[at * WARP] : 0;
    for (u32 row = 0; row < p.rows; row++) {
        const float* qkv = l.scratch + p.qkv + row * s.channels();
        const float* own = qkv + key_head * s.key_size + lane;
        float query[OWN], key[OWN], held = 0, query_squares = 0, key_squares = 0;
        UNROLL for (u32 at = 0; at < OWN; at++) {
            query[at] = has(at) ? own[at * WARP] : 0, key[at] = has(at) ? own[s.key_width() + at * WARP] : 0;
            held += column[at] * key[at], query_squares += query[at] * query[at], key_squares += key[at] * key[at];
        }
        const float rate = l.scratch[p.decays + row * s.value_heads + head] + l.vectors[p.decay_biases + head];
        const float decay = expf(l.vectors[p.decay_rates + head] * softplus(rate));
        const float beta = sigmoid(l.scratch[p.betas + row * s.value_heads + head]);
        const float key_scale = rsqrtf(team_sum(key_squares) + LENGTH_EPSILON);
        const float query_scale = rsqrtf((team_sum(query_squares) + LENGTH_EPSILON) * s.key_size);
        const float value = qkv[2 * s.key_width() + value_lane];
        const float change = beta * (value - decay * team_sum(held) * key_scale) * key_scale;
        float output = 0;
        UNROLL for (u32 at = 0; at < OWN; at++) {
            column[at] = column[at] * decay + key[at] * change;
            output += column[at] * query[at];
        }
        output = team_sum(output);
        if (lane == 0) l.scratch[p.output + row * s.value_width() + value_lane] = output * query_scale;
    }
    UNROLL for (u32 at = 0; at < OWN; at++) {
        if (has(at) && p.commits) state[at * WARP] = column[at];
    }
}

// A block norms and gates one value head of one row, in place.
KERNEL(THREADS) gated_norm(const Launch<GatedNormParams, DeltaHeads> l) {
    await_inputs();
    const u32 size = l.shape.value_size, head = blockIdx.y * l.shape.value_width() + blockIdx.x * size;
    float* values = l.scratch + l.p.values + head;
    float squares = 0;
    for (u32 lane = threadIdx.x; lane < size; lane += THREADS) squares += values[lane] * values[lane];
    const float inverse = inverse_rms(squares, size, l.p.epsilon);
    for (u32 lane = threadIdx.x; lane < size; lane += THREADS) {
        float gate = l.scratch[l.p.gates + head + lane];
        values[lane] *= inverse * l.vectors[l.p.weights + lane] * (l.p.sigmoid_gate ? 1 : gate) * sigmoid(gate);
    }
}
