"""Schemes that round their inputs, against float32 transformers with torchao's rounding hooked in."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from logits import mean_kl
from torchao.quantization import Float8Tensor, PerRow, utils
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = (Path(__file__).parents[1] / "data/sample.txt").read_text()
TOKENS = 48

torch.set_grad_enabled(False)


def int8(x):
    codes, scales = utils._quantize_activation_per_token_absmax(x)
    return codes * scales[..., None]


def int8_with_outliers(x):
    is_outlier = x.abs() >= 6
    return torch.where(is_outlier, x, int8(x.masked_fill(is_outlier, 0)))


ROUNDINGS = {
    "int8dq": int8,
    "marlin_qqq": int8,
    "llm-int8": int8_with_outliers,
    "float8dq-row": lambda x: Float8Tensor.from_hp(x, granularity=PerRow()).dequantize(),
    "intxdq-4-32-asym": utils.per_token_dynamic_quant,
}


@pytest.fixture(scope="module")
def first_layers(real_model, tmp_path_factory):
    """SmolLM2 up to its twelfth layer, whose MLP has large outliers."""
    folder = tmp_path_factory.mktemp("first_layers")
    AutoModelForCausalLM.from_pretrained(real_model("smollm2"), num_hidden_layers=12).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("scheme", ROUNDINGS)
def test_logits_follow_a_float_simulation(programs, real_model, first_layers, tmp_path, scheme):
    """Only the last matrix rounds: after any other, a value that falls the other way would upset later roundings."""
    tokens = AutoTokenizer.from_pretrained(real_model("smollm2"))(TEXT).input_ids[:TOKENS]
    programs.pack(first_layers, tmp_path / "model.qm", {"*.11.mlp.down_proj": scheme})
    model = AutoModelForCausalLM.from_pretrained(programs.export(tmp_path / "model.qm", tmp_path / "exported"))
    plain = model(torch.tensor([tokens])).logits[0]
    model.model.layers[-1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: ROUNDINGS[scheme](inputs[0]))
    simulated = model(torch.tensor([tokens])).logits[0]
    kl = mean_kl(simulated, programs.logits(tmp_path / "model.qm", tokens, "--kv-cache", "f32"))
    cost = mean_kl(plain, simulated)
    print(f"KL from the simulation: {kl:.1e}; of the simulation from float inputs: {cost:.1e}")
    assert kl < cost / 50


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ROUNDINGS)
def test_a_whole_model_is_as_near_its_simulation_as_that_is_to_itself(programs, real_model, tmp_path, scheme):
    """One value that falls the other way changes all later roundings, so noise of 1e-4 shows how near two runs get."""
    tokens = AutoTokenizer.from_pretrained(real_model("smollm2"))(TEXT).input_ids[:200]
    programs.pack(real_model("smollm2"), tmp_path / "model.qm", scheme)
    model = AutoModelForCausalLM.from_pretrained(programs.export(tmp_path / "model.qm", tmp_path / "exported"))
    linears = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]

    def simulate(rounding):
        with ExitStack() as hooks:
            for linear in linears:
                hooks.enter_context(linear.register_forward_pre_hook(lambda _, inputs: rounding(inputs[0])))
            return model(torch.tensor([tokens])).logits[0]

    torch.manual_seed(0)
    plain, simulated = simulate(lambda x: x), simulate(ROUNDINGS[scheme])
    disturbed = simulate(lambda x: ROUNDINGS[scheme](x * (1 + 1e-4 * torch.randn_like(x))))
    ours = programs.logits(tmp_path / "model.qm", tokens)
    distance = mean_kl(simulated, ours) / mean_kl(simulated, disturbed)
    cost = mean_kl(plain, ours) / mean_kl(plain, simulated)
    print(
        f"KL from the simulation over the noise's: {distance:.2f}; from float inputs over the simulation's: {cost:.2f}"
    )
    assert distance < 1.5
    assert 1 / 1.5 < cost < 1.5
