/* Llama in Meta's and gpt-fast's layouts: joining the shards, and making a config. */
#include "tests/support/check.h"
#include "tests/support/same_tensors.h"
#include "tests/support/scratch.h"

#include <unistd.h>

#define RECORDED "tests/data/torch/"
#define TINY_PARAMS "\"dim\": 8, \"n_layers\": 1, \"n_heads\": 4, \"n_kv_heads\": 2, \"vocab_size\": -1"

static void copy(const char *from, const char *to) {
    buffer bytes = read_file(from);
    write_file(scratch_path("%s", to), bytes.data, bytes.size);
    buffer_free(&bytes);
}

static void write_params(const char *folder, const char *members) {
    char *text = must_format("{%s}", members);
    write_text(scratch_path("%s/params.json", folder), text);
    free(text);
}

static void expect_refusal(const char *location, const char *cause) {
    qerror err;
    checkpoint source;
    assert_fails(checkpoint_open(&source, scratch_path("%s", location), &err), cause);
    checkpoint_close(&source);
}

/* The config must have these members, and none of those that are null. `twin` may be NULL. */
static void expect_model(const char *location, const char *members, const char *twin) {
    qerror err;
    checkpoint source;
    assert_ok(checkpoint_open(&source, scratch_path("%s", location), &err));
    char *text = must_format("{%s}", members);
    cJSON *expected = json_parse(text, strlen(text), &err);
    assert_ok(expected);
    const cJSON *member;
    cJSON_ArrayForEach(member, expected) {
        const cJSON *found = json_member(source.config, member->string);
        assert_that(cJSON_IsNull(member) ? !found : cJSON_Compare(found, member, true), "%s: wrong %s in %s", location,
                    member->string, cJSON_Print(source.config));
    }
    if (twin) expect_same_tensors(&source, twin);
    cJSON_Delete(expected);
    free(text);
    checkpoint_close(&source);
}

TEST(the_shards_of_llama_2_and_3_join_to_the_whole) {
    static const char *const config =
        "\"model_type\": \"llama\", \"hidden_size\": 8, \"num_hidden_layers\": 1, \"num_attention_heads\": 4, "
        "\"num_key_value_heads\": 2, "
        "\"head_dim\": 2, \"intermediate_size\": 6, \"vocab_size\": 10, \"max_position_embeddings\": 4096, "
        "\"rms_norm_eps\": 1e-6, \"rope_theta\": 1e4, \"rope_scaling\": null, \"sliding_window\": null, "
        "\"tie_word_embeddings\": false";
    write_params("meta", TINY_PARAMS ", \"norm_eps\": 1e-6");
    copy(RECORDED "llama2.0.pt", "meta/consolidated.00.pth");
    expect_refusal("meta", "a shard is missing: expected 8 query rows, and the weights have 4");
    copy(RECORDED "llama2.1.pt", "meta/consolidated.01.pth");
    expect_model("meta", config, RECORDED "llama.safetensors");
    copy(RECORDED "llama3.1.pt", "meta/consolidated.01.pth");
    expect_refusal("meta", "consolidated.01.pth: the tensor tok_embeddings.weight has another shape");
    copy(RECORDED "llama3.0.pt", "meta/consolidated.00.pth");
    expect_model("meta/consolidated.01.pth", config, RECORDED "llama.safetensors");
    copy(RECORDED "awkward.zip2.pt", "meta/consolidated.03.pth");
    expect_refusal("meta", "the shard consolidated.02.pth is missing");
    copy(RECORDED "awkward.zip2.pt", "meta/consolidated.02.pth");
    expect_refusal("meta", "its tensor alias is missing from another shard");
    copy(RECORDED "awkward.zip2.pt", "other/consolidated.00.pth");
    copy(RECORDED "awkward.zip2.pt", "other/consolidated.01.pth");
    expect_refusal("other", "the tensor alias is none of Llama's");
}

TEST(each_source_of_facts_has_its_turn) {
    copy(RECORDED "llama.safetensors", "turns/consolidated.safetensors");
    expect_refusal("turns", "put the model's params.json or config.json beside");
    copy(RECORDED "llama.stories.pt", "turns/stories.pt");
    expect_model("turns/stories.pt", "\"head_dim\": 2, \"max_position_embeddings\": 256, \"rms_norm_eps\": 1e-5",
                 RECORDED "llama.safetensors");
    write_params("turns", TINY_PARAMS ", \"head_dim\": 2, \"sliding_window\": 64, \"rope_theta\": 1e6");
    write_text(scratch_path("turns/config.json"), "{\"model_type\": \"llama\"}");
    expect_model(
        "turns",
        "\"model_type\": \"mistral\", \"sliding_window\": 64, \"rope_theta\": 1e6, \"max_position_embeddings\": 32768",
        NULL);
    write_text(scratch_path("turns/config.json"), "{\"model_type\": \"mistral\", \"num_attention_heads\": 4, "
                                                  "\"eos_token_id\": 2, \"tie_word_embeddings\": true}");
    expect_model("turns", "\"eos_token_id\": 2, \"sliding_window\": null, \"tie_word_embeddings\": false", NULL);
    write_text(scratch_path("turns/pytorch_model.bin"), "");
    expect_refusal("turns", "pytorch_model.bin");
    write_text(scratch_path("turns/model.safetensors"), "");
    expect_refusal("turns", "model.safetensors");
}

