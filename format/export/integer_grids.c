#include "format/export/integer_grids.h"

#include <inttypes.h>

enum { WIDEST_SCHEME_GROUP = 256 };

const char *objection_to_groups(const linear_layer *layer) {
    bool can_divide = layer_is_per_row(layer) || layer->columns % BLOCK_COLUMNS == 0;
    return can_divide ? NULL : "its groups must divide a row, and no multiple of 32 does";
}

const char *objection_to_grid(const linear_layer *layer) {
    if (layer->encoding.codes != CODES_UNIFORM) return "its levels are evenly spaced";
    if (layer->facts & HAS_REAL_OFFSET) return "its zero points are codes, and this layer's offsets are not";
    return objection_to_groups(layer);
}

static bool suits_groups(const linear_layer *layer) {
    return layer->encoding.group && layer->columns % BLOCK_COLUMNS == 0;
}

short_text grid_scheme(const linear_layer *layer, const char *stem, uint32_t bits, const char *suffix) {
    short_text name;
    char group[12] = "";
    if (suits_groups(layer))
        snprintf(group, sizeof group, "-%" PRIu32, common_divisor(layer->encoding.group, WIDEST_SCHEME_GROUP));
    snprintf(name.text, sizeof name.text, "%s%" PRIu32 "%s%s", stem, bits, group, suffix);
    return name;
}

short_text zero_point_scheme(const linear_layer *layer, uint32_t bits) {
    bool is_awq = text_starts_with(layer->tensor->scheme, "awq-");
    bool is_calibrated = suits_groups(layer) && (is_awq || text_starts_with(layer->tensor->scheme, "gptq-"));
    const char *stem = !is_calibrated ? "uintx-" : is_awq && !layer->encoding.column_scales ? "awq-uint" : "gptq-";
    return grid_scheme(layer, stem, bits, "");
}
