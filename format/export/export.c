#include "format/export/export.h"

#include "common/output.h"
#include "common/output_folder.h"
#include "common/progress.h"
#include "format/decode.h"
#include "format/export/config_edit.h"
#include "format/sidecar.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE_FLOATS = 1 << 22, WIDEST_ELEMENT = 8 };

typedef struct {
    export_plan plan;
    output_folder folder;
    progress bar;
    output_file shard;
    uint64_t data_start; /* in the shard */
} exporter;

static uint64_t item_bytes(const export_item *item) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < item->part_count; i++)
        bytes += part_bytes(&item->parts[i]);
    return bytes;
}

/* Writes `count` of a part's elements, from `first` on. */
static bool write_elements(exporter *job, const export_part *part, uint64_t first, size_t count, const void *elements,
                           qerror *err) {
    size_t size = part->type->bytes;
    progress_advance(&job->bar, count * size);
    return output_write(&job->shard, job->data_start + part->offset + first * size, elements, count * size, err);
}

static bool write_floats(exporter *job, const export_part *part, uint64_t first, size_t count, const float *values,
                         qerror *err) {
    if (part->type->codes == CODES_F32) return write_elements(job, part, first, count, values, err);
    void *narrowed = must_resize(NULL, count, part->type->bytes);
    dtype_from_floats(part->type, values, count, narrowed);
    bool ok = write_elements(job, part, first, count, narrowed, err);
    free(narrowed);
    return ok;
}

/* Decodes `count` stored rows from `first` on, counted through all slices, and lays them out as the source does. */
static void decode_rows(const qfile *file, const qtensor *tensor, uint64_t first, size_t count, float *out) {
    const matrix_layout *layout = &tensor->layout;
    size_t columns = layout->columns;
#pragma omp parallel
    {
        float *values = must_alloc(columns, sizeof *values);
#pragma omp for schedule(static, PANEL_ROWS)
        for (size_t r = 0; r < count; r++) {
            uint32_t slice = (uint32_t)((first + r) / layout->rows), row = (uint32_t)((first + r) % layout->rows);
            size_t place = r + source_row_of(tensor, row) - row;
            matrix_decode_row(layout, qfile_data(file, slice_offset(tensor, slice)), row,
                              tensor->transposed ? values : out + place * columns);
            for (size_t c = 0; tensor->transposed && c < columns; c++)
                out[c * count + place] = values[c];
        }
        free(values);
    }
}

static bool write_matrices(exporter *job, const qtensor *tensor, const export_part *part, qerror *err) {
    const matrix_layout *layout = &tensor->layout;
    uint64_t rows = (uint64_t)tensor->slices * layout->rows;
    bool moves_rows = tensor->transposed || tensor->source_order.head_size;
    size_t step = moves_rows ? (size_t)slices_abreast(tensor) * layout->rows
                             : MIN_OF(DIV_UP(PIECE_FLOATS, layout->columns), rows);
    float *values = must_resize(NULL, step * layout->columns, sizeof *values);
    bool ok = true;
    for (uint64_t first = 0; ok && first < rows; first += step) {
        size_t count = MIN_OF(step, rows - first);
        decode_rows(job->plan.file, tensor, first, count, values);
        ok = write_floats(job, part, first * layout->columns, count * layout->columns, values, err);
    }
    free(values);
    return ok;
}

static bool write_plain(exporter *job, const qtensor *tensor, const export_part *part, qerror *err) {
    const uint8_t *data = qfile_data(job->plan.file, tensor->offset);
    if (part->type == tensor->type) return write_elements(job, part, 0, tensor->shape.elements, data, err);
    float *values = must_resize(NULL, MIN_OF(PIECE_FLOATS, tensor->shape.elements), sizeof *values);
    bool ok = true;
    for (uint64_t first = 0; ok && first < tensor->shape.elements; first += PIECE_FLOATS) {
        size_t count = MIN_OF(PIECE_FLOATS, tensor->shape.elements - first);
        dtype_to_floats(tensor->type, data + first * tensor->type->bytes, count, values);
        ok = write_floats(job, part, first, count, values, err);
    }
    free(values);
    return ok;
}