#define LLAMA3_SCALING(factor) \
    "\"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": " #factor ", \"low_freq_factor\": 1, " \
    "\"high_freq_factor\": 4, \"original_max_position_embeddings\": 8192}, \"max_position_embeddings\": 131072"

TEST(a_rope_scaling_is_never_guessed) {
    copy(RECORDED "llama.safetensors", "scaled/model.pth");
    write_params("scaled", TINY_PARAMS ", \"use_scaled_rope\": true");
    expect_refusal("scaled", "add \"rope_scaling_factor\"");
    write_params("scaled", TINY_PARAMS ", \"use_scaled_rope\": true, \"rope_scaling_factor\": 16");
    expect_model("scaled", LLAMA3_SCALING(16), NULL);
    write_params("scaled", TINY_PARAMS ", \"yarn\": {\"factor\": 4}");
    expect_refusal("scaled", "params.json: \"yarn\" is not implemented");
}

static void add_matrix(buffer *header, uint64_t *end, const char *name, uint32_t rows, uint32_t columns) {
    uint64_t start = *end;
    *end += (uint64_t)2 * rows * columns;
    buffer_printf(header, "%c\"%s\": {\"dtype\": \"BF16\", \"shape\": [%u, %u], \"data_offsets\": [%ju, %ju]}",
                  start ? ',' : '{', name, rows, columns, (uintmax_t)start, (uintmax_t)*end);
}

/* A sparse file with the tensors that tell a real model's sizes, and no head. */
static void save_outline(const char *folder, uint32_t vocabulary, uint32_t layers, uint32_t width, uint32_t key_rows) {
    buffer header = {0}, file = {0};
    uint64_t end = 0;
    add_matrix(&header, &end, "tok_embeddings.weight", vocabulary, width);
    add_matrix(&header, &end, "layers.0.attention.wqkv.weight", width + 2 * key_rows, width);
    add_matrix(&header, &end, "layers.0.feed_forward.w1.weight", 100, width);
    for (uint32_t layer = 0; layer < layers; layer++) {
        char name[64];
        snprintf(name, sizeof name, "layers.%u.attention.wo.weight", layer);
        add_matrix(&header, &end, name, width, width);
    }
    buffer_append(&file, &(uint64_t){header.size + 1}, sizeof(uint64_t));
    buffer_printf(&file, "%s}", header.data);
    const char *path = write_file(scratch_path("%s/model.pth", folder), file.data, file.size);
    assert_int_equal(truncate(path, (off_t)(file.size + end)), 0);
    buffer_free(&header);
    buffer_free(&file);
}

TEST(llama_3_1_and_3_2_get_their_own_factors) {
    save_outline("Meta-Llama-3.1-8B-Instruct", 128256, 32, 4096, 1024);
    save_outline("llama-3.2-1b", 128256, 16, 2048, 512);
    for (int with_params = 0; with_params < 2; with_params++) {
        expect_model("Meta-Llama-3.1-8B-Instruct", LLAMA3_SCALING(8) ", \"head_dim\": 128, \"rope_theta\": 5e5", NULL);
        expect_model("llama-3.2-1b/.", LLAMA3_SCALING(32) ", \"head_dim\": 64, \"tie_word_embeddings\": true", NULL);
#define SCALED "\"n_heads\": 32, \"n_kv_heads\": 8, \"rope_theta\": 500000.0, \"use_scaled_rope\": true"
        write_params("Meta-Llama-3.1-8B-Instruct", SCALED ", \"dim\": 4096, \"n_layers\": 32");
        write_params("llama-3.2-1b", SCALED ", \"dim\": 2048, \"n_layers\": 16");
    }
}

TEST(the_longest_name_in_the_folders_wins_if_the_sizes_agree) {
    save_outline("Llama-2-7b-chat-hf", 32000, 32, 4096, 4096);
    expect_model("Llama-2-7b-chat-hf", "\"rope_theta\": 1e4, \"num_key_value_heads\": 32", NULL);
    save_outline("CodeLlama-7b-Python-hf", 32000, 32, 4096, 4096);
    expect_model("CodeLlama-7b-Python-hf", "\"rope_theta\": 1e6, \"max_position_embeddings\": 16384", NULL);
    save_outline("CodeLlama-7b-hf", 32016, 32, 4096, 4096);
    expect_refusal("CodeLlama-7b-hf", "named after gpt-fast's 7B, but the weights have other sizes");
    save_outline("zephyr-7b", 32000, 32, 4096, 1024);
    expect_refusal("zephyr-7b", "other sizes");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_shards_of_llama_2_and_3_join_to_the_whole),
        cmocka_unit_test(each_source_of_facts_has_its_turn),
        cmocka_unit_test(a_rope_scaling_is_never_guessed),
        cmocka_unit_test(llama_3_1_and_3_2_get_their_own_factors),
        cmocka_unit_test(the_longest_name_in_the_folders_wins_if_the_sizes_agree),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
