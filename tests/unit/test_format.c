/* The encodings' bit layouts, the container's defences, and the export. */
#include "common/file.h"
#include "common/half.h"
#include "format/decode.h"
#include "format/encode.h"
#include "format/export/export.h"
#include "format/writer.h"
#include "quantize/checkpoint.h"
#include "runtime/model.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

#include <math.h>

/* SPEC.md's rule, applied to one bit at a time. */
static unsigned code_by_the_spec(const uint8_t *block, unsigned bits, unsigned row, unsigned column) {
    unsigned code = 0, start = 0, j = column / 4;
    for (unsigned plane = 8; plane; start += bits & plane, plane /= 2)
        for (unsigned bit = 0; bit < (bits & plane); bit++) {
            uint8_t byte = block[64 * (start + j * plane / 8) + 4 * row + column % 4];
            code |= ((unsigned)byte >> (j * plane % 8 + bit) & 1U) << (start + bit);
        }
    return code;
}

TEST(codes_of_every_width_lie_where_the_spec_says) {
    enum { COLUMNS = 64 };
    random_state random = {1};
    for (uint32_t bits = 1; bits <= 8; bits++) {
        qerror err;
        matrix_layout layout;
        assert_ok(matrix_layout_init(&layout, (encoding){CODES_UNIFORM, bits, SCALES_F32, .group = 32}, PANEL_ROWS,
                                     COLUMNS, &err));
        assert_int_equal(layout.bytes, 128 + 128 * bits);
        uint8_t *panel = must_alloc(layout.bytes, 1), codes[PANEL_ROWS][COLUMNS];
        for (uint32_t row = 0; row < PANEL_ROWS; row++) {
            for (size_t c = 0; c < COLUMNS; c++)
                codes[row][c] = (uint8_t)random_below(&random, 1U << bits);
            panel_store_codes(&layout, panel, row, 1, codes[row]);
            panel_store_scale(&layout, panel, row, 0, bits_of_float(1));
            panel_store_scale(&layout, panel, row, 1, bits_of_float((float)row));
        }
        for (uint32_t row = 0; row < PANEL_ROWS; row++) {
            float values[COLUMNS];
            matrix_decode_row(&layout, panel, row, values);
            for (unsigned c = 0; c < COLUMNS; c++) {
                assert_int_equal(code_by_the_spec(panel + 128 + c / 32 * 64 * bits, bits, row, c % 32), codes[row][c]);
                assert_true(values[c] == (float)((codes[row][c] - (1 << (bits - 1))) * (c < 32 ? 1 : (int)row)));
            }
        }
        free(panel);
    }
}

static bool opens_and_verifies(const char *path, qerror *err) {
    qfile *file = qfile_open(path, err);
    if (!file) return false;
    size_t count;
    const qtensor *tensors = qfile_tensors(file, &count);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = qfile_check(file, tensors[i].offset, tensors[i].bytes, err);
    for (size_t i = 0; ok && qfile_section_name(file, i); i++) {
        buffer bytes = {0};
        ok = qfile_read_section(file, qfile_section_name(file, i), &bytes, err);
        buffer_free(&bytes);
    }
    qfile_close(file);
    return ok;
}

TEST(every_flipped_bit_and_every_cut_is_noticed) {
    qerror err;
    const char *path = pack_tiny(TINY_GPT2, "{\"_default\": \"nf4\"}");
    assert_ok(opens_and_verifies(path, &err));
    buffer whole = read_file(path);
    random_state random = {2};
    for (uint32_t trial = 0; trial < 400; trial++) {
        uint32_t size = (uint32_t)whole.size, near_the_end = size - 1 - random_below(&random, 3000);
        size_t at = trial < 64 ? trial : trial % 2 ? near_the_end : random_below(&random, size);
        write_file(path, whole.data, trial % 5 == 4 ? at : whole.size);
        if (trial % 5 != 4) flip_bit(path, at, trial % 8);
        assert_fails(opens_and_verifies(path, &err), path);
    }
    buffer_free(&whole);
}

