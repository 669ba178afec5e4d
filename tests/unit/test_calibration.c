/* Calibration and evaluation as a shell sees them: the sources of activations, bad input, and what is reported. */
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"

#include <math.h>

#define AWQ "qpack chat x.qm -q awq-uint4-32 "

static int make_models(void **) {
    add_byte_tokenizer(tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("chat"), 1));
    tiny_model_save(tiny_model_make(TINY_GPT2), scratch_path("bare"), 1);
    run(0, "seq 1000 1400 >long.txt && printf 'One.\\n\\nTwo.\\n\\n' >short.txt && qpack chat float.qm -q none");
    return 0;
}

static const cJSON *calibration(const char *key) {
    return json_member(json_member(result, "calibration"), key);
}

static int calibration_tokens(void) {
    return (int)cJSON_GetNumberValue(calibration("tokens"));
}

static void expect_same_pack(const char *name, const char *contents, const char *plain) {
    write_text(scratch_path("%s", name), contents);
    write_text(scratch_path("plain.txt"), plain);
    run(0, AWQ "--calib plain.txt && mv x.qm plain.qm && " AWQ "--calib %s && cmp x.qm plain.qm", name);
}

TEST(text_works_however_it_was_saved) {
    const char *two = "One.\n\nTwo.\n\n", *chat = "<b>uHi<e>aYes<e>";
    expect_same_pack("windows.txt", "\xef\xbb\xbfOne.\r\n\r\nTwo.\r\n\r\n", two);
    expect_same_pack("a.jsonl",
                     "\xef\xbb\xbf{\"text\": \"One.\"}\r\n\r\n{\"text\": \"\"}\n{\"id\": 2, \"text\": \"Two.\"}", two);
    expect_same_pack("lines.txt", "{\"text\": \"One.\"}\n{\"text\": \"Two.\"}\n", two);
    expect_same_pack("list.json", "[\n {\"text\": \"One.\"},\n \"Two.\"\n]", two);
    expect_same_pack("list.jsonl", "[\n {\"text\": \"One.\"},\n \"Two.\"\n]", two);
    expect_same_pack("chat.jsonl",
                     "{\"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"Hi\"}]},"
                     "{\"role\": \"assistant\", \"content\": \"Yes\"}]}\n",
                     chat);
    run(0, "cat chat.jsonl | " AWQ "--calib /dev/stdin && cmp x.qm plain.qm");
}

TEST(the_token_count_is_reported_and_long_text_is_sampled_throughout) {
    run(0, AWQ "--calib short.txt");
    assert_contains(out.data, "calibrated on 12 tokens");
    run(0, AWQ "--calib long.txt --calib-tokens 333 >/dev/null && qinfo x.qm --json");
    assert_int_equal(calibration_tokens(), 333);
    run(0, "mv x.qm first.qm && sed 's/^128/821/' long.txt >end.txt && " AWQ "--calib end.txt --calib-tokens 333 &&"
           "! cmp x.qm first.qm");
    run(0, "seq 1 900000 >huge.txt && " AWQ "--calib huge.txt --calib-tokens 500 --json");
    assert_int_equal(calibration_tokens(), 500);
    run(0, "qpack bare x.qm -q awq-uint4 --calib-tokens 200 --json");
    assert_int_equal(calibration_tokens(), 200);
    assert_contains(errors.data, "sampled itself");
    run(0, "qpack chat x.qm --calib short.txt");
    assert_contains(errors.data, "have no effect");
}

TEST(bad_text_is_one_message_and_leaves_nothing) {
    static const char *const cases[][3] = {
        {"a.txt", "", "an empty file"},
        {"a.txt", "\xef\xbb\xbf \r\n", "the text is empty"},
        {"a.txt", "caf\xe9", "line 1, column 4: not valid UTF-8"},
        {"a.jsonl", "{\"text\": \" \"}", "the text is empty"},
        {"a.jsonl", "{\"text\": \"a\"}\n\n{\"text\": 'b'}", "line 3, column 10: JSON needs double quotes"},
        {"a.jsonl", "{\"text\": \"a\"}\n{\"prompt\": \"b\"}", "line 2: expected an object with a string \"text\""},
        {"a.jsonl", "{\"messages\": [{\"content\": \"a\"}]}", "line 1: message 1: \"role\" is missing"},
        {"a.json", "[\"a\", 5]", "record 2"},
    };
    run(0, "rm -f x.qm");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_text(scratch_path("%s", cases[i][0]), cases[i][1]);
        char *command = must_format(AWQ "--calib %s", cases[i][0]);
        expect_one_message(1, command, cases[i][2]);
        free(command);
    }
    expect_one_message(1, AWQ "--calib chat/model.safetensors", "found a safetensors file");
    expect_one_message(1, AWQ "--eval missing.txt", "missing.txt");
    expect_one_message(1, "qpack bare x.qm -q awq-uint4 --calib short.txt", "no tokenizer.json");
    expect_one_message(1, "qpack bare x.qm --eval short.txt", "no tokenizer.json");
    expect_one_message(2, AWQ "--calib short.txt --activations a", "do not go with");
    expect_one_message(2, AWQ "--chunks 2", "goes with --eval");
    run(0, "! ls x.qm*");
}

