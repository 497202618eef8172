// Kernels on the head's logits.

#pragma once

#include "common.cuh"

// The tokens of a chunk, and the chunks of a shortlist.
constexpr u32 CHUNK = 128, LISTED = 64;

// Scales logits, and then limits them with a tanh if there is a cap.
KERNEL(THREADS) softcap(const Launch<SoftcapParams, AnyShape> l) {
    await_inputs();
    const u32 token = blockIdx.x * THREADS + threadIdx.x;
    if (token >= l.p.vocabulary) return;
    float& logit = l.scratch[l.p.logits + blockIdx.y * l.p.vocabulary + token];
    const float scaled = logit * l.p.scale;
    logit = l.p.cap != 0 && isfinite(scaled) ? l.p.cap * tanhf(scaled / l.p.cap) : scaled;
}

// A lane's part of the chunk that its warp takes.
struct OwnChunk {
    u32 number, lane;
    float logits[CHUNK / WARP];
    // The row's.
    float *peaks, *weights;

    DEVICE OwnChunk(const Launch<ShortlistParams, AnyShape>& l)
        : number((blockIdx.x * THREADS + threadIdx.x) / WARP), lane(threadIdx.x % WARP),
          peaks(l.scratch + l.p.summaries + 2 * blockIdx.y * l.p.chunks), weights(peaks + l.p.chunks) {
        UNROLL for (u32 at = 0; at < CHUNK / WARP; at++) {
            const u32 token = number * CHUNK + at * WARP + lane;
            logits[at] = token < l.p.vocabulary ? l.scratch[l.p.logits + blockIdx.y * l.p.vocabulary + token] : FLOOR;
        }
    }
};

KERNEL(THREADS) summarize(const Launch<ShortlistParams, AnyShape> l) {
    await_inputs();
    const OwnChunk own(l);
    float peak = FLOOR, weight = 0, faults = 0;
    UNROLL for (float logit : own.logits) peak = fmaxf(peak, logit), faults += !isfinite(logit);
    peak = team_max(peak);
    UNROLL for (float logit : own.logits) weight += expf(logit - peak);
    weight = team_sum(weight), faults = team_sum(faults);
    if (own.lane > 0 || own.number >= l.p.chunks) return;
    own.peaks[own.number] = peak, own.weights[own.number] = faults > 0 ? -1 : weight;
}

// A chunk's rank is the number of those that beat it. The first one's warp also sums the weights.
KERNEL(THREADS, 4) shortlist(const Launch<ShortlistParams, AnyShape> l) {
    constexpr u32 DEPTH = 16;
    await_inputs();
    const OwnChunk own(l);
    if (own.number >= l.p.chunks) return;
    const float peak = own.peaks[own.number];
    auto peak_of = [&](u32 other) { return own.peaks[other]; };
    u32 rank = 0;
    // Most chunks are soon seen to be out of the list.
    _Pragma("unroll 1") for (u32 start = 0; start < l.p.chunks; start += DEPTH * WARP) {
        float beaten = 0;
        each_loaded<DEPTH>(start + own.lane, min(start + DEPTH * WARP, l.p.chunks), WARP, peak_of, [&](float it, u32 other, bool counts) {
            beaten += counts & ((it > peak) | ((it == peak) & (other < own.number)));
        });
        rank += team_sum(beaten);
        if (rank >= LISTED) return;
    }
    float *output = l.scratch + l.p.output + blockIdx.y * l.p.stride, *listed = output + 1 + rank * (1 + CHUNK);
    if (own.lane == 0) listed[0] = own.number;
    UNROLL for (u32 at = 0; at < CHUNK / WARP; at++) listed[1 + at * WARP + own.lane] = own.logits[at];
    if (rank > 0) return;

    float total = 0, faults = 0;
    auto summary = [&](u32 other) { return float2{own.peaks[other], own.weights[other]}; };
    each_loaded<DEPTH>(own.lane, l.p.chunks, WARP, summary, [&](float2 it, u32, bool counts) {
        total += chosen(counts, it.y * __expf(it.x - peak), 0), faults += it.y < 0;
    });
    total = team_sum(total), faults = team_sum(faults);
    if (own.lane == 0) output[0] = faults > 0 ? -1 : total;
}
