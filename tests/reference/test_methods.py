"""Each method's weight error against that of the library it comes from, on the same real tensors."""

import bitsandbytes.functional as bnb
import pytest
import torch
from hqq.core.quantize import Quantizer
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig, PerGroup, PerRow, quantize_
from torchao.quantization.utils import get_groupwise_affine_qparams as tinygemm_parameters
from torchao.quantization.utils import groupwise_affine_dequantize_tensor_from_qparams as tinygemm_decode
from torchao.quantization.utils import groupwise_affine_quantize_tensor_from_qparams as tinygemm_encode

LAYERS = {"smollm2": ("layers.0.", "layers.11.", "layers.29."), "gpt2": ("h.0.", "h.3.", "h.11.")}


def torchao_int8(weight, group):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.data = weight
    quantize_(linear, Int8WeightOnlyConfig(granularity=PerGroup(group) if group else PerRow()))
    return linear.weight.dequantize(torch.float32)


def torchao_int4(weight, group):
    """The arithmetic of its tinygemm path, whose tensor class exists only on CUDA. Decoded in float32, as ours is."""
    scales, zeros = tinygemm_parameters(weight, 4, group, weight.dtype)
    codes = tinygemm_encode(weight, scales, zeros, 4, group)
    return tinygemm_decode(codes, scales.float(), zeros.float(), 4, group)


def hqq_int4(weight, group):
    options = {"nbits": 4, "group_size": group, "axis": 1, "round_zero": True, "bitpack": False, "device": "cpu"}
    codes, meta = Quantizer.quantize(weight, compute_dtype=torch.float32, **options)
    return ((codes.float() - meta["zero"]) * meta["scale"]).reshape(weight.shape)


def bnb_nf4(weight, nested):
    codes, state = bnb.quantize_4bit(weight.float(), blocksize=64, quant_type="nf4", compress_statistics=nested)
    return bnb.dequantize_4bit(codes, state)


def with_short_last_group(method, group):
    """The originals need a group that divides the width, so what is left over goes in as a matrix of its own."""

    def decode(weight):
        whole = weight.shape[1] // group * group
        parts = [part.contiguous() for part in weight.tensor_split([whole], dim=1) if part.numel()]
        return torch.cat([method(part, min(group, part.shape[1])) for part in parts], dim=1)

    return decode


ORIGINALS = {
    "int8wo": lambda weight: torchao_int8(weight, None),
    "int8wo-32": with_short_last_group(torchao_int8, 32),
    "int8wo-128": with_short_last_group(torchao_int8, 128),
    "int4wo-32": with_short_last_group(torchao_int4, 32),
    "int4wo-128": with_short_last_group(torchao_int4, 128),
    "int4wo-64-hqq": with_short_last_group(hqq_int4, 64),
    "int4wo-128-hqq": with_short_last_group(hqq_int4, 128),
    "nf4": lambda weight: bnb_nf4(weight, nested=True),
    "nf4-single": lambda weight: bnb_nf4(weight, nested=False),
}


@pytest.mark.parametrize("scheme", ORIGINALS)
@pytest.mark.parametrize("name", LAYERS)
def test_error_is_within_1_percent_of_the_original(programs, real_model, tmp_path, name, scheme):
    rules = {f"*{layer}*": scheme for layer in LAYERS[name]}
    report = programs.pack(real_model(name), tmp_path / "model.qm", rules)
    ours = load_file(programs.export(tmp_path / "model.qm", tmp_path / "exported") / "model.safetensors")
    source = load_file(real_model(name) / "model.safetensors")
    ratios = {}
    for tensor in report["tensors"]:
        if tensor["scheme"] != scheme:
            continue
        weight, decoded = source[tensor["name"]], ours[tensor["name"]]
        if name == "gpt2":
            weight, decoded = weight.T.contiguous(), decoded.T
        error = torch.dist(decoded.double(), weight.double())
        ratios[tensor["name"]] = float(error / torch.dist(ORIGINALS[scheme](weight).double(), weight.double()))
        assert tensor["sqnr_db"] == pytest.approx(float(20 * torch.log10(weight.double().norm() / error)), abs=0.01)
    print(f"our error over the original's: {min(ratios.values()):.4f} to {max(ratios.values()):.4f}")
    assert len(ratios) >= 12
    assert max(ratios.values()) <= 1.01, ratios
