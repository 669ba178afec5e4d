#include "quantize/self_sample.h"

#include "quantize/plan.h"
#include "quantize/stream.h"
#include "runtime/sampler.h"

#include <stdlib.h>
#include <sys/mman.h>

#define DRAFT_SCHEME "int8wo"

enum { MAX_AT_ONCE = 16 }; /* enough to be bound by arithmetic, and not by reading the draft */

static uint32_t sequences_at_once(sample_order order) {
    return (uint32_t)MIN_OF(MIN_OF(MAX_AT_ONCE, order.length), DIV_UP(order.count, order.length));
}

static uint32_t cache_count(const decoder_shape *shape, sample_order order) {
    return shape->layers * sequences_at_once(order);
}

static uint64_t cache_bytes(const decoder_shape *shape, sample_order order) {
    return cpu_cache_bytes(shape, cache_count(shape, order), order.length, CACHE_F16);
}

uint64_t self_sampler_disk_bytes(const inventory *stock, sample_order order) {
    uint64_t weights = 0;
    for (size_t i = 0; i < stock->network_count; i++)
        weights += stock->tensors[i].shape.elements;
    return weights + weights / 16 + cache_bytes(&stock->network.shape, order);
}

bool self_sampler_open(self_sampler *self, const checkpoint *source, sample_order order, const output_file *file,
                       uint64_t offset, qerror *err) {
    *self = (self_sampler){.order = order};
    if (order.words) tokenizer_list_gaps(order.words, order.choices, &self->gaps);
    if (self->gaps.count == order.choices)
        return fail(err, "%s: the tokenizer has no token for any of the model's ids", source->folder);
    inventory *draft = &self->draft;
    const decoder_shape *shape = &draft->network.shape;
    scheme narrow;
    if (!scheme_parse(DRAFT_SCHEME, &narrow, err) || !inventory_take(draft, source, err)) return false;
    draft->ignores_codes = true;
    if (!plan_schemes(draft, &(rule_set){0}, &narrow, err)) return false;
    for (size_t i = 0; i < draft->network_count; offset += draft->tensors[i++].bytes)
        draft->tensors[i].offset = offset;
    self->mapped_bytes = offset + cache_bytes(shape, order);
    self->mapping = output_map(file, self->mapped_bytes, err);
    if (!self->mapping) return false;
    for (size_t i = 0; i < draft->network_count; i++)
        if (!stream_item(&(destination){.memory = self->mapping}, draft, i, err)) return false;
    self->model = (model){qfile_over_memory(source->folder, self->mapping), .network = draft->network};
    const forward_options options = {cpu_backend_open, order.length, CACHE_F16, .cache_memory = self->mapping + offset,
                                     .allows_coarse = true};
    return forward_open(&self->pass, &self->model, &options, cache_count(shape, order), err);
}

void self_sampler_close(self_sampler *self) {
    forward_close(&self->pass);
    qfile_close(self->model.file);
    if (self->mapping) munmap(self->mapping, self->mapped_bytes);
    inventory_free(&self->draft);
    token_list_free(&self->gaps);
}

typedef struct {
    uint32_t count;
    sampler samplers[MAX_AT_ONCE];
    int32_t latest[MAX_AT_ONCE];
    float *logits;
} sequence_round;

static int32_t draw_blindly(const self_sampler *self, random_state *random) {
    int32_t id = (int32_t)random_below(random, self->order.choices - (uint32_t)self->gaps.count);
    for (size_t i = 0; i < self->gaps.count && self->gaps.ids[i] <= id; i++)
        id++;
    return id;
}

/* From the BOS alone every sequence would start alike, so its first word is drawn blindly. */
static void choose_tokens(const self_sampler *self, sequence_round *round, uint32_t position) {
    const sample_order *order = &self->order;
    uint32_t first_word = order->bos >= 0;
#pragma omp parallel for
    for (size_t i = 0; i < round->count; i++) {
        sampler *own = &round->samplers[i];
        float *logits = round->logits + i * self->model.network.shape.vocabulary;
        round->latest[i] = position < first_word    ? order->bos
                           : position == first_word ? draw_blindly(self, &own->random)
                                                    : sampler_pick(own, logits, NULL, 0);
    }
}

static bool write_round(self_sampler *self, sequence_round *round, size_t first, size_t end, progress *bar,
                        qerror *err) {
    const sample_order *order = &self->order;
    uint32_t length = (uint32_t)MIN_OF(order->length, end - first);
    for (uint32_t position = 0; position < length; position++) {
        if (position) {
            forward_begin(&self->pass,
                          (token_batch){round->latest, 1, position - 1, round->count, .is_decoding = true});
            forward_model(&self->pass, round->count, round->count, round->logits);
            if (!forward_finish(&self->pass, round->logits, round->count, err)) return false;
        }
        choose_tokens(self, round, position);
        for (size_t i = 0, at = first + position; at < end; i++, at += order->length) {
            order->ids[at] = round->latest[i];
            progress_advance(bar, 1);
        }
    }
    return true;
}

bool self_sampler_write(self_sampler *self, uint64_t *done, progress *bar, qerror *err) {
    const sample_order *order = &self->order;
    size_t first = *done, end = MIN_OF(first + (size_t)sequences_at_once(*order) * order->length, order->count);
    sequence_round round = {.count = (uint32_t)DIV_UP(end - first, order->length)};
    round.logits = must_resize(NULL, (size_t)round.count * self->model.network.shape.vocabulary, sizeof(float));
    for (size_t i = 0; i < round.count; i++) {
        round.samplers[i] = sampler_make(&PLAIN_SAMPLING, order->choices, first / order->length + i);
        round.samplers[i].gaps = &self->gaps;
    }
    bool ok = write_round(self, &round, first, end, bar, err);
    for (size_t i = 0; i < round.count; i++)
        sampler_free(&round.samplers[i]);
    free(round.logits);
    *done = end;
    return ok;
}
