#include "quantize/tape.h"

#include <stdlib.h>
#include <string.h>

typedef enum { PROJECTED, ATTENDED, NORMALIZED, BLENDED } step_kind;

typedef struct {
    step_kind kind;
    const float *in;
    float *out;
    uint32_t count;
    size_t out_width;
    bool replaces; /* what `out` held */
    void *kept;    /* a copy of the input, or of a blend's shares */
    union {
        projection what;
        attention_form form;
        norm_vectors norm;
        uint32_t terms;
    };
} step;

typedef struct {
    const float *start;
    size_t count;
    float *gradient; /* NULL until it is asked for */
} region;

typedef struct {
    backend base;
    backend *cpu;
    const decoder_shape *shape;
    uint32_t batch_count;
    bool is_recording;
    step *steps;
    size_t step_count, step_capacity;
    region *regions;
    size_t region_count, region_capacity;
} recorder;

static backend *cpu_of(backend *base) {
    return ((recorder *)base)->cpu;
}

static void record(backend *base, step done, const void *to_keep, size_t bytes) {
    recorder *self = (recorder *)base;
    if (!self->is_recording) return;
    qerror later; /* a failure stays with the back end */
    self->cpu->ops->finish(self->cpu, &later);
    done.kept = memcpy(must_resize(NULL, bytes, 1), to_keep, bytes);
    self->steps = must_reserve(self->steps, &self->step_capacity, self->step_count + 1, sizeof done);
    self->steps[self->step_count++] = done;
}

static void tape_project_group(backend *base, const projection_call *calls, size_t count) {
    for (const projection_call *call = calls; call < calls + count; call++)
        record(base,
               (step){PROJECTED, call->in, call->out, call->count, projection_width(&call->what),
                      call->what.output != OUTPUT_ADD, .what = call->what},
               call->in, sizeof(float) * call->count * call->what.parts[0].weight->layout.columns);
    cpu_of(base)->ops->project_group(cpu_of(base), calls, count);
}

static void tape_project(backend *base, const projection *what, const float *in, float *out, uint32_t count) {
    projection_call call = {*what, in, .count = count};
    call.out = out;
    tape_project_group(base, &call, 1);
}

static void tape_attend(backend *base, const attention_form *form, uint32_t first_cache, float *qkv, float *out) {
    const recorder *self = (recorder *)base;
    size_t width = (size_t)self->shape->heads * self->shape->head_size;
    record(base, (step){ATTENDED, qkv, out, self->batch_count, width, true, .form = *form}, qkv,
           sizeof *qkv * self->batch_count * decoder_qkv_width(self->shape));
    self->cpu->ops->attend(self->cpu, form, first_cache, qkv, out);
}

static void tape_normalize(backend *base, norm_vectors norm, const float *in, float *out, uint32_t count) {
    size_t width = ((recorder *)base)->shape->width;
    record(base, (step){NORMALIZED, in, out, count, width, in == out, .norm = norm}, in, sizeof *in * count * width);
    cpu_of(base)->ops->normalize(cpu_of(base), norm, in, out, count);
}

static void tape_blend(backend *base, const row_blend *how, const float *in, float *out) {
    record(base,
           (step){BLENDED, in, out, how->count, ((recorder *)base)->shape->width, !how->adds, .terms = how->terms},
           how->shares, sizeof *how->shares * how->count * how->terms);
    cpu_of(base)->ops->blend(cpu_of(base), how, in, out);
}

static float *tape_alloc(backend *base, size_t count, qerror *err) {
    recorder *self = (recorder *)base;
    float *memory = self->cpu->ops->alloc(self->cpu, count, err);
    self->regions = must_reserve(self->regions, &self->region_capacity, self->region_count + 1, sizeof(region));
    self->regions[self->region_count++] = (region){memory, count, NULL};
    return memory;
}

static void tape_begin(backend *base, const token_batch *batch) {
    recorder *self = (recorder *)base;
    assert(!self->is_recording || (batch->position == 0 && batch->sequences == 1));
    self->batch_count = batch->count;
    self->cpu->ops->begin(self->cpu, batch);
}

static void tape_copy(backend *base, float *to, const float *from, size_t count) {
    cpu_of(base)->ops->upload(cpu_of(base), to, from, count);
}

