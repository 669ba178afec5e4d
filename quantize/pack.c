#include "quantize/pack.h"

#include "common/headroom.h"
#include "quantize/calibrated.h"
#include "quantize/evaluate.h"
#include "quantize/plan.h"
#include "quantize/shared_input.h"
#include "quantize/size_budget.h"
#include "quantize/sqnr_search.h"
#include "quantize/stream.h"
#include "quantize/tokenizer_files.h"
#include "quantize/widths.h"
#include "runtime/forward.h"

#include <string.h>

bool pack_chooses_widths(const packer *job) {
    return job->data_budget && plan_is_open(&job->stock);
}

cJSON *pack_calibration(packer *job, uint64_t tokens) {
    if (job->calibration) return job->calibration;
    job->calibration = must(cJSON_CreateObject());
    cJSON_AddItemToObject(job->calibration, "tokens", tokens ? cJSON_CreateNumber((double)tokens) : cJSON_CreateNull());
    return job->calibration;
}

static bool choose_schemes(packer *job, const pack_request *request, qerror *err) {
    inventory *stock = &job->stock;
    const scheme *fallback = request->fallback_is_default && job->source.quantized_by ? NULL : request->fallback;
    scheme open = request->goal.kind == GOAL_SQNR ? sqnr_first_scheme() : widths_first_scheme();
    if (!stock->is_runnable && !request->has_activations) open.gptq = open.encoding.rotated = false;
    return plan_schemes(stock, request->rules, request->goal.kind == NO_GOAL ? fallback : &open, err) &&
           (!request->rotates || plan_rotate_all(stock, err));
}

bool pack_plan(packer *job, const char *location, const pack_request *request, qerror *err) {
    *job = (packer){.goal = request->goal};
    inventory *stock = &job->stock;
    if (!checkpoint_open(&job->source, location, err) || !inventory_take(stock, &job->source, err) ||
        !choose_schemes(job, request, err) ||
        !metadata_add(&job->writer, &job->source, stock, &job->tools, &job->limitation, err))
        return false;
    if (job->goal.kind == GOAL_SQNR && plan_uses_awq(stock))
        return fail(
            err, "--min-sqnr: AWQ rescales other layers, which would change their errors; give its rules gptq instead");
    return awq_plan_storage(stock, err) &&
           (job->goal.kind == NO_GOAL || job->goal.kind == GOAL_SQNR ||
            (size_budget_find(job, err) && widths_choose(stock, NULL, job->data_budget, err)));
}

bool pack_estimate(packer *job, qerror *err) {
    return (job->goal.kind != GOAL_SQNR || sqnr_guess_schemes(&job->stock, job->goal.value, err)) &&
           size_budget_estimate(job, &job->file_bytes, err);
}

/* A slip on the command line must not cost a checkpoint or a rules file. */
static bool check_replaceable(const packer *job, const char *path, const pack_options *options, qerror *err) {
    const char *const outputs[] = {path, options->save_activations};
    const char *const texts[] = {options->calibration_text, options->evaluation_text, options->activations,
                                 options->map};
    for (size_t out = 0; out < COUNT_OF(outputs); out++) {
        for (size_t i = 0; i < job->source.shard_count; i++)
            if (!output_check_spares(outputs[out], job->source.shards[i].path, err)) return false;
        for (size_t i = 0; i < COUNT_OF(texts); i++)
            if (!output_check_spares(outputs[out], texts[i], err)) return false;
    }
    return output_check_kind(path, QM_MAGIC, sizeof QM_MAGIC, "a .qm file", err);
}

static bool check_tied_copy(const packer *job, qerror *err) {
    const source_tensor *copy = job->stock.tied_copy, *embedding = job->stock.items[0].source;
    bool equal = true;
    if (copy && !stream_compare(embedding, copy, &equal, err)) return false;
    return equal || fail(err, "%s: config.json ties %s to %s, but they differ; set \"tie_word_embeddings\" to false",
                         job->source.folder, copy->name, embedding->name);
}

static bool write_without_calibration(packer *job, const char *path, bool show_progress, qerror *err) {
    inventory *stock = &job->stock;
    if (!qwriter_open(&job->writer, path, tensors_end(stock->tensors, stock->count), err)) return false;
    progress bar = progress_start("packing", inventory_source_bytes(stock, 0, stock->count));
    const destination to = {.writer = &job->writer, .bar = show_progress ? &bar : NULL};
    bool ok = true;
    for (size_t i = 0; ok && i < stock->count; i++)
        ok = stream_item(&to, stock, i, err);
    progress_end(&bar);
    return ok;
}

