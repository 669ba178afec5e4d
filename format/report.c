#include "format/report.h"

#include "common/memory.h"
#include "common/name_index.h"
#include "format/container.h"
#include "format/quality.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WORST_SHOWN = 3, MIN_SCHEME_COLUMN = 16, MAX_NAME_COLUMN = 72 };

typedef struct {
    size_t tensors;
    uint64_t parameters, bytes;
} tally;

static void tally_add(tally *sum, const qtensor *tensor) {
    *sum = (tally){sum->tensors + 1, sum->parameters + tensor->shape.elements, sum->bytes + tensor->bytes};
}

static double bits_each(uint64_t bytes, uint64_t weights) {
    return weights ? 8 * (double)bytes / (double)weights : 0;
}

report_totals report_total(const file_report *report) {
    tally sum = {0};
    for (size_t i = 0; i < report->count; i++)
        tally_add(&sum, &report->tensors[i]);
    return (report_totals){sum.parameters, bits_each(sum.bytes, sum.parameters)};
}

static size_t scheme_column(const file_report *report) {
    size_t width = MIN_SCHEME_COLUMN;
    for (size_t i = 0; i < report->count; i++)
        width = MAX_OF(width, MIN_OF(strlen(report->tensors[i].scheme), MAX_NAME_COLUMN));
    return width;
}

static void print_padded(const char *text, size_t width) {
    text_print_line(stdout, text);
    printf("%*s", (int)(MAX_OF(width, strlen(text)) - strlen(text)) + 2, "");
}

static void print_schemes(const file_report *report) {
    const char **schemes = must_alloc(report->count, sizeof *schemes);
    for (size_t i = 0; i < report->count; i++)
        schemes[i] = report->tensors[i].scheme;
    name_index index;
    name_index_build(&index, schemes, report->count, sizeof *schemes);
    size_t width = scheme_column(report);
    putchar('\n');
    print_padded("scheme", width);
    printf("%7s  %10s  %9s  %6s\n", "tensors", "parameters", "size", "bits");
    tally sum = {0};
    for (size_t i = 0; i < report->count; i++) {
        tally_add(&sum, &report->tensors[index.sorted[i] - schemes]);
        if (i + 1 < report->count && strcmp(*index.sorted[i], *index.sorted[i + 1]) == 0) continue;
        print_padded(*index.sorted[i], width);
        printf("%7zu  %10s  %9s  %6.2f\n", sum.tensors, text_of_count(sum.parameters).text,
               text_of_bytes(sum.bytes).text, bits_each(sum.bytes, sum.parameters));
        sum = (tally){0};
    }
    name_index_free(&index);
    free(schemes);
}

static void print_worst(const file_report *report) {
    const qtensor *worst[WORST_SHOWN + 1];
    size_t count = 0;
    for (const qtensor *tensor = report->tensors; tensor < report->tensors + report->count; tensor++) {
        if (isinf(tensor->sqnr_db)) continue;
        size_t place = count;
        for (; place && tensor->sqnr_db < worst[place - 1]->sqnr_db; place--)
            worst[place] = worst[place - 1];
        worst[place] = tensor;
        count = MIN_OF(count + 1, WORST_SHOWN);
    }
    printf(count ? "\nlowest SQNR\n" : "\nEvery weight is stored exactly.\n");
    for (size_t i = 0; i < count; i++) {
        printf("%6.1f dB  ", worst[i]->sqnr_db);
        text_print_line(stdout, worst[i]->name);
        putchar('\n');
    }
}

/* `counts` has a number for each tensor that is concerned. */
static void print_fallbacks(const cJSON *counts, const char *what) {
    if (!cJSON_IsObject(counts) || !counts->child) return;
    double total = 0;
    for (const cJSON *count = counts->child; count; count = count->next)
        total += cJSON_GetNumberValue(count);
    printf("  %s: %.0f, in ", what, total);
    text_print_line(stdout, counts->child->string);
    printf(counts->child->next ? " and %d more\n" : "\n", cJSON_GetArraySize(counts) - 1);
}

static void print_calibration(const cJSON *section) {
    const cJSON *tokens = json_member(section, "tokens");
    printf(tokens ? "\ncalibrated on %.0f tokens\n" : "\ncalibrated\n", cJSON_GetNumberValue(tokens));
    print_fallbacks(json_member(section, "dead_channels"), "dead channels, taken as typical ones");
    print_fallbacks(json_member(section, "unreached"), "matrices that no token reached, fitted to their weights alone");
}

static void print_evaluation(const cJSON *section) {
    quality measured = quality_from_json(section);
    putchar('\n');
    quality_print(&measured, json_text(section, "text") ? json_text(section, "text") : "a text", "source");
}

void report_print_summary(const file_report *report) {
    report_totals sum = report_total(report);
    text_print_line(stdout, report->architecture);
    printf(", %s parameters, %s, %.2f bits per weight\n", text_of_count(sum.parameters).text,
           text_of_bytes(report->file_bytes).text, sum.bits_per_weight);
    print_schemes(report);
    if (report->has_errors) print_worst(report);
    if (report->calibration) print_calibration(report->calibration);
    if (report->evaluation) print_evaluation(report->evaluation);
}

void report_print_tensors(const file_report *report) {
    size_t width = strlen("tensor"), scheme_width = scheme_column(report);
    for (size_t i = 0; i < report->count; i++)
        width = MAX_OF(width, MIN_OF(strlen(report->tensors[i].name), MAX_NAME_COLUMN));
    print_padded("tensor", width);
    print_padded("scheme", scheme_width);
    printf("%-18s%9s  %6s%s\n", "shape", "size", "bits", report->has_errors ? "  SQNR dB" : "");
    for (const qtensor *tensor = report->tensors; tensor < report->tensors + report->count; tensor++) {
        print_padded(tensor->name, width);
        print_padded(tensor->scheme, scheme_width);
        print_padded(text_of_shape(&tensor->shape).text, 16);
        printf("%9s  %6.2f", text_of_bytes(tensor->bytes).text, bits_each(tensor->bytes, tensor->shape.elements));
        if (report->has_errors) printf(isinf(tensor->sqnr_db) ? "    exact" : "  %7.1f", tensor->sqnr_db);
        putchar('\n');
    }
    putchar('\n');
}

cJSON *report_to_json(const file_report *report) {
    report_totals sum = report_total(report);
    cJSON *object = must(cJSON_CreateObject());
    cJSON_AddNumberToObject(object, "format_version", QM_FORMAT_VERSION);
    cJSON_AddStringToObject(object, "architecture", report->architecture);
    cJSON_AddNumberToObject(object, "file_bytes", (double)report->file_bytes);
    cJSON_AddNumberToObject(object, "parameters", (double)sum.parameters);
    cJSON_AddNumberToObject(object, "bits_per_weight", sum.bits_per_weight);
    if (report->calibration)
        cJSON_AddItemToObject(object, SECTION_CALIBRATION, cJSON_Duplicate(report->calibration, true));
    if (report->evaluation)
        cJSON_AddItemToObject(object, SECTION_EVALUATION, cJSON_Duplicate(report->evaluation, true));
    cJSON *tensors = cJSON_AddArrayToObject(object, "tensors");
    for (size_t i = 0; i < report->count; i++) {
        cJSON *entry = tensor_to_json(&report->tensors[i]);
        cJSON_AddNumberToObject(entry, "bytes", (double)report->tensors[i].bytes);
        cJSON_AddItemToArray(tensors, entry);
    }
    return object;
}
