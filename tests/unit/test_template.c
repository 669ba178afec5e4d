/* The chat template interpreter: a table of cases that tests/reference checks against jinja2, and the limits. */
#include "common/json.h"
#include "common/memory.h"
#include "runtime/template/template.h"
#include "tests/support/check.h"

static cJSON *cases;

static int read_cases(void **) {
    qerror err;
    cases = json_read_object("tests/data/template/cases.json", &err);
    assert_ok(cases);
    return 0;
}

static int free_cases(void **) {
    cJSON_Delete(cases);
    return 0;
}

static const cJSON *first_case(const char *group) {
    const cJSON *first = cJSON_GetArrayItem(json_member(cases, group), 0);
    assert_that(first, "no cases under \"%s\"", group);
    return first;
}

static bool render(const char *source, const cJSON *variables, buffer *out, qerror *err) {
    chat_template *parsed = template_parse(source, strlen(source), err);
    bool rendered = parsed && template_render(parsed, variables, out, err);
    template_free(parsed);
    return rendered;
}

static void assert_renders(const char *source, const cJSON *variables, const char *expected) {
    qerror err;
    buffer out = {0};
    assert_that(render(source, variables, &out, &err), "%s: %s", source, err.message);
    assert_that(out.size == strlen(expected) && strcmp(out.data, expected) == 0, "%s: expected %.999s, got %.999s",
                source, expected, out.data);
    buffer_free(&out);
}

static void assert_error(const char *source, const char *part) {
    qerror err;
    buffer out = {0};
    assert_that(!render(source, json_member(cases, "variables"), &out, &err), "%.999s rendered", source);
    assert_contains(err.message, part);
    assert_null(out.data);
}

static void append_copies(buffer *out, const char *text, size_t count) {
    for (size_t i = 0; i < count; i++)
        buffer_append_text(out, text);
}

/* Renders `turns` messages in two common ways. Work that grew faster than the input would pass the limits. */
static void assert_renders_conversation(size_t turns, const char *content) {
    cJSON *variables = cJSON_CreateObject(), *messages = cJSON_AddArrayToObject(variables, "messages");
    buffer expected = {0};
    for (size_t i = 0; i < turns; i++) {
        cJSON *message = cJSON_CreateObject();
        cJSON_AddStringToObject(message, "role", "user");
        cJSON_AddStringToObject(message, "content", content);
        cJSON_AddItemToArray(messages, message);
        buffer_printf(&expected, "<user>%s</user>", content);
    }
    assert_renders("{% for m in messages %}"
                   "{{ '<' + m.role + '>' + m.content.split('</think>')[-1] | trim + '</' + m.role + '>' }}"
                   "{% endfor %}",
                   variables, expected.data);
    assert_renders("{% set ns = namespace(text='', seen=[]) %}{% for m in messages %}"
                   "{% set ns.seen = ns.seen + [messages[loop.index0:][0]] %}"
                   "{% set ns.text = ns.text ~ '<user>' ~ ns.seen[-1].content ~ '</user>' %}"
                   "{% endfor %}{{ ns.text }}",
                   variables, expected.data);
    buffer_free(&expected);
    cJSON_Delete(variables);
}

TEST(renders_as_jinja_does) {
    for (const cJSON *row = first_case("renders"); row; row = row->next)
        assert_renders(json_text(row, "template"), json_member(cases, "variables"), json_text(row, "output"));
}

TEST(fails_where_jinja_does) {
    for (const cJSON *row = first_case("fails"); row; row = row->next)
        assert_error(json_text(row, "template"), json_text(row, "error"));
}

TEST(names_what_it_does_not_implement) {
    for (const cJSON *row = first_case("refused"); row; row = row->next)
        assert_error(json_text(row, "template"), json_text(row, "error"));
}

TEST(appends_and_keeps_nothing_between_renderings) {
    char source[] = "{{ word }}{% set word = 'a\0b' + word[0] %}{{ word }}";
    static const char expected[] = "xya\0bxxya\0bx";
    qerror err;
    chat_template *parsed = template_parse(source, sizeof source - 1, &err);
    assert_ok(parsed);
    memset(source, '?', sizeof source);
    cJSON *variables = cJSON_Parse("{\"word\": \"xy\"}");
    buffer out = {0};
    assert_ok(template_render(parsed, variables, &out, &err));
    assert_ok(template_render(parsed, variables, &out, &err));
    assert_int_equal(out.size, sizeof expected - 1);
    assert_memory_equal(out.data, expected, sizeof expected);
    buffer_free(&out);
    cJSON_Delete(variables);
    template_free(parsed);
}

