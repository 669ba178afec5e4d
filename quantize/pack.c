#include "quantize/pack.h"

#include "quantize/metadata.h"
#include "quantize/plan.h"
#include "quantize/stream.h"

#include <string.h>

bool pack_plan(packer *job, const char *location, const rule_set *rules, const scheme *fallback, qerror *err) {
    *job = (packer){0};
    return checkpoint_open(&job->source, location, err) && inventory_take(&job->stock, &job->source, err) &&
           plan_schemes(&job->stock, rules, fallback, err) &&
           qwriter_add_json(&job->writer, SECTION_MAP, plan_to_map(&job->stock), err) &&
           metadata_add(&job->writer, &job->source, &job->stock, &job->limitation, err);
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

static bool stream_all(packer *job, bool show_progress, qerror *err) {
    const inventory *stock = &job->stock;
    uint64_t source_bytes = 0;
    for (size_t i = 0; i < stock->count; i++)
        source_bytes += stock->items[i].source->bytes;
    progress bar = progress_start("packing", source_bytes);
    bool ok = true;
    for (size_t i = 0; ok && i < stock->count; i++)
        ok = stream_tensor(&job->writer, stock->items[i].source, stock->items[i].scheme.method, &stock->tensors[i],
                           show_progress ? &bar : NULL, err);
    progress_end(&bar);
    return ok;
}

bool pack_write(packer *job, const char *path, bool show_progress, qerror *err) {
    return check_replaceable(path, err) &&
           qwriter_open(&job->writer, path, place_tensors(job->stock.tensors, job->stock.count), err) &&
           check_tied_copy(job, err) && stream_all(job, show_progress, err) &&
           qwriter_commit(&job->writer, job->stock.tensors, job->stock.count, &job->file_bytes, err);
}

void pack_free(packer *job) {
    qwriter_free(&job->writer);
    inventory_free(&job->stock);
    checkpoint_close(&job->source);
    buffer_free(&job->limitation);
}
