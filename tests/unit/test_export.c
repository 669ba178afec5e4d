/* Exports to other libraries' formats: what is refused, and what no loader is needed to check. */
#include "common/half.h"
#include "format/decode.h"
#include "format/encode.h"
#include "format/export/config_edit.h"
#include "format/export/export.h"
#include "format/export/module_names.h"
#include "format/export/repack.h"
#include "format/foreign.h"
#include "format/writer.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/tiny_model.h"

#define LAYER "model.layers.0."
#define QUERIES LAYER "self_attn.q_proj"

static const export_target *const targets[] = {&compressed_tensors_target, &bitsandbytes_target, &awq_target,
                                               &gptq_target, &quanto_target};

static qerror err;

static void add_matrix(tiny_model *tiny, const char *name, uint64_t rows, uint64_t columns) {
    tiny_model_add(tiny, name, "BF16", shape_of(rows, columns, 0), columns ? 0 : 1, 0.05F);
}

/* Its sizes suit every target, and groups of 128 do not divide its width. */
static int save_llama(void **) {
    tiny_model *tiny = tiny_model_from_config(
        "{\"model_type\": \"llama\", \"hidden_size\": 192, \"intermediate_size\": 256, \"num_hidden_layers\": 1,"
        "\"num_attention_heads\": 6, \"num_key_value_heads\": 1, \"vocab_size\": 32, \"dtype\": \"bfloat16\"}");
    add_matrix(tiny, "model.embed_tokens.weight", 32, 192);
    add_matrix(tiny, LAYER "input_layernorm.weight", 192, 0);
    add_matrix(tiny, QUERIES ".weight", 192, 192);
    add_matrix(tiny, LAYER "self_attn.k_proj.weight", 32, 192);
    add_matrix(tiny, LAYER "self_attn.v_proj.weight", 32, 192);
    add_matrix(tiny, LAYER "self_attn.o_proj.weight", 192, 192);
    add_matrix(tiny, LAYER "post_attention_layernorm.weight", 192, 0);
    add_matrix(tiny, LAYER "mlp.gate_proj.weight", 256, 192);
    add_matrix(tiny, LAYER "mlp.up_proj.weight", 256, 192);
    add_matrix(tiny, LAYER "mlp.down_proj.weight", 192, 256);
    add_matrix(tiny, "model.norm.weight", 192, 0);
    add_matrix(tiny, "lm_head.weight", 32, 192);
    tiny_model_save(tiny, scratch_path("even"), 1);
    return 0;
}

static const char *pack_llama(const char *rules) {
    assert_ok(pack_with_rules(scratch_path("even"), rules, scratch_path("even.qm"), &err));
    return scratch_path("even.qm");
}

static const char *by_default(const char *name) {
    static char rules[80];
    snprintf(rules, sizeof rules, "{\"_default\": \"%s\"}", name);
    return rules;
}

static bool can_export(const char *path, const export_target *target) {
    qfile *file = qfile_open(path, &err);
    assert_ok(file);
    export_plan plan;
    bool ok = export_plan_make(&plan, file, target, &err);
    export_plan_free(&plan);
    qfile_close(file);
    return ok;
}

