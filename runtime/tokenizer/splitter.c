#include "runtime/tokenizer/splitter.h"

#include "runtime/tokenizer/pattern.h"
#include "runtime/tokenizer/unicode.h"

#include <stdlib.h>

struct splitter {
    pattern *pattern;
    split_mode mode;
    bool invert;
    buffer subject;
};

splitter *splitter_open(span source, split_mode mode, bool invert, qerror *err) {
    pattern *compiled = pattern_open(source, err);
    if (!compiled) return NULL;
    splitter *self = must_alloc(1, sizeof *self);
    *self = (splitter){compiled, mode, invert, {}};
    return self;
}

void splitter_close(splitter *self) {
    if (!self) return;
    pattern_close(self->pattern);
    buffer_free(&self->subject);
    free(self);
}

/* Gathers matches and the gaps between them into parts. */
typedef struct {
    const splitter *rules;
    span text;
    part_handler *handle;
    void *context;
    size_t start, end; /* the part so far */
    bool ends_in_match;
} part_builder;

static bool finish_part(part_builder *part) {
    span text = span_slice(part->text, part->start, part->end);
    part->start = part->end;
    bool removed = part->rules->mode == SPLIT_REMOVED && part->ends_in_match;
    return removed || text.size == 0 || part->handle(part->context, text);
}

static bool joins(split_mode mode, bool left_is_match, bool right_is_match) {
    switch (mode) {
    case SPLIT_MERGED_WITH_PREVIOUS: return !left_is_match && right_is_match;
    case SPLIT_MERGED_WITH_NEXT: return left_is_match && !right_is_match;
    case SPLIT_CONTIGUOUS: return left_is_match == right_is_match;
    default: return false;
    }
}

static bool add_segment(part_builder *part, size_t end, bool matched) {
    bool is_match = matched != part->rules->invert;
    if (!joins(part->rules->mode, part->ends_in_match, is_match) && !finish_part(part)) return false;
    part->end = end;
    part->ends_in_match = is_match;
    return true;
}

static bool add_gap(part_builder *part, size_t end) {
    return end == part->end || add_segment(part, end, false);
}

bool splitter_run(splitter *self, span text, part_handler *handle, void *context, size_t *work_left, qerror *err) {
    span subject = unicode_for_matching(text, &self->subject);
    part_builder part = {.rules = self, .text = text, .handle = handle, .context = context};
    for (size_t from = 0; from < text.size;) {
        pattern_match found;
        if (!pattern_find(self->pattern, subject, from, work_left, &found, err)) return false;
        if (!found.exists) break;
        size_t start = found.start, end = found.end;
        /* An empty match counts only if it does not touch the match before it. */
        if (end > part.end || end == 0)
            if (!add_gap(&part, start) || !add_segment(&part, end, true)) return false;
        from = end;
        if (start == end && from < text.size) unicode_next(subject, &from);
    }
    return add_gap(&part, text.size) && finish_part(&part);
}
