/* Runs whole tiny models through the real packer and forward pass. Call these from a cmocka test. */
#pragma once

#include "runtime/session.h"
#include "tests/support/tiny_model.h"

/* The logits of the first `count` tokens of tiny_prompt(): `prefill` of them at once, then one at a time. Free them. */
float *tiny_logits(backend_opener *open, const char *path, cache_kind cache, uint32_t prefill, uint32_t count);

/* Of `other` from `truth`, over rows of TINY_VOCABULARY logits. */
double mean_kl(const float *truth, const float *other, size_t rows);

/* Packs with `rules_json`; the mean KL divergence from the scalar reference must stay under `max_kl`. */
void check_tiny_model(backend_opener *open, tiny_kind kind, const char *rules_json, uint32_t prefill, uint32_t count,
                      double max_kl);

/* Each tiny model under a spread of schemes, at the bounds that the product promises. */
void check_every_tiny_model(backend_opener *open, uint32_t prefill, uint32_t count);

/* Against the logits recorded from the model's own code; `name` is a tiny family, or among the tiny_names. Of the
 * first `count` tokens, `prefill` are fed at once. CUDA keeps 16 bits of a product's input, and the others all 24. */
void check_recorded_logits(backend_opener *open, const char *name, const char *path, uint32_t prefill, uint32_t count,
                           int input_bits);

/* Each tiny family under a mix of schemes, AWQ among them, against the scalar reference. */
void check_every_family_quantized(backend_opener *open, uint32_t prefill, uint32_t count);

/* Against a float simulation of it. */
void check_int8_cache(backend_opener *open);

/* Schemes that round inputs: only in prompts where they say so, and in experts too. */
void check_rounded_inputs(backend_opener *open);

/* Sequences that branch from a prompt and run side by side get the logits that each gets alone. */
void check_sequences_in_step(backend_opener *open, const char *path, uint32_t prompt_tokens);

/* A flipped bit in a layer, in the head or in a used row of the embedding is an error that names the tensor. */
void check_damage_is_an_error(backend_opener *open);

/* The first layers on this back end and the rest on the CPU: a prompt, steps, and several sequences. */
void check_offloaded_layers(backend_opener *open, uint32_t layers);
