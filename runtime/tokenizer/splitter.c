#include "runtime/tokenizer/splitter.h"

#include "runtime/tokenizer/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

enum {
    FREE_WORK = 256, /* in the units of PCRE2's match limit; a word takes a few dozen */
    WORK_GROWTH = 4,
    STACK_START_BYTES = 32 << 10,
    STACK_MAX_BYTES = 64 << 20,
};

struct splitter {
    split_mode mode;
    bool invert, has_jit;
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    pcre2_jit_stack *stack;
    buffer subject;
};

static bool fail_in_pcre2(int status, const char *problem, qerror *err) {
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(status, reason, sizeof reason);
    return fail(err, "the tokenizer's regular expression %s: %s", problem, (const char *)reason);
}

static pcre2_code *compile(span pattern, qerror *err) {
    pcre2_compile_context *settings = must(pcre2_compile_context_create(NULL));
    pcre2_set_newline(settings, PCRE2_NEWLINE_LF);
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    int status;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.size, options, &status, &offset, settings);
    pcre2_compile_context_free(settings);
    if (!code) fail_in_pcre2(status, "does not compile", err);
    return code;
}

splitter *splitter_open(span pattern, split_mode mode, bool invert, qerror *err) {
    pcre2_code *code = compile(pattern, err);
    if (!code) return NULL;
    splitter *self = must_alloc(1, sizeof *self);
    self->mode = mode;
    self->invert = invert;
    self->code = code;
    self->match = must(pcre2_match_data_create(1, NULL));
    self->limits = must(pcre2_match_context_create(NULL));
    pcre2_set_heap_limit(self->limits, STACK_MAX_BYTES >> 10);
    /* Where executable memory is forbidden, the interpreter serves. */
    size_t jit_bytes = 0;
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    pcre2_pattern_info(code, PCRE2_INFO_JITSIZE, &jit_bytes);
    self->has_jit = jit_bytes > 0;
    if (self->has_jit) {
        self->stack = pcre2_jit_stack_create(STACK_START_BYTES, STACK_MAX_BYTES, NULL);
        pcre2_jit_stack_assign(self->limits, NULL, self->stack);
    }
    return self;
}

void splitter_close(splitter *self) {
    if (!self) return;
    pcre2_code_free(self->code);
    pcre2_match_data_free(self->match);
    pcre2_match_context_free(self->limits);
    pcre2_jit_stack_free(self->stack);
    buffer_free(&self->subject);
    free(self);
}

/* PCRE2 limits one search and does not say what it used. So a search starts with a low limit and pays for each higher
 * one, which bounds the sum over a text. Returns PCRE2's status. */
static int search(splitter *self, span subject, size_t from, size_t *work_left) {
    for (size_t limit = FREE_WORK;;) {
        pcre2_set_match_limit(self->limits, (uint32_t)limit);
        int status = (self->has_jit ? pcre2_jit_match : pcre2_match)(
            self->code, (PCRE2_SPTR)subject.data, subject.size, from, PCRE2_NO_UTF_CHECK, self->match, self->limits);
        limit *= WORK_GROWTH;
        if (status != PCRE2_ERROR_MATCHLIMIT || limit > MIN_OF(*work_left, UINT32_MAX)) return status;
        *work_left -= limit;
    }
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
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(self->match);
    part_builder part = {.rules = self, .text = text, .handle = handle, .context = context};
    for (size_t from = 0; from < text.size;) {
        int status = search(self, subject, from, work_left);
        if (status == PCRE2_ERROR_NOMATCH) break;
        if (status < 0) return fail_in_pcre2(status, "needs too much work on this text", err);
        size_t start = found[0], end = found[1];
        if (start < from || end < start) return fail(err, "the tokenizer's regular expression matches backwards");
        /* An empty match counts only if it does not touch the match before it. */
        if (end > part.end || end == 0)
            if (!add_gap(&part, start) || !add_segment(&part, end, true)) return false;
        from = end;
        if (start == end && from < text.size) unicode_next(subject, &from);
    }
    return add_gap(&part, text.size) && finish_part(&part);
}
