#include "runtime/forward.h"

#include "common/clock.h"
#include "common/half.h"
#include "common/memory.h"
#include "runtime/placement.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LOGIT_ROWS = 64 }; /* a row can take a megabyte */

const char *const work_kind_names[WORK_KINDS] = {
    [STAGE_QKV] = "qkv",
    [STAGE_ATTENTION_OUT] = "attention_out",
    [STAGE_MLP_IN] = "mlp_in",
    [STAGE_MLP_OUT] = "mlp_out",
    [WORK_ATTENTION] = "attention",
    [WORK_EMBEDDING] = "embedding",
    [WORK_HEAD] = "head",
    [WORK_ROUTING] = "routing",
};

static bool alloc_rows(forward *self, float **rows, size_t count, size_t width, qerror *err) {
    *rows = self->device->ops->alloc(self->device, count * width, err);
    return *rows != NULL;
}

static bool alloc_activations(forward *self, qerror *err) {
    const decoder_shape *shape = &self->model->network.shape;
    uint64_t sequences = DIV_UP(self->device_shape.layers, shape->layers);
    self->max_rows = (uint32_t)MIN_OF(self->device->max_batch, sequences * self->context);
    self->logit_rows = (uint32_t)MIN_OF(self->max_rows, MAX_OF(MAX_LOGIT_ROWS, sequences));
    self->routes = routing_make(shape, self->max_rows);
    self->calls = must_alloc(shape->experts + 1, sizeof *self->calls);
    return alloc_rows(self, &self->hidden, self->max_rows, shape->width, err) &&
           alloc_rows(self, &self->qkv, self->max_rows, decoder_qkv_width(shape), err) &&
           alloc_rows(self, &self->attended, self->max_rows, shape->heads * shape->head_size, err) &&
           alloc_rows(self, &self->mlp, self->max_rows, (size_t)(1 + shape->chosen) * shape->mlp_width, err) &&
           alloc_rows(self, &self->branch, self->max_rows, MAX_OF(shape->width, shape->embedding_width), err) &&
           alloc_rows(self, &self->router_logits, self->max_rows, shape->experts, err) &&
           alloc_rows(self, &self->expert_rows, self->max_rows, (size_t)shape->chosen * shape->width, err) &&
           alloc_rows(self, &self->logits, self->logit_rows, shape->vocabulary, err);
}

static bool open_for_weights(forward *self, const model *source, const forward_options *options, uint32_t caches,
                             byte_range weights, qerror *err) {
    const decoder_shape *shape = &source->network.shape;
    *self = (forward){source, .context = options->context ? options->context : shape->context, .device_shape = *shape};
    if (self->context > shape->context)
        return fail(err, "a context of %" PRIu32 " tokens is more than the %" PRIu32 " that the model was made for",
                    self->context, shape->context);
    self->device_shape.layers = caches;
    self->allows_coarse = options->allows_coarse;
    const backend_config config = {source->file,   &self->device_shape,   self->context,
                                   options->cache, options->cache_memory, weights};
    self->device = options->open_backend(&config, err);
    return self->device && network_plan_load(&self->plan, source, self->device, err) && alloc_activations(self, err) &&
           forward_finish(self, NULL, 0, err);
}

bool forward_open(forward *self, const model *source, const forward_options *options, uint32_t caches, qerror *err) {
    if (!open_for_weights(self, source, options, caches, placement_of_model(source), err)) return false;
    if (!options->offloaded_layers) return true;
    self->offloaded_layers = options->offloaded_layers;
    self->device->ignores_batching = false; /* it speaks for the whole pass */
    self->offload = must_alloc(1, sizeof *self->offload);
    const forward_options own = {options->open_offload, self->context, .cache = options->cache};
    return open_for_weights(self->offload, source, &own, caches, placement_of_layers(source, self->offloaded_layers),
                            err);
}

void forward_close(forward *self) {
    if (self->offload) forward_close(self->offload);
    free(self->offload);
    if (self->device) self->device->ops->destroy(self->device);
    network_plan_free(&self->plan);
    routing_free(&self->routes);
    free(self->calls);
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
    const backend_ops *ops = self->device->ops;
    projection widening = self->plan.embedding_projection;
    if (widening.count) {
        ops->embed(self->device, network->token_embedding, NULL, self->branch);
        if (network->position_embedding) ops->embed(self->device, NULL, network->position_embedding, self->hidden);
        widening.output = network->position_embedding ? OUTPUT_ADD : OUTPUT_STORE;
        ops->project(self->device, &widening, self->branch, self->hidden, batch_rows(&self->batch));
    } else
        ops->embed(self->device, network->token_embedding, network->position_embedding, self->hidden);
    account(self, WORK_EMBEDDING);
}

