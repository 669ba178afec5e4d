/* Until it is committed, the output holds more than its tensors:
 *
 *   header | tensors | statistics staged for --save-activations | journal | the draft that samples text
 *
 * So a stopped pack leaves one file, under one lock, and the next pack to that path either resumes it or clears it. */
#include "quantize/calibrated.h"

#include "common/headroom.h"
#include "quantize/activations.h"
#include "quantize/awq.h"
#include "quantize/calibration_text.h"
#include "quantize/calibrator.h"
#include "quantize/journal.h"
#include "quantize/self_sample.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    TEXT_SEQUENCE_TOKENS = 512,
    SAVES_OUTSIDE_NETWORK = 128, /* tensors there form no layers, so the journal is saved after shares of their bytes */
};

typedef struct {
    uint64_t sampled_tokens, layers, items; /* that are done; the head counts as a layer */
    uint64_t staged_bytes, chunks;
} milestones;

typedef struct {
    packer *job;
    inventory *stock;
    const pack_options *options;
    awq_job awq;
    arena memory;

    activations_file given;
    output_file saved;
    token_list tokens;
    bool samples;
    uint32_t measured_layers; /* that the calibrator must run */
    calibrator calibrator;

    journal log;
    milestones done;
    double *sqnr_db; /* for the journal, of each item */
} calibrated_pack;

static uint32_t network_steps(const inventory *stock) {
    return stock->is_runnable ? stock->network.shape.layers + 1 : 0;
}

static bool wants_input(const calibrated_pack *self, uint32_t layer, stage_role role) {
    return role < awq_stage_count(self->stock, layer) &&
           (self->options->save_activations || awq_stage_input(self->stock, layer, role).uses_awq);
}

static uint32_t count_measured_layers(const calibrated_pack *self) {
    uint32_t count = 0;
    for (uint32_t layer = 0; layer < network_steps(self->stock); layer++)
        for (stage_role role = 0; role < LAYER_STAGES; role++)
            if (wants_input(self, layer, role)) count = layer + 1;
    return count;
}

static uint64_t data_end(const calibrated_pack *self) {
    return tensors_end(self->stock->tensors, self->stock->count);
}

static uint64_t staged_bytes(const calibrated_pack *self) {
    return self->options->save_activations ? activations_staged_bytes(self->stock) : 0;
}

static bool check_memory(const calibrated_pack *self, size_t tokens, qerror *err) {
    uint64_t bytes = layered_memory_bytes(self->stock, tokens);
    for (stage_role role = 0; role < LAYER_STAGES; role++) /* each has its statistics, and then a metric as large */
        bytes += 2 * covariance_bytes(decoder_stage_widths(&self->stock->network.shape, role).in);
    return headroom_check(bytes, "calibration", "free some, or lower --calib-tokens", err);
}

static bool open_calibrator(calibrated_pack *self, qerror *err) {
    packer *job = self->job;
    const pack_options *options = self->options;
    const decoder_shape *shape = &self->stock->network.shape;
    if (!self->stock->is_runnable)
        return fail(err,
                    "%s: qpack cannot run the architecture \"%s\" to calibrate it; give --activations, as "
                    "docs/calibration.md shows",
                    job->source.folder, checkpoint_architecture(&job->source));
    self->measured_layers = count_measured_layers(self);
    self->samples = !options->calibration_text && self->measured_layers;
    uint32_t length = MIN_OF(self->samples ? SAMPLED_SEQUENCE_TOKENS : TEXT_SEQUENCE_TOKENS, shape->context);
    if (options->calibration_text && !calibration_text_read(options->calibration_text, &job->tools,
                                                            options->calibration_tokens, length, &self->tokens, err))
        return false;
    if (self->samples) self->tokens.count = options->calibration_tokens;
    if (!check_memory(self, self->tokens.count, err)) return false;
    if (self->samples) self->tokens.ids = must_alloc(self->tokens.count, sizeof *self->tokens.ids);
    token_runs runs = {self->tokens.ids, self->tokens.count, length};
    return (forward_check_tokens(shape, runs.ids, runs.count, err) || fail_in(err, "%s", options->calibration_text)) &&
           calibrator_open(&self->calibrator, &job->source, self->awq.math, runs, err);
}

