#include "quantize/survey.h"

#include "common/random.h"
#include "format/rotation.h"
#include "quantize/feedback.h"
#include "quantize/tape.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    SEQUENCE_TOKENS = 256,
    MAX_SEQUENCES = 4, /* more do not make the choice of widths better */
    MIN_CENTRED_TOKENS = 16,
};

/* For each channel of a matrix's input, sums over the tokens: of its square, and of that times the token's concern. */
typedef struct {
    float *variances;
    double *exposures;
} channel_sums;

typedef struct {
    const inventory *stock;
    const host_math *math;
    token_runs runs;
    size_t sequences;
    progress *bar;
    layered_model source;
    float *states;      /* [layers + 1, tokens, width]: the input of each layer, and then its gradient */
    channel_sums *sums; /* of each item; zeroed unless its layer is at hand */
    double *sensitivities;
} survey;

static size_t sequence_count(token_runs runs) {
    return MIN_OF(MAX_OF(runs.count / runs.length, 1), MAX_SEQUENCES);
}

static uint32_t sequence_length(token_runs runs) {
    return (uint32_t)MIN_OF(MIN_OF(runs.length, runs.count), SEQUENCE_TOKENS);
}

size_t survey_tokens(token_runs runs) {
    return sequence_count(runs) * sequence_length(runs);
}

static uint64_t state_bytes(const decoder_shape *shape, token_runs runs) {
    return (shape->layers + 1) * survey_tokens(runs) * shape->width * sizeof(float);
}

uint64_t survey_memory_bytes(const inventory *stock, token_runs runs) {
    const inventory_item *head = &stock->items[inventory_index(stock, stock->network.head.linear.parts[0].weight)];
    return 2 * layered_memory_bytes(stock, SEQUENCE_TOKENS) + head->source->bytes +
           state_bytes(&stock->network.shape, runs);
}

/* The starts of runs that lie evenly apart. */
static token_runs sequence_at(const survey *self, size_t index) {
    size_t run = index * MAX_OF(self->runs.count / self->runs.length, 1) / self->sequences;
    uint32_t length = sequence_length(self->runs);
    return (token_runs){self->runs.ids + run * self->runs.length, length, length};
}

static size_t sequence_floats(const survey *self) {
    return (size_t)sequence_length(self->runs) * self->stock->network.shape.width;
}

static float *state_at(const survey *self, uint32_t layer, size_t sequence) {
    return self->states + (layer * self->sequences + sequence) * sequence_floats(self);
}

static bool has_feedback(const survey *self, size_t index) {
    return self->stock->items[index].scheme.gptq;
}

static void see_matrix(void *context, const qtensor *matrix, const float *inputs, const float *concerns,
                       uint32_t count) {
    survey *self = context;
    size_t columns = matrix->layout.columns;
    size_t index = inventory_index(&self->source.floats, matrix);
    channel_sums *sums = &self->sums[index];
    if (!sums->variances)
        *sums = (channel_sums){must_alloc(columns, sizeof(float)), must_alloc(columns, sizeof(double))};
    float *means = must_alloc(columns, sizeof *means); /* feedback cancels what an error does to these */
    for (size_t t = 0; count >= MIN_CENTRED_TOKENS && has_feedback(self, index) && t < count; t++)
        for (size_t i = 0; i < columns; i++)
            means[i] += inputs[t * columns + i] / (float)count;
    for (size_t t = 0; t < count; t++, inputs += columns)
        for (size_t i = 0; i < columns; i++) {
            float square = (inputs[i] - means[i]) * (inputs[i] - means[i]);
            sums->variances[i] += square;
            sums->exposures[i] += (double)concerns[t] * square;
        }
    free(means);
}

/* Plain rounding puts the same error on each channel. Feedback moves it, within a rotated block, so that it falls in
 * inverse proportion to the channel's variance and its geometric mean stays. */
static double total_exposure(channel_sums sums, size_t columns, bool is_moved) {
    double total = 0;
    damp_variances(sums.variances, columns);
    for (size_t first = 0; first < columns; first += ROTATION_COLUMNS) {
        size_t end = MIN_OF(first + ROTATION_COLUMNS, columns);
        double logs = 0;
        for (size_t i = first; i < end; i++)
            logs += logf(sums.variances[i]);
        double usual = exp(logs / (double)(end - first));
        for (size_t i = first; i < end; i++)
            total += sums.exposures[i] * (is_moved ? usual / sums.variances[i] : 1);
    }
    return total;
}

