// A block multiplies some rows by 64 materialized inputs, on tensor cores.
//
// The order of a product's terms is of no account, so a lane decodes a whole chunk of each of its
// rows straight into registers. Only the inputs pass through shared memory.

#pragma once

#include "jobs.cuh"

constexpr u32 MATRIX_THREADS = 128, TILE_INPUTS = 64;
// An expert may have few inputs, so they are skipped this many at a time.
constexpr u32 INPUT_GROUP = 32, GROUP_EIGHTS = INPUT_GROUP / 8;

// Sixteen octets of each input, of which each of four lanes takes four. They are shuffled so that
// a warp meets no bank twice.
struct InputTile {
    uint4 octets[TILE_INPUTS][16];

    DEVICE uint4& at(u32 input, u32 octet) {
        return octets[input][octet ^ (octet / 8 * 2 + input % 2)];
    }
};

// A lane's weights for one tile, which spans `STEP` columns, and its sums. It has every eighth of a
// warp's rows.
template <class Format, bool = Format::QUANTIZED>
struct Strip;

// The tile has only the first part of each input.
template <class Format>
struct Strip<Format, true> {
    static constexpr u32 ROWS = 4, STEP = 128;
    Chunk chunks[ROWS];
    float sums[ROWS / 2][TILE_INPUTS / 8][4] = {};

    DEVICE void load(u32 at, const Matrix& m, u32 row, u32 column) {
        chunks[at] = Format::chunk(m, row, min(column, m.columns - 32));
    }

    static DEVICE uint4 octet_of(const Chunk& chunk, u32 octet) {
        u32 scale = halves(chunk.scale[octet / 2], chunk.scale[octet / 2]);
        u32 bias = halves(chunk.bias[octet / 2], chunk.bias[octet / 2]);
        auto pair = [&](u32 at) {
            // A byte under 0x64 is an f16 of 1024 more than itself, so this is 1152 more than the code.
            u32 raised = __byte_perm(chunk.codes[2 * octet + at / 2] ^ 128 * ONES, 0x64, at % 2 ? 0x4342 : 0x4140);
            return fma_halves(fma_halves(raised, 0x3c003c00, 0xe480e480), scale, bias);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    template <class EachGroup>
    DEVICE void multiply(InputTile& tile, u32 g, u32 t, EachGroup each_group) {
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            uint4 rows[ROWS];
            UNROLL for (u32 at = 0; at < ROWS; at++) rows[at] = octet_of(chunks[at], octet);
            each_group([&](u32 first) {
                UNROLL for (u32 eight = first; eight < first + GROUP_EIGHTS; eight++) {
                    const uint4 column = tile.at(8 * eight + g, 4 * t + octet);
                    UNROLL for (u32 at = 0; at < ROWS / 2; at++) multiply_tiles(sums[at][eight], rows[2 * at], rows[2 * at + 1], column);
                }
            });
        }
    }
};

// Eight floats of a row, in the two parts of a `Split`.
template <class Format>
struct Octet {
    static constexpr bool HAS_REST = true;
    float4 quads[2];

    DEVICE void load(const Matrix& m, u32 row, u32 column) {
        UNROLL for (u32 at = 0; at < 2; at++) quads[at] = Format::quad(m, row, column + 4 * at);
    }

    DEVICE uint4 part(u32 at) const {
        return Split(quads[0], quads[1]).parts[at];
    }
};

template <>
struct Octet<Floats<F16>> {
    static constexpr bool HAS_REST = false;
    uint4 halves;

    DEVICE void load(const Matrix& m, u32 row, u32 column) {
        halves = __ldg(&as<uint4>(Floats<F16>::codes(m, row, column)));
    }

    DEVICE uint4 part(u32) const {
        return halves;
    }
};

// Floats, such as a router's, deserve more than f16, so both they and the inputs have two parts. The
// tile has an input's parts one after the other: neighbours that copy from two places take twice the time.
template <class Format>
struct Strip<Format, false> {
    static constexpr u32 ROWS = 2, STEP = 64;
    Octet<Format> octets[ROWS][2];
    float sums[1][TILE_INPUTS / 8][4] = {};

    DEVICE void load(u32 at, const Matrix& m, u32 row, u32 column) {
        UNROLL for (u32 octet = 0; octet < 2; octet++) octets[at][octet].load(m, row, min(column + 8 * octet, m.columns - 8));
    }

