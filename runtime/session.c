#include "runtime/session.h"

#include "common/clock.h"
#include "common/half.h"
#include "common/memory.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_SCORED_ROWS = 64 }; /* a row of logits can take a megabyte */

const char *const work_kind_names[WORK_KINDS] = {
    [STAGE_QKV] = "qkv",         [STAGE_ATTENTION_OUT] = "attention_out", [STAGE_MLP_IN] = "mlp_in",
    [STAGE_MLP_OUT] = "mlp_out", [WORK_ATTENTION] = "attention",          [WORK_EMBEDDING] = "embedding",
    [WORK_HEAD] = "head",
};

typedef struct {
    projection stages[LAYER_STAGES];
} layer_plan;

struct session {
    const model *model;
    backend *device;
    layer_plan *layers;
    projection head;
    float *hidden, *qkv, *attended, *mlp, *logits; /* in the back end's memory, a row for each token of a batch */
    uint32_t context, batch, scored_rows;
    int32_t *tokens;
    size_t token_capacity;
    uint32_t token_count;
    double *profile, profile_clock;
};

/* Leaves *vector NULL if there is no tensor. */
static bool load_vector(session *self, const qtensor *tensor, const float **vector, qerror *err) {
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

static bool plan_stage(session *self, const decoder_stage *stage, output_mode output, projection *plan, qerror *err) {
    *plan = (projection){.count = stage->linear.count, .output = output};
    for (uint32_t i = 0; i < plan->count; i++) {
        plan->parts[i].weight = stage->linear.parts[i].weight;
        if (!load_vector(self, stage->linear.parts[i].bias, &plan->parts[i].bias, err)) return false;
    }
    return load_vector(self, stage->norm.weight, &plan->norm_gain, err) &&
           load_vector(self, stage->norm.bias, &plan->norm_bias, err);
}

static bool plan_layers(session *self, qerror *err) {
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

static bool alloc_rows(session *self, float **rows, size_t count, size_t width, qerror *err) {
    *rows = self->device->ops->alloc(self->device, count * width, err);
    return *rows != NULL;
}

static bool alloc_activations(session *self, qerror *err) {
    const decoder_shape *shape = &self->model->network.shape;
    self->batch = MIN_OF(self->device->max_batch, self->context);
    self->scored_rows = MIN_OF(self->batch, MAX_SCORED_ROWS);
    return alloc_rows(self, &self->hidden, self->batch, shape->width, err) &&
           alloc_rows(self, &self->qkv, self->batch, decoder_qkv_width(shape), err) &&
           alloc_rows(self, &self->attended, self->batch, shape->heads * shape->head_size, err) &&
           alloc_rows(self, &self->mlp, self->batch, shape->mlp_width, err) &&
           alloc_rows(self, &self->logits, self->scored_rows, shape->vocabulary, err);
}

session *session_open(const model *source, const session_options *options, qerror *err) {
    const decoder_shape *shape = &source->network.shape;
    if (options->context > shape->context) {
        error_set(err, "a context of %" PRIu32 " tokens is more than the %" PRIu32 " that the model was made for",
                  options->context, shape->context);
        return NULL;
    }
    session *self = must_alloc(1, sizeof *self);
    self->model = source;
    self->context = options->context ? options->context : shape->context;
    self->device = options->open_backend(&(backend_config){source->file, shape, self->context, options->cache}, err);
    if (self->device && plan_layers(self, err) && alloc_activations(self, err) &&
        self->device->ops->finish(self->device, err))
        return self;
    session_close(self);
    return NULL;
}

void session_close(session *self) {
    if (!self) return;
    if (self->device) self->device->ops->destroy(self->device);
    free(self->layers);
    free(self->tokens);
    free(self);
}

const backend *session_backend(const session *self) {
    return self->device;
}

uint32_t session_context(const session *self) {
    return self->context;
}

uint32_t session_vocabulary(const session *self) {
    return self->model->network.shape.vocabulary;
}

const int32_t *session_tokens(const session *self, uint32_t *count) {
    *count = self->token_count;
    return self->tokens;
}

void session_rewind(session *self, uint32_t count) {
    self->token_count = MIN_OF(self->token_count, count);
}

void session_profile(session *self, double *seconds) {
    self->profile = seconds;
}

/* Charges the time since the last call to `work`. A failure stays with the back end, for session_feed() to report. */
static void account(session *self, int work) {
    if (!self->profile) return;
    qerror later;
    self->device->ops->finish(self->device, &later);
    double now = clock_seconds();
    self->profile[work] += now - self->profile_clock;
    self->profile_clock = now;
}

static void run_stage(session *self, uint32_t layer, stage_role role, const float *in, float *out, uint32_t count) {
    self->device->ops->project(self->device, &self->layers[layer].stages[role], in, out, count);
    account(self, (int)role);
}

/* Every token's keys and values are cached, but only the tokens from `first_wanted` on get the layer's output. */
static void run_layer(session *self, uint32_t layer, uint32_t count, uint32_t first_wanted) {
    const decoder_shape *shape = &self->model->network.shape;
    run_stage(self, layer, STAGE_QKV, self->hidden, self->qkv, count);
    self->device->ops->attend(self->device, layer, self->qkv, self->attended);
    account(self, WORK_ATTENTION);
    uint32_t wanted = count - first_wanted;
    if (!wanted) return;
    const float *attended = self->attended + (size_t)first_wanted * shape->heads * shape->head_size;
    float *hidden = self->hidden + (size_t)first_wanted * shape->width;
    run_stage(self, layer, STAGE_ATTENTION_OUT, attended, hidden, wanted);
    run_stage(self, layer, STAGE_MLP_IN, hidden, self->mlp, wanted);
    run_stage(self, layer, STAGE_MLP_OUT, self->mlp, hidden, wanted);
}

static void run_batch(session *self, const token_batch *batch, uint32_t scored, float *logits) {
    const decoder *network = &self->model->network;
    const backend_ops *ops = self->device->ops;
    ops->begin(self->device, batch);
    ops->embed(self->device, network->token_embedding, network->position_embedding, self->hidden);
    account(self, WORK_EMBEDDING);
    for (uint32_t layer = 0; layer < network->shape.layers; layer++)
        run_layer(self, layer, batch->count, layer + 1 < network->shape.layers ? 0 : batch->count - scored);
    for (size_t done = 0; done < scored; done += self->scored_rows) {
        uint32_t rows = MIN_OF(self->scored_rows, scored - (uint32_t)done);
        const float *hidden = self->hidden + (batch->count - scored + done) * network->shape.width;
        ops->project(self->device, &self->head, hidden, self->logits, rows);
        ops->download(self->device, logits + done * network->shape.vocabulary, self->logits,
                      (size_t)rows * network->shape.vocabulary);
    }
    account(self, WORK_HEAD);
}

static bool check_tokens(const session *self, const int32_t *tokens, size_t count, qerror *err) {
    uint32_t vocabulary = self->model->network.shape.vocabulary;
    if (count > self->context - self->token_count)
        return fail(err, "%zu tokens do not fit the context of %" PRIu32, self->token_count + count, self->context);
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)tokens[i] >= vocabulary)
            return fail(err, "token %" PRId32 " is outside the model's vocabulary of %" PRIu32, tokens[i], vocabulary);
    return true;
}

