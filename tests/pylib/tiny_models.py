"""The unit tests' tiny models (tests/support/tiny_model.c), and the logits that are recorded for them."""

import json
from pathlib import Path

import numpy as np
import torch

DATA = Path(__file__).resolve().parents[1] / "data"
PROMPT = [(i * i + 7 * i + 300) % 301 for i in range(150)]  # tiny_prompt()
EVERY = 21  # of the positions, only each 21st is kept

# transformers cannot load these. docs/models.md says what recorded their tensors and logits.
FOREIGN = {"baichuan_7b", "baichuan_13b", "baichuan2_7b", "baichuan2_13b", "hunyuan_image"}
FOREIGN |= {"aria_original", "meta", "gpt_fast"}
FAMILIES = sorted(path.stem for path in (DATA / "families").glob("*.json"))
IN_TRANSFORMERS = [name for name in FAMILIES if name not in FOREIGN]


def config_of(name):
    return json.loads((DATA / f"families/{name}.json").read_text())["config"]


def record_tensors(name, shapes):
    lines = ",\n".join(f'  "{tensor}": {list(shape)}' for tensor, shape in sorted(shapes.items()))
    text = f'{{"config": {json.dumps(config_of(name))},\n "tensors": {{\n{lines}}}}}\n'
    (DATA / f"families/{name}.json").write_text(text)


@torch.no_grad()
def kept_logits(run):
    """Each row comes from a text that ends there, as in generating: LongRoPE depends on the text's length."""
    return np.stack([run(torch.tensor([PROMPT[: end + 1]]))[0, -1].numpy() for end in range(0, len(PROMPT), EVERY)])


def logits_path(name):
    return DATA / f"logits/{name}.f32"
