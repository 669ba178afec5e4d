#include "quantize/rope.h"

#include "common/memory.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

/* One table in the making. A scaling changes the frequencies and the gain. */
typedef struct {
    const cJSON *parameters;
    decoder_shape *shape;
    double theta, original_context;
    double frequencies[MAX_HEAD_SIZE / 2], gain;
    qerror *err;
} rope_draft;

static bool get_number(const rope_draft *rope, const char *key, double *value) {
    return json_get_number(rope->parameters, key, 1e-3, 1e9, value, rope->err);
}

static bool need_number(const rope_draft *rope, const char *key, double *value) {
    return json_member(rope->parameters, key) ? get_number(rope, key, value)
                                              : fail(rope->err, "the RoPE scaling lacks \"%s\"", key);
}

/* Divides a share of a frequency, from 0 to 1, by the factor. */
static void slow_down(double *frequency, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    *frequency *= 1 - share + share / factor;
}

/* The dynamic scaling starts only past max_position_embeddings, which is where the context ends. */
static bool scale_nothing(rope_draft *) {
    return true;
}

static bool scale_linearly(rope_draft *rope) {
    double factor = 1;
    if (!need_number(rope, "factor", &factor)) return false;
    for (uint32_t i = 0; i < rope->shape->rope_pairs; i++)
        slow_down(&rope->frequencies[i], factor, 1);
    return true;
}

/* By how often a pair turns in the original context. */
static bool scale_as_llama3(rope_draft *rope) {
    double factor = 1, slow = 0, fast = 0;
    if (!need_number(rope, "factor", &factor) || !need_number(rope, "low_freq_factor", &slow) ||
        !need_number(rope, "high_freq_factor", &fast))
        return false;
    for (uint32_t i = 0; i < rope->shape->rope_pairs; i++) {
        double turns = rope->original_context * rope->frequencies[i] / (2 * M_PI);
        slow_down(&rope->frequencies[i], factor,
                  turns <= slow   ? 1
                  : turns >= fast ? 0
                                  : (fast - turns) / (fast - slow));
    }
    return true;
}

/* The number, not rounded, of the pair that turns so often in the original context. */
static double pair_with_turns(const rope_draft *rope, double turns) {
    return rope->shape->rope_pairs * log(rope->original_context / (2 * M_PI * turns)) / log(rope->theta);
}

static double yarn_gain(double factor, double strength) {
    return factor > 1 ? 1 + 0.1 * strength * log(factor) : 1;
}

/* People turn this on by adding it to a config, and leave max_position_embeddings as it was. */
static bool scale_as_yarn(rope_draft *rope) {
    decoder_shape *shape = rope->shape;
    double factor = shape->context / rope->original_context, fast = 32, slow = 1, above = 0, below = 0;
    bool truncates = true;
    if (!get_number(rope, "factor", &factor) || !get_number(rope, "beta_fast", &fast) ||
        !get_number(rope, "beta_slow", &slow) ||
        !json_get_number(rope->parameters, "mscale", 0, 1e3, &above, rope->err) ||
        !json_get_number(rope->parameters, "mscale_all_dim", 0, 1e3, &below, rope->err) ||
        !json_get_bool(rope->parameters, "truncate", &truncates, rope->err))
        return false;
    double low = pair_with_turns(rope, fast), high = pair_with_turns(rope, slow);
    low = fmax(truncates ? floor(low) : low, 0);
    high = fmin(truncates ? ceil(high) : high, 2.0 * shape->rope_pairs - 1);
    for (uint32_t i = 0; i < shape->rope_pairs; i++)
        slow_down(&rope->frequencies[i], factor, (i - low) / (high == low ? 1e-3 : high - low));
    shape->context = (uint32_t)fmin(fmax(shape->context, factor * rope->original_context), MAX_CONTEXT);
    rope->gain = above > 0 && below > 0 ? yarn_gain(factor, above) / yarn_gain(factor, below) : yarn_gain(factor, 1);
    return get_number(rope, "attention_factor", &rope->gain);
}

static bool divide_by_list(const rope_draft *rope, const char *key, double *frequencies) {
    const cJSON *list = json_member(rope->parameters, key), *factor;
    uint32_t pairs = rope->shape->rope_pairs;
    if (!cJSON_IsArray(list) || (uint32_t)cJSON_GetArraySize(list) != pairs)
        return fail(rope->err, "\"%s\" must be a list of %" PRIu32 " numbers", key, pairs);
    cJSON_ArrayForEach(factor, list) {
        if (!cJSON_IsNumber(factor) || factor->valuedouble < 1e-3)
            return fail(rope->err, "\"%s\" must hold numbers from 0.001 up", key);
        *frequencies++ /= factor->valuedouble;
    }
    return true;
}

static void add_table(const rope_draft *rope) {
    rope_table *table = &rope->shape->ropes[rope->shape->rope_count++];
    table->gain = (float)rope->gain;
    for (uint32_t i = 0; i < rope->shape->rope_pairs; i++)
        table->frequencies[i] = (float)rope->frequencies[i];
}

