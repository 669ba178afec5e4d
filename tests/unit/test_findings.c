/* What the fuzzers have found, and the seeds that are kept with it. A target aborts if a promise is broken. */
#include "common/memory.h"
#include "tests/fuzz/targets.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <glob.h>

TEST(no_kept_input_breaks_its_target) {
    size_t replayed = 0;
    for (const fuzz_target *target = fuzz_targets; target->name; target++) {
        glob_t found = {0};
        char *pattern = must_format("tests/data/fuzz/%s/*", target->name);
        glob(pattern, 0, NULL, &found);
        for (size_t i = 0; i < found.gl_pathc; i++, replayed++) {
            buffer input = read_file(found.gl_pathv[i]);
            target->run(span_of_buffer(&input));
            buffer_free(&input);
        }
        globfree(&found);
        free(pattern);
    }
    assert_true(replayed > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_kept_input_breaks_its_target)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
