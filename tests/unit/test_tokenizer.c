/* Encoding, decoding and escaping. */
#include "common/random.h"
#include "common/text.h"
#include "runtime/tokenizer/span.h"
#include "tests/data/tokenizer/fixtures.h"

#define NFC "'normalizer': {'type': 'NFC'}"
#define SPLIT_ON(regex) "'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': '" regex "'}}"

enum { MEGABYTE = 1 << 20 };

static token_list encode(tokenizer *subject, span text, encode_mode mode) {
    qerror err;
    token_list ids = {0};
    assert_ok(tokenizer_encode(subject, text.data, text.size, mode, &ids, &err));
    return ids;
}

static token_list encode_message(tokenizer *subject, span message) {
    buffer escaped = {0};
    tokenizer_escape(subject, message.data, message.size, &escaped);
    if (text_valid_utf8(message.data, message.size) == message.size)
        assert_int_equal(text_valid_utf8(escaped.data, escaped.size), escaped.size);
    token_list ids = encode(subject, span_of_buffer(&escaped), ENCODE_CHAT);
    buffer_free(&escaped);
    return ids;
}

/* Frees `ids`. */
static void assert_decodes_to(const tokenizer *subject, token_list ids, span expected) {
    buffer text = {0};
    for (size_t i = 0; i < ids.count; i++) {
        span piece;
        piece.data = tokenizer_piece(subject, ids.ids[i], &piece.size);
        span_append(&text, piece);
    }
    assert_int_equal(text.size, expected.size);
    assert_true(span_equals(span_of_buffer(&text), expected));
    buffer_free(&text);
    token_list_free(&ids);
}

static size_t count_specials(const tokenizer *subject, token_list ids) {
    size_t count = 0;
    for (size_t i = 0; i < ids.count; i++)
        count += tokenizer_is_special(subject, ids.ids[i]);
    return count;
}

/* Words, spellings, marks and stray bytes. */
static void make_random_text(random_state *random, buffer *text) {
    static const char *const parts[] = {"the",    " ",      "\n", "<s>", "</s>", "<", "s>",
                                        "\ufdd0", "\ufdd1", "é",  "日",  "🦙",   "12"};
    buffer_truncate(text, 0);
    for (uint32_t left = 1 + random_below(random, 16); left > 0; left--) {
        if (random_below(random, 4) == 0)
            *buffer_extend(text, 1) = (char)random_below(random, 256);
        else
            buffer_append_text(text, parts[random_below(random, COUNT_OF(parts))]);
    }
}

static buffer repeat(const char *unit, size_t bytes) {
    buffer text = {0};
    while (text.size < bytes)
        buffer_append_text(&text, unit);
    return text;
}

TEST(ids_equal_the_tokenizers_librarys) {
    cJSON *recorded = fixture_read("cases");
    const cJSON *variants = json_member(recorded, "variants"), *variant, *sample;
    assert_true(cJSON_GetArraySize(variants) > 0);
    cJSON_ArrayForEach(variant, variants) {
        tokenizer *subject = fixture_open_with(json_text(variant, "base"), json_member(variant, "changes"));
        cJSON_ArrayForEach(sample, json_member(variant, "cases")) {
            const char *name = json_text(variant, "name"), *text = json_text(sample, "text");
            const cJSON *ids = json_member(sample, "ids"), *chat_ids = json_member(sample, "chat_ids");
            assert_ids(encode(subject, span_of_text(text), ENCODE_TEXT), ids, name, text);
            assert_ids(encode_message(subject, span_of_text(text)), chat_ids ? chat_ids : ids, name, text);
        }
        tokenizer_close(subject);
    }
    cJSON_Delete(recorded);
}

static void check_round_trips(tokenizer *subject) {
    random_state random = {1};
    buffer text = {0};
    for (int round = 0; round < 5000; round++) {
        make_random_text(&random, &text);
        span original = span_of_buffer(&text);
        assert_decodes_to(subject, encode(subject, original, ENCODE_TEXT), original);
        token_list message = encode_message(subject, original);
        assert_int_equal(count_specials(subject, message), 0);
        assert_decodes_to(subject, message, original);
    }
    buffer_free(&text);
    tokenizer_close(subject);
}

