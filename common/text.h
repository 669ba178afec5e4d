/* UTF-8, and text on its way to a person. */
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/* The length of the longest prefix that is valid UTF-8. */
size_t text_valid_utf8(const char *text, size_t size);

/* 3 if the text starts with a UTF-8 byte order mark, else 0. */
size_t text_bom_bytes(const char *text, size_t size);

/* Whether it starts with one of UTF-16's byte order marks. */
bool text_is_utf16(const char *text, size_t size);

/* Fails with "line L, column C: <problem>" for the byte at `offset` of a text that starts on `first_line`. */
#define fail_at(...) (error_at(__VA_ARGS__), always_false())
void error_at(const char *text, size_t first_line, size_t offset, const char *problem, qerror *err);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

/* Writes text that cannot steer a terminal: control characters and invalid bytes appear as \xNN. */
void text_print_line(FILE *stream, const char *text);

/* The same, but line feeds and tabs pass. */
void text_print_block(FILE *stream, const char *text, size_t size);

/* Finds, among the candidates offered one by one, the name that a person most likely meant by `wanted`. */
typedef struct {
    const char *wanted, *best;
    size_t distance;
} nearest_name;

void nearest_name_offer(nearest_name *search, const char *candidate);

/* "86.9 MB" and "134.5M": powers of ten. */
typedef struct {
    char text[32];
} short_text;

short_text text_of_bytes(uint64_t bytes);
short_text text_of_count(uint64_t count);
