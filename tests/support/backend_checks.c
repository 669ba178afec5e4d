#include "tests/support/backend_checks.h"

#include "format/decode.h"
#include "tests/support/check.h"
#include "tests/support/reference_backend.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <math.h>

enum { GUARD_FLOATS = 64 };

#define GUARD_VALUE 12345.0F

/* The back end under test beside the reference, over one file. */
typedef struct {
    qfile *file;
    decoder_shape shape;
    backend *tested, *reference;
    arena memory;
    random_state random;
} rig;

/* The same floats on both sides, with guards around the tested back end's. */
typedef struct {
    float *tested, *reference;
    size_t count;
} twin;

static void rig_open(rig *both, backend_opener *open, const matrix_request *matrices, size_t count, cache_kind cache) {
    qerror err;
    both->file = random_matrices(scratch_path("matrices.qm"), matrices, count);
    backend_config config = {both->file, &both->shape, both->shape.context, .cache = cache};
    both->tested = open(&config, &err);
    assert_ok(both->tested);
    both->reference = reference_backend_open(&config, &err);
}

static void rig_close(rig *both) {
    both->tested->ops->destroy(both->tested);
    both->reference->ops->destroy(both->reference);
    qfile_close(both->file);
    arena_free(&both->memory);
}

static const qtensor *rig_tensor(const rig *both, size_t index) {
    size_t count;
    return &qfile_tensors(both->file, &count)[index];
}

static void twin_upload(rig *both, twin data) {
    both->tested->ops->upload(both->tested, data.tested - GUARD_FLOATS, data.reference - GUARD_FLOATS,
                              data.count + 2 * GUARD_FLOATS);
}

static twin twin_random(rig *both, size_t count, float mean, float deviation) {
    qerror err;
    float *host = arena_alloc(&both->memory, count + 2 * GUARD_FLOATS, sizeof *host);
    float *device = both->tested->ops->alloc(both->tested, count + 2 * GUARD_FLOATS, &err);
    assert_ok(device);
    for (size_t i = 0; i < count + 2 * GUARD_FLOATS; i++) {
        bool is_guard = i < GUARD_FLOATS || i >= GUARD_FLOATS + count;
        host[i] = is_guard ? GUARD_VALUE : mean + deviation * random_normal(&both->random);
    }
    twin data = {device + GUARD_FLOATS, host + GUARD_FLOATS, count};
    twin_upload(both, data);
    return data;
}

static const float *twin_result(rig *both, twin data) {
    qerror err;
    float *got = arena_alloc(&both->memory, data.count + 2 * GUARD_FLOATS, sizeof *got);
    both->tested->ops->download(both->tested, got, data.tested - GUARD_FLOATS, data.count + 2 * GUARD_FLOATS);
    assert_ok(both->tested->ops->finish(both->tested, &err));
    for (size_t i = 0; i < GUARD_FLOATS; i++)
        assert_that(got[i] == GUARD_VALUE && got[GUARD_FLOATS + data.count + i] == GUARD_VALUE,
                    "a guard was overwritten");
    return got + GUARD_FLOATS;
}

static void twin_compare(rig *both, twin data, const double *bounds, double common_bound, const char *label) {
    const float *got = twin_result(both, data);
    for (size_t i = 0; i < data.count; i++) {
        double bound = common_bound + (bounds ? bounds[i] : 0) + 1e-6 * fabsf(data.reference[i]);
        assert_that(fabs((double)got[i] - data.reference[i]) <= bound, "%s: output %zu is %g, not %g within %g", label,
                    i, got[i], data.reference[i], bound);
    }
}

typedef struct {
    double value, bound;
} bounded;

/* Float weights allow an error of 2^-14. Quantized ones allow 2^-9, which leaves room for both factors to be rounded to
 * 11 bits, as f16 does. A coarse table errs by up to 2^-8 in each entry. A coarse row errs by about 2^-7 of its length.
 */
static double allowance(const projection *what, const matrix_layout *layout, size_t token, size_t tokens) {
    if (encoding_is_float(layout->encoding)) return 0x1p-14;
    if (token >= what->coarse_rows.first && token < what->coarse_rows.end) return 0x1p-5;
    return token + what->coarse_table_rows >= tokens && layout->encoding.codes == CODES_TABLE ? 0x1p-7 : 0x1p-9;
}

