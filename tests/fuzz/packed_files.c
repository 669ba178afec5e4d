/* The .qm reader, and all that qinfo and qrun do with a file that it accepts. */
#include "format/export/export.h"
#include "format/page.h"
#include "format/writer.h"
#include "runtime/chat.h"
#include "runtime/generate.h"
#include "tests/fuzz/targets.h"

static void describe(const qfile *file) {
    qerror err;
    cJSON *calibration = qfile_read_json(file, SECTION_CALIBRATION, &err);
    cJSON *evaluation = qfile_read_json(file, SECTION_EVALUATION, &err);
    file_report report = {"any", .file_bytes = qfile_bytes(file), .has_errors = true, .calibration = calibration,
                          .evaluation = evaluation};
    report.tensors = qfile_tensors(file, &report.count);
    report_print_summary(&report);
    cJSON_Delete(report_to_json(&report));
    page_write(&report, "any", put_file("page.html", NULL, 0), &err);
    cJSON_Delete(calibration);
    cJSON_Delete(evaluation);
}

/* One form for each file, by its size. */
static void export_somehow(const qfile *file) {
    static const export_target *const targets[] = {
        NULL, &compressed_tensors_target, &bitsandbytes_target, &awq_target, &gptq_target, &quanto_target};
    qerror err;
    buffer notes = {0};
    export_as(file, targets[qfile_bytes(file) % COUNT_OF(targets)], put_file("export", NULL, 0), 50000, &notes, &err);
    buffer_free(&notes);
}

static tokenizer *open_text_sections(const qfile *file) {
    qerror err;
    buffer section = {0};
    tokenizer *encoder = qfile_read_section(file, SECTION_TOKENIZER, &section, &err)
                             ? tokenizer_open(section.data, section.size, &err)
                             : NULL;
    cJSON *settings = encoder ? qfile_read_json(file, SECTION_CHAT, &err) : NULL;
    chat conversation = {0};
    token_list ids = {0};
    if (settings && chat_open(&conversation, settings, "any", encoder, &err)) {
        chat_add(&conversation, "user", "Hello");
        chat_encode(&conversation, CHAT_AWAITS_ANSWER, &ids, &err);
    }
    token_list_free(&ids);
    chat_close(&conversation);
    cJSON_Delete(settings);
    buffer_free(&section);
    return encoder;
}

static void generate_a_little(const model *packed) {
    qerror err;
    generation_settings settings = {0};
    generation result = {0};
    const decoder_shape *shape = &packed->network.shape;
    const forward_options options = {cpu_backend_open, MIN_OF(shape->context, 8),
                                     .cache = (cache_kind)(qfile_bytes(packed->file) % 3), .allows_coarse = true};
    tokenizer *encoder = open_text_sections(packed->file);
    session *running =
        generation_settings_read(&settings, packed->file, 0, &err) ? session_open(packed, &options, &err) : NULL;
    if (running) {
        sampler picker = sampler_make(&settings.sampling, shape->vocabulary, 1);
        const generator how = {running, 1, &picker, .tokenizer = encoder, .settings = &settings, .max_new_tokens = 2};
        generate(&how, &(token_list){(int32_t[]){0, (int32_t)shape->vocabulary - 1}, .count = 2}, &result, &err);
        sampler_free(&picker);
    }
    generation_free(&result);
    session_close(running);
    tokenizer_close(encoder);
    generation_settings_free(&settings);
}

bool use_packed_file(const char *path, bool exports, qerror *err) {
    model packed;
    bool runs = model_open(&packed, path, err);
    if (packed.file) describe(packed.file);
    if (packed.file && exports) export_somehow(packed.file);
    if (runs) generate_a_little(&packed);
    bool is_sound = runs || (packed.file && !qfile_has_section(packed.file, SECTION_DECODER));
    model_close(&packed);
    return is_sound;
}

/* As far as the sizes allow. The chunks' checksums lie in a compressed section; fuzz_model() gets past those. */
static void mend_checksums(char *file, size_t size) {
    qm_header *header = (void *)file;
    size_t directory_bytes = header->section_count * sizeof(qm_section);
    if (directory_bytes <= size - sizeof *header) {
        char *directory = file + size - directory_bytes;
        uint64_t offset = sizeof *header + header->data_bytes;
        for (char *at = directory; at < file + size; at += sizeof(qm_section)) {
            qm_section entry;
            memcpy(&entry, at, sizeof entry);
            if (offset > size || entry.stored_bytes > size - offset) break;
            entry.checksum = qm_checksum(file + offset, entry.stored_bytes);
            memcpy(at, &entry, sizeof entry);
            offset += entry.stored_bytes;
        }
        header->directory_checksum = qm_checksum(directory, directory_bytes);
    }
    header->checksum = qm_checksum(header, offsetof(qm_header, checksum));
}

void fuzz_container(span input) {
    qerror err;
    buffer file = {0};
    span_append(&file, input);
    if (file.size >= sizeof(qm_header)) mend_checksums(file.data, file.size);
    fresh_folder();
    use_packed_file(put_file("model.qm", file.data, file.size), false, &err);
    buffer_free(&file);
}

static bool measure_tensors(const cJSON *index, qtensor *tensors, qerror *err) {
    const cJSON *entry;
    cJSON_ArrayForEach(entry, index) {
        if (!tensor_from_json(entry, tensors, err) || tensors->bytes > MOST_WEIGHT_BYTES) return false;
        tensors++;
    }
    return true;
}

static bool add_sections(qwriter *writer, const cJSON *sections, qerror *err) {
    static const char *const names[] = {SECTION_PROVENANCE, SECTION_DECODER,     SECTION_GENERATION,
                                        SECTION_EVALUATION, SECTION_CALIBRATION, (SECTION_FILE_PREFIX "config.json")};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(names); i++) {
        buffer text = {0};
        if (json_member(sections, names[i])) append_value(&text, json_member(sections, names[i]));
        ok = !text.data || qwriter_add_section(writer, names[i], text.data, text.size, err);
        buffer_free(&text);
    }
    return ok;
}

static bool write_model(const char *path, const cJSON *sections, qtensor *tensors, size_t count, qerror *err) {
    const char *pattern = json_text(sections, "data");
    uint64_t bytes = place_tensors(tensors, count), file_bytes;
    if (bytes > MOST_WEIGHT_BYTES || !pattern) return false;
    buffer data = {0};
    buffer_append(&data, pattern, MAX_OF(strlen(pattern), 1));
    for (size_t half; (half = data.size) < bytes; memcpy(data.data + half, data.data, half))
        buffer_extend(&data, half);
    qwriter writer = {0};
    bool ok = qwriter_open(&writer, path, bytes, err) &&
              qwriter_put(&writer, sizeof(qm_header), data.data, bytes, err) && add_sections(&writer, sections, err) &&
              qwriter_commit(&writer, tensors, count, &file_bytes, err);
    qwriter_free(&writer);
    buffer_free(&data);
    return ok;
}

void fuzz_model(span input) {
    qerror err;
    cJSON *sections = parse_object(input);
    const cJSON *index = json_member(sections, SECTION_INDEX);
    size_t count = (size_t)cJSON_GetArraySize(index);
    qtensor *tensors = must_alloc(count, sizeof *tensors);
    fresh_folder();
    const char *path = put_file("model.qm", NULL, 0);
    if (measure_tensors(index, tensors, &err) && write_model(path, sections, tensors, count, &err))
        use_packed_file(path, true, &err);
    free(tensors);
    cJSON_Delete(sections);
}
