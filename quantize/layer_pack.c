#include "quantize/layer_pack.h"

#include "quantize/awq_scales.h"

typedef struct {
    shared_input input;
    const input_stats *stats;
    float *scales;       /* NULL if they are unused */
    feedback factors[2]; /* for readers that are not rotated, and those that are; each is made when first needed */
    uint32_t readers_left;
} scaled_input;

static bool scale_input(const layer_packer *job, shared_input input, input_stats *stats, arena *memory,
                        scaled_input *out, qerror *err) {
    *out = (scaled_input){.input = input, .stats = stats, .readers_left = input.reader_count};
    if (!input.uses_awq && !input.uses_gptq) return true;
    uint32_t dead = input_stats_revive(stats);
    input_gaps *gaps = &job->gaps[inventory_index(job->stock, input.direct[0].weight)];
    if (dead == input.channels)
        gaps->unreached_slices++;
    else
        gaps->dead_channels += dead;
    if (input.home == SCALES_UNUSED) return true;
    out->scales = arena_alloc(memory, input.channels, sizeof *out->scales);
    return awq_search_scales(job->stock, &input, stats, out->scales, err);
}

static bool is_module(decoder_module candidate, decoder_module wanted) {
    return candidate.weight == wanted.weight && candidate.slice == wanted.slice;
}

/* NULL unless the scales are folded into this vector or matrix. */
static const float *row_divisors(const scaled_input *scaled, decoder_module target, arena *memory) {
    const shared_input *input = &scaled->input;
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

static bool is_read_by(const shared_input *input, decoder_module matrix) {
    for (uint32_t i = 0; i < input->reader_count; i++)
        if (is_module(input_reader(input, i), matrix)) return true;
    return false;
}

typedef struct {
    scaled_input *items;
    size_t count;
} input_list;

static void free_factors(scaled_input *scaled) {
    for (size_t i = 0; i < COUNT_OF(scaled->factors); i++)
        feedback_free(&scaled->factors[i]);
}

/* A matrix whose input is not known is rounded without feedback. */
static bool find_feedback(const layer_packer *job, scaled_input *scaled, const qtensor *tensor, adjustment *change,
                          qerror *err) {
    if (!scaled->stats->whole.values) return true;
    bool rotated = tensor->layout.encoding.rotated;
    feedback *factor = &scaled->factors[rotated];
    change->feedback = factor;
    return factor->shares || feedback_make(factor, job->math, &scaled->stats->whole, scaled->scales, rotated, err) ||
           fail_in(err, "tensor %s", tensor->name);
}

/* Writes a plain tensor, or one slice of a matrix. */
static bool pack_piece(const layer_packer *job, size_t index, uint32_t slice, input_list inputs, error_sums *errors,
                       qerror *err) {
    const qtensor *tensor = &job->stock->tensors[index];
    const decoder_module target = {tensor, NULL, slice};
    arena memory = {0};
    clip_metric clipping = {0};
    adjustment change = {0};
    scaled_input *own = NULL;
    for (scaled_input *scaled = inputs.items; scaled < inputs.items + inputs.count; scaled++) {
        const float *divisors = row_divisors(scaled, target, &memory);
        if (divisors) change.row_divisors = divisors;
        if (divisors && !scaled->input.producer.weight->is_matrix && tensor == scaled->input.producer.weight)
            change.implies_one = job->stock->network.shape.norm_adds_one;
        if (is_read_by(&scaled->input, target)) own = scaled;
    }
    scheme chosen = job->stock->items[index].scheme;
    if (own) change.column_factors = own->scales;
    if (own && chosen.awq) {
        clipping = clip_metric_make(job->math, own->stats, own->scales, tensor->layout.encoding.group);
        change.clipping = &clipping;
    }
    bool ok = (!own || !chosen.gptq || find_feedback(job, own, tensor, &change, err)) &&
              stream_slice(&job->to, job->stock, index, slice, &change, errors, err);
    if (own && !--own->readers_left) free_factors(own);
    clip_metric_free(&clipping);
    arena_free(&memory);
    return ok;
}

static bool pack_items(const layer_packer *job, size_t first, size_t end, input_list inputs, qerror *err) {
    for (size_t index = first; index < end; index++) {
        qtensor *tensor = &job->stock->tensors[index];
        error_sums errors = {0};
        for (uint32_t slice = 0; slice < tensor->slices; slice++)
            if (!pack_piece(job, index, slice, inputs, &errors, err)) return false;
        tensor->sqnr_db = sqnr_in_db(errors);
    }
    return true;
}

bool pack_layer(const layer_packer *job, uint32_t layer, input_stats *stats, qerror *err) {
    const inventory *stock = job->stock;
    const size_t *starts = stock->layer_starts;
    arena memory = {0};
    input_list inputs = {.count = layer_input_count(stock, layer)};
    inputs.items = arena_alloc(&memory, inputs.count, sizeof *inputs.items);
    bool ok = true;
    for (uint32_t i = 0; ok && i < inputs.count; i++)
        ok = scale_input(job, layer_input(stock, layer, i), &stats[i], &memory, &inputs.items[i], err);
    if (layer < stock->network.shape.layers)
        ok = ok && pack_items(job, starts[layer], starts[layer + 1], inputs, err);
    else /* the embedding may be the head */
        ok = ok && pack_items(job, 0, starts[0], inputs, err) &&
             pack_items(job, starts[layer], stock->network_count, inputs, err);
    for (size_t i = 0; i < inputs.count; i++)
        free_factors(&inputs.items[i]);
    arena_free(&memory);
    return ok;
}

bool pack_lone_slice(const layer_packer *job, size_t index, uint32_t slice, input_stats *stats, error_sums *errors,
                     qerror *err) {
    arena memory = {0};
    scaled_input scaled;
    bool ok = scale_input(job, lone_input(job->stock, index, slice), stats, &memory, &scaled, err) &&
              pack_piece(job, index, slice, (input_list){&scaled, 1}, errors, err);
    arena_free(&memory);
    return ok;
}
