/* What qrun's commands share: the command line, and the model that it names. */
#pragma once

#include "common/options.h"
#include "runtime/chat.h"
#include "runtime/session.h"

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } device_choice;

/* Counts and numbers are UNSET unless given. */
typedef struct {
    const char *prompt, *prompt_file, *token_ids, *system, *logits_path, *perplexity, *reference;
    text_list stops, variables;
    bool raw, chat, interactive, tokenize, step, bench, profile, json, exact, no_speculation;
    int64_t max_new_tokens, top_k, seed, context, threads, prefill, decode, depth, samples, chunks;
    int64_t batch_size; /* 1 unless given */
    double temperature, top_p, min_p, repeat_penalty;
    int device, cache;
} qrun_arguments;

typedef struct {
    const qrun_arguments *args;
    model model;
    tokenizer *tokenizer; /* NULL until load_tokenizer() */
    chat chat;            /* its template is NULL unless prompts go through one */
    bool holds_chat_back; /* the file has a chat format that is used only on request, and there was none */
    session *session;     /* NULL until start_session() */
    char *announced;      /* the description of its device, as last printed */
    double started;
} qrun;

/* Also opens the chat, unless the prompt is to stay raw. */
bool load_tokenizer(qrun *run, qerror *err);

/* load_tokenizer(), and then what the command line says about the chat. */
bool prepare_for_prompts(qrun *run, qerror *err);

/* Reads the NAME=JSON of --var. The caller frees both. */
bool parse_variable(const char *assignment, char **name, cJSON **value, qerror *err);

/* The first of the options given that need the chat template, or NULL. */
const char *chat_option(const qrun_arguments *args);

/* Appends the conversation's tokens, up to where the assistant answers. */
bool encode_chat(qrun *run, token_list *tokens, qerror *err);

/* Chooses the devices, and says on stderr which they are. */
session *open_placed_session(const qrun *run, const model *source, uint32_t context, qerror *err);

/* The same for the run's own model and session. */
bool start_session(qrun *run, uint32_t context, qerror *err);
void end_session(qrun *run);
uint32_t context_of(const qrun *run);

/* The text of --prompt, -f or stdin. */
bool read_prompt_text(const qrun_arguments *args, buffer *text, qerror *err);

/* The tokens of the prompt, however it was given. */
bool read_prompt_tokens(qrun *run, token_list *tokens, qerror *err);

bool run_generate(qrun *run, qerror *err);
bool run_interactive(qrun *run, qerror *err);
bool run_tokenize(qrun *run, qerror *err);
bool run_logits(qrun *run, qerror *err);
bool run_perplexity(qrun *run, qerror *err);
bool run_bench(qrun *run, qerror *err);

/* Appends "[1, 2, 3]". */
void append_token_array(buffer *out, const token_list *tokens);
