/* The methods of Python's strings and dicts. */
#include "runtime/template/builtins.h"

#include "runtime/template/characters.h"
#include "runtime/template/print.h"

enum { AT_START, AT_END };

static value strip(context *cx, const builtin_call *call) {
    return string_strip(cx, call->subject, call->args[0], call->variant);
}

static value recase(context *cx, const builtin_call *call) {
    return string_recase(cx, call->subject, (letter_case)call->variant);
}

static bool has_affix(context *cx, value string, value affix, int side) {
    context_spend(cx, 1);
    if (value_need(cx, affix, VALUE_STRING).size > string.size) return false;
    size_t at = side == AT_END ? string.size - affix.size : 0;
    return value_equal(cx, string_part(string, at, at + affix.size), affix);
}

static value has_any_affix(context *cx, const builtin_call *call) {
    value affixes = call->args[0];
    if (affixes.kind != VALUE_TUPLE) return value_bool(has_affix(cx, call->subject, affixes, call->variant));
    for (size_t i = 0; i < affixes.size; i++)
        if (has_affix(cx, call->subject, affixes.items[i], call->variant)) return value_bool(true);
    return value_bool(false);
}

static value remove_affix(context *cx, const builtin_call *call) {
    value string = call->subject, affix = call->args[0];
    if (!has_affix(cx, string, affix, call->variant)) return string;
    size_t start = call->variant == AT_START ? affix.size : 0;
    return string_part(string, start, start + string.size - affix.size);
}

/* A negative limit is none. */
static uint64_t limit_of(context *cx, value limit) {
    return (uint64_t)value_need_integer(cx, value_or(limit, value_int(-1)));
}

static value split_at_space(context *cx, value string, uint64_t limit) {
    value parts = value_empty(VALUE_LIST);
    context_spend(cx, string.size);
    while ((string = string_strip(cx, string, value_none(), STRIP_LEFT)).size) {
        size_t end = parts.size < limit ? 0 : string.size;
        while (end < string.size && !character_is_space(string_character(string, end)))
            end = string_after(string, end);
        list_append(cx, &parts, string_part(string, 0, end));
        string = string_part(string, end, string.size);
    }
    return parts;
}

/* Finds the occurrences of `part` one by one, without overlap. The empty string occurs around every character. */
typedef struct {
    value string, part;
    size_t count;    /* found so far */
    size_t gap, end; /* where the text before the latest begins, and where the latest ends */
} occurrences;

static bool next_occurrence(context *cx, occurrences *search) {
    size_t from = search->end;
    context_spend(cx, 1);
    if (value_need(cx, search->part, VALUE_STRING).size == 0 && search->count) {
        if (from == search->string.size) return false;
        from = string_after(search->string, from);
    }
    size_t at = string_find(cx, search->string, from, search->part);
    if (at == SIZE_MAX) return false;
    search->count++;
    search->gap = search->end;
    search->end = at + search->part.size;
    return true;
}

static value text_before(const occurrences *search) {
    return string_part(search->string, search->gap, search->end - search->part.size);
}

static value text_after(const occurrences *search) {
    return string_part(search->string, search->end, search->string.size);
}

static value split(context *cx, const builtin_call *call) {
    uint64_t limit = limit_of(cx, call->args[1]);
    if (!value_is_given(call->args[0])) return split_at_space(cx, call->subject, limit);
    if (value_need(cx, call->args[0], VALUE_STRING).size == 0) context_fail(cx, "the separator of split is empty");
    occurrences search = {.string = call->subject, .part = call->args[0]};
    value parts = value_empty(VALUE_LIST);
    while (search.count < limit && next_occurrence(cx, &search))
        list_append(cx, &parts, text_before(&search));
    list_append(cx, &parts, text_after(&search));
    return parts;
}

static value replace(context *cx, const builtin_call *call) {
    occurrences search = {.string = call->subject, .part = call->args[0]};
    value replacement = value_need(cx, call->args[1], VALUE_STRING), out = value_text("");
    uint64_t limit = limit_of(cx, call->args[2]);
    while (search.count < limit && next_occurrence(cx, &search)) {
        string_append(cx, &out, text_before(&search));
        string_append(cx, &out, replacement);
    }
    if (!search.count) return call->subject;
    string_append(cx, &out, text_after(&search));
    return out;
}

