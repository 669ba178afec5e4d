"""Writes the small files beside it with PyTorch, for tests/unit/test_torch_files.c and test_meta_layout.c.

Each .safetensors file holds what the PyTorch files of its name must read as.
"""

import argparse
import collections
import io
import os
import zipfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_

HERE = Path(__file__).parent


def save_twin(tensors, name):
    save_file({key: value.detach().contiguous().clone() for key, value in tensors.items()}, HERE / name)


def awkward_tensors():
    base = torch.randn(4, 6)
    with_attribute, parameter_with_attribute = torch.randn(2), torch.nn.Parameter(torch.randn(2))
    with_attribute.note = parameter_with_attribute.note = "kept by a training script"
    return {
        "base": base,
        "alias": base,
        "rows": base[1:3],
        "columns": base[:, 2:5],
        "transposed": torch.randn(3, 5).bfloat16().t(),
        "permuted": torch.randn(2, 3, 4).half().permute(2, 0, 1)[1:],
        "expanded": torch.arange(3).expand(2, 3),
        "scalar": base[3, 5],
        "empty": torch.zeros(0, 3),
        "mask": base > 0,
        "v3": torch.arange(300, 306).to(torch.uint16)[2:],
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "with_attribute": with_attribute,
        "parameter_with_attribute": parameter_with_attribute,
    }


def record_formats():
    tensors = awkward_tensors()
    save_twin(tensors, "awkward.safetensors")
    state = collections.OrderedDict(tensors, step=7)
    state._metadata = {"": {"version": 1}}
    plain_data = [None, True, -1, 300, -70000, 1 << 40, 1 << 70, 0.5, "é", b"\0\xff", bytearray(b"a"), {1}, (1, 2, 3)]
    plain_data += [frozenset([2]), 1j, torch.Size([2]), torch.device("cpu"), torch.float16]
    training = {"best_loss": torch.tensor(1.5), "optimizer": {0: torch.randn(5)}, "plain": plain_data}
    torch.save(state, HERE / "awkward.zip2.pt")
    torch.save({**training, "state_dict": state}, HERE / "awkward.zip4.pt", pickle_protocol=4)
    older = {"_use_new_zipfile_serialization": False}
    torch.save({**training, "model": state}, HERE / "awkward.older2.pt", **older)
    torch.save({**training, "model": state}, HERE / "awkward.older5.pt", pickle_protocol=5, **older)
    with mock.patch("zipfile.ZIP64_LIMIT", 0):  # every size and offset then has the form that it has beyond 4 GB
        rezip(HERE / "awkward.zip2.pt", "awkward.zip64.pt", zipfile.ZIP_STORED)


def rezip(source, name, method):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(HERE / name, "w") as new:
        for entry in old.namelist():
            new.writestr(zipfile.ZipInfo(entry), old.read(entry), method)


class Command:
    def __reduce__(self):
        return os.system, ("true",)


def record_refused():
    one = {"a": torch.ones(1)}
    linear = torch.nn.Linear(2, 2, bias=False)
    torch.save(linear, HERE / "refused.module.pt")
    torch.save({**one, "b": Command()}, HERE / "refused.command.pt", _use_new_zipfile_serialization=False)
    torch.save({"model": one, "args": argparse.Namespace()}, HERE / "refused.namespace.pt", pickle_protocol=4)
    torch.save({"a": torch.ones(1, dtype=torch.complex64).conj()}, HERE / "refused.conjugated.pt")
    torch.save({"a": torch.ones(1).expand(1 << 30)}, HERE / "refused.expanded.pt")
    torch.save([torch.ones(1)], HERE / "refused.list.pt")
    torch.save({"loss": torch.ones(1), "net": one}, HERE / "refused.two_levels.pt")
    with mock.patch("sys.byteorder", "big"):
        torch.save(one, HERE / "refused.big_zip.pt")
        torch.save(one, HERE / "refused.big_older.pt", _use_new_zipfile_serialization=False)
    torch.save(one, saved := io.BytesIO())
    rezip(saved, "refused.deflated.pt", zipfile.ZIP_DEFLATED)


def record_llama():
    """Width 8 in four heads, two of keys. With each shape goes the axis along which Meta's code splits it."""
    layout = {
        "tok_embeddings.weight": ((10, 8), None),
        "layers.0.attention.wq.weight": ((8, 8), 0),
        "layers.0.attention.wk.weight": ((4, 8), 0),
        "layers.0.attention.wv.weight": ((4, 8), 0),
        "layers.0.attention.wo.weight": ((8, 8), 1),
        "layers.0.feed_forward.w1.weight": ((6, 8), 0),
        "layers.0.feed_forward.w2.weight": ((8, 6), 1),
        "layers.0.feed_forward.w3.weight": ((6, 8), 0),
        "layers.0.attention_norm.weight": ((8,), None),
        "layers.0.ffn_norm.weight": ((8,), None),
        "norm.weight": ((8,), None),
        "output.weight": ((10, 8), 0),
        "rope.freqs": ((1,), None),
    }
    whole = {name: torch.randn(shape).bfloat16() for name, (shape, _) in layout.items()}
    save_twin(whole, "llama.safetensors")
    for release, embedding_axis in [("llama2", 1), ("llama3", 0)]:
        axes = {name: axis for name, (_, axis) in layout.items()} | {"tok_embeddings.weight": embedding_axis}
        for shard in range(2):
            pieces = {k: v if axes[k] is None else v.chunk(2, axes[k])[shard].clone() for k, v in whole.items()}
            torch.save(pieces, HERE / f"{release}.{shard}.pt")
    model_args = {"dim": 8, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "max_seq_len": 256, "dropout": 0.0}
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in whole.items()}
    torch.save({"model": compiled, "model_args": model_args, "loss": torch.tensor(1.0)}, HERE / "llama.stories.pt")


def record_torchao():
    model = torch.nn.Sequential(torch.nn.Linear(8, 2, bias=False))
    quantize_(model, Int8WeightOnlyConfig())
    torch.save(model.state_dict(), HERE / "torchao.pt")
    save_twin({"0.weight": model[0].weight.dequantize()}, "torchao.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    record_formats()
    record_refused()
    record_llama()
    record_torchao()
