#include "format/quality.h"

#include "common/memory.h"
#include "common/text.h"

#define FIELD(name, needs_reference) {#name, offsetof(quality, name), needs_reference}

static const struct {
    const char *key;
    size_t offset;
    bool needs_reference;
} fields[] = {
    FIELD(perplexity, false), FIELD(perplexity_error, false), FIELD(reference_perplexity, true),
    FIELD(mean_kl, true),     FIELD(mean_kl_error, true),     FIELD(top1_agreement, true),
    FIELD(tokens, false),     FIELD(chunks, false),           FIELD(chunk_tokens, false),
};

cJSON *quality_to_json(const quality *measured) {
    cJSON *object = must(cJSON_CreateObject());
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const double *value = (const void *)((const char *)measured + fields[i].offset);
        if (measured->has_reference || !fields[i].needs_reference)
            cJSON_AddNumberToObject(object, fields[i].key, *value);
    }
    return object;
}

quality quality_from_json(const cJSON *object) {
    quality measured = {.has_reference = json_member(object, "mean_kl") != NULL};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        double *value = (void *)((char *)&measured + fields[i].offset);
        *value = cJSON_GetNumberValue(json_member(object, fields[i].key));
    }
    return measured;
}

void quality_print(const quality *measured, const char *text_name, const char *reference_name) {
    text_print_line(stdout, text_name);
    printf(": %.0f tokens scored, in %.0f chunk%s of %.0f\n", measured->tokens, measured->chunks,
           measured->chunks == 1 ? "" : "s", measured->chunk_tokens);
    printf("  perplexity       %.4f ± %.4f", measured->perplexity, measured->perplexity_error);
    if (measured->has_reference) {
        printf("  (%+.2f%% on the %s's %.4f)\n", 100 * (measured->perplexity / measured->reference_perplexity - 1),
               reference_name, measured->reference_perplexity);
        printf("  mean KL          %.6f ± %.6f\n", measured->mean_kl, measured->mean_kl_error);
        printf("  top-1 agreement  %.2f%%", 100 * measured->top1_agreement);
    }
    putchar('\n');
}
