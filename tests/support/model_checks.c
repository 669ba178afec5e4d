#include "tests/support/model_checks.h"

#include "tests/support/check.h"
#include "tests/support/reference_backend.h"
#include "tests/support/scratch.h"

#include <math.h>

#define MAX_KL_QUANTIZED 2e-3
#define MAX_KL_FLOAT 1e-4

static bool run_prompt(const char *path, const forward_options *options, uint32_t prefill, uint32_t count,
                       float *logits, qerror *err) {
    int32_t tokens[TINY_PROMPT_TOKENS];
    tiny_prompt(tokens);
    model packed;
    session *run = model_open(&packed, path, err) ? session_open(&packed, options, err) : NULL;
    bool ok = run && (!prefill || session_feed(run, tokens, prefill, prefill, logits, err));
    for (size_t t = prefill; ok && t < count; t++)
        ok = session_feed(run, tokens + t, 1, 1, logits + t * TINY_VOCABULARY, err);
    session_close(run);
    model_close(&packed);
    return ok;
}

float *tiny_logits(backend_opener *open, const char *path, cache_kind cache, uint32_t prefill, uint32_t count) {
    qerror err;
    float *logits = must_alloc((size_t)count * TINY_VOCABULARY, sizeof *logits);
    assert_ok(run_prompt(path, &(forward_options){open, 0, .cache = cache}, prefill, count, logits, &err));
    return logits;
}

static double log_sum_exp(const float *logits) {
    double sum = 0;
    for (size_t i = 0; i < TINY_VOCABULARY; i++)
        sum += exp((double)logits[i]);
    return log(sum);
}

double mean_kl(const float *truth, const float *other, size_t rows) {
    double total = 0;
    for (size_t row = 0; row < rows; row++, truth += TINY_VOCABULARY, other += TINY_VOCABULARY) {
        double truth_shift = log_sum_exp(truth), other_shift = log_sum_exp(other);
        for (size_t i = 0; i < TINY_VOCABULARY; i++)
            total += exp(truth[i] - truth_shift) * ((truth[i] - truth_shift) - (other[i] - other_shift));
    }
    return total / (double)MAX_OF(rows, 1);
}

void check_tiny_model(backend_opener *open, tiny_kind kind, const char *rules_json, uint32_t prefill, uint32_t count,
                      double max_kl) {
    const char *path = pack_tiny(kind, rules_json);
    float *truth = tiny_logits(reference_backend_open, path, CACHE_F32, count, count);
    float *got = tiny_logits(open, path, CACHE_F16, prefill, count);
    size_t stepped = (size_t)prefill * TINY_VOCABULARY;
    double in_prefill = mean_kl(truth, got, prefill),
           in_steps = mean_kl(truth + stepped, got + stepped, count - prefill);
    free(truth);
    free(got);
    assert_that(in_prefill < max_kl && in_steps < max_kl, "%s with %s: KL %g in prefill and %g step by step",
                tiny_names[kind], rules_json, in_prefill, in_steps);
}

void check_every_tiny_model(backend_opener *open, uint32_t prefill, uint32_t count) {
    static const char *const quantized[TINY_KINDS][2] = {
        {"{\"_default\": \"int4wo-128\"}",
         "{\"_default\": \"nf4\", \"*.k_proj\": \"int8wo\", \"*.up_proj\": \"f16\", \"lm_head\": \"uintx-6-128\"}"},
        {"{\"_default\": \"int8wo\"}", "{\"_default\": \"int4wo-32-hqq\", \"lm_head\": \"nf4\"}"},
        {"{\"_default\": \"int4wo-64-hqq\"}", "{\"_default\": \"nf4-single\", \"wpe\": \"int8wo-32\"}"},
    };
    for (tiny_kind kind = 0; kind < TINY_KINDS; kind++) {
        check_tiny_model(open, kind, "{}", prefill, count, MAX_KL_FLOAT);
        for (size_t i = 0; i < 2; i++)
            check_tiny_model(open, kind, quantized[kind][i], prefill, count, MAX_KL_QUANTIZED);
    }
    check_tiny_model(open, TINY_GPT2, "{\"_default\": \"awq-uint4-32\"}", prefill, count, MAX_KL_QUANTIZED);
    check_tiny_model(open, TINY_TIED_LLAMA, "{\"*.0.*\": \"codebook\", \"*\": \"codebook-5-128-rot\"}", prefill, count,
                     MAX_KL_QUANTIZED);
}

