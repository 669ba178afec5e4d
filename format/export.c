#include "format/export.h"

#include "common/memory.h"
#include "common/output.h"
#include "common/progress.h"
#include "format/decode.h"
#include "format/sidecar.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PIECE_FLOATS = 1 << 22 };

typedef struct {
    const qfile *file;
    const char *folder;
    arena memory;
    const char **written; /* the paths to remove after a failure */
    size_t written_count;
    progress bar;
} exporter;

static uint64_t exported_bytes(const qtensor *tensor) {
    return tensor->shape.elements * (tensor->is_matrix || tensor->type->is_float ? sizeof(float) : tensor->type->bytes);
}

static const char *claim_path(exporter *job, const char *name) {
    return job->written[job->written_count++] = arena_format(&job->memory, "%s/%s", job->folder, name);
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

static bool write_matrices(exporter *job, const qtensor *tensor, const output_file *out, uint64_t offset, qerror *err) {
    const matrix_layout *layout = &tensor->layout;
    uint64_t rows = (uint64_t)tensor->slices * layout->rows;
    bool moves_rows = tensor->transposed || tensor->source_order.head_size;
    size_t step = moves_rows ? (size_t)slices_abreast(tensor) * layout->rows
                             : MIN_OF(DIV_UP(PIECE_FLOATS, layout->columns), rows);
    float *values = must_resize(NULL, step * layout->columns, sizeof *values);
    bool ok = true;
    for (uint64_t first = 0; ok && first < rows; first += step) {
        size_t count = MIN_OF(step, rows - first), bytes = count * layout->columns * sizeof *values;
        decode_rows(job->file, tensor, first, count, values);
        ok = output_write(out, offset, values, bytes, err);
        offset += bytes;
        progress_advance(&job->bar, bytes);
    }
    free(values);
    return ok;
}

static bool write_plain(exporter *job, const qtensor *tensor, const output_file *out, uint64_t offset, qerror *err) {
    const uint8_t *data = qfile_data(job->file, tensor->offset);
    progress_advance(&job->bar, exported_bytes(tensor));
    if (!tensor->type->is_float) return output_write(out, offset, data, exported_bytes(tensor), err);
    float *values = must_resize(NULL, MIN_OF(PIECE_FLOATS, tensor->shape.elements), sizeof *values);
    bool ok = true;
    for (uint64_t first = 0; ok && first < tensor->shape.elements; first += PIECE_FLOATS) {
        size_t count = MIN_OF(PIECE_FLOATS, tensor->shape.elements - first);
        dtype_to_floats(tensor->type, data + first * tensor->type->bytes, count, values);
        ok = output_write(out, offset + first * sizeof *values, values, count * sizeof *values, err);
    }
    free(values);
    return ok;
}

uint64_t export_safetensors_header(const qtensor *tensors, size_t count, buffer *header) {
    cJSON *entries = must(cJSON_CreateObject());
    cJSON_AddStringToObject(cJSON_AddObjectToObject(entries, "__metadata__"), "format", "pt");
    uint64_t end = 0;
    for (const qtensor *tensor = tensors; tensor < tensors + count; tensor++) {
        const double range[] = {(double)end, (double)(end + exported_bytes(tensor))};
        cJSON *entry = cJSON_AddObjectToObject(entries, tensor->name);
        cJSON_AddStringToObject(entry, "dtype",
                                tensor->is_matrix || tensor->type->is_float ? "F32" : tensor->type->name);
        cJSON_AddItemToObject(entry, "shape", shape_to_json(&tensor->shape));
        cJSON_AddItemToObject(entry, "data_offsets", cJSON_CreateDoubleArray(range, 2));
        end += exported_bytes(tensor);
    }
    buffer_extend(header, sizeof(uint64_t));
    json_append_and_delete(header, entries);
    while (header->size % sizeof(uint64_t))
        buffer_append_text(header, " ");
    memcpy(header->data, &(uint64_t){header->size - sizeof(uint64_t)}, sizeof(uint64_t));
    return end;
}

static bool write_shard(exporter *job, const char *name, const qtensor *tensors, size_t count, qerror *err) {
    buffer header = {0};
    uint64_t data_bytes = export_safetensors_header(tensors, count, &header), offset = header.size;
    output_file out = {0};
    bool ok = output_open(&out, claim_path(job, name), header.size + data_bytes, err) &&
              output_write(&out, 0, header.data, header.size, err);
    for (const qtensor *tensor = tensors; ok && tensor < tensors + count; offset += exported_bytes(tensor++))
        ok = qfile_check(job->file, tensor->offset, tensor->bytes, err) &&
             (tensor->is_matrix ? write_matrices : write_plain)(job, tensor, &out, offset, err);
    ok = ok && output_commit(&out, err);
    output_discard(&out);
    buffer_free(&header);
    return ok;
}

static size_t shard_end(const qtensor *tensors, size_t count, size_t first, uint64_t shard_bytes) {
    size_t end = first + 1;
    for (uint64_t bytes = exported_bytes(&tensors[first]); end < count; end++) {
        bytes += exported_bytes(&tensors[end]);
        if (bytes > shard_bytes) break;
    }
    return end;
}

static bool write_weights(exporter *job, const qtensor *tensors, size_t count, uint64_t shard_bytes, qerror *err) {
    size_t shards = 0, shard = 0;
    for (size_t first = 0; first < count; first = shard_end(tensors, count, first, shard_bytes))
        shards++;
    if (shards <= 1) return write_shard(job, "model.safetensors", tensors, count, err);

    cJSON *index = must(cJSON_CreateObject());
    cJSON_AddNumberToObject(cJSON_AddObjectToObject(index, "metadata"), "total_size", (double)job->bar.total);
    cJSON *weight_map = cJSON_AddObjectToObject(index, "weight_map");
    bool ok = true;
    for (size_t first = 0; ok && first < count;) {
        const char *name = arena_format(&job->memory, "model-%05zu-of-%05zu.safetensors", ++shard, shards);
        size_t end = shard_end(tensors, count, first, shard_bytes);
        ok = write_shard(job, name, tensors + first, end - first, err);
        for (; first < end; first++)
            cJSON_AddStringToObject(weight_map, tensors[first].name, name);
    }
    buffer text = {0};
    json_append_and_delete(&text, index);
    ok = ok && output_whole_file(claim_path(job, "model.safetensors.index.json"), text.data, text.size, err);
    buffer_free(&text);
    return ok;
}

/* transformers loads weights in the config's dtype. The text is edited in place, since printing it anew would turn
 * 1.0 into 1, which transformers' typed fields refuse. */
static void declare_float32(buffer *config) {
    buffer edited = {0};
    const char *rest = config->data;
    for (const char *key; (key = strstr(rest, "dtype\""));) {
        const char *value = key + strlen("dtype\"");
        bool is_dtype =
            key > config->data && (key[-1] == '"' || (key - config->data >= 6 && text_starts_with(key - 6, "torch_")));
        value += strspn(value, ": \t\r\n");
        buffer_append(&edited, rest, (size_t)(value - rest));
        rest = value;
        if (!is_dtype || !(text_starts_with(value, "\"float16\"") || text_starts_with(value, "\"bfloat16\""))) continue;
        buffer_append_text(&edited, "\"float32\"");
        rest = strchr(value + 1, '"') + 1;
    }
    buffer_append_text(&edited, rest);
    buffer_free(config);
    *config = edited;
}

static bool write_sidecars(exporter *job, qerror *err) {
    bool ok = true;
    for (const sidecar *small = sidecars; ok && small->name; small++) {
        const char *section = arena_format(&job->memory, SECTION_FILE_PREFIX "%s", small->name);
        if (!qfile_has_section(job->file, section)) continue;
        buffer bytes = {0};
        ok = qfile_read_section(job->file, section, &bytes, err);
        if (ok && strcmp(small->name, "config.json") == 0) declare_float32(&bytes);
        ok = ok && output_whole_file(claim_path(job, small->name), bytes.data, bytes.size, err);
        buffer_free(&bytes);
    }
    return ok;
}

static bool check_is_empty(const char *folder, qerror *err) {
    DIR *listing = opendir(folder);
    if (!listing) return fail(err, "cannot export to %s: %s", folder, strerror(errno));
    bool is_empty = true;
    for (const struct dirent *entry; is_empty && (entry = readdir(listing));)
        is_empty = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0 ||
                   text_ends_with(entry->d_name, ".partial");
    closedir(listing);
    return is_empty || fail(err, "cannot export to %s: it is not empty; name a new folder", folder);
}

bool export_floats(const qfile *file, const char *folder, uint64_t shard_bytes, qerror *err) {
    bool is_new = mkdir(folder, 0777) == 0;
    if (!is_new && errno != EEXIST) return fail(err, "cannot create %s: %s", folder, strerror(errno));
    if (!check_is_empty(folder, err)) return false;
    size_t count;
    const qtensor *tensors = qfile_tensors(file, &count);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += exported_bytes(&tensors[i]);
    exporter job = {file, folder, .bar = progress_start("exporting", total)};
    job.written = arena_alloc(&job.memory, count + QM_MAX_SECTIONS, sizeof *job.written);
    bool ok = write_weights(&job, tensors, count, shard_bytes, err) && write_sidecars(&job, err);
    progress_end(&job.bar);
    for (size_t i = 0; !ok && i < job.written_count; i++)
        unlink(job.written[i]);
    if (!ok && is_new) rmdir(folder);
    arena_free(&job.memory);
    return ok;
}
