#include "runtime/cpu/queue.h"

#include "common/memory.h"

#include <assert.h>
#include <omp.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE_BYTES = 64, SPINS_BEFORE_YIELDING = 1000 };

struct phase {
    atomic_size_t taken, done;
    char after_counters[CACHE_LINE_BYTES]; /* keeps what is only read off their cache line */
    task_function *run;
    size_t tasks;
    alignas(max_align_t) char context[MAX_CONTEXT_BYTES];
    char before_counters[CACHE_LINE_BYTES];
};

void queue_add(work_queue *queue, task_function *run, size_t tasks, const void *context, size_t context_bytes) {
    assert(context_bytes <= MAX_CONTEXT_BYTES);
    queue->phases = must_reserve(queue->phases, &queue->capacity, queue->count + 1, sizeof *queue->phases);
    struct phase *added = &queue->phases[queue->count++];
    atomic_init(&added->taken, 0);
    atomic_init(&added->done, 0);
    added->run = run;
    added->tasks = tasks;
    memcpy(added->context, context, context_bytes);
}

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work_on(struct phase *phase, uint32_t thread) {
    size_t finished = 0;
    for (size_t task; (task = atomic_fetch_add_explicit(&phase->taken, 1, memory_order_relaxed)) < phase->tasks;
         finished++)
        phase->run(phase->context, task, thread);
    if (finished) atomic_fetch_add_explicit(&phase->done, finished, memory_order_release);
    for (size_t spins = 0; atomic_load_explicit(&phase->done, memory_order_acquire) < phase->tasks; spins++) {
        if (spins < SPINS_BEFORE_YIELDING)
            pause_briefly();
        else
            sched_yield(); /* the thread that is awaited may need this very core */
    }
}

void queue_run(work_queue *queue, uint32_t threads) {
    if (!queue->count) return;
#pragma omp parallel num_threads(threads)
    for (size_t i = 0; i < queue->count; i++)
        work_on(&queue->phases[i], (uint32_t)omp_get_thread_num());
    queue->count = 0;
}

void queue_free(work_queue *queue) {
    free(queue->phases);
}
