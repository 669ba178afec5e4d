/* qpack: quantizes a Hugging Face checkpoint into one .qm file. */
#include "common/clock.h"
#include "common/cores.h"
#include "common/options.h"
#include "format/report.h"
#include "quantize/awq_plan.h"
#include "quantize/pack.h"
#include "quantize/plan.h"

#include <string.h>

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

static void note_calibration(const packer *job, const pack_options *how, bool tokens_were_given) {
    bool uses_awq = awq_is_used(&job->stock), has_source = how->calibration_text || how->activations;
    if (!uses_awq && !how->save_activations && (has_source || tokens_were_given))
        print_note("no scheme here is calibrated, so --calib, --calib-tokens and --activations have no effect");
    if (json_member(job->calibration, "tokens") && !has_source)
        print_note("AWQ was calibrated on text that the model sampled itself; --calib gives it yours");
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
    const char *map = NULL, *scheme_text = NULL;
    bool dry_run = false, json = false;
    int64_t threads = UNSET, tokens = UNSET, chunks = UNSET;
    pack_options how = {.show_progress = true};
    option options[] = {
        {"map", 0, "FILE", "rules that give modules their schemes", .text = &map},
        {"quantization", 'q', "SCHEME", "the scheme of whatever the rules leave open", .text = &scheme_text},
        {"calib", 0, "TEXT", "calibrate AWQ on this text or JSON Lines; default: the model's own text",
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
            "Quantizes a model into one file. IN is a Hugging Face folder, a .safetensors file, or owner/model in\n"
            "the local Hugging Face cache. With neither --map nor -q, the scheme is " DEFAULT_SCHEME ".\n",
        .examples = "Schemes (G is 32, 64, 128 or 256; B is 1 to 8):\n"
                    "  none  bf16  f16  int8wo[-G]  int4wo[-G][-hqq]  uintx-B-G[-hqq]  nf4[-G][-single]\n"
                    "  awq-uintB[-G][-hqq]\n\n"
                    "Examples:\n"
                    "  qpack HuggingFaceTB/SmolLM2-135M-Instruct smol.qm\n"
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
    bool ok = (!map || rules_read(&rules, map, &err)) &&
              pack_plan(&job, line.operands[0], &rules, scheme_text || !map ? &fallback : NULL, &err) &&
              (dry_run ? pack_estimate(&job, &err) : pack_write(&job, line.operands[1], &how, &err));
    if (ok) {
        if (!map && !scheme_text)
            print_note("the scheme is the default, " DEFAULT_SCHEME "; -q or --map chooses another");
        if (scheme_text && rules.has_default) print_note("-q has no effect, because the rules have a \"_default\"");
        note_calibration(&job, &how, tokens != UNSET);
        if (job.limitation.size) print_note(job.limitation.data);
        print_result(&job, dry_run, json, clock_seconds() - start);
    }
    pack_free(&job);
    rules_free(&rules);
    return exit_status(&line, ok, &err);
}
