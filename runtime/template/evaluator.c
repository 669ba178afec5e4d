#include "runtime/template/evaluator.h"

#include "runtime/template/builtins.h"
#include "runtime/template/print.h"

/* A loop's body, a macro's and a captured block each have one; `if` has none. */
typedef struct scope {
    const struct scope *outer;
    value variables; /* a dict */
} scope;

struct macro {
    const node *definition;
    const scope *home;
};

/* A loop's `if` may read what its body writes, so it is applied no further ahead than the body has looked. */
struct loop {
    const node *statement;
    scope *condition_scope;
    value candidates, items; /* lists: before and after the `if` */
    size_t tried, index;     /* into each of them */
};

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(context *cx, scope *in, const node *expression);
static flow execute(context *cx, scope *in, const node *statements, value *out);

/* In the arena, because a macro or `loop` that refers to it can outlive the block. */
static scope *new_scope(context *cx, const scope *outer) {
    scope *made = context_alloc(cx, sizeof *made);
    *made = (scope){outer, value_empty(VALUE_DICT)};
    return made;
}

static value look_up(context *cx, const scope *in, value name) {
    for (; in; in = in->outer) {
        context_spend(cx, 1);
        value found = dict_get(cx, in->variables, name);
        if (found.kind != VALUE_ABSENT) return found;
    }
    return builtin_function(cx, name);
}

static size_t chain_length(const node *first) {
    size_t length = 0;
    for (; first; first = first->next)
        length++;
    return length;
}

static void assign(context *cx, scope *in, const node *target, value assigned) {
    context_enter(cx);
    if (target->kind == NODE_NAME) {
        dict_set(cx, &in->variables, target->content, assigned);
    } else if (target->kind == NODE_ATTRIBUTE) {
        namespace_set(cx, look_up(cx, in, target->a->content), target->content, assigned);
    } else {
        value items = value_items(cx, assigned);
        if (items.size != chain_length(target->a))
            context_fail(cx, "expected %zu items to unpack, found %zu", chain_length(target->a), items.size);
        const node *part = target->a;
        for (size_t i = 0; part; i++, part = part->next)
            assign(cx, in, part, items.items[i]);
    }
    context_leave(cx);
}

static bool loop_reaches(context *cx, struct loop *loop, size_t index) {
    const node *condition = loop->statement->c;
    while (condition && index >= loop->items.size && loop->tried < loop->candidates.size) {
        value candidate = loop->candidates.items[loop->tried++];
        assign(cx, loop->condition_scope, loop->statement->a, candidate);
        if (value_is_true(evaluate(cx, loop->condition_scope, condition))) list_append(cx, &loop->items, candidate);
    }
    return index < loop->items.size;
}

static value loop_attribute(context *cx, struct loop *loop, value name) {
    size_t at = loop->index;
    int64_t index = (int64_t)at;
    if (value_is_word(name, "index0")) return value_int(index);
    if (value_is_word(name, "index")) return value_int(index + 1);
    if (value_is_word(name, "first")) return value_bool(at == 0);
    if (value_is_word(name, "last")) return value_bool(!loop_reaches(cx, loop, at + 1));
    if (value_is_word(name, "previtem")) return at ? loop->items.items[at - 1] : value_undefined(name);
    if (value_is_word(name, "nextitem"))
        return loop_reaches(cx, loop, at + 1) ? loop->items.items[at + 1] : value_undefined(name);
    loop_reaches(cx, loop, SIZE_MAX);
    int64_t length = (int64_t)loop->items.size;
    if (value_is_word(name, "length")) return value_int(length);
    if (value_is_word(name, "revindex")) return value_int(length - index);
    if (value_is_word(name, "revindex0")) return value_int(length - index - 1);
    context_fail(cx, "'loop.%.*s' is not supported", SHOWN(name));
}

static value captured(context *cx, scope *in, const node *statements) {
    value out = value_text("");
    execute(cx, in, statements, &out);
    return out;
}

