/* SentencePiece's tokenizer.model: the message ModelProto of its sentencepiece_model.proto. */
#include "common/text.h"
#include "quantize/protobuf.h"
#include "quantize/tokenizer_import.h"
#include "runtime/tokenizer/unicode.h"

#include <math.h>
#include <stdlib.h>

enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3, MODEL_DENORMALIZER = 5 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TYPE_NORMAL = 1, TYPE_UNKNOWN, TYPE_CONTROL, TYPE_USER_DEFINED, TYPE_UNUSED, TYPE_BYTE };
enum { ALGORITHM_UNIGRAM = 1, ALGORITHM_BPE = 2 };

typedef enum {
    ALGORITHM,
    SPACE_AS_SUFFIX,
    BYTE_FALLBACK,
    BOS_ID,
    EOS_ID,
    CHARACTER_MAP,
    DUMMY_PREFIX,
    SQUEEZES_SPACES,
    ESCAPES_SPACES,
    DECODING_MAP,
    SETTINGS
} setting;

#define ANY UINT64_MAX

/* The value of a string of bytes is its size. */
static const struct {
    uint64_t message, number;
    wire_type type;
    uint64_t by_default, implemented;
    const char *refusal;
} settings[SETTINGS] = {
    [ALGORITHM] = {MODEL_TRAINER, 3, WIRE_VARINT, ALGORITHM_UNIGRAM, ALGORITHM_BPE, "a model_type other than BPE"},
    [SPACE_AS_SUFFIX] = {MODEL_TRAINER, 24, WIRE_VARINT, false, false, "treat_whitespace_as_suffix"},
    [BYTE_FALLBACK] = {MODEL_TRAINER, 35, WIRE_VARINT, false, ANY, NULL},
    [BOS_ID] = {MODEL_TRAINER, 41, WIRE_VARINT, 1, ANY, NULL},
    [EOS_ID] = {MODEL_TRAINER, 42, WIRE_VARINT, 2, ANY, NULL},
    [CHARACTER_MAP] = {MODEL_NORMALIZER, 2, WIRE_BYTES, 0, 0, "a normalizer's precompiled_charsmap"},
    [DUMMY_PREFIX] = {MODEL_NORMALIZER, 3, WIRE_VARINT, true, ANY, NULL},
    [SQUEEZES_SPACES] = {MODEL_NORMALIZER, 4, WIRE_VARINT, true, false, "remove_extra_whitespaces"},
    [ESCAPES_SPACES] = {MODEL_NORMALIZER, 5, WIRE_VARINT, true, true, "a model without escape_whitespaces"},
    [DECODING_MAP] = {MODEL_DENORMALIZER, 2, WIRE_BYTES, 0, 0, "a denormalizer's precompiled_charsmap"},
};

typedef struct {
    span text;
    float score;
    uint64_t type;
} piece;

typedef struct {
    piece *pieces; /* by id */
    size_t count, capacity;
    uint64_t values[SETTINGS];
    bool has_trainer, has_normalizer;
} model_file;

/* Parsing */

static bool parse_piece(span message, piece *entry, qerror *err) {
    *entry = (piece){span_of_text(""), .type = TYPE_NORMAL};
    for (protobuf_field field; message.size > 0;) {
        if (!protobuf_take(&message, &field, err)) return false;
        if (field.number == PIECE_TEXT) {
            if (!protobuf_expect(&field, WIRE_BYTES, err)) return false;
            entry->text = field.bytes;
        } else if (field.number == PIECE_SCORE) {
            if (!protobuf_expect(&field, WIRE_FIXED32, err)) return false;
            memcpy(&entry->score, field.bytes.data, sizeof entry->score);
        } else if (field.number == PIECE_TYPE) {
            if (!protobuf_expect(&field, WIRE_VARINT, err)) return false;
            entry->type = field.value;
        }
    }
    span text = entry->text;
    if (!text.size || text_valid_utf8(text.data, text.size) < text.size || memchr(text.data, '\0', text.size))
        return fail(err, "its text is empty or not UTF-8");
    if (entry->type < TYPE_NORMAL || entry->type > TYPE_BYTE) return fail(err, "its type is unknown");
    return !isnan(entry->score) || fail(err, "its score is not a number");
}

static bool parse_next_piece(model_file *file, span message, qerror *err) {
    if (file->count == TOKENIZER_MAX_TOKENS) return fail(err, "more than %d pieces", TOKENIZER_MAX_TOKENS);
    file->pieces = must_reserve(file->pieces, &file->capacity, file->count + 1, sizeof *file->pieces);
    size_t index = file->count++;
    return parse_piece(message, &file->pieces[index], err) || fail_in(err, "piece %zu", index);
}