/* Errors are judged against the largest weight times the input's length. */
static bounded bound_product(const matrix_layout *layout, const float *weights, const double *x, double allowed) {
    double value = 0, weight_peak = 0, x_squares = 0;
    for (size_t i = 0; i < layout->columns; i++) {
        value += weights[i] * x[i];
        weight_peak = fmax(weight_peak, fabsf(weights[i]));
        x_squares += x[i] * x[i];
    }
    return (bounded){value, allowed * weight_peak * sqrt(x_squares)};
}

static double *bound_projection(rig *both, const projection *what, const float *in, size_t tokens, size_t width) {
    size_t columns = what->parts[0].weight->layout.columns, rows = what->output == OUTPUT_GATE ? 2 * width : width;
    double *x = arena_alloc(&both->memory, tokens * columns, sizeof *x);
    float *weights = arena_alloc(&both->memory, columns, sizeof *weights);
    bounded *y = arena_alloc(&both->memory, rows * tokens, sizeof *y), *next = y;
    for (size_t t = 0; t < tokens; t++)
        reference_normalize(&both->shape, what->norm, in + t * columns, columns, x + t * columns);
    for (uint32_t part = 0; part < what->count; part++) {
        const qtensor *matrix = what->parts[part].weight;
        for (uint32_t row = 0; row < matrix->layout.rows; row++) {
            matrix_decode_row(&matrix->layout, qfile_data(both->file, matrix->offset), row, weights);
            for (size_t t = 0; t < tokens; t++, next++) {
                *next = bound_product(&matrix->layout, weights, x + t * columns,
                                      allowance(what, &matrix->layout, t, tokens));
                next->value += what->parts[part].bias ? what->parts[part].bias[row] : 0;
            }
        }
    }
    const double steepest = 1.13; /* of any activation function */
    double *bounds = arena_alloc(&both->memory, tokens * width, sizeof *bounds);
    for (size_t i = 0; i < tokens * width; i++) {
        bounded first = y[i % width * tokens + i / width];
        bounds[i] = steepest * first.bound;
        if (what->output != OUTPUT_GATE) continue;
        bounded up = y[(width + i % width) * tokens + i / width];
        bounds[i] = bounds[i] * (fabs(up.value) + up.bound) +
                    fabs(reference_activate(both->shape.activation, first.value)) * up.bound;
    }
    return bounds;
}

typedef struct {
    projection tested, reference;
    twin in, out;
    size_t width;
} projection_run;

static void add_vector(rig *both, size_t count, float mean, const float **tested, const float **reference) {
    twin vector = twin_random(both, count, mean, 0.25F);
    *tested = vector.tested;
    *reference = vector.reference;
}

static projection_run prepare_projection(rig *both, backend_opener *open, const projection_case *test) {
    matrix_request matrices[MAX_LINEAR_PARTS];
    uint32_t parts = 0, rows = 0;
    for (; parts < MAX_LINEAR_PARTS && test->rows[parts]; rows += test->rows[parts++])
        matrices[parts] = (matrix_request){test->encodings[parts], test->rows[parts], test->columns};
    *both = (rig){.shape = {.layers = 1,
                            .width = test->columns,
                            .mlp_width = rows,
                            .vocabulary = rows,
                            .heads = 1,
                            .kv_heads = 1,
                            .head_size = 2,
                            .context = test->tokens,
                            .norm = test->norm,
                            .norm_epsilon = 0.05F,
                            .logit_cap = 0.7F,
                            .activation = test->activation}};
    rig_open(both, open, matrices, parts, CACHE_F16);
    assert_true(test->tokens <= both->tested->max_batch);

    projection_run run = {.tested = {.count = parts,
                                     .output = test->output,
                                     .coarse_rows = test->coarse_rows,
                                     .coarse_table_rows = test->coarse_table_rows}};
    run.reference = run.tested;
    run.width = test->output == OUTPUT_GATE ? rows / 2 : rows;
    for (uint32_t i = 0; i < parts; i++) {
        run.tested.parts[i].weight = run.reference.parts[i].weight = rig_tensor(both, i);
        if (test->has_bias) add_vector(both, test->rows[i], 0, &run.tested.parts[i].bias, &run.reference.parts[i].bias);
    }
    if (test->has_norm) add_vector(both, test->columns, 1, &run.tested.norm.gain, &run.reference.norm.gain);
    if (test->has_norm && test->norm == NORM_LAYER)
        add_vector(both, test->columns, 0, &run.tested.norm.bias, &run.reference.norm.bias);
    run.in = twin_random(both, (size_t)test->tokens * test->columns, 0.2F, 1);
    run.out = twin_random(both, test->tokens * run.width, 0, 1);
    return run;
}