static void observe(forward *self, uint32_t input, const projection_call *call) {
    if (!self->observer.see) return;
    wait_for_device(self);
    self->observer.see(self->observer.context, input, call->what.norm, call->in, call->count);
}

/* For the batch's rows from `first` on. */
static projection_call call_from(const forward *self, const projection *what, const float *in, float *out,
                                 uint32_t first) {
    projection_call call = {*what, in, .count = batch_rows(&self->batch) - first};
    call.out = out;
    call.what.coarse_table_rows = MIN_OF(self->coarse_table_rows, call.count);
    if (!first) call.what.coarse_rows = self->coarse;
    return call;
}

static void run_stage(forward *self, const layer_plan *layer, stage_role role, const float *in, float *out,
                      uint32_t first) {
    const backend_ops *ops = self->device->ops;
    const stage_plan *stage = &layer->stages[role];
    projection_call call = call_from(self, &stage->what, in, stage->output_norm.gain ? self->branch : out, first);
    observe(self, role, &call);
    ops->project(self->device, &call.what, in, call.out, call.count);
    if (stage->output_norm.gain) ops->normalize(self->device, stage->output_norm, call.out, out, call.count);
    if (stage->sum_norm.gain) ops->normalize(self->device, stage->sum_norm, out, out, call.count);
    account(self, (int)role);
}

/* Leaves the rows that each expert got side by side in expert_rows, unless there is only one. */
static void route_rows(forward *self, const layer_plan *layer, const float *hidden, uint32_t count) {
    const backend_ops *ops = self->device->ops;
    const expert_mixture *mixture = layer->mixture;
    ops->download(self->device, self->routes.logits, self->router_logits, (size_t)count * mixture->count);
    wait_for_device(self);
    routing_choose(&self->routes, mixture, count);
    if (count > 1)
        ops->blend(self->device, &(row_blend){self->routes.sources, count * mixture->chosen, 1, false}, hidden,
                   self->expert_rows);
    account(self, WORK_ROUTING);
}

/* One half of every chosen expert, the shared one included, as one group. `whole` is the shared one's call. */
static void run_experts(forward *self, const layer_plan *layer, stage_role role, const projection_call *whole) {
    const decoder_shape *shape = &self->model->network.shape;
    const routing *routes = &self->routes;
    bool is_first_half = role == STAGE_MLP_IN;
    size_t count = 0;
    if (whole->what.count) self->calls[count++] = *whole;
    if (whole->what.count && !is_first_half) observe(self, role, whole);
    float *inner = self->mlp + (size_t)whole->count * shape->mlp_width;
    for (uint32_t e = 0; e < layer->mixture->count; e++) {
        uint32_t rows = routes->starts[e + 1] - routes->starts[e];
        if (!rows) continue;
        const expert *chosen = &layer->mixture->experts[e];
        float *outer = self->expert_rows + (size_t)routes->starts[e] * shape->width;
        projection_call *call = &self->calls[count++];
        *call = is_first_half
                    ? (projection_call){unbiased_projection(&chosen->in, whole->what.norm, whole->what.output),
                                        whole->count > 1 ? outer : whole->in, inner, rows}
                    : (projection_call){unbiased_projection(&chosen->out, (norm_vectors){0}, OUTPUT_STORE), inner,
                                        outer, rows};
        call->what.coarse_rows = (row_range){routing_rows_before(routes, e, whole->what.coarse_rows.first),
                                             routing_rows_before(routes, e, whole->what.coarse_rows.end)};
        call->what.coarse_table_rows =
            rows - routing_rows_before(routes, e, whole->count - whole->what.coarse_table_rows);
        if (!is_first_half) observe(self, FIRST_EXPERT_INPUT + e, call);
        inner += (size_t)rows * chosen->out.parts[0].weight->layout.columns;
    }
    self->device->ops->project_group(self->device, self->calls, count);
    account(self, (int)role);
}

/* The shared expert's first half goes before, since the mixture changes its input. */
static bool mix_on_device(forward *self, const expert_mixture *mixture, const projection_call *in,
                          const projection_call *out) {
    const backend_ops *ops = self->device->ops;
    if (!ops->can_mix || !ops->can_mix(self->device, mixture, in->count)) return false;
    const mixture_call call = {mixture,
                               unbiased_projection(&mixture->experts->in, in->what.norm, in->what.output),
                               unbiased_projection(&mixture->experts->out, (norm_vectors){}, OUTPUT_STORE),
                               self->router_logits,
                               out->out,
                               self->mlp + (size_t)in->count * self->model->network.shape.mlp_width,
                               self->expert_rows,
                               in->count};
    ops->project_group(self->device, in, in->what.count > 0);
    ops->mix(self->device, &call);
    ops->project_group(self->device, out, out->what.count > 0);
    account(self, STAGE_MLP_IN);
    return true;
}

