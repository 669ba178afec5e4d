#include "quantize/meta_config.h"

#include "format/decoder.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define ADD_A_CONFIG "put the model's params.json or config.json beside the weights"

enum { LLAMA2_CONTEXT = 4096, CODE_LLAMA_CONTEXT = 16384, MISTRAL_CONTEXT = 32768 };
enum { LLAMA3_CONTEXT = 8192, SCALED_CONTEXT = 131072 };

/* What the tensors' shapes tell. */
typedef struct {
    uint64_t layers, width, vocabulary, mlp_width, query_rows, key_rows;
    bool has_head;
} llama_sizes;

typedef struct {
    uint32_t layers, width, heads, kv_heads, context;
    double theta, rope_factor; /* the factor is 0 without scaling */
    double epsilon;
    uint32_t head_size, window; /* the window is 0 if attention has none */
} llama_params;

/* 0 unless the checkpoint has such a matrix. */
static uint64_t side_of(const checkpoint *source, const char *name, uint32_t axis) {
    const source_tensor *tensor = checkpoint_find(source, name);
    return tensor && tensor->shape.rank == 2 ? tensor->shape.sides[axis] : 0;
}

static bool measure_llama(checkpoint *source, llama_sizes *sizes) {
    *sizes = (llama_sizes){.width = side_of(source, "tok_embeddings.weight", 1),
                           .vocabulary = side_of(source, "tok_embeddings.weight", 0),
                           .mlp_width = side_of(source, "layers.0.feed_forward.w1.weight", 0),
                           .query_rows = side_of(source, "layers.0.attention.wo.weight", 1),
                           .key_rows = side_of(source, "layers.0.attention.wk.weight", 0),
                           .has_head = checkpoint_find(source, "output.weight") != NULL};
    uint64_t fused_rows = side_of(source, "layers.0.attention.wqkv.weight", 0);
    if (fused_rows > sizes->query_rows) sizes->key_rows = (fused_rows - sizes->query_rows) / 2;
    for (size_t i = 0; i < source->tensors.count; i++) {
        const char *name = source->tensors.items[i].name;
        sizes->layers += text_starts_with(name, "layers.") && text_ends_with(name, ".attention.wo.weight");
    }
    return sizes->width && sizes->mlp_width && sizes->query_rows;
}

static bool check_against_sizes(const llama_params *params, const llama_sizes *sizes, qerror *err) {
    const struct {
        const char *what;
        uint64_t expected, found;
    } facts[] = {
        {"layers", params->layers, sizes->layers},
        {"query rows", (uint64_t)params->heads * params->head_size, sizes->query_rows},
        {"key rows", (uint64_t)params->kv_heads * params->head_size, sizes->key_rows},
        {"embedding columns", params->width, sizes->width},
    };
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        if (facts[i].expected != facts[i].found)
            return fail(err, "expected %" PRIu64 " %s, and the weights have %" PRIu64, facts[i].expected, facts[i].what,
                        facts[i].found);
    return true;
}

/* params.json only says that RoPE is scaled. Llama 3.2 alone has the factor 32, and its widths are its own. */
static bool find_rope_factor(llama_params *params, qerror *err) {
    static const uint32_t factors[][2] = {{2048, 32}, {3072, 32}, {4096, 8}, {8192, 8}, {16384, 8}};
    for (size_t i = 0; i < COUNT_OF(factors); i++)
        if (factors[i][0] == params->width) params->rope_factor = factors[i][1];
    return params->rope_factor != 0 ||
           fail(err, "\"use_scaled_rope\" gives no factor, and the model has no width of Llama 3's; add "
                     "\"rope_scaling_factor\": 8 for Llama 3.1 and 3.3, or 32 for 3.2");
}

/* The context of the release that such params come from. It limits a text's length, and changes no result. */
static uint32_t usual_context(const cJSON *json, const llama_params *params) {
    if (params->rope_factor != 0) return SCALED_CONTEXT;
    if (json_member(json, "head_dim")) return MISTRAL_CONTEXT;
    return params->theta == 5e5 ? LLAMA3_CONTEXT : params->theta == 1e6 ? CODE_LLAMA_CONTEXT : LLAMA2_CONTEXT;
}

