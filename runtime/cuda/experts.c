/* Mixtures of experts: blend() for rows that the host has routed, and mix(), which leaves the routing to the device. */
#include "runtime/cuda/state.h"

#include <stdlib.h>
#include <string.h>

/* mix() reads an expert once for each row that chose it. Past this many rows, sorting them on the host pays. */
enum { MAX_MIXED_ROWS = 32 };

static const char ROUTING[] = "routing";

static void blend_on_device(cuda_backend *cuda, row_blend how, const float *in, float *out) {
    how.shares = cuda->shares.data;
    cuda_check(cuda, launch_blend(&cuda->device.queue, &(blend_job){how, cuda->config.shape->width, in, out}), ROUTING);
}

void cuda_blend(backend *self, const row_blend *how, const float *in, float *out) {
    cuda_backend *cuda = cuda_of(self);
    size_t bytes = (size_t)how->count * how->terms * sizeof *how->shares;
    if (cuda_reserve(cuda, &cuda->shares, bytes, ROUTING) &&
        cuda_copy(cuda, cuda->shares.data, how->shares, bytes, cudaMemcpyHostToDevice))
        blend_on_device(cuda, *how, in, out);
}

static bool same_form(const matrix_layout *a, const matrix_layout *b) {
    for (size_t i = 0; i < MAX_CODEBOOK_ENTRIES; i++)
        if (a->codebook[i] != b->codebook[i]) return false;
    return a->rows == b->rows && a->columns == b->columns && encoding_equals(a->encoding, b->encoding);
}

/* Appends the stack's addresses, if one launch can serve both it and `first`. */
static bool list_stack(const cuda_backend *cuda, const linear_stack *stack, const linear_stack *first,
                       const uint8_t ***next) {
    if (stack->count != first->count) return false;
    for (uint32_t i = 0; i < stack->count; i++) {
        device_matrix own = weights_matrix(&cuda->weights, stack->parts[i].weight, stack->parts[i].slice);
        device_matrix model = weights_matrix(&cuda->weights, first->parts[i].weight, first->parts[i].slice);
        if (!same_form(&own.layout, &model.layout) || own.layout.encoding.reordered) return false;
        *(*next)++ = own.data;
    }
    return true;
}

static void fill_table(cuda_backend *cuda, expert_table *table) {
    const expert *experts = table->mixture->experts;
    uint32_t count = table->mixture->count;
    const uint8_t **addresses = must_alloc((size_t)count * 2 * MAX_LINEAR_PARTS, sizeof *addresses), **next = addresses;
    bool alike = true;
    for (uint32_t e = 0; alike && e < count; e++)
        alike = list_stack(cuda, &experts[e].in, &experts->in, &next);
    for (uint32_t e = 0; alike && e < count; e++)
        alike = list_stack(cuda, &experts[e].out, &experts->out, &next);
    size_t bytes = (size_t)(next - addresses) * sizeof *addresses;
    if (alike && cuda_reserve(cuda, &table->matrices, bytes, ROUTING))
        cuda_copy(cuda, table->matrices.data, addresses, bytes, cudaMemcpyHostToDevice);
    free(addresses);
}

/* NULL if the experts differ in form. */
static const uint8_t *const *matrices_of(cuda_backend *cuda, const expert_mixture *mixture) {
    for (size_t i = 0; i < cuda->table_count; i++)
        if (cuda->tables[i].mixture == mixture) return cuda->tables[i].matrices.data;
    cuda->tables = must_reserve(cuda->tables, &cuda->table_capacity, cuda->table_count + 1, sizeof *cuda->tables);
    expert_table *table = &cuda->tables[cuda->table_count++];
    *table = (expert_table){.mixture = mixture};
    fill_table(cuda, table);
    return table->matrices.data;
}

static void project_places(cuda_backend *cuda, const projection_call *call, expert_places places) {
    projection_job job = cuda_describe_projection(cuda, call);
    job.experts = places;
    condition_job condition;
    if (cuda_plan_condition(cuda, &job, &condition)) {
        condition.in.tokens /= places.places_per_input;
        cuda_check(cuda, launch_condition(&cuda->device.queue, &condition), "projecting");
    }
    if (cuda->failed) return;
    cuda_check(cuda, launch_fused_projection(&cuda->device.queue, &job), "projecting");
}

bool cuda_can_mix(backend *self, const expert_mixture *mixture, uint32_t rows) {
    return rows <= MAX_MIXED_ROWS && matrices_of(cuda_of(self), mixture);
}

void cuda_mix(backend *self, const mixture_call *call) {
    cuda_backend *cuda = cuda_of(self);
    const expert_mixture *mixture = call->mixture;
    const uint8_t *const *matrices = matrices_of(cuda, mixture);
    uint32_t places = call->rows * mixture->chosen;
    if (!cuda_reserve(cuda, &cuda->shares, places * sizeof(row_share), ROUTING) ||
        !cuda_reserve(cuda, &cuda->choices, places * sizeof(uint32_t), ROUTING))
        return;
    const routing_job choice = {call->router_logits,   call->rows,         mixture->count,   mixture->chosen,
                                mixture->renormalizes, cuda->choices.data, cuda->shares.data};
    cuda_check(cuda, launch_routing(&cuda->device.queue, &choice), ROUTING);
    project_places(cuda, &(projection_call){call->first_half, call->hidden, call->inner, places},
                   (expert_places){choice.choices, matrices, call->first_half.count, mixture->chosen});
    project_places(cuda, &(projection_call){call->second_half, call->inner, call->results, places},
                   (expert_places){choice.choices, matrices + (size_t)mixture->count * call->first_half.count,
                                   call->second_half.count, 1});
    blend_on_device(cuda, (row_blend){.count = call->rows, mixture->chosen, true}, call->results, call->hidden);
}
