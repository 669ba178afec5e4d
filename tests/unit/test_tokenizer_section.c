/* The tokenizer section as untrusted input. */
#include "common/random.h"
#include "runtime/tokenizer/section.h"
#include "tests/data/tokenizer/fixtures.h"

static const char *const bases[] = {"byte_level", "sentencepiece"};

static buffer import_section(const char *base) {
    qerror err;
    buffer bytes = {0};
    assert_ok(fixture_import(base, NULL, &bytes, &err));
    return bytes;
}

/* From a copy of the exact size, so that a sanitizer sees any read past the end or after the call. */
static tokenizer *open_copy(const char *bytes, size_t size, qerror *err) {
    char *copy = memcpy(must_alloc(size, 1), bytes, size);
    tokenizer *opened = tokenizer_open(copy, size, err);
    free(copy);
    return opened;
}

TEST(a_cut_or_padded_section_is_refused) {
    qerror err;
    buffer bytes = import_section("sentencepiece");
    for (size_t size = 0; size < bytes.size; size++)
        assert_fails(open_copy(bytes.data, size, &err), "it ends inside");
    assert_fails(open_copy(bytes.data, bytes.size + 1, &err), "follow its last table");
    bytes.data[0] = 2;
    assert_fails(open_copy(bytes.data, bytes.size, &err), "its version is 2");
    buffer_free(&bytes);
}

static void check_refused(const tokenizer_section *section, const char *message) {
    qerror err;
    buffer bytes = {0};
    tokenizer_section_write(section, &bytes);
    assert_fails(open_copy(bytes.data, bytes.size, &err), message);
    buffer_free(&bytes);
}

TEST(each_field_is_checked) {
    qerror err;
    buffer bytes = import_section("sentencepiece");
    tokenizer_section section = {0};
    assert_ok(tokenizer_section_read(&section, bytes.data, bytes.size, &err));
    step_row *prepend = &section.steps[0], *replace = &section.steps[1], *split = &section.steps[2];
    const struct {
        uint32_t *field, value;
        const char *message;
    } faults[] = {
        {&section.flags, TOKENIZER_ALL_FLAGS + 1, "unknown flags"},
        {&section.unknown_id, FIXTURE_TOKENS, "the unknown token has id 400"},
        {&section.byte_ids[255], FIXTURE_TOKENS, "a byte token has id 400"},
        {&section.normalizer_steps, 3, "step 2: it cannot be part of a normalizer"},
        {&section.normalizer_steps, 4, "fewer steps"},
        {&prepend->kind, STEP_KINDS, "unknown kind"},
        {&prepend->invert, 1, "unknown mode"},
        {&split->mode, SPLIT_MODES, "unknown mode"},
        {&replace->replacement, 1000, "there is no text 1000"},
        {&replace->text, prepend->replacement, "its text has 0 bytes"},
        {&section.added[0].id, FIXTURE_TOKENS, "an added token has id 400"},
        {&section.added[0].flags, ADDED_ALL_FLAGS + 1, "unknown flags"},
        {&section.added[0].spelling, string_list_add(&section.texts, span_of_text("\xff")), "not valid UTF-8"},
        {&section.characters[1].code, section.characters[0].code, "not ascending"},
        {&section.characters[0].id, FIXTURE_TOKENS, "a character has id 400"},
        {&section.merges[1].left, FIXTURE_TOKENS, "a merge has id 400"},
        {&section.merges[1].right, FIXTURE_TOKENS, "a merge has id 400"},
        {&section.merges[1].result, FIXTURE_TOKENS, "a merge has id 400"},
        {&section.prefix_ids[0], FIXTURE_TOKENS, "a leading token has id 400"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        uint32_t sound = *faults[i].field;
        *faults[i].field = faults[i].value;
        check_refused(&section, faults[i].message);
        *faults[i].field = sound;
    }
    section.prefix_ids = section.byte_ids;
    section.prefix_count = TOKENIZER_MAX_FRAME_TOKENS + 1;
    check_refused(&section, "17 leading tokens are more than the limit of 16");
    section.prefix_count = 0;
    section.token_flags[0] = TOKEN_ALL_FLAGS + 1;
    check_refused(&section, "token 0 has unknown flags");
    check_refused(&(tokenizer_section){0}, "it has no tokens");
    tokenizer_section_free(&section);
    buffer_free(&bytes);
}

TEST(a_damaged_section_is_refused_or_safe_to_use) {
    enum { ROUNDS = 3000 };
    random_state random = {2};
    for (size_t base = 0; base < COUNT_OF(bases); base++) {
        buffer sound = import_section(bases[base]), damaged = {0};
        int opened = 0;
        for (int round = 0; round < ROUNDS; round++) {
            buffer_truncate(&damaged, 0);
            span_append(&damaged, span_of_buffer(&sound));
            flip_random_bits(&random, &damaged);
            qerror err;
            tokenizer *subject = open_copy(damaged.data, damaged.size, &err);
            if (subject) assert_usable(subject);
            opened += subject != NULL;
            tokenizer_close(subject);
        }
        assert_in_range(opened, 1, ROUNDS - 1);
        buffer_free(&sound);
        buffer_free(&damaged);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cut_or_padded_section_is_refused),
        cmocka_unit_test(each_field_is_checked),
        cmocka_unit_test(a_damaged_section_is_refused_or_safe_to_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
