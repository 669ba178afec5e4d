/* make install, into a staging folder. */
#include "tests/support/check.h"
#include "tests/support/shell.h"

#include <unistd.h>

#define PREFIX "'staged root'/opt/q"

/* `all` is taken as made, so that nothing is compiled with other flags than the tests were. */
static void make(const char *target) {
    char *root = getcwd(NULL, 0);
    run(0,
        "MAKEFLAGS= make -C '%s' -o all %s BUILD=\"${QPACK_BUILD:-build}\" DESTDIR=\"$PWD/staged root\" PREFIX=/opt/q",
        root, target);
    free(root);
}

static void expect_completion(const char *words, const char *expected) {
    run(0,
        "bash -c '. \"$0\"; _qpack_complete %s; echo \"${COMPREPLY[*]}\"' " PREFIX
        "/share/bash-completion/completions/qrun",
        words);
    assert_string_equal(out.data, expected);
}

TEST(it_installs_programs_pages_and_completion_and_removes_them) {
    make("install");
    run(0, "for name in qpack qrun qinfo; do " PREFIX "/bin/$name --version || exit; done");
    run(0, "cat " PREFIX "/share/man/man1/qrun.1");
    assert_contains(out.data, "qrun \\- generates text from a packed model\n");
    assert_contains(out.data, ".TP\n\\fB\\&\\-p, \\-\\-prompt TEXT\\fR\n\\&the prompt\n");
    expect_completion("qrun --top x", "--top-k --top-p\n");
    expect_completion("qrun c --device", "cpu cuda\n");
    expect_completion("qpack int4 -q", "int4wo int4dq-8\n");
    expect_completion("qinfo \"\" --export", "\n");
    make("uninstall");
    run(0, "find " PREFIX " -type f");
    assert_int_equal(out.size, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(it_installs_programs_pages_and_completion_and_removes_them)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
