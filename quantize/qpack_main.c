/* qpack: quantizes a Hugging Face checkpoint into one .qm file. */
#include "common/clock.h"
#include "common/cores.h"
#include "common/options.h"
#include "format/report.h"
#include "quantize/pack.h"
#include "quantize/plan.h"
#include "quantize/scheme_aliases.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static void print_result(const packer *job, bool dry_run, bool as_json, double seconds) {
    file_report report = {checkpoint_architecture(&job->source),
                          job->stock.tensors,
                          job->stock.count,
                          job->file_bytes,
                          .has_errors = !dry_run,
                          .calibration = job->calibration,
                          .evaluation = job->evaluation};
    uint64_t source_bytes = checkpoint_bytes(&job->source);
    if (as_json) {
        cJSON *result = report_to_json(&report);
        cJSON_AddNumberToObject(result, "source_bytes", (double)source_bytes);
        cJSON_AddBoolToObject(result, "dry_run", dry_run);
        cJSON_AddItemToObject(result, "quantization_map", plan_to_map(&job->stock));
        json_print_and_delete(result);
        return;
    }
    if (dry_run) report_print_tensors(&report);
    report_print_summary(&report);
    printf("\n%s -> %s (%.1f%%)", text_of_bytes(source_bytes).text, text_of_bytes(job->file_bytes).text,
           100 * (double)job->file_bytes / (double)source_bytes);
    printf(dry_run ? "; nothing was written\n" : " in %.1f s\n", seconds);
}

static void print_note(const char *text) {
    fputs("qpack: ", stderr);
    text_print_line(stderr, text);
    fputc('\n', stderr);
}

static void note_alias(const char *name) {
    scheme ours;
    qerror err;
    if (!scheme_is_alias(name) || !scheme_parse(name, &ours, &err)) return;
    char *note = must_format("%s is %s here", name, scheme_name(ours).text);
    print_note(note);
    free(note);
}

static const char *const goal_options[] = {[GOAL_SIZE] = "--size", [GOAL_BITS] = "--bits", [GOAL_SQNR] = "--min-sqnr"};

static void note_calibration(const packer *job, const pack_options *how, bool tokens_were_given) {
    bool has_source = how->calibration_text || how->activations;
    bool uses_source = plan_is_calibrated(&job->stock) || how->save_activations || job->goal.kind != NO_GOAL;
    if (!uses_source && (has_source || tokens_were_given))
        print_note("no scheme here is calibrated, so --calib, --calib-tokens and --activations have no effect");
    if (json_member(job->calibration, "tokens") && !has_source)
        print_note("the model was calibrated on text that it sampled itself; --calib gives it yours");
}

static void note_choices(const packer *job, const pack_request *request, const pack_options *how, bool dry_run) {
    bool measures = job->stock.is_runnable && !how->activations;
    if (request->goal.kind != NO_GOAL && request->rules->has_default)
        print_note("the rules have a \"_default\", which leaves the search nothing to choose");
    else if (pack_chooses_widths(job) && !measures)
        print_note("the model is not run, so all layers count alike and get about the same bits");
    else if (request->goal.kind != NO_GOAL && dry_run)
        print_note("these widths are a guess from the headers; a real pack measures each tensor");
    if (request->rotates && !plan_is_rotated(&job->stock))
        print_note("--rotate has no effect: it goes with quantized schemes other than AWQ");
}

static void note_import(const packer *job, bool has_default) {
    size_t coded = 0, kept = 0;
    for (size_t i = 0; i < job->stock.count; i++) {
        coded += job->stock.items[i].source->coded != NULL;
        kept += job->stock.items[i].keeps_codes;
    }
    char *note =
        must_format("the checkpoint is already quantized (%s), and %zu of its %zu quantized weights keep their codes",
                    job->source.quantized_by, kept, coded);
    print_note(note);
    free(note);
    if (has_default && kept)
        print_note(
            "-q, \"_default\" and goals reach only the layers in floats; to requantize others, name them in --map, "
            "as in {\"*_proj\": \"int4wo\"}");
    if (job->source.omits_activations)
        print_note(
            "the checkpoint's quantization of activations or of the KV cache is not applied; those stay in float");
}

