#include "runtime/template/template.h"

#include "runtime/template/evaluator.h"
#include "runtime/template/shadowing.h"

#include <stdlib.h>

struct chat_template {
    arena pool;
    const node *statements;
};

typedef struct {
    value source;
    node *statements;
} parse_job;

typedef struct {
    const node *statements;
    const cJSON *variables;
    buffer *out;
} render_job;

static void parse(context *cx, void *data) {
    parse_job *job = data;
    if (job->source.size > TEMPLATE_MAX_SOURCE_BYTES)
        context_fail(cx, "the template has %zu bytes; the limit is %d", job->source.size, TEMPLATE_MAX_SOURCE_BYTES);
    job->statements = template_parse_tokens(cx, template_lex(cx, job->source.bytes, job->source.size));
    template_shadow_names(cx, &job->statements);
}

static void render(context *cx, void *data) {
    static const char *const none_by_default[] = {"tools", "documents"};
    const render_job *job = data;
    value variables = value_need(cx, value_of_json(cx, job->variables), VALUE_DICT);
    for (size_t i = 0; i < COUNT_OF(none_by_default); i++) {
        value name = value_text(none_by_default[i]);
        dict_set(cx, &variables, name, value_or(dict_get(cx, variables, name), value_none()));
    }
    value text = template_evaluate(cx, job->statements, variables);
    buffer_append(job->out, text.bytes, text.size);
}

chat_template *template_parse(const char *source, size_t size, qerror *err) {
    context cx = {.max_depth = TEMPLATE_MAX_NESTING, .err = err};
    parse_job job = {.source = value_string(source, size)};
    if (!context_run(&cx, parse, &job)) {
        arena_free(&cx.pool);
        return NULL;
    }
    chat_template *parsed = must_alloc(1, sizeof *parsed);
    *parsed = (chat_template){cx.pool, job.statements};
    return parsed;
}

bool template_render(const chat_template *parsed, const cJSON *variables, buffer *out, qerror *err) {
    context cx = {.max_depth = TEMPLATE_MAX_DEPTH, .err = err};
    render_job job = {parsed->statements, variables, out};
    bool rendered = context_run(&cx, render, &job);
    arena_free(&cx.pool);
    return rendered;
}

void template_free(chat_template *parsed) {
    if (!parsed) return;
    arena_free(&parsed->pool);
    free(parsed);
}
