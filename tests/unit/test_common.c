/* JSON as people save it, half floats, terminal text, and files that are replaced whole or not at all. */
#include "common/file.h"
#include "common/half.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/output.h"
#include "common/text.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <math.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static cJSON *parse(const char *text, qerror *err) {
    return json_parse(text, strlen(text), err);
}

TEST(json_takes_a_bom_crlf_and_pythons_numbers) {
    qerror err;
    cJSON *value =
        parse("\xef\xbb\xbf{\r\n\"a\": -Infinity, \"b\": NaN, \"A\": \"NaN \\\" Infinity\", \"c\": -1}\r\n", &err);
    assert_ok(value);
    assert_null(json_member(value, "a"));
    assert_null(json_member(value, "b"));
    assert_string_equal(json_text(value, "A"), "NaN \" Infinity");
    assert_true(json_member(value, "c")->valuedouble == -1);
    cJSON_Delete(value);
}

TEST(json_errors_say_where) {
    qerror err;
    assert_fails(parse("{\n  \"\xc3\xa9\": tru\n}", &err), "line 2, column 8");
    assert_fails(parse("{} x", &err), "line 1, column 4");
    assert_fails(parse("{\"a\": [1,", &err), "ends too early");
    assert_fails(parse("", &err), "empty");
    assert_fails(parse("{\"a\": 1,\r\n}", &err), "no comma after the last");
    assert_fails(parse("[1, ]", &err), "no comma after the last");
    assert_fails(parse("{\n// why\n}", &err), "no comments");
    assert_fails(parse("{'a': 1}", &err), "double quotes");
    assert_fails(parse("```json\n{}\n```", &err), "Markdown");
    assert_fails(parse("\"\\", &err), "line 1");
    assert_fails(parse("\"\xe9\"", &err), "not valid UTF-8");
    assert_fails(parse("\"a\\u0000b\"", &err), "NUL");
    assert_fails(parse("\"\\u00zz\"", &err), "malformed");
    assert_fails(json_parse("\xff\xfe{\0}\0", 6, &err), "UTF-16");
}

TEST(json_strings_are_escaped) {
    buffer out = {0};
    json_append_string(&out, "a\"\\\n\0\x1b\xc3\xa9", 8);
    assert_string_equal(out.data, "\"a\\\"\\\\\\n\\u0000\\u001b\xc3\xa9\"");
    buffer_free(&out);
}

static double f16_by_definition(uint32_t bits) {
    int exponent = (int)(bits >> 10), fraction = (int)(bits & 1023);
    return exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
}

TEST(every_f16_widens_exactly_and_narrows_to_nearest_even) {
    for (uint32_t bits = 0; bits < 0x7c00; bits++) {
        float value = (float)f16_by_definition(bits), halfway = (float)((value + f16_by_definition(bits + 1)) / 2);
        assert_true(float_of_f16((uint16_t)bits) == value && float_of_f16((uint16_t)(bits | 0x8000)) == -value);
        assert_int_equal(f16_of_float(-value), bits | 0x8000);
        assert_int_equal(f16_of_float(nextafterf(halfway, 0)), bits);
        assert_int_equal(f16_of_float(halfway), bits + bits % 2);
        assert_int_equal(f16_of_float(nextafterf(halfway, INFINITY)), bits + 1);
    }
    assert_true(isinf(float_of_f16(f16_of_float(1e9F))) && isnan(float_of_f16(f16_of_float(NAN))));
    assert_int_equal(bf16_of_float(1 + 0x1p-8F), 0x3f80);
    assert_int_equal(bf16_of_float(1 + 0x3p-8F), 0x3f82);
}

TEST(text_cannot_steer_a_terminal) {
    char *printed;
    size_t size;
    FILE *stream = open_memstream(&printed, &size);
    text_print_line(stream, "\x1b[2J\xc2\x9b\xc3\xa9\n");
    text_print_block(stream, "a\n\tb\r\a", 6);
    fclose(stream);
    assert_string_equal(printed, "\\x1b[2J\\xc2\\x9b\xc3\xa9\\x0aa\n\tb\\x0d\\x07");
    free(printed);
}

static void expect_content(const char *path, const char *text) {
    buffer content = read_file(path);
    assert_string_equal(content.data, text);
    buffer_free(&content);
}

TEST(an_output_is_replaced_whole_or_not_at_all) {
    qerror err;
    const char *path = write_text(scratch_path("out"), "old"), *partial = scratch_path("out.partial");
    write_text(partial, "left by a crash");
    output_file first = {0}, second = {0};
    assert_fails(output_open(&first, path, UINT64_MAX, &err), "the disk has");
    assert_ok(output_open(&first, path, 3, &err) && output_write(&first, 0, "new", 3, &err));
    assert_fails(output_open(&second, path, 3, &err), "another process");
    output_discard(&first);
    expect_content(path, "old");
    assert_false(path_exists(partial));
    assert_ok(output_whole_file(path, "new", 3, &err));
    expect_content(path, "new");
    assert_false(path_exists(partial));
    assert_fails(output_open(&first, scratch_path("."), 0, &err), "a folder");
}

TEST(a_signal_removes_the_unfinished_output) {
    const char *path = write_text(scratch_path("interrupted"), "old");
    pid_t child = fork();
    if (child == 0) {
        qerror err;
        output_file file;
        if (output_open(&file, path, 0, &err)) raise(SIGTERM);
        _exit(EXIT_FAILURE);
    }
    int status;
    waitpid(child, &status, 0);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
    assert_false(path_exists(scratch_path("interrupted.partial")));
    expect_content(path, "old");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(json_takes_a_bom_crlf_and_pythons_numbers),
        cmocka_unit_test(json_errors_say_where),
        cmocka_unit_test(json_strings_are_escaped),
        cmocka_unit_test(every_f16_widens_exactly_and_narrows_to_nearest_even),
        cmocka_unit_test(text_cannot_steer_a_terminal),
        cmocka_unit_test(an_output_is_replaced_whole_or_not_at_all),
        cmocka_unit_test(a_signal_removes_the_unfinished_output),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
