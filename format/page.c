#include "format/page.h"

#include "common/memory.h"
#include "common/output.h"
#include "format/quality.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OPENING "<!DOCTYPE html>\n<!-- Written by qinfo -->"

enum { MAX_MODULES = 48 }; /* of one map; a stack with more is listed instead */

static const char style[] =
    "body{font:14px/1.45 system-ui,sans-serif;color:#1c2128;background:#fff;margin:2em auto;padding:0 "
    "1em;max-width:84em}"
    "h1{margin-bottom:0}h2{font-size:1.1em;margin:2em 0 .4em}p{margin:.4em 0;color:#4b5563}"
    ".maps{display:flex;flex-wrap:wrap;gap:1em 3em;overflow-x:auto}"
    "table{border-spacing:2px;font-variant-numeric:tabular-nums}caption{text-align:left;font-weight:600}"
    "th{font-weight:400;color:#4b5563;text-align:right;padding:0 .5em}td{text-align:right;padding:1px "
    ".6em;border-radius:3px}"
    "thead th{text-align:center;font-size:.85em;vertical-align:bottom}.text{text-align:left}";

/* A matrix's place: "model.layers.3.mlp.experts.7.up.weight" is in the stack "model.layers", the layer "3", and the
 * module "mlp.experts.*.up". Without a number in its name it has no stack. */
typedef struct {
    const qtensor *tensor;
    const char *stack, *layer, *module;
} placed_tensor;

static bool is_number(const char *part) {
    size_t digits = strspn(part, "0123456789");
    return digits && (part[digits] == '.' || !part[digits]);
}

static placed_tensor place(const qtensor *tensor, arena *memory) {
    placed_tensor placed = {tensor, "", "", ""};
    buffer module = {0};
    for (const char *part = tensor->name, *end; *part; part = end + (*end == '.')) {
        end = strchrnul(part, '.');
        if (*placed.layer && (*end || !module.size || strcmp(part, "weight") != 0)) {
            buffer_printf(&module, "%s%.*s", module.size ? "." : "", is_number(part) ? 1 : (int)(end - part),
                          is_number(part) ? "*" : part);
        } else if (!*placed.layer && is_number(part) && part > tensor->name) {
            placed.stack = arena_format(memory, "%.*s", (int)(part - 1 - tensor->name), tensor->name);
            placed.layer = arena_format(memory, "%.*s", (int)(end - part), part);
        }
    }
    if (module.size) placed.module = arena_format(memory, "%s", module.data);
    buffer_free(&module);
    return placed;
}

