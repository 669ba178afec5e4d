/* qrun: runs a packed model. */
#include "common/clock.h"
#include "common/cores.h"
#include "runtime/cli/qrun.h"
#include "runtime/perplexity.h"
#include "runtime/sampler.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    GENERATE = 1,
    INTERACTIVE = 2,
    TOKENIZE = 4,
    LOGITS = 8,
    BENCH = 16,
    PERPLEXITY = 32,
    SAMPLES = GENERATE | INTERACTIVE,
    READS_TEXT = SAMPLES | TOKENIZE | LOGITS,
};

typedef struct {
    unsigned mode;
    const char *name;
    bool (*run)(qrun *run, qerror *err);
} command;

static command choose_command(const qrun_arguments *args) {
    if (args->bench) return (command){BENCH, "--bench", run_bench};
    if (args->perplexity) return (command){PERPLEXITY, "--perplexity", run_perplexity};
    if (args->logits_path) return (command){LOGITS, "--logits", run_logits};
    if (args->tokenize) return (command){TOKENIZE, "--tokenize", run_tokenize};
    if (args->interactive) return (command){INTERACTIVE, "--interactive", run_interactive};
    return (command){GENERATE, "generation", run_generate};
}

static void check_variable(const command_line *line, const char *assignment) {
    qerror err;
    char *name;
    cJSON *value;
    bool ok = parse_variable(assignment, &name, &value, &err);
    free(name);
    cJSON_Delete(value);
    if (!ok) usage_error(line, "%s", err.message);
}

static void check_arguments(const command_line *line, const qrun_arguments *args, command chosen) {
    command_line_check_mode(line, chosen.mode, chosen.name);
    int prompts = !!args->prompt + !!args->prompt_file + !!args->token_ids;
    if (prompts > 1) usage_error(line, "give only one of --prompt, --file and --tokens");
    if (!prompts && chosen.mode & READS_TEXT & ~(unsigned)INTERACTIVE && isatty(STDIN_FILENO))
        usage_error(line, "give a prompt with --prompt, with --file or through a pipe, or use --interactive");
    if (args->perplexity && args->context != UNSET && args->context < MIN_CHUNK_TOKENS)
        usage_error(line, "--perplexity needs -c of at least %d", MIN_CHUNK_TOKENS);
    if (chat_option(args) && (args->raw || args->token_ids))
        usage_error(line, "%s needs the chat template, which %s leaves out", chat_option(args),
                    args->raw ? "--raw" : "--tokens");
    for (size_t i = 0; i < args->variables.count; i++)
        check_variable(line, args->variables.items[i]);
    for (size_t i = 0; i < args->stops.count; i++) {
        const char *stop = args->stops.items[i];
        if (!*stop || text_valid_utf8(stop, strlen(stop)) < strlen(stop))
            usage_error(line, "--stop takes UTF-8 text that is not empty");
    }
}

