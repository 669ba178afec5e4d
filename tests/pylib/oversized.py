"""An input just past each limit in docs/limits.md. A case changes a sound model's folder, and gives the command that
must refuse it."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import qm_reader
import xxhash
import zstandard
from checkpoints import llama_config, write_random_checkpoint

MEMORY_CAP = 10**9
TOKENIZER = Path(__file__).resolve().parents[1] / "data/tokenizer/byte_level.json"
PACK = "qpack . out.qm"
CHAT = "qrun out.qm --tokenize -p x"


def sound_model(folder):
    write_random_checkpoint(folder, llama_config(32, 32, 1, 1, 1, 512, True, 64, 1e4))
    shutil.copy(TOKENIZER, folder / "tokenizer.json")
    return folder


def run_capped(programs, folder, command):
    program, *args = command.split()
    capped = ["prlimit", f"--as={MEMORY_CAP}", programs.bin_dir.resolve() / program, *args]
    return subprocess.run(capped, cwd=folder, capture_output=True, text=True, check=False)


def file(name, content, command=PACK, size=0):
    """`content` may be a function, so that a large one is made only when needed. `size` pads it."""

    def write(folder, programs):
        data = content() if callable(content) else content
        if command.startswith("qrun") and name != "chat_template.jinja":
            programs.run("qpack", folder, folder / "out.qm")
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        if size:
            os.truncate(folder / name, size)
        if command == CHAT:
            programs.run("qpack", folder, folder / "out.qm")
        return command

    return write


def changed(name, changes, then=None):
    def write(folder, programs):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
        return then(folder, programs) if then else PACK

    return write


def config(**changes):
    return changed("config.json", changes)


def experts(count):
    def write(folder, _):
        mixture = {
            "model_type": "qwen3_moe",
            "num_experts": count,
            "num_experts_per_tok": 1,
            "moe_intermediate_size": 32,
        }
        write_random_checkpoint(folder, json.loads((folder / "config.json").read_text()) | mixture | {"head_dim": 32})
        return PACK

    return write


def header(make):
    return file("model.safetensors", lambda: struct.pack("<Q", len(text := make().encode())) + text)


def one_tensor(name="a", shape=(0,)):
    return header(lambda: json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}))


def members(count, form):
    return "{" + ",".join(form.replace("#", str(i)) for i in range(count)) + "}"


def rules(make):
    return file("rules.json", make, PACK + " --map rules.json")


def pickle(make):
    return file("model.safetensors", lambda: b"\x80\x02\x8a\x0a" + bytes(10) + make())


def template(source):
    return file("chat_template.jinja", source, CHAT)


def split_on(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def steps(*splits, then=None):
    pipeline = [*splits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]
    return changed("tokenizer.json", {"pre_tokenizer": {"type": "Sequence", "pretokenizers": pipeline}}, then)


def merges(count):
    def write(folder, _):
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
        (folder / "vocab.json").write_text('{"a": 0, "aa": 1}')
        (folder / "merges.txt").write_text("a a\n" * count)
        return PACK

    return write


def packed(sections):
    """`sections` makes a list of each one's name and content, or its name and the size that it claims."""

    def content():
        stored = directory = b""
        for name, data in sections():
            frame = zstandard.compress(data.encode(), 1) if isinstance(data, str) else b""
            size = len(data) if frame else data
            directory += qm_reader.DIRECTORY_ENTRY.pack(
                name.encode(), len(frame), size, xxhash.xxh3_64_intdigest(frame)
            )
            stored += frame
        sizes = len(directory) // qm_reader.DIRECTORY_ENTRY.size, 64 + len(stored + directory), 0
        start = qm_reader.HEADER.pack(qm_reader.MAGIC, 1, *sizes, xxhash.xxh3_64_intdigest(directory), 0)[:56]
        return start + struct.pack("<Q", xxhash.xxh3_64_intdigest(start)) + stored + directory

    return file("out.qm", content, "qinfo out.qm")


EMPTY_TENSOR = '"t#":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'
LOOP = "{% for i in range(99999) %}"
LONG_PROMPT = file("prompt.txt", "a" * 100_000, "qrun out.qm --tokenize -f prompt.txt")

