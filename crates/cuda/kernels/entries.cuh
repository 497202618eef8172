// The operations of a graph that store or read the entries of a cache, which are f16.

#pragma once

#include "views.cuh"

constexpr u32 MAX_ENTRY_SIZE = 1024, MAX_SUMMERS = 16;

// A thread stores two lanes.
KERNEL(THREADS) store_entries(const Launch<StoreParams, AnyShape> l) {
    await_inputs();
    const Cache cache(l, l.p.cache, blockIdx.y);
    const u32 lane = 2 * (blockIdx.x * THREADS + threadIdx.x);
    if (lane >= cache.width || (cache.position + 1) % l.p.cache.period) return;
    auto input = [&](u32 lane) { return value_of(l, l.p.input, blockIdx.y, 0, lane); };
    as<u32>(cache.entry(cache.end - 1) + lane) = saturated_halves(input(lane), input(lane + 1));
}

// A thread takes one lane through the taps.
KERNEL(THREADS) pool_entries(const Launch<PoolParams, AnyShape> l) {
    await_inputs();
    const PoolParams& p = l.p;
    const Cache cache(l, p.cache, blockIdx.y);
    const u32 lane = blockIdx.x * THREADS + threadIdx.x;
    if (lane >= p.lanes) return;
    float sum = 0, peak = FLOOR, total = 0;
    for (u32 tap = 0; tap < p.taps && (cache.position + 1) % p.period == 0; tap++) {
        const u32 age = (p.taps - 1 - tap) * p.dilation;
        if (age > cache.position) continue;
        const u16* entry = cache.entry(cache.position - age);
        if (!p.gated) {
            sum += from_half(entry[lane]) * (p.weights == NONE ? 1.0f / p.taps : l.vectors[p.weights + tap * p.lanes + lane]);
            continue;
        }
        const u32 own = tap / p.period * p.lanes + lane, half = cache.width / 2;
        const float score = from_half(entry[half + own]) + l.vectors[p.weights + tap % p.period * half + own];
        const float highest = fmaxf(peak, score), fade = expf(peak - highest), weight = expf(score - highest);
        sum = sum * fade + from_half(entry[own]) * weight, total = total * fade + weight, peak = highest;
    }
    l.scratch[p.output + blockIdx.y * p.lanes + lane] = total > 0 ? sum / total : sum;
}

DEVICE float lane_of(uint4 octet, u32 lane) {
    const u32 pairs[4] = {octet.x, octet.y, octet.z, octet.w};
    return from_half(pairs[lane / 2] >> lane % 2 * 16);
}

DEVICE float dot_entry(const float* query, const u16* key, u32 size) {
    float sum = 0;
    each_loaded<8>(0, size / 8, 1, [&](u32 at) { return as<uint4>(key + 8 * at); }, [&](uint4 octet, u32 at, bool counts) {
        float own = 0;
        UNROLL for (u32 lane = 0; lane < 8; lane++) own += query[8 * at + lane] * lane_of(octet, lane);
        sum += chosen(counts, own, 0);
    });
    return sum;
}

// A thread scores one entry for one row.
KERNEL(THREADS) score_entries(const Launch<SelectParams, AnyShape> l) {
    await_inputs();
    const SelectParams& p = l.p;
    const u32 row = p.first_row + blockIdx.y, entry = blockIdx.x * THREADS + threadIdx.x;
    const Cache cache(l, p.cache, row);
    if (entry >= cache.end || cache.end <= p.count) return;
    float score = 0;
    for (u32 head = 0; head < p.heads; head++) {
        const float dot = dot_entry(l.scratch + place_of(p.queries, row, head, 0), cache.entry(entry), cache.width);
        score += (p.weights.start == NONE ? 1 : value_of(l, p.weights, row, 0, head)) * fmaxf(dot, 0);
    }
    l.scratch[p.scores + blockIdx.y * p.stride + entry] = score;
}

