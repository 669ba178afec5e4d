/* Times whole steps of a packed model under several tunings, in one process because CUDA is slow to start. It prints a
 * line of JSON for each variant.
 *
 *   time_variants MODEL.qm VARIANT...
 *
 * A variant is DEPTH:SEQUENCES:TOKENS:TUNING. Each sequence takes TOKENS at a time, from the position DEPTH on. */
#include "common/clock.h"
#include "runtime/cuda/tuning.h"
#include "runtime/session.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARM_UPS = 3, MAX_STEPS = 60, MAX_TOKENS = 1 << 16 };

static const double ENOUGH_SECONDS = 0.1;

typedef struct {
    uint32_t depth, sequences, tokens;
} variant;

static bool run_step(session *run, variant shape, const int32_t *tokens, const pick_request *picks, qerror *err) {
    int32_t picked[MAX_SEQUENCES];
    session_rewind(run, shape.depth);
    return (shape.sequences > 1 ? session_step(run, tokens, NULL, err)
                                : session_feed(run, tokens, shape.tokens, 1, NULL, err)) &&
           session_pick(run, picks, shape.sequences, picked, err);
}

static bool time_steps(session *run, variant shape, double *seconds, qerror *err) {
    static int32_t tokens[MAX_TOKENS];
    random_state random = {};
    for (size_t i = 0; i < MAX_TOKENS; i++)
        tokens[i] = (int32_t)random_below(&random, session_vocabulary(run));
    sampler greedy = sampler_make(&(sampling){.repeat_penalty = 1}, session_vocabulary(run), 0);
    pick_request picks[MAX_SEQUENCES];
    for (uint32_t i = 0; i < shape.sequences; i++)
        picks[i] = (pick_request){i, .sampler = &greedy};
    bool ok = !shape.depth || session_feed(run, tokens, shape.depth, 0, NULL, err);
    session_branch(run, shape.sequences);
    for (int i = 0; ok && i < WARM_UPS; i++)
        ok = run_step(run, shape, tokens, picks, err);
    double start = clock_seconds();
    int steps = 0;
    for (; ok && steps < MAX_STEPS && clock_seconds() - start < ENOUGH_SECONDS; steps++)
        ok = run_step(run, shape, tokens, picks, err);
    *seconds = (clock_seconds() - start) / steps;
    sampler_free(&greedy);
    return ok;
}

static bool read_number(const char **text, uint32_t least, uint32_t most, uint32_t *number) {
    char *end;
    unsigned long value = strtoul(*text, &end, 10);
    *number = (uint32_t)value;
    *text = end + 1;
    return *end == ':' && value >= least && value <= most;
}

static bool time_variant(const model *source, const char *text, qerror *err) {
    variant shape;
    const char *tuning = text;
    if (!read_number(&tuning, 0, MAX_TOKENS, &shape.depth) ||
        !read_number(&tuning, 1, MAX_SEQUENCES, &shape.sequences) ||
        !read_number(&tuning, 1, shape.sequences > 1 ? 1 : MAX_TOKENS, &shape.tokens))
        return fail(err, "\"%s\" is not DEPTH:SEQUENCES:TOKENS:TUNING", text);
    setenv(TUNING_VARIABLE, tuning, 1);
    session *run = session_open(source, &(forward_options){cuda_backend_open, .sequences = shape.sequences}, err);
    double seconds;
    bool ok = run && time_steps(run, shape, &seconds, err);
    session_close(run);
    if (ok)
        printf("{\"variant\": \"%s\", \"microseconds\": %.1f, \"tok_s\": %.0f}\n", text, seconds * 1e6,
               shape.sequences * shape.tokens / seconds);
    fflush(stdout);
    return ok;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: time_variants MODEL.qm DEPTH:SEQUENCES:TOKENS:TUNING...\n", stderr);
        return EXIT_USAGE;
    }
    qerror err;
    model source;
    bool ok = model_open(&source, argv[1], &err);
    for (int i = 2; ok && i < argc; i++)
        ok = time_variant(&source, argv[i], &err);
    if (!ok) error_print(stderr, "time_variants", &err);
    model_close(&source);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
