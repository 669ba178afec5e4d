/* Files from strangers: damaged ones, wrong ones, and ones that mean harm. */
#include "runtime/session.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/tiny_model.h"

static qerror err;

static int make_models(void **) {
    add_byte_tokenizer(tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("model"), 2));
    run(0, "qpack model model.qm");
    return 0;
}

enum { TOKENS = 2 };

static bool compute_logits(const char *path, float logits[TOKENS * TINY_VOCABULARY]) {
    model packed;
    session *running = model_open(&packed, path, &err)
                           ? session_open(&packed, &(forward_options){.open_backend = cpu_backend_open}, &err)
                           : NULL;
    bool ok = running && session_feed(running, (const int32_t[TOKENS]){7, 300}, TOKENS, TOKENS, logits, &err);
    session_close(running);
    model_close(&packed);
    return ok;
}

TEST(a_flipped_bit_or_a_cut_is_refused_or_changes_no_logit) {
    enum { TRIALS = 1000, SECTIONS_BYTES = 4000 };
    const char *paths[] = {scratch_path("model.qm"), pack_tiny_family("qwen3_moe", "{\"_default\": \"nf4\"}")};
    random_state random = {9};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        uint32_t expected[TOKENS * TINY_VOCABULARY], got[TOKENS * TINY_VOCABULARY];
        assert_ok(compute_logits(paths[i], (float *)expected));
        buffer whole = read_file(paths[i]);
        const char *path = scratch_path("damaged.qm");
        size_t refused = 0;
        for (uint32_t trial = 0, size = (uint32_t)whole.size; trial < TRIALS / COUNT_OF(paths); trial++) {
            uint32_t at = size - 1 - random_below(&random, trial % 3 ? size : SECTIONS_BYTES);
            bool cuts = trial % 5 == 0;
            write_file(path, whole.data, cuts ? at : size);
            if (!cuts) flip_bit(path, at, random_below(&random, 8));
            bool runs = compute_logits(path, (float *)got);
            assert_that(runs ? memcmp(got, expected, sizeof got) == 0 : strstr(err.message, path) != NULL, "byte %u",
                        at);
            refused += !runs;
        }
        print_message("# %zu of %zu refused\n", refused, TRIALS / COUNT_OF(paths));
        buffer_free(&whole);
    }
}

static void expect_refusal(const char *setup, const char *cause) {
    run(0, "rm -rf copy && cp -r model copy && cd copy && %s", setup);
    assert_fails(pack_with_rules(scratch_path("copy/"), "{}", scratch_path("refused.qm"), &err), cause);
}

TEST(a_wrong_file_is_named_in_every_place) {
    static const char *const kinds[][2] = {
        {"printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:00\\nsize 9\\n'", "a Git LFS pointer"},
        {"printf '\\n<!DOCTYPE html>\\n<html></html>'", "a web page"},
        {"printf 'GGUF\\3\\0\\0\\0\\1\\0\\0\\0'", "a GGUF file"},
        {"printf 'Entry not found'", "a server's error message"},
        {"head -c 4096 /dev/zero", "only zeros"},
        {"true", "an empty file"},
    };
    static const char *const places[] = {"model-1.safetensors", "model.safetensors.index.json",
                                         "config.json",         "tokenizer.json",
                                         "chat_template.jinja", "tokenizer.model; rm tokenizer.json"};
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        for (size_t place = 0; place < COUNT_OF(places); place++) {
            char *setup = must_format("%s >%s", kinds[kind][0], places[place]);
            expect_refusal(setup, kinds[kind][1]);
            free(setup);
        }
        run(0, "%s >wrong", kinds[kind][0]);
        expect_one_message(1, "qrun wrong -p x", kinds[kind][1]);
        expect_one_message(1, "qpack model x.qm --map wrong", kinds[kind][1]);
    }
    expect_refusal("truncate -s 100 model-0.safetensors", "cut short in its header");
    expect_refusal("truncate -s -1 model-0.safetensors", "was cut short");
    expect_one_message(1, "head -c 9000 model.qm >wrong && qinfo wrong", "was cut short");
    expect_one_message(1, "tr -d '\\r' <model.qm >wrong && qinfo wrong", "the header is damaged");
    expect_one_message(1, "qinfo model/model-0.safetensors", "a safetensors file, which qpack packs");
    expect_one_message(1, "qpack model.qm x.qm", "found a .qm file");
    expect_one_message(1, "echo text | gzip >wrong && qrun model.qm --perplexity wrong", "a gzip file");
}

