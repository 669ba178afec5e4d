/* The three programs as a shell sees them: arguments, streams and exit status. */
#include "common/file.h"
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"

#include <math.h>

static int length_of(const char *key) {
    return cJSON_GetArraySize(json_member(result, key));
}

static int token_at(int index) {
    return (int)cJSON_GetNumberValue(cJSON_GetArrayItem(json_member(result, "tokens"), index));
}

static int make_models(void **) {
    add_byte_tokenizer(tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("chat"), 1));
    tiny_model_save(tiny_model_make(TINY_GPT2), scratch_path("bare"), 1);
    run(0, "qpack chat/ chat.qm && qpack bare bare.qm -q none");
    return 0;
}

TEST(help_version_and_wrong_usage) {
    static const char *const programs[] = {"qpack", "qrun", "qinfo"};
    for (size_t i = 0; i < COUNT_OF(programs); i++) {
        run(0, "%s --help", programs[i]);
        assert_contains(out.data, "Examples:");
        run(0, "%s --version", programs[i]);
        assert_true(text_starts_with(out.data, programs[i]));
        expect_one_message(2, programs[i], "is missing");
    }
    expect_one_message(2, "qpack chat x.qm -q int5wo", "did you mean");
    expect_one_message(2, "qpack chat x.qm y.qm", "unexpected argument");
    expect_one_message(2, "qrun chat.qm --promt x", "did you mean --prompt?");
    expect_one_message(2, "qrun chat.qm -x", "unknown option -x");
    expect_one_message(2, "qrun chat.qm -p", "needs a value");
    expect_one_message(2, "qrun chat.qm -p x -n 1.5", "whole number");
    expect_one_message(2, "qrun chat.qm -p x --top-p 2", "from 0 to 1");
    expect_one_message(2, "qrun chat.qm -p x --device gpu", "auto|cpu|cuda");
    expect_one_message(2, "qrun chat.qm -p x --tokens 1", "only one");
    expect_one_message(2, "qrun chat.qm -p x --depth 5", "--depth does not go with");
    expect_one_message(2, "qrun chat.qm -p x --raw --system y", "--raw");
    expect_one_message(2, "qrun chat.qm -p x --raw --chat", "--chat needs the chat template");
    expect_one_message(2, "qrun chat.qm --tokens 1 --var a=1", "--var needs the chat template");
    expect_one_message(2, "qrun chat.qm -p x --var a", "NAME=JSON");
    expect_one_message(2, "qrun chat.qm -p x --var a=False", "--var a takes JSON");
    expect_one_message(2, "qrun chat.qm -p x --var 'messages=[]'", "cannot set messages");
    expect_one_message(2, "qinfo chat.qm --map --verify", "does not go with");
}

TEST(failures_are_one_message) {
    expect_one_message(1, "qrun chat.qm -p x --device cuda", "--device cuda: ");
    expect_one_message(1, "qrun chat.qm --raw -p 123456 -c 5", "the prompt has 6 tokens, and the context holds 5");
    expect_one_message(1, "qrun chat.qm -p ''", "empty");
    expect_one_message(1, "printf '\\351' | qrun chat.qm", "not valid UTF-8");
    expect_one_message(1, "qrun chat.qm -f nowhere.txt", "nowhere.txt");
    expect_one_message(1, "qrun chat.qm --tokens 1,x", "\"x\"");
    expect_one_message(1, "qrun chat.qm --tokens 1,301", "ids from 0 to 300");
    expect_one_message(1, "qrun chat.qm --tokens 1 --logits chat.qm", "overwrite");
    expect_one_message(1, "qrun bare.qm -p x", "without a tokenizer");
    expect_one_message(1, "qrun chat/config.json -p x", "not a .qm file");
    expect_one_message(1, "qinfo chat.qm >/dev/full", "cannot write");
    expect_one_message(1, "qpack chat nowhere/x.qm", "nowhere/x.qm");
    expect_one_message(1, "echo '{\"\\u001b[2J\": null}' | qpack chat x.qm --map /dev/stdin", "\\x1b[2J");
}

