"""Adds the golden files that are missing, with logits from the reader that was written from SPEC.md. Those that exist
are never made again: every later release must open them as they are.

From the project's root: PYTHONPATH=tests/pylib python tests/data/golden/record.py build
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import qm_reader
import tokenizers
import torch
from checkpoints import llama_config, tensor_shapes
from programs import Programs
from qm_network import Network
from safetensors.torch import save_file

HERE = Path(__file__).parent
TOKENS = [1, 30, 7, 7, 45, 19]
TOKENIZER = HERE.parent / "tokenizer/sentencepiece.json"
MESSAGE = "The runner's café 日本 🦙"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
STACKS = [
    *[["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["self_attn.o_proj"]],
    *[["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]],
]
# For each stack, in order, the schemes of its matrices.
WEIGHT_SCHEMES = [
    *["none f16 bf16", "awq-uint4-32", "int8wo int4wo-32", "nf4-32"],
    *["uintx-1-32 uintx-2-32 uintx-3-32", "nf4-32-single", "uintx-5-32 uintx-6-64", "uintx-7-32"],
    *["codebook-2-32 codebook-3-32 codebook-4-32", "codebook-5-32-rot", "codebook-7-64 fp4", "fp6"],
    *["float8wo uintx-4-32 uintx-8-64", "gptq-4-32", "int8wo-rot nf4-rot", "awq-uint3-64-hqq"],
]
INPUT_SCHEMES = ["int8dq", "int8dq_prefill_wo_decode", "intxdq-4-32-asym", "llm-int8", "float8dq-row"]
FAMILIES = ["gpt2", "aria_fused", "gpt_fast", "gemma3_text", "opt_post_norm"]


def random_llama(layers, vocabulary):
    config = llama_config(64, 96, layers, 4, 2, vocabulary, True, 64, 1e4)
    torch.manual_seed(layers)
    shapes = tensor_shapes(config).items()
    return config, {name: (len(shape) == 1) + torch.randn(shape) / shape[-1] ** 0.5 for name, shape in shapes}


def save(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def stack_rules(stack_schemes):
    rules = {}
    for index, schemes in enumerate(map(str.split, stack_schemes)):
        for part, name in enumerate(STACKS[index % 4]):
            rules[f"model.layers.{index // 4}.{name}"] = schemes[part % len(schemes)]
    return rules


def weights(folder):
    save(folder, *random_llama(4, 400))
    shutil.copy(TOKENIZER, folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    ids = tokenizers.Tokenizer.from_file(str(TOKENIZER)).encode(f"user: {MESSAGE}</s>", add_special_tokens=False).ids
    (HERE / "weights.json").write_text(json.dumps({"message": MESSAGE, "ids": ids}) + "\n")
    options = ["--calib-tokens", 256, "--eval", HERE.parent / "sample.txt", "--chunks", 1]
    return stack_rules(WEIGHT_SCHEMES) | {"lm_head": "uintx-4-64"}, options


def inputs(folder):
    save(folder, *random_llama(2, 48))
    return stack_rules(INPUT_SCHEMES) | {"_default": "int4wo-32"}, []


def imported(folder):
    """The encodings that only another library's codes lead to."""
    config, tensors = random_llama(1, 48)
    output, down = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"
    integers = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    groups = {
        "integers": {"targets": [down], "weights": integers},
        "floats": {"targets": [output], "weights": {"type": "float", "strategy": "channel"}},
    }
    tensors |= {
        f"{down}.weight": torch.randint(-8, 8, (64, 96), dtype=torch.int8),
        f"{down}.weight_scale": torch.rand(64, 3) / 30,
        f"{down}.weight_zero_point": torch.randint(-3, 3, (64, 3), dtype=torch.int8),
        f"{down}.weight_g_idx": (torch.randperm(96) // 32).int(),
        f"{output}.weight": torch.randn(64, 64).to(torch.float8_e4m3fn),
        f"{output}.weight_scale": torch.rand(64, 1) / 5,
    }
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    save(folder, config, tensors)
    return {"_default": "int4wo-32"}, []


def record(programs, name, folder, rules, options):
    path = HERE / f"{name}.qm"
    programs.run("qpack", folder, path, "--map", "/dev/stdin", *options, input=json.dumps(rules).encode())
    Network(qm_reader.Model(path)).logits(np.array(TOKENS)).astype(np.float32).tofile(path.with_suffix(".f32"))


def main():
    build = Path(sys.argv[1])
    programs = Programs(build / "bin")
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([build / "tests/tools/write_tiny_models", scratch], check=True)
        for write in (weights, inputs, imported):
            folder = Path(scratch) / write.__name__
            folder.mkdir()
            if not (HERE / f"{folder.name}.qm").exists():
                record(programs, folder.name, folder, *write(folder))
        for name in FAMILIES:
            if not (HERE / f"{name}.qm").exists():
                rules = {"_default": "uintx-2-128", "re:.*(embed_tokens|embeddings|wte|lm_head|output)": "uintx-2-128"}
                record(programs, name, Path(scratch) / name, rules, [])


if __name__ == "__main__":
    main()
