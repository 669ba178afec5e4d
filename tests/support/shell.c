#include "tests/support/shell.h"

#include "common/memory.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <sys/wait.h>

buffer out, errors;
cJSON *result;

void run(int expected_status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *command = must_format_list(format, args);
    va_end(args);
    char *script =
        must_format("PATH=$(realpath \"${QPACK_BUILD:-build}\")/bin:$PATH; cd '%s'; export CUDA_VISIBLE_DEVICES=;"
                    "{ %s; } </dev/null >stdout 2>stderr",
                    scratch_path("."), command);
    int status = system(script); // NOLINT(bugprone-command-processor,cert-env33-c)
    buffer_free(&out);
    buffer_free(&errors);
    cJSON_Delete(result);
    out = read_file(scratch_path("stdout"));
    errors = read_file(scratch_path("stderr"));
    qerror not_json;
    result = json_parse(out.data, out.size, &not_json);
    assert_that(WEXITSTATUS(status) == expected_status, "%s ended with %d: %s", command, WEXITSTATUS(status),
                errors.data);
    free(script);
    free(command);
}

void expect_one_message(int status, const char *command, const char *part) {
    run(status, "%s", command);
    assert_contains(errors.data, part);
    assert_that(!out.size && strchr(errors.data, '\n') == errors.data + errors.size - 1, "%s: %s", command,
                errors.data);
}

double number(const char *key) {
    return cJSON_GetNumberValue(json_member(result, key));
}
