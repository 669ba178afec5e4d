/* Tokenizers from other files than tokenizer.json: their ids, and what is refused. */
#include "common/random.h"
#include "tests/data/tokenizer/folders.h"

#include <unistd.h>

#define BYTES(literal) {literal, sizeof(literal) - 1}
#define PIECE_A "\n\3\n\1a"
#define UNKNOWN_PIECE "\n\5\n\1?\x18\2"
#define BPE "\x12\2\x18\2"
#define KEEPS_SPACES "\x1a\2\x20\0"

/* As qrun decodes. */
static buffer decode(const tokenizer *subject, const token_list *ids) {
    buffer text = {0};
    for (size_t i = 0; i < ids->count; i++) {
        span piece;
        piece.data = tokenizer_piece(subject, ids->ids[i], &piece.size);
        if (!tokenizer_is_special(subject, ids->ids[i])) span_append(&text, piece);
    }
    return text;
}

static void check_cases(const char *folder, const cJSON *cases) {
    qerror err;
    opened_folder model;
    assert_ok(folder_open(&model, folder, &err));
    assert_true(cJSON_GetArraySize(cases) > 0);
    const cJSON *sample;
    cJSON_ArrayForEach(sample, cases) {
        const char *text = json_text(sample, "text");
        token_list ids = {0};
        assert_ok(tokenizer_encode(model.tokenizer, text, strlen(text), ENCODE_TEXT, &ids, &err));
        buffer decoded = decode(model.tokenizer, &ids);
        const char *shown = span_of_buffer(&decoded).data;
        assert_string_equal(shown + (*shown == ' ' && tokenizer_strips_leading_space(model.tokenizer)),
                            json_text(sample, "decoded"));
        assert_ids(ids, json_member(sample, "ids"), folder, text);
        buffer_free(&decoded);
    }
    folder_close(&model);
}

TEST(ids_and_texts_equal_each_librarys) {
    cJSON *all = fixture_read("folders");
    const cJSON *recorded;
    cJSON_ArrayForEach(recorded, all) {
        check_cases(folder_make(recorded->string, recorded->string), json_member(recorded, "cases"));
    }
    cJSON_Delete(all);
}

static buffer import_section(const char *folder) {
    qerror err;
    opened_folder model;
    assert_ok(folder_open(&model, folder, &err));
    buffer section = model.section;
    model.section = (buffer){0};
    folder_close(&model);
    return section;
}

static void assert_same_tokenizer(const char *first, const char *second) {
    buffer a = import_section(first), b = import_section(second);
    assert_true(a.size > 0 && span_equals(span_of_buffer(&a), span_of_buffer(&b)));
    buffer_free(&a);
    buffer_free(&b);
}

static void save_as_on_windows(const char *path) {
    buffer original = read_file(path), saved = {0};
    buffer_append_text(&saved, "\ufeff");
    for (size_t i = 0; i < original.size; i++)
        buffer_printf(&saved, "%s%c", original.data[i] == '\n' ? "\r" : "", original.data[i]);
    write_file(path, saved.data, saved.size);
    buffer_free(&original);
    buffer_free(&saved);
}

TEST(a_byte_order_mark_and_carriage_returns_change_nothing) {
    save_as_on_windows(folder_path(folder_make("windows/llama3", "llama3"), "tokenizer.model"));
    assert_same_tokenizer("windows/llama3", folder_make("unix/llama3", "llama3"));
    static const char *const names[] = {"vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"};
    folder_make("windows/pair", "older files");
    for (size_t i = 0; i < COUNT_OF(names); i++)
        save_as_on_windows(folder_path("windows/pair", names[i]));
    assert_same_tokenizer("windows/pair", folder_make("unix/pair", "older files"));
}

TEST(opt_needs_no_settings) {
    assert_int_equal(unlink(folder_path(folder_make("bare-opt", "opt"), "tokenizer_config.json")), 0);
    assert_same_tokenizer("bare-opt", folder_make("whole-opt", "opt"));
}

TEST(only_metas_tokenizer_may_lie_one_folder_up) {
    folder_copy("download", "tokenizer.model", "fallback.model");
    assert_int_equal(unlink(folder_path(folder_make("download/7b", "llama2"), "tokenizer.model")), 0);
    assert_same_tokenizer("download/7b", folder_make("beside", "llama2"));
    assert_int_equal(unlink(folder_path(folder_make("download/other", "aria"), "tokenizer.model")), 0);
    assert_int_equal(import_section("download/other").size, 0);
}

TEST(settings_can_turn_the_dummy_prefix_off) {
    qerror err;
    opened_folder model;
    folder_set(folder_make("no-prefix", "aria"), "tokenizer_config.json", "'add_prefix_space': false");
    assert_ok(folder_open(&model, "no-prefix", &err));
    token_list ids = {0};
    assert_ok(tokenizer_encode(model.tokenizer, "a", 1, ENCODE_CHAT, &ids, &err));
    assert_true(ids.count == 1 && ids.ids[0] == tokenizer_find(model.tokenizer, "a"));
    assert_false(tokenizer_strips_leading_space(model.tokenizer));
    token_list_free(&ids);
    folder_close(&model);
}

