#include "runtime/cuda/blas.h"

#include "common/library.h"

#include <cublas_v2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Bounds the unpacked rows, and their products. A 7B model's widest matrix fits whole. */
enum { CHUNK_BYTES = 128 << 20 };

struct blas_route {
    gpu *device;
    cublasHandle_t handle;
    typeof(cublasCreate_v2) *create;
    typeof(cublasDestroy_v2) *destroy;
    typeof(cublasSetStream_v2) *set_stream;
    typeof(cublasGemmEx) *gemm;
    typeof(cublasGetStatusString) *status_text;
    gpu_buffer inputs, weights, products;
};

static bool blas_ok(const blas_route *route, cublasStatus_t status, qerror *err) {
    return status == CUBLAS_STATUS_SUCCESS || fail(err, "cuBLAS failed: %s", route->status_text(status));
}

static bool load_library(blas_route *route, qerror *err) {
    char name[32];
    snprintf(name, sizeof name, "libcublas.so.%d", CUBLAS_VER_MAJOR);
    const library_function functions[] = {{"cublasCreate_v2", &route->create},
                                          {"cublasDestroy_v2", &route->destroy},
                                          {"cublasSetStream_v2", &route->set_stream},
                                          {"cublasGemmEx", &route->gemm},
                                          {"cublasGetStatusString", &route->status_text}};
    return library_load(name, functions, COUNT_OF(functions), err);
}

blas_route *blas_open(gpu *device, qerror *err) {
    blas_route *route = must_alloc(1, sizeof *route);
    route->device = device;
    if (load_library(route, err) && blas_ok(route, route->create(&route->handle), err) &&
        blas_ok(route, route->set_stream(route->handle, device->queue.stream), err))
        return route;
    blas_close(route);
    return NULL;
}

void blas_close(blas_route *route) {
    if (!route) return;
    gpu_release(route->device, &route->inputs);
    gpu_release(route->device, &route->weights);
    gpu_release(route->device, &route->products);
    if (route->handle) route->destroy(route->handle);
    free(route);
}

/* Beside quantized weights, f16's eleven bits are plenty. Float weights are held to a bound twenty times tighter, so
 * their inputs get a second term, and so do the weights themselves if f16 cannot hold them. */
static bool needs_split_inputs(const projection_part *part) {
    return encoding_is_float(part->weight.layout.encoding);
}

static bool needs_split_weights(const projection_part *part) {
    return part->weight.layout.encoding.codes == CODES_F32;
}

/* Finds room for an operand whose rows and stride are set. */
static bool place_operand(blas_route *route, gpu_buffer *memory, dense_operand *operand, bool split, qerror *err) {
    size_t term_bytes = (size_t)operand->rows * operand->stride * sizeof(uint16_t);
    size_t all_terms = split ? 2 * term_bytes : term_bytes;
    if (!gpu_reserve(route->device, memory, all_terms + operand->rows * sizeof(float), "a long prompt", err))
        return false;
    uint8_t *bytes = memory->data;
    operand->terms[0] = (uint16_t *)bytes;
    operand->terms[1] = split ? (uint16_t *)(bytes + term_bytes) : NULL;
    operand->factors = (float *)(bytes + all_terms);
    return true;
}

/* To cuBLAS, which counts by columns, rows of inputs times transposed weights is transposed weights times inputs. */
static bool multiply_terms(blas_route *route, const deliver_job *job, int weight_term, int input_term, qerror *err) {
    const dense_operand *weights = &job->weights, *inputs = &job->inputs;
    if (!weights->terms[weight_term] || !inputs->terms[input_term]) return true;
    const float one = 1, keep = weight_term || input_term ? 1 : 0;
    int depth = (int)weights->stride;
    cublasStatus_t status =
        route->gemm(route->handle, CUBLAS_OP_T, CUBLAS_OP_N, (int)weights->rows, (int)inputs->rows, depth, &one,
                    weights->terms[weight_term], CUDA_R_16F, depth, inputs->terms[input_term], CUDA_R_16F, depth, &keep,
                    route->products.data, CUDA_R_32F, (int)job->stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    return blas_ok(route, status, err);
}

/* `out` starts at the part's first output. */
static bool project_rows(blas_route *route, const projection_part *part, uint32_t first_row, uint32_t rows,
                         dense_operand inputs, projection_output out, qerror *err) {
    const cuda_queue *queue = &route->device->queue;
    unpack_job unpack = {.weight = part->weight, .first_row = first_row, .to = {.rows = rows, .stride = inputs.stride}};
    uint32_t stride = ROUND_UP(rows, PANEL_ROWS); /* cuBLAS's fastest kernels want aligned rows of results */
    if (!place_operand(route, &route->weights, &unpack.to, needs_split_weights(part), err) ||
        !gpu_reserve(route->device, &route->products, sizeof(float) * inputs.rows * stride, "a long prompt", err))
        return false;

    out.rows += first_row;
    deliver_job deliver = {.products = route->products.data,
                           .stride = stride,
                           .weights = unpack.to,
                           .inputs = inputs,
                           .bias = part->bias ? part->bias + first_row : NULL,
                           .out = out};
    return cuda_ok(launch_unpack(queue, &unpack), "unpacking weights", err) &&
           multiply_terms(route, &deliver, 0, 0, err) && multiply_terms(route, &deliver, 0, 1, err) &&
           multiply_terms(route, &deliver, 1, 0, err) && cuda_ok(launch_deliver(queue, &deliver), "projecting", err);
}

static bool project_part(blas_route *route, const projection_part *part, dense_operand inputs, projection_output out,
                         qerror *err) {
    size_t weight_bytes = inputs.stride * sizeof(uint16_t) * (needs_split_weights(part) ? 2 : 1);
    uint32_t fitting = (uint32_t)(CHUNK_BYTES / MAX_OF(weight_bytes, inputs.rows * sizeof(float)));
    uint32_t chunk = ROUND_UP(tuned_or(route->device->queue.tuning.blas_rows, fitting), PANEL_ROWS);
    if (!needs_split_inputs(part)) inputs.terms[1] = NULL;
    out.rows += part->first_output;
    for (uint32_t first = 0, rows = part->weight.layout.rows; first < rows; first += chunk)
        if (!project_rows(route, part, first, MIN_OF(chunk, rows - first), inputs, out, err)) return false;
    return true;
}

bool blas_project(blas_route *route, const projection_job *job, qerror *err) {
    bool split = false;
    for (uint32_t i = 0; i < job->count; i++)
        split |= needs_split_inputs(&job->parts[i]);
    narrow_job narrow = {job->in, {.rows = job->in.tokens, .stride = ROUND_UP(job->in.columns, BLOCK_COLUMNS)}};
    if (!place_operand(route, &route->inputs, &narrow.to, split, err) ||
        !cuda_ok(launch_narrow(&route->device->queue, &narrow), "projecting", err))
        return false;

    for (uint32_t i = 0; i < job->count; i++) {
        projection_output out = job->out;
        if (out.mode == OUTPUT_GATE && i == 0) out.mode = OUTPUT_STORE;
        if (!project_part(route, &job->parts[i], narrow.to, out, err)) return false;
    }
    return true;
}
