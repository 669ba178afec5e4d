#include "tests/support/tiny_model.h"

#include "common/half.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <math.h>

const char *const tiny_names[TINY_KINDS] = {"llama", "tied_llama", "gpt2"};

float random_normal(random_state *random) {
    uint64_t bits = random_next(random);
    int sum = 0;
    for (int i = 0; i < 4; i++, bits >>= 16)
        sum += (int)(bits & 0xffff) - 0x8000;
    return (float)sum / 37837;
}

tensor_shape shape_of(uint64_t first, uint64_t second, uint64_t third) {
    return (tensor_shape){third    ? 3
                          : second ? 2
                                   : 1,
                          {first, second, third},
                          first * MAX_OF(second, 1) * MAX_OF(third, 1)};
}

static cJSON *parse(const char *json) {
    qerror err;
    cJSON *value = json_parse(json, strlen(json), &err);
    assert_ok(value);
    return value;
}

tiny_model *tiny_model_from_config(const char *config) {
    tiny_model *tiny = must_alloc(1, sizeof *tiny);
    tiny->config = parse(config);
    return tiny;
}

tiny_tensor *tiny_model_add(tiny_model *tiny, const char *name, const char *type, tensor_shape shape, float mean,
                            float deviation) {
    assert_that(tiny->count < MAX_TINY_TENSORS, "too many tensors");
    tiny_tensor *tensor = &tiny->tensors[tiny->count++];
    *tensor = (tiny_tensor){arena_format(&tiny->memory, "%s", name), type, shape,
                            arena_alloc(&tiny->memory, shape.elements, sizeof(float))};
    for (size_t i = 0; i < shape.elements; i++)
        tensor->values[i] = mean + deviation * random_normal(&tiny->random);
    return tensor;
}

typedef struct {
    tiny_model *tiny;
    const char *type, *prefix;
    bool has_biases, transposed;
} layer_style;

static void add_parameter(layer_style style, const char *module_name, const char *parameter, tensor_shape shape,
                          float mean, float deviation) {
    const char *name = arena_format(&style.tiny->memory, "%s%s.%s", style.prefix, module_name, parameter);
    tiny_model_add(style.tiny, name, style.type, shape, mean, deviation);
}

static void add_linear(layer_style style, const char *name, uint32_t rows, uint32_t columns) {
    add_parameter(style, name, "weight", style.transposed ? shape_of(columns, rows, 0) : shape_of(rows, columns, 0), 0,
                  1.2F / sqrtf((float)columns));
    if (style.has_biases) add_parameter(style, name, "bias", shape_of(rows, 0, 0), 0, 0.3F);
}

static void add_norm(layer_style style, const char *name, uint32_t width, bool has_bias) {
    add_parameter(style, name, "weight", shape_of(width, 0, 0), 1, 0.4F);
    if (has_bias) add_parameter(style, name, "bias", shape_of(width, 0, 0), 0, 0.3F);
}

static uint32_t setting_of(const tiny_model *tiny, const char *key) {
    return (uint32_t)cJSON_GetNumberValue(json_member(tiny->config, key));
}

static tiny_model *make_llama(const char *config, const char *type, uint32_t head_size) {
    tiny_model *tiny = tiny_model_from_config(config);
    uint32_t width = setting_of(tiny, "hidden_size"), mlp = setting_of(tiny, "intermediate_size");
    uint32_t queries = setting_of(tiny, "num_attention_heads") * head_size;
    uint32_t keys = setting_of(tiny, "num_key_value_heads") * head_size;
    layer_style outer = {tiny, type, "", false, false};
    add_linear(outer, "model.embed_tokens", TINY_VOCABULARY, width);
    for (int layer = 0; layer < 2; layer++) {
        layer_style style = {tiny, type, arena_format(&tiny->memory, "model.layers.%d.", layer),
                             json_member(tiny->config, "mlp_bias") != NULL, false};
        add_norm(style, "input_layernorm", width, false);
        add_linear(style, "self_attn.q_proj", queries, width);
        add_linear(style, "self_attn.k_proj", keys, width);
        add_linear(style, "self_attn.v_proj", keys, width);
        add_linear(style, "self_attn.o_proj", width, queries);
        add_norm(style, "post_attention_layernorm", width, false);
        add_linear(style, "mlp.gate_proj", mlp, width);
        add_linear(style, "mlp.up_proj", mlp, width);
        add_linear(style, "mlp.down_proj", width, mlp);
    }
    add_norm(outer, "model.norm", width, false);
    if (!json_member(tiny->config, "tie_word_embeddings")) add_linear(outer, "lm_head", TINY_VOCABULARY, width);
    return tiny;
}

