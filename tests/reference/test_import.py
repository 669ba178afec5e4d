"""Checkpoints that other libraries quantized decode to those libraries' values, and run."""

import copy
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import quantized_checkpoints as write
import torch
import transformers
from checkpoints import llama_config, tensor_shapes
from qm_reader import Model
from quick_libraries import quick_loaders  # noqa: F401
from torchao import quantization as ao
from transformers.pytorch_utils import Conv1D

TOKENS = list(range(3, 90, 4))
SIZES = {"vocab_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4, "initializer_range": 0.06}
LLAMA = SIZES | {"hidden_size": 128, "intermediate_size": 320, "num_key_value_heads": 2}
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
CONFIGS = {
    "llama": transformers.LlamaConfig(**LLAMA),
    "tied": transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True),
    "narrow": transformers.LlamaConfig(**LLAMA | {"hidden_size": 96, "intermediate_size": 160}),
    "fused": transformers.Phi3Config(**LLAMA | {"intermediate_size": 256}, **NO_SPECIAL_TOKENS),
    "conv1d": transformers.GPT2Config(**SIZES, hidden_size=128, **NO_SPECIAL_TOKENS),
}

# A value that takes an offset, or SCB / 127, is rounded to float32 in other steps than the library's.
ROUNDED = 2.0**-22

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}
PER_TOKEN = {"strategy": "token", "dynamic": True}
W4 = {"num_bits": 4, "group_size": 64}
W8 = {"strategy": "channel"}
FLOAT = {"type": "float"}


def case(name, writer, stored, family="llama", dtype=torch.bfloat16, tolerance=0, **options):
    """`stored` is the kind of scales, then any of "reordered" and the kind of inputs."""
    return pytest.param(partial(writer, **options), stored, family, dtype, tolerance, id=name)


def ct_case(name, stored, weights, inputs=None, **options):
    groups = [{"weights": weights, "input_activations": inputs}]
    return case(f"ct-{name}", write.compressed_tensors, stored, groups=groups, **options)


def ao_cases(name, writer, stored, **options):
    return [
        case(f"torchao-{name}-{kind}", writer, stored, pickled=kind == "pickled", **options)
        for kind in ("safetensors", "pickled")
    ]


def ao_config_cases(name, stored, config, **options):
    return ao_cases(name, write.torchao, stored, dtype=torch.float32, config=config, **options)


CASES = [
    case("gptq-4", write.gptq, "f24+zero"),
    case("gptq-4-act-order", write.gptq, "f24+zero reordered", "narrow", act_order=True),
    case("gptq-2-v2", write.gptq, "f24+zero", bits=2, group=32, layout="gptq_v2"),
    case("gptq-3", write.gptq, "f24+zero reordered", bits=3, act_order=True),
    case("gptq-8-rows", write.gptq, "f24+zero", bits=8, group=-1),
    case("gptq-conv1d", write.gptq, "f24+zero reordered", "conv1d", act_order=True),
    case("gptq-fused", write.gptq, "f24+zero reordered", "fused", act_order=True),
    case("awq", write.awq, "f24+zero"),
    case("bnb-nf4", write.bitsandbytes, "f32", **NF4),
    case("bnb-fp4-as-bf16", write.bitsandbytes, "f32", load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
    case("bnb-nested", write.bitsandbytes, "nested", **NESTED),
    case("bnb-nested-fused", write.bitsandbytes, "nested", "fused", **NESTED),
    case("bnb-blocks-across-rows", write.bitsandbytes, "f32", "narrow", **NESTED),
    case("bnb-conv1d", write.bitsandbytes, "nested", "conv1d", **NESTED),
    case("bnb-int8", write.bitsandbytes, "f32 int8-outliers", tolerance=ROUNDED, load_in_8bit=True),
    case("bnb-listed-state", write.baichuan_4bit, "nested"),
    ct_case("w4a16", "bf16", W4),
    ct_case("w4a16-asymmetric", "f24+zero", W4 | {"symmetric": False}, dtype=torch.float16),
    ct_case(
        "w3a16-asymmetric",
        "f32+offset",
        W4 | {"num_bits": 3, "symmetric": False},
        dtype=torch.float32,
        tolerance=ROUNDED,
    ),
    ct_case("w8a8", "bf16 int8", W8, PER_TOKEN),
    ct_case("w8a8-static", "bf16", {"strategy": "tensor"}, {"strategy": "tensor"}),
    ct_case("fp8-dynamic", "bf16 float8", W8 | FLOAT, PER_TOKEN | FLOAT),
    ct_case("fp8-short-blocks", "bf16", FLOAT | {"strategy": "block", "block_structure": [128, 128]}),
    case(
        "ct-mixed",
        write.compressed_tensors,
        "bf16",
        groups=[{"weights": W4}, {"targets": ["re:.*down"], "weights": W8}],
    ),
    case("quanto-qint4", write.quanto, "f32+offset", tolerance=ROUNDED, weights="qint4"),
    case("quanto-qint2", write.quanto, "f32+offset", "narrow", tolerance=ROUNDED, weights="qint2"),
    case("quanto-qint8-tied", write.quanto, "bf16", "tied", weights="qint8", exclude=None),
    case("quanto-qfloat8", write.quanto, "bf16", weights="qfloat8"),
    case("fp8", write.fp8, "f32"),
    case("fp8-e8m0", write.fp8, "bf16", block=(32, 64), scale_fmt="ue8m0"),
    *ao_config_cases("int8wo", "f32", ao.Int8WeightOnlyConfig()),
    *ao_config_cases("int8dq", "f32 int8", ao.Int8DynamicActivationInt8WeightConfig()),
    *ao_config_cases("float8wo", "f32", ao.Float8WeightOnlyConfig()),
    *ao_config_cases("intx", "f32", ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    *ao_cases("int4wo", write.torchao_int4, "bf16+offset", tiled=False),
    *ao_cases("int4wo-tiled", write.torchao_int4, "bf16+offset", tiled=True),
]


def random_model(family, dtype):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[family]), dtype=dtype).eval()


