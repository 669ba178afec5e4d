#include "quantize/calibrator.h"

#include <inttypes.h>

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
} observation;

static void see_input(void *context, stage_role role, const projection *what, const float *rows, uint32_t count) {
    const observation *seen = context;
    if (seen->stats[role].channels)
        input_stats_add(&seen->stats[role], seen->self->math, &seen->self->source.model.network.shape, what, rows,
                        count);
}

static bool observe(calibrator *self, uint32_t layer, input_stats *stats, progress *bar, qerror *err) {
    layered_model *source = &self->source;
    const decoder_shape *shape = &source->model.network.shape;
    observation seen = {self, stats};
    if (layer < shape->layers) {
        source->pass.observer = (stage_observer){see_input, &seen};
        bool ok = (layer || layered_embed(source, self->runs, err)) && layered_run(source, layer, self->runs, bar, err);
        source->pass.observer = (stage_observer){0};
        return ok;
    }
    for (size_t first = 0; first < self->runs.count; first += source->pass.max_rows)
        see_input(&seen, 0, &source->pass.head, source->hidden + first * shape->width,
                  (uint32_t)MIN_OF(source->pass.max_rows, self->runs.count - first));
    return true;
}

bool calibrator_measure(calibrator *self, uint32_t layer, input_stats stats[LAYER_STAGES], progress *bar, qerror *err) {
    if (!observe(self, layer, stats, bar, err)) return false;
    for (stage_role role = 0; role < LAYER_STAGES; role++) {
        input_stats_finish(&stats[role], self->runs.count);
        if (!input_stats_are_valid(&stats[role]))
            return fail(err, "%s: the activations of layer %" PRIu32 " overflow float32; the checkpoint may be damaged",
                        qfile_path(self->source.model.file), layer);
    }
    return true;
}