int main(int argc, char **argv) {
    qrun_arguments args = {
        .max_new_tokens = UNSET,
        .top_k = UNSET,
        .seed = UNSET,
        .context = UNSET,
        .threads = UNSET,
        .prefill = UNSET,
        .decode = UNSET,
        .depth = UNSET,
        .samples = UNSET,
        .chunks = UNSET,
        .batch_size = 1,
        .temperature = UNSET,
        .top_p = UNSET,
        .min_p = UNSET,
        .repeat_penalty = UNSET,
    };
    // clang-format off
    option options[] = {
        {"prompt", 'p', "TEXT", "the prompt", .text = &args.prompt, .modes = READS_TEXT},
        {"file", 'f', "FILE", "read the prompt from a file", .text = &args.prompt_file, .modes = READS_TEXT},
        {"tokens", 0, "1,2,3", "give the prompt as token ids", .text = &args.token_ids, .modes = GENERATE | LOGITS},
        {"interactive", 'i', NULL, "hold a conversation", .flag = &args.interactive, .modes = INTERACTIVE},
        {"system", 0, "TEXT", "the system message", .text = &args.system, .modes = READS_TEXT},
        {"var", 0, "NAME=JSON", "set a variable of the chat template; may be repeated",
         .texts = &args.variables, .modes = READS_TEXT},
        {"chat", 0, NULL, "use the chat template even if the model is taken for a base model",
         .flag = &args.chat, .modes = READS_TEXT},
        {"raw", 0, NULL, "take the prompt as it is, without the chat template", .flag = &args.raw},
        {"max-new-tokens", 'n', "N", "default: until the model stops or the context is full",
         .count = &args.max_new_tokens, .max = INT32_MAX, .modes = SAMPLES},
        {"temperature", 0, "T", "0 is greedy; this and the next four default to the model's own",
         .number = &args.temperature, .max = MAX_TEMPERATURE},
        {"top-k", 0, "K", "keep the K likeliest tokens; 0 keeps all",
         .count = &args.top_k, .max = INT32_MAX, .modes = SAMPLES},
        {"top-p", 0, "P", "keep the likeliest tokens that add up to P",
         .number = &args.top_p, .max = 1, .modes = SAMPLES},
        {"min-p", 0, "P", "keep tokens at least P times as likely as the best",
         .number = &args.min_p, .max = 1, .modes = SAMPLES},
        {"repeat-penalty", 0, "R", "above 1, disfavour tokens that have appeared",
         .number = &args.repeat_penalty, .min = MIN_REPEAT_PENALTY, .max = MAX_REPEAT_PENALTY, .modes = SAMPLES},
        {"seed", 's', "N", "default: a new one, which is printed", .count = &args.seed, .max = JSON_MAX_INTEGER - 1},
        {"stop", 0, "TEXT", "end before this text; may be repeated", .texts = &args.stops, .modes = SAMPLES},
        {"ctx", 'c', "N", "the most tokens in all; default: the model's own limit, or 512 for --perplexity",
         .count = &args.context, .min = 1, .max = MAX_CONTEXT},
        {"kv-cache", 0, "f16|f32|int8", "how keys and values are kept; default: f16", .choice = &args.cache},
        {"batch-size", 0, "B", "make B continuations of the prompt at once, from the seed and those after it",
         .count = &args.batch_size, .min = 1, .max = MAX_SEQUENCES, .modes = GENERATE | BENCH},
        {"no-speculation", 0, NULL, "do not guess tokens ahead; the text is the same", .flag = &args.no_speculation},
        {"exact", 0, NULL, "round nothing to 8 bits on the CPU; long prompts are then slower", .flag = &args.exact},
        {"device", 0, "auto|cpu|cuda", "default: a GPU if there is one", .choice = &args.device},
        {"threads", 't', "N", "default: every core that the process may use", .count = &args.threads, .min = 1, .max = MAX_THREADS},
        {"json", 0, NULL, "print one JSON value",
         .flag = &args.json, .modes = GENERATE | TOKENIZE | BENCH | PERPLEXITY},
        {"tokenize", 0, NULL, "print the prompt's token ids", .flag = &args.tokenize, .modes = TOKENIZE},
        {"logits", 0, "OUT.npy", "write the logits at each position of the prompt",
         .text = &args.logits_path, .modes = LOGITS},
        {"step", 0, NULL, "with --logits: feed one token at a time", .flag = &args.step, .modes = LOGITS},
        {"perplexity", 0, "TEXT", "measure how well the model predicts a text file",
         .text = &args.perplexity, .modes = PERPLEXITY},
        {"reference", 0, "OTHER.qm", "with --perplexity: also the KL divergence from this model",
         .text = &args.reference, .modes = PERPLEXITY},
        {"chunks", 0, "N", "with --perplexity: only the first N chunks of -c tokens",
         .count = &args.chunks, .min = 1, .max = INT32_MAX, .modes = PERPLEXITY},
        {"bench", 0, NULL, "measure prefill and decoding", .flag = &args.bench},
        {"prefill", 0, "N", "with --bench: prompt tokens (512); with --logits: start at the logits after N tokens",
         .count = &args.prefill, .max = MAX_CONTEXT, .modes = BENCH | LOGITS},
        {"decode", 0, "N", "with --bench: new tokens; default: 128",
         .count = &args.decode, .max = MAX_CONTEXT, .modes = BENCH},
        {"depth", 0, "N", "with --bench: tokens in the cache before decoding; default: 0",
         .count = &args.depth, .max = MAX_CONTEXT, .modes = BENCH},
        {"num-samples", 0, "N", "with --bench: runs to take the median of; default: 5",
         .count = &args.samples, .min = 1, .max = 10000, .modes = BENCH},
        {"profile", 0, NULL, "with --bench: the time of each kind of operation", .flag = &args.profile, .modes = BENCH},
        {0},
    };
    // clang-format on
    command_line line = {
        .program = "qrun",
        .usage = "Usage: qrun MODEL.qm [OPTIONS]\n"
                 "Generates text from a packed model. The prompt comes from --prompt, --file, --tokens or a pipe.\n",
        .examples = "Examples:\n"
                    "  qrun model.qm --prompt \"What is the capital of France?\"\n"
                    "  qrun model.qm --interactive --temperature 0.7\n"
                    "  qrun model.qm -p \"Hello\" --system \"Be brief.\" --var enable_thinking=false\n"
                    "  qrun model.qm --raw -p \"Once upon a time\" -n 50\n"
                    "  qrun model.qm --tokens 1,2,3 --logits logits.npy\n"
                    "  qrun model.qm --perplexity text.txt --reference original.qm\n"
                    "  qrun model.qm --bench --profile\n",
        .operand_names = {"MODEL.qm"},
        .required_operands = 1,
        .options = options,
    };
    command_line_parse(&line, argc, argv);
    command chosen = choose_command(&args);
    check_arguments(&line, &args, chosen);
    set_thread_count(args.threads);

    qerror err;
    qrun run = {.args = &args, .started = clock_seconds()};
    bool ok = model_open(&run.model, line.operands[0], &err) && chosen.run(&run, &err);
    end_session(&run);
    chat_close(&run.chat);
    tokenizer_close(run.tokenizer);
    model_close(&run.model);
    return exit_status(&line, ok, &err);
}
