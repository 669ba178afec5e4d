/* Until it is committed, the output holds more than its tensors:
 *
 *   header | tensors | statistics staged for --save-activations | journal | the draft that samples text
 *
 * So a stopped pack leaves one file, under one lock, and the next pack to that path either resumes it or clears it. */
#include "quantize/calibrated.h"

#include "quantize/cholesky.h"
#include "quantize/input_source.h"
#include "quantize/milestones.h"
#include "quantize/plan.h"
#include "quantize/survey.h"
#include "quantize/widths.h"

#include <inttypes.h>
#include <stdlib.h>

/* Tensors there form no layers, so the journal is saved after equal shares of their bytes. */
enum { SAVES_OUTSIDE_NETWORK = 128 };

typedef struct {
    packer *job;
    inventory *stock;
    const pack_options *options;
    layer_packer packing;
    input_source inputs;
    milestones state;
    output_file saved_activations;
} calibrated_pack;

static uint64_t staging_offset(const calibrated_pack *self) {
    return tensors_end(self->stock->tensors, self->stock->count);
}

static bool must_sample(const calibrated_pack *self) {
    return self->state.done.sampled_tokens < self->inputs.sampled;
}

static progress *shown(const calibrated_pack *self, progress *bar) {
    return self->options->show_progress ? bar : NULL;
}

/* The tokens' states come last, since they are saved only while a layer still needs them. */
static void plan_journal(calibrated_pack *self) {
    const token_list *tokens = &self->inputs.tokens;
    uint64_t staged_bytes = self->options->save_activations ? activations_staged_bytes(self->stock) : 0;
    buffer facts = {0};
    buffer_printf(&facts, "%s %" PRIu64 " ", self->packing.math->name, staged_bytes);
    input_source_identify(&self->inputs, &facts);
    milestones_init(&self->state, self->job, &facts, staged_bytes);
    buffer_free(&facts);
    self->packing.gaps = self->state.gaps;
    if (self->inputs.sampled) journal_track(&self->state.log, tokens->ids, self->inputs.sampled * sizeof *tokens->ids);
    journal_track(&self->state.log, self->inputs.calibrator.source.hidden,
                  tokens->count * self->stock->network.shape.width * sizeof(float));
}

static bool save_state(calibrated_pack *self, qerror *err) {
    uint64_t layers = self->state.done.layers;
    return milestones_save(&self->state, layers && layers < self->inputs.measured_layers, err);
}

static void announce_resumption(const calibrated_pack *self) {
    const work_done *done = &self->state.done;
    uint64_t layers = self->stock->network.shape.layers;
    if (!self->stock->is_runnable)
        fprintf(stderr, "resuming after %" PRIu64 " of %zu tensors\n", done->items, self->stock->count);
    else if (done->layers)
        fprintf(stderr, "resuming after %" PRIu64 " of %" PRIu64 " layers\n", MIN_OF(done->layers, layers), layers);
    else if (done->has_widths)
        fprintf(stderr, "resuming after the choice of widths\n");
    else
        fprintf(stderr, "resuming after %" PRIu64 " of %zu sampled tokens\n", done->sampled_tokens,
                self->inputs.sampled);
}

static bool open_outputs(calibrated_pack *self, const char *path, qerror *err) {
    const char *saved_path = self->options->save_activations;
    uint64_t bytes = saved_path ? activations_file_bytes(self->stock) : 0; /* it may well be on the same disk */
    plan_journal(self);
    if ((saved_path && !(activations_check_replaceable(saved_path, err) &&
                         output_open(&self->saved_activations, saved_path, bytes, err))) ||
        !milestones_open(&self->state, path, err))
        return false;
    bytes += journal_end(&self->state.log) + self->job->writer.sections.size;
    if (must_sample(self)) bytes += self_sampler_disk_bytes(self->stock, input_source_sample_order(&self->inputs));
    if (!output_reserve(&self->job->writer.output, bytes, err)) {
        if (self->state.resumed) output_suspend(&self->job->writer.output);
        return false;
    }
    if (self->state.resumed && self->options->show_progress) announce_resumption(self);
    return true;
}