TEST(a_newer_version_and_other_files_are_named) {
    qerror err;
    const char *path = pack_tiny(TINY_LLAMA, "{}");
    buffer bytes = read_file(path);
    qm_header *header = (void *)bytes.data;
    header->version = 2;
    header->checksum = qm_checksum(header, offsetof(qm_header, checksum));
    assert_fails(qfile_open(write_file(path, bytes.data, bytes.size), &err), "format version 2");
    assert_fails(qfile_open(write_text(path, "words"), &err), "not a .qm file");
    assert_fails(qfile_open(write_text(path, ""), &err), "empty");
    assert_fails(qfile_open(scratch_path("llama"), &err), "a folder");
    buffer_free(&bytes);
}

/* Rewrites a file with valid checksums, after replacing a text in its decoder section. */
static const char *with_decoder_edit(const char *path, const char *old_text, const char *new_text) {
    qerror err;
    qfile *file = qfile_open(path, &err);
    buffer section = {0};
    assert_ok(file && qfile_read_section(file, SECTION_DECODER, &section, &err));
    const char *found = strstr(section.data, old_text);
    assert_that(found, "no %s", old_text);
    char *edited =
        must_format("%.*s%s%s", (int)(found - section.data), section.data, new_text, found + strlen(old_text));
    size_t count;
    const qtensor *tensors = qfile_tensors(file, &count);
    qwriter writer = {0};
    assert_ok(qwriter_open(&writer, scratch_path("edited.qm"), 0, &err));
    for (size_t i = 0; i < count; i++)
        assert_ok(qwriter_put(&writer, tensors[i].offset, qfile_data(file, tensors[i].offset), tensors[i].bytes, &err));
    uint64_t size;
    assert_ok(qwriter_add_section(&writer, SECTION_DECODER, edited, strlen(edited), &err) &&
              qwriter_commit(&writer, tensors, count, &size, &err));
    qwriter_free(&writer);
    free(edited);
    buffer_free(&section);
    qfile_close(file);
    return scratch_path("edited.qm");
}

TEST(a_decoder_that_contradicts_its_tensors_is_refused) {
    static const char *const cases[][3] = {
        {"\"embedding_width\":72", "\"embedding_width\":73", "73 columns"},
        {"\"rope\":0", "\"rope\":1", "\"rope\" must be"},
        {"\"rope\":0", "\"sinks\":0", "upgrade"},
        {"\"short_context\":0", "\"short_context\":9", "two with"},
        {"up_proj.weight\"", "up_proj.weight\",\"slice\":1", "\"slice\" must be"},
        {"\"vocabulary\":301", "\"vocabulary\":300", "expected 300 rows"},
        {"mlp.up_proj.weight\",\"bias\":\"model.layers.0.mlp.up_proj.bias", "self_attn.o_proj.weight", "of one size"},
        {"\"kv_heads\":2", "\"kv_heads\":4", "must divide"},
        {"\"head_size\":12", "\"head_size\":10", "frequencies"},
        {"\"silu\"", "\"mish\"", "mish"},
        {"\"width\"", "\"window\":4,\"width\"", "upgrade"},
        {"0.self_attn.k_proj.bias", "0.self_attn.q_proj.bias", "vector of 24"},
        {"model.norm.weight", "model.nrom.weight", "no tensor"},
    };
    const char *path = pack_tiny(TINY_LLAMA, "{}");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        qerror err;
        model packed;
        assert_fails(model_open(&packed, with_decoder_edit(path, cases[i][0], cases[i][1]), &err), cases[i][2]);
        model_close(&packed);
    }
}

TEST(column_scales_are_refused_where_kernels_cannot_apply_them) {
    qerror err;
    model packed;
    const char *path = pack_tiny(TINY_GPT2, "{\"h.0.attn.c_proj\": \"awq-uint4\"}");
    path = with_decoder_edit(path, "\"attention_out\":{", "\"attention_out\":{\"norm\":{\"weight\":\"ln_f.weight\"},");
    assert_fails(model_open(&packed, path, &err), "has column scales");
    model_close(&packed);
}

