#include "runtime/cuda/tuning.h"

#include "common/memory.h"
#include "format/encoding.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* `item` is "name=value". */
static bool parse_item(cuda_tuning *tuning, const char *item, qerror *err) {
    const struct {
        const char *name;
        uint32_t *value, max;
    } settings[] = {
        {"ahead", &tuning->ahead, MAX_STAGES_AHEAD},
        {"early", &tuning->early, 1},
        {"slice_tiles", &tuning->slice_tiles, MAX_SLICE_TILES},
        {"megabytes", &tuning->megabytes, UINT32_MAX},
        {"overlap", &tuning->overlap, 1},
        {"unrecorded", &tuning->unrecorded, 1},
        {"stages", &tuning->stages, MAX_FUSED_STAGES},
        {"panels", &tuning->panels, MAX_FUSED_PANELS},
        {"slices", &tuning->slices, MAX_ATTENTION_SLICES},
        {"blas_tokens", &tuning->blas_tokens, UINT32_MAX},
        {"blas_rows", &tuning->blas_rows, MAX_MATRIX_SIDE},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        size_t name_length = strlen(settings[i].name);
        if (strncmp(item, settings[i].name, name_length) != 0 || item[name_length] != '=') continue;
        char *end;
        long long value = strtoll(item + name_length + 1, &end, 10);
        if (*end || value < 1 || value > settings[i].max)
            return fail(err, "%s must be a number from 1 to %" PRIu32, settings[i].name, settings[i].max);
        *settings[i].value = (uint32_t)value;
        return true;
    }
    return fail(err, "\"%s\" is not NAME=NUMBER with a name that docs/cuda.md lists", item);
}

bool tuning_from_environment(cuda_tuning *tuning, qerror *err) {
    *tuning = (cuda_tuning){0};
    char *copy = must_format("%s", getenv(TUNING_VARIABLE) ? getenv(TUNING_VARIABLE) : ""), *rest;
    bool ok = true;
    for (char *item = strtok_r(copy, ",", &rest); ok && item; item = strtok_r(NULL, ",", &rest))
        ok = parse_item(tuning, item, err) || fail_in(err, TUNING_VARIABLE);
    free(copy);
    return ok;
}
