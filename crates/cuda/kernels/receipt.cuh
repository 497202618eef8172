// Proves that a submission ran, as its last dispatch.

#pragma once

#include "common.cuh"

// The number moves on only from the one before it, so a submission that was skipped stops it for good.
KERNEL(THREADS) receipt(const Launch<ReceiptParams, AnyShape> l) {
    await_inputs();
    if (threadIdx.x != 0) return;
    const bool follows = l.scratch[l.p.receipt] == __uint_as_float(l.tables[l.p.numbers]);
    const float number = follows ? __uint_as_float(l.tables[l.p.numbers + 1]) : -1.0f;
    l.scratch[l.p.receipt] = l.scratch[l.p.copy] = number;
}
