/* The fixed structures of a .qm file (SPEC.md, "The container"), shared by its reader and its writer. */
#pragma once

#include "common/error.h"

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structures are read from the mapping as they lie");

#define QM_MAGIC "\x89QM\r\n\x1a\n"

#define SECTION_INDEX "index"
#define SECTION_CHUNKS "chunks"
#define SECTION_MAP "quantization_map"
#define SECTION_PROVENANCE "provenance"
#define SECTION_DECODER "decoder"
#define SECTION_TOKENIZER "tokenizer"
#define SECTION_CHAT "chat"
#define SECTION_GENERATION "generation"
#define SECTION_CALIBRATION "calibration"
#define SECTION_EVALUATION "evaluation"
#define SECTION_FILE_PREFIX "file:" /* followed by the name of one of the checkpoint's small files */

enum {
    QM_FORMAT_VERSION = 1,
    QM_MAX_CHUNK_BYTES = 1 << 20,
    QM_MAX_SECTIONS = 256,
    QM_MAX_SECTION_BYTES = 256 << 20, /* once decompressed, */
    QM_MAX_SECTIONS_BYTES = 1 << 30,  /* and of all together */
};

typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t section_count;
    uint64_t file_bytes;
    uint64_t data_bytes; /* of the tensors, which follow the header */
    uint64_t directory_checksum;
    uint64_t reserved[2];
    uint64_t checksum; /* of the bytes above */
} qm_header;

/* An entry of the directory, which ends the file. The sections lie before it, back to back in the same order. */
typedef struct {
    char name[64];
    uint64_t stored_bytes;
    uint64_t bytes; /* once decompressed */
    uint64_t checksum;
} qm_section;

typedef struct {
    uint64_t end; /* in the file; the chunk starts where the one before it ends */
    uint64_t checksum;
} qm_chunk;

static_assert(sizeof(qm_header) == 64 && sizeof(qm_section) == 88 && sizeof(qm_chunk) == 16, "see SPEC.md");

uint64_t qm_checksum(const void *bytes, size_t size);

/* Adds the section's decompressed size to *total. Fails if either is past its limit. */
bool qm_count_section(const qm_section *entry, uint64_t *total, qerror *err);