static bool check_reads_text(const packer *job, const char *option, const char *way_out, qerror *err) {
    if (!job->stock.is_runnable)
        return fail(err, "%s: qpack cannot run the architecture \"%s\"; %s", option,
                    checkpoint_architecture(&job->source), way_out);
    return job->tools.tokenizer ||
           fail(err, "%s: %s has no " TOKENIZER_FILES "; %s", option, job->source.folder, way_out);
}

/* Whatever can be wrong with it should show before the long part. */
static bool read_evaluation_text(const packer *job, const pack_options *options, text_chunks *text, qerror *err) {
    const decoder_shape *shape = &job->stock.network.shape;
    const char *path = options->evaluation_text;
    return check_reads_text(job, "--eval", "leave it out", err) &&
           text_chunks_read(text, job->tools.tokenizer, path, false, MIN_OF(DEFAULT_CHUNK_TOKENS, shape->context),
                            options->evaluation_chunks, err) &&
           (forward_check_tokens(shape, text->tokens.ids, text->tokens.count, err) || fail_in(err, "%s", path)) &&
           headroom_check(evaluation_memory_bytes(&job->stock, text), "--eval", "free some, or leave it out", err);
}

static bool evaluate(packer *job, const pack_options *options, const text_chunks *text, qerror *err) {
    quality measured;
    if (!evaluate_packed(&job->source, &job->stock, &job->writer.output, text, options->show_progress, &measured, err))
        return false;
    const char *name = basename(options->evaluation_text);
    job->evaluation = quality_to_json(&measured);
    if (text_valid_utf8(name, strlen(name)) == strlen(name)) cJSON_AddStringToObject(job->evaluation, "text", name);
    return true;
}

static bool add_if_any(qwriter *writer, const char *name, const cJSON *section, qerror *err) {
    return !section || qwriter_add_json(writer, name, must(cJSON_Duplicate(section, true)), err);
}

static bool write_tensors(packer *job, const char *path, const pack_options *options, bool calibrates, qerror *err) {
    inventory *stock = &job->stock;
    if (job->goal.kind == GOAL_SQNR && !sqnr_choose_schemes(job, options, err)) return false;
    place_tensors(stock->tensors, stock->count);
    return calibrates ? calibrated_write(job, path, options, err)
                      : write_without_calibration(job, path, options->show_progress, err);
}

bool pack_write(packer *job, const char *path, const pack_options *options, qerror *err) {
    bool surveys = pack_chooses_widths(job) && job->stock.is_runnable && !options->activations;
    bool calibrates = plan_is_calibrated(&job->stock) || options->save_activations || surveys;
    bool reads_text = options->calibration_text && (calibrates || job->goal.kind != NO_GOAL);
    text_chunks text = {0};
    job->writer.max_bytes = job->goal.kind == GOAL_SIZE ? (uint64_t)job->goal.value : 0;
    bool ok = check_replaceable(job, path, options, err) &&
              (!reads_text || check_reads_text(job, "--calib", "give --activations instead", err)) &&
              (!options->evaluation_text || read_evaluation_text(job, options, &text, err)) &&
              check_tied_copy(job, err) && write_tensors(job, path, options, calibrates, err) &&
              (!options->evaluation_text || evaluate(job, options, &text, err)) &&
              qwriter_add_json(&job->writer, SECTION_MAP, plan_to_map(&job->stock), err) &&
              add_if_any(&job->writer, SECTION_CALIBRATION, job->calibration, err) &&
              add_if_any(&job->writer, SECTION_EVALUATION, job->evaluation, err) &&
              checkpoint_check_unchanged(&job->source, err) &&
              qwriter_commit(&job->writer, job->stock.tensors, job->stock.count, &job->file_bytes, err);
    token_list_free(&text.tokens);
    return ok;
}

void pack_free(packer *job) {
    qwriter_free(&job->writer);
    inventory_free(&job->stock);
    checkpoint_close(&job->source);
    text_tools_free(&job->tools);
    buffer_free(&job->limitation);
    cJSON_Delete(job->calibration);
    cJSON_Delete(job->evaluation);
}
