#include "quantize/calibration_text.h"

#include "common/text_file.h"
#include "runtime/chat.h"

#include <string.h>
#include <strings.h>

#define MAX_FILE_BYTES ((size_t)1 << 30)
#define BLANKS " \t\n"

/* Of a large file, only every few stretches are tokenized: still many times the tokens that are wanted. */
enum { STRETCH_BYTES = 16 << 10, AMPLE_BYTES_A_TOKEN = 64, MIN_AMPLE_BYTES = 2 << 20, MAX_AMPLE_BYTES = 60 << 20 };

typedef struct {
    const text_tools *tools;
    chat chat;
    token_list tokens;
    size_t stride; /* between the stretches that are used */
} corpus;

static bool is_used(const corpus *text, size_t offset) {
    return offset / STRETCH_BYTES % text->stride == 0;
}

static bool add_plain_text(corpus *text, const buffer *file, qerror *err) {
    buffer used = {0};
    for (size_t at = 0, size; at < file->size; at += size) {
        size = strcspn(file->data + at, " \n") + 1; /* by words, since some files have no line ends */
        if (is_used(text, at)) buffer_append(&used, file->data + at, MIN_OF(size, file->size - at));
    }
    bool ok = tokenizer_encode(text->tools->tokenizer, used.data, used.size, ENCODE_TEXT, &text->tokens, err);
    buffer_free(&used);
    return ok;
}

static bool add_document(corpus *text, const char *document, qerror *err) {
    if (!document[strspn(document, BLANKS)]) return true;
    buffer separated = {0};
    buffer_printf(&separated, "%s\n\n", document);
    bool ok = tokenizer_encode(text->tools->tokenizer, separated.data, separated.size, ENCODE_TEXT, &text->tokens, err);
    buffer_free(&separated);
    return ok;
}

/* A string, or a list of parts of which those with a "text" count. A tool call has none. */
static bool add_message(chat *conversation, const cJSON *message, qerror *err) {
    const char *role;
    const cJSON *content = json_member(message, "content"), *part;
    if (!json_need_text(message, "role", &role, err)) return false;
    if (content && !cJSON_IsString(content) && !cJSON_IsArray(content))
        return fail(err, "\"content\" must be a string or a list of parts");
    buffer words = {0};
    buffer_append_text(&words, json_text(message, "content") ? json_text(message, "content") : "");
    cJSON_ArrayForEach(part, content) {
        if (json_text(part, "text")) buffer_append_text(&words, json_text(part, "text"));
    }
    chat_add(conversation, role, words.data);
    buffer_free(&words);
    return true;
}

static bool add_conversation(corpus *text, const cJSON *messages, qerror *err) {
    const text_tools *tools = text->tools;
    if (!cJSON_IsArray(messages)) return fail(err, "\"messages\" must be a list");
    if (!tools->chat_section)
        return fail(err, "\"messages\" need a chat template, and the model has none; give \"text\" instead");
    if (!text->chat.template && !chat_open(&text->chat, tools->chat_section, "the model", tools->tokenizer, err))
        return false;
    chat_truncate(&text->chat, 0);
    const cJSON *message;
    cJSON_ArrayForEach(message, messages) {
        if (!add_message(&text->chat, message, err)) return fail_in(err, "message %d", chat_length(&text->chat) + 1);
    }
    return !messages->child || chat_encode(&text->chat, CHAT_IS_OVER, &text->tokens, err);
}

static bool add_record(corpus *text, const cJSON *record, qerror *err) {
    if (json_member(record, "messages")) return add_conversation(text, json_member(record, "messages"), err);
    const char *document = cJSON_IsString(record) ? record->valuestring : json_text(record, "text");
    return document ? add_document(text, document, err)
                    : fail(err, "expected an object with a string \"text\" or a list of \"messages\"");
}

static bool add_lines(corpus *text, const buffer *file, qerror *err) {
    for (size_t at = 0, size, line = 1; at < file->size; at += size + 1, line++) {
        size = strcspn(file->data + at, "\n");
        if (!is_used(text, at) || strspn(file->data + at, " \t") == size) continue;
        cJSON *record = json_parse_line(file->data + at, size, line, err);
        bool ok = record && (add_record(text, record, err) || fail_in(err, "line %zu", line));
        cJSON_Delete(record);
        if (!ok) return false;
    }
    return true;
}

/* One record, or a list of them. */
static bool add_json(corpus *text, const buffer *file, qerror *err) {
    if (file->size > JSON_MAX_FILE_BYTES)
        return fail(err, "one JSON value may take %s at most; save it as JSON Lines",
                    text_of_bytes(JSON_MAX_FILE_BYTES).text);
    cJSON *value = json_parse(file->data, file->size, err);
    if (!value) return false;
    bool ok = true, is_list = cJSON_IsArray(value);
    size_t index = 0;
    for (const cJSON *record = is_list ? value->child : value; ok && record; record = record->next, index++)
        ok = index % text->stride || add_record(text, record, err) || fail_in(err, "record %zu", index + 1);
    cJSON_Delete(value);
    return ok;
}

static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

static bool starts_with_a_record(const buffer *file) {
    const char *line = file->data + strspn(file->data, BLANKS);
    qerror not_json;
    cJSON *value = *line == '{' ? json_parse(line, strcspn(line, "\n"), &not_json) : NULL;
    cJSON_Delete(value);
    return value != NULL;
}

/* A pipe has no extension to go by. JSON Lines are often saved as .json or .txt, and a list as .jsonl. */
static bool add_file(corpus *text, const char *path, const buffer *file, qerror *err) {
    bool names_lines = has_extension(path, ".jsonl") || has_extension(path, ".ndjson");
    bool is_list = file->data[strspn(file->data, BLANKS)] == '[';
    if ((names_lines && !is_list) || starts_with_a_record(file)) return add_lines(text, file, err);
    return names_lines || has_extension(path, ".json") ? add_json(text, file, err) : add_plain_text(text, file, err);
}

static void take_evenly(const token_list *all, size_t wanted, uint32_t length, int32_t bos, token_list *taken) {
    size_t count = MIN_OF(wanted, all->count), sequences = DIV_UP(count, length);
    for (size_t i = 0; i < count; i++) {
        size_t skipped = i / length * (all->count - count) / sequences;
        token_list_append(taken, i % length == 0 && bos >= 0 ? bos : all->ids[i + skipped]);
    }
}

bool calibration_text_read(const char *path, const text_tools *tools, size_t wanted, uint32_t length,
                           token_list *tokens, qerror *err) {
    buffer file = {0};
    bool ok = text_file_read(path, MAX_FILE_BYTES, &file, err);
    size_t ample = MIN_OF(MAX_OF(wanted * AMPLE_BYTES_A_TOKEN, MIN_AMPLE_BYTES), MAX_AMPLE_BYTES);
    corpus text = {tools, .stride = MAX_OF(file.size / ample, 1)};
    ok = ok && (add_file(&text, path, &file, err) || fail_in(err, "%s", path)) &&
         (text.tokens.count || fail(err, "%s: the text is empty", path));
    if (ok) take_evenly(&text.tokens, wanted, length, tokenizer_bos(tools->tokenizer), tokens);
    token_list_free(&text.tokens);
    chat_close(&text.chat);
    buffer_free(&file);
    return ok;
}
