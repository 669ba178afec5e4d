"""Writes tokenizer.model files, sets tiktoken up as Llama 3 does, and reads llama.cpp's tokenizer cases."""

import base64
import os
import struct

import tiktoken
from tiktoken.load import load_tiktoken_bpe

VECTOR_END = "\n__ggml_vocab_test__\n"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
LLAMA3_SPECIALS = {"begin_of_text": 0, "end_of_text": 1, "start_header_id": 6, "end_header_id": 7, "eot_id": 9}


def varint(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    return varint(number << 3) + varint(value)


def sentencepiece_model(scores, user_defined=(), byte_fallback=False, dummy_prefix=True):
    """A BPE model whose normal pieces are the keys of `scores`."""
    pieces = [("<unk>", 0, UNKNOWN), ("<s>", 0, CONTROL), ("</s>", 0, CONTROL)]
    pieces += [(text, 0, USER_DEFINED) for text in user_defined]
    pieces += [(f"<0x{byte:02X}>", 0, BYTE) for byte in range(256 * byte_fallback)]
    pieces += [(text, score, NORMAL) for text, score in scores.items()]
    entries = (field(1, text.encode()) + field(2, float(score)) + field(3, kind) for text, score, kind in pieces)
    trainer = field(3, 2) + field(35, byte_fallback)
    normalizer = field(1, b"identity") + field(3, dummy_prefix) + field(4, False)
    return b"".join(field(1, entry) for entry in entries) + field(2, trainer) + field(3, normalizer)


def tiktoken_model(spellings):
    """From the spellings of a byte-level vocabulary, in the order of their ranks."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = sorted(set(range(256)) - set(printable))
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(moved)}
    tokens = (bytes(map(byte_of.__getitem__, spelling)) for spelling in spellings)
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


def llama3_encoding(path):
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # or it would keep the first file that it ever read from this path
    ranks = load_tiktoken_bpe(str(path))
    specials = {f"<|{name}|>": len(ranks) + offset for name, offset in LLAMA3_SPECIALS.items()}
    return tiktoken.Encoding("llama3", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens=specials)


def read_vectors(data_dir, name):
    """Pairs of a text and its ids, without a BOS."""
    texts = (data_dir / f"vectors/ggml-vocab-{name}.gguf.inp").read_bytes().decode().split(VECTOR_END)[:-1]
    lines = (data_dir / f"vectors/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    assert texts
    return [(text, [int(word) for word in line.split()]) for text, line in zip(texts, lines, strict=True)]
