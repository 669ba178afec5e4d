#include "common/json.h"

#include "common/memory.h"
#include "common/name_index.h"
#include "common/text.h"
#include "common/wrong_file.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static void *allocate(size_t bytes) {
    return must(malloc(bytes));
}

/* Left to itself, cJSON takes a lack of memory for a mistake in the text, or silently leaves a member out. */
[[gnu::constructor]] static void end_when_out_of_memory(void) {
    cJSON_InitHooks(&(cJSON_Hooks){allocate, free});
}

/* Counts before anything is allocated. `most_tensors` is 0 for a text that lists none. */
static bool check_limits(const char *text, size_t size, size_t most_tensors, qerror *err) {
    size_t depth = 0, values = 0, members = 0;
    for (size_t at = 0; at < size; at++) {
        char found = text[at];
        if (found == '"')
            for (at++; at < size && text[at] != '"'; at++)
                at += text[at] == '\\';
        if (found == ']' || found == '}') depth -= depth > 0;
        if (found != ',' && found != '[' && found != '{') continue;
        depth += found != ',';
        members += most_tensors && depth == 1;
        if (depth > CJSON_NESTING_LIMIT) return fail(err, "the JSON nests deeper than %d levels", CJSON_NESTING_LIMIT);
        if (members > most_tensors) return fail(err, "more than %zu tensors", most_tensors);
        if (++values > JSON_MAX_VALUES + members * JSON_VALUES_PER_TENSOR)
            return fail(err, "the JSON has more than %d values", JSON_MAX_VALUES);
    }
    return true;
}

/* cJSON reads a malformed \u escape as NUL, and NUL ends its strings. */
static bool is_safe_unicode_escape(const char *digits) {
    return strspn(digits, "0123456789abcdefABCDEF") >= 4 && !text_starts_with(digits, "0000");
}

/* Appends `text`, which ends in a NUL, to `out` with each bare NaN or Infinity replaced by null. */
static bool prepare_for_cjson(const char *text, size_t size, size_t first_line, buffer *out, qerror *err) {
    static const char *const non_finite[] = {"NaN", "Infinity", "-Infinity"};
    bool in_string = false;
    size_t copied = 0;
    for (size_t at = 0; at < size; at++) {
        if (text[at] == '\0') return fail_at(text, first_line, at, "a NUL byte; JSON must be UTF-8 text", err);
        if (text[at] == '"') in_string = !in_string;
        if (in_string && text[at] == '\\') {
            at++;
            if (text[at] == 'u' && !is_safe_unicode_escape(text + at + 1))
                return fail_at(text, first_line, at, "a \\u escape that is malformed or stands for NUL", err);
        }
        if (in_string || !(text[at] == 'N' || text[at] == 'I' || text[at] == '-')) continue;
        for (size_t i = 0; i < COUNT_OF(non_finite); i++) {
            if (at < copied || !text_starts_with(text + at, non_finite[i])) continue;
            buffer_append(out, text + copied, at - copied);
            buffer_append_text(out, "null");
            copied = at + strlen(non_finite[i]);
        }
    }
    buffer_append(out, text + copied, size - copied);
    return true;
}

static bool check_encoding(const char *text, size_t size, size_t first_line, qerror *err) {
    if (text_is_utf16(text, size)) return fail(err, "the text is UTF-16; save it as UTF-8");
    size_t valid = text_valid_utf8(text, size);
    return valid == size || fail_at(text, first_line, valid, "not valid UTF-8", err);
}

/* cJSON stops at a mistake or one character after it. */
static const char *name_mistake(const buffer *text, size_t offset) {
    const char *const blanks = " \t\r\n";
    if (strspn(text->data, blanks) == text->size) return "there is no JSON, only empty text";
    for (size_t at = offset - (offset > 0); at <= offset && at < text->size; at++) {
        char found = text->data[at];
        if (found == '/' || found == '#') return "JSON has no comments";
        if (found == '\'') return "JSON needs double quotes";
        if (found == '`') return "remove the Markdown fence around the JSON";
        size_t before = at;
        while (before && strchr(blanks, text->data[before - 1]))
            before--;
        if ((found == '}' || found == ']') && before && text->data[before - 1] == ',')
            return "JSON allows no comma after the last item";
    }
    return offset < text->size ? "not valid JSON" : "the JSON ends too early";
}

