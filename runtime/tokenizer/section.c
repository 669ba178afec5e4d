#include "runtime/tokenizer/section.h"

#include "common/text.h"

#include <stdlib.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows are copied as they lie in memory");

enum {
    SECTION_VERSION = 1,
    MAX_TEXTS = TOKENIZER_MAX_ADDED + 2 * TOKENIZER_MAX_STEPS,
    MAX_CODE_POINT = 0x10ffff,
};

typedef struct {
    uint32_t version, flags, unknown_id, normalizer_steps;
} section_header;

uint32_t string_list_add(string_list *list, span text) {
    span_append(&list->bytes, text);
    list->ends = must_reserve(list->ends, &list->capacity, list->count + 1, sizeof *list->ends);
    list->ends[list->count] = (uint32_t)list->bytes.size;
    return (uint32_t)list->count++;
}

void tokenizer_section_free(tokenizer_section *section) {
    buffer_free(&section->pieces.bytes);
    buffer_free(&section->texts.bytes);
    free(section->pieces.ends);
    free(section->texts.ends);
    arena_free(&section->pool);
}

/* Writing */

/* The first byte of every row, then the second of every row, and so on: like bytes together compress well. */
static void write_table(buffer *out, const void *rows, size_t count, size_t row_size) {
    uint32_t stored_count = (uint32_t)count;
    buffer_append(out, &stored_count, sizeof stored_count);
    char *planes = buffer_extend(out, count * row_size);
    for (size_t plane = 0; plane < row_size; plane++)
        for (size_t row = 0; row < count; row++)
            planes[plane * count + row] = ((const char *)rows)[row * row_size + plane];
}

static void write_strings(buffer *out, const string_list *list) {
    uint32_t *sizes = must_alloc(list->count, sizeof *sizes);
    for (size_t i = 0; i < list->count; i++)
        sizes[i] = (uint32_t)string_list_get(list, i).size;
    write_table(out, sizes, list->count, sizeof *sizes);
    span_append(out, span_of_buffer(&list->bytes));
    free(sizes);
}

/* Results and ranks mostly rise by 0 or 1 from row to row, so their differences are stored. */
static void write_merges(buffer *out, const merge_row *merges, size_t count) {
    merge_row *stored = must_alloc(count, sizeof *stored);
    for (size_t i = 0; i < count; i++) {
        stored[i] = merges[i];
        stored[i].result -= i ? merges[i - 1].result : 0;
        stored[i].rank -= i ? merges[i - 1].rank : 0;
    }
    write_table(out, stored, count, sizeof *stored);
    free(stored);
}

void tokenizer_section_write(const tokenizer_section *section, buffer *out) {
    section_header header = {SECTION_VERSION, section->flags, section->unknown_id, section->normalizer_steps};
    buffer_append(out, &header, sizeof header);
    buffer_append(out, section->byte_ids, sizeof section->byte_ids);
    write_strings(out, &section->pieces);
    buffer_append(out, section->token_flags, section->pieces.count);
    write_strings(out, &section->texts);
    write_table(out, section->steps, section->step_count, sizeof(step_row));
    write_table(out, section->added, section->added_count, sizeof(added_row));
    write_table(out, section->characters, section->character_count, sizeof(character_row));
    write_merges(out, section->merges, section->merge_count);
    write_table(out, section->prefix_ids, section->prefix_count, sizeof(uint32_t));
    write_table(out, section->suffix_ids, section->suffix_count, sizeof(uint32_t));
}

/* Reading */

/* After the first failure, every read gives nothing and leaves the message alone. */
typedef struct {
    span rest;
    arena *pool;
    bool ok;
    qerror *err;
} reader;

static const char *take(reader *in, size_t size, const char *what) {
    if (in->ok && size > in->rest.size) in->ok = fail(in->err, "it ends inside the %s", what);
    if (!in->ok) return NULL;
    in->rest = span_slice(in->rest, size, in->rest.size);
    return in->rest.data - size;
}

static void read_bytes(reader *in, void *out, size_t size, const char *what) {
    const char *bytes = take(in, size, what);
    if (in->ok) memcpy(out, bytes, size);
}

