#include "quantize/source_tensor.h"

#include "quantize/import/coded_matrix.h"

/* The pieces take turns, each with a run of its own bytes. */
static bool read_joined(const source_tensor *tensor, uint64_t first_byte, char *out, size_t bytes, qerror *err) {
    const tensor_shape *piece_shape = &tensor->pieces[0].shape;
    uint64_t run_bytes = tensor->type->bytes;
    for (uint32_t axis = tensor->joined_axis; axis < piece_shape->rank; axis++)
        run_bytes *= piece_shape->sides[axis];
    for (size_t done = 0, size; done < bytes; done += size) {
        uint64_t run = (first_byte + done) / run_bytes, skipped = (first_byte + done) % run_bytes;
        size = MIN_OF(bytes - done, run_bytes - skipped);
        if (!source_read(&tensor->pieces[run % tensor->piece_count], run / tensor->piece_count * run_bytes + skipped,
                         out + done, size, err))
            return false;
    }
    return true;
}

bool source_read(const source_tensor *tensor, uint64_t first_byte, void *out, size_t bytes, qerror *err) {
    if (tensor->coded) return coded_read(tensor->coded, first_byte, out, bytes, err);
    if (tensor->pieces) return read_joined(tensor, first_byte, out, bytes, err);
    if (tensor->view) return view_read(tensor->view, first_byte, out, bytes, err);
    return input_read(tensor->file, tensor->offset + first_byte, out, bytes, err);
}
