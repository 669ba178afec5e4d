"""The logits that the unit tests are held to are transformers'. Set QPACK_RECORD=1 to write them anew."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

RECORDED = Path(__file__).parents[1] / "data/logits"
PROMPT = [(i * i + 7 * i + 300) % 301 for i in range(150)]  # tiny_prompt() in tests/support/tiny_model.c
EVERY = 21  # of the positions, only each 21st is kept


@pytest.mark.parametrize("name", ["llama", "tied_llama", "gpt2"])
def test_recorded_logits_are_those_of_transformers(build_dir, tmp_path, name):
    subprocess.run([build_dir / "tests/tools/write_tiny_models", tmp_path], check=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0, ::EVERY].numpy()
    if os.environ.get("QPACK_RECORD"):
        logits.tofile(RECORDED / f"{name}.f32")
    np.testing.assert_allclose(np.fromfile(RECORDED / f"{name}.f32", np.float32), logits.ravel(), atol=1e-4)
