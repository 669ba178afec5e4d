/* qinfo: describes, verifies and exports a .qm file. */
#include "common/cores.h"
#include "common/options.h"
#include "common/output.h"
#include "format/export/export.h"
#include "format/page.h"

#include <string.h>

enum { DESCRIBE = 1, MAP = 2, VERIFY = 4, EXPORT = 8, DRAW = 16 };

static const char *const mode_names[] = {
    [DESCRIBE] = "a summary", [MAP] = "--map", [VERIFY] = "--verify", [EXPORT] = "--export", [DRAW] = "--html"};

#define EXPORT_FORMS "float|compressed-tensors|bitsandbytes|awq|gptq|quanto"

static const export_target *const export_targets[] = {
    NULL, &compressed_tensors_target, &bitsandbytes_target, &awq_target, &gptq_target, &quanto_target};

static void print_description(const qfile *file, const file_report *report, bool list_tensors) {
    if (list_tensors) report_print_tensors(report);
    report_print_summary(report);
    printf("\nformat %d, %s%s%s\n", QM_FORMAT_VERSION,
           qfile_has_section(file, SECTION_DECODER) ? "runs in qrun" : "does not run in qrun",
           qfile_has_section(file, SECTION_TOKENIZER) ? ", with a tokenizer" : "",
           qfile_has_section(file, SECTION_CHAT) ? " and a chat template" : "");
}

static bool read_if_present(const qfile *file, const char *name, cJSON **section, qerror *err) {
    return !qfile_has_section(file, name) || (*section = qfile_read_json(file, name, err));
}

/* As a page if `page_path` is not NULL, and otherwise on stdout. */
static bool describe(const qfile *file, bool list_tensors, bool as_json, const char *page_path, qerror *err) {
    buffer architecture = {0};
    cJSON *calibration = NULL, *evaluation = NULL;
    bool ok = qfile_read_architecture(file, &architecture, err) &&
              read_if_present(file, SECTION_CALIBRATION, &calibration, err) &&
              read_if_present(file, SECTION_EVALUATION, &evaluation, err);
    file_report report = {architecture.data, .file_bytes = qfile_bytes(file), .has_errors = true,
                          .calibration = calibration, .evaluation = evaluation};
    report.tensors = qfile_tensors(file, &report.count);
    if (ok && page_path)
        ok = output_check_spares(page_path, qfile_path(file), err) &&
             page_write(&report, basename(qfile_path(file)), page_path, err);
    else if (ok && as_json)
        json_print_and_delete(report_to_json(&report));
    else if (ok)
        print_description(file, &report, list_tensors);
    buffer_free(&architecture);
    cJSON_Delete(calibration);
    cJSON_Delete(evaluation);
    return ok;
}

static bool print_map(const qfile *file, qerror *err) {
    cJSON *map = qfile_read_json(file, SECTION_MAP, err);
    if (map) json_print_and_delete(map);
    return map != NULL;
}

/* The names of the sections and tensors that fail their checksums. */
static cJSON *find_damage(const qfile *file) {
    cJSON *damaged = cJSON_CreateArray();
    qerror reason;
    for (size_t i = 0; qfile_section_name(file, i); i++) {
        buffer bytes = {0};
        if (!qfile_read_section(file, qfile_section_name(file, i), &bytes, &reason))
            cJSON_AddItemToArray(damaged, cJSON_CreateString(qfile_section_name(file, i)));
        buffer_free(&bytes);
    }
    size_t count;
    const qtensor *tensors = qfile_tensors(file, &count);
    for (size_t i = 0; i < count; i++)
        if (!qfile_check(file, tensors[i].offset, tensors[i].bytes, &reason))
            cJSON_AddItemToArray(damaged, cJSON_CreateString(tensors[i].name));
    return damaged;
}

static bool verify(const qfile *file, bool as_json, qerror *err) {
    cJSON *result = cJSON_CreateObject(), *damaged = find_damage(file);
    int count = cJSON_GetArraySize(damaged);
    cJSON_AddBoolToObject(result, "ok", count == 0);
    cJSON_AddItemToObject(result, "damaged", damaged);
    if (count)
        error_set(err, "%s: %s%s damaged; copy or pack the file again", qfile_path(file), damaged->child->valuestring,
                  count > 1 ? " and others are" : " is");
    if (as_json) {
        json_print_and_delete(result);
        return count == 0;
    }
    for (const cJSON *name = damaged->child; name; name = name->next) {
        printf("damaged: ");
        text_print_line(stdout, name->valuestring);
        putchar('\n');
    }
    if (!count) printf("ok: every checksum matches\n");
    cJSON_Delete(result);
    return count == 0;
}

static bool export_with_notes(const qfile *file, const export_target *target, const char *folder, qerror *err) {
    buffer notes = {0};
    bool ok = export_as(file, target, folder, EXPORT_SHARD_BYTES, &notes, err);
    if (notes.size) text_print_block(stderr, notes.data, notes.size);
    buffer_free(&notes);
    return ok;
}

int main(int argc, char **argv) {
    bool tensors = false, json = false, map = false, verifies = false;
    const char *folder = NULL, *page = NULL;
    int form = 0;
    option options[] = {
        {"tensors", 0, NULL, "list each tensor's scheme, shape, bits and error", .flag = &tensors, .modes = DESCRIBE},
        {"json", 0, NULL, "print one JSON value", .flag = &json, .modes = DESCRIBE | MAP | VERIFY},
        {"map", 0, NULL, "print the quantization map, which is a rules file for qpack", .flag = &map, .modes = MAP},
        {"html", 0, "FILE", "write a page that maps bits and error by layer and module", .text = &page, .modes = DRAW},
        {"verify", 0, NULL, "compare every checksum, and name what is damaged", .flag = &verifies, .modes = VERIFY},
        {"export", 0, "DIR", "write the model as a Hugging Face folder", .text = &folder, .modes = EXPORT},
        {"as", 0, EXPORT_FORMS, "the export's format (float)", .choice = &form, .modes = EXPORT},
        {0},
    };
    command_line line = {
        .program = "qinfo",
        .usage = "Usage: qinfo MODEL.qm [OPTIONS]\nDescribes, verifies or exports a packed model.\n",
        .examples = "Examples:\n"
                    "  qinfo model.qm --tensors\n"
                    "  qinfo model.qm --map > rules.json\n"
                    "  qinfo model.qm --html model.html\n"
                    "  qinfo model.qm --export decoded/\n"
                    "  qinfo model.qm --export served/ --as compressed-tensors\n",
        .operand_names = {"MODEL.qm"},
        .required_operands = 1,
        .options = options,
    };
    command_line_parse(&line, argc, argv);
    set_thread_count(UNSET);
    unsigned mode = folder ? EXPORT : verifies ? VERIFY : map ? MAP : page ? DRAW : DESCRIBE;
    command_line_check_mode(&line, mode, mode_names[mode]);

    qerror err;
    qfile *file = qfile_open(line.operands[0], &err);
    bool ok = file && (folder     ? export_with_notes(file, export_targets[form], folder, &err)
                       : verifies ? verify(file, json, &err)
                       : map      ? print_map(file, &err)
                                  : describe(file, tensors, json, page, &err));
    qfile_close(file);
    return exit_status(&line, ok, &err);
}