static void run_mixture(forward *self, const layer_plan *layer, float *hidden, uint32_t first) {
    const backend_ops *ops = self->device->ops;
    const stage_plan *last = &layer->stages[STAGE_MLP_OUT];
    const projection_call in = call_from(self, &layer->stages[STAGE_MLP_IN].what, hidden, self->mlp, first);
    const projection_call out = call_from(self, &last->what, self->mlp, hidden, first);
    observe(self, STAGE_MLP_IN, &(projection_call){layer->router, hidden, .count = in.count});
    ops->project(self->device, &layer->router, hidden, self->router_logits, in.count);
    if (!mix_on_device(self, layer->mixture, &in, &out)) {
        route_rows(self, layer, hidden, in.count);
        run_experts(self, layer, STAGE_MLP_IN, &in);
        run_experts(self, layer, STAGE_MLP_OUT, &out);
        ops->blend(self->device, &(row_blend){self->routes.results, in.count, layer->mixture->chosen, true},
                   self->expert_rows, hidden);
    }
    if (last->sum_norm.gain) ops->normalize(self->device, last->sum_norm, hidden, hidden, in.count);
    account(self, WORK_ROUTING);
}

static bool takes_second_rope(const forward *self) {
    uint32_t length = MAX_OF(self->text_length, self->batch.position + self->batch.count);
    return !forward_shares_keys(&self->model->network.shape, 0, length);
}

void forward_layer(forward *self, uint32_t index, uint32_t first_cache, uint32_t first_wanted) {
    const decoder_shape *shape = &self->model->network.shape;
    const layer_plan *layer = &self->plan.layers[index];
    attention_form form = layer->attention;
    if (form.rope == 0 && takes_second_rope(self)) form.rope = 1;
    run_stage(self, layer, STAGE_QKV, self->hidden, self->qkv, 0);
    self->device->ops->attend(self->device, &form, first_cache, self->qkv, self->attended);
    account(self, WORK_ATTENTION);
    if (first_wanted == batch_rows(&self->batch)) return;

    float *hidden = self->hidden + (size_t)first_wanted * shape->width;
    const float *attended = self->attended + (size_t)first_wanted * shape->heads * shape->head_size;
    run_stage(self, layer, STAGE_ATTENTION_OUT, attended, hidden, first_wanted);
    if (layer->mixture->count) {
        run_mixture(self, layer, hidden, first_wanted);
    } else {
        run_stage(self, layer, STAGE_MLP_IN, hidden, self->mlp, first_wanted);
        run_stage(self, layer, STAGE_MLP_OUT, self->mlp, hidden, first_wanted);
    }
}

void forward_head(forward *self, uint32_t first_row, uint32_t count, float *logits) {
    const decoder_shape *shape = &self->model->network.shape;
    const backend_ops *ops = self->device->ops;
    const float *in = self->hidden + (size_t)first_row * shape->width;
    if (count && self->plan.head_projection.count) {
        ops->project(self->device, &self->plan.head_projection, in, self->branch, count);
        in = self->branch;
    }
    assert(logits || count <= self->logit_rows);
    for (size_t done = 0; done < count; done += self->logit_rows) {
        uint32_t rows = MIN_OF(self->logit_rows, count - (uint32_t)done);
        ops->project(self->device, &self->plan.head, in + done * shape->embedding_width, self->logits, rows);
        if (logits)
            ops->download(self->device, logits + done * shape->vocabulary, self->logits,
                          (size_t)rows * shape->vocabulary);
    }
    account(self, WORK_HEAD);
}

static uint32_t first_cache_of(const forward *self, uint32_t layer) {
    return layer * (self->device_shape.layers / self->model->network.shape.layers);
}

static void run_layers(forward *self, uint32_t first, uint32_t end, uint32_t first_scored) {
    for (uint32_t layer = first; layer < end; layer++)
        forward_layer(self, layer, first_cache_of(self, layer) + self->first_sequence,
                      layer + 1 < self->model->network.shape.layers ? 0 : first_scored);
}

/* Whether the device has repeated an earlier pass. If not, end_pass() follows this one. */
static bool replays(forward *self, uint32_t scored) {
    uint64_t form = (uint64_t)self->first_sequence << 40 | (uint64_t)self->batch.count << 20 | scored << 2 |
                    (uint32_t)self->batch.is_decoding << 1 | takes_second_rope(self);
    return self->device->ops->replay && !self->profile && self->device->ops->replay(self->device, form);
}

static void end_pass(forward *self) {
    if (self->device->ops->end_pass) self->device->ops->end_pass(self->device);
}

