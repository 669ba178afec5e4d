#include "quantize/chat_formats.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

/* The formats. TOKENIZER_CUT stands where the makers encode two texts apart and no special token divides them. */

static const chat_format aria = {
    .name = "Aria",
    .template = "{% for message in messages %}"
                "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
                "{% endfor %}"
                "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}",
    .stops = {"<|im_end|>"},
};

static const chat_format baichuan = {
    .name = "Baichuan",
    .template = "{% for message in messages %}"
                "{{ user_token if message.role == 'user' else assistant_token if message.role != 'system' }}"
                "{{ message.content }}"
                "{% endfor %}"
                "{{ assistant_token if add_generation_prompt }}",
};

static const chat_format hunyuan_image = {
    .name = "HunyuanImage-3",
    .template =
        "{% set cut = '" TOKENIZER_CUT "' %}"
        "{% set style = sequence_template | default('pretrain') %}"
        "{% set task = bot_task | default('auto') %}"
        "{% if style not in ['pretrain', 'instruct'] or task not in ['auto', 'think', 'recaption'] %}"
        "{{ raise_exception('sequence_template must be pretrain or instruct, and bot_task auto, think or recaption') }}"
        "{% endif %}"
        "{{ bos_token }}"
        "{% for message in messages %}"
        "{% if style == 'pretrain' %}"
        "{{ message.content + cut }}"
        "{% elif message.role == 'assistant' %}"
        "{{ 'Assistant: ' + cut + '<answer>' + message.content + '</answer>' + cut + '\\n\\n' + cut }}"
        "{% else %}"
        "{{ 'User: ' + cut if message.role == 'user' }}{{ message.content + cut + '\\n\\n' + cut }}"
        "{% endif %}"
        "{% endfor %}"
        "{% if add_generation_prompt %}"
        "{{ 'Assistant: ' if style == 'instruct' }}{{ '<' + task + '>' if task != 'auto' }}"
        "{% endif %}",
    .setting = "sequence_template",
    .stops = {"</answer>", "</recaption>", "<boi>"}, /* the last would open a picture */
};

static const chat_format llama2 = {
    .name = "Llama 2",
    .template = "{% set has_system = messages[0].role == 'system' %}"
                "{% set system = '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n' if has_system else '' %}"
                "{% for message in (messages[1:] if has_system else messages) %}"
                "{% if message.role == 'user' %}"
                "{{ bos_token + '[INST] ' + ((system if loop.first else '') + message.content) | trim + ' [/INST]' }}"
                "{% else %}"
                "{{ ' ' + message.content | trim + ' ' + eos_token }}"
                "{% endif %}"
                "{% endfor %}",
};

static const chat_format llama3 = {
    .name = "Llama 3",
    .template =
        "{{ bos_token }}"
        "{% for message in messages %}"
        "{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' + message.content | trim + '<|eot_id|>' }}"
        "{% endfor %}"
        "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt }}",
    .stops = {"<|eot_id|>", "<|eom_id|>"},
};

/* Base model or chat model */

typedef enum { NAME_SAYS_NOTHING, NAME_SAYS_CHAT, NAME_SAYS_BASE } name_hint;

/* Passes over the "original" folder of Meta's repositories, and the "snapshots/REVISION" of the Hugging Face cache. */
static const char *model_name(char *path) {
    if (text_ends_with(path, "/original")) path = dirname(path);
    char *last = strrchr(path, '/');
    *last = '\0';
    return text_ends_with(path, "/snapshots") ? basename(dirname(path)) : last + 1;
}

static name_hint read_folder_name(const char *folder) {
    char *path = realpath(folder, NULL);
    const char *name = path ? model_name(path) : "";
    name_hint hint = strcasestr(name, "chat") || strcasestr(name, "instruct") ? NAME_SAYS_CHAT
                     : strcasestr(name, "base")                               ? NAME_SAYS_BASE
                                                                              : NAME_SAYS_NOTHING;
    free(path);
    return hint;
}

/* The two kinds have the same files. Meta's names mark the chat models. */
static format_choice choose_for_llama(const text_settings *settings, const tokenizer *encoder) {
    const chat_format *format = tokenizer_find(encoder, "<|start_header_id|>") >= 0 ? &llama3 : &llama2;
    if (read_folder_name(settings->source->folder) == NAME_SAYS_CHAT)
        return (format_choice){format, false, "the folder's name says so"};
    return (format_choice){format, true, "the folder's name has neither \"chat\" nor \"instruct\""};
}

/* The makers' chat code reads its ids from generation_config.json, and their names mark the base models too. */
static format_choice choose_for_baichuan(const text_settings *settings) {
    if (json_member(settings->generation_config, "user_token_id"))
        return (format_choice){&baichuan, false, "generation_config.json has a user_token_id"};
    name_hint hint = read_folder_name(settings->source->folder);
    if (hint != NAME_SAYS_NOTHING)
        return (format_choice){&baichuan, hint == NAME_SAYS_BASE, "the folder's name says so"};
    if (settings->generation_config)
        return (format_choice){&baichuan, true, "generation_config.json has no user_token_id"};
    return (format_choice){&baichuan, false, "the folder's name does not have \"base\""};
}

format_choice chat_format_choose(const text_settings *settings, const tokenizer *encoder) {
    if (text_settings_is_meta_layout(settings)) return choose_for_llama(settings, encoder);
    if (json_text(settings->roles, "user_token") && json_text(settings->roles, "assistant_token"))
        return choose_for_baichuan(settings);
    if (text_settings_is_family(settings, "aria")) return (format_choice){.format = &aria};
    if (text_settings_is_family(settings, "hunyuan_image_3")) return (format_choice){.format = &hunyuan_image};
    return (format_choice){0};
}
