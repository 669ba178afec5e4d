/* Where the statistics of each layer's input come from: an activations file, the user's text, or sampled text. */
#pragma once

#include "quantize/activations.h"
#include "quantize/calibrator.h"
#include "quantize/pack.h"
#include "quantize/self_sample.h"

/* For the schemes that are calibrated, or for judging those that are open. */
typedef enum { FOR_ROUNDING, FOR_JUDGING } input_purpose;

/* A zeroed one is closed. An open one must stay where it is. */
typedef struct {
    const packer *job;
    const pack_options *options;
    input_purpose purpose;
    activations_file given;
    token_list tokens;
    size_t sampled;           /* a self_sampler must fill in this many of them, the first ones */
    uint32_t measured_layers; /* that the calibrator must run; the head counts as one */
    calibrator calibrator;
} input_source;

/* Reads and checks the text or the file, and checks the memory. Close the source either way. */
bool input_source_open(input_source *self, const packer *job, const pack_options *options, const host_math *math,
                       input_purpose purpose, qerror *err);
void input_source_close(input_source *self);

/* 0 if an activations file does not say. */
uint64_t input_source_tokens(const input_source *self);

/* Appends bytes that differ whenever the statistics could. */
void input_source_identify(const input_source *self, buffer *facts);

sample_order input_source_sample_order(const input_source *self);

/* Layers must come in order. An input that nothing asks for stays empty. Free the zeroed `stats` either way. */
bool input_source_layer(input_source *self, uint32_t layer, input_stats *stats, progress *bar, qerror *err);

/* For a matrix outside the network, which only an activations file can know of. Free `stats` either way. */
bool input_source_lone(input_source *self, size_t index, uint32_t slice, input_stats *stats, qerror *err);
