#include "runtime/forward.h"

#include "common/clock.h"
#include "common/half.h"
#include "common/memory.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_LOGIT_ROWS = 64 }; /* a row can take a megabyte */

const char *const work_kind_names[WORK_KINDS] = {
    [STAGE_QKV] = "qkv",         [STAGE_ATTENTION_OUT] = "attention_out", [STAGE_MLP_IN] = "mlp_in",
    [STAGE_MLP_OUT] = "mlp_out", [WORK_ATTENTION] = "attention",          [WORK_EMBEDDING] = "embedding",
    [WORK_HEAD] = "head",
};

/* Leaves *vector NULL if there is no tensor. */
static bool load_vector(forward *self, const qtensor *tensor, const float **vector, qerror *err) {
    if (!tensor) return true;
    const backend_ops *ops = self->device->ops;
    float *values = must_alloc(tensor->shape.elements, sizeof *values), *loaded = NULL;
    if (qfile_read_floats(self->model->file, tensor, values, err))
        loaded = ops->alloc(self->device, tensor->shape.elements, err);
    if (loaded) ops->upload(self->device, loaded, values, tensor->shape.elements);
    free(values);
    *vector = loaded;
    return loaded != NULL;
}

static bool plan_stage(forward *self, const decoder_stage *stage, output_mode output, projection *plan, qerror *err) {
    *plan = (projection){.count = stage->linear.count, .output = output};
    for (uint32_t i = 0; i < plan->count; i++) {
        plan->parts[i].weight = stage->linear.parts[i].weight;
        if (!load_vector(self, stage->linear.parts[i].bias, &plan->parts[i].bias, err)) return false;
    }
    return load_vector(self, stage->norm.weight, &plan->norm_gain, err) &&
           load_vector(self, stage->norm.bias, &plan->norm_bias, err);
}

static bool plan_layers(forward *self, qerror *err) {
    const decoder *network = &self->model->network;
    const output_mode outputs[LAYER_STAGES] = {
        [STAGE_QKV] = OUTPUT_STORE,
        [STAGE_ATTENTION_OUT] = OUTPUT_ADD,
        [STAGE_MLP_IN] = network->shape.gated_mlp ? OUTPUT_GATE : OUTPUT_ACTIVATE,
        [STAGE_MLP_OUT] = OUTPUT_ADD,
    };
    self->layers = must_alloc(network->shape.layers, sizeof *self->layers);
    for (uint32_t i = 0; i < network->shape.layers; i++)
        for (stage_role role = 0; role < LAYER_STAGES; role++)
            if (!plan_stage(self, &network->layers[i].stages[role], outputs[role], &self->layers[i].stages[role], err))
                return false;
    return plan_stage(self, &network->head, OUTPUT_STORE, &self->head, err);
}

static bool alloc_rows(forward *self, float **rows, size_t count, size_t width, qerror *err) {
    *rows = self->device->ops->alloc(self->device, count * width, err);
    return *rows != NULL;
}

static bool alloc_activations(forward *self, qerror *err) {
    const decoder_shape *shape = &self->model->network.shape;
    uint64_t sequences = DIV_UP(self->device_shape.layers, shape->layers);
    self->max_rows = (uint32_t)MIN_OF(self->device->max_batch, sequences * self->context);
    self->logit_rows = MIN_OF(self->max_rows, MAX_LOGIT_ROWS);
    return alloc_rows(self, &self->hidden, self->max_rows, shape->width, err) &&
           alloc_rows(self, &self->qkv, self->max_rows, decoder_qkv_width(shape), err) &&
           alloc_rows(self, &self->attended, self->max_rows, shape->heads * shape->head_size, err) &&
           alloc_rows(self, &self->mlp, self->max_rows, shape->mlp_width, err) &&
           alloc_rows(self, &self->logits, self->logit_rows, shape->vocabulary, err);
}

bool forward_open(forward *self, const model *source, const forward_options *options, uint32_t caches, qerror *err) {
    const decoder_shape *shape = &source->network.shape;
    *self = (forward){source, .context = options->context ? options->context : shape->context, .device_shape = *shape};
    if (self->context > shape->context)
        return fail(err, "a context of %" PRIu32 " tokens is more than the %" PRIu32 " that the model was made for",
                    self->context, shape->context);
    self->device_shape.layers = caches;
    self->allows_coarse = options->allows_coarse;
    self->device = options->open_backend(
        &(backend_config){source->file, &self->device_shape, self->context, options->cache, options->cache_memory},
        err);
    return self->device && plan_layers(self, err) && alloc_activations(self, err) && forward_finish(self, NULL, 0, err);
}

void forward_close(forward *self) {
    if (self->device) self->device->ops->destroy(self->device);
    free(self->layers);
    *self = (forward){0};
}

bool forward_check_tokens(const decoder_shape *shape, const int32_t *tokens, size_t count, qerror *err) {
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)tokens[i] >= shape->vocabulary)
            return fail(err, "token %" PRId32 " is outside the model's vocabulary of %" PRIu32, tokens[i],
                        shape->vocabulary);
    return true;
}

