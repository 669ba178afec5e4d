/* The device's decoders, one for each kind of code. A thread decodes an octet, eight consecutive columns of a block,
 * of two consecutive rows: their words lie side by side in every line, so each load takes both.
 *
 * A codec has:
 *   BITS                         its width
 *   fetch(block, place)          the two rows' octets
 *   level(octet, column, table)  one value before its scale and offset, exactly
 *
 * For tensor cores, a codec of floats has:
 *   TERMS, terms(octet, pair)    two neighbouring values as that many bf16 terms
 * and a codec of integers:
 *   pair(octet, pair, lookup)    two neighbouring levels as f16, where a level is f16 * UNIT - MIDDLE
 *   UPPER_WEIGHT                 a further factor for the octet's second quad
 */
#pragma once

#include "format/minifloat.h"
#include "runtime/cuda/operands.cuh"

constexpr uint32_t BLOCK_OCTETS = BLOCK_COLUMNS / OCTET_COLUMNS;

/* Where a thread works within a block of codes. */
struct block_place {
    uint32_t row; /* even */
    uint32_t octet;
};

/* The place that makes a lane's octets its own part of mma's first operand. Rows 2g and 2g + 1 act as the operand's
 * rows g and g + 8, and the order of the columns is free as long as the inputs follow it. */
DEVICE block_place place_of_lane(uint32_t lane) {
    return {lane / BLOCK_OCTETS * 2, lane % BLOCK_OCTETS};
}

DEVICE block_place lane_place() {
    return place_of_lane(lane_index());
}

template <uint32_t WORDS> struct octet_pair {
    uint32_t rows[2][WORDS];
};

DEVICE uint2 line_words(const uint8_t *block, uint32_t line, block_place at) {
    return load<uint2>(block + line * LINE_BYTES + at.row * sizeof(uint32_t));
}

template <code_kind KIND> struct float_codec {
    static constexpr uint32_t BITS = KIND == CODES_F32 ? 32 : 16, TERMS = KIND == CODES_BF16 ? 1 : 2;
    static constexpr uint32_t WORDS = OCTET_COLUMNS * BITS / 32;

    static DEVICE octet_pair<WORDS> fetch(const uint8_t *block, block_place at) {
        octet_pair<WORDS> octets;
#pragma unroll
        for (uint32_t word = 0; word < WORDS; word++) {
            uint2 words = line_words(block, at.octet * WORDS + word, at);
            octets.rows[0][word] = words.x;
            octets.rows[1][word] = words.y;
        }
        return octets;
    }

    static DEVICE float level(const uint32_t (&octet)[WORDS], uint32_t column, const float *) {
        if (KIND == CODES_F32) return __uint_as_float(octet[column]);
        uint32_t word = octet[column / 2];
        float2 pair = KIND == CODES_F16 ? floats_of_f16_pair(word) : floats_of_bf16_pair(word);
        return column % 2 ? pair.y : pair.x;
    }

    static DEVICE term_pairs terms(const uint32_t (&octet)[WORDS], uint32_t pair) {
        if (KIND == CODES_BF16) return {octet[pair], 0};
        return split(level(octet, 2 * pair, nullptr), level(octet, 2 * pair + 1, nullptr));
    }
};

/* Integer codes, gathered from their planes into one byte each. To save a shift, four-bit codes of the second quad stay
 * in the high halves of their bytes. */