/* Adds the table for short texts, and leaves the draft as the one for long ones. */
static bool scale_as_longrope(rope_draft *rope) {
    double factor = rope->shape->context / rope->original_context;
    if (!get_number(rope, "factor", &factor)) return false;
    if (factor > 1) rope->gain = sqrt(1 + log(factor) / log(rope->original_context));
    if (!get_number(rope, "attention_factor", &rope->gain)) return false;
    rope_draft for_short_texts = *rope;
    if (!divide_by_list(rope, "short_factor", for_short_texts.frequencies)) return false;
    add_table(&for_short_texts);
    rope->shape->short_context = (uint32_t)rope->original_context;
    return divide_by_list(rope, "long_factor", rope->frequencies);
}

static bool scale(const family *kind, rope_draft *rope) {
    static const struct {
        const char *type;
        bool (*apply)(rope_draft *rope);
    } scalings[] = {
        {"default", scale_nothing},  {"dynamic", scale_nothing}, {"linear", scale_linearly},
        {"llama3", scale_as_llama3}, {"yarn", scale_as_yarn},    {"longrope", scale_as_longrope},
    };
    const char *type = "default";
    if (!json_get_text(rope->parameters, "type", &type, rope->err) ||
        !json_get_text(rope->parameters, "rope_type", &type, rope->err))
        return false;
    for (size_t i = 0; i < COUNT_OF(kind->rope_types) && kind->rope_types[i][0]; i++)
        if (strcmp(type, kind->rope_types[i][0]) == 0) type = kind->rope_types[i][1];
    size_t known = COUNT_OF(scalings) - (kind->windowed_rope_theta > 0); /* the last takes both tables */
    for (size_t i = 0; i < known; i++)
        if (strcmp(type, scalings[i].type) == 0) return scalings[i].apply(rope);
    return fail(rope->err,
                "the RoPE scaling \"%s\" is not implemented for this family; docs/models.md lists those that are",
                type);
}

/* Where a table's numbers stand. The parameters win over the config, except for the original context. */
typedef struct {
    const cJSON *config, *settings, *parameters;
    const char *theta_key; /* in the config */
    double theta;
} rope_source;

static bool read_table(const family *kind, rope_source from, decoder_shape *shape, qerror *err) {
    rope_draft rope = {from.parameters, shape, .theta = from.theta, shape->context, .gain = 1, err};
    double share = 1;
    if (from.parameters && !cJSON_IsObject(from.parameters))
        return fail(err, "\"%s\" must be an object", from.parameters->string);
    const cJSON *const contexts[] = {from.parameters, from.config, from.settings};
    for (size_t i = 0; i < COUNT_OF(contexts); i++)
        if (!json_get_number(contexts[i], ORIGINAL_CONTEXT, 2, MAX_CONTEXT, &rope.original_context, err)) return false;
    for (size_t i = 0; i < 2; i++) {
        const cJSON *level = i ? from.parameters : from.config;
        if (!json_get_number(level, i ? "rope_theta" : from.theta_key, 1, 1e12, &rope.theta, err) ||
            !json_get_number(level, "partial_rotary_factor", 0, 1, &share, err))
            return false;
    }
    if (share != 1 && !kind->partial_rope)
        return fail(err, "a \"partial_rotary_factor\" below 1 is not implemented for this family");
    uint32_t turned = (uint32_t)(shape->head_size * share);
    if (!turned || turned % 2) return fail(err, "RoPE needs an even head size, and an even part of it");
    shape->rope_pairs = turned / 2;
    for (uint32_t i = 0; i < shape->rope_pairs; i++)
        rope.frequencies[i] = pow(rope.theta, -(double)i / shape->rope_pairs);
    if (!scale(kind, &rope)) return false;
    add_table(&rope);
    return true;
}

bool rope_read_config(const family *kind, const cJSON *config, const cJSON *settings, decoder_shape *shape,
                      qerror *err) {
    /* Where a config has both spellings, transformers takes the older. */
    const cJSON *older = json_member(config, "rope_scaling"), *newer = json_member(config, "rope_parameters");
    if (cJSON_IsObject(older) && !older->child) older = NULL;
    rope_source from = {config, settings, older ? older : newer, "rope_theta", kind->rope_theta};
    if (kind->windowed_rope_theta == 0) return read_table(kind, from, shape, err);

    const cJSON *full = json_member(newer, "full_attention");
    if (!older) from.parameters = full;
    if (older && !json_get_number(full, "rope_theta", 1, 1e12, &from.theta, err)) return false;
    rope_source windowed = {config, settings, json_member(newer, "sliding_attention"), "rope_local_base_freq",
                            kind->windowed_rope_theta};
    return read_table(kind, from, shape, err) && read_table(kind, windowed, shape, err);
}
