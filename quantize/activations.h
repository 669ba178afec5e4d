/* The activations file (docs/calibration.md): an input_stats for each linear layer, as safetensors. */
#pragma once

#include "common/output.h"
#include "quantize/input_stats.h"
#include "quantize/shared_input.h"

/* A zeroed one is closed. An open one must stay where it is. */
typedef struct {
    input_file file;
    arena strings;
    source_list tensors;
    name_index by_name;
    uint64_t tokens; /* 0 if the file does not say */
} activations_file;

/* Fails, naming a tensor, unless the file fits the model and has each input that is needed. Close it either way. */
bool activations_open(activations_file *self, const char *path, const inventory *stock, qerror *err);
void activations_close(activations_file *self);

/* Fills `stats`, which are of no tokens so far, and stay so if the file does not have this input; their whole
 * covariance is then closed. Where the file has only blocks of that, the rest is taken as zero. */
bool activations_read(activations_file *self, const inventory *stock, const shared_input *input, input_stats *stats,
                      qerror *err);

/* Fails if `path` holds anything but an activations file. */
bool activations_check_replaceable(const char *path, qerror *err);

/* The statistics of a network's inputs, in order and each as its magnitudes and then its covariances. */
uint64_t activations_staged_bytes(const inventory *stock);

/* The direct readers of an input each get a copy of it. The header is left out. */
uint64_t activations_file_bytes(const inventory *stock);

/* Writes the file from the staged statistics, which lie in `staged` from `offset` on. */
bool activations_write(const output_file *out, const inventory *stock, uint64_t tokens, const input_file *staged,
                       uint64_t offset, qerror *err);