static cJSON *parse(const char *text, size_t size, size_t first_line, size_t most_tensors, qerror *err) {
    if (!check_limits(text, size, most_tensors, err)) return NULL;
    size_t mark = text_bom_bytes(text, size);
    buffer ended = {0}, prepared = {0};
    buffer_append(&ended, size ? text + mark : "", size - mark);
    cJSON *value = NULL;
    if (check_encoding(ended.data, ended.size, first_line, err) &&
        prepare_for_cjson(ended.data, ended.size, first_line, &prepared, err)) {
        const char *end = prepared.data;
        value = cJSON_ParseWithLengthOpts(prepared.data, prepared.size + 1, &end, true);
        size_t offset = (size_t)(end - prepared.data);
        if (!value) error_at(prepared.data, first_line, offset, name_mistake(&prepared, offset), err);
    }
    buffer_free(&ended);
    buffer_free(&prepared);
    return value;
}

cJSON *json_parse(const char *text, size_t size, qerror *err) {
    return parse(text, size, 1, 0, err);
}

cJSON *json_parse_line(const char *text, size_t size, size_t first_line, qerror *err) {
    return parse(text, size, first_line, 0, err);
}

cJSON *json_parse_tensors(const char *text, size_t size, size_t most_tensors, qerror *err) {
    return parse(text, size, 1, most_tensors, err);
}

static cJSON *parse_object(const buffer *text, qerror *err) {
    cJSON *value = json_parse(text->data, text->size, err);
    if (!value || cJSON_IsObject(value)) return value;
    error_set(err, "expected a JSON object");
    cJSON_Delete(value);
    return NULL;
}

cJSON *json_read_object(const char *path, qerror *err) {
    buffer text = {0};
    cJSON *value = NULL;
    if (file_read_expected(path, "JSON", JSON_MAX_FILE_BYTES, &text, err)) {
        value = parse_object(&text, err);
        if (!value) error_add_context(err, "%s", path);
    }
    buffer_free(&text);
    return value;
}

const cJSON *json_member(const cJSON *object, const char *key) {
    const cJSON *member = cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
    return cJSON_IsNull(member) ? NULL : member;
}

const char *json_text(const cJSON *object, const char *key) {
    return cJSON_GetStringValue(json_member(object, key));
}

const char *json_duplicate_key(const cJSON *object) {
    const char **keys = must_alloc((size_t)cJSON_GetArraySize(object), sizeof *keys);
    size_t count = 0;
    const cJSON *member;
    cJSON_ArrayForEach(member, object) {
        keys[count++] = member->string;
    }
    name_index index;
    const char *duplicate = name_index_build(&index, keys, count, sizeof *keys);
    name_index_free(&index);
    free(keys);
    return duplicate;
}

bool json_is_count(const cJSON *value, uint64_t max) {
    return value && cJSON_IsNumber(value) && value->valuedouble >= 0 && value->valuedouble <= (double)max &&
           value->valuedouble == floor(value->valuedouble);
}

static bool need(const cJSON *object, const char *key, qerror *err) {
    return json_member(object, key) || fail(err, "\"%s\" is missing", key);
}

bool json_get_bool(const cJSON *object, const char *key, bool *value, qerror *err) {
    const cJSON *member = json_member(object, key);
    if (!member) return true;
    if (!cJSON_IsBool(member)) return fail(err, "\"%s\" must be true or false", key);
    *value = cJSON_IsTrue(member);
    return true;
}

