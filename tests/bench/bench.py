"""Times qpack and qrun beside their peers, mostly on random weights in real shapes.

Machines are noisy, so each ratio is the median over rounds of runs that take turns, with a probe of the hardware's
limits among them. Each llama-bench runs with whichever attention setting is faster for it.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path

import packing
import real_text
from checkpoints import SHAPES, write_random_checkpoint
from llama_cpp import LlamaBench, write_gguf
from measure import Turns, output_of, seconds_of
from programs import Programs

PARTNERS = {"int4wo-128": "Q4_0", "int8wo": "Q8_0", "int4wo-128-hqq": "Q4_K_M", "nf4": "IQ4_NL", "codebook": "Q4_K_M"}
PHASES = {  # prompt tokens, new tokens, depth, samples a run
    "prefill": (512, 0, 0, 1),
    "decode": (0, 64, 0, 1),
    "depth": (0, 16, 4096, 3),
}
SHAPE_PARTS = ["pack", *PHASES, "start"]
PARTS = [*SHAPE_PARTS, "speculation", "tokenize", "memory", "giants"]
THREADS = len(os.sched_getaffinity(0))


class Case:
    """One scheme and its partner, for the checkpoint in `folder`."""

    def __init__(self, options, folder, shape, scheme):
        self.folder, self.config, self.scheme = folder, SHAPES[shape], scheme
        self.ours, self.theirs = folder / "model.qm", folder / "model.gguf"
        quantize = options.llama_cpp / "llama-quantize"
        self.quantize_command = [quantize, folder / "source.gguf", self.theirs, PARTNERS[scheme], THREADS]


class Benchmark:
    def __init__(self, options):
        self.options = options
        self.programs = Programs(options.build / "bin")
        self.llama_cpp = LlamaBench("llama.cpp", str(options.llama_cpp / "llama-bench"), THREADS)
        self.peers = [self.llama_cpp, *(LlamaBench(*peer.split("=", 1), THREADS) for peer in options.peer)]

    def describe_peers(self):
        for peer in self.peers:
            sets = peer.instruction_sets()
            if not sets:
                sys.exit(f"{peer.name} was built without vector instructions, and would be no fair peer")
            print(f"{peer.name}: {', '.join(sets)}; {THREADS} threads")

    def compare_phase(self, phase, case):
        prefill, decode, depth, samples = PHASES[phase]
        flags = ["--prefill", prefill, "--decode", decode, "--depth", depth, "--num-samples", samples]
        peers = [self.llama_cpp] if depth else self.peers  # not every llama-bench takes a depth
        turns = Turns(
            self.options.rounds,
            **{peer.name: peer.at_its_best(case.theirs, *PHASES[phase]) for peer in peers},
            ours=lambda: self.programs.bench(case.ours, *flags, "--device", "cpu"),
            limits=lambda: json.loads(output_of(self.options.build / "tests/tools/probe_limits", case.ours)),
        )
        for one in turns.rounds:
            one |= one["limits"] | {"rate": one["ours"]["prefill_tok_s" if prefill else "decode_tok_s"]}
            one["read"] = one["ours"]["bandwidth_gb_s"]
            one["multiplied"] = 2 * packing.layer_weights(case.config, per_token=True) * one["rate"] / 1e9
            one["int8_gops"] = one["int8_gops"] or math.nan
        print(f"  {phase:8} {turns.median('rate'):7.1f} tok/s", end="")
        for name in (peer.name for peer in peers):
            print(f"  {name} {turns.median(name):7.1f} tok/s  {turns.ratio('rate', name):5.2f}x", end="")
        print(f"   {describe_share(phase, turns)}")

    def compare_start(self, case):
        ours = ["qrun", case.ours, "--tokens", 1, "-n", 1, "--device", "cpu"]
        turns = Turns(
            3 * self.options.rounds,
            ours=lambda: 1000 * seconds_of(self.programs.run, *ours),
            theirs=lambda: 1000 * seconds_of(self.llama_cpp.run_one_token, case.theirs),
        )
        print(
            f"  start    {turns.median('ours'):7.0f} ms     llama.cpp {turns.median('theirs'):7.0f} ms     "
            f"{turns.ratio('theirs', 'ours'):5.2f}x"
        )

    def write_sources(self, folder, shape):
        write_random_checkpoint(folder, SHAPES[shape])
        write_gguf(folder / "source.gguf", SHAPES[shape])

    def run_case(self, case, parts):
        packing.compare_packing(self.programs, case, self.options.rounds if "pack" in parts else 1)
        os.sync()
        for phase in PHASES:
            if phase in parts:
                self.compare_phase(phase, case)
        if "start" in parts:
            self.compare_start(case)

    def run(self, folder):
        options, parts = self.options, set(self.options.parts)
        for shape in options.shapes if parts.intersection(SHAPE_PARTS) else []:
            self.write_sources(folder, shape)
            for scheme in options.schemes:
                print(f"\n{shape}: {scheme} against {PARTNERS[scheme]}")
                # The peer takes minutes to fill a deep cache, and attention is the same under every scheme.
                skipped = {"depth"} if scheme != options.schemes[0] else set()
                self.run_case(Case(options, folder, shape, scheme), parts - skipped)
        if "speculation" in parts:
            print("\nSpeculation: SmolLM2-135M-Instruct, int4wo-128 against Q4_0")
            case = Case(options, folder, "SmolLM2-135M", "int4wo-128")
            self.write_sources(folder, "SmolLM2-135M")
            output_of(*case.quantize_command)
            real_text.compare_speculation(self.programs, folder, self.llama_cpp, case.theirs, 5 * options.rounds)
        if "tokenize" in parts:
            print("\nTokenizing the Python language reference on one thread")
            real_text.compare_tokenizing(self.programs, folder, 3 * options.rounds)
        if "memory" in parts:
            print("\nPacking's memory")
            packing.report_memory(self.programs, folder, options.schemes)
        if "giants" in parts:
            print("\nModels that are larger than the memory")
            packing.report_giants(self.programs, folder, options.schemes)


def describe_share(phase, turns):
    def share(used, limit):
        return f"{turns.ratio(used, limit):.0%} of {turns.median(limit):.0f}"

    kernels = turns.rounds[0]["ours"]["device_description"]
    if phase == "prefill":
        return f"{share('multiplied', 'int8_gops')} GOPS of int8 products ({kernels})"
    if phase == "decode":
        return f"{share('read', 'read_gb_s')} GB/s in one stream, {share('read', 'two_stream_gb_s')} in two"
    return f"at depth {PHASES[phase][2]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="qpack's build folder")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="another llama-bench")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["Llama-3.2-1B", "SmolLM2-135M"])
    parser.add_argument("--schemes", nargs="+", choices=PARTNERS, default=["int4wo-128"])
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "all"], default=["pack", "prefill", "decode", "start"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if "all" in options.parts:
        options.parts = PARTS
    sys.stdout.reconfigure(line_buffering=True)
    benchmark = Benchmark(options)
    benchmark.describe_peers()
    with tempfile.TemporaryDirectory(dir=options.build) as folder:
        benchmark.run(Path(folder))


if __name__ == "__main__":
    main()
