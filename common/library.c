#include "common/library.h"

#include <dlfcn.h>
#include <string.h>

bool library_load(const char *file_name, const library_function *functions, size_t count, qerror *err) {
    void *library = dlopen(file_name, RTLD_NOW | RTLD_LOCAL);
    if (!library) return fail(err, "%s could not be loaded", file_name);
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, functions[i].name);
        if (!function) return fail(err, "%s lacks %s", file_name, functions[i].name);
        memcpy(functions[i].pointer, &function, sizeof function); /* ISO C has no such cast */
    }
    return true;
}
