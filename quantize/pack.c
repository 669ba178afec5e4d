#include "quantize/pack.h"

#include "common/headroom.h"
#include "quantize/awq_plan.h"
#include "quantize/calibrated.h"
#include "quantize/evaluate.h"
#include "quantize/plan.h"
#include "quantize/stream.h"
#include "quantize/tokenizer_files.h"
#include "runtime/forward.h"

#include <string.h>

bool pack_plan(packer *job, const char *location, const rule_set *rules, const scheme *fallback, qerror *err) {
    *job = (packer){0};
    return checkpoint_open(&job->source, location, err) && inventory_take(&job->stock, &job->source, err) &&
           plan_schemes(&job->stock, rules, fallback, err) && awq_plan_storage(&job->stock, err) &&
           qwriter_add_json(&job->writer, SECTION_MAP, plan_to_map(&job->stock), err) &&
           metadata_add(&job->writer, &job->source, &job->stock, &job->tools, &job->limitation, err);
}

bool pack_estimate(packer *job, qerror *err) {
    place_tensors(job->stock.tensors, job->stock.count);
    size_t chunks = 0;
    for (size_t i = 0; i < job->stock.count; i++)
        chunks += stream_chunk_count(&job->stock.tensors[i]);
    return qwriter_estimate(&job->writer, job->stock.tensors, job->stock.count, chunks, &job->file_bytes, err);
}

/* A slip on the command line must not cost a checkpoint or a rules file. */
static bool check_replaceable(const char *path, qerror *err) {
    input_file old = {0};
    char magic[sizeof QM_MAGIC] = "";
    qerror absent;
    bool is_other = input_open(&old, path, &absent) && old.size &&
                    (!input_read(&old, 0, magic, sizeof magic, &absent) || memcmp(magic, QM_MAGIC, sizeof magic) != 0);
    input_close(&old);
    return !is_other || fail(err, "%s exists and is not a .qm file; choose another name, or remove it first", path);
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

bool pack_write(packer *job, const char *path, const pack_options *options, qerror *err) {
    bool calibrates = awq_is_used(&job->stock) || options->save_activations;
    text_chunks text = {0};
    place_tensors(job->stock.tensors, job->stock.count);
    bool ok = check_replaceable(path, err) &&
              (!calibrates || !options->calibration_text ||
               check_reads_text(job, "--calib", "give --activations instead", err)) &&
              (!options->evaluation_text || read_evaluation_text(job, options, &text, err)) &&
              check_tied_copy(job, err) &&
              (calibrates ? calibrated_write(job, path, options, err)
                          : write_without_calibration(job, path, options->show_progress, err)) &&
              (!options->evaluation_text || evaluate(job, options, &text, err)) &&
              add_if_any(&job->writer, SECTION_CALIBRATION, job->calibration, err) &&
              add_if_any(&job->writer, SECTION_EVALUATION, job->evaluation, err) &&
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
