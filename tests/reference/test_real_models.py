"""qrun against float32 transformers running the exported weights, on real models."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from logits import mean_kl
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODELS = ["smollm2", "gpt2"]
SCHEMES = ["none", "int8wo", "int4wo-128", "nf4", "codebook", "fp6"]  # one for each kind of kernel
TEXT = (Path(__file__).parents[1] / "data/sample.txt").read_text()
TOKENS = 270  # more than one batch
PORTABLE = {"QRUN_ISA": "portable"}

torch.set_grad_enabled(False)


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert model.dtype == torch.float32
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def packed(programs, real_model, tmp_path_factory):
    @functools.cache
    def pack(name, scheme):
        path = tmp_path_factory.mktemp("packed") / "model.qm"
        programs.pack(real_model(name), path, scheme)
        return path

    return pack


def all_at_once(programs, model, tokens, env):
    return range(len(tokens)), programs.logits(model, tokens, env=env)


def step_by_step(programs, model, tokens, env):
    return range(len(tokens)), programs.logits(model, tokens, "--step", env=env)


def after_prompts(programs, model, tokens, env):
    """The first logits after prompts of several lengths, which are the nearest to their coarse tokens."""
    lengths, rows = range(len(tokens) - 7, 15, -len(tokens) // 4), 8
    logits = [programs.logits(model, tokens[: n - 1 + rows], "--prefill", n, "--step", env=env) for n in lengths]
    return [n - 1 + row for n in lengths for row in range(rows)], np.concatenate(logits)


def check_kl(programs, source, rules, folder, runs):
    programs.pack(source, folder / "model.qm", rules)
    exported = programs.export(folder / "model.qm", folder / "exported")
    tokenizer, model = AutoTokenizer.from_pretrained(exported), load(exported)
    # A short chat is the harder case: the rounding of its first few tokens weighs most.
    question = "What is the capital of France, and which river runs through it? Please answer in one short sentence."
    chat = programs.json("qrun", folder / "model.qm", "--tokenize", "-p", question + " Thank you very much!")
    for tokens in (tokenizer(TEXT).input_ids[:TOKENS], chat):
        truth = model(torch.tensor([tokens])).logits[0]
        for run, environment in runs:
            positions, logits = run(programs, folder / "model.qm", tokens, os.environ | environment)
            kl = mean_kl(truth[list(positions)], logits)
            print(f"KL of {len(tokens)} tokens, {run.__name__} {environment}: {kl:.1e}")
            assert kl < (1e-4 if rules == "none" else 2e-3), run.__name__


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["smollm2", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_kl_bound(programs, real_model, tmp_path, name, scheme):
    runs = [(all_at_once, {}), (step_by_step, {}), (after_prompts, {})]
    if scheme in ("none", "int4wo-128"):
        runs.append((after_prompts if scheme != "none" else all_at_once, PORTABLE))
    check_kl(programs, real_model(name), scheme, tmp_path, runs)


@pytest.mark.parametrize("scheme", ["int4wo-128", "nf4", "codebook-4-128-rot"])
@pytest.mark.parametrize("name", [pytest.param("smollm2", marks=pytest.mark.slow), "gpt2"])
def test_kl_bound_with_a_4_bit_head(programs, real_model, tmp_path, name, scheme):
    rules = {"_default": scheme, "lm_head": scheme}
    check_kl(programs, real_model(name), rules, tmp_path, [(all_at_once, {}), (after_prompts, {})])


class Int8Cache(DynamicCache):
    def update(self, keys, values, *args, **options):
        steps = [heads.abs().amax(-1, keepdim=True) / 127 for heads in (keys, values)]
        return super().update(
            (keys / steps[0]).round() * steps[0], (values / steps[1]).round() * steps[1], *args, **options
        )


@pytest.mark.parametrize("name", ["gpt2", pytest.param("smollm2", marks=pytest.mark.slow)])
def test_int8_cache_follows_its_simulation(programs, real_model, packed, name):
    model = AutoModelForCausalLM.from_pretrained(real_model(name), dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(real_model(name))(TEXT).input_ids[:TOKENS]
    exact = model(torch.tensor([tokens])).logits[0]
    simulated = model(torch.tensor([tokens]), past_key_values=Int8Cache()).logits[0]
    kl = mean_kl(simulated, programs.logits(packed(name, "none"), tokens, "--kv-cache", "int8"))
    cost = mean_kl(exact, simulated.numpy())
    print(f"KL from the simulation: {kl:.1e}; of the simulation from the exact cache: {cost:.1e}")
    assert kl < min(cost, 2e-3)


def test_speculation_changes_no_token(programs, packed):
    flags = ["-p", "Repeat this text word for word:\n\n" + TEXT[:1000], "-n", 120, "--temperature", 0.3, "-s", 1]
    plain = programs.json("qrun", packed("smollm2", "nf4"), *flags, "--device", "cpu", "--no-speculation", "-t", 1)
    guessed = programs.json("qrun", packed("smollm2", "nf4"), *flags, "--device", "cpu", "-t", 3)
    assert guessed["tokens"] == plain["tokens"]
    assert guessed["right_guesses"] > 0


@pytest.mark.parametrize("name", MODELS)
def test_none_exports_the_source_exactly(programs, real_model, packed, tmp_path, name):
    exported = load(programs.export(packed(name, "none"), tmp_path / "exported")).state_dict()
    source = AutoModelForCausalLM.from_pretrained(real_model(name), dtype=torch.float32).state_dict()
    assert exported.keys() == source.keys()
    assert all(torch.equal(exported[key], source[key]) for key in source)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_chat_equals_transformers(programs, real_model, packed, penalty):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name three planets. ☀"}]
    tokenizer = AutoTokenizer.from_pretrained(real_model("smollm2"))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = AutoModelForCausalLM.from_pretrained(real_model("smollm2"), dtype=torch.float32)
    expected = model.generate(**prompt, max_new_tokens=40, repetition_penalty=penalty)[0, prompt.input_ids.shape[1] :]

    flags = ["--system", messages[0]["content"], "-p", messages[1]["content"], "-n", 40, "--repeat-penalty", penalty]
    result = programs.json("qrun", packed("smollm2", "none"), *flags)
    assert result["prompt_tokens"] == prompt.input_ids[0].tolist()
    assert result["tokens"] == expected.tolist()
    assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)


def test_smollm2_at_4_bits_is_small_and_answers(programs, real_model, packed):
    path = packed("smollm2", "int4wo-128")
    info = programs.json("qinfo", path)
    assert {tensor["scheme"] for tensor in info["tensors"] if "_proj" in tensor["name"]} == {"int4wo-128"}
    assert all(tensor["scheme"] != "none" for tensor in info["tensors"] if len(tensor["shape"]) == 2)
    assert info["file_bytes"] == path.stat().st_size
    assert info["file_bytes"] < 0.34 * (real_model("smollm2") / "model.safetensors").stat().st_size
    result = programs.json("qrun", path, "-p", "What is the capital of France?", "-n", 30)
    assert "Paris" in result["text"]


@pytest.mark.parametrize("name", MODELS)
def test_dry_run_predicts_the_size(programs, real_model, packed, tmp_path, name):
    plan = programs.json("qpack", real_model(name), tmp_path / "model.qm", "-q", "int4wo-128", "--dry-run")
    assert plan["file_bytes"] == pytest.approx(packed(name, "int4wo-128").stat().st_size, rel=0.01)
    assert not list(tmp_path.iterdir())
