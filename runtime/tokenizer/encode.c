/* The way from text to ids: added tokens, the normalizer, added tokens again, the pre-tokenizer, and BPE on each word.
 * Each stage hands its parts to the next as it finds them, so no list of them is built. */
#include "runtime/tokenizer/internal.h"
#include "runtime/tokenizer/marks.h"
#include "runtime/tokenizer/rewrite.h"
#include "runtime/tokenizer/unicode.h"

enum {
    MAX_TEXT_BYTES = 128 << 20, /* with all the growth allowed, a word stays under 4 GiB */
    BASE_WORK = 1 << 20,        /* for regular expressions */
    WORK_PER_BYTE = 256,
};

/* One call of tokenizer_encode(). */
typedef struct {
    tokenizer *tokenizer;
    token_list *out;
    qerror *err;
    growth_budget growth;
    size_t work_left;
    marked_text input, normalized;
    buffer rewritten[TOKENIZER_MAX_STEPS]; /* by step */
} encoding;

/* The pre-tokenizer. Here and below, `at_start` says that nothing of the input comes before the text. */

static bool pre_tokenize(encoding *job, size_t step_index, span text, bool at_start);

typedef struct {
    encoding *job;
    size_t next_step;
    const char *start; /* of the text being split */
    bool at_start;
} split_context;

static bool take_part(void *context, span part) {
    const split_context *split = context;
    return pre_tokenize(split->job, split->next_step, part, split->at_start && part.data == split->start);
}

static bool pre_tokenize(encoding *job, size_t step_index, span text, bool at_start) {
    tokenizer *self = job->tokenizer;
    for (size_t i = step_index; i < self->section.step_count; i++) {
        if (self->splitters[i]) {
            split_context split = {job, i + 1, text.data, at_start};
            return splitter_run(self->splitters[i], text, take_part, &split, &job->work_left, job->err);
        }
        const step_row *step = &self->section.steps[i];
        if (!rewrite_step(&self->section, step, &text, at_start, &job->rewritten[i], &job->growth, job->err))
            return false;
    }
    if (text.size > 0) bpe_encode(self->model, text, job->out);
    return true;
}

/* Added tokens */

static bool touches_word(span text, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(unicode_previous(text, &start))) ||
           (end < text.size && unicode_is_word(unicode_next(text, &end)));
}

static size_t skip_spaces_back(span text, size_t start, size_t floor) {
    for (size_t at = start; at > floor && unicode_is_space(unicode_previous(text, &at));)
        start = at;
    return MAX_OF(start, floor);
}

static size_t skip_spaces(span text, size_t end) {
    for (size_t at = end; at < text.size && unicode_is_space(unicode_next(text, &at));)
        end = at;
    return end;
}

static bool stays_text(const encoding *job, const added_row *token, const marked_text *source, size_t start,
                       size_t end) {
    bool special = job->tokenizer->section.token_flags[token->id] & TOKEN_SPECIAL;
    return (special && marked_text_next(source, start) < end) ||
           (token->flags & ADDED_SINGLE_WORD && touches_word(span_of_buffer(&source->text), start, end));
}

/* Takes the text from `start` to `end`, which is not empty, between two added tokens. */
typedef bool stretch_handler(encoding *job, size_t start, size_t end, bool at_start);

static bool cut_added_tokens(encoding *job, const spelling_set *tokens, const marked_text *source, bool at_start,
                             stretch_handler *handle) {
    span text = span_of_buffer(&source->text);
    size_t at = 0, done = 0, spaces_end = 0;
    for (const spelling *found; (found = spelling_set_find(tokens, text, &at));) {
        const added_row *token = found->token;
        size_t start = at, end = at + found->text.size;
        at = end; /* as in the tokenizers library, the search goes on inside spaces that a token has stripped */
        if (stays_text(job, token, source, start, end)) continue;
        if (token->flags & ADDED_STRIP_LEFT) start = skip_spaces_back(text, start, done);
        if (token->flags & ADDED_STRIP_RIGHT) end = spaces_end = skip_spaces(text, MAX_OF(end, spaces_end));
        if (done < start && !handle(job, done, start, at_start && done == 0)) return false;
        if (start < end) token_list_append(job->out, (int32_t)token->id);
        done = end;
    }
    return done == text.size || handle(job, done, text.size, at_start && done == 0);
}

static bool encode_normalized_stretch(encoding *job, size_t start, size_t end, bool at_start) {
    span text = span_slice(span_of_buffer(&job->normalized.text), start, end);
    return pre_tokenize(job, job->tokenizer->section.normalizer_steps, text, at_start);
}

/* Where marks still matter, it works from one to the next, to learn where each one lands. */
static bool normalize_stretch(encoding *job, size_t start, size_t end) {
    const tokenizer *self = job->tokenizer;
    marked_text *normalized = &job->normalized;
    marked_text_clear(normalized);
    for (size_t at = start; at < end;) {
        size_t next = self->has_normalized_special ? MIN_OF(marked_text_next(&job->input, at + 1), end) : end;
        if (marked_text_next(&job->input, at) == at) marked_text_add(normalized, normalized->text.size);
        span text = span_slice(span_of_buffer(&job->input.text), at, next);
        if (!rewrite_normalize(&self->section, text, at > start, &normalized->text, &job->growth, job->err))
            return false;
        at = next;
    }
    return true;
}

static bool encode_raw_stretch(encoding *job, size_t start, size_t end, bool at_start) {
    const spelling_set *tokens = &job->tokenizer->normalized_tokens;
    return normalize_stretch(job, start, end) &&
           cut_added_tokens(job, tokens, &job->normalized, at_start, encode_normalized_stretch);
}

static bool encode_input(encoding *job) {
    return cut_added_tokens(job, &job->tokenizer->raw_tokens, &job->input, true, encode_raw_stretch);
}

static bool encode_chat(encoding *job, span text) {
    bool ok = true;
    while (ok && text.size > 0) {
        marked_text_clear(&job->input);
        marks_read(&job->input, marks_take_part(&text));
        ok = encode_input(job);
    }
    return ok;
}

static bool encode_text(encoding *job, span text) {
    const tokenizer_section *section = &job->tokenizer->section;
    span_append(&job->input.text, text);
    token_list_extend(job->out, (const int32_t *)section->prefix_ids, section->prefix_count);
    if (!encode_input(job)) return false;
    token_list_extend(job->out, (const int32_t *)section->suffix_ids, section->suffix_count);
    return true;
}

bool tokenizer_encode(tokenizer *self, const char *text, size_t size, encode_mode mode, token_list *out, qerror *err) {
    if (size > MAX_TEXT_BYTES)
        return fail(err, "the text has %zu bytes, and the tokenizer takes at most %d", size, MAX_TEXT_BYTES);
    span input = {text, size};
    encoding job = {
        .tokenizer = self,
        .out = out,
        .err = err,
        .growth = growth_budget_for(input),
        .work_left = BASE_WORK + WORK_PER_BYTE * size,
    };
    size_t first = out->count;
    bool ok = mode == ENCODE_CHAT ? encode_chat(&job, input) : encode_text(&job, input);
    if (!ok) out->count = first;
    marked_text_free(&job.input);
    marked_text_free(&job.normalized);
    for (size_t i = 0; i < self->section.step_count; i++)
        buffer_free(&job.rewritten[i]);
    return ok;
}
