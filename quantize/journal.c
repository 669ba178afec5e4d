#include "quantize/journal.h"

#include "common/memory.h"
#include "format/container.h"

typedef struct {
    uint64_t fingerprint, serial, parts;
    uint64_t checksums[MAX_JOURNAL_PARTS];
    uint64_t checksum; /* of the bytes above */
} slot_header;

void journal_track(journal *log, void *bytes, size_t size) {
    assert(log->part_count < MAX_JOURNAL_PARTS);
    log->parts[log->part_count].bytes = bytes;
    log->parts[log->part_count++].size = size;
}

static uint64_t slot_offset(const journal *log, uint64_t slot) {
    uint64_t bytes = sizeof(slot_header);
    for (size_t i = 0; i < log->part_count; i++)
        bytes += log->parts[i].size;
    return log->offset + slot * bytes;
}

uint64_t journal_end(const journal *log) {
    return ROUND_UP(slot_offset(log, 2), 64);
}

bool journal_save(journal *log, size_t parts, qerror *err) {
    slot_header header = {log->fingerprint, ++log->serial, .parts = parts};
    uint64_t start = slot_offset(log, log->serial % 2), offset = start + sizeof header;
    for (size_t i = 0; i < parts; offset += log->parts[i++].size) {
        header.checksums[i] = qm_checksum(log->parts[i].bytes, log->parts[i].size);
        if (!output_write(log->file, offset, log->parts[i].bytes, log->parts[i].size, err)) return false;
    }
    header.checksum = qm_checksum(&header, offsetof(slot_header, checksum));
    return output_write(log->file, start, &header, sizeof header, err);
}

static bool read_back(const journal *log, uint64_t offset, void *bytes, size_t size) {
    const input_file written = output_as_input(log->file);
    qerror unreadable;
    return input_read(&written, offset, bytes, size, &unreadable);
}

/* Its serial is 0 unless this job wrote it. */
static slot_header read_header(const journal *log, uint64_t slot) {
    slot_header header;
    bool is_ours = read_back(log, slot_offset(log, slot), &header, sizeof header) &&
                   header.checksum == qm_checksum(&header, offsetof(slot_header, checksum)) &&
                   header.fingerprint == log->fingerprint && header.parts <= log->part_count;
    return is_ours ? header : (slot_header){0};
}

static bool restore_slot(journal *log, const slot_header *header) {
    uint64_t offset = slot_offset(log, header->serial % 2) + sizeof *header;
    for (size_t i = 0; i < header->parts; offset += log->parts[i++].size)
        if (!read_back(log, offset, log->parts[i].bytes, log->parts[i].size) ||
            qm_checksum(log->parts[i].bytes, log->parts[i].size) != header->checksums[i])
            return false;
    log->serial = header->serial;
    return header->serial != 0;
}

bool journal_restore(journal *log) {
    const slot_header headers[] = {read_header(log, 0), read_header(log, 1)};
    size_t newer = headers[1].serial > headers[0].serial;
    return restore_slot(log, &headers[newer]) || restore_slot(log, &headers[!newer]);
}