/* A failure stays with the back end, for forward_finish() to report. */
static void wait_for_device(forward *self) {
    qerror later;
    self->device->ops->finish(self->device, &later);
}

/* Charges the time since the last call to `work`. */
static void account(forward *self, int work) {
    if (!self->profile) return;
    wait_for_device(self);
    double now = clock_seconds();
    self->profile[work] += now - self->profile_clock;
    self->profile_clock = now;
}

void forward_begin(forward *self, token_batch batch) {
    assert(batch_rows(&batch) <= self->max_rows);
    if (self->profile) self->profile_clock = clock_seconds();
    self->batch = batch;
    self->coarse = (row_range){0};
    self->coarse_table_rows = 0;
    self->device->ops->begin(self->device, &batch);
}

void forward_embed(forward *self) {
    const decoder *network = &self->model->network;
    self->device->ops->embed(self->device, network->token_embedding, network->position_embedding, self->hidden);
    account(self, WORK_EMBEDDING);
}

/* On the batch's rows from `first` on. */
static void run_stage(forward *self, uint32_t layer, stage_role role, const float *in, float *out, uint32_t first) {
    projection what = self->layers[layer].stages[role];
    uint32_t count = batch_rows(&self->batch) - first;
    what.coarse_table_rows = MIN_OF(self->coarse_table_rows, count);
    if (!first) what.coarse_rows = self->coarse;
    if (self->observer.see) {
        wait_for_device(self);
        self->observer.see(self->observer.context, role, &what, in, count);
    }
    self->device->ops->project(self->device, &what, in, out, count);
    account(self, (int)role);
}

void forward_layer(forward *self, uint32_t layer, uint32_t first_cache, uint32_t first_wanted) {
    const decoder_shape *shape = &self->model->network.shape;
    size_t attended_width = (size_t)shape->heads * shape->head_size;
    run_stage(self, layer, STAGE_QKV, self->hidden, self->qkv, 0);
    self->device->ops->attend(self->device, first_cache, self->qkv, self->attended);
    account(self, WORK_ATTENTION);
    if (first_wanted == batch_rows(&self->batch)) return;
    float *hidden = self->hidden + (size_t)first_wanted * shape->width;
    run_stage(self, layer, STAGE_ATTENTION_OUT, self->attended + first_wanted * attended_width, hidden, first_wanted);
    run_stage(self, layer, STAGE_MLP_IN, hidden, self->mlp, first_wanted);
    run_stage(self, layer, STAGE_MLP_OUT, self->mlp, hidden, first_wanted);
}

void forward_head(forward *self, uint32_t first_row, uint32_t count, float *logits) {
    const decoder_shape *shape = &self->model->network.shape;
    const backend_ops *ops = self->device->ops;
    for (size_t done = 0; done < count; done += self->logit_rows) {
        uint32_t rows = MIN_OF(self->logit_rows, count - (uint32_t)done);
        ops->project(self->device, &self->head, self->hidden + (first_row + done) * shape->width, self->logits, rows);
        ops->download(self->device, logits + done * shape->vocabulary, self->logits, (size_t)rows * shape->vocabulary);
    }
    account(self, WORK_HEAD);
}

static uint32_t first_cache_of(const forward *self, uint32_t layer) {
    return layer * (self->device_shape.layers / self->model->network.shape.layers);
}

void forward_model(forward *self, uint32_t rough, uint32_t scored, float *logits) {
    uint32_t layers = self->model->network.shape.layers, first_scored = batch_rows(&self->batch) - scored;
    uint32_t opening = FINE_TOKENS - MIN_OF(self->batch.position, FINE_TOKENS);
    if (self->allows_coarse && opening < self->batch.count) {
        self->coarse = (row_range){opening, MAX_OF(opening, rough)};
        self->coarse_table_rows = batch_rows(&self->batch) - opening;
    }
    forward_embed(self);
    for (uint32_t layer = 0; layer < layers; layer++)
        forward_layer(self, layer, first_cache_of(self, layer), layer + 1 < layers ? 0 : first_scored);
    forward_head(self, first_scored, scored, logits);
}

void forward_copy_sequence(forward *self, uint32_t to, uint32_t from, uint32_t positions) {
    for (uint32_t layer = 0; layer < self->model->network.shape.layers; layer++) {
        uint32_t first = first_cache_of(self, layer);
        self->device->ops->copy_cache(self->device, first + to, first + from, positions);
    }
}

bool forward_finish(forward *self, const float *logits, size_t rows, qerror *err) {
    if (!self->device->ops->finish(self->device, err)) return false;
    return isfinite(largest_magnitude(logits, rows * self->model->network.shape.vocabulary)) ||
           fail(err, "%s: the logits are not finite; if keys or values overflow 16 bits, qrun's --kv-cache f32 helps",
                qfile_path(self->model->file));
}
