/* cJSON with its traps closed: strict parsing with positions, exact integers, and case-sensitive keys. */
#pragma once

#include "common/buffer.h"

#include <cjson/cJSON.h>
#include <stdint.h>

#define JSON_MAX_FILE_BYTES ((size_t)256 << 20)
#define JSON_MAX_INTEGER ((uint64_t)1 << 53)

/* A value takes about 100 bytes of memory, however short its text is. */
enum { JSON_MAX_VALUES = 1 << 22, JSON_VALUES_PER_TENSOR = 32 };

/* Parses one UTF-8 value. A byte order mark is skipped, and Python's NaN and Infinity read as null. Errors give the
 * line and column. A string holding \u0000, which cJSON would cut short, is an error. Free with cJSON_Delete(). */
cJSON *json_parse(const char *text, size_t size, qerror *err);

/* The same for a text that starts on a later line of its file. */
cJSON *json_parse_line(const char *text, size_t size, size_t first_line, qerror *err);

/* The same for a list or an object with a member for each tensor, of which each adds to the limit on values.
 * With `most_tensors` of 0, it is json_parse(). */
cJSON *json_parse_tensors(const char *text, size_t size, size_t most_tensors, qerror *err);

/* The same for a file, whose path then leads every error. The value must be an object. */
cJSON *json_read_object(const char *path, qerror *err);

/* The member `key`; NULL if it is absent or null, or if `object` is NULL or no object. */
const cJSON *json_member(const cJSON *object, const char *key);

/* The member's text; NULL unless it is a string. */
const char *json_text(const cJSON *object, const char *key);

/* A key that `object` holds twice, or NULL. */
const char *json_duplicate_key(const cJSON *object);

/* True if `value` is a whole number from 0 to `max`. */
bool json_is_count(const cJSON *value, uint64_t max);

/* Optional members: each leaves *value alone if the member is absent or null, and fails on a wrong type or range. */
bool json_get_bool(const cJSON *object, const char *key, bool *value, qerror *err);
bool json_get_u32(const cJSON *object, const char *key, uint32_t min, uint32_t max, uint32_t *value, qerror *err);
bool json_get_number(const cJSON *object, const char *key, double min, double max, double *value, qerror *err);
bool json_get_text(const cJSON *object, const char *key, const char **value, qerror *err);

/* Required members. */
bool json_need_u32(const cJSON *object, const char *key, uint32_t min, uint32_t max, uint32_t *value, qerror *err);
bool json_need_text(const cJSON *object, const char *key, const char **value, qerror *err);

/* A required string that is one of `names`; *choice gets its index. */
bool json_need_choice(const cJSON *object, const char *key, const char *const *names, size_t count, int *choice,
                      qerror *err);

/* Appends `text` as a quoted JSON string. It may hold NULs. Here and below, no control character is left raw. */
void json_append_string(buffer *out, const char *text, size_t size);

/* Appends `value` in compact form and deletes it. */
void json_append_and_delete(buffer *out, cJSON *value);

/* Prints `value` and a line feed on stdout, and deletes it. */
void json_print_and_delete(cJSON *value);