bool json_get_u32(const cJSON *object, const char *key, uint32_t min, uint32_t max, uint32_t *value, qerror *err) {
    const cJSON *member = json_member(object, key);
    if (!member) return true;
    if (!json_is_count(member, max) || member->valuedouble < min)
        return fail(err, "\"%s\" must be a whole number from %" PRIu32 " to %" PRIu32, key, min, max);
    *value = (uint32_t)member->valuedouble;
    return true;
}

bool json_get_number(const cJSON *object, const char *key, double min, double max, double *value, qerror *err) {
    const cJSON *member = json_member(object, key);
    if (!member) return true;
    if (!cJSON_IsNumber(member) || !(member->valuedouble >= min && member->valuedouble <= max))
        return fail(err, "\"%s\" must be a number from %g to %g", key, min, max);
    *value = member->valuedouble;
    return true;
}

bool json_get_text(const cJSON *object, const char *key, const char **value, qerror *err) {
    const cJSON *member = json_member(object, key);
    if (!member) return true;
    if (!cJSON_IsString(member)) return fail(err, "\"%s\" must be a string", key);
    *value = member->valuestring;
    return true;
}

bool json_need_u32(const cJSON *object, const char *key, uint32_t min, uint32_t max, uint32_t *value, qerror *err) {
    return need(object, key, err) && json_get_u32(object, key, min, max, value, err);
}

bool json_need_text(const cJSON *object, const char *key, const char **value, qerror *err) {
    return need(object, key, err) && json_get_text(object, key, value, err);
}

bool json_need_choice(const cJSON *object, const char *key, const char *const *names, size_t count, int *choice,
                      qerror *err) {
    const char *name = "";
    if (!json_need_text(object, key, &name, err)) return false;
    for (size_t i = 0; i < count; i++) {
        *choice = (int)i;
        if (strcmp(names[i], name) == 0) return true;
    }
    return fail(err, "\"%s\" is \"%s\", which this release does not implement", key, name);
}

/* JSON allows DEL and U+0080 to U+009F in a string, but some terminals obey them. */
static void append_harmless(buffer *out, const char *json, size_t size) {
    size_t copied = 0;
    for (size_t at = 0; at < size; at++) {
        bool is_c1 = json[at] == '\xc2' && at + 1 < size && (json[at + 1] & 0xe0) == 0x80;
        if (!is_c1 && json[at] != '\x7f') continue;
        buffer_append(out, json + copied, at - copied);
        at += is_c1;
        buffer_printf(out, "\\u%04x", (unsigned char)json[at]);
        copied = at + 1;
    }
    buffer_append(out, json + copied, size - copied);
}

void json_append_string(buffer *out, const char *text, size_t size) {
    static const char raw[] = "\"\\\b\f\n\r\t", escaped[] = "\"\\bfnrt";
    buffer quoted = {0};
    buffer_append_text(&quoted, "\"");
    for (size_t i = 0; i < size; i++) {
        const char *special = text[i] ? strchr(raw, text[i]) : NULL;
        if (special)
            buffer_printf(&quoted, "\\%c", escaped[special - raw]);
        else if ((unsigned char)text[i] < 0x20)
            buffer_printf(&quoted, "\\u%04x", (unsigned)text[i]);
        else
            buffer_append(&quoted, text + i, 1);
    }
    buffer_append_text(&quoted, "\"");
    append_harmless(out, quoted.data, quoted.size);
    buffer_free(&quoted);
}

static void append_printed(buffer *out, cJSON *value, char *(*print)(const cJSON *)) {
    char *text = must(print(value));
    cJSON_Delete(value);
    append_harmless(out, text, strlen(text));
    free(text);
}

void json_append_and_delete(buffer *out, cJSON *value) {
    append_printed(out, value, cJSON_PrintUnformatted);
}

void json_print_and_delete(cJSON *value) {
    buffer text = {0};
    append_printed(&text, value, cJSON_Print);
    puts(text.data);
    buffer_free(&text);
}
