/* Runs a whole forward pass in one OpenMP region. It is a list of phases, each made of tasks.
 *
 * Each thread works through its own stretch of a phase's tasks, so that it reads memory in one stream and shares no
 * counter, and then takes what is left from the ends of the others'. A phase ends when its tasks are done, not when
 * every thread has arrived. That costs far less than a barrier, and a thread that loses its core to another program
 * holds up the rest only if it was in the middle of a task. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MAX_CONTEXT_BYTES = 576 };

typedef void task_function(const void *context, size_t task, uint32_t thread);

typedef struct {
    uint32_t threads;
    struct stretch *stretches; /* one a thread */
    struct phase *phases;
    size_t count, capacity;
} work_queue;

work_queue queue_make(uint32_t threads);
void queue_free(work_queue *queue);

/* Adds a phase that starts when those before it have ended. The context is copied. */
void queue_add(work_queue *queue, task_function *run, size_t tasks, const void *context, size_t context_bytes);

/* Runs the phases and empties the queue. */
void queue_run(work_queue *queue);
