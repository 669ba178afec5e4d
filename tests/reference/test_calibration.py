"""Calibration, AWQ and the quality figures against transformers, on real models."""

import functools
import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoints import llama_config, write_random_checkpoint
from real_inputs import REAL_MODELS, write_manual
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

PAGE = Path(__file__).resolve().parents[2] / "docs/calibration.md"
SAMPLE = Path(__file__).parents[1] / "data/sample.txt"
CHUNKS, CHUNK_TOKENS = 2, 512

torch.set_grad_enabled(False)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def documented_collector():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    return names["save_activations"]


def mean_kl(truth, other):
    return (truth.exp() * (truth - other)).sum(-1).mean().item()


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    return write_manual(tmp_path_factory.mktemp("text") / "manual.txt")


@pytest.fixture(scope="module")
def packed(programs, real_model, tmp_path_factory):
    @functools.cache
    def pack(name, scheme, *flags):
        path = tmp_path_factory.mktemp("packed") / "model.qm"
        programs.run("qpack", real_model(name), path, "-q", scheme, *flags)
        return path

    return pack


@pytest.fixture(scope="module")
def score(programs, packed, manual):
    @functools.cache
    def measure(name, path):
        flags = ["--reference", packed(name, "none"), "--chunks", CHUNKS]
        return programs.json("qrun", path, "--perplexity", manual, *flags)

    return measure


@pytest.mark.slow
def test_a_search_for_a_size_beats_the_default_and_keeps_the_kl_bound(programs, real_model, packed, score, tmp_path):
    default, path = packed("gpt2", "codebook"), tmp_path / "model.qm"
    size = int(0.9 * default.stat().st_size)
    programs.run("qpack", real_model("gpt2"), path, "--size", size, "--calib", SAMPLE, "--calib-tokens", 1024)
    assert 0.999 * size < path.stat().st_size <= size
    assert score("gpt2", path)["mean_kl"] < score("gpt2", default)["mean_kl"]
    tokens = AutoTokenizer.from_pretrained(real_model("gpt2"))(SAMPLE.read_text()).input_ids[:200]
    truth = load(programs.export(path, tmp_path / "export"))(torch.tensor([tokens])).logits[0, 149:]
    logits = torch.from_numpy(programs.logits(path, tokens, "--prefill", 150, "--step"))
    assert mean_kl(truth.double().log_softmax(-1), logits.double().log_softmax(-1)) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_awq_pays_and_its_figures_equal_those_of_transformers(
    programs, real_model, packed, score, manual, tmp_path, name
):
    path = packed(name, "awq-uint4-128", "--calib", SAMPLE, "--eval", manual, "--chunks", CHUNKS)
    ids = AutoTokenizer.from_pretrained(real_model(name))(manual.read_text()).input_ids
    chunks = torch.tensor(ids[: CHUNKS * CHUNK_TOKENS]).view(CHUNKS, -1)
    truth, own = (
        load(folder)(chunks).logits[:, CHUNK_TOKENS // 2 : -1].double().log_softmax(-1)
        for folder in (real_model(name), programs.export(path, tmp_path / "export"))
    )
    targets = chunks[:, CHUNK_TOKENS // 2 + 1 :, None]
    expected = {
        "tokens": targets.numel(),
        "perplexity": (-own.gather(-1, targets).mean()).exp().item(),
        "reference_perplexity": (-truth.gather(-1, targets).mean()).exp().item(),
        "mean_kl": mean_kl(truth, own),
        "top1_agreement": (truth.argmax(-1) == own.argmax(-1)).double().mean().item(),
    }
    for figures in (score(name, path), programs.json("qinfo", path)["evaluation"]):
        print({key: f"{figures[key] / value - 1:+.4%}" for key, value in expected.items()})
        assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=0.01)
    assert expected["mean_kl"] < 0.8 * score(name, packed(name, "int4wo-128"))["mean_kl"]


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_MODELS)
def test_awq_pays_on_the_models_own_text(packed, score, name):
    sampled = packed(name, "awq-uint4-128", "--calib-tokens", 1024)
    assert score(name, sampled)["mean_kl"] < 0.85 * score(name, packed(name, "int4wo-128"))["mean_kl"]