TEST(needs_utf8_and_an_object) {
    assert_error("a\n\xff", "line 2: the template is not valid UTF-8");
    qerror err;
    buffer out = {0};
    cJSON *variables = cJSON_CreateObject();
    cJSON_AddStringToObject(variables, "content", "\xc3");
    assert_fails(render("", variables, &out, &err), "a message or variable is not valid UTF-8");
    assert_fails(render("", NULL, &out, &err), "expected a dict");
    cJSON_Delete(variables);
}

TEST(renders_a_long_conversation) {
    assert_renders_conversation(10000, "Long enough that copying the text so far on each turn would pass the limits.");
}

TEST(renders_a_large_message) {
    buffer content = {0};
    append_copies(&content, "ten bytes.", 1 << 20);
    assert_renders_conversation(1, content.data);
    buffer_free(&content);
}

TEST(limits_the_source) {
    buffer source = {0};
    append_copies(&source, "x", TEMPLATE_MAX_SOURCE_BYTES);
    assert_renders(source.data, json_member(cases, "variables"), source.data);
    append_copies(&source, "x", 1);
    assert_error(source.data, "the limit is 1048576");
    buffer_free(&source);
}

TEST(limits_nesting_in_the_source) {
    static const struct {
        const char *start, *repeated, *end, *error;
    } shapes[] = {
        {"{{ ", "(", "", "deeper than 200"},           {"{{ ", "[", "", "deeper than 200"},
        {"{{ ", "-", "", "deeper than 200"},           {"{{ ", "not ", "", "deeper than 200"},
        {"{{ ", "a is in [", "", "deeper than 200"},   {"{{ ", "1 if 0 else ", "", "deeper than 200"},
        {"{% set ", "(", "", "deeper than 200"},       {"", "{% if 1 %}", "", "deeper than 200"},
        {"{{ 1", " + 1", " }}", "deeper than 1000"},   {"{{ 1", " if 1", " }}", "deeper than 200"},
        {"{{ 1", " | abs", " }}", "deeper than 1000"}, {"{{ 'a' | map(", "'map', ", "'upper') }}", "deeper than 1000"},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        buffer source = {0};
        buffer_append_text(&source, shapes[i].start);
        append_copies(&source, shapes[i].repeated, 80000);
        buffer_append_text(&source, shapes[i].end);
        assert_error(source.data, shapes[i].error);
        buffer_free(&source);
    }
}

#define NESTED(levels, item) \
    "{% set ns = namespace(x=[]) %}{% for i in range(" #levels ") %}{% set ns.x = " item " %}{% endfor %}"

TEST(limits_nesting_in_values) {
    assert_error(NESTED(50000, "[ns.x]") "{{ ns.x }}", "deeper than 1000");
    assert_error(NESTED(50000, "{'a': ns.x}") "{{ ns.x | tojson }}", "deeper than 1000");
    assert_error(NESTED(50000, "[ns.x]") "{{ ns.x == ns.x }}", "deeper than 1000");
    assert_error(NESTED(50000, "[ns.x]") "{{ ns.x < ns.x[0] }}", "deeper than 1000");
}

TEST(limits_steps) {
    assert_error("{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
                 "more than 25000000 steps");
    assert_error(NESTED(64, "[ns.x, ns.x]") "{{ ns.x == ns.x }}", "more than 25000000 steps");
    assert_error("{% set s = 'x' * 1000000 %}{% for a in range(100000) %}{{ 'y' in s }}{% endfor %}",
                 "more than 25000000 steps");
}

TEST(limits_text_and_memory) {
    assert_error("{{ 'x' * 1000 * 9223372036854775807 }}", "a text of more than 64 MiB");
    assert_error("{% set s = 'x' * 1000 %}{% for a in range(99999) %}{{ s }}{% endfor %}",
                 "a text of more than 64 MiB");
    assert_error(NESTED(64, "ns.x + ns.x + [1]"), "more than 384 MiB of memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(renders_as_jinja_does),
        cmocka_unit_test(fails_where_jinja_does),
        cmocka_unit_test(names_what_it_does_not_implement),
        cmocka_unit_test(appends_and_keeps_nothing_between_renderings),
        cmocka_unit_test(needs_utf8_and_an_object),
        cmocka_unit_test(renders_a_long_conversation),
        cmocka_unit_test(renders_a_large_message),
        cmocka_unit_test(limits_the_source),
        cmocka_unit_test(limits_nesting_in_the_source),
        cmocka_unit_test(limits_nesting_in_values),
        cmocka_unit_test(limits_steps),
        cmocka_unit_test(limits_text_and_memory),
    };
    return cmocka_run_group_tests(tests, read_cases, free_cases);
}
