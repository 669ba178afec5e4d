"""The tensors and logits that the unit tests are held to are transformers'. Set QPACK_RECORD=1 to write them anew."""

import os
import subprocess

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from safetensors.numpy import load_file


def model_class(config):
    is_multimodal = "text_config" in config.sub_configs
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def load(folder):
    kind = model_class(transformers.AutoConfig.from_pretrained(folder))
    model, gaps = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not gaps["missing_keys"]
    return model


def record_tensors(name, folder):
    config = transformers.AutoConfig.for_model(**tiny_models.config_of(name))
    model_class(config).from_config(config).save_pretrained(folder, save_original_format=not name.endswith("_fused"))
    tiny_models.record_tensors(
        name, {key: value.shape for key, value in load_file(folder / "model.safetensors").items()}
    )


@pytest.fixture(scope="module")
def checkpoints(build_dir, tmp_path_factory):
    for name in tiny_models.IN_TRANSFORMERS if os.environ.get("QPACK_RECORD") else []:
        record_tensors(name, tmp_path_factory.mktemp(name))
    folder = tmp_path_factory.mktemp("tiny")
    subprocess.run([build_dir / "tests/tools/write_tiny_models", folder], check=True, cwd=tiny_models.DATA.parents[1])
    return folder


@pytest.mark.parametrize("name", ["llama", "tied_llama", "gpt2", *tiny_models.IN_TRANSFORMERS])
def test_recorded_logits_are_those_of_transformers(checkpoints, name):
    model = load(checkpoints / name)
    logits = tiny_models.kept_logits(lambda tokens: model(tokens).logits)
    if os.environ.get("QPACK_RECORD"):
        logits.tofile(tiny_models.logits_path(name))
    np.testing.assert_allclose(np.fromfile(tiny_models.logits_path(name), np.float32), logits.ravel(), atol=1e-4)


@pytest.mark.parametrize("name", tiny_models.IN_TRANSFORMERS)
def test_transformers_runs_the_export_of_awq_as_qrun_runs_the_file(programs, checkpoints, tmp_path, name):
    packed = tmp_path / "model.qm"
    programs.run("qpack", checkpoints / name, packed, "-q", "awq-uint4-32", "--calib-tokens", 320)
    with torch.no_grad():
        expected = load(programs.export(packed, tmp_path / "export"))(torch.tensor([tiny_models.PROMPT])).logits[0]
    logits = programs.logits(packed, tiny_models.PROMPT, "--kv-cache", "f32")
    assert np.median(np.abs(logits - expected.numpy()).max(axis=1)) < 0.02