TEST(matrices_that_share_an_input_must_agree_on_its_rotation) {
    qerror err;
    model packed;
    const char *path = pack_tiny(TINY_LLAMA, "{\"*.0.mlp.*\": \"codebook-rot\"}");
    path = with_decoder_edit(path, "layers.0.mlp.up_proj.weight", "layers.1.mlp.up_proj.weight");
    assert_fails(model_open(&packed, path, &err), "must rotate, reorder and round it alike");
    model_close(&packed);
}

static void expect_same_values(const source_tensor *original, const source_tensor *exported) {
    qerror err;
    assert_that(exported && shape_equals(&original->shape, &exported->shape), "%s", original->name);
    assert_string_equal(exported->type->name, "F32");
    void *raw = must_alloc(original->bytes, 1), *got = must_alloc(exported->bytes, 1),
         *expected = must_alloc(exported->bytes, 1);
    assert_ok(input_read(original->file, original->offset, raw, original->bytes, &err) &&
              input_read(exported->file, exported->offset, got, exported->bytes, &err));
    dtype_to_floats(original->type, raw, original->shape.elements, expected);
    assert_memory_equal(got, expected, exported->bytes);
    free(raw);
    free(got);
    free(expected);
}

TEST(an_unquantized_export_is_the_source_in_float32) {
    for (tiny_kind kind = 0; kind < TINY_KINDS; kind++) {
        qerror err;
        qfile *file = qfile_open(pack_tiny(kind, "{}"), &err);
        const char *folder = scratch_path("export-%s", tiny_names[kind]);
        assert_ok(file && export_as(file, NULL, folder, kind == TINY_LLAMA ? 100000 : EXPORT_SHARD_BYTES, NULL, &err));
        assert_fails(export_as(file, NULL, folder, EXPORT_SHARD_BYTES, NULL, &err), "not empty");
        checkpoint source, exported;
        assert_ok(checkpoint_open(&source, scratch_path("%s", tiny_names[kind]), &err) &&
                  checkpoint_open(&exported, folder, &err));
        assert_true((exported.shard_count > 1) == (kind == TINY_LLAMA));
        for (const source_tensor *t = source.tensors.items; t < source.tensors.items + source.tensors.count; t++)
            if (!text_ends_with(t->name, ".attn.bias")) expect_same_values(t, checkpoint_find(&exported, t->name));
        if (kind != TINY_GPT2)
            assert_string_equal(json_text(exported.config, kind == TINY_LLAMA ? "torch_dtype" : "dtype"), "float32");
        checkpoint_close(&source);
        checkpoint_close(&exported);
        qfile_close(file);
    }
}

TEST(a_failed_export_leaves_nothing) {
    qerror err;
    const char *path = pack_tiny(TINY_LLAMA, "{}");
    flip_bit(path, 200000, 0);
    qfile *file = qfile_open(path, &err);
    assert_ok(file);
    assert_fails(export_as(file, NULL, scratch_path("failed"), 100000, NULL, &err), "is damaged");
    assert_false(path_exists(scratch_path("failed")));
    qfile_close(file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(codes_of_every_width_lie_where_the_spec_says),
        cmocka_unit_test(every_flipped_bit_and_every_cut_is_noticed),
        cmocka_unit_test(a_newer_version_and_other_files_are_named),
        cmocka_unit_test(a_decoder_that_contradicts_its_tensors_is_refused),
        cmocka_unit_test(matrices_that_share_an_input_must_agree_on_its_rotation),
        cmocka_unit_test(column_scales_are_refused_where_kernels_cannot_apply_them),
        cmocka_unit_test(an_unquantized_export_is_the_source_in_float32),
        cmocka_unit_test(a_failed_export_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