static tiny_model *make_gpt2(void) {
    tiny_model *tiny =
        tiny_model_from_config("{\"model_type\": \"gpt2\", \"n_embd\": 57, \"n_head\": 3, \"n_layer\": 2,"
                               "\"n_positions\": 160, \"vocab_size\": 301, \"n_inner\": null}");
    const uint32_t width = 57;
    layer_style outer = {tiny, "F32", "", false, false};
    add_linear(outer, "wte", TINY_VOCABULARY, width);
    add_linear(outer, "wpe", TINY_CONTEXT, width);
    for (int layer = 0; layer < 2; layer++) {
        layer_style style = {tiny, "F32", arena_format(&tiny->memory, "h.%d.", layer), true, true};
        add_norm(style, "ln_1", width, true);
        add_parameter(style, "attn", "bias", shape_of(1, 4, 4), 1, 0);
        add_linear(style, "attn.c_attn", 3 * width, width);
        add_linear(style, "attn.c_proj", width, width);
        add_norm(style, "ln_2", width, true);
        add_linear(style, "mlp.c_fc", 4 * width, width);
        add_linear(style, "mlp.c_proj", width, 4 * width);
    }
    add_norm(outer, "ln_f", width, true);
    return tiny;
}

#define LLAMA_BASICS \
    "\"model_type\": \"llama\", \"num_hidden_layers\": 2, \"vocab_size\": 301, \"max_position_embeddings\": 160,"

tiny_model *tiny_model_make(tiny_kind kind) {
    if (kind == TINY_GPT2) return make_gpt2();
    if (kind == TINY_LLAMA)
        return make_llama("{" LLAMA_BASICS
                          "\"hidden_size\": 72, \"intermediate_size\": 200, \"num_attention_heads\": 6,"
                          "\"num_key_value_heads\": 2, \"attention_bias\": true, \"mlp_bias\": true,"
                          "\"rms_norm_eps\": 0.01, \"torch_dtype\": \"bfloat16\", \"rope_theta\": 500.0,"
                          "\"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": 8.0, \"low_freq_factor\": 1.0,"
                          "\"high_freq_factor\": 4.0, \"original_max_position_embeddings\": 64}}",
                          "BF16", 12);
    return make_llama(
        "{" LLAMA_BASICS "\"hidden_size\": 140, \"intermediate_size\": 90, \"num_attention_heads\": 2,"
        "\"num_key_value_heads\": 1, \"head_dim\": 64, \"tie_word_embeddings\": true, \"dtype\": \"float16\","
        "\"rope_parameters\": {\"rope_type\": \"linear\", \"factor\": 2.5, \"rope_theta\": 2000.0}}",
        "F16", 64);
}

const char *const tiny_families[] = {
    "opt",          "opt_post_norm", "mistral",       "mixtral",       "mixtral_fused", "qwen2",
    "qwen3",        "qwen3_moe",     "phi3",          "smollm3",       "gemma2",        "gemma3_text",
    "gemma3",       "aria",          "aria_fused",    "aria_original", "baichuan_7b",   "baichuan_13b",
    "baichuan2_7b", "baichuan2_13b", "hunyuan_image", "meta",          "gpt_fast",      NULL};

