/* What the forward pass asks of a device. Operations are coarse and fused, run in the order given, and may return
 * before they are done; the first failure among them is kept and reported by finish().
 *
 * Activations are rows of floats in the back end's memory, one row a token, with no padding. Weights are named by
 * their tensors: a back end finds them in the file, and checks them (qfile_check) before it reports any result. */
#pragma once

#include "format/decoder.h"
#include "format/qfile.h"
#include "runtime/draw.h"

/* Under CACHE_INT8, each head of a key or a value is rounded to 127 steps of its largest magnitude. */
typedef enum { CACHE_F16, CACHE_F32, CACHE_INT8, CACHE_KINDS } cache_kind;

static inline size_t cache_element_bytes(cache_kind kind) {
    return kind == CACHE_F32 ? sizeof(float) : kind == CACHE_F16 ? sizeof(uint16_t) : sizeof(int8_t);
}

typedef struct {
    uint64_t first, end;
} byte_range;

typedef struct {
    const qfile *file;
    const decoder_shape *shape; /* its `layers` count the caches */
    uint32_t context;           /* the most positions; the cache takes memory only as it fills */
    cache_kind cache;
    uint8_t *cache_memory; /* or NULL; on the CPU, cpu_cache_bytes() zeroed bytes to keep the caches in */
    byte_range weights;    /* the part of the file that operations will name; all of it if empty */
} backend_config;

typedef enum {
    OUTPUT_STORE,    /* out = y */
    OUTPUT_ADD,      /* out += y */
    OUTPUT_ACTIVATE, /* out = activation(y) */
    OUTPUT_GATE,     /* out = activation(y of part 0) * (y of part 1) */
    OUTPUT_CAP,      /* out = y under the decoder_shape's logit_cap */
} output_mode;

typedef struct {
    uint32_t first, end;
} row_range;

/* The kind of norm and its epsilon are the decoder_shape's. */
typedef struct {
    const float *gain, *bias; /* without a gain there is no norm; the bias may be NULL */
} norm_vectors;

typedef struct {
    const qtensor *weight;
    const float *bias; /* or NULL */
    uint32_t slice;
} linear_part;

/* y = the outputs of 1 to 3 matrices for one input, end to end. The parts may differ in encoding and, unless they are
 * a gate and its partner, in rows. They prepare their input alike. The activation is the decoder_shape's. A matrix
 * with column scales comes alone, and without a norm. */
typedef struct {
    norm_vectors norm; /* of the input */
    uint32_t count;
    linear_part parts[MAX_LINEAR_PARTS];
    output_mode output;

    /* Where a back end may round to 8 bits, if that makes it faster. Elsewhere it keeps at least 11. */
    row_range coarse_rows;      /* of the input */
    uint32_t coarse_table_rows; /* the entries of the matrices' tables, for this many rows at the input's end */
} projection;

/* The arguments of one project(). */
typedef struct {
    projection what;
    const float *in;
    float *out;
    uint32_t count;
} projection_call;

/* What differs between the layers' attention. The rest is the decoder_shape's. */
typedef struct {
    uint32_t window, rope; /* as in decoder_attention */
    norm_vectors query_norm, key_norm;
} attention_form;

typedef struct {
    uint32_t row;
    float weight;
} row_share;

/* Each of `count` rows of `out` gets the sum of `terms` weighted rows of `in`, taken in order. All are `width` wide. */
typedef struct {
    const row_share *shares; /* [count, terms], in host memory until finish() */
    uint32_t count, terms;
    bool adds; /* to what `out` holds */
} row_blend;

/* hidden += each row's chosen experts' results for it, weighted. */
typedef struct {
    const expert_mixture *mixture;
    projection first_half, second_half; /* of the first expert */
    const float *router_logits;
    float *hidden;
    float *inner, *results; /* scratch, with a row for each row's each expert */
    uint32_t rows;
} mixture_call;

/* Consecutive tokens of some sequences, all from one position. Whatever their caches hold from there on is overwritten.
 */
typedef struct {
    const int32_t *tokens; /* [sequences, count], in host memory until finish(); each is below the vocabulary's size */
    uint32_t count, position, sequences;
    bool is_decoding; /* each token stands for a step of generation, and not for part of a prompt */
} token_batch;

static inline uint32_t batch_rows(const token_batch *batch) {
    return batch->count * batch->sequences;
}