/* The sections so far name the release, the config and every tensor's scheme. */
static uint64_t fingerprint(const calibrated_pack *self) {
    const packer *job = self->job;
    buffer facts = {0};
    buffer_append(&facts, job->writer.directory.data, job->writer.directory.size);
    buffer_printf(&facts, "%s %d %d %zu", self->awq.math->name, self->samples, self->options->save_activations != NULL,
                  self->tokens.count);
    if (self->tokens.count) buffer_append(&facts, self->tokens.ids, self->tokens.count * sizeof *self->tokens.ids);
    for (size_t i = 0; i < job->source.shard_count; i++)
        input_append_stamp(&job->source.shards[i], &facts);
    if (self->options->activations) input_append_stamp(&self->given.file, &facts);
    uint64_t hash = qm_checksum(facts.data, facts.size);
    buffer_free(&facts);
    return hash;
}

/* The journal needs the chunk table to stay where it is. */
static void reserve_chunks(const calibrated_pack *self, qwriter *writer) {
    size_t most =
        2 * LAYER_STAGES * network_steps(self->stock) + (data_end(self) + staged_bytes(self)) / QM_MAX_CHUNK_BYTES;
    for (size_t i = 0; i < self->stock->count; i++)
        most += stream_chunk_count(&self->stock->tensors[i]);
    writer->chunks = must_alloc(most, sizeof *writer->chunks);
    writer->chunk_capacity = most;
}

/* The tokens' states come last, since they are not saved while there are none. */
static void plan_journal(calibrated_pack *self) {
    qwriter *writer = &self->job->writer;
    size_t items = self->stock->count, tokens = self->tokens.count;
    self->log = (journal){&writer->output, data_end(self) + staged_bytes(self), .fingerprint = fingerprint(self)};
    self->sqnr_db = arena_alloc(&self->memory, items, sizeof *self->sqnr_db);
    self->awq.gaps = arena_alloc(&self->memory, items, sizeof *self->awq.gaps);
    reserve_chunks(self, writer);
    journal_track(&self->log, &self->done, sizeof self->done);
    journal_track(&self->log, self->sqnr_db, items * sizeof *self->sqnr_db);
    journal_track(&self->log, self->awq.gaps, items * sizeof *self->awq.gaps);
    journal_track(&self->log, writer->chunks, writer->chunk_capacity * sizeof *writer->chunks);
    if (self->samples) journal_track(&self->log, self->tokens.ids, tokens * sizeof *self->tokens.ids);
    journal_track(&self->log, self->calibrator.source.hidden,
                  tokens * self->stock->network.shape.width * sizeof(float));
}

static bool save_milestones(calibrated_pack *self, qerror *err) {
    bool has_states = self->done.layers && self->done.layers < self->measured_layers;
    self->done.chunks = self->job->writer.chunk_count;
    for (size_t i = 0; i < self->stock->count; i++)
        self->sqnr_db[i] = self->stock->tensors[i].sqnr_db;
    if (!journal_save(&self->log, self->log.part_count - !has_states, err)) return false;
    output_keep_if_stopped(self->log.file, true);
    return true;
}

static bool restore_milestones(calibrated_pack *self) {
    qwriter *writer = &self->job->writer;
    if (!journal_restore(&self->log) || self->done.chunks > writer->chunk_capacity) return false;
    writer->chunk_count = self->done.chunks;
    if (!qwriter_holds_its_chunks(writer, self->stock->tensors, self->stock->count)) return false;
    for (size_t i = 0; i < self->stock->count; i++)
        self->stock->tensors[i].sqnr_db = self->sqnr_db[i];
    return true;
}

static bool start_anew(calibrated_pack *self, qerror *err) {
    self->done = (milestones){.items = self->stock->network_count};
    self->log.serial = self->job->writer.chunk_count = 0;
    memset(self->awq.gaps, 0, self->stock->count * sizeof *self->awq.gaps);
    output_keep_if_stopped(self->log.file, false);
    return output_truncate(self->log.file, 0, err);
}

static void announce_resumption(const calibrated_pack *self) {
    const milestones *done = &self->done;
    uint64_t layers = self->stock->network.shape.layers;
    if (!self->stock->is_runnable)
        fprintf(stderr, "resuming after %" PRIu64 " of %zu tensors\n", done->items, self->stock->count);
    else if (done->layers)
        fprintf(stderr, "resuming after %" PRIu64 " of %" PRIu64 " layers\n", MIN_OF(done->layers, layers), layers);
    else
        fprintf(stderr, "resuming after %" PRIu64 " of %zu sampled tokens\n", done->sampled_tokens, self->tokens.count);
}