/* The state goes to the other device and back. This one's memory is the host's. */
static void run_offloaded_layers(forward *self) {
    forward *other = self->offload;
    size_t count = (size_t)batch_rows(&self->batch) * self->model->network.shape.width;
    other->text_length = self->text_length;
    other->first_sequence = self->first_sequence;
    other->profile = self->profile;
    wait_for_device(self);
    forward_begin(other, self->batch);
    other->device->ops->upload(other->device, other->hidden, self->hidden, count);
    if (!replays(other, 0)) {
        run_layers(other, 0, self->offloaded_layers, 0);
        end_pass(other);
    }
    other->device->ops->download(other->device, self->hidden, other->hidden, count);
    wait_for_device(other);
    self->profile_clock = other->profile_clock;
}

void forward_model(forward *self, uint32_t rough, uint32_t scored, float *logits) {
    uint32_t layers = self->model->network.shape.layers, first_scored = batch_rows(&self->batch) - scored;
    uint32_t opening = FINE_TOKENS - MIN_OF(self->batch.position, FINE_TOKENS);
    if (self->allows_coarse && opening < self->batch.count) {
        self->coarse = (row_range){opening, MAX_OF(opening, rough)};
        self->coarse_table_rows = batch_rows(&self->batch) - opening;
    }
    bool fits = scored <= self->logit_rows;
    if (!replays(self, scored)) {
        forward_embed(self);
        if (self->offload) run_offloaded_layers(self);
        run_layers(self, self->offloaded_layers, layers, first_scored);
        if (fits) forward_head(self, first_scored, scored, NULL);
        end_pass(self);
    }
    if (!fits)
        forward_head(self, first_scored, scored, logits);
    else if (logits)
        self->device->ops->download(self->device, logits, self->logits,
                                    (size_t)scored * self->model->network.shape.vocabulary);
}

void forward_copy_sequence(forward *self, uint32_t to, uint32_t from, uint32_t positions) {
    for (uint32_t layer = 0; layer < self->model->network.shape.layers; layer++) {
        uint32_t first = first_cache_of(self, layer);
        backend *device = layer < self->offloaded_layers ? self->offload->device : self->device;
        device->ops->copy_cache(device, first + to, first + from, positions);
    }
}

static bool fail_for_logits(const forward *self, qerror *err) {
    return fail(err, "%s: the logits are not finite; if keys or values overflow 16 bits, qrun's --kv-cache f32 helps",
                qfile_path(self->model->file));
}

bool forward_finish(forward *self, const float *logits, size_t rows, qerror *err) {
    if (!self->device->ops->finish(self->device, err) || !qfile_check_unchanged(self->model->file, err)) return false;
    if (self->offload && !forward_finish(self->offload, NULL, 0, err)) return false;
    return isfinite(largest_magnitude(logits, rows * self->model->network.shape.vocabulary)) ||
           fail_for_logits(self, err);
}

static const float *logits_for(const forward *self, const pick_request *request) {
    return self->logits + (size_t)request->row * self->model->network.shape.vocabulary;
}

static bool pick_on_device(forward *self, const pick_request *requests, uint32_t count, int32_t *tokens, qerror *err) {
    token_draw *draws = must_alloc(count, sizeof *draws);
    for (const pick_request *own = requests; own < requests + count; own++)
        draws[own - requests] =
            sampler_next_draw(own->sampler, logits_for(self, own), own->history, own->history_count);
    const int32_t *picked = self->device->ops->pick(self->device, draws, count);
    free(draws);
    if (!forward_finish(self, NULL, 0, err)) return false;
    memcpy(tokens, picked, count * sizeof *tokens);
    return true;
}

static bool pick_on_host(forward *self, const pick_request *requests, uint32_t count, int32_t *tokens, qerror *err) {
    if (!forward_finish(self, NULL, 0, err)) return false;
#pragma omp parallel for if (count > 1)
    for (uint32_t i = 0; i < count; i++) {
        const pick_request *own = &requests[i];
        const float *logits = logits_for(self, own);
        bool finite = isfinite(largest_magnitude(logits, self->model->network.shape.vocabulary));
        tokens[i] = finite ? sampler_pick(own->sampler, logits, own->history, own->history_count) : NO_TOKEN;
    }
    return true;
}

bool forward_pick(forward *self, const pick_request *requests, uint32_t count, int32_t *tokens, qerror *err) {
    if (!(self->device->ops->pick ? pick_on_device : pick_on_host)(self, requests, count, tokens, err)) return false;
    for (uint32_t i = 0; i < count; i++)
        if (tokens[i] == NO_TOKEN) return fail_for_logits(self, err);
    return true;
}
