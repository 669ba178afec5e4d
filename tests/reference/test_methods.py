"""Each method's weight error against that of the library it comes from, on the same real tensors."""

import json
import math

import bitsandbytes.functional as bnb
import pytest
import torch
from hqq.core.quantize import Quantizer
from optimum import quanto
from safetensors.torch import load_file, save_file
from torchao import quantization as ao
from torchao.core.config import config_to_dict
from torchao.quantization import quant_primitives
from torchao.quantization.utils import get_groupwise_affine_qparams as tinygemm_parameters
from torchao.quantization.utils import groupwise_affine_dequantize_tensor_from_qparams as tinygemm_decode
from torchao.quantization.utils import groupwise_affine_quantize_tensor_from_qparams as tinygemm_encode

LAYERS = {"smollm2": ("layers.0.", "layers.11.", "layers.29."), "gpt2": ("h.0.", "h.3.", "h.11.")}


def length(matrix):
    return math.sqrt(matrix.float().square().sum())


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.data = weight.clone()
    return linear


def torchao(weight, config):
    linear = as_linear(weight)
    ao.quantize_(linear, config)
    return linear.weight.dequantize() if weight.dtype == torch.float32 else linear.weight.dequantize(torch.float32)


def torchao_int8(weight, group):
    return torchao(weight, ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(group) if group else ao.PerRow()))


def torchao_intx(bits, mapping):
    def decode(weight, group=None):
        granularity = ao.PerGroup(group) if group else ao.PerAxis(0)
        return torchao(
            weight.float(), ao.IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), granularity, ao.MappingType[mapping])
        )

    return decode


def torchao_fp6(weight):
    scale = quant_primitives._choose_qparams_affine_floatx(weight, 3, 2)
    return quant_primitives._dequantize_affine_floatx(
        quant_primitives._quantize_affine_floatx(weight, scale, 3, 2), scale, 3, 2
    )


def quanto_type(name):
    def decode(weight):
        model = torch.nn.Sequential(as_linear(weight.float()))
        quanto.quantize(model, weights=quanto.qtypes[name])
        return model[0].qweight.dequantize().detach()

    return decode


def bnb_int8(weight):
    return bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.half())[:2])


def torchao_int4(weight, group):
    """The arithmetic of its tinygemm path, whose tensor class exists only on CUDA. Decoded in float32, as ours is."""
    scales, zeros = tinygemm_parameters(weight, 4, group, weight.dtype)
    codes = tinygemm_encode(weight, scales, zeros, 4, group)
    return tinygemm_decode(codes, scales.float(), zeros.float(), 4, group)


def hqq_int4(weight, group):
    options = {"nbits": 4, "group_size": group, "axis": 1, "round_zero": True, "bitpack": False, "device": "cpu"}
    codes, meta = Quantizer.quantize(weight, compute_dtype=torch.float32, **options)
    return ((codes.float() - meta["zero"]) * meta["scale"]).reshape(weight.shape)


def bnb_4bit(weight, kind, nested):
    codes, state = bnb.quantize_4bit(weight.float(), blocksize=64, quant_type=kind, compress_statistics=nested)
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
    "nf4": lambda weight: bnb_4bit(weight, "nf4", nested=True),
    "nf4-single": lambda weight: bnb_4bit(weight, "nf4", nested=False),
    "fp4": lambda weight: bnb_4bit(weight, "fp4", nested=True),
    "llm-int8": bnb_int8,
    "fp6": torchao_fp6,
    "float8wo": lambda weight: torchao(weight, ao.Float8WeightOnlyConfig()),
    "float8dq-tensor": lambda weight: torchao(weight, ao.Float8WeightOnlyConfig(granularity=ao.PerTensor())),
    "int4dq-8": torchao_intx(4, "SYMMETRIC"),
    "marlin_qqq": with_short_last_group(torchao_intx(4, "SYMMETRIC"), 128),
    "intxdq-3-32-asym": with_short_last_group(torchao_intx(3, "ASYMMETRIC"), 32),
    "uintx-6-64": with_short_last_group(torchao_intx(6, "ASYMMETRIC"), 64),
    **{name: quanto_type(name) for name in ("qint2", "qint4", "qint8", "qfloat8")},
}


@pytest.fixture(scope="module", params=["smollm2", pytest.param("gpt2", marks=pytest.mark.slow)])
def real_matrices(request, real_model, tmp_path_factory):
    """A file with the matrices of three layers of a real model, each as [outputs, inputs]."""
    name, path = request.param, tmp_path_factory.mktemp("matrices") / "model.safetensors"
    matrices = {
        key: (tensor.T if name == "gpt2" else tensor).contiguous()
        for key, tensor in load_file(real_model(name) / "model.safetensors").items()
        if tensor.dim() == 2 and any(layer in key for layer in LAYERS[name])
    }
    save_file(matrices, path)
    return path, matrices


@pytest.mark.parametrize(
    "scheme", [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("-64-hqq")) for name in ORIGINALS]
)
def test_error_is_within_1_percent_of_the_original(programs, real_matrices, tmp_path, scheme):
    path, matrices = real_matrices
    report = programs.pack(path, tmp_path / "model.qm", scheme)
    ours = load_file(programs.export(tmp_path / "model.qm", tmp_path / "exported") / "model.safetensors")
    ratios = {}
    for tensor in report["tensors"]:
        weight = matrices[tensor["name"]]
        error = length(ours[tensor["name"]] - weight)
        ratios[tensor["name"]] = error / length(ORIGINALS[scheme](weight).float() - weight)
        assert tensor["sqnr_db"] == pytest.approx(20 * math.log10(length(weight) / error), abs=0.01)
    print(f"our error over the original's: {min(ratios.values()):.4f} to {max(ratios.values()):.4f}")
    assert len(ratios) >= 12
    assert max(ratios.values()) <= 1.01, ratios


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (ao.Float8WeightOnlyConfig(), "float8wo"),
        (ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()), "float8dq-row"),
        (ao.Int8DynamicActivationInt8WeightConfig(), "int8dq"),
        (ao.Int8DynamicActivationInt8WeightConfig(weight_only_decode=True), "int8dq_prefill_wo_decode"),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4), "intxdq-4-32"),
        (
            ao.Int8DynamicActivationIntxWeightConfig(torch.int2, ao.PerAxis(0), ao.MappingType.ASYMMETRIC),
            "intxdq-2-asym",
        ),
        (ao.IntxWeightOnlyConfig(torch.int3, ao.PerGroup(64), ao.MappingType.ASYMMETRIC), "uintx-3-64"),
        (ao.IntxWeightOnlyConfig(), "int8wo"),
    ],
)
def test_torchao_config_chooses_its_scheme(programs, real_model, tmp_path, config, scheme):
    (tmp_path / "rules.json").write_text(json.dumps(config_to_dict(config)))
    plan = programs.json("qpack", real_model("gpt2"), "--map", tmp_path / "rules.json", "--dry-run")
    assert {tensor["scheme"] for tensor in plan["tensors"] if tensor["name"].endswith("c_fc.weight")} == {scheme}
