#include "quantize/activations.h"

#include "format/export/export.h"
#include "runtime/forward.h"

#include <stdlib.h>

#define MAGNITUDES ".input_abs_mean"
#define COVARIANCE ".input_covariance"
#define TOKENS "tokens"

typedef struct {
    const source_tensor *magnitudes, *covariance;
} entry;

static const source_tensor *find_tensor(const activations_file *self, const char *module_name, const char *suffix) {
    char *name = must_format("%s%s", module_name, suffix);
    const source_tensor *found = name_index_find(&self->by_name, name);
    free(name);
    return found;
}

/* Under any of the names that a rule could use. */
static entry find_entry(const activations_file *self, const inventory_item *item) {
    for (size_t i = 0; i < item->names.count + item->tied_names.count; i++) {
        const char *name =
            i < item->names.count ? item->names.spellings[i] : item->tied_names.spellings[i - item->names.count];
        entry found = {find_tensor(self, name, MAGNITUDES), find_tensor(self, name, COVARIANCE)};
        if (found.magnitudes || found.covariance) return found;
    }
    return (entry){0};
}

static const inventory_item *item_of(const inventory *stock, decoder_module reader) {
    return &stock->items[inventory_index(stock, reader.weight)];
}

/* Its direct readers all get the same, so any of them will do. */
static entry find_input(const activations_file *self, const inventory *stock, const shared_input *input) {
    entry found = {0};
    for (uint32_t i = 0; i < input->direct_count && !found.magnitudes; i++)
        found = find_entry(self, item_of(stock, input->direct[i]));
    return found;
}

static const char *layer_name(const inventory_item *item) {
    return (item->tied_names.count ? &item->tied_names : &item->names)->spellings[0]; /* the head, not its embedding */
}

/* 0 for any other tensor. */
static uint64_t fused_experts(const qtensor *tensor) {
    return tensor->shape.rank == 3 ? tensor->shape.sides[0] : 0;
}

/* Fused experts put their number first. A side of 0 is left out. */
static tensor_shape shape_for(const qtensor *tensor, uint64_t first, uint64_t second, uint64_t third) {
    const uint64_t sides[] = {fused_experts(tensor), first, second, third};
    tensor_shape shape = {.elements = 1};
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        if (!sides[i]) continue;
        shape.sides[shape.rank++] = sides[i];
        shape.elements *= sides[i];
    }
    return shape;
}

static tensor_shape blocks_shape(const qtensor *tensor, uint32_t channels) {
    return shape_for(tensor, covariance_blocks(channels), COVARIANCE_SIDE, COVARIANCE_SIDE);
}

static bool check_tensor(const source_tensor *found, tensor_shape expected, qerror *err) {
    if (!shape_equals(&found->shape, &expected))
        return fail(err, "the tensor %s has the shape %s, and this model needs %s; is it from another model?",
                    found->name, text_of_shape(&found->shape).text, text_of_shape(&expected).text);
    return found->type->is_float ||
           fail(err, "the tensor %s is %s; expected F32, BF16 or F16", found->name, found->type->name);
}

static bool is_whole_covariance(entry found) {
    return found.covariance->shape.rank == found.magnitudes->shape.rank + 1;
}

static bool check_entry(entry found, const inventory_item *item, const qtensor *tensor, qerror *err) {
    if (!found.magnitudes || !found.covariance)
        return fail(err, "the tensor %s%s is missing", layer_name(item), found.magnitudes ? COVARIANCE : MAGNITUDES);
    uint32_t channels = tensor->is_matrix ? tensor->layout.columns
                                          : (uint32_t)MIN_OF(tensor->shape.sides[tensor->shape.rank - 1], UINT32_MAX);
    return check_tensor(found.magnitudes, shape_for(tensor, channels, 0, 0), err) &&
           check_tensor(found.covariance,
                        is_whole_covariance(found) ? shape_for(tensor, channels, channels, 0)
                                                   : blocks_shape(tensor, channels),
                        err);
}

