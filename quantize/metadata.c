#include "quantize/metadata.h"

#include "common/version.h"
#include "common/wrong_file.h"
#include "format/decoder_section.h"
#include "format/export/config_edit.h"
#include "format/sidecar.h"
#include "quantize/chat_import.h"
#include "quantize/generation_import.h"
#include "quantize/tokenizer_files.h"

#include <string.h>

static bool add_sidecars(qwriter *writer, const char *folder, bool is_untied, qerror *err) {
    arena names = {0};
    bool has_tokenizer_json = path_exists(arena_format(&names, "%s/tokenizer.json", folder)), ok = true;
    for (const sidecar *file = sidecars; ok && file->name; file++) {
        const char *path = arena_format(&names, "%s/%s", folder, file->name);
        if (!path_exists(path) || (file->repeats_tokenizer_json && has_tokenizer_json)) continue;
        buffer bytes = {0};
        ok = file_read_expected(path, "one of the model's files", QM_MAX_SECTION_BYTES, &bytes, err);
        if (ok && is_untied && strcmp(file->name, "config.json") == 0) config_untie(&bytes);
        size_t mark = text_bom_bytes(bytes.data, bytes.size); /* transformers cannot read past one */
        ok = ok && qwriter_add_section(writer, arena_format(&names, SECTION_FILE_PREFIX "%s", file->name),
                                       bytes.data + mark, bytes.size - mark, err);
        buffer_free(&bytes);
    }
    arena_free(&names);
    return ok;
}

static bool add_provenance(qwriter *writer, const checkpoint *source, qerror *err) {
    cJSON *provenance = must(cJSON_CreateObject());
    cJSON_AddStringToObject(provenance, "producer", "qpack " QPACK_VERSION);
    cJSON_AddStringToObject(provenance, "architecture", checkpoint_architecture(source));
    return qwriter_add_json(writer, SECTION_PROVENANCE, provenance, err);
}

/* Returns `limitation`, ready for one more remark. */
static buffer *next_remark(buffer *limitation) {
    if (limitation->size) buffer_append_text(limitation, "; ");
    return limitation;
}

static bool add_tokenizer(qwriter *writer, text_settings *settings, text_tools *tools, qerror *err) {
    buffer section = {0};
    bool ok = tokenizer_files_import(settings, &section, err);
    if (ok && section.size) {
        tools->tokenizer = tokenizer_open(section.data, section.size, err);
        ok = tools->tokenizer && qwriter_add_section(writer, SECTION_TOKENIZER, section.data, section.size, err);
    }
    buffer_free(&section);
    return ok;
}

/* Meta pads no vocabulary. A tokenizer of another size is another model's or, as tiktoken cannot tell, cut short. */
static void remark_on_tokenizer(const text_settings *settings, const tokenizer *encoder, uint32_t vocabulary,
                                buffer *limitation) {
    if (!encoder)
        buffer_append_text(next_remark(limitation),
                           "there is no " TOKENIZER_FILES ", so qrun will take only --tokens and --bench");
    else if (text_settings_is_meta_layout(settings) && tokenizer_size(encoder) != vocabulary)
        buffer_printf(
            next_remark(limitation),
            "the tokenizer has %u tokens and the model %u, so check that tokenizer.model is whole and is this model's",
            tokenizer_size(encoder), vocabulary);
}

static bool add_chat_and_generation(qwriter *writer, const text_settings *settings, text_tools *tools,
                                    buffer *limitation, qerror *err) {
    imported_chat chat = {0};
    bool ok = !tools->tokenizer || chat_import(&chat, settings, tools->tokenizer, err);
    if (chat.note.size) buffer_append_text(next_remark(limitation), chat.note.data);
    if (ok && chat.section) {
        tools->chat_section = must(cJSON_Duplicate(chat.section, true));
        ok = qwriter_add_json(writer, SECTION_CHAT, must(cJSON_Duplicate(chat.section, true)), err);
    }
    cJSON *generation = ok ? generation_import(settings, tools->tokenizer, chat.stops, err) : NULL;
    imported_chat_free(&chat);
    return generation && qwriter_add_json(writer, SECTION_GENERATION, generation, err);
}

static bool add_text_sections(qwriter *writer, checkpoint *source, uint32_t vocabulary, text_tools *tools,
                              buffer *limitation, qerror *err) {
    text_settings settings;
    bool ok = text_settings_read(&settings, source, err) && add_tokenizer(writer, &settings, tools, err);
    if (ok) remark_on_tokenizer(&settings, tools->tokenizer, vocabulary, limitation);
    ok = ok && add_chat_and_generation(writer, &settings, tools, limitation, err);
    text_settings_free(&settings);
    return ok;
}

static bool add_own_sections(qwriter *writer, checkpoint *source, const inventory *stock, text_tools *tools,
                             buffer *limitation, qerror *err) {
    if (!add_provenance(writer, source, err)) return false;
    if (!stock->is_runnable) {
        buffer_printf(limitation, "qrun cannot run the architecture \"%s\"; qinfo can verify and export the file",
                      checkpoint_architecture(source));
        return true;
    }
    return qwriter_add_json(writer, SECTION_DECODER, decoder_to_json(&stock->network), err) &&
           add_text_sections(writer, source, stock->network.shape.vocabulary, tools, limitation, err);
}

/* Compressing a large tokenizer.json takes about as long as compiling it, so the two go side by side. */
bool metadata_add(qwriter *writer, checkpoint *source, const inventory *stock, text_tools *tools, buffer *limitation,
                  qerror *err) {
    qwriter copies = {0};
    qerror of_copies;
    bool has_own = false, has_copies = false;
#pragma omp parallel sections
    {
        has_own = add_own_sections(writer, source, stock, tools, limitation, err);
#pragma omp section
        has_copies = add_sidecars(&copies, source->folder, stock->is_untied, &of_copies);
    }
    qwriter_take_sections(writer, &copies);
    if (has_own && !has_copies) *err = of_copies;
    return has_own && has_copies;
}

void text_tools_free(text_tools *tools) {
    tokenizer_close(tools->tokenizer);
    cJSON_Delete(tools->chat_section);
    *tools = (text_tools){0};
}
