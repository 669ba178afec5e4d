#include "quantize/evaluate.h"

#include "format/writer.h"
#include "quantize/layered.h"

#include <sys/mman.h>

enum {
    ROUND_CHUNKS = 8, /* go through the layers together: enough that loading each layer again costs little */
    LOGIT_ROWS = 64,
};

typedef struct {
    layered_model model;
    float *logits;
} contender;

typedef struct {
    const text_chunks *text;
    contender packed, source;
    score_sheet sheet;
    progress *bar;
} evaluation;

static token_runs round_from(const text_chunks *text, size_t chunk) {
    return (token_runs){text->tokens.ids + chunk * text->length,
                        MIN_OF(ROUND_CHUNKS, text->count - chunk) * text->length, text->length};
}

static size_t logit_bytes(const inventory *stock) {
    return sizeof(float[LOGIT_ROWS]) * stock->network.shape.vocabulary;
}

uint64_t evaluation_memory_bytes(const inventory *stock, const text_chunks *text) {
    const inventory_item *head = &stock->items[inventory_index(stock, stock->network.head.linear.parts[0].weight)];
    return layered_memory_bytes(stock, 2 * round_from(text, 0).count) + head->source->bytes + 4 * logit_bytes(stock);
}

static bool score_round(evaluation *job, token_runs runs, qerror *err) {
    uint32_t first = first_scored_position(job->text), end = first + scored_positions(job->text);
    for (size_t chunk = 0; chunk < runs.count; chunk += runs.length) {
        for (uint32_t position = first; position < end; position += LOGIT_ROWS) {
            uint32_t rows = MIN_OF(LOGIT_ROWS, end - position);
            if (!layered_logits(&job->packed.model, chunk + position, rows, job->packed.logits, err) ||
                !layered_logits(&job->source.model, chunk + position, rows, job->source.logits, err))
                return false;
            score_logits(&job->sheet, job->packed.logits, job->source.logits, runs.ids + chunk + position + 1, rows);
        }
        progress_advance(job->bar, runs.length);
    }
    return true;
}

static bool run_round(evaluation *job, token_runs runs, qerror *err) {
    layered_model *packed = &job->packed.model, *source = &job->source.model;
    bool ok = layered_embed(packed, runs, err) && layered_embed(source, runs, err);
    for (uint32_t layer = 0; ok && layer < packed->model.network.shape.layers; layer++)
        ok = layered_run(packed, layer, runs, NULL, err) && layered_run(source, layer, runs, job->bar, err);
    return ok && layered_load_head(source, err) && score_round(job, runs, err);
}

static bool alloc_logits(contender *side, const inventory *stock, qerror *err) {
    side->logits = pages_alloc(logit_bytes(stock), "logits", err);
    return side->logits != NULL;
}

static void contender_free(contender *side) {
    layered_close(&side->model);
    pages_free(side->logits);
}

bool evaluate_packed(const checkpoint *source, const inventory *stock, const output_file *written,
                     const text_chunks *text, bool show_progress, quality *result, qerror *err) {
    const decoder_shape *shape = &stock->network.shape;
    uint64_t data_bytes = tensors_end(stock->tensors, stock->count);
    uint8_t *mapping = output_map(written, data_bytes, err);
    if (!mapping) return false;

    progress bar = progress_start_tokens("evaluating", text->tokens.count, shape->layers + 1);
    evaluation job = {text, .sheet = {host_math_choose(err), .vocabulary = shape->vocabulary},
                      .bar = show_progress ? &bar : NULL};
    token_runs largest = round_from(text, 0);
    bool ok = job.sheet.math &&
              layered_open_packed(&job.packed.model, &stock->network, mapping, written->path, largest, err) &&
              layered_open_source(&job.source.model, source, largest, err) && alloc_logits(&job.packed, stock, err) &&
              alloc_logits(&job.source, stock, err);
    for (size_t chunk = 0; ok && chunk < text->count; chunk += ROUND_CHUNKS)
        ok = run_round(&job, round_from(text, chunk), err);
    progress_end(&bar);
    if (ok) *result = score_result(&job.sheet, text);
    contender_free(&job.packed);
    contender_free(&job.source);
    munmap(mapping, data_bytes);
    return ok;
}
