#include "quantize/pickle.h"

#include "common/text.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_NAME_BYTES = 1000, OLDEST_PROTOCOL = 2, NEWEST_PROTOCOL = 5, SINCE_MARK = -1 };

typedef struct {
    pickle *out;
    const uint8_t *bytes;
    size_t size, at;
    pickle_filter *admit;
    arena *memory;
    qerror *err;
    const struct opcode *op; /* the one being applied, */
    uint64_t operand;        /* and the little-endian number that follows it */
    pickle_value **stack, **memo;
    size_t height, stack_capacity, memo_count, memo_capacity;
    size_t marks[PICKLE_MAX_NESTING], mark_count; /* heights of the stack */
} parser;

typedef struct opcode {
    bool (*apply)(parser *p);
    uint32_t operand_bytes;
    pickle_kind kind; /* of the value that it makes or extends */
    int items;        /* how many it takes off the stack, or SINCE_MARK */
} opcode;

static bool damaged(const parser *p) {
    return fail(p->err, "the pickle is damaged before its byte %zu; download the file again", p->at);
}

static bool take_bytes(parser *p, uint64_t count, const uint8_t **start) {
    if (count > p->size - p->at)
        return p->size < PICKLE_MAX_BYTES
                   ? fail(p->err, "the pickle is damaged or was cut short; download the file again")
                   : fail(p->err, "the pickle is damaged or larger than %s", text_of_bytes(PICKLE_MAX_BYTES).text);
    *start = p->bytes + p->at;
    p->at += count;
    return true;
}

static void push(parser *p, pickle_value *value) {
    p->stack = must_reserve(p->stack, &p->stack_capacity, p->height + 1, sizeof(pickle_value *));
    p->stack[p->height++] = value;
}

static bool push_new(parser *p, pickle_value value) {
    push(p, memcpy(arena_alloc(p->memory, 1, sizeof value), &value, sizeof value));
    return true;
}

/* What lies under the last mark is out of reach. */
static size_t reachable(const parser *p) {
    return p->height - (p->mark_count ? p->marks[p->mark_count - 1] : 0);
}

static pickle_value *top(const parser *p) {
    return reachable(p) ? p->stack[p->height - 1] : NULL;
}

static pickle_value *pop(parser *p) {
    return reachable(p) ? p->stack[--p->height] : NULL;
}

/* The items stay readable, just above the stack, until the next push. */
static bool pop_items(parser *p, size_t *count) {
    bool is_marked = p->op->items == SINCE_MARK;
    *count = is_marked ? reachable(p) : (size_t)p->op->items;
    if (is_marked ? !p->mark_count : *count > reachable(p)) return damaged(p);
    p->mark_count -= is_marked;
    p->height -= *count;
    return true;
}

/* Appends `count` values of the stack, from the height `first`. */
static void append(parser *p, pickle_value *container, size_t first, size_t count) {
    if (container->count + count > container->capacity) {
        container->capacity = 2 * container->count + (uint32_t)count;
        pickle_value **grown = arena_alloc(p->memory, container->capacity, sizeof(pickle_value *));
        if (container->count) memcpy(grown, container->items, container->count * sizeof(pickle_value *));
        container->items = grown;
    }
    for (size_t i = 0; i < count; i++)
        container->items[container->count++] = p->stack[first + i];
}

static bool check_protocol(parser *p) {
    return (p->operand >= OLDEST_PROTOCOL && p->operand <= NEWEST_PROTOCOL) ||
           fail(p->err, "the pickle has protocol %d; expected %d to %d", (int)p->operand, OLDEST_PROTOCOL,
                NEWEST_PROTOCOL);
}

/* A frame only tells how much to read ahead. */
static bool check_frame(parser *p) {
    return p->operand <= PICKLE_MAX_BYTES || damaged(p);
}

static bool stop(parser *p) {
    p->out->root = pop(p);
    return p->out->root || damaged(p);
}

