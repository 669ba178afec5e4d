/* Walks the fields of a protocol buffer message, without a schema. */
#pragma once

#include "runtime/tokenizer/span.h"

#include <stdint.h>

typedef enum { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 } wire_type;

typedef struct {
    uint64_t number;
    wire_type type;
    uint64_t value; /* of a varint */
    span bytes;     /* of the other types, borrowed from the message */
} protobuf_field;

/* Takes the first field off *message, which is not empty. */
bool protobuf_take(span *message, protobuf_field *field, qerror *err);

/* Fails unless the field has this type. */
bool protobuf_expect(const protobuf_field *field, wire_type type, qerror *err);
