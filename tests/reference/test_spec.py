"""Holds SPEC.md to the programs, through a reader that was written from the page alone."""

import itertools
import json
import math
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import qm_reader
import tiny_models
import torch
import transformers
from qm_network import Network
from safetensors.torch import load_file, save_file

SPEC = Path(__file__).resolve().parents[2] / "SPEC.md"
SCHEMES = [
    *["none", "bf16", "f16", "int8wo", "int8wo-32", "int4wo-128", "int4wo-64-hqq"],
    *[f"uintx-{bits}-{(32, 64, 128, 256)[bits % 4]}" for bits in range(1, 9)],
    *["nf4", "nf4-256", "nf4-32-single", "nf4-rot", "int8wo-rot", "fp4", "fp6", "float8dq-row"],
    *["codebook-2-256", "codebook-3-64-rot", "codebook-4-32", "codebook-5-128-rot", "codebook-7-64"],
]
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

# No side is a multiple of 16, and the vocabulary gives the embedding more than 256 groups at any group size.
VOCABULARY, WIDTH, MLP_WIDTH = 263, 72, 275


def save_with_random_weights(model, folder, dtype):
    # transformers starts norms at one and biases at zero, which would hide a reader that ignores them.
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5 if parameter.dim() == 1 else 0.2)
    model.to(dtype).save_pretrained(folder)


def save_llama(folder, dtype):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
    )
    save_with_random_weights(transformers.LlamaForCausalLM(config), folder, dtype)


def save_gpt2(folder, dtype):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=WIDTH,
        n_inner=MLP_WIDTH,
        n_layer=2,
        n_head=3,
        n_positions=21,
        bos_token_id=1,
        eos_token_id=2,
    )
    save_with_random_weights(transformers.GPT2LMHeadModel(config), folder, dtype)


def save_unknown(folder, dtype):
    tensors = {
        "mlp.experts.up_proj": torch.randn(3, 131, MLP_WIDTH).to(dtype),
        "proj.weight": torch.randn(VOCABULARY, 45).to(dtype),
        "conv.weight": torch.randn(19, 5, 3, 3).to(dtype),
        "position_ids": torch.arange(-3, 8).reshape(1, 11),
        "temperature": torch.tensor(0.7, dtype=dtype),
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "unheard_of"}))


FAMILIES = {"llama": save_llama, "gpt2": save_gpt2, "unknown": save_unknown}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {}
    for family, save in FAMILIES.items():
        for name, dtype in DTYPES.items():
            torch.manual_seed(0)
            folders[family, name] = tmp_path_factory.mktemp(f"{family}_{name}")
            save(folders[family, name], dtype)
    return folders


def same_bits(first, second):
    return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())


def widened(values):
    """An export holds every float as f32."""
    return values.astype(np.float32) if values.dtype == np.float16 else values


