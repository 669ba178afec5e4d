/* Shares attention out among the threads.
 *
 * The queries of a sequence that read one cached head are its rows, numbered by token and then by head. A run of them
 * shares one read of the cache. Where the runs are too few for the threads, each slice of the context is a task of its
 * own. Slices are merged in order either way, so the result does not depend on that choice. */
#include "runtime/cpu/cpu.h"

#include <stdlib.h>

enum { MAX_SHARED_RUNS = 8 }; /* of a head; their partials then take about as much memory as one layer's cache */

typedef struct {
    const cpu_backend *self;
    attention_form form;
    uint32_t first_cache;
    const float *qkv;
    float *out;
    size_t head_runs, run_rows; /* the runs of each cached head, and the most rows in one */
    size_t slices;              /* the tasks of each run */
    uint32_t first_slice;       /* that any token of the batch sees */
} attention_job;

/* A cached head of one sequence, with that sequence's rows of the batch. */
typedef struct {
    cached_head cached;
    size_t kv_head;
    const float *qkv;
    float *out;
} head_view;

static head_view view_head(const attention_job *job, size_t index) {
    const decoder_shape *shape = job->self->config.shape;
    size_t sequence = index / shape->kv_heads, kv_head = index % shape->kv_heads;
    size_t row = sequence * job->self->batch.count;
    return (head_view){cpu_cached_head(job->self, job->first_cache + sequence, kv_head), kv_head,
                       job->qkv + row * decoder_qkv_width(shape), job->out + row * shape->heads * shape->head_size};
}

static const float *angles_of(const attention_job *job, size_t token) {
    return job->form.rope == NO_ROPE ? NULL : cpu_angles(job->self, token, job->form.rope);
}

static row_range visible_to(const attention_job *job, size_t token) {
    uint32_t end = job->self->batch.position + (uint32_t)token + 1, window = job->form.window;
    return (row_range){window && window < end ? end - window : 0, end};
}

/* Caches those of the batch's tokens whose positions lie in a range. */
static void remember(const attention_job *job, const head_view *head, size_t first, size_t end) {
    const cpu_backend *self = job->self;
    const decoder_shape *shape = self->config.shape;
    size_t start = self->batch.position;
    for (size_t position = MAX_OF(first, start); position < MIN_OF(end, start + self->batch.count); position++) {
        size_t token = position - start;
        const float *key = head->qkv + token * decoder_qkv_width(shape);
        key += (shape->heads + head->kv_head) * shape->head_size;
        float turned[MAX_HEAD_SIZE];
        self->kernels->turn(shape, job->form.key_norm, angles_of(job, token), 1, key, turned);
        self->kernels->remember(&head->cached, (uint32_t)position, turned, key + shape->kv_heads * shape->head_size);
    }
}

static size_t pages_of_batch(const token_batch *batch) {
    return DIV_UP(batch->position % PAGE_POSITIONS + batch->count, PAGE_POSITIONS);
}

/* A task is one head over one page, so that no two threads write to one line of keys. */
static void remember_page(const void *context, size_t task, uint32_t) {
    const attention_job *job = context;
    size_t pages = pages_of_batch(&job->self->batch);
    size_t first = (job->self->batch.position / PAGE_POSITIONS + task % pages) * PAGE_POSITIONS;
    head_view head = view_head(job, task / pages);
    remember(job, &head, first, first + PAGE_POSITIONS);
}

/* Fills `rows`, and says where each one's result goes. */
static void gather_rows(const attention_job *job, const head_view *head, size_t first, attention_rows *rows,
                        float **results) {
    const cpu_backend *self = job->self;
    const decoder_shape *shape = self->config.shape;
    size_t group = shape->heads / shape->kv_heads, size = shape->head_size;
    rows->count = (uint32_t)MIN_OF(job->run_rows, self->batch.count * group - first);
    rows->score_cap = shape->score_cap;
    assert(rows->count > 0);
    for (size_t i = 0; i < rows->count; i++) {
        size_t token = (first + i) / group, query_head = head->kv_head * group + (first + i) % group;
        size_t start = query_head * size;
        self->kernels->turn(shape, job->form.query_norm, angles_of(job, token), shape->attention_scale,
                            head->qkv + token * decoder_qkv_width(shape) + start, rows->queries[i]);
        rows->visible[i] = visible_to(job, token);
        rows->slopes[i] = self->slopes[query_head];
        results[i] = head->out + token * shape->heads * size + start;
    }
}