/* `row_size` is a multiple of 4. */
static void *read_table(reader *in, size_t *count, size_t row_size, uint32_t max_count, const char *what) {
    uint32_t rows = 0;
    read_bytes(in, &rows, sizeof rows, what);
    if (rows > max_count) in->ok = fail(in->err, "%u %s are more than the limit of %u", rows, what, max_count);
    const uint8_t *planes = (const uint8_t *)take(in, rows * row_size, what);
    size_t fields = row_size / sizeof(uint32_t), stride = planes ? rows : 0;
    uint32_t *table = arena_alloc(in->pool, stride, row_size);
    for (size_t field = 0; field < fields; field++) {
        for (size_t row = 0; row < stride; row++) {
            const uint8_t *low = planes + 4 * field * stride + row;
            table[row * fields + field] = (uint32_t)low[0] | (uint32_t)low[stride] << 8 |
                                          (uint32_t)low[2 * stride] << 16 | (uint32_t)low[3 * stride] << 24;
        }
    }
    *count = stride;
    return table;
}

static void read_strings(reader *in, string_list *list, uint32_t max_count, const char *what) {
    const uint32_t *sizes = read_table(in, &list->count, sizeof *sizes, max_count, what);
    list->ends = must_reserve(NULL, &list->capacity, list->count, sizeof *list->ends);
    size_t total = 0;
    for (size_t i = 0; i < list->count; i++) {
        total += sizes[i];
        list->ends[i] = (uint32_t)total;
    }
    const char *bytes = take(in, total, what);
    if (bytes) buffer_append(&list->bytes, bytes, total);
}

static bool read_tables(tokenizer_section *section, span bytes, qerror *err) {
    reader in = {bytes, &section->pool, true, err};
    section_header header = {0};
    read_bytes(&in, &header, sizeof header, "header");
    if (in.ok && header.version != SECTION_VERSION)
        return fail(err, "its version is %u, and this release reads %d", header.version, SECTION_VERSION);
    section->flags = header.flags;
    section->unknown_id = header.unknown_id;
    section->normalizer_steps = header.normalizer_steps;
    read_bytes(&in, section->byte_ids, sizeof section->byte_ids, "byte tokens");
    read_strings(&in, &section->pieces, TOKENIZER_MAX_TOKENS, "tokens");
    section->token_flags = arena_alloc(&section->pool, section->pieces.count, 1);
    read_bytes(&in, section->token_flags, section->pieces.count, "token flags");
    read_strings(&in, &section->texts, MAX_TEXTS, "texts");
    section->steps = read_table(&in, &section->step_count, sizeof(step_row), TOKENIZER_MAX_STEPS, "steps");
    section->added = read_table(&in, &section->added_count, sizeof(added_row), TOKENIZER_MAX_ADDED, "added tokens");
    section->characters =
        read_table(&in, &section->character_count, sizeof(character_row), MAX_CODE_POINT + 1, "characters");
    section->merges = read_table(&in, &section->merge_count, sizeof(merge_row), TOKENIZER_MAX_MERGES, "merges");
    section->prefix_ids =
        read_table(&in, &section->prefix_count, sizeof(uint32_t), TOKENIZER_MAX_FRAME_TOKENS, "leading tokens");
    section->suffix_ids =
        read_table(&in, &section->suffix_count, sizeof(uint32_t), TOKENIZER_MAX_FRAME_TOKENS, "trailing tokens");
    for (size_t i = 1; i < section->merge_count; i++) {
        section->merges[i].result += section->merges[i - 1].result;
        section->merges[i].rank += section->merges[i - 1].rank;
    }
    return in.ok && (in.rest.size == 0 || fail(err, "%zu bytes follow its last table", in.rest.size));
}

/* Checking */

static bool check_id(const tokenizer_section *section, uint32_t id, const char *owner, qerror *err) {
    return id < section->pieces.count ||
           fail(err, "%s has id %u, but there are %zu tokens", owner, id, section->pieces.count);
}

static bool check_optional_id(const tokenizer_section *section, uint32_t id, const char *owner, qerror *err) {
    return id == NO_TOKEN || check_id(section, id, owner, err);
}

