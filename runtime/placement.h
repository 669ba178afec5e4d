/* Which of a model's layers fit a device's memory. */
#pragma once

#include "runtime/backend.h"
#include "runtime/model.h"

/* A file's tensors, without the last `idle_tensors`. */
byte_range placement_of_tensors(const qfile *file, size_t idle_tensors);

/* All the weights that text needs. */
static inline byte_range placement_of_model(const model *source) {
    return placement_of_tensors(source->file, source->idle_tensors);
}

/* The matrices of the first `layers` layers, and whatever lies between them. */
byte_range placement_of_layers(const model *source, uint32_t layers);

typedef struct {
    uint64_t bytes;     /* that are free */
    uint64_t positions; /* to leave room for in each layer's caches, of all sequences together */
    cache_kind cache;
} device_room;

bool placement_fits_model(const model *source, device_room room);

/* How many of the first layers fit, without the embedding and the head. */
uint32_t placement_fitting_layers(const model *source, device_room room);
