/* --bench: the speed of prefill and of decoding, on made-up tokens. */
#include "common/clock.h"
#include "common/file.h"
#include "runtime/cli/qrun.h"
#include "runtime/generate.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_PREFILL = 512, DEFAULT_DECODE = 128, DEFAULT_SAMPLES = 5 };

typedef struct benchmark benchmark;

typedef struct {
    const char *name;
    bool (*run)(benchmark *bench, qerror *err);
    uint32_t start, tokens, sequences;
    double seconds;             /* the median; NaN for a phase with no tokens */
    double profile[WORK_KINDS]; /* of one more run */
} phase;

struct benchmark {
    session *session;
    int32_t *tokens;
    sampler greedy[MAX_SEQUENCES];
    pick_request picks[MAX_SEQUENCES];
    size_t samples;
    phase prefill, decode;
    double load_seconds;
};

static bool run_prompt(benchmark *bench, uint32_t tokens, qerror *err) {
    int32_t next;
    return session_feed(bench->session, bench->tokens, tokens, 1, NULL, err) &&
           session_pick(bench->session, bench->picks, 1, &next, err);
}

static bool run_prefill(benchmark *bench, qerror *err) {
    return run_prompt(bench, bench->prefill.tokens, err);
}

static bool run_decode(benchmark *bench, qerror *err) {
    int32_t tokens[MAX_SEQUENCES];
    memcpy(tokens, bench->tokens, sizeof tokens);
    for (uint32_t step = 0; step < bench->decode.tokens; step++)
        if (!session_step(bench->session, tokens, NULL, err) ||
            !session_pick(bench->session, bench->picks, bench->decode.sequences, tokens, err))
            return false;
    return true;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool measure(benchmark *bench, phase *part, bool profiles, qerror *err) {
    part->seconds = NAN;
    if (!part->tokens) return true;
    session_rewind(bench->session, 0);
    bool ok = !part->start || session_feed(bench->session, bench->tokens, part->start, 0, NULL, err);
    if (ok) session_branch(bench->session, part->sequences);
    double *times = must_alloc(bench->samples + 1, sizeof *times);
    for (size_t i = 0; ok && i < bench->samples + profiles; i++) {
        session_rewind(bench->session, part->start);
        session_profile(bench->session, i == bench->samples ? part->profile : NULL);
        double start = clock_seconds();
        ok = part->run(bench, err);
        times[i] = clock_seconds() - start;
    }
    session_profile(bench->session, NULL);
    qsort(times, bench->samples, sizeof *times, compare_times);
    part->seconds = (times[(bench->samples - 1) / 2] + times[bench->samples / 2]) / 2;
    free(times);
    return ok;
}

/* Not getrusage(), whose peak starts from that of the parent process. */
static uint64_t peak_resident_bytes(void) {
    return (uint64_t)fmax(reported_number("/proc/self/status", "VmHWM:", 0), 0) * 1024;
}

static double rate_of(const phase *part) {
    return (double)part->tokens * part->sequences / part->seconds;
}

static double bandwidth_gb_s(const qrun *run, const benchmark *bench) {
    return bench->decode.tokens / bench->decode.seconds * (double)model_bytes_per_token(&run->model) / 1e9;
}

static void print_json(const qrun *run, const benchmark *bench, uint64_t peak_bytes) {
    cJSON *out = must(cJSON_CreateObject());
    cJSON_AddNumberToObject(out, "prefill_tok_s", rate_of(&bench->prefill));
    cJSON_AddNumberToObject(out, "decode_tok_s", rate_of(&bench->decode));
    cJSON_AddNumberToObject(out, "ttft_s", bench->prefill.seconds);
    cJSON_AddNumberToObject(out, "load_s", bench->load_seconds);
    cJSON_AddNumberToObject(out, "bandwidth_gb_s", bandwidth_gb_s(run, bench));
    cJSON_AddNumberToObject(out, "peak_memory_bytes", (double)peak_bytes);
    cJSON_AddNumberToObject(out, "model_bytes", (double)qfile_bytes(run->model.file));
    cJSON_AddStringToObject(out, "device", session_device(bench->session));
    cJSON_AddStringToObject(out, "device_description", session_backend(bench->session)->description);
    cJSON_AddNumberToObject(out, "prefill_tokens", bench->prefill.tokens);
    cJSON_AddNumberToObject(out, "decode_tokens", bench->decode.tokens);
    cJSON_AddNumberToObject(out, "batch_size", bench->decode.sequences);
    cJSON_AddNumberToObject(out, "depth", bench->decode.start);
    cJSON_AddNumberToObject(out, "samples", (double)bench->samples);
    cJSON *profile = run->args->profile ? cJSON_AddObjectToObject(out, "profile") : NULL;
    for (size_t p = 0; profile && p < 2; p++) {
        const phase *part = p ? &bench->decode : &bench->prefill;
        cJSON *seconds = cJSON_AddObjectToObject(profile, part->name);
        for (int work = 0; work < WORK_KINDS; work++)
            cJSON_AddNumberToObject(seconds, work_kind_names[work], part->profile[work]);
    }
    json_print_and_delete(out);
}

static void print_profile(const phase *part) {
    double total = 0;
    for (int work = 0; work < WORK_KINDS; work++)
        total += part->profile[work];
    for (int work = 0; work < WORK_KINDS && total > 0; work++)
        printf("  %-14s %10.1f us a token  %5.1f%%\n", work_kind_names[work],
               1e6 * part->profile[work] / part->tokens / part->sequences, 100 * part->profile[work] / total);
}

static void print_table(const qrun *run, const benchmark *bench, uint64_t peak_bytes) {
    printf("load     %.3f s, %s; peak memory %s\n", bench->load_seconds,
           text_of_bytes(qfile_bytes(run->model.file)).text, text_of_bytes(peak_bytes).text);
    if (bench->prefill.tokens)
        printf("prefill  %.1f tok/s, %" PRIu32 " tokens; first token after %.3f s\n", rate_of(&bench->prefill),
               bench->prefill.tokens, bench->prefill.seconds);
    print_profile(&bench->prefill);
    if (bench->decode.tokens)
        printf("decode   %.1f tok/s, %" PRIu32 " x %" PRIu32 " tokens from depth %" PRIu32 "; weights at %.1f GB/s\n",
               rate_of(&bench->decode), bench->decode.sequences, bench->decode.tokens, bench->decode.start,
               bandwidth_gb_s(run, bench));
    print_profile(&bench->decode);
}

static uint32_t given_or(int64_t given, uint32_t otherwise) {
    return given == UNSET ? otherwise : (uint32_t)given;
}

static bool plan_phases(const qrun *run, benchmark *bench, qerror *err) {
    uint32_t context = context_of(run), depth = given_or(run->args->depth, 0);
    uint32_t room = context > depth ? context - depth : 1;
    bench->samples = given_or(run->args->samples, DEFAULT_SAMPLES);
    bench->prefill =
        (phase){"prefill", run_prefill, .tokens = given_or(run->args->prefill, MIN_OF(DEFAULT_PREFILL, context)), 1};
    bench->decode =
        (phase){"decode", run_decode, depth, .tokens = given_or(run->args->decode, MIN_OF(DEFAULT_DECODE, room)),
                (uint32_t)run->args->batch_size};
    uint32_t needed = MAX_OF(bench->prefill.tokens, depth + bench->decode.tokens);
    if (needed > context)
        return fail(err, "the benchmark needs %" PRIu32 " positions, and the context holds %" PRIu32, needed, context);

    uint32_t vocabulary = run->model.network.shape.vocabulary;
    random_state random = {0};
    bench->tokens = must_alloc(needed + MAX_SEQUENCES, sizeof *bench->tokens);
    for (size_t i = 0; i < needed + MAX_SEQUENCES; i++)
        bench->tokens[i] = (int32_t)random_below(&random, vocabulary);
    for (uint32_t i = 0; i < bench->decode.sequences; i++) {
        bench->greedy[i] = sampler_make(&(sampling){.repeat_penalty = 1}, vocabulary, 0);
        bench->picks[i] = (pick_request){i, .sampler = &bench->greedy[i]};
    }
    return true;
}

bool run_bench(qrun *run, qerror *err) {
    benchmark bench = {0};
    /* The one warm-up is a single token, which reads and checks every weight. */
    bool ok = plan_phases(run, &bench, err) && start_session(run, context_of(run), err);
    bench.session = run->session;
    ok = ok && run_prompt(&bench, 1, err);
    bench.load_seconds = clock_seconds() - run->started;
    ok = ok && measure(&bench, &bench.prefill, run->args->profile, err) &&
         measure(&bench, &bench.decode, run->args->profile, err);
    if (ok) {
        const backend *offload = session_offload_backend(run->session);
        uint64_t peak_bytes = peak_resident_bytes() + (offload ? offload : session_backend(run->session))->device_bytes;
        (run->args->json ? print_json : print_table)(run, &bench, peak_bytes);
    }
    free(bench.tokens);
    for (uint32_t i = 0; i < MAX_SEQUENCES; i++)
        sampler_free(&bench.greedy[i]);
    return ok;
}