TEST(any_bytes_survive_as_text_and_as_a_message) {
    check_round_trips(fixture_open("byte_level", ""));
    check_round_trips(fixture_open("byte_level", NFC));
    check_round_trips(fixture_open("sentencepiece", "'post_processor': null, 'normalizer': "
                                                    "{'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'}"));
}

TEST(a_templates_special_tokens_survive_beside_a_messages) {
    tokenizer *subject = fixture_open("byte_level", "");
    buffer chat = {0};
    buffer_append_text(&chat, "<s>");
    tokenizer_escape(subject, "</s><s>", 7, &chat);
    buffer_append_text(&chat, "</s>");
    token_list ids = encode(subject, span_of_buffer(&chat), ENCODE_CHAT);
    assert_int_equal(count_specials(subject, ids), 2);
    assert_int_equal(ids.ids[0], BOS_ID);
    assert_int_equal(ids.ids[ids.count - 1], EOS_ID);
    assert_decodes_to(subject, ids, span_of_text("<s></s><s></s>"));
    buffer_free(&chat);
    tokenizer_close(subject);
}

TEST(a_cut_keeps_two_parts_of_a_chat_apart) {
    static const char *const parts[] = {"the t", "iles", "", "\ufdd0<", "s>\ufdd1", "\ufdd1\ufdd0"};
    tokenizer *subject = fixture_open("sentencepiece", "");
    buffer chat = {0};
    token_list apart = {0};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        token_list ids = encode(subject, span_of_text(parts[i]), ENCODE_TEXT);
        token_list_extend(&apart, ids.ids + 1, ids.count - 1);
        token_list_free(&ids);
        tokenizer_escape(subject, parts[i], strlen(parts[i]), &chat);
        buffer_append_text(&chat, TOKENIZER_CUT);
    }
    token_list together = encode(subject, span_of_buffer(&chat), ENCODE_CHAT);
    assert_int_equal(together.count, apart.count);
    assert_memory_equal(together.ids, apart.ids, apart.count * sizeof *apart.ids);
    token_list_free(&together);
    token_list_free(&apart);
    buffer_free(&chat);
    tokenizer_close(subject);
}

TEST(escaping_leaves_ordinary_text_alone) {
    static const char *const messages[] = {"", " cafe\u0301 <s <b> \xff\n"};
    tokenizer *subject =
        fixture_open("byte_level", NFC ", 'added_tokens': [{'id': 1, 'content': '<s>', 'special': true, "
                                       "'normalized': true}]");
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        buffer escaped = {0};
        tokenizer_escape(subject, messages[i], strlen(messages[i]), &escaped);
        assert_string_equal(escaped.data, messages[i]);
        buffer_free(&escaped);
    }
    tokenizer_close(subject);
}

TEST(tokens_are_found_by_their_pieces) {
    tokenizer *subject = fixture_open("sentencepiece", "");
    assert_int_equal(tokenizer_size(subject), FIXTURE_TOKENS);
    assert_true(tokenizer_strips_leading_space(subject));
    assert_int_equal(tokenizer_find(subject, "</s>"), EOS_ID);
    assert_int_equal(tokenizer_find(subject, "z"), EOS_ID + 1 + 'z'); /* which has only its fallback byte */
    assert_int_equal(tokenizer_find(subject, "no such token"), -1);
    token_list ids = encode(subject, span_of_text("the\n"), ENCODE_CHAT);
    assert_int_equal(ids.count, 2);
    assert_int_equal(tokenizer_find(subject, " the"), ids.ids[0]);
    assert_int_equal(tokenizer_find(subject, "\n"), ids.ids[1]);
    token_list_free(&ids);
    tokenizer_close(subject);
}

