"""Real configs and tokenizers over weights that are zeros or random, and the rules files in examples/."""

import json
import shutil
from pathlib import Path

import giants
import pytest
import torch
import transformers
from checkpoints import llama_config, write_header, write_random_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"
IN_TRANSFORMERS = ["gemma-3-4b-it", "llama-3.2-3b-instruct", "mixtral-8x7b", "opt-125m", "qwen2.5-7b-instruct"]
IN_TRANSFORMERS += ["qwen3-0.6b", "qwen3-30b-a3b"]


def read_config(data_dir, name):
    return json.loads((data_dir / "models" / name / "config.json").read_text())


def schemes(report):
    return {name: scheme for name, scheme in report["quantization_map"].items() if scheme != "none"}


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_a_real_config_implies_the_tensors_that_transformers_makes(programs, data_dir, tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(data_dir / "models" / name)
    kind = transformers.AutoModelForImageTextToText if "gemma" in name else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    write_header(
        tmp_path, read_config(data_dir, name), {key: tuple(value.shape) for key, value in model.named_parameters()}
    )
    plan = programs.json("qpack", tmp_path, "--dry-run")
    assert plan["parameters"] == model.num_parameters()
    assert 4.5 <= plan["bits_per_weight"] < 6.1


def test_hunyuan_image_plans_from_its_real_config(programs, data_dir, tmp_path):
    write_header(tmp_path, read_config(data_dir, "hunyuanimage-3-instruct-distil"), giants.hunyuan_image()[1])
    plan = programs.json("qpack", tmp_path, "--dry-run", "-q", "int4wo-128")
    assert sum("experts" in name for name in schemes(plan)) == 32 * 64 * 2


def test_baichuan_2_chats_in_its_own_format(programs, data_dir, tmp_path):
    config = read_config(data_dir, "baichuan2-7b") | llama_config(8, 8, 1, 2, 2, 125696, False, 64, 1e4)
    layer = {"self_attn.W_pack": (24, 8), "input_layernorm": (8,), "post_attention_layernorm": (8,)}
    layer |= dict.fromkeys(["self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], (8, 8))
    shapes = giants.named("model.layers.0.", layer)
    shapes |= giants.named("", {"model.embed_tokens": (125696, 8), "model.norm": (8,), "lm_head": (125696, 8)})
    folder = shutil.copytree(
        data_dir / "models/baichuan2-7b", tmp_path / "Baichuan2-7B-Chat", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    write_random_checkpoint(folder, config | {"model_type": "baichuan"}, shapes)
    programs.run("qpack", folder, tmp_path / "model.qm", "--map", EXAMPLES / "baichuan2.json")
    text = programs.json("qrun", tmp_path / "model.qm", "--tokenize", "--raw", "-p", "你好")
    assert programs.json("qrun", tmp_path / "model.qm", "-p", "你好", "-n", 2)["prompt_tokens"] == [195, *text, 196]


@pytest.mark.parametrize(
    ("rules", "family", "expected"),
    [
        ("opt-mlp", "opt", {"int4wo-128-hqq": 2 * 2}),
        ("aria", "aria", {"int8wo": 2 * 9 + 1}),
        ("aria", "aria_fused", {"int8wo": 2 * 9 + 1}),
        ("baichuan2", "baichuan2_13b", {"nf4": 2 * 5}),
        ("hunyuan-quantization_map", "hunyuan_image", {"int8wo": 4, "qint4": 4}),
    ],
)
def test_an_example_reaches_its_modules_and_no_others(programs, tiny_checkpoints, tmp_path, rules, family, expected):
    report = programs.json(
        "qpack", tiny_checkpoints / family, tmp_path / "model.qm", "--map", EXAMPLES / f"{rules}.json"
    )
    found = list(schemes(report).values())
    assert {scheme: found.count(scheme) for scheme in found} == expected
    assert len(programs.json("qrun", tmp_path / "model.qm", "--tokens", "5,6", "-n", 1)["tokens"]) == 1


def test_the_awq_example_takes_either_layout_of_llama(programs, tiny_checkpoints):
    flags = ["--dry-run", "--map", EXAMPLES / "awq.json"]
    plans = [programs.json("qpack", tiny_checkpoints / name, *flags) for name in ("llama", "meta")]
    assert list(schemes(plans[0]).values()) == list(schemes(plans[1]).values())