void check_projection(backend_opener *open, const projection_case *test) {
    rig both;
    projection_run run = prepare_projection(&both, open, test);
    for (size_t t = 0; t < test->tokens; t++) {
        float *row = run.in.reference + t * test->columns;
        if (test->outlier != 0 && t % 3 != 1)
            row[random_below(&both.random, test->columns)] = t % 2 ? -test->outlier : test->outlier;
        if (t == 4) memset(row, 0, test->columns * sizeof *row);
    }
    twin_upload(&both, run.in);
    both.tested->ops->project(both.tested, &run.tested, run.in.tested, run.out.tested, test->tokens);
    both.reference->ops->project(both.reference, &run.reference, run.in.reference, run.out.reference, test->tokens);
    encoding first = test->encodings[0];
    const char *label =
        arena_format(&both.memory, "%s-%u, %s scales of %u, %u x %u, %u tokens, output %d, outlier %g",
                     code_kind_names[first.codes], first.bits, scale_kind_names[first.scales], first.group,
                     test->rows[0], test->columns, test->tokens, (int)test->output, test->outlier);
    twin_compare(&both, run.out, bound_projection(&both, &run.reference, run.in.reference, test->tokens, run.width),
                 1e-6, label);
    rig_close(&both);
}

void check_every_encoding(backend_opener *open, const uint32_t *token_counts) {
    static const uint32_t shapes[][2] = {{1, 7}, {37, 329}, {32, 256}, {19, 1190}};
    for (const encoding *stored = sample_encodings; stored->bits; stored++)
        for (size_t s = 0; s < COUNT_OF(shapes); s++)
            for (const uint32_t *tokens = token_counts; *tokens; tokens++)
                check_projection(
                    open,
                    &(projection_case){{*stored}, {shapes[s][0]}, shapes[s][1], *tokens, .outlier = s % 2 ? 3000 : 0});
}

