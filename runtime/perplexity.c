#include "runtime/perplexity.h"

#include "common/file.h"
#include "common/memory.h"
#include "common/text_file.h"
#include "runtime/sampler.h"

#include <math.h>
#include <stdlib.h>

bool text_chunks_read(text_chunks *text, tokenizer *encoder, const char *path, bool raw, uint32_t length, size_t most,
                      qerror *err) {
    buffer bytes = {0};
    *text = (text_chunks){0};
    bool ok = (raw ? file_read_all : text_file_read)(path, MAX_TEXT_BYTES, &bytes, err) &&
              (tokenizer_encode(encoder, bytes.data, bytes.size, ENCODE_TEXT, &text->tokens, err) ||
               fail_in(err, "%s", path));
    buffer_free(&bytes);
    if (!ok) return false;
    text->length = (uint32_t)MIN_OF(length, text->tokens.count);
    if (text->length < MIN_CHUNK_TOKENS)
        return fail(err, "%s: the text gives %u tokens in a row, and perplexity needs at least %d", path, text->length,
                    MIN_CHUNK_TOKENS);
    text->count = MIN_OF(text->tokens.count / text->length, most);
    text->tokens.count = text->count * text->length;
    for (size_t chunk = 0; chunk < text->count && tokenizer_bos(encoder) >= 0; chunk++)
        text->tokens.ids[chunk * text->length] = tokenizer_bos(encoder);
    return true;
}

typedef struct {
    double surprise, reference_surprise, divergence;
    bool agrees;
} token_score;

static token_score score_token(const score_sheet *sheet, const float *logits, const float *reference,
                               int32_t expected) {
    int32_t best = best_token(logits, sheet->vocabulary);
    peaked_logits own = {logits, logits[best]};
    double own_shift = log(sheet->math->sum_softmax(own, own, sheet->vocabulary).weight);
    token_score score = {.surprise = own_shift + own.peak - logits[expected]};
    if (!reference) return score;

    int32_t reference_best = best_token(reference, sheet->vocabulary);
    peaked_logits truth = {reference, reference[reference_best]};
    softmax_sums sums = sheet->math->sum_softmax(truth, own, sheet->vocabulary);
    score.reference_surprise = log(sums.weight) + truth.peak - reference[expected];
    score.divergence = sums.gap / sums.weight + own_shift - log(sums.weight);
    score.agrees = best == reference_best;
    return score;
}

static void add_sample(moments *sums, double value) {
    sums->sum += value;
    sums->squares += value * value;
}

void score_logits(score_sheet *sheet, const float *logits, const float *reference, const int32_t *expected,
                  size_t rows) {
    token_score *scores = must_alloc(rows, sizeof *scores);
#pragma omp parallel for
    for (size_t row = 0; row < rows; row++) {
        size_t start = row * sheet->vocabulary;
        scores[row] = score_token(sheet, logits + start, reference ? reference + start : NULL, expected[row]);
    }
    for (size_t row = 0; row < rows; row++) { /* in order, so that the sums do not depend on the threads */
        add_sample(&sheet->surprise, scores[row].surprise);
        add_sample(&sheet->reference_surprise, scores[row].reference_surprise);
        add_sample(&sheet->divergence, scores[row].divergence);
        sheet->agreements += scores[row].agrees;
    }
    sheet->tokens += rows;
    sheet->has_reference = reference != NULL;
    free(scores);
}

static double standard_error(moments sums, double count) {
    double mean = sums.sum / count;
    return sqrt(fmax(sums.squares / count - mean * mean, 0) / fmax(count - 1, 1));
}

quality score_result(const score_sheet *sheet, const text_chunks *text) {
    double count = (double)sheet->tokens, perplexity = exp(sheet->surprise.sum / count);
    return (quality){
        .tokens = count,
        .chunks = (double)text->count,
        .chunk_tokens = text->length,
        .perplexity = perplexity,
        .perplexity_error = perplexity * standard_error(sheet->surprise, count),
        .has_reference = sheet->has_reference,
        .reference_perplexity = exp(sheet->reference_surprise.sum / count),
        .mean_kl = fmax(sheet->divergence.sum / count, 0), /* rounding can leave it just below */
        .mean_kl_error = standard_error(sheet->divergence, count),
        .top1_agreement = (double)sheet->agreements / count,
    };
}
