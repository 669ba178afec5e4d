"""Reads and runs a .qm file. Written from SPEC.md alone, to show that the page is enough; it trusts what the checksums
cover, and does not apply the page's limits."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import xxhash
import zstandard

MAGIC = b"\x89QM\r\n\x1a\n\0"
HEADER = struct.Struct("<8sIIQQQ16xQ")
DIRECTORY_ENTRY = struct.Struct("<64sQQQ")
LINE_BYTES, PANEL_ROWS, BLOCK_COLUMNS = 64, 16, 32
SCALE_BYTES = {
    "none": 0,
    "bf16": 2,
    "bf16+offset": 4,
    "f32": 4,
    "nested": 1,
    "bf16+shift": 2,
    "f24+zero": 4,
    "f32+offset": 8,
}
CODEBOOKS = {
    2: [-9, -2, 4, 12],
    3: [-16, -10, -6, -2, 2, 6, 11, 19],
    4: [-26, -21, -17, -13, -10, -7, -4, -1, 2, 5, 8, 11, 14, 18, 23, 31],
    5: [-21, -18, -16, -14, *range(-12, 11), 12, 14, 16, 18, 23],
}
ROTATION_SIGNS = 0x13198A2E03707344243F6A8885A308D3

# numpy has no 8-bit floats, so those stay bytes.
PLAIN_TYPES = {
    **{"BOOL": "?", "I8": "i1", "U8": "u1", "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1"},
    **{"BF16": "<u2", "F16": "<f2", "I16": "<i2", "U16": "<u2", "F32": "<f4", "I32": "<i4", "U32": "<u4"},
    **{"F64": "<f8", "C64": "<c8", "I64": "<i8", "U64": "<u8"},
}


class FormatError(Exception):
    pass


class Cursor:
    """Hands out the bytes of a buffer in order."""

    def __init__(self, data):
        self.data, self.offset = data, 0

    def take(self, size):
        require(0 <= size <= len(self.data) - self.offset, "a part runs past its space")
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def floats(self, count):
        return np.frombuffer(self.take(4 * count), "<f4")

    def skip_padding(self):
        self.take(-self.offset % LINE_BYTES)

    def require_end(self, what):
        require(self.offset == len(self.data), f"the {what} do not fill their space")


def require(condition, message):
    if not condition:
        raise FormatError(message)


def verified(data, checksum, what):
    require(xxhash.xxh3_64_intdigest(data) == checksum, f"wrong checksum of {what}")
    return data


def as_numbers(raw, dtype):
    """Views the last axis of an array of bytes as `dtype`. BF16 is widened to f32, which is exact."""
    values = np.ascontiguousarray(raw).view(PLAIN_TYPES[dtype])
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype == "BF16" else values


def decode_codes(words, codes, bits):
    """From the bytes [row, block, line, byte of the word] to the floats or integer codes [row, column]."""
    if codes in ("f32", "f16", "bf16"):
        return as_numbers(words.reshape(len(words), -1), codes.upper()).astype(np.float32)
    quad, byte = np.divmod(np.arange(BLOCK_COLUMNS), 4)
    result, wider_bits = 0, 0
    for plane_bits in (8, 4, 2, 1):
        if bits & plane_bits:
            line, shift = np.divmod(quad * plane_bits, 8)
            result |= (words[:, :, wider_bits + line, byte] >> shift & (1 << plane_bits) - 1) << wider_bits
            wider_bits += plane_bits
    return result.reshape(len(words), -1)


def minifloat_levels(bits):
    mantissa_bits, bias = {8: (3, 7), 6: (2, 3)}[bits]
    exponent, mantissa = np.divmod(np.arange(2 ** (bits - 1)), 2**mantissa_bits)
    magnitudes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


def unrotated(values):
    values, columns, gain = values.copy(), values.shape[1], np.float32(0.5**0.5)
    for distance in (1, 2, 4, 8, 16, 32, 64):
        column = np.arange(columns - columns % (2 * distance))
        first = column[column & distance == 0]
        a, b = values[:, first], values[:, first + distance]
        values[:, first], values[:, first + distance] = (a + b) * gain, (a - b) * gain
    return np.where([ROTATION_SIGNS >> column % 128 & 1 for column in range(columns)], -values, values)


def read_matrix(cursor, matrix):
    """One slice, as f32 [row, column]."""
    codes, bits, scales, rows, columns = (matrix[field] for field in ("codes", "bits", "scales", "rows", "columns"))
    group = matrix["group"] or columns
    panels, blocks, groups = (
        math.ceil(rows / PANEL_ROWS),
        math.ceil(columns / BLOCK_COLUMNS),
        math.ceil(columns / group),
    )

    if codes == "table":
        table = cursor.floats(16)
    if codes == "codebook":
        table = np.array(CODEBOOKS[bits], np.float32)
    if codes == "minifloat":
        table = minifloat_levels(bits)
    if scales == "nested":
        scale_map, mean, second = cursor.floats(256), cursor.floats(1), cursor.floats(math.ceil(rows * groups / 256))
    cursor.skip_padding()
    column_scales = cursor.floats(columns) if matrix["column_scales"] else np.float32(1)
    order = np.frombuffer(cursor.take(4 * columns), "<u4") if matrix["reordered"] else np.arange(columns)
    cursor.skip_padding()

    entries, words = [], []
    for _ in range(panels):
        panel_scales = np.frombuffer(cursor.take(groups * PANEL_ROWS * SCALE_BYTES[scales]), np.uint8)
        cursor.skip_padding()
        panel_lines = np.frombuffer(cursor.take(blocks * bits * LINE_BYTES), np.uint8)
        entries.append(panel_scales.reshape(groups, PANEL_ROWS, SCALE_BYTES[scales]).transpose(1, 0, 2))
        words.append(panel_lines.reshape(blocks, bits, PANEL_ROWS, 4).transpose(2, 0, 1, 3))
    entries = np.concatenate(entries)[:rows]
    values = decode_codes(np.concatenate(words)[:rows], codes, bits)[:, :columns]
    if scales == "none":
        return values * column_scales

    if scales == "nested":
        group_number = np.arange(rows * groups).reshape(rows, groups, 1)
        entries = scale_map[entries] * second[group_number // 256] + mean
    elif scales == "f24+zero":
        word = as_numbers(entries, "U32")
        scale = (word & 0xFFFFFF00).view(np.float32)
        entries = np.concatenate([scale, scale * ((word & 0xFF).astype(np.float32) - 127)], -1)
    else:
        entries = as_numbers(entries, "F32" if scales.startswith("f32") else "BF16")
    entry_of_column = entries[:, np.arange(columns) // group]
    scale = entry_of_column[..., 0]
    offset = entry_of_column[..., 1] if entries.shape[-1] == 2 else np.float32(0)
    if scales == "bf16+shift":
        offset = scale * ((scale.view(np.uint32) >> 16 & 7).astype(np.float32) - 3)
    levels = (values - 2 ** (bits - 1)).astype(np.float32) if codes == "uniform" else table[values]
    values = np.zeros((rows, columns), np.float32)
    values[:, order] = levels * scale + offset
    return unrotated(values) if matrix["rotated"] else values * column_scales


def in_source_order(slices, order):
    heads = slices.reshape(len(slices), -1, order["head_size"], slices.shape[-1]).copy()
    paired = heads[:, : order["paired_heads"]]
    if paired.size:
        paired[:, :, 0::2], paired[:, :, 1::2] = np.split(paired.copy(), 2, axis=2)
    if queries := order["group_queries"]:
        groups = heads.shape[1] // (queries + 2)
        kinds = np.split(heads, [groups * queries, groups * (queries + 1)], axis=1)
        heads = np.concatenate([kind.reshape(len(slices), groups, -1) for kind in kinds], axis=2)
    return heads.reshape(slices.shape)


def as_source(slices, entry):
    matrix, shape = entry["matrix"], entry["shape"]
    if order := matrix.get("source_order"):
        slices = in_source_order(slices, order)
    if matrix["transposed"]:
        slices = slices.reshape(-1, shape[-1], shape[-2]).transpose(0, 2, 1)
    return slices.reshape(shape)


def read_plain(cursor, entry):
    raw = cursor.take(math.prod(entry["shape"]) * np.dtype(PLAIN_TYPES[entry["dtype"]]).itemsize)
    cursor.skip_padding()
    return as_numbers(np.frombuffer(raw, np.uint8), entry["dtype"]).reshape(entry["shape"])


class Model:
    """`sections` holds each section's bytes, `index` each tensor's entry, `tensors` its values as the source has them
    and `slices` those of a matrix as they are stored, all by name."""

    def __init__(self, path):
        file = Cursor(Path(path).read_bytes())
        header = file.take(HEADER.size)
        magic, version, section_count, file_bytes, data_bytes, directory_checksum, checksum = HEADER.unpack(header)
        require(magic == MAGIC and version == 1, "not a .qm file of version 1")
        verified(header[:56], checksum, "the header")
        require(file_bytes == len(file.data), "the file's size is not file_bytes")
        data = file.take(data_bytes)
        stored = Cursor(file.take(file_bytes - file.offset - section_count * DIRECTORY_ENTRY.size))
        directory = verified(file.data[file.offset :], directory_checksum, "the directory")

        self.sections = {}
        for name, stored_bytes, size, checksum in DIRECTORY_ENTRY.iter_unpack(directory):
            frame = verified(stored.take(stored_bytes), checksum, "a section")
            content = zstandard.decompress(frame, max_output_size=size)
            require(len(content) == size, "a section has the wrong size")
            self.sections[name.split(b"\0")[0].decode()] = content
        stored.require_end("sections")

        chunks = Cursor(data)
        for end, checksum in struct.iter_unpack("<QQ", self.sections["chunks"]):
            verified(chunks.take(end - HEADER.size - chunks.offset), checksum, "a chunk")
        chunks.require_end("chunks")

        tensors = Cursor(data)
        self.index = {entry["name"]: entry for entry in json.loads(self.sections["index"])}
        self.tensors, self.slices = {}, {}
        for name, entry in self.index.items():
            if matrix := entry.get("matrix"):
                self.slices[name] = np.stack([read_matrix(tensors, matrix) for _ in range(matrix["slices"])])
            self.tensors[name] = as_source(self.slices[name], entry) if matrix else read_plain(tensors, entry)
        tensors.require_end("tensors")
