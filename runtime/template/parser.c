/* Recursive descent, with Jinja's precedence: unlike Python's, `**` groups to the left and binds looser than a sign. */
#include "runtime/template/parser.h"

#include "common/text.h"

typedef struct {
    context *cx;
    const token *token;
    bool in_loop, in_macro;
} parser;

typedef struct {
    node *first, *last;
} chain;

typedef enum { LEVEL_COMPARISON, LEVEL_SUM, LEVEL_CONCAT, LEVEL_PRODUCT, LEVEL_POWER, LEVEL_UNARY } precedence;

static const struct {
    const char *spelling;
    precedence level;
} operators[] = {
    [OP_EQUAL] = {"==", LEVEL_COMPARISON},
    [OP_UNEQUAL] = {"!=", LEVEL_COMPARISON},
    [OP_LESS] = {"<", LEVEL_COMPARISON},
    [OP_LESS_EQUAL] = {"<=", LEVEL_COMPARISON},
    [OP_GREATER] = {">", LEVEL_COMPARISON},
    [OP_GREATER_EQUAL] = {">=", LEVEL_COMPARISON},
    [OP_IN] = {"in", LEVEL_COMPARISON},
    [OP_NOT_IN] = {"not", LEVEL_COMPARISON},
    [OP_ADD] = {"+", LEVEL_SUM},
    [OP_SUBTRACT] = {"-", LEVEL_SUM},
    [OP_CONCAT] = {"~", LEVEL_CONCAT},
    [OP_MULTIPLY] = {"*", LEVEL_PRODUCT},
    [OP_DIVIDE] = {"/", LEVEL_PRODUCT},
    [OP_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
    [OP_MODULO] = {"%", LEVEL_PRODUCT},
    [OP_POWER] = {"**", LEVEL_POWER},
};

static node *parse_expression(parser *p);
static node *parse_statements(parser *p);

static bool spells(const token *t, const char *word) {
    return (t->kind == TOKEN_SYMBOL || t->kind == TOKEN_NAME) && value_is_word(t->content, word);
}

static bool sees(const parser *p, const char *word) {
    return spells(p->token, word);
}

static value take(parser *p) {
    const token *taken = p->token;
    p->cx->line = taken->line;
    p->token = taken->next;
    return taken->content;
}

static bool skip(parser *p, const char *word) {
    if (!sees(p, word)) return false;
    take(p);
    return true;
}

[[noreturn]] static void unexpected(parser *p, const char *expected) {
    const token *found = p->token;
    p->cx->line = found->line;
    if (found->kind == TOKEN_END) context_fail(p->cx, "expected %s, found the end of the template", expected);
    if (found->kind == TOKEN_LITERAL) value_refuse(p->cx, found->content, expected);
    context_fail(p->cx, "expected %s, found '%.*s'", expected, SHOWN(found->content));
}

static void expect(parser *p, const char *word) {
    if (!skip(p, word)) unexpected(p, arena_format(&p->cx->pool, "'%s'", word));
}

static value expect_name(parser *p) {
    if (p->token->kind != TOKEN_NAME) unexpected(p, "a name");
    return take(p);
}

static node *make(parser *p, node_kind kind, node *a) {
    node *made = context_alloc(p->cx, sizeof *made);
    *made = (node){.kind = kind, .line = p->cx->line, .a = a};
    return made;
}

static node *make_with(parser *p, node_kind kind, node *a, value content) {
    node *made = make(p, kind, a);
    made->content = content;
    return made;
}

static node *chain_add(chain *nodes, node *added) {
    *(nodes->last ? &nodes->last->next : &nodes->first) = added;
    return nodes->last = added;
}

/* Steps over the comma before an item. At the end of the items, steps over `closer` and is false. */
static bool more_items(parser *p, const chain *items, const char *closer) {
    if (items->first && !skip(p, ",")) {
        expect(p, closer);
        return false;
    }
    return !skip(p, closer);
}

/* One item, or a tuple if a comma follows it. */
static node *parse_tuple(parser *p, node *(*parse_item)(parser *)) {
    chain items = {0};
    chain_add(&items, parse_item(p));
    if (!sees(p, ",")) return items.first;
    while (skip(p, ",") && !sees(p, ")") && !sees(p, "}}") && !sees(p, "%}"))
        chain_add(&items, parse_item(p));
    return make(p, NODE_TUPLE, items.first);
}

static node *parse_name(parser *p) {
    if (skip(p, "true") || skip(p, "True")) return make_with(p, NODE_LITERAL, NULL, value_bool(true));
    if (skip(p, "false") || skip(p, "False")) return make_with(p, NODE_LITERAL, NULL, value_bool(false));
    if (skip(p, "none") || skip(p, "None")) return make_with(p, NODE_LITERAL, NULL, value_none());
    bool is_special =
        sees(p, "self") || (p->in_macro && (sees(p, "varargs") || sees(p, "kwargs") || sees(p, "caller")));
    value name = expect_name(p);
    if (is_special) context_fail(p->cx, "the variable '%.*s' is not supported", SHOWN(name));
    return make_with(p, NODE_NAME, NULL, name);
}

static node *parse_primary(parser *p) {
    if (p->token->kind == TOKEN_LITERAL) return make_with(p, NODE_LITERAL, NULL, take(p));
    if (p->token->kind == TOKEN_NAME) return parse_name(p);
    if (skip(p, "(")) {
        node *inner = sees(p, ")") ? make(p, NODE_TUPLE, NULL) : parse_tuple(p, parse_expression);
        expect(p, ")");
        return inner;
    }
    bool is_dict = skip(p, "{");
    if (!is_dict && !skip(p, "[")) unexpected(p, "an expression");
    chain items = {0};
    while (more_items(p, &items, is_dict ? "}" : "]")) {
        chain_add(&items, parse_expression(p));
        if (!is_dict) continue;
        expect(p, ":");
        chain_add(&items, parse_expression(p));
    }
    return make(p, is_dict ? NODE_DICT : NODE_LIST, items.first);
}

/* The arguments in the parentheses, if any follow. */
static node *parse_arguments(parser *p) {
    chain arguments = {0};
    if (!skip(p, "(")) return NULL;
    while (more_items(p, &arguments, ")")) {
        if (sees(p, "*") || sees(p, "**")) context_fail(p->cx, "unpacking arguments with * or ** is not supported");
        if (p->token->kind == TOKEN_NAME && spells(p->token->next, "=")) {
            value name = take(p);
            expect(p, "=");
            chain_add(&arguments, make_with(p, NODE_KEYWORD, parse_expression(p), name));
        } else {
            if (arguments.last && arguments.last->kind == NODE_KEYWORD) unexpected(p, "a keyword argument");
            chain_add(&arguments, parse_expression(p));
        }
    }
    return arguments.first;
}

static node *parse_subscript(parser *p, node *subject) {
    node *subscript = make(p, NODE_INDEX, subject);
    if (!sees(p, ":")) subscript->b = parse_expression(p);
    if (skip(p, ":")) {
        subscript->kind = NODE_SLICE;
        if (!sees(p, ":") && !sees(p, "]")) subscript->c = parse_expression(p);
        if (skip(p, ":") && !sees(p, "]")) subscript->d = parse_expression(p);
    }
    expect(p, "]");
    return subscript;
}

static node *parse_postfixes(parser *p, node *subject) {
    for (;;) {
        if (skip(p, "[")) {
            subject = parse_subscript(p, subject);
        } else if (sees(p, "(")) {
            subject = make(p, NODE_CALL, subject);
            subject->b = parse_arguments(p);
        } else if (!skip(p, ".")) {
            return subject;
        } else if (p->token->content.kind == VALUE_INT) {
            subject = make(p, NODE_INDEX, subject);
            subject->b = parse_primary(p);
        } else {
            subject = make_with(p, NODE_ATTRIBUTE, subject, expect_name(p));
        }
    }
}

static node *parse_filter(parser *p, node *subject) {
    node *filter = make_with(p, NODE_FILTER, subject, expect_name(p));
    filter->b = parse_arguments(p);
    return filter;
}

static node *parse_test(parser *p, node *subject) {
    bool negated = skip(p, "not");
    node *test = make_with(p, NODE_TEST, subject, expect_name(p));
    bool sees_operand = p->token->kind == TOKEN_NAME ? !sees(p, "else") && !sees(p, "or") && !sees(p, "and")
                                                     : p->token->kind == TOKEN_LITERAL || sees(p, "[") || sees(p, "{");
    test->b = sees_operand ? parse_postfixes(p, parse_primary(p)) : parse_arguments(p);
    return negated ? make(p, NODE_NOT, test) : test;
}

static node *parse_deeper(parser *p, node *(*parse)(parser *)) {
    context_enter(p->cx);
    node *parsed = parse(p);
    context_leave(p->cx);
    return parsed;
}

static node *parse_signed(parser *p) {
    bool negative = skip(p, "-");
    if (!negative && !skip(p, "+")) return parse_postfixes(p, parse_primary(p));
    return make_with(p, NODE_SIGN, parse_deeper(p, parse_signed), value_int(negative ? -1 : 1));
}

static node *parse_unary(parser *p) {
    node *subject = parse_signed(p);
    while (sees(p, "|") || sees(p, "is"))
        subject = value_is_word(take(p), "|") ? parse_filter(p, subject) : parse_test(p, subject);
    return subject;
}

/* If an operator of `level` follows, a node for it and its right operand; else NULL. */
static node *parse_operator(parser *p, precedence level, node *left);

static node *parse_binary(parser *p, precedence level) {
    if (level == LEVEL_UNARY) return parse_unary(p);
    node *left = parse_binary(p, level + 1);
    for (node *binary; (binary = parse_operator(p, level, left));)
        left = binary;
    return left;
}

static node *parse_operator(parser *p, precedence level, node *left) {
    for (operation op = 0; op < COUNT_OF(operators); op++) {
        if (operators[op].level != level || !skip(p, operators[op].spelling)) continue;
        if (op == OP_NOT_IN) expect(p, "in");
        node *binary = make(p, NODE_BINARY, left);
        binary->op = op;
        binary->b = parse_binary(p, level + 1);
        return binary;
    }
    return NULL;
}

static node *parse_not(parser *p) {
    if (skip(p, "not")) return make(p, NODE_NOT, parse_deeper(p, parse_not));
    node *left = parse_binary(p, LEVEL_SUM);
    chain links = {0};
    for (node *link; (link = parse_operator(p, LEVEL_COMPARISON, NULL));)
        chain_add(&links, link);
    if (!links.first) return left;
    node *comparisons = make(p, NODE_COMPARISONS, left);
    comparisons->b = links.first;
    return comparisons;
}

static node *parse_logic(parser *p, const char *word, node_kind kind, node *(*parse_operand)(parser *)) {
    node *left = parse_operand(p);
    while (skip(p, word)) {
        left = make(p, kind, left);
        left->b = parse_operand(p);
    }
    return left;
}

static node *parse_and(parser *p) {
    return parse_logic(p, "and", NODE_AND, parse_not);
}

static node *parse_or(parser *p) {
    return parse_logic(p, "or", NODE_OR, parse_and);
}

static node *parse_conditions(parser *p, node *result) {
    if (!skip(p, "if")) return result;
    context_enter(p->cx);
    node *conditional = make(p, NODE_CONDITIONAL, parse_or(p));
    conditional->b = result;
    if (skip(p, "else")) conditional->c = parse_expression(p);
    conditional = parse_conditions(p, conditional);
    context_leave(p->cx);
    return conditional;
}

static node *parse_expression(parser *p) {
    return parse_conditions(p, parse_deeper(p, parse_or));
}

/* What `for` or `set` assigns to: a name, a namespace's attribute, or a tuple of them. */
static node *parse_target(parser *p) {
    if (skip(p, "(")) {
        context_enter(p->cx);
        node *inner = parse_tuple(p, parse_target);
        context_leave(p->cx);
        expect(p, ")");
        return inner;
    }
    node *name = parse_name(p);
    if (name->kind != NODE_NAME || (p->in_loop && value_is_word(name->content, "loop")))
        context_fail(p->cx, "a constant or 'loop' cannot be assigned to");
    return skip(p, ".") ? make_with(p, NODE_ATTRIBUTE, name, expect_name(p)) : name;
}

/* From the end of a block's opening tag to the name of the tag that divides or closes it. */
static node *parse_body(parser *p, bool in_loop) {
    bool was_in_loop = p->in_loop;
    skip(p, ":");
    expect(p, "%}");
    p->in_loop = in_loop;
    node *body = parse_deeper(p, parse_statements);
    p->in_loop = was_in_loop;
    skip(p, "{%");
    return body;
}

static node *parse_if(parser *p) {
    chain branches = {0};
    do {
        node *branch = chain_add(&branches, make(p, NODE_BRANCH, parse_tuple(p, parse_or)));
        branch->b = parse_body(p, p->in_loop);
    } while (skip(p, "elif"));
    if (skip(p, "else")) {
        node *branch = chain_add(&branches, make(p, NODE_BRANCH, NULL));
        branch->b = parse_body(p, p->in_loop);
    }
    expect(p, "endif");
    return make(p, NODE_IF, branches.first);
}

static node *parse_for(parser *p) {
    node *loop = make(p, NODE_FOR, parse_tuple(p, parse_target));
    expect(p, "in");
    loop->b = parse_tuple(p, parse_or);
    if (skip(p, "if")) loop->c = parse_expression(p);
    if (skip(p, "recursive")) context_fail(p->cx, "a recursive loop is not supported");
    loop->d = parse_body(p, true);
    if (skip(p, "else")) loop->e = parse_body(p, p->in_loop);
    expect(p, "endfor");
    return loop;
}

/* A block as an expression: its output, through the filters of its opening tag. */
static node *parse_capture(parser *p, bool has_filter, const char *end) {
    node *capture = make(p, NODE_CAPTURE, NULL), *result = has_filter ? parse_filter(p, capture) : capture;
    while (skip(p, "|"))
        result = parse_filter(p, result);
    capture->a = parse_body(p, false);
    expect(p, end);
    return result;
}

static node *parse_set(parser *p) {
    node *set = make(p, NODE_SET, parse_tuple(p, parse_target));
    set->b = skip(p, "=") ? parse_tuple(p, parse_expression) : parse_capture(p, false, "endset");
    return set;
}

static node *parse_filter_block(parser *p) {
    return make(p, NODE_PRINT, parse_capture(p, true, "endfilter"));
}

static node *parse_generation(parser *p) {
    return make(p, NODE_PRINT, parse_capture(p, false, "endgeneration"));
}

static node *parse_macro(parser *p) {
    node *macro = make_with(p, NODE_MACRO, NULL, expect_name(p));
    bool was_in_macro = p->in_macro;
    p->in_macro = true;
    chain parameters = {0};
    expect(p, "(");
    while (more_items(p, &parameters, ")")) {
        bool needs_default = parameters.last && parameters.last->a;
        node *parameter = chain_add(&parameters, make_with(p, NODE_KEYWORD, NULL, expect_name(p)));
        if (!needs_default && !sees(p, "=")) continue;
        expect(p, "=");
        parameter->a = parse_expression(p);
    }
    macro->a = parameters.first;
    macro->b = parse_body(p, false);
    p->in_macro = was_in_macro;
    expect(p, "endmacro");
    return macro;
}

static node *parse_tag(parser *p) {
    if (skip(p, "if")) return parse_if(p);
    if (skip(p, "for")) return parse_for(p);
    if (skip(p, "set")) return parse_set(p);
    if (skip(p, "macro")) return parse_macro(p);
    if (skip(p, "filter")) return parse_filter_block(p);
    if (skip(p, "generation")) return parse_generation(p);
    value name = expect_name(p);
    if (!value_is_word(name, "break") && !value_is_word(name, "continue"))
        context_fail(p->cx, "the tag '%.*s' is not supported", SHOWN(name));
    if (!p->in_loop) context_fail(p->cx, "'%.*s' needs a loop, with only 'if' blocks between them", SHOWN(name));
    return make(p, value_is_word(name, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
}

static bool sees_end_of_body(const parser *p) {
    if (!sees(p, "{%")) return p->token->kind == TOKEN_END;
    const token *name = p->token->next;
    return spells(name, "elif") || spells(name, "else") ||
           (name->kind == TOKEN_NAME && name->content.size > 3 && text_starts_with(name->content.bytes, "end"));
}

static node *parse_statements(parser *p) {
    chain statements = {0};
    while (!sees_end_of_body(p)) {
        if (skip(p, "{%")) {
            chain_add(&statements, parse_tag(p));
            expect(p, "%}");
        } else if (skip(p, "{{")) {
            chain_add(&statements, make(p, NODE_PRINT, parse_tuple(p, parse_expression)));
            expect(p, "}}");
        } else {
            chain_add(&statements, make(p, NODE_PRINT, make_with(p, NODE_LITERAL, NULL, take(p))));
        }
    }
    return statements.first;
}

node *template_parse_tokens(context *cx, const token *tokens) {
    parser p = {.cx = cx, .token = tokens};
    node *statements = parse_statements(&p);
    if (skip(&p, "{%")) context_fail(cx, "'%.*s' has no block to end", SHOWN(p.token->content));
    return statements;
}