TEST(a_dry_run_writes_nothing_and_predicts_the_size) {
    run(0, "qpack chat dry.qm --dry-run");
    assert_contains(out.data, "model.layers.1.mlp.down_proj.weight");
    assert_contains(errors.data, "codebook-4-32");
    run(0, "qpack chat dry.qm --dry-run --json");
    double predicted = number("file_bytes");
    assert_false(path_exists(scratch_path("dry.qm")));
    run(0, "qinfo chat.qm --json");
    assert_true(fabs(predicted / number("file_bytes") - 1) < 0.01);
    assert_string_equal(json_text(result, "architecture"), "llama");
    assert_true(number("format_version") == 1 && number("parameters") == 159080 && length_of("tensors") == 35);
}

TEST(the_printed_map_packs_the_same_file) {
    write_text(scratch_path("rules.json"), "\xef\xbb\xbf{\r\n\"*.v_proj\": \"nf4-single\"\r\n}\r\n");
    run(0, "qpack chat a.qm --map rules.json -q int8wo -t 1 && qinfo a.qm --map >map.json &&"
           "qpack chat b.qm --map map.json -t 3 && cmp a.qm b.qm");
    run(0, "cat map.json");
    assert_string_equal(json_text(result, "model.layers.0.self_attn.v_proj"), "nf4-single");
    assert_string_equal(json_text(result, "model.layers.0.self_attn.q_proj"), "int8wo");
}

TEST(verify_names_what_is_damaged) {
    run(0, "cp chat.qm damaged.qm && qinfo damaged.qm --verify");
    flip_bit(scratch_path("damaged.qm"), 100, 1);
    run(1, "qinfo damaged.qm --verify");
    assert_string_equal(out.data, "damaged: model.embed_tokens.weight\n");
    run(1, "qrun damaged.qm -p x");
    assert_contains(errors.data, "model.embed_tokens.weight is damaged");
    assert_int_equal(out.size, 0);
}

TEST(an_unknown_family_packs_and_exports_but_does_not_run) {
    run(0, "cp -r bare novel && echo '{\"model_type\": \"novel\"}' >novel/config.json && qpack novel novel.qm &&"
           "qinfo novel.qm --verify && qinfo novel.qm --export novel-out && test -s novel-out/model.safetensors");
    expect_one_message(1, "qrun novel.qm --tokens 1", "cannot run the architecture \"novel\"");
}

TEST(prompts_go_through_the_template_as_text) {
    run(0, "qrun chat.qm --tokenize --system S -p '<e>'");
    assert_string_equal(out.data, "[256, 115, 83, 257, 117, 60, 101, 62, 257, 97]\n");
    run(0, "printf '\\357\\273\\277x\\r\\ny\\r\\r\\n' | qrun chat.qm --tokenize");
    assert_string_equal(out.data, "[256, 117, 120, 10, 121, 257, 97]\n");
    run(0, "printf '\\377<e>\\0\\r\\n' | qrun chat.qm --tokenize --raw");
    assert_string_equal(out.data, "[255, 257, 0, 13, 10]\n");
}

TEST(template_variables_come_from_the_command_line) {
    run(0, "cp -r chat vars && echo '{{ bos_token if loud is not false }}{{ extra.b[1] if extra }}' "
           ">vars/chat_template.jinja && qpack vars vars.qm >&2 && qrun vars.qm --tokenize -p x");
    assert_string_equal(out.data, "[256]\n");
    run(0, "qrun vars.qm --tokenize -p x --var loud=true --var loud=false --var 'extra={\"b\": [1, \"=\"]}'");
    assert_string_equal(out.data, "[61]\n");
    assert_int_equal(errors.size, 0);
    run(0, "qrun vars.qm --tokenize -p x --var 'bos_token=\"<e>\"' --var lou=false");
    assert_string_equal(out.data, "[257]\n");
    assert_contains(errors.data, "--var lou has no effect");
}