static bool check_entries(activations_file *self, const inventory *stock, qerror *err) {
    bool *is_known = arena_alloc(&self->strings, self->tensors.count, sizeof *is_known);
    for (size_t i = 0; i < stock->count; i++) {
        entry found = stock->items[i].role == ROLE_PLAIN ? (entry){0} : find_entry(self, &stock->items[i]);
        if (!found.magnitudes && !found.covariance) continue;
        if (!check_entry(found, &stock->items[i], &stock->tensors[i], err)) return false;
        is_known[found.magnitudes - self->tensors.items] = is_known[found.covariance - self->tensors.items] = true;
    }
    for (size_t i = 0; i < self->tensors.count; i++) {
        const char *name = self->tensors.items[i].name;
        bool may_be_tied = text_starts_with(name, "lm_head.input_"); /* and so not be in the checkpoint */
        if (!is_known[i] && !may_be_tied && strcmp(name, TOKENS) != 0)
            return fail(err, "the tensor %s is not the input of any layer of this model; is it from another model?",
                        name);
    }
    return true;
}

static bool check_has_input(const activations_file *self, const inventory *stock, shared_input input, qerror *err) {
    return !(input.uses_awq || input.uses_gptq || input.has_open_scheme) ||
           find_input(self, stock, &input).magnitudes ||
           fail(err,
                "the tensor %s" MAGNITUDES " is missing, and calibration needs it; is the file from another model?",
                layer_name(item_of(stock, input.direct[0])));
}

/* Beside a network that qrun runs, other matrices take no part in it, and have no input. Nor has an
 * expert that was never called. */
static bool check_is_complete(const activations_file *self, const inventory *stock, qerror *err) {
    for (uint32_t layer = 0; layer < layers_and_head(stock); layer++)
        for (uint32_t i = 0; i < MIN_OF(layer_input_count(stock, layer), FIRST_EXPERT_INPUT); i++)
            if (!check_has_input(self, stock, layer_input(stock, layer, i), err)) return false;
    for (size_t i = 0; !stock->is_runnable && i < stock->count; i++)
        if (stock->items[i].role == ROLE_LINEAR && !check_has_input(self, stock, lone_input(stock, i, 0), err))
            return false;
    return true;
}

static bool open_tensors(activations_file *self, const char *path, qerror *err) {
    *self = (activations_file){0};
    if (!input_open(&self->file, path, err) ||
        !safetensors_read(&self->file, &self->strings, &self->tensors, NULL, err))
        return false;
    const char *duplicate =
        name_index_build(&self->by_name, self->tensors.items, self->tensors.count, sizeof(source_tensor));
    return !duplicate || fail(err, "%s: the tensor %s is stored twice", path, duplicate);
}

static bool read_token_count(activations_file *self, qerror *err) {
    const source_tensor *count = name_index_find(&self->by_name, TOKENS);
    if (!count) return true;
    bool is_one_number = count->type == dtype_named("I64") && count->shape.elements == 1;
    if (is_one_number && !input_read(&self->file, count->offset, &self->tokens, sizeof self->tokens, err)) return false;
    return (is_one_number && self->tokens <= JSON_MAX_INTEGER) ||
           fail(err, "%s: the tensor " TOKENS " must be one I64 count", self->file.path);
}

bool activations_open(activations_file *self, const char *path, const inventory *stock, qerror *err) {
    return open_tensors(self, path, err) &&
           ((check_entries(self, stock, err) && check_is_complete(self, stock, err)) || fail_in(err, "%s", path)) &&
           read_token_count(self, err);
}

void activations_close(activations_file *self) {
    input_close(&self->file);
    name_index_free(&self->by_name);
    free(self->tensors.items);
    arena_free(&self->strings);
}