@pytest.mark.parametrize(
    ("dtype", "scheme"), [*itertools.product(DTYPES, SCHEMES[:3]), *zip(itertools.cycle(DTYPES), SCHEMES[3:])]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_equal_the_export_and_have_the_stated_error(programs, checkpoints, tmp_path, family, dtype, scheme):
    source = load_file(checkpoints[family, dtype] / "model.safetensors")
    # By default embeddings and convolutions get other schemes, so a rule names each weight.
    weights = [name for name, tensor in source.items() if tensor.is_floating_point() and tensor.dim() > 1]
    rules = {name.removesuffix(".weight"): scheme for name in weights}
    programs.pack(checkpoints[family, dtype], tmp_path / "model.qm", rules)
    exported = load_file(programs.export(tmp_path / "model.qm", tmp_path / "export") / "model.safetensors")

    model = qm_reader.Model(tmp_path / "model.qm")

    assert model.tensors.keys() == source.keys() == exported.keys()
    assert {model.index[name]["scheme"] for name in weights} == {scheme}
    for name, values in model.tensors.items():
        assert values.shape == source[name].shape, name
        assert same_bits(widened(values), exported[name].numpy()), name
        original = source[name].double().numpy()
        noise = np.sum((original - values) ** 2)
        sqnr_db = pytest.approx(10 * math.log10(np.sum(original**2) / noise), abs=0.006) if noise else None
        assert model.index[name]["sqnr_db"] == sqnr_db, name


@pytest.mark.parametrize("rules", [{"*": "awq-uint4-32"}, {"re:.*(o|down|c)_proj": "awq-uint3-64-hqq"}])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_folded_and_scaled_tensors_equal_the_export(programs, checkpoints, tmp_path, family, rules):
    programs.pack(checkpoints[family, "BF16"], tmp_path / "model.qm", rules)
    exported = load_file(programs.export(tmp_path / "model.qm", tmp_path / "export") / "model.safetensors")
    source = load_file(checkpoints[family, "BF16"] / "model.safetensors")

    model = qm_reader.Model(tmp_path / "model.qm")

    assert all(same_bits(values, exported[name].numpy()) for name, values in model.tensors.items())
    for name, entry in model.index.items():
        if "*" not in rules and entry["scheme"] != "none":
            assert entry["matrix"]["column_scales"]
            original = source[name].double().numpy()
            noise = np.sum((original - model.tensors[name]) ** 2)
            assert entry["sqnr_db"] == pytest.approx(10 * math.log10(np.sum(original**2) / noise), abs=0.006)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_forward_pass_matches_qrun(programs, checkpoints, tmp_path, family, dtype):
    tokens = [0, VOCABULARY - 1, *np.random.default_rng(0).integers(VOCABULARY, size=17).tolist()]
    programs.pack(checkpoints[family, dtype], tmp_path / "model.qm", "none")

    expected = programs.logits(tmp_path / "model.qm", tokens, "--kv-cache", "f32", "--device", "cpu")

    np.testing.assert_allclose(
        Network(qm_reader.Model(tmp_path / "model.qm")).logits(tokens), expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("name", tiny_models.FAMILIES)
def test_each_family_is_read_and_run_as_the_page_says(programs, tiny_checkpoints, tmp_path, name):
    programs.pack(tiny_checkpoints / name, tmp_path / "model.qm", "none")
    exported = load_file(programs.export(tmp_path / "model.qm", tmp_path / "export") / "model.safetensors")

    model = qm_reader.Model(tmp_path / "model.qm")

    assert all(same_bits(values, exported[name].numpy()) for name, values in model.tensors.items())
    logits = tiny_models.kept_logits(lambda tokens: torch.from_numpy(Network(model).logits(tokens[0].numpy())[None]))
    np.testing.assert_allclose(logits.ravel(), np.fromfile(tiny_models.logits_path(name), np.float32), atol=2e-4)


def worked_examples():
    section = SPEC.read_text(encoding="utf-8").split("### Worked examples")[1].split("\n#")[0]
    lines = [line.replace("`", "") for line in section.splitlines() if line.startswith("|")]
    header, _rule, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def padded(data):
    return data + bytes(-len(data) % 64)


def example_bytes(example):
    """The matrix that a row of the table describes: its prefix, its one panel's scales, and its one block."""
    prefix_fields = []
    if example["codes"] == "table":
        prefix_fields += [f"table[{i}]" for i in range(16)]
    if example["scales"] == "nested":
        prefix_fields += [*(f"map[{i}]" for i in range(256)), "mean", "second[0]"]
    given = dict(re.findall(r"(\S+) = ([-\d.]+)", example["Prefix"]))
    prefix = np.array([float(given.get(field, 0)) for field in prefix_fields], "<f4").tobytes()
    words = dict(re.findall(r"(\d+): ([0-9A-F ]+)", example["Words"]))
    lines = [bytes.fromhex(words.get(str(line), "00")) for line in range(int(example["bits"]))]
    entries = bytes.fromhex(example["Scale entry"]).ljust(16 * qm_reader.SCALE_BYTES[example["scales"]], b"\0")
    return b"".join(map(padded, [prefix, entries, *lines]))


def test_worked_examples_cover_every_kind_of_code_and_scale():
    codes = {"f32", "f16", "bf16", "uniform", "table", "codebook", "minifloat"}
    assert {example["codes"] for example in worked_examples()} == codes
    assert {example["scales"] for example in worked_examples()} == set(qm_reader.SCALE_BYTES)


@pytest.mark.parametrize("example", worked_examples(), ids=lambda example: f"{example['codes']}-{example['bits']}")
def test_worked_example_decodes_to_its_values(example):
    matrix = {**example, "bits": int(example["bits"]), "group": 0, "rows": 1, "columns": 8}
    matrix |= {"column_scales": False, "rotated": False, "reordered": False}
    cursor = qm_reader.Cursor(example_bytes(example))

    values = qm_reader.read_matrix(cursor, matrix)

    assert values.tolist() == [[float(value) for value in example["Values"].split(",")]]
    assert cursor.offset == len(cursor.data)


@pytest.mark.parametrize("part", ["the header", "a chunk", "a section", "the directory"])
def test_flipped_bit_is_refused(programs, checkpoints, tmp_path, part):
    path = tmp_path / "model.qm"
    programs.pack(checkpoints["llama", "BF16"], path, "nf4")
    intact = path.read_bytes()
    section_count, file_bytes, data_bytes = struct.unpack_from("<IQQ", intact, 12)
    sections_start, directory_start = 64 + data_bytes, file_bytes - 88 * section_count
    start, end = {
        "the header": (12, 64),  # Damage to the magic or the version is refused before any checksum.
        "a chunk": (64, sections_start),
        "a section": (sections_start, directory_start),
        "the directory": (directory_start, file_bytes),
    }[part]

    for offset in (start, (start + end) // 2, end - 1):
        damaged = bytearray(intact)
        damaged[offset] ^= 1 << offset % 8
        path.write_bytes(damaged)
        with pytest.raises(qm_reader.FormatError, match=f"wrong checksum of {part}"):
            qm_reader.Model(path)