static bool sample_text(calibrated_pack *self, qerror *err) {
    const output_file *output = &self->job->writer.output;
    const sample_order order = input_source_sample_order(&self->inputs);
    uint64_t draft_offset = journal_end(&self->state.log), *done = &self->state.done.sampled_tokens;
    self_sampler writer = {0};
    bool ok = output_truncate(output, draft_offset, err) &&
              self_sampler_open(&writer, &self->job->source, order, output, draft_offset, err);
    progress bar = progress_start_tokens("sampling text", order.count - *done, 1);
    while (ok && *done < order.count)
        ok = self_sampler_write(&writer, done, shown(self, &bar), err) && save_state(self, err);
    progress_end(&bar);
    self_sampler_close(&writer);
    return ok && output_truncate(output, draft_offset, err);
}

static bool must_survey(const calibrated_pack *self) {
    return pack_chooses_widths(self->job) && !self->options->activations && !self->state.done.has_widths;
}

static bool choose_widths(calibrated_pack *self, qerror *err) {
    inventory *stock = self->stock;
    token_runs runs = self->inputs.calibrator.runs;
    double *sensitivities = must_alloc(stock->network_count, sizeof *sensitivities);
    progress bar = progress_start_tokens("weighing tensors", survey_tokens(runs), 2 * stock->network.shape.layers);
    bool ok = survey_sensitivities(&self->job->source, stock, self->packing.math, runs, shown(self, &bar),
                                   sensitivities, err) &&
              widths_choose(stock, sensitivities, self->job->data_budget, err);
    progress_end(&bar);
    free(sensitivities);
    place_tensors(stock->tensors, stock->count);
    self->state.done.has_widths = true;
    return ok && save_state(self, err);
}

static bool stage_bytes(calibrated_pack *self, const void *bytes, size_t size, qerror *err) {
    uint64_t offset = staging_offset(self) + self->state.done.staged_bytes;
    self->state.done.staged_bytes += size;
    return qwriter_put(&self->job->writer, offset, bytes, size, err);
}

static bool stage_stats(calibrated_pack *self, const input_stats *stats, size_t count, qerror *err) {
    for (const input_stats *input = stats; input < stats + count; input++)
        if (input->channels && (!stage_bytes(self, input->magnitudes, input->channels * sizeof(float), err) ||
                                !stage_bytes(self, input->covariances, covariance_bytes(input->channels), err)))
            return false;
    return true;
}

static bool pack_next_layer(calibrated_pack *self, progress *token_bar, qerror *err) {
    uint32_t layer = (uint32_t)self->state.done.layers++, count = layer_input_count(self->stock, layer);
    input_stats *stats = must_alloc(count, sizeof *stats);
    bool ok = input_source_layer(&self->inputs, layer, stats, token_bar, err) &&
              (!self->options->save_activations || stage_stats(self, stats, count, err)) &&
              pack_layer(&self->packing, layer, stats, err) && save_state(self, err);
    input_stats_free_all(stats, count);
    return ok;
}

static bool pack_lone_item(calibrated_pack *self, size_t index, qerror *err) {
    if (!scheme_is_calibrated(self->stock->items[index].scheme))
        return stream_item(&self->packing.to, self->stock, index, err);
    qtensor *tensor = &self->stock->tensors[index];
    error_sums errors = {0};
    bool ok = true;
    for (uint32_t slice = 0; ok && slice < tensor->slices; slice++) {
        input_stats stats;
        ok = input_source_lone(&self->inputs, index, slice, &stats, err) &&
             pack_lone_slice(&self->packing, index, slice, &stats, &errors, err);
        input_stats_free(&stats);
    }
    tensor->sqnr_db = sqnr_in_db(errors);
    return ok;
}