static bool mark(parser *p) {
    if (p->mark_count == PICKLE_MAX_NESTING) return fail(p->err, "the pickle nests deeper than %d", PICKLE_MAX_NESTING);
    p->marks[p->mark_count++] = p->height;
    return true;
}

static bool remember(parser *p) {
    uint64_t index = p->op->operand_bytes ? p->operand : p->memo_count;
    if (index >= PICKLE_MAX_OPCODES || !top(p)) return damaged(p);
    p->memo = must_reserve(p->memo, &p->memo_capacity, index + 1, sizeof(pickle_value *));
    while (p->memo_count <= index)
        p->memo[p->memo_count++] = NULL;
    p->memo[index] = top(p);
    return true;
}

static bool recall(parser *p) {
    if (p->operand >= p->memo_count || !p->memo[p->operand]) return damaged(p);
    push(p, p->memo[p->operand]);
    return true;
}

static bool make_scalar(parser *p) {
    return push_new(p, (pickle_value){p->op->kind, .integer = (int64_t)p->operand});
}

static bool make_true(parser *p) {
    return push_new(p, (pickle_value){PICKLE_BOOL, .integer = 1});
}

static bool make_signed(parser *p) {
    return push_new(p, (pickle_value){PICKLE_INTEGER, .integer = (int32_t)p->operand});
}

/* The one big-endian operand. */
static bool make_float(parser *p) {
    pickle_value value = {.kind = PICKLE_FLOAT};
    memcpy(&value.real, &(uint64_t){__builtin_bswap64(p->operand)}, sizeof value.real);
    return push_new(p, value);
}

static bool make_string(parser *p) {
    const uint8_t *start;
    if (!take_bytes(p, p->operand, &start)) return false;
    const char *text = memcpy(arena_alloc(p->memory, p->operand + 1, 1), start, p->operand);
    return push_new(p, (pickle_value){p->op->kind, .size = (uint32_t)p->operand, .text = text});
}

/* Two's complement, in any number of bytes. */
static bool make_long(parser *p) {
    if (p->operand > sizeof(int64_t)) return make_string(p);
    const uint8_t *start;
    if (!take_bytes(p, p->operand, &start)) return false;
    int64_t integer = p->operand && start[p->operand - 1] >= 0x80 ? -1 : 0;
    memcpy(&integer, start, p->operand);
    return push_new(p, (pickle_value){PICKLE_INTEGER, .integer = integer});
}

static bool make_container(parser *p) {
    pickle_value container = {.kind = p->op->kind};
    size_t count;
    if (!pop_items(p, &count)) return false;
    append(p, &container, p->height, count);
    return push_new(p, container);
}

static bool extend_container(parser *p) {
    size_t count;
    if (!pop_items(p, &count)) return false;
    if (!pickle_is(top(p), p->op->kind) || (p->op->kind == PICKLE_DICT && count % 2)) return damaged(p);
    append(p, top(p), p->height, count);
    return true;
}

static bool make_global_from_stack(parser *p) {
    const char *name = pickle_name(pop(p)), *module = pickle_name(pop(p));
    if (!name || !module) return damaged(p);
    const char *global = arena_format(p->memory, "%s.%s", module, name);
    return p->admit(global, p->err) && push_new(p, (pickle_value){PICKLE_GLOBAL, .text = global});
}

static bool make_line(parser *p) {
    const uint8_t *feed = memchr(p->bytes + p->at, '\n', p->size - p->at);
    p->operand = feed ? (uint64_t)(feed - p->bytes) - p->at : UINT64_MAX;
    return make_string(p) && take_bytes(p, 1, &feed);
}

static bool make_global_from_lines(parser *p) {
    for (int line = 0; line < 2; line++)
        if (!make_line(p)) return false;
    return make_global_from_stack(p);
}

static bool make_call(parser *p) {
    const pickle_value *arguments = pop(p), *callee = pop(p);
    if (!pickle_is(arguments, PICKLE_TUPLE) || !pickle_is(callee, PICKLE_GLOBAL)) return damaged(p);
    if (strcmp(callee->text, "collections.OrderedDict") == 0 && !arguments->count)
        return push_new(p, (pickle_value){.kind = PICKLE_DICT});
    return push_new(p, (pickle_value){PICKLE_CALL, arguments->count, .text = callee->text, .items = arguments->items});
}

