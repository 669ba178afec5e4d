#include "common/text_file.h"

#include "common/file.h"
#include "common/text.h"

#include <string.h>

bool text_check(const char *text, size_t size, const char *name, qerror *err) {
    size_t valid = text_valid_utf8(text, size), before_nul = strnlen(text, size);
    if (text_is_utf16(text, size)) return fail(err, "%s: the text is UTF-16; save it as UTF-8", name);
    if (before_nul < size)
        return fail(err, "%s: byte %zu is NUL, as in a binary file; expected UTF-8 text", name, before_nul + 1);
    return valid == size || fail(err, "%s: byte %zu is not valid UTF-8; save the text as UTF-8", name, valid + 1);
}

void text_unify(buffer *text) {
    char *bytes = text->data;
    size_t size = 0;
    for (size_t at = text_bom_bytes(bytes, text->size); at < text->size; at++)
        if (bytes[at] != '\r' || bytes[at + 1] != '\n') bytes[size++] = (char)(bytes[at] == '\r' ? '\n' : bytes[at]);
    buffer_truncate(text, size);
}

bool text_file_read(const char *path, size_t limit, buffer *text, qerror *err) {
    if (!file_read_all(path, limit, text, err) || !text_check(text->data, text->size, path, err)) return false;
    text_unify(text);
    return strspn(text->data, " \t\n") < text->size || fail(err, "%s: the text is empty", path);
}
