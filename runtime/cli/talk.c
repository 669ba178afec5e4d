/* Generation: one answer, or a conversation. */
#include "common/text_file.h"
#include "runtime/cli/qrun.h"
#include "runtime/generate.h"

#include <editline/readline.h>
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

typedef struct {
    generation_settings settings;
    sampler samplers[MAX_SEQUENCES];
    token_list gaps;
    guesser guesser;
    generator generator;
    int64_t seed;
} speaker;

static volatile sig_atomic_t interrupted;

static void note_interrupt(int) {
    interrupted = true;
}

static void show_text(const char *text, size_t size) {
    if (isatty(STDOUT_FILENO))
        text_print_block(stdout, text, size);
    else
        fwrite(text, 1, size, stdout);
    if (fflush(stdout) != 0) interrupted = true; /* nobody reads on; main() reports it */
}

/* Asking for any filter on a model that defaults to greedy decoding is asking for sampling. */
static sampling choose_sampling(const qrun_arguments *args, const generation_settings *defaults) {
    sampling chosen = defaults->sampling;
    if (!defaults->samples && args->top_k == UNSET && args->top_p == UNSET && args->min_p == UNSET)
        chosen.temperature = 0;
    if (args->temperature != UNSET) chosen.temperature = args->temperature;
    if (args->top_k != UNSET) chosen.top_k = (uint32_t)args->top_k;
    if (args->top_p != UNSET) chosen.top_p = args->top_p;
    if (args->min_p != UNSET) chosen.min_p = args->min_p;
    if (args->repeat_penalty != UNSET) chosen.repeat_penalty = args->repeat_penalty;
    return chosen;
}

static int64_t fresh_seed(void) {
    uint32_t seed;
    return getrandom(&seed, sizeof seed, 0) == sizeof seed ? seed : (uint32_t)getpid();
}

static bool speaker_start(speaker *self, qrun *run, qerror *err) {
    const qrun_arguments *args = run->args;
    if (!generation_settings_read(&self->settings, run->model.file, args->stops.count, err) ||
        !start_session(run, context_of(run), err))
        return false;
    for (size_t i = 0; i < args->stops.count; i++)
        self->settings.stops[self->settings.stop_count++] = args->stops.items[i];
    if (run->holds_chat_back) fputs("chat: off, as this is taken for a base model; --chat turns it on\n", stderr);
    /* Rows that the tokenizer has no token for only pad the vocabulary. */
    uint32_t choices = session_vocabulary(run->session);
    if (run->tokenizer) choices = MIN_OF(choices, MAX_OF(tokenizer_size(run->tokenizer), 1));
    if (run->tokenizer) tokenizer_list_gaps(run->tokenizer, choices, &self->gaps);
    sampling chosen = choose_sampling(args, &self->settings);
    self->seed = args->seed == UNSET ? fresh_seed() : args->seed;
    for (uint32_t i = 0; i < args->batch_size; i++) {
        self->samplers[i] = sampler_make(&chosen, choices, (uint64_t)self->seed + i);
        self->samplers[i].gaps = &self->gaps;
    }
    self->guesser = guesser_make(session_backend(run->session)->guess_cost);
    self->generator = (generator){
        .session = run->session,
        .sequences = (uint32_t)args->batch_size,
        .samplers = self->samplers,
        .guesser = args->no_speculation ? NULL : &self->guesser,
        .tokenizer = run->tokenizer,
        .settings = &self->settings,
        .max_new_tokens = args->max_new_tokens == UNSET ? SIZE_MAX : (size_t)args->max_new_tokens,
        .starts_a_text = run->chat.template != NULL,
        .show = args->json ? NULL : show_text,
        .interrupted = &interrupted,
    };
    return true;
}

static void speaker_free(speaker *self) {
    for (size_t i = 0; i < self->generator.sequences; i++)
        sampler_free(&self->samplers[i]);
    token_list_free(&self->gaps);
    generation_settings_free(&self->settings);
}

