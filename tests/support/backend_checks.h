/* Holds each operation of a back end to the scalar reference. Call these from a cmocka test. */
#pragma once

#include "runtime/session.h"
#include "tests/support/random_matrix.h"

typedef struct {
    encoding encodings[MAX_LINEAR_PARTS];
    uint32_t rows[MAX_LINEAR_PARTS]; /* a 0 ends the parts */
    uint32_t columns, tokens;
    output_mode output;
    activation activation;
    bool has_norm, has_bias;
    norm_kind norm;
    float outlier; /* if not 0, the size of a few inputs; the others are near 1 */
    row_range coarse_rows;
    uint32_t coarse_table_rows;
} projection_case;

typedef struct {
    uint32_t heads, kv_heads, head_size, rope_pairs;
    cache_kind cache;
    struct {
        uint32_t position, count;
    } batches[8];       /* a count of 0 ends them */
    uint32_t sequences; /* 0 is 1 */
    uint32_t window;
    float score_cap;
    bool alibi, has_norms, norms_follow_rope;
} attention_case;

void check_projection(backend_opener *open, const projection_case *test);
void check_attention(backend_opener *open, const attention_case *test);

/* Every sample encoding, ragged and whole, at each of these numbers of tokens (a 0 ends them). */
void check_every_encoding(backend_opener *open, const uint32_t *token_counts);

/* Every output mode, norm and activation, on stacks of mixed encodings, with and without outliers. */
void check_every_fusion(backend_opener *open, const uint32_t *token_counts);

/* Every way of rounding or reordering the input, alone and after each norm. */
void check_every_input_form(backend_opener *open, const uint32_t *token_counts);

/* Head sizes, groupings, caches, windows and norms; prefill, decoding, and going back. */
void check_every_attention(backend_opener *open);
void check_every_embedding(backend_opener *open);

/* normalize() and blend(). */
void check_row_operations(backend_opener *open);

/* A NaN in one token's input reaches that token's outputs. */
void check_nan_is_not_lost(backend_opener *open, const uint32_t *token_counts);
