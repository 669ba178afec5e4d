/* Guesses the next tokens of a text from the place where its latest ones appeared before, so that one pass through the
 * model can check several. It learns how often a guess is right, and makes only as many as pay for their checking. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MAX_GUESSES = 7, LONGEST_MATCH = 8 };

typedef struct {
    size_t source;                     /* the place in the text that the next token is guessed from */
    uint32_t match;                    /* how many tokens before it equal the text's last; 0 if there is no guess */
    double chances[LONGEST_MATCH + 1]; /* that a guess is right, by its match */
    double costs[MAX_GUESSES + 1];     /* of a pass with that many guesses, in passes with none */
    double plain_seconds;              /* of a pass with none; 0 until one is timed */
} guesser;

/* `guess_cost` is the share of a pass that each guess is expected to add. */
guesser guesser_make(double guess_cost);

/* Call it after each new token, with the text that ends in it. */
void guesser_follow(guesser *self, const int32_t *text, size_t count);

/* Writes up to `most` tokens that may come after that text, and returns their number. */
size_t guesser_guess(const guesser *self, const int32_t *text, size_t count, size_t most, int32_t guesses[MAX_GUESSES]);

/* Corrects the costs by what a pass really took. */
void guesser_time(guesser *self, size_t guesses, double seconds);
