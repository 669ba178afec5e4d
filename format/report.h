/* Describes a file's tensors on stdout, the same way for qpack and qinfo. */
#pragma once

#include "format/tensor.h"

typedef struct {
    const char *architecture;
    const qtensor *tensors;
    size_t count;
    uint64_t file_bytes;
    bool has_errors;                       /* false for a plan, whose sqnr_db are not known yet */
    const cJSON *calibration, *evaluation; /* the sections, or NULL */
} file_report;

typedef struct {
    uint64_t parameters;
    double bits_per_weight; /* of the tensors' bytes */
} report_totals;

report_totals report_total(const file_report *report);

/* Totals, a line for each scheme, the tensors that lost the most, and what calibration and evaluation found. */
void report_print_summary(const file_report *report);
void report_print_tensors(const file_report *report);
cJSON *report_to_json(const file_report *report);
