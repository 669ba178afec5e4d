/* The CPU back end with a memory: it records its operations, and can then take gradients back through them. So the
 * network's wiring stays in runtime/forward.c alone. The routers' weights for the experts count as constants. */
#pragma once

#include "quantize/gradient.h"

/* A backend_opener. What it opens is the `tape` of the functions below. */
backend *tape_open(const backend_config *config, qerror *err);

/* Starts to record. Each batch must be one sequence from its start. */
void tape_record(backend *tape);

/* The gradient that belongs to some of the back end's memory. It starts as zeros. */
float *tape_gradient(backend *tape, const float *activations);

/* Stops, and undoes what was recorded, the last first: moves the gradient of what each operation wrote to what it read.
 * An embedding ends that, so the gradient of its rows stays in place. */
bool tape_rewind(backend *tape, const host_math *math, const inventory *stock, matrix_watcher watcher, qerror *err);
