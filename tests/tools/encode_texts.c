/* encode_texts MODEL.qm: reads texts from stdin, each after its size as a u32, and prints a JSON list with the `ids` of
 * each and the `text` that they decode to, in hexadecimal. Special tokens stay text, and nothing is added. */
#include "common/file.h"
#include "common/memory.h"
#include "format/qfile.h"
#include "runtime/tokenizer/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_INPUT_BYTES ((size_t)256 << 20)

static void print_result(const tokenizer *subject, const token_list *ids) {
    printf("{\"ids\": [");
    for (size_t i = 0; i < ids->count; i++)
        printf("%s%d", i ? "," : "", ids->ids[i]);
    printf("], \"text\": \"");
    for (size_t i = 0; i < ids->count; i++) {
        size_t size;
        const char *piece = tokenizer_piece(subject, ids->ids[i], &size);
        bool skips = i == 0 && size && *piece == ' ' && tokenizer_strips_leading_space(subject);
        for (size_t at = skips; at < size; at++)
            printf("%02x", (unsigned char)piece[at]);
    }
    printf("\"}");
}

static bool encode_all(tokenizer *subject, const buffer *input, qerror *err) {
    bool ok = true;
    printf("[");
    for (size_t at = 0; ok && at < input->size;) {
        uint32_t size = 0;
        memcpy(&size, input->data + at, MIN_OF(sizeof size, input->size - at));
        if (sizeof size + size > input->size - at) return fail(err, "stdin ends inside a text");
        buffer escaped = {0};
        token_list ids = {0};
        tokenizer_escape(subject, input->data + at + sizeof size, size, &escaped);
        ok = tokenizer_encode(subject, escaped.data, escaped.size, ENCODE_CHAT, &ids, err);
        printf("%s", at ? "," : "");
        print_result(subject, &ids);
        at += sizeof size + size;
        token_list_free(&ids);
        buffer_free(&escaped);
    }
    printf("]\n");
    return ok;
}

int main(int argc, char **argv) {
    qerror err = {"usage: encode_texts MODEL.qm"};
    buffer section = {0}, input = {0};
    qfile *file = argc == 2 ? qfile_open(argv[1], &err) : NULL;
    bool has_section = file && qfile_read_section(file, SECTION_TOKENIZER, &section, &err);
    tokenizer *subject = has_section ? tokenizer_open(section.data, section.size, &err) : NULL;
    bool ok = subject && stream_read_all(STDIN_FILENO, "stdin", MAX_INPUT_BYTES, &input, &err) &&
              encode_all(subject, &input, &err);
    if (!ok) error_print(stderr, "encode_texts", &err);
    tokenizer_close(subject);
    qfile_close(file);
    buffer_free(&section);
    buffer_free(&input);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
