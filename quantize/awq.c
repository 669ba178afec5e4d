#include "quantize/awq.h"

#include "quantize/awq_scales.h"

typedef struct {
    awq_input input;
    const input_stats *stats;
    float *scales; /* NULL if they are unused */
} scaled_input;

static bool scale_input(const awq_job *job, awq_input input, input_stats *stats, arena *memory, scaled_input *out,
                        qerror *err) {
    *out = (scaled_input){.input = input, .stats = stats};
    if (!input.uses_awq) return true;
    uint32_t dead = input_stats_revive(stats);
    awq_gaps *gaps = &job->gaps[inventory_index(job->stock, input.direct[0].weight)];
    if (dead == input.channels)
        gaps->unreached_slices++;
    else
        gaps->dead_channels += dead;
    if (input.home == SCALES_UNUSED) return true;
    out->scales = arena_alloc(memory, input.channels, sizeof *out->scales);
    return awq_search_scales(job->stock, &input, stats, out->scales, err);
}

static bool is_module(module candidate, module wanted) {
    return candidate.weight == wanted.weight && candidate.slice == wanted.slice;
}

/* NULL unless the scales are folded into this vector or matrix. */
static const float *row_divisors(const scaled_input *scaled, module target, arena *memory) {
    const awq_input *input = &scaled->input;
    if (!scaled->scales || input->home != SCALES_IN_PRODUCER ||
        (!is_module(input->producer, target) && target.weight != input->producer.bias))
        return NULL;
    float *divisors = arena_alloc(memory, input->first_row + input->channels / input->copies, sizeof *divisors);
    for (size_t row = 0; row < input->first_row; row++)
        divisors[row] = 1;
    for (size_t channel = 0; channel < input->channels; channel++)
        divisors[input->first_row + awq_row_of_channel(input, channel)] = scaled->scales[channel];
    return divisors;
}

static bool is_read_by(const awq_input *input, module matrix) {
    for (uint32_t i = 0; i < input->reader_count; i++)
        if (is_module(awq_reader(input, i), matrix)) return true;
    return false;
}

typedef struct {
    scaled_input *items;
    size_t count;
} input_list;

/* Writes a plain tensor, or one slice of a matrix. */
static bool pack_piece(const awq_job *job, size_t index, uint32_t slice, input_list inputs, error_sums *errors,
                       qerror *err) {
    const qtensor *tensor = &job->stock->tensors[index];
    const module target = {tensor, NULL, slice};
    arena memory = {0};
    clip_metric clipping = {0};
    adjustment change = {0};
    for (const scaled_input *scaled = inputs.items; scaled < inputs.items + inputs.count; scaled++) {
        const float *divisors = row_divisors(scaled, target, &memory);
        if (divisors) change.row_divisors = divisors;
        if (divisors && !scaled->input.producer.weight->is_matrix && tensor == scaled->input.producer.weight)
            change.implies_one = job->stock->network.shape.norm_adds_one;
        if (!is_read_by(&scaled->input, target)) continue;
        change.column_factors = scaled->scales;
        if (!job->stock->items[index].scheme.awq) continue;
        clipping = clip_metric_make(job->math, scaled->stats, scaled->scales, tensor->layout.encoding.group);
        change.clipping = &clipping;
    }
    bool ok = stream_slice(&job->to, job->stock, index, slice, &change, errors, err);
    clip_metric_free(&clipping);
    arena_free(&memory);
    return ok;
}

static bool pack_items(const awq_job *job, size_t first, size_t end, input_list inputs, qerror *err) {
    for (size_t index = first; index < end; index++) {
        qtensor *tensor = &job->stock->tensors[index];
        error_sums errors = {0};
        for (uint32_t slice = 0; slice < tensor->slices; slice++)
            if (!pack_piece(job, index, slice, inputs, &errors, err)) return false;
        tensor->sqnr_db = sqnr_in_db(errors);
    }
    return true;
}

bool awq_pack_layer(const awq_job *job, uint32_t layer, input_stats *stats, qerror *err) {
    const inventory *stock = job->stock;
    const size_t *starts = stock->layer_starts;
    arena memory = {0};
    input_list inputs = {.count = awq_input_count(stock, layer)};
    inputs.items = arena_alloc(&memory, inputs.count, sizeof *inputs.items);
    bool ok = true;
    for (uint32_t i = 0; ok && i < inputs.count; i++)
        ok = scale_input(job, awq_layer_input(stock, layer, i), &stats[i], &memory, &inputs.items[i], err);
    if (layer < stock->network.shape.layers)
        ok = ok && pack_items(job, starts[layer], starts[layer + 1], inputs, err);
    else /* the embedding may be the head */
        ok = ok && pack_items(job, 0, starts[0], inputs, err) &&
             pack_items(job, starts[layer], stock->network_count, inputs, err);
    arena_free(&memory);
    return ok;
}

bool awq_pack_slice(const awq_job *job, size_t index, uint32_t slice, input_stats *stats, error_sums *errors,
                    qerror *err) {
    arena memory = {0};
    scaled_input scaled;
    bool ok = scale_input(job, awq_lone_input(job->stock, index, slice), stats, &memory, &scaled, err) &&
              pack_piece(job, index, slice, (input_list){&scaled, 1}, errors, err);
    arena_free(&memory);
    return ok;
}