TEST(a_refusal_names_a_scheme_that_is_held) {
    static const struct {
        const char *scheme, *nearest[COUNT_OF(targets)]; /* NULL where it is held */
    } cases[] = {
        {"codebook-4-32", {"uintx-4-32", "nf4", "uintx-4-32", "uintx-4-32", "qint4"}},
        {"gptq-codebook-3-64", {"gptq-3-64", "nf4", "gptq-4-64", "gptq-3-64", "qint4"}},
        {"int4wo-64-hqq", {"uintx-4-64", "nf4", "uintx-4-64", "uintx-4-64", "qint4"}},
        {"awq-uint4-128-hqq", {"awq-uint4-128", "nf4", "awq-uint4-128", "awq-uint4-128", "qint4"}},
        {"uintx-4-256", {NULL, "nf4", NULL, NULL, NULL}},
        {"uintx-4-32-rot", {"uintx-4-32", "nf4", "uintx-4-32", "uintx-4-32", "qint4"}},
        {"uintx-1-32", {NULL, "nf4", "uintx-4-32", "uintx-2-32", "qint2"}},
        {"uintx-6", {NULL, "llm-int8", "uintx-4", "uintx-8", "int8wo"}},
        {"int8wo", {NULL, "llm-int8", "uintx-4", NULL, NULL}},
        {"int8wo-64", {NULL, "llm-int8", "uintx-4-64", NULL, "int8wo"}},
        {"qint2", {"uintx-2-32", "nf4", "uintx-4-32", "uintx-2-32", NULL}},
        {"nf4", {"uintx-4-64", NULL, "uintx-4-64", "uintx-4-64", "qint4"}},
        {"fp4-rot", {"uintx-4-64", "fp4", "uintx-4-64", "uintx-4-64", "qint4"}},
        {"fp6", {"float8wo", "llm-int8", "uintx-4", "uintx-8", "float8wo"}},
        {"float8dq-row", {NULL, "llm-int8", "uintx-4", "uintx-8", "float8wo"}},
        {"llm-int8", {"int8dq", NULL, "uintx-4", "uintx-8", "int8wo"}},
        {"int8dq_prefill_wo_decode", {"int8dq", "llm-int8", "uintx-4", "uintx-8", "int8wo"}},
        {"marlin_qqq", {NULL, "nf4", "uintx-4-128", "uintx-4-128", "qint4"}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pack_llama(by_default(cases[i].scheme));
        for (size_t t = 0; t < COUNT_OF(targets); t++) {
            const char *nearest = cases[i].nearest[t], *name = targets[t]->name;
            assert_that(can_export(scratch_path("even.qm"), targets[t]) == !nearest, "%s as %s", cases[i].scheme, name);
            if (!nearest) continue;
            assert_contains(err.message, LAYER);
            assert_that(strcmp(strrchr(err.message, ' ') + 1, nearest) == 0, "not %s: %s", nearest, err.message);
            assert_ok(pack_with_rules(scratch_path("even"), by_default(nearest), scratch_path("near.qm"), &err));
            assert_ok(can_export(scratch_path("near.qm"), targets[t]));
        }
    }
}

TEST(mixtures_that_a_loader_would_misread_are_refused) {
    const char *path = pack_llama("{\"_default\": \"uintx-4-64\", \"*.down_proj\": \"uintx-8-64\"}");
    assert_fails(can_export(path, &gptq_target), "one width for all layers; the nearest scheme for both is uintx-4-64");
    path = pack_llama("{\"_default\": \"nf4\", \"*.down_proj\": \"llm-int8\"}");
    assert_fails(can_export(path, &bitsandbytes_target), "the nearest scheme for both is llm-int8");
    path = pack_llama("{\"_default\": \"awq-uint4-64\", \"*.up_proj\": null}");
    assert_fails(can_export(path, &awq_target), "no column scales; the nearest scheme that it can hold is gptq-4-64");
    assert_fails(can_export(pack_llama(by_default("none")), &awq_target), "no linear layer is quantized");
}

TEST(models_that_a_loader_would_not_open_are_refused) {
    const export_target *compressed = &compressed_tensors_target;
    const char *int8 = "{\"_default\": \"int8wo\"}";
    assert_fails(can_export(pack_tiny(TINY_GPT2, int8), compressed), "Conv1D");
    assert_fails(can_export(pack_tiny(TINY_LLAMA, int8), &gptq_target), "multiples of 32");
    assert_fails(can_export(pack_tiny(TINY_LLAMA, by_default("uintx-4-32")), compressed), "can hold is uintx-4");
    assert_fails(can_export(pack_tiny(TINY_LLAMA, by_default("nf4")), &bitsandbytes_target), "can hold is llm-int8");
    assert_fails(can_export(pack_tiny_family("meta", int8), compressed), "Meta's layout");
    assert_fails(can_export(pack_tiny_family("gemma3", int8), &quanto_target), "would not find language_model.");
    assert_fails(can_export(pack_tiny_family("mixtral_fused", int8), compressed), "several experts");
    assert_fails(can_export(pack_tiny_family("mixtral", int8), &quanto_target), "quantized experts");
    assert_fails(can_export(pack_tiny_family("mixtral", by_default("uintx-4")), compressed), "can hold is intx-4");
    assert_fails(
        can_export(pack_tiny_family("mixtral", "{\"_default\": \"int8wo\", \"*.w2\": \"intx-4\"}"), compressed),
        "one scheme for all experts");
    assert_fails(
        can_export(pack_tiny_family("mixtral", "{\"_default\": \"int8wo\", \"*.experts.*\": null}"), compressed),
        "all experts for quantized");
}

typedef void matrix_change(const matrix_layout *layout, uint8_t *matrix);

/* Copies a file with other bytes for the queries, which may be reordered as well. */
static const char *with_changed_queries(const char *path, bool reordered, matrix_change *change) {
    qfile *file = qfile_open(path, &err);
    assert_ok(file);
    size_t count;
    const qtensor *old = qfile_tensors(file, &count);
    qtensor *tensors = memcpy(must_alloc(count, sizeof *old), old, count * sizeof *old);
    for (qtensor *tensor = tensors; reordered && tensor < tensors + count; tensor++) {
        if (!strstr(tensor->name, "self_attn") || strstr(tensor->name, "o_proj")) continue;
        matrix_layout *layout = &tensor->layout;
        layout->encoding.reordered = true;
        assert_ok(matrix_layout_init(layout, layout->encoding, layout->rows, layout->columns, &err) &&
                  tensor_measure(tensor, &err));
    }
    qwriter writer = {0};
    assert_ok(qwriter_open(&writer, scratch_path("changed.qm"), place_tensors(tensors, count), &err));
    for (size_t i = 0; i < count; i++) {
        uint8_t *bytes = must_alloc(tensors[i].bytes, 1);
        memcpy(bytes + tensors[i].bytes - old[i].bytes, qfile_data(file, old[i].offset), old[i].bytes);
        if (tensors[i].layout.encoding.reordered || strstr(tensors[i].name, QUERIES)) change(&tensors[i].layout, bytes);
        assert_ok(qwriter_put(&writer, tensors[i].offset, bytes, tensors[i].bytes, &err));
        free(bytes);
    }
    static const char *const sections[] = {SECTION_MAP, SECTION_PROVENANCE, SECTION_DECODER, "file:config.json"};
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        assert_ok(qwriter_add_json(&writer, sections[i], qfile_read_json(file, sections[i], &err), &err));
    assert_ok(qwriter_commit(&writer, tensors, count, &(uint64_t){0}, &err));
    qwriter_free(&writer);
    free(tensors);
    qfile_close(file);
    return scratch_path("changed.qm");
}

static void store_first_grid(const matrix_layout *layout, uint8_t *matrix, float scale, uint32_t zero) {
    panel_store_scale(layout, matrix + layout->prefix_bytes, 0, 0,
                      zero_point_entry(scale, zero, layout->encoding.bits));
}

static void give_tiny_scale(const matrix_layout *layout, uint8_t *matrix) {
    store_first_grid(layout, matrix, 0x1.fep-20F, 3);
}

static void give_huge_scale(const matrix_layout *layout, uint8_t *matrix) {
    store_first_grid(layout, matrix, 0x1p16F, 3);
}

static void shuffle_and_give_zero_at_0(const matrix_layout *layout, uint8_t *matrix) {
    store_first_grid(layout, matrix, 0.5F, 0);
    uint32_t *order = (uint32_t *)(void *)(matrix + column_scale_offset(layout));
    for (uint32_t column = 0; column < layout->columns; column++)
        order[column] = (column * 35 + 1) % layout->columns;
}

static void leave_alone(const matrix_layout *, uint8_t *) {
}

TEST(scales_beyond_f16_are_refused_and_those_below_it_reported) {
    const char *path = pack_llama(by_default("uintx-4-64"));
    assert_fails(can_export(with_changed_queries(path, false, give_huge_scale), &awq_target), "its scales are f16");
    assert_ok(can_export(scratch_path("changed.qm"), &compressed_tensors_target));
    with_changed_queries(path, false, give_tiny_scale);
    run(0, "qinfo changed.qm --export tiny-scale --as awq");
    assert_contains(errors.data, "rounded to f16 in 1 of the layers, first in " QUERIES);
    run(0, "qinfo even.qm --export usual-scales --as awq");
    assert_null(strstr(errors.data, "rounded"));
}

/* The data of a tensor in a safetensors file, which must be aligned. */
static const void *tensor_data(const buffer *shard, const char *name) {
    uint64_t header_bytes;
    memcpy(&header_bytes, shard->data, sizeof header_bytes);
    cJSON *header = json_parse(shard->data + sizeof header_bytes, header_bytes, &err);
    const cJSON *entry = json_member(header, name);
    assert_that(entry, "%s is missing", name);
    size_t at = sizeof header_bytes + header_bytes + (size_t)json_member(entry, "data_offsets")->child->valuedouble;
    assert_int_equal(at % dtype_named(json_text(entry, "dtype"))->bytes, 0);
    cJSON_Delete(header);
    return shard->data + at;
}

TEST(gptq_holds_act_order_and_a_zero_point_of_0) {
    enum { SIDE = 192, BITS = 4, FIELDS = 32 / BITS };
    const char *path = pack_llama(by_default("uintx-4-128"));
    assert_fails(can_export(with_changed_queries(path, true, leave_alone), &gptq_target), "each column once");
    path = with_changed_queries(path, true, shuffle_and_give_zero_at_0);
    assert_fails(can_export(path, &awq_target), "act-order");
    assert_fails(can_export(path, &compressed_tensors_target), "act-order");
    run(0, "qinfo changed.qm --export ordered --as gptq && cat ordered/quantize_config.json");
    assert_string_equal(json_text(result, "checkpoint_format"), "gptq_v2");
    assert_true(cJSON_IsTrue(json_member(result, "desc_act")));

    buffer shard = read_file(scratch_path("ordered/model.safetensors"));
    const uint32_t *codes = tensor_data(&shard, QUERIES ".qweight"), *groups = tensor_data(&shard, QUERIES ".g_idx");
    const void *scales = tensor_data(&shard, QUERIES ".scales"), *zeros = tensor_data(&shard, QUERIES ".qzeros");
    qfile *file = qfile_open(path, &err);
    const qtensor *queries = qfile_find_tensor(file, QUERIES ".weight");
    for (uint32_t row = 0; row < SIDE; row++) {
        float ours[SIDE];
        matrix_decode_row(&queries->layout, qfile_data(file, queries->offset), row, ours);
        for (size_t column = 0; column < SIDE; column++) {
            size_t at = (size_t)groups[column] * SIDE + row;
            float code = (float)(codes[column / FIELDS * SIDE + row] >> column % FIELDS * BITS & 15);
            float zero = (float)(word_at(zeros, at / FIELDS) >> at % FIELDS * BITS & 15);
            assert_true(ours[column] == (code - zero) * float_of_f16(half_at(scales, at)));
        }
    }
    qfile_close(file);
    buffer_free(&shard);
}

TEST(grouped_heads_go_back_to_the_order_of_the_source) {
    qfile *file = qfile_open(pack_tiny_family("hunyuan_image", by_default("int8wo")), &err);
    buffer notes = {0};
    assert_ok(file && export_as(file, NULL, scratch_path("floats"), UINT64_MAX, NULL, &err) &&
              export_as(file, &compressed_tensors_target, scratch_path("int8"), UINT64_MAX, &notes, &err));
    buffer floats = read_file(scratch_path("floats/model.safetensors"));
    buffer packed = read_file(scratch_path("int8/model.safetensors"));
    const float *values = tensor_data(&floats, LAYER "self_attn.qkv_proj.weight");
    const uint8_t *codes = tensor_data(&packed, LAYER "self_attn.qkv_proj.weight_packed");
    const void *scales = tensor_data(&packed, LAYER "self_attn.qkv_proj.weight_scale");
    const qtensor *tensor = qfile_find_tensor(file, LAYER "self_attn.qkv_proj.weight");
    assert_true(tensor->source_order.group_queries);
    for (size_t i = 0, columns = tensor->layout.columns; i < tensor->shape.elements; i++) {
        int code = codes[i / columns * ROUND_UP(columns, 4) + i % columns];
        assert_true(values[i] == (float)(code - 128) * float_of_bf16(half_at(scales, i / columns)));
    }
    buffer_free(&floats);
    buffer_free(&packed);
    buffer_free(&notes);
    qfile_close(file);
}

TEST(shards_hold_whole_layers) {
    qfile *file = qfile_open(pack_llama(by_default("nf4")), &err);
    buffer notes = {0};
    assert_ok(file && export_as(file, &bitsandbytes_target, scratch_path("shards"), 1000, &notes, &err));
    run(0, "cat shards/model.safetensors.index.json");
    const cJSON *map = json_member(result, "weight_map");
    const char *name = json_text(map, QUERIES ".weight");
    assert_string_equal(json_text(map, QUERIES ".weight.nested_absmax"), name);
    assert_string_not_equal(json_text(map, "lm_head.weight"), name);
    buffer shard = read_file(scratch_path("shards/%s", name));
    tensor_data(&shard, QUERIES ".weight.nested_absmax");
    buffer_free(&shard);
    buffer_free(&notes);
    qfile_close(file);
}

TEST(the_program_explains_itself_and_leaves_nothing_after_a_failure) {
    const char *path = pack_llama("{\"_default\": \"uintx-4-64\", \"*.v_proj\": \"int8wo\"}");
    run(0, "qinfo even.qm --export mixed --as compressed-tensors");
    assert_contains(errors.data, "model.embed_tokens.weight and 1 more are decoded to float32");
    assert_contains(errors.data, "vLLM will not load this");
    expect_one_message(1, "qinfo even.qm --export mixed --as compressed-tensors", "not empty");
    expect_one_message(1, "qinfo even.qm --export none --as bitsandbytes", "cannot hold " QUERIES);
    expect_one_message(2, "qinfo even.qm --export none --as gguf", "--as takes float|compressed-tensors");
    qfile *file = qfile_open(path, &err);
    uint64_t queries = qfile_find_tensor(file, QUERIES ".weight")->offset;
    qfile_close(file);
    flip_bit(path, queries, 0);
    expect_one_message(1, "qinfo even.qm --export none --as compressed-tensors", "damaged");
    run(0, "test ! -e none");
}

TEST(rows_become_streams_at_every_width) {
    enum { ROWS = 3, MAX_COLUMNS = 70 };
    random_state random = {1};
    for (uint32_t bits = 1; bits <= 8; bits++)
        for (size_t columns = 1; columns <= MAX_COLUMNS; columns++) {
            uint8_t fields[ROWS * MAX_COLUMNS], expected[ROWS * (MAX_COLUMNS + 4)] = {0};
            size_t row_bytes = stream_words(columns, bits) * sizeof(uint32_t);
            for (size_t i = 0; i < ROWS * columns; i++) {
                fields[i] = (uint8_t)random_below(&random, 1U << bits);
                stream_put_field(expected + i / columns * row_bytes, i % columns, bits, fields[i]);
            }
            uint32_t *words = memset(must_alloc(ROWS, row_bytes), 0xff, ROWS * row_bytes);
            pack_rows(fields, ROWS, columns, bits, words);
            assert_memory_equal(words, expected, ROWS * row_bytes);
            free(words);
        }
}

static void expect_edit(const char *before, const cJSON *quantization, bool to_float32, const char *after) {
    buffer config = {0};
    buffer_append_text(&config, before);
    config_edit(&config, quantization, to_float32);
    assert_string_equal(config.data, after);
    buffer_free(&config);
}

static void expect_untied(const char *before, const char *after) {
    buffer config = {0};
    buffer_append_text(&config, before);
    config_untie(&config);
    assert_string_equal(config.data, after);
    buffer_free(&config);
}

TEST(a_config_is_untied_at_every_depth) {
    expect_untied("{\"tie_word_embeddings\" : true, \"a\": 1.0}", "{\"tie_word_embeddings\" : false, \"a\": 1.0}");
    expect_untied("{\"text\": {\"tie_word_embeddings\": true}}",
                  "{\"text\": {\"tie_word_embeddings\": false},\n  \"tie_word_embeddings\": false\n}\n");
}

TEST(a_config_keeps_its_spelling) {
    expect_edit("{\"a\": 1.0, \"quantization_config\": {\"b\": [\"}\\\"\", NaN]}, \"dtype\" : \"float16\"}", NULL, true,
                "{\"a\": 1.0, \"dtype\" : \"float32\"}");
    expect_edit("{\"text\": {\"a\": \"quantization_config\", \"compression_config\": null}, \"my_dtype\": \"float16\"}",
                NULL, true, "{\"text\": {\"a\": \"quantization_config\"\n}, \"my_dtype\": \"float16\"}");
    expect_edit("{\"cut\": \"short\\", NULL, true, "{\"cut\": \"short\\");
    cJSON *empty = cJSON_CreateObject();
    expect_edit("{\"quantization_config\": 1}", empty, false, "{\n  \"quantization_config\": {}\n}\n");
    expect_edit("{\"dtype\": \"float16\"}\n", empty, false,
                "{\"dtype\": \"float16\",\n  \"quantization_config\": {}\n}\n");
    cJSON_Delete(empty);
}

TEST(names_stay_text_in_patterns) {
    const char *bare = bare_name("language_model.model.a(.b+");
    cJSON *pattern = module_pattern("re:", bare), *list = skip_list(&bare, 1);
    assert_string_equal(pattern->valuestring, "re:(model\\.|language_model\\.|transformer\\.)*a\\(\\.b\\+(\\..*)?$");
    assert_string_equal(list->child->valuestring, "a\\(.b\\+");
    cJSON_Delete(pattern);
    cJSON_Delete(list);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refusal_names_a_scheme_that_is_held),
        cmocka_unit_test(mixtures_that_a_loader_would_misread_are_refused),
        cmocka_unit_test(models_that_a_loader_would_not_open_are_refused),
        cmocka_unit_test(scales_beyond_f16_are_refused_and_those_below_it_reported),
        cmocka_unit_test(gptq_holds_act_order_and_a_zero_point_of_0),
        cmocka_unit_test(grouped_heads_go_back_to_the_order_of_the_source),
        cmocka_unit_test(shards_hold_whole_layers),
        cmocka_unit_test(the_program_explains_itself_and_leaves_nothing_after_a_failure),
        cmocka_unit_test(rows_become_streams_at_every_width),
        cmocka_unit_test(a_config_keeps_its_spelling),
        cmocka_unit_test(a_config_is_untied_at_every_depth),
        cmocka_unit_test(names_stay_text_in_patterns),
    };
    return cmocka_run_group_tests(tests, save_llama, NULL);
}
