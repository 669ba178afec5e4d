#include "runtime/template/value.h"

#include "common/json.h"
#include "common/text.h"
#include "runtime/template/characters.h"

#include <math.h>
#include <string.h>

/* The unused end of an allocation. Of the values that share it, only one that ends at `next` may grow into it. That
 * keeps `ns.text = ns.text + more` linear over a long conversation, although nothing is ever freed. */
struct spare_room {
    char *next, *end;
};

value value_text(const char *text) {
    return value_string(text, strlen(text));
}

value value_float(context *cx, double real) {
    if (!isfinite(real)) context_fail(cx, "a number that is not finite is not supported");
    return (value){.kind = VALUE_FLOAT, .real = real};
}

value value_undefined(value name) {
    value undefined = name.kind == VALUE_STRING ? name : value_text("item");
    undefined.kind = VALUE_UNDEFINED;
    return undefined;
}

value value_wrap(context *cx, value_kind kind, value inner) {
    value wrapper = {.kind = kind, .inner = context_alloc(cx, sizeof inner)};
    *wrapper.inner = inner;
    return wrapper;
}

static value checked_text(context *cx, const char *text) {
    value string = value_text(text);
    if (text_valid_utf8(text, string.size) != string.size) context_fail(cx, "a message or variable is not valid UTF-8");
    return string;
}

value value_of_json(context *cx, const cJSON *json) {
    if (cJSON_IsString(json)) return checked_text(cx, json->valuestring);
    if (cJSON_IsBool(json)) return value_bool(cJSON_IsTrue(json));
    if (cJSON_IsNumber(json)) {
        double real = json->valuedouble;
        bool whole = real == floor(real) && fabs(real) <= (double)JSON_MAX_INTEGER;
        return whole ? value_int((int64_t)real) : value_float(cx, real);
    }
    if (!cJSON_IsArray(json) && !cJSON_IsObject(json)) return value_none();
    value container = value_empty(cJSON_IsObject(json) ? VALUE_DICT : VALUE_LIST);
    context_enter(cx);
    for (const cJSON *item = json->child; item; item = item->next) {
        if (container.kind == VALUE_DICT) list_append(cx, &container, checked_text(cx, item->string));
        list_append(cx, &container, value_of_json(cx, item));
    }
    context_leave(cx);
    return container;
}

const char *value_kind_name(value v) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOL] = "a boolean",
        [VALUE_INT] = "an integer",
        [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_MARKUP] = "a string marked safe",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_RANGE] = "a range",
        [VALUE_VIEW] = "a view of a dict",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    return names[v.kind];
}

void value_refuse(context *cx, value found, const char *expected) {
    if (found.kind == VALUE_UNDEFINED) context_fail(cx, "'%.*s' is undefined", SHOWN(found));
    context_fail(cx, "expected %s, found %s", expected, value_kind_name(found));
}

value value_need(context *cx, value v, value_kind kind) {
    if (v.kind != kind) value_refuse(cx, v, value_kind_name(value_empty(kind)));
    return v;
}

int64_t value_need_integer(context *cx, value v) {
    if (!value_is_integer(v)) value_refuse(cx, v, "an integer");
    return v.integer;
}

double value_need_number(context *cx, value v) {
    if (!value_is_number(v)) value_refuse(cx, v, "a number");
    return v.kind == VALUE_FLOAT ? v.real : (double)v.integer;
}

static bool holds_items(value v) {
    return v.kind == VALUE_LIST || v.kind == VALUE_TUPLE || v.kind == VALUE_RANGE || v.kind == VALUE_VIEW;
}

bool value_is_true(value v) {
    if (value_is_integer(v)) return v.integer != 0;
    if (v.kind == VALUE_FLOAT) return v.real != 0;
    if (value_is_text(v) || holds_items(v) || v.kind == VALUE_DICT) return v.size != 0;
    return value_is_given(v) && v.kind != VALUE_UNDEFINED;
}

bool value_is_word(value v, const char *word) {
    return v.kind == VALUE_STRING && v.size == strlen(word) && memcmp(v.bytes, word, v.size) == 0;
}

