/* The "tokenizer" section of SPEC.md, in memory. An importer fills one and writes it; the tokenizer reads it. */
#pragma once

#include "common/memory.h"
#include "runtime/tokenizer/span.h"

#define NO_TOKEN UINT32_MAX

enum {
    BYTE_VALUES = 256,
    TOKENIZER_MAX_TOKENS = 1 << 22,
    TOKENIZER_MAX_MERGES = 1 << 23,
    TOKENIZER_MAX_ADDED = 1 << 18,
    TOKENIZER_MAX_STEPS = 32,
    TOKENIZER_MAX_FRAME_TOKENS = 16,   /* before a text, and again after it */
    TOKENIZER_MAX_SPELLING = 256,      /* bytes of an added token, or of a step's literal text */
    TOKENIZER_MAX_PATTERN = 16 * 1024, /* bytes of a regular expression */
};

enum {
    TOKENIZER_BYTE_LEVEL = 1,   /* a word starts as bytes, not as characters */
    TOKENIZER_FUSE_UNKNOWN = 2, /* a run of unknown characters gives one token */
    TOKENIZER_STRIP_SPACE = 4,
    TOKENIZER_ALL_FLAGS = 7,
};

enum {
    TOKEN_SPECIAL = 1,
    TOKEN_WHOLE_WORD = 2, /* a word that equals its piece becomes this token, whatever the merges say */
    TOKEN_ALL_FLAGS = 3,
};

enum {
    ADDED_NORMALIZED = 1,
    ADDED_STRIP_LEFT = 2,
    ADDED_STRIP_RIGHT = 4,
    ADDED_SINGLE_WORD = 8,
    ADDED_NORMAL_FORM = 16, /* with ADDED_NORMALIZED: the spelling is searched for as it is */
    ADDED_ALL_FLAGS = 31,
};

typedef enum { STEP_NFC, STEP_REPLACE, STEP_PREPEND, STEP_SPLIT, STEP_KINDS } step_kind;

typedef enum { PREPEND_ALWAYS, PREPEND_IF_MISSING, PREPEND_AT_START_IF_MISSING, PREPEND_MODES } prepend_mode;

typedef enum {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
    SPLIT_MODES,
} split_mode;

/* The rows below are laid out as in the file. `text`, `replacement` and `spelling` are indices into `texts`. */

typedef struct {
    uint32_t kind, mode, invert, text, replacement;
} step_row;

typedef struct {
    uint32_t id, flags, spelling;
} added_row;

typedef struct {
    uint32_t code, id;
} character_row;

typedef struct {
    uint32_t left, right, result;
    uint32_t rank; /* the lowest is made first; merges may share one */
} merge_row;

/* Numbered strings. A zeroed list is empty. */
typedef struct {
    buffer bytes;
    uint32_t *ends;
    size_t count, capacity;
} string_list;

/* Returns the new string's index. */
uint32_t string_list_add(string_list *list, span text);

static inline span string_list_get(const string_list *list, size_t index) {
    return span_slice(span_of_buffer(&list->bytes), index ? list->ends[index - 1] : 0, list->ends[index]);
}

/* A zeroed section is empty. Its tables are allocated from `pool`. */
typedef struct {
    arena pool;
    uint32_t flags, unknown_id;
    uint32_t normalizer_steps; /* the first steps normalize, and the others pre-tokenize */
    uint32_t byte_ids[BYTE_VALUES];
    string_list pieces, texts; /* pieces: what each id decodes to */
    uint8_t *token_flags;      /* one a piece */
    step_row *steps;
    added_row *added;
    character_row *characters; /* by ascending code */
    merge_row *merges;
    uint32_t *prefix_ids, *suffix_ids;
    size_t step_count, added_count, character_count, merge_count, prefix_count, suffix_count;
} tokenizer_section;

void tokenizer_section_write(const tokenizer_section *section, buffer *out);

/* Fills a zeroed section, and checks all of it but the regular expressions. Free it after a failure too. */
bool tokenizer_section_read(tokenizer_section *section, const void *bytes, size_t size, qerror *err);

void tokenizer_section_free(tokenizer_section *section);
