/* Jinja settles at compile time which scope a name belongs to. A name that a scope assigns before any other mention,
 * and that no scope around it mentions, is that scope's from its very start: a loop or a macro that reads it earlier
 * finds it undefined, even if the caller passed a variable of that name. */
#pragma once

#include "runtime/template/parser.h"

/* Begins each scope with statements that make such names undefined. */
void template_shadow_names(context *cx, node **statements);
