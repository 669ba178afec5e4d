"""The real models that tests and benchmarks download, and a text that is unlike WikiText-2."""

import functools
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import constants, snapshot_download

# The environment may set a timeout that stands for "never", and httpcore2 overflows on one of more than 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 60 * 60)

REAL_MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
ALL_MODELS = REAL_MODELS | {"smollm3": "HuggingFaceTB/SmolLM3-3B"}  # too large for the tests
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
WIKI_TRAIN, WIKI_TEST = "wikitext2/wiki.train.head1M.txt", "wikitext2/wiki.test.raw"


@functools.cache
def real_model(name):
    return Path(snapshot_download(ALL_MODELS[name], allow_patterns=MODEL_FILES))


def write_manual(path):
    """The Python language reference, as the interpreter's help() has it: technical prose, grammar and code."""
    path.write_text("\n".join(topics.values()), encoding="utf-8")
    return path