void check_every_fusion(backend_opener *open, const uint32_t *token_counts) {
    const encoding *e = sample_encodings;
    encoding scaled[] = {e[0], e[2], e[3]};
    for (size_t i = 0; i < COUNT_OF(scaled); i++)
        scaled[i].column_scales = true;
    const projection_case cases[] = {
        {{e[7]}, {256 * PANEL_ROWS}, 33, .has_norm = true}, /* as tall as a small vocabulary */
        {{scaled[0]}, {50}, 300, .output = OUTPUT_ADD, .has_bias = true, .norm = NORM_LAYER, .outlier = 3000},
        {{scaled[1]}, {20}, 129, .output = OUTPUT_ADD},
        {{scaled[2]}, {20}, 57, .output = OUTPUT_STORE},
        {{e[0], e[1], e[2]}, {40, 13, 13}, 200, .has_norm = true, .has_bias = true},
        {{e[3], e[0], e[6]}, {16, 32, 5}, 72, .has_norm = true, .norm = NORM_LAYER, .outlier = 500},
        {{e[0]}, {50}, 300, .output = OUTPUT_ADD, .has_bias = true, .outlier = 200000},
        {{e[3]}, {50}, 300, .output = OUTPUT_ADD, .outlier = 200000},
        {{e[0], e[0]}, {45, 45}, 160, .output = OUTPUT_GATE, .has_norm = true},
        {{e[2], e[4]}, {32, 32}, 100, .output = OUTPUT_GATE, .activation = ACTIVATION_GELU_TANH, .has_bias = true},
        {{e[5], e[6]}, {21, 21}, 100, .output = OUTPUT_GATE, .has_norm = true, .has_bias = true},
        {{e[6]},
         {33},
         57,
         .output = OUTPUT_ACTIVATE,
         .activation = ACTIVATION_GELU_TANH,
         .has_norm = true,
         .norm = NORM_LAYER,
         .has_bias = true},
        {{e[3]}, {33}, 130, .output = OUTPUT_ACTIVATE, .activation = ACTIVATION_GELU, .outlier = 900},
        {{e[1]}, {33}, 130, .output = OUTPUT_ACTIVATE, .activation = ACTIVATION_RELU},
        {{e[16], e[17], e[19]}, {40, 13, 13}, 383, .has_norm = true, .norm = NORM_LAYER, .outlier = 500},
        {{e[16], e[19]}, {45, 45}, 192, .output = OUTPUT_GATE, .has_norm = true},
        {{e[0]}, {33}, 130, .output = OUTPUT_CAP, .has_norm = true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (const uint32_t *tokens = token_counts; *tokens; tokens++) {
            projection_case test = cases[i];
            test.tokens = *tokens;
            check_projection(open, &test);
        }
}

static const encoding input_forms[] = {
    {CODES_UNIFORM, 8, SCALES_BF16, .inputs = INPUTS_INT8},
    {CODES_MINIFLOAT, 8, SCALES_BF16, .inputs = INPUTS_FLOAT8},
    {CODES_UNIFORM, 8, SCALES_F32, .inputs = INPUTS_INT8_OUTLIERS},
    {CODES_UNIFORM, 3, SCALES_F24_ZERO, .group = 32, .inputs = INPUTS_INT8_ASYMMETRIC},
    {CODES_UNIFORM, 4, SCALES_BF16, .rotated = true, .inputs = INPUTS_INT8_PROMPT},
    {CODES_UNIFORM, 4, SCALES_BF16, .group = 128, .inputs = INPUTS_INT8},
    {CODES_MINIFLOAT, 8, SCALES_F32, .group = 32, .inputs = INPUTS_FLOAT8},
    {CODES_UNIFORM, 4, SCALES_F24_ZERO, .group = 128, .reordered = true},
    {CODES_UNIFORM, 8, SCALES_F32, .reordered = true, .inputs = INPUTS_INT8},
};

void check_every_input_form(backend_opener *open, const uint32_t *token_counts) {
    for (const encoding *e = input_forms; e < input_forms + COUNT_OF(input_forms); e++)
        for (const uint32_t *tokens = token_counts; *tokens; tokens++) {
            check_projection(open, &(projection_case){{*e}, {37}, 329, *tokens, OUTPUT_ADD, .outlier = 7});
            check_projection(open,
                             &(projection_case){{*e, *e}, {16, 16}, 2200, *tokens, OUTPUT_GATE, .has_norm = true});
            check_projection(open, &(projection_case){
                                       {*e, *e}, {20, 3}, 64, *tokens, .has_norm = true, .has_bias = true, NORM_LAYER});
        }
}

void check_nan_is_not_lost(backend_opener *open, const uint32_t *token_counts) {
    for (size_t e = 0; e < 8; e++)
        for (const uint32_t *tokens = token_counts; *tokens; tokens++) {
            rig both;
            projection_case test = {{e < 4 ? sample_encodings[e] : input_forms[e - 4]},
                                    {20},
                                    100,
                                    *tokens,
                                    .output = OUTPUT_ACTIVATE,
                                    .activation = (activation)(e % 4)};
            projection_run run = prepare_projection(&both, open, &test);
            run.in.reference[41] = NAN;
            twin_upload(&both, run.in);
            both.tested->ops->project(both.tested, &run.tested, run.in.tested, run.out.tested, *tokens);
            const float *got = twin_result(&both, run.out);
            for (size_t i = 0; i < run.out.count; i++)
                assert_that(isfinite(got[i]) == (i >= run.width), "encoding %zu: output %zu is %g", e, i, got[i]);
            rig_close(&both);
        }
}

static void begin_batch(rig *both, uint32_t position, uint32_t count, uint32_t sequences) {
    int32_t *tokens = arena_alloc(&both->memory, count * sequences, sizeof *tokens);
    for (size_t t = 0; t < count * sequences; t++)
        tokens[t] = (int32_t)(t ? random_below(&both->random, both->shape.vocabulary) : both->shape.vocabulary - 1);
    both->tested->ops->begin(both->tested, &(token_batch){tokens, count, position, .sequences = sequences});
    both->reference->ops->begin(both->reference, &(token_batch){tokens, count, position, .sequences = sequences});
}

void check_attention(backend_opener *open, const attention_case *test) {
    uint32_t width = test->heads * test->head_size, sequences = MAX_OF(test->sequences, 1);
    rig both = {.shape = {.layers = 2 * sequences,
                          .width = width,
                          .mlp_width = width,
                          .vocabulary = 1,
                          .heads = test->heads,
                          .kv_heads = test->kv_heads,
                          .head_size = test->head_size,
                          .rope_pairs = test->rope_pairs,
                          .rope_count = 2,
                          .ropes[1].gain = 1,
                          .norm_epsilon = 0.05F,
                          .score_cap = test->score_cap,
                          .alibi = test->alibi,
                          .head_norms_follow_rope = test->norms_follow_rope,
                          .attention_scale = 2 / sqrtf((float)test->head_size)}};
    for (size_t i = 0; i < test->rope_pairs; i++)
        both.shape.ropes[1].frequencies[i] = powf(1000, -(float)i / (float)test->rope_pairs);
    for (size_t b = 0; b < COUNT_OF(test->batches); b++)
        both.shape.context = MAX_OF(both.shape.context, test->batches[b].position + test->batches[b].count);
    rig_open(&both, open, &(matrix_request){sample_encodings[0], 1, width}, 1, test->cache);
    attention_form tested = {test->window, .rope = test->rope_pairs ? 1 : NO_ROPE}, reference = tested;
    if (test->has_norms) {
        add_vector(&both, test->head_size, 1, &tested.query_norm.gain, &reference.query_norm.gain);
        add_vector(&both, test->head_size, 1, &tested.key_norm.gain, &reference.key_norm.gain);
    }
    for (size_t b = 0; b < COUNT_OF(test->batches) && test->batches[b].count; b++) {
        uint32_t position = test->batches[b].position, count = test->batches[b].count;
        begin_batch(&both, position, count, sequences);
        for (uint32_t layer = 0; layer < both.shape.layers; layer += sequences) {
            twin qkv = twin_random(&both, (size_t)count * sequences * decoder_qkv_width(&both.shape), 0, 1);
            twin out = twin_random(&both, (size_t)count * sequences * width, 0, 1);
            both.tested->ops->attend(both.tested, &tested, layer, qkv.tested, out.tested);
            both.reference->ops->attend(both.reference, &reference, layer, qkv.reference, out.reference);
            /* Values reach 3.5 and scores about 8; a 16-bit cache rounds both by up to 2^-11. */
            twin_compare(&both, out, NULL, test->cache == CACHE_F16 ? 0x1p-7 : 0x1p-14,
                         arena_format(&both.memory, "%u heads on %u of size %u, cache %d, %u tokens at %u", test->heads,
                                      test->kv_heads, test->head_size, (int)test->cache, count, position));
        }
    }
    rig_close(&both);
}

void check_every_attention(backend_opener *open) {
    static const attention_case cases[] = {
        {4, 1, 64, 32, CACHE_F16, .batches = {{0, 70}, {70, 1}, {71, 57}, {128, 1}, {60, 1}, {61, 9}}},
        {6, 2, 12, 6, CACHE_F32, .batches = {{0, 1}, {1, 1}, {2, 140}, {142, 1}, {143, 2}}},
        {3, 3, 19, 0, CACHE_F16, .batches = {{0, 65}, {65, 1}, {0, 3}}},
        {2, 1, 128, 16, CACHE_F32, .batches = {{0, 33}, {33, 1}}},
        {1, 1, 256, 128, CACHE_F16, .batches = {{0, 17}, {17, 1}}},
        {21, 1, 2, 1, CACHE_F16, .batches = {{0, 5}, {5, 1}}},
        {2, 2, 1, 0, CACHE_F32, .batches = {{0, 5}, {5, 1}}},
        {4, 2, 20, 10, CACHE_F32, .batches = {{0, 7}, {7, 1}}, .sequences = 3},
        {4, 2, 20, 6, CACHE_F32, .batches = {{0, 70}, {70, 1}, {40, 3}}, .window = 9, .has_norms = true,
         .score_cap = 2},
        {2, 1, 40, 20, CACHE_F32, .batches = {{0, 5}, {5, 1}}, .window = 1, .has_norms = true,
         .norms_follow_rope = true},
        {6, 3, 8, 0, CACHE_F32, .batches = {{0, 67}, {67, 1}}, .alibi = true},
        /* Without RoPE, whose last bit could tip a rounding. */
        {4, 2, 64, 0, CACHE_INT8, .batches = {{0, 67}, {67, 1}, {30, 2}}},
        {3, 1, 21, 0, CACHE_INT8, .batches = {{0, 20}, {20, 1}}, .sequences = 2},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_attention(open, &cases[i]);
}

void check_every_embedding(backend_opener *open) {
    enum { WIDTH = 171, ROWS = 70, TOKENS = 5 };
    for (size_t e = 0; sample_encodings[e].bits; e++) {
        rig both = {.shape = {.layers = 1,
                              .width = WIDTH,
                              .mlp_width = WIDTH,
                              .vocabulary = ROWS,
                              .heads = 1,
                              .kv_heads = 1,
                              .head_size = 2,
                              .context = 40,
                              .embedding_scale = 0.5F,
                              .first_position_row = 2}};
        const matrix_request tables[] = {{sample_encodings[e], ROWS, WIDTH}, {sample_encodings[e / 2], 42, WIDTH}};
        rig_open(&both, open, tables, 2, CACHE_F16);
        for (uint32_t position = 0; position < 40; position += TOKENS) {
            const qtensor *positions = position % 2 ? rig_tensor(&both, 1) : NULL;
            const qtensor *tokens = position == TOKENS ? NULL : rig_tensor(&both, 0);
            twin out = twin_random(&both, TOKENS * WIDTH, 0, 1);
            begin_batch(&both, position, position % 3 ? TOKENS : 1, position % 3 ? 1 : TOKENS);
            both.tested->ops->embed(both.tested, tokens, positions, out.tested);
            both.reference->ops->embed(both.reference, tokens, positions, out.reference);
            twin_compare(&both, out, NULL, 1e-7, arena_format(&both.memory, "embedding in sample encoding %zu", e));
        }
        rig_close(&both);
    }
}

static void check_norms(rig *both, size_t rows) {
    norm_vectors tested = {0}, reference = {0};
    add_vector(both, both->shape.width, 1, &tested.gain, &reference.gain);
    if (both->shape.norm == NORM_LAYER) add_vector(both, both->shape.width, 0, &tested.bias, &reference.bias);
    twin in = twin_random(both, rows * both->shape.width, 3, 1), added = twin_random(both, in.count, 0, 1);
    const twin outs[] = {added, in};
    for (const twin *out = outs; out < outs + COUNT_OF(outs); out++) {
        both->tested->ops->normalize(both->tested, tested, in.tested, out->tested, (uint32_t)rows);
        both->reference->ops->normalize(both->reference, reference, in.reference, out->reference, (uint32_t)rows);
        twin_compare(both, *out, NULL, 1e-5, "a norm");
    }
}

static void check_blend(rig *both, uint32_t rows, uint32_t terms, bool adds) {
    row_share *shares = arena_alloc(&both->memory, rows * terms, sizeof *shares);
    for (size_t i = 0; i < rows * terms; i++)
        shares[i] = (row_share){random_below(&both->random, 2 * rows), random_normal(&both->random)};
    twin in = twin_random(both, 2 * rows * both->shape.width, 0, 1), out = twin_random(both, in.count / 2, 0, 1);
    const row_blend how = {shares, rows, terms, adds};
    both->tested->ops->blend(both->tested, &how, in.tested, out.tested);
    both->reference->ops->blend(both->reference, &how, in.reference, out.reference);
    twin_compare(both, out, NULL, 1e-5, "a blend");
}

void check_row_operations(backend_opener *open) {
    for (norm_kind norm = 0; norm < NORM_KINDS; norm++) {
        uint32_t width = norm == NORM_RMS ? 1100 : 57;
        rig both = {.shape = {1, width, .heads = 1, 1, 2, .context = 1, .norm = norm, .norm_epsilon = 0.05F}};
        rig_open(&both, open, &(matrix_request){sample_encodings[0], 1, width}, 1, CACHE_F16);
        check_norms(&both, 6);
        check_blend(&both, 5, 1, false);
        check_blend(&both, 3, 4, true);
        rig_close(&both);
    }
}
