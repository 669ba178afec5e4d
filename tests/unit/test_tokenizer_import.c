/* What the importer of tokenizer.json refuses, and that its output is canonical. */
#include "runtime/tokenizer/section.h"
#include "tests/data/tokenizer/fixtures.h"

#define SEQUENCE(stage, key, items) "'" stage "': {'type': 'Sequence', '" key "': [" items "]}"
#define PRE_TOKENIZERS(items) SEQUENCE("pre_tokenizer", "pretokenizers", items)
#define DECODERS(items) SEQUENCE("decoder", "decoders", items)
#define SPLIT(pattern) "'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'pattern': " pattern "}"
#define REPLACE(from, to) "{'type': 'Replace', 'pattern': {'String': '" from "'}, 'content': '" to "'}"
#define TEMPLATE(items, ids) \
    "{'type': 'TemplateProcessing', 'single': [" items "], 'special_tokens': {'s': {'ids': [" ids "]}}}"
#define TEXT "{'Sequence': {'id': 'A'}}"
#define TOKEN(name) "{'SpecialToken': {'id': '" name "'}}, "
#define BYTE_LEVEL "{'type': 'ByteLevel'}"
#define FUSE "{'type': 'Fuse'}"
#define ONLY_A "'added_tokens': [], 'model': {'vocab': {'a': 0}, "

typedef struct {
    const char *members, *message;
} refusal;

static void check_refusal(const char *base, const char *members, const char *message) {
    qerror err;
    buffer section = {0};
    cJSON *changes = fixture_changes(members);
    assert_that(!fixture_import(base, changes, &section, &err), "%s was accepted", members);
    assert_contains(err.message, message);
    assert_int_equal(section.size, 0);
    buffer_free(&section);
    cJSON_Delete(changes);
}

static void check_refusals(const char *base, const refusal *refusals, size_t count) {
    for (size_t i = 0; i < count; i++)
        check_refusal(base, refusals[i].members, refusals[i].message);
}

TEST(unknown_components_are_refused_by_name) {
    static const refusal refusals[] = {
        {"'normalizer': {'type': 'NFKC'}", "normalizer: this release does not implement \"NFKC\""},
        {PRE_TOKENIZERS("{'type': 'Whitespace'}"), "pre_tokenizer: this release does not implement \"Whitespace\""},
        {"'post_processor': {'type': 'RobertaProcessing'}", "RobertaProcessing"},
        {"'decoder': {'type': 'WordPiece'}", "decoder: this release does not implement \"WordPiece\""},
        {"'model': {'type': 'Unigram'}", "model: this release does not implement \"Unigram\""},
        {"'model': {'dropout': 0.1}", "dropout"},
        {"'model': {'continuing_subword_prefix': '##'}", "continuing_subword_prefix"},
        {"'model': {'end_of_word_suffix': '</w>'}", "end_of_word_suffix"},
        {"'model': {'ignore_merges': true}", "only with ByteLevel"},
    };
    check_refusals("sentencepiece", refusals, COUNT_OF(refusals));
}

TEST(unusual_pipelines_are_refused) {
    static const refusal refusals[] = {
        {"'normalizer': {}", "\"type\" is missing"},
        {"'normalizer': {'type': 'Sequence'}", "needs the list \"normalizers\""},
        {"'normalizer': {'type': 'Replace', 'pattern': {'Regex': ' +'}, 'content': ' '}", "a Regex pattern"},
        {"'normalizer': " REPLACE("", "a"), "the pattern is empty"},
        {PRE_TOKENIZERS(BYTE_LEVEL ", {'type': 'Digits'}"), "Digits: this release implements nothing after ByteLevel"},
        {PRE_TOKENIZERS(BYTE_LEVEL ", " BYTE_LEVEL), "occurs twice"},
        {PRE_TOKENIZERS("{'type': 'Split', 'behavior': 'Other'}"), "\"Other\""},
        {SPLIT("{}"), "must hold a \"Regex\" or a \"String\""},
        {PRE_TOKENIZERS("{'type': 'Metaspace', 'replacement': 'ab'}"), "one character"},
        {PRE_TOKENIZERS("{'type': 'Digits'}, {'type': 'Metaspace', 'replacement': '_', 'prepend_scheme': 'first'}"),
         "\"first\" after a step that splits"},
        {"'post_processor': " TEMPLATE("", "1"), "lacks the sequence A"},
        {"'post_processor': " TEMPLATE(TEXT ", " TEXT, "1"), "the sequence A once"},
        {"'post_processor': " TEMPLATE(TOKEN("t") TEXT, "1"), "no ids for \"t\""},
        {"'post_processor': " TEMPLATE(TOKEN("s") TEXT, "-1"), "invalid id"},
        {"'post_processor': " TEMPLATE(TOKEN("s") TEXT, "400"), "has id 400, but there are 400 tokens"},
        {"'post_processor': " TEMPLATE(TOKEN("s") TOKEN("s") TEXT, "1,1,1,1,1,1,1,1,1"), "more than 16 tokens"},
        {SEQUENCE("post_processor", "processors", TEMPLATE(TEXT, "") ", " TEMPLATE(TEXT, "")), "occurs twice"},
        {DECODERS(BYTE_LEVEL), "needs the ByteLevel pre-tokenizer"},
        {PRE_TOKENIZERS(BYTE_LEVEL), "needs the ByteLevel decoder"},
        {DECODERS(FUSE ", " REPLACE("a", "b")), "only as the first decoder"},
        {DECODERS(REPLACE("a", "bb")), "lengthens a token"},
        {DECODERS(FUSE ", {'type': 'ByteFallback'}"), "only before Fuse"},
        {DECODERS("{'type': 'Strip', 'content': ' ', 'start': 1}"), "only after Fuse"},
        {DECODERS(FUSE ", {'type': 'Strip', 'content': ' ', 'stop': 1}"), "one leading space"},
    };
    check_refusals("sentencepiece", refusals, COUNT_OF(refusals));
}

