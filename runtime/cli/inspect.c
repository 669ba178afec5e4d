/* --tokenize and --logits: the model's input and output, for other programs to check. */
#include "common/file.h"
#include "common/output.h"
#include "runtime/cli/qrun.h"
#include "runtime/generate.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define NPY_MAGIC "\x93NUMPY"

enum { NPY_HEADER_BYTES = 128, NPY_PREAMBLE_BYTES = 10, ROWS_AT_ONCE = 512 };

void append_token_array(buffer *out, const token_list *tokens) {
    buffer_append_text(out, "[");
    for (size_t i = 0; i < tokens->count; i++)
        buffer_printf(out, "%s%" PRId32, i ? ", " : "", tokens->ids[i]);
    buffer_append_text(out, "]");
}

bool run_tokenize(qrun *run, qerror *err) {
    token_list tokens = {0};
    buffer array = {0};
    bool ok = read_prompt_tokens(run, &tokens, err);
    append_token_array(&array, &tokens);
    if (ok) puts(array.data);
    buffer_free(&array);
    token_list_free(&tokens);
    return ok;
}

static bool write_npy_header(const output_file *out, size_t rows, size_t columns, qerror *err) {
    buffer header = {0};
    buffer_append(&header, NPY_MAGIC "\1\0", 8);
    buffer_append(&header, &(uint16_t){NPY_HEADER_BYTES - NPY_PREAMBLE_BYTES}, 2);
    buffer_printf(&header, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu)}", rows, columns);
    buffer_printf(&header, "%*s", (int)(NPY_HEADER_BYTES - header.size), "\n");
    bool ok = output_write(out, 0, header.data, header.size, err);
    buffer_free(&header);
    return ok;
}

/* The first `unscored` tokens get no logits, so they run as a prompt does. */
static bool write_logits(qrun *run, const token_list *tokens, size_t unscored, const output_file *out, qerror *err) {
    size_t vocabulary = session_vocabulary(run->session), row_bytes = vocabulary * sizeof(float);
    size_t rows = tokens->count - unscored, step = run->args->step ? 1 : MIN_OF(ROWS_AT_ONCE, rows);
    float *logits = must_resize(NULL, step, row_bytes);
    if (!run->args->step) session_expect(run->session, (uint32_t)tokens->count);
    bool ok = write_npy_header(out, rows, vocabulary, err);
    for (size_t row = 0, fed = 0; ok && row < rows; row += step, fed = unscored + row) {
        size_t count = MIN_OF(step, rows - row);
        ok = session_feed(run->session, tokens->ids + fed, unscored + row + count - fed, count, logits, err) &&
             output_write(out, NPY_HEADER_BYTES + row * row_bytes, logits, count * row_bytes, err);
    }
    free(logits);
    return ok;
}

bool run_logits(qrun *run, qerror *err) {
    const char *path = run->args->logits_path;
    if (!output_check_spares(path, qfile_path(run->model.file), err) ||
        !output_check_spares(path, run->args->prompt_file, err) ||
        !output_check_kind(path, NPY_MAGIC, strlen(NPY_MAGIC), "a .npy file", err))
        return false;
    token_list tokens = {0};
    output_file out = {0};
    size_t unscored = (size_t)MAX_OF(run->args->prefill, 1) - 1, vocabulary = run->model.network.shape.vocabulary;
    bool ok = read_prompt_tokens(run, &tokens, err) && check_prompt_fits(tokens.count, context_of(run), err) &&
              (unscored < tokens.count ||
               fail(err, "--prefill is %zu, and the prompt has only %zu tokens", unscored + 1, tokens.count)) &&
              output_open(&out, path, (tokens.count - unscored) * vocabulary * sizeof(float), err) &&
              start_session(run, context_of(run), err) && write_logits(run, &tokens, unscored, &out, err) &&
              output_commit(&out, err);
    output_discard(&out);
    token_list_free(&tokens);
    return ok;
}
