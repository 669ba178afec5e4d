/* The values of a template, with Python's semantics. They are small, are passed by value, and never change once a
 * template can see them; namespaces alone do. */
#pragma once

#include "runtime/template/context.h"

typedef enum {
    VALUE_ABSENT, /* an argument that was not given, a key that was not found; templates never see it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_MARKUP, /* a string marked `safe`: most operators would escape HTML around it, so few accept it */
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* of a dict's keys, values or items */
    VALUE_GENERATOR, /* from select, map and the like: always true, without a length, good for one pass */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
} value_kind;

typedef struct value value;

struct value {
    value_kind kind;
    size_t size; /* of `bytes` or `items` */
    union {
        int64_t integer; /* bool too */
        double real;
        const char *bytes; /* valid UTF-8 with no NUL at the end; of an undefined value, the name that was missed */
        value *items;      /* of a dict, keys and values in turn */
        value *inner;      /* a namespace's dict, a generator's list, a method's receiver */
        struct loop *loop;
        const struct macro *macro;
    };
    union {
        struct spare_room *room; /* where `bytes` or `items` may grow in place, or NULL */
        const struct builtin *function;
    };
};

/* For "%.*s" in messages. */
#define SHOWN(string) (int)MIN_OF((string).size, 500), (string).bytes

static inline value value_none(void) {
    return (value){.kind = VALUE_NONE};
}

static inline value value_bool(bool truth) {
    return (value){.kind = VALUE_BOOL, .integer = truth};
}

static inline value value_int(int64_t integer) {
    return (value){.kind = VALUE_INT, .integer = integer};
}

/* Borrows the bytes. */
static inline value value_string(const char *bytes, size_t size) {
    return (value){.kind = VALUE_STRING, .size = size, .bytes = bytes};
}

static inline value value_empty(value_kind kind) {
    return (value){.kind = kind};
}

static inline bool value_is_integer(value v) {
    return v.kind == VALUE_INT || v.kind == VALUE_BOOL;
}

static inline bool value_is_number(value v) {
    return value_is_integer(v) || v.kind == VALUE_FLOAT;
}

static inline bool value_is_text(value v) {
    return v.kind == VALUE_STRING || v.kind == VALUE_MARKUP;
}

/* Whether an optional argument was given, and as something other than none. */
static inline bool value_is_given(value v) {
    return v.kind != VALUE_ABSENT && v.kind != VALUE_NONE;
}

static inline value value_or(value v, value fallback) {
    return v.kind == VALUE_ABSENT ? fallback : v;
}

value value_text(const char *text);
value value_float(context *cx, double real); /* fails unless finite */
value value_undefined(value name);
value value_wrap(context *cx, value_kind kind, value inner);
value value_of_json(context *cx, const cJSON *json);

const char *value_kind_name(value v);
[[noreturn]] void value_refuse(context *cx, value found, const char *expected);
value value_need(context *cx, value v, value_kind kind);
int64_t value_need_integer(context *cx, value v);
double value_need_number(context *cx, value v);

bool value_is_true(value v);
bool value_is_word(value v, const char *word);
bool value_can_be_key(context *cx, value v);
bool value_equal(context *cx, value a, value b);
int value_order(context *cx, value a, value b); /* as strcmp */
size_t value_length(context *cx, value v);

/* What a loop over `v` visits, as a list. This uses a generator up. */
value value_items(context *cx, value v);

/* These lengthen one value and leave its copies as they were, in amortized constant time for each byte or item. */
void string_append(context *cx, value *string, value more);
void string_append_text(context *cx, value *string, const char *text);
void list_append(context *cx, value *list, value item);
void list_extend(context *cx, value *list, value more);

/* A list of `items` in the order of their `keys`. Equal keys keep their order. */
value list_sorted(context *cx, value items, value keys, bool reverse);

typedef enum { DICT_KEYS, DICT_VALUES, DICT_PAIRS } dict_part;

value dict_list(context *cx, value dict, dict_part part);
value dict_get(context *cx, value dict, value key); /* may be absent */

/* These two write in place: `dict` must have no copies. */
void dict_set(context *cx, value *dict, value key, value item);
void dict_clear(value *dict);

void namespace_set(context *cx, value namespace, value name, value item);
