"""A fixture for the tests that run other libraries' quantized layers. A module gets it by importing it."""

import gc
from types import SimpleNamespace

import pytest
import torch
from optimum.quanto.library.extensions.cpp import ext as quanto_extension


def quanto_unpack(packed, bits):
    """The library's own Python, which it registers for every device that has no compiled kernel."""
    return torch.ops.quanto.unpack.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.Meta), packed, bits)


@pytest.fixture(scope="module", autouse=True)
def quick_loaders():
    """Spares quanto's C++ build, and GPTQModel's compiling and garbage collection."""
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setattr(quanto_extension, "_lib", SimpleNamespace(unpack=quanto_unpack))
        patch.setattr(gc, "collect", lambda *_: 0)
        yield
