/* Reads the prompt: from the command line, a file or a pipe; as text or as ids. Settles its chat options. */
#include "common/file.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/text_file.h"
#include "runtime/cli/qrun.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_PROMPT_BYTES ((size_t)32 << 20)
#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

static const char *prompt_name(const qrun_arguments *args) {
    return args->prompt ? "--prompt" : args->prompt_file ? args->prompt_file : "stdin";
}

/* Editors and shells add line ends after the last line. */
static void tidy_file_text(buffer *text) {
    text_unify(text);
    while (text->size && text->data[text->size - 1] == '\n')
        buffer_truncate(text, text->size - 1);
}

bool read_prompt_text(const qrun_arguments *args, buffer *text, qerror *err) {
    if (args->prompt)
        buffer_append_text(text, args->prompt);
    else if (!(args->prompt_file ? file_read_all(args->prompt_file, MAX_PROMPT_BYTES, text, err)
                                 : stream_read_all(STDIN_FILENO, "stdin", MAX_PROMPT_BYTES, text, err)))
        return false;
    if (args->raw) return true;
    if (!text_check(text->data, text->size, prompt_name(args), err)) return false;
    if (!args->prompt) tidy_file_text(text);
    return text->size || args->tokenize || fail(err, "%s: the prompt is empty", prompt_name(args));
}

/* Also takes the array that --tokenize prints. */
static bool parse_ids(const char *list, uint32_t vocabulary, token_list *tokens, qerror *err) {
    const char *const separators = "[], \t\r\n";
    for (const char *at = list + strspn(list, separators); *at; at += strspn(at, separators)) {
        char *end;
        long long id = strtoll(at, &end, 10);
        if (!isdigit((unsigned char)*at) || id >= vocabulary || (*end && !strchr(separators, *end)))
            return fail(err, "--tokens: expected ids from 0 to %u with commas between them, found \"%.*s\"",
                        vocabulary - 1, (int)strcspn(at, separators), at);
        token_list_append(tokens, (int32_t)id);
        at = end;
    }
    return true;
}

bool parse_variable(const char *assignment, char **name, cJSON **value, qerror *err) {
    size_t size = strspn(assignment, NAME_CHARACTERS);
    *name = must_format("%.*s", (int)size, assignment);
    *value = NULL;
    if (!size || assignment[size] != '=')
        return fail(err, "--var takes NAME=JSON, such as enable_thinking=false, not \"%s\"", assignment);
    if (!chat_can_set(*name)) return fail(err, "--var cannot set %s, which comes from the conversation", *name);
    const char *json = assignment + size + 1;
    *value = json_parse(json, strlen(json), err);
    return *value ||
           fail(err, "--var %s takes JSON, such as true, 3 or '\"text\"' with both pairs of quotes, not \"%s\"", *name,
                json);
}

static bool set_variable(chat *conversation, const char *assignment, qerror *err) {
    char *name;
    cJSON *value;
    bool ok = parse_variable(assignment, &name, &value, err);
    if (ok && !chat_set(conversation, name, value))
        fprintf(stderr, "qrun: --var %s has no effect, because the chat template does not mention it\n", name);
    free(name);
    return ok;
}

const char *chat_option(const qrun_arguments *args) {
    return args->chat ? "--chat" : args->system ? "--system" : args->variables.count ? "--var" : NULL;
}

bool prepare_for_prompts(qrun *run, qerror *err) {
    const char *request = chat_option(run->args);
    if (!load_tokenizer(run, err)) return false;
    if (request && !run->chat.template)
        return fail(err, "%s needs a chat template, and %s has none", request, qfile_path(run->model.file));
    run->holds_chat_back = run->chat.on_request && !request;
    if (run->holds_chat_back) chat_close(&run->chat);
    for (size_t i = 0; i < run->args->variables.count; i++)
        if (!set_variable(&run->chat, run->args->variables.items[i], err)) return false;
    return true;
}

bool read_prompt_tokens(qrun *run, token_list *tokens, qerror *err) {
    if (run->args->token_ids) return parse_ids(run->args->token_ids, run->model.network.shape.vocabulary, tokens, err);
    buffer text = {0};
    bool ok = prepare_for_prompts(run, err) && read_prompt_text(run->args, &text, err);
    if (ok && run->chat.template) chat_add(&run->chat, "user", text.data);
    ok = ok && (run->chat.template ? encode_chat(run, tokens, err)
                                   : tokenizer_encode(run->tokenizer, text.data, text.size, ENCODE_TEXT, tokens, err));
    buffer_free(&text);
    return ok;
}
