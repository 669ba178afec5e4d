/* Which of a model's layers fit a device's memory. */
#pragma once

#include "runtime/backend.h"
#include "runtime/model.h"

/* All the weights that text needs. */
byte_range placement_of_model(const model *source);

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