static value call_macro(context *cx, const struct macro *macro, call_arguments arguments) {
    const node *definition = macro->definition;
    scope *inner = new_scope(cx, macro->home);
    size_t position = 0, keywords_used = 0;
    value defaulted = value_empty(VALUE_DICT);
    for (const node *parameter = definition->a; parameter; parameter = parameter->next) {
        value name = parameter->content, given;
        if (position < arguments.positional.size) {
            given = arguments.positional.items[position++];
        } else {
            given = dict_get(cx, arguments.keywords, name);
            keywords_used += given.kind != VALUE_ABSENT;
        }
        if (given.kind == VALUE_ABSENT && parameter->a) dict_set(cx, &defaulted, name, value_none());
        dict_set(cx, &inner->variables, name, value_or(given, value_undefined(name)));
    }
    if (position < arguments.positional.size || keywords_used < arguments.keywords.size / 2)
        context_fail(cx, "the macro '%.*s' does not take these arguments", SHOWN(definition->content));
    /* A default may refer to any argument that was given. */
    for (const node *parameter = definition->a; parameter; parameter = parameter->next)
        if (parameter->a && dict_get(cx, defaulted, parameter->content).kind != VALUE_ABSENT)
            dict_set(cx, &inner->variables, parameter->content, evaluate(cx, inner, parameter->a));
    return captured(cx, inner, definition->b);
}

/* A call, a filter or a test. */
static value evaluate_call(context *cx, scope *in, const node *call) {
    value subject = evaluate(cx, in, call->a);
    call_arguments arguments = {value_empty(VALUE_TUPLE), value_empty(VALUE_DICT)};
    for (const node *argument = call->b; argument; argument = argument->next) {
        if (argument->kind == NODE_KEYWORD)
            dict_set(cx, &arguments.keywords, argument->content, evaluate(cx, in, argument->a));
        else
            list_append(cx, &arguments.positional, evaluate(cx, in, argument));
    }
    if (call->kind == NODE_FILTER) return builtin_filter(cx, call->content, subject, arguments);
    if (call->kind == NODE_TEST) return builtin_test(cx, call->content, subject, arguments);
    if (subject.kind == VALUE_MACRO) return call_macro(cx, subject.macro, arguments);
    value_need(cx, subject, VALUE_FUNCTION);
    return builtin_run(cx, subject.function, *subject.inner, arguments);
}

static value evaluate_items(context *cx, scope *in, const node *items, value_kind kind) {
    value container = value_empty(kind);
    for (const node *item = items; item; item = item->next)
        list_append(cx, &container, evaluate(cx, in, item));
    return container;
}

static value evaluate_dict(context *cx, scope *in, const node *entries) {
    value parts = evaluate_items(cx, in, entries, VALUE_LIST), dict = value_empty(VALUE_DICT);
    for (size_t i = 0; i < parts.size; i += 2)
        dict_set(cx, &dict, parts.items[i], parts.items[i + 1]);
    return dict;
}

static value evaluate_comparisons(context *cx, scope *in, value left, const node *links) {
    for (const node *link = links; link; link = link->next) {
        value right = evaluate(cx, in, link->b);
        if (!value_is_true(value_operate(cx, link->op, left, right))) return value_bool(false);
        left = right;
    }
    return value_bool(true);
}

static value evaluate_slice(context *cx, scope *in, value sequence, const node *slice) {
    const node *parts[] = {slice->b, slice->c, slice->d};
    value bounds[COUNT_OF(parts)];
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        bounds[i] = parts[i] ? evaluate(cx, in, parts[i]) : value_none();
    return value_slice(cx, sequence, bounds[0], bounds[1], bounds[2]);
}

/* The expressions that begin by evaluating their `a`. */
static value evaluate_operator(context *cx, scope *in, const node *n) {
    value a = evaluate(cx, in, n->a);
    switch (n->kind) {
    case NODE_ATTRIBUTE:
        return a.kind == VALUE_LOOP ? loop_attribute(cx, a.loop, n->content) : value_attribute(cx, a, n->content);
    case NODE_INDEX: return value_subscript(cx, a, evaluate(cx, in, n->b));
    case NODE_SLICE: return evaluate_slice(cx, in, a, n);
    case NODE_SIGN: value_need_number(cx, a); return value_operate(cx, OP_MULTIPLY, a, n->content);
    case NODE_NOT: return value_bool(!value_is_true(a));
    case NODE_AND: return value_is_true(a) ? evaluate(cx, in, n->b) : a;
    case NODE_OR: return value_is_true(a) ? a : evaluate(cx, in, n->b);
    case NODE_COMPARISONS: return evaluate_comparisons(cx, in, a, n->b);
    case NODE_CONDITIONAL:
        if (value_is_true(a)) return evaluate(cx, in, n->b);
        return n->c ? evaluate(cx, in, n->c) : value_undefined(value_text("else"));
    default: return value_operate(cx, n->op, a, evaluate(cx, in, n->b));
    }
}

