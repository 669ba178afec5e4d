#include "common/text_file.h"

#include "common/file.h"
#include "common/text.h"
#include "common/wrong_file.h"

#include <string.h>

bool text_check(const char *text, size_t size, const char *name, qerror *err) {
    size_t valid = text_valid_utf8(text, size), before_nul = strnlen(text, size);
    if (text_is_utf16(text, size)) return fail(err, "%s: the text is UTF-16; save it as UTF-8", name);
    if (before_nul == size && valid == size) return true;
    size_t mark = text_bom_bytes(text, size);
    if (before_nul < valid)
        error_at(text + mark, 1, before_nul - mark, "a NUL byte, as in a binary or UTF-16 file; expected UTF-8", err);
    else
        error_at(text + mark, 1, valid - mark, "not valid UTF-8; save the text as UTF-8", err);
    return fail_in(err, "%s", name);
}

void text_unify(buffer *text) {
    char *bytes = text->data;
    size_t size = 0;
    for (size_t at = text_bom_bytes(bytes, text->size); at < text->size; at++)
        if (bytes[at] != '\r' || bytes[at + 1] != '\n') bytes[size++] = (char)(bytes[at] == '\r' ? '\n' : bytes[at]);
    buffer_truncate(text, size);
}

bool text_file_read(const char *path, size_t limit, buffer *text, qerror *err) {
    if (!file_read_all(path, limit, text, err)) return false;
    if (!is_web_page(text->data, text->size) && !check_file_kind(text->data, text->size, "text", err))
        return fail_in(err, "%s", path);
    if (!text_check(text->data, text->size, path, err)) return false;
    text_unify(text);
    return strspn(text->data, " \t\n") < text->size || fail(err, "%s: the text is empty", path);
}
