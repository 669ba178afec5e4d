#include "quantize/input_source.h"

#include "common/headroom.h"
#include "quantize/calibration_text.h"
#include "quantize/survey.h"

enum { TEXT_SEQUENCE_TOKENS = 512, SAMPLED_SEQUENCE_TOKENS = 256 };

static bool wants_whole(const input_source *self, const shared_input *input) {
    return self->purpose == FOR_JUDGING ? input->has_open_scheme : input->uses_gptq;
}

static bool wants_input(const input_source *self, const shared_input *input) {
    bool wants_blocks = self->purpose == FOR_ROUNDING && (self->options->save_activations || input->uses_awq);
    return input->channels && (wants_blocks || wants_whole(self, input));
}

/* Counts the layers to measure, and returns the most memory that the statistics of one take, with what is made of them.
 */
static uint64_t plan_measurements(input_source *self) {
    const inventory *stock = &self->job->stock;
    uint64_t most = 0;
    for (uint32_t layer = 0; layer < layers_and_head(stock); layer++) {
        uint64_t bytes = 0, largest = 0;
        for (uint32_t i = 0; i < layer_input_count(stock, layer); i++) {
            shared_input input = layer_input(stock, layer, i);
            if (!wants_input(self, &input)) continue;
            uint64_t own = covariance_bytes(input.channels) +
                           (wants_whole(self, &input) ? covariance_memory_bytes(input.channels) : 0);
            bytes += own;
            largest = MAX_OF(largest, own);
        }
        if (bytes) self->measured_layers = layer + 1;
        most = MAX_OF(most, bytes + largest);
    }
    return most;
}

static bool check_memory(const input_source *self, token_runs runs, uint64_t stats_bytes, qerror *err) {
    const inventory *stock = &self->job->stock;
    uint64_t bytes = layered_memory_bytes(stock, runs.count) + stats_bytes;
    if (pack_chooses_widths(self->job)) bytes = MAX_OF(bytes, survey_memory_bytes(stock, runs));
    return headroom_check(bytes, "calibration", "free some, or lower --calib-tokens", err);
}

/* Widths and feedback that are fitted to one kind of text do worse on others, so a search takes half of its tokens from
 * the model itself. */
static size_t tokens_to_sample(const input_source *self, uint32_t length) {
    size_t wanted = self->options->calibration_tokens;
    bool searches = pack_chooses_widths(self->job);
    if (self->options->calibration_text) return searches ? wanted / 2 / length * length : 0;
    return searches || self->measured_layers ? wanted : 0;
}

static bool read_tokens(input_source *self, uint32_t length, qerror *err) {
    const char *path = self->options->calibration_text;
    token_list text = {0};
    self->sampled = tokens_to_sample(self, length);
    bool ok = !path || (calibration_text_read(path, &self->job->tools,
                                              self->options->calibration_tokens - self->sampled, length, &text, err) &&
                        (forward_check_tokens(&self->job->stock.network.shape, text.ids, text.count, err) ||
                         fail_in(err, "%s", path)));
    size_t count = self->sampled + text.count;
    self->tokens = (token_list){must_alloc(count, sizeof *text.ids), count, count};
    if (text.count) memcpy(self->tokens.ids + self->sampled, text.ids, text.count * sizeof *text.ids);
    token_list_free(&text);
    return ok;
}

bool input_source_open(input_source *self, const packer *job, const pack_options *options, const host_math *math,
                       input_purpose purpose, qerror *err) {
    *self = (input_source){.job = job, .options = options, .purpose = purpose};
    if (options->activations) return activations_open(&self->given, options->activations, &job->stock, err);
    if (!job->stock.is_runnable)
        return fail(err,
                    "%s: qpack cannot run the architecture \"%s\" to calibrate it; give --activations, as "
                    "docs/calibration.md shows",
                    job->source.folder, checkpoint_architecture(&job->source));
    uint64_t stats_bytes = plan_measurements(self);
    bool samples = !options->calibration_text || pack_chooses_widths(job);
    uint32_t length =
        MIN_OF(samples ? SAMPLED_SEQUENCE_TOKENS : TEXT_SEQUENCE_TOKENS, job->stock.network.shape.context);
    if (!read_tokens(self, length, err)) return false;
    const token_runs runs = {self->tokens.ids, self->tokens.count, length};
    return check_memory(self, runs, stats_bytes, err) &&
           calibrator_open(&self->calibrator, &job->source, math, runs, err);
}

void input_source_close(input_source *self) {
    calibrator_close(&self->calibrator);
    token_list_free(&self->tokens);
    activations_close(&self->given);
}

uint64_t input_source_tokens(const input_source *self) {
    return self->options->activations ? self->given.tokens : self->tokens.count;
}

void input_source_identify(const input_source *self, buffer *facts) {
    buffer_printf(facts, "%zu %zu", self->sampled, self->tokens.count);
    if (self->options->calibration_text)
        buffer_append(facts, self->tokens.ids, self->tokens.count * sizeof *self->tokens.ids);
    if (self->options->activations) input_append_stamp(&self->given.file, facts);
}

sample_order input_source_sample_order(const input_source *self) {
    const tokenizer *words = self->job->tools.tokenizer;
    uint32_t vocabulary = self->job->stock.network.shape.vocabulary;
    int32_t bos = words && (uint32_t)tokenizer_bos(words) < vocabulary ? tokenizer_bos(words) : -1;
    return (sample_order){self->tokens.ids,
                          self->sampled,
                          self->calibrator.runs.length,
                          words ? MIN_OF(tokenizer_size(words), vocabulary) : vocabulary,
                          bos,
                          words};
}

static bool start_stats(input_source *self, const shared_input *input, input_stats *stats, qerror *err) {
    *stats = input_stats_make(input->channels);
    if (wants_whole(self, input) && !covariance_open(&stats->whole, input->channels, err)) return false;
    return !self->options->activations || activations_read(&self->given, &self->job->stock, input, stats, err);
}

bool input_source_layer(input_source *self, uint32_t layer, input_stats *stats, progress *bar, qerror *err) {
    uint32_t count = layer_input_count(&self->job->stock, layer);
    for (uint32_t i = 0; i < count; i++) {
        shared_input input = layer_input(&self->job->stock, layer, i);
        if (wants_input(self, &input) && !start_stats(self, &input, &stats[i], err)) return false;
    }
    return layer >= self->measured_layers || calibrator_measure(&self->calibrator, layer, stats, count, bar, err);
}

bool input_source_lone(input_source *self, size_t index, uint32_t slice, input_stats *stats, qerror *err) {
    shared_input input = lone_input(&self->job->stock, index, slice);
    input.uses_gptq &= self->options->activations != NULL;
    input.has_open_scheme &= self->options->activations != NULL;
    return start_stats(self, &input, stats, err);
}