tiny_model *tiny_family_make(const char *name) {
    qerror err;
    tiny_model *tiny = must_alloc(1, sizeof *tiny);
    cJSON *fixture = json_read_object(arena_format(&tiny->memory, "tests/data/families/%s.json", name), &err);
    assert_ok(fixture);
    tiny->config = cJSON_DetachItemFromObject(fixture, "config");
    const cJSON *entry;
    cJSON_ArrayForEach(entry, json_member(fixture, "tensors")) {
        tensor_shape shape;
        assert_ok(shape_from_json(entry, &shape, &err));
        bool is_gain = shape.rank == 1 && !text_ends_with(entry->string, "bias");
        tiny_model_add(tiny, entry->string, "F32", shape, is_gain,
                       shape.rank == 1 ? 0.35F : 1.2F / sqrtf((float)shape.sides[shape.rank - 1]));
    }
    cJSON_Delete(fixture);
    return tiny;
}

tiny_tensor *tiny_model_find(tiny_model *tiny, const char *name) {
    size_t i = 0;
    while (i < tiny->count && strcmp(tiny->tensors[i].name, name) != 0)
        i++;
    assert_that(i < tiny->count, "no tensor %s", name);
    return &tiny->tensors[i];
}

void tiny_model_remove(tiny_model *tiny, const char *name) {
    tiny_tensor *removed = tiny_model_find(tiny, name);
    *removed = tiny->tensors[--tiny->count];
}

void tiny_model_set(tiny_model *tiny, const char *key, const char *json) {
    cJSON_DeleteItemFromObjectCaseSensitive(tiny->config, key);
    cJSON_AddItemToObject(tiny->config, key, parse(json));
}

static void append_values(buffer *data, const tiny_tensor *tensor) {
    const dtype *type = dtype_named(tensor->type);
    for (size_t i = 0; i < tensor->shape.elements; i++) {
        float value = tensor->values[i];
        uint64_t bits = !type->is_float            ? (uint64_t)(int64_t)value
                        : type->codes == CODES_F32 ? bits_of_float(value)
                        : type->codes == CODES_F16 ? f16_of_float(value)
                                                   : bf16_of_float(value);
        buffer_append(data, &bits, type->bytes);
    }
}

static void save_json(cJSON *value, const char *path) {
    buffer text = {0};
    json_append_and_delete(&text, value);
    write_text(path, text.data);
    buffer_free(&text);
}

static void save_shard(tiny_model *tiny, size_t shard, size_t shards, const char *folder, cJSON *weight_map) {
    const char *name = shards > 1 ? arena_format(&tiny->memory, "model-%zu.safetensors", shard) : "model.safetensors";
    cJSON *header = cJSON_CreateObject();
    buffer data = {0}, file = {0};
    for (size_t i = shard; i < tiny->count; i += shards) {
        const tiny_tensor *tensor = &tiny->tensors[i];
        double range[2] = {(double)data.size};
        append_values(&data, tensor);
        range[1] = (double)data.size;
        cJSON *entry = cJSON_AddObjectToObject(header, tensor->name);
        cJSON_AddStringToObject(entry, "dtype", tensor->type);
        cJSON_AddItemToObject(entry, "shape", shape_to_json(&tensor->shape));
        cJSON_AddItemToObject(entry, "data_offsets", cJSON_CreateDoubleArray(range, 2));
        cJSON_AddStringToObject(weight_map, tensor->name, name);
    }
    buffer_extend(&file, sizeof(uint64_t));
    json_append_and_delete(&file, header);
    memcpy(file.data, &(uint64_t){file.size - sizeof(uint64_t)}, sizeof(uint64_t));
    buffer_append(&file, data.data, data.size);
    write_file(arena_format(&tiny->memory, "%s/%s", folder, name), file.data, file.size);
    buffer_free(&data);
    buffer_free(&file);
}

