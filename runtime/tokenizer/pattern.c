/* PCRE2's own limit counts backtracking but not scanning, and starts anew at each position. So a quick search sees only
 * a window of the text, and one that needs more is repeated with a callout at every step, which meters it. */
#include "runtime/tokenizer/pattern.h"

#include "common/memory.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

enum {
    QUICK_STEPS = 256, /* in the units of PCRE2's match limit; a word takes a few dozen */
    WINDOW_BYTES = 512,
    STEP_WORK = 8, /* a byte that is scanned is 1 */
    MAX_LOOKBEHIND = 255,
    STACK_START_BYTES = 32 << 10,
    STACK_MAX_BYTES = 64 << 20,
};

typedef struct {
    pcre2_code *code;
    pcre2_match_context *limits;
    bool has_jit;
} matcher;

struct pattern {
    buffer source;
    matcher quick, metered; /* the second is compiled on first need */
    pcre2_match_data *match;
    pcre2_jit_stack *stack;
};

typedef struct {
    size_t work_left, position;
} meter;

static bool fail_in_pcre2(int status, const char *problem, qerror *err) {
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(status, reason, sizeof reason);
    return fail(err, "the tokenizer's regular expression %s: %s", problem, (const char *)reason);
}

static bool compile(pattern *self, matcher *target, uint32_t options, uint32_t jit_modes, qerror *err) {
    pcre2_compile_context *settings = must(pcre2_compile_context_create(NULL));
    pcre2_set_newline(settings, PCRE2_NEWLINE_LF);
    options |= PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    int status;
    PCRE2_SIZE offset;
    target->code = pcre2_compile((PCRE2_SPTR)self->source.data, self->source.size, options, &status, &offset, settings);
    pcre2_compile_context_free(settings);
    if (!target->code) return fail_in_pcre2(status, "does not compile", err);
    target->limits = must(pcre2_match_context_create(NULL));
    pcre2_set_heap_limit(target->limits, STACK_MAX_BYTES >> 10);
    pcre2_jit_stack_assign(target->limits, NULL, self->stack);
    /* Where executable memory is forbidden, the interpreter serves. */
    size_t jit_bytes = 0;
    target->has_jit = pcre2_jit_compile(target->code, jit_modes) == 0 &&
                      pcre2_pattern_info(target->code, PCRE2_INFO_JITSIZE, &jit_bytes) == 0 && jit_bytes;
    return true;
}

/* Each of these reads text that neither the window nor the meter sees. */
static bool check_constructs(const pcre2_code *code, qerror *err) {
    uint32_t references = 0, lookbehind = 0;
    pcre2_pattern_info(code, PCRE2_INFO_BACKREFMAX, &references);
    pcre2_pattern_info(code, PCRE2_INFO_MAXLOOKBEHIND, &lookbehind);
    return (!references && lookbehind <= MAX_LOOKBEHIND) ||
           fail(err, "the tokenizer's regular expression has a back reference, or looks back more than %d characters",
                MAX_LOOKBEHIND);
}

pattern *pattern_open(span source, qerror *err) {
    pattern *self = must_alloc(1, sizeof *self);
    span_append(&self->source, source);
    self->match = must(pcre2_match_data_create(1, NULL));
    self->stack = pcre2_jit_stack_create(STACK_START_BYTES, STACK_MAX_BYTES, NULL);
    if (!compile(self, &self->quick, 0, PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD, err) ||
        !check_constructs(self->quick.code, err)) {
        pattern_close(self);
        return NULL;
    }
    pcre2_set_match_limit(self->quick.limits, QUICK_STEPS);
    return self;
}

static void matcher_free(matcher *self) {
    pcre2_code_free(self->code);
    pcre2_match_context_free(self->limits);
}

void pattern_close(pattern *self) {
    if (!self) return;
    matcher_free(&self->quick);
    matcher_free(&self->metered);
    pcre2_match_data_free(self->match);
    pcre2_jit_stack_free(self->stack);
    buffer_free(&self->source);
    free(self);
}

static int run(const pattern *self, const matcher *chosen, span subject, size_t from, uint32_t options) {
    return (chosen->has_jit ? pcre2_jit_match : pcre2_match)(chosen->code, (PCRE2_SPTR)subject.data, subject.size, from,
                                                             options | PCRE2_NO_UTF_CHECK, self->match, chosen->limits);
}

/* Moves *from past the places where no match starts. */
static int search_quickly(const pattern *self, span subject, size_t *from) {
    const PCRE2_SIZE *start = pcre2_get_ovector_pointer(self->match);
    while (subject.size - *from > WINDOW_BYTES) {
        size_t end = *from + WINDOW_BYTES;
        while ((subject.data[end] & 0xc0) == 0x80)
            end--;
        int status = run(self, &self->quick, span_slice(subject, 0, end), *from, PCRE2_PARTIAL_HARD);
        bool is_undecided = status == PCRE2_ERROR_PARTIAL || (status >= 0 && *start == end);
        if (is_undecided ? *start <= *from : status != PCRE2_ERROR_NOMATCH) return status;
        *from = is_undecided ? *start : end;
    }
    return run(self, &self->quick, subject, *from, 0);
}

static int charge(pcre2_callout_block *step, void *data) {
    meter *paid = data;
    size_t now = step->current_position, cost = STEP_WORK + MAX_OF(now, paid->position) - MIN_OF(now, paid->position);
    if (cost > paid->work_left) return PCRE2_ERROR_MATCHLIMIT;
    *paid = (meter){paid->work_left - cost, now};
    return 0;
}

static int search_metered(const pattern *self, span subject, size_t from, size_t *work_left) {
    meter paid = {*work_left, from};
    pcre2_set_match_limit(self->metered.limits, UINT32_MAX);
    pcre2_set_callout(self->metered.limits, charge, &paid);
    int status = run(self, &self->metered, subject, from, 0);
    *work_left = paid.work_left;
    return status;
}

bool pattern_find(pattern *self, span subject, size_t from, size_t *work_left, pattern_match *found, qerror *err) {
    int status = search_quickly(self, subject, &from);
    if (status == PCRE2_ERROR_PARTIAL || status == PCRE2_ERROR_MATCHLIMIT) {
        if (!self->metered.code && !compile(self, &self->metered, PCRE2_AUTO_CALLOUT, PCRE2_JIT_COMPLETE, err))
            return false;
        status = search_metered(self, subject, from, work_left);
    }
    const PCRE2_SIZE *range = pcre2_get_ovector_pointer(self->match);
    *found = (pattern_match){status >= 0, range[0], range[1]};
    if (status < PCRE2_ERROR_NOMATCH) return fail_in_pcre2(status, "needs too much work on this text", err);
    return !found->exists || (from <= found->start && found->start <= found->end) ||
           fail(err, "the tokenizer's regular expression matches backwards");
}
