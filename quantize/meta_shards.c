#include "quantize/meta_shards.h"

#include <stdlib.h>
#include <string.h>

#define SAME_DOWNLOAD "; all shards must come from one download"

typedef enum { ALONG_ROWS, ALONG_COLUMNS, COPIED, UNKNOWN_SPLIT } split;

static split split_of(const source_tensor *piece, uint64_t width) {
    static const struct {
        const char *ending;
        split how;
    } splits[] = {
        {".wq.weight", ALONG_ROWS},    {".wk.weight", ALONG_ROWS},    {".wv.weight", ALONG_ROWS},
        {".wo.weight", ALONG_COLUMNS}, {".w1.weight", ALONG_ROWS},    {".w3.weight", ALONG_ROWS},
        {".w2.weight", ALONG_COLUMNS}, {"output.weight", ALONG_ROWS},
    };
    if (text_ends_with(piece->name, "norm.weight") || text_ends_with(piece->name, "rope.freqs")) return COPIED;
    if (piece->shape.rank != 2) return UNKNOWN_SPLIT;
    /* Llama 3 shares out the vocabulary, and earlier releases the width. */
    if (strcmp(piece->name, "tok_embeddings.weight") == 0)
        return piece->shape.sides[1] == width ? ALONG_ROWS : ALONG_COLUMNS;
    for (size_t i = 0; i < COUNT_OF(splits); i++)
        if (text_ends_with(piece->name, splits[i].ending)) return splits[i].how;
    return UNKNOWN_SPLIT;
}

static bool join(const source_tensor *pieces, size_t count, uint64_t width, source_tensor *whole, qerror *err) {
    for (size_t i = 1; i < count; i++)
        if (!shape_equals(&pieces[i].shape, &pieces[0].shape) || pieces[i].type != pieces[0].type)
            return fail(err, "%s: the tensor %s has another shape or type than in the first shard" SAME_DOWNLOAD,
                        pieces[i].file->path, pieces[i].name);
    *whole = pieces[0];
    split how = split_of(whole, width);
    if (how == COPIED) return true;
    if (how == UNKNOWN_SPLIT)
        return fail(err,
                    "%s: the tensor %s is none of Llama's, so how its pieces join is unknown; pack the Hugging "
                    "Face release of the model",
                    whole->file->path, whole->name);
    whole->pieces = pieces;
    whole->piece_count = (uint32_t)count;
    whole->joined_axis = how == ALONG_COLUMNS;
    whole->shape.sides[whole->joined_axis] *= count;
    whole->shape.elements *= count;
    whole->bytes *= count;
    return true;
}

static int compare_names_then_shards(const void *a, const void *b) {
    const source_tensor *first = a, *second = b;
    int order = strcmp(first->name, second->name);
    return order ? order : (first->file > second->file) - (first->file < second->file);
}

/* Whether `pieces`, of which `available` are left, start with one name from each of `count` shards. */
static bool is_in_every_shard(const source_tensor *pieces, size_t available, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (i == available || strcmp(pieces[i].name, pieces[0].name) != 0 || pieces[i].file == pieces[i - 1].file)
            return false;
    return true;
}

bool meta_shards_join(source_list *tensors, size_t shard_count, arena *memory, qerror *err) {
    size_t count = tensors->count;
    source_tensor *pieces = memcpy(arena_alloc(memory, count, sizeof *pieces), tensors->items, count * sizeof *pieces);
    qsort(pieces, count, sizeof *pieces, compare_names_then_shards);
    uint64_t width = 0;
    for (size_t i = 0; i < count; i++)
        if (strcmp(pieces[i].name, "norm.weight") == 0) width = pieces[i].shape.elements;
    tensors->count = 0;
    for (size_t first = 0; first < count; first += shard_count) {
        if (!is_in_every_shard(&pieces[first], count - first, shard_count))
            return fail(err, "%s: its tensor %s is missing from another shard" SAME_DOWNLOAD, pieces[first].file->path,
                        pieces[first].name);
        if (!join(&pieces[first], shard_count, width, &tensors->items[tensors->count++], err)) return false;
    }
    return true;
}
