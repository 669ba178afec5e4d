/* Finding a checkpoint, and refusing a bad one with its cause and without output. */
#include "common/file.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <math.h>
#include <unistd.h>

#define UP_PROJ "model.layers.1.mlp.up_proj.weight"

static const char *save(tiny_model *tiny, size_t shards) {
    static int serial;
    return tiny_model_save(tiny, scratch_path("model-%d", serial++), shards);
}

static const char *in(const char *folder, const char *name) {
    return scratch_path("%s/%s", strrchr(folder, '/') + 1, name);
}

static void expect_refusal(const char *location, const char *cause) {
    qerror err;
    assert_fails(pack_with_rules(location, "{\"_default\": \"nf4\"}", scratch_path("refused.qm"), &err), cause);
    assert_false(path_exists(scratch_path("refused.qm")) || path_exists(scratch_path("refused.qm.partial")));
}

TEST(a_weight_that_is_not_finite_is_named) {
    static const char *const names[] = {UP_PROJ, "model.norm.weight", "model.layers.0.mlp.up_proj.bias"};
    for (size_t i = 0; i < 2 * COUNT_OF(names); i++) {
        tiny_model *tiny = tiny_model_make(TINY_LLAMA);
        tiny_tensor *tensor = tiny_model_find(tiny, names[i / 2]);
        tensor->values[tensor->shape.elements - 1] = i % 2 ? -INFINITY : NAN;
        char *cause = must_format("%s holds %s", names[i / 2], i % 2 ? "an infinity" : "a NaN");
        expect_refusal(save(tiny, 1), cause);
        free(cause);
    }
}

TEST(missing_shards_and_tensors_are_named) {
    const char *folder = save(tiny_model_make(TINY_LLAMA), 3);
    unlink(in(folder, "model-1.safetensors"));
    expect_refusal(folder, "the shard model-1.safetensors is missing");
    write_text(in(folder, "model.safetensors.index.json"), "{\"weight_map\": {\"ghost\": \"model-0.safetensors\"}}");
    expect_refusal(folder, "the tensor ghost is missing from model-0.safetensors");
    write_text(in(folder, "model.safetensors.index.json"), "{\"weight_map\": {\"a\": \"../a.safetensors\"}}");
    expect_refusal(folder, "outside the folder");
    unlink(in(folder, "model.safetensors.index.json"));
    expect_refusal(folder, "download the weights");
    write_text(in(folder, "pytorch_model.bin"), "version https://git-lfs.github.com/spec/v1\n");
    expect_refusal(folder, "pytorch_model.bin: expected tensors, found a Git LFS pointer");
    write_text(in(folder, "config.json"), "{\"rope_theta\": 1, \"rope_theta\": 2}");
    expect_refusal(folder, "\"rope_theta\" is given twice");
    unlink(in(folder, "config.json"));
    expect_refusal(folder, "config.json is missing");

    tiny_model *tiny = tiny_model_make(TINY_LLAMA);
    tiny_model_remove(tiny, UP_PROJ);
    expect_refusal(save(tiny, 1), UP_PROJ " is missing");
}

