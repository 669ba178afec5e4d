/* Shares a projection out among the threads, in bands of its matrices' rows. */
#include "runtime/cpu/cpu.h"

typedef struct {
    cpu_backend *self;
    projection what;
    const float *in;
    matrix_input input; /* without its memory */
    bool needs_floats, needs[TERM_FORMS];
    bool has_unchecked; /* then each band is checked just before its use, which finds it in the cache */
    uint64_t number;
    cpu_matrix matrices[MAX_LINEAR_PARTS];
    uint32_t band_panels;
    float *out;
    size_t out_width;
} projection_job;

static_assert(sizeof(projection_job) <= MAX_CONTEXT_BYTES, "it is copied into the queue");

static matrix_input input_in(const projection_job *job, const input_memory *memory) {
    matrix_input input = job->input;
    input.floats = memory->floats;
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
    matrix_input input = input_in(job, &job->self->input);
    if (!job->needs_floats) { /* then they only pass through, and can stay in the cache */
        input.floats = job->self->scratch[thread].input.floats;
        input.stride = 0;
    }
    prepare_token(job, &input, token);
}

/* Each thread prepares a single token for itself, which is faster than waiting for one of them to do it. */
static matrix_input input_for(const projection_job *job, thread_scratch *own) {
    if (job->input.tokens > 1) return input_in(job, &job->self->input);
    matrix_input input = input_in(job, &own->input);
    if (own->prepared != job->number) prepare_token(job, &input, 0);
    own->prepared = job->number;
    return input;
}

static uint32_t band_count(const projection_job *job, uint32_t part) {
    return DIV_UP(job->matrices[part].layout->panels, job->band_panels);
}

static inline void write_rows(bool adds, const float *restrict results, size_t rows, float *restrict out) {
#pragma omp simd
    for (size_t r = 0; r < rows; r++)
        out[r] = adds ? out[r] + results[r] : results[r];
}

static void multiply_band(const projection_job *job, uint32_t part, row_range rows, const matrix_input *input,
                          float *results) {
    const float *bias = job->what.parts[part].bias;
    row_range panels = {rows.first / PANEL_ROWS, DIV_UP(rows.end, PANEL_ROWS)};
    if (job->has_unchecked) cpu_check_panels(job->self, job->what.parts[part].weight, panels);
    job->self->kernels->multiply(&job->matrices[part], panels, input, results);
    for (size_t t = 0; bias && t < input->tokens; t++)
        write_rows(true, bias + rows.first, rows.end - rows.first, results + t * BAND_ROWS);
}

static void run_band(const void *context, size_t task, uint32_t thread) {
    const projection_job *job = context;
    const cpu_backend *self = job->self;
    uint32_t part = 0, band = (uint32_t)task, height = job->band_panels * PANEL_ROWS;
    float *out = job->out;
    for (; band >= band_count(job, part); part++) {
        band -= band_count(job, part);
        out += job->matrices[part].layout->rows;
    }
    row_range rows = {band * height, MIN_OF((band + 1) * height, job->matrices[part].layout->rows)};
    matrix_input input = input_for(job, &self->scratch[thread]);
    output_mode mode = job->what.output;
    float *results = self->scratch[thread].results, *factors = results + input.tokens * BAND_ROWS;
    multiply_band(job, part, rows, &input, results);
    if (mode == OUTPUT_GATE) multiply_band(job, 1, rows, &input, factors);
    out += rows.first;
    for (size_t t = 0; t < input.tokens; t++, out += job->out_width, results += BAND_ROWS, factors += BAND_ROWS) {
        if (mode == OUTPUT_GATE || mode == OUTPUT_ACTIVATE)
            self->kernels->activate(self->config.shape->activation, results, mode == OUTPUT_GATE ? factors : NULL,
                                    height);
        if (mode == OUTPUT_ADD)
            write_rows(true, results, rows.end - rows.first, out);
        else
            write_rows(false, results, rows.end - rows.first, out);
    }
}

static cpu_matrix open_matrix(cpu_backend *self, const qtensor *weight, bool coarse_table) {
    cpu_matrix matrix = {&weight->layout, .data = qfile_data(self->config.file, weight->offset)};
    if (weight->layout.encoding.codes != CODES_TABLE) return matrix;
    round_table(&self->table, (const void *)matrix.data);
    matrix.table = self->table.nearest;
    if (!coarse_table) matrix.table_rest = self->table.rest;
    return matrix;
}

void cpu_project(backend *base, const projection *what, const float *in, float *out, uint32_t count) {
    cpu_backend *self = (cpu_backend *)base;
    const matrix_layout *first = &what->parts[0].weight->layout;
    projection_job job = {self, *what, in, .number = ++self->projections};
    job.out = out;
    uint32_t stacked = what->output == OUTPUT_GATE ? 1 : what->count;
    size_t panels = 0, bands = 0;
    for (uint32_t i = 0; i < what->count; i++) {
        const qtensor *weight = what->parts[i].weight;
        const matrix_layout *layout = &weight->layout;
        job.has_unchecked |= !qfile_is_checked(self->config.file, weight->offset, weight->bytes);
        job.matrices[i] = open_matrix(self, weight, what->coarse_tables);
        if (encoding_is_float(layout->encoding))
            job.needs_floats = true;
        else
            job.needs[form_for(self->kernels->narrow_bits, layout->encoding)] = true;
        if (i >= stacked) continue;
        panels += layout->panels;
        job.out_width += layout->rows;
    }
    job.input = (matrix_input){count, what->coarse_rows, matrix_column_scales(first, job.matrices[0].data),
                               .stride = input_stride(first->columns)};
    job.band_panels = BAND_PANELS;
    while (job.band_panels > (count > 1 ? 2 : 1) && panels / job.band_panels < wanted_tasks(self))
        job.band_panels /= 2;
    for (uint32_t i = 0; i < stacked; i++)
        bands += band_count(&job, i);
    if (count > 1) queue_add(&self->queue, prepare_for_all, count, &job, sizeof job);
    queue_add(&self->queue, run_band, bands, &job, sizeof job);
}