static bool pack_outside_network(calibrated_pack *self, qerror *err) {
    uint64_t share = checkpoint_bytes(&self->job->source) / SAVES_OUTSIDE_NETWORK, unsaved = 0;
    while (self->state.done.items < self->stock->count) {
        size_t index = self->state.done.items++;
        if (!pack_lone_item(self, index, err)) return false;
        unsaved += self->stock->items[index].source->bytes;
        if (unsaved <= share) continue;
        if (!save_state(self, err)) return false;
        unsaved = 0;
    }
    return true;
}

/* Running the tokens takes most of such a layer's time, so the bar counts them. */
static bool pack_measured_layers(calibrated_pack *self, qerror *err) {
    uint32_t layers = MIN_OF(self->inputs.measured_layers, self->stock->network.shape.layers);
    if (self->state.done.layers >= layers) return true;
    progress bar = progress_start_tokens("calibrating", self->inputs.tokens.count, layers);
    bar.total -= self->state.done.layers * self->inputs.tokens.count;
    bool ok = true;
    while (ok && self->state.done.layers < layers)
        ok = pack_next_layer(self, shown(self, &bar), err);
    progress_end(&bar);
    return ok;
}

static uint64_t source_bytes_left(const inventory *stock, const work_done *done) {
    uint64_t bytes = inventory_source_bytes(stock, done->items, stock->count);
    if (done->layers == layers_and_head(stock)) return bytes;
    return bytes + inventory_source_bytes(stock, 0, stock->layer_starts[0]) +
           inventory_source_bytes(stock, stock->layer_starts[done->layers], stock->network_count);
}

static bool pack_the_rest(calibrated_pack *self, qerror *err) {
    progress bar = progress_start("packing", source_bytes_left(self->stock, &self->state.done));
    self->packing.to.bar = shown(self, &bar);
    bool ok = true;
    while (ok && self->state.done.layers < layers_and_head(self->stock))
        ok = pack_next_layer(self, NULL, err);
    ok = ok && pack_outside_network(self, err);
    self->packing.to.bar = NULL;
    progress_end(&bar);
    return ok;
}

static void describe_calibration(const calibrated_pack *self) {
    cJSON *section = pack_calibration(self->job, input_source_tokens(&self->inputs));
    cJSON *dead = cJSON_AddObjectToObject(section, "dead_channels");
    cJSON *unreached = cJSON_AddObjectToObject(section, "unreached");
    for (size_t i = 0; i < self->stock->count; i++) {
        const char *name = self->stock->tensors[i].name;
        input_gaps gaps = self->state.gaps[i];
        if (gaps.dead_channels) cJSON_AddNumberToObject(dead, name, gaps.dead_channels);
        if (gaps.unreached_slices) cJSON_AddNumberToObject(unreached, name, gaps.unreached_slices);
    }
}

static bool save_activations(calibrated_pack *self, qerror *err) {
    const input_file staged = output_as_input(&self->job->writer.output);
    return activations_write(&self->saved_activations, self->stock, self->inputs.tokens.count, &staged,
                             staging_offset(self), err) &&
           output_commit(&self->saved_activations, err);
}

bool calibrated_write(packer *job, const char *path, const pack_options *options, qerror *err) {
    const host_math *math = host_math_choose(err);
    calibrated_pack self = {job, &job->stock, options, .packing = {&job->stock, math, .to.writer = &job->writer}};
    bool ok = math && (!plan_uses_gptq(self.stock) || cholesky_prepare(err)) &&
              input_source_open(&self.inputs, job, options, math, FOR_ROUNDING, err) &&
              open_outputs(&self, path, err) && (!must_sample(&self) || sample_text(&self, err)) &&
              (!must_survey(&self) || choose_widths(&self, err)) && pack_measured_layers(&self, err) &&
              pack_the_rest(&self, err) && (!options->save_activations || save_activations(&self, err));
    if (ok && plan_is_calibrated(self.stock)) describe_calibration(&self);
    output_discard(&self.saved_activations);
    milestones_free(&self.state);
    input_source_close(&self.inputs);
    return ok;
}
