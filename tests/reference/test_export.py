"""Each export opens in its own library, and computes there what the file's decoded weights do."""

import json

import pytest
import torch
import transformers
from optimum.quanto import QuantizedModelForCausalLM
from quick_libraries import quick_loaders  # noqa: F401
from safetensors.torch import load_file, save_file

TOKENS = [(i * i + 7 * i + 3) % 160 for i in range(24)]
F16_WEIGHTS = 2**-9  # GPTQModel rounds each decoded weight to f16, by up to 2^-11 of it
SIZES = {"vocab_size": 160, "hidden_size": 192, "num_hidden_layers": 2, "num_attention_heads": 6}
LLAMA = SIZES | {"intermediate_size": 256, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
}
CONFIGS = {
    "llama": ("llama", LLAMA | {"attention_bias": True}),
    "tied": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "ragged": ("llama", LLAMA | {"hidden_size": 72, "intermediate_size": 45}),
    "phi3": ("phi3", LLAMA),  # one matrix for the gate and its partner
    "gpt2": ("gpt2", SIZES | {"bos_token_id": 1, "eos_token_id": 2}),
    "opt": ("opt", SIZES | {"ffn_dim": 256, "word_embed_proj_dim": 64, "do_layer_norm_before": False}),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 3}),
    "qwen3_moe": ("qwen3_moe", LLAMA | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}),
    "gemma3": ("gemma3", {"text_config": LLAMA | {"head_dim": 32}, "vision_config": VISION, "mm_tokens_per_image": 4}),
}


def mixed(default, other):
    """With a head like the layers, one layer of another scheme, and one in floats."""
    return {"_default": default, "lm_head": default, "*.0.mlp.down_proj": other, "*.1.self_attn.o_proj": None}


CASES = [
    *[("compressed-tensors", "tied", scheme) for scheme in ("uintx-3-128", "int8wo", "codebook-6-32")],
    ("compressed-tensors", "llama", mixed("uintx-4-64", "float8wo")),
    ("compressed-tensors", "ragged", "uintx-5"),
    *[("compressed-tensors", model, "uintx-4-32") for model in ("phi3", "opt", "gemma3")],
    ("compressed-tensors", "mixtral", {"_default": "uintx-8-64", "*.experts.*": "intx-4-128"}),
    ("compressed-tensors", "qwen3_moe", "float8wo"),
    ("bitsandbytes", "tied", "nf4-128"),
    ("bitsandbytes", "llama", mixed("fp4", "nf4-32-single")),
    *[("bitsandbytes", model, "nf4") for model in ("phi3", "gpt2", "opt", "gemma3")],
    ("bitsandbytes", "mixtral", {"_default": "nf4", "*.experts.*": None}),
    *[("gptq", "tied", scheme) for scheme in ("uintx-2-32", "uintx-3-128", "int8wo")],
    ("gptq", "llama", mixed("uintx-4-64", "intx-4")),
    ("gptq", "gemma3", "uintx-4-64"),
    ("awq", "llama", mixed("uintx-4-64", "intx-4")),
    ("awq", "tied", "awq-uint4-128"),
    ("awq", "opt", "uintx-4-64"),
    *[("quanto", "tied", scheme) for scheme in ("float8wo", "uintx-4")],
    ("quanto", "llama", mixed("qint4", "int8wo")),
    *[("quanto", model, "qint2") for model in ("ragged", "opt")],
]
ROUNDING_CASES = [
    *[("compressed-tensors", "llama", scheme) for scheme in ("int8dq", "intxdq-4-32-asym", "float8dq-row")],
    ("bitsandbytes", "tied", "llm-int8"),
    ("bitsandbytes", "gpt2", "int8dq"),
]

torch.set_grad_enabled(False)


def model_class(config):
    is_multimodal = "text_config" in config.sub_configs
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    torch.manual_seed(0)
    for name, (family, settings) in CONFIGS.items():
        config = transformers.AutoConfig.for_model(family, **settings)
        model = model_class(config).from_config(config, dtype=torch.bfloat16)
        for key, values in model.named_parameters():
            values.normal_(float(values.ndim == 1 and "bias" not in key), 0.08)
            if "down_proj" in key:
                values[..., 1, :] = 0  # groups whose scale is 0
        model.save_pretrained(folder / name)
    return folder


