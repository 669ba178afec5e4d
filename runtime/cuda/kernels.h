/* The launchers, as C sees them. Each takes one job, whose pointers are all into device memory, puts its kernels on
 * the queue and returns at once. None allocates or waits, so a run of them can be captured as a graph. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "common/memory.h"
#include "runtime/backend.h"
#include "runtime/cuda/tuning.h"

/* A stream, and what launchers need to know of the device behind it. */
typedef struct {
    cudaStream_t stream;
    uint32_t multiprocessors;
    uint32_t shared_bytes;        /* the most that a block may ask for */
    uint32_t paired_shared_bytes; /* the most if it is to share a multiprocessor with the next kernel's block */
    bool has_float8;              /* on its tensor cores */
    bool overlaps;                /* a kernel may start before the last one ends */
    cuda_tuning tuning;
} cuda_queue;

/* (block * group_reciprocal) >> GROUP_RECIPROCAL_BITS is block / group_blocks, for both up to 2^19. */
enum { GROUP_RECIPROCAL_BITS = 40 };

/* How to read any kind of scale but the nested in one way. Two neighbouring rows have a word each, maybe the same. */
typedef struct {
    uint32_t pair_bytes, second_word; /* from one such pair to the next, and from its first word to its second */
    uint32_t selectors[2];            /* for __byte_perm(): the word's bytes that are the scale's */
    uint32_t shift_places[2], shift_bits;
    float lowest_shift;
    uint32_t offset_bits; /* of the word */
    bool offset_follows;  /* as a word of its own */
} scale_reading;

typedef struct {
    const uint8_t *data;  /* the file's bytes, unchanged */
    matrix_layout layout; /* whose `codebook` has the levels of CODES_TABLE too */
    float reach;          /* the largest magnitude of a level */
    scale_reading reading;
    uint64_t group_reciprocal;
} device_matrix;

/* Kernels read the position and the ids from here and not from their arguments, so that a replay sees new ones. */
enum { MAX_BATCH = 2048 };

typedef struct {
    uint32_t position;
    int32_t tokens[MAX_BATCH];
} device_batch;

/* embed.cu */

typedef struct {
    const device_batch *batch;
    uint32_t tokens, sequences;                /* the tokens of each */
    device_matrix token_table, position_table; /* one of them may have no data */
    uint32_t width, first_position_row;
    float token_scale;
    float *out;
} embed_job;

cudaError_t launch_embed(const cuda_queue *queue, const embed_job *job);

/* 90 for sm_90. A build for an earlier chip runs on a later one too, but without the later one's instructions. */
cudaError_t find_compiled_architecture(int *architecture);

/* fused.cu: a whole projection from the packed weights. */

typedef struct {
    const float *rows;
    const float *gain, *bias; /* of the norm, as in `projection` */
    uint32_t tokens, columns;
    norm_kind norm;
    float square_weight, epsilon; /* the norm divides by the root of square_weight * (sum of squares) + epsilon */
    bool factor_last;             /* the norm is a gain and a factor, and the factor is applied to the results */
    bool aligned;                 /* every row, the gain and the bias can be read 16 bytes at a time */
    bool rotates;                 /* after the norm, for rotated matrices */
} projection_input;

typedef struct {
    float *rows;
    uint32_t width;
    output_mode mode;
    activation function;
    float cap;
} projection_output;

typedef struct {
    device_matrix weight;
    const float *bias;
    uint32_t first_output; /* where the part's results start in an output row */
} projection_part;

/* Each row of the output is then a place: one token in one of its experts. The parts stand for every expert's. */
typedef struct {
    const uint32_t *choices;        /* the expert of each place; NULL if there are no experts */
    const uint8_t *const *matrices; /* [experts][stride]: the data of their parts */
    uint32_t stride, places_per_input;
} expert_places;

typedef struct {
    projection_input in;
    projection_output out;
    uint32_t count;
    projection_part parts[MAX_LINEAR_PARTS];
    expert_places experts;
    void *scratch; /* fused_scratch_bytes() */
} projection_job;

size_t fused_scratch_bytes(const projection_job *job);
cudaError_t launch_fused_projection(const cuda_queue *queue, const projection_job *job);

/* dense.cu: what comes before and after a product by cuBLAS. */

typedef enum { DENSE_F16, DENSE_INT8, DENSE_FLOAT8 } dense_type;

/* A value is factors[row] * (terms[0] + terms[1]). Rows of f16 each have a power of two of their own, so that none
 * overflows, and the second term holds what the first one's rounding left. Bytes are exact. */