static bool parse_settings(model_file *file, uint64_t message_number, span message, qerror *err) {
    file->has_trainer |= message_number == MODEL_TRAINER;
    file->has_normalizer |= message_number == MODEL_NORMALIZER;
    for (protobuf_field field; message.size > 0;) {
        if (!protobuf_take(&message, &field, err)) return false;
        for (setting i = 0; i < SETTINGS; i++) {
            if (settings[i].message != message_number || settings[i].number != field.number) continue;
            if (!protobuf_expect(&field, settings[i].type, err)) return false;
            file->values[i] = field.type == WIRE_BYTES ? field.bytes.size : field.value;
        }
    }
    return true;
}

static bool parse_file(model_file *file, span message, qerror *err) {
    for (setting i = 0; i < SETTINGS; i++)
        file->values[i] = settings[i].by_default;
    for (protobuf_field field; message.size > 0;) {
        if (!protobuf_take(&message, &field, err)) return false;
        if (field.number > MODEL_DENORMALIZER) continue;
        if (!protobuf_expect(&field, WIRE_BYTES, err) ||
            !(field.number == MODEL_PIECE ? parse_next_piece(file, field.bytes, err)
                                          : parse_settings(file, field.number, field.bytes, err)))
            return false;
    }
    return (file->has_trainer && file->has_normalizer) || fail(err, "it ends before its settings");
}

static bool fail_as_damaged(qerror *err) {
    qerror cause = *err;
    return fail(err, "not a whole SentencePiece model (%s); download it again", cause.message);
}

/* Importing */

static bool refuse_unknown_settings(const model_file *file, qerror *err) {
    for (setting i = 0; i < SETTINGS; i++)
        if (settings[i].implemented != ANY && file->values[i] != settings[i].implemented)
            return fail(err, "this release does not implement %s", settings[i].refusal);
    return true;
}

/* The library finds user-defined pieces in the normalized text, and never merges them. It finds no control piece at
 * all, but a chat template can ask for one only by its spelling. */
static bool import_piece(tokenizer_draft *draft, const piece *entry, uint32_t id, qerror *err) {
    if (entry->type == TYPE_UNUSED) return fail(err, "this release does not implement pieces of the type UNUSED");
    if (!draft_add_token(draft, entry->text, id, entry->type == TYPE_NORMAL, err)) return false;
    if (entry->type == TYPE_USER_DEFINED) draft_mark_added(draft, id, ADDED_NORMALIZED | ADDED_NORMAL_FORM, false);
    if (entry->type == TYPE_CONTROL || entry->type == TYPE_UNKNOWN) draft_mark_added(draft, id, 0, true);
    if (entry->type == TYPE_UNKNOWN) draft->section.unknown_id = id;
    return true;
}

/* The library joins texts and we join ids, so each character needs one. Its trainer sees to that. */
static bool check_characters(const tokenizer_draft *draft, span text, qerror *err) {
    for (size_t start = 0, end = 0; end < text.size; start = end) {
        unicode_next(text, &end);
        if (draft_find(draft, span_slice(text, start, end)) == NO_TOKEN)
            return fail(err, "this release implements no piece with a character that is not a piece itself");
    }
    return true;
}

static bool import_merges(tokenizer_draft *draft, const model_file *file, qerror *err) {
    scored_token *normal = must_alloc(file->count, sizeof *normal);
    size_t count = 0;
    bool ok = true;
    for (uint32_t id = 0; ok && id < file->count; id++) {
        if (file->pieces[id].type != TYPE_NORMAL) continue;
        normal[count++] = (scored_token){id, file->pieces[id].score};
        ok = check_characters(draft, file->pieces[id].text, err) || fail_in(err, "piece %u", id);
    }
    ok = ok && draft_derive_merges(draft, normal, count, err);
    free(normal);
    return ok;
}

/* A model without the token has -1. */
static uint32_t id_setting(const model_file *file, setting which) {
    return file->values[which] < file->count ? (uint32_t)file->values[which] : NO_TOKEN;
}

static bool import_file(tokenizer_draft *draft, const model_file *file, bool allows_prefix, qerror *err) {
    for (uint32_t id = 0; id < file->count; id++)
        if (!import_piece(draft, &file->pieces[id], id, err)) return fail_in(err, "piece %u", id);
    if (draft->section.unknown_id == NO_TOKEN) return fail(err, "it has no piece of the type UNKNOWN");
    draft->decoding.byte_fallback = file->values[BYTE_FALLBACK];
    draft_find_alphabet(draft, draft->decoding.byte_fallback);
    draft->bos_id = id_setting(file, BOS_ID);
    draft->eos_id = id_setting(file, EOS_ID);
    draft->adds_bos = true;
    bool dummy_prefix = allows_prefix && file->values[DUMMY_PREFIX];
    return import_merges(draft, file, err) &&
           import_sentencepiece_pipeline(&draft->section, &draft->decoding, dummy_prefix, err);
}

bool import_sentencepiece(tokenizer_draft *draft, span bytes, bool allows_prefix, qerror *err) {
    model_file file = {0};
    bool ok = (parse_file(&file, bytes, err) || fail_as_damaged(err)) && refuse_unknown_settings(&file, err) &&
              import_file(draft, &file, allows_prefix, err);
    free(file.pieces);
    return ok;
}
