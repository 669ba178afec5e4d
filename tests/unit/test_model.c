/* The importer and the forward pass against logits recorded from transformers, and what a session refuses. */
#include "runtime/placement.h"
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/reference_backend.h"
#include "tests/support/scratch.h"

#include <math.h>

static const char *pack_exactly(tiny_model *tiny, size_t shards) {
    qerror err;
    static int serial;
    const char *folder = tiny_model_save(tiny, scratch_path("model-%d", serial++), shards);
    assert_ok(pack_with_rules(folder, "{}", scratch_path("model.qm"), &err));
    return scratch_path("model.qm");
}

static void expect_recorded(tiny_kind kind, const char *path, backend_opener *open, uint32_t prefill) {
    check_recorded_logits(open, tiny_names[kind], path, prefill, TINY_PROMPT_TOKENS, 24);
}

TEST(llama_and_gpt2_match_transformers) {
    for (tiny_kind kind = 0; kind < TINY_KINDS; kind++) {
        const char *path = pack_exactly(tiny_model_make(kind), 1);
        expect_recorded(kind, path, reference_backend_open, TINY_PROMPT_TOKENS);
        expect_recorded(kind, path, cpu_backend_open, TINY_PROMPT_TOKENS);
        expect_recorded(kind, path, cpu_backend_open, 0);
    }
}

TEST(shards_and_the_new_config_spelling_change_nothing) {
    tiny_model *tiny = tiny_model_make(TINY_LLAMA);
    tiny_model_set(tiny, "rope_scaling", "null");
    tiny_model_set(tiny, "rope_theta", "null");
    tiny_model_set(tiny, "rope_parameters",
                   "{\"rope_type\": \"llama3\", \"rope_theta\": 500, \"factor\": 8, \"low_freq_factor\": 1,"
                   "\"high_freq_factor\": 4, \"original_max_position_embeddings\": 64}");
    tiny_model_set(tiny, "sliding_window", "4");
    tiny_model_add(tiny, "model.layers.0.self_attn.rotary_emb.inv_freq", "F32", shape_of(6, 0, 0), 0, 1);
    expect_recorded(TINY_LLAMA, pack_exactly(tiny, 3), cpu_backend_open, 100);
}

TEST(gpt2_may_have_its_base_prefix_and_the_common_keys) {
    tiny_model *tiny = tiny_model_make(TINY_GPT2);
    tiny_model_set(tiny, "n_head", "1");
    tiny_model_set(tiny, "num_attention_heads", "3");
    for (size_t i = 0; i < tiny->count; i++)
        tiny->tensors[i].name = arena_format(&tiny->memory, "transformer.%s", tiny->tensors[i].name);
    expect_recorded(TINY_GPT2, pack_exactly(tiny, 1), cpu_backend_open, 100);
}

TEST(a_tied_pair_may_be_saved_under_either_name_or_both) {
    for (int keeps_both = 0; keeps_both < 2; keeps_both++) {
        tiny_model *tiny = tiny_model_make(TINY_TIED_LLAMA);
        tiny_tensor *head = &tiny->tensors[keeps_both ? tiny->count++ : 0];
        *head = *tiny_model_find(tiny, "model.embed_tokens.weight");
        head->name = "lm_head.weight";
        expect_recorded(TINY_TIED_LLAMA, pack_exactly(tiny, 1), cpu_backend_open, 100);
    }
}

TEST(scoring_only_the_last_tokens_gives_their_logits) {
    qerror err;
    const char *path = pack_exactly(tiny_model_make(TINY_LLAMA), 1);
    float *all = tiny_logits(cpu_backend_open, path, CACHE_F32, 90, 90), last[70 * TINY_VOCABULARY];
    int32_t tokens[TINY_PROMPT_TOKENS];
    tiny_prompt(tokens);
    model packed;
    assert_ok(model_open(&packed, path, &err));
    session *run = session_open(&packed, &(forward_options){cpu_backend_open, 0, .cache = CACHE_F32}, &err);
    assert_ok(run && session_feed(run, tokens + 50, 30, 0, NULL, &err));
    session_rewind(run, 0);
    assert_ok(session_feed(run, tokens, 9, 0, NULL, &err) && session_feed(run, tokens + 9, 81, 70, last, &err));
    for (size_t i = 0; i < COUNT_OF(last); i++)
        assert_true(fabsf(last[i] - all[20 * TINY_VOCABULARY + i]) <= 1e-4);
    session_close(run);
    model_close(&packed);
    free(all);
}

