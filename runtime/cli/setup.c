/* Loads what a command needs of the model, and no more. */
#include "common/memory.h"
#include "common/text_file.h"
#include "runtime/cli/qrun.h"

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

bool start_session(qrun *run, uint32_t context, qerror *err) {
    device_choice wanted = (device_choice)run->args->device;
    qerror no_gpu = {""};
    bool on_gpu = wanted != DEVICE_CPU && cuda_is_available(&no_gpu);
    if (wanted == DEVICE_CUDA && !on_gpu) return fail(err, "--device cuda: %s", no_gpu.message);
    run->options = (forward_options){
        on_gpu ? cuda_backend_open : cpu_backend_open, context, .cache = (cache_kind)run->args->cache,
        .sequences = (uint32_t)run->args->batch_size, .allows_coarse = !run->args->exact && !run->args->perplexity};
    run->session = session_open(&run->model, &run->options, err);
    if (!run->session) return false;
    const backend *device = session_backend(run->session);
    run->announced = must_format("%s", device->description);
    fprintf(stderr, "device: %s (%s)%s%s\n", device->device, device->description, *no_gpu.message ? "; " : "",
            no_gpu.message);
    if (run->model.idle_tensors)
        fprintf(stderr, "running the text model alone: %zu other tensors, for images or the like, are not used\n",
                run->model.idle_tensors);
    return true;
}

/* A back end learns only on first need that an optional library is missing. */
void end_session(qrun *run) {
    const backend *device = run->session ? session_backend(run->session) : NULL;
    if (device && strcmp(run->announced, device->description) != 0)
        fprintf(stderr, "device: %s (%s)\n", device->device, device->description);
    free(run->announced);
    session_close(run->session);
}
