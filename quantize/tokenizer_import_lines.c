/* The tokenizer files that are lines of text: merges.txt, and tiktoken's tokenizer.model. */
#include "common/text.h"
#include "quantize/tokenizer_import.h"

#include <ctype.h>
#include <stdlib.h>

enum { LLAMA3_SPECIAL_TOKENS = 256 };

typedef bool line_reader(tokenizer_draft *draft, span line, qerror *err);

/* Passes over a byte order mark, carriage returns at the ends of lines, and empty lines. */
static bool read_lines(tokenizer_draft *draft, span text, line_reader *read_line, qerror *err) {
    for (size_t start = text_bom_bytes(text.data, text.size), number = 1; start < text.size; number++) {
        span line = span_slice(text, start, span_find(text, start, span_of_text("\n")));
        start += line.size + 1;
        while (line.size && line.data[line.size - 1] == '\r')
            line.size--;
        if (line.size && !read_line(draft, line, err)) return fail_in(err, "line %zu", number);
    }
    return true;
}

bool import_merges_text(tokenizer_draft *draft, span text, qerror *err) {
    size_t lines = 0;
    for (size_t at = 0; at < text.size; at++)
        lines += text.data[at] == '\n';
    if (lines > TOKENIZER_MAX_MERGES) return fail(err, "it has more than %d lines", TOKENIZER_MAX_MERGES);
    return read_lines(draft, text, draft_add_merge_line, err) &&
           (draft->section.merge_count || fail(err, "it has no merges; download it again"));
}

/* tiktoken: on each line a token's bytes in base64, and its rank, which is also its id. */

static bool decode_base64(span text, buffer *bytes) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    if (text.size == 0 || text.size % 4) return false;
    for (int padding = 0; padding < 2; padding++)
        text.size -= text.data[text.size - 1] == '=';
    uint32_t bits = 0;
    for (size_t i = 0; i < text.size; i++) {
        const char *digit = memchr(digits, text.data[i], sizeof digits - 1);
        if (!digit) return false;
        bits = bits << 6 | (uint32_t)(digit - digits);
        if (i % 4) *buffer_extend(bytes, 1) = (char)(bits >> (6 - 2 * (i % 4)));
    }
    return true;
}

/* A rank past the limit on ids reads as that limit. */
static bool parse_rank(span text, uint32_t *rank) {
    *rank = 0;
    for (size_t i = 0; i < text.size; i++) {
        if (!isdigit((unsigned char)text.data[i])) return false;
        *rank = MIN_OF(10 * *rank + (uint32_t)(text.data[i] - '0'), TOKENIZER_MAX_TOKENS);
    }
    return text.size > 0;
}

static bool read_ranked_token(tokenizer_draft *draft, span line, qerror *err) {
    size_t space = span_find(line, 0, span_of_text(" "));
    buffer bytes = {0}, spelling = {0};
    uint32_t rank = 0;
    bool ok = (space < line.size && decode_base64(span_slice(line, 0, space), &bytes) &&
               parse_rank(span_slice(line, space + 1, line.size), &rank)) ||
              fail(err, "expected a token in base64 and its rank, as tiktoken writes them; download the file again");
    draft_spell_bytes(span_of_buffer(&bytes), &spelling);
    ok = ok && draft_add_token(draft, span_of_buffer(&spelling), rank, true, err);
    buffer_free(&bytes);
    buffer_free(&spelling);
    return ok;
}

static bool derive_merges(tokenizer_draft *draft, qerror *err) {
    scored_token *tokens = must_alloc(draft->id_limit, sizeof *tokens);
    size_t count = 0;
    for (uint32_t id = 0; id < draft->id_limit; id++)
        if (draft->tokens[id].in_model) tokens[count++] = (scored_token){id, -(double)id};
    bool ok = draft_derive_merges(draft, tokens, count, err);
    free(tokens);
    return ok;
}

/* The file does not say how words are cut, so that is Llama 3's way. */
bool import_tiktoken(tokenizer_draft *draft, span text, qerror *err) {
    if (!import_byte_level_pipeline(&draft->section, false, false, GPT4_PATTERN("\\p{N}{1,3}"), err) ||
        !read_lines(draft, text, read_ranked_token, err))
        return false;
    draft_find_alphabet(draft, false);
    if (draft_lacks_a_byte(draft)) return fail(err, "some of the 256 bytes have no token; download the file again");
    draft->ignore_merges = true;
    draft->adds_bos = true;
    return derive_merges(draft, err);
}

/* The names are those of Llama 3.1 and later. Llama 3 has the same ids for the ones that it uses. */
bool import_llama3_special_tokens(tokenizer_draft *draft, qerror *err) {
    static const char *const names[LLAMA3_SPECIAL_TOKENS] = {
        [0] = "begin_of_text",   [1] = "end_of_text",   [4] = "finetune_right_pad_id",
        [6] = "start_header_id", [7] = "end_header_id", [8] = "eom_id",
        [9] = "eot_id",          [10] = "python_tag",
    };
    uint32_t first = draft->id_limit;
    arena *pool = &draft->section.pool;
    for (uint32_t i = 0, reserved = 0; i < LLAMA3_SPECIAL_TOKENS; i++) {
        const char *spelling = names[i] ? arena_format(pool, "<|%s|>", names[i])
                                        : arena_format(pool, "<|reserved_special_token_%u|>", reserved++);
        if (!draft_add_token(draft, span_of_text(spelling), first + i, false, err)) return false;
        draft_mark_added(draft, first + i, 0, true);
    }
    draft->bos_id = first;
    draft->eos_id = first + 1;
    return true;
}