bool session_feed(session *self, const int32_t *tokens, size_t count, size_t scored, float *logits, qerror *err) {
    assert(count > 0 && scored <= count);
    if (!check_tokens(self, tokens, count, err)) return false;
    size_t vocabulary = self->model->network.shape.vocabulary, unscored = count - scored;
    self->profile_clock = clock_seconds();
    for (size_t start = 0; start < count; start += self->batch) {
        size_t end = MIN_OF(start + self->batch, count), first_scored = MAX_OF(start, unscored);
        token_batch batch = {tokens + start, (uint32_t)(end - start), self->token_count + (uint32_t)start};
        if (first_scored < end)
            run_batch(self, &batch, (uint32_t)(end - first_scored), logits + (first_scored - unscored) * vocabulary);
        else
            run_batch(self, &batch, 0, NULL);
        if (!self->device->ops->finish(self->device, err)) return false;
    }
    if (!isfinite(largest_magnitude(logits, scored * vocabulary)))
        return fail(err, "%s: the logits are not finite; if keys or values overflow 16 bits, --kv-cache f32 helps",
                    qfile_path(self->model->file));
    self->tokens = must_reserve(self->tokens, &self->token_capacity, self->token_count + count, sizeof *tokens);
    memcpy(self->tokens + self->token_count, tokens, count * sizeof *tokens);
    self->token_count += (uint32_t)count;
    return true;
}
