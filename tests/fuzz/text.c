/* Each kind of tokenizer file, the compiled tokenizer, chat templates and calibration text. */
#include "common/text.h"
#include "quantize/calibration_text.h"
#include "quantize/chat_import.h"
#include "quantize/generation_import.h"
#include "quantize/tokenizer_files.h"
#include "runtime/template/template.h"
#include "tests/fuzz/targets.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

void use_tokenizer(tokenizer *encoder) {
    static const char text[] = "<s>The packer's  aaaa 1234\n\n cafe\u0301 日本語 🦙\xff\0<|endoftext|> the tiles</s>";
    qerror err = {""};
    buffer escaped = {0};
    token_list ids = {0};
    tokenizer_escape(encoder, text, sizeof text, &escaped);
    tokenizer_encode(encoder, text, sizeof text, ENCODE_TEXT, &ids, &err);
    tokenizer_encode(encoder, escaped.data, escaped.size, ENCODE_CHAT, &ids, &err);
    for (size_t i = 0, size; i < ids.count; i++) {
        promise(ids.ids[i] >= 0 && (uint32_t)ids.ids[i] < tokenizer_size(encoder), &err);
        const char *piece = tokenizer_piece(encoder, ids.ids[i], &size);
        buffer_append(&escaped, piece, size);
    }
    token_list_free(&ids);
    buffer_free(&escaped);
}

void fuzz_tokenizer_section(span input) {
    qerror err;
    tokenizer *encoder = tokenizer_open(input.data, input.size, &err);
    if (encoder) use_tokenizer(encoder);
    tokenizer_close(encoder);
}

static void import_folder(const char *folder) {
    qerror err;
    checkpoint source = {.folder = folder};
    text_settings settings = {0};
    imported_chat chat = {0};
    buffer section = {0};
    bool ok = checkpoint_read_json(&source, "config.json", &source.config, &err) &&
              text_settings_read(&settings, &source, &err) && tokenizer_files_import(&settings, &section, &err);
    tokenizer *encoder = ok && section.size ? tokenizer_open(section.data, section.size, &err) : NULL;
    if (encoder) use_tokenizer(encoder);
    if (encoder && chat_import(&chat, &settings, encoder, &err))
        cJSON_Delete(generation_import(&settings, encoder, chat.stops, &err));
    imported_chat_free(&chat);
    tokenizer_close(encoder);
    buffer_free(&section);
    text_settings_free(&settings);
    cJSON_Delete(source.config);
    arena_free(&source.strings);
}

void fuzz_tokenizer_folder(span input) {
    cJSON *files = parse_object(input);
    const char *folder = fresh_folder();
    put_files(files);
    import_folder(folder);
    cJSON_Delete(files);
}

void fuzz_tokenizer_model(span input) {
    const char *folder = fresh_folder();
    put_file("tokenizer.model", input.data, input.size);
    import_folder(folder);
}

void fuzz_template(span input) {
    static cJSON *cases;
    qerror err = {""};
    if (!cases) cases = json_read_object("tests/data/template/cases.json", &err);
    promise(cases, &err);
    if (text_valid_utf8(input.data, input.size) < input.size) return;
    chat_template *parsed = template_parse(input.data, input.size, &err);
    buffer out = {0};
    if (parsed && template_render(parsed, json_member(cases, "variables"), &out, &err))
        promise(text_valid_utf8(out.data, out.size) == out.size, &err);
    buffer_free(&out);
    template_free(parsed);
}

static const text_tools *tools_of_a_chat_model(void) {
    static packer job;
    static const rule_set no_rules;
    if (job.tools.tokenizer) return &job.tools;
    qerror err = {""};
    const char *folder = add_byte_tokenizer(tiny_model_save(tiny_model_make(TINY_LLAMA), scratch_path("chat"), 1));
    promise(pack_plan(&job, folder, &(pack_request){.rules = &no_rules}, &err), &err);
    return &job.tools;
}

void fuzz_calibration_text(span input) {
    static const char *const names[] = {"text.txt", "text.json", "text.jsonl"};
    enum { WANTED = 100, LENGTH = 16 };
    fresh_folder();
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        qerror err = {""};
        token_list tokens = {0};
        const char *path = put_file(names[i], input.data, input.size);
        if (calibration_text_read(path, tools_of_a_chat_model(), WANTED, LENGTH, &tokens, &err))
            promise(tokens.count > 0 && tokens.count <= WANTED, &err);
        token_list_free(&tokens);
    }
}