static void add_sensitivity(survey *self, size_t index, double exposure) {
    self->sensitivities[index] += exposure / 2 / (double)survey_tokens(self->runs);
}

static void close_exposures(survey *self) {
    for (size_t i = 0; i < self->stock->network_count; i++) {
        channel_sums *sums = &self->sums[i];
        if (!sums->variances) continue;
        size_t columns = self->stock->tensors[i].layout.columns;
        scheme chosen = self->stock->items[i].scheme;
        add_sensitivity(self, i, total_exposure(*sums, columns, chosen.gptq && chosen.encoding.rotated));
        free(sums->variances);
        free(sums->exposures);
        *sums = (channel_sums){0};
    }
}

static bool rewind_pass(survey *self, qerror *err) {
    return tape_rewind(self->source.pass.device, self->math, &self->source.floats, (matrix_watcher){see_matrix, self},
                       err);
}

static float *hidden_gradient(survey *self) {
    return tape_gradient(self->source.pass.device, self->source.pass.hidden);
}

static void take_hidden_gradient(survey *self, float *to, size_t floats) {
    memcpy(to, hidden_gradient(self), floats * sizeof *to);
    memset(hidden_gradient(self), 0, floats * sizeof *to);
}

static bool run_sequence(survey *self, uint32_t layer, size_t sequence, qerror *err) {
    memcpy(self->source.hidden, state_at(self, layer, sequence), sequence_floats(self) * sizeof(float));
    return layered_run_loaded(&self->source, layer, sequence_at(self, sequence), self->bar, err);
}

static bool go_forward(survey *self, qerror *err) {
    size_t bytes = sequence_floats(self) * sizeof(float);
    for (size_t s = 0; s < self->sequences; s++) {
        if (!layered_embed(&self->source, sequence_at(self, s), err)) return false;
        memcpy(state_at(self, 0, s), self->source.hidden, bytes);
    }
    for (uint32_t layer = 0; layer < self->stock->network.shape.layers; layer++) {
        if (!layered_load(&self->source, layer, err)) return false;
        for (size_t s = 0; s < self->sequences; s++) {
            if (!run_sequence(self, layer, s, err)) return false;
            memcpy(state_at(self, layer + 1, s), self->source.hidden, bytes);
        }
    }
    return true;
}

/* Of the negative log-probability of a token that is drawn from these logits. */
static void draw_logit_gradient(const float *logits, size_t count, random_state random, float *gradient) {
    float peak = logits[0];
    for (size_t i = 0; i < count; i++)
        peak = MAX_OF(peak, logits[i]);
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += gradient[i] = logits[i] - peak > -30 ? expf(logits[i] - peak) : 0;
    size_t drawn = 0;
    for (double left = random_unit(&random) * total - gradient[0]; left >= 0 && drawn + 1 < count;)
        left -= gradient[++drawn];
    for (size_t i = 0; i < count; i++)
        gradient[i] /= (float)total;
    gradient[drawn] -= 1;
}

static bool return_through_head(survey *self, size_t sequence, float *logits, qerror *err) {
    const decoder_shape *shape = &self->stock->network.shape;
    forward *pass = &self->source.pass;
    uint32_t length = sequence_length(self->runs);
    float *state = state_at(self, shape->layers, sequence), *gradient = tape_gradient(pass->device, pass->logits);
    memcpy(self->source.hidden, state, sequence_floats(self) * sizeof *state);
    for (uint32_t first = 0; first < length; first += pass->logit_rows) {
        uint32_t rows = MIN_OF(pass->logit_rows, length - first);
        tape_record(pass->device);
        if (!layered_logits(&self->source, first, rows, logits, err)) return false;
#pragma omp parallel for
        for (size_t t = 0; t < rows; t++)
            draw_logit_gradient(logits + t * shape->vocabulary, shape->vocabulary,
                                (random_state){sequence * length + first + t}, gradient + t * shape->vocabulary);
        if (!rewind_pass(self, err)) return false;
        take_hidden_gradient(self, state + (size_t)first * shape->width, (size_t)rows * shape->width);
    }
    return true;
}

static bool return_through_layer(survey *self, uint32_t layer, size_t sequence, qerror *err) {
    tape_record(self->source.pass.device);
    if (!run_sequence(self, layer, sequence, err)) return false;
    memcpy(hidden_gradient(self), state_at(self, layer + 1, sequence), sequence_floats(self) * sizeof(float));
    if (!rewind_pass(self, err)) return false;
    take_hidden_gradient(self, state_at(self, layer, sequence), sequence_floats(self));
    return true;
}