bool value_can_be_key(context *cx, value v) {
    if (v.kind != VALUE_TUPLE) return v.kind != VALUE_LIST && v.kind != VALUE_DICT && v.kind != VALUE_VIEW;
    bool can = true;
    context_enter(cx);
    context_spend(cx, v.size);
    for (size_t i = 0; can && i < v.size; i++)
        can = value_can_be_key(cx, v.items[i]);
    context_leave(cx);
    return can;
}

static bool contents_equal(context *cx, value a, value b) {
    bool equal = a.size == b.size;
    context_enter(cx);
    if (a.kind == VALUE_DICT)
        for (size_t i = 0; equal && i < a.size; i += 2)
            equal = value_equal(cx, a.items[i + 1], dict_get(cx, b, a.items[i]));
    else
        for (size_t i = 0; equal && i < a.size; i++)
            equal = value_equal(cx, a.items[i], b.items[i]);
    context_leave(cx);
    return equal;
}

bool value_equal(context *cx, value a, value b) {
    context_spend(cx, 1);
    if (value_is_text(a) && value_is_text(b)) return a.size == b.size && value_order(cx, a, b) == 0;
    if (value_is_number(a) && value_is_number(b)) return value_order(cx, a, b) == 0;
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: return true;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_DICT: return contents_equal(cx, a, b);
    case VALUE_NAMESPACE: return a.inner == b.inner;
    default: context_fail(cx, "comparing %s with another is not supported", value_kind_name(a));
    }
}

/* Wide enough to hold every integer and every float exactly. */
static long double widen(value number) {
    return number.kind == VALUE_FLOAT ? (long double)number.real : (long double)number.integer;
}

