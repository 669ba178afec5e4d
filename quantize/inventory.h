/* What a checkpoint's tensors are: their order in the file, their roles, their names in rules, and the canonical
 * decoder that they form. Built from headers alone. */
#pragma once

#include "format/decoder.h"
#include "quantize/checkpoint.h"
#include "quantize/scheme.h"

typedef enum {
    ROLE_PLAIN,      /* never quantized: norms, biases, integers */
    ROLE_LINEAR,     /* reached by a default */
    ROLE_VOCABULARY, /* a token embedding or an output head: under a default, it gets a safer scheme */
    ROLE_ON_REQUEST, /* quantized only if a rule names it: position embeddings, routers, convolutions */
} tensor_role;

/* The spellings of one module, the first as the checkpoint has it, each with and without ".weight". */
typedef struct {
    const char *spellings[16];
    size_t count;
} module_names;

typedef struct {
    const source_tensor *source;
    tensor_role role;
    module_names names, tied_names; /* the second is empty unless the tensor is both embedding and head */
    bool normalizes_rows;           /* the model divides each row by its length, so it is stored that way */
    scheme scheme;                  /* set by plan_schemes() */
    bool must_rotate;               /* likewise: a rule of its own asks for that */
    bool keeps_codes;               /* likewise: another library quantized it, and no rule gives it a scheme */
} inventory_item;

typedef struct {
    arena strings;
    size_t count;
    inventory_item *items;
    qtensor *tensors; /* one for each item; complete after plan_schemes() */

    bool ignores_codes; /* set before the plan, it has coded weights count as the floats that they stand for */
    bool is_runnable;
    decoder network;
    size_t *layer_starts;           /* each layer's first item, and then the one after the last layer */
    size_t network_count;           /* the items that `network` uses, which come first */
    const source_tensor *tied_copy; /* a second copy of the embedding, which is not stored */
    bool is_untied;                 /* against the config, since another library quantized one of the pair */
} inventory;

/* For a known family, every tensor is checked against the config. Free the inventory either way. */
bool inventory_take(inventory *stock, const checkpoint *source, qerror *err);
void inventory_free(inventory *stock);

/* For whatever fills the inventory. A spelling that the names have already is left out. */
qtensor *inventory_add(inventory *stock, const source_tensor *source, tensor_role role);
void inventory_add_spelling(inventory *stock, module_names *names, const char *name);

uint64_t inventory_source_bytes(const inventory *stock, size_t first, size_t end);

/* The place among the items of one of the network's tensors. */
static inline size_t inventory_index(const inventory *stock, const qtensor *tensor) {
    return (size_t)(tensor - stock->tensors);
}
