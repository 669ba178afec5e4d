/* Turns a Python pickle of protocol 2 to 5 into values. Nothing is executed: a call is recorded with its arguments. */
#pragma once

#include "common/memory.h"

/* An opcode adds at most one value, one place on the stack and one in the memo, so their limit bounds all three. */
enum { PICKLE_MAX_BYTES = 100 * 1000 * 1000, PICKLE_MAX_OPCODES = 1 << 22, PICKLE_MAX_NESTING = 1000 };

typedef enum {
    PICKLE_NONE,
    PICKLE_BOOL,
    PICKLE_INTEGER,
    PICKLE_FLOAT,
    PICKLE_TEXT,
    PICKLE_BYTES, /* also an integer of more than 64 bits, little-endian */
    PICKLE_TUPLE,
    PICKLE_LIST,
    PICKLE_SET,
    PICKLE_DICT,      /* or an OrderedDict; keys and values alternate in `items` */
    PICKLE_GLOBAL,    /* `text` is "module.name" */
    PICKLE_CALL,      /* of the global `text`, on `items` */
    PICKLE_REFERENCE, /* to something outside the pickle; `items` are its persistent id */
} pickle_kind;

/* Values may be shared and may contain themselves, so a walk over them must bound its depth. */
typedef struct pickle_value {
    pickle_kind kind;
    uint32_t count, capacity; /* of `items` */
    uint32_t size;            /* of a text or bytes, which may hold NULs and are followed by one */
    union {
        int64_t integer;
        double real;
        const char *text;
    };
    struct pickle_value **items;
    const struct pickle_value *state; /* the attributes of a dict or of a call's result; may be NULL */
} pickle_value;

typedef struct {
    const pickle_value *root;
    pickle_value references; /* a list of them all */
    size_t bytes;            /* that the pickle takes up */
} pickle;

/* Fails, with the reason, for a global that the pickle may not name. */
typedef bool pickle_filter(const char *global, qerror *err);

/* Parses the pickle at the start of `bytes`. The values live in `memory`. */
bool pickle_parse(pickle *out, const void *bytes, size_t size, pickle_filter *admit, arena *memory, qerror *err);

/* The queries take NULL and values of any kind, and answer false or NULL. */
bool pickle_is(const pickle_value *value, pickle_kind kind);
bool pickle_is_call(const pickle_value *value, const char *global);
bool pickle_get_count(const pickle_value *value, uint64_t *count);
const pickle_value *pickle_item(const pickle_value *value, size_t index);
const pickle_value *pickle_member(const pickle_value *dict, const char *key);

/* The text, if it is UTF-8 without NULs and short enough for a name. */
const char *pickle_name(const pickle_value *value);
