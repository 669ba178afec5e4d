/* PyTorch's files: those that tests/data/torch/record.py saved, pickles written out here, and both damaged. */
#include "common/random.h"
#include "quantize/pickle.h"
#include "quantize/torch_names.h"
#include "tests/support/check.h"
#include "tests/support/same_tensors.h"
#include "tests/support/scratch.h"

#define RECORDED "tests/data/torch/"
#define BYTES(literal) literal, sizeof(literal) - 1

static const char *const formats[] = {RECORDED "awkward.zip2.pt", RECORDED "awkward.zip4.pt",
                                      RECORDED "awkward.zip64.pt", RECORDED "awkward.older2.pt",
                                      RECORDED "awkward.older5.pt"};

static void expect_refusal(const char *path, const char *cause) {
    qerror err;
    checkpoint source;
    assert_fails(checkpoint_open(&source, path, &err), cause);
    assert_contains(err.message, path);
    checkpoint_close(&source);
}

TEST(each_format_reads_as_its_safetensors_twin_whatever_the_file_is_called) {
    qerror err;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        checkpoint source;
        buffer file = read_file(formats[i]);
        assert_ok(checkpoint_open(&source, write_file(scratch_path("a.safetensors"), file.data, file.size), &err));
        expect_same_tensors(&source, RECORDED "awkward.safetensors");
        assert_int_equal(checkpoint_find(&source, "alias")->offset, checkpoint_find(&source, "base")->offset);
        checkpoint_close(&source);
        buffer_free(&file);
    }
}

