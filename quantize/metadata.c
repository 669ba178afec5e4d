#include "quantize/metadata.h"

#include "common/version.h"
#include "format/decoder_section.h"
#include "format/sidecar.h"
#include "quantize/tokenizer_import.h"
#include "runtime/sampler.h"
#include "runtime/template/template.h"

#include <string.h>

enum { TRANSFORMERS_TOP_K = 50 };

typedef struct {
    qwriter *writer;
    checkpoint *source;
    cJSON *tokenizer_config, *special_tokens, *generation_config; /* each NULL if its file does not exist */
    text_tools *tools;
    buffer *limitation;
} importer;

static bool add_sidecars(qwriter *writer, checkpoint *source, qerror *err) {
    bool has_tokenizer_json = checkpoint_file(source, "tokenizer.json"), ok = true;
    for (const sidecar *file = sidecars; ok && file->name; file++) {
        const char *path = checkpoint_file(source, file->name);
        if (!path || (file->repeats_tokenizer_json && has_tokenizer_json)) continue;
        buffer bytes = {0};
        ok = file_read_all(path, QM_MAX_SECTION_BYTES, &bytes, err);
        size_t mark = text_bom_bytes(bytes.data, bytes.size); /* transformers cannot read past one */
        ok = ok && qwriter_add_section(writer, arena_format(&source->strings, SECTION_FILE_PREFIX "%s", file->name),
                                       bytes.data + mark, bytes.size - mark, err);
        buffer_free(&bytes);
    }
    return ok;
}

static bool add_provenance(qwriter *writer, const checkpoint *source, qerror *err) {
    cJSON *provenance = must(cJSON_CreateObject());
    cJSON_AddStringToObject(provenance, "producer", "qpack " QPACK_VERSION);
    cJSON_AddStringToObject(provenance, "architecture", checkpoint_architecture(source));
    return qwriter_add_json(writer, SECTION_PROVENANCE, provenance, err);
}

static bool add_tokenizer(importer *in, qerror *err) {
    const char *path = checkpoint_file(in->source, "tokenizer.json");
    if (!path) {
        buffer_append_text(in->limitation, "there is no tokenizer.json, so qrun will take only --tokens and --bench");
        return true;
    }
    cJSON *json = json_read_object(path, err);
    if (!json) return false;
    buffer section = {0};
    if (tokenizer_import(json, &section, err)) in->tools->tokenizer = tokenizer_open(section.data, section.size, err);
    bool ok = in->tools->tokenizer ? qwriter_add_section(in->writer, SECTION_TOKENIZER, section.data, section.size, err)
                                   : fail_in(err, "%s", path);
    buffer_free(&section);
    cJSON_Delete(json);
    return ok;
}

/* Saved as a string, or as an object with the string as its "content". */
static const char *special_token(const importer *in, const char *role) {
    const cJSON *token = json_member(in->special_tokens, role);
    if (!token || json_member(in->tokenizer_config, "added_tokens_decoder")) {
        const cJSON *newer = json_member(in->tokenizer_config, role);
        if (newer) token = newer;
    }
    return cJSON_IsString(token) ? cJSON_GetStringValue(token) : json_text(token, "content");
}

/* One template, or a list of named ones. */
static const char *default_template(const cJSON *config) {
    const cJSON *templates = json_member(config, "chat_template"), *entry;
    cJSON_ArrayForEach(entry, templates) {
        const char *name = json_text(entry, "name");
        if (name && strcmp(name, "default") == 0) return json_text(entry, "template");
    }
    return cJSON_GetStringValue(templates);
}

static bool read_template(importer *in, buffer *text, qerror *err) {
    const char *path = checkpoint_file(in->source, "chat_template.jinja");
    if (path)
        return file_read_all(path, TEMPLATE_MAX_SOURCE_BYTES, text, err) &&
               ((text_valid_utf8(text->data, text->size) == text->size && strlen(text->data) == text->size) ||
                fail(err, "%s: expected UTF-8 text", path));
    cJSON *separate;
    bool ok = checkpoint_read_json(in->source, "chat_template.json", &separate, err);
    const char *found = default_template(in->tokenizer_config);
    if (!found) found = default_template(separate);
    if (found) buffer_append_text(text, found);
    cJSON_Delete(separate);
    return ok;
}