static bool read_floats(const source_tensor *tensor, uint64_t first, size_t count, float *values, qerror *err) {
    float raw[COVARIANCE_SIDE];
    size_t size = tensor->type->bytes;
    assert(count <= COVARIANCE_SIDE);
    if (!source_read(tensor, first * size, raw, count * size, err)) return false;
    dtype_to_floats(tensor->type, raw, count, values);
    return true;
}

/* `start` is the slice's place in the file's tensor. */
static bool read_whole_covariance(entry found, uint64_t start, input_stats *stats, qerror *err) {
    size_t channels = stats->channels;
    for (size_t row = 0; row < channels; row++)
        for (size_t first = 0; first < channels; first += COVARIANCE_SIDE) {
            size_t count = MIN_OF(COVARIANCE_SIDE, channels - first);
            float *to = covariance_row(&stats->whole, row) + first;
            if (row - first < count)
                memcpy(to, covariance_at(stats, row, first), count * sizeof *to);
            else if (is_whole_covariance(found) &&
                     !read_floats(found.covariance, start + row * channels + first, count, to, err))
                return false;
        }
    return true;
}

bool activations_read(activations_file *self, const inventory *stock, const shared_input *input, input_stats *stats,
                      qerror *err) {
    entry found = find_input(self, stock, input);
    if (!found.magnitudes) {
        covariance_free(&stats->whole);
        return true;
    }
    uint64_t channels = input->channels, experts = fused_experts(input->direct[0].weight);
    uint64_t slice = experts ? input->direct[0].slice : 0;
    uint64_t start = slice * (found.covariance->shape.elements / MAX_OF(experts, 1));
    for (size_t first = 0; first < channels; first += COVARIANCE_SIDE) {
        size_t count = MIN_OF(COVARIANCE_SIDE, channels - first);
        if (!read_floats(found.magnitudes, slice * channels + first, count, stats->magnitudes + first, err))
            return false;
        for (size_t row = first; row < first + count; row++) {
            uint64_t place = is_whole_covariance(found) ? row * channels + first : row * COVARIANCE_SIDE;
            if (!read_floats(found.covariance, start + place, count, covariance_at(stats, row, first), err))
                return false;
        }
    }
    if (stats->whole.values && !read_whole_covariance(found, start, stats, err)) return false;
    if (!input_check_unchanged(&self->file, err)) return false;
    return (input_stats_are_valid(stats) &&
            isfinite(largest_magnitude(stats->whole.values, stats->whole.channels * stats->whole.stride))) ||
           fail(err, "%s: %s or %s holds a NaN, an infinity or a negative mean; collect them in float32",
                self->file.path, found.magnitudes->name, found.covariance->name);
}

bool activations_check_replaceable(const char *path, qerror *err) {
    activations_file old;
    qerror unreadable;
    bool is_ours = open_tensors(&old, path, &unreadable) || !old.file.size;
    for (const source_tensor *tensor = old.tensors.items; is_ours && tensor < old.tensors.items + old.tensors.count;
         tensor++)
        is_ours = text_ends_with(tensor->name, MAGNITUDES) || text_ends_with(tensor->name, COVARIANCE) ||
                  strcmp(tensor->name, TOKENS) == 0;
    activations_close(&old);
    return is_ours || fail_to_replace(path, "an activations file", err);
}

static uint64_t input_bytes(uint32_t channels) {
    return channels * sizeof(float) + covariance_bytes(channels);
}

static uint64_t total_bytes(const inventory *stock, bool with_copies) {
    uint64_t bytes = 0;
    for (uint32_t layer = 0; layer < layers_and_head(stock); layer++)
        for (uint32_t i = 0; i < layer_input_count(stock, layer); i++) {
            shared_input input = layer_input(stock, layer, i);
            bytes += input_bytes(input.channels) * (with_copies ? input.direct_count : 1);
        }
    return bytes;
}

uint64_t activations_staged_bytes(const inventory *stock) {
    return total_bytes(stock, false);
}

uint64_t activations_file_bytes(const inventory *stock) {
    return total_bytes(stock, true);
}