TEST(inconsistent_vocabularies_are_refused) {
    static const refusal refusals[] = {
        {"'model': null", "model: expected an object"},
        {"'model': {'vocab': {}}", "vocab: expected an object"},
        {"'model': {'vocab': {'a': 4194304}}", "the id of \"a\""},
        {"'model': {'vocab': {'a': 0, 'a': 1}}", "\"a\" occurs twice"},
        {"'model': {'vocab': {'a': 0, 'b': 0}}", "\"a\" and \"b\" both have id 0"},
        {ONLY_A "'merges': null}", "\"merges\" must be a list"},
        {ONLY_A "'merges': ['a a a']}", "merge 1: expected two tokens"},
        {ONLY_A "'merges': [['a', 1]]}", "merge 1: expected two tokens"},
        {ONLY_A "'merges': ['a b']}", "\"b\" is not in the vocabulary"},
        {ONLY_A "'merges': ['a a']}", "\"aa\" is not in the vocabulary"},
        {ONLY_A "'merges': [], 'unk_token': '?'}", "unk_token: \"?\" is not in the vocabulary"},
        {ONLY_A "'merges': [], 'byte_fallback': true}", "\"byte_fallback\" with ByteLevel"},
        {"'added_tokens': {}", "added_tokens: expected a list"},
        {"'added_tokens': [{'id': 401, 'content': '<x>'}]", "its id is 401, but the tokenizers library gives it 400"},
        {"'added_tokens': [{'id': 1, 'content': '<s>'}, {'id': 1, 'content': '<s>'}]", "occurs twice"},
        {"'added_tokens': [{'id': 1, 'content': '<s>', 'lstrip': 1}]", "\"lstrip\" must be true or false"},
    };
    check_refusals("byte_level", refusals, COUNT_OF(refusals));
}

TEST(patterns_that_pcre2_reads_differently_are_refused) {
    static const char *const patterns[] = {
        "a{1,3}+", "a{,3}",  "a{2}?",  "\\\\h",   "\\\\w",      "\\\\xe9",
        "[a[b]]",  "[a&&b]", "(?m:.)", "(*FAIL)", "\\\\p{Han}", "\\\\pL",
    };
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        char *members = must_format(SPLIT("{'Regex': '%s'}"), patterns[i]);
        check_refusal("sentencepiece", members, "does not implement the regular expression at");
        free(members);
    }
    check_refusal("sentencepiece", SPLIT("{'Regex': '(a'}"), "does not compile");
}

TEST(limits_are_enforced) {
    char *long_token = must_format("'added_tokens': [{'id': 400, 'content': '%0*d'}]", TOKENIZER_MAX_SPELLING + 1, 0);
    check_refusal("byte_level", long_token, "added token 400: its text has 257 bytes");
    free(long_token);

    char *growing_token = must_format("'added_tokens': [{'id': 400, 'content': '%100s', 'normalized': true}]", "");
    check_refusal("sentencepiece", growing_token, "added token 400 has more than 256 bytes once normalized");
    free(growing_token);

    buffer steps = {0};
    for (int i = 0; i <= TOKENIZER_MAX_STEPS; i++)
        buffer_printf(&steps, "%s{'type': 'Digits'}", i ? ", " : "");
    char *many_steps = must_format(PRE_TOKENIZERS("%s"), steps.data);
    check_refusal("sentencepiece", many_steps, "more than 32 steps");
    free(many_steps);
    buffer_free(&steps);
}

TEST(equal_tokenizers_give_equal_bytes) {
    static const char *const spellings[] = {
        "'added_tokens': [], 'model': {'vocab': {'a': 0, 'b': 1, 'ab': 2}, 'merges': ['a b']}",
        "'added_tokens': null, 'model': {'vocab': {'ab': 2, 'b': 1, 'a': 0}, 'merges': [['a', 'b']], 'type': null}, "
        "'truncation': {'max_length': 1}, 'padding': {'pad_id': 0}",
    };
    qerror err;
    buffer sections[2] = {0};
    for (size_t i = 0; i < COUNT_OF(sections); i++) {
        cJSON *changes = fixture_changes(spellings[i]);
        assert_ok(fixture_import("byte_level", changes, &sections[i], &err));
        cJSON_Delete(changes);
    }
    assert_true(span_equals(span_of_buffer(&sections[0]), span_of_buffer(&sections[1])));
    buffer_free(&sections[0]);
    buffer_free(&sections[1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unknown_components_are_refused_by_name),
        cmocka_unit_test(unusual_pipelines_are_refused),
        cmocka_unit_test(inconsistent_vocabularies_are_refused),
        cmocka_unit_test(patterns_that_pcre2_reads_differently_are_refused),
        cmocka_unit_test(limits_are_enforced),
        cmocka_unit_test(equal_tokenizers_give_equal_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
