#include "quantize/calibrator.h"

#include <inttypes.h>
#include <stdlib.h>

bool calibrator_open(calibrator *self, const checkpoint *source, const host_math *math, token_runs runs, qerror *err) {
    *self = (calibrator){.math = math, .runs = runs};
    return layered_open_source(&self->source, source, runs, err);
}

void calibrator_close(calibrator *self) {
    layered_close(&self->source);
}

typedef struct {
    const calibrator *self;
    input_stats *stats;
    size_t *tokens; /* that each input has had */
} observation;

static void see_input(void *context, uint32_t input, norm_vectors norm, const float *rows, uint32_t count) {
    const observation *seen = context;
    if (!seen->stats[input].channels) return;
    input_stats_add(&seen->stats[input], seen->self->math, &seen->self->source.model.network.shape, norm, rows, count);
    seen->tokens[input] += count;
}

static bool observe(calibrator *self, uint32_t layer, observation *seen, progress *bar, qerror *err) {
    layered_model *source = &self->source;
    const decoder_shape *shape = &source->model.network.shape;
    if (layer < shape->layers) {
        source->pass.observer = (stage_observer){see_input, seen};
        bool ok = (layer || layered_embed(source, self->runs, err)) && layered_run(source, layer, self->runs, bar, err);
        source->pass.observer = (stage_observer){0};
        return ok;
    }
    const network_plan *plan = &source->pass.plan;
    norm_vectors norm = (plan->head_projection.count ? &plan->head_projection : &plan->head)->norm;
    for (size_t first = 0; first < self->runs.count; first += source->pass.max_rows)
        see_input(seen, 0, norm, source->hidden + first * shape->width,
                  (uint32_t)MIN_OF(source->pass.max_rows, self->runs.count - first));
    return true;
}

static void finish_input(input_stats *stats, const host_math *math, size_t tokens, size_t least) {
    uint32_t channels = stats->channels;
    if (tokens >= least) {
        input_stats_finish(stats, math, tokens);
    } else if (channels) {
        input_stats_free(stats);
        *stats = input_stats_make(channels);
    }
}

bool calibrator_measure(calibrator *self, uint32_t layer, input_stats *stats, uint32_t count, progress *bar,
                        qerror *err) {
    observation seen = {self, stats, must_alloc(count, sizeof(size_t))};
    bool ok = observe(self, layer, &seen, bar, err);
    for (uint32_t i = 0; ok && i < count; i++) {
        finish_input(&stats[i], self->math, seen.tokens[i], i < FIRST_EXPERT_INPUT ? 1 : MIN_EXPERT_TOKENS);
        ok = input_stats_are_valid(&stats[i]) ||
             fail(err, "%s: the activations of layer %" PRIu32 " overflow float32; the checkpoint may be damaged",
                  qfile_path(self->source.model.file), layer);
    }
    free(seen.tokens);
    return ok;
}