static bool read_positions(const cJSON *json, llama_params *params, qerror *err) {
    static const char *const not_implemented[] = {"yarn", "llama_4_scaling", "rope_high_freq_factor"};
    for (size_t i = 0; i < COUNT_OF(not_implemented); i++)
        if (json_member(json, not_implemented[i]))
            return fail(err, "\"%s\" is not implemented here; pack the Hugging Face release of the model",
                        not_implemented[i]);
    bool is_scaled = false;
    if (!json_get_number(json, "rope_theta", 1, 1e12, &params->theta, err) ||
        !json_get_bool(json, "use_scaled_rope", &is_scaled, err))
        return false;
    if (is_scaled && !(json_member(json, "rope_scaling_factor")
                           ? json_get_number(json, "rope_scaling_factor", 1, 1e9, &params->rope_factor, err)
                           : find_rope_factor(params, err)))
        return false;
    params->context = usual_context(json, params);
    return json_get_u32(json, "max_seq_len", 1, MAX_CONTEXT, &params->context, err) &&
           json_get_u32(json, "max_position_embeddings", 1, MAX_CONTEXT, &params->context, err) &&
           json_get_u32(json, "sliding_window", 1, MAX_CONTEXT, &params->window, err);
}

/* What is left out has the value that Meta's code gives it. */
static bool read_params(const cJSON *json, const llama_sizes *sizes, llama_params *params, qerror *err) {
    *params = (llama_params){.theta = 1e4, .epsilon = 1e-5};
    if (!json_need_u32(json, "dim", 1, MAX_WIDTH, &params->width, err) ||
        !json_need_u32(json, "n_layers", 1, MAX_LAYERS, &params->layers, err) ||
        !json_need_u32(json, "n_heads", 1, MAX_HEADS, &params->heads, err))
        return false;
    params->kv_heads = params->heads;
    params->head_size = params->width / params->heads;
    if (!json_get_u32(json, "n_kv_heads", 1, MAX_HEADS, &params->kv_heads, err) ||
        !json_get_u32(json, "head_dim", 1, MAX_HEAD_SIZE, &params->head_size, err) ||
        !json_get_number(json, "norm_eps", 0, 1, &params->epsilon, err) || !read_positions(json, params, err))
        return false;
    return check_against_sizes(params, sizes, err) || fail_in(err, "it is another model's, or a shard is missing");
}

typedef struct {
    const char *name;
    uint32_t vocabulary, layers, width, heads, kv_heads, context;
    double theta, rope_factor;
} named_model;

/* gpt-fast's rule: the longest of its names that the folder's name contains, in any case. */
static const named_model *model_named(const char *folder_name) {
    static const named_model models[] = {
        {"stories15M", 32000, 6, 288, 6, 6, 2048, 1e4, 0},
        {"stories110M", 32000, 12, 768, 12, 12, 2048, 1e4, 0},
        {"7B", 32000, 32, 4096, 32, 32, LLAMA2_CONTEXT, 1e4, 0},
        {"13B", 32000, 40, 5120, 40, 40, LLAMA2_CONTEXT, 1e4, 0},
        {"30B", 32000, 60, 6656, 52, 52, 2048, 1e4, 0},
        {"70B", 32000, 80, 8192, 64, 8, LLAMA2_CONTEXT, 1e4, 0},
        {"CodeLlama-7b-Python", 32000, 32, 4096, 32, 32, CODE_LLAMA_CONTEXT, 1e6, 0},
        {"CodeLlama-13b-Python", 32000, 40, 5120, 40, 40, CODE_LLAMA_CONTEXT, 1e6, 0},
        {"34B", 32000, 48, 8192, 64, 8, CODE_LLAMA_CONTEXT, 1e6, 0},
        {"Mistral-7B", 32000, 32, 4096, 32, 8, 4096, 1e4, 0}, /* up to where its sliding window starts */
        {"Mistral-7B-v0.2", 32000, 32, 4096, 32, 8, MISTRAL_CONTEXT, 1e6, 0},
        {"Mistral-7B-Instruct-v0.2", 32000, 32, 4096, 32, 8, MISTRAL_CONTEXT, 1e6, 0},
        {"Llama-3-8B", 128256, 32, 4096, 32, 8, LLAMA3_CONTEXT, 5e5, 0},
        {"Llama-3-70B", 128256, 80, 8192, 64, 8, LLAMA3_CONTEXT, 5e5, 0},
        {"Llama-3.1-8B", 128256, 32, 4096, 32, 8, SCALED_CONTEXT, 5e5, 8},
        {"Llama-3.1-70B", 128256, 80, 8192, 64, 8, SCALED_CONTEXT, 5e5, 8},
        {"Llama-3.1-405B", 128256, 126, 16384, 128, 8, SCALED_CONTEXT, 5e5, 8},
        {"Llama-3.2-1B", 128256, 16, 2048, 32, 8, SCALED_CONTEXT, 5e5, 32},
        {"Llama-3.2-3B", 128256, 28, 3072, 24, 8, SCALED_CONTEXT, 5e5, 32},
        {"Llama-3.3-70B", 128256, 80, 8192, 64, 8, SCALED_CONTEXT, 5e5, 8},
    };
    const named_model *best = NULL;
    for (size_t i = 0; i < COUNT_OF(models); i++)
        if (strcasestr(folder_name, models[i].name) && (!best || strlen(models[i].name) > strlen(best->name)))
            best = &models[i];
    return best;
}

