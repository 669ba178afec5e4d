/* Files of format 1 that every release must open, with the logits of a reader that was written from SPEC.md. */
#include "tests/support/check.h"
#include "tests/support/model_checks.h"
#include "tests/support/reference_backend.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"

#include <math.h>

#define GOLDEN "tests/data/golden/"

static const char *const names[] = {"weights",    "inputs",   "imported",    "gpt2",
                                    "aria_fused", "gpt_fast", "gemma3_text", "opt_post_norm"};

static int copy_files(void **) {
    char *folder = realpath(GOLDEN, NULL);
    run(0, "cp '%s'/* .", folder);
    free(folder);
    return 0;
}

static const int32_t tokens[] = {1, 30, 7, 7, 45, 19};

static void expect_logits(const char *name, backend_opener *open, float tolerance) {
    qerror err;
    model packed;
    buffer recorded = read_file(scratch_path("%s.f32", name));
    const float *expected = (const void *)recorded.data;
    assert_ok(model_open(&packed, scratch_path("%s.qm", name), &err));
    size_t count = COUNT_OF(tokens) * packed.network.shape.vocabulary;
    assert_int_equal(recorded.size, count * sizeof(float));
    float *logits = must_alloc(count, sizeof *logits);
    session *running = session_open(&packed, &(forward_options){open, .cache = CACHE_F32}, &err);
    assert_ok(running && session_feed(running, tokens, COUNT_OF(tokens), COUNT_OF(tokens), logits, &err));
    for (size_t i = 0; i < count; i++)
        assert_that(fabsf(logits[i] - expected[i]) < tolerance, "%s: %g is not %g", name, logits[i], expected[i]);
    session_close(running);
    free(logits);
    model_close(&packed);
    buffer_free(&recorded);
}

/* The CPU's kernels keep 15 bits of an input. Where a scheme rounds that input, it may then land on the next level. */
TEST(each_gives_its_logits) {
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        expect_logits(names[i], reference_backend_open, 1e-4F);
        expect_logits(names[i], cpu_backend_open, strcmp(names[i], "inputs") == 0 ? 0.1F : 0.01F);
    }
}

TEST(each_verifies_exports_and_generates) {
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        run(0,
            "name=%s; { qinfo $name.qm --verify && qinfo $name.qm --tensors && qinfo $name.qm --export $name; } >&2 &&"
            "qrun $name.qm --tokens 1,30,7 -n 1 --json",
            names[i]);
        assert_int_equal(cJSON_GetArraySize(json_member(result, "tokens")), 1);
    }
}

TEST(the_tokenizer_and_the_template_give_their_ids) {
    qerror err;
    cJSON *recorded = json_read_object(GOLDEN "weights.json", &err);
    write_text(scratch_path("message.txt"), json_text(recorded, "message"));
    run(0, "qrun weights.qm --tokenize -f message.txt");
    assert_true(cJSON_Compare(result, json_member(recorded, "ids"), true));
    cJSON_Delete(recorded);
}

TEST(together_they_hold_every_encoding) {
    bool has_codes[CODE_KINDS][33] = {}, has_scales[SCALE_KINDS] = {}, has_inputs[INPUT_KINDS] = {};
    unsigned features = 0;
    qerror err;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        qfile *file = qfile_open(scratch_path("%s.qm", names[i]), &err);
        assert_ok(file);
        size_t count;
        for (const qtensor *tensor = qfile_tensors(file, &count); count--; tensor++) {
            if (!tensor->is_matrix) continue;
            encoding stored = tensor->layout.encoding;
            has_codes[stored.codes][stored.bits] = has_scales[stored.scales] = has_inputs[stored.inputs] = true;
            const bool has[] = {stored.column_scales, stored.rotated,     stored.reordered,
                                tensor->transposed,   tensor->slices > 1, tensor->source_order.head_size};
            for (unsigned bit = 0; bit < COUNT_OF(has); bit++)
                features |= (unsigned)has[bit] << bit;
        }
        qfile_close(file);
    }
    assert_int_equal(features, 0x3f);
    for (scale_kind scales = 0; scales < SCALE_KINDS; scales++)
        assert_that(has_scales[scales], "no file has the scales %s", scale_kind_names[scales]);
    for (input_kind inputs = 0; inputs < INPUT_KINDS; inputs++)
        assert_that(has_inputs[inputs], "no file has the inputs %s", input_kind_names[inputs]);
    for (code_kind codes = 0; codes < CODE_KINDS; codes++)
        for (uint32_t bits = 1; bits <= 32; bits++) {
            matrix_layout layout;
            bool is_valid = matrix_layout_init(&layout, (encoding){codes, bits, .scales = SCALES_NONE}, 1, 1, &err) ||
                            matrix_layout_init(&layout, (encoding){codes, bits, .scales = SCALES_F32}, 1, 1, &err);
            assert_that(has_codes[codes][bits] == is_valid, "no file has %s of %u bits", code_kind_names[codes], bits);
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_gives_its_logits),
        cmocka_unit_test(each_verifies_exports_and_generates),
        cmocka_unit_test(the_tokenizer_and_the_template_give_their_ids),
        cmocka_unit_test(together_they_hold_every_encoding),
    };
    return cmocka_run_group_tests(tests, copy_files, NULL);
}
