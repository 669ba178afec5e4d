"""Fixtures of the reference tests, which compare the three programs with the original libraries."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import real_inputs
from checkpoints import llama_config, write_random_checkpoint
from programs import Programs


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("QPACK_BUILD", "build")).resolve()


@pytest.fixture(scope="session")
def programs(build_dir):
    return Programs(build_dir / "bin")


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("QPACK_TEST_DATA"):
        pytest.skip("QPACK_TEST_DATA does not name the folder of public test data")
    return Path(os.environ["QPACK_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_checkpoints(build_dir, tmp_path_factory):
    """The unit tests' tiny models, each in the folder of its name."""
    folder = tmp_path_factory.mktemp("tiny")
    subprocess.run([build_dir / "tests/tools/write_tiny_models", folder], check=True, cwd=Path(__file__).parents[2])
    return folder


@pytest.fixture(scope="session")
def real_model():
    return real_inputs.real_model


@pytest.fixture(scope="session")
def pack_tokenizer(programs, tmp_path_factory):
    def pack(tokenizer_json):
        folder = write_random_checkpoint(tmp_path_factory.mktemp("carrier"), llama_config(2, 2, 1, 1, 1, 2, True, 2, 2))
        shutil.copy(tokenizer_json, folder / "tokenizer.json")
        programs.pack(folder, folder / "model.qm", "none")
        return folder / "model.qm"

    return pack


@pytest.fixture(scope="session")
def tokenize(programs):
    def encode(model, text):
        data = text.encode() if isinstance(text, str) else text
        return json.loads(programs.run("qrun", model, "--tokenize", "--raw", input=data))

    return encode


def pytest_unconfigure(config):
    stats = config.pluginmanager.get_plugin("terminalreporter").stats
    passed, failed, errors, skipped = (len(stats.get(kind, [])) for kind in ("passed", "failed", "error", "skipped"))
    print(f"{passed} passed, {failed + errors} failed, {skipped} skipped")
