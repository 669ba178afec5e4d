#include "runtime/reply.h"

#include "common/memory.h"
#include "common/text.h"

#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* Whether some continuation would make these 1 to 3 bytes a character. A second byte of 0x80 or 0xbf covers every
 * first byte that UTF-8 allows. */
static bool can_be_completed(const char *start, size_t size) {
    char low[] = {'\x80', '\x80', '\x80', '\x80'}, high[] = {'\xbf', '\xbf', '\xbf', '\xbf'};
    memcpy(low, start, size);
    memcpy(high, start, size);
    return text_valid_utf8(low, sizeof low) > size || text_valid_utf8(high, sizeof high) > size;
}

static void replace_partial(reply *self) {
    if (self->partial.size) buffer_append_text(&self->text, REPLACEMENT);
    buffer_truncate(&self->partial, 0);
}

/* Each longest run that could have begun a character becomes one U+FFFD, as Unicode recommends. */
static void add_byte(reply *self, char byte) {
    buffer *partial = &self->partial;
    buffer_append(partial, &byte, 1);
    if (text_valid_utf8(partial->data, partial->size) == partial->size) {
        buffer_append(&self->text, partial->data, partial->size);
        buffer_truncate(partial, 0);
    } else if (!can_be_completed(partial->data, partial->size)) {
        bool broke_a_start = partial->size > 1;
        replace_partial(self);
        if (broke_a_start) add_byte(self, byte);
    }
}

bool reply_append(reply *self, const char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        add_byte(self, bytes[i]);
    size_t undecided = self->text.size;
    for (size_t at = self->settled; at < self->text.size; at++)
        for (size_t s = 0; s < self->stop_count; s++) {
            size_t length = strlen(self->stops[s]), available = self->text.size - at;
            if (memcmp(self->text.data + at, self->stops[s], MIN_OF(length, available)) != 0) continue;
            undecided = MIN_OF(undecided, at);
            if (available < length) continue;
            buffer_truncate(&self->text, at);
            buffer_truncate(&self->partial, 0);
            self->settled = at;
            return true;
        }
    self->settled = undecided;
    return false;
}

void reply_end(reply *self) {
    replace_partial(self);
    self->settled = self->text.size;
}

void reply_free(reply *self) {
    buffer_free(&self->text);
    buffer_free(&self->partial);
}
