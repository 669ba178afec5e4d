/* Draws a file's tensors as one self-contained HTML page: maps of their bits and their errors, layer by module. */
#pragma once

#include "format/report.h"

/* Replaces an earlier HTML page, and no other kind of file. */
bool page_write(const file_report *report, const char *title, const char *path, qerror *err);