/* What is written: the token count, and then two tensors for each linear layer, which lie side by side. */
typedef struct {
    const inventory *stock;
    arena memory;
    qtensor *tensors;
    size_t count;
    uint64_t bytes;
    uint64_t *places; /* of each item's pair, in the data; 0 if it has none */
} listing;

static void list_tensor(listing *list, const char *name, const char *suffix, tensor_shape shape, const char *type) {
    list->tensors[list->count++] =
        (qtensor){arena_format(&list->memory, "%s%s", name, suffix), shape, .type = dtype_named(type)};
    list->bytes += shape.elements * dtype_named(type)->bytes;
}

static void list_input(listing *list, shared_input input) {
    for (const decoder_module *reader = input.direct; reader < input.direct + input.direct_count; reader++) {
        uint64_t *place = &list->places[inventory_index(list->stock, reader->weight)];
        if (*place) continue;
        *place = list->bytes;
        const char *name = layer_name(item_of(list->stock, *reader));
        list_tensor(list, name, MAGNITUDES, shape_for(reader->weight, input.channels, 0, 0), "F32");
        list_tensor(list, name, COVARIANCE, blocks_shape(reader->weight, input.channels), "F32");
    }
}

static bool copy_input(const listing *list, shared_input input, const uint8_t *stats, const output_file *out,
                       uint64_t data_start, qerror *err) {
    size_t magnitude_bytes = input.channels * sizeof(float), block_bytes = covariance_bytes(input.channels);
    for (const decoder_module *reader = input.direct; reader < input.direct + input.direct_count; reader++) {
        uint64_t experts = fused_experts(reader->weight), slice = experts ? reader->slice : 0;
        uint64_t magnitudes = data_start + list->places[inventory_index(list->stock, reader->weight)];
        uint64_t blocks = magnitudes + MAX_OF(experts, 1) * magnitude_bytes;
        if (!output_write(out, magnitudes + slice * magnitude_bytes, stats, magnitude_bytes, err) ||
            !output_write(out, blocks + slice * block_bytes, stats + magnitude_bytes, block_bytes, err))
            return false;
    }
    return true;
}

static bool copy_inputs(const listing *list, const input_file *staged, uint64_t offset, const output_file *out,
                        uint64_t data_start, qerror *err) {
    uint8_t *stats = must_resize(NULL, input_bytes(decoder_widest_input(&list->stock->network.shape)), 1);
    bool ok = true;
    for (uint32_t layer = 0; layer < layers_and_head(list->stock); layer++)
        for (uint32_t i = 0; ok && i < layer_input_count(list->stock, layer); i++) {
            shared_input input = layer_input(list->stock, layer, i);
            ok = input_read(staged, offset, stats, input_bytes(input.channels), err) &&
                 copy_input(list, input, stats, out, data_start, err);
            offset += input_bytes(input.channels);
        }
    free(stats);
    return ok;
}

bool activations_write(const output_file *out, const inventory *stock, uint64_t tokens, const input_file *staged,
                       uint64_t offset, qerror *err) {
    listing list = {.stock = stock};
    list.tensors = arena_alloc(&list.memory, 1 + 2 * stock->network_count, sizeof *list.tensors);
    list.places = arena_alloc(&list.memory, stock->network_count, sizeof *list.places);
    list_tensor(&list, TOKENS, "", (tensor_shape){.elements = 1}, "I64");
    for (uint32_t layer = 0; layer < layers_and_head(stock); layer++)
        for (uint32_t i = 0; i < layer_input_count(stock, layer); i++)
            list_input(&list, layer_input(stock, layer, i));
    buffer header = {0};
    export_safetensors_header(list.tensors, list.count, &header);
    bool ok = output_write(out, 0, header.data, header.size, err) &&
              output_write(out, header.size, &tokens, sizeof tokens, err) &&
              copy_inputs(&list, staged, offset, out, header.size, err);
    buffer_free(&header);
    arena_free(&list.memory);
    return ok;
}
