"""Whatever way PyTorch saves a model, it packs to the very file that its safetensors twin packs to."""

import json

import pytest
import torch
from checkpoints import llama_config, tensor_shapes
from safetensors.torch import save_file

CONFIG = llama_config(72, 200, 2, 6, 2, 301, True, 64, 1e4)


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in tensor_shapes(CONFIG).items()}
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


def pack(programs, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "params.json").write_text('{"dim": 72}')
    programs.pack(folder, folder / "model.qm", "int4wo-32")
    return (folder / "model.qm").read_bytes()


@pytest.fixture(scope="module")
def twin(programs, state, tmp_path_factory):
    folder = tmp_path_factory.mktemp("twin")
    save_file({name: tensor.clone() for name, tensor in state.items()}, folder / "model.safetensors")
    return pack(programs, folder)


def transposed(state):
    return {name: tensor.t().contiguous().t() for name, tensor in state.items()}


def in_one_storage(state):
    pieces = torch.cat([tensor.flatten() for tensor in state.values()]).split([t.numel() for t in state.values()])
    return {name: piece.view_as(tensor) for (name, tensor), piece in zip(state.items(), pieces, strict=True)}


def nested_parameters(state):
    parameters = {name: torch.nn.Parameter(tensor) for name, tensor in state.items()}
    return {"epoch": 3, "optimizer": {"momentum": torch.ones(5)}, "state_dict": parameters}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("arrange", "protocol"), [(dict, 2), (transposed, 3), (in_one_storage, 4), (nested_parameters, 5)]
)
def test_one_file(programs, state, twin, tmp_path, zipped, arrange, protocol):
    path = tmp_path / "pytorch_model.bin"
    torch.save(arrange(state), path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert pack(programs, tmp_path) == twin


def test_shards_of_both_formats_and_the_export_of_params(programs, state, twin, tmp_path):
    weight_map = {name: f"pytorch_model-{i % 3}.bin" for i, name in enumerate(state)}
    for i, shard in enumerate(sorted(set(weight_map.values()))):
        part = {name: tensor for name, tensor in state.items() if weight_map[name] == shard}
        torch.save(part, tmp_path / shard, _use_new_zipfile_serialization=i > 0)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert pack(programs, tmp_path) == twin
    exported = programs.export(tmp_path / "model.qm", tmp_path / "export")
    assert (exported / "params.json").read_text() == (tmp_path / "params.json").read_text()