/* Tokens near the start and the end stay fine, so a short prompt has no coarse ones at all. */
TEST(only_the_middle_of_a_prompt_is_coarse) {
    enum { LONG = 150 };
    qerror err;
    model packed;
    int32_t tokens[TINY_PROMPT_TOKENS];
    tiny_prompt(tokens);
    assert_ok(model_open(&packed, pack_tiny(TINY_LLAMA, "{\"_default\": \"int4wo-32\"}"), &err));
    const uint32_t lengths[] = {2 * FINE_TOKENS + 1, 2 * FINE_TOKENS + 2, LONG};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        float logits[2][TINY_VOCABULARY];
        for (int coarse = 0; coarse < 2; coarse++) {
            session *run = session_open(&packed, &(forward_options){cpu_backend_open, .allows_coarse = coarse}, &err);
            assert_ok(run && session_feed(run, tokens, lengths[i], 1, logits[coarse], &err));
            session_close(run);
        }
        double kl = mean_kl(logits[0], logits[1], 1);
        assert_that(i ? kl > 0 && kl < 2e-3 : kl == 0, "KL %g after %u tokens", kl, lengths[i]);
    }
    model_close(&packed);
}

TEST(a_session_refuses_what_it_cannot_compute) {
    qerror err;
    tiny_model *tiny = tiny_model_make(TINY_LLAMA);
    tiny_model_find(tiny, "model.layers.1.self_attn.v_proj.bias")->values[3] = 1e6F;
    model packed;
    assert_ok(model_open(&packed, pack_exactly(tiny, 1), &err));
    assert_fails(session_open(&packed, &(forward_options){cpu_backend_open, 161, .cache = CACHE_F16}, &err),
                 "more than the 160");
    float logits[TINY_VOCABULARY];
    for (cache_kind cache = 0; cache < CACHE_KINDS; cache++) {
        session *run = session_open(&packed, &(forward_options){cpu_backend_open, 3, .cache = cache}, &err);
        assert_ok(run);
        assert_fails(session_feed(run, (int32_t[]){1, 301}, 2, 1, logits, &err), "301 is outside");
        assert_fails(session_feed(run, (int32_t[]){-1}, 1, 1, logits, &err), "-1 is outside");
        assert_fails(session_feed(run, (int32_t[]){1, 2, 3, 4}, 4, 1, logits, &err),
                     "4 tokens do not fit the context of 3");
        if (cache == CACHE_F16) assert_fails(session_feed(run, (int32_t[]){1, 2}, 2, 1, logits, &err), "not finite");
        sampler greedy = sampler_make(&(sampling){.repeat_penalty = 1}, TINY_VOCABULARY, 0);
        int32_t token;
        bool picked = session_feed(run, (int32_t[]){1, 2}, 2, 1, NULL, &err) &&
                      session_pick(run, &(pick_request){.sampler = &greedy}, 1, &token, &err);
        if (cache == CACHE_F16) assert_fails(picked, "not finite");
        session_rewind(run, 0);
        if (cache != CACHE_F16) {
            assert_ok(picked && session_feed(run, (int32_t[]){1, 2}, 2, 1, logits, &err));
            assert_int_equal(token, best_token(logits, TINY_VOCABULARY));
        }
        sampler_free(&greedy);
        session_close(run);
    }
    model_close(&packed);
}

/* The least memory in which so many layers fit. */
static uint64_t least_room(const model *packed, uint32_t layers, uint64_t positions) {
    uint64_t too_little = 0, enough = UINT32_MAX;
    while (too_little + 1 < enough) {
        uint64_t bytes = (too_little + enough) / 2;
        bool fits = placement_fitting_layers(packed, (device_room){bytes, positions, CACHE_F32}) >= layers;
        *(fits ? &enough : &too_little) = bytes;
    }
    return enough;
}

TEST(each_further_layer_needs_room_for_its_weights_and_its_cache) {
    enum { POSITIONS = 1000 };
    qerror err;
    model packed;
    assert_ok(model_open(&packed, pack_tiny(TINY_LLAMA, "{}"), &err));
    const decoder_shape *shape = &packed.network.shape;
    uint64_t layer = qfile_find_tensor(packed.file, "model.layers.1.mlp.down_proj.weight")->offset -
                     qfile_find_tensor(packed.file, "model.layers.0.mlp.down_proj.weight")->offset;
    uint64_t cache = sizeof(float[2][POSITIONS]) * shape->kv_heads * shape->head_size;
    uint64_t both = least_room(&packed, 2, POSITIONS);
    assert_int_equal(both - least_room(&packed, 1, POSITIONS), layer + cache);
    assert_false(placement_fits_model(&packed, (device_room){both, POSITIONS, CACHE_F32}));
    assert_true(placement_fits_model(&packed, (device_room){both + qfile_bytes(packed.file), POSITIONS, CACHE_F32}));
    model_close(&packed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(llama_and_gpt2_match_transformers),
        cmocka_unit_test(shards_and_the_new_config_spelling_change_nothing),
        cmocka_unit_test(gpt2_may_have_its_base_prefix_and_the_common_keys),
        cmocka_unit_test(a_tied_pair_may_be_saved_under_either_name_or_both),
        cmocka_unit_test(scoring_only_the_last_tokens_gives_their_logits),
        cmocka_unit_test(only_the_middle_of_a_prompt_is_coarse),
        cmocka_unit_test(a_session_refuses_what_it_cannot_compute),
        cmocka_unit_test(each_further_layer_needs_room_for_its_weights_and_its_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
