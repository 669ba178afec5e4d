"""llama.cpp as a peer: its input file, and its programs."""

import json
import re
import shlex

import gguf
import numpy as np
from checkpoints import random_tensors, tensor_shapes
from measure import output_of

INSTRUCTION_SETS = {"AVX2": "vpmaddubsw.*%ymm", "AVX-512": "%zmm", "VNNI": "vpdpbusd", "NEON dot products": r"\bsdot\b"}


def with_experts_stacked(tensors, experts):
    waiting = {}
    for name, bits in tensors:
        fused = re.sub(r"experts\.\d+", "experts", name)
        waiting.setdefault(fused, []).append(bits)
        if fused == name:
            yield name, waiting.pop(name)[0]
        elif len(waiting[fused]) == experts:
            yield fused, np.stack(waiting.pop(fused))


def write_gguf(path, config):
    """The same random weights as write_random_checkpoint(), with no tokenizer."""
    experts = config.get("num_experts")
    architecture = gguf.MODEL_ARCH.QWEN3MOE if experts else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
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
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, bits in with_experts_stacked(random_tensors(tensor_shapes(config)), experts):
        name = names.get_name(name, try_suffixes=(".weight",))
        if bits.ndim == 1:
            writer.add_tensor(name, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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

    def at_its_best(self, model, prefill, decode, depth, samples):
        """A function that gives tokens a second. Its first call tries both attention settings, and keeps the faster."""
        flags = ["-m", model, "-p", prefill, "-n", decode, *(["-d", depth] if depth else []), "-r", samples]
        settings = [0, 1]

        def rate_with(flash_attention):
            (result,) = json.loads(output_of(*self.command, *flags, "-fa", flash_attention, "-o", "json"))
            return float(np.median(result["samples_ts"]))

        def rate():
            best, setting = max((rate_with(setting), setting) for setting in settings)
            settings[:] = [setting]
            return best

        return rate

    def run_one_token(self, model):
        output_of(*self.command, "-m", model, "-p", 1, "-n", 0, "-r", 1, "--no-warmup")
