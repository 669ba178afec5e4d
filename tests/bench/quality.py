"""Prints, as Markdown, the size, perplexity and KL divergence of each scheme on real models."""

import argparse
import sys
import tempfile
from pathlib import Path

from programs import Programs
from real_inputs import REAL_MODELS, WIKI_TEST, WIKI_TRAIN, real_model

SCHEMES = [
    *["none", "bf16", "f16", "int8wo", "uintx-6-128", "uintx-5-128", "nf4", "nf4-single"],
    *["int4wo-32", "int4wo-64-hqq", "int4wo-128", "int4wo-128-hqq", "codebook-4-32"],
    *["awq-uint4-32", "awq-uint4-64", "awq-uint4-128", "awq-uint4-128-hqq", "uintx-3-64-hqq", "awq-uint3-64"],
    *["gptq-4-128", "float8wo", "fp6", "fp4", "int8dq", "llm-int8", "float8dq-row", "marlin_qqq-128"],
]


def cells(programs, folder, name, scheme, options):
    packed, reference, activations = folder / "packed.qm", folder / f"{name}.qm", folder / f"{name}.safetensors"
    if not reference.exists():
        calibration = ["--calib", options.data / WIKI_TRAIN, "--save-activations", activations]
        programs.run("qpack", real_model(name), reference, "-q", "none", *calibration)
    inputs = ["--calib", options.data / WIKI_TRAIN] if "gptq" in scheme else ["--activations", activations]
    programs.run("qpack", real_model(name), packed, "-q", scheme, *inputs)
    scoring = ["--perplexity", options.data / WIKI_TEST, "--chunks", options.chunks, "--reference", reference]
    result = programs.json("qrun", packed, *scoring)
    return [f"{packed.stat().st_size / 1e6:.1f}", f"{result['perplexity']:.2f}", f"{result['mean_kl']:.4f}"]


def print_row(row):
    print("|", " | ".join(row), "|")


def print_header(titles):
    print_row(titles)
    print("|---" * len(titles) + "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="qpack's build folder")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public test data")
    parser.add_argument("--models", nargs="+", choices=REAL_MODELS, default=list(REAL_MODELS))
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--chunks", type=int, default=20)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    programs = Programs(options.build / "bin")
    print_header(["Scheme", *(title for name in options.models for title in (f"{name}, MB", "Perplexity", "KL"))])
    with tempfile.TemporaryDirectory(dir=options.build) as folder:
        for scheme in options.schemes:
            figures = [cell for name in options.models for cell in cells(programs, Path(folder), name, scheme, options)]
            print_row([f"`{scheme}`", *figures])


if __name__ == "__main__":
    main()
