// A decoder for each format of weights. A quantized one gives a chunk of 32 weights of a row, and
// a float one gives four.

#pragma once

#include "common.cuh"

// The last two are for the scales of FP8 alone.
enum Float : u32 { F32, F16, BF16, EXPONENT, UNSCALED };

// What a format leaves open.
struct Groups {
    // A group has 2 to this power of chunks.
    u32 shift;
    Float scales;
    // Where an IQ type's grid is in the tables.
    Offset grid;
};

struct Matrix {
    const u8 *codes, *scales, *biases;
    u32 rows, columns;
    Groups groups;
    const u32* grid;
};

// Signed bytes. Each half of them stands for `scale * code + bias`.
struct Chunk {
    u32 codes[8];
    float scale[2] = {}, bias[2] = {};
    // Whether the halves have the same of both. The compiler always knows.
    bool is_even = false;

    DEVICE Chunk scaled(float both_scales, float both_biases = 0) {
        scale[0] = scale[1] = both_scales;
        bias[0] = bias[1] = both_biases;
        is_even = true;
        return *this;
    }
};

constexpr u32 ONES = 0x01010101;
// A decoder takes a column, and a number of spans of this many to go on by.
constexpr u32 SPAN = 256;

DEVICE float float_at(Float type, const u8* plane, u32 index) {
    if (type == F32) return as<float>(plane + 4ull * index);
    u16 bits = as<u16>(plane + 2ull * index);
    return type == F16 ? from_half(bits) : __uint_as_float(u32(bits) << 16);
}

DEVICE float half_at(const u8* byte) {
    return from_half(as<u16>(byte));
}

// Loads from an address that is a multiple of ALIGNMENT.
template <u32 ALIGNMENT, u32 COUNT>
DEVICE void load(u32 (&words)[COUNT], const u8* start) {
    if constexpr (ALIGNMENT % 16 == 0) {
        UNROLL for (u32 at = 0; at < COUNT; at += 4) {
            uint4 four = __ldg(&as<uint4>(start + 4 * at));
            words[at] = four.x, words[at + 1] = four.y, words[at + 2] = four.z, words[at + 3] = four.w;
        }
    } else if constexpr (ALIGNMENT % 8 == 0) {
        UNROLL for (u32 at = 0; at < COUNT; at += 2) {
            uint2 two = __ldg(&as<uint2>(start + 4 * at));
            words[at] = two.x, words[at + 1] = two.y;
        }
    } else if constexpr (ALIGNMENT % 4 == 0) {
        UNROLL for (u32 at = 0; at < COUNT; at++) words[at] = __ldg(&as<u32>(start + 4 * at));
    } else {
        u32 skew = reinterpret_cast<u64>(start) % 4, around[COUNT + 1];
        load<4>(around, start - skew);
        UNROLL for (u32 at = 0; at < COUNT; at++) words[at] = __funnelshift_r(around[at], around[at + 1], 8 * skew);
    }
}

// Sixteen bytes, whose low nibbles come first.
DEVICE Chunk nibbles(const u32* words) {
    Chunk chunk;
    UNROLL for (u32 at = 0; at < 8; at++) chunk.codes[at] = words[at % 4] >> at / 4 * 4 & 15 * ONES;
    return chunk;
}

// The same with a fifth bit for each code, from the word before them.
DEVICE Chunk five_bits(const u32* words) {
    Chunk chunk = nibbles(words + 1);
    // The product moves each of four bits to a byte of its own.
    UNROLL for (u32 at = 0; at < 8; at++) chunk.codes[at] |= ((words[0] >> 4 * at & 15) * 0x00204081 & ONES) << 4;
    return chunk;
}

// Takes BITS from each of 32 bytes, from bit `from` on, into the codes from bit `to` on.
template <u32 ALIGNMENT, u32 BITS>
DEVICE Chunk fields(const u8* bytes, u32 from, Chunk chunk = {}, u32 to = 0) {
    u32 words[8];
    load<ALIGNMENT>(words, bytes);
    UNROLL for (u32 at = 0; at < 8; at++) chunk.codes[at] |= (words[at] >> from & ((1 << BITS) - 1) * ONES) << to;
    return chunk;
}