    template <class EachGroup>
    DEVICE void multiply(InputTile& tile, u32 g, u32 t, EachGroup each_group) {
        UNROLL for (u32 octet = 0; octet < 2; octet++) {
            const uint4 upper[] = {octets[0][octet].part(0), octets[0][octet].part(1)};
            const uint4 lower[] = {octets[1][octet].part(0), octets[1][octet].part(1)};
            each_group([&](u32 first) {
                // Tensor cores round their sums towards zero, which would add up along a row.
                float own[GROUP_EIGHTS][4] = {};
                // A product waits for the one before it in the same sum, so the sums take turns.
                auto add = [&](u32 of_weights, u32 of_inputs) {
                    UNROLL for (u32 at = 0; at < GROUP_EIGHTS; at++) {
                        const uint4 column = tile.at(8 * (first + at) + g, 8 * of_inputs + 2 * t + octet);
                        multiply_tiles(own[at], upper[of_weights], lower[of_weights], column);
                    }
                };
                if constexpr (Octet<Format>::HAS_REST) add(1, 0);
                add(0, 1), add(0, 0);
                UNROLL for (u32 at = 0; at < 4 * GROUP_EIGHTS; at++) sums[0][first + at / 4][at % 4] += own[at / 4][at % 4];
            });
        }
    }
};

template <class Format>
DEVICE void multiply_matrix(const Launch<MatmulParams, Groups>& l) {
    constexpr u32 ROWS = Strip<Format>::ROWS, STEP = Strip<Format>::STEP;
    __shared__ InputTile tiles[2];

    const u32 columns = l.p.operand.columns, thread = threadIdx.x, g = thread % WARP / 4, t = thread % 4;
    const Job job(l, l.p.jobs, blockIdx.z, columns);
    const u32 first_row = blockIdx.x * ROWS * MATRIX_THREADS / 4, first_input = blockIdx.y * TILE_INPUTS;
    if (first_row >= job.rows || first_input >= job.inputs) return;
    const u32 own_row = first_row + thread / WARP * 8 * ROWS + g, inputs = min(job.inputs - first_input, TILE_INPUTS);
    // A thread copies one octet of every eighth input.
    u32 starts[TILE_INPUTS / 8];
    UNROLL for (u32 at = 0; at < TILE_INPUTS / 8; at++) {
        starts[at] = Operand{l.p.operand}.row_at(job.operand_row(l.tables, first_input + min(8 * at + thread / 16, inputs - 1)));
    }
    await_inputs();

    auto fetch_inputs = [&](u32 start) {
        constexpr u32 OCTETS = STEP / 8;
        const u32 octet = thread % 16, column = start + octet % OCTETS * 8;
        const float* source = l.scratch + (octet / OCTETS * columns + column) / 2;
        UNROLL for (u32 at = 0; at < TILE_INPUTS / 8; at++) {
            const u32 input = 8 * at + thread / 16;
            if (input >= inputs) break;
            uint4& target = tiles[start / STEP % 2].at(input, octet);
            if (column < columns) copy_async(target, as<uint4>(source + starts[at]));
            else target = {};
        }
    };
    auto each_group = [&](auto work) {
        UNROLL for (u32 first = 0; first < TILE_INPUTS; first += INPUT_GROUP) {
            if (first > 0 && first >= inputs) break;
            work(first / 8);
        }
    };

    Strip<Format> strip;
    fetch_inputs(0);
    for (u32 start = 0; start < columns; start += STEP) {
        const u32 ahead = min(own_row + t % ROWS * 8, job.rows - 1);
        if (start + 3 * STEP < columns) prefetch(Format::codes(job.matrix, ahead, start + 3 * STEP));
        UNROLL for (u32 at = 0; at < ROWS; at++) strip.load(at, job.matrix, min(own_row + 8 * at, job.rows - 1), start + t * STEP / 4);
        await_copies();
        __syncthreads();
        if (start + STEP < columns) fetch_inputs(start + STEP);
        strip.multiply(tiles[start / STEP % 2], g, t, each_group);
    }

    const float scale = HEADROOM * job.own_scale();
    UNROLL for (u32 at = 0; at < ROWS; at++) {
        const u32 row = own_row + 8 * at;
        if (row >= job.rows) break;
        const float bias = job.bias_of(row);
        float* output = l.scratch + job.output + (first_input + 2 * t) * job.stride + row;
        UNROLL for (u32 own = 0; own < TILE_INPUTS / 4; own++) {
            const u32 input = own / 2 * 8 + own % 2;
            if (input + 2 * t < inputs) output[input * job.stride] = fmaf(strip.sums[at / 2][own / 2][at % 2 * 2 + own % 2], scale, bias);
        }
    }
}
