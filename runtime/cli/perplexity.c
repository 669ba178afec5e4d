/* --perplexity: the model, and its reference if there is one, side by side through a text. */
#include "runtime/perplexity.h"

#include "common/memory.h"
#include "common/progress.h"
#include "runtime/cli/qrun.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS_AT_ONCE = 256 };

typedef struct {
    session *session;
    float *logits;
} contender;

typedef struct {
    text_chunks text;
    model reference;
    contender sides[2]; /* the model, then the reference */
    size_t side_count;
    score_sheet sheet;
} comparison;

/* Equal ids must mean equal text. A reference that was packed without a tokenizer can only be trusted. */
static bool check_same_tokens(const model *own, const model *other, qerror *err) {
    const char *own_path = qfile_path(own->file), *other_path = qfile_path(other->file);
    if (own->network.shape.vocabulary != other->network.shape.vocabulary)
        return fail(err, "%s has a vocabulary of %" PRIu32 ", and %s one of %" PRIu32 "; a reference needs the same",
                    other_path, other->network.shape.vocabulary, own_path, own->network.shape.vocabulary);
    if (!qfile_has_section(other->file, SECTION_TOKENIZER)) return true;
    buffer first = {0}, second = {0};
    bool ok = qfile_read_section(own->file, SECTION_TOKENIZER, &first, err) &&
              qfile_read_section(other->file, SECTION_TOKENIZER, &second, err) &&
              ((first.size == second.size && memcmp(first.data, second.data, first.size) == 0) ||
               fail(err, "%s has another tokenizer than %s; a reference needs the same", other_path, own_path));
    buffer_free(&first);
    buffer_free(&second);
    return ok;
}

static bool read_text(qrun *run, comparison *job, qerror *err) {
    const qrun_arguments *args = run->args;
    uint32_t limit = run->model.network.shape.context;
    if (args->reference) limit = MIN_OF(limit, job->reference.network.shape.context);
    if (args->context > limit)
        return fail(err, "-c %" PRId64 " is more than the %" PRIu32 " tokens that the model was made for",
                    args->context, limit);
    uint32_t length = args->context == UNSET ? MIN_OF(DEFAULT_CHUNK_TOKENS, limit) : (uint32_t)args->context;
    return text_chunks_read(&job->text, run->tokenizer, args->perplexity, args->raw, length,
                            args->chunks == UNSET ? SIZE_MAX : (size_t)args->chunks, err) &&
           forward_check_tokens(&run->model.network.shape, job->text.tokens.ids, job->text.tokens.count, err);
}

static bool start_sides(qrun *run, comparison *job, qerror *err) {
    job->sheet = (score_sheet){host_math_choose(err), .vocabulary = run->model.network.shape.vocabulary};
    if (!job->sheet.math || !start_session(run, job->text.length, err)) return false;
    job->sides[job->side_count++].session = run->session;
    if (run->args->reference)
        job->sides[job->side_count++].session =
            open_placed_session(run, &job->reference, session_context(run->session), err);
    for (contender *side = job->sides; side < job->sides + job->side_count; side++) {
        if (!side->session) return false;
        side->logits = pages_alloc((size_t)ROWS_AT_ONCE * job->sheet.vocabulary * sizeof(float), "logits", err);
        if (!side->logits) return false;
    }
    return true;
}

static bool score_chunk(comparison *job, const int32_t *tokens, progress *bar, qerror *err) {
    uint32_t first = first_scored_position(&job->text), last = first + scored_positions(&job->text);
    for (uint32_t fed = 0; fed < last; fed = first) {
        uint32_t rows = MIN_OF(ROWS_AT_ONCE, last - first), count = first + rows - fed;
        for (contender *side = job->sides; side < job->sides + job->side_count; side++) {
            session_rewind(side->session, fed);
            session_expect(side->session, job->text.length);
            if (!session_feed(side->session, tokens + fed, count, rows, side->logits, err)) return false;
        }
        score_logits(&job->sheet, job->sides[0].logits, job->sides[1].logits, tokens + first + 1, rows);
        progress_advance(bar, count);
        first += rows;
    }
    return true;
}

static bool score_text(comparison *job, qerror *err) {
    progress bar = progress_start_tokens("scoring", job->text.count * (job->text.length - 1), 1);
    bool ok = true;
    for (size_t chunk = 0; ok && chunk < job->text.count; chunk++)
        ok = score_chunk(job, job->text.tokens.ids + chunk * job->text.length, &bar, err);
    progress_end(&bar);
    return ok;
}

static void print_result(const qrun *run, const comparison *job) {
    quality measured = score_result(&job->sheet, &job->text);
    if (!run->args->json) {
        quality_print(&measured, run->args->perplexity, "reference");
        return;
    }
    cJSON *result = quality_to_json(&measured);
    cJSON_AddStringToObject(result, "device", session_device(run->session));
    json_print_and_delete(result);
}

bool run_perplexity(qrun *run, qerror *err) {
    const char *reference = run->args->reference;
    comparison job = {0};
    bool ok = load_tokenizer(run, err) &&
              (!reference ||
               (model_open(&job.reference, reference, err) && check_same_tokens(&run->model, &job.reference, err))) &&
              read_text(run, &job, err) && start_sides(run, &job, err) && score_text(&job, err);
    if (ok) print_result(run, &job);
    pages_free(job.sides[0].logits);
    pages_free(job.sides[1].logits);
    session_close(job.sides[1].session);
    model_close(&job.reference);
    token_list_free(&job.text.tokens);
    return ok;
}
