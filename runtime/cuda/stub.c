/* Stands where the CUDA back end would be in a build without nvcc. */
#include "runtime/backend.h"

bool cuda_is_available(qerror *why) {
    return fail(why, "this build has no CUDA back end: nvcc was not found when it was made");
}

bool cuda_free_bytes(uint64_t *bytes, qerror *err) {
    *bytes = 0;
    return cuda_is_available(err);
}

backend *cuda_backend_open(const backend_config *, qerror *err) {
    cuda_is_available(err);
    return NULL;
}