static sample_order order_of_samples(const calibrated_pack *self) {
    const tokenizer *words = self->job->tools.tokenizer;
    uint32_t vocabulary = self->stock->network.shape.vocabulary;
    int32_t bos = words && (uint32_t)tokenizer_bos(words) < vocabulary ? tokenizer_bos(words) : -1;
    return (sample_order){self->tokens.ids, self->tokens.count, self->calibrator.runs.length,
                          words ? MIN_OF(tokenizer_size(words), vocabulary) : vocabulary, bos};
}

static bool open_outputs(calibrated_pack *self, const char *path, qerror *err) {
    output_file *output = &self->job->writer.output;
    const char *saved_path = self->options->save_activations;
    if (saved_path && !(activations_check_replaceable(saved_path, err) &&
                        output_open(&self->saved, saved_path, activations_file_bytes(self->stock), err)))
        return false;
    plan_journal(self);
    if (!output_reopen(output, path, err)) return false;
    bool resumes = restore_milestones(self);
    if (!resumes && !start_anew(self, err)) return false;
    uint64_t bytes = journal_end(&self->log) + self->job->writer.sections.size +
                     (self->samples ? self_sampler_disk_bytes(self->stock, order_of_samples(self)) : 0) +
                     (saved_path ? activations_file_bytes(self->stock) : 0);
    if (!output_reserve(output, bytes, err)) {
        if (resumes) output_suspend(output);
        return false;
    }
    if (resumes && self->options->show_progress) announce_resumption(self);
    return true;
}

static progress *shown(const calibrated_pack *self, progress *bar) {
    return self->options->show_progress ? bar : NULL;
}

static bool sample_text(calibrated_pack *self, qerror *err) {
    const sample_order order = order_of_samples(self);
    self_sampler writer = {0};
    bool ok = output_truncate(self->log.file, journal_end(&self->log), err) &&
              self_sampler_open(&writer, &self->job->source, order, self->log.file, journal_end(&self->log), err);
    progress bar = progress_start_tokens("sampling text", order.count - self->done.sampled_tokens, 1);
    while (ok && self->done.sampled_tokens < order.count)
        ok = self_sampler_write(&writer, &self->done.sampled_tokens, shown(self, &bar), err) &&
             save_milestones(self, err);
    progress_end(&bar);
    self_sampler_close(&writer);
    return ok && output_truncate(self->log.file, journal_end(&self->log), err);
}

static bool stage_bytes(calibrated_pack *self, const void *bytes, size_t size, qerror *err) {
    self->done.staged_bytes += size;
    return qwriter_put(&self->job->writer, data_end(self) + self->done.staged_bytes - size, bytes, size, err);
}

static bool get_stats(calibrated_pack *self, uint32_t layer, input_stats *stats, progress *bar, qerror *err) {
    if (layer < self->measured_layers && !calibrator_measure(&self->calibrator, layer, stats, bar, err)) return false;
    for (stage_role role = 0; role < LAYER_STAGES; role++, stats++) {
        if (!stats->channels) continue;
        awq_input input = awq_stage_input(self->stock, layer, role);
        if (self->options->activations && !activations_read(&self->given, self->stock, &input, 0, stats, err))
            return false;
        if (self->options->save_activations &&
            !(stage_bytes(self, stats->magnitudes, stats->channels * sizeof(float), err) &&
              stage_bytes(self, stats->covariances, covariance_bytes(stats->channels), err)))
            return false;
    }
    return true;
}

static bool pack_next_layer(calibrated_pack *self, progress *token_bar, qerror *err) {
    uint32_t layer = (uint32_t)self->done.layers++;
    input_stats stats[LAYER_STAGES] = {0};
    for (stage_role role = 0; role < LAYER_STAGES; role++)
        if (wants_input(self, layer, role))
            stats[role] = input_stats_make(awq_stage_input(self->stock, layer, role).channels);
    bool ok = get_stats(self, layer, stats, token_bar, err) && awq_pack_layer(&self->awq, layer, stats, err) &&
              save_milestones(self, err);
    for (stage_role role = 0; role < LAYER_STAGES; role++)
        input_stats_free(&stats[role]);
    return ok;
}