def with_weights(model, decoded):
    model = model.float()
    for name, values in decoded.items():
        module = model.get_submodule(name.removesuffix(".weight"))
        module.weight = torch.nn.Parameter((values.T if isinstance(module, Conv1D) else values).detach())
    return model


def mean_kl(expected, logits):
    expected, got = expected.log_softmax(-1), torch.from_numpy(logits).log_softmax(-1)
    return (expected.exp() * (expected - got)).sum(-1).mean()


def describe(matrix):
    inputs = [] if matrix["inputs"] == "float" else [matrix["inputs"]]
    return " ".join([matrix["scales"], *["reordered"] * matrix["reordered"], *inputs])


@pytest.mark.parametrize(("writer", "stored", "family", "dtype", "tolerance"), CASES)
def test_a_checkpoint_decodes_to_its_librarys_values_and_runs(
    programs, tmp_path, writer, stored, family, dtype, tolerance
):
    folder, out = tmp_path / "in", tmp_path / "out.qm"
    decoded = writer(random_model(family, dtype), folder)
    report = programs.json("qpack", folder, out)
    kept = {tensor["name"]: tensor for tensor in report["tensors"] if tensor["scheme"] != "none"}
    assert len(kept) >= 4 and kept.keys() == decoded.keys()

    expected, packed = with_weights(random_model(family, dtype), decoded), Model(out)
    for name, tensor in kept.items():
        assert tensor["scheme"].startswith("kept:") and describe(tensor["matrix"]) == stored
        values = expected.get_parameter(name).detach().numpy()
        np.testing.assert_allclose(
            packed.tensors[name], values, rtol=0, atol=tolerance * abs(values).max(), err_msg=name
        )

    with torch.no_grad():
        logits = expected(torch.tensor([TOKENS])).logits[0]
    assert mean_kl(logits, programs.logits(out, TOKENS)) < 0.002
    assert mean_kl(logits, programs.logits(out, TOKENS, "--step")) < 0.002

    programs.pack(folder, tmp_path / "again.qm", json.loads(programs.run("qinfo", out, "--map")))
    assert (tmp_path / "again.qm").read_bytes() == out.read_bytes()

    # What a rule requantizes is the library's values too.
    programs.pack(folder, out, dict.fromkeys(kept, "bf16"))
    recast = Model(out)
    for name in kept:
        np.testing.assert_allclose(
            recast.tensors[name], packed.tensors[name], rtol=2.0**-8, atol=tolerance, err_msg=name
        )


def test_a_quantized_head_is_exported_untied(programs, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out.qm"
    write.quanto(random_model("tied", torch.float32), folder, weights="qint4", exclude=None)
    programs.run("qpack", folder, out)
    exported = transformers.AutoModelForCausalLM.from_pretrained(programs.export(out, tmp_path / "floats"))
    assert not exported.config.tie_word_embeddings
    with torch.no_grad():
        assert mean_kl(exported(torch.tensor([TOKENS])).logits[0], programs.logits(out, TOKENS)) < 1e-4


def bare_modules(config, shapes):
    """The layers of a checkpoint under their saved names, which transformers would fuse or does not know."""
    torch.manual_seed(0)
    root = torch.nn.Module()
    root.config = SimpleNamespace(to_json_string=lambda: json.dumps(config))
    for name, shape in shapes.items():
        *path, last = name.removesuffix(".weight").split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        is_linear = last.endswith(("_proj", "W_pack"))
        parent.add_module(last, torch.nn.Linear(*shape[::-1], bias=False) if is_linear else torch.nn.Module())
        getattr(parent, last).weight = torch.nn.Parameter(0.1 * torch.randn(shape) + (len(shape) == 1))
    return root


def experts():
    config = llama_config(128, 64, 1, 4, 2, 96, False, 64, 1e4)
    config |= {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    return config, tensor_shapes(config)


def baichuan():
    config = llama_config(128, 192, 1, 4, 4, 96, False, 64, 1e4) | {"model_type": "baichuan"}
    shapes = {
        name: shape
        for name, shape in tensor_shapes(config).items()
        if name[-13:-7] not in ("q_proj", "k_proj", "v_proj")
    }
    return config, shapes | {"model.layers.0.self_attn.W_pack.weight": (3 * 128, 128)}


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        (experts, partial(write.gptq, act_order=True)),
        (experts, partial(write.quanto, weights="qint4")),
        (experts, write.fp8),
        (baichuan, write.baichuan_4bit),
    ],
)
def test_other_families_run_as_their_decoded_floats_do(programs, tmp_path, family, writer):
    decoded = writer(bare_modules(*family()), tmp_path / "in")
    floats = bare_modules(*family())
    write.save_config(floats, tmp_path / "floats", None)
    write.save_state(tmp_path / "floats", floats.state_dict() | decoded)
    for name in ("in", "floats"):
        programs.pack(tmp_path / name, tmp_path / f"{name}.qm", {})
    expected = torch.from_numpy(programs.logits(tmp_path / "floats.qm", TOKENS))
    assert mean_kl(expected, programs.logits(tmp_path / "in.qm", TOKENS)) < 0.002
    assert mean_kl(expected, programs.logits(tmp_path / "in.qm", TOKENS, "--step")) < 0.002
