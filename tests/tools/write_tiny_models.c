/* Writes the unit tests' tiny checkpoints into a folder, for transformers to run. */
#include "tests/support/tiny_model.h"

#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: write_tiny_models FOLDER\n", stderr);
        return EXIT_USAGE;
    }
    arena paths = {0};
    for (tiny_kind kind = 0; kind < TINY_KINDS; kind++)
        tiny_model_save(tiny_model_make(kind), arena_format(&paths, "%s/%s", argv[1], tiny_names[kind]), 1);
    for (const char *const *name = tiny_families; *name; name++)
        tiny_model_save(tiny_family_make(*name), arena_format(&paths, "%s/%s", argv[1], *name), 1);
    arena_free(&paths);
    return EXIT_SUCCESS;
}
