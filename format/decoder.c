#include "format/decoder.h"

#include "common/memory.h"

#include <math.h>
#include <stdlib.h>

uint32_t decoder_widest_input(const decoder_shape *shape) {
    return MAX_OF(MAX_OF(shape->width, shape->embedding_width),
                  MAX_OF(shape->mlp_width, shape->heads * shape->head_size));
}

/* A power of two of heads share eight octaves evenly; the others take the places between those. */
float decoder_alibi_slope(const decoder_shape *shape, uint32_t head) {
    if (!shape->alibi) return 0;
    uint32_t even = 1U << (31 - __builtin_clz(shape->heads));
    double place = head < even ? head + 1.0 : head - even + 0.5;
    return (float)exp2(-8 * place / even);
}

void decoder_free(decoder *model) {
    for (uint32_t i = 0; model->layers && i < model->shape.layers; i++)
        free(model->layers[i].mixture.experts);
    free(model->layers);
    model->layers = NULL;
}
