/* Shares a projection out among the threads, in bands of its matrices' rows. */
#include "runtime/cpu/cpu.h"
#include "runtime/input_rounding.h"

typedef struct {
    cpu_backend *self;
    projection what;
    const float *in;
    matrix_input input;  /* without its memory */
    input_memory memory; /* for more than one token */
    bool needs_floats, needs_shorts, needs[TERM_FORMS];
    bool has_unchecked; /* then each band is checked just before its use, which finds it in the cache */
    uint64_t number;
    cpu_matrix matrices[MAX_LINEAR_PARTS];
    uint32_t band_panels;
    bool pairs_halves; /* a task takes a band from each half of a matrix */
    float *out;
    size_t out_width, band_tasks;
} projection_job;

static_assert(sizeof(projection_job) <= MAX_CONTEXT_BYTES, "it is copied into the queue");

static matrix_input input_in(const projection_job *job, const input_memory *memory) {
    matrix_input input = job->input;
    input.floats = memory->floats;
    input.shorts = job->needs_shorts ? memory->shorts : NULL;
    for (size_t form = 0; form < TERM_FORMS; form++)
        input.runs[form] = job->needs[form] ? memory->runs[form] : NULL;
    return input;
}

static void prepare_token(const projection_job *job, const matrix_input *input, size_t token) {
    uint32_t columns = job->matrices[0].layout->columns;
    job->self->kernels->prepare(job->self->config.shape, &job->what, job->in + token * columns, columns, input,
                                (uint32_t)token);
}

static void prepare_for_all(const void *context, size_t token, uint32_t thread) {
    const projection_job *job = context;
    matrix_input input = input_in(job, &job->memory);
    if (!job->needs_floats) { /* then they only pass through, and can stay in the cache */
        input.floats = job->self->scratch[thread].input.floats;
        input.stride = 0;
    }
    prepare_token(job, &input, token);
}

/* Each thread prepares a single token for itself, which is faster than waiting for one of them to do it. */
static matrix_input input_for(const projection_job *job, thread_scratch *own) {
    if (job->input.tokens > 1) return input_in(job, &job->memory);
    matrix_input input = input_in(job, &own->input);
    if (own->prepared != job->number) prepare_token(job, &input, 0);
    own->prepared = job->number;
    return input;
}

static uint32_t task_count(const projection_job *job, uint32_t part) {
    return DIV_UP(job->matrices[part].layout->panels, job->band_panels << job->pairs_halves);
}

static inline void write_rows(bool adds, const float *restrict results, size_t rows, float *restrict out) {
#pragma omp simd
    for (size_t r = 0; r < rows; r++)
        out[r] = adds ? out[r] + results[r] : results[r];
}

/* It may be empty. */
static cpu_band band_at(const projection_job *job, uint32_t part, uint32_t index, float *out) {
    uint32_t first = index * job->band_panels;
    uint32_t end = MIN_OF(first + job->band_panels, job->matrices[part].layout->panels);
    cpu_band band = {&job->matrices[part], .panels = {first, MAX_OF(first, end)}};
    band.out = out;
    const linear_part *linear = &job->what.parts[part];
    if (job->has_unchecked && first < end) cpu_check_panels(job->self, linear->weight, linear->slice, band.panels);
    return band;
}

static size_t rows_of(const cpu_band *band) {
    return MIN_OF(band->panels.end * PANEL_ROWS, band->matrix->layout->rows) - band->panels.first * PANEL_ROWS;
}

static void add_bias(const projection_job *job, const cpu_band *band) {
    const float *bias = job->what.parts[band->matrix - job->matrices].bias;
    for (size_t t = 0; bias && t < job->input.tokens; t++)
        write_rows(true, bias + band->panels.first * PANEL_ROWS, rows_of(band), band->out + t * BAND_ROWS);
}

