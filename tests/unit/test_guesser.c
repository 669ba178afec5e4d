/* Which tokens are guessed, and when guessing stops. */
#include "common/memory.h"
#include "common/random.h"
#include "runtime/guesser.h"
#include "tests/support/check.h"

enum { LENGTH = 600 };

typedef struct {
    size_t passes, guesses;
} effort;

/* Plays a model that writes `text` from `count` on, and whose passes take 1 + cost * guesses seconds. */
static effort write_text_with(guesser guess, const int32_t *text, size_t count, double cost) {
    effort spent = {0};
    for (guesser_follow(&guess, text, count); count < LENGTH; spent.passes++) {
        int32_t guesses[MAX_GUESSES];
        size_t made = guesser_guess(&guess, text, count, LENGTH - count - 1, guesses);
        guesser_time(&guess, made, 1 + cost * (double)made);
        spent.guesses += made;
        guesser_follow(&guess, text, ++count);
        for (size_t row = 0; row < made && guesses[row] == text[count - 1]; row++)
            guesser_follow(&guess, text, ++count);
    }
    assert_int_equal(count, LENGTH);
    return spent;
}

static void fill_randomly(int32_t text[LENGTH], uint32_t vocabulary) {
    random_state random = {vocabulary};
    for (size_t i = 0; i < LENGTH; i++)
        text[i] = (int32_t)random_below(&random, vocabulary);
}

TEST(the_longest_match_is_continued_past_the_end_of_the_text) {
    static const int32_t text[] = {4, 9, 1, 2, 3, 8, 2, 3, 7, 1, 2, 3}, repeating[] = {5, 1, 2, 1, 2, 1};
    int32_t guesses[MAX_GUESSES];
    guesser guess = guesser_make(0);
    guesser_follow(&guess, text, 2);
    assert_int_equal(guesser_guess(&guess, text, 2, MAX_GUESSES, guesses), 0);
    guesser_follow(&guess, text, COUNT_OF(text));
    assert_int_equal(guesser_guess(&guess, text, COUNT_OF(text), 3, guesses), 3);
    assert_memory_equal(guesses, text + 5, sizeof(int32_t[3]));
    guess = guesser_make(0);
    guesser_follow(&guess, repeating, COUNT_OF(repeating));
    assert_int_equal(guesser_guess(&guess, repeating, COUNT_OF(repeating), 99, guesses), MAX_GUESSES);
    for (size_t i = 0; i < MAX_GUESSES; i++)
        assert_int_equal(guesses[i], 2 - i % 2);
}

TEST(a_copied_passage_takes_few_passes) {
    int32_t text[LENGTH];
    fill_randomly(text, 1000);
    memcpy(text + LENGTH / 2, text, sizeof text / 2);
    assert_true(write_text_with(guesser_make(0.25), text, LENGTH / 2, 0.25).passes < LENGTH / 2 / 6);
}

TEST(guessing_stops_where_it_proves_as_slow_as_decoding) {
    int32_t text[LENGTH];
    fill_randomly(text, 1000);
    for (size_t i = 50; i < LENGTH; i++)
        if (i % 13) text[i] = text[i - 50];
    effort cheap = write_text_with(guesser_make(0.25), text, 1, 0.25),
           dear = write_text_with(guesser_make(0.25), text, 1, 1);
    assert_true(cheap.passes < LENGTH / 2 && dear.passes + dear.guesses < LENGTH * 11 / 10);
}

TEST(guessing_stops_where_matches_mean_nothing) {
    for (uint32_t vocabulary = 10; vocabulary <= 1000; vocabulary *= 10) {
        int32_t text[LENGTH];
        fill_randomly(text, vocabulary);
        effort spent = write_text_with(guesser_make(0.25), text, 1, 0.25);
        assert_true((double)spent.passes + 0.25 * (double)spent.guesses < 1.03 * LENGTH);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_match_is_continued_past_the_end_of_the_text),
        cmocka_unit_test(a_copied_passage_takes_few_passes),
        cmocka_unit_test(guessing_stops_where_it_proves_as_slow_as_decoding),
        cmocka_unit_test(guessing_stops_where_matches_mean_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
