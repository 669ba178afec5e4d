#include "runtime/cuda/replay.h"

static const char RECORDING[] = "recording a step", REPLAYING[] = "replaying a step";

static void forget(recording *old) {
    if (old->graph) cudaGraphExecDestroy(old->graph);
    *old = (recording){};
}

bool replay_start(replay_shelf *shelf, const gpu *device, replay_request batch, bool *replayed, qerror *err) {
    if (batch.rows > MAX_REPLAYED_ROWS || device->queue.tuning.unrecorded) return true;
    recording *known = &shelf->by_rows[batch.rows - 1];
    if (known->form != batch.form || known->releases != device->releases || known->positions < batch.positions) {
        forget(known);
        *known = (recording){batch.form, .positions = UINT32_MAX};
        shelf->current = known;
        return true;
    }
    if (known->needs_host) return true;
    *replayed = known->graph;
    if (*replayed) return cuda_ok(cudaGraphLaunch(known->graph, device->queue.stream), REPLAYING, err);
    shelf->current = known;
    shelf->captures =
        cuda_ok(cudaStreamBeginCapture(device->queue.stream, cudaStreamCaptureModeThreadLocal), RECORDING, err);
    return shelf->captures;
}

bool replay_end(replay_shelf *shelf, const gpu *device, qerror *err) {
    recording *made = shelf->current;
    bool captured = shelf->captures;
    shelf->current = NULL;
    shelf->captures = false;
    if (made) made->releases = device->releases;
    if (!made || !captured) return true;
    cudaGraph_t graph;
    if (!cuda_ok(cudaStreamEndCapture(device->queue.stream, &graph), RECORDING, err)) return false;
    bool ok = cuda_ok(cudaGraphInstantiate(&made->graph, graph, 0), RECORDING, err);
    cudaGraphDestroy(graph);
    return ok && cuda_ok(cudaGraphLaunch(made->graph, device->queue.stream), REPLAYING, err);
}

void replay_note_cache(replay_shelf *shelf, uint32_t positions) {
    if (shelf->current) shelf->current->positions = MIN_OF(shelf->current->positions, positions);
}

void replay_note_host(replay_shelf *shelf) {
    assert(!shelf->captures);
    if (shelf->current) shelf->current->needs_host = true;
}

void replay_free(replay_shelf *shelf) {
    for (size_t i = 0; i < MAX_REPLAYED_ROWS; i++)
        forget(&shelf->by_rows[i]);
}
