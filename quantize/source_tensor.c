#include "quantize/source_tensor.h"

bool source_read(const source_tensor *tensor, uint64_t first_byte, void *out, size_t bytes, qerror *err) {
    return input_read(tensor->file, tensor->offset + first_byte, out, bytes, err);
}
