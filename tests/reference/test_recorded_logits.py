"""The tensors and logits that the unit tests are held to are transformers'. Set QPACK_RECORD=1 to write them anew."""

import json
import os
import shutil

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
def checkpoints(request, tmp_path_factory):
    for name in tiny_models.IN_TRANSFORMERS if os.environ.get("QPACK_RECORD") else []:
        record_tensors(name, tmp_path_factory.mktemp(name))
    return request.getfixturevalue("tiny_checkpoints")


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
    truth, other = expected.log_softmax(-1), torch.from_numpy(logits).log_softmax(-1)
    assert (truth.exp() * (truth - other)).sum(-1).max() < 2e-3  # the promise for the mean, at every position


def test_the_whole_text_chooses_the_table_of_longrope(programs, checkpoints, tmp_path):
    """qrun feeds it in parts, of which the first would pass for a short text."""
    folder = shutil.copytree(checkpoints / "phi3", tmp_path / "phi3")
    lengths = {"original_max_position_embeddings": 520, "max_position_embeddings": 700}
    (folder / "config.json").write_text(json.dumps(tiny_models.config_of("phi3") | lengths))
    programs.pack(folder, tmp_path / "model.qm", "none")
    with torch.no_grad():
        expected = load(folder)(torch.tensor([4 * tiny_models.PROMPT])).logits[0]
    logits = programs.logits(tmp_path / "model.qm", 4 * tiny_models.PROMPT, "--kv-cache", "f32")
    np.testing.assert_allclose(logits, expected.numpy(), atol=5e-4)


def split_as_meta_does(tensors, shard, shards):
    def axis(name):
        return 1 if name.endswith(("wo.weight", "w2.weight", "tok_embeddings.weight")) else 0

    return {
        name: values.tensor_split(shards, axis(name))[shard].clone() if values.dim() == 2 else values
        for name, values in tensors.items()
    }


@pytest.mark.parametrize(
    ("name", "files"), [("meta", ["consolidated.00.pth", "consolidated.01.pth"]), ("gpt_fast", ["model.pth"])]
)
def test_pickles_with_a_params_json_give_the_recorded_logits(programs, checkpoints, tmp_path, name, files):
    tensors = {
        key: torch.from_numpy(values) for key, values in load_file(checkpoints / name / "model.safetensors").items()
    }
    for key in ("tok_embeddings.weight", "output.weight"):  # shards need an even vocabulary
        tensors[key] = torch.cat([tensors[key], tensors[key][:1]])
    for shard, file in enumerate(files):
        torch.save(split_as_meta_does(tensors, shard, len(files)), tmp_path / file)
    params = {
        "dim": 72,
        "n_layers": 2,
        "n_heads": 6,
        "n_kv_heads": 2,
        "norm_eps": 1e-3,
        "rope_theta": 500,
        "vocab_size": -1,
    }
    (tmp_path / "params.json").write_text(json.dumps(params))
    programs.pack(tmp_path, tmp_path / "model.qm", "none")
    logits = programs.logits(tmp_path / "model.qm", tiny_models.PROMPT, "--kv-cache", "f32")[:: tiny_models.EVERY, :-1]
    np.testing.assert_allclose(logits.ravel(), np.fromfile(tiny_models.logits_path(name), np.float32), atol=2e-4)
