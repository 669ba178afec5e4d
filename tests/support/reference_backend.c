#include "tests/support/reference_backend.h"

#include "common/memory.h"
#include "format/decode.h"
#include "format/rotation.h"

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

static float *alloc(backend *base, size_t count, qerror *) {
    return arena_alloc(&((reference *)base)->memory, count, sizeof(float));
}

static void copy(backend *, float *to, const float *from, size_t count) {
    memcpy(to, from, count * sizeof *to);
}

static void begin(backend *base, const token_batch *batch) {
    ((reference *)base)->batch = *batch;
}

static void decode_row(const reference *self, const qtensor *matrix, uint32_t slice, uint32_t row, float *values) {
    matrix_decode_row(&matrix->layout, qfile_data(self->config.file, slice_offset(matrix, slice)), row, values);
}

static void embed(backend *base, const qtensor *tokens, const qtensor *positions, float *out) {
    const reference *self = (reference *)base;
    const decoder_shape *shape = self->config.shape;
    size_t width = (tokens ? tokens : positions)->layout.columns;
    float *token = must_alloc(2 * width, sizeof *token), *place = token + width;
    for (uint32_t t = 0; t < batch_rows(&self->batch); t++) {
        uint32_t position = self->batch.position + t % self->batch.count;
        if (tokens) decode_row(self, tokens, 0, (uint32_t)self->batch.tokens[t], token);
        if (positions) decode_row(self, positions, 0, shape->first_position_row + position, place);
        for (size_t i = 0; i < width; i++)
            out[t * width + i] = token[i] * shape->embedding_scale + place[i];
    }
    free(token);
}

void reference_normalize(const decoder_shape *shape, norm_vectors norm, const float *row, size_t columns, double *out) {
    double mean = 0, variance = 0;
    for (size_t i = 0; i < columns && shape->norm == NORM_LAYER; i++)
        mean += row[i] / (double)columns;
    for (size_t i = 0; i < columns; i++)
        variance += (row[i] - mean) * (row[i] - mean) / (double)columns;
    for (size_t i = 0; i < columns; i++) {
        out[i] = row[i];
        if (norm.gain) out[i] = (row[i] - mean) / sqrt(variance + shape->norm_epsilon) * norm.gain[i];
        if (norm.bias) out[i] += norm.bias[i];
    }
}

static void normalize_row(const decoder_shape *shape, norm_vectors norm, const float *row, size_t columns, float *out) {
    double *normalized = must_alloc(columns, sizeof *normalized);
    reference_normalize(shape, norm, row, columns, normalized);
    for (size_t i = 0; i < columns; i++)
        out[i] = (float)(normalized[i] + (row == out ? 0 : out[i]));
    free(normalized);
}

static void normalize(backend *base, norm_vectors norm, const float *in, float *out, uint32_t count) {
    const decoder_shape *shape = ((reference *)base)->config.shape;
    for (size_t t = 0; t < count; t++)
        normalize_row(shape, norm, in + t * shape->width, shape->width, out + t * shape->width);
}

static void blend(backend *base, const row_blend *how, const float *in, float *out) {
    size_t width = ((reference *)base)->config.shape->width;
    for (size_t i = 0; i < how->count * width; i++) {
        const row_share *shares = how->shares + i / width * how->terms;
        double sum = how->adds ? out[i] : 0;
        for (size_t term = 0; term < how->terms; term++)
            sum += (double)shares[term].weight * in[shares[term].row * width + i % width];
        out[i] = (float)sum;
    }
}

static double capped(double cap, double x) {
    return cap > 0 ? cap * tanh(x / cap) : x;
}

double reference_activate(activation function, double x) {
    switch (function) {
    case ACTIVATION_SILU: return x / (1 + exp(-x));
    case ACTIVATION_GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    default: return x < 0 ? 0 : x;
    }
}

static float nearest_float8(float x) {
    int exponent = MAX_OF(ilogbf(x), -6) - 3;
    return ldexpf(rintf(ldexpf(x, -exponent)), exponent);
}

/* SPEC.md's "Rounded inputs". */
static void round_floats(input_kind kind, float *x, size_t count) {
    float low = 0, high = 0, limit = kind == INPUTS_INT8_OUTLIERS ? 6 : INFINITY;
    for (size_t i = 0; i < count; i++) {
        if (fabsf(x[i]) >= limit) continue;
        low = fminf(low, x[i]);
        high = fmaxf(high, x[i]);
    }
    float step =
        kind == INPUTS_FLOAT8 ? fmaxf(fmaxf(high, -low) / 448, 0x1p-23F) : fmaxf(fmaxf(high, -low) / 127, 1e-5F);
    if (kind == INPUTS_INT8_ASYMMETRIC) step = fmaxf((high - low) / 255, 0x1p-23F);
    float zero = rintf(-low / step);
    for (size_t i = 0; i < count; i++) {
        if (kind == INPUTS_FLOAT8)
            x[i] = nearest_float8(x[i] / step) * step;
        else if (fabsf(x[i]) < limit)
            x[i] = (fminf(rintf(x[i] / step) + zero, 255) - zero) * step;
    }
}

