/* The stand-in is only worth having if it fails wrong kernels. Each mistake below is made in a child process, by a
 * kernel that is right without it. */
#include "runtime/cuda/device.cuh"
#include "tests/cuda/standin/machine.h"

extern "C" {
#include "runtime/cuda/gpu.h"
#include "tests/support/check.h"
}

#include <sys/wait.h>
#include <unistd.h>

enum mistake {
    NO_MISTAKE,
    NO_BARRIER_AFTER_WRITING,
    NO_WARP_BARRIER,
    NO_WAIT_FOR_COPY,
    NO_WAIT_FOR_PREDECESSOR,
    READ_BEFORE_TURN,
    WRITE_BEFORE_TURN,
    BARRIER_IN_BRANCH,
    WRITE_PAST_DEVICE_MEMORY,
    WRITE_PAST_SHARED_MEMORY,
    COPY_PAST_DEVICE_MEMORY,
    MISALIGNED_LOAD,
    HOST_POINTER_IN_KERNEL,
    DEVICE_POINTER_ON_HOST,
    TOO_MUCH_SHARED_MEMORY,
};

constexpr uint32_t WARPS = 2, THREADS = WARPS * LANES;

struct spread_job {
    float4 *quads;
    mistake made;
};

/* Every thread gets the sum of the first thread's quad and that of the last lane of its own warp. */
static __global__ void spread(KERNEL_ARGUMENT(spread_job) job) {
    auto shared = reinterpret_cast<float4 *>(shared_memory());
    uint32_t me = threadIdx.x;
    float early = job.quads[me].y;
    if (job.made == WRITE_BEFORE_TURN) job.quads[me].z = 1;
    if (job.made != NO_WAIT_FOR_PREDECESSOR) take_turn();
    if (job.made != READ_BEFORE_TURN) early = 0;
    copy_async(shared + me, job.quads + me + (job.made == COPY_PAST_DEVICE_MEMORY));
    commit_copies();
    if (job.made != NO_WAIT_FOR_COPY) await_copies<0>();
    if (job.made != NO_WARP_BARRIER) __syncwarp();
    float last = shared[me | (LANES - 1)].x;
    await_copies<0>();
    if (job.made != NO_BARRIER_AFTER_WRITING) __syncthreads();
    if (job.made == BARRIER_IN_BRANCH && warp_index() == 0) __syncthreads();
    float first = load<float2>(&shared[0].x + (job.made == MISALIGNED_LOAD)).x;
    if (job.made == WRITE_PAST_SHARED_MEMORY) shared[THREADS].x = first;
    job.quads[me + (job.made == WRITE_PAST_DEVICE_MEMORY)].y = first + last + early * 0;
}

static void run_spread(mistake made) {
    float4 quads[THREADS];
    for (uint32_t i = 0; i < THREADS; i++)
        quads[i] = {(float)i + 1, 0, 0, 0};
    gpu device = {};
    gpu_buffer memory = {};
    qerror err = {};
    bool ok = gpu_open(&device, &err) && gpu_reserve(&device, &memory, sizeof quads, "a test", &err) &&
              gpu_copy(&device, memory.data, quads, sizeof quads, cudaMemcpyHostToDevice, &err);

    spread_job job = {made == HOST_POINTER_IN_KERNEL ? quads : static_cast<float4 *>(memory.data), made};
    if (ok && made == DEVICE_POINTER_ON_HOST) job.quads[0].y = 0;
    uint32_t shared_bytes = made == TOO_MUCH_SHARED_MEMORY ? device.queue.shared_bytes + 1 : (uint32_t)sizeof quads;
    for (int round = 0; round < 2; round++)
        ok = ok && cuda_ok(launch(&device.queue, spread, {dim3(1), WARPS, shared_bytes}, job), "launching", &err);
    ok = ok && gpu_copy(&device, quads, memory.data, sizeof quads, cudaMemcpyDeviceToHost, &err);
    for (uint32_t i = 0; ok && i < THREADS; i++)
        if (quads[i].y != (float)(i | (LANES - 1)) + 2) error_set(&err, "wrong result");
    fputs(err.message, stderr);
    gpu_release(&device, &memory);
    gpu_close(&device);
}

/* What the child printed, which is nothing if all went well. */
static qerror complaint(mistake made, bool reversed) {
    FILE *log = tmpfile();
    assert_non_null(log);
    pid_t child = fork();
    if (child == 0) {
        signal(SIGABRT, SIG_DFL);
        dup2(fileno(log), STDERR_FILENO);
        setenv(TUNING_VARIABLE, "overlap=1", 1);
        standin_settings.major = 9;
        standin_settings.reversed = reversed;
        run_spread(made);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    qerror printed = {};
    rewind(log);
    size_t length = fread(printed.message, 1, sizeof printed.message - 1, log);
    fclose(log);
    assert_true(status == 0 || length > 0);
    return printed;
}

static void assert_caught(mistake made, bool reversed, const char *words) {
    qerror printed = complaint(made, reversed);
    assert_contains(printed.message, words);
}

static void assert_unseen(mistake made, bool reversed) {
    qerror printed = complaint(made, reversed);
    assert_string_equal(printed.message, "");
}

TEST(passes_a_right_kernel) {
    assert_unseen(NO_MISTAKE, false);
    assert_unseen(NO_MISTAKE, true);
}

TEST(catches_a_missing_barrier_in_one_order_or_the_other) {
    assert_unseen(NO_BARRIER_AFTER_WRITING, false);
    assert_caught(NO_BARRIER_AFTER_WRITING, true, "wrong result");
    assert_caught(NO_WARP_BARRIER, false, "wrong result");
    assert_unseen(NO_WARP_BARRIER, true);
}

TEST(catches_other_failures_to_wait) {
    assert_caught(NO_WAIT_FOR_COPY, false, "wrong result");
    assert_caught(NO_WAIT_FOR_PREDECESSOR, false, "the one before it");
    assert_caught(READ_BEFORE_TURN, false, "wrong result");
    assert_caught(WRITE_BEFORE_TURN, false, "before it had waited");
    assert_caught(BARRIER_IN_BRANCH, false, "same barrier");
}

TEST(catches_accesses_out_of_bounds_or_out_of_line) {
    assert_caught(WRITE_PAST_DEVICE_MEMORY, false, "heap-buffer-overflow");
    assert_caught(WRITE_PAST_SHARED_MEMORY, false, "heap-buffer-overflow");
    assert_caught(COPY_PAST_DEVICE_MEMORY, false, "outside device memory");
    assert_caught(MISALIGNED_LOAD, false, "misaligned address");
}

TEST(keeps_host_and_device_apart) {
    assert_caught(HOST_POINTER_IN_KERNEL, false, "host pointer");
    assert_caught(DEVICE_POINTER_ON_HOST, false, "use-after-poison");
}

TEST(holds_launches_to_the_limits) {
    assert_caught(TOO_MUCH_SHARED_MEMORY, false, "invalid argument");
}

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test(passes_a_right_kernel),
        cmocka_unit_test(catches_a_missing_barrier_in_one_order_or_the_other),
        cmocka_unit_test(catches_other_failures_to_wait),
        cmocka_unit_test(catches_accesses_out_of_bounds_or_out_of_line),
        cmocka_unit_test(keeps_host_and_device_apart),
        cmocka_unit_test(holds_launches_to_the_limits),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