static bool pack_lone_item(calibrated_pack *self, size_t index, qerror *err) {
    if (!self->stock->items[index].scheme.awq) return stream_item(&self->awq.to, self->stock, index, NULL, err);
    const awq_input input = awq_lone_input(self->stock, index);
    qtensor *tensor = &self->stock->tensors[index];
    error_sums errors = {0};
    bool ok = true;
    for (uint32_t slice = 0; ok && slice < tensor->slices; slice++) {
        input_stats stats = input_stats_make(input.channels);
        ok = (!self->options->activations || activations_read(&self->given, self->stock, &input, slice, &stats, err)) &&
             awq_pack_slice(&self->awq, index, slice, &stats, &errors, err);
        input_stats_free(&stats);
    }
    tensor->sqnr_db = sqnr_in_db(errors);
    return ok;
}

static bool pack_outside_network(calibrated_pack *self, qerror *err) {
    uint64_t share = checkpoint_bytes(&self->job->source) / SAVES_OUTSIDE_NETWORK, unsaved = 0;
    while (self->done.items < self->stock->count) {
        unsaved += self->stock->items[self->done.items].source->bytes;
        if (!pack_lone_item(self, self->done.items++, err) || (unsaved > share && !save_milestones(self, err)))
            return false;
        if (unsaved > share) unsaved = 0;
    }
    return true;
}

static uint64_t source_bytes_left(const calibrated_pack *self) {
    const inventory *stock = self->stock;
    uint64_t bytes = inventory_source_bytes(stock, self->done.items, stock->count);
    if (self->done.layers == network_steps(stock)) return bytes;
    return bytes + inventory_source_bytes(stock, 0, stock->layer_starts[0]) +
           inventory_source_bytes(stock, stock->layer_starts[self->done.layers], stock->network_count);
}

/* Where tokens are run, they take most of the time, and the bar counts them. The rest is counted in bytes. */
static bool pack_tensors(calibrated_pack *self, qerror *err) {
    uint32_t running = MIN_OF(self->measured_layers, self->stock->network.shape.layers);
    bool ok = true;
    if (self->done.layers < running) {
        progress bar = progress_start_tokens("calibrating", self->tokens.count, running);
        bar.total -= self->done.layers * self->tokens.count;
        while (ok && self->done.layers < running)
            ok = pack_next_layer(self, shown(self, &bar), err);
        progress_end(&bar);
    }
    progress bar = progress_start("packing", source_bytes_left(self));
    self->awq.to.bar = shown(self, &bar);
    while (ok && self->done.layers < network_steps(self->stock))
        ok = pack_next_layer(self, NULL, err);
    ok = ok && pack_outside_network(self, err);
    self->awq.to.bar = NULL;
    progress_end(&bar);
    return ok;
}

static cJSON *describe_calibration(const calibrated_pack *self) {
    cJSON *section = must(cJSON_CreateObject());
    uint64_t tokens = self->options->activations ? self->given.tokens : self->tokens.count;
    cJSON_AddItemToObject(section, "tokens", tokens ? cJSON_CreateNumber((double)tokens) : cJSON_CreateNull());
    cJSON *dead = cJSON_AddObjectToObject(section, "dead_channels");
    cJSON *unreached = cJSON_AddObjectToObject(section, "unreached");
    for (size_t i = 0; i < self->stock->count; i++) {
        awq_gaps gaps = self->awq.gaps[i];
        if (gaps.dead_channels) cJSON_AddNumberToObject(dead, self->stock->tensors[i].name, gaps.dead_channels);
        if (gaps.unreached_slices)
            cJSON_AddNumberToObject(unreached, self->stock->tensors[i].name, gaps.unreached_slices);
    }
    return section;
}

static bool save_activations(calibrated_pack *self, qerror *err) {
    const input_file staged = output_as_input(self->log.file);
    return activations_write(&self->saved, self->stock, self->tokens.count, &staged, data_end(self), err) &&
           output_commit(&self->saved, err);
}

bool calibrated_write(packer *job, const char *path, const pack_options *options, qerror *err) {
    calibrated_pack self = {job, &job->stock, options,
                            .awq = {&job->stock, host_math_choose(err), .to.writer = &job->writer}};
    bool ok = self.awq.math &&
              (options->activations ? activations_open(&self.given, options->activations, self.stock, err)
                                    : open_calibrator(&self, err)) &&
              open_outputs(&self, path, err) &&
              (!self.samples || self.done.sampled_tokens == self.tokens.count || sample_text(&self, err)) &&
              pack_tensors(&self, err) && (!options->save_activations || save_activations(&self, err));
    if (ok && awq_is_used(self.stock)) job->calibration = describe_calibration(&self);
    calibrator_close(&self.calibrator);
    token_list_free(&self.tokens);
    output_discard(&self.saved);
    activations_close(&self.given);
    arena_free(&self.memory);
    return ok;
}