// A little-endian stream of codes.
template <u32 BITS>
DEVICE Chunk stream(const u8* start) {
    u32 words[BITS];
    load<4 * BITS>(words, start);
    Chunk chunk;
    UNROLL for (u32 at = 0; at < 8; at++) {
        if constexpr (BITS == 8) {
            chunk.codes[at] = words[at];
        } else if constexpr (BITS == 4) {
            u32 word = words[at / 2];
            chunk.codes[at] = __byte_perm(word & 15 * ONES, word >> 4 & 15 * ONES, at % 2 ? 0x7362 : 0x5140);
        } else {
            u32 bit = 4 * BITS * at, mask = (1 << BITS) - 1;
            u32 four = __funnelshift_r(words[bit / 32], words[(bit + 4 * BITS - 1) / 32], bit % 32);
            chunk.codes[at] = 0;
            UNROLL for (u32 code = 0; code < 4; code++) chunk.codes[at] |= (four >> BITS * code & mask) << 8 * code;
        }
    }
    return chunk;
}

// Replaces each code by that one of a table's sixteen bytes.
DEVICE Chunk look_up(uint4 table, Chunk chunk) {
    UNROLL for (u32& word : chunk.codes) {
        u32 picks = __byte_perm(word | word >> 4, 0, 0x4420);
        u32 low = __byte_perm(table.x, table.y, picks & 0x7777), high = __byte_perm(table.z, table.w, picks & 0x7777);
        word = __byte_perm(low, high, 0x3210 | (picks & 0x8888) >> 1);
    }
    return chunk;
}

DEVICE Chunk iq4(Chunk chunk) {
    return look_up({0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}, chunk);
}

DEVICE Chunk doubled_fp4(Chunk chunk) {
    return look_up({0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}, chunk);
}

DEVICE Chunk mxfp4(Chunk chunk, u32 exponent) {
    return doubled_fp4(chunk).scaled(__uint_as_float(exponent << 23) / 2);
}

// For Q4_K and Q5_K, whose twelve bytes hold eight pairs of 6-bit numbers.
DEVICE Chunk with_pair(Chunk chunk, const u8* block, u32 pair) {
    u32 words[4];
    load<16>(words, block);
    u32 a = words[1] >> pair % 4 * 8 & 255, b = words[2] >> pair % 4 * 8 & 255, c = words[3] >> pair % 4 * 8 & 255;
    u32 scale = pair < 4 ? a & 63 : (c & 15) | a >> 6 << 4, least = pair < 4 ? b & 63 : c >> 4 | b >> 6 << 4;
    return chunk.scaled(from_half(words[0]) * scale, -from_half(words[0] >> 16) * least);
}

// A block's address, of which `ahead` is a multiple of eight. The blocks that a lane loads at once differ
// only in that, and so share the work on the rest.
struct Block {
    const u8* base;
    u32 ahead;

    DEVICE operator const u8*() const {
        return base + ahead;
    }
};

// ggml's types, whose blocks hold their own scales. `Type::decode` takes a block and a chunk in it.
template <class Type, u32 CHUNKS, u32 BYTES, bool LOOKS_UP = false>
struct Ggml {
    static constexpr bool QUANTIZED = true;
    // Whether a lane has the registers to decode three steps of its rows at once.
    static constexpr bool IS_LIGHT = !LOOKS_UP;

    static DEVICE const u8* codes(const Matrix& m, u32 row, u32 column) {
        return m.codes + u64(row * (m.columns / 32 / CHUNKS) + column / 32 / CHUNKS) * BYTES;
    }

    static DEVICE Block block(const Matrix& m, u32 row, u32 column, u32 spans) {
        return {codes(m, row, column), spans * (SPAN / 32 / CHUNKS * BYTES)};
    }

    static DEVICE Chunk chunk(const Matrix& m, u32 row, u32 column, u32 spans = 0) {
        return Type::decode(block(m, row, column, spans), column / 32 % CHUNKS);
    }
};

// A block of one chunk, which is loaded whole. Its codes begin with the second word.
template <u32 BYTES>
struct Small {
    static constexpr u32 HEAD = BYTES % 4 ? BYTES % 4 : 4, WORDS = (BYTES - HEAD) / 4 + 1;
    u32 words[WORDS];

    DEVICE Small(Block block) {
        if constexpr (HEAD == 4) {
            load<4>(words, block);
        } else {
            // Loads of two words are quicker, but would pass the end of a block with an even number.
            constexpr u32 EXTRA = WORDS % 2, ALIGNMENT = 4 << EXTRA;
            u32 skew = reinterpret_cast<u64>(block.base) % ALIGNMENT, around[WORDS + EXTRA];
            load<ALIGNMENT>(around, block.base - skew + block.ahead);
            auto word = [&](u32 at) { return skew & 4 ? around[at + EXTRA] : around[at]; };
            words[0] = word(0) >> skew % 4 * 8;
            UNROLL for (u32 at = 1; at < WORDS; at++) words[at] = __funnelshift_rc(word(at - 1), word(at), 8 * (skew % 4 + HEAD));
        }
    }

