/* Applies rules to an inventory: gives every tensor its scheme, its layout and its size. */
#pragma once

#include "quantize/inventory.h"
#include "quantize/rules.h"

/* `fallback` is for what the rules leave open; with NULL that stays as it is. A rule that matches nothing fails. */
bool plan_schemes(inventory *stock, const rule_set *rules, const scheme *fallback, qerror *err);

/* Every module that could be quantized, with its scheme: a rules file that reproduces the plan. */
cJSON *plan_to_map(const inventory *stock);