typedef struct {
    dense_type type;
    void *terms[2]; /* the second may be NULL */
    float *factors;
    uint32_t rows;
    uint32_t stride; /* a multiple of 32; zeros follow the last column */
} dense_operand;

typedef struct {
    projection_input in;
    dense_operand to;
} narrow_job;

typedef struct {
    device_matrix weight;
    uint32_t first_row; /* of a panel */
    dense_operand to;
} unpack_job;

typedef struct {
    const float *products; /* [tokens][stride], without the operands' factors; those of DENSE_INT8 are int32_t */
    uint32_t stride;
    dense_operand weights, inputs;
    const float *bias;
    projection_output out; /* under OUTPUT_GATE it already holds the gate's results, not yet activated */
} deliver_job;

cudaError_t launch_narrow(const cuda_queue *queue, const narrow_job *job);
cudaError_t launch_unpack(const cuda_queue *queue, const unpack_job *job);
cudaError_t launch_deliver(const cuda_queue *queue, const deliver_job *job);

/* inputs.cu: norms, reorders, rotates and rounds an input, after which a projection takes it as it is. */

typedef struct {
    projection_input in;
    const uint32_t *order; /* or NULL */
    input_kind rounding;
    float *out;
    dense_operand bytes; /* if it has a term, it gets the rounded rows too */
} condition_job;

cudaError_t launch_condition(const cuda_queue *queue, const condition_job *job);

/* rows.cu: the back end's normalize() and blend(), and the choice of experts. */

typedef struct {
    projection_input in;
    float *out;
} normalize_job;

typedef struct {
    row_blend how; /* with its shares on the device */
    uint32_t width;
    const float *in;
    float *out;
} blend_job;

/* Row r has the places from r * chosen on, from its best expert down. */
typedef struct {
    const float *logits; /* [rows, experts] */
    uint32_t rows, experts, chosen;
    bool renormalizes;
    uint32_t *choices; /* each place's expert */
    row_share *shares; /* each place and its weight */
} routing_job;

cudaError_t launch_routing(const cuda_queue *queue, const routing_job *job);
cudaError_t launch_normalize(const cuda_queue *queue, const normalize_job *job);
cudaError_t launch_blend(const cuda_queue *queue, const blend_job *job);

/* cache.cu and attention.cu */

enum { HEAD_ALIGNMENT = 8, HEAD_BYTE_ALIGNMENT = 16, MAX_JOB_SEQUENCES = 32 };

typedef struct {
    const device_batch *batch;
    uint32_t tokens, sequences; /* the tokens of each */
    uint32_t heads, kv_heads, head_size;
    uint32_t padded_head_size; /* a multiple of HEAD_ALIGNMENT */
    uint32_t head_bytes;       /* in the cache, with the scale that follows under CACHE_INT8; a multiple of 16 */
    uint32_t rope_pairs;
    const rope_table *rope;
    projection_input head_norms[2]; /* of queries and of keys, without their rows */
    bool norms_follow_rope;
    float scale, score_cap;
    uint32_t window;     /* MAX_CONTEXT for none */
    const float *slopes; /* of ALiBi, for each head; or NULL */
    float *qkv, *out;
    void *caches[MAX_JOB_SEQUENCES]; /* [capacity][keys, values][kv_heads][head_bytes] */
    cache_kind kind;
    uint32_t capacity;  /* of the smallest */
    void *scratch;      /* attention_scratch_bytes() */
    uint32_t *counters; /* one for each multiprocessor: zero at first, and left so */
} attention_job;

/* Norms and turns the queries in place, and adds the turned keys and the values to the cache. */
cudaError_t launch_cache_append(const cuda_queue *queue, const attention_job *job);

/* All of the back end's attend(). */
size_t attention_scratch_bytes(const cuda_queue *queue, const attention_job *job);
cudaError_t launch_attention(const cuda_queue *queue, const attention_job *job);

/* pick.cu */

enum { MAX_JOB_DRAWS = 32 };

typedef struct {
    uint32_t vocabulary, count;
    token_draw draws[MAX_JOB_DRAWS]; /* with their lists on the device */
    float *adjusted;                 /* [count, vocabulary] of scratch, if a draw has a list */
    int32_t *tokens;                 /* in pinned host memory */
} pick_job;

cudaError_t launch_pick(const cuda_queue *queue, const pick_job *job);

#ifdef __cplusplus
}
#endif