void check_recorded_logits(backend_opener *open, const char *name, const char *path, uint32_t prefill, uint32_t count,
                           int input_bits) {
    enum { RECORDED_EVERY = 21 };
    double bound = fmax(2e-4, ldexp(64, -input_bits));
    qerror err;
    model packed;
    char *recording = must_format("tests/data/logits/%s.f32", name);
    buffer file = read_file(recording);
    assert_int_equal(file.size, DIV_UP(TINY_PROMPT_TOKENS, RECORDED_EVERY) * sizeof(float[TINY_VOCABULARY]));
    assert_ok(model_open(&packed, path, &err));
    const float *expected = (const void *)file.data;
    float *logits = tiny_logits(open, path, CACHE_F32, prefill, count);
    for (size_t position = 0; position < count; position += RECORDED_EVERY, expected += TINY_VOCABULARY) {
        /* Each row was recorded from a text that ended there. */
        if (!forward_shares_keys(&packed.network.shape, position + 1, MAX_OF(position + 1, prefill))) continue;
        const float *got = logits + position * TINY_VOCABULARY;
        for (size_t i = 0; i < TINY_VOCABULARY; i++)
            assert_that(fabsf(got[i] - expected[i]) <= bound, "%s: logit %zu at position %zu is %g, not %g", name, i,
                        position, got[i], expected[i]);
    }
    model_close(&packed);
    free(logits);
    free(recording);
    buffer_free(&file);
}

void check_every_family_quantized(backend_opener *open, uint32_t prefill, uint32_t count) {
    static const char *const rules[] = {
        "{\"_default\": \"awq-uint4-32\", \"*.1.*proj\": \"int8wo\"}",
        "{\"_default\": \"nf4\", \"*.0.*proj\": \"int4wo-64-hqq\"}",
        "{\"_default\": \"codebook-3-128-rot\", \"*.0.*proj\": \"codebook\"}",
    };
    for (size_t i = 0; tiny_families[i]; i++) {
        const char *path = pack_tiny_family(tiny_families[i], rules[i % COUNT_OF(rules)]);
        float *truth = tiny_logits(reference_backend_open, path, CACHE_F32, count, count);
        float *got = tiny_logits(open, path, CACHE_F32, prefill, count);
        double kl = mean_kl(truth, got, count);
        free(truth);
        free(got);
        assert_that(kl < MAX_KL_QUANTIZED, "%s: KL %g", tiny_families[i], kl);
    }
}

void check_int8_cache(backend_opener *open) {
    const char *path = pack_tiny(TINY_LLAMA, "{}");
    float *exact = tiny_logits(reference_backend_open, path, CACHE_F32, 40, 40);
    float *simulated = tiny_logits(reference_backend_open, path, CACHE_INT8, 40, 40);
    float *got = tiny_logits(open, path, CACHE_INT8, 37, 40);
    double cost = mean_kl(exact, simulated, 40), error = mean_kl(simulated, got, 40);
    assert_that(error < cost / 10 && error < MAX_KL_FLOAT, "KL %g from the simulation, which costs %g", error, cost);
    free(exact);
    free(simulated);
    free(got);
}

void check_rounded_inputs(backend_opener *open) {
    enum { COUNT = 5 };
    static const char *const rules[] = {"{\"_default\": \"int8wo\"}", "{\"_default\": \"int8dq\"}"};
    for (uint32_t is_prompt = 0; is_prompt < 2; is_prompt++) {
        const char *path = pack_tiny(TINY_LLAMA, "{\"_default\": \"int8dq_prefill_wo_decode\"}");
        float *got = tiny_logits(open, path, CACHE_F32, is_prompt * COUNT, COUNT);
        float *expected =
            tiny_logits(open, pack_tiny(TINY_LLAMA, rules[is_prompt]), CACHE_F32, is_prompt * COUNT, COUNT);
        assert_memory_equal(got, expected, sizeof(float[COUNT][TINY_VOCABULARY]));
        free(got);
        free(expected);
    }
    const char *path = pack_tiny_family("qwen3_moe", "{\"_default\": \"float8dq-row\", \"*.0.*proj\": \"llm-int8\"}");
    float *truth = tiny_logits(reference_backend_open, path, CACHE_F32, COUNT, COUNT);
    float *got = tiny_logits(open, path, CACHE_F32, COUNT - 1, COUNT);
    assert_true(mean_kl(truth, got, COUNT) < MAX_KL_QUANTIZED);
    free(truth);
    free(got);
}

