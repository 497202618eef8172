// The IQ1, IQ2 and IQ3 types, whose blocks name points of a grid. A point has a nibble for each of its
// values, which picks one of eight levels.

#pragma once

#include "formats.cuh"

constexpr u32 IQ2_LEVELS = 0x002b1908;

// `Type::decode` also takes the grid.
template <class Type, u32 BYTES>
struct Gridded : Ggml<Type, 8, BYTES, true> {
    static DEVICE Chunk chunk(const Matrix& m, u32 row, u32 column, u32 spans = 0) {
        return Type::decode(Gridded::block(m, row, column, spans), column / 32 % 8, m.grid);
    }
};

// Four bytes from an even address.
DEVICE u32 word_at(const u8* start) {
    return as<u16>(start) | u32(as<u16>(start + 2)) << 16;
}

// Gives seven signs an eighth, which makes the number of negative ones even.
DEVICE u32 with_parity(u32 signs) {
    return (signs & 127) | __popc(signs & 127) << 7;
}

// Sets eight codes from their nibbles and their signs. No level is zero, so no byte carries.
DEVICE void set_octet(Chunk& chunk, u32 octet, u32 nibbles, u32 signs, uint2 levels) {
    UNROLL for (u32 at = 0; at < 2; at++) {
        const u32 negative = (signs >> 4 * at & 15) * 0x00204081 & ONES;
        chunk.codes[2 * octet + at] = (__byte_perm(levels.x, levels.y, nibbles >> 16 * at) ^ 255 * negative) + negative;
    }
}

// The same in eighths, for values of -1, 0 and 1 that are all moved up or down by one.
DEVICE void set_moved_octet(Chunk& chunk, u32 octet, u32 nibbles, bool down) {
    UNROLL for (u32 at = 0; at < 2; at++) chunk.codes[2 * octet + at] = __byte_perm(down ? 0x07fff7 : 0x0901f9, 0, nibbles >> 16 * at);
}

// Each half has the scale `unit` times an odd number.
DEVICE Chunk odd_scales(Chunk chunk, float unit, u32 first, u32 second) {
    chunk.scale[0] = unit * (2 * first + 1), chunk.scale[1] = unit * (2 * second + 1);
    return chunk;
}

struct IQ1_S : Gridded<IQ1_S, 50> {
    static DEVICE Chunk decode(const u8* block, u32 at, const u32* grid) {
        const u32 low = word_at(block + 2 + 4 * at), high = as<u16>(block + 34 + 2 * at);
        Chunk chunk;
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            set_moved_octet(chunk, octet, grid[(low >> 8 * octet & 255) | (high >> 3 * octet & 7) << 8], high >> 15);
        }
        return odd_scales(chunk, half_at(block) / 8, high >> 12 & 7, high >> 12 & 7);
    }
};

struct IQ1_M : Gridded<IQ1_M, 56> {
    static DEVICE Chunk decode(const u8* block, u32 at, const u32* grid) {
        const u32 low = as<u32>(block + 4 * at), high = as<u16>(block + 32 + 2 * at);
        Chunk chunk;
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            set_moved_octet(chunk, octet, grid[(low >> 8 * octet & 255) | (high >> 4 * octet & 7) << 8], high >> 4 * octet & 8);
        }
        const uint2 all = as<uint2>(block + 48);
        const u32 half = (all.x >> 12 & 0xf) | (all.x >> 24 & 0xf0) | (all.y >> 4 & 0xf00) | (all.y >> 16 & 0xf000);
        const u32 scales = (at < 4 ? all.x : all.y) >> (at / 2 % 2 * 16 + at % 2 * 6);
        return odd_scales(chunk, from_half(half) / 8, scales & 7, scales >> 3 & 7);
    }
};

struct IQ2_XXS : Gridded<IQ2_XXS, 66> {
    static DEVICE Chunk decode(const u8* block, u32 at, const u32* grid) {
        u32 words[2];
        load<2>(words, block + 2 + 8 * at);
        Chunk chunk;
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            set_octet(chunk, octet, grid[words[0] >> 8 * octet & 255], with_parity(words[1] >> 7 * octet), {IQ2_LEVELS, 0});
        }
        return odd_scales(chunk, half_at(block) / 8, words[1] >> 28, words[1] >> 28);
    }
};

struct IQ2_XS : Gridded<IQ2_XS, 74> {
    static DEVICE Chunk decode(const u8* block, u32 at, const u32* grid) {
        u32 words[2];
        load<2>(words, block + 2 + 8 * at);
        Chunk chunk;
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            const u32 own = words[octet / 2] >> octet % 2 * 16;
            set_octet(chunk, octet, grid[own & 511], with_parity(own >> 9), {IQ2_LEVELS, 0});
        }
        return odd_scales(chunk, half_at(block) / 8, block[66 + at] & 15, block[66 + at] >> 4);
    }
};

struct IQ2_S : Gridded<IQ2_S, 82> {
    static DEVICE Chunk decode(const u8* block, u32 at, const u32* grid) {
        const u32 low = word_at(block + 2 + 4 * at), signs = word_at(block + 34 + 4 * at), high = block[66 + at];
        Chunk chunk;
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            set_octet(chunk, octet, grid[(low >> 8 * octet & 255) | (high >> 2 * octet & 3) << 8], signs >> 8 * octet, {IQ2_LEVELS, 0});
        }
        return odd_scales(chunk, half_at(block) / 8, block[74 + at] & 15, block[74 + at] >> 4);
    }
};

struct IQ3_XXS : Gridded<IQ3_XXS, 98> {
    static DEVICE Chunk decode(const u8* block, u32 at, const u32* grid) {
        u32 words[2];
        load<2>(words, block + 2 + 8 * at);
        const u32 rest = word_at(block + 66 + 4 * at);
        auto point = [&](u32 quad) { return grid[words[quad / 4] >> quad % 4 * 8 & 255]; };
        Chunk chunk;
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            set_octet(chunk, octet, point(2 * octet) | point(2 * octet + 1) << 16, with_parity(rest >> 7 * octet), {0x1c140c04, 0x3e342c24});
        }
        return odd_scales(chunk, half_at(block) / 4, rest >> 28, rest >> 28);
    }
};

struct IQ3_S : Gridded<IQ3_S, 110> {
    static DEVICE Chunk decode(const u8* block, u32 at, const u32* grid) {
        u32 words[2];
        load<2>(words, block + 2 + 8 * at);
        const u32 high = block[66 + at], signs = word_at(block + 74 + 4 * at), scale = block[106 + at / 2] >> at % 2 * 4 & 15;
        auto point = [&](u32 quad) { return grid[(words[quad / 4] >> quad % 4 * 8 & 255) | (high >> quad & 1) << 8]; };
        Chunk chunk;
        UNROLL for (u32 octet = 0; octet < 4; octet++) {
            set_octet(chunk, octet, point(2 * octet) | point(2 * octet + 1) << 16, signs >> 8 * octet, {0x07050301, 0x0f0d0b09});
        }
        return odd_scales(chunk, half_at(block), scale, scale);
    }
};