static void tape_embed(backend *base, const qtensor *tokens, const qtensor *positions, float *out) {
    cpu_of(base)->ops->embed(cpu_of(base), tokens, positions, out);
}

static void tape_copy_cache(backend *base, uint32_t to, uint32_t from, uint32_t positions) {
    cpu_of(base)->ops->copy_cache(cpu_of(base), to, from, positions);
}

static bool tape_finish(backend *base, qerror *err) {
    return cpu_of(base)->ops->finish(cpu_of(base), err);
}

static void tape_destroy(backend *base) {
    recorder *self = (recorder *)base;
    self->cpu->ops->destroy(self->cpu);
    for (size_t i = 0; i < self->step_count; i++)
        free(self->steps[i].kept);
    for (size_t i = 0; i < self->region_count; i++)
        free(self->regions[i].gradient);
    free(self->steps);
    free(self->regions);
    free(self);
}

static const backend_ops tape_ops = {
    .alloc = tape_alloc,
    .upload = tape_copy,
    .download = tape_copy,
    .begin = tape_begin,
    .embed = tape_embed,
    .project = tape_project,
    .project_group = tape_project_group,
    .attend = tape_attend,
    .normalize = tape_normalize,
    .blend = tape_blend,
    .copy_cache = tape_copy_cache,
    .finish = tape_finish,
    .destroy = tape_destroy,
};

backend *tape_open(const backend_config *config, qerror *err) {
    backend *cpu = cpu_backend_open(config, err);
    if (!cpu) return NULL;
    recorder *self = must_alloc(1, sizeof *self);
    *self = (recorder){*cpu, cpu, .shape = config->shape};
    self->base.ops = &tape_ops;
    return &self->base;
}

void tape_record(backend *tape) {
    ((recorder *)tape)->is_recording = true;
}

/* The activations are allocated last. */
float *tape_gradient(backend *tape, const float *activations) {
    recorder *self = (recorder *)tape;
    region *holder = self->regions + self->region_count - 1;
    while ((uintptr_t)activations - (uintptr_t)holder->start >= holder->count * sizeof *activations)
        holder--;
    if (!holder->gradient) holder->gradient = must_alloc(holder->count, sizeof *holder->gradient);
    return holder->gradient + (activations - holder->start);
}

static void blend_gradient(const step *done, const float *out_gradient, float *in_gradient) {
    const row_share *shares = done->kept;
    size_t width = done->out_width;
    for (size_t i = 0; i < (size_t)done->count * done->terms; i++)
        for (size_t column = 0; column < width; column++)
            in_gradient[shares[i].row * width + column] +=
                shares[i].weight * out_gradient[i / done->terms * width + column];
}

static bool undo(backend *tape, const gradient_job *job, const step *done, qerror *err) {
    size_t width = done->out_width, bytes = done->count * width * sizeof(float);
    float *held = tape_gradient(tape, done->out), *in_gradient = tape_gradient(tape, done->in);
    float *out_gradient = memcpy(must_resize(NULL, bytes, 1), held, bytes);
    const float *in = done->kept;
    if (done->replaces) memset(held, 0, bytes);
    bool ok = done->kind != PROJECTED ||
              projection_gradient(job, &done->what, in, done->count, out_gradient, in_gradient, err);
    if (done->kind == ATTENDED) attention_gradient(job, &done->form, in, done->count, out_gradient, in_gradient);
    if (done->kind == BLENDED) blend_gradient(done, out_gradient, in_gradient);
    for (size_t at = 0; done->kind == NORMALIZED && at < done->count * width; at += width)
        norm_gradient(&job->stock->network.shape, done->norm, in + at, width, out_gradient + at, in_gradient + at);
    free(out_gradient);
    return ok;
}

bool tape_rewind(backend *tape, const host_math *math, const inventory *stock, matrix_watcher watcher, qerror *err) {
    recorder *self = (recorder *)tape;
    const gradient_job job = {math, stock, self->cpu, watcher};
    self->is_recording = false;
    bool ok = tape_finish(tape, err);
    while (ok && self->step_count) {
        const step *done = &self->steps[--self->step_count];
        ok = undo(tape, &job, done, err);
        free(done->kept);
    }
    return ok;
}
