/* What can befall a run: a kill, a full disk, a closed pipe, an input that changes, a rival, a slip in a path. The
 * output is then the old file or a whole new one, and no litter builds up. */
#include "format/export/export.h"
#include "tests/support/check.h"
#include "tests/support/mishap.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"
#include "tests/support/tiny_model.h"

#include <omp.h>

#define RULES "{\"_default\": \"int8wo\"}"

static qerror err;

static int make_models(void **) {
    omp_set_num_threads(1); /* OpenMP's threads do not survive a fork */
    add_byte_tokenizer(tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("model"), 1));
    run(0, "qpack model old.qm -q nf4 && qpack model new.qm -q int8wo");
    return 0;
}

static void start_from_old(void) {
    run(0, "rm -rf out && mkdir out && cp old.qm out/m.qm");
}

static void expect_out_to_hold(const char *name) {
    run(0, "cmp %s out/m.qm && ls -A out", name);
    assert_string_equal(out.data, "m.qm\n");
}

static bool pack(void) {
    return pack_with_rules(scratch_path("model"), RULES, scratch_path("out/m.qm"), &err);
}

static bool export_shards(void) {
    qfile *file = qfile_open(scratch_path("new.qm"), &err);
    bool ok = file && export_as(file, NULL, scratch_path("out/export"), 200000, NULL, &err);
    qfile_close(file);
    return ok;
}

static long count_writes(bool (*job)(void)) {
    start_from_old();
    mishap = (write_mishap){.at = NEVER};
    assert_ok(job());
    return mishap.writes;
}

TEST(a_pack_that_is_stopped_at_any_write_leaves_the_old_file) {
    static const int signals[] = {SIGKILL, SIGINT, SIGKILL, SIGTERM};
    long writes = count_writes(pack);
    start_from_old();
    for (long at = 0; at < writes; at++) {
        int signal_number = signals[at % (long)COUNT_OF(signals)];
        stop_at_write(at, signal_number, pack);
        run(0, "cmp old.qm out/m.qm && ls -A out");
        assert_string_equal(out.data, signal_number == SIGKILL ? "m.qm\nm.qm.partial\n" : "m.qm\n");
    }
    stop_at_write(writes - 1, SIGKILL, pack);
    assert_ok(pack());
    expect_out_to_hold("new.qm");
}

TEST(an_export_that_is_stopped_leaves_no_model_and_can_be_repeated) {
    long writes = count_writes(export_shards);
    run(0, "mv out/export shards");
    for (long at = 0; at < writes; at += 6) {
        stop_at_write(at, SIGINT, export_shards);
        expect_out_to_hold("old.qm");
        stop_at_write(at, SIGKILL, export_shards);
        run(0, "ls out/export");
        assert_int_equal(out.size, 0);
        assert_ok(export_shards());
        run(0, "diff -r shards out/export && rm -r out/export");
    }
}

TEST(a_disk_that_fills_at_any_write_is_an_error) {
    bool (*const jobs[])(void) = {pack, export_shards};
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        long writes = count_writes(jobs[i]);
        start_from_old();
        for (long at = writes - 1; at >= 0; at -= 3) {
            mishap = (write_mishap){.at = at, .fills_disk = true};
            assert_fails(jobs[i](), "No space left");
            expect_out_to_hold("old.qm");
        }
    }
    mishap.at = NEVER;
    expect_one_message(1, "ulimit -f 100 && qpack model out/m.qm", "File too large");
    expect_out_to_hold("old.qm");
}

static void touch_shard(void) {
    run(0, "touch -d 2001-01-01 changing/model.safetensors");
}

static void cut_shard(void) {
    run(0, "truncate -s 100000 changing/model.safetensors");
}

TEST(a_shard_that_changes_during_a_pack_is_an_error) {
    start_from_old();
    for (int cuts = 0; cuts < 2; cuts++) {
        run(0, "rm -rf changing && cp -r model changing");
        mishap = (write_mishap){.at = 2, .happen = cuts ? cut_shard : touch_shard};
        assert_fails(pack_with_rules(scratch_path("changing"), RULES, scratch_path("out/m.qm"), &err),
                     cuts ? "cut short" : "changed while in use");
        expect_out_to_hold("old.qm");
    }
}

static void touch_activations(void) {
    run(0, "touch -d 2001-01-01 inputs.st");
}

TEST(activations_that_change_during_a_pack_are_an_error) {
    run(0, "qpack model awq.qm -q awq-uint4 --calib-tokens 20 --save-activations inputs.st");
    const pack_options options = {.activations = scratch_path("inputs.st")};
    mishap = (write_mishap){.at = 2, .happen = touch_activations};
    assert_fails(pack_with_options(scratch_path("model"), "{\"_default\": \"awq-uint4\"}", scratch_path("awq.qm"),
                                   &options, &err),
                 "changed while in use");
}