static bool write_layer(exporter *job, const export_item *item, qerror *err) {
    unpacked_layer unpacked = layer_unpack(item->layer);
    bool ok = true;
    for (const export_part *part = item->parts; ok && part < item->parts + item->part_count; part++) {
        void *filled = part->fill ? must_resize(NULL, part->shape.elements, part->type->bytes) : NULL;
        if (filled) part->fill(&unpacked, part, filled);
        ok = write_elements(job, part, 0, part->shape.elements, filled ? filled : part->bytes, err);
        free(filled);
    }
    unpacked_layer_free(&unpacked);
    return ok;
}

static bool write_item(exporter *job, const export_item *item, qerror *err) {
    const qtensor *tensor = item->tensor;
    if (!qfile_check(job->plan.file, tensor->offset, tensor->bytes, err)) return false;
    if (item->layer) return write_layer(job, item, err);
    return (tensor->is_matrix ? write_matrices : write_plain)(job, tensor, item->parts, err);
}

static cJSON *start_header(void) {
    cJSON *entries = must(cJSON_CreateObject());
    cJSON_AddStringToObject(cJSON_AddObjectToObject(entries, "__metadata__"), "format", "pt");
    return entries;
}

/* Places the part at *end, which moves past it. */
static void add_to_header(cJSON *entries, export_part *part, uint64_t *end) {
    part->offset = *end;
    *end += part_bytes(part);
    const double range[] = {(double)part->offset, (double)*end};
    cJSON *entry = cJSON_AddObjectToObject(entries, part->name);
    cJSON_AddStringToObject(entry, "dtype", part->type->name);
    cJSON_AddItemToObject(entry, "shape", shape_to_json(&part->shape));
    cJSON_AddItemToObject(entry, "data_offsets", cJSON_CreateDoubleArray(range, 2));
}

static void finish_header(cJSON *entries, buffer *header) {
    buffer_extend(header, sizeof(uint64_t));
    json_append_and_delete(header, entries);
    while (header->size % WIDEST_ELEMENT)
        buffer_append_text(header, " ");
    memcpy(header->data, &(uint64_t){header->size - sizeof(uint64_t)}, sizeof(uint64_t));
}

uint64_t export_safetensors_header(const qtensor *tensors, size_t count, buffer *header) {
    cJSON *entries = start_header();
    uint64_t end = 0;
    for (const qtensor *tensor = tensors; tensor < tensors + count; tensor++)
        add_to_header(entries, &(export_part){.name = tensor->name, .type = tensor->type, .shape = tensor->shape},
                      &end);
    finish_header(entries, header);
    return end;
}

/* Wider elements come first, so that each tensor is aligned. Returns the bytes of the data. */
static uint64_t lay_out_shard(const export_item *items, size_t count, buffer *header) {
    cJSON *entries = start_header();
    uint64_t end = 0;
    for (uint32_t size = WIDEST_ELEMENT; size; size /= 2)
        for (const export_item *item = items; item < items + count; item++)
            for (export_part *part = item->parts; part < item->parts + item->part_count; part++)
                if (part->type->bytes == size) add_to_header(entries, part, &end);
    finish_header(entries, header);
    return end;
}

static bool write_shard(exporter *job, const char *name, const export_item *items, size_t count, qerror *err) {
    buffer header = {0};
    uint64_t data_bytes = lay_out_shard(items, count, &header);
    job->data_start = header.size;
    bool ok = output_open(&job->shard, output_folder_add(&job->folder, name), header.size + data_bytes, err) &&
              output_write(&job->shard, 0, header.data, header.size, err);
    for (size_t i = 0; ok && i < count; i++)
        ok = write_item(job, &items[i], err);
    ok = ok && output_commit(&job->shard, err);
    output_discard(&job->shard);
    buffer_free(&header);
    return ok;
}

