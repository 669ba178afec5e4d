#include "runtime/tokenizer/unicode.h"

#include "common/memory.h"
#include "runtime/tokenizer/unicode_tables.h"

#include <stdlib.h>
#include <utf8proc.h>

enum {
    MAX_UTF8_BYTES = 4,
    MAX_DECOMPOSITION = 4,
    FIRST_THREE_BYTE_CODE = 0x800,
    SUBSTITUTE = 0x1a,
    HANGUL_TRAILING_BASE = 0x11a7,
};

static bool is_ascii(char byte) {
    return (uint8_t)byte < 0x80;
}

int32_t unicode_next(span text, size_t *at) {
    utf8proc_int32_t code;
    utf8proc_ssize_t size =
        utf8proc_iterate((const utf8proc_uint8_t *)text.data + *at, (utf8proc_ssize_t)(text.size - *at), &code);
    *at += size > 0 ? (size_t)size : 1;
    return size > 0 ? code : INVALID_BYTE;
}

int32_t unicode_previous(span text, size_t *at) {
    size_t start = *at - 1;
    while (start > 0 && *at - start < MAX_UTF8_BYTES && (text.data[start] & 0xc0) == 0x80)
        start--;
    size_t end = start;
    int32_t code = unicode_next(text, &end);
    bool whole = end == *at;
    *at = whole ? start : *at - 1;
    return whole ? code : INVALID_BYTE;
}

/* Categories */

/* For bsearch() over rows that begin with a first and a last code. */
static int compare_with_range(const void *key, const void *row) {
    const int32_t code = *(const int32_t *)key, *range = row;
    return (code > range[1]) - (code < range[0]);
}

#define FIND_RANGE(table, code) bsearch(&(code), table, COUNT_OF(table), sizeof *(table), compare_with_range)

static int32_t stand_in_for(int32_t code) {
    const category_range *range = code < FIRST_THREE_BYTE_CODE ? NULL : FIND_RANGE(new_characters, code);
    return range ? stand_ins[range->category][code > 0xffff] : code;
}

bool unicode_is_space(int32_t code) {
    if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
    utf8proc_category_t kind = utf8proc_category(code);
    return kind == UTF8PROC_CATEGORY_ZS || kind == UTF8PROC_CATEGORY_ZL || kind == UTF8PROC_CATEGORY_ZP;
}

bool unicode_is_word(int32_t code) {
    /* The two joiners, and the letters in circles and squares. */
    static const code_range others[] = {
        {0x200C, 0x200D}, {0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189},
    };
    const char *kind = utf8proc_category_string(stand_in_for(code));
    return kind[0] == 'L' || kind[0] == 'M' || strstr("Nd Nl Pc", kind) || FIND_RANGE(others, code);
}

span unicode_for_matching(span text, buffer *scratch) {
    char *copy = NULL;
    for (size_t at = 0; at < text.size;) {
        if (is_ascii(text.data[at])) {
            at++;
            continue;
        }
        size_t start = at;
        int32_t code = unicode_next(text, &at), seen = code == INVALID_BYTE ? SUBSTITUTE : stand_in_for(code);
        if (seen == code) continue;
        if (!copy) {
            buffer_truncate(scratch, 0);
            copy = memcpy(buffer_extend(scratch, text.size), text.data, text.size);
        }
        utf8proc_encode_char(seen, (utf8proc_uint8_t *)copy + start);
    }
    return copy ? (span){copy, text.size} : text;
}

/* Normalization */

/* Decomposed characters that wait to be ordered and composed. */
typedef struct {
    int32_t *codes;
    uint64_t *sort_keys;
    size_t count, capacity, key_capacity;
} decomposed_run;

static uint64_t combining_class(int32_t code) {
    return (uint64_t)utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

/* A stable sort by combining class. utf8proc's own takes quadratic time. */
static void order_marks(decomposed_run *run, size_t start, size_t count) {
    enum { CODE_BITS = 21, CLASS_SHIFT = 56 };
    int32_t *marks = run->codes + start;
    run->sort_keys = must_reserve(run->sort_keys, &run->key_capacity, count, sizeof *run->sort_keys);
    for (size_t i = 0; i < count; i++)
        run->sort_keys[i] = combining_class(marks[i]) << CLASS_SHIFT | i << CODE_BITS | (uint64_t)marks[i];
    qsort(run->sort_keys, count, sizeof *run->sort_keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(run->sort_keys[i] % (1U << CODE_BITS));
}

static void flush_composed(decomposed_run *run, buffer *out) {
    if (run->count == 0) return;
    for (size_t start = 0, end; start < run->count; start = end + 1) {
        for (end = start; end < run->count && combining_class(run->codes[end]) != 0;)
            end++;
        if (end - start > 1) order_marks(run, start, end - start);
    }
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the options are flags
    utf8proc_option_t options = UTF8PROC_COMPOSE | UTF8PROC_STABLE;
    utf8proc_ssize_t count = utf8proc_normalize_utf32(run->codes, (utf8proc_ssize_t)run->count, options);
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        utf8proc_uint8_t bytes[MAX_UTF8_BYTES];
        buffer_append(out, bytes, (size_t)utf8proc_encode_char(run->codes[i], bytes));
    }
    run->count = 0;
}

static void add_decomposed(decomposed_run *run, int32_t code) {
    run->codes = must_reserve(run->codes, &run->capacity, run->count + MAX_DECOMPOSITION, sizeof *run->codes);
    utf8proc_ssize_t count =
        utf8proc_decompose_char(code, run->codes + run->count, MAX_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
    run->count += (size_t)MIN_OF(count, MAX_DECOMPOSITION);
}

/* True for what normalization leaves alone and does not reach across. utf8proc 2.8 would let a Hangul syllable swallow
 * U+11A7, which composes with nothing. */
static bool is_inert(int32_t code) {
    return code == INVALID_BYTE || code == HANGUL_TRAILING_BASE || stand_in_for(code) != code ||
           FIND_RANGE(late_normalizing_characters, code);
}

void unicode_append_nfc(buffer *out, span text) {
    decomposed_run run = {0};
    for (size_t at = 0; at < text.size;) {
        size_t start = at;
        /* Of a run of ASCII, only the last character can compose. */
        while (at + 1 < text.size && is_ascii(text.data[at]) && is_ascii(text.data[at + 1]))
            at++;
        bool plain = at > start;
        int32_t code = plain ? 0 : unicode_next(text, &at);
        if (plain || is_inert(code)) {
            flush_composed(&run, out);
            span_append(out, span_slice(text, start, at));
        } else {
            add_decomposed(&run, code);
        }
    }
    flush_composed(&run, out);
    free(run.codes);
    free(run.sort_keys);
}
