#include "runtime/placement.h"

#include "common/memory.h"

/* For a device's batches: their most rows, the rows of logits, and what long prompts take for cuBLAS and its operands.
 */
enum { BATCH_ROWS = 2048, LOGIT_ROWS = 256, LIBRARY_BYTES = 512 << 20 };

byte_range placement_of_tensors(const qfile *file, size_t idle_tensors) {
    size_t count;
    const qtensor *tensors = qfile_tensors(file, &count);
    count -= idle_tensors;
    return count ? (byte_range){tensors->offset, tensors[count - 1].offset + tensors[count - 1].bytes} : (byte_range){};
}

static void include_stack(byte_range *range, const linear_stack *stack) {
    for (const decoder_module *part = stack->parts; part < stack->parts + stack->count; part++)
        *range = (byte_range){MIN_OF(range->first, part->weight->offset),
                              MAX_OF(range->end, part->weight->offset + part->weight->bytes)};
}

static void include_layer(byte_range *range, const decoder_layer *layer) {
    for (stage_role role = 0; role < LAYER_STAGES; role++)
        include_stack(range, &layer->stages[role].linear);
    include_stack(range, &layer->mixture.router);
    for (uint32_t i = 0; i < layer->mixture.count; i++) {
        include_stack(range, &layer->mixture.experts[i].in);
        include_stack(range, &layer->mixture.experts[i].out);
    }
}

byte_range placement_of_layers(const model *source, uint32_t layers) {
    byte_range range = {UINT64_MAX, 0};
    for (uint32_t i = 0; i < layers; i++)
        include_layer(&range, &source->network.layers[i]);
    return range;
}

/* A cache that doubles holds its old positions twice for a moment, which one more layer's worth allows for. */
static bool fits(const decoder_shape *shape, byte_range weights, uint32_t layers, device_room room) {
    uint64_t head_bytes = shape->head_size * cache_element_bytes(room.cache) + (room.cache == CACHE_INT8 ? 16 : 0);
    uint64_t caches = (layers + 1) * room.positions * 2 * shape->kv_heads * head_bytes;
    uint64_t row = (uint64_t)(2 + shape->chosen) * (shape->width + shape->mlp_width) + 2 * decoder_qkv_width(shape);
    uint64_t activations = sizeof(float) * (BATCH_ROWS * row + (uint64_t)LOGIT_ROWS * shape->vocabulary);
    return weights.end - weights.first + caches + activations + LIBRARY_BYTES <= room.bytes;
}

bool placement_fits_model(const model *source, device_room room) {
    return fits(&source->network.shape, placement_of_model(source), source->network.shape.layers, room);
}

uint32_t placement_fitting_layers(const model *source, device_room room) {
    const decoder_shape *shape = &source->network.shape;
    byte_range range = placement_of_layers(source, 0);
    for (uint32_t layers = 0; layers < shape->layers; layers++) {
        include_layer(&range, &source->network.layers[layers]);
        if (!fits(shape, range, layers + 1, room)) return layers;
    }
    return shape->layers;
}