static void write_results(uint32_t head_size, const float *partials, size_t rows, float *const *results) {
    for (size_t row = 0; row < rows; row++, partials += partial_floats(head_size)) {
        float share = 1 / partials[value_stride(head_size) + PARTIAL_WEIGHT], *out = results[row];
#pragma omp simd
        for (size_t i = 0; i < head_size; i++)
            out[i] = partials[i] * share;
    }
}

static void attend_run(const void *context, size_t task, uint32_t) {
    const attention_job *job = context;
    const cpu_backend *self = job->self;
    size_t run = task / job->slices;
    head_view head = view_head(job, run / job->head_runs);
    attention_rows rows;
    float *results[MAX_ATTENTION_ROWS];
    /* The last run sees the most positions, so it goes first. */
    gather_rows(job, &head, (job->head_runs - 1 - run % job->head_runs) * job->run_rows, &rows, results);

    bool is_shared = job->slices > 1;
    uint32_t size = head.cached.head_size;
    row_range seen = {rows.visible[0].first / SLICE_POSITIONS,
                      DIV_UP(rows.visible[rows.count - 1].end, SLICE_POSITIONS)};
    uint32_t first = is_shared ? job->first_slice + (uint32_t)(task % job->slices) : seen.first;
    uint32_t end = is_shared ? first + 1 : seen.end;
    if (job->head_runs == 1) remember(job, &head, (size_t)first * SLICE_POSITIONS, (size_t)end * SLICE_POSITIONS);

    alignas(LINE_BYTES) float own[2][MAX_ATTENTION_ROWS * (MAX_HEAD_SIZE + PARTIAL_EXTRAS)];
    size_t stride = job->run_rows * partial_floats(size);
    float *merged = is_shared ? self->partials + (run * job->slices + seen.first - job->first_slice) * stride : own[0];
    if (!is_shared || (first >= seen.first && first < seen.end))
        self->kernels->attend(&head.cached, &rows, first, merged + (first - seen.first) * stride);
    if (is_shared) { /* the last task to finish merges */
        if (atomic_fetch_add(&self->slices_done[run], 1) + 1 < job->slices) return;
        atomic_store(&self->slices_done[run], 0);
    }
    for (uint32_t slice = seen.first + 1; slice < seen.end; slice++) {
        if (!is_shared) self->kernels->attend(&head.cached, &rows, slice, own[1]);
        self->kernels->merge(size, rows.count, is_shared ? merged + (slice - seen.first) * stride : own[1], merged);
    }
    write_results(size, merged, rows.count, results);
}

// NOLINTNEXTLINE(readability-non-const-parameter): other back ends write to qkv
void cpu_attend(backend *base, const attention_form *form, uint32_t first_cache, float *qkv, float *out) {
    cpu_backend *self = (cpu_backend *)base;
    if (self->failed) return; /* the cache may lack a page */
    const decoder_shape *shape = self->config.shape;
    const token_batch *batch = &self->batch;
    size_t rows = (size_t)batch->count * (shape->heads / shape->kv_heads);
    attention_job job = {self, *form, first_cache, qkv, .head_runs = DIV_UP(rows, MAX_ATTENTION_ROWS)};
    job.out = out;
    job.run_rows = MIN_OF(rows, MAX_ATTENTION_ROWS);
    size_t heads = (size_t)batch->sequences * shape->kv_heads, runs = heads * job.head_runs;
    bool shares = runs < wanted_tasks(self) && job.head_runs <= MAX_SHARED_RUNS;
    job.first_slice = visible_to(&job, 0).first / SLICE_POSITIONS;
    job.slices = shares ? DIV_UP(batch->position + batch->count, SLICE_POSITIONS) - job.first_slice : 1;
    if (job.slices > 1) {
        size_t floats = runs * job.slices * job.run_rows * partial_floats(shape->head_size);
        self->partials = must_reserve(self->partials, &self->partial_capacity, floats, sizeof(float));
    }
    /* A head with one run is read by that run alone, which can then fill it too. */
    if (job.head_runs > 1) queue_add(&self->queue, remember_page, heads * pages_of_batch(batch), &job, sizeof job);
    queue_add(&self->queue, attend_run, runs * job.slices, &job, sizeof job);
}
