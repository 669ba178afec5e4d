#include "quantize/strided_view.h"

#include "common/memory.h"
#include "common/vectorize.h"

#include <pthread.h>
#include <stdckdint.h>
#include <stdlib.h>
#include <string.h>

enum {
    WINDOW_BYTES = 4 << 20,
    SLOTS = 8,
    MAX_READ_BYTES = 64 << 10,
    MAX_GAP_BYTES = 2 << 10, /* copying this much costs about as much as another system call */
};

/* A window is a stretch of a view's row-major bytes. */
typedef struct {
    const strided_view *view; /* NULL for none */
    uint64_t first_byte;
} window_id;

typedef struct {
    pthread_mutex_t lock;
    window_id holds;
    uint8_t *bytes;
} slot;

/* Each slot has its own lock, so that threads gather different windows side by side. */
struct view_cache {
    slot slots[SLOTS];
    pthread_mutex_t lock; /* of the rest */
    window_id assigned[SLOTS];
    size_t oldest;
};

view_cache *view_cache_create(void) {
    view_cache *cache = must_alloc(1, sizeof *cache);
    pthread_mutex_init(&cache->lock, NULL);
    for (size_t i = 0; i < SLOTS; i++)
        pthread_mutex_init(&cache->slots[i].lock, NULL);
    return cache;
}

void view_cache_free(view_cache *cache) {
    if (!cache) return;
    for (size_t i = 0; i < SLOTS; i++) {
        pthread_mutex_destroy(&cache->slots[i].lock);
        free(cache->slots[i].bytes);
    }
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

bool view_span(const strided_view *view, uint64_t *bytes) {
    uint64_t elements = view->shape.elements > 0, reach;
    for (uint32_t axis = 0; view->shape.elements && axis < view->shape.rank; axis++)
        if (ckd_mul(&reach, view->shape.sides[axis] - 1, view->strides[axis]) || ckd_add(&elements, elements, reach))
            return false;
    return !ckd_mul(bytes, elements, view->element_bytes);
}

bool view_is_row_major(const strided_view *view) {
    uint64_t expected = 1;
    for (uint32_t axis = view->shape.rank; view->shape.elements && axis--; expected *= view->shape.sides[axis])
        if (view->shape.sides[axis] > 1 && view->strides[axis] != expected) return false;
    return true;
}

typedef struct {
    uint64_t count, file_step, memory_step; /* steps are in bytes */
} box_axis;

/* A range of indices along each axis, on its way from the file to memory. */
typedef struct {
    box_axis axes[MAX_RANK];
    uint32_t rank;
    uint64_t offset;
    uint8_t *memory;
} box;

ALWAYS_INLINE void copy_line(box_axis line, const uint8_t *from, uint8_t *to, size_t size) {
    for (uint64_t i = 0; i < line.count; i++)
        memcpy(to + i * line.memory_step, from + i * line.file_step, size);
}

/* Copies the axes from `first` on. Those with a single index need no loop. */
static void copy_axes(const box *part, uint32_t first, const uint8_t *from, uint8_t *to, size_t size) {
    box_axis line = part->axes[first];
    uint32_t next = first + 1;
    while (next < part->rank && part->axes[next].count == 1)
        next++;
    if (next < part->rank)
        for (uint64_t i = 0; i < line.count; i++)
            copy_axes(part, next, from + i * line.file_step, to + i * line.memory_step, size);
    else if (size == 2)
        copy_line(line, from, to, 2);
    else if (size == 4)
        copy_line(line, from, to, 4);
    else
        copy_line(line, from, to, size);
}

/* Halves the box along the axis that spreads it most, until what is left is worth reading in one piece. */
static bool gather(const strided_view *view, box part, uint8_t scratch[MAX_READ_BYTES], qerror *err) {
    uint64_t span = view->element_bytes, widest_step = 0;
    uint32_t widest = 0;
    for (uint32_t axis = 0; axis < part.rank; axis++) {
        span += (part.axes[axis].count - 1) * part.axes[axis].file_step;
        if (part.axes[axis].count == 1 || part.axes[axis].file_step <= widest_step) continue;
        widest = axis;
        widest_step = part.axes[axis].file_step;
    }
    uint64_t count = part.axes[widest].count, half = count / 2, slice_span = span - (count - 1) * widest_step;
    if (span <= MAX_READ_BYTES && widest_step <= slice_span + MAX_GAP_BYTES) {
        if (!input_read(view->file, part.offset, scratch, span, err)) return false;
        copy_axes(&part, 0, scratch, part.memory, view->element_bytes);
        return true;
    }
    part.axes[widest].count = half;
    if (!gather(view, part, scratch, err)) return false;
    part.axes[widest].count = count - half;
    part.offset += half * widest_step;
    part.memory += half * part.axes[widest].memory_step;
    return gather(view, part, scratch, err);
}

/* Windows tile a view. Each is a box: one index of the outer axes, a range of the next, and all of the rest. */
typedef struct {
    window_id id;
    box part;
    uint64_t bytes;
} window;

static window window_around(const strided_view *view, uint64_t byte) {
    window found = {{view, 0}, {.rank = view->shape.rank, .offset = view->offset}, view->element_bytes};
    uint64_t step = view->element_bytes;
    for (uint32_t axis = view->shape.rank; axis--; step *= view->shape.sides[axis]) {
        uint64_t side = view->shape.sides[axis], most = MAX_OF(WINDOW_BYTES / step, 1);
        uint64_t first = byte / step % side / most * most, file_step = view->strides[axis] * view->element_bytes;
        found.part.axes[axis] = (box_axis){MIN_OF(most, side - first), file_step, step};
        found.part.offset += first * file_step;
        found.id.first_byte += first * step;
        found.bytes *= found.part.axes[axis].count;
    }
    return found;
}

static bool is_same_window(window_id a, window_id b) {
    return a.view == b.view && a.first_byte == b.first_byte;
}

static slot *assign_slot(view_cache *cache, window_id id) {
    pthread_mutex_lock(&cache->lock);
    size_t index = 0;
    while (index < SLOTS && !is_same_window(cache->assigned[index], id))
        index++;
    if (index == SLOTS) {
        index = cache->oldest++ % SLOTS;
        cache->assigned[index] = id;
    }
    pthread_mutex_unlock(&cache->lock);
    return &cache->slots[index];
}

static bool fill_slot(slot *place, window *wanted, qerror *err) {
    if (!place->bytes) place->bytes = must_resize(NULL, WINDOW_BYTES, 1);
    uint8_t scratch[MAX_READ_BYTES];
    wanted->part.memory = place->bytes;
    bool ok = gather(wanted->id.view, wanted->part, scratch, err);
    place->holds = ok ? wanted->id : (window_id){0};
    return ok;
}

bool view_read(const strided_view *view, uint64_t first_byte, void *out, size_t bytes, qerror *err) {
    bool ok = true;
    for (size_t done = 0, size; ok && done < bytes; done += size) {
        window wanted = window_around(view, first_byte + done);
        uint64_t skipped = first_byte + done - wanted.id.first_byte;
        size = MIN_OF(bytes - done, wanted.bytes - skipped);
        slot *place = assign_slot(view->cache, wanted.id);
        pthread_mutex_lock(&place->lock);
        ok = is_same_window(place->holds, wanted.id) || fill_slot(place, &wanted, err);
        if (ok) memcpy((char *)out + done, place->bytes + skipped, size);
        pthread_mutex_unlock(&place->lock);
    }
    return ok;
}
