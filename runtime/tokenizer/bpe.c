#include "runtime/tokenizer/bpe.h"

#include "runtime/tokenizer/hash_index.h"
#include "runtime/tokenizer/unicode.h"

#include <stdlib.h>

#define NO_SYMBOL UINT32_MAX

enum { CACHE_SLOTS = 1 << 15, CACHE_WORD_BYTES = 26, CACHE_IDS = 9 };

/* 64 bytes. A new word replaces whatever its slot held. */
typedef struct {
    uint8_t size, count;
    char word[CACHE_WORD_BYTES];
    int32_t ids[CACHE_IDS];
} cache_slot;

/* A link in the word being merged. */
typedef struct {
    uint32_t id, previous, next;
    uint32_t merge; /* the row that joins it to the next symbol, or NO_ROW */
} symbol;

struct bpe {
    const tokenizer_section *section;
    hash_index merges, whole_words;
    cache_slot *cache;
    symbol *symbols;
    uint64_t *heap; /* rank << 32 | position, so that the least is the merge to make next */
    size_t symbol_count, symbol_capacity, heap_count, heap_capacity;
};

static uint64_t pair_key(uint32_t high, uint32_t low) {
    return (uint64_t)high << 32 | low;
}

bpe *bpe_open(const tokenizer_section *section) {
    bpe *model = must_alloc(1, sizeof *model);
    model->section = section;
    model->cache = must_alloc(CACHE_SLOTS, sizeof *model->cache);
    hash_index_init(&model->merges, section->merge_count);
    for (uint32_t row = 0; row < section->merge_count; row++)
        hash_index_add(&model->merges, pair_key(section->merges[row].left, section->merges[row].right), row);
    hash_index *words = &model->whole_words;
    hash_index_init(words, section->pieces.count);
    for (uint32_t id = 0; id < section->pieces.count; id++)
        if (section->token_flags[id] & TOKEN_WHOLE_WORD)
            hash_index_add(words, hash_index_key(words, string_list_get(&section->pieces, id)), id);
    return model;
}

void bpe_close(bpe *model) {
    if (!model) return;
    hash_index_free(&model->merges);
    hash_index_free(&model->whole_words);
    free(model->cache);
    free(model->symbols);
    free(model->heap);
    free(model);
}

/* Look-ups */

static uint32_t find_merge(const bpe *model, uint32_t left, uint32_t right) {
    const merge_row *merges = model->section->merges;
    uint32_t row = hash_index_first(&model->merges, pair_key(left, right));
    while (row != NO_ROW && (merges[row].left != left || merges[row].right != right))
        row = hash_index_next(&model->merges, row);
    return row;
}

static uint32_t find_whole_word(const bpe *model, span word, uint64_t key) {
    uint32_t id = hash_index_first(&model->whole_words, key);
    while (id != NO_ROW && !span_equals(string_list_get(&model->section->pieces, id), word))
        id = hash_index_next(&model->whole_words, id);
    return id;
}

static int compare_code(const void *code, const void *row) {
    return *(const int32_t *)code - (int32_t)((const character_row *)row)->code;
}

static uint32_t find_character(const tokenizer_section *section, int32_t code) {
    const character_row *row = bsearch(&code, section->characters, section->character_count, sizeof *row, compare_code);
    return row ? row->id : NO_TOKEN;
}

/* The first symbols */

static void add_symbol(bpe *model, uint32_t id) {
    uint32_t position = (uint32_t)model->symbol_count++;
    model->symbols[position] = (symbol){id, position ? position - 1 : NO_SYMBOL, position + 1, NO_ROW};
}

/* Adds nothing unless every byte has a token. */
static bool add_bytes(bpe *model, span bytes) {
    const uint32_t *byte_ids = model->section->byte_ids;
    for (size_t i = 0; i < bytes.size; i++)
        if (byte_ids[(uint8_t)bytes.data[i]] == NO_TOKEN) return false;
    for (size_t i = 0; i < bytes.size; i++)
        add_symbol(model, byte_ids[(uint8_t)bytes.data[i]]);
    return true;
}

/* As in the tokenizers library, an unknown token waits for the next known character, so fallback bytes overtake it;
 * and where there is no unknown token, what has no token is dropped. */
