#include "runtime/tokenizer/rewrite.h"

#include "runtime/tokenizer/unicode.h"

void rewrite_replace(buffer *out, span text, span from, span to, size_t limit) {
    for (size_t at = 0; at < text.size && out->size <= limit;) {
        size_t found = span_find(text, at, from);
        span_append(out, span_slice(text, at, found));
        if (found < text.size) span_append(out, to);
        at = found + from.size;
    }
}

static bool wants_prefix(prepend_mode mode, span text, span prefix, bool at_start) {
    if (text.size == 0 || (mode == PREPEND_AT_START_IF_MISSING && !at_start)) return false;
    return mode == PREPEND_ALWAYS || !span_starts_with(text, prefix);
}

bool rewrite_step(const tokenizer_section *section, const step_row *step, span *text, bool at_start, buffer *scratch,
                  growth_budget *growth, qerror *err) {
    span operand = string_list_get(&section->texts, step->text);
    size_t limit = text->size + growth->bytes_left;
    buffer_truncate(scratch, 0);
    if (step->kind == STEP_NFC) {
        unicode_append_nfc(scratch, *text);
    } else if (step->kind == STEP_REPLACE) {
        rewrite_replace(scratch, *text, operand, string_list_get(&section->texts, step->replacement), limit);
    } else {
        if (!wants_prefix(step->mode, *text, operand, at_start)) return true;
        span_append(scratch, operand);
        span_append(scratch, *text);
    }
    if (scratch->size > limit) return fail(err, "the tokenizer's steps lengthen the text beyond reason");
    growth->bytes_left = limit - scratch->size;
    *text = span_of_buffer(scratch);
    return true;
}

bool rewrite_normalize(const tokenizer_section *section, span text, bool continues, buffer *out, growth_budget *growth,
                       qerror *err) {
    buffer scratch[2] = {0};
    bool ok = true;
    for (size_t i = 0, applied = 0; ok && i < section->normalizer_steps; i++) {
        const step_row *step = &section->steps[i];
        if (continues && step->kind == STEP_PREPEND) continue;
        ok = rewrite_step(section, step, &text, true, &scratch[applied++ % 2], growth, err);
    }
    if (ok) span_append(out, text);
    buffer_free(&scratch[0]);
    buffer_free(&scratch[1]);
    return ok;
}
