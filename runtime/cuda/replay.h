/* Records the launches of a small batch as a graph, and replays it for later batches of the same form.
 *
 * The first batch of a form runs plainly, which makes every buffer as large as it has to be. The second is recorded. A
 * graph holds addresses, so it is dropped once any device memory has been released. */
#pragma once

#include "runtime/cuda/gpu.h"

enum { MAX_REPLAYED_ROWS = 64 };

typedef struct {
    uint64_t form, releases;
    uint32_t positions; /* that its caches hold; 0 if nothing is known yet */
    bool needs_host;    /* so it cannot be recorded */
    cudaGraphExec_t graph;
} recording;

/* A zeroed one is empty. */
typedef struct {
    recording by_rows[MAX_REPLAYED_ROWS];
    recording *current; /* between replay_start() and replay_end(), unless the batch is too large */
    bool captures;
} replay_shelf;

typedef struct {
    uint64_t form;
    uint32_t rows, positions;
} replay_request;

/* Unless it sets *replayed, the caller launches the batch's work and then calls replay_end(). */
bool replay_start(replay_shelf *shelf, const gpu *device, replay_request batch, bool *replayed, qerror *err);
bool replay_end(replay_shelf *shelf, const gpu *device, qerror *err);

/* What the work turns out to depend on. */
void replay_note_cache(replay_shelf *shelf, uint32_t positions);
void replay_note_host(replay_shelf *shelf);

void replay_free(replay_shelf *shelf);