/* A layer's parts stay together, as some loaders need. */
static size_t shard_end(const export_plan *plan, size_t first, uint64_t shard_bytes) {
    size_t end = first + 1;
    for (uint64_t bytes = item_bytes(&plan->items[first]); end < plan->item_count; end++) {
        bytes += item_bytes(&plan->items[end]);
        if (bytes > shard_bytes) break;
    }
    return end;
}

/* Deletes `value`. */
static bool write_json(exporter *job, const char *name, cJSON *value, qerror *err) {
    buffer text = {0};
    json_append_and_delete(&text, value);
    bool ok = output_whole_file(output_folder_add(&job->folder, name), text.data, text.size, err);
    buffer_free(&text);
    return ok;
}

static bool write_weights(exporter *job, uint64_t shard_bytes, qerror *err) {
    export_plan *plan = &job->plan;
    size_t shards = 0, shard = 0;
    for (size_t first = 0; first < plan->item_count; first = shard_end(plan, first, shard_bytes))
        shards++;
    if (shards <= 1) return write_shard(job, "model.safetensors", plan->items, plan->item_count, err);

    cJSON *index = must(cJSON_CreateObject());
    cJSON_AddNumberToObject(cJSON_AddObjectToObject(index, "metadata"), "total_size", (double)job->bar.total);
    cJSON *weight_map = cJSON_AddObjectToObject(index, "weight_map");
    bool ok = true;
    for (size_t first = 0; ok && first < plan->item_count;) {
        const char *name = arena_format(&plan->memory, "model-%05zu-of-%05zu.safetensors", ++shard, shards);
        size_t end = shard_end(plan, first, shard_bytes);
        ok = write_shard(job, name, plan->items + first, end - first, err);
        for (; first < end; first++)
            for (size_t i = 0; i < plan->items[first].part_count; i++)
                cJSON_AddStringToObject(weight_map, plan->items[first].parts[i].name, name);
    }
    if (!ok) cJSON_Delete(index);
    return ok && write_json(job, "model.safetensors.index.json", index, err);
}

static bool write_sidecars(exporter *job, qerror *err) {
    const export_target *target = job->plan.target;
    bool ok = true;
    for (const sidecar *small = sidecars; ok && small->name; small++) {
        const char *section = arena_format(&job->plan.memory, SECTION_FILE_PREFIX "%s", small->name);
        if (!qfile_has_section(job->plan.file, section)) continue;
        buffer bytes = {0};
        ok = qfile_read_section(job->plan.file, section, &bytes, err);
        if (ok && strcmp(small->name, "config.json") == 0)
            config_edit(&bytes, target && target->is_in_config ? job->plan.description : NULL,
                        !target || target->is_float32);
        ok = ok && output_whole_file(output_folder_add(&job->folder, small->name), bytes.data, bytes.size, err);
        buffer_free(&bytes);
    }
    for (size_t i = 0; ok && target && i < MAX_TARGET_FILES && target->files[i]; i++)
        ok = write_json(job, target->files[i], must(cJSON_Duplicate(job->plan.description, true)), err);
    return ok;
}

/* No loader takes a folder for a model before it has its config.json. */
static bool write_folder(exporter *job, const char *path, uint64_t shard_bytes, qerror *err) {
    uint64_t total = 0;
    for (size_t i = 0; i < job->plan.item_count; i++)
        total += item_bytes(&job->plan.items[i]);
    job->bar = progress_start("exporting", total);
    bool ok = output_folder_open(&job->folder, path, err) && write_weights(job, shard_bytes, err) &&
              write_sidecars(job, err) && qfile_check_unchanged(job->plan.file, err) &&
              output_folder_commit(&job->folder, "config.json", err);
    progress_end(&job->bar);
    output_folder_close(&job->folder);
    return ok;
}

bool export_as(const qfile *file, const export_target *target, const char *folder, uint64_t shard_bytes, buffer *notes,
               qerror *err) {
    exporter job = {0};
    bool ok = export_plan_make(&job.plan, file, target, err) && write_folder(&job, folder, shard_bytes, err);
    if (ok && job.plan.notes.size) buffer_append(notes, job.plan.notes.data, job.plan.notes.size);
    export_plan_free(&job.plan);
    return ok;
}
