#include "common/text.h"

#include "common/memory.h"

#include <string.h>
#include <utf8proc.h>

enum { MAX_COMPARED_BYTES = 255 };

static utf8proc_ssize_t next_character(const char *text, size_t size, utf8proc_int32_t *code) {
    return utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)size, code);
}

size_t text_valid_utf8(const char *text, size_t size) {
    size_t at = 0;
    while (at < size) {
        utf8proc_int32_t code;
        utf8proc_ssize_t length = (unsigned char)text[at] < 0x80 ? 1 : next_character(text + at, size - at, &code);
        if (length < 0) break;
        at += (size_t)length;
    }
    return at;
}

size_t text_bom_bytes(const char *text, size_t size) {
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

bool text_is_utf16(const char *text, size_t size) {
    return size >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0);
}

void error_at(const char *text, size_t first_line, size_t offset, const char *problem, qerror *err) {
    size_t line = first_line, column = 1;
    for (size_t i = 0; i < offset; i++) {
        bool starts_character = (text[i] & 0xc0) != 0x80;
        line += text[i] == '\n';
        column = text[i] == '\n' ? 1 : column + starts_character;
    }
    error_set(err, "line %zu, column %zu: %s", line, column, problem);
}

bool text_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

static void print_visibly(FILE *stream, const char *text, size_t size, bool keep_layout) {
    for (size_t at = 0; at < size;) {
        utf8proc_int32_t code;
        utf8proc_ssize_t length = next_character(text + at, size - at, &code);
        bool is_layout = keep_layout && (text[at] == '\n' || text[at] == '\t');
        if (length < 0 || (utf8proc_category(code) == UTF8PROC_CATEGORY_CC && !is_layout))
            fprintf(stream, "\\x%02x", (unsigned char)text[at++]);
        else {
            fwrite(text + at, 1, (size_t)length, stream);
            at += (size_t)length;
        }
    }
}

void text_print_line(FILE *stream, const char *text) {
    print_visibly(stream, text, strlen(text), false);
}

void text_print_block(FILE *stream, const char *text, size_t size) {
    print_visibly(stream, text, size, true);
}

static size_t edit_distance(const char *a, const char *b) {
    size_t a_length = strnlen(a, MAX_COMPARED_BYTES), b_length = strnlen(b, MAX_COMPARED_BYTES);
    size_t row[MAX_COMPARED_BYTES + 1];
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 1; i <= a_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= b_length; j++) {
            size_t replaced = diagonal + (a[i - 1] != b[j - 1]);
            diagonal = row[j];
            row[j] = MIN_OF(replaced, MIN_OF(row[j], row[j - 1]) + 1);
        }
    }
    return row[b_length];
}

void nearest_name_offer(nearest_name *search, const char *candidate) {
    /* People often give only the end of a long dotted name, which is nearer than its edit distance says. */
    size_t distance = text_ends_with(candidate, search->wanted) ? 1 : edit_distance(search->wanted, candidate);
    if (search->best && distance >= search->distance) return;
    search->best = candidate;
    search->distance = distance;
}

static short_text scaled(uint64_t value, const char *const units[5]) {
    short_text out;
    double amount = (double)value;
    int unit = 0;
    for (; amount >= 999.95 && unit < 4; unit++)
        amount /= 1000;
    snprintf(out.text, sizeof out.text, "%.*f%s", unit ? 1 : 0, amount, units[unit]);
    return out;
}

short_text text_of_bytes(uint64_t bytes) {
    return scaled(bytes, (const char *const[]){" B", " kB", " MB", " GB", " TB"});
}

short_text text_of_count(uint64_t count) {
    return scaled(count, (const char *const[]){"", "K", "M", "B", "T"});
}
