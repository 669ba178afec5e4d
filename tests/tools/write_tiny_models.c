/* Writes the unit tests' tiny checkpoints into a folder, for transformers to run. */
#include "tests/support/tiny_model.h"

#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: write_tiny_models FOLDER\n", stderr);
        return EXIT_USAGE;
    }
    for (tiny_kind kind = 0; kind < TINY_KINDS; kind++) {
        char *folder = must_format("%s/%s", argv[1], tiny_names[kind]);
        tiny_model_save(tiny_model_make(kind), folder, 1);
        free(folder);
    }
    return EXIT_SUCCESS;
}