TEST(saved_activations_give_the_same_file_and_fit_only_their_model) {
    run(0, AWQ "--calib long.txt --save-activations a.st && mv x.qm direct.qm");
    run(0, AWQ "--activations a.st && cmp x.qm direct.qm");
    run(0, "qpack chat x.qm -q none --calib long.txt --save-activations b.st && cmp a.st b.st");
    expect_one_message(1, "qpack bare x.qm -q awq-uint4 --activations a.st",
                       "lm_head.input_abs_mean has the shape [72]");
    expect_one_message(1, AWQ "--activations chat/model.safetensors", "model.embed_tokens.weight is not the input");
    expect_one_message(1, AWQ "--save-activations chat/model.safetensors", "would overwrite the input");
    expect_one_message(1, AWQ "--save-activations long.txt", "is not an activations file");
    expect_one_message(1, "qpack chat new.qm -q awq-uint4 --save-activations ./new.qm", "writing it");
    run(0, "! ls new.qm* *.partial");
}

static void add_input(tiny_model *file, const char *name, uint32_t experts, uint32_t channels) {
    float *magnitudes = tiny_model_add(file, arena_format(&file->memory, "%s.input_abs_mean", name), "F32",
                                       experts ? shape_of(experts, channels, 0) : shape_of(channels, 0, 0), 0, 0)
                            ->values;
    float *covariance =
        tiny_model_add(file, arena_format(&file->memory, "%s.input_covariance", name), "BF16",
                       experts ? shape_of(experts, channels, channels) : shape_of(channels, channels, 0), 0, 0)
            ->values;
    for (size_t k = 2; k < channels; k++) { /* of the first expert alone */
        magnitudes[k] = k % 10 ? 1 : 20;
        covariance[k * channels + k] = magnitudes[k] * magnitudes[k];
    }
}

TEST(an_unknown_family_gets_awq_from_activations_with_fallbacks) {
    tiny_model *novel = tiny_model_from_config("{\"model_type\": \"novel\"}"), *file = tiny_model_from_config("{}");
    tiny_model_add(novel, "mlp.experts.up_proj", "BF16", shape_of(3, 20, 300), 0, 0.1F);
    tiny_model_add(novel, "mlp.router.weight", "BF16", shape_of(3, 300, 0), 0, 0.1F);
    tiny_model_add(novel, "out.weight", "F32", shape_of(9, 50, 0), 0, 0.1F);
    tiny_model_save(novel, scratch_path("novel"), 1);
    add_input(file, "mlp.experts.up_proj", 3, 300);
    add_input(file, "out", 0, 50);
    tiny_model_save(file, scratch_path("inputs"), 1);
    expect_one_message(1, "qpack novel x.qm -q awq-uint4", "give --activations");
    run(0, "qpack novel x.qm -q awq-uint4 --activations inputs/model.safetensors");
    assert_contains(out.data, "dead channels, taken as typical ones: 4, in mlp.experts.up_proj and 1 more");
    assert_contains(out.data, "no token reached, fitted to their weights alone: 2, in mlp.experts.up_proj\n");
    run(0, "qinfo x.qm --json");
    const cJSON *tensor;
    cJSON_ArrayForEach(tensor, json_member(result, "tensors")) {
        const cJSON *sqnr = json_member(tensor, "sqnr_db");
        assert_true(strstr(json_text(tensor, "name"), "router") ? !sqnr : cJSON_GetNumberValue(sqnr) > 5);
    }

    file = tiny_model_from_config("{}");
    add_input(file, "out", 0, 50);
    file->tensors[0].values[7] = NAN;
    tiny_model_save(file, scratch_path("inputs"), 1);
    expect_one_message(1, "qpack novel x.qm -q awq-uint4 --activations inputs/model.safetensors",
                       "mlp.experts.up_proj.input_abs_mean is missing");
    expect_one_message(
        1, "echo '{\"out\": \"awq-uint4\"}' | qpack novel x.qm --map /dev/stdin --activations inputs/model.safetensors",
        "holds a NaN");
}

