#include "quantize/size_budget.h"

#include "quantize/plan.h"
#include "quantize/stream.h"

#include <inttypes.h>

/* What the sections can gain over their estimate: measured errors and mixed widths compress less well than a plan does,
 * and calibration and evaluation are added. */
enum { SPARE_BYTES = 1536, SPARE_TENSOR_BYTES = 24, SPARE_CHUNK_BYTES = 5 };

static size_t chunk_count(const inventory *stock) {
    size_t chunks = 0;
    for (size_t i = 0; i < stock->count; i++)
        chunks += stream_chunk_count(&stock->tensors[i]);
    return chunks;
}

bool size_budget_estimate(packer *job, uint64_t *file_bytes, qerror *err) {
    inventory *stock = &job->stock;
    qwriter tables = {0};
    place_tensors(stock->tensors, stock->count);
    bool ok = qwriter_add_json(&tables, SECTION_MAP, plan_to_map(stock), err) &&
              qwriter_estimate(&tables, stock->tensors, stock->count, chunk_count(stock), file_bytes, err);
    if (ok) *file_bytes += job->writer.sections.size + job->writer.directory.size;
    qwriter_free(&tables);
    return ok;
}

/* The most that the tensors can take: open ones have under 9 bits, where they now have over 2. */
static uint64_t widest_bytes(const inventory *stock) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < stock->count; i++)
        bytes += stock->tensors[i].bytes * (stock->items[i].scheme.is_open ? 4 : 1);
    return bytes;
}

/* A size as --size takes it, rounded up to four digits. */
static short_text size_at_least(uint64_t bytes) {
    static const char *const units[] = {"", "K", "M", "G", "T"};
    uint64_t step = 1;
    while (bytes / step >= 10000)
        step *= 10;
    uint64_t rounded = ROUND_UP(bytes, step);
    double number = (double)rounded;
    size_t unit = 0;
    for (; number >= 1000 && unit + 1 < COUNT_OF(units); unit++)
        number /= 1000;
    short_text text;
    snprintf(text.text, sizeof text.text, "%.4g%s", number, units[unit]);
    return text;
}

static bool budget_for_size(packer *job, uint64_t least_data, qerror *err) {
    const inventory *stock = &job->stock;
    uint64_t least, size = (uint64_t)job->goal.value;
    if (!size_budget_estimate(job, &least, err)) return false;
    uint64_t cut_chunks = widest_bytes(stock) / QM_MAX_CHUNK_BYTES;
    least += SPARE_BYTES + SPARE_TENSOR_BYTES * stock->count + SPARE_CHUNK_BYTES * chunk_count(stock) +
             cut_chunks * sizeof(qm_chunk);
    if (size < least)
        return fail(err,
                    "--size: %s does not fit in %" PRIu64 " bytes; the smallest possible is %" PRIu64
                    " bytes, or --size %s",
                    job->source.folder, size, least, size_at_least(least).text);
    job->data_budget = size - (least - least_data);
    return true;
}

static bool budget_for_bits(packer *job, uint64_t least_data, qerror *err) {
    double weights = 0;
    for (size_t i = 0; i < job->stock.count; i++)
        weights += (double)job->stock.tensors[i].shape.elements;
    job->data_budget = (uint64_t)(job->goal.value * weights / 8);
    return job->data_budget >= least_data ||
           fail(err, "--bits: %s does not fit in %g bits per weight; the smallest possible is %.2f", job->source.folder,
                job->goal.value, ceil(800 * (double)(least_data + 1) / weights) / 100);
}

bool size_budget_find(packer *job, qerror *err) {
    uint64_t least_data = place_tensors(job->stock.tensors, job->stock.count);
    if (!(job->goal.kind == GOAL_SIZE ? budget_for_size : budget_for_bits)(job, least_data, err)) return false;
    job->data_budget = MIN_OF(job->data_budget, widest_bytes(&job->stock)) / LINE_BYTES * LINE_BYTES;
    return true;
}
