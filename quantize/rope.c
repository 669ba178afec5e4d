#include "quantize/rope.h"

#include <math.h>
#include <string.h>

/* A frequency is divided by `factor` if it turns at most `slow_turns` times in the original context, kept if it turns
 * at least `fast_turns` times, and blended in between. */
typedef struct {
    double factor, original_context, slow_turns, fast_turns;
} rope_scaling;

static bool need_number(const cJSON *object, const char *key, double *value, qerror *err) {
    return json_member(object, key) ? json_get_number(object, key, 1e-3, 1e9, value, err)
                                    : fail(err, "the RoPE scaling lacks \"%s\"", key);
}

static bool read_llama3(const cJSON *config, const cJSON *rope, rope_scaling *scaling, qerror *err) {
    const char *original = "original_max_position_embeddings";
    return need_number(rope, "factor", &scaling->factor, err) &&
           need_number(rope, "low_freq_factor", &scaling->slow_turns, err) &&
           need_number(rope, "high_freq_factor", &scaling->fast_turns, err) &&
           json_get_number(rope, original, 1, 1e9, &scaling->original_context, err) &&
           json_get_number(config, original, 1, 1e9, &scaling->original_context, err);
}

static bool read_scaling(const cJSON *config, const cJSON *rope, rope_scaling *scaling, qerror *err) {
    const char *type = "default";
    if (!json_get_text(rope, "type", &type, err) || !json_get_text(rope, "rope_type", &type, err)) return false;
    if (strcmp(type, "default") == 0) return true;
    if (strcmp(type, "linear") == 0) return need_number(rope, "factor", &scaling->factor, err);
    if (strcmp(type, "llama3") == 0) return read_llama3(config, rope, scaling, err);
    return fail(err, "the RoPE scaling \"%s\" is not implemented; this release has linear and llama3", type);
}

static double scale_frequency(const rope_scaling *scaling, double frequency) {
    double turns = scaling->original_context * frequency / (2 * M_PI), slowed = frequency / scaling->factor;
    if (turns <= scaling->slow_turns) return slowed;
    if (turns >= scaling->fast_turns) return frequency;
    double kept = (turns - scaling->slow_turns) / (scaling->fast_turns - scaling->slow_turns);
    return kept * frequency + (1 - kept) * slowed;
}

bool rope_read_config(const cJSON *config, double default_theta, decoder_shape *shape, qerror *err) {
    /* Where a config has both spellings, transformers takes the older. */
    const cJSON *rope = json_member(config, "rope_scaling");
    if (!rope || (cJSON_IsObject(rope) && !rope->child)) rope = json_member(config, "rope_parameters");
    if (rope && !cJSON_IsObject(rope)) return fail(err, "\"%s\" must be an object", rope->string);

    double theta = default_theta, share = 1;
    rope_scaling scaling = {1, shape->context, INFINITY, INFINITY};
    const cJSON *const levels[] = {config, rope};
    for (size_t i = 0; i < 2; i++)
        if (!json_get_number(levels[i], "rope_theta", 1, 1e12, &theta, err) ||
            !json_get_number(levels[i], "partial_rotary_factor", 0, 1, &share, err))
            return false;
    if (share != 1) return fail(err, "a \"partial_rotary_factor\" below 1 is not implemented");
    if (shape->head_size % 2) return fail(err, "RoPE needs an even head size");
    if (!read_scaling(config, rope, &scaling, err)) return false;

    shape->rope_pairs = shape->head_size / 2;
    for (uint32_t i = 0; i < shape->rope_pairs; i++)
        shape->rope_frequencies[i] = (float)scale_frequency(&scaling, pow(theta, -(double)i / shape->rope_pairs));
    return true;
}
