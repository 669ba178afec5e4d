#include "tests/support/same_tensors.h"

#include "tests/support/check.h"

/* In stretches that start and end inside elements and rows. */
static void expect_same_bytes(const source_tensor *found, const source_tensor *expected) {
    qerror err;
    char got[23], wanted[sizeof got];
    for (uint64_t first = 0; first < expected->bytes; first += sizeof got) {
        size_t size = MIN_OF(sizeof got, expected->bytes - first);
        assert_ok(source_read(found, first, got, size, &err) && source_read(expected, first, wanted, size, &err));
        assert_that(memcmp(got, wanted, size) == 0, "%s: %s differs", found->file->path, found->name);
    }
}

void expect_same_tensors(const checkpoint *source, const char *twin_path) {
    qerror err;
    arena names = {0};
    input_file twin;
    source_list tensors = {0};
    assert_ok(input_open(&twin, twin_path, &err) && safetensors_read(&twin, &names, &tensors, NULL, &err));
    assert_int_equal(source->tensors.count, tensors.count);
    for (size_t i = 0; i < tensors.count; i++) {
        const source_tensor *expected = &tensors.items[i], *found = checkpoint_find(source, expected->name);
        assert_that(found && shape_equals(&found->shape, &expected->shape) && found->type == expected->type &&
                        found->bytes == expected->bytes,
                    "%s is missing, or has another shape or type", expected->name);
        expect_same_bytes(found, expected);
    }
    free(tensors.items);
    input_close(&twin);
    arena_free(&names);
}