static value evaluate(context *cx, scope *in, const node *expression) {
    unsigned outer_line = cx->line;
    cx->line = expression->line;
    context_enter(cx);
    value result;
    switch (expression->kind) {
    case NODE_LITERAL: result = expression->content; break;
    case NODE_NAME: result = look_up(cx, in, expression->content); break;
    case NODE_LIST: result = evaluate_items(cx, in, expression->a, VALUE_LIST); break;
    case NODE_TUPLE: result = evaluate_items(cx, in, expression->a, VALUE_TUPLE); break;
    case NODE_DICT: result = evaluate_dict(cx, in, expression->a); break;
    case NODE_CAPTURE: result = captured(cx, new_scope(cx, in), expression->a); break;
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST: result = evaluate_call(cx, in, expression); break;
    default: result = evaluate_operator(cx, in, expression);
    }
    context_leave(cx);
    cx->line = outer_line;
    return result;
}

static flow execute_if(context *cx, scope *in, const node *branches, value *out) {
    for (const node *branch = branches; branch; branch = branch->next)
        if (!branch->a || value_is_true(evaluate(cx, in, branch->a))) return execute(cx, in, branch->b, out);
    return FLOW_ON;
}

static flow execute_for(context *cx, scope *in, const node *statement, value *out) {
    struct loop *loop = context_alloc(cx, sizeof *loop);
    loop->statement = statement;
    loop->condition_scope = new_scope(cx, in);
    *(statement->c ? &loop->candidates : &loop->items) = value_items(cx, evaluate(cx, in, statement->b));

    scope *body = new_scope(cx, in);
    bool completed_a_pass = false; /* Jinja runs `else` unless some pass came to the end of the body */
    flow ending = FLOW_ON;
    for (size_t i = 0; ending != FLOW_BREAK && loop_reaches(cx, loop, i); i++) {
        cx->line = statement->line;
        loop->index = i;
        assign(cx, body, statement->a, loop->items.items[i]);
        dict_set(cx, &body->variables, value_text("loop"), (value){.kind = VALUE_LOOP, .loop = loop});
        ending = execute(cx, body, statement->d, out);
        completed_a_pass |= ending == FLOW_ON;
        dict_clear(&body->variables);
    }
    return completed_a_pass ? FLOW_ON : execute(cx, body, statement->e, out);
}

static void define_macro(context *cx, scope *in, const node *definition) {
    struct macro *macro = context_alloc(cx, sizeof *macro);
    *macro = (struct macro){definition, in};
    dict_set(cx, &in->variables, definition->content, (value){.kind = VALUE_MACRO, .macro = macro});
}

static flow execute(context *cx, scope *in, const node *statements, value *out) {
    flow ending = FLOW_ON;
    context_enter(cx);
    for (const node *n = statements; n && ending == FLOW_ON; n = n->next) {
        cx->line = n->line;
        switch (n->kind) {
        case NODE_PRINT: string_append(cx, out, value_to_string(cx, evaluate(cx, in, n->a))); break;
        case NODE_IF: ending = execute_if(cx, in, n->a, out); break;
        case NODE_FOR: ending = execute_for(cx, in, n, out); break;
        case NODE_SET: assign(cx, in, n->a, evaluate(cx, in, n->b)); break;
        case NODE_MACRO: define_macro(cx, in, n); break;
        default: ending = n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    context_leave(cx);
    return ending;
}

value template_evaluate(context *cx, const node *statements, value variables) {
    scope *top = new_scope(cx, NULL);
    top->variables = variables;
    return captured(cx, top, statements);
}
