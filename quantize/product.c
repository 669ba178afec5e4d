#include "quantize/product.h"

#include <stdlib.h>
#include <string.h>

enum {
    TASK_ROWS = 240, /* a multiple of each instruction set's tile */
    TASK_PANELS = 8,
    TASK_COLUMNS = TASK_PANELS * PANEL_ROWS,
    STEP_DEPTH = 256, /* so that a panel stays in the first cache */
    SQUARE = 16,
    MIN_SHARED_FLOATS = 1 << 16,
};

void transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride) {
#pragma omp parallel for collapse(2) if (rows * columns > MIN_SHARED_FLOATS)
    for (size_t first_column = 0; first_column < columns; first_column += SQUARE)
        for (size_t first_row = 0; first_row < rows; first_row += SQUARE)
            for (size_t column = first_column; column < MIN_OF(first_column + SQUARE, columns); column++)
                for (size_t row = first_row; row < MIN_OF(first_row + SQUARE, rows); row++)
                    to[column * to_stride + row] = from[row * from_stride + column];
}

/* Returns the copy that `matrix` then points at, or NULL. */
static float *undo_transposition(operand *matrix, size_t rows, size_t columns) {
    if (!matrix->transposed) return NULL;
    size_t stride = padded_stride(columns), stored_rows = columns, stored_columns = rows;
    float *copy = must_resize(NULL, rows * stride, sizeof *copy);
    transpose(matrix->values, matrix->stride, stored_rows, stored_columns, copy, stride);
    *matrix = (operand){copy, .stride = stride};
    return copy;
}

typedef float task_panels[TASK_PANELS][STEP_DEPTH + 1][PANEL_ROWS]; /* padded, as in padded_stride() */

static void gather_panels(const float *from, size_t stride, size_t depth, size_t columns, task_panels panels) {
    enum { ROWS_AHEAD = 8 };
    size_t whole = columns / PANEL_ROWS, rest = columns % PANEL_ROWS;
    for (size_t k = 0; k < depth; k++, from += stride) {
        for (size_t p = 0; p < whole; p++) {
            __builtin_prefetch(from + ROWS_AHEAD * stride + p * PANEL_ROWS);
            memcpy(panels[p][k], from + p * PANEL_ROWS, sizeof panels[p][k]);
        }
        if (rest)
            memcpy(memset(panels[whole][k], 0, sizeof panels[0][k]), from + whole * PANEL_ROWS, rest * sizeof *from);
    }
}

static void run_task(const host_math *math, const product *job, size_t first_row, size_t first_column) {
    alignas(LINE_BYTES) task_panels panels;
    alignas(LINE_BYTES) float sums[TASK_PANELS][TASK_ROWS + 1][PANEL_ROWS];
    size_t rows = MIN_OF(TASK_ROWS, job->rows - first_row), columns = MIN_OF(TASK_COLUMNS, job->columns - first_column);
    for (size_t p = 0; p < TASK_PANELS; p++)
        memset(sums[p], 0, rows * sizeof sums[p][0]);
    for (size_t k = 0; k < job->depth; k += STEP_DEPTH) {
        size_t depth = MIN_OF(STEP_DEPTH, job->depth - k);
        gather_panels(job->right.values + k * job->right.stride + first_column, job->right.stride, depth, columns,
                      panels);
        for (size_t p = 0; p < DIV_UP(columns, PANEL_ROWS); p++)
            math->add_panel_products(panels[p][0], depth, job->left.values + first_row * job->left.stride + k,
                                     job->left.stride, rows, sums[p][0]);
    }
    float sign = job->subtracts ? -1 : 1, *out = job->out + first_row * job->out_stride + first_column;
    for (size_t row = 0; row < rows; row++, out += job->out_stride)
        for (size_t first = 0; first < columns; first += PANEL_ROWS)
            for (size_t i = 0; i < MIN_OF(PANEL_ROWS, columns - first); i++)
                out[first + i] += sign * sums[first / PANEL_ROWS][row][i];
}

void add_product(const host_math *math, product job) {
    if (!job.rows || !job.depth || !job.columns) return;
    float *left = undo_transposition(&job.left, job.rows, job.depth);
    float *right = undo_transposition(&job.right, job.depth, job.columns);
#pragma omp parallel for collapse(2) schedule(dynamic) if (job.rows > TASK_ROWS || job.columns > TASK_COLUMNS)
    for (size_t row = 0; row < job.rows; row += TASK_ROWS)
        for (size_t column = 0; column < job.columns; column += TASK_COLUMNS)
            if (!job.lower_only || column < row + TASK_ROWS) run_task(math, &job, row, column);
    free(left);
    free(right);
}
