#include "quantize/codebook.h"

enum {
    OCTAVE = 128,          /* entries from one scale to its double */
    WINDOW = 96,           /* of them are tried, with either sign */
    ROW = OCTAVE + WINDOW, /* enough for any group whose largest magnitude is from 1 to 2 */
    SIGN = 0x8000,
    SUMMED = 8, /* errors fit 16 bits */
    MAX_ERROR = UINT16_MAX / SUMMED,
    PLACE_BITS = 8,
    MIN_RASTER = 512,
    MAX_RASTER = 4096,
};

#define LEAST_WEIGHT 0x1p-100F /* a group with none larger gets a scale of 0, in place of a subnormal one */
#define UNITS_OF_TYPICAL_ERROR 24

/* How much of a group's largest magnitude the least scale still reaches. Few levels are better spent on the others. */
static float least_reach(uint32_t bits) {
    static const float reaches[] = {[2] = 0.5F, [3] = 0.68F, [4] = 0.78F};
    return bits < COUNT_OF(reaches) ? reaches[bits] : 0.82F;
}

double codebook_distortion(uint32_t bits, uint32_t group) {
    static const double measured[][3] = {[2] = {0.0855, 0.100, 0.109},
                                         [3] = {0.0190, 0.0243, 0.0285},
                                         [4] = {0.00442, 0.00577, 0.00692},
                                         [5] = {0.00113, 0.00149, 0.00180},
                                         [6] = {0.000351, 0.000464, 0.000572}};
    uint32_t listed = MIN_OF(bits, 6);
    return measured[listed][group / 64] / pow(4, bits - listed);
}

static float level_of(const matrix_layout *layout, uint32_t code) {
    encoding stored = layout->encoding;
    return stored.codes == CODES_CODEBOOK ? layout->codebook[code] : (float)code - (float)(1 << (stored.bits - 1));
}

static void list_levels(codebook *book, const matrix_layout *layout) {
    uint32_t last = (1U << layout->encoding.bits) - 1, code = 0;
    book->lowest = level_of(layout, 0);
    book->last_half_step = 2 * (level_of(layout, last) - book->lowest);
    for (size_t i = 0; i < MAX_HALF_STEPS; i++) {
        code += code < last && 2 * book->lowest + (float)i >= level_of(layout, code) + level_of(layout, code + 1);
        book->levels[i] = level_of(layout, code);
        book->codes[i] = (uint8_t)code;
    }
}

static uint32_t first_tried(const codebook *book, float largest) {
    return bf16_of_float(largest * book->least_scale) & -(uint32_t)SHIFTS;
}

/* The raster covers the weights from -2 to 2. */
static void tabulate_errors(codebook *book, uint32_t levels) {
    float typical_step = 3 / (float)levels, unit = 12 / (typical_step * typical_step) * UNITS_OF_TYPICAL_ERROR;
    book->raster = MIN_OF(MAX_OF(32 * levels, MIN_RASTER), MAX_RASTER);
    book->first_entry = first_tried(book, 1);
    book->errors = must_alloc((size_t)(book->raster + 1) * ROW, sizeof *book->errors);
    for (size_t point = 0; point < book->raster; point++) {
        float weight = ((float)point + 0.5F) / (float)book->raster * 4 - 2;
        for (uint32_t i = 0; i < ROW; i++) {
            grid fit = grid_of_entry((uint16_t)(book->first_entry + i));
            float level = book->levels[codebook_place(book, (weight - fit.offset) / fit.scale)];
            float error = level * fit.scale + fit.offset - weight;
            book->errors[point * ROW + i] = (uint16_t)MIN_OF(error * error * unit + 0.5F, MAX_ERROR);
        }
    }
}

const codebook *codebook_of(const matrix_layout *layout) {
    static codebook books[2][9];
    uint32_t bits = layout->encoding.bits;
    codebook *book = &books[layout->encoding.codes == CODES_CODEBOOK][bits];
#pragma omp critical(codebooks)
    if (!book->errors) {
        list_levels(book, layout);
        book->least_scale = least_reach(bits) / (book->last_half_step / 4);
        tabulate_errors(book, 1U << bits);
    }
    return book;
}

