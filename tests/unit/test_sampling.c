/* Choosing tokens, and turning their bytes into text. */
#include "common/memory.h"
#include "common/text.h"
#include "quantize/self_sample.h"
#include "runtime/reply.h"
#include "runtime/sampler.h"
#include "tests/data/tokenizer/fixtures.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <math.h>

#define REPLACED "\xef\xbf\xbd"

enum { CHOICES = 5, DRAWS = 20000 };

static const double odds[CHOICES] = {0.1, 0.4, 0.05, 0.3, 0.15};

static void expect_shares(sampling settings, const double weights[CHOICES]) {
    sampler picker = sampler_make(&settings, CHOICES, 1);
    double counts[CHOICES] = {0}, total = 0;
    for (int draw = 0; draw < DRAWS; draw++) {
        float logits[CHOICES + 1] = {[CHOICES] = 99}; /* a row of padding */
        for (size_t i = 0; i < CHOICES; i++)
            logits[i] = (float)log(odds[i]) - 100;
        counts[sampler_pick(&picker, logits, NULL, 0)]++;
    }
    for (size_t i = 0; i < CHOICES; i++)
        total += weights[i];
    for (size_t i = 0; i < CHOICES; i++) {
        double share = weights[i] / total;
        assert_that(fabs(counts[i] / DRAWS - share) <= 4 * sqrt(share * (1 - share) / DRAWS), "token %zu: %g, not %g",
                    i, counts[i] / DRAWS, share);
    }
    sampler_free(&picker);
}

TEST(each_filter_leaves_the_right_distribution) {
    expect_shares((sampling){1, 0, 1, 0, 1}, odds);
    expect_shares((sampling){0, 0, 1, 0, 1}, (const double[]){0, 1, 0, 0, 0});
    expect_shares((sampling){0.5, 0, 1, 0, 1}, (const double[]){0.01, 0.16, 0.0025, 0.09, 0.0225});
    expect_shares((sampling){1, 2, 1, 0, 1}, (const double[]){0, 0.4, 0, 0.3, 0});
    expect_shares((sampling){1, 0, 0.75, 0, 1}, (const double[]){0, 0.4, 0, 0.3, 0.15});
    expect_shares((sampling){1, 0, 0, 0, 1}, (const double[]){0, 1, 0, 0, 0});
    expect_shares((sampling){1, 0, 1, 0.2, 1}, (const double[]){0.1, 0.4, 0, 0.3, 0.15});
    /* After top-k, the best two hold 0.7 of 0.85, which is enough for top-p. */
    expect_shares((sampling){1, 3, 0.8, 0, 1}, (const double[]){0, 0.4, 0, 0.3, 0});
}

TEST(top_k_keeps_exactly_the_best_of_a_large_vocabulary) {
    enum { VOCABULARY = 3001, STRIDE = 1103 }; /* a prime, so that the ranks are a permutation */
    static const uint32_t counts[] = {1, 50, 64, 65};
    float logits[VOCABULARY];
    for (size_t id = 0; id < VOCABULARY; id++)
        logits[id] = -1e-4F * (float)((id + 1) * STRIDE % VOCABULARY);
    for (size_t c = 0; c < COUNT_OF(counts); c++) {
        sampling settings = PLAIN_SAMPLING;
        settings.top_k = counts[c];
        sampler picker = sampler_make(&settings, VOCABULARY, c);
        bool seen[VOCABULARY] = {0};
        for (int draw = 0; draw < 1500; draw++)
            seen[(sampler_pick(&picker, logits, NULL, 0) + 1) * STRIDE % VOCABULARY] = true;
        for (size_t rank = 0; rank < VOCABULARY; rank++)
            assert_int_equal(seen[rank], rank < counts[c]);
        sampler_free(&picker);
    }
}

TEST(the_repeat_penalty_counts_a_token_once_and_respects_its_sign) {
    sampler picker = sampler_make(&(sampling){.repeat_penalty = 2}, 3, 0);
    const int32_t history[] = {0, 0, 0, 7};
    assert_int_equal(sampler_pick(&picker, (float[]){4, 2.1F, 0}, history, 4), 1);
    assert_int_equal(sampler_pick(&picker, (float[]){4, 1.9F, 0}, history, 4), 0);
    assert_int_equal(sampler_pick(&picker, (float[]){-1, -3, -1.9F}, history, 4), 2);
    sampler_free(&picker);
}

