/* The steps that change text without cutting it, and the normalizer, which is a run of them. */
#pragma once

#include "runtime/tokenizer/section.h"

/* Steps could multiply a text without end, so together they may add only so much to it. */
typedef struct {
    size_t bytes_left;
} growth_budget;

static inline growth_budget growth_budget_for(span text) {
    return (growth_budget){16 * text.size + TOKENIZER_MAX_SPELLING};
}

/* Applies a step other than a split to *text, which then lies in `scratch` unless the step had nothing to do.
 * `at_start` says that nothing comes before the text. */
bool rewrite_step(const tokenizer_section *section, const step_row *step, span *text, bool at_start, buffer *scratch,
                  growth_budget *growth, qerror *err);

/* Appends the normalized text. One that `continues` an earlier text gets nothing prepended. */
bool rewrite_normalize(const tokenizer_section *section, span text, bool continues, buffer *out, growth_budget *growth,
                       qerror *err);

/* Appends `text` with every `from`, which is not empty, turned into `to`. Stops once `out` has outgrown `limit`. */
void rewrite_replace(buffer *out, span text, span from, span to, size_t limit);
