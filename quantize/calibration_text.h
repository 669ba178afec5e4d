/* Reads --calib: plain text, or JSON records that hold "text" or "messages" (docs/calibration.md). */
#pragma once

#include "quantize/metadata.h"

/* Fills `tokens` with sequences of `length`, taken evenly from the whole file: `wanted` tokens in all, or as many as
 * there are. Each sequence starts with the tokenizer's BOS, if it has one. */
bool calibration_text_read(const char *path, const text_tools *tools, size_t wanted, uint32_t length,
                           token_list *tokens, qerror *err);