static int compare_places(const void *first, const void *second) {
    const placed_tensor *a = first, *b = second;
    int order = strcmp(a->stack, b->stack);
    if (!order) order = strverscmp(a->layer, b->layer);
    return order ? order : (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

/* In a column's heading, a dot may end a line. */
static void put_text(FILE *page, const char *text, bool breaks_at_dots) {
    char *line = NULL;
    size_t size = 0;
    FILE *printable = must(open_memstream(&line, &size));
    text_print_line(printable, text);
    fclose(printable);
    for (const char *c = line; *c; c++) {
        if (strchr("&<>\"'", *c))
            fprintf(page, "&#%d;", *c);
        else if (*c == '.' && breaks_at_dots)
            fputs(".<br>", page);
        else
            fputc(*c, page);
    }
    free(line);
}

/* The tensors of one module in one layer: several, if they are experts. */
typedef struct {
    const qtensor *worst;
    size_t count;
    double bytes, weights;
} cell;

static void cell_add(cell *sum, const qtensor *tensor) {
    if (!sum->worst || tensor->sqnr_db < sum->worst->sqnr_db) sum->worst = tensor;
    *sum = (cell){sum->worst, sum->count + 1, sum->bytes + (double)tensor->bytes,
                  sum->weights + (double)tensor->shape.elements};
}

typedef enum { SHOWS_BITS, SHOWS_ERROR } shown;

/* Darker is more bits, from 2 to 8, or more error, from 40 dB down to 10. */
static void put_cell(FILE *page, cell sum, shown what) {
    if (!sum.count) {
        fputs("<td>", page);
        return;
    }
    double bits = 8 * sum.bytes / sum.weights, db = sum.worst->sqnr_db;
    double depth = fmin(fmax(what == SHOWS_BITS ? (bits - 2) / 6 : (40 - db) / 30, 0), 1);
    fprintf(page, "<td style=\"background:hsl(%s %.0f%%)\" title=\"", what == SHOWS_BITS ? "210 75%" : "24 90%",
            98 - 42 * depth);
    if (sum.count > 1) fprintf(page, "%zu tensors; the worst is ", sum.count);
    put_text(page, sum.worst->name, false);
    fputs(": ", page);
    put_text(page, sum.worst->scheme, false);
    fprintf(page, ", %s\">", text_of_shape(&sum.worst->shape).text);
    if (what == SHOWS_BITS)
        fprintf(page, "%.2f", bits);
    else
        fprintf(page, isinf(db) ? "exact" : "%.1f", db);
}

typedef struct {
    const placed_tensor *first, *end;
    const char *modules[MAX_MODULES];
    size_t module_count;
} stack_map;

static size_t column_of(const stack_map *map, const char *module) {
    size_t column = 0;
    while (column < map->module_count && strcmp(map->modules[column], module) != 0)
        column++;
    return column;
}

/* False if there are too many. */
static bool list_modules(stack_map *map) {
    for (const placed_tensor *next = map->first; next < map->end; next++) {
        if (column_of(map, next->module) < map->module_count) continue;
        if (map->module_count == MAX_MODULES) return false;
        map->modules[map->module_count++] = next->module;
    }
    return true;
}

static void put_map(FILE *page, const stack_map *map, shown what) {
    fprintf(page, "<table><caption>%s</caption><thead><tr><th>layer",
            what == SHOWS_BITS ? "Bits per weight" : "SQNR of the weights, in dB");
    for (size_t column = 0; column < map->module_count; column++) {
        fputs("<th>", page);
        put_text(page, map->modules[column], true);
    }
    fputs("<tbody>\n", page);
    for (const placed_tensor *next = map->first; next < map->end;) {
        cell cells[MAX_MODULES] = {0};
        const char *layer = next->layer;
        for (; next < map->end && strcmp(next->layer, layer) == 0; next++)
            cell_add(&cells[column_of(map, next->module)], next->tensor);
        fprintf(page, "<tr><th>%s", layer);
        for (size_t column = 0; column < map->module_count; column++)
            put_cell(page, cells[column], what);
        fputc('\n', page);
    }
    fputs("</table>\n", page);
}

static void put_list(FILE *page, const stack_map *map) {
    fputs("<table><thead><tr><th class=text>tensor<th class=text>scheme<th>size<th>bits<th>SQNR, dB<tbody>\n", page);
    for (const placed_tensor *next = map->first; next < map->end; next++) {
        cell alone = {0};
        cell_add(&alone, next->tensor);
        fputs("<tr><td class=text>", page);
        put_text(page, next->tensor->name, false);
        fputs("<td class=text>", page);
        put_text(page, next->tensor->scheme, false);
        fprintf(page, "<td>%s", text_of_bytes(next->tensor->bytes).text);
        put_cell(page, alone, SHOWS_BITS);
        put_cell(page, alone, SHOWS_ERROR);
        fputc('\n', page);
    }
    fputs("</table>\n", page);
}

static void put_stack(FILE *page, stack_map map) {
    fputs("<h2>", page);
    put_text(page, *map.first->stack ? map.first->stack : "Outside the layers", false);
    fputs("</h2>\n<div class=maps>\n", page);
    if (*map.first->stack && list_modules(&map)) {
        put_map(page, &map, SHOWS_BITS);
        put_map(page, &map, SHOWS_ERROR);
    } else
        put_list(page, &map);
    fputs("</div>\n", page);
}

static void put_matrices(FILE *page, const file_report *report) {
    arena memory = {0};
    placed_tensor *placed = arena_alloc(&memory, report->count, sizeof *placed), *end = placed;
    for (const qtensor *tensor = report->tensors; tensor < report->tensors + report->count; tensor++)
        if (tensor->shape.rank > 1 && tensor->shape.elements) *end++ = place(tensor, &memory);
    qsort(placed, (size_t)(end - placed), sizeof *placed, compare_places);
    for (const placed_tensor *first = placed, *next = placed; first < end; first = next) {
        while (next < end && strcmp(next->stack, first->stack) == 0)
            next++;
        put_stack(page, (stack_map){first, .end = next});
    }
    arena_free(&memory);
}

static void put_heading(FILE *page, const file_report *report, const char *title) {
    report_totals totals = report_total(report);
    fputs(OPENING "\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\"><title>",
          page);
    put_text(page, title, false);
    fprintf(page, "</title>\n<style>%s</style>\n<h1>", style);
    put_text(page, title, false);
    fputs("</h1>\n<p>", page);
    put_text(page, report->architecture, false);
    fprintf(page, ", %s parameters, %s, %.2f bits per weight.\n", text_of_count(totals.parameters).text,
            text_of_bytes(report->file_bytes).text, totals.bits_per_weight);
    const cJSON *tokens = json_member(report->calibration, "tokens");
    if (tokens) fprintf(page, "Calibrated on %.0f tokens.\n", cJSON_GetNumberValue(tokens));
    if (report->evaluation)
        fprintf(page, "Mean KL divergence from the source: %.4g.\n", quality_from_json(report->evaluation).mean_kl);
    fputs("<p>Darker cells have more bits, or more error. Point at one for its tensor and scheme.\n", page);
}

bool page_write(const file_report *report, const char *title, const char *path, qerror *err) {
    if (!output_check_kind(path, OPENING, strlen(OPENING), "such a page", err)) return false;
    char *html = NULL;
    size_t size = 0;
    FILE *page = must(open_memstream(&html, &size));
    put_heading(page, report, title);
    put_matrices(page, report);
    fclose(page);
    bool ok = output_whole_file(path, must(html), size, err);
    free(html);
    return ok;
}
