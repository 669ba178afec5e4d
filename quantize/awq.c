#include "quantize/awq.h"

#include "quantize/awq_scales.h"

typedef struct {
    awq_input input;
    const input_stats *stats;
    float *scales; /* NULL if they are unused */
} scaled_input;

static bool scale_input(const awq_job *job, awq_input input, uint32_t slice, input_stats *stats, arena *memory,
                        scaled_input *out, qerror *err) {
    *out = (scaled_input){.input = input, .stats = stats};
    if (!input.uses_awq) return true;
    uint32_t dead = input_stats_revive(stats);
    awq_gaps *gaps = &job->gaps[input.readers[0]];
    if (dead == input.channels)
        gaps->unreached_slices++;
    else
        gaps->dead_channels += dead;
    if (input.home == SCALES_UNUSED) return true;
    out->scales = arena_alloc(memory, input.channels, sizeof *out->scales);
    return awq_search_scales(job->stock, &input, slice, stats, out->scales, err);
}

/* NULL unless the scales are folded into this tensor. */
static const float *row_divisors(const scaled_input *scaled, const qtensor *tensor, arena *memory) {
    const awq_input *input = &scaled->input;
    if (input->home != SCALES_IN_PRODUCER || (tensor != input->producer.weight && tensor != input->producer.bias))
        return NULL;
    float *divisors = arena_alloc(memory, input->first_row + input->channels / input->copies, sizeof *divisors);
    for (size_t row = 0; row < input->first_row; row++)
        divisors[row] = 1;
    for (size_t channel = 0; channel < input->channels; channel++)
        divisors[input->first_row + awq_row_of_channel(input, channel)] = scaled->scales[channel];
    return divisors;
}

static bool is_read_by(const awq_input *input, size_t index) {
    for (uint32_t i = 0; i < input->reader_count; i++)
        if (input->readers[i] == index) return true;
    return false;
}

static adjustment adjust(const awq_job *job, size_t index, const scaled_input *inputs, size_t input_count,
                         arena *memory, clip_metric *clipping) {
    const qtensor *tensor = &job->stock->tensors[index];
    adjustment change = {0};
    for (const scaled_input *scaled = inputs; scaled < inputs + input_count; scaled++) {
        if (!change.row_divisors) change.row_divisors = row_divisors(scaled, tensor, memory);
        if (!is_read_by(&scaled->input, index)) continue;
        change.column_factors = scaled->scales;
        if (!job->stock->items[index].scheme.awq) continue;
        *clipping = clip_metric_make(job->math, scaled->stats, scaled->scales, tensor->layout.encoding.group);
        change.clipping = clipping;
    }
    return change;
}

static bool pack_items(const awq_job *job, size_t first, size_t end, const scaled_input *inputs, size_t input_count,
                       arena *memory, qerror *err) {
    bool ok = true;
    for (size_t index = first; ok && index < end; index++) {
        clip_metric clipping = {0};
        adjustment change = adjust(job, index, inputs, input_count, memory, &clipping);
        ok = stream_item(&job->to, job->stock, index, &change, err);
        clip_metric_free(&clipping);
    }
    return ok;
}

bool awq_pack_layer(const awq_job *job, uint32_t layer, input_stats *stats, qerror *err) {
    const inventory *stock = job->stock;
    const size_t *starts = stock->layer_starts, count = awq_stage_count(stock, layer);
    scaled_input inputs[LAYER_STAGES];
    arena memory = {0};
    bool ok = true;
    for (stage_role role = 0; ok && role < count; role++)
        ok = scale_input(job, awq_stage_input(stock, layer, role), 0, &stats[role], &memory, &inputs[role], err);
    if (layer < stock->network.shape.layers)
        ok = ok && pack_items(job, starts[layer], starts[layer + 1], inputs, count, &memory, err);
    else /* the embedding may be the head */
        ok = ok && pack_items(job, 0, starts[0], inputs, count, &memory, err) &&
             pack_items(job, starts[layer], stock->network_count, inputs, count, &memory, err);
    arena_free(&memory);
    return ok;
}

bool awq_pack_slice(const awq_job *job, size_t index, uint32_t slice, input_stats *stats, error_sums *errors,
                    qerror *err) {
    arena memory = {0};
    scaled_input scaled;
    clip_metric clipping = {0};
    bool ok = scale_input(job, awq_lone_input(job->stock, index), slice, stats, &memory, &scaled, err);
    if (ok) {
        adjustment change = adjust(job, index, &scaled, 1, &memory, &clipping);
        ok = stream_slice(&job->to, job->stock, index, slice, &change, errors, err);
    }
    clip_metric_free(&clipping);
    arena_free(&memory);
    return ok;
}
