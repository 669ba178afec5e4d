/* cmocka, with assertions that show our error messages. */
#pragma once

#include "common/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#undef fail /* cmocka has its own, which fail_msg() needs */
#include <cmocka.h>

#define TEST(name) static void name(void **)

/* A failed test leaves by longjmp; abort() tells static analysis so. */
#define assert_that(condition, ...) \
    do { \
        if (!(condition)) { \
            fail_msg(__VA_ARGS__); \
            abort(); \
        } \
    } while (0)

#define assert_contains(text, part) assert_that(strstr(text, part), "\"%s\" is not in \"%s\"", part, text)

/* `call` must succeed, or must fail with `part` in its message. Both expect a qerror named `err`. */
#define assert_ok(call) assert_that(call, "%s", err.message)
#define assert_fails(call, part) \
    do { \
        assert_that(!(call), "%s succeeded", #call); \
        assert_contains(err.message, part); \
    } while (0)