template <uint32_t WIDTH> struct integer_codes {
    static constexpr uint32_t BITS = WIDTH, QUADS = OCTET_COLUMNS / QUAD_COLUMNS, UPPER_SHIFT = BITS == 4 ? 4 : 0;

    static DEVICE octet_pair<QUADS> fetch(const uint8_t *block, block_place at) {
        octet_pair<QUADS> octets = {};
        if constexpr (BITS == 4) {
            constexpr uint32_t LOW = PLANE_MASK(4);
            uint2 words = line_words(block, at.octet, at);
            octets = {{{words.x & LOW, words.x & ~LOW}, {words.y & LOW, words.y & ~LOW}}};
        } else {
            add_plane<8>(octets, block, at);
            add_plane<4>(octets, block, at);
            add_plane<2>(octets, block, at);
            add_plane<1>(octets, block, at);
        }
        return octets;
    }

    template <uint32_t PLANE>
    static DEVICE void add_plane(octet_pair<QUADS> &octets, const uint8_t *block, block_place at) {
        if constexpr ((BITS & PLANE) != 0) {
#pragma unroll
            for (uint32_t i = 0; i < QUADS; i++) {
                /* An octet's quads share a line unless each fills one; saying so lets the compiler load it once. */
                uint32_t first = at.octet * QUADS, shift = PLANE_SHIFT(PLANE, first) + PLANE_SHIFT(PLANE, i);
                uint2 words = line_words(block, PLANE_LINE(BITS, PLANE, first) + i * PLANE / 8, at);
                octets.rows[0][i] |= (words.x >> shift & PLANE_MASK(PLANE)) << PLANE_START(BITS, PLANE);
                octets.rows[1][i] |= (words.y >> shift & PLANE_MASK(PLANE)) << PLANE_START(BITS, PLANE);
            }
        }
    }

    static DEVICE uint32_t code(const uint32_t (&octet)[QUADS], uint32_t column) {
        uint32_t quad = column / QUAD_COLUMNS;
        return __byte_perm(octet[quad] >> quad * UPPER_SHIFT, 0, 0x4440 + column % QUAD_COLUMNS);
    }
};

template <uint32_t BITS> struct uniform_codec : integer_codes<BITS> {
    static constexpr float UNIT = 0x1p24F, MIDDLE = 1 << (BITS - 1),
                           UPPER_WEIGHT = 1.0F / (1 << uniform_codec::UPPER_SHIFT);

    /* Below the exponent of 2^23, a float's low bits count in ones. That spares the slow conversion unit. */
    static DEVICE float level(const uint32_t (&octet)[2], uint32_t column, const float *) {
        return __uint_as_float(0x4b000000 | uniform_codec::code(octet, column)) - (0x1p23F + MIDDLE);
    }

    /* A code is, as it stands, a subnormal f16. */
    static DEVICE uint32_t pair(const uint32_t (&octet)[2], uint32_t pair, uint32_t) {
        return __byte_perm(octet[pair / 2], 0, pair % 2 ? 0x4342 : 0x4140);
    }
};

template <uint32_t BITS> struct minifloat_codec : integer_codes<BITS> {
    static constexpr float UNIT = MINIFLOAT_UNIT(BITS), MIDDLE = 0, UPPER_WEIGHT = 1;

    /* Adding multiples of a sign bit moves it up to where an f16 has its own. */
    static DEVICE uint32_t pair(const uint32_t (&octet)[2], uint32_t pair, uint32_t) {
        uint32_t quad = octet[pair / 2];
        if (BITS == 6) return __byte_perm(quad + (quad & 0x20202020) * 3, 0, pair % 2 ? 0x3424 : 0x1404);
        uint32_t codes = __byte_perm(quad, 0, pair % 2 ? 0x4342 : 0x4140);
        return (codes + (codes & 0x00800080)) << MINIFLOAT_SHIFT(BITS);
    }

    static DEVICE float level(const uint32_t (&octet)[2], uint32_t column, const float *) {
        float2 both = floats_of_f16_pair(pair(octet, column / 2, 0));
        return (column % 2 ? both.y : both.x) * UNIT;
    }
};

/* Levels are looked up in shared memory. Up to four bits, an entry is the pair of levels for a pair of codes, and has a
 * copy in each lane's own bank. Five bits would make that too large, but single levels fill the banks just once. */
constexpr uint32_t MAX_PAIRED_BITS = 4, PAIR_ENTRY_BYTES = LANES * sizeof(uint32_t);

constexpr uint32_t lookup_bytes(uint32_t bits) {
    return bits <= MAX_PAIRED_BITS ? PAIR_ENTRY_BYTES << 2 * bits : PAIR_ENTRY_BYTES;
}

