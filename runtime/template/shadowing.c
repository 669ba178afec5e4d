#include "runtime/template/shadowing.h"

typedef struct mentions {
    const struct mentions *outer;
    value names; /* a dict: for each name, whether its first mention is an assignment outside any `if` */
} mentions;

static void shadow_scope(context *cx, const mentions *outer, const node *parameters, node **statements);

static bool is_mentioned(context *cx, const mentions *scope, value name) {
    for (; scope; scope = scope->outer) {
        context_spend(cx, 1);
        if (dict_get(cx, scope->names, name).kind != VALUE_ABSENT) return true;
    }
    return false;
}

static void note_name(context *cx, mentions *scope, value name, bool assigns) {
    if (!is_mentioned(cx, scope, name)) dict_set(cx, &scope->names, name, value_bool(assigns));
}

/* Follows `a` in a loop, since a long run of operators nests there without limit. */
static void note_expressions(context *cx, mentions *scope, const node *expressions) {
    for (const node *n = expressions; n; n = n->next)
        for (const node *part = n; part && part->kind != NODE_CAPTURE; part = part->a) {
            if (part->kind == NODE_NAME) note_name(cx, scope, part->content, false);
            if (part != n) note_expressions(cx, scope, part->next);
            note_expressions(cx, scope, part->b);
            note_expressions(cx, scope, part->c);
            note_expressions(cx, scope, part->d);
        }
}

static void note_targets(context *cx, mentions *scope, const node *targets, bool always_run) {
    for (const node *n = targets; n; n = n->next) {
        if (n->kind == NODE_NAME)
            note_name(cx, scope, n->content, always_run);
        else
            note_targets(cx, scope, n->a, always_run && n->kind == NODE_TUPLE);
    }
}

static void note_statements(context *cx, mentions *scope, const node *statements, bool always_run) {
    for (const node *n = statements; n; n = n->next) {
        if (n->kind == NODE_SET || n->kind == NODE_FOR) note_expressions(cx, scope, n->b);
        if (n->kind == NODE_PRINT || n->kind == NODE_BRANCH) note_expressions(cx, scope, n->a);
        if (n->kind == NODE_SET) note_targets(cx, scope, n->a, always_run);
        if (n->kind == NODE_MACRO) note_name(cx, scope, n->content, always_run);
        if (n->kind == NODE_IF) note_statements(cx, scope, n->a, false);
        if (n->kind == NODE_BRANCH) note_statements(cx, scope, n->b, false);
    }
}

static void shadow_capture(context *cx, const mentions *scope, node *expression) {
    while (expression->kind == NODE_FILTER)
        expression = expression->a;
    if (expression->kind == NODE_CAPTURE) shadow_scope(cx, scope, NULL, &expression->a);
}

static void shadow_inner_scopes(context *cx, const mentions *scope, node *statements) {
    for (node *n = statements; n; n = n->next) {
        switch (n->kind) {
        case NODE_PRINT: shadow_capture(cx, scope, n->a); break;
        case NODE_SET: shadow_capture(cx, scope, n->b); break;
        case NODE_IF: shadow_inner_scopes(cx, scope, n->a); break;
        case NODE_BRANCH: shadow_inner_scopes(cx, scope, n->b); break;
        case NODE_MACRO: shadow_scope(cx, scope, n->a, &n->b); break;
        case NODE_FOR:
            shadow_scope(cx, scope, n->a, &n->d);
            shadow_scope(cx, scope, NULL, &n->e);
            break;
        default: break;
        }
    }
}

static void prepend_undefinition(context *cx, node **statements, value name) {
    node *set = context_alloc(cx, 3 * sizeof *set);
    set[0] = (node){.kind = NODE_SET, .line = (*statements)->line, .a = &set[1], .b = &set[2], .next = *statements};
    set[1] = (node){.kind = NODE_NAME, .content = name};
    set[2] = (node){.kind = NODE_LITERAL, .content = value_undefined(name)};
    *statements = set;
}

/* `parameters` are a macro's, or the target of a loop. */
static void shadow_scope(context *cx, const mentions *outer, const node *parameters, node **statements) {
    if (!*statements) return;
    mentions scope = {outer, value_empty(VALUE_DICT)};
    for (const node *n = parameters; n && n->kind == NODE_KEYWORD; n = n->next)
        note_name(cx, &scope, n->content, false);
    note_expressions(cx, &scope, parameters);
    note_statements(cx, &scope, *statements, true);
    shadow_inner_scopes(cx, &scope, *statements);
    for (size_t i = 0; i < scope.names.size; i += 2)
        if (value_is_true(scope.names.items[i + 1])) prepend_undefinition(cx, statements, scope.names.items[i]);
}

void template_shadow_names(context *cx, node **statements) {
    shadow_scope(cx, NULL, NULL, statements);
}
