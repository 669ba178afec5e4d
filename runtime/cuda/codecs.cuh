/* The device's decoders, one for each kind of code. A thread decodes an octet, eight consecutive columns of a block,
 * of two consecutive rows: their words lie side by side in every line, so each load takes both.
 *
 * A codec has:
 *   CODES, BITS, TERMS           its kind, its width, and how many bf16 terms one of its levels needs
 *   fetch(block, place)          the two rows' octets
 *   level(octet, column, table)  one value before its scale and offset, exactly
 *   terms(octet, pair, table)    two of them as operands of mma_bf16(); here the table holds split_level()s
 */
#pragma once

#include "runtime/cuda/device.cuh"

constexpr uint32_t OCTET_COLUMNS = 8;
constexpr uint32_t BLOCK_OCTETS = BLOCK_COLUMNS / OCTET_COLUMNS;
constexpr uint32_t BF16_ONES = 0x3f803f80;

/* Where a thread works within a block of codes. */
struct block_place {
    uint32_t row; /* even */
    uint32_t octet;
};

/* The place that makes a lane's octets its own part of mma's first operand. Rows 2g and 2g + 1 act as the operand's
 * rows g and g + 8, and the order of the columns is free as long as the inputs follow it. */
DEVICE block_place lane_place() {
    return {lane_index() / BLOCK_OCTETS * 2, lane_index() % BLOCK_OCTETS};
}

template <uint32_t WORDS> struct octet_pair { uint32_t rows[2][WORDS]; };

DEVICE uint2 line_words(const uint8_t *block, uint32_t line, block_place at) {
    return load<uint2>(block + line * LINE_BYTES + at.row * sizeof(uint32_t));
}

DEVICE uint32_t low_halves(uint32_t first, uint32_t second) {
    return __byte_perm(first, second, 0x5410);
}

DEVICE uint32_t high_halves(uint32_t first, uint32_t second) {
    return __byte_perm(first, second, 0x7632);
}

DEVICE float2 floats_of_bf16_pair(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

/* Two values, each the sum of two bf16 terms: 16 significant bits, with all of a float's range. */
struct term_pairs {
    uint32_t high, low;
};

/* The high terms are cut and not rounded, so that no finite value becomes infinite. */
DEVICE term_pairs split(float first, float second) {
    uint32_t high = high_halves(__float_as_uint(first), __float_as_uint(second));
    float2 taken = floats_of_bf16_pair(high);
    return {high, bf16_pair(first - taken.x, second - taken.y)};
}

/* Both terms of one value in a word, the high one in the high half. */
DEVICE uint32_t split_level(float level) {
    term_pairs terms = split(level, level);
    return low_halves(terms.low, terms.high);
}

template <code_kind KIND> struct float_codec {
    static constexpr code_kind CODES = KIND;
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

    static DEVICE term_pairs terms(const uint32_t (&octet)[WORDS], uint32_t pair, const uint32_t *) {
        if (KIND == CODES_BF16) return {octet[pair], 0};
        return split(level(octet, 2 * pair, nullptr), level(octet, 2 * pair + 1, nullptr));
    }
};

/* Integer codes, gathered from their planes into one byte each. */
template <uint32_t WIDTH> struct integer_codes {
    static constexpr uint32_t BITS = WIDTH, QUADS = OCTET_COLUMNS / QUAD_COLUMNS;

    static DEVICE octet_pair<QUADS> fetch(const uint8_t *block, block_place at) {
        octet_pair<QUADS> octets = {};
        add_plane<8>(octets, block, at);
        add_plane<4>(octets, block, at);
        add_plane<2>(octets, block, at);
        add_plane<1>(octets, block, at);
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
        return __byte_perm(octet[column / QUAD_COLUMNS], 0, 0x4440 + column % QUAD_COLUMNS);
    }
};

template <uint32_t BITS> struct uniform_codec : integer_codes<BITS> {
    static constexpr code_kind CODES = CODES_UNIFORM;
    static constexpr uint32_t TERMS = 1, MIDDLE = 1U << (BITS - 1);

    /* Below the exponent of 2^23, a float's low bits count in ones. That spares the slow conversion unit. */
    static DEVICE float level(const uint32_t (&octet)[2], uint32_t column, const float *) {
        return __uint_as_float(0x4b000000 | uniform_codec::code(octet, column)) - (0x1p23F + MIDDLE);
    }

    /* Likewise, the bf16 with the bytes 0x43 and c is 128 + c, for c up to 128. An eighth bit would reach the
     * exponent, so it chooses what to subtract instead: 128 where it is set, 256 where it is not. */
    static DEVICE term_pairs terms(const uint32_t (&octet)[2], uint32_t pair, const uint32_t *) {
        uint32_t raised = __byte_perm(octet[pair / 2], 0x43, pair % 2 ? 0x4342 : 0x4140);
        if (BITS < 8) return {bf16_pair_fma(raised, BF16_ONES, (0xc300 + MIDDLE) * 0x10001), 0};
        return {bf16_pair_fma(raised & 0xff7fff7f, BF16_ONES, (raised & 0x00800080) ^ 0xc380c380), 0};
    }
};

/* A codebook's levels are small whole numbers, which one term holds. */
template <code_kind KIND, uint32_t BITS> struct lookup_codec : integer_codes<BITS> {
    static constexpr code_kind CODES = KIND;
    static constexpr uint32_t TERMS = KIND == CODES_TABLE ? 2 : 1;

    static DEVICE float level(const uint32_t (&octet)[2], uint32_t column, const float *table) {
        return table[lookup_codec::code(octet, column)];
    }

    static DEVICE term_pairs terms(const uint32_t (&octet)[2], uint32_t pair, const uint32_t *table) {
        uint32_t first = table[lookup_codec::code(octet, 2 * pair)];
        uint32_t second = table[lookup_codec::code(octet, 2 * pair + 1)];
        return {high_halves(first, second), low_halves(first, second)};
    }
};

using table_codec = lookup_codec<CODES_TABLE, TABLE_BITS>;
template <uint32_t BITS> using codebook_codec = lookup_codec<CODES_CODEBOOK, BITS>;

/* Calls visit() with the encoding's codec, as an empty value that carries the type. */
template <typename Visitor> DEVICE void with_codec(const encoding &stored, Visitor visit) {
    switch (stored.codes) {
    case CODES_F32: return visit(float_codec<CODES_F32>());
    case CODES_F16: return visit(float_codec<CODES_F16>());
    case CODES_BF16: return visit(float_codec<CODES_BF16>());
    case CODES_TABLE: return visit(table_codec());
    case CODES_CODEBOOK:
        switch (stored.bits) {
        case 2: return visit(codebook_codec<2>());
        case 3: return visit(codebook_codec<3>());
        case 4: return visit(codebook_codec<4>());
        default: return visit(codebook_codec<5>());
        }
    default: break;
    }
    switch (stored.bits) {
    case 1: return visit(uniform_codec<1>());
    case 2: return visit(uniform_codec<2>());
    case 3: return visit(uniform_codec<3>());
    case 4: return visit(uniform_codec<4>());
    case 5: return visit(uniform_codec<5>());
    case 6: return visit(uniform_codec<6>());
    case 7: return visit(uniform_codec<7>());
    default: return visit(uniform_codec<8>());
    }
}
