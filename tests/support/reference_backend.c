#include "tests/support/reference_backend.h"

#include "common/memory.h"
#include "format/decode.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    backend base;
    backend_config config;
    arena memory;
    token_batch batch;
    float *cache; /* [layers, context, a row of queries, keys and values] */
} reference;

static float *alloc(backend *base, size_t count, qerror *err) {
    (void)err;
    return arena_alloc(&((reference *)base)->memory, count, sizeof(float));
}

static void copy(backend *base, float *to, const float *from, size_t count) {
    (void)base;
    memcpy(to, from, count * sizeof *to);
}

static void begin(backend *base, const token_batch *batch) {
    ((reference *)base)->batch = *batch;
}

static void decode_row(const reference *self, const qtensor *matrix, uint32_t row, float *values) {
    matrix_decode_row(&matrix->layout, qfile_data(self->config.file, matrix->offset), row, values);
}

static void embed(backend *base, const qtensor *tokens, const qtensor *positions, float *out) {
    const reference *self = (reference *)base;
    size_t width = tokens->layout.columns;
    float *added = must_alloc(width, sizeof *added);
    for (uint32_t t = 0; t < batch_rows(&self->batch); t++) {
        decode_row(self, tokens, (uint32_t)self->batch.tokens[t], out + t * width);
        if (positions) decode_row(self, positions, self->batch.position + t % self->batch.count, added);
        for (size_t i = 0; i < width; i++)
            out[t * width + i] += added[i];
    }
    free(added);
}

void reference_normalize(const decoder_shape *shape, const projection *what, const float *row, double *out) {
    uint32_t columns = what->parts[0].weight->layout.columns;
    double mean = 0, variance = 0;
    for (size_t i = 0; i < columns && shape->norm == NORM_LAYER; i++)
        mean += (double)row[i] / columns;
    for (size_t i = 0; i < columns; i++)
        variance += (row[i] - mean) * (row[i] - mean) / columns;
    for (size_t i = 0; i < columns; i++) {
        out[i] = row[i];
        if (what->norm_gain) out[i] = (row[i] - mean) / sqrt(variance + shape->norm_epsilon) * what->norm_gain[i];
        if (what->norm_bias) out[i] += what->norm_bias[i];
    }
}

double reference_activate(activation function, double x) {
    switch (function) {
    case ACTIVATION_SILU: return x / (1 + exp(-x));
    case ACTIVATION_GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    default: return x < 0 ? 0 : x;
    }
}

/* y[token, all the parts' rows] */
static void multiply(const reference *self, const projection *what, const float *in, size_t count, size_t rows,
                     double *y) {
    size_t columns = what->parts[0].weight->layout.columns;
    double *x = must_alloc(count * columns, sizeof *x);
    float *weights = must_alloc(columns, sizeof *weights);
    for (size_t t = 0; t < count; t++)
        reference_normalize(self->config.shape, what, in + t * columns, x + t * columns);
    for (uint32_t part = 0; part < what->count; part++)
        for (uint32_t row = 0; row < what->parts[part].weight->layout.rows; row++, y++) {
            decode_row(self, what->parts[part].weight, row, weights);
            for (size_t t = 0; t < count; t++) {
                double sum = what->parts[part].bias ? what->parts[part].bias[row] : 0;
                for (size_t i = 0; i < columns; i++)
                    sum += weights[i] * x[t * columns + i];
                y[t * rows] = sum;
            }
        }
    free(x);
    free(weights);
}

static void project(backend *base, const projection *what, const float *in, float *out, uint32_t count) {
    const reference *self = (reference *)base;
    size_t rows = 0;
    for (uint32_t part = 0; part < what->count; part++)
        rows += what->parts[part].weight->layout.rows;
    double *y = must_alloc(count * rows, sizeof *y);
    multiply(self, what, in, count, rows, y);
    size_t width = what->output == OUTPUT_GATE ? rows / 2 : rows;
    for (size_t t = 0; t < count; t++)
        for (size_t i = 0; i < width; i++) {
            double value = y[t * rows + i];
            if (what->output == OUTPUT_ADD) value += out[t * width + i];
            if (what->output == OUTPUT_ACTIVATE || what->output == OUTPUT_GATE)
                value = reference_activate(self->config.shape->activation, value);
            if (what->output == OUTPUT_GATE) value *= y[t * rows + width + i];
            out[t * width + i] = (float)value;
        }
    free(y);
}

