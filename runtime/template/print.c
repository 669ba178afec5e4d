#include "runtime/template/print.h"

#include "runtime/template/characters.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NUMBER_BYTES = 40, STEPS_PER_CONVERSION = 8 };

/* The fewest digits that read back as the same number; with an exponent outside [1e-4, 1e16). */
static void format_float(context *cx, char text[NUMBER_BYTES], double real) {
    int decimals = -1;
    do {
        context_spend(cx, STEPS_PER_CONVERSION);
        snprintf(text, NUMBER_BYTES, "%.*e", ++decimals, real);
    } while (decimals + 1 < DBL_DECIMAL_DIG && strtod(text, NULL) != real);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16) snprintf(text, NUMBER_BYTES, "%.*f", MAX_OF(decimals - exponent, 1), real);
}

static void print_number(context *cx, value *out, value number) {
    char text[NUMBER_BYTES];
    if (number.kind == VALUE_FLOAT)
        format_float(cx, text, number.real);
    else
        snprintf(text, sizeof text, "%" PRId64, number.integer);
    string_append_text(cx, out, text);
}

typedef struct {
    char quote;
    const char *special, *letters; /* the characters with a short escape, and what follows the backslash */
    bool json, ascii_only;
} quoting;

static bool needs_escape(int32_t character, const quoting *rules) {
    if (character < ' ' || character == rules->quote || character == '\\') return true;
    return character > '~' && (rules->json ? rules->ascii_only : !character_is_printable(character));
}

static void print_escape(context *cx, value *out, unsigned code, const quoting *rules) {
    const char *special = code && code <= '~' ? strchr(rules->special, (int)code) : NULL;
    char text[NUMBER_BYTES];
    if (special)
        snprintf(text, sizeof text, "\\%c", rules->letters[special - rules->special]);
    else if (code <= 0xff && !rules->json)
        snprintf(text, sizeof text, "\\x%02x", code);
    else if (code <= 0xffff)
        snprintf(text, sizeof text, "\\u%04x", code);
    else if (rules->json)
        snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
    else
        snprintf(text, sizeof text, "\\U%08x", code);
    string_append_text(cx, out, text);
}

static void print_quoted(context *cx, value *out, value string, const quoting *rules) {
    context_spend_bytes(cx, string.size);
    string_append_character(cx, out, rules->quote);
    size_t plain = 0;
    for (size_t at = 0; at < string.size; at = string_after(string, at)) {
        int32_t character = string_character(string, at);
        if (!needs_escape(character, rules)) continue;
        string_append(cx, out, string_part(string, plain, at));
        print_escape(cx, out, (unsigned)character, rules);
        plain = string_after(string, at);
    }
    string_append(cx, out, string_part(string, plain, string.size));
    string_append_character(cx, out, rules->quote);
}

static void print_python(context *cx, value *out, value v);

static void print_python_string(context *cx, value *out, value string) {
    bool double_quotes = memchr(string.bytes, '\'', string.size) && !memchr(string.bytes, '"', string.size);
    quoting rules = {.quote = double_quotes ? '"' : '\'', .special = "'\\\n\r\t", .letters = "'\\nrt"};
    print_quoted(cx, out, string, &rules);
}

static void print_python_items(context *cx, value *out, value container, const char *open, const char *close) {
    string_append_text(cx, out, open);
    for (size_t i = 0; i < container.size; i++) {
        if (i) string_append_text(cx, out, container.kind == VALUE_DICT && i % 2 ? ": " : ", ");
        print_python(cx, out, container.items[i]);
    }
    string_append_text(cx, out, close);
}

/* Python's repr(). */
static void print_python(context *cx, value *out, value v) {
    context_enter(cx);
    switch (v.kind) {
    case VALUE_UNDEFINED: string_append_text(cx, out, "Undefined"); break;
    case VALUE_NONE: string_append_text(cx, out, "None"); break;
    case VALUE_BOOL: string_append_text(cx, out, v.integer ? "True" : "False"); break;
    case VALUE_INT:
    case VALUE_FLOAT: print_number(cx, out, v); break;
    case VALUE_STRING: print_python_string(cx, out, v); break;
    case VALUE_LIST: print_python_items(cx, out, v, "[", "]"); break;
    case VALUE_TUPLE: print_python_items(cx, out, v, "(", v.size == 1 ? ",)" : ")"); break;
    case VALUE_DICT: print_python_items(cx, out, v, "{", "}"); break;
    default: context_fail(cx, "printing %s is not supported", value_kind_name(v));
    }
    context_leave(cx);
}

value value_to_string(context *cx, value v) {
    if (value_is_text(v)) {
        v.kind = VALUE_STRING;
        return v;
    }
    value out = value_text("");
    if (v.kind != VALUE_UNDEFINED) print_python(cx, &out, v);
    return out;
}

static void print_json(context *cx, value *out, value v, const json_style *style, unsigned level);

static void break_line(context *cx, value *out, const json_style *style, unsigned level) {
    if (style->indent.kind == VALUE_ABSENT) return;
    string_append_text(cx, out, "\n");
    for (unsigned i = 0; i < level && style->indent.size; i++)
        string_append(cx, out, style->indent);
}

static void print_json_member(context *cx, value *out, value pair, const json_style *style, unsigned level) {
    value key = pair.items[0];
    if (value_is_number(key) || key.kind == VALUE_NONE) key = value_to_json(cx, key, style);
    print_json(cx, out, value_need(cx, key, VALUE_STRING), style, level);
    string_append(cx, out, style->key_separator);
    print_json(cx, out, pair.items[1], style, level);
}

static void print_json_items(context *cx, value *out, value container, const json_style *style, unsigned level) {
    bool is_dict = container.kind == VALUE_DICT;
    value items = is_dict ? dict_list(cx, container, DICT_PAIRS) : container;
    if (is_dict && style->sort_keys) items = list_sorted(cx, items, dict_list(cx, container, DICT_KEYS), false);
    string_append_text(cx, out, is_dict ? "{" : "[");
    for (size_t i = 0; i < items.size; i++) {
        if (i) string_append(cx, out, style->item_separator);
        break_line(cx, out, style, level + 1);
        (is_dict ? print_json_member : print_json)(cx, out, items.items[i], style, level + 1);
    }
    if (items.size) break_line(cx, out, style, level);
    string_append_text(cx, out, is_dict ? "}" : "]");
}

static void print_json(context *cx, value *out, value v, const json_style *style, unsigned level) {
    quoting rules = {'"', "\"\\\b\f\n\r\t", "\"\\bfnrt", .json = true, .ascii_only = style->ascii_only};
    context_enter(cx);
    switch (v.kind) {
    case VALUE_NONE: string_append_text(cx, out, "null"); break;
    case VALUE_BOOL: string_append_text(cx, out, v.integer ? "true" : "false"); break;
    case VALUE_INT:
    case VALUE_FLOAT: print_number(cx, out, v); break;
    case VALUE_STRING:
    case VALUE_MARKUP: print_quoted(cx, out, v, &rules); break;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT: print_json_items(cx, out, v, style, level); break;
    default: value_refuse(cx, v, "something that JSON can hold");
    }
    context_leave(cx);
}

value value_to_json(context *cx, value v, const json_style *style) {
    value out = value_text("");
    print_json(cx, &out, v, style, 0);
    return out;
}
