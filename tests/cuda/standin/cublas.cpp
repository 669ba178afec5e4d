/* The one product that the back end asks of cuBLAS: transposed f16 times f16, summed and stored in floats. */
#include "tests/cuda/standin/internal.h"

#include <cublas_v2.h>
#include <vector>

struct cublasContext {
    cudaStream_t stream;
};

namespace {

/* Column-major, as everything in cuBLAS is. */
struct operand {
    const void *data;
    int rows, columns, stride;
    size_t element_bytes;

    bool open(standin::device_access &access) const {
        constexpr size_t ALIGNMENT = 16; /* cuBLAS would take less, but then its fast kernels would not run */
        size_t column_bytes = (size_t)stride * element_bytes;
        return rows > 0 && columns > 0 && stride >= rows && ((uintptr_t)data | column_bytes) % ALIGNMENT == 0 &&
               access.open(data, (size_t)(columns - 1) * column_bytes + (size_t)rows * element_bytes);
    }

    void widen_column(int column, float *to) const {
        const uint16_t *from = static_cast<const uint16_t *>(data) + (size_t)column * (size_t)stride;
        for (int row = 0; row < rows; row++)
            to[row] = float_of_f16(from[row]);
    }
};

float dot(const float *a, const float *b, size_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

void multiply(float alpha, const operand &a, const operand &b, float beta, float *c, size_t c_stride) {
    size_t depth = (size_t)a.rows;
    std::vector<float> a_column(depth), b_columns(depth * (size_t)b.columns);
    for (int n = 0; n < b.columns; n++)
        b.widen_column(n, &b_columns[(size_t)n * depth]);
    for (int m = 0; m < a.columns; m++) {
        a.widen_column(m, a_column.data());
        for (size_t n = 0; n < (size_t)b.columns; n++) {
            float &result = c[n * c_stride + (size_t)m];
            result = alpha * dot(a_column.data(), &b_columns[n * depth], depth) + (beta == 0 ? 0 : beta * result);
        }
    }
}

} // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    if (!standin::device_works()) return CUBLAS_STATUS_EXECUTION_FAILED;
    *handle = new cublasContext{};
    standin_seen.resources++;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    delete handle;
    standin_seen.resources--;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    static const char *const texts[] = {"success", "invalid value", "not supported", "the device has crashed"};
    return texts[status];
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
                            int n, int k, const void *alpha, const void *a, cudaDataType a_type, int a_stride,
                            const void *b, cudaDataType b_type, int b_stride, const void *beta, void *c,
                            cudaDataType c_type, int c_stride, cublasComputeType_t, cublasGemmAlgo_t) {
    if (!standin::device_works()) return CUBLAS_STATUS_EXECUTION_FAILED;
    if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || a_type != CUDA_R_16F || b_type != CUDA_R_16F ||
        c_type != CUDA_R_32F)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (!standin::drain(handle->stream)) standin::fault("cuBLAS would run outside the order of any stream");

    standin::device_access access;
    operand left = {a, k, m, a_stride, sizeof(uint16_t)}, right = {b, k, n, b_stride, sizeof(uint16_t)};
    operand result = {c, m, n, c_stride, sizeof(float)};
    if (!left.open(access) || !right.open(access) || !result.open(access) || standin::is_device_range(alpha, 1) ||
        standin::is_device_range(beta, 1))
        return CUBLAS_STATUS_INVALID_VALUE;
    multiply(*static_cast<const float *>(alpha), left, right, *static_cast<const float *>(beta),
             static_cast<float *>(c), (size_t)c_stride);
    standin_seen.products++;
    return CUBLAS_STATUS_SUCCESS;
}

static void *find_function(const char *name) {
#define EXPORT(function) \
    if (strcmp(name, #function) == 0) return reinterpret_cast<void *>(function)
    EXPORT(cublasCreate_v2);
    EXPORT(cublasDestroy_v2);
    EXPORT(cublasSetStream_v2);
    EXPORT(cublasGetStatusString);
    EXPORT(cublasGemmEx);
    return nullptr;
}

bool standin_library_load(const char *file_name, const library_function *functions, size_t count, qerror *err) {
    if (!standin_settings.has_cublas || strcmp(file_name, "libcublas.so.13") != 0)
        return fail(err, "%s could not be loaded", file_name);
    for (size_t i = 0; i < count; i++) {
        void *function = find_function(functions[i].name);
        if (!function) return fail(err, "%s lacks %s", file_name, functions[i].name);
        memcpy(functions[i].pointer, &function, sizeof function);
    }
    return true;
}
