/* Measures what this machine allows, on all threads: 8-bit dot products, and reading a mapped file, with software
 * prefetch or without, whichever is faster. Prints JSON. */
#include "common/clock.h"
#include "common/cores.h"
#include "common/memory.h"
#include "common/vectorize.h"
#include "format/qfile.h"

#include <math.h>
#include <stdlib.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { PASSES = 3, PIECE_BYTES = 1 << 20, PREFETCH_BYTES = 8192, CHAINS = 12, ROUNDS = 1 << 23 };

typedef uint64_t line __attribute__((vector_size(LINE_BYTES)));

/* Reads one piece, or with two streams half a piece each from `lines` and from `far`. */
VECTORIZED static uint64_t read_piece(const line *lines, const line *far, bool prefetches) {
    uint64_t sum[4] = {0};
    for (size_t i = 0; i < PIECE_BYTES / LINE_BYTES; i++) {
        const line *next = far ? (i % 2 ? far : lines) + i / 2 : lines + i;
        if (prefetches) __builtin_prefetch(next + PREFETCH_BYTES / LINE_BYTES, 0, 2);
        for (int word = 0; word < 4; word++)
            sum[word] ^= (*next)[word] ^ (*next)[word + 4];
    }
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}

/* The mean of some passes, after one that maps the pages. */
static double read_gb_s(const qfile *file, size_t streams, bool prefetches) {
    size_t pieces = qfile_bytes(file) / PIECE_BYTES;
    double start = 0;
    for (int pass = 0; pass <= PASSES; pass++) {
        if (pass == 1) start = clock_seconds();
#pragma omp parallel for schedule(static)
        for (size_t piece = 0; piece < pieces; piece++) {
            const void *lines = qfile_data(file, piece * PIECE_BYTES / streams);
            const void *far = streams == 2 ? qfile_data(file, (pieces + piece) * PIECE_BYTES / 2) : NULL;
            [[maybe_unused]] volatile uint64_t kept = read_piece(lines, far, prefetches);
        }
    }
    return (double)pieces * PIECE_BYTES * PASSES / (clock_seconds() - start) / 1e9;
}

#ifdef __x86_64__
/* Each returns the products that it made. The empty asm keeps the compiler from folding the loop. */
__attribute__((target("avx512f,avx512vnni"))) static double multiply_avx512(void) {
    __m512i sums[CHAINS] = {0}, bytes = _mm512_set1_epi32(1);
    for (int round = 0; round < ROUNDS; round++) {
        UNROLLED for (int i = 0; i < CHAINS; i++) {
            sums[i] = _mm512_dpbusd_epi32(sums[i], bytes, bytes);
            __asm__ volatile("" : "+v"(sums[i]));
        }
    }
    return 64.0 * CHAINS * ROUNDS;
}

__attribute__((target("avx2"))) static double multiply_avx2(void) {
    __m256i sums[CHAINS] = {0}, bytes = _mm256_set1_epi32(1);
    for (int round = 0; round < ROUNDS; round++) {
        UNROLLED for (int i = 0; i < CHAINS; i++) {
            sums[i] = _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(bytes, bytes));
            __asm__ volatile("" : "+x"(sums[i]), "+x"(bytes));
        }
    }
    return 32.0 * CHAINS * ROUNDS;
}
#endif

/* NaN where there is no probe. */
static double int8_gops(void) {
    double products = NAN, start = clock_seconds();
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        products = 0;
#pragma omp parallel reduction(+ : products)
        products += __builtin_cpu_supports("avx512vnni") ? multiply_avx512() : multiply_avx2();
    }
#endif
    return 2 * products / (clock_seconds() - start) / 1e9;
}

int main(int argc, char **argv) {
    qerror err = {"usage: probe_limits MODEL.qm"};
    qfile *file = argc == 2 ? qfile_open(argv[1], &err) : NULL;
    if (!file) {
        error_print(stderr, "probe_limits", &err);
        return EXIT_FAILURE;
    }
    set_thread_count(0);
    cJSON *limits = must(cJSON_CreateObject());
    cJSON_AddNumberToObject(limits, "read_gb_s", fmax(read_gb_s(file, 1, true), read_gb_s(file, 1, false)));
    cJSON_AddNumberToObject(limits, "two_stream_gb_s", fmax(read_gb_s(file, 2, true), read_gb_s(file, 2, false)));
    cJSON_AddNumberToObject(limits, "int8_gops", int8_gops());
    json_print_and_delete(limits);
    qfile_close(file);
    return EXIT_SUCCESS;
}
