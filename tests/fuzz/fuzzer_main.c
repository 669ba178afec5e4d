/* libFuzzer's entry points. FUZZ_TARGET names the target. Changed bytes seldom leave JSON whole, so most changes to an
 * input that is JSON are made to its tree. */
#include "common/memory.h"
#include "common/random.h"
#include "tests/fuzz/targets.h"

// NOLINTBEGIN(misc-use-internal-linkage): libFuzzer has no header
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
// NOLINTEND(misc-use-internal-linkage)

enum { TEXT_GROWTH = 32 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *name = getenv("FUZZ_TARGET");
    for (const fuzz_target *target = fuzz_targets; name && target->name; target++)
        if (strcmp(target->name, name) == 0) {
            target->run((span){(const char *)data, size});
            return 0;
        }
    fputs("FUZZ_TARGET must name one of the targets in tests/fuzz/targets.c\n", stderr);
    exit(EXIT_FAILURE);
}

/* A random walk down, so that a long vocabulary weighs no more than a setting beside it. */
static cJSON *pick_node(cJSON *root, random_state *random, cJSON **parent) {
    cJSON *node = root;
    do {
        *parent = node;
        node = cJSON_GetArrayItem(node, (int)random_below(random, (uint32_t)cJSON_GetArraySize(node)));
    } while (node->child && random_below(random, 6));
    return node;
}

static char *mutated_text(const char *text) {
    size_t size = strlen(text);
    char *copy = memcpy(must_alloc(size + TEXT_GROWTH + 1, 1), text, size);
    copy[LLVMFuzzerMutate((uint8_t *)copy, size, size + TEXT_GROWTH)] = '\0';
    return copy;
}

static double mutated_number(double number, random_state *random) {
    static const double edges[] = {0,      1,          2,      3,      4,      7,    8,      16,     31,     32,
                                   33,     64,         96,     256,    0.5,    -1,   0x1p16, 0x1p20, 0x1p24, 0x1p31 - 1,
                                   0x1p31, 0x1p32 - 1, 0x1p32, 0x1p40, 0x1p53, 1e30, 1e-30,  1e300};
    const double near[] = {number + 1, number - 1, number * 2, number / 2};
    return random_below(random, 2) ? near[random_below(random, COUNT_OF(near))]
                                   : edges[random_below(random, COUNT_OF(edges))];
}

static cJSON *mutated_value(const cJSON *old, random_state *random) {
    if (cJSON_IsBool(old)) return cJSON_CreateBool(cJSON_IsFalse(old));
    if (!cJSON_IsString(old)) return cJSON_CreateNumber(mutated_number(old->valuedouble, random));
    char *text = mutated_text(old->valuestring);
    cJSON *value = cJSON_CreateString(text);
    free(text);
    return value;
}

static void change_tree(cJSON *root, random_state *random) {
    static const char *const blanks[] = {"null", "true", "[]", "{}", "\"\"", "[1]", "[[]]", "[null]"};
    cJSON *parent, *elsewhere, *node = pick_node(root, random, &parent);
    const cJSON *other = pick_node(root, random, &elsewhere);
    enum { REMOVE, ADD, RENAME, COPY, BLANK, CHANGES = 10 } change = random_below(random, CHANGES);
    const char *old_key = (change == ADD ? other : node)->string;
    char *key = change == RENAME && old_key ? mutated_text(old_key) : must_format("%s", old_key ? old_key : "");
    cJSON *value = change == ADD || change == COPY ? cJSON_Duplicate(other, true)
                   : change == RENAME              ? cJSON_Duplicate(node, true)
                   : change == BLANK               ? cJSON_Parse(blanks[random_below(random, COUNT_OF(blanks))])
                                                   : mutated_value(node, random);
    free(value->string);
    value->string = key;
    if (change == ADD)
        cJSON_AddItemToArray(parent, value);
    else
        cJSON_ReplaceItemViaPointer(parent, node, value);
    if (change == REMOVE) cJSON_Delete(cJSON_DetachItemViaPointer(parent, value));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    random_state random = {seed};
    cJSON *root = random_below(&random, 8) ? parse_object((span){(const char *)data, size}) : NULL;
    if (!root || !root->child) {
        cJSON_Delete(root);
        return LLVMFuzzerMutate(data, size, max_size);
    }
    change_tree(root, &random);
    buffer text = {0};
    json_append_and_delete(&text, root);
    if (text.size <= max_size) memcpy(data, text.data, size = text.size);
    buffer_free(&text);
    return size;
}
