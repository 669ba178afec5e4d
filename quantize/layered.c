#include "quantize/layered.h"

#include "format/encode.h"
#include "quantize/plan.h"
#include "quantize/source_matrix.h"
#include "quantize/stream.h"

#include <stdlib.h>

/* Rows of the widest activation that the back end and an observer keep between them. */
enum { WORKING_ROWS = 6 * 256 };

static size_t hidden_floats(const layered_model *self, size_t tokens) {
    return tokens * self->model.network.shape.width;
}

static bool open_pass(layered_model *self, const decoder *network, uint8_t *bytes, const char *name, token_runs most,
                      forward_options options, qerror *err) {
    options.context = most.length;
    self->model = (model){qfile_over_memory(name, bytes), .network = *network};
    self->hidden = pages_alloc(hidden_floats(self, most.count) * sizeof(float), "the tokens' states", err);
    return self->hidden && forward_open(&self->pass, &self->model, &options, 1, err);
}

bool layered_open_packed(layered_model *self, const decoder *network, uint8_t *bytes, const char *name, token_runs most,
                         qerror *err) {
    *self = (layered_model){0};
    const forward_options as_in_qrun = {cpu_backend_open, .cache = CACHE_F16};
    return open_pass(self, network, bytes, name, most, as_in_qrun, err);
}

static bool stays_loaded(const inventory *floats, const qtensor *tensor) {
    const decoder *network = &floats->network;
    return !tensor->is_matrix || tensor == network->position_embedding ||
           tensor == network->embedding_projection.linear.parts[0].weight ||
           tensor == network->head_projection.linear.parts[0].weight;
}

static void place_floats(layered_model *self) {
    inventory *floats = &self->floats;
    for (qtensor *tensor = floats->tensors; tensor < floats->tensors + floats->network_count; tensor++) {
        if (!stays_loaded(floats, tensor)) continue;
        tensor->offset = self->shared_offset;
        self->shared_offset += tensor->bytes;
    }
    size_t end = self->shared_offset;
    for (size_t i = 0, layer = 0; i < floats->network_count; i++) {
        if (layer <= floats->network.shape.layers && i == floats->layer_starts[layer]) {
            end = self->shared_offset;
            layer++;
        }
        if (stays_loaded(floats, &floats->tensors[i])) continue;
        floats->tensors[i].offset = end;
        end += floats->tensors[i].bytes;
        self->memory_bytes = MAX_OF(self->memory_bytes, end);
    }
}

static bool load_items(layered_model *self, size_t first, size_t end, bool staying, qerror *err) {
    for (size_t i = first; i < end; i++)
        if (stays_loaded(&self->floats, &self->floats.tensors[i]) == staying &&
            !stream_item(&(destination){.memory = self->memory}, &self->floats, i, err))
            return false;
    return true;
}

static void unload_matrices(const layered_model *self) {
    pages_release(self->memory + self->shared_offset, self->memory_bytes - self->shared_offset);
}

bool layered_open_source(layered_model *self, const checkpoint *source, token_runs most, qerror *err) {
    return layered_open_source_on(self, cpu_backend_open, source, most, err);
}

bool layered_open_source_on(layered_model *self, backend_opener *open_backend, const checkpoint *source,
                            token_runs most, qerror *err) {
    *self = (layered_model){0};
    if (!inventory_take(&self->floats, source, err)) return false;
    self->floats.ignores_codes = true;
    if (!plan_schemes(&self->floats, &(rule_set){0}, NULL, err)) return false;
    place_floats(self);
    self->memory = pages_alloc(self->memory_bytes, "one layer's weights", err);
    return self->memory && load_items(self, 0, self->floats.network_count, true, err) &&
           open_pass(self, &self->floats.network, self->memory, source->folder, most,
                     (forward_options){open_backend, .cache = CACHE_F32}, err);
}

void layered_close(layered_model *self) {
    forward_close(&self->pass);
    qfile_close(self->model.file);
    pages_free(self->hidden);
    pages_free(self->memory);
    inventory_free(&self->floats);
    *self = (layered_model){0};
}

uint64_t layered_memory_bytes(const inventory *stock, size_t tokens) {
    const decoder_shape *shape = &stock->network.shape;
    uint64_t largest_layer = 0;
    for (const size_t *start = stock->layer_starts; start < stock->layer_starts + shape->layers; start++)
        largest_layer = MAX_OF(largest_layer, inventory_source_bytes(stock, start[0], start[1]));
    uint64_t widest = MAX_OF(decoder_widest_input(shape) * (1 + shape->chosen), decoder_qkv_width(shape));
    return largest_layer + (tokens * shape->width + WORKING_ROWS * widest) * sizeof(float);
}

