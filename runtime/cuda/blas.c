#include "runtime/cuda/blas.h"

#include "common/library.h"

#include <cublasLt.h>
#include <cublas_v2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Bounds the unpacked rows, and their products. A 7B model's widest matrix fits whole. */
enum { CHUNK_BYTES = 128 << 20 };

enum { MAX_INT8_COLUMNS = 1 << 17 }; /* whose products still add up in 32 bits */

struct blas_route {
    gpu *device;
    cublasHandle_t handle;
    typeof(cublasCreate_v2) *create;
    typeof(cublasDestroy_v2) *destroy;
    typeof(cublasSetStream_v2) *set_stream;
    typeof(cublasGemmEx) *gemm;
    typeof(cublasGetStatusString) *status_text;
    typeof(cublasLtMatmulDescCreate) *create_product;
    typeof(cublasLtMatmulDescSetAttribute) *set_product;
    typeof(cublasLtMatmulDescDestroy) *destroy_product;
    typeof(cublasLtMatrixLayoutCreate) *create_layout;
    typeof(cublasLtMatrixLayoutDestroy) *destroy_layout;
    typeof(cublasLtMatmul) *matmul;
    gpu_buffer inputs, weights, products;
};

static bool blas_ok(const blas_route *route, cublasStatus_t status, qerror *err) {
    return status == CUBLAS_STATUS_SUCCESS || fail(err, "cuBLAS failed: %s", route->status_text(status));
}

