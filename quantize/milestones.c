#include "quantize/milestones.h"

#include "quantize/plan.h"
#include "quantize/widths.h"

#include <stdlib.h>

/* The sections so far name the release and the config. */
static uint64_t fingerprint(const packer *job, buffer *facts) {
    json_append_and_delete(facts, plan_to_map(&job->stock));
    for (size_t i = 0; i < job->stock.count; i++)
        buffer_append(facts, &job->stock.items[i].scheme.is_open, sizeof(bool));
    buffer_append(facts, &job->data_budget, sizeof job->data_budget);
    buffer_append(facts, job->writer.directory.data, job->writer.directory.size);
    for (size_t i = 0; i < job->source.shard_count; i++)
        input_append_stamp(&job->source.shards[i], facts);
    return qm_checksum(facts->data, facts->size);
}

/* The journal needs the chunk table to stay where it is, so it gets room for the most that there can be. */
static void reserve_chunks(packer *job, uint64_t end) {
    size_t staged_pieces = 2 * (LAYER_STAGES + job->stock.network.shape.experts) * (size_t)layers_and_head(&job->stock);
    size_t most = staged_pieces + end / QM_MAX_CHUNK_BYTES;
    for (size_t i = 0; i < job->stock.count; i++)
        most += stream_chunk_count(&job->stock.tensors[i]);
    job->writer.chunks = must_alloc(most, sizeof *job->writer.chunks);
    job->writer.chunk_capacity = most;
}

void milestones_init(milestones *self, packer *job, buffer *facts, uint64_t staged_bytes) {
    size_t items = job->stock.count;
    uint64_t start =
        MAX_OF(tensors_end(job->stock.tensors, items), sizeof(qm_header) + job->data_budget) + staged_bytes;
    *self =
        (milestones){job, .gaps = must_alloc(items, sizeof *self->gaps),
                     .sqnr_db = must_alloc(items, sizeof *self->sqnr_db), .bits = must_alloc(items, sizeof *self->bits),
                     .log = {&job->writer.output, start, .fingerprint = fingerprint(job, facts)}};
    reserve_chunks(job, start);
    journal_track(&self->log, &self->done, sizeof self->done);
    journal_track(&self->log, self->gaps, items * sizeof *self->gaps);
    journal_track(&self->log, self->sqnr_db, items * sizeof *self->sqnr_db);
    journal_track(&self->log, self->bits, items * sizeof *self->bits);
    journal_track(&self->log, job->writer.chunks, job->writer.chunk_capacity * sizeof *job->writer.chunks);
}

void milestones_free(milestones *self) {
    free(self->gaps);
    free(self->sqnr_db);
    free(self->bits);
}

static bool restore_widths(milestones *self) {
    inventory *stock = &self->job->stock;
    qerror impossible;
    for (size_t i = 0; i < stock->count; i++)
        if (stock->items[i].scheme.is_open && !widths_set(stock, i, self->bits[i], &impossible)) return false;
    place_tensors(stock->tensors, stock->count);
    return true;
}

static bool restore(milestones *self) {
    qwriter *writer = &self->job->writer;
    inventory *stock = &self->job->stock;
    if (!journal_restore(&self->log) || self->done.chunks > writer->chunk_capacity || !restore_widths(self))
        return false;
    writer->chunk_count = self->done.chunks;
    if (!qwriter_holds_its_chunks(writer, stock->tensors, stock->count)) return false;
    for (size_t i = 0; i < stock->count; i++)
        stock->tensors[i].sqnr_db = self->sqnr_db[i];
    return true;
}

static bool start_anew(milestones *self, qerror *err) {
    self->done = (work_done){.items = self->job->stock.network_count};
    self->log.serial = self->job->writer.chunk_count = 0;
    memset(self->gaps, 0, self->job->stock.count * sizeof *self->gaps);
    output_keep_if_stopped(self->log.file, false);
    return output_truncate(self->log.file, 0, err);
}

bool milestones_open(milestones *self, const char *path, qerror *err) {
    if (!output_reopen(&self->job->writer.output, path, err)) return false;
    self->resumed = restore(self);
    return self->resumed || start_anew(self, err);
}

bool milestones_save(milestones *self, bool with_last_part, qerror *err) {
    const inventory *stock = &self->job->stock;
    self->done.chunks = self->job->writer.chunk_count;
    for (size_t i = 0; i < stock->count; i++) {
        self->sqnr_db[i] = stock->tensors[i].sqnr_db;
        self->bits[i] = (uint8_t)stock->tensors[i].layout.encoding.bits;
    }
    if (!journal_save(&self->log, self->log.part_count - !with_last_part, err)) return false;
    output_keep_if_stopped(self->log.file, true);
    return true;
}
