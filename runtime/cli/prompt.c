/* Reads the prompt: from the command line, a file or a pipe; as text or as ids. */
#include "common/file.h"
#include "runtime/cli/qrun.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_PROMPT_BYTES ((size_t)32 << 20)

static const char *prompt_name(const qrun_arguments *args) {
    return args->prompt ? "--prompt" : args->prompt_file ? args->prompt_file : "stdin";
}

bool check_is_text(const char *text, size_t size, const char *name, qerror *err) {
    size_t valid = text_valid_utf8(text, size), before_nul = strnlen(text, size);
    if (text_is_utf16(text, size)) return fail(err, "%s: the text is UTF-16; save it as UTF-8", name);
    if (valid < size) return fail(err, "%s: byte %zu is not valid UTF-8; save the text as UTF-8", name, valid + 1);
    return before_nul == size || fail(err, "%s: byte %zu is NUL; expected UTF-8 text", name, before_nul + 1);
}

/* Undoes what editors and shells do to a text: a byte order mark, other line ends, and line ends after the last. */
static void tidy_file_text(buffer *text) {
    char *bytes = text->data;
    size_t size = 0;
    for (size_t at = text_bom_bytes(bytes, text->size); at < text->size; at++)
        if (!text_starts_with(bytes + at, "\r\n")) bytes[size++] = (char)(bytes[at] == '\r' ? '\n' : bytes[at]);
    while (size && bytes[size - 1] == '\n')
        size--;
    buffer_truncate(text, size);
}

bool read_prompt_text(const qrun_arguments *args, buffer *text, qerror *err) {
    if (args->prompt)
        buffer_append_text(text, args->prompt);
    else if (!(args->prompt_file ? file_read_all(args->prompt_file, MAX_PROMPT_BYTES, text, err)
                                 : stream_read_all(STDIN_FILENO, "stdin", MAX_PROMPT_BYTES, text, err)))
        return false;
    if (args->raw) return true;
    if (!check_is_text(text->data, text->size, prompt_name(args), err)) return false;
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

bool read_prompt_tokens(qrun *run, token_list *tokens, qerror *err) {
    if (run->args->token_ids) return parse_ids(run->args->token_ids, run->model.network.shape.vocabulary, tokens, err);
    buffer text = {0};
    bool ok = load_tokenizer(run, err) && read_prompt_text(run->args, &text, err);
    if (ok && run->chat.template) chat_add(&run->chat, "user", text.data);
    ok = ok && (run->chat.template ? chat_encode(&run->chat, tokens, err)
                                   : tokenizer_encode(run->tokenizer, text.data, text.size, ENCODE_TEXT, tokens, err));
    buffer_free(&text);
    return ok;
}