static bool check_text(const tokenizer_section *section, uint32_t index, size_t min, size_t max, qerror *err) {
    if (index >= section->texts.count) return fail(err, "there is no text %u", index);
    span text = string_list_get(&section->texts, index);
    if (text.size < min || text.size > max)
        return fail(err, "its text has %zu bytes; expected %zu to %zu", text.size, min, max);
    return text_valid_utf8(text.data, text.size) == text.size || fail(err, "its text is not valid UTF-8");
}

static bool check_step(const tokenizer_section *section, const step_row *step, bool normalizes, qerror *err) {
    static const struct {
        uint32_t modes, min_text, max_text, max_replacement;
    } rules[STEP_KINDS] = {
        [STEP_NFC] = {1, 0, 0, 0},
        [STEP_REPLACE] = {1, 1, TOKENIZER_MAX_SPELLING, TOKENIZER_MAX_SPELLING},
        [STEP_PREPEND] = {PREPEND_MODES, 0, TOKENIZER_MAX_SPELLING, 0},
        [STEP_SPLIT] = {SPLIT_MODES, 1, TOKENIZER_MAX_PATTERN, 0},
    };
    if (step->kind >= STEP_KINDS) return fail(err, "unknown kind %u", step->kind);
    bool splits = step->kind == STEP_SPLIT;
    if (step->mode >= rules[step->kind].modes || step->invert > splits) return fail(err, "unknown mode");
    if (normalizes && (splits || step->mode)) return fail(err, "it cannot be part of a normalizer");
    return check_text(section, step->text, rules[step->kind].min_text, rules[step->kind].max_text, err) &&
           check_text(section, step->replacement, 0, rules[step->kind].max_replacement, err);
}

static bool check_pipeline(const tokenizer_section *section, qerror *err) {
    if (section->flags > TOKENIZER_ALL_FLAGS) return fail(err, "unknown flags 0x%x", section->flags);
    if (section->normalizer_steps > section->step_count) return fail(err, "it has fewer steps than its normalizer");
    for (size_t i = 0; i < section->step_count; i++)
        if (!check_step(section, &section->steps[i], i < section->normalizer_steps, err))
            return fail_in(err, "step %zu", i);
    for (size_t i = 0; i < section->added_count; i++) {
        const added_row *added = &section->added[i];
        if (!check_id(section, added->id, "an added token", err)) return false;
        if (added->flags > ADDED_ALL_FLAGS) return fail(err, "added token %u has unknown flags", added->id);
        if (!check_text(section, added->spelling, 1, TOKENIZER_MAX_SPELLING, err))
            return fail_in(err, "added token %u", added->id);
    }
    for (size_t i = 0; i < section->prefix_count; i++)
        if (!check_id(section, section->prefix_ids[i], "a leading token", err)) return false;
    for (size_t i = 0; i < section->suffix_count; i++)
        if (!check_id(section, section->suffix_ids[i], "a trailing token", err)) return false;
    return true;
}

static bool check_model(const tokenizer_section *section, qerror *err) {
    if (section->pieces.count == 0) return fail(err, "it has no tokens");
    if (!check_optional_id(section, section->unknown_id, "the unknown token", err)) return false;
    for (size_t id = 0; id < section->pieces.count; id++)
        if (section->token_flags[id] > TOKEN_ALL_FLAGS) return fail(err, "token %zu has unknown flags", id);
    for (size_t byte = 0; byte < BYTE_VALUES; byte++)
        if (!check_optional_id(section, section->byte_ids[byte], "a byte token", err)) return false;
    for (size_t i = 0; i < section->character_count; i++) {
        const character_row *character = &section->characters[i];
        if (character->code > MAX_CODE_POINT || (i > 0 && character->code <= character[-1].code))
            return fail(err, "its characters are not ascending code points");
        if (!check_id(section, character->id, "a character", err)) return false;
    }
    uint32_t highest = 0;
    for (size_t i = 0; i < section->merge_count; i++) {
        const merge_row *merge = &section->merges[i];
        highest = MAX_OF(highest, MAX_OF(merge->result, MAX_OF(merge->left, merge->right)));
    }
    return check_id(section, highest, "a merge", err);
}

bool tokenizer_section_read(tokenizer_section *section, const void *bytes, size_t size, qerror *err) {
    if (size > UINT32_MAX) return fail(err, "it is larger than 4 GB");
    return read_tables(section, (span){bytes, size}, err) && check_model(section, err) && check_pipeline(section, err);
}