/* `out` is where the matrix's first row goes. `partner` is a gate's, or NULL. */
static void deliver(const projection_job *job, const cpu_band *band, const cpu_band *partner, float *out) {
    enum { TOKENS_AHEAD = 8 }; /* their rows lie too far apart for the hardware to foresee */
    output_mode mode = job->what.output;
    size_t rows = rows_of(band);
    out += (size_t)band->panels.first * PANEL_ROWS;
    for (size_t t = 0; t < job->input.tokens; t++, out += job->out_width) {
        float *results = band->out + t * BAND_ROWS;
        for (size_t r = 0; t + TOKENS_AHEAD < job->input.tokens && r < rows; r += PANEL_ROWS)
            __builtin_prefetch(out + TOKENS_AHEAD * job->out_width + r, 1);
        if (mode == OUTPUT_GATE || mode == OUTPUT_ACTIVATE)
            job->self->kernels->math.activate(job->self->config.shape->activation, results,
                                              partner ? partner->out + t * BAND_ROWS : NULL,
                                              ROUND_UP(rows, PANEL_ROWS));
        if (mode == OUTPUT_CAP)
            job->self->kernels->cap(job->self->config.shape->logit_cap, results, ROUND_UP(rows, PANEL_ROWS));
        if (mode == OUTPUT_ADD)
            write_rows(true, results, rows, out);
        else
            write_rows(false, results, rows, out);
    }
}

static void run_bands(const void *context, size_t task, uint32_t thread) {
    const projection_job *job = context;
    thread_scratch *own = &job->self->scratch[thread];
    uint32_t part = 0, index = (uint32_t)task;
    float *out = job->out;
    for (; index >= task_count(job, part); part++) {
        index -= task_count(job, part);
        out += job->matrices[part].layout->rows;
    }
    matrix_input input = input_for(job, own);
    float *second_out = own->results + term_count(&input) * BAND_ROWS;
    bool is_gate = job->what.output == OUTPUT_GATE;
    cpu_band bands[MAX_BANDS] = {band_at(job, part, index, own->results)};
    if (is_gate) bands[1] = band_at(job, 1, index, second_out);
    if (job->pairs_halves) bands[1] = band_at(job, part, task_count(job, part) + index, second_out);
    size_t count = bands[1].panels.first < bands[1].panels.end ? 2 : 1;
    job->self->kernels->multiply(bands, count, &input);
    for (size_t b = 0; b < count; b++)
        add_bias(job, &bands[b]);
    deliver(job, &bands[0], is_gate ? &bands[1] : NULL, out);
    if (!is_gate && count == 2) deliver(job, &bands[1], NULL, out);
}

static cpu_matrix open_matrix(cpu_backend *self, const matrix_layout *layout, uint64_t offset) {
    cpu_matrix matrix = {layout, .data = qfile_data(self->config.file, offset)};
    if (layout->encoding.codes != CODES_TABLE) return matrix;
    round_table(&self->table, (const void *)matrix.data);
    matrix.table = self->table.nearest;
    matrix.table_rest = self->table.rest;
    return matrix;
}

/* Cuts the job into about `wanted` tasks or more, if it is large enough. */
static void cut_bands(projection_job *job, size_t wanted) {
    uint32_t stacked = job->what.output == OUTPUT_GATE ? 1 : job->what.count;
    size_t panels = 0;
    for (uint32_t i = 0; i < stacked; i++) {
        panels += job->matrices[i].layout->panels;
        job->out_width += job->matrices[i].layout->rows;
    }
    bool is_streamed = term_count(&job->input) <= MAX_STREAMED_TERMS;
    job->pairs_halves = is_streamed && job->what.output != OUTPUT_GATE && panels >= wanted / 2;
    job->band_panels = BAND_PANELS;
    while (job->band_panels > (is_streamed ? 1 : 2) && panels / (job->band_panels << job->pairs_halves) < wanted)
        job->band_panels /= 2;
    for (uint32_t i = 0; i < stacked; i++)
        job->band_tasks += task_count(job, i);
}