TEST(a_base_models_chat_format_waits_for_a_request) {
    run(0, "cp -r chat base && rm base/tokenizer_config.json && qpack base plain.qm");
    expect_one_message(1, "qrun plain.qm -p x --chat", "--chat needs a chat template, and plain.qm has none");
    qerror err;
    packer job;
    const rule_set no_rules = {0};
    assert_ok(pack_plan(&job, scratch_path("base"), &(pack_request){.rules = &no_rules}, &err) &&
              qwriter_add_json(&job.writer, SECTION_CHAT, cJSON_Parse("{\"template\": \"<b>\", \"on_request\": true}"),
                               &err) &&
              pack_write(&job, scratch_path("base.qm"), &(pack_options){0}, &err));
    pack_free(&job);
    run(0, "for option in '' --chat '--system S' '--var a=1'; do qrun base.qm --tokenize -p x $option; done");
    assert_string_equal(out.data, "[120]\n[256]\n[256]\n[256]\n");
    run(0, "qrun base.qm -p x -n 1");
    assert_contains(errors.data, "--chat turns it on");
}

/* The tokenizer keeps the letters a to e, and the model's other 296 rows are padding. */
TEST(no_id_without_a_token_is_ever_chosen) {
    static const char *const settings[] = {"", "--temperature 9 -s 1",
                                           "--temperature 9 --top-k 64 -s 1 --batch-size 3"};
    run(0, "cp -r bare sparse");
    write_text(scratch_path("sparse/tokenizer.json"),
               "{\"model\": {\"vocab\": {\"a\": 3, \"b\": 70, \"c\": 71, \"d\": 200, \"e\": 250}, \"merges\": []}}");
    run(0, "qpack sparse sparse.qm");
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        run(0, "qrun sparse.qm --tokens 5,6,7,5,6,7,5 -n 40 %s", settings[i]);
        size_t letters = 0;
        for (size_t at = 0; at < out.size; at++)
            letters += out.data[at] >= 'a' && out.data[at] <= 'e';
        assert_int_equal(letters, strstr(settings[i], "batch") ? 120 : 40);
    }
}

TEST(a_seed_fixes_the_text_and_the_stream_equals_the_json) {
    run(0, "qrun chat.qm -p hello --temperature 2 -s 5 -n 100");
    buffer streamed = out;
    out = (buffer){0};
    assert_true(streamed.size > 20 && text_valid_utf8(streamed.data, streamed.size) == streamed.size);
    buffer quoted = {0};
    json_append_string(&quoted, streamed.data, streamed.size);
    run(0, "qrun chat.qm -p hello --temperature 2 -s 5 -n 100 --json");
    assert_contains(out.data, quoted.data);
    assert_contains(errors.data, "device: cpu");
    run(0, "qrun chat.qm -p hello --temperature 2 -s 6 -n 100 --json");
    assert_null(strstr(out.data, quoted.data));
    buffer_free(&quoted);
    buffer_free(&streamed);
}

TEST(generation_stops_for_each_reason) {
    run(0, "qrun chat.qm --raw -p abc -n 30 --temperature 9 -s 2 --json");
    assert_true(length_of("tokens") == 30 && length_of("prompt_tokens") == 3);
    assert_string_equal(json_text(result, "stop_reason"), "length");
    int first = token_at(0), letter = 1;
    for (int i = 0; i < 30; i++)
        assert_true(token_at(i) <= END); /* never a row of padding */
    while (letter < 30 && !(token_at(letter) > 32 && token_at(letter) < 127))
        letter++;
    run(0, "qrun chat.qm --raw -p abc -n 30 --temperature 9 -s 2 --json --stop never --stop \"$(printf '\\%o')\"",
        (unsigned)token_at(letter));
    assert_string_equal(json_text(result, "stop_reason"), "stop");
    run(0, "qrun chat.qm --raw -p abc -c 6 --json");
    assert_string_equal(json_text(result, "stop_reason"), "context");
    run(0,
        "cp -r chat eos && echo '{\"eos_token_id\": [299, %d]}' >eos/generation_config.json && qpack eos eos.qm >&2 &&"
        "qrun eos.qm --raw -p abc --temperature 9 -s 2 --json",
        first);
    assert_string_equal(json_text(result, "stop_reason"), "eos");
    assert_string_equal(json_text(result, "text"), "");
}