static bool attach_state(parser *p) {
    const pickle_value *state = pop(p);
    if (!pickle_is(top(p), PICKLE_DICT) && !pickle_is(top(p), PICKLE_CALL)) return damaged(p);
    top(p)->state = state;
    return true;
}

static bool make_reference(parser *p) {
    const pickle_value *id = pop(p);
    if (!pickle_is(id, PICKLE_TUPLE)) return damaged(p);
    push_new(p, (pickle_value){PICKLE_REFERENCE, id->count, .items = id->items});
    append(p, &p->out->references, p->height - 1, 1);
    return true;
}

/* With the names that Python's pickletools gives them. */
static const opcode opcodes[UINT8_MAX + 1] = {
    [0x80] = {check_protocol, .operand_bytes = 1},          /* PROTO */
    [0x95] = {check_frame, .operand_bytes = 8},             /* FRAME */
    ['.'] = {.apply = stop},                                /* STOP */
    ['('] = {.apply = mark},                                /* MARK */
    [0x94] = {.apply = remember},                           /* MEMOIZE */
    ['q'] = {remember, .operand_bytes = 1},                 /* BINPUT */
    ['r'] = {remember, .operand_bytes = 4},                 /* LONG_BINPUT */
    ['h'] = {recall, .operand_bytes = 1},                   /* BINGET */
    ['j'] = {recall, .operand_bytes = 4},                   /* LONG_BINGET */
    ['N'] = {make_scalar, .kind = PICKLE_NONE},             /* NONE */
    [0x89] = {make_scalar, .kind = PICKLE_BOOL},            /* NEWFALSE */
    [0x88] = {.apply = make_true},                          /* NEWTRUE */
    ['K'] = {make_scalar, 1, .kind = PICKLE_INTEGER},       /* BININT1 */
    ['M'] = {make_scalar, 2, .kind = PICKLE_INTEGER},       /* BININT2 */
    ['J'] = {make_signed, .operand_bytes = 4},              /* BININT */
    [0x8a] = {make_long, 1, .kind = PICKLE_BYTES},          /* LONG1 */
    [0x8b] = {make_long, 4, .kind = PICKLE_BYTES},          /* LONG4 */
    ['G'] = {make_float, .operand_bytes = 8},               /* BINFLOAT */
    [0x8c] = {make_string, 1, .kind = PICKLE_TEXT},         /* SHORT_BINUNICODE */
    ['X'] = {make_string, 4, .kind = PICKLE_TEXT},          /* BINUNICODE */
    ['U'] = {make_string, 1, .kind = PICKLE_TEXT},          /* SHORT_BINSTRING */
    ['T'] = {make_string, 4, .kind = PICKLE_TEXT},          /* BINSTRING */
    ['C'] = {make_string, 1, .kind = PICKLE_BYTES},         /* SHORT_BINBYTES */
    ['B'] = {make_string, 4, .kind = PICKLE_BYTES},         /* BINBYTES */
    [0x96] = {make_string, 8, .kind = PICKLE_BYTES},        /* BYTEARRAY8 */
    [')'] = {make_container, 0, PICKLE_TUPLE, 0},           /* EMPTY_TUPLE */
    [0x85] = {make_container, 0, PICKLE_TUPLE, 1},          /* TUPLE1 */
    [0x86] = {make_container, 0, PICKLE_TUPLE, 2},          /* TUPLE2 */
    [0x87] = {make_container, 0, PICKLE_TUPLE, 3},          /* TUPLE3 */
    ['t'] = {make_container, 0, PICKLE_TUPLE, SINCE_MARK},  /* TUPLE */
    [']'] = {make_container, 0, PICKLE_LIST, 0},            /* EMPTY_LIST */
    ['a'] = {extend_container, 0, PICKLE_LIST, 1},          /* APPEND */
    ['e'] = {extend_container, 0, PICKLE_LIST, SINCE_MARK}, /* APPENDS */
    ['}'] = {make_container, 0, PICKLE_DICT, 0},            /* EMPTY_DICT */
    ['s'] = {extend_container, 0, PICKLE_DICT, 2},          /* SETITEM */
    ['u'] = {extend_container, 0, PICKLE_DICT, SINCE_MARK}, /* SETITEMS */
    [0x8f] = {make_container, 0, PICKLE_SET, 0},            /* EMPTY_SET */
    [0x90] = {extend_container, 0, PICKLE_SET, SINCE_MARK}, /* ADDITEMS */
    [0x91] = {make_container, 0, PICKLE_SET, SINCE_MARK},   /* FROZENSET */
    ['c'] = {make_global_from_lines, .kind = PICKLE_TEXT},  /* GLOBAL */
    [0x93] = {.apply = make_global_from_stack},             /* STACK_GLOBAL */
    ['R'] = {.apply = make_call},                           /* REDUCE */
    [0x81] = {.apply = make_call},                          /* NEWOBJ */
    ['b'] = {.apply = attach_state},                        /* BUILD */
    ['Q'] = {.apply = make_reference},                      /* BINPERSID */
};