typedef struct backend backend;

typedef struct {
    /* Memory for activations and small vectors, which lives as long as the back end. */
    float *(*alloc)(backend *self, size_t count, qerror *err);
    /* `host` may be freed on return. */
    void (*upload)(backend *self, float *to, const float *host, size_t count);
    /* `host` is filled by the time finish() returns. */
    void (*download)(backend *self, float *host, const float *from, size_t count);

    /* Names the batch that embed() and attend() then work on. */
    void (*begin)(backend *self, const token_batch *batch);
    /* out[t] = tokens' row for token t times the embedding_scale, plus positions' row for its position. One of the two
     * tables may be NULL. */
    void (*embed)(backend *self, const qtensor *tokens, const qtensor *positions, float *out);
    /* `in` has `count` rows, at most max_batch, as wide as the matrices; it does not overlap `out`. */
    void (*project)(backend *self, const projection *what, const float *in, float *out, uint32_t count);
    /* The same for calls of which none writes what another reads or writes. Together they have up to
     * max_batch * (1 + the decoder_shape's `chosen`) rows. */
    void (*project_group)(backend *self, const projection_call *calls, size_t count);
    /* Takes rows of queries, keys and values, which it may overwrite: norms and turns the first two, adds the last two
     * to the cache, and writes causal attention over the cache as rows of heads * head_size. Sequence s uses the cache
     * first_cache + s. */
    void (*attend)(backend *self, const attention_form *form, uint32_t first_cache, float *qkv, float *out);
    /* Over rows of `width`. If `in` is `out`, the result replaces it; otherwise it is added to `out`. */
    void (*normalize)(backend *self, norm_vectors norm, const float *in, float *out, uint32_t count);
    void (*blend)(backend *self, const row_blend *how, const float *in, float *out);
    /* Copies the first positions of one cache to another. */
    void (*copy_cache)(backend *self, uint32_t to, uint32_t from, uint32_t positions);

    /* The next five spare a device from waiting for the host. A back end in the host's memory leaves them NULL. */

    /* Chooses experts and runs them, if it can for so many rows. */
    bool (*can_mix)(backend *self, const expert_mixture *mixture, uint32_t rows);
    void (*mix)(backend *self, const mixture_call *call);
    /* Returns where the tokens will be once finish() has returned: NO_TOKEN for logits that are not all finite. The
     * logits are in the back end's memory, and the lists in the host's. */
    const int32_t *(*pick)(backend *self, const token_draw *draws, uint32_t count);
    /* After begin(): may repeat the operations of an earlier batch that had this form and as many rows. If it returns
     * false, the caller asks for them, and then calls end_pass(). */
    bool (*replay)(backend *self, uint64_t form);
    void (*end_pass)(backend *self);

    /* Waits for everything asked so far. Once it has failed, it keeps failing. */
    bool (*finish)(backend *self, qerror *err);
    void (*destroy)(backend *self);
} backend_ops;

/* The first member of each back end's own structure. */
struct backend {
    const backend_ops *ops;
    const char *device;    /* "cpu" or "cuda" */
    char description[160]; /* "NVIDIA H100 80GB HBM3", "avx2, 2 threads" */
    uint32_t max_batch;    /* the most rows in a batch */
    double guess_cost;     /* about what each row of a small batch adds to the time of a single one */
    bool ignores_batching; /* a row that is not coarse gets the very same result in any batch */
    uint64_t device_bytes; /* the most memory held so far outside the process */
};

/* For a back end that gains nothing from knowing a group. */
static inline void project_in_turn(backend *self, const projection_call *calls, size_t count) {
    for (const projection_call *call = calls; call < calls + count; call++)
        self->ops->project(self, &call->what, call->in, call->out, call->count);
}

/* The file and the shape must outlive the back end. The CPU's uses OpenMP's thread count. */
backend *cpu_backend_open(const backend_config *config, qerror *err);
backend *cuda_backend_open(const backend_config *config, qerror *err);

size_t cpu_cache_bytes(const decoder_shape *shape, uint32_t caches, uint32_t context, cache_kind kind);

/* False, with the reason in one line, if this build or this machine cannot run cuda_backend_open(). */
bool cuda_is_available(qerror *why);

/* Starts the GPU, which takes a good part of a second, and asks how much of its memory is free. */
bool cuda_free_bytes(uint64_t *bytes, qerror *err);
