#include "runtime/cpu/queue.h"

#include "common/memory.h"

#include <assert.h>
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    LINE_BYTES = 64,
    APART_BYTES = 2 * LINE_BYTES, /* cache lines travel in pairs */
    SPINS_BEFORE_YIELDING = 1000,
    COUNT_BITS = 24,
    COUNT_MASK = (1 << COUNT_BITS) - 1,
    MAX_PHASES = 1 << (64 - 2 * COUNT_BITS),
};

struct phase {
    atomic_size_t done;
    char after_counter[APART_BYTES]; /* keeps what is only read off its cache line */
    task_function *run;
    size_t tasks;
    alignas(max_align_t) char context[MAX_CONTEXT_BYTES];
    char before_counter[APART_BYTES];
};

/* From the top: a phase's number, then how many of the stretch's tasks were taken from its back, and from its front.
 * The first to take a task of a later phase starts the counts anew. */
struct stretch {
    alignas(APART_BYTES) _Atomic uint64_t taken;
};

work_queue queue_make(uint32_t threads) {
    return (work_queue){threads, .stretches = must(aligned_alloc(APART_BYTES, threads * sizeof(struct stretch)))};
}

void queue_free(work_queue *queue) {
    free(queue->stretches);
    free(queue->phases);
}

void queue_add(work_queue *queue, task_function *run, size_t tasks, const void *context, size_t context_bytes) {
    assert(context_bytes <= MAX_CONTEXT_BYTES && tasks <= COUNT_MASK);
    if (!tasks) return;
    if (queue->count == MAX_PHASES) queue_run(queue);
    queue->phases = must_reserve(queue->phases, &queue->capacity, queue->count + 1, sizeof *queue->phases);
    struct phase *added = &queue->phases[queue->count++];
    atomic_init(&added->done, 0);
    added->run = run;
    added->tasks = tasks;
    memcpy(added->context, context, context_bytes);
}

/* Runs tasks from the stretch of `owner` until it has none left. */
static void empty_stretch(work_queue *queue, uint64_t number, uint32_t owner, uint32_t thread) {
    struct phase *phase = &queue->phases[number];
    size_t first = DIV_UP(phase->tasks * owner, queue->threads);
    size_t end = DIV_UP(phase->tasks * (owner + 1), queue->threads), finished = 0;
    _Atomic uint64_t *taken = &queue->stretches[owner].taken;
    for (uint64_t seen = first < end ? atomic_load_explicit(taken, memory_order_relaxed) : 0;;) {
        uint64_t now = MAX_OF(seen, number << 2 * COUNT_BITS);
        size_t front = now & COUNT_MASK, back = now >> COUNT_BITS & COUNT_MASK;
        if (now >> 2 * COUNT_BITS > number || front + back == end - first) break;
        uint64_t next = now + (owner == thread ? 1 : 1 << COUNT_BITS);
        if (!atomic_compare_exchange_weak_explicit(taken, &seen, next, memory_order_relaxed, memory_order_relaxed))
            continue;
        phase->run(phase->context, owner == thread ? first + front : end - 1 - back, thread);
        finished++;
        seen = next;
    }
    if (finished) atomic_fetch_add_explicit(&phase->done, finished, memory_order_release);
}

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_ended(struct phase *phase) {
    return atomic_load_explicit(&phase->done, memory_order_acquire) == phase->tasks;
}

static void work_on(work_queue *queue, size_t number, uint32_t thread) {
    struct phase *phase = &queue->phases[number];
    for (size_t at = offsetof(struct phase, run); at < offsetof(struct phase, before_counter); at += LINE_BYTES)
        __builtin_prefetch((char *)(phase + 1) + at); /* another core wrote it */
    empty_stretch(queue, number, thread, thread);
    for (uint32_t other = 1; other < queue->threads && !has_ended(phase); other++)
        empty_stretch(queue, number, (thread + other) % queue->threads, thread);
    for (size_t spins = 0; !has_ended(phase); spins++) {
        if (spins < SPINS_BEFORE_YIELDING)
            pause_briefly();
        else
            sched_yield(); /* the thread that is awaited may need this very core */
    }
}

void queue_run(work_queue *queue) {
    if (!queue->count) return;
    for (uint32_t thread = 0; thread < queue->threads; thread++)
        atomic_init(&queue->stretches[thread].taken, 0);
#pragma omp parallel num_threads(queue->threads)
    for (size_t number = 0; number < queue->count; number++)
        work_on(queue, number, (uint32_t)omp_get_thread_num());
    queue->count = 0;
}
