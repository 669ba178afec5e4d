#include "runtime/sampler.h"

#include "common/memory.h"
#include "common/vectorize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct candidate {
    float score; /* first the logit, then the weight */
    int32_t id;
} candidate;

bool sampling_from_json(const cJSON *object, sampling *settings, qerror *err) {
    const cJSON *top_k = json_member(object, "top_k");
    bool top_k_is_off = cJSON_IsNumber(top_k) && top_k->valuedouble == -1; /* as vLLM spells it */
    if (top_k_is_off) settings->top_k = 0;
    return json_get_number(object, "temperature", 0, MAX_TEMPERATURE, &settings->temperature, err) &&
           (top_k_is_off || json_get_u32(object, "top_k", 0, INT32_MAX, &settings->top_k, err)) &&
           json_get_number(object, "top_p", 0, 1, &settings->top_p, err) &&
           json_get_number(object, "min_p", 0, 1, &settings->min_p, err) &&
           json_get_number(object, "repetition_penalty", MIN_REPEAT_PENALTY, MAX_REPEAT_PENALTY,
                           &settings->repeat_penalty, err);
}

void sampling_to_json(const sampling *settings, cJSON *object) {
    cJSON_AddNumberToObject(object, "temperature", settings->temperature);
    cJSON_AddNumberToObject(object, "top_k", settings->top_k);
    cJSON_AddNumberToObject(object, "top_p", settings->top_p);
    cJSON_AddNumberToObject(object, "min_p", settings->min_p);
    cJSON_AddNumberToObject(object, "repetition_penalty", settings->repeat_penalty);
}

sampler sampler_make(const sampling *settings, uint32_t choices, uint64_t seed) {
    return (sampler){*settings,
                     {seed},
                     choices,
                     .candidates = must_alloc(choices, sizeof(candidate)),
                     .adjusted = must_alloc(choices, sizeof(float))};
}

void sampler_free(sampler *self) {
    free(self->candidates);
    free(self->adjusted);
}

token_draw sampler_next_draw(sampler *self, const float *logits, const int32_t *history, size_t history_count) {
    return (token_draw){logits,
                        self->settings,
                        self->choices,
                        random_unit(&self->random),
                        history,
                        self->gaps ? self->gaps->ids : NULL,
                        self->settings.repeat_penalty == 1 ? 0 : history_count,
                        self->gaps ? self->gaps->count : 0};
}

/* The logits with the penalty applied and the gaps closed. A token that recurs gets the same value each time. */
static const float *adjust(const token_draw *draw, float *adjusted) {
    if (!draw->penalized_count && !draw->gap_count) return draw->logits;
    memcpy(adjusted, draw->logits, draw->choices * sizeof *adjusted);
    for (size_t i = 0; i < draw->penalized_count; i++) {
        uint32_t id = (uint32_t)draw->penalized[i];
        if (id < draw->choices) adjusted[id] = PENALIZED(draw->logits[id], (float)draw->settings.repeat_penalty);
    }
    for (size_t i = 0; i < draw->gap_count; i++)
        adjusted[draw->gaps[i]] = -INFINITY;
    return adjusted;
}

VECTORIZED static int32_t best_id(const float *logits, size_t count) {
    float best = logits[0];
#pragma omp simd reduction(max : best)
    for (size_t i = 0; i < count; i++)
        best = MAX_OF(logits[i], best);
    int32_t id = 0;
    while (logits[id] < best)
        id++;
    return id;
}

int32_t best_token(const float *logits, size_t count) {
    return best_id(logits, count);
}

enum { FLOOR_STEP = 64, MAX_FLOOR_COLUMNS = 1024 };

/* A level that at least `wanted` logits reach, and seldom many more: laid out in that many columns, the lowest of the
 * columns' peaks. */
VECTORIZED static float floor_of_best(const float *logits, size_t count, size_t wanted) {
    size_t columns = ROUND_UP(wanted, FLOOR_STEP);
    if (!wanted || columns > MIN_OF(count, MAX_FLOOR_COLUMNS)) return -INFINITY;
    float peaks[MAX_FLOOR_COLUMNS], floor = INFINITY;
    memcpy(peaks, logits, columns * sizeof *logits);
    for (size_t first = columns; first + columns <= count; first += columns) {
#pragma omp simd
        for (size_t i = 0; i < columns; i++)
            peaks[i] = MAX_OF(peaks[i], logits[first + i]);
    }
    for (size_t i = 0; i < columns; i++)
        floor = MIN_OF(floor, peaks[i]);
    return floor;
}

static bool ranks_higher(candidate a, candidate b) {
    return a.score > b.score || (a.score == b.score && a.id < b.id);
}

static void sift_down(candidate *heap, size_t count, size_t at) {
    candidate sinking = heap[at];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && ranks_higher(heap[child + 1], heap[child])) child++;
        if (!ranks_higher(heap[child], sinking)) break;
        heap[at] = heap[child];
    }
    heap[at] = sinking;
}

/* A heap sort that stops after `most` candidates or once they weigh `enough`: they end up last, the best at the very
 * end. Returns their number. A full sort would cost more than a token of a small model. */
static size_t take_best(candidate *all, size_t count, size_t most, double enough) {
    for (size_t i = count / 2; i-- > 0;)
        sift_down(all, count, i);
    size_t left = count;
    double taken = 0;
    do {
        candidate best = all[0];
        all[0] = all[--left];
        sift_down(all, left, 0);
        all[left] = best;
        taken += best.score;
    } while (left && count - left < most && taken < enough);
    return count - left;
}

static double total_weight(const candidate *all, size_t count) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += all[i].score;
    return total;
}

int32_t sampler_pick(sampler *self, const float *logits, const int32_t *history, size_t history_count) {
    const sampling *settings = &self->settings;
    const token_draw draw = sampler_next_draw(self, logits, history, history_count);
    logits = adjust(&draw, self->adjusted);
    int32_t best = best_id(logits, self->choices);
    if (settings->temperature == 0 || !isfinite(logits[best])) return best;

    candidate *pool = self->candidates;
    size_t count = 0;
    double lowest = fmax(logits[best] + NEGLIGIBLE_LOG_ODDS * settings->temperature,
                         floor_of_best(logits, self->choices, settings->top_k));
    for (uint32_t id = 0; id < self->choices; id++)
        if (logits[id] >= lowest) pool[count++] = (candidate){logits[id], (int32_t)id};
    if (settings->top_k && settings->top_k < count) {
        pool += count - take_best(pool, count, settings->top_k, INFINITY);
        count = settings->top_k;
    }
    for (size_t i = 0; i < count; i++)
        pool[i].score = expf((float)((pool[i].score - logits[best]) / settings->temperature));
    if (settings->top_p < 1) {
        size_t kept = take_best(pool, count, count, settings->top_p * total_weight(pool, count));
        pool += count - kept;
        count = kept;
    }
    for (size_t i = 0; i < count; i++)
        if (pool[i].score < settings->min_p) pool[i].score = 0;

    double remaining = draw.chance * total_weight(pool, count);
    for (size_t i = 0; i < count; i++) {
        remaining -= pool[i].score;
        if (remaining < 0) return pool[i].id;
    }
    return best;
}