int value_order(context *cx, value a, value b) {
    if (value_is_number(a) && value_is_number(b)) return (widen(a) > widen(b)) - (widen(a) < widen(b));
    size_t shared = MIN_OF(a.size, b.size);
    int order = 0;
    if (value_is_text(a) && value_is_text(b)) {
        context_spend_bytes(cx, shared);
        order = memcmp(a.bytes, b.bytes, shared); /* UTF-8 sorts as its code points do */
    } else if (a.kind == b.kind && (a.kind == VALUE_LIST || a.kind == VALUE_TUPLE)) {
        context_enter(cx);
        for (size_t i = 0; !order && i < shared; i++)
            if (!value_equal(cx, a.items[i], b.items[i])) order = value_order(cx, a.items[i], b.items[i]);
        context_leave(cx);
    } else {
        context_fail(cx, "%s and %s have no order", value_kind_name(a), value_kind_name(b));
    }
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

size_t value_length(context *cx, value v) {
    if (value_is_text(v)) return string_length(cx, v);
    if (v.kind == VALUE_UNDEFINED) return 0;
    if (v.kind == VALUE_DICT) return v.size / 2;
    if (!holds_items(v)) value_refuse(cx, v, "something with a length");
    return v.size;
}

value value_items(context *cx, value v) {
    value list = value_empty(VALUE_LIST);
    if (v.kind == VALUE_DICT) return dict_list(cx, v, DICT_KEYS);
    if (holds_items(v)) {
        list = v;
        list.kind = VALUE_LIST;
    } else if (v.kind == VALUE_STRING) {
        for (size_t at = 0; at < v.size; at = string_after(v, at))
            list_append(cx, &list, string_part(v, at, string_after(v, at)));
    } else if (v.kind == VALUE_GENERATOR) {
        list = *v.inner;
        if (list.kind == VALUE_ABSENT) context_fail(cx, "a second pass over a generator is not supported");
        *v.inner = value_empty(VALUE_ABSENT);
    } else if (v.kind != VALUE_UNDEFINED) {
        value_refuse(cx, v, "something to loop over");
    }
    return list;
}

/* Puts `more` behind the `size` bytes at `start`, moving them if it has to, and returns where they now begin. */
static void *grow(context *cx, struct spare_room **room, const char *start, size_t size, const void *more,
                  size_t more_size) {
    struct spare_room *spare = *room;
    if (!spare || spare->next != start + size || (size_t)(spare->end - spare->next) < more_size) {
        size_t capacity = size + more_size + (size + more_size) / 2;
        *room = spare = context_alloc(cx, sizeof *spare + capacity);
        char *moved = (char *)(spare + 1);
        if (size) memcpy(moved, start, size);
        *spare = (struct spare_room){moved + size, moved + capacity};
    }
    memcpy(spare->next, more, more_size);
    spare->next += more_size;
    return spare->next - more_size - size;
}

void string_append(context *cx, value *string, value more) {
    if (!more.size) return;
    if (string->size + more.size > TEMPLATE_MAX_TEXT_BYTES)
        context_fail(cx, "the template makes a text of more than %d MiB", TEMPLATE_MAX_TEXT_BYTES >> 20);
    context_spend(cx, 1);
    string->bytes = grow(cx, &string->room, string->bytes, string->size, more.bytes, more.size);
    string->size += more.size;
}

void string_append_text(context *cx, value *string, const char *text) {
    string_append(cx, string, value_text(text));
}

void list_extend(context *cx, value *list, value more) {
    if (!more.size) return;
    context_spend(cx, 1);
    list->items = grow(cx, &list->room, (const char *)list->items, list->size * sizeof(value), more.items,
                       more.size * sizeof(value));
    list->size += more.size;
}

void list_append(context *cx, value *list, value item) {
    list_extend(cx, list, (value){.size = 1, .items = &item});
}

/* A merge sort of positions. qsort() is not stable, and may hold memory when a comparison fails. */
static void sort_positions(context *cx, const value *keys, bool reverse, size_t *order, size_t *scratch, size_t count) {
    if (count < 2) return;
    size_t half = count / 2, left = 0, right = half;
    sort_positions(cx, keys, reverse, order, scratch, half);
    sort_positions(cx, keys, reverse, order + half, scratch, count - half);
    context_spend(cx, count);
    for (size_t i = 0; i < count; i++) {
        bool from_right = left == half;
        if (left < half && right < count) {
            int sign = value_order(cx, keys[order[left]], keys[order[right]]);
            from_right = reverse ? sign < 0 : sign > 0;
        }
        scratch[i] = order[from_right ? right++ : left++];
    }
    memcpy(order, scratch, count * sizeof *order);
}

value list_sorted(context *cx, value items, value keys, bool reverse) {
    size_t *order = context_alloc(cx, 2 * items.size * sizeof *order);
    for (size_t i = 0; i < items.size; i++)
        order[i] = i;
    sort_positions(cx, keys.items, reverse, order, order + items.size, items.size);
    value sorted = value_empty(VALUE_LIST);
    for (size_t i = 0; i < items.size; i++)
        list_append(cx, &sorted, items.items[order[i]]);
    return sorted;
}

value dict_list(context *cx, value dict, dict_part part) {
    value list = value_empty(VALUE_LIST);
    for (size_t i = 0; i < dict.size; i += 2) {
        value pair = {.kind = VALUE_TUPLE, .size = 2, .items = dict.items + i};
        list_append(cx, &list, part == DICT_PAIRS ? pair : pair.items[part == DICT_VALUES]);
    }
    return list;
}

/* The dicts of chat templates have a handful of keys, for which a search beats hashing. */
static value *dict_find(context *cx, value dict, value key) {
    if (!value_can_be_key(cx, key)) value_refuse(cx, key, "a key that cannot change");
    for (size_t i = dict.size; i > 0; i -= 2)
        if (value_equal(cx, dict.items[i - 2], key)) return &dict.items[i - 1];
    return NULL;
}

value dict_get(context *cx, value dict, value key) {
    const value *found = dict_find(cx, dict, key);
    return found ? *found : value_empty(VALUE_ABSENT);
}

void dict_set(context *cx, value *dict, value key, value item) {
    value *found = dict_find(cx, *dict, key), pair[] = {key, item};
    if (found)
        *found = item;
    else
        list_extend(cx, dict, (value){.size = 2, .items = pair});
}

void dict_clear(value *dict) {
    dict->size = 0;
    if (dict->room) dict->room->next = (char *)dict->items;
}

void namespace_set(context *cx, value namespace, value name, value item) {
    if (value_need(cx, name, VALUE_STRING).size && name.bytes[0] == '_')
        context_fail(cx, "a namespace cannot hold '%.*s', which starts with an underscore", SHOWN(name));
    dict_set(cx, value_need(cx, namespace, VALUE_NAMESPACE).inner, name, item);
}
