#include "runtime/tokenizer/marks.h"

#include "runtime/tokenizer/rewrite.h"
#include "runtime/tokenizer/tokenizer.h"
#include "runtime/tokenizer/unicode.h"

#include <stdlib.h>

#define MARK "\xef\xb7\x90"

static const span mark = {MARK, sizeof MARK - 1}, doubled_mark = {MARK MARK, 2 * (sizeof MARK - 1)};

void marks_write(buffer *out, span text, const spelling_set *spellings) {
    size_t copied = 0;
    for (size_t at = 0; spelling_set_find(spellings, text, &at); copied = at) {
        unicode_next(text, &at);
        rewrite_replace(out, span_slice(text, copied, at), mark, doubled_mark, SIZE_MAX);
        span_append(out, mark);
    }
    rewrite_replace(out, span_slice(text, copied, text.size), mark, doubled_mark, SIZE_MAX);
}

static size_t count_marks(span text, size_t at) {
    size_t run = 0;
    for (; span_starts_with(span_slice(text, at, text.size), mark); at += mark.size)
        run++;
    return run;
}

span marks_take_part(span *rest) {
    span text = *rest, cut = span_of_text(TOKENIZER_CUT);
    size_t end = span_find(text, 0, cut);
    while (end < text.size && count_marks(text, end + cut.size) % 2) /* its U+FDD0 is half of a doubled one */
        end = span_find(text, end + cut.size, cut);
    *rest = span_slice(text, MIN_OF(end + cut.size, text.size), text.size);
    return span_slice(text, 0, end);
}

void marks_read(marked_text *out, span text) {
    for (size_t at = 0; at < text.size;) {
        size_t found = span_find(text, at, mark), run = count_marks(text, found);
        span_append(&out->text, span_slice(text, at, found));
        at = found + run * mark.size;
        size_t marked = out->text.size;
        if (run % 2 && marked > 0) {
            unicode_previous(span_of_buffer(&out->text), &marked);
            marked_text_add(out, marked);
        }
        for (size_t i = 0; i < run / 2; i++)
            span_append(&out->text, mark);
    }
}

void marked_text_add(marked_text *self, size_t offset) {
    if (self->count > 0 && offset <= self->offsets[self->count - 1]) return;
    self->offsets = must_reserve(self->offsets, &self->capacity, self->count + 1, sizeof offset);
    self->offsets[self->count++] = offset;
}

size_t marked_text_next(const marked_text *self, size_t from) {
    size_t low = 0, high = self->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (self->offsets[middle] < from)
            low = middle + 1;
        else
            high = middle;
    }
    return low < self->count ? self->offsets[low] : SIZE_MAX;
}

void marked_text_clear(marked_text *self) {
    buffer_truncate(&self->text, 0);
    self->count = 0;
}

void marked_text_free(marked_text *self) {
    buffer_free(&self->text);
    free(self->offsets);
}
