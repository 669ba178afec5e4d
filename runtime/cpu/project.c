#include "runtime/cpu/cpu.h"

#include <omp.h>
#include <string.h>

/* Threads take runs of panels as they become free. A run must be long enough to pay for restarting the prefetch. */
enum { RUN_BYTES = 256 << 10 };

typedef struct {
    const cpu_backend *self;
    const projection *what;
    cpu_matrix matrices[MAX_LINEAR_PARTS];
    uint32_t panels; /* of all parts; for a gate, of one */
    float *out;
    size_t out_width;
} projection_job;

static byte_levels levels_of(cpu_backend *self, const matrix_layout *layout, const uint8_t *data) {
    if (layout->encoding.codes == CODES_UNIFORM)
        return (byte_levels){.base = (float)-(1 << (layout->encoding.bits - 1)), .step = 1};
    if (layout->encoding.codes == CODES_TABLE &&
        (self->table_levels.step == 0 || memcmp((const uint8_t *)self->table, data, sizeof self->table) != 0)) {
        memcpy(self->table, data, sizeof self->table);
        self->table_levels = levels_of_table(self->table);
    }
    return self->table_levels;
}

static uint32_t rows_in_panel(const matrix_layout *layout, uint32_t panel) {
    return MIN_OF(PANEL_ROWS, layout->rows - panel * PANEL_ROWS);
}

static void multiply_panel(const projection_job *job, uint32_t part, uint32_t panel, float *results) {
    const cpu_backend *self = job->self;
    const float *bias = job->what->parts[part].bias;
    self->kernels->multiply(&job->matrices[part], panel, &self->input, results);
    if (!bias) return;
    size_t rows = rows_in_panel(job->matrices[part].layout, panel);
    for (size_t t = 0; t < self->input.tokens; t++) {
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
    output_mode mode = job->what->output;
    size_t values = (size_t)self->input.tokens * PANEL_ROWS;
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
    for (size_t t = 0; t < self->input.tokens; t++, out += job->out_width, results += PANEL_ROWS) {
        if (mode == OUTPUT_ADD)
            write_rows(true, results, rows, out);
        else
            write_rows(false, results, rows, out);
    }
}

static void run_panels(const projection_job *job) {
    const cpu_backend *self = job->self;
    size_t work = job->panels * job->matrices[0].layout->panel_bytes * self->input.tokens;
    size_t runs = MIN_OF(ROUND_UP(work / RUN_BYTES + 1, self->threads), job->panels);
#pragma omp parallel num_threads(self->threads)
    {
        float *results = self->panel_outputs + (size_t)omp_get_thread_num() * 2 * self->base.max_batch * PANEL_ROWS;
#pragma omp for schedule(dynamic) nowait
        for (size_t run = 0; run < runs; run++)
            for (size_t panel = run * job->panels / runs; panel < (run + 1) * job->panels / runs; panel++)
                run_panel(job, (uint32_t)panel, results);
    }
}

void cpu_project(backend *base, const projection *what, const float *in, float *out, uint32_t count) {
    cpu_backend *self = (cpu_backend *)base;
    projection_job job = {.self = self, .what = what};
    job.out = out;
    bool has_integers = false;
    for (uint32_t i = 0; i < what->count; i++) {
        const qtensor *weight = what->parts[i].weight;
        if (!cpu_check(self, weight->offset, weight->bytes)) return;
        const uint8_t *data = qfile_data(self->config.file, weight->offset);
        job.matrices[i] = (cpu_matrix){&weight->layout, data, levels_of(self, &weight->layout, data)};
        has_integers |= !encoding_is_float(weight->layout.encoding);
        if (i && what->output == OUTPUT_GATE) continue;
        job.panels += weight->layout.panels;
        job.out_width += weight->layout.rows;
    }
    uint32_t columns = what->parts[0].weight->layout.columns;
    self->input.tokens = count;
    self->input.stride = input_stride(columns);
    if (count == 1)
        self->kernels->prepare(self->config.shape, what, in, columns, has_integers, &self->input, 0);
    else {
#pragma omp parallel for num_threads(self->threads)
        for (uint32_t t = 0; t < count; t++)
            self->kernels->prepare(self->config.shape, what, in + (size_t)t * columns, columns, has_integers,
                                   &self->input, t);
    }
    run_panels(&job);
}
