/* The products that the back end asks of cuBLAS: a transposed matrix times another of its type. */
#include "format/minifloat.h"
#include "tests/cuda/standin/internal.h"

#include <cublasLt.h>
#include <vector>

struct cublasContext {
    cudaStream_t stream;
};

struct standin_product {
    cublasOperation_t a_operation;
};

/* Column-major, as everything in cuBLAS is. */
struct standin_layout {
    cudaDataType type;
    int rows, columns, stride;
};

namespace {

struct operand : standin_layout {
    const void *data;

    bool open(standin::device_access &access) const {
        constexpr size_t ALIGNMENT = 16; /* cuBLAS would take less, but then its fast kernels would not run */
        size_t element_bytes = type == CUDA_R_16F ? 2 : type == CUDA_R_32F || type == CUDA_R_32I ? 4 : 1;
        size_t column_bytes = (size_t)stride * element_bytes;
        return rows > 0 && columns > 0 && stride >= rows && ((uintptr_t)data | column_bytes) % ALIGNMENT == 0 &&
               access.open(data, (size_t)(columns - 1) * column_bytes + (size_t)rows * element_bytes);
    }

    float element(size_t index) const {
        if (type == CUDA_R_16F) return float_of_f16(static_cast<const uint16_t *>(data)[index]);
        if (type == CUDA_R_8I) return static_cast<const int8_t *>(data)[index];
        float level = minifloat_level(8, static_cast<const uint8_t *>(data)[index]);
        return fabsf(level) > MINIFLOAT_LARGEST(8) ? NAN : level;
    }

    void widen_column(int column, float *to) const {
        for (size_t row = 0; row < (size_t)rows; row++)
            to[row] = element((size_t)column * (size_t)stride + row);
    }
};

template <typename Number> Number dot(const float *a, const float *b, size_t count) {
    Number sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++)
        sum += (Number)(a[i] * b[i]);
    return sum;
}

template <typename Number>
void multiply(const void *alpha, const operand &a, const operand &b, const void *beta, void *c, size_t c_stride) {
    size_t depth = (size_t)a.rows;
    Number factor = *static_cast<const Number *>(alpha), keep = *static_cast<const Number *>(beta);
    std::vector<float> a_column(depth), b_columns(depth * (size_t)b.columns);
    for (int n = 0; n < b.columns; n++)
        b.widen_column(n, &b_columns[(size_t)n * depth]);
    for (int m = 0; m < a.columns; m++) {
        a.widen_column(m, a_column.data());
        for (size_t n = 0; n < (size_t)b.columns; n++) {
            Number &result = static_cast<Number *>(c)[n * c_stride + (size_t)m];
            result =
                factor * dot<Number>(a_column.data(), &b_columns[n * depth], depth) + (keep == 0 ? 0 : keep * result);
        }
    }
}

/* Kernels for bytes want whole multiples of 16 both in depth and in the result's rows. */
cublasStatus_t run_product(cudaStream_t stream, const void *alpha, const operand &a, const operand &b, const void *beta,
                           void *c, standin_layout c_layout) {
    if (!standin::device_works()) return CUBLAS_STATUS_EXECUTION_FAILED;
    if (a.type != b.type || c_layout.type != (a.type == CUDA_R_8I ? CUDA_R_32I : CUDA_R_32F) ||
        (a.type != CUDA_R_16F && (a.rows % 16 || a.columns % 16)))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (!standin::drain(stream)) standin::fault("cuBLAS would run outside the order of any stream");

    standin::device_access access;
    if (a.rows != b.rows || c_layout.rows != a.columns || c_layout.columns != b.columns || !a.open(access) ||
        !b.open(access) || !operand{c_layout, c}.open(access) || standin::is_device_range(alpha, 1) ||
        standin::is_device_range(beta, 1))
        return CUBLAS_STATUS_INVALID_VALUE;
    (a.type == CUDA_R_8I ? multiply<int32_t> : multiply<float>)(alpha, a, b, beta, c, (size_t)c_layout.stride);
    standin_seen.products++;
    standin_seen.byte_products += a.type != CUDA_R_16F;
    return CUBLAS_STATUS_SUCCESS;
}

template <typename Object> cublasStatus_t create(Object **created, Object value) {
    *created = new Object(value);
    standin_seen.resources++;
    return CUBLAS_STATUS_SUCCESS;
}

template <typename Object> cublasStatus_t destroy(Object *object) {
    delete object;
    standin_seen.resources--;
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    return standin::device_works() ? create(handle, {}) : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    return destroy(handle);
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
                            cudaDataType c_type, int c_stride, cublasComputeType_t compute, cublasGemmAlgo_t) {
    if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || a_type == CUDA_R_8F_E4M3 ||
        (compute == CUBLAS_COMPUTE_32I) != (a_type == CUDA_R_8I))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    return run_product(handle->stream, alpha, {{a_type, k, m, a_stride}, a}, {{b_type, k, n, b_stride}, b}, beta, c,
                       {c_type, m, n, c_stride});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *product, cublasComputeType_t, cudaDataType) {
    return create(product, {CUBLAS_OP_N});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t,
                                              const void *value, size_t bytes) {
    if (bytes != sizeof product->a_operation) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&product->a_operation, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
    return destroy(product);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
    return create(layout, {type, (int)rows, (int)columns, (int)stride});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return destroy(layout);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t, void *d,
                              cublasLtMatrixLayout_t d_layout, const void *, void *, size_t, cudaStream_t stream) {
    if (product->a_operation != CUBLAS_OP_T || c != d) return CUBLAS_STATUS_NOT_SUPPORTED;
    return run_product(stream, alpha, {*a_layout, a}, {*b_layout, b}, beta, d, *d_layout);
}

static void *find_function(const char *name) {
#define EXPORT(function) \
    if (strcmp(name, #function) == 0) return reinterpret_cast<void *>(function)
    EXPORT(cublasCreate_v2);
    EXPORT(cublasDestroy_v2);
    EXPORT(cublasSetStream_v2);
    EXPORT(cublasGetStatusString);
    EXPORT(cublasGemmEx);
    EXPORT(cublasLtMatmulDescCreate);
    EXPORT(cublasLtMatmulDescSetAttribute);
    EXPORT(cublasLtMatmulDescDestroy);
    EXPORT(cublasLtMatrixLayoutCreate);
    EXPORT(cublasLtMatrixLayoutDestroy);
    EXPORT(cublasLtMatmul);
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