/* "4.5G", "700MB", "1e9" */
static double parse_size(const command_line *line, const char *text) {
    static const char *const units[] = {"", "B", "K", "KB", "M", "MB", "G", "GB", "T", "TB"};
    char *end;
    double number = strtod(text, &end);
    for (size_t i = 0; end != text && i < COUNT_OF(units); i++) {
        size_t thousands = i / 2;
        double bytes = floor(number * pow(1000, (double)thousands) + 1e-3); /* a decimal fraction is seldom exact */
        if (strcasecmp(end + (*end == ' '), units[i]) == 0 && bytes >= 1 && bytes <= 1e15) return bytes;
    }
    usage_error(line, "--size takes bytes, or K, M, G or T of them as powers of ten, such as 4.5G; not \"%s\"", text);
}

static pack_goal choose_goal(const command_line *line, const char *size, double bits, double sqnr, bool has_scheme) {
    const double values[] = {
        [GOAL_SIZE] = size ? parse_size(line, size) : UNSET, [GOAL_BITS] = bits, [GOAL_SQNR] = sqnr};
    pack_goal goal = {0};
    for (goal_kind kind = GOAL_SIZE; kind <= GOAL_SQNR; kind++) {
        if (values[kind] == UNSET) continue;
        if (has_scheme || goal.kind != NO_GOAL)
            usage_error(line,
                        "%s and %s each choose the schemes, so give one of them; --map can fix some layers beside it",
                        has_scheme ? "-q" : goal_options[goal.kind], goal_options[kind]);
        goal = (pack_goal){kind, values[kind]};
    }
    return goal;
}

static void check_arguments(const command_line *line, const pack_options *how, int64_t tokens, int64_t chunks) {
    if (how->activations && (how->calibration_text || how->save_activations || tokens != UNSET))
        usage_error(line, "--activations stands for calibration, so --calib, --calib-tokens and --save-activations do "
                          "not go with it");
    if (chunks != UNSET && !how->evaluation_text) usage_error(line, "--chunks goes with --eval");
    if (how->save_activations && line->operands[1] && strcmp(how->save_activations, line->operands[1]) == 0)
        usage_error(line, "--save-activations needs another file than OUT.qm");
}