static bool read_embedding(const layered_model *self, uint32_t token, void *raw, float *values, qerror *err) {
    const qtensor *table = self->floats.network.token_embedding;
    const source_tensor *source = self->floats.items[inventory_index(&self->floats, table)].source;
    size_t width = table->layout.columns, row_bytes = width * source->type->bytes;
    if (!source_read(source, token * row_bytes, raw, row_bytes, err)) return false;
    dtype_to_floats(source->type, raw, width, values);
    return check_is_finite(source, largest_magnitude(values, width), err);
}

bool layered_read_embedding(const layered_model *self, uint32_t token, float *values, qerror *err) {
    void *raw = must_alloc(row_code_bytes(&self->floats.network.token_embedding->layout), 1);
    bool ok = read_embedding(self, token, raw, values, err);
    free(raw);
    return ok;
}

/* The table can be larger than a layer, so only the rows that a batch looks up are loaded. */
static bool load_embeddings(layered_model *self, token_batch batch, qerror *err) {
    const qtensor *table = self->floats.network.token_embedding;
    void *raw = must_alloc(row_code_bytes(&table->layout), 1);
    float *values = must_alloc(table->layout.columns, sizeof *values);
    bool ok = true;
    for (size_t t = 0; ok && t < batch.count; t++) {
        uint32_t row = (uint32_t)batch.tokens[t];
        ok = read_embedding(self, row, raw, values, err);
        uint8_t *panel = self->memory + table->offset + panel_offset(&table->layout, row / PANEL_ROWS);
        panel_store_codes(&table->layout, panel, row, 1, raw);
    }
    free(raw);
    free(values);
    return ok;
}

/* As many tokens from `start` on as fit in a batch and in their sequence. */
static token_batch batch_at(const layered_model *self, token_runs runs, size_t start) {
    uint32_t position = (uint32_t)(start % runs.length);
    size_t count = MIN_OF(MIN_OF(self->pass.max_rows, runs.length - position), runs.count - start);
    return (token_batch){runs.ids + start, (uint32_t)count, position, .sequences = 1};
}

static void put_hidden(layered_model *self, size_t start, size_t count) {
    backend *device = self->pass.device;
    device->ops->upload(device, self->pass.hidden, self->hidden + hidden_floats(self, start),
                        hidden_floats(self, count));
}

static bool take_hidden(layered_model *self, size_t start, size_t count, qerror *err) {
    backend *device = self->pass.device;
    device->ops->download(device, self->hidden + hidden_floats(self, start), self->pass.hidden,
                          hidden_floats(self, count));
    return forward_finish(&self->pass, NULL, 0, err);
}

bool layered_embed(layered_model *self, token_runs runs, qerror *err) {
    for (size_t start = 0; start < runs.count; start += self->pass.batch.count) {
        token_batch batch = batch_at(self, runs, start);
        if (self->memory && !load_embeddings(self, batch, err)) return false;
        forward_begin(&self->pass, batch);
        forward_embed(&self->pass);
        if (!take_hidden(self, start, batch.count, err)) return false;
        if (self->memory) unload_matrices(self);
    }
    return true;
}

bool layered_load(layered_model *self, uint32_t layer, qerror *err) {
    const size_t *starts = self->floats.layer_starts;
    return !self->memory || load_items(self, starts[layer], starts[layer + 1], false, err);
}

bool layered_run(layered_model *self, uint32_t layer, token_runs runs, progress *bar, qerror *err) {
    return layered_load(self, layer, err) && layered_run_loaded(self, layer, runs, bar, err);
}

bool layered_run_loaded(layered_model *self, uint32_t layer, token_runs runs, progress *bar, qerror *err) {
    self->pass.text_length = runs.length;
    for (size_t start = 0; start < runs.count; start += self->pass.batch.count) {
        token_batch batch = batch_at(self, runs, start);
        forward_begin(&self->pass, batch);
        put_hidden(self, start, batch.count);
        forward_layer(&self->pass, layer, 0, 0);
        if (!take_hidden(self, start, batch.count, err)) return false;
        progress_advance(bar, batch.count);
    }
    return true;
}

bool layered_load_head(layered_model *self, qerror *err) {
    size_t head = inventory_index(&self->floats, self->floats.network.head.linear.parts[0].weight);
    return load_items(self, head, head + 1, false, err);
}

bool layered_logits(layered_model *self, size_t first_token, uint32_t count, float *logits, qerror *err) {
    put_hidden(self, first_token, count);
    forward_head(&self->pass, 0, count, logits);
    return forward_finish(&self->pass, logits, count, err);
}