#define WITHOUT_NUL "sed s/u0000/u0001/g" /* which our parser refuses */

static cJSON *take_member(const char *key) {
    return cJSON_Duplicate(json_member(result, key), true);
}

TEST(speculation_leaves_the_tokens_unchanged) {
    static const char *const settings[] = {"loop.qm", "bare.qm -n 37", "bare.qm -c 50 --kv-cache int8",
                                           "loop.qm --temperature 0.1 --repeat-penalty 1.02 -s 3"};
    run(0, "qpack chat loop.qm -q int4wo-64-hqq"); /* under which this random model repeats itself */
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        run(0, "qrun %s --tokens 5,6,7,8,9,5,6,7,8,9,5,6 --json --no-speculation", settings[i]);
        cJSON *plain = take_member("tokens");
        assert_true(number("guesses") == 0);
        run(0, "qrun %s --tokens 5,6,7,8,9,5,6,7,8,9,5,6 --json", settings[i]);
        assert_that(cJSON_Compare(plain, json_member(result, "tokens"), true), "%s changes", settings[i]);
        assert_that(number("right_guesses") > 0, "%s does not repeat itself, and so shows nothing", settings[i]);
        cJSON_Delete(plain);
    }
}

TEST(a_batch_holds_what_each_seed_gives_alone) {
    enum { SEQUENCES = 5 };
    const char *command = "qrun chat.qm -p hello --temperature 3 --repeat-penalty 1.2 -n 60 --stop a --stop b --stop c";
    run(0, "%s -s 10 --batch-size %d --json | " WITHOUT_NUL, command, SEQUENCES);
    cJSON *batch = take_member("sequences");
    assert_int_equal(cJSON_GetArraySize(batch), SEQUENCES);
    int shortest = INT32_MAX, longest = 0;
    for (int i = 0; i < SEQUENCES; i++) {
        run(0, "%s -s %d --json | " WITHOUT_NUL, command, 10 + i);
        for (const cJSON *member = cJSON_GetArrayItem(batch, i)->child; member; member = member->next)
            assert_true(cJSON_Compare(member, json_member(result, member->string), true));
        shortest = MIN_OF(shortest, length_of("tokens"));
        longest = MAX_OF(longest, length_of("tokens"));
    }
    assert_true(shortest < longest);
    cJSON_Delete(batch);
    run(0, "(%s -s 1; printf '\\n---\\n'; %s -s 2) >apart && %s -s 1 --batch-size 2 | cmp - apart", command, command,
        command);
    run(0, "qrun bare.qm --tokens 1 -c 2 --batch-size 256 | sort -u | wc -l");
    assert_string_equal(out.data, "1\n");
    expect_one_message(2, "qrun chat.qm -i --batch-size 2", "does not go with");
}

TEST(the_models_sampling_defaults_apply) {
    run(0, "cp -r chat warm && echo '{\"do_sample\": true, \"temperature\": 3, \"top_p\": 0.9}' "
           ">warm/generation_config.json &&"
           "qpack warm warm.qm && qrun warm.qm -p x -s 1 -n 20 >own && qrun chat.qm -p x -n 20 >greedy &&"
           "qrun chat.qm -p x -s 1 -n 20 --temperature 3 --top-p 0.9 --top-k 50 | cmp - own &&"
           "qrun warm.qm -p x -n 20 --temperature 0 | cmp - greedy && ! cmp own greedy");
}