    DEVICE float half(u32 index = 0) const {
        return from_half(words[0] >> 16 * index);
    }
};

struct Q4_0 : Ggml<Q4_0, 1, 18> {
    static DEVICE Chunk decode(Small<18> block, u32) {
        return nibbles(block.words + 1).scaled(block.half(), -8 * block.half());
    }
};

struct Q4_1 : Ggml<Q4_1, 1, 20> {
    static DEVICE Chunk decode(Small<20> block, u32) {
        return nibbles(block.words + 1).scaled(block.half(), block.half(1));
    }
};

struct Q5_0 : Ggml<Q5_0, 1, 22> {
    static DEVICE Chunk decode(Small<22> block, u32) {
        return five_bits(block.words + 1).scaled(block.half(), -16 * block.half());
    }
};

struct Q5_1 : Ggml<Q5_1, 1, 24> {
    static DEVICE Chunk decode(Small<24> block, u32) {
        return five_bits(block.words + 1).scaled(block.half(), block.half(1));
    }
};

struct Q8_0 : Ggml<Q8_0, 1, 34> {
    static DEVICE Chunk decode(Small<34> block, u32) {
        Chunk chunk;
        UNROLL for (u32 at = 0; at < 8; at++) chunk.codes[at] = block.words[at + 1];
        return chunk.scaled(block.half());
    }
};

struct IQ4_NL : Ggml<IQ4_NL, 1, 18, true> {
    static DEVICE Chunk decode(Small<18> block, u32) {
        return iq4(nibbles(block.words + 1)).scaled(block.half());
    }
};

struct MXFP4 : Ggml<MXFP4, 1, 17, true> {
    static DEVICE Chunk decode(Small<17> block, u32) {
        return mxfp4(nibbles(block.words + 1), block.words[0] & 255);
    }
};

struct Q2_K : Ggml<Q2_K, 8, 84> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        Chunk chunk = fields<4, 2>(block + 16 + at / 4 * 32, at % 4 * 2);
        UNROLL for (u32 half = 0; half < 2; half++) {
            u32 pair = block[2 * at + half];
            chunk.scale[half] = half_at(block + 80) * (pair & 15);
            chunk.bias[half] = -half_at(block + 82) * (pair >> 4);
        }
        return chunk;
    }
};

struct Q3_K : Ggml<Q3_K, 8, 110> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        Chunk chunk = fields<2, 1>(block, at, fields<2, 2>(block + 32 + at / 4 * 32, at % 4 * 2), 2);
        UNROLL for (u32 half = 0; half < 2; half++) {
            u32 index = 2 * at + half;
            int scale = (block[96 + index % 8] >> index / 8 * 4 & 15) | (block[104 + index % 4] >> index / 4 * 2 & 3) << 4;
            chunk.scale[half] = half_at(block + 108) * (scale - 32);
            chunk.bias[half] = -4 * chunk.scale[half];
        }
        return chunk;
    }
};

struct Q4_K : Ggml<Q4_K, 8, 144> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        return with_pair(fields<16, 4>(block + 16 + at / 2 * 32, at % 2 * 4), block, at);
    }
};

struct Q5_K : Ggml<Q5_K, 8, 176> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        Chunk low = fields<16, 4>(block + 48 + at / 2 * 32, at % 2 * 4);
        return with_pair(fields<16, 1>(block + 16, at, low, 4), block, at);
    }
};

struct Q6_K : Ggml<Q6_K, 8, 210> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        Chunk low = fields<2, 4>(block + at / 4 * 64 + at % 2 * 32, at / 2 % 2 * 4);
        Chunk chunk = fields<2, 2>(block + 128 + at / 4 * 32, at % 4 * 2, low, 4);
        UNROLL for (u32 half = 0; half < 2; half++) {
            chunk.scale[half] = half_at(block + 208) * as<signed char>(block + 192 + 2 * at + half);
            chunk.bias[half] = -32 * chunk.scale[half];
        }
        return chunk;
    }
};

struct IQ4_XS : Ggml<IQ4_XS, 8, 136, true> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        u32 words[4];
        load<4>(words, block + 8 + 16 * at);
        int scale = (as<u32>(block + 4) >> 4 * at & 15) | (as<u16>(block + 2) >> 2 * at & 3) << 4;
        return iq4(nibbles(words)).scaled(half_at(block) * (scale - 32));
    }
};

