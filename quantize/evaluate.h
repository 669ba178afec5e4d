/* qpack --eval: the packed weights against their source, both a layer at a time. */
#pragma once

#include "common/output.h"
#include "quantize/inventory.h"
#include "runtime/perplexity.h"

uint64_t evaluation_memory_bytes(const inventory *stock, const text_chunks *text);

/* `written` holds all of the stock's tensors. */
bool evaluate_packed(const checkpoint *source, const inventory *stock, const output_file *written,
                     const text_chunks *text, bool show_progress, quality *result, qerror *err);