# By name: the case, and a part of the message.
CASES = {
    "header size": (file("model.safetensors", struct.pack("<Q", 10**8 + 1) + b"{", size=10**8 + 9), "100.0 MB"),
    "tensors": (header(lambda: members(2**20 + 1, EMPTY_TENSOR)), "more than 1048576 tensors"),
    "name": (one_tensor("a" * 1001), "longer than 1000 bytes"),
    "rank": (one_tensor(shape=[1] * 9), "more than 8 dimensions"),
    "elements": (one_tensor(shape=[2**20 + 1, 2**20]), "more than 2^40"),
    "JSON size": (file("config.json", "{", size=2**28 + 1), "larger than the limit"),
    "JSON nesting": (file("config.json", "[" * 1001 + "]" * 1001), "deeper than 1000"),
    "JSON values": (file("config.json", lambda: '{"a":[' + "0," * 2**22 + "0]}"), "more than 4194304 values"),
    "layers": (config(num_hidden_layers=1025), "to 1024"),
    "heads": (config(num_attention_heads=1025), "to 1024"),
    "head size": (config(head_dim=257), "to 256"),
    "width": (config(hidden_size=2**18 + 1), "to 262144"),
    "MLP width": (config(intermediate_size=2**20 + 1), "to 1048576"),
    "vocabulary": (config(vocab_size=2**24 + 1), "to 16777216"),
    "context": (config(max_position_embeddings=2**24 + 1), "to 16777216"),
    "experts": (experts(4097), "4096"),
    "rules": (rules(lambda: members(2**18 + 1, '"m#":null')), "more than 262144 rules"),
    "patterns": (rules(lambda: members(4097, '"*#":null')), "more than 4096 globs"),
    "a rule's work": (rules(r'{"re:((.*)*)*((.*)*)*\\d{9}": null}'), "too much work"),
    "pickle opcodes": (pickle(lambda: b"N" * 2**22), "more than 4194304 opcodes"),
    "pickle nesting": (pickle(lambda: b"(" * 1001), "deeper than 1000"),
    "pickle size": (pickle(lambda: b"X" + struct.pack("<I", 10**8) + bytes(10**8)), "larger than 100.0 MB"),
    "token ids": (changed("tokenizer.json", {"model": {"vocab": {"a": 2**22}, "merges": []}}), "419430"),
    "added token": (changed("tokenizer.json", {"added_tokens": [{"id": 400, "content": "a" * 257}]}), "256"),
    "merges": (merges(2**23 + 1), "8388608"),
    "merges.txt size": (merges(2**24 + 1), "larger than the limit"),
    "tokenizer steps": (steps(*[split_on("a")] * 33), "32"),
    "pattern size": (steps(split_on("a" * 16385)), "16384"),
    "a pattern's backtracking": (steps(split_on("(a|aa)+[bc]"), then=LONG_PROMPT), "too much work"),
    "a pattern's scanning": (steps(split_on("(?=a*+b)|."), then=LONG_PROMPT), "too much work"),
    "template size": (file("chat_template.jinja", "a" * (2**20 + 1)), "larger than the limit"),
    "template nesting": (template("{{" + "(" * 201 + "1" + ")" * 201 + "}}"), "deeper than 200"),
    "template depth": (template("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "deeper than 1000"),
    "template steps": (template("{% set r = range(99999) %}" + "{% for i in r %}" * 2 + "{% endfor %}" * 2), "steps"),
    "template range": (template("{{ range(100001) | length }}"), "100000"),
    "template output": (template(LOOP + "a" * 1000 + "{% endfor %}"), "64 MiB"),
    "template memory": (template(LOOP + "{% set l = [0] * 99999 %}{% endfor %}"), "384 MiB"),
    "prompt size": (file("prompt.txt", "a", "qrun out.qm -f prompt.txt", 2**25 + 1), "larger than the limit"),
    "prompt tokens": (file("prompt.txt", "1 " * 65, "qrun out.qm -f prompt.txt"), "the context holds 64"),
    "scored text": (file("text.txt", "a", "qrun out.qm --perplexity text.txt", 2**27 + 1), "larger than the limit"),
    "calibration text": (file("text.txt", "a", PACK + " -q gptq-4 --calib text.txt", 2**30 + 1), "larger than the"),
    ".qm sections": (packed(lambda: [(str(i), 0) for i in range(257)]), "more than 256 sections"),
    ".qm section size": (packed(lambda: [("index", 2**28 + 1)]), "over the limit"),
    ".qm sections together": (packed(lambda: [(str(i), 2**28) for i in range(5)]), "together"),
    ".qm tensors": (packed(lambda: [("index", "[" + "{}," * 2**20 + "{}]")]), "more than 1048576 tensors"),
    ".qm values": (packed(lambda: [("index", "[[" + "0," * 10**8 + "0]]")]), "values"),
}