// A block takes one row, and each thread a run of its entries. The least score that is taken is found
// bit by bit.
KERNEL(THREADS) select_entries(const Launch<SelectParams, AnyShape> l) {
    __shared__ uint2 counts[THREADS];
    await_inputs();
    const SelectParams& p = l.p;
    const u32 row = p.first_row + blockIdx.x;
    const Cache cache(l, p.cache, row);
    const u32 entries = cache.end, taken = min(entries, p.count), run = ceiling(entries, THREADS);
    const u32 start = min(threadIdx.x * run, entries), end = min(start + run, entries);
    auto key = [&](u32 entry) {
        return taken == entries ? 0 : u32(sort_key(l.scratch[p.scores + blockIdx.x * p.stride + entry])) ^ 0x80000000u;
    };
    u32 least = 0;
    for (u32 bit = 1u << 31; bit && taken < entries; bit /= 2) {
        float reaching[1] = {};
        for (u32 entry = start; entry < end; entry++) reaching[0] += key(entry) >= (least | bit);
        block_sums<THREADS>(reaching);
        if (reaching[0] >= taken) least |= bit;
        __syncthreads();
    }

    // Those above it, and those that tie with it.
    uint2 own = {}, before = {};
    for (u32 entry = start; entry < end; entry++) own.x += key(entry) > least, own.y += key(entry) == least;
    counts[threadIdx.x] = own;
    __syncthreads();
    u32 ties = taken;
    for (u32 thread = 0; thread < THREADS; thread++) {
        ties -= counts[thread].x;
        if (thread < threadIdx.x) before.x += counts[thread].x, before.y += counts[thread].y;
    }
    float* output = l.scratch + place_of(p.output, row, 0, 0);
    u32 place = before.x + min(before.y, ties);
    for (u32 entry = start; entry < end; entry++) {
        if (key(entry) < least || (key(entry) == least && before.y++ >= ties)) continue;
        for (u32 at = 0; at < p.block; at++) output[1 + place * p.block + at] = entry * p.block + at;
        place++;
    }
    if (threadIdx.x > 0) return;
    const u32 incomplete = (cache.position + 1) % p.block;
    for (u32 at = 0; at < incomplete; at++) output[1 + taken * p.block + at] = entries * p.block + at;
    output[0] = taken * p.block + incomplete;
}

template <class Launch>
DEVICE u32 count_of(const Launch& l, const SourceParams& source, u32 row) {
    if (source.cache.rows == NONE) return 0;
    const Cache cache(l, source.cache, row);
    return source.selection == NONE ? cache.end - cache.start : u32(l.scratch[source.selection + row * source.width]);
}

template <class Launch>
DEVICE const u16* entry_of(const Launch& l, const SourceParams& source, u32 row, u32 index) {
    const Cache cache(l, source.cache, row);
    return cache.entry(source.selection == NONE ? cache.start + index : u32(l.scratch[source.selection + row * source.width + 1 + index]));
}

// A block takes one head of one row. For the scores a thread has one entry. For the values it has eight
// lanes, and belongs to a summer, which takes turns with the others and keeps a softmax of its own.
KERNEL(THREADS, 2) attend_entries(const Launch<AttendParams, AnyShape> l) {
    __shared__ float query[MAX_ENTRY_SIZE], scores[THREADS], partials[8 * THREADS];
    __shared__ float2 ends[MAX_SUMMERS];
    __shared__ const u16* entries[THREADS];
    await_inputs();
    const AttendParams& p = l.p;
    const u32 head = blockIdx.x, row = blockIdx.y, thread = threadIdx.x, kv_head = head / p.group;
    const u32 first_count = count_of(l, p.first, row), count = first_count + count_of(l, p.second, row);
    const u32 octets = p.value_size / 8, summers = min(THREADS / octets, MAX_SUMMERS), summer = thread / octets;
    for (u32 lane = thread; lane < p.key_size; lane += THREADS) query[lane] = value_of(l, p.queries, row, head, lane);

    float sums[8] = {}, peak = FLOOR, total = 0;
    for (u32 done = 0; done < count; done += THREADS) {
        __syncthreads();
        if (const u32 at = done + thread; at < count) {
            entries[thread] = at < first_count ? entry_of(l, p.first, row, at) : entry_of(l, p.second, row, at - first_count);
            scores[thread] = p.scale * dot_entry(query, entries[thread] + kv_head * p.key_size, p.key_size);
        }
        __syncthreads();
        const u32 length = summer < summers ? min(THREADS, count - done) : 0;
        float highest = peak;
        for (u32 at = summer; at < length; at += summers) highest = fmaxf(highest, scores[at]);
        const float fade = __expf(peak - highest);
        UNROLL for (float& sum : sums) sum *= fade;
        total *= fade, peak = highest;
        auto values_at = [&](u32 at) { return as<uint4>(entries[at] + p.value_start + kv_head * p.value_size + thread % octets * 8); };
        each_loaded<8>(summer, length, summers, values_at, [&](uint4 octet, u32 at, bool counts) {
            const float weight = chosen(counts, __expf(scores[at] - peak), 0);
            UNROLL for (u32 lane = 0; lane < 8; lane++) sums[lane] += weight * lane_of(octet, lane);
            total += weight;
        });
    }
    UNROLL for (u32 lane = 0; lane < 8; lane++) partials[8 * thread + lane] = sums[lane];
    if (summer < summers && thread % octets == 0) ends[summer] = {peak, total};
    __syncthreads();

    const float sink = p.sinks == NONE ? FLOOR : l.vectors[p.sinks + head];
    peak = sink;
    for (u32 other = 0; other < summers; other++) peak = fmaxf(peak, ends[other].x);
    for (u32 lane = thread; lane < p.value_size; lane += THREADS) {
        float sum = 0, all = __expf(sink - peak);
        for (u32 other = 0; other < summers; other++) {
            const float weight = __expf(ends[other].x - peak);
            sum += weight * partials[other * p.value_size + lane], all += weight * ends[other].y;
        }
        l.scratch[p.output + (row * p.heads + head) * p.value_size + lane] = sum / all;
    }
}
