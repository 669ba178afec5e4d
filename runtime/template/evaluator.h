/* Runs a syntax tree. */
#pragma once

#include "runtime/template/parser.h"

/* The output, as a string. `variables` is a dict, which the template's assignments change. */
value template_evaluate(context *cx, const node *statements, value variables);