TEST(a_channel_that_the_model_never_uses_is_reported) {
    tiny_model *tiny = tiny_model_make(TINY_TIED_LLAMA);
    tiny_model_find(tiny, "model.layers.1.input_layernorm.weight")->values[5] = 0;
    tiny_model_save(tiny, scratch_path("dead"), 1);
    run(0, "qpack dead x.qm -q awq-uint4 --calib-tokens 50 && qrun x.qm --tokens 1,2 -n 2");
    assert_contains(out.data, "typical ones: 1, in model.layers.1.self_attn.q_proj.weight\n");
}

TEST(perplexity_scores_the_second_half_of_each_chunk) {
    enum { CHUNK = 41, HALF = CHUNK / 2, CHUNKS = 2 };
    run(0, "qpack chat x.qm -q int4wo");
    buffer text = read_file(scratch_path("long.txt"));
    double surprise = 0, kl = 0;
    for (size_t chunk = 0; chunk < CHUNKS; chunk++) {
        const char *bytes = text.data + chunk * CHUNK;
        run(0, "for m in x float; do qrun $m.qm --raw --prompt '%.*s' --logits $m.npy; done", CHUNK, bytes);
        buffer files[] = {read_file(scratch_path("x.npy")), read_file(scratch_path("float.npy"))};
        const float *own = (const void *)(files[0].data + 128), *truth = (const void *)(files[1].data + 128);
        kl += mean_kl(truth + HALF * TINY_VOCABULARY, own + HALF * TINY_VOCABULARY, HALF) / CHUNKS;
        for (size_t t = HALF; t < CHUNK - 1; t++) {
            double odds = 0;
            for (size_t id = 0; id < TINY_VOCABULARY; id++)
                odds += exp((double)own[t * TINY_VOCABULARY + id] - own[t * TINY_VOCABULARY + (uint8_t)bytes[t + 1]]);
            surprise += log(odds) / (CHUNKS * HALF);
        }
        buffer_free(&files[0]);
        buffer_free(&files[1]);
    }
    buffer_free(&text);
    run(0, "qrun x.qm --perplexity long.txt --reference float.qm -c %d --chunks %d --json", CHUNK, CHUNKS);
    assert_true(number("tokens") == CHUNKS * HALF);
    assert_true(fabs(number("perplexity") / exp(surprise) - 1) < 1e-4 && fabs(number("mean_kl") / kl - 1) < 1e-3);

    run(0, "qrun x.qm --perplexity short.txt --reference x.qm --json");
    assert_true(number("tokens") == 5 && number("mean_kl") == 0 && number("top1_agreement") == 1);
    expect_one_message(1, "printf ab | qrun x.qm --perplexity /dev/stdin", "at least 3");
    expect_one_message(1, "qrun x.qm --perplexity long.txt -c 161", "more than the 160");
    expect_one_message(2, "qrun x.qm -p a --reference x.qm", "does not go with");
    run(0, "cp -r chat other && sed -i 's/<e>/<f>/' other/tokenizer.json && qpack other other.qm");
    expect_one_message(1, "qrun x.qm --perplexity long.txt --reference other.qm", "another tokenizer");
}

TEST(eval_equals_perplexity_and_is_stored) {
    static const char *const figures[] = {"perplexity", "reference_perplexity", "mean_kl", "top1_agreement", "tokens"};
    run(0, AWQ "--calib short.txt --eval long.txt");
    assert_contains(out.data, "top-1 agreement");
    run(0, "qinfo x.qm --verify && qinfo x.qm");
    assert_contains(out.data, "long.txt: 948 tokens scored, in 12 chunks of 160");
    run(0, "qinfo x.qm --json");
    cJSON *stored = cJSON_Duplicate(json_member(result, "evaluation"), true);
    run(0, "qrun x.qm --perplexity long.txt --reference float.qm --json");
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        assert_that(fabs(cJSON_GetNumberValue(json_member(stored, figures[i])) / number(figures[i]) - 1) < 5e-3, "%s",
                    figures[i]);
    cJSON_Delete(stored);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_works_however_it_was_saved),
        cmocka_unit_test(the_token_count_is_reported_and_long_text_is_sampled_throughout),
        cmocka_unit_test(bad_text_is_one_message_and_leaves_nothing),
        cmocka_unit_test(saved_activations_give_the_same_file_and_fit_only_their_model),
        cmocka_unit_test(an_unknown_family_gets_awq_from_activations_with_fallbacks),
        cmocka_unit_test(a_channel_that_the_model_never_uses_is_reported),
        cmocka_unit_test(perplexity_scores_the_second_half_of_each_chunk),
        cmocka_unit_test(eval_equals_perplexity_and_is_stored),
    };
    return cmocka_run_group_tests(tests, make_models, NULL);
}