/* Each of the tried entries, as its summed error above its place here, so that the least names the best. */
typedef struct {
    uint32_t ranks[2][WINDOW];
    uint32_t first_entry; /* 0 for a group of zeros */
} judged_entries;

ALWAYS_INLINE void sum_errors(const uint16_t *errors, const uint32_t *starts, size_t count, uint32_t totals[WINDOW]) {
    for (size_t first = 0; first < count; first += SUMMED) {
        uint16_t sums[WINDOW] = {0};
        UNROLLED for (size_t i = first; i < first + SUMMED; i++) {
            const uint16_t *row = errors + starts[i];
#pragma omp simd
            for (size_t k = 0; k < WINDOW; k++)
                sums[k] += row[k];
        }
#pragma omp simd
        for (size_t k = 0; k < WINDOW; k++)
            totals[k] += sums[k];
    }
}

/* A power of two brings the group into the raster, and changes only the exponent of its entry. */
ALWAYS_INLINE void judge_entries(const codebook *book, const float *values, size_t count, judged_entries *out) {
    *out = (judged_entries){0};
    weight_group group = measure_group(values, count);
    float largest = MAX_OF(-group.low, group.high);
    if (!(largest >= LEAST_WEIGHT)) return;
    float per_power = 1 / float_of_bits(bits_of_float(largest) & 0x7f800000), points = (float)book->raster / 4;
    uint32_t starts[2][MAX_GROUP], last = book->raster - 1;
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        uint32_t point = MIN_OF((uint32_t)(int32_t)((values[i] * per_power + 2) * points), last);
        starts[0][i] = point * ROW;
        starts[1][i] = (last - point) * ROW;
    }
    for (size_t i = count; i % SUMMED; i++)
        starts[0][i] = starts[1][i] = book->raster * ROW;
    out->first_entry = first_tried(book, largest);
    for (uint32_t sign = 0; sign < 2; sign++) {
        uint32_t totals[WINDOW] = {0};
        sum_errors(book->errors + first_tried(book, largest * per_power) - book->first_entry, starts[sign], count,
                   totals);
#pragma omp simd
        for (uint32_t k = 0; k < WINDOW; k++)
            out->ranks[sign][k] = totals[k] << PLACE_BITS | (sign * WINDOW + k);
    }
}

ALWAYS_INLINE uint16_t best_entry(const judged_entries *judged, size_t first, size_t count) {
    const uint32_t *ranks = (const uint32_t *)judged->ranks + first;
    uint32_t least = UINT32_MAX;
    for (size_t k = 0; k < count; k++)
        least = MIN_OF(ranks[k], least);
    uint32_t place = least % (1 << PLACE_BITS);
    return (uint16_t)(judged->first_entry + place % WINDOW + place / WINDOW * SIGN);
}

VECTORIZED static void find_best(const codebook *book, const float *values, size_t count, uint16_t *entry) {
    judged_entries judged;
    judge_entries(book, values, count, &judged);
    *entry = best_entry(&judged, 0, 2 * WINDOW);
}

VECTORIZED static void find_shortlist(const codebook *book, const float *values, size_t count, trial_grids *trials) {
    enum { EACH = 2 * WINDOW / TRIALS };
    judged_entries judged;
    judge_entries(book, values, count, &judged);
    for (size_t i = 0; i < TRIALS; i++) {
        grid fit = grid_of_entry(best_entry(&judged, i * EACH, EACH));
        trials->scales[i] = fit.scale;
        trials->offsets[i] = fit.offset;
    }
}

uint16_t codebook_search(const codebook *book, const float *values, size_t count) {
    uint16_t entry;
    find_best(book, values, count, &entry);
    return entry;
}

void codebook_shortlist(const codebook *book, const float *values, size_t count, trial_grids *trials) {
    find_shortlist(book, values, count, trials);
}
