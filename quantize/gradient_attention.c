/* Attention in reverse. Its weights were never kept, so each head's are made again. */
#include "quantize/gradient.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const host_math *math;
    const decoder_shape *shape;
    const attention_form *form;
    size_t count, width;             /* of the rows of queries, keys and values */
    float *angles;                   /* [count, cosines and sines, pairs], or NULL */
    float *turned, *turned_gradient; /* those rows after their norms and RoPE */
    const float *out_gradient;
} attention_pass;

static float *list_angles(const decoder_shape *shape, const rope_table *rope, size_t count) {
    size_t pairs = shape->rope_pairs;
    float *angles = must_alloc(count * 2 * pairs, sizeof *angles);
    for (size_t position = 0; position < count; position++)
        for (size_t i = 0; i < pairs; i++) {
            angles[2 * position * pairs + i] = rope->gain * cosf((float)position * rope->frequencies[i]);
            angles[(2 * position + 1) * pairs + i] = rope->gain * sinf((float)position * rope->frequencies[i]);
        }
    return angles;
}

/* A gradient turns the other way: in the direction -1. */
static void turn(const attention_pass *pass, size_t position, float direction, float *head) {
    size_t pairs = pass->angles ? pass->shape->rope_pairs : 0;
    for (size_t i = 0; i < pairs; i++) {
        float cosine = pass->angles[2 * position * pairs + i];
        float sine = direction * pass->angles[(2 * position + 1) * pairs + i], a = head[i], b = head[pairs + i];
        head[i] = a * cosine - b * sine;
        head[pairs + i] = b * cosine + a * sine;
    }
}

/* Copies what a query's or a key's norm reads to `unnormed`, and returns that norm. */
static norm_vectors before_norm(const attention_pass *pass, const float *qkv, size_t position, size_t head,
                                float *unnormed) {
    const decoder_shape *shape = pass->shape;
    memcpy(unnormed, qkv + position * pass->width + head * shape->head_size, shape->head_size * sizeof *qkv);
    if (shape->head_norms_follow_rope) turn(pass, position, 1, unnormed);
    return head < shape->heads ? pass->form->query_norm : pass->form->key_norm;
}

static void turn_head(const attention_pass *pass, const float *qkv, size_t position, size_t head) {
    const decoder_shape *shape = pass->shape;
    float unnormed[MAX_HEAD_SIZE], *turned = pass->turned + position * pass->width + head * shape->head_size;
    norm_vectors norm = before_norm(pass, qkv, position, head, unnormed);
    if (norm.gain)
        pass->math->normalize(shape, norm, unnormed, shape->head_size, turned);
    else
        memcpy(turned, unnormed, shape->head_size * sizeof *turned);
    if (!shape->head_norms_follow_rope) turn(pass, position, 1, turned);
}

/* In place. */
static void unturn_gradient(const attention_pass *pass, const float *qkv, size_t position, size_t head) {
    const decoder_shape *shape = pass->shape;
    float unnormed[MAX_HEAD_SIZE], earlier[MAX_HEAD_SIZE] = {0};
    float *gradient = pass->turned_gradient + position * pass->width + head * shape->head_size;
    norm_vectors norm = before_norm(pass, qkv, position, head, unnormed);
    if (!shape->head_norms_follow_rope) turn(pass, position, -1, gradient);
    if (norm.gain) {
        norm_gradient(shape, norm, unnormed, shape->head_size, gradient, earlier);
        memcpy(gradient, earlier, shape->head_size * sizeof *gradient);
    }
    if (shape->head_norms_follow_rope) turn(pass, position, -1, gradient);
}

/* One query's dot products become its weights, and the weights' gradients those of the dot products. `slopes` is
 * scratch. */
