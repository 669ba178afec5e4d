#include "quantize/protobuf.h"

#include <inttypes.h>

static bool take_bytes(span *message, uint64_t size, span *bytes, qerror *err) {
    if (size > message->size) return fail(err, "it ends inside a field");
    *bytes = span_slice(*message, 0, size);
    *message = span_slice(*message, size, message->size);
    return true;
}

static bool take_varint(span *message, uint64_t *value, qerror *err) {
    *value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        span byte;
        if (!take_bytes(message, 1, &byte, err)) return false;
        *value |= (uint64_t)(*byte.data & 0x7f) << shift;
        if (!(*byte.data & 0x80)) return true;
    }
    return fail(err, "a number has more than 64 bits");
}

bool protobuf_take(span *message, protobuf_field *field, qerror *err) {
    uint64_t key, size;
    if (!take_varint(message, &key, err)) return false;
    *field = (protobuf_field){.number = key >> 3, .type = (wire_type)(key & 7)};
    switch (field->type) {
    case WIRE_VARINT: return take_varint(message, &field->value, err);
    case WIRE_FIXED64: return take_bytes(message, sizeof(uint64_t), &field->bytes, err);
    case WIRE_BYTES: return take_varint(message, &size, err) && take_bytes(message, size, &field->bytes, err);
    case WIRE_FIXED32: return take_bytes(message, sizeof(uint32_t), &field->bytes, err);
    }
    return fail(err, "field %" PRIu64 " has the unknown type %u", field->number, field->type);
}

bool protobuf_expect(const protobuf_field *field, wire_type type, qerror *err) {
    return field->type == type || fail(err, "field %" PRIu64 " has type %u, not %u", field->number, field->type, type);
}
