"""Each command of qpack, qrun or qinfo in the manual runs as it is written. Tiny models stand in for the named ones."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from checkpoints import llama_config, write_random_checkpoint

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
STAND_INS = {"opt-125m": "opt", "Aria": "aria", "Baichuan2-7B-Chat": "baichuan2_7b", "HunyuanImage-3": "hunyuan_image"}
SAMPLE = (ROOT / "tests/data/sample.txt").read_text()
TOKENIZER = ROOT / "tests/data/tokenizer/byte_level.json"


def commands(page):
    """Not the synopses, which have brackets, nor what a command is shown to print."""
    found = re.findall(r"^    ((?:echo .*\| |build/bin/)?q(?:pack|run|info) .*)", page.read_text(), re.MULTILINE)
    return [command for command in found if "[--" not in command]


def tiny_chat_model(folder):
    write_random_checkpoint(folder, llama_config(64, 96, 2, 2, 1, 400, True, 700, 1e4))
    shutil.copy(TOKENIZER, folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return folder


def add_byte_tokenizer(folder):
    description = json.loads(TOKENIZER.read_text())
    vocabulary = {token: number for token, number in description["model"]["vocab"].items() if number < 259}
    description["model"] |= {"vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(description))


@pytest.fixture(params=["tiny", pytest.param("smollm2", marks=pytest.mark.slow)])
def desk(request, programs, tiny_checkpoints, real_model, tmp_path):
    """A folder with every file that the manual takes for granted."""
    model = tiny_chat_model(tmp_path / "tiny") if request.param == "tiny" else real_model(request.param)
    (tmp_path / "build").mkdir()
    links = dict.fromkeys(["model", "build/SmolLM2-135M-Instruct", "Llama-3.1-8B-Instruct"], model)
    for name, target in (links | {"build/bin": programs.bin_dir, "examples": ROOT / "examples"}).items():
        (tmp_path / name).symlink_to(target)
    for name, family in STAND_INS.items():
        add_byte_tokenizer(shutil.copytree(tiny_checkpoints / family, tmp_path / name))
    for name, text in {"text.txt": SAMPLE, "other.txt": SAMPLE[::-1], "question.txt": "Why?"}.items():
        (tmp_path / name).write_text(text)
    shutil.copy(ROOT / "examples/mlp-only.json", tmp_path / "rules.json")
    programs.pack(model, tmp_path / "original.qm", "none")
    programs.pack(model, tmp_path / "model.qm", "uintx-4-32")
    for name in ("model-GPTQ", "Llama-3.1-8B-Instruct-GPTQ"):
        programs.run("qinfo", tmp_path / "model.qm", "--export", tmp_path / name, "--as", "gptq")
    return tmp_path


def test_every_command_runs(programs, desk):
    environment = os.environ | {"PATH": f"{programs.bin_dir}:{os.environ['PATH']}"}
    written = [command for page in PAGES for command in commands(page)]
    assert len(written) > 40
    for command in written:
        done = subprocess.run(
            command, shell=True, cwd=desk, env=environment, input=b"Hello\n", capture_output=True, check=False
        )
        assert done.returncode == 0, f"{command}: {done.stderr.decode()}"