static void undo_softmax(const attention_pass *pass, uint32_t head, size_t position, float *scores, float *gradients,
                         float *slopes) {
    const decoder_shape *shape = pass->shape;
    size_t end = position + 1, first = pass->form->window ? end - MIN_OF(pass->form->window, end) : 0;
    float alibi = decoder_alibi_slope(shape, head), peak = -INFINITY, total = 0, mean_gradient = 0;
    for (size_t j = first; j < end; j++) {
        float score = scores[j] * shape->attention_scale;
        float squashed = shape->score_cap > 0 ? tanhf(score / shape->score_cap) : 0;
        slopes[j] = shape->attention_scale * (1 - squashed * squashed);
        scores[j] = (shape->score_cap > 0 ? squashed * shape->score_cap : score) - alibi * (float)(position - j);
        peak = MAX_OF(peak, scores[j]);
    }
    for (size_t j = first; j < end; j++) {
        scores[j] = scores[j] - peak > -40 ? expf(scores[j] - peak) : 0; /* or products would be subnormal, and slow */
        total += scores[j];
        mean_gradient += scores[j] * gradients[j];
    }
    for (size_t j = 0; j < pass->count; j++) {
        bool is_seen = j >= first && j < end;
        scores[j] = is_seen ? scores[j] / total : 0;
        gradients[j] = is_seen ? scores[j] * (gradients[j] - mean_gradient / total) * slopes[j] : 0;
    }
}

static void undo_head(const attention_pass *pass, uint32_t head) {
    const decoder_shape *shape = pass->shape;
    size_t count = pass->count, size = shape->head_size, width = pass->width, stride = padded_stride(count);
    size_t query = head * size, key = (shape->heads + head / (shape->heads / shape->kv_heads)) * size;
    size_t value = key + shape->kv_heads * size;
    float *scores = must_alloc((2 * count + 1) * stride, sizeof *scores), *gradients = scores + count * stride;
    const float *turned = pass->turned;
    const operand out_gradient = {pass->out_gradient + query, shape->heads * size, false};
    const product into_scores[] = {
        {count,
         size,
         count,
         {turned + query, width, false},
         {turned + key, width, true},
         scores,
         stride,
         .lower_only = true},
        {count, size, count, out_gradient, {turned + value, width, true}, gradients, stride, .lower_only = true}};
    const product out_of_scores[] = {
        {count,
         count,
         size,
         {gradients, stride, false},
         {turned + key, width, false},
         pass->turned_gradient + query,
         .out_stride = width},
        {count,
         count,
         size,
         {gradients, stride, true},
         {turned + query, width, false},
         pass->turned_gradient + key,
         .out_stride = width},
        {count, count, size, {scores, stride, true}, out_gradient, pass->turned_gradient + value, .out_stride = width}};
    for (size_t i = 0; i < COUNT_OF(into_scores); i++)
        add_product(pass->math, into_scores[i]);
    for (size_t position = 0; position < count; position++)
        undo_softmax(pass, head, position, scores + position * stride, gradients + position * stride,
                     gradients + count * stride);
    for (size_t i = 0; i < COUNT_OF(out_of_scores); i++)
        add_product(pass->math, out_of_scores[i]);
    free(scores);
}

void attention_gradient(const gradient_job *job, const attention_form *form, const float *qkv, uint32_t count,
                        const float *out_gradient, float *in_gradient) {
    const decoder_shape *shape = &job->stock->network.shape;
    size_t width = decoder_qkv_width(shape), turned_heads = shape->heads + shape->kv_heads;
    uint32_t sharing = shape->heads / shape->kv_heads;
    const attention_pass pass = {
        job->math,
        shape,
        form,
        count,
        width,
        form->rope == NO_ROPE ? NULL : list_angles(shape, &shape->ropes[form->rope], count),
        memcpy(must_resize(NULL, count * width, sizeof *qkv), qkv, count * width * sizeof *qkv),
        must_alloc(count * width, sizeof *qkv),
        out_gradient};
#pragma omp parallel
    {
#pragma omp for
        for (size_t i = 0; i < count * turned_heads; i++)
            turn_head(&pass, qkv, i / turned_heads, i % turned_heads);
#pragma omp for
        for (uint32_t kv_head = 0; kv_head < shape->kv_heads; kv_head++)
            for (uint32_t head = kv_head * sharing; head < (kv_head + 1) * sharing; head++)
                undo_head(&pass, head);
#pragma omp for
        for (size_t i = 0; i < count * turned_heads; i++)
            unturn_gradient(&pass, qkv, i / turned_heads, i % turned_heads);
    }
    for (size_t i = 0; i < count * width; i++)
        in_gradient[i] += pass.turned_gradient[i];
    free(pass.angles);
    free(pass.turned);
    free(pass.turned_gradient);
}