static void print_statistics(const speaker *self, const token_list *prompt, const generation *result) {
    size_t fed = prompt->count - result->reused_tokens, made = 0;
    bool filled_context = false;
    for (size_t i = 0; i < result->count; i++) {
        made += result->sequences[i].tokens.count;
        filled_context |= result->sequences[i].reason == STOP_CONTEXT;
    }
    fprintf(stderr, "prompt: %zu tokens", prompt->count);
    if (result->reused_tokens) fprintf(stderr, " (%zu cached)", result->reused_tokens);
    fprintf(stderr, ", %.0f tok/s; new: %zu tokens", (double)fed / result->prefill_seconds, made);
    if (result->right_guesses) fprintf(stderr, " (%zu guessed)", result->right_guesses);
    if (made > result->count) fprintf(stderr, ", %.1f tok/s", (double)(made - result->count) / result->decode_seconds);
    if (self->samplers->settings.temperature > 0) fprintf(stderr, "; seed %" PRId64, self->seed);
    if (filled_context)
        fprintf(stderr, "; stopped because the context of %" PRIu32 " is full",
                session_context(self->generator.session));
    fputc('\n', stderr);
}

static void append_json_members(buffer *out, const continuation *sequence) {
    buffer_append_text(out, "\"text\": ");
    json_append_string(out, sequence->reply.text.data, sequence->reply.text.size);
    buffer_append_text(out, ", \"tokens\": ");
    append_token_array(out, &sequence->tokens);
    buffer_printf(out, ", \"stop_reason\": \"%s\"", stop_reason_names[sequence->reason]);
}

static void print_json(const qrun *run, const speaker *self, const token_list *prompt, const generation *result) {
    buffer out = {0};
    append_json_members(&out, result->sequences);
    for (size_t i = 0; result->count > 1 && i < result->count; i++) {
        buffer_append_text(&out, i ? "}, {" : ", \"sequences\": [{");
        append_json_members(&out, &result->sequences[i]);
    }
    buffer_printf(&out, "%s, \"prompt_tokens\": ", result->count > 1 ? "}]" : "");
    append_token_array(&out, prompt);
    printf("{%s, \"device\": \"%s\", \"seed\": %" PRId64
           ", \"guesses\": %zu, \"right_guesses\": %zu, \"prefill_s\": %g, \"decode_s\": %g}\n",
           out.data, session_device(run->session), self->seed, result->guesses, result->right_guesses,
           result->prefill_seconds, result->decode_seconds);
    buffer_free(&out);
}

static void print_ids(const generation *result) {
    for (size_t i = 0; i < result->count; i++) {
        buffer ids = {0};
        append_token_array(&ids, &result->sequences[i].tokens);
        puts(ids.data);
        buffer_free(&ids);
    }
}

/* The first sequence has been shown. A pipe gets the new text and nothing after it. */
static void print_other_texts(const qrun *run, const generation *result) {
    for (size_t i = 1; i < result->count; i++) {
        fputs("\n---\n", stdout);
        show_text(result->sequences[i].reply.text.data, result->sequences[i].reply.text.size);
    }
    fputc('\n', run->args->interactive || isatty(STDOUT_FILENO) ? stdout : stderr);
}

static void print_ending(const qrun *run, const speaker *self, const token_list *prompt, const generation *result) {
    if (run->args->json)
        print_json(run, self, prompt, result);
    else if (run->tokenizer)
        print_other_texts(run, result);
    else
        print_ids(result);
    fflush(stdout);
    print_statistics(self, prompt, result);
}

bool run_generate(qrun *run, qerror *err) {
    token_list prompt = {0};
    speaker voice = {0};
    generation result = {0};
    bool decodes_ids = run->args->token_ids && qfile_has_section(run->model.file, SECTION_TOKENIZER);
    bool ok = read_prompt_tokens(run, &prompt, err) && (!decodes_ids || load_tokenizer(run, err)) &&
              check_prompt_fits(prompt.count, context_of(run), err) && speaker_start(&voice, run, err) &&
              generate(&voice.generator, &prompt, &result, err);
    if (ok) print_ending(run, &voice, &prompt, &result);
    generation_free(&result);
    speaker_free(&voice);
    token_list_free(&prompt);
    return ok;
}

/* A conversation is the chat's messages or, without a template, one growing text. */
typedef struct {
    qrun *run;
    speaker voice;
    buffer transcript;
    int opening_messages;
} conversation;