const char *tiny_model_save(tiny_model *tiny, const char *folder, size_t shards) {
    cJSON *index = cJSON_CreateObject(), *weight_map = cJSON_AddObjectToObject(index, "weight_map");
    for (size_t shard = 0; shard < shards; shard++)
        save_shard(tiny, shard, shards, folder, weight_map);
    if (shards > 1)
        save_json(index, arena_format(&tiny->memory, "%s/model.safetensors.index.json", folder));
    else
        cJSON_Delete(index);
    save_json(tiny->config, arena_format(&tiny->memory, "%s/config.json", folder));
    arena_free(&tiny->memory);
    free(tiny);
    return folder;
}

static void write_byte_tokenizer(const char *path) {
    buffer text = {0};
    buffer_append_text(&text, "{\"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
                              "\"decoder\": {\"type\": \"ByteLevel\"}, \"truncation\": {\"max_length\": 2},"
                              "\"added_tokens\": [{\"id\": 256, \"content\": \"<b>\", \"special\": true},"
                              "{\"id\": 257, \"content\": \"<e>\", \"special\": true}],"
                              "\"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {");
    for (unsigned byte = 0, moved = 256; byte < 256; byte++) {
        bool is_printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
        buffer_printf(&text, "%s\"\\u%04x\": %u", byte ? "," : "", is_printable ? byte : moved++, byte);
    }
    buffer_append_text(&text, "}}}");
    write_text(path, text.data);
    buffer_free(&text);
}

const char *add_byte_tokenizer(const char *folder) {
    arena memory = {0};
    write_byte_tokenizer(arena_format(&memory, "%s/tokenizer.json", folder));
    write_text(arena_format(&memory, "%s/tokenizer_config.json", folder),
               "{\"bos_token\": {\"content\": \"<b>\"}, \"eos_token\": \"<e>\", \"chat_template\": \"{{ bos_token }}"
               "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}"
               "{% if add_generation_prompt %}a{% endif %}\"}");
    arena_free(&memory);
    return folder;
}

void tiny_prompt(int32_t tokens[TINY_PROMPT_TOKENS]) {
    for (int32_t i = 0; i < TINY_PROMPT_TOKENS; i++)
        tokens[i] = (i * i + 7 * i + 300) % TINY_VOCABULARY;
}

bool pack_for_goal(const char *folder, const char *rules_json, pack_goal goal, const char *path,
                   const pack_options *options, qerror *err) {
    cJSON *map = parse(rules_json);
    rule_set rules;
    packer job = {0};
    bool ok = rules_from_json(&rules, map, err) &&
              pack_plan(&job, folder, &(pack_request){&rules, .goal = goal}, err) &&
              pack_write(&job, path, options, err);
    pack_free(&job);
    rules_free(&rules);
    cJSON_Delete(map);
    return ok;
}

bool pack_with_options(const char *folder, const char *rules_json, const char *path, const pack_options *options,
                       qerror *err) {
    return pack_for_goal(folder, rules_json, (pack_goal){0}, path, options, err);
}

bool pack_with_rules(const char *folder, const char *rules_json, const char *path, qerror *err) {
    return pack_with_options(folder, rules_json, path, &(pack_options){.calibration_tokens = 2 * TINY_CONTEXT + 7},
                             err);
}

static const char *save_and_pack(tiny_model *tiny, const char *name, const char *rules_json) {
    qerror err;
    const char *folder = tiny_model_save(tiny, scratch_path("%s", name), 1), *path = scratch_path("%s.qm", name);
    assert_ok(pack_with_rules(folder, rules_json, path, &err));
    return path;
}

const char *pack_tiny(tiny_kind kind, const char *rules_json) {
    return save_and_pack(tiny_model_make(kind), tiny_names[kind], rules_json);
}

const char *pack_tiny_family(const char *name, const char *rules_json) {
    return save_and_pack(tiny_family_make(name), name, rules_json);
}