static void check_last_logits(session *alone, const session *together, uint32_t sequence, const float *got) {
    qerror err;
    uint32_t count;
    const int32_t *tokens = session_tokens(together, sequence, &count);
    float expected[TINY_VOCABULARY];
    session_rewind(alone, 0);
    assert_ok(session_feed(alone, tokens, count, 1, expected, &err));
    assert_true(mean_kl(expected, got, 1) < 1e-8);
}

static void check_sequences(forward_options options, const char *path, uint32_t prompt_tokens) {
    enum { SEQUENCES = 3, STEPS = 3 };
    qerror err;
    model packed;
    int32_t tokens[TINY_PROMPT_TOKENS];
    float logits[SEQUENCES][TINY_VOCABULARY];
    tiny_prompt(tokens);
    assert_ok(model_open(&packed, path, &err));
    options.cache = CACHE_F32;
    options.sequences = SEQUENCES;
    session *together = session_open(&packed, &options, &err), *alone = session_open(&packed, &options, &err);
    assert_ok(together && alone && session_feed(together, tokens, prompt_tokens, 0, NULL, &err));
    assert_false(options.offloaded_layers && session_backend(together)->ignores_batching);
    session_branch(together, SEQUENCES);
    for (uint32_t step = 0, running = SEQUENCES; step < STEPS; step++) {
        if (step == STEPS - 1) session_drop(together, SEQUENCES - running--);
        assert_ok(session_step(together, tokens + prompt_tokens + step * SEQUENCES, logits[0], &err));
        for (uint32_t sequence = 0; sequence < running; sequence++)
            check_last_logits(alone, together, sequence, logits[sequence]);
    }
    uint32_t count;
    assert_int_equal(session_tokens(together, 0, &count)[prompt_tokens], tokens[prompt_tokens + SEQUENCES - 1]);
    session_close(together);
    session_close(alone);
    model_close(&packed);
}

void check_sequences_in_step(backend_opener *open, const char *path, uint32_t prompt_tokens) {
    check_sequences((forward_options){.open_backend = open}, path, prompt_tokens);
}

void check_offloaded_layers(backend_opener *open, uint32_t layers) {
    enum { PREFILL = 4, COUNT = 8 };
    qerror err;
    const forward_options options = {cpu_backend_open, .offloaded_layers = layers, .open_offload = open};
    const char *path = pack_tiny(TINY_LLAMA, "{}");
    float *truth = tiny_logits(reference_backend_open, path, CACHE_F32, COUNT, COUNT), got[COUNT * TINY_VOCABULARY];
    assert_ok(run_prompt(path, &options, PREFILL, COUNT, got, &err));
    assert_true(mean_kl(truth, got, COUNT) < MAX_KL_FLOAT);
    free(truth);
    check_sequences(options, path, PREFILL);
}

void check_damage_is_an_error(backend_opener *open) {
    static const char *const names[] = {"model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight",
                                        "model.layers.0.input_layernorm.weight", "lm_head.weight"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        qerror err;
        const char *path = pack_tiny(TINY_LLAMA, "{\"_default\": \"int4wo\"}");
        qfile *file = qfile_open(path, &err);
        assert_ok(file);
        const qtensor *tensor = qfile_find_tensor(file, names[i]);
        size_t last_byte = tensor->offset + tensor->bytes - 1;
        qfile_close(file);
        flip_bit(path, last_byte, 3);
        float logits[2 * TINY_VOCABULARY];
        assert_fails(run_prompt(path, &(forward_options){open, 0, .cache = CACHE_F16}, 2, 2, logits, &err), names[i]);
    }
}