int main(int argc, char **argv) {
    const char *scheme_text = NULL, *size = NULL;
    bool dry_run = false, json = false, rotates = false;
    double bits = UNSET, sqnr = UNSET;
    int64_t threads = UNSET, tokens = UNSET, chunks = UNSET;
    pack_options how = {.show_progress = true};
    option options[] = {
        {"map", 0, "FILE", "rules that give modules their schemes", .text = &how.map},
        {"quantization", 'q', "SCHEME", "the scheme of whatever the rules leave open", .text = &scheme_text},
        {"size", 0, "BYTES", "choose each tensor's width so that the file is no larger, as in 4.5G", .text = &size},
        {"bits", 0, "N", "the same for a mean number of bits per weight", .number = &bits, .min = 1, .max = 32},
        {"min-sqnr", 0, "DB", "give each layer the smallest scheme that holds this SQNR", .number = &sqnr, .max = 200},
        {"rotate", 0, NULL, "spread outliers by a Hadamard rotation; --size and --bits imply it", .flag = &rotates},
        {"calib", 0, "TEXT", "calibrate on this text or JSON Lines; default: the model's own text",
         .text = &how.calibration_text},
        {"calib-tokens", 0, "N", "the most tokens to calibrate on; default: 8192", .count = &tokens, .min = 1,
         .max = MAX_CALIBRATION_TOKENS},
        {"activations", 0, "FILE", "take calibration's results from this file", .text = &how.activations},
        {"save-activations", 0, "FILE", "write them to this file", .text = &how.save_activations},
        {"eval", 0, "TEXT", "measure perplexity and KL against the source, and store them",
         .text = &how.evaluation_text},
        {"chunks", 0, "N", "with --eval: only the first N chunks of 512 tokens", .count = &chunks, .min = 1,
         .max = INT32_MAX},
        {"dry-run", 0, NULL, "print the plan and the file's size from headers alone", .flag = &dry_run},
        {"threads", 't', "N", "default: every core that the process may use", .count = &threads, .min = 1,
         .max = MAX_THREADS},
        {"json", 0, NULL, "print the result as one JSON value", .flag = &json},
        {0},
    };
    command_line line = {
        .program = "qpack",
        .usage =
            "Usage: qpack IN OUT.qm [OPTIONS]\n"
            "Quantizes a model into one file. IN is a Hugging Face folder, one checkpoint file, or owner/model in\n"
            "the local Hugging Face cache. Without options, the scheme is " DEFAULT_SCHEME ".\n"
            "A checkpoint that is already quantized keeps its codes, except where a rule in --map names a layer.\n",
        .examples = "Schemes (G is 32, 64, 128 or 256; B is 1 to 8):\n"
                    "  none  bf16  f16  codebook[-B[-G]]  gptq-codebook-B-G  gptq-B[-G]  awq-uintB[-G][-hqq]\n"
                    "  int8wo[-G]  embed-int8wo  int4wo[-G][-hqq]  uintx-B[-G][-hqq]  intx-B[-G]  qint2  qint4\n"
                    "  nf4[-G][-single]  fp4[-G][-single]  fp6  float8wo\n"
                    "  With rounded inputs: int8dq  int8dq_prefill_wo_decode  llm-int8  float8dq-row  int4dq-8\n"
                    "  marlin_qqq[-G]  intxdq-B[-G][-asym]\n"
                    "  A quantized scheme other than AWQ may end in -rot. torchao's and quanto's names work too.\n\n"
                    "Examples:\n"
                    "  qpack HuggingFaceTB/SmolLM2-135M-Instruct smol.qm\n"
                    "  qpack model/ model.qm --size 4.5G --calib text.txt\n"
                    "  qpack model/ model.qm -q int8wo\n"
                    "  qpack model/ model.qm -q awq-uint4-128 --calib text.txt --eval other.txt\n"
                    "  qpack model/ model.qm --map rules.json --dry-run\n",
        .operand_names = {"IN", "OUT.qm"},
        .required_operands = 1,
        .options = options,
    };
    command_line_parse(&line, argc, argv);
    if (!line.operands[1] && !dry_run) usage_error(&line, "OUT.qm is missing");
    check_arguments(&line, &how, tokens, chunks);
    how.calibration_tokens = tokens == UNSET ? DEFAULT_CALIBRATION_TOKENS : (size_t)tokens;
    how.evaluation_chunks = chunks == UNSET ? SIZE_MAX : (size_t)chunks;
    set_thread_count(threads);
    qerror err;
    scheme fallback;
    if (!scheme_parse(scheme_text ? scheme_text : DEFAULT_SCHEME, &fallback, &err))
        usage_error(&line, "-q: %s", err.message);

    double start = clock_seconds();
    rule_set rules = {0};
    packer job = {0};
    const pack_request request = {&rules,
                                  scheme_text || !how.map ? &fallback : NULL,
                                  choose_goal(&line, size, bits, sqnr, scheme_text),
                                  rotates,
                                  how.activations,
                                  !scheme_text};
    bool ok = (!how.map || rules_read(&rules, how.map, &err)) && pack_plan(&job, line.operands[0], &request, &err) &&
              (dry_run ? pack_estimate(&job, &err) : pack_write(&job, line.operands[1], &how, &err));
    if (ok) {
        if (job.source.quantized_by)
            note_import(&job, scheme_text || rules.has_default || request.goal.kind != NO_GOAL);
        else if (!how.map && !scheme_text && request.goal.kind == NO_GOAL)
            print_note("the scheme is the default, " DEFAULT_SCHEME
                       "; --size or --bits takes longer, and keeps more quality");
        if (scheme_text && rules.has_default) print_note("-q has no effect, because the rules have a \"_default\"");
        if (scheme_text) note_alias(scheme_text);
        for (size_t i = 0; i < rules.alias_count; i++)
            note_alias(rules.aliases[i]);
        note_choices(&job, &request, &how, dry_run);
        note_calibration(&job, &how, tokens != UNSET);
        if (job.limitation.size) print_note(job.limitation.data);
        print_result(&job, dry_run, json, clock_seconds() - start);
    }
    pack_free(&job);
    rules_free(&rules);
    return exit_status(&line, ok, &err);
}