static value count(context *cx, const builtin_call *call) {
    occurrences search = {.string = call->subject, .part = call->args[0]};
    while (next_occurrence(cx, &search)) {
    }
    return value_int((int64_t)search.count);
}

static value find(context *cx, const builtin_call *call) {
    occurrences search = {.string = call->subject, .part = call->args[0]};
    return value_int(next_occurrence(cx, &search) ? (int64_t)string_length(cx, text_before(&search)) : -1);
}

static value split_lines(context *cx, const builtin_call *call) {
    return string_lines(cx, call->subject);
}

static value join(context *cx, const builtin_call *call) {
    value items = value_items(cx, call->args[0]), out = value_text("");
    context_spend(cx, items.size);
    for (size_t i = 0; i < items.size; i++) {
        if (i) string_append(cx, &out, call->subject);
        string_append(cx, &out, value_need(cx, items.items[i], VALUE_STRING));
    }
    return out;
}

/* With the field {} and the doubled braces alone. */
static value format(context *cx, const builtin_call *call) {
    value pattern = call->subject, arguments = call->rest.positional, out = value_text("");
    size_t from = 0, used = 0;
    context_spend(cx, pattern.size);
    for (size_t at = 0; at < pattern.size; at++) {
        if (pattern.bytes[at] != '{' && pattern.bytes[at] != '}') continue;
        value pair = string_part(pattern, at, MIN_OF(at + 2, pattern.size));
        bool doubled = value_is_word(pair, "{{") || value_is_word(pair, "}}");
        string_append(cx, &out, string_part(pattern, from, at + doubled));
        from = ++at + 1;
        if (doubled) continue;
        if (!value_is_word(pair, "{}")) context_fail(cx, "a format field other than {} is not supported");
        if (used == arguments.size) context_fail(cx, "the format has too few arguments");
        string_append(cx, &out, value_to_string(cx, arguments.items[used++]));
    }
    string_append(cx, &out, string_part(pattern, from, pattern.size));
    return out;
}

const builtin template_string_methods[] = {
    {"capitalize", recase, .variant = CASE_CAPITALIZED},
    {"count", count, 1, .parameters = {"sub"}},
    {"endswith", has_any_affix, 1, {"suffix"}, .variant = AT_END},
    {"find", find, 1, .parameters = {"sub"}},
    {"format", format, .variadic = true},
    {"join", join, 1, .parameters = {"iterable"}},
    {"lower", recase, .variant = CASE_LOWER},
    {"lstrip", strip, 0, {"chars"}, .variant = STRIP_LEFT},
    {"removeprefix", remove_affix, 1, {"prefix"}, .variant = AT_START},
    {"removesuffix", remove_affix, 1, {"suffix"}, .variant = AT_END},
    {"replace", replace, 2, .parameters = {"old", "new", "count"}},
    {"rstrip", strip, 0, {"chars"}, .variant = STRIP_RIGHT},
    {"split", split, .parameters = {"sep", "maxsplit"}},
    {"splitlines", split_lines, .required = 0},
    {"startswith", has_any_affix, 1, {"prefix"}, .variant = AT_START},
    {"strip", strip, 0, {"chars"}, .variant = STRIP_BOTH},
    {"title", recase, .variant = CASE_TITLE},
    {"upper", recase, .variant = CASE_UPPER},
    {0},
};

static value get(context *cx, const builtin_call *call) {
    return value_or(dict_get(cx, call->subject, call->args[0]), value_or(call->args[1], value_none()));
}

static value view(context *cx, const builtin_call *call) {
    value list = dict_list(cx, call->subject, (dict_part)call->variant);
    list.kind = VALUE_VIEW;
    return list;
}

const builtin template_dict_methods[] = {
    {"get", get, 1, .parameters = {"key", "default"}},
    {"items", view, .variant = DICT_PAIRS},
    {"keys", view, .variant = DICT_KEYS},
    {"values", view, .variant = DICT_VALUES},
    {0},
};