static void expect_refusal(const char *folder, const char *file, const char *message) {
    qerror err;
    opened_folder model;
    assert_fails(folder_open(&model, folder, &err), message);
    assert_contains(err.message, file);
    folder_close(&model);
}

TEST(model_files_that_are_damaged_or_not_implemented_are_refused) {
    static const struct {
        span bytes;
        const char *message;
    } refusals[] = {
        {BYTES(UNKNOWN_PIECE BPE), "ends before its settings"},
        {BYTES("\n\x7f"), "ends inside a field"},
        {BYTES("\n\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\1"), "more than 64 bits"},
        {BYTES(UNKNOWN_PIECE "\x0b"), "field 1 has the unknown type 3"},
        {BYTES("\n\2\x10\1"), "piece 0: field 2 has type 0, not 5"},
        {BYTES("\n\0"), "piece 0: its text is empty"},
        {BYTES(PIECE_A "\n\3\n\1\xff"), "piece 1: its text is empty or not UTF-8"},
        {BYTES("\n\5\n\1a\x18\7"), "its type is unknown"},
        {BYTES("\n\10\n\1a\x15\0\0\xc0\x7f"), "its score is not a number"},
        {BYTES(PIECE_A BPE KEEPS_SPACES), "no piece of the type UNKNOWN"},
        {BYTES(UNKNOWN_PIECE PIECE_A PIECE_A BPE KEEPS_SPACES), "piece 2: \"a\" occurs twice"},
        {BYTES(UNKNOWN_PIECE "\x12\0" KEEPS_SPACES), "a model_type other than BPE"},
        {BYTES(UNKNOWN_PIECE BPE "\x1a\0"), "remove_extra_whitespaces"},
        {BYTES(UNKNOWN_PIECE BPE KEEPS_SPACES "\x1a\3\x12\1x"), "a normalizer's precompiled_charsmap"},
        {BYTES(UNKNOWN_PIECE BPE KEEPS_SPACES "\x2a\3\x12\1x"), "a denormalizer's precompiled_charsmap"},
        {BYTES(UNKNOWN_PIECE BPE KEEPS_SPACES "\x1a\2\x28\0"), "without escape_whitespaces"},
        {BYTES(UNKNOWN_PIECE BPE KEEPS_SPACES "\x12\3\xc0\1\1"), "treat_whitespace_as_suffix"},
        {BYTES(UNKNOWN_PIECE "\n\5\n\1a\x18\5" BPE KEEPS_SPACES), "the type UNUSED"},
        {BYTES(UNKNOWN_PIECE PIECE_A "\n\4\n\2az" BPE KEEPS_SPACES), "a character that is not a piece"},
        {BYTES(""), "an empty file"},
        {BYTES("YQ== 0\n"), "some of the 256 bytes have no token"},
        {BYTES("YQ== 0\nYg 1\n"), "line 2: expected a token in base64"},
        {BYTES("Y!== 0"), "line 1: expected a token in base64"},
        {BYTES("YQ== -1"), "line 1: expected a token in base64"},
        {BYTES("YQ=="), "line 1: expected a token in base64"},
        {BYTES("YQ== 99999999999999999999"), "must be below 4194304"},
        {BYTES("YQ== 0\nYg== 0"), "both have id 0"},
        {BYTES("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"},
    };
    folder_make("model", "llama2");
    for (size_t i = 0; i < COUNT_OF(refusals); i++) {
        write_file(folder_path("model", "tokenizer.model"), refusals[i].bytes.data, refusals[i].bytes.size);
        expect_refusal("model", "tokenizer.model: ", refusals[i].message);
    }
}

TEST(limits_are_enforced) {
    const char *path = folder_path(folder_make("large", "llama3"), "tokenizer.model");
    buffer text = read_file(path);
    for (int i = 0; i < 171; i++)
        buffer_append_text(&text, "YWFh");
    buffer_append_text(&text, " 500\n");
    write_text(path, text.data);
    expect_refusal("large", "tokenizer.model: ", "token 500 has more than 512 bytes");
    assert_int_equal(truncate(path, (64 << 20) + 1), 0);
    expect_refusal("large", "tokenizer.model", "limit");
    buffer_free(&text);
}

TEST(pairs_and_settings_that_disagree_are_refused) {
#define LISTED(id, token) "{\"added_tokens_decoder\": {\"" id "\": " token "}}"
    static const char *const refusals[][3] = {
        {"merges.txt", "#version: 0.2\n", "it has no merges"},
        {"merges.txt", "h e\n\nh e x\n", "line 3: expected two tokens"},
        {"merges.txt", "# #\n", "line 1: \"##\" is not in the vocabulary"},
        {"merges.txt", "\xff", "not valid UTF-8"},
        {"vocab.json", "{\"a\": -1}", "the id of \"a\""},
        {"added_tokens.json", "{\"<x>\": 5}", "both have id 5"},
        {"added_tokens.json", "{\"<s>\": 400}", "has id 400 here, and 1 in the vocabulary"},
        {"added_tokens.json", "{\"<x>\": \"400\"}", "must be a whole number"},
        {"tokenizer_config.json", LISTED("x", "{\"content\": \"<x>\"}"), "\"x\" must be an id"},
        {"tokenizer_config.json", LISTED("400", "{}"), "with a token"},
        {"tokenizer_config.json", "{\"added_tokens_decoder\": [1]}", "expected an object"},
        {"tokenizer_config.json", "{\"add_bos_token\": 1}", "must be true or false"},
    };
    for (size_t i = 0; i < COUNT_OF(refusals); i++) {
        write_text(folder_path(folder_make("pair", "older files"), refusals[i][0]), refusals[i][1]);
        expect_refusal("pair", refusals[i][0], refusals[i][2]);
    }
    folder_set(folder_make("pair", "opt"), "tokenizer_config.json", "'tokenizer_class': 'CLIPTokenizer'");
    expect_refusal("pair", "vocab.json", "not for CLIPTokenizer");
    assert_int_equal(unlink(folder_path(folder_make("pair", "opt"), "merges.txt")), 0);
    expect_refusal("pair", "merges.txt", "download it");
}

/* From a copy of the exact size, so that a sanitizer sees any read past the end. */
static bool import_and_use(span bytes, bool is_sentencepiece) {
    char *copy = memcpy(must_alloc(bytes.size, 1), bytes.data, bytes.size);
    span exact = {copy, bytes.size};
    qerror err;
    tokenizer_draft draft;
    buffer section = {0};
    draft_start(&draft);
    bool ok = (is_sentencepiece ? import_sentencepiece(&draft, exact, true, &err)
                                : import_tiktoken(&draft, exact, &err) && import_llama3_special_tokens(&draft, &err)) &&
              draft_finish(&draft, &section, &err);
    draft_free(&draft);
    free(copy);
    tokenizer *subject = ok ? tokenizer_open(section.data, section.size, &err) : NULL;
    if (ok) assert_usable(subject);
    tokenizer_close(subject);
    buffer_free(&section);
    return ok;
}

static void check_damaged(const char *path, bool is_sentencepiece) {
    enum { ROUNDS = 500 };
    random_state random = {3};
    buffer sound = read_file(path), damaged = {0};
    int imported = 0;
    for (int round = 0; round < ROUNDS; round++) {
        bool is_cut = round % 5 == 0;
        buffer_truncate(&damaged, 0);
        buffer_append(&damaged, sound.data, is_cut ? random_below(&random, (uint32_t)sound.size) : sound.size);
        if (!is_cut) flip_random_bits(&random, &damaged);
        bool ok = import_and_use(span_of_buffer(&damaged), is_sentencepiece);
        assert_false(ok && is_cut && is_sentencepiece);
        imported += ok;
    }
    assert_in_range(imported, 1, ROUNDS - 1);
    buffer_free(&sound);
    buffer_free(&damaged);
}

TEST(a_damaged_model_file_is_refused_or_safe_to_use) {
    check_damaged("tests/data/tokenizer/fallback.model", true);
    check_damaged("tests/data/tokenizer/ties.model", true);
    check_damaged("tests/data/tokenizer/ranks.model", false);
}

TEST(damaged_pairs_and_settings_are_refused_or_safe_to_use) {
    enum { ROUNDS = 100 };
    static const char *const names[] = {"merges.txt", "vocab.json", "tokenizer_config.json"};
    random_state random = {4};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *path = folder_path(folder_make("damaged", "qwen2"), names[i]);
        buffer sound = read_file(path), damaged = {0};
        int imported = 0;
        for (int round = 0; round < ROUNDS; round++) {
            buffer_truncate(&damaged, 0);
            span_append(&damaged, span_of_buffer(&sound));
            flip_random_bits(&random, &damaged);
            write_file(path, damaged.data, damaged.size);
            qerror err;
            opened_folder model;
            bool ok = folder_open(&model, "damaged", &err);
            if (ok) assert_usable(model.tokenizer);
            imported += ok;
            folder_close(&model);
        }
        assert_true(imported < ROUNDS);
        buffer_free(&sound);
        buffer_free(&damaged);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ids_and_texts_equal_each_librarys),
        cmocka_unit_test(a_byte_order_mark_and_carriage_returns_change_nothing),
        cmocka_unit_test(opt_needs_no_settings),
        cmocka_unit_test(only_metas_tokenizer_may_lie_one_folder_up),
        cmocka_unit_test(settings_can_turn_the_dummy_prefix_off),
        cmocka_unit_test(model_files_that_are_damaged_or_not_implemented_are_refused),
        cmocka_unit_test(limits_are_enforced),
        cmocka_unit_test(pairs_and_settings_that_disagree_are_refused),
        cmocka_unit_test(a_damaged_model_file_is_refused_or_safe_to_use),
        cmocka_unit_test(damaged_pairs_and_settings_are_refused_or_safe_to_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
