/* Applies rules to an inventory: gives every tensor its scheme, its layout and its size. */
#pragma once

#include "quantize/inventory.h"
#include "quantize/rules.h"

/* `fallback` is for what the rules leave open; with NULL that stays as it is. So does a coded weight, unless a
 * rule names it. A rule that matches nothing fails. */
bool plan_schemes(inventory *stock, const rule_set *rules, const scheme *fallback, qerror *err);

/* Rotates every linear layer that can be. */
bool plan_rotate_all(inventory *stock, qerror *err);

/* Matrices that share one preparation of their input are all rotated, or none is. This takes the rotation away where
 * they differ, and fails if a rule asked for it by name. The two functions above call it. */
bool plan_settle_rotation(inventory *stock, qerror *err);

/* Gives an open item another method and encoding. It stays open, and keeps its feedback and rotation unless it is now
 * in floats. */
bool plan_resize(inventory *stock, size_t index, scheme resized, qerror *err);

/* Each is true if it holds for any item. */
bool plan_uses_awq(const inventory *stock);
bool plan_uses_gptq(const inventory *stock);
bool plan_is_open(const inventory *stock);
bool plan_is_rotated(const inventory *stock);

static inline bool plan_is_calibrated(const inventory *stock) {
    return plan_uses_awq(stock) || plan_uses_gptq(stock);
}

/* Every module that could be quantized, with its scheme: a rules file that reproduces the plan. */
cJSON *plan_to_map(const inventory *stock);
