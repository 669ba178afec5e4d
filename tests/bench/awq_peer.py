"""AutoAWQ and torchao's AWQ as peers: 4 bits, asymmetric, on the CPU, for Llama and GPT-2.

Writes the dequantized model as a float32 Hugging Face folder, and prints the seconds that calibration, search and
quantization took. The searches are the libraries' own. As in qpack, a row may end in a short group.
"""

import argparse
import ctypes
import json
import os
import shutil
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # AutoAWQ moves to any GPU that it sees

import numpy as np
import torch
from awq.models.gpt_bigcode import GptBigCodeAWQForCausalLM
from awq.models.llama import LlamaAWQForCausalLM
from awq.quantize.quantizer import AwqQuantizer
from safetensors.torch import load_file, save_file
from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.prototype.awq import AWQConfig
from torchao.quantization import quant_primitives, quantize_
from torchao.quantization.transform_module import register_quantize_module_handler
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


def spans(width, group):
    """(columns, group size) for a row's whole groups, then for its short last one."""
    whole = width - width % group
    if whole:
        yield slice(0, whole), group
    if whole < width:
        yield slice(whole, width), width - whole


class ShortGroupQuantizer(AwqQuantizer):
    """Calls AutoAWQ once for each span, since padding would cost it time."""

    def each_span(self, width):
        group = self.group_size
        for columns, self.group_size in spans(width, group):
            yield columns
        self.group_size = group

    def pseudo_quantize_tensor(self, w):
        quantize = super().pseudo_quantize_tensor
        if w.shape[-1] % self.group_size == 0:
            return quantize(w)
        parts = [quantize(w[:, columns]) for columns in self.each_span(w.shape[1])]
        return [torch.cat(part, 1) for part in zip(*parts, strict=True)]

    def _compute_best_clip(self, w, input_feat):
        search = super()._compute_best_clip
        if w.shape[1] % self.group_size == 0:
            return search(w, input_feat)
        # One limit for each weight, since apply_clip() takes groups of one size only.
        limits = [
            search(w[:, columns], input_feat[..., columns]).repeat_interleave(self.group_size, 1)
            for columns in self.each_span(w.shape[1])
        ]
        return torch.cat(limits, 1)

    def _compute_best_scale(self, x, w_mean, x_mean, module, linears, *rest):
        if len(w_mean) % self.group_size:  # AutoAWQ took this mean over groups that straddle rows
            groups = torch.cat([linear.weight for linear in linears]).abs().split(self.group_size, 1)
            w_mean = torch.cat([(group / (group.amax(1, keepdim=True) + 1e-6)).mean(0) for group in groups])

        # AutoAWQ backs the weights up with state_dict() and .cpu(), which copies only from a GPU. Without a real
        # copy, the first candidate's scales stay in the weights and ruin the model.
        def copy_tensors(_module, state, *_):
            state.update({name: tensor.clone() for name, tensor in state.items()})

        with module.register_state_dict_post_hook(copy_tensors):
            return super()._compute_best_scale(x, w_mean, x_mean, module, linears, *rest)


class ValueRows(nn.Linear):
    """The last third of a fused QKV layer. AutoAWQ can scale those rows itself only if the layer has no bias."""

    def __init__(self, fused):
        nn.Module.__init__(self)
        self.fused = fused

    weight = property(lambda self: self.fused.weight.chunk(3)[2])
    bias = property(lambda self: self.fused.bias.chunk(3)[2])


class Gpt2Adapter(GptBigCodeAWQForCausalLM):
    """GPTBigCode has GPT-2's module names, and lacks only the scales between V and the output projection."""

    def get_layers_for_scaling(self, block, input_feat, module_kwargs):
        sets = super().get_layers_for_scaling(block, input_feat, module_kwargs)
        block.value_rows = ValueRows(block.attn.c_attn)  # AutoAWQ looks modules up by their names in the block
        sets.insert(1, {"prev_op": block.value_rows, "layers": [block.attn.c_proj], "inp": input_feat["attn.c_proj"]})
        return sets

    def move_embed(self, model, device):
        if hasattr(self, "quantizer"):  # or AutoAWQ asks the model for rotary embeddings
            self.quantizer.module_kwargs["position_embeddings"] = ()


ADAPTERS = {"llama": LlamaAWQForCausalLM, "gpt2": Gpt2Adapter}


