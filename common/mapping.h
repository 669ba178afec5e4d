/* Maps an input for reading. If the file is then cut short, or its disk fails, an access raises SIGBUS, from which
 * there is no way back: the program removes its litter and ends with one message. */
#pragma once

#include "common/file.h"

/* Maps the first `size` bytes, of which there must be some. */
uint8_t *mapping_open(const input_file *file, size_t size, qerror *err);
void mapping_close(uint8_t *start);
