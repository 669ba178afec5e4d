"""GPTQ, the codebook's search and --min-sqnr against plain NumPy, on a layer whose input is known."""

import json

import numpy as np
import pytest
import qm_reader
from safetensors.numpy import save_file

ROWS, COLUMNS, TOKENS = 96, 600, 4000


class Layer:
    """One matrix of an unknown family. Its input has a few strong directions and a few strong channels."""

    def __init__(self, programs, folder):
        random = np.random.default_rng(0)
        self.programs, self.folder = programs, folder
        self.weights = (0.02 * random.standard_t(8, (ROWS, COLUMNS))).astype(np.float32)
        inputs = random.normal(size=(TOKENS, 40)) @ random.normal(size=(40, COLUMNS)) / 3
        inputs = (inputs + random.normal(size=inputs.shape)) * random.lognormal(0, 0.5, COLUMNS)
        self.covariance = inputs.T @ inputs / TOKENS
        save_file({"w.weight": self.weights}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"model_type": "other"}))
        self.save_inputs(self.covariance)

    def save_inputs(self, covariance):
        inputs = {"w.input_abs_mean": np.ones(COLUMNS), "w.input_covariance": covariance}
        save_file({name: values.astype(np.float32) for name, values in inputs.items()}, self.folder / "inputs.bin")

    def pack(self, *flags):
        path = self.folder / "model.qm"
        report = self.programs.json("qpack", self.folder, path, *flags, "--activations", self.folder / "inputs.bin")
        return qm_reader.Model(path).tensors["w.weight"], report

    def squares(self, rows):
        return np.sum(rows @ self.covariance * rows)

    def output_error(self, scheme):
        return self.squares(self.pack("-q", scheme)[0] - self.weights)


@pytest.fixture
def layer(programs, tmp_path):
    return Layer(programs, tmp_path)


def gptq_as_published(weights, damped, bits, group):
    """Algorithm 1 of Frantar et al., with each group's range taken when its turn comes."""
    rest = weights.astype(np.float64)
    factor = np.linalg.cholesky(np.linalg.inv(damped)).T
    for j in range(rest.shape[1]):
        if j % group == 0:
            low, high = rest[:, j : j + group].min(1), rest[:, j : j + group].max(1)
            step = (high - low) / (2**bits - 1)
        rounded = low + step * np.clip(np.round((rest[:, j] - low) / step), 0, 2**bits - 1)
        rest[:, j:] -= np.outer((rest[:, j] - rounded) / factor[j, j], factor[j, j:])
    return rest


@pytest.mark.parametrize(("bits", "group"), [(3, 32), (4, 128), (8, 256)])
def test_gptq_changes_the_output_no_more_than_the_published_algorithm(layer, bits, group):
    variances = np.diag(layer.covariance)  # both sides damp alike: on the calibration's own input, less always wins
    damped = layer.covariance + 0.4 * np.diag(variances + np.exp(np.log(variances).mean()))
    theirs = layer.squares(gptq_as_published(layer.weights, damped, bits, group) - layer.weights)
    assert layer.output_error(f"gptq-{bits}-{group}") < theirs


@pytest.mark.parametrize("scheme", ["codebook-2-64", "codebook-4-128-rot", "codebook-5-32", "codebook-7-256-rot"])
def test_feedback_pays_under_every_codebook(layer, scheme):
    assert layer.output_error(f"gptq-{scheme}") < 0.6 * layer.output_error(scheme)


def test_a_covariance_that_is_none_is_refused(layer):
    layer.save_inputs(2 * np.eye(COLUMNS) - 1)
    with pytest.raises(RuntimeError, match=r"w\.weight.*not positive semidefinite"):
        layer.pack("-q", "gptq-4")


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_the_codebooks_search_is_nearly_as_good_as_trying_every_entry(layer, bits):
    levels = qm_reader.CODEBOOKS.get(bits, np.arange(2**bits) - 2 ** (bits - 1))
    groups = layer.weights[:4, :576].reshape(-1, 32)
    least = np.full(len(groups), np.inf)
    for entry in (sign | magnitude for sign in (0, 0x8000) for magnitude in range(0x3900, 0x3D00)):
        scale = np.array(entry << 16, np.uint32).view(np.float32)
        values = (np.array(levels) + entry % 8 - 3) * scale
        least = np.minimum(least, ((groups[..., None] - values) ** 2).min(-1).sum(-1))
    errors = (layer.pack("-q", f"codebook-{bits}-32")[0] - layer.weights)[:4, :576]
    assert 0.999 < np.sum(errors**2) / least.sum() < 1.04


@pytest.mark.parametrize("flags", [[], ["--rotate"]])
def test_min_sqnr_judges_the_output(layer, flags):
    decoded, report = layer.pack("--min-sqnr", 26.5, *flags)
    decibels = 10 * np.log10(layer.squares(layer.weights) / layer.squares(decoded - layer.weights))
    assert report["calibration"]["output_sqnr_db"]["w.weight"] == pytest.approx(decibels, abs=0.01)
    assert 26.5 <= decibels < 29.5  # the widest gap between two schemes is 3 dB
