/* How a user's message keeps special tokens out on its way through a chat template. The noncharacter U+FDD0 follows
 * the first character of each spelling, and marks that character; a U+FDD0 of the message's own is doubled. The
 * encoder takes the marks out again, and passes over any special token that holds a marked character. A marked U+FDD1,
 * which only a template can write, is a cut. */
#pragma once

#include "runtime/tokenizer/spellings.h"

/* Text without its U+FDD0 marks, and where they were. A zeroed one is empty. */
typedef struct {
    buffer text;
    size_t *offsets; /* of the marked characters, ascending */
    size_t count, capacity;
} marked_text;

/* Appends `text` with a mark on every spelling, overlapping ones too. */
void marks_write(buffer *out, span text, const spelling_set *spellings);

/* Takes from *rest the text up to the next cut, or all of it. The cut is dropped. */
span marks_take_part(span *rest);

/* Fills an empty `out` from text that marks_write() may have had a part in. */
void marks_read(marked_text *out, span text);

void marked_text_add(marked_text *self, size_t offset);

/* The first mark at or after `from`; SIZE_MAX if there is none. */
size_t marked_text_next(const marked_text *self, size_t from);

void marked_text_clear(marked_text *self);
void marked_text_free(marked_text *self);
