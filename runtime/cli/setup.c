/* Loads what a command needs of the model, and no more. */
#include "common/memory.h"
#include "common/text_file.h"
#include "runtime/cli/qrun.h"
#include "runtime/placement.h"

#include <inttypes.h>
#include <omp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static bool fail_with_way_out(qerror *err) {
    qerror cause = *err;
    return fail(err, "%s (--raw runs without it)", cause.message);
}

static bool open_chat(qrun *run, qerror *err) {
    cJSON *section = qfile_read_json(run->model.file, SECTION_CHAT, err);
    bool ok = section && (chat_open(&run->chat, section, qfile_path(run->model.file), run->tokenizer, err) ||
                          fail_with_way_out(err));
    cJSON_Delete(section);
    return ok;
}

bool encode_chat(qrun *run, token_list *tokens, qerror *err) {
    return chat_encode(&run->chat, CHAT_AWAITS_ANSWER, tokens, err) || fail_with_way_out(err);
}

bool load_tokenizer(qrun *run, qerror *err) {
    const qfile *file = run->model.file;
    if (!qfile_has_section(file, SECTION_TOKENIZER))
        return fail(err, "%s was packed without a tokenizer; %s", qfile_path(file),
                    run->args->perplexity ? "--perplexity needs one" : "give the prompt as --tokens");
    buffer section = {0};
    if (qfile_read_section(file, SECTION_TOKENIZER, &section, err)) {
        run->tokenizer = tokenizer_open(section.data, section.size, err);
        if (!run->tokenizer) error_add_context(err, "%s", qfile_path(file));
    }
    buffer_free(&section);
    if (!run->tokenizer) return false;

    const char *system = run->args->system;
    if (run->args->raw || run->args->token_ids || run->args->perplexity || !qfile_has_section(file, SECTION_CHAT))
        return !system || fail(err, "--system needs a chat template, and %s has none", qfile_path(file));
    if (!open_chat(run, err)) return false;
    if (system && !text_check(system, strlen(system), "--system", err)) return false;
    if (system) chat_add(&run->chat, "system", system);
    return true;
}

uint32_t context_of(const qrun *run) {
    return run->args->context == UNSET ? run->model.network.shape.context : (uint32_t)run->args->context;
}

typedef struct {
    bool started;
    qerror trouble;
    uint64_t free_bytes;
} gpu_search;

/* CUDA is slow to start. Meanwhile the other threads map and check weights; damage is found again when they are used.
 */
static gpu_search find_gpu(const model *source) {
    enum { PIECE_BYTES = 4 << 20 };
    gpu_search gpu = {};
    const byte_range weights = placement_of_model(source);
    _Atomic uint64_t next = weights.first;
#pragma omp parallel
    {
        if (omp_get_thread_num() == 0) {
            gpu.started = cuda_is_available(&gpu.trouble) && cuda_free_bytes(&gpu.free_bytes, &gpu.trouble);
            next = weights.end;
        }
        qerror later;
        for (uint64_t at; (at = atomic_fetch_add(&next, PIECE_BYTES)) < weights.end;)
            qfile_check(source->file, at, MIN_OF(PIECE_BYTES, weights.end - at), &later);
    }
    return gpu;
}

/* The cache grows with the text. Without -c, a model's whole context would push layers off the GPU for nothing. */
static void place_on_gpu(const qrun *run, const model *source, gpu_search *gpu, forward_options *options) {
    enum { USUAL_POSITIONS = 4096 };
    uint32_t positions = run->args->context == UNSET ? MIN_OF(options->context, USUAL_POSITIONS) : options->context;
    const device_room room = {gpu->free_bytes, (uint64_t)positions * options->sequences, options->cache};
    if (placement_fits_model(source, room)) {
        options->open_backend = cuda_backend_open;
        return;
    }
    options->open_offload = cuda_backend_open;
    options->offloaded_layers = placement_fitting_layers(source, room);
    error_set(&gpu->trouble, "the GPU has %s free, which holds the first %" PRIu32 " of the model's %" PRIu32 " layers",
              text_of_bytes(room.bytes).text, options->offloaded_layers, source->network.shape.layers);
}

static char *describe_devices(const session *running) {
    const backend *device = session_backend(running), *offload = session_offload_backend(running);
    if (!offload) return must_format("%s (%s)", device->device, device->description);
    return must_format("%s (%s) and %s (%s)", offload->device, offload->description, device->device,
                       device->description);
}

session *open_placed_session(const qrun *run, const model *source, uint32_t context, qerror *err) {
    device_choice wanted = (device_choice)run->args->device;
    gpu_search gpu = wanted == DEVICE_CPU ? (gpu_search){} : find_gpu(source);
    forward_options options = {cpu_backend_open, context, .cache = (cache_kind)run->args->cache,
                               .sequences = (uint32_t)run->args->batch_size,
                               .allows_coarse = !run->args->exact && !run->args->perplexity};
    if (gpu.started) place_on_gpu(run, source, &gpu, &options);
    if (wanted == DEVICE_CUDA && options.open_backend == cpu_backend_open && !options.offloaded_layers) {
        error_set(err, "--device cuda: %s", gpu.trouble.message);
        return NULL;
    }
    session *opened = session_open(source, &options, err);
    if (!opened) return NULL;
    char *devices = describe_devices(opened);
    fprintf(stderr, "device: %s%s%s\n", devices, *gpu.trouble.message ? "; " : "", gpu.trouble.message);
    free(devices);
    return opened;
}

bool start_session(qrun *run, uint32_t context, qerror *err) {
    run->session = open_placed_session(run, &run->model, context, err);
    if (!run->session) return false;
    run->announced = describe_devices(run->session);
    if (run->model.idle_tensors)
        fprintf(stderr, "running the text model alone: %zu other tensors, for images or the like, are not used\n",
                run->model.idle_tensors);
    return true;
}

/* A back end learns only on first need that an optional library is missing. */
void end_session(qrun *run) {
    char *devices = run->session ? describe_devices(run->session) : NULL;
    if (devices && strcmp(run->announced, devices) != 0) fprintf(stderr, "device: %s\n", devices);
    free(devices);
    free(run->announced);
    session_close(run->session);
}
