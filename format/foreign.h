/* How other libraries pack their codes, as far as importing and exporting both need it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Into a zeroed stream of fields of up to 8 bits, low bits first: GPTQ's and compressed-tensors'. */
static inline void stream_put_field(uint8_t *bytes, size_t index, uint32_t bits, uint32_t value) {
    size_t at = index * bits / 8, shift = index * bits % 8;
    bytes[at] |= (uint8_t)(value << shift);
    if (shift + bits > 8) bytes[at + 1] |= (uint8_t)(value >> (8 - shift));
}

/* AWQ's words hold eight outputs each, the even ones first. This is an output's field in such a stream. */
static inline size_t awq_field_of(size_t output) {
    return output / 8 * 8 + output % 2 * 4 + output % 8 / 2;
}

/* The greatest: where groups and rows do not line up, groups of this size lie inside both. */
static inline uint32_t common_divisor(uint32_t a, uint32_t b) {
    while (b) {
        uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* optimum-quanto does not store its group size, but derives it. 0 stands for the whole row. */
static inline uint32_t quanto_group(uint64_t columns) {
    uint32_t group = columns > 128 ? 128 : 0;
    while (group && columns % group)
        group -= 32;
    return group;
}