TEST(what_is_refused_is_named) {
    static const char *const cases[][2] = {
        {RECORDED "refused.command.pt", "asks for posix.system"},
        {RECORDED "refused.module.pt", "asks for torch.nn.modules.linear.Linear"},
        {RECORDED "refused.namespace.pt", "asks for argparse.Namespace"},
        {RECORDED "refused.conjugated.pt", "tensor a: it is marked as negated or conjugated"},
        {RECORDED "refused.expanded.pt", "tensor a: it repeats its storage"},
        {RECORDED "refused.list.pt", "no dict of tensors"},
        {RECORDED "refused.two_levels.pt", "both under \"net\" and beside it"},
        {RECORDED "refused.big_zip.pt", "big-endian"},
        {RECORDED "refused.big_older.pt", "big-endian"},
        {RECORDED "refused.deflated.pt", "data.pkl is compressed"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(cases[i][0], cases[i][1]);
}

/* A file of the older format. Its object is {"a": tensor}, over one storage of four floats. */
static const char *save_tensor(const char *geometry, size_t size) {
    buffer file = {0};
    buffer_append(&file, BYTES("\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
                               "M\xe9\3."
                               "}U\15little_endian\x88s."
                               "}U\1actorch._utils\n_rebuild_tensor_v2\n(("
                               "U\7storagectorch\nFloatStorage\nU\1kU\3cpuK\4NtQ"));
    buffer_append(&file, geometry, size);
    buffer_append(&file, BYTES("\x89}tRs."
                               "]U\1ka."
                               "\4\0\0\0\0\0\0\0"
                               "0000111122223333"));
    const char *path = write_file(scratch_path("by_hand.pt"), file.data, file.size);
    buffer_free(&file);
    return path;
}

TEST(a_tensor_must_stay_inside_its_storage) {
#define HUGE "\x8a\x08\0\0\0\0\0\0\0\x40" /* 2^62 */
    qerror err;
    checkpoint source;
    char got[9] = "";
    /* Each has the first element, then the sides and the strides. */
    assert_ok(checkpoint_open(&source, save_tensor(BYTES("K\1(K\2K\1t(K\2" HUGE "t")), &err));
    assert_ok(source_read(checkpoint_find(&source, "a"), 0, got, 8, &err));
    assert_string_equal(got, "11113333");
    checkpoint_close(&source);
    expect_refusal(save_tensor(BYTES("K\2(K\2t(K\2t")), "beyond its storage");
    expect_refusal(save_tensor(BYTES(HUGE "(K\1t(K\1t")), "beyond its storage");
    expect_refusal(save_tensor(BYTES("K\0(K\5t(" HUGE "t")), "beyond its storage");
    expect_refusal(save_tensor(BYTES("K\0(K\3K\3t(" HUGE HUGE "t")), "beyond its storage");
    expect_refusal(save_tensor(BYTES("K\3(K\2t(J\xff\xff\xff\xfft")), "describes it wrongly");
    expect_refusal(save_tensor(BYTES("K\0(K\2t)")), "describes it wrongly");
    expect_refusal(save_tensor(BYTES("K\0(K\1K\1K\1K\1K\1K\1K\1K\1K\1tq\0h\0")), "more than 8 dimensions");
}

static void expect_bad_pickle(const char *bytes, size_t size, const char *cause) {
    qerror err;
    arena memory = {0};
    pickle parsed;
    assert_fails(pickle_parse(&parsed, bytes, size, torch_admit_global, &memory, &err), cause);
    arena_free(&memory);
}

TEST(a_pickle_is_held_to_its_limits) {
    expect_bad_pickle(BYTES("cos\nsystem\n."), "asks for os.system");
    expect_bad_pickle(BYTES("\x8c\10builtins\x8c\4eval\x93."), "asks for builtins.eval");
    expect_bad_pickle(BYTES("(ios\nsystem\n."), "opcode 0x69");
    expect_bad_pickle(BYTES("\x80\6N."), "protocol 6");
    expect_bad_pickle(BYTES("X\xff\xff\xff\xff."), "cut short");
    expect_bad_pickle(BYTES("Nr\xff\xff\xff\xff."), "damaged");
    expect_bad_pickle(BYTES("Nq\1h\0."), "damaged");
    expect_bad_pickle(BYTES("N(\x85."), "damaged");
    expect_bad_pickle(BYTES("}(Nu."), "damaged");
    char *many = must_alloc(PICKLE_MAX_OPCODES + 1, 1);
    expect_bad_pickle(memset(many, '(', PICKLE_MAX_NESTING + 1), PICKLE_MAX_NESTING + 1, "nests deeper");
    memset(many, 0x94, PICKLE_MAX_OPCODES + 1);
    many[0] = 'N';
    expect_bad_pickle(many, PICKLE_MAX_OPCODES + 1, "opcodes");
    free(many);
}

TEST(numbers_have_their_signs_and_a_list_may_hold_itself) {
    qerror err;
    arena memory = {0};
    pickle parsed;
    assert_ok(pickle_parse(&parsed,
                           BYTES("]q\0(M\xff\xffJ\xfe\xff\xff\xff\x8a\2\0\x80\x8a\0G\xbf\xf8\0\0\0\0\0\0h\0e.."),
                           torch_admit_global, &memory, &err));
    const int64_t integers[] = {65535, -2, -32768, 0};
    for (size_t i = 0; i < COUNT_OF(integers); i++)
        assert_int_equal(pickle_item(parsed.root, i)->integer, integers[i]);
    assert_true(pickle_item(parsed.root, 4)->real == -1.5);
    assert_ptr_equal(pickle_item(parsed.root, 5), parsed.root);
    arena_free(&memory);
}

TEST(a_file_that_was_cut_short_says_so) {
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        buffer file = read_file(formats[i]);
        for (size_t cut = 1; cut <= file.size; cut += 37)
            expect_refusal(write_file(scratch_path("cut.pt"), file.data, file.size - cut), "cut short");
        buffer_free(&file);
    }
}

/* Overwrites a few places with noise, with small or extreme numbers, or with bytes from elsewhere in the file. */
static void damage(buffer *file, random_state *random) {
    for (uint32_t left = 1 + random_below(random, 3); left; left--) {
        size_t size = 1 + random_below(random, 8);
        char *at = file->data + random_below(random, (uint32_t)(file->size - size));
        switch (random_below(random, 4)) {
        case 0: *at = (char)random_next(random); break;
        case 1: *at = (char)random_below(random, 8); break;
        case 2: memset(at, 0xff, size); break;
        default: memmove(at, file->data + random_below(random, (uint32_t)(file->size - size)), size);
        }
    }
}

TEST(a_damaged_file_is_refused_by_name_or_can_be_read_to_its_end) {
    enum { ROUNDS = 4000 };
    qerror err;
    random_state random = {1};
    const char *path = scratch_path("damaged/a.pt");
    size_t opened = 0;
    for (size_t round = 0; round < ROUNDS; round++) {
        buffer file = read_file(formats[round % COUNT_OF(formats)]);
        damage(&file, &random);
        checkpoint source;
        bool ok = checkpoint_open(&source, write_file(path, file.data, file.size), &err);
        if (!ok) assert_contains(err.message, "/damaged");
        for (size_t i = 0; ok && i < source.tensors.count; i++) {
            const source_tensor *tensor = &source.tensors.items[i];
            char end[256];
            size_t size = MIN_OF(sizeof end, tensor->bytes);
            assert_ok(source_read(tensor, tensor->bytes - size, end, size, &err));
        }
        opened += ok;
        checkpoint_close(&source);
        buffer_free(&file);
    }
    assert_in_range(opened, ROUNDS / 20, ROUNDS - ROUNDS / 20);
}

/* The file holds each element's own position, so what a view must give follows from its strides. */
static bool reads_own_positions(const strided_view *view, uint64_t first, size_t count) {
    qerror err;
    uint32_t *got = must_alloc(count, sizeof *got);
    bool ok = view_read(view, first * sizeof *got, got, count * sizeof *got, &err);
    for (size_t i = 0; ok && i < count; i++) {
        uint64_t position = view->offset / sizeof *got, rest = first + i;
        for (uint32_t axis = view->shape.rank; axis--; rest /= view->shape.sides[axis])
            position += rest % view->shape.sides[axis] * view->strides[axis];
        ok = got[i] == position;
    }
    free(got);
    return ok;
}

TEST(views_larger_than_their_cache_are_read_from_several_threads) {
    enum { ELEMENTS = 2500000, STRETCH = 100003 };
    qerror err;
    uint32_t *positions = must_alloc(ELEMENTS, sizeof *positions);
    for (uint32_t i = 0; i < ELEMENTS; i++)
        positions[i] = i;
    input_file file;
    assert_ok(input_open(&file, write_file(scratch_path("positions"), positions, ELEMENTS * sizeof *positions), &err));
    view_cache *cache = view_cache_create();
    const strided_view views[] = {
        {&file, 12, 4, {2, {1999, 1201}, 1999 * 1201}, {1, 1999}, cache},
        {&file, 0, 4, {3, {2, 1100, 1001}, 2 * 1100 * 1001}, {1100, 1, 2200}, cache},
        {&file, 4, 4, {2, {2, 1200000}, 2 * 1200000}, {1, 2}, cache},
        {&file, 40, 4, {3, {3, 1000, 700}, 3 * 1000 * 700}, {0, 2400, 1}, cache},
    };
    size_t wrong = 0;
#pragma omp parallel for num_threads(4) schedule(dynamic) reduction(+ : wrong)
    for (size_t job = 0; job < COUNT_OF(views) * DIV_UP(ELEMENTS, STRETCH); job++) {
        const strided_view *view = &views[job % COUNT_OF(views)];
        uint64_t first = MIN_OF(job / COUNT_OF(views) * STRETCH, view->shape.elements);
        wrong += !reads_own_positions(view, first, MIN_OF(STRETCH, view->shape.elements - first));
    }
    assert_int_equal(wrong, 0);
    view_cache_free(cache);
    input_close(&file);
    free(positions);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_format_reads_as_its_safetensors_twin_whatever_the_file_is_called),
        cmocka_unit_test(what_is_refused_is_named),
        cmocka_unit_test(a_tensor_must_stay_inside_its_storage),
        cmocka_unit_test(a_pickle_is_held_to_its_limits),
        cmocka_unit_test(numbers_have_their_signs_and_a_list_may_hold_itself),
        cmocka_unit_test(a_file_that_was_cut_short_says_so),
        cmocka_unit_test(a_damaged_file_is_refused_by_name_or_can_be_read_to_its_end),
        cmocka_unit_test(views_larger_than_their_cache_are_read_from_several_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
