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
static bool add_text(const generator *how, int32_t token, continuation *result) {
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

/* Why a sequence ends with its new token, or STOP_REASONS. */
static stop_reason reason_to_stop(const generator *how, int32_t token, uint32_t position, continuation *result) {
    if (is_eos(how->settings, token)) return STOP_EOS;
    if (how->tokenizer && add_text(how, token, result)) return STOP_STRING;
    if (result->tokens.count == how->max_new_tokens) return STOP_LENGTH;
    if (position == session_context(how->session)) return STOP_CONTEXT;
    return how->interrupted && *how->interrupted ? STOP_INTERRUPTED : STOP_REASONS;
}

/* Returns whether the sequence goes on. */
static bool accept_token(const generator *how, generation *result, size_t sequence, int32_t token, uint32_t position) {
    continuation *own = &result->sequences[sequence];
    token_list_append(&own->tokens, token);
    own->reason = reason_to_stop(how, token, position, own);
    if (own->reason != STOP_REASONS) reply_end(&own->reply);
    if (how->show && !sequence && own->reply.settled > own->shown)
        how->show(own->reply.text.data + own->shown, own->reply.settled - own->shown);
    own->shown = own->reply.settled;
    return own->reason == STOP_REASONS;
}

static void note_first_token(generation *result) {
    if (result->prefill_seconds == 0) result->prefill_seconds = clock_seconds() - result->started;
}

/* Feeds the text's last token and some guesses. Times may steer the guesser only where no result can show it. */
static bool feed_with_guesses(const generator *how, const token_list *text, size_t wanted, int32_t *fed,
                              size_t *guesses, qerror *err) {
    size_t most = MIN_OF(wanted - 1, session_room_ahead(how->session) - 1);
    fed[0] = text->ids[text->count - 1];
    *guesses = how->guesser ? guesser_guess(how->guesser, text->ids, text->count, most, fed + 1) : 0;
    double start = clock_seconds();
    if (!session_feed_guesses(how->session, fed, *guesses + 1, err)) return false;
    if (how->guesser && session_backend(how->session)->ignores_batching)
        guesser_time(how->guesser, *guesses, clock_seconds() - start);
    return true;
}

/* Every token is sampled just as it would be without guesses. Where it equals the guess, the next logits are ready. */
static bool decode_alone(const generator *how, token_list *text, generation *result, qerror *err) {
    int32_t fed[MAX_GUESSES + 1];
    if (how->guesser) how->guesser->match = 0;
    for (size_t row = 0, guesses = 0;;) {
        uint32_t position = (uint32_t)text->count;
        int32_t token;
        if (!session_pick(how->session, &(pick_request){(uint32_t)row, how->samplers, text->ids, position}, 1, &token,
                          err))
            return false;
        note_first_token(result);
        bool goes_on = accept_token(how, result, 0, token, position);
        token_list_append(text, token);
        if (how->guesser) guesser_follow(how->guesser, text->ids, text->count);
        if (goes_on && row < guesses && token == fed[row + 1]) {
            row++;
            result->right_guesses++;
            continue;
        }
        session_rewind(how->session, position);
        if (!goes_on) return true;
        size_t wanted = how->max_new_tokens - result->sequences->tokens.count;
        if (!feed_with_guesses(how, text, wanted, fed, &guesses, err)) return false;
        result->guesses += guesses;
        row = 0;
    }
}

/* At first all sequences draw from the prompt's one row of logits. */
static bool decode_together(const generator *how, uint32_t prompt_tokens, generation *result, qerror *err) {
    uint32_t running = how->sequences, owners[MAX_SEQUENCES], position = 0;
    int32_t tokens[MAX_SEQUENCES];
    pick_request requests[MAX_SEQUENCES];
    session_branch(how->session, running);
    for (uint32_t i = 0; i < running; i++)
        owners[i] = i;
    do {
        for (uint32_t i = 0; i < running; i++) {
            const int32_t *history = session_tokens(how->session, i, &position);
            requests[i] =
                (pick_request){position == prompt_tokens ? 0 : i, &how->samplers[owners[i]], history, position};
        }
        if (!session_pick(how->session, requests, running, tokens, err)) return false;
        note_first_token(result);
        for (uint32_t i = running; i-- > 0;) {
            if (accept_token(how, result, owners[i], tokens[i], position)) continue;
            if (!--running) return true;
            session_drop(how->session, i);
            owners[i] = owners[running];
            tokens[i] = tokens[running];
        }
    } while (session_step(how->session, tokens, NULL, err));
    return false;
}

static bool decode(const generator *how, const token_list *prompt, generation *result, qerror *err) {
    if (!how->max_new_tokens) return true;
    if (how->sequences > 1) return decode_together(how, (uint32_t)prompt->count, result, err);
    token_list text = {0};
    token_list_extend(&text, prompt->ids, prompt->count);
    bool ok = decode_alone(how, &text, result, err);
    token_list_free(&text);
    return ok;
}

/* The last token is always fed again, for its logits. */
static uint32_t count_cached(const session *run, const token_list *prompt) {
    uint32_t cached, same = 0;
    const int32_t *tokens = session_tokens(run, 0, &cached);
    while (same < cached && same + 1 < prompt->count && tokens[same] == prompt->ids[same])
        same++;
    return same;
}

bool generate(const generator *how, const token_list *prompt, generation *result, qerror *err) {
    *result = (generation){must_alloc(how->sequences, sizeof(continuation)), .count = how->sequences};
    for (continuation *own = result->sequences; own < result->sequences + result->count; own++) {
        *own = (continuation){.reply = {.stops = how->settings->stops, .stop_count = how->settings->stop_count},
                              .reason = STOP_LENGTH};
        buffer_append_text(&own->reply.text, "");
    }
    if (!check_prompt_fits(prompt->count, session_context(how->session), err)) return false;
    uint32_t reused = count_cached(how->session, prompt);
    result->reused_tokens = reused;
    session_rewind(how->session, reused);
    result->started = clock_seconds();
    bool ok =
        session_feed(how->session, prompt->ids + reused, prompt->count - reused, how->max_new_tokens > 0, NULL, err) &&
        decode(how, prompt, result, err);
    note_first_token(result);
    result->decode_seconds = clock_seconds() - result->started - result->prefill_seconds;
    return ok;
}

void generation_free(generation *result) {
    for (size_t i = 0; i < result->count; i++) {
        token_list_free(&result->sequences[i].tokens);
        reply_free(&result->sequences[i].reply);
    }
    free(result->sequences);
}
