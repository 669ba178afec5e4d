/* Chat formats for the families whose makers build a prompt in code, and ship no template. */
#pragma once

#include "quantize/text_settings.h"
#include "runtime/tokenizer/tokenizer.h"

enum { MAX_FORMAT_STOPS = 3 };

typedef struct {
    const char *name, *template;
    const char *setting;                 /* a member of generation_config.json that the template reads, or NULL */
    const char *stops[MAX_FORMAT_STOPS]; /* what ends an answer, besides the EOS; unused ones are NULL */
} chat_format;

typedef struct {
    const chat_format *format; /* NULL if the family has none */
    bool is_for_base_model;    /* so it should be used only on request */
    const char *evidence;      /* what that rests on; NULL if the family has no base models to tell apart */
} format_choice;

format_choice chat_format_choose(const text_settings *settings, const tokenizer *encoder);