/* The reply to the first message shows that the file is mapped and checked. */
static void change_during_conversation(const char *change) {
    run(1,
        "cp new.qm used.qm && rm -f replies && mkfifo replies &&"
        "{ exec 3<replies; echo one; read -r _ <&3; %s; echo two; exec >&-; cat <&3 >/dev/null; } |"
        "qrun used.qm -i -n 0 >replies",
        change);
}

TEST(a_model_that_changes_while_it_runs_is_an_error) {
    static const char *const cases[][2] = {
        {"truncate -s 1000 used.qm", "qrun: used.qm: the file was cut short while in use"},
        {"dd if=old.qm of=used.qm bs=64 skip=99 seek=99 count=9 conv=notrunc status=none", "was changed while in use"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        change_during_conversation(cases[i][0]);
        assert_contains(errors.data, cases[i][1]);
    }
}

TEST(a_second_writer_is_refused_and_the_first_goes_on) {
    start_from_old();
    output_file first = {0};
    assert_ok(output_open(&first, scratch_path("out/m.qm"), 0, &err) && output_write(&first, 0, "first", 5, &err));
    expect_one_message(1, "qpack model out/m.qm", "another process is writing it");
    expect_one_message(1, "qpack model out/m.qm -q gptq-4", "another process is writing it");
    assert_ok(output_commit(&first, &err));
    write_text(scratch_path("first"), "first");
    expect_out_to_hold("first");
    expect_one_message(1, "mkdir busy && flock busy qinfo new.qm --export busy", "another process is writing it");
}

TEST(no_output_replaces_an_input_or_another_kind_of_file) {
    static const char *const cases[][2] = {
        {"qpack model model/model.safetensors", "would overwrite the input"},
        {"qpack model model/config.json", "is not a .qm file"},
        {"qpack model x.qm --save-activations model/../model/model.safetensors", "would overwrite the input"},
        {"qpack inputs/w.partial inputs/w", "would overwrite the input"},
        {"qpack model inputs/text --calib inputs/text.partial", "would overwrite the input"},
        {"qpack model inputs/map --map inputs/map.partial", "would overwrite the input"},
        {"qinfo inputs/m.partial --html inputs/m", "would overwrite the input"},
        {"qinfo new.qm --html inputs/index.html", "is not such a page"},
        {"qinfo new.qm --export model", "is not empty"},
        {"qrun inputs/m.partial --tokens 1 --logits inputs/m", "would overwrite the input"},
        {"qrun new.qm --tokens 1 --logits model/config.json", "is not a .npy file"},
    };
    run(0, "mkdir inputs && cp model/model.safetensors inputs/w.partial && cp new.qm inputs/m.partial &&"
           "echo '<!DOCTYPE html>' >inputs/index.html && echo words >inputs/text.partial &&"
           "echo '{\"_default\": \"nf4\"}' >inputs/map.partial && cksum model/* inputs/* >before");
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_one_message(1, cases[i][0], cases[i][1]);
    run(0, "cksum model/* inputs/* | cmp - before");
}

TEST(a_replaced_file_keeps_its_permissions) {
    start_from_old();
    run(0, "chmod 600 out/m.qm && qpack model out/m.qm >&2 && stat -c %%a out/m.qm");
    assert_string_equal(out.data, "600\n");
}

TEST(closed_streams_end_a_run_and_reach_no_file) {
    /* The pipe's reader has gone before the program starts. */
    const char *closed = "rm -f pipe && mkfifo pipe && exec 4<>pipe 5>pipe 4<&- &&";
    run(128 + SIGPIPE, "%s env --default-signal=PIPE qrun new.qm -p x --temperature 9 -s 1 >&5", closed);
    run(1, "%s env --ignore-signal=PIPE qrun new.qm -p x --temperature 9 -s 1 >&5", closed);
    assert_contains(errors.data, "cannot write the output");
    assert_null(strstr(errors.data, "is full"));
    start_from_old();
    run(1, "qpack model out/m.qm -q int8wo <&- >&- 2>&-");
    expect_out_to_hold("new.qm");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pack_that_is_stopped_at_any_write_leaves_the_old_file),
        cmocka_unit_test(an_export_that_is_stopped_leaves_no_model_and_can_be_repeated),
        cmocka_unit_test(a_disk_that_fills_at_any_write_is_an_error),
        cmocka_unit_test(a_shard_that_changes_during_a_pack_is_an_error),
        cmocka_unit_test(activations_that_change_during_a_pack_are_an_error),
        cmocka_unit_test(a_model_that_changes_while_it_runs_is_an_error),
        cmocka_unit_test(a_second_writer_is_refused_and_the_first_goes_on),
        cmocka_unit_test(no_output_replaces_an_input_or_another_kind_of_file),
        cmocka_unit_test(a_replaced_file_keeps_its_permissions),
        cmocka_unit_test(closed_streams_end_a_run_and_reach_no_file),
    };
    return cmocka_run_group_tests(tests, make_models, NULL);
}
