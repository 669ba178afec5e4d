"""Prints, as Markdown, each scheme's speed on random weights in a real shape, beside the memory's limit."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from checkpoints import SHAPES, write_random_checkpoint
from measure import Turns, output_of
from programs import Programs
from quality import print_header, print_row

SCHEMES = [
    *["bf16", "int8wo", "embed-int8wo", "float8wo", "fp6", "uintx-4-128", "qint4", "nf4", "fp4", "qint2"],
    *["int8dq", "llm-int8", "float8dq-row", "marlin_qqq-128"],
]
# After a short prompt, since the first six tokens of a text pass through a table's matrix twice (docs/cpu.md).
DECODING = ["--prefill", 0, "--depth", 16, "--decode", 24]


def cells(options, programs, model):
    turns = Turns(
        options.rounds,
        ours=lambda: programs.bench(model, *DECODING, "--num-samples", 1, "--device", "cpu"),
        limits=lambda: json.loads(output_of(options.build / "tests/tools/probe_limits", model)),
    )
    for one in turns.rounds:
        one |= one["ours"] | one["limits"]
    prefill = programs.bench(model, "--decode", 0, "--prefill", 256, "--num-samples", 1, "--device", "cpu")
    shares = (turns.ratio("bandwidth_gb_s", limit) for limit in ("read_gb_s", "two_stream_gb_s"))
    return [
        f"{prefill['prefill_tok_s']:.0f}",
        f"{turns.median('decode_tok_s'):.1f}",
        *(f"{share:.0%}" for share in shares),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="qpack's build folder")
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3.2-1B")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    programs = Programs(options.build / "bin")
    print_header(["Scheme", "Prefill, tok/s", "Decode, tok/s", "Of one stream", "Of two"])
    with tempfile.TemporaryDirectory(dir=options.build) as name:
        folder = write_random_checkpoint(Path(name), SHAPES[options.shape])
        for scheme in options.schemes:
            programs.pack(folder, folder / "model.qm", scheme)
            print_row([f"`{scheme}`", *cells(options, programs, folder / "model.qm")])


if __name__ == "__main__":
    main()
