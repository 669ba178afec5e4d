#include "quantize/import/coded_matrix.h"

#include "common/vectorize.h"
#include "format/minifloat.h"

#include <pthread.h>
#include <stdlib.h>

/* Within these, no decoded weight overflows. */
#define LARGEST_SCALE 1e30F
#define LARGEST_LEVEL 1e3F

enum { FLOAT8_NAN = 0x7f }; /* with either sign */

/* It outlives a matrix, since fresh pages cost more than filling them does. */
typedef struct {
    void *bytes;
    size_t capacity;
} room;

enum { RAW, CODES, ZEROS, SCALES, OFFSETS, COLUMN_GROUPS, SCALE_CODES, SECOND_SCALES, ROOMS };

struct coded_cache {
    pthread_mutex_t lock;
    pthread_cond_t is_unused;
    size_t users;
    bool is_loaded;
    coded_matrix matrix;
    room rooms[ROOMS];
};

coded_cache *coded_cache_create(void) {
    coded_cache *cache = must_alloc(1, sizeof *cache);
    pthread_mutex_init(&cache->lock, NULL);
    pthread_cond_init(&cache->is_unused, NULL);
    return cache;
}

void coded_cache_free(coded_cache *cache) {
    if (!cache) return;
    for (size_t i = 0; i < ROOMS; i++)
        pages_free(cache->rooms[i].bytes);
    pthread_cond_destroy(&cache->is_unused);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

static void *reserve(room *place, size_t bytes, qerror *err) {
    if (bytes <= place->capacity) return place->bytes;
    pages_free(place->bytes);
    place->bytes = pages_alloc(bytes, "a quantized matrix", err);
    place->capacity = place->bytes ? bytes : 0;
    return place->bytes;
}

static uint8_t *read_whole(const source_tensor *tensor, room *place, qerror *err) {
    uint8_t *bytes = reserve(place, tensor->bytes + UNPACK_OVERRUN_BYTES, err);
    return bytes && source_read(tensor, 0, bytes, tensor->bytes, err) ? bytes : NULL;
}

static bool refuse_damaged(const source_tensor *tensor, const char *content, qerror *err) {
    return fail(err, "%s: the tensor %s holds %s; the checkpoint is damaged", tensor->file->path, tensor->name,
                content);
}

static float float_of_e8m0(uint8_t exponent) {
    return exponent == UINT8_MAX ? NAN : ldexpf(1, exponent - 127);
}

static bool read_floats(coded_cache *cache, const source_tensor *tensor, float limit, float *values, qerror *err) {
    const uint8_t *raw = read_whole(tensor, &cache->rooms[RAW], err);
    if (!raw) return false;
    if (tensor->type->is_float)
        dtype_to_floats(tensor->type, raw, tensor->shape.elements, values);
    else
        for (size_t i = 0; i < tensor->shape.elements; i++)
            values[i] = float_of_e8m0(raw[i]);
    float largest = largest_magnitude(values, tensor->shape.elements);
    return largest <= limit || refuse_damaged(tensor,
                                              isnan(largest)   ? "a NaN"
                                              : isinf(largest) ? "an infinity"
                                                               : "a number far too large",
                                              err);
}

static float *load_floats(coded_cache *cache, const source_tensor *tensor, size_t place, qerror *err) {
    float *values = reserve(&cache->rooms[place], tensor->shape.elements * sizeof *values, err);
    return values && read_floats(cache, tensor, LARGEST_SCALE, values, err) ? values : NULL;
}

VECTORIZED static uint8_t largest_code(const packed_codes *packed, const uint8_t *codes, uint8_t mask) {
    uint8_t largest = 0;
    for (size_t row = 0, columns = packed->columns; row < packed->rows; row++, codes += unpacked_stride(packed))
        for (size_t i = 0; i < columns; i++) {
            uint8_t code = codes[i] & mask;
            largest = MAX_OF(largest, code);
        }
    return largest;
}

static uint8_t *load_codes(coded_cache *cache, const packed_codes *packed, size_t place, qerror *err) {
    const uint8_t *raw = read_whole(packed->tensor, &cache->rooms[RAW], err);
    uint8_t *codes = raw ? reserve(&cache->rooms[place], packed->rows * unpacked_stride(packed), err) : NULL;
    if (!codes) return NULL;
    unpack_codes(packed, raw, codes);
    bool has_spare_bits = packed->packing == PACKED_SIGNED_BYTES && packed->bits < 8;
    if (!has_spare_bits || largest_code(packed, codes, UINT8_MAX) >> packed->bits == 0) return codes;
    refuse_damaged(packed->tensor, "a code with more bits than it should have", err);
    return NULL;
}

/* GPTQModel takes the ones off whole words, so a zero point of 0 borrows from its neighbour. Where fields straddle
 * words, it takes one off each. */
static void restore_zeros(const packed_codes *packed, uint8_t *zeros) {
    uint32_t bits = packed->bits, fields_together = 32 % bits ? 1 : 32 / bits;
    for (size_t row = 0; row < packed->rows; row++, zeros += unpacked_stride(packed))
        for (uint32_t i = 0, sum = 0; i < packed->columns; i++) {
            sum = zeros[i] + 1U + (i & (fields_together - 1) ? sum >> bits : 0);
            zeros[i] = (uint8_t)(sum & ((1U << bits) - 1));
        }
}

static bool load_zeros(coded_cache *cache, coded_matrix *matrix, qerror *err) {
    const coded_weight *weight = &matrix->weight;
    matrix->zeros = load_codes(cache, &weight->zeros, ZEROS, err);
    if (matrix->zeros && weight->zeros_are_less_one) restore_zeros(&weight->zeros, matrix->zeros);
    return matrix->zeros;
}

static bool load_nested_scales(coded_cache *cache, coded_matrix *matrix, qerror *err) {
    const second_level *nested = &matrix->weight.nested;
    size_t count = matrix->weight.scales->shape.elements;
    matrix->nested.mean = nested->mean;
    if (!read_floats(cache, nested->map, LARGEST_LEVEL, matrix->nested.map, err)) return false;
    matrix->second_scales = load_floats(cache, nested->scales, SECOND_SCALES, err);
    if (!matrix->second_scales) return false;
    matrix->scale_codes = read_whole(matrix->weight.scales, &cache->rooms[SCALE_CODES], err);
    matrix->scales = matrix->scale_codes ? reserve(&cache->rooms[SCALES], count * sizeof(float), err) : NULL;
    for (size_t i = 0; matrix->scales && i < count; i++)
        matrix->scales[i] =
            matrix->nested.map[matrix->scale_codes[i]] * matrix->second_scales[i / nested->run] + nested->mean;
    return matrix->scales;
}

static bool load_scales(coded_cache *cache, coded_matrix *matrix, qerror *err) {
    const coded_weight *weight = &matrix->weight;
    if (weight->nested.map) return load_nested_scales(cache, matrix, err);
    matrix->scales = load_floats(cache, weight->scales, SCALES, err);
    if (!matrix->scales || !weight->offsets) return matrix->scales;
    matrix->offsets = load_floats(cache, weight->offsets, OFFSETS, err);
    return matrix->offsets;
}

static bool load_levels(coded_cache *cache, coded_matrix *matrix, qerror *err) {
    const coded_weight *weight = &matrix->weight;
    if (weight->table) return read_floats(cache, weight->table, LARGEST_LEVEL, matrix->levels, err);
    uint32_t bits = weight->codes.bits;
    for (uint32_t code = 0; code < 1U << bits; code++)
        matrix->levels[code] =
            weight->kind == CODES_MINIFLOAT ? minifloat_level(bits, code) : (float)code - (float)(1U << (bits - 1));
    return weight->kind != CODES_MINIFLOAT || largest_code(&weight->codes, matrix->codes, FLOAT8_NAN) < FLOAT8_NAN ||
           refuse_damaged(weight->codes.tensor, "a NaN", err);
}

static bool load_column_groups(coded_cache *cache, coded_matrix *matrix, qerror *err) {
    matrix->column_groups = reserve(&cache->rooms[COLUMN_GROUPS], matrix->weight.group_index->bytes, err);
    return matrix->column_groups && coded_read_group_index(&matrix->weight, matrix->column_groups, err);
}

static bool load(coded_cache *cache, const coded_weight *weight, qerror *err) {
    coded_matrix *matrix = &cache->matrix;
    *matrix = (coded_matrix){*weight, .codes = load_codes(cache, &weight->codes, CODES, err)};
    return matrix->codes && load_levels(cache, matrix, err) && load_scales(cache, matrix, err) &&
           (!weight->zeros.tensor || load_zeros(cache, matrix, err)) &&
           (!weight->group_index || load_column_groups(cache, matrix, err));
}

static bool holds(const coded_cache *cache, const coded_weight *weight) {
    const packed_codes *held = &cache->matrix.weight.codes;
    return cache->is_loaded && held->tensor == weight->codes.tensor && held->rows == weight->codes.rows;
}

const coded_matrix *coded_matrix_acquire(const coded_weight *weight, qerror *err) {
    coded_cache *cache = weight->cache;
    pthread_mutex_lock(&cache->lock);
    while (cache->users && !holds(cache, weight))
        pthread_cond_wait(&cache->is_unused, &cache->lock);
    bool ok = cache->is_loaded = holds(cache, weight) || load(cache, weight, err);
    cache->users += ok;
    pthread_mutex_unlock(&cache->lock);
    return ok ? &cache->matrix : NULL;
}

void coded_matrix_release(const coded_matrix *matrix) {
    coded_cache *cache = matrix->weight.cache;
    pthread_mutex_lock(&cache->lock);
    if (!--cache->users) pthread_cond_broadcast(&cache->is_unused);
    pthread_mutex_unlock(&cache->lock);
}

static size_t grid_index(grid_steps steps, size_t band, size_t group) {
    return steps.first + band * steps.band_step + group * steps.group_step;
}

coded_group coded_group_at(const coded_matrix *matrix, uint32_t row, uint32_t group) {
    const coded_weight *weight = &matrix->weight;
    size_t band = row / weight->band,
           first_weight = (size_t)row * weight->codes.columns + (size_t)group * weight->group;
    int32_t middle = 1 << (weight->codes.bits - 1);
    coded_group found = {
        .scale =
            matrix->scales[weight->run ? first_weight / weight->run : grid_index(weight->scale_steps, band, group)]};
    if (weight->scale_divisor > 0) found.scale /= weight->scale_divisor;
    if (matrix->offsets) found.offset = matrix->offsets[grid_index(weight->offset_steps, band, group)];
    if (weight->offsets_are_shifts) found.offset = (float)middle * found.scale - found.offset;
    if (matrix->zeros) {
        size_t stride = unpacked_stride(&weight->zeros);
        found.zero =
            matrix->zeros[weight->zeros_are_transposed ? group * stride + band : band * stride + group] - middle;
    }
    return found;
}

static float value_of(const coded_matrix *matrix, uint8_t code, coded_group group) {
    return (matrix->levels[code] - (float)group.zero) * group.scale + group.offset;
}

/* `groups` is scratch. */
static void decode_row(const coded_matrix *matrix, uint32_t row, coded_group *groups, float *restrict values) {
    const uint8_t *codes = coded_row(matrix, row);
    size_t columns = matrix->weight.codes.columns, width = matrix->weight.group;
    for (uint32_t group = 0; group < coded_groups(&matrix->weight); group++)
        groups[group] = coded_group_at(matrix, row, group);
    if (matrix->column_groups)
        for (size_t i = 0; i < columns; i++)
            values[i] = value_of(matrix, codes[i], groups[matrix->column_groups[i]]);
    else
        for (size_t first = 0; first < columns; first += width, groups++)
            for (size_t i = first; i < MIN_OF(first + width, columns); i++)
                values[i] = value_of(matrix, codes[i], *groups);
}

bool coded_read(const coded_weight *weight, uint64_t first_byte, void *out, size_t bytes, qerror *err) {
    const coded_matrix *matrix = coded_matrix_acquire(weight, err);
    if (!matrix) return false;
    size_t row_bytes = weight->codes.columns * sizeof(float);
    float *values = must_resize(NULL, row_bytes, 1);
    coded_group *groups = must_alloc(coded_groups(weight), sizeof *groups);
    for (size_t done = 0, size; done < bytes; done += size) {
        size_t skipped = (first_byte + done) % row_bytes;
        size = MIN_OF(bytes - done, row_bytes - skipped);
        decode_row(matrix, (uint32_t)((first_byte + done) / row_bytes), groups, values);
        memcpy((char *)out + done, (const char *)values + skipped, size);
    }
    free(groups);
    free(values);
    coded_matrix_release(matrix);
    return true;
}