static bool add_chat_section(importer *in, const char *template_text, qerror *err) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "pad_token",
                                        "sep_token", "cls_token", "mask_token"};
    qerror problem;
    chat_template *parsed = template_parse(template_text, strlen(template_text), &problem);
    if (!parsed) buffer_printf(in->limitation, "qrun will need --raw: chat template: %s", problem.message);
    template_free(parsed);

    cJSON *chat = must(cJSON_CreateObject());
    cJSON_AddStringToObject(chat, "template", template_text);
    cJSON *variables = cJSON_AddObjectToObject(chat, "variables");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (special_token(in, roles[i])) cJSON_AddStringToObject(variables, roles[i], special_token(in, roles[i]));
    in->tools->chat_section = must(cJSON_Duplicate(chat, true));
    return qwriter_add_json(in->writer, SECTION_CHAT, chat, err);
}

static bool add_chat(importer *in, qerror *err) {
    buffer text = {0};
    bool ok = read_template(in, &text, err) &&
              (!text.size || add_chat_section(in, text.data + text_bom_bytes(text.data, text.size), err));
    buffer_free(&text);
    return ok;
}

/* Adds `value` to `list` or, if it is itself a list, each of its members. */
static bool add_one_or_many(cJSON *list, const cJSON *value, cJSON_bool (*is_right)(const cJSON *)) {
    bool is_list = cJSON_IsArray(value);
    for (const cJSON *item = is_list ? value->child : value; item; item = is_list ? item->next : NULL) {
        if (!is_right(item)) return false;
        cJSON_AddItemToArray(list, cJSON_Duplicate(item, false));
    }
    return true;
}

static bool fill_stops(const importer *in, cJSON *section, qerror *err) {
    cJSON *ids = cJSON_AddArrayToObject(section, "eos_tokens");
    if (!add_one_or_many(ids, json_member(in->generation_config, "eos_token_id"), cJSON_IsNumber) ||
        !add_one_or_many(ids, json_member(in->source->config, "eos_token_id"), cJSON_IsNumber))
        return fail(err, "\"eos_token_id\" must be an id or a list of ids");
    const char *spelling = in->tools->tokenizer ? special_token(in, "eos_token") : NULL;
    int32_t id = spelling ? tokenizer_find(in->tools->tokenizer, spelling) : -1;
    if (id >= 0) cJSON_AddItemToArray(ids, cJSON_CreateNumber(id));
    return add_one_or_many(cJSON_AddArrayToObject(section, "stop_strings"),
                           json_member(in->generation_config, "stop_strings"), cJSON_IsString) ||
           fail(err, "\"stop_strings\" must be a string or a list of strings");
}

static bool fill_sampling(const cJSON *config, cJSON *section, qerror *err) {
    bool sample = false;
    sampling settings = PLAIN_SAMPLING;
    if (!json_get_bool(config, "do_sample", &sample, err)) return false;
    if (sample) settings.top_k = TRANSFORMERS_TOP_K;
    if (!sampling_from_json(config, &settings, err)) return false;
    cJSON_AddBoolToObject(section, "do_sample", sample);
    sampling_to_json(&settings, section);
    return true;
}

static bool add_generation(const importer *in, qerror *err) {
    cJSON *section = must(cJSON_CreateObject());
    if (fill_stops(in, section, err) && fill_sampling(in->generation_config, section, err))
        return qwriter_add_json(in->writer, SECTION_GENERATION, section, err);
    cJSON_Delete(section);
    return fail_in(err, "%s: %sconfig.json", in->source->folder, in->generation_config ? "generation_" : "");
}

bool metadata_add(qwriter *writer, checkpoint *source, const inventory *stock, text_tools *tools, buffer *limitation,
                  qerror *err) {
    if (!add_provenance(writer, source, err) || !add_sidecars(writer, source, err)) return false;
    if (!stock->is_runnable) {
        buffer_printf(limitation, "qrun cannot run the architecture \"%s\"; qinfo can verify and export the file",
                      checkpoint_architecture(source));
        return true;
    }
    importer in = {writer, source, .tools = tools, .limitation = limitation};
    bool ok = qwriter_add_json(writer, SECTION_DECODER, decoder_to_json(&stock->network), err) &&
              checkpoint_read_json(source, "tokenizer_config.json", &in.tokenizer_config, err) &&
              checkpoint_read_json(source, "special_tokens_map.json", &in.special_tokens, err) &&
              checkpoint_read_json(source, "generation_config.json", &in.generation_config, err) &&
              add_tokenizer(&in, err) && (!tools->tokenizer || add_chat(&in, err)) && add_generation(&in, err);
    cJSON_Delete(in.tokenizer_config);
    cJSON_Delete(in.special_tokens);
    cJSON_Delete(in.generation_config);
    return ok;
}

void text_tools_free(text_tools *tools) {
    tokenizer_close(tools->tokenizer);
    cJSON_Delete(tools->chat_section);
    *tools = (text_tools){0};
}
