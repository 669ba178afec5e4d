/* Scores a model on a text as llama-perplexity does: the text is cut into chunks, and the second half of each is
 * predicted. Logits are added up as they come, and none are kept. */
#pragma once

#include "format/quality.h"
#include "runtime/host_math.h"
#include "runtime/tokenizer/tokenizer.h"

enum { DEFAULT_CHUNK_TOKENS = 512, MIN_CHUNK_TOKENS = 3 };

#define MAX_TEXT_BYTES ((size_t)128 << 20) /* the tokenizer's limit */

/* `count` runs of `length` tokens, end to end. */
typedef struct {
    token_list tokens;
    uint32_t length;
    size_t count;
} text_chunks;

/* Reads at most `most` chunks from the start of a file, whose bytes are taken as they are if `raw` is set. Each starts
 * with the tokenizer's BOS, if it has one. A text shorter than `length` is one shorter chunk. */
bool text_chunks_read(text_chunks *text, tokenizer *encoder, const char *path, bool raw, uint32_t length, size_t most,
                      qerror *err);

/* The logits at these positions of a chunk are scored, each against the token after it. */
static inline uint32_t first_scored_position(const text_chunks *text) {
    return text->length / 2;
}

static inline uint32_t scored_positions(const text_chunks *text) {
    return text->length - 1 - first_scored_position(text);
}

typedef struct {
    double sum, squares;
} moments;

/* Start with all but the first two zeroed. */
typedef struct {
    const host_math *math;
    uint32_t vocabulary;
    uint64_t tokens, agreements;
    moments surprise, reference_surprise, divergence;
    bool has_reference;
} score_sheet;

/* Adds `rows` of finite logits, whose next tokens are `expected`. `reference` is the other model's, or NULL. */
void score_logits(score_sheet *sheet, const float *logits, const float *reference, const int32_t *expected,
                  size_t rows);

quality score_result(const score_sheet *sheet, const text_chunks *text);