def load(folder, target, dtype=torch.float32):
    if target == "quanto":
        return QuantizedModelForCausalLM.from_pretrained(folder)
    kind = model_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, dtype=dtype, device_map="cpu", output_loading_info=True)
    assert not any(report.values())
    return model


def export(programs, packed, target):
    folder = packed.with_name(f"{packed.stem}-{target}")
    programs.run("qinfo", packed, "--export", folder, "--as", target)
    return folder


def relative_error(model, reference):
    logits, truth = (each(torch.tensor([TOKENS])).logits for each in (model, reference))
    return ((logits - truth).norm() / truth.norm()).item()


@pytest.fixture
def models(programs, sources, tmp_path, target, model, rules):
    """The export as its library loads it, and the decoded weights in plain transformers."""
    programs.pack(sources / model, tmp_path / "model.qm", rules)
    return [load(export(programs, tmp_path / "model.qm", form), form) for form in (target, "float")]


@pytest.mark.parametrize(("target", "model", "rules"), CASES, ids=str)
def test_its_loader_gives_our_logits(models, target):
    assert relative_error(*models) < (F16_WEIGHTS if target in ("gptq", "awq") else 1e-5)


@pytest.mark.parametrize(("target", "model", "rules"), ROUNDING_CASES, ids=str)
def test_its_loader_has_our_weights_and_rounds_the_inputs(models, target, model, rules):
    assert 0.005 < relative_error(*models) < (0.15 if "float8" in rules else 0.05)
    name = "transformer.h.1.mlp.c_proj" if model == "gpt2" else "model.layers.1.mlp.down_proj"
    theirs, ours = (each.get_submodule(name) for each in models)
    weight = theirs.state.CB * (theirs.state.SCB[:, None] / 127) if target == "bitsandbytes" else theirs.weight
    assert torch.equal(weight, ours.weight.T if model == "gpt2" else ours.weight)


@pytest.mark.parametrize("target", ["compressed-tensors", "awq", "gptq"])
def test_it_loads_in_the_models_own_dtype(programs, sources, tmp_path, target):
    programs.pack(sources / "llama", tmp_path / "model.qm", "uintx-4-64")
    model = load(export(programs, tmp_path / "model.qm", target), target, dtype="auto")
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert relative_error(model, load(export(programs, tmp_path / "model.qm", "float"), "float")) < 0.05


def test_gptq_keeps_an_imported_act_order_and_zero_points_of_0(programs, sources, tmp_path):
    programs.pack(sources / "tied", tmp_path / "model.qm", "uintx-4-64")
    source = export(programs, tmp_path / "model.qm", "gptq")
    tensors, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    for name, values in tensors.items():
        if name.endswith("g_idx"):
            tensors[name] = values[torch.arange(len(values)) * 35 % len(values)]
        if name.endswith("qzeros"):
            values[0, 0] = 0
    save_file(tensors, source / "model.safetensors")
    config["quantization_config"] |= {"desc_act": True, "checkpoint_format": "gptq_v2"}
    (source / "config.json").write_text(json.dumps(config))
    (source / "quantize_config.json").unlink()
    programs.run("qpack", source, tmp_path / "imported.qm")
    exported = export(programs, tmp_path / "imported.qm", "gptq")
    again = load_file(exported / "model.safetensors")
    assert all(torch.equal(again[name], tensors[name]) for name in tensors if name.endswith(("qweight", "g_idx")))
    model = load(exported, "gptq")
    assert relative_error(model, load(source, "gptq")) == 0
    assert relative_error(model, load(export(programs, tmp_path / "imported.qm", "float"), "float")) < F16_WEIGHTS


def same_tensors(first, second):
    first, second = (load_file(folder / "model.safetensors") for folder in (first, second))
    return first.keys() == second.keys() and all(
        torch.equal(first[name].double(), second[name].double()) for name in first
    )


@pytest.mark.parametrize(("target", "model", "rules"), CASES + ROUNDING_CASES, ids=str)
def test_importing_it_gives_the_same_codes(programs, sources, tmp_path, target, model, rules):
    packed, imported = tmp_path / "model.qm", tmp_path / "imported.qm"
    programs.pack(sources / model, packed, rules)
    exported = export(programs, packed, target)
    programs.run("qpack", exported, imported)
    assert same_tensors(exported, export(programs, imported, target))
    floats = export(programs, imported, "float")
    assert same_tensors(floats, export(programs, packed, "float"))
    assert "quantization_config" not in json.loads((floats / "config.json").read_text())