/* The functions of cuBLASLt are found through cuBLAS, which is linked to it. */
static bool load_library(blas_route *route, qerror *err) {
    char name[32];
    snprintf(name, sizeof name, "libcublas.so.%d", CUBLAS_VER_MAJOR);
    const library_function functions[] = {{"cublasCreate_v2", &route->create},
                                          {"cublasDestroy_v2", &route->destroy},
                                          {"cublasSetStream_v2", &route->set_stream},
                                          {"cublasGemmEx", &route->gemm},
                                          {"cublasGetStatusString", &route->status_text},
                                          {"cublasLtMatmulDescCreate", &route->create_product},
                                          {"cublasLtMatmulDescSetAttribute", &route->set_product},
                                          {"cublasLtMatmulDescDestroy", &route->destroy_product},
                                          {"cublasLtMatrixLayoutCreate", &route->create_layout},
                                          {"cublasLtMatrixLayoutDestroy", &route->destroy_layout},
                                          {"cublasLtMatmul", &route->matmul}};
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

/* Bytes serve where both sides are bytes but for one factor a row. */
static dense_type type_for(const cuda_queue *queue, const projection_job *job, input_kind rounding) {
    code_kind wanted = rounding == INPUTS_INT8 ? CODES_UNIFORM : CODES_MINIFLOAT;
    for (uint32_t i = 0; i < job->count; i++) {
        const matrix_layout *layout = &job->parts[i].weight.layout;
        encoding stored = layout->encoding;
        if (stored.codes != wanted || layout->groups > 1 || (wanted == CODES_MINIFLOAT && stored.bits != 8) ||
            (stored.scales != SCALES_BF16 && stored.scales != SCALES_F32))
            return DENSE_F16;
    }
    if (rounding == INPUTS_INT8 && job->in.columns <= MAX_INT8_COLUMNS) return DENSE_INT8;
    return rounding == INPUTS_FLOAT8 && queue->has_float8 ? DENSE_FLOAT8 : DENSE_F16;
}

/* Finds room for an operand whose type, rows and stride are set, and for whole panels of it. */
static bool place_operand(blas_route *route, gpu_buffer *memory, dense_operand *operand, bool split, qerror *err) {
    size_t rows = ROUND_UP(operand->rows, PANEL_ROWS);
    size_t term_bytes = rows * operand->stride * (operand->type == DENSE_F16 ? sizeof(uint16_t) : 1);
    size_t all_terms = split ? 2 * term_bytes : term_bytes;
    if (!gpu_reserve(route->device, memory, all_terms + rows * sizeof(float), "a long prompt", err)) return false;
    uint8_t *bytes = memory->data;
    operand->terms[0] = bytes;
    operand->terms[1] = split ? bytes + term_bytes : NULL;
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

/* Products of bytes take the weights in whole panels. */
static bool multiply_int8(blas_route *route, const deliver_job *job, qerror *err) {
    const int32_t one = 1, zero = 0;
    int depth = (int)job->weights.stride, rows = (int)job->stride;
    cublasStatus_t status =
        route->gemm(route->handle, CUBLAS_OP_T, CUBLAS_OP_N, rows, (int)job->inputs.rows, depth, &one,
                    job->weights.terms[0], CUDA_R_8I, depth, job->inputs.terms[0], CUDA_R_8I, depth, &zero,
                    route->products.data, CUDA_R_32I, rows, CUBLAS_COMPUTE_32I, CUBLAS_GEMM_DEFAULT);
    return blas_ok(route, status, err);
}

/* Only cuBLASLt has this type. A handle of cuBLAS is one of it too. */
static bool multiply_float8(blas_route *route, const deliver_job *job, qerror *err) {
    const float one = 1, zero = 0;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    uint32_t depth = job->weights.stride, rows = job->stride, tokens = job->inputs.rows;
    cublasLtMatmulDesc_t product = NULL;
    cublasLtMatrixLayout_t layouts[3] = {0};
    bool ok =
        blas_ok(route, route->create_product(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F), err) &&
        blas_ok(route, route->set_product(product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed), err) &&
        blas_ok(route, route->create_layout(&layouts[0], CUDA_R_8F_E4M3, depth, rows, depth), err) &&
        blas_ok(route, route->create_layout(&layouts[1], CUDA_R_8F_E4M3, depth, tokens, depth), err) &&
        blas_ok(route, route->create_layout(&layouts[2], CUDA_R_32F, rows, tokens, rows), err) &&
        blas_ok(route,
                route->matmul((cublasLtHandle_t)route->handle, product, &one, job->weights.terms[0], layouts[0],
                              job->inputs.terms[0], layouts[1], &zero, route->products.data, layouts[2],
                              route->products.data, layouts[2], NULL, NULL, 0, route->device->queue.stream),
                err);
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (layouts[i]) route->destroy_layout(layouts[i]);
    if (product) route->destroy_product(product);
    return ok;
}

static bool multiply(blas_route *route, const deliver_job *job, qerror *err) {
    switch (job->weights.type) {
    case DENSE_INT8: return multiply_int8(route, job, err);
    case DENSE_FLOAT8: return multiply_float8(route, job, err);
    default:
        return multiply_terms(route, job, 0, 0, err) && multiply_terms(route, job, 0, 1, err) &&
               multiply_terms(route, job, 1, 0, err);
    }
}

/* `out` starts at the part's first output. */
static bool project_rows(blas_route *route, const projection_part *part, uint32_t first_row, uint32_t rows,
                         dense_operand inputs, projection_output out, qerror *err) {
    const cuda_queue *queue = &route->device->queue;
    unpack_job unpack = {
        .weight = part->weight, .first_row = first_row, .to = {inputs.type, .rows = rows, .stride = inputs.stride}};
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
    return cuda_ok(launch_unpack(queue, &unpack), "unpacking weights", err) && multiply(route, &deliver, err) &&
           cuda_ok(launch_deliver(queue, &deliver), "projecting", err);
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

static bool make_inputs(blas_route *route, const projection_job *job, const condition_job *condition,
                        dense_operand *inputs, qerror *err) {
    const cuda_queue *queue = &route->device->queue;
    bool split = false;
    for (uint32_t i = 0; i < job->count; i++)
        split |= needs_split_inputs(&job->parts[i]);
    *inputs = (dense_operand){type_for(queue, job, condition ? condition->rounding : INPUTS_FLOAT),
                              .rows = job->in.tokens, .stride = ROUND_UP(job->in.columns, BLOCK_COLUMNS)};
    if (!place_operand(route, &route->inputs, inputs, split, err)) return false;
    if (condition) {
        condition_job first = *condition;
        if (inputs->type != DENSE_F16) first.bytes = *inputs;
        if (!cuda_ok(launch_condition(queue, &first), "projecting", err)) return false;
    }
    return inputs->type != DENSE_F16 ||
           cuda_ok(launch_narrow(queue, &(narrow_job){job->in, *inputs}), "projecting", err);
}

bool blas_project(blas_route *route, const projection_job *job, const condition_job *condition, qerror *err) {
    dense_operand inputs;
    if (!make_inputs(route, job, condition, &inputs, err)) return false;
    for (uint32_t i = 0; i < job->count; i++) {
        projection_output out = job->out;
        if (out.mode == OUTPUT_GATE && i == 0) out.mode = OUTPUT_STORE;
        if (!project_part(route, &job->parts[i], inputs, out, err)) return false;
    }
    return true;
}
