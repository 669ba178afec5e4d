#include "runtime/guesser.h"

#include "common/memory.h"

#define CHANCE_LEARNING_RATE 0.1
#define COST_LEARNING_RATE 0.3

guesser guesser_make(double guess_cost) {
    guesser self = {.chances = {0, 0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.85}};
    for (size_t guesses = 0; guesses <= MAX_GUESSES; guesses++)
        self.costs[guesses] = 1 + guess_cost * (double)guesses;
    return self;
}

static void learn(double *estimate, double seen, double rate) {
    *estimate += rate * (seen - *estimate);
}

/* Each token shows whether its guess was right, made or not. The search needs no index: it takes far less time than
 * attention over the same text. */
void guesser_follow(guesser *self, const int32_t *text, size_t count) {
    if (self->match) learn(&self->chances[self->match], text[self->source] == text[count - 1], CHANCE_LEARNING_RATE);
    /* A passage that is being copied is not left for a later one that matches as well. */
    if (self->match == LONGEST_MATCH && text[self->source++] == text[count - 1]) return;
    self->match = 0;
    for (size_t source = count - 1; source > 0 && self->match < LONGEST_MATCH; source--) {
        uint32_t match = 0;
        while (match < MIN_OF(source, LONGEST_MATCH) && text[source - 1 - match] == text[count - 1 - match])
            match++;
        if (match <= self->match) continue;
        self->match = match;
        self->source = source;
    }
}

size_t guesser_guess(const guesser *self, const int32_t *text, size_t count, size_t most,
                     int32_t guesses[MAX_GUESSES]) {
    size_t best = 0;
    double all_right = 1, expected = 1, best_rate = 1;
    for (size_t i = 0; self->match && i < MIN_OF(most, MAX_GUESSES); i++) {
        size_t from = self->source + i;
        guesses[i] = from < count ? text[from] : guesses[from - count];
        all_right *= self->chances[MIN_OF(self->match + i, LONGEST_MATCH)];
        expected += all_right;
        if (expected / self->costs[i + 1] <= best_rate) continue;
        best_rate = expected / self->costs[i + 1];
        best = i + 1;
    }
    return best;
}

void guesser_time(guesser *self, size_t guesses, double seconds) {
    if (!guesses) learn(&self->plain_seconds, seconds, self->plain_seconds > 0 ? COST_LEARNING_RATE : 1);
    if (!guesses || self->plain_seconds <= 0) return;
    /* Outside these limits it was not the guesses that took the time. */
    double cost = MIN_OF(MAX_OF(seconds / self->plain_seconds, 1), (double)guesses + 1);
    learn(&self->costs[guesses], cost, COST_LEARNING_RATE);
}
