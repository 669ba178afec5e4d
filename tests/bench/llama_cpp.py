"""llama.cpp as a peer: its input file, and its programs."""

import json
import re
import shlex
import subprocess

import gguf
import numpy as np
from checkpoints import random_tensors

INSTRUCTION_SETS = {"AVX2": "vpmaddubsw.*%ymm", "AVX-512": "%zmm", "VNNI": "vpdpbusd", "NEON dot products": r"\bsdot\b"}


def write_gguf(path, config):
    """The same random weights as write_random_checkpoint(), with no tokenizer."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, bits in random_tensors(config):
        name = names.get_name(name, try_suffixes=(".weight",))
        if bits.ndim == 1:
            writer.add_tensor(name, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


class LlamaBench:
    """`command` is the path of a llama-bench, with any flags of its own."""

    def __init__(self, name, command, threads):
        self.name = name
        self.command = [*shlex.split(command), "-t", threads]

    def instruction_sets(self):
        """Read from the machine code, so that a build without vector instructions cannot pass for a fair peer."""
        libraries = re.findall(r"=> (\S*ggml\S*)", output_of("ldd", self.command[0]))
        code = output_of("objdump", "-d", "--no-show-raw-insn", self.command[0], *libraries)
        return [name for name, pattern in INSTRUCTION_SETS.items() if re.search(pattern, code)]

    def rate(self, model, prefill, decode, flash_attention, samples):
        flags = ["-m", model, "-p", prefill, "-n", decode, "-fa", flash_attention, "-r", samples, "-o", "json"]
        (result,) = json.loads(output_of(*self.command, *flags))
        return float(np.median(result["samples_ts"]))