static void spell_word(bpe *model, span word) {
    const tokenizer_section *section = model->section;
    model->symbols = must_reserve(model->symbols, &model->symbol_capacity, word.size, sizeof *model->symbols);
    model->symbol_count = 0;
    bool unknown_waits = false;
    for (size_t at = 0; at < word.size;) {
        size_t start = at;
        uint32_t id = section->flags & TOKENIZER_BYTE_LEVEL ? section->byte_ids[(uint8_t)word.data[at++]]
                                                            : find_character(section, unicode_next(word, &at));
        if (id != NO_TOKEN) {
            if (unknown_waits) add_symbol(model, section->unknown_id);
            unknown_waits = false;
            add_symbol(model, id);
        } else if (!add_bytes(model, span_slice(word, start, at)) && section->unknown_id != NO_TOKEN) {
            if (unknown_waits && !(section->flags & TOKENIZER_FUSE_UNKNOWN)) add_symbol(model, section->unknown_id);
            unknown_waits = true;
        }
    }
    if (unknown_waits) add_symbol(model, section->unknown_id);
}

/* Merging */

static void heap_push(bpe *model, uint64_t entry) {
    uint64_t *heap = model->heap;
    size_t at = model->heap_count++;
    for (; at > 0 && heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static uint64_t heap_pop(bpe *model) {
    uint64_t *heap = model->heap;
    size_t count = --model->heap_count, at = 0;
    uint64_t least = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (last <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

static void offer_merge(bpe *model, uint32_t position) {
    symbol *left = &model->symbols[position];
    bool has_next = left->next < model->symbol_count;
    left->merge = has_next ? find_merge(model, left->id, model->symbols[left->next].id) : NO_ROW;
    if (left->merge != NO_ROW) heap_push(model, pair_key(model->section->merges[left->merge].rank, position));
}

static void merge_symbols(bpe *model) {
    const merge_row *merges = model->section->merges;
    /* Each merge takes one entry and offers two at most. */
    model->heap = must_reserve(model->heap, &model->heap_capacity, 2 * model->symbol_count, sizeof *model->heap);
    for (uint32_t position = 0; position < model->symbol_count; position++)
        offer_merge(model, position);
    while (model->heap_count > 0) {
        uint64_t entry = heap_pop(model);
        uint32_t rank = (uint32_t)(entry >> 32), position = (uint32_t)entry;
        symbol *left = &model->symbols[position];
        if (left->merge == NO_ROW || merges[left->merge].rank != rank) continue; /* one of the pair has merged since */
        symbol *right = &model->symbols[left->next];
        right->merge = NO_ROW;
        left->id = merges[left->merge].result;
        left->next = right->next;
        if (left->next < model->symbol_count) model->symbols[left->next].previous = position;
        if (left->previous != NO_SYMBOL) offer_merge(model, left->previous);
        offer_merge(model, position);
    }
}

static void encode_uncached(bpe *model, span word, uint64_t key, token_list *out) {
    uint32_t whole = find_whole_word(model, word, key);
    if (whole != NO_ROW) {
        token_list_append(out, (int32_t)whole);
        return;
    }
    spell_word(model, word);
    merge_symbols(model);
    for (uint32_t position = 0; position < model->symbol_count; position = model->symbols[position].next)
        token_list_append(out, (int32_t)model->symbols[position].id);
}

void bpe_encode(bpe *model, span word, token_list *out) {
    uint64_t key = hash_index_key(&model->whole_words, word);
    cache_slot *slot = &model->cache[key % CACHE_SLOTS];
    if (span_equals((span){slot->word, slot->size}, word)) {
        for (size_t i = 0; i < slot->count; i++)
            token_list_append(out, slot->ids[i]);
        return;
    }
    size_t first = out->count;
    encode_uncached(model, word, key, out);
    if (word.size > CACHE_WORD_BYTES || out->count - first > CACHE_IDS) return;
    slot->size = (uint8_t)word.size;
    slot->count = (uint8_t)(out->count - first);
    memcpy(slot->word, word.data, word.size);
    for (size_t i = 0; i < slot->count; i++)
        slot->ids[i] = out->ids[first + i];
}