TEST(a_folder_reaches_for_none_of_the_users_files) {
    run(0, "mkdir -p .docker other cache/models--a--b/blobs && echo secret >secret && echo {} >.docker/config.json &&"
           "cp model/tokenizer.json other && cp model/config.json cache/models--a--b/blobs/0123");
    expect_refusal("sed -i 's|model-1|../model/model-1|g' *.index.json", "outside the folder");
    expect_refusal("sed -i \"s|model-1|$PWD/model-1|g\" *.index.json", "outside the folder");
    expect_refusal("ln -s ../secret vocab.txt", "vocab.txt is a link to");
    expect_refusal("ln -s ../secret chat_template.jinja", "is a link to");
    expect_refusal("ln -sf ../.docker/config.json .", "is a link to");
    expect_refusal("mkfifo added_tokens.json", "a pipe or device");
    run(0,
        "rm -rf copy && cp -r model copy && ln -sf ../other/tokenizer.json copy &&"
        "ln -sf ../cache/models--a--b/blobs/0123 copy/config.json && qpack copy linked.qm && cmp model.qm linked.qm");
}

TEST(names_put_no_escape_code_on_a_terminal_and_no_markup_in_a_page) {
    static const char *const commands[] = {"qpack sly sly.qm --dry-run", "qpack sly sly.qm --json",
                                           "qpack sly sly.qm",           "qinfo sly.qm --tensors",
                                           "qinfo sly.qm --json",        "qinfo sly.qm --map",
                                           "! qrun sly.qm -p x",         "qinfo sly.qm --html p.html && cat p.html"};
    tiny_model *tiny = tiny_model_from_config("{\"model_type\": \"\\u001b]0;x\\u0007\\u009b2J<script>\"}");
    tiny_model_add(tiny, "layers.0.\x1b[2J\u009b\x7f\r\"><script>.weight", "F32", shape_of(4, 32, 0), 0, 1);
    tiny_model_save(tiny, scratch_path("sly"), 1);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        run(0, "{ %s; } 2>&1", commands[i]);
        assert_contains(out.data, "script");
        assert_that(!strpbrk(out.data, "\x1b\a\r\x7f") && !strstr(out.data, "\u009b"), "%s", commands[i]);
    }
    assert_null(strstr(out.data, "<script"));
}

TEST(a_mistake_in_a_text_has_its_line_and_column) {
    expect_one_message(1, "printf '\\357\\273\\277a\\r\\n\\303\\251b\\351' | qrun model.qm",
                       "stdin: line 2, column 3: not");
    expect_one_message(1, "printf 'a\\0b\\0' >t.txt && qpack model x.qm -q gptq-4 --calib t.txt",
                       "line 1, column 2: a NUL");
    run(1, "printf 'a\\0b\\n' | qrun model.qm -i");
    assert_contains(errors.data, "column 2: a NUL");
    run(0, "cp -r model 'm\u00f6del \u65e5\u672c' && qpack 'm\u00f6del \u65e5\u672c/' '\u00e9.qm' && cmp model.qm "
           "'\u00e9.qm' &&"
           "qinfo '\u00e9.qm' --export '\u00fc/' && test -s '\u00fc/config.json'");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_flipped_bit_or_a_cut_is_refused_or_changes_no_logit),
        cmocka_unit_test(a_wrong_file_is_named_in_every_place),
        cmocka_unit_test(a_folder_reaches_for_none_of_the_users_files),
        cmocka_unit_test(names_put_no_escape_code_on_a_terminal_and_no_markup_in_a_page),
        cmocka_unit_test(a_mistake_in_a_text_has_its_line_and_column),
    };
    return cmocka_run_group_tests(tests, make_models, NULL);
}
