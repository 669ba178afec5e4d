#include "runtime/generate.h"

#include "common/clock.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

const char *const stop_reason_names[STOP_REASONS] = {
    [STOP_EOS] = "eos",
    [STOP_STRING] = "stop",
    [STOP_LENGTH] = "length",
    [STOP_CONTEXT] = "context",
    [STOP_INTERRUPTED] = "interrupted",
};

static bool settings_from_json(generation_settings *settings, const cJSON *section, size_t extra_stops, qerror *err) {
    const cJSON *ids = json_member(section, "eos_tokens"), *stops = json_member(section, "stop_strings"), *item;
    cJSON_ArrayForEach(item, ids) {
        if (json_is_count(item, INT32_MAX)) token_list_append(&settings->eos_tokens, (int32_t)item->valuedouble);
    }
    settings->stops = arena_alloc(&settings->memory, (size_t)cJSON_GetArraySize(stops) + extra_stops, sizeof(char *));
    cJSON_ArrayForEach(item, stops) {
        if (cJSON_IsString(item) && *item->valuestring)
            settings->stops[settings->stop_count++] = arena_format(&settings->memory, "%s", item->valuestring);
    }
    return json_get_bool(section, "do_sample", &settings->samples, err) &&
           sampling_from_json(section, &settings->sampling, err);
}

bool generation_settings_read(generation_settings *settings, const qfile *file, size_t extra_stops, qerror *err) {
    *settings = (generation_settings){.sampling = PLAIN_SAMPLING};
    cJSON *section = qfile_read_json(file, SECTION_GENERATION, err);
    bool ok = section && (settings_from_json(settings, section, extra_stops, err) ||
                          fail_in(err, "%s: section \"" SECTION_GENERATION "\"", qfile_path(file)));
    cJSON_Delete(section);
    return ok;
}

void generation_settings_free(generation_settings *settings) {
    token_list_free(&settings->eos_tokens);
    arena_free(&settings->memory);
}

bool check_prompt_fits(size_t prompt_tokens, uint32_t context, qerror *err) {
    if (!prompt_tokens) return fail(err, "the prompt is empty");
    return prompt_tokens <= context ||
           fail(err, "the prompt has %zu tokens, and the context holds %" PRIu32 "; shorten it", prompt_tokens,
                context);
}

static bool is_eos(const generation_settings *settings, int32_t token) {
    for (size_t i = 0; i < settings->eos_tokens.count; i++)
        if (settings->eos_tokens.ids[i] == token) return true;
    return false;
}

/* Returns true at a stop string. A special token adds no text, but its spelling can be one. */
static bool add_text(const generator *how, int32_t token, generation *result) {
    size_t size;
    const char *piece = tokenizer_piece(how->tokenizer, token, &size);
    if (tokenizer_is_special(how->tokenizer, token)) {
        for (size_t i = 0; i < how->settings->stop_count; i++)
            if (strlen(how->settings->stops[i]) == size && memcmp(how->settings->stops[i], piece, size) == 0)
                return true;
        return false;
    }
    size_t skipped = how->starts_a_text && result->tokens.count == 1 && size && piece[0] == ' ' &&
                     tokenizer_strips_leading_space(how->tokenizer);
    return reply_append(&result->reply, piece + skipped, size - skipped);
}

static void show_settled(const generator *how, const reply *text, size_t *shown) {
    if (how->show && text->settled > *shown) how->show(text->text.data + *shown, text->settled - *shown);
    *shown = text->settled;
}

/* Takes a new token; returns why generation ends with it, or STOP_REASONS. */
static stop_reason accept_token(const generator *how, int32_t token, uint32_t position, generation *result) {
    token_list_append(&result->tokens, token);
    if (is_eos(how->settings, token)) return STOP_EOS;
    if (how->tokenizer && add_text(how, token, result)) return STOP_STRING;
    if (result->tokens.count == how->max_new_tokens) return STOP_LENGTH;
    if (position == session_context(how->session)) return STOP_CONTEXT;
    return how->interrupted && *how->interrupted ? STOP_INTERRUPTED : STOP_REASONS;
}

static bool decode(const generator *how, float *logits, generation *result, qerror *err) {
    size_t shown = 0;
    result->reason = how->max_new_tokens ? STOP_REASONS : STOP_LENGTH;
    while (result->reason == STOP_REASONS) {
        uint32_t position;
        const int32_t *history = session_tokens(how->session, &position);
        int32_t token = sampler_pick(how->sampler, logits, history, position);
        result->reason = accept_token(how, token, position, result);
        show_settled(how, &result->reply, &shown);
        if (result->reason == STOP_REASONS && !session_feed(how->session, &token, 1, 1, logits, err)) return false;
    }
    reply_end(&result->reply);
    show_settled(how, &result->reply, &shown);
    return true;
}

/* The last token is always fed again, for its logits. */
static uint32_t count_cached(const session *run, const token_list *prompt) {
    uint32_t cached, same = 0;
    const int32_t *tokens = session_tokens(run, &cached);
    while (same < cached && same + 1 < prompt->count && tokens[same] == prompt->ids[same])
        same++;
    return same;
}

bool generate(const generator *how, const token_list *prompt, generation *result, qerror *err) {
    *result = (generation){.reply = {.stops = how->settings->stops, .stop_count = how->settings->stop_count}};
    buffer_append_text(&result->reply.text, "");
    if (!check_prompt_fits(prompt->count, session_context(how->session), err)) return false;
    uint32_t reused = count_cached(how->session, prompt);
    result->reused_tokens = reused;
    session_rewind(how->session, reused);
    float *logits = must_alloc(session_vocabulary(how->session), sizeof *logits);
    double start = clock_seconds();
    bool ok = session_feed(how->session, prompt->ids + reused, prompt->count - reused, 1, logits, err);
    result->prefill_seconds = clock_seconds() - start;
    ok = ok && decode(how, logits, result, err);
    result->decode_seconds = clock_seconds() - start - result->prefill_seconds;
    free(logits);
    return ok;
}

void generation_free(generation *result) {
    token_list_free(&result->tokens);
    reply_free(&result->reply);
}