static double sum_of_squares(const float *values, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)values[i] * values[i];
    return sum;
}

static bool return_to_embedding(survey *self, size_t sequence, float *row, qerror *err) {
    const decoder *network = &self->stock->network;
    forward *pass = &self->source.pass;
    token_runs tokens = sequence_at(self, sequence);
    size_t width = network->shape.embedding_width, index = inventory_index(self->stock, network->token_embedding);
    tape_record(pass->device);
    if (!layered_embed(&self->source, tokens, err)) return false;
    memcpy(hidden_gradient(self), state_at(self, 0, sequence), sequence_floats(self) * sizeof(float));
    if (!rewind_pass(self, err)) return false;
    float *gradients = tape_gradient(pass->device, pass->plan.embedding_projection.count ? pass->branch : pass->hidden);
    for (size_t t = 0; t < tokens.count; t++) {
        if (!layered_read_embedding(&self->source, (uint32_t)tokens.ids[t], row, err)) return false;
        add_sensitivity(self, index,
                        pow(network->shape.embedding_scale, 2) * sum_of_squares(row, width) / (double)width *
                            sum_of_squares(gradients + t * width, width));
    }
    memset(gradients, 0, tokens.count * width * sizeof *gradients);
    return true;
}

static bool go_back(survey *self, float *scratch, qerror *err) {
    if (!layered_load_head(&self->source, err)) return false;
    for (size_t s = 0; s < self->sequences; s++)
        if (!return_through_head(self, s, scratch, err)) return false;
    for (uint32_t layer = self->stock->network.shape.layers; layer--;) {
        if (!layered_load(&self->source, layer, err)) return false;
        for (size_t s = 0; s < self->sequences; s++)
            if (!return_through_layer(self, layer, s, err)) return false;
        close_exposures(self);
    }
    for (size_t s = 0; s < self->sequences; s++)
        if (!return_to_embedding(self, s, scratch, err)) return false;
    return true;
}

static const qtensor *expert_matrix(const expert *own, uint32_t part) {
    assert(own->in.count <= MAX_LINEAR_PARTS);
    return (part < own->in.count ? own->in.parts[part] : own->out.parts[0]).weight;
}

/* An expert gets few of the tokens, and other text would choose others. So each counts half as the layer's mean one. */
static void pool_experts(survey *self, const expert_mixture *mixture) {
    for (uint32_t part = 0; mixture->count > 1 && part <= mixture->experts->in.count; part++) {
        const qtensor *first = expert_matrix(mixture->experts, part);
        if (first == expert_matrix(mixture->experts + 1, part)) continue; /* they are fused */
        double mean = 0;
        for (const expert *own = mixture->experts; own < mixture->experts + mixture->count; own++)
            mean += self->sensitivities[inventory_index(self->stock, expert_matrix(own, part))] / mixture->count;
        for (const expert *own = mixture->experts; own < mixture->experts + mixture->count; own++) {
            double *sensitivity = &self->sensitivities[inventory_index(self->stock, expert_matrix(own, part))];
            *sensitivity = (*sensitivity + mean) / 2;
        }
    }
}

bool survey_sensitivities(const checkpoint *source, const inventory *stock, const host_math *math, token_runs runs,
                          progress *bar, double *sensitivities, qerror *err) {
    const decoder_shape *shape = &stock->network.shape;
    survey self = {stock,
                   math,
                   runs,
                   sequence_count(runs),
                   bar,
                   .states = pages_alloc(state_bytes(shape, runs), "the tokens' states in every layer", err),
                   must_alloc(stock->network_count, sizeof(channel_sums)),
                   memset(sensitivities, 0, stock->network_count * sizeof *sensitivities)};
    bool ok = self.states && layered_open_source_on(&self.source, tape_open, source, sequence_at(&self, 0), err);
    float *scratch = must_resize(NULL, (size_t)self.source.pass.logit_rows * shape->vocabulary + shape->embedding_width,
                                 sizeof *scratch);
    ok = ok && go_forward(&self, err) && go_back(&self, scratch, err);
    close_exposures(&self);
    for (uint32_t layer = 0; layer < shape->layers; layer++)
        pool_experts(&self, &stock->network.layers[layer].mixture);
    free(scratch);
    free(self.sums);
    pages_free(self.states);
    layered_close(&self.source);
    return ok;
}