static bool apply_next_opcode(parser *p) {
    const uint8_t *code, *operand;
    if (!take_bytes(p, 1, &code)) return false;
    p->op = &opcodes[*code];
    if (!p->op->apply)
        return fail(p->err,
                    "the pickle has the opcode 0x%02x at its byte %zu, which weights do not need; it is damaged, or "
                    "older than protocol %d",
                    *code, p->at - 1, OLDEST_PROTOCOL);
    if (!take_bytes(p, p->op->operand_bytes, &operand)) return false;
    p->operand = 0;
    memcpy(&p->operand, operand, p->op->operand_bytes);
    return p->op->apply(p);
}

bool pickle_parse(pickle *out, const void *bytes, size_t size, pickle_filter *admit, arena *memory, qerror *err) {
    *out = (pickle){.references.kind = PICKLE_LIST};
    parser p = {out, bytes, MIN_OF(size, PICKLE_MAX_BYTES), .admit = admit, .memory = memory, .err = err};
    bool ok = true;
    for (size_t count = 0; ok && !out->root; count++)
        ok = count < PICKLE_MAX_OPCODES ? apply_next_opcode(&p)
                                        : fail(err, "the pickle has more than %d opcodes", PICKLE_MAX_OPCODES);
    out->bytes = p.at;
    free(p.stack);
    free(p.memo);
    return ok;
}

bool pickle_is(const pickle_value *value, pickle_kind kind) {
    return value && value->kind == kind;
}

bool pickle_is_call(const pickle_value *value, const char *global) {
    return pickle_is(value, PICKLE_CALL) && strcmp(value->text, global) == 0;
}

bool pickle_get_count(const pickle_value *value, uint64_t *count) {
    if (!pickle_is(value, PICKLE_INTEGER) || value->integer < 0) return false;
    *count = (uint64_t)value->integer;
    return true;
}

const pickle_value *pickle_item(const pickle_value *value, size_t index) {
    return value && index < value->count ? value->items[index] : NULL;
}

/* As in Python, the last of two equal keys counts. */
const pickle_value *pickle_member(const pickle_value *dict, const char *key) {
    for (size_t end = pickle_is(dict, PICKLE_DICT) ? dict->count : 0; end; end -= 2) {
        const pickle_value *name = dict->items[end - 2];
        if (name->kind == PICKLE_TEXT && strcmp(name->text, key) == 0 && name->size == strlen(key))
            return dict->items[end - 1];
    }
    return NULL;
}

const char *pickle_name(const pickle_value *value) {
    bool is_name = pickle_is(value, PICKLE_TEXT) && value->size <= MAX_NAME_BYTES &&
                   strlen(value->text) == value->size && text_valid_utf8(value->text, value->size) == value->size;
    return is_name ? value->text : NULL;
}
