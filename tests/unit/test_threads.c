/* How many threads run, and how they share work. */
#include "common/cores.h"
#include "common/memory.h"
#include "common/random.h"
#include "runtime/cpu/queue.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/shell.h"

#include <stdatomic.h>

static uint32_t cores_under(const char *groups, const char *files) {
    run(0,
        "rm -rf root && mkdir -p root/proc/self root/sys/fs/cgroup/a/b root/sys/fs/cgroup/cpu/c &&"
        "printf '%s' >root/proc/self/cgroup && cd root/sys/fs/cgroup && %s",
        groups, files);
    return usable_cores(scratch_path("root"));
}

TEST(a_quota_limits_the_cores) {
    uint32_t all = usable_cores(scratch_path("nowhere"));
    if (all < 2) skip();
    assert_int_equal(cores_under("0::/a/b\\n", "echo max 100000 >a/b/cpu.max"), all);
    assert_int_equal(cores_under("0::/a/b\\n", "echo 120000 100000 >a/b/cpu.max"), 1);
    assert_int_equal(cores_under("0::/a/b\\n", "echo 160000 100000 >a/b/cpu.max"), 2);
    assert_int_equal(cores_under("0::/a/b\\n", "echo 900000 100000 >a/b/cpu.max && echo 1000 100000 >a/cpu.max"), 1);
    assert_int_equal(cores_under("0::/\\n", "echo 50000 50000 >cpu.max"), 1);
    assert_int_equal(cores_under("0::/\\n", "echo 50000 50000 >a/cpu.max"), all);
    const char *old_quota = "echo 100000 >cpu/cpu.cfs_quota_us && echo 100000 >cpu/cpu.cfs_period_us";
    assert_int_equal(cores_under("5:cpuset:/c\\n4:cpu,cpuacct:/outside/the/container\\n", old_quota), 1);
    assert_int_equal(cores_under("5:cpuset:/c\\nnonsense", old_quota), all);
    assert_int_equal(cores_under("4:cpu:/c\\n", "echo -1 >cpu/c/cpu.cfs_quota_us && echo 9 >cpu/c/cpu.cfs_period_us"),
                     all);
}

enum { PHASES = 300, MOST_TASKS = 200 };

typedef struct {
    size_t tasks[PHASES];
    atomic_uint runs[PHASES][MOST_TASKS];
    atomic_size_t finished, too_early;
} ledger;

typedef struct {
    ledger *book;
    size_t phase, tasks_before;
} entry;

static void note_task(const void *context, size_t task, uint32_t) {
    const entry *own = context;
    own->book->runs[own->phase][task]++;
    if (own->book->finished++ < own->tasks_before) own->book->too_early++;
}

TEST(each_task_runs_once_and_after_the_phases_before_it) {
    static const uint32_t thread_counts[] = {1, 2, 7, 64};
    random_state random = {1};
    for (size_t i = 0; i < COUNT_OF(thread_counts); i++) {
        work_queue queue = queue_make(thread_counts[i]);
        entry next = {.book = must_alloc(1, sizeof(ledger))};
        for (; next.phase < PHASES; next.tasks_before += next.book->tasks[next.phase++]) {
            next.book->tasks[next.phase] = random_below(&random, next.phase % 2 ? MOST_TASKS : 4);
            queue_add(&queue, note_task, next.book->tasks[next.phase], &next, sizeof next);
            if (next.phase % 100 == 99) queue_run(&queue);
        }
        assert_int_equal(next.book->too_early, 0);
        for (size_t phase = 0; phase < PHASES; phase++)
            for (size_t task = 0; task < MOST_TASKS; task++)
                assert_int_equal(next.book->runs[phase][task], task < next.book->tasks[phase]);
        free(next.book);
        queue_free(&queue);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_quota_limits_the_cores),
        cmocka_unit_test(each_task_runs_once_and_after_the_phases_before_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
