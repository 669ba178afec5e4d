/* Sizes and allocation. Bookkeeping comes from the must_ functions, which end the program when memory runs out;
 * whatever can be large comes from pages_alloc(), which fails in the ordinary way. */
#pragma once

#include "common/error.h"

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN_OF(a, b) ((a) < (b) ? (a) : (b))
#define MAX_OF(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(value, step) (((value) + (step) - 1) / (step))
#define ROUND_UP(value, step) (DIV_UP(value, step) * (step))

/* Passes on what a library allocated, or ends the program if that is NULL. */
void *must(void *allocation) __attribute__((returns_nonnull));

/* Zeroed memory, released with free(). */
void *must_alloc(size_t count, size_t size) __attribute__((returns_nonnull));
void *must_resize(void *items, size_t count, size_t size) __attribute__((returns_nonnull));
char *must_format(const char *format, ...) PRINTF_LIKE(1, 2) __attribute__((returns_nonnull));
char *must_format_list(const char *format, va_list args) PRINTF_LIKE(1, 0) __attribute__((returns_nonnull));

/* Returns `items` with room for `needed` of them, doubling *capacity as it goes. */
void *must_reserve(void *items, size_t *capacity, size_t needed, size_t size);

/* Zeroed pages that take physical memory only as they are touched. `purpose` words the error. */
void *pages_alloc(size_t bytes, const char *purpose, qerror *err);
void pages_free(void *pages);

/* Gives back the memory of the whole pages inside a range, whose contents are then unspecified. */
void pages_release(void *start, size_t bytes);

/* Many allocations with one lifetime. A zeroed arena is empty. */
typedef struct {
    struct arena_block *newest;
} arena;

void *arena_alloc(arena *pool, size_t count, size_t size) __attribute__((returns_nonnull)); /* zeroed */
char *arena_format(arena *pool, const char *format, ...) PRINTF_LIKE(2, 3) __attribute__((returns_nonnull));
void arena_free(arena *pool);