static void plan_job(cpu_backend *self, const projection_call *call, size_t wanted, projection_job *job) {
    const projection *what = &call->what;
    assert(what->count > 0);
    *job =
        (projection_job){self, *what, call->in, .memory = self->input, .number = ++self->projections, .out = call->out};
    for (uint32_t i = 0; i < what->count; i++) {
        const matrix_layout *layout = &what->parts[i].weight->layout;
        uint64_t offset = slice_offset(what->parts[i].weight, what->parts[i].slice);
        job->has_unchecked |= !qfile_is_checked(self->config.file, offset, layout->bytes);
        job->matrices[i] = open_matrix(self, layout, offset);
        if (takes_shorts(layout->encoding))
            job->needs_shorts = true;
        else if (!takes_terms(layout->encoding))
            job->needs_floats = true;
        else
            job->needs[form_for(self->kernels->narrow_bits, layout->encoding)] = true;
    }
    const cpu_matrix *first = job->matrices;
    job->input = (matrix_input){call->count,
                                what->coarse_rows,
                                call->count - what->coarse_table_rows,
                                matrix_column_scales(first->layout, first->data),
                                matrix_column_order(first->layout, first->data),
                                first->layout->encoding.rotated,
                                input_rounding_for(first->layout->encoding, self->batch.is_decoding),
                                .stride = input_stride(first->layout->columns)};
    cut_bands(job, wanted);
}

static size_t preparing_tasks(const projection_job *job) {
    return job->input.tokens > 1 ? job->input.tokens : 0;
}

void cpu_project(backend *base, const projection *what, const float *in, float *out, uint32_t count) {
    cpu_backend *self = (cpu_backend *)base;
    projection_call call = {*what, in, .count = count};
    projection_job job;
    call.out = out;
    plan_job(self, &call, wanted_tasks(self), &job);
    queue_add(&self->queue, prepare_for_all, preparing_tasks(&job), &job, sizeof job);
    queue_add(&self->queue, run_bands, job.band_tasks, &job, sizeof job);
}

/* One phase that does the same for every job of a group. */
typedef struct {
    task_function *run;
    const projection_job *jobs;
    size_t *ends; /* of each job's tasks */
} group_phase;

static void run_in_group(const void *context, size_t task, uint32_t thread) {
    const group_phase *phase = context;
    size_t job = 0;
    while (phase->ends[job] <= task)
        job++;
    phase->run(&phase->jobs[job], task - (job ? phase->ends[job - 1] : 0), thread);
}

/* What is left of the memory once the job has taken its part. */
static input_memory memory_after(const projection_job *job) {
    input_memory rest = job->memory;
    rest.floats += job->input.tokens * job->input.stride;
    rest.shorts += (size_t)job->input.tokens * job->matrices[0].layout->blocks;
    for (size_t form = 0; form < TERM_FORMS; form++)
        rest.runs[form] += DIV_UP(job->matrices[0].layout->columns, RUN_COLUMNS) * term_count(&job->input);
    return rest;
}

void cpu_project_group(backend *base, const projection_call *calls, size_t count) {
    cpu_backend *self = (cpu_backend *)base;
    projection_job *jobs = arena_alloc(&self->groups, count, sizeof *jobs);
    group_phase preparing = {prepare_for_all, jobs, arena_alloc(&self->groups, count, sizeof(size_t))};
    group_phase multiplying = {run_bands, jobs, arena_alloc(&self->groups, count, sizeof(size_t))};
    size_t rows = 0, bands = 0;
    for (size_t i = 0; i < count; i++) {
        plan_job(self, &calls[i], DIV_UP(wanted_tasks(self), count), &jobs[i]);
        if (i) jobs[i].memory = memory_after(&jobs[i - 1]);
        preparing.ends[i] = rows += preparing_tasks(&jobs[i]);
        multiplying.ends[i] = bands += jobs[i].band_tasks;
    }
    queue_add(&self->queue, run_in_group, rows, &preparing, sizeof preparing);
    queue_add(&self->queue, run_in_group, bands, &multiplying, sizeof multiplying);
}