TEST(a_config_that_contradicts_the_tensors_or_asks_too_much_is_named) {
    static const struct {
        tiny_kind kind;
        const char *key, *value, *cause;
    } cases[] = {
        {TINY_LLAMA, "intermediate_size", "208",
         "gate_proj.weight has the shape [200, 72], and config.json implies [208, 72]"},
        {TINY_LLAMA, "num_hidden_layers", "1", "model.layers.1.input_layernorm.weight has no place"},
        {TINY_LLAMA, "mlp_bias", "false", "gate_proj.bias has no place"},
        {TINY_LLAMA, "tie_word_embeddings", "true", "but they differ"},
        {TINY_LLAMA, "num_key_value_heads", "4", "must divide"},
        {TINY_LLAMA, "hidden_size", "\"72\"", "\"hidden_size\" must be a whole number"},
        {TINY_LLAMA, "hidden_act", "\"mish\"", "\"hidden_act\" is \"mish\""},
        {TINY_LLAMA, "rope_scaling", "{\"type\": \"xpos\", \"factor\": 2}", "\"xpos\" is not implemented"},
        {TINY_LLAMA, "rope_scaling", "{\"rope_type\": \"llama3\", \"factor\": 2}", "low_freq_factor"},
        {TINY_LLAMA, "partial_rotary_factor", "0.5", "partial_rotary_factor"},
        {TINY_LLAMA, "eos_token_id", "\"</s>\"", "eos_token_id"},
        {TINY_TIED_LLAMA, "tie_word_embeddings", "false", "lm_head.weight is missing"},
        {TINY_GPT2, "scale_attn_by_inverse_layer_idx", "true", "scale_attn_by_inverse_layer_idx"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tiny_model *tiny = tiny_model_make(cases[i].kind);
        tiny_model_set(tiny, cases[i].key, cases[i].value);
        expect_refusal(save(tiny, 1), cases[i].cause);
    }
}

TEST(quantized_tensors_give_a_checkpoint_away) {
    tiny_model *tiny = tiny_model_make(TINY_LLAMA);
    tiny_model_find(tiny, UP_PROJ)->type = "I8";
    expect_refusal(save(tiny, 1), UP_PROJ " (I8) looks quantized");
}

TEST(a_tokenizer_piece_that_is_not_implemented_is_named) {
    const char *folder = save(tiny_model_make(TINY_LLAMA), 1);
    write_text(in(folder, "tokenizer.json"), "{\"model\": {\"type\": \"WordPiece\", \"vocab\": {\"a\": 0}}}");
    expect_refusal(folder, "WordPiece");
}

TEST(broken_safetensors_files_are_named) {
#define ENTRY(name, shape, offsets) \
    "\"" name "\": {\"dtype\": \"F32\", \"shape\": " shape ", \"data_offsets\": " offsets "}"
    static const char *const headers[][2] = {
        {"{" ENTRY("a", "[3]", "[0, 12]") "}", "download it again"},
        {"{" ENTRY("a", "[3]", "[0, 8]") "}", "do not span the 12 bytes"},
        {"{" ENTRY("a", "[1]", "[4, 8]") "}", "gap"},
        {"{" ENTRY("a", "[2]", "[0, 8]") "," ENTRY("b", "[1]", "[4, 8]") "}", "overlaps"},
        {"{" ENTRY("a", "[1]", "[0, 4]") "," ENTRY("a", "[1]", "[4, 8]") "}", "stored twice"},
        {"{" ENTRY("a", "[4294967296, 4294967296]", "[0, 0]") "}", "2^40"},
        {"{" ENTRY("a", "[-2]", "[0, 8]") "}", "whole numbers"},
        {"{\"a\": {\"dtype\": \"F4\", \"shape\": [16], \"data_offsets\": [0, 8]}}", "F4"},
        {"[1]", "not a JSON object"},
    };
    const char *path = scratch_path("lone/a.safetensors");
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        buffer file = {0};
        buffer_append(&file, &(uint64_t){strlen(headers[i][0])}, 8);
        buffer_printf(&file, "%s12345678", headers[i][0]);
        expect_refusal(write_file(path, file.data, file.size), headers[i][1]);
        buffer_free(&file);
    }
    expect_refusal(write_text(path, "version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer");
    expect_refusal(write_text(path, ""), "an empty file");
}

TEST(a_hub_name_is_found_through_the_caches_links) {
    qerror err;
    const char *repository = "home/hub/models--owner--tiny";
    tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("%s/blobs", repository), 1);
    write_text(scratch_path("%s/refs/main", repository), "abc123");
    write_text(scratch_path("%s/snapshots/abc123/README.md", repository), "");
    assert_int_equal(symlink("../../blobs/config.json", scratch_path("%s/snapshots/abc123/config.json", repository)),
                     0);
    assert_int_equal(
        symlink("../../blobs/model.safetensors", scratch_path("%s/snapshots/abc123/model.safetensors", repository)), 0);
    unsetenv("HF_HUB_CACHE");
    unsetenv("HUGGINGFACE_HUB_CACHE");
    setenv("HF_HOME", scratch_path("home"), true);
    assert_ok(pack_with_rules("owner/tiny", "{}", scratch_path("hub.qm"), &err));
    expect_refusal("owner/other", "no such model in");
}

TEST(only_a_qm_file_is_overwritten) {
    qerror err;
    const char *folder = save(tiny_model_make(TINY_LLAMA), 1);
    assert_fails(pack_with_rules(folder, "{}", in(folder, "config.json"), &err), "is not a .qm file");
    for (int i = 0; i < 2; i++)
        assert_ok(pack_with_rules(in(folder, "model.safetensors"), "{}", in(folder, "model.qm"), &err));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_weight_that_is_not_finite_is_named),
        cmocka_unit_test(missing_shards_and_tensors_are_named),
        cmocka_unit_test(a_config_that_contradicts_the_tensors_or_asks_too_much_is_named),
        cmocka_unit_test(quantized_tensors_give_a_checkpoint_away),
        cmocka_unit_test(a_tokenizer_piece_that_is_not_implemented_is_named),
        cmocka_unit_test(broken_safetensors_files_are_named),
        cmocka_unit_test(a_hub_name_is_found_through_the_caches_links),
        cmocka_unit_test(only_a_qm_file_is_overwritten),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