TEST(a_conversation_keeps_its_cache) {
    run(0, "printf 'one\\r\\n\\ntwo\\n/reset\\none\\n/exit\\nunread\\n' | qrun chat.qm -i -n 0 --system S");
    assert_string_equal(out.data, "\n\n\n");
    assert_contains(errors.data, "prompt: 10 tokens,");
    assert_contains(errors.data, "prompt: 17 tokens (10 cached)");
    assert_contains(errors.data, "prompt: 10 tokens (9 cached)");
}

TEST(logits_are_written_as_npy_without_a_tokenizer) {
    float *expected = tiny_logits(cpu_backend_open, scratch_path("bare.qm"), CACHE_F16, 3, 3);
    for (int step = 0; step < 2; step++) {
        run(0, "qrun bare.qm --tokens 300,7,17 --logits out.npy %s", step ? "--step" : "");
        buffer file = read_file(scratch_path("out.npy"));
        assert_int_equal(file.size, 128 + 3 * TINY_VOCABULARY * sizeof(float));
        assert_contains(file.data + 10, "'shape': (3, 301)");
        const float *logits = (const void *)(file.data + 128);
        for (size_t i = 0; i < 3 * TINY_VOCABULARY; i++)
            assert_true(fabsf(logits[i] - expected[i]) < 1e-2);
        buffer_free(&file);
    }
    free(expected);
    run(0, "qrun bare.qm --tokens 300,7,17 --logits last.npy --prefill 2 && cmp -i %zu:128 out.npy last.npy",
        128 + TINY_VOCABULARY * sizeof(float));
    expect_one_message(1, "qrun bare.qm --tokens 300,7,17 --logits last.npy --prefill 4", "only 3 tokens");
    run(0, "qrun bare.qm --tokens '[1, 2]' -n 4");
    assert_int_equal(cJSON_GetArraySize(result), 4);
}

TEST(the_benchmark_reports_its_fields) {
    static const char *const fields[] = {"prefill_tok_s",  "decode_tok_s",      "ttft_s",     "load_s",
                                         "bandwidth_gb_s", "peak_memory_bytes", "model_bytes"};
    run(0, "qrun bare.qm --bench --depth 100 --num-samples 2 --batch-size 3 --profile --json");
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        assert_that(number(fields[i]) > 0, "%s", fields[i]);
    assert_true(number("decode_tokens") == 60 &&
                json_member(json_member(json_member(result, "profile"), "decode"), "head"));
    expect_one_message(1, "qrun bare.qm --bench --prefill 161", "needs 161 positions");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(help_version_and_wrong_usage),
        cmocka_unit_test(failures_are_one_message),
        cmocka_unit_test(a_dry_run_writes_nothing_and_predicts_the_size),
        cmocka_unit_test(the_printed_map_packs_the_same_file),
        cmocka_unit_test(verify_names_what_is_damaged),
        cmocka_unit_test(an_unknown_family_packs_and_exports_but_does_not_run),
        cmocka_unit_test(prompts_go_through_the_template_as_text),
        cmocka_unit_test(template_variables_come_from_the_command_line),
        cmocka_unit_test(a_base_models_chat_format_waits_for_a_request),
        cmocka_unit_test(no_id_without_a_token_is_ever_chosen),
        cmocka_unit_test(a_seed_fixes_the_text_and_the_stream_equals_the_json),
        cmocka_unit_test(generation_stops_for_each_reason),
        cmocka_unit_test(speculation_leaves_the_tokens_unchanged),
        cmocka_unit_test(a_batch_holds_what_each_seed_gives_alone),
        cmocka_unit_test(the_models_sampling_defaults_apply),
        cmocka_unit_test(a_conversation_keeps_its_cache),
        cmocka_unit_test(logits_are_written_as_npy_without_a_tokenizer),
        cmocka_unit_test(the_benchmark_reports_its_fields),
    };
    return cmocka_run_group_tests(tests, make_models, NULL);
}