struct Q2_0 : Ggml<Q2_0, 2, 18> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        u32 words[2];
        load<2>(words, block + 2 + 8 * at);
        Chunk chunk;
        UNROLL for (u32 quad = 0; quad < 8; quad++) {
            u32 byte = words[quad / 4] >> quad % 4 * 8 & 255;
            chunk.codes[quad] = (byte | byte << 6 | byte << 12 | byte << 18) & 3 * ONES;
        }
        return chunk.scaled(half_at(block), -half_at(block));
    }
};

// The bits of an E4M3 are those of an f16 that is 256 times smaller.
DEVICE float from_fp8(u32 code) {
    return 256 * from_half((code & 127) << 7 | (code & 128) << 8);
}

struct NVFP4 : Ggml<NVFP4, 2, 36, true> {
    static DEVICE Chunk decode(const u8* block, u32 at) {
        u32 words[4];
        load<4>(words, block + 4 + 16 * at);
        Chunk chunk;
        UNROLL for (u32 quad = 0; quad < 8; quad++) chunk.codes[quad] = words[quad / 4 * 2 + quad % 2] >> quad / 2 % 2 * 4 & 15 * ONES;
        chunk = doubled_fp4(chunk);
        UNROLL for (u32 half = 0; half < 2; half++) chunk.scale[half] = from_fp8(block[2 * at + half] & 127) / 2;
        return chunk;
    }
};

// The formats of safetensors files, whose codes have a plane of their own.
template <u32 BITS>
struct Planar {
    static constexpr bool QUANTIZED = BITS <= 8, IS_LIGHT = false;

    static DEVICE const u8* codes(const Matrix& m, u32 row, u32 column) {
        return m.codes + (u64(row) * m.columns + column) * BITS / 8;
    }
};

template <u32 BITS>
struct Affine : Planar<BITS> {
    static DEVICE Chunk chunk(const Matrix& m, u32 row, u32 column, u32 spans = 0) {
        column += spans * SPAN;
        u32 group = (row * (m.columns / 32) + column / 32) >> m.groups.shift;
        float scale = float_at(m.groups.scales, m.scales, group), bias = float_at(m.groups.scales, m.biases, group);
        Chunk chunk = stream<BITS>(Planar<BITS>::codes(m, row, column));
        if constexpr (BITS == 8) {
            UNROLL for (u32& word : chunk.codes) word ^= 128 * ONES;
            bias += 128 * scale;
        }
        return chunk.scaled(scale, bias);
    }
};

struct Mxfp4 : Planar<4> {
    static DEVICE Chunk chunk(const Matrix& m, u32 row, u32 column, u32 spans = 0) {
        column += spans * SPAN;
        return mxfp4(stream<4>(codes(m, row, column)), m.scales[row * (m.columns / 32) + column / 32]);
    }
};

template <Float TYPE>
struct Floats : Planar<TYPE == F32 ? 32 : 16> {
    static DEVICE float4 quad(const Matrix& m, u32 row, u32 column) {
        const u8* start = Floats::codes(m, row, column);
        if constexpr (TYPE == F32) return __ldg(&as<float4>(start));
        uint2 words = __ldg(&as<uint2>(start));
        auto value = [](u16 bits) { return TYPE == F16 ? from_half(bits) : __uint_as_float(u32(bits) << 16); };
        return {value(words.x), value(words.x >> 16), value(words.y), value(words.y >> 16)};
    }
};

struct Fp8 : Planar<8> {
    static constexpr bool QUANTIZED = false;

    static DEVICE float4 quad(const Matrix& m, u32 row, u32 column) {
        const u32 word = __ldg(&as<u32>(codes(m, row, column))), block = row / 128 * ceiling(m.columns, 128) + column / 128;
        const Float type = m.groups.scales;
        const float scale = type == UNSCALED ? 1 : type == EXPONENT ? __uint_as_float(u32(m.scales[block]) << 23) : float_at(type, m.scales, block);
        return float4{from_fp8(word), from_fp8(word >> 8), from_fp8(word >> 16), from_fp8(word >> 24)} * scale;
    }
};

template <Float TYPE>
struct Transposed : Floats<TYPE> {
    static DEVICE float4 quad(const Matrix& m, u32 row, u32 column) {
        auto value = [&](u32 at) { return float_at(TYPE, m.codes, (column + at) * m.rows + row); };
        return {value(0), value(1), value(2), value(3)};
    }
};
