/* Times the CUDA back end's operations on a packed model, each over all layers in turn, so that the weights come from
 * memory and not from the cache. It prints JSON: the microseconds of each operation for each size of batch, and
 * the rate in GB/s for the first size. QPACK_CUDA_TUNING chooses the variant.
 *
 *   time_operations MODEL.qm DEPTH TOKENS...    a batch of each size, with attention at the position DEPTH */
#include "common/clock.h"
#include "common/memory.h"
#include "runtime/session.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const double LEAST_SECONDS = 0.03; /* of one measurement */

enum { FILLING_BATCH = 1024 }; /* tokens at a time, while the cache is filled up to DEPTH */

typedef struct {
    const decoder *network;
    backend *device;
    float *in, *out, *gain;
    int32_t *ids;
    uint32_t depth, tokens;
} bench;

static void begin(const bench *self, uint32_t position, uint32_t count) {
    self->device->ops->begin(self->device, &(token_batch){self->ids, count, position, 1});
}

/* Returns the bytes of the weights. */
static uint64_t project(const bench *self, const decoder_stage *stage, output_mode output) {
    projection what = {.norm.gain = stage->norm.weight ? self->gain : NULL, .count = stage->linear.count};
    what.output = output;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < what.count; i++) {
        what.parts[i] = (linear_part){stage->linear.parts[i].weight, NULL, stage->linear.parts[i].slice};
        bytes += what.parts[i].weight->layout.bytes;
    }
    self->device->ops->project(self->device, &what, self->in, self->out, self->tokens);
    return bytes;
}

/* Returns the bytes of weights or cache that the operation needs. */
static uint64_t run_once(const bench *self, int work, uint32_t layer) {
    const decoder_shape *shape = &self->network->shape;
    if (work == WORK_HEAD) return project(self, &self->network->head, OUTPUT_STORE);
    if (work == WORK_ATTENTION) {
        self->device->ops->attend(self->device, &(attention_form){.rope = 0}, layer, self->in, self->out);
        return sizeof(uint16_t) * 2 * shape->kv_heads * shape->head_size * (self->depth + self->tokens);
    }
    bool gated = work == STAGE_MLP_IN && shape->gated_mlp;
    return project(self, &self->network->layers[layer].stages[work], gated ? OUTPUT_GATE : OUTPUT_STORE);
}

/* Enters the results in two JSON objects, of which the second may be NULL. */
static bool time_work(const bench *self, int work, cJSON *microseconds, cJSON *gb_s, qerror *err) {
    uint32_t layers = work == WORK_HEAD ? 1 : self->network->shape.layers;
    for (uint32_t calls = layers;; calls *= 2) {
        double start = clock_seconds(), bytes = 0;
        for (uint32_t call = 0; call < calls; call++)
            bytes += (double)run_once(self, work, call % layers);
        if (!self->device->ops->finish(self->device, err)) return false;
        double seconds = clock_seconds() - start;
        if (calls == layers || seconds < LEAST_SECONDS) continue; /* the first round is the warm-up */
        cJSON_AddNumberToObject(microseconds, work_kind_names[work], round(seconds / calls * 1e7) / 10);
        if (gb_s) cJSON_AddNumberToObject(gb_s, work_kind_names[work], round(bytes / seconds * 1e-9));
        return true;
    }
}

static float *alloc_zeros(backend *device, size_t count, qerror *err) {
    float *zeros = must_alloc(count, sizeof *zeros), *memory = device->ops->alloc(device, count, err);
    if (memory) device->ops->upload(device, memory, zeros, count);
    free(zeros);
    return memory;
}

/* No kernel's time depends on the values, so the inputs are zeros. */
static bool prepare(bench *self, uint32_t batch, qerror *err) {
    const decoder_shape *shape = &self->network->shape;
    size_t widest = MAX_OF(MAX_OF(shape->width, shape->mlp_width), decoder_qkv_width(shape));
    self->in = alloc_zeros(self->device, batch * widest, err);
    self->gain = alloc_zeros(self->device, widest, err);
    self->out = self->device->ops->alloc(self->device, batch * MAX_OF(widest, shape->vocabulary), err);
    if (!self->in || !self->gain || !self->out) return false;
    for (uint32_t position = 0; position < self->depth; position += batch) {
        begin(self, position, MIN_OF(batch, self->depth - position));
        for (uint32_t layer = 0; layer < shape->layers; layer++)
            run_once(self, WORK_ATTENTION, layer);
    }
    return self->device->ops->finish(self->device, err);
}

static uint32_t number(const char *text) {
    return (uint32_t)strtoul(text, NULL, 10) % MAX_CONTEXT;
}

static bool time_all(bench *self, char **sizes, uint32_t batch, qerror *err) {
    if (self->network->shape.experts) return fail(err, "expected a model without experts");
    if (batch > self->device->max_batch) return fail(err, "a batch is at most %" PRIu32, self->device->max_batch);
    bool ok = prepare(self, batch, err);
    cJSON *report = must(cJSON_CreateObject());
    cJSON *gb_s = cJSON_AddObjectToObject(report, "gb_s"), *by_size = cJSON_AddObjectToObject(report, "microseconds");
    for (size_t i = 0; ok && sizes[i]; i++) {
        cJSON *microseconds = cJSON_AddObjectToObject(by_size, sizes[i]);
        self->tokens = number(sizes[i]);
        begin(self, self->depth, self->tokens);
        for (int work = 0; ok && work < WORK_KINDS; work++)
            ok = work == WORK_EMBEDDING || work == WORK_ROUTING ||
                 time_work(self, work, microseconds, i ? NULL : gb_s, err);
    }
    cJSON_AddStringToObject(report, "device", self->device->description);
    (ok ? json_print_and_delete : cJSON_Delete)(report);
    return ok;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fputs("usage: time_operations MODEL.qm DEPTH TOKENS...\n", stderr);
        return EXIT_USAGE;
    }
    uint32_t batch = MIN_OF(number(argv[2]), FILLING_BATCH);
    for (int i = 3; i < argc; i++)
        batch = MAX_OF(batch, number(argv[i]));

    qerror err;
    model source;
    bench self = {.network = &source.network, .depth = number(argv[2]), .ids = must_alloc(batch, sizeof(int32_t))};
    if (model_open(&source, argv[1], &err)) {
        backend_config config = {source.file, &source.network.shape, self.depth + batch, .cache = CACHE_F16};
        self.device = cuda_backend_open(&config, &err);
    }
    bool ok = self.device && time_all(&self, argv + 3, batch, &err);
    if (!ok) error_print("time_operations", &err);
    if (self.device) self.device->ops->destroy(self.device);
    model_close(&source);
    free(self.ids);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