/* Decoding undoes a matrix's rotation, so the input's is undone too. */
static void round_row(encoding stored, bool is_decoding, double *x, size_t columns) {
    if (stored.inputs == INPUTS_FLOAT || (stored.inputs == INPUTS_INT8_PROMPT && is_decoding)) return;
    float *floats = must_alloc(columns, sizeof *floats);
    for (size_t i = 0; i < columns; i++)
        floats[i] = (float)x[i];
    if (stored.rotated) rotate_row(floats, columns);
    round_floats(stored.inputs, floats, columns);
    if (stored.rotated) unrotate_row(floats, columns);
    for (size_t i = 0; i < columns; i++)
        x[i] = floats[i];
    free(floats);
}

/* y[token, all the parts' rows] */
static void multiply(const reference *self, const projection *what, const float *in, size_t count, size_t rows,
                     double *y) {
    size_t columns = what->parts[0].weight->layout.columns;
    double *x = must_alloc(count * columns, sizeof *x);
    float *weights = must_alloc(columns, sizeof *weights);
    for (size_t t = 0; t < count; t++) {
        reference_normalize(self->config.shape, what->norm, in + t * columns, columns, x + t * columns);
        round_row(what->parts[0].weight->layout.encoding, self->batch.is_decoding, x + t * columns, columns);
    }
    for (uint32_t part = 0; part < what->count; part++)
        for (uint32_t row = 0; row < what->parts[part].weight->layout.rows; row++, y++) {
            decode_row(self, what->parts[part].weight, what->parts[part].slice, row, weights);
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
            if (what->output == OUTPUT_CAP) value = capped(self->config.shape->logit_cap, value);
            out[t * width + i] = (float)value;
        }
    free(y);
}

static void rotate(const decoder_shape *shape, const rope_table *rope, uint32_t position, float *head) {
    for (size_t i = 0; i < shape->rope_pairs; i++) {
        double angle = (float)position * rope->frequencies[i], a = head[i], b = head[i + shape->rope_pairs];
        head[i] = (float)(rope->gain * (a * cos(angle) - b * sin(angle)));
        head[i + shape->rope_pairs] = (float)(rope->gain * (b * cos(angle) + a * sin(angle)));
    }
}

static void turn(const decoder_shape *shape, norm_vectors norm, uint32_t rope, uint32_t position, float *head) {
    if (!shape->head_norms_follow_rope) normalize_row(shape, norm, head, shape->head_size, head);
    if (rope != NO_ROPE) rotate(shape, &shape->ropes[rope], position, head);
    if (shape->head_norms_follow_rope) normalize_row(shape, norm, head, shape->head_size, head);
}

static void attend_head(const decoder_shape *shape, uint32_t window, const float *cache, uint32_t position,
                        uint32_t head, float *out) {
    size_t size = shape->head_size, width = decoder_qkv_width(shape);
    size_t first = window && position >= window ? position + 1 - window : 0;
    const float *query = cache + position * width + head * size;
    const float *keys = cache + (shape->heads + head / (shape->heads / shape->kv_heads)) * size;
    const float *values = keys + shape->kv_heads * size;
    double *scores = must_alloc(position + 1, sizeof *scores), peak = -INFINITY, total = 0, mixed[MAX_HEAD_SIZE] = {0};
    double slope = decoder_alibi_slope(shape, head);
    for (size_t p = first; p <= position; p++) {
        for (size_t i = 0; i < size; i++)
            scores[p] += (double)query[i] * keys[p * width + i] * shape->attention_scale;
        scores[p] = capped(shape->score_cap, scores[p]) - slope * (double)(position - p);
        peak = fmax(peak, scores[p]);
    }
    for (size_t p = first; p <= position; p++) {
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

// NOLINTNEXTLINE(readability-non-const-parameter)
static void attend(backend *base, const attention_form *form, uint32_t first, float *qkv, float *out) {
    const reference *self = (reference *)base;
    const decoder_shape *shape = self->config.shape;
    size_t width = decoder_qkv_width(shape);
    for (uint32_t t = 0; t < batch_rows(&self->batch); t++) {
        uint32_t position = self->batch.position + t % self->batch.count;
        float *cache = cache_of(self, first + t / self->batch.count), *row = cache + position * width;
        memcpy(row, qkv + t * width, width * sizeof *qkv);
        for (size_t head = 0; head < shape->heads + 2 * shape->kv_heads; head++, row += shape->head_size) {
            if (head < shape->heads + shape->kv_heads)
                turn(shape, head < shape->heads ? form->query_norm : form->key_norm, form->rope, position, row);
            if (head >= shape->heads && self->config.cache == CACHE_INT8) round_to_int8(row, shape->head_size);
        }
        for (uint32_t head = 0; head < shape->heads; head++)
            attend_head(shape, form->window, cache, position, head,
                        out + ((size_t)t * shape->heads + head) * shape->head_size);
    }
}

static void copy_cache(backend *base, uint32_t to, uint32_t from, uint32_t positions) {
    const reference *self = (reference *)base;
    copy(base, cache_of(self, to), cache_of(self, from), (size_t)positions * decoder_qkv_width(self->config.shape));
}

static bool finish(backend *, qerror *) {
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
                                    .project_group = project_in_turn,
                                    .attend = attend,
                                    .normalize = normalize,
                                    .blend = blend,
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
