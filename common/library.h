/* Large libraries that few runs need are opened on first need, so that the others neither wait for them nor lack them.
 */
#pragma once

#include "common/error.h"

#include <stddef.h>

typedef struct {
    const char *name;
    void *pointer; /* to the function pointer that is to be set */
} library_function;

/* The library stays loaded for good. */
bool library_load(const char *file_name, const library_function *functions, size_t count, qerror *err);