/* A name as short as "7B" fits many models, so every size has to agree. */
static bool params_from_folder_name(const char *folder, const llama_sizes *sizes, llama_params *params, qerror *err) {
    char resolved[PATH_MAX];
    const named_model *model = model_named(basename(realpath(folder, resolved) ? resolved : folder));
    if (!model)
        return fail(err, "the weights do not tell their head size or RoPE base, and the folder is not named after a "
                         "model that gpt-fast knows; " ADD_A_CONFIG);
    *params = (llama_params){model->layers,      model->width,    model->heads,
                             model->kv_heads,    model->context,  model->theta,
                             model->rope_factor, .epsilon = 1e-5, .head_size = model->width / model->heads};
    return (model->vocabulary == sizes->vocabulary && check_against_sizes(params, sizes, err)) ||
           fail(err, "the folder is named after gpt-fast's %s, but the weights have other sizes; " ADD_A_CONFIG,
                model->name);
}

static bool find_params(checkpoint *source, const llama_sizes *sizes, llama_params *params, qerror *err) {
    cJSON *file;
    bool ok = checkpoint_read_json(source, "params.json", &file, err);
    if (ok && file)
        ok = read_params(file, sizes, params, err) || fail_in(err, "%s", checkpoint_file(source, "params.json"));
    else if (ok && json_member(source->model_args, "n_heads"))
        ok = read_params(source->model_args, sizes, params, err) ||
             fail_in(err, "%s: model_args", source->shards[0].path);
    else if (ok)
        ok = params_from_folder_name(source->folder, sizes, params, err) || fail_in(err, "%s", source->folder);
    cJSON_Delete(file);
    return ok;
}

static cJSON *make_config(const llama_params *params, const llama_sizes *sizes) {
    cJSON *config = must(cJSON_CreateObject());
    cJSON_AddNumberToObject(config, "hidden_size", params->width);
    cJSON_AddNumberToObject(config, "num_hidden_layers", params->layers);
    cJSON_AddNumberToObject(config, "num_attention_heads", params->heads);
    cJSON_AddNumberToObject(config, "num_key_value_heads", params->kv_heads);
    cJSON_AddNumberToObject(config, "head_dim", params->head_size);
    cJSON_AddNumberToObject(config, "intermediate_size", (double)sizes->mlp_width);
    cJSON_AddNumberToObject(config, "vocab_size", (double)sizes->vocabulary);
    cJSON_AddNumberToObject(config, "max_position_embeddings", params->context);
    cJSON_AddNumberToObject(config, "rms_norm_eps", params->epsilon);
    cJSON_AddNumberToObject(config, "rope_theta", params->theta);
    if (params->window) cJSON_AddNumberToObject(config, "sliding_window", params->window);
    if (params->rope_factor == 0) return config;
    cJSON *scaling = cJSON_AddObjectToObject(config, "rope_scaling");
    cJSON_AddStringToObject(scaling, "rope_type", "llama3");
    cJSON_AddNumberToObject(scaling, "factor", params->rope_factor);
    cJSON_AddNumberToObject(scaling, "low_freq_factor", 1);
    cJSON_AddNumberToObject(scaling, "high_freq_factor", 4);
    cJSON_AddNumberToObject(scaling, "original_max_position_embeddings", LLAMA3_CONTEXT);
    return config;
}

static void set_member(cJSON *object, const char *key, cJSON *value) {
    cJSON_DeleteItemFromObjectCaseSensitive(object, key);
    cJSON_AddItemToObject(object, key, must(value));
}

bool meta_config_provide(checkpoint *source, qerror *err) {
    llama_sizes sizes;
    if (!measure_llama(source, &sizes)) return true;
    if (!json_member(source->config, "num_attention_heads")) {
        llama_params params;
        if (!find_params(source, &sizes, &params, err)) return false;
        cJSON_Delete(source->config);
        source->config = make_config(&params, &sizes);
    }
    /* Mistral's family is Llama's with a window. */
    if (!json_text(source->config, "model_type"))
        set_member(source->config, "model_type",
                   cJSON_CreateString(json_member(source->config, "sliding_window") ? "mistral" : "llama"));
    set_member(source->config, "tie_word_embeddings", cJSON_CreateBool(!sizes.has_head));
    return true;
}