TEST(a_model_writes_its_calibration_text_in_ids_that_have_tokens) {
    enum { COUNT = 96, LENGTH = 4 };
    qerror err;
    tokenizer *words =
        fixture_open("byte_level", "'added_tokens': [], 'model': {'vocab': {'a': 2, 'b': 3, 'c': 250}, 'merges': []}");
    int32_t ids[COUNT];
    sample_order order = {ids, COUNT, LENGTH, tokenizer_size(words), -1, words};
    checkpoint source;
    output_file draft = {0};
    self_sampler writer = {0};
    assert_ok(checkpoint_open(&source, tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("llama"), 1), &err) &&
              output_open(&draft, scratch_path("draft"), 0, &err) &&
              self_sampler_open(&writer, &source, order, &draft, 0, &err));
    for (uint64_t done = 0; done < COUNT;)
        assert_ok(self_sampler_write(&writer, &done, NULL, &err));
    int first_words[TINY_VOCABULARY] = {0};
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(ids[i] == 2 || ids[i] == 3 || ids[i] == 250);
        first_words[ids[i]] += i % LENGTH == 0;
    }
    assert_true(first_words[2] && first_words[3] && first_words[250]);
    self_sampler_close(&writer);
    output_discard(&draft);
    checkpoint_close(&source);
    tokenizer_close(words);
}

/* Feeds `bytes` in random pieces; what was settled on the way must be whole characters of the final text. */
static void expect_reply(const char *bytes, const char *const *stops, size_t stop_count, const char *text,
                         bool stopped) {
    for (uint64_t seed = 0; seed < 20; seed++) {
        random_state random = {seed};
        reply answer = {.stops = stops, .stop_count = stop_count};
        bool found = false;
        for (size_t at = 0, size; at < strlen(bytes) && !found; at += size) {
            size = 1 + random_below(&random, 4);
            size = MIN_OF(size, strlen(bytes) - at);
            found = reply_append(&answer, bytes + at, size);
            assert_true(answer.settled <= strlen(text) && text_valid_utf8(text, answer.settled) == answer.settled);
        }
        reply_end(&answer);
        assert_string_equal(answer.text.data, text);
        assert_true(found == stopped && answer.settled == strlen(text));
        reply_free(&answer);
    }
}

TEST(invalid_bytes_are_replaced_as_the_unicode_standard_shows) {
    expect_reply("a\xf1\x80\x80\xe1\x80\xc2"
                 "b\x80"
                 "c\x80\xbf"
                 "d",
                 NULL, 0, "a" REPLACED REPLACED REPLACED "b" REPLACED "c" REPLACED REPLACED "d", false);
    expect_reply("\xed\xa0\x80\xc0\xaf\xf4\x90", NULL, 0,
                 REPLACED REPLACED REPLACED REPLACED REPLACED REPLACED REPLACED, false);
    expect_reply("\xc3\xa9\xe0\xa0\x80\xf4\x8f\xbf\xbf\xf0\x9f\x98", NULL, 0,
                 "\xc3\xa9\xe0\xa0\x80\xf4\x8f\xbf\xbf" REPLACED, false);
}

TEST(no_part_of_a_stop_string_is_ever_shown) {
    const char *const stops[] = {"<|end|>", "aab", "\xe2\x82\xac"};
    expect_reply("one <|en two <|end|> three", stops, 3, "one <|en two ", true);
    expect_reply("xaaab", stops, 3, "xa", true);
    expect_reply("5 \xe2\x82\xad or 6 \xe2\x82\xac!", stops, 3, "5 \xe2\x82\xad or 6 ", true);
    expect_reply("ends in <|end", stops, 3, "ends in <|end", false);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_filter_leaves_the_right_distribution),
        cmocka_unit_test(top_k_keeps_exactly_the_best_of_a_large_vocabulary),
        cmocka_unit_test(the_repeat_penalty_counts_a_token_once_and_respects_its_sign),
        cmocka_unit_test(a_model_writes_its_calibration_text_in_ids_that_have_tokens),
        cmocka_unit_test(invalid_bytes_are_replaced_as_the_unicode_standard_shows),
        cmocka_unit_test(no_part_of_a_stop_string_is_ever_shown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