@pytest.mark.parametrize("name", ["gpt2", pytest.param("smollm2", marks=pytest.mark.slow)])
def test_saved_activations_equal_those_of_the_documented_hooks(real_model, packed, tmp_path, name):
    tokenizer = AutoTokenizer.from_pretrained(real_model(name))
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": SAMPLE.read_text()}, {"role": "assistant", "content": "Noted."}]
        (tmp_path / "text.jsonl").write_text(json.dumps({"messages": messages}))
        ids = tokenizer.apply_chat_template(messages, return_dict=True).input_ids
    else:
        (tmp_path / "text.jsonl").write_text(json.dumps({"text": SAMPLE.read_text() * 2}))
        ids = tokenizer(SAMPLE.read_text() * 2 + "\n\n").input_ids
    packed(name, "none", "--calib", tmp_path / "text.jsonl", "--save-activations", tmp_path / "ours.safetensors")
    model = load(real_model(name))
    documented_collector()(model, torch.tensor([ids]).split(512, 1), tmp_path / "hooks.safetensors")

    ours, hooks = load_file(tmp_path / "ours.safetensors"), load_file(tmp_path / "hooks.safetensors")
    hooks = {key.removeprefix("transformer."): values for key, values in hooks.items()}
    assert ours.pop("tokens").item() == len(ids)
    assert ours.keys() == hooks.keys()
    for key, values in ours.items():
        assert (values - hooks[key] / len(ids)).norm() < 1e-3 * values.norm(), key


def test_a_family_that_we_cannot_run_gets_awq_from_hooks(programs, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 300, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(Qwen2Config(vocab_size=200, num_hidden_layers=2, **sizes)).eval()
    for name, parameter in model.named_parameters():
        parameter.copy_((1.5 * torch.randn_like(parameter)).exp() / 4 if "norm" in name else parameter * 4)
    model.save_pretrained(tmp_path / "source")
    config = json.loads((tmp_path / "source/config.json").read_text())
    (tmp_path / "source/config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))
    calibration, trial = torch.randint(200, (2, 4, 100))
    documented_collector()(model, [calibration], tmp_path / "hooks.safetensors")
    truth, kl = model(trial).logits.log_softmax(-1), {}
    for scheme in ("int4wo-64", "awq-uint4-64"):
        flags = ["-q", scheme, "--activations", tmp_path / "hooks.safetensors"]
        programs.run("qpack", tmp_path / "source", tmp_path / "model.qm", *flags)
        exported = programs.export(tmp_path / "model.qm", tmp_path / scheme)
        model.load_state_dict(load_file(exported / "model.safetensors"))
        kl[scheme] = mean_kl(truth, model(trial).logits.log_softmax(-1))
    assert kl["awq-uint4-64"] < 0.5 * kl["int4wo-64"]


def peak_anonymous_bytes(command):
    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
    assert process.returncode == 0
    return peak


@pytest.mark.slow
@pytest.mark.parametrize("source", ["text", "sampled"])
def test_memory_does_not_grow_with_the_layers(programs, real_model, manual, tmp_path, source):
    peaks = []
    for layers in (4, 40):
        config = llama_config(576, 1536, layers, 9, 3, 49152, True, 8192, 1e5)
        folder = write_random_checkpoint(tmp_path / str(layers), config)
        (folder / "tokenizer.json").symlink_to(real_model("smollm2") / "tokenizer.json")
        flags = [
            "-q",
            "awq-uint4-128",
            "-t",
            1,
            "--calib-tokens",
            1024,
            *(["--calib", manual] if source == "text" else []),
        ]
        peaks.append(peak_anonymous_bytes([programs.bin_dir / "qpack", folder, tmp_path / "model.qm", *flags]))
    print(f"peak anonymous bytes for 4 and 40 layers: {peaks}")
    assert peaks[1] == pytest.approx(peaks[0], rel=0.1)
