#include "runtime/cpu/cpu.h"

/* Threads take shares of the panels as they become free. A share must be long enough to pay for restarting the
 * prefetch. */
enum { SHARE_BYTES = 256 << 10 };

typedef struct {
    const cpu_backend *self;
    projection what;
    const float *in;
    matrix_input input;
    bool has_integers;
    cpu_matrix matrices[MAX_LINEAR_PARTS];
    size_t panels, shares; /* of all parts; for a gate, of one */
    float *out;
    size_t out_width;
} projection_job;

static_assert(sizeof(projection_job) <= MAX_CONTEXT_BYTES, "it is copied into the queue");

static uint32_t rows_in_panel(const matrix_layout *layout, uint32_t panel) {
    return MIN_OF(PANEL_ROWS, layout->rows - panel * PANEL_ROWS);
}

static void multiply_panel(const projection_job *job, uint32_t part, uint32_t panel, float *results) {
    const cpu_backend *self = job->self;
    const float *bias = job->what.parts[part].bias;
    self->kernels->multiply(&job->matrices[part], panel, &job->input, results);
    if (!bias) return;
    size_t rows = rows_in_panel(job->matrices[part].layout, panel);
    for (size_t t = 0; t < job->input.tokens; t++) {
#pragma omp simd
        for (size_t r = 0; r < rows; r++)
            results[t * PANEL_ROWS + r] += bias[panel * PANEL_ROWS + r];
    }
}

static inline void write_rows(bool adds, const float *restrict results, size_t rows, float *restrict out) {
#pragma omp simd
    for (size_t r = 0; r < rows; r++)
        out[r] = adds ? out[r] + results[r] : results[r];
}

static void run_panel(const projection_job *job, uint32_t panel, float *results) {
    const cpu_backend *self = job->self;
    output_mode mode = job->what.output;
    size_t values = (size_t)job->input.tokens * PANEL_ROWS;
    uint32_t part = 0;
    float *out = job->out;
    for (; panel >= job->matrices[part].layout->panels; part++) {
        panel -= job->matrices[part].layout->panels;
        out += job->matrices[part].layout->rows;
    }
    multiply_panel(job, part, panel, results);
    if (mode == OUTPUT_GATE) multiply_panel(job, 1, panel, results + values);
    if (mode == OUTPUT_GATE || mode == OUTPUT_ACTIVATE)
        self->kernels->activate(self->config.shape->activation, results, mode == OUTPUT_GATE ? results + values : NULL,
                                values);
    size_t rows = rows_in_panel(job->matrices[part].layout, panel);
    out += (size_t)panel * PANEL_ROWS;
    for (size_t t = 0; t < job->input.tokens; t++, out += job->out_width, results += PANEL_ROWS) {
        if (mode == OUTPUT_ADD)
            write_rows(true, results, rows, out);
        else
            write_rows(false, results, rows, out);
    }
}

static void run_panels(const void *context, size_t share, uint32_t thread) {
    const projection_job *job = context;
    float *results = job->self->panel_outputs + (size_t)thread * 2 * job->self->base.max_batch * PANEL_ROWS;
    for (size_t panel = share * job->panels / job->shares; panel < (share + 1) * job->panels / job->shares; panel++)
        run_panel(job, (uint32_t)panel, results);
}

static void prepare_token(const void *context, size_t token, uint32_t thread) {
    const projection_job *job = context;
    uint32_t columns = job->matrices[0].layout->columns;
    (void)thread;
    job->self->kernels->prepare(job->self->config.shape, &job->what, job->in + token * columns, columns,
                                job->has_integers, &job->input, (uint32_t)token);
}

void cpu_project(backend *base, const projection *what, const float *in, float *out, uint32_t count) {
    cpu_backend *self = (cpu_backend *)base;
    const matrix_layout *first = &what->parts[0].weight->layout;
    projection_job job = {self, *what, in, .input = self->input};
    job.out = out;
    job.input.tokens = count;
    job.input.stride = input_stride(first->columns);
    for (uint32_t i = 0; i < what->count; i++) {
        const qtensor *weight = what->parts[i].weight;
        cpu_check(self, weight->offset, weight->bytes);
        job.matrices[i] = (cpu_matrix){&weight->layout, qfile_data(self->config.file, weight->offset)};
        job.has_integers |= !encoding_is_float(weight->layout.encoding);
        if (i && what->output == OUTPUT_GATE) continue;
        job.panels += weight->layout.panels;
        job.out_width += weight->layout.rows;
    }
    job.input.column_scales = matrix_column_scales(first, job.matrices[0].data);
    job.shares = MIN_OF(ROUND_UP(job.panels * first->panel_bytes * count / SHARE_BYTES + 1, self->threads), job.panels);
    queue_add(&self->queue, prepare_token, count, &job, sizeof job);
    queue_add(&self->queue, run_panels, job.shares, &job, sizeof job);
}
