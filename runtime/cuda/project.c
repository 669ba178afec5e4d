/* project(): describes a projection to the launchers, and chooses between the fused kernel and cuBLAS. */
#include "runtime/cuda/state.h"
#include "runtime/input_rounding.h"

#include <stdio.h>

/* The fused kernel passes over the weights once for every eight tokens. */
enum { BLAS_TOKENS = 64 };

projection_input cuda_describe_rows(const decoder_shape *shape, norm_vectors norm, const float *rows, uint32_t tokens,
                                    uint32_t columns) {
    uintptr_t addresses = (uintptr_t)rows | (uintptr_t)norm.gain | (uintptr_t)norm.bias;
    return (projection_input){.rows = rows,
                              .gain = norm.gain,
                              .bias = norm.bias,
                              .tokens = tokens,
                              .columns = columns,
                              .norm = shape->norm,
                              .square_weight = 1 / (float)columns,
                              .epsilon = shape->norm_epsilon,
                              .aligned = (addresses | columns * sizeof(float)) % sizeof(float[QUAD_COLUMNS]) == 0};
}

/* Column scales pass as the gain of a norm that divides by 1, so the kernels need no path for them. */
static projection_input describe_input(const cuda_backend *cuda, const projection *what, const float *rows,
                                       uint32_t tokens) {
    device_matrix first = weights_matrix(&cuda->weights, what->parts[0].weight, what->parts[0].slice);
    projection_input in = cuda_describe_rows(cuda->config.shape, what->norm, rows, tokens, first.layout.columns);
    in.rotates = first.layout.encoding.rotated;
    if (!in.gain) {
        in.gain = matrix_column_scales(&first.layout, first.data);
        in.norm = NORM_RMS;
        in.square_weight = 0;
        in.epsilon = 1;
    }
    in.factor_last = in.gain && !in.bias && in.norm == NORM_RMS;
    return in;
}

/* Without cuBLAS the fused kernel serves every batch: as accurately, but more slowly, which the description says. */
static bool takes_blas(cuda_backend *cuda, uint32_t tokens) {
    if (tokens < tuned_or(cuda->device.queue.tuning.blas_tokens, BLAS_TOKENS)) return false;
    if (cuda->blas_tried) return cuda->blas;
    cuda->blas_tried = true;
    qerror why;
    cuda->blas = blas_open(&cuda->device, &why);
    if (!cuda->blas)
        snprintf(cuda->base.description, sizeof cuda->base.description, "%.64s, slow on long prompts: %.64s",
                 cuda->device.name, why.message);
    return cuda->blas;
}

projection_job cuda_describe_projection(const cuda_backend *cuda, const projection_call *call) {
    const decoder_shape *shape = cuda->config.shape;
    const projection *what = &call->what;
    projection_job job = {
        .in = describe_input(cuda, what, call->in, call->count),
        .out = {call->out, .mode = what->output, .function = shape->activation, .cap = shape->logit_cap},
        .count = what->count};
    for (uint32_t i = 0; i < what->count; i++) {
        const qtensor *weight = what->parts[i].weight;
        uint32_t first_output = what->output == OUTPUT_GATE ? 0 : job.out.width;
        job.parts[i] = (projection_part){weights_matrix(&cuda->weights, weight, what->parts[i].slice),
                                         what->parts[i].bias, first_output};
        job.out.width = first_output + weight->layout.rows;
    }
    return job;
}

bool cuda_plan_condition(cuda_backend *cuda, projection_job *job, condition_job *condition) {
    const device_matrix *first = &job->parts[0].weight;
    const projection_input in = job->in;
    *condition = (condition_job){in, matrix_column_order(&first->layout, first->data),
                                 .rounding = input_rounding_for(first->layout.encoding, cuda->is_decoding)};
    if ((!condition->order && condition->rounding == INPUTS_FLOAT) ||
        !cuda_reserve(cuda, &cuda->conditioned, sizeof(float) * in.tokens * in.columns, "a batch"))
        return false;
    condition->out = cuda->conditioned.data;
    job->in = cuda_describe_rows(cuda->config.shape, (norm_vectors){0}, condition->out, in.tokens, in.columns);
    return true;
}

void cuda_project(backend *self, const projection *what, const float *in, float *out, uint32_t count) {
    cuda_backend *cuda = cuda_of(self);
    projection_job job = cuda_describe_projection(cuda, &(projection_call){*what, in, out, count});
    condition_job condition;
    bool conditions = cuda_plan_condition(cuda, &job, &condition);
    if (cuda->failed) return;
    if (takes_blas(cuda, count)) {
        replay_note_host(&cuda->shelf); /* cuBLAS allocates as it likes */
        cuda_record(cuda, blas_project(cuda->blas, &job, conditions ? &condition : NULL, &cuda->error));
    } else if (cuda_reserve(cuda, &cuda->narrowed, fused_scratch_bytes(&job), "a batch") &&
               (!conditions || cuda_check(cuda, launch_condition(&cuda->device.queue, &condition), "projecting"))) {
        job.scratch = cuda->narrowed.data;
        cuda_check(cuda, launch_fused_projection(&cuda->device.queue, &job), "projecting");
    }
}