def run_autoawq(model, tokens, group):
    family = model.config.model_type
    peer = ADAPTERS[family](model, family, is_quantized=False, config=model.config, quant_config=None, processor=None)
    linears = [module for module in model.base_model.modules() if isinstance(module, nn.Linear)]
    peer.quantize(
        quant_config={"w_bit": 4, "q_group_size": group, "zero_point": True},
        calib_data=tokens.tolist(),
        max_calib_samples=tokens.shape[0],
        max_calib_seq_len=tokens.shape[1],
        export_compatible=True,  # stops before the packing, which needs whole groups
        quantizer_cls=ShortGroupQuantizer,
    )
    for linear in linears:
        linear.weight.data = peer.quantizer.pseudo_quantize_tensor(linear.weight.data)[0]
    if family == "gpt2":
        for block in model.transformer.h:
            block.mlp.c_proj.weight /= block.mlp.act.scales


@dataclass
class ShortGroupConfig(AOBaseConfig):
    """The grid of torchao's PrototypeInt4WeightOnlyConfig, which itself skips a layer that has a short group."""

    group: int


class FoldingWeight(torch.Tensor):
    """Takes the activation scale, which torchao assigns after its search, into its columns."""

    act_pre_scale = property(lambda self: None, lambda self, scale: self.mul_(scale))


def round_as_tinygemm(weight, group):
    block, codes = (1, group), (torch.int32, 0, 15)
    mapping = quant_primitives.MappingType.ASYMMETRIC
    grid = quant_primitives._choose_qparams_affine_tinygemm(weight, mapping, block, *codes, eps=1e-6)
    rounded = quant_primitives._quantize_affine_tinygemm(weight, block, *grid, *codes)
    return quant_primitives._dequantize_affine_tinygemm(rounded, block, *grid, *codes)


@register_quantize_module_handler(ShortGroupConfig)
def round_module(module, config):
    weight = module.weight
    parts = [round_as_tinygemm(weight[:, columns], size) for columns, size in spans(weight.shape[1], config.group)]
    module.weight = torch.cat(parts, 1).as_subclass(FoldingWeight)
    return module


def run_torchao(model, tokens, group):
    quantize_(model.base_model, AWQConfig(ShortGroupConfig(group), step="prepare"))
    for sequence in tokens.split(1):
        model.base_model(sequence)
    quantize_(model.base_model, AWQConfig(ShortGroupConfig(group), step="convert"))


LIBRARIES = {"autoawq": run_autoawq, "torchao": run_torchao}


def replace_conv1d(model):
    """Both libraries know only nn.Linear. Returns the names of the weights that are now transposed."""
    convs = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, conv in convs.items():
        linear = nn.Linear(conv.nx, conv.nf, device="meta")
        linear.weight, linear.bias = nn.Parameter(conv.weight.T.contiguous()), conv.bias
        model.set_submodule(name, linear)
    return {f"{name}.weight" for name in convs}


def save(model, transposed, source, out):
    state = {name: tensor.T if name in transposed else tensor for name, tensor in model.state_dict().items()}
    tensors = {}
    for shard in source.glob("*.safetensors"):
        for name, original in load_file(shard).items():
            # GPT-2's file leaves the prefix out, and holds masks that the model does not load.
            tensor = state.get(name, state.get(f"{model.base_model_prefix}.{name}", original))
            tensors[name] = tensor.as_subclass(torch.Tensor).float().contiguous()
    out.mkdir(parents=True, exist_ok=True)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    for path in source.iterdir():
        if path.suffix in {".jinja", ".json", ".model", ".txt"} and not path.name.endswith(".index.json"):
            shutil.copyfile(path, out / path.name)


def keep_freed_memory():
    """As PyTorch does on a GPU. glibc unmaps each large temporary, and AutoAWQ spends half its time in page faults."""
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, -1)
    libc.mallopt(m_mmap_max, 0)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("model", type=Path, help="a Hugging Face folder")
    parser.add_argument("tokens", type=Path, help="a .npy file of calibration ids, [sequences, length]")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--group", type=int, default=128)
    options = parser.parse_args()
    if options.out.resolve() == options.model.resolve():
        parser.error("the output would overwrite the model")

    keep_freed_memory()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokens = torch.from_numpy(np.load(options.tokens)).long()
    # AutoAWQ drops GPT-2's attention mask, and only SDPA is causal without one.
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation="sdpa", use_cache=False, local_files_only=True
    )
    if model.config.model_type not in ADAPTERS:
        parser.error(f"the model is {model.config.model_type}, not one of {', '.join(ADAPTERS)}")
    transposed = replace_conv1d(model)

    start = time.perf_counter()
    LIBRARIES[options.library](model, tokens, options.group)
    seconds = time.perf_counter() - start

    save(model, transposed, options.model, options.out)
    print(json.dumps({"library": options.library, "version": version(options.library), "seconds": round(seconds, 3)}))


if __name__ == "__main__":
    main()
