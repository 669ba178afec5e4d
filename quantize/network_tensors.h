/* Finds a known family's tensors in a checkpoint, and builds the canonical decoder from them. */
#pragma once

#include "quantize/family.h"
#include "quantize/inventory.h"

/* Fills an empty inventory with the network's items, and marks in `is_taken` each of the checkpoint's tensors that it
 * has dealt with. Fails on one that is missing, has another shape than the config implies, or has no place. */
bool network_tensors_take(inventory *stock, const checkpoint *source, const family *kind, bool *is_taken, qerror *err);