static void say(conversation *talk, const char *role, const char *text) {
    if (talk->run->chat.template)
        chat_add(&talk->run->chat, role, text);
    else
        buffer_append_text(&talk->transcript, text);
}

static void go_back(conversation *talk, int messages, size_t transcript_bytes) {
    chat_truncate(&talk->run->chat, messages);
    buffer_truncate(&talk->transcript, transcript_bytes);
}

static bool encode_turn(conversation *talk, const char *line, token_list *prompt, qerror *err) {
    qrun *run = talk->run;
    if (!text_check(line, strlen(line), "the message", err)) return false;
    say(talk, "user", line);
    return (run->chat.template ? encode_chat(run, prompt, err)
                               : tokenizer_encode(run->tokenizer, talk->transcript.data, talk->transcript.size,
                                                  ENCODE_TEXT, prompt, err)) &&
           check_prompt_fits(prompt->count, context_of(run), err);
}

/* At a terminal, a message that cannot be taken is dropped and the conversation goes on. */
static bool take_turn(conversation *talk, const char *line, qerror *err) {
    int messages = chat_length(&talk->run->chat);
    size_t transcript_bytes = talk->transcript.size;
    token_list prompt = {0};
    generation result = {0};
    bool ok = encode_turn(talk, line, &prompt, err);
    if (ok) {
        interrupted = false;
        sighandler_t usual = signal(SIGINT, isatty(STDIN_FILENO) ? note_interrupt : SIG_DFL);
        ok = generate(&talk->voice.generator, &prompt, &result, err);
        signal(SIGINT, usual);
        if (ok) print_ending(talk->run, &talk->voice, &prompt, &result);
        if (ok) say(talk, "assistant", result.sequences->reply.text.data);
    } else if (isatty(STDIN_FILENO)) {
        ok = true;
        error_print(stderr, "qrun", err);
        go_back(talk, messages, transcript_bytes);
    }
    generation_free(&result);
    token_list_free(&prompt);
    return ok;
}

/* NULL at the end of the input. A line from a pipe may hold NULs, so it is checked here. */
static char *read_line(bool *ok, qerror *err) {
    char *line = NULL;
    if (isatty(STDIN_FILENO)) {
        line = readline("> ");
        if (line && *line) add_history(line);
        if (!line) fputc('\n', stderr);
        return line;
    }
    size_t capacity;
    ssize_t length = getline(&line, &capacity, stdin);
    *ok = length < 0 ? feof(stdin) || fail(err, "stdin: %s", strerror(errno))
                     : text_check(line, (size_t)length, "the message", err);
    if (length < 0 || !*ok) {
        free(line);
        return NULL;
    }
    while (length && (line[length - 1] == '\n' || line[length - 1] == '\r'))
        line[--length] = '\0';
    return line;
}

static bool converse(conversation *talk, qerror *err) {
    bool ok = true, done = false;
    for (char *line; ok && !done && !ferror(stdout) && (line = read_line(&ok, err)); free(line)) {
        const char *text = line + text_bom_bytes(line, strlen(line));
        done = strcmp(text, "/exit") == 0;
        if (strcmp(text, "/reset") == 0)
            go_back(talk, talk->opening_messages, 0);
        else if (*text && !done)
            ok = take_turn(talk, text, err);
    }
    return ok;
}

bool run_interactive(qrun *run, qerror *err) {
    conversation talk = {.run = run};
    buffer opening = {0};
    bool has_opening = run->args->prompt || run->args->prompt_file;
    bool ok = prepare_for_prompts(run, err) && (!has_opening || read_prompt_text(run->args, &opening, err)) &&
              speaker_start(&talk.voice, run, err);
    talk.opening_messages = chat_length(&run->chat);
    if (ok && isatty(STDIN_FILENO)) {
        setlocale(LC_CTYPE, "C.UTF-8"); /* in any other encoding, libedit drops or misreads what is not ASCII */
        rl_outstream = stderr;
        rl_inhibit_completion = true;
        fputs("Ctrl-C stops an answer, /reset starts over, Ctrl-D or /exit leaves.\n", stderr);
    }
    ok = ok && (!has_opening || take_turn(&talk, opening.data, err)) && converse(&talk, err);
    buffer_free(&opening);
    buffer_free(&talk.transcript);
    speaker_free(&talk.voice);
    return ok;
}