static void rotate(const decoder_shape *shape, uint32_t position, float *head) {
    for (size_t i = 0; i < shape->rope_pairs; i++) {
        double angle = (float)position * shape->rope_frequencies[i], a = head[i], b = head[i + shape->rope_pairs];
        head[i] = (float)(a * cos(angle) - b * sin(angle));
        head[i + shape->rope_pairs] = (float)(b * cos(angle) + a * sin(angle));
    }
}

static void attend_head(const decoder_shape *shape, const float *cache, uint32_t position, uint32_t head, float *out) {
    size_t size = shape->head_size, width = decoder_qkv_width(shape);
    const float *query = cache + position * width + head * size;
    const float *keys = cache + (shape->heads + head / (shape->heads / shape->kv_heads)) * size;
    const float *values = keys + shape->kv_heads * size;
    double *scores = must_alloc(position + 1, sizeof *scores), peak = -INFINITY, total = 0, mixed[MAX_HEAD_SIZE] = {0};
    for (size_t p = 0; p <= position; p++) {
        for (size_t i = 0; i < size; i++)
            scores[p] += (double)query[i] * keys[p * width + i] * shape->attention_scale;
        peak = fmax(peak, scores[p]);
    }
    for (size_t p = 0; p <= position; p++) {
        double weight = exp(scores[p] - peak);
        total += weight;
        for (size_t i = 0; i < size; i++)
            mixed[i] += weight * values[p * width + i];
    }
    for (size_t i = 0; i < size; i++)
        out[i] = (float)(mixed[i] / total);
    free(scores);
}

static void round_to_int8(float *head, size_t size) {
    float peak = 0;
    for (size_t i = 0; i < size; i++)
        peak = fmaxf(peak, fabsf(head[i]));
    float step = peak / INT8_MAX;
    for (size_t i = 0; step > 0 && i < size; i++)
        head[i] = (float)rint((double)head[i] * (1 / step)) * step;
}

static float *cache_of(const reference *self, uint32_t index) {
    return self->cache + (size_t)index * self->config.context * decoder_qkv_width(self->config.shape);
}

static void attend(backend *base, uint32_t first, float *qkv, float *out) { // NOLINT(readability-non-const-parameter)
    const reference *self = (reference *)base;
    const decoder_shape *shape = self->config.shape;
    size_t width = decoder_qkv_width(shape);
    for (uint32_t t = 0; t < batch_rows(&self->batch); t++) {
        uint32_t position = self->batch.position + t % self->batch.count;
        float *cache = cache_of(self, first + t / self->batch.count), *row = cache + position * width;
        memcpy(row, qkv + t * width, width * sizeof *qkv);
        for (size_t head = 0; head < shape->heads + 2 * shape->kv_heads; head++, row += shape->head_size) {
            if (head < shape->heads + shape->kv_heads) rotate(shape, position, row);
            if (head >= shape->heads && self->config.cache == CACHE_INT8) round_to_int8(row, shape->head_size);
        }
        for (uint32_t head = 0; head < shape->heads; head++)
            attend_head(shape, cache, position, head, out + ((size_t)t * shape->heads + head) * shape->head_size);
    }
}

static void copy_cache(backend *base, uint32_t to, uint32_t from, uint32_t positions) {
    const reference *self = (reference *)base;
    copy(base, cache_of(self, to), cache_of(self, from), (size_t)positions * decoder_qkv_width(self->config.shape));
}

static bool finish(backend *base, qerror *err) {
    (void)base, (void)err;
    return true;
}

static void destroy(backend *base) {
    arena_free(&((reference *)base)->memory);
    free(base);
}

backend *reference_backend_open(const backend_config *config, qerror *err) {
    static const backend_ops ops = {.alloc = alloc,
                                    .upload = copy,
                                    .download = copy,
                                    .begin = begin,
                                    .embed = embed,
                                    .project = project,
                                    .attend = attend,
                                    .copy_cache = copy_cache,
                                    .finish = finish,
                                    .destroy = destroy};
    reference *self = must_alloc(1, sizeof *self);
    self->base = (backend){.ops = &ops, .device = "reference", .max_batch = 1024};
    self->config = *config;
    self->cache =
        alloc(&self->base, (size_t)config->shape->layers * config->context * decoder_qkv_width(config->shape), err);
    return &self->base;
}