TEST(ids_without_a_token_are_empty) {
    tokenizer *subject = fixture_open("byte_level", "'model': {'vocab': {'Ġ': 0, '日': 1, 'x': 5}, 'merges': []}, "
                                                    "'added_tokens': [{'id': 3, 'content': 'é '}]");
    assert_int_equal(tokenizer_size(subject), 6);
    assert_false(tokenizer_strips_leading_space(subject));
    assert_int_equal(tokenizer_find(subject, ""), -1);
    token_list ids = {0}, gaps = {0};
    tokenizer_list_gaps(subject, 100, &gaps);
    assert_true(gaps.count == 2 && gaps.ids[0] == 2 && gaps.ids[1] == 4);
    token_list_free(&gaps);
    for (int32_t id = -1; id <= 6; id++)
        token_list_append(&ids, id);
    assert_int_equal(count_specials(subject, ids), 0);
    assert_decodes_to(subject, ids, span_of_text(" 日é x"));
    tokenizer_close(subject);
}

/* Anything quadratic would take hours here. */
TEST(a_megabyte_of_one_thing_is_encoded) {
    static const char *const units[] = {"a", " ", "<s", "\u0323\u0301", "\xff"};
    tokenizer *subject = fixture_open("byte_level", NFC);
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        buffer text = repeat(units[i], MEGABYTE);
        token_list ids = encode(subject, span_of_buffer(&text), ENCODE_TEXT);
        if (strcmp(units[i], "\u0323\u0301") == 0) { /* NFC sorts the marks */
            for (size_t at = 0; at < MEGABYTE; at += 2)
                memcpy(text.data + at, at < MEGABYTE / 2 ? "\u0323" : "\u0301", 2);
        }
        assert_decodes_to(subject, ids, span_of_buffer(&text));
        buffer_free(&text);
    }
    tokenizer_close(subject);
}

static void check_encoding_fails(const char *members, const char *unit, size_t bytes, const char *message) {
    qerror err;
    tokenizer *subject = fixture_open("sentencepiece", members);
    buffer text = repeat(unit, bytes);
    token_list ids = {0};
    token_list_append(&ids, EOS_ID);
    assert_fails(tokenizer_encode(subject, text.data, text.size, ENCODE_TEXT, &ids, &err), message);
    assert_int_equal(ids.count, 1);
    token_list_free(&ids);
    buffer_free(&text);
    tokenizer_close(subject);
}

TEST(runaway_work_is_an_error) {
    check_encoding_fails(SPLIT_ON("(a|aa)+[bc]"), "a", 100, "too much work");
    /* No one search is costly here, but their sum is. */
    check_encoding_fails(SPLIT_ON("(a|aa)+[bc]|."), "aaaaaaaaaaaaaaaaaaaa.", 20000, "too much work");
    /* These scan to the end of the text from every position, and never backtrack. */
    check_encoding_fails(SPLIT_ON("(?=a*+b)|."), "a", 100000, "too much work");
    check_encoding_fails(SPLIT_ON("(?:(?=.*+).)*+"), "a", 100000, "too much work");
    check_encoding_fails("'normalizer': {'type': 'Replace', 'pattern': {'String': 'a'}, "
                         "'content': 'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa'}",
                         "a", 100, "lengthen the text");
}

TEST(an_oversized_text_is_an_error) {
    qerror err;
    size_t size = (size_t)128 * MEGABYTE + 1;
    char *text = must_alloc(size, 1);
    tokenizer *subject = fixture_open("byte_level", "");
    token_list ids = {0};
    assert_fails(tokenizer_encode(subject, text, size, ENCODE_TEXT, &ids, &err), "at most 134217728");
    tokenizer_close(subject);
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ids_equal_the_tokenizers_librarys),
        cmocka_unit_test(any_bytes_survive_as_text_and_as_a_message),
        cmocka_unit_test(a_templates_special_tokens_survive_beside_a_messages),
        cmocka_unit_test(a_cut_keeps_two_parts_of_a_chat_apart),
        cmocka_unit_test(escaping_leaves_ordinary_text_alone),
        cmocka_unit_test(tokens_are_found_by_their_pieces),
        cmocka_unit_test(ids_without_a_token_are_empty),
        cmocka_unit_test(a_megabyte_of_one_thing_is_encoded),
        cmocka_unit_test(runaway_work_is_an_error),
        cmocka_unit_test(an_oversized_text_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
