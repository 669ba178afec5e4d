#include "quantize/covariance.h"

#include <string.h>

enum { MAX_WAITING = 1024, MIRRORED_ROWS = 64 };

/* For a narrow input, such as an expert's, more would take longer to fill than they save. */
static size_t waiting_room(size_t channels) {
    return MIN_OF(MAX_WAITING, MAX_OF(channels / 4, 256));
}

uint64_t covariance_memory_bytes(size_t channels) {
    return (channels + waiting_room(channels)) * padded_stride(channels) * sizeof(float);
}

bool covariance_open(covariance *self, size_t channels, qerror *err) {
    *self = (covariance){channels, padded_stride(channels),
                         .values = pages_alloc(covariance_memory_bytes(channels), "an input's covariance", err)};
    if (self->values) self->waiting = covariance_row(self, channels);
    return self->values != NULL;
}

void covariance_free(covariance *self) {
    pages_free(self->values);
    *self = (covariance){0};
}

static void add_waiting(covariance *self, const host_math *math) {
    add_product(math, (product){self->channels,
                                self->waiting_count,
                                self->channels,
                                {self->waiting, self->stride, true},
                                {self->waiting, self->stride, false},
                                self->values,
                                self->stride,
                                .lower_only = true});
    self->waiting_count = 0;
}

void covariance_add(covariance *self, const host_math *math, const float *rows, size_t count) {
    for (const float *row = rows; row < rows + count * self->channels; row += self->channels) {
        memcpy(self->waiting + self->waiting_count++ * self->stride, row, self->channels * sizeof *row);
        if (self->waiting_count == waiting_room(self->channels)) add_waiting(self, math);
    }
}

void covariance_finish(covariance *self, const host_math *math) {
    add_waiting(self, math);
#pragma omp parallel for schedule(dynamic)
    for (size_t first = 0; first < self->channels; first += MIRRORED_ROWS) {
        size_t end = MIN_OF(first + MIRRORED_ROWS, self->channels);
        transpose(covariance_row(self, first), self->stride, end - first, first, self->values + first, self->stride);
        for (size_t row = first; row < end; row++)
            for (size_t column = first; column < row; column++)
                covariance_row(self, column)[row] = covariance_row(self, row)[column];
    }
}