DEVICE const uint8_t *own_lookup(const uint8_t *lookup, uint32_t bits) {
    return lookup + (bits <= MAX_PAIRED_BITS ? lane_index() * sizeof(uint32_t) : 0);
}

/* By `warps` whole warps, of which the caller is number `warp`. */
DEVICE void fill_lookup(uint8_t *lookup, const matrix_layout &layout, uint32_t warp, uint32_t warps) {
    uint32_t bits = layout.encoding.bits;
    uint32_t mine = f16_pair(layout.codebook[lane_index()], 0);
    if (bits > MAX_PAIRED_BITS) {
        if (warp == 0) store(lookup + lane_index() * sizeof mine, mine);
        return;
    }
#pragma unroll 4
    for (uint32_t entry = warp; entry < 1U << 2 * bits; entry += warps) {
        uint32_t first = __shfl_sync(ALL_LANES, mine, (int)(entry % (1U << bits)));
        uint32_t second = __shfl_sync(ALL_LANES, mine, (int)(entry >> bits));
        store(lookup + entry * PAIR_ENTRY_BYTES + lane_index() * sizeof mine, low_halves(first, second));
    }
}

template <uint32_t BITS> struct lookup_codec : integer_codes<BITS> {
    static constexpr float UNIT = 1, MIDDLE = 0, UPPER_WEIGHT = 1;

    static DEVICE float level(const uint32_t (&octet)[2], uint32_t column, const float *table) {
        return table[lookup_codec::code(octet, column)];
    }

    static DEVICE uint32_t word_at(uint32_t address) {
        return load<uint32_t>(shared_at(address));
    }

    /* `lookup` is the shared_address() of the lane's own_lookup(). One dot product picks bytes, scales them and adds
     * the address. */
    static DEVICE uint32_t pair(const uint32_t (&octet)[2], uint32_t pair, uint32_t lookup) {
        uint32_t quad = octet[pair / 2];
        if (BITS > MAX_PAIRED_BITS) {
            uint32_t first = sizeof(uint32_t) << pair % 2 * 16;
            return low_halves(word_at(__dp4a(quad, first, lookup)), word_at(__dp4a(quad, first << 8, lookup)));
        }
        uint32_t strides = (PAIR_ENTRY_BYTES >> pair / 2 * lookup_codec::UPPER_SHIFT) * (1 + (0x10000U << BITS));
        return word_at(pair % 2 ? __dp2a_hi(strides, quad, lookup) : __dp2a_lo(strides, quad, lookup));
    }
};

/* These call visit() with the encoding's codec, as an empty value that carries the type. */
template <typename Visitor> DEVICE void with_float_codec(const encoding &stored, Visitor visit) {
    switch (stored.codes) {
    case CODES_F32: return visit(float_codec<CODES_F32>());
    case CODES_F16: return visit(float_codec<CODES_F16>());
    default: return visit(float_codec<CODES_BF16>());
    }
}

template <typename Visitor> DEVICE void with_integer_codec(const encoding &stored, Visitor visit) {
    if (stored.codes == CODES_MINIFLOAT)
        return stored.bits == 8 ? visit(minifloat_codec<8>()) : visit(minifloat_codec<6>());
    if (stored.codes != CODES_UNIFORM) {
        if (stored.bits == 4) return visit(lookup_codec<4>());
        if (stored.bits == 3) return visit(lookup_codec<3>());
        return stored.bits == 5 ? visit(lookup_codec<5>()) : visit(lookup_codec<2>());
    }
    if (stored.bits == 4) return visit(uniform_codec<4>());
    switch (stored.bits) {
    case 1: return visit(uniform_codec<1>());
    case 2: return visit(uniform_codec<2>());
    case 3: return visit(uniform_codec<3>());
    case 5: return visit(uniform_codec<5>());
    case 6: return visit(uniform_codec<6>());
    case 7: return visit(uniform_codec<7>());
    default: return visit(uniform_codec<8>());
    }
}
