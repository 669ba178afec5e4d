"""Times qpack and qrun beside llama.cpp on random weights in real shapes.

Machines are noisy, so each ratio is the median over pairs of runs that take turns, with a probe of the hardware's
limits between them. Each peer runs with whichever attention setting is faster for it.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from checkpoints import SHAPES, tensor_shapes, write_random_checkpoint
from llama_cpp import LlamaBench, output_of, write_gguf
from programs import Programs

PARTNERS = {"int4wo-128": "Q4_0", "int8wo": "Q8_0", "int4wo-128-hqq": "Q4_K_M", "nf4": "IQ4_NL"}
PHASES = {"prefill": (512, 0, 1), "decode": (0, 32, 3)}  # prompt tokens, new tokens, samples a run


def seconds_of(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


class Benchmark:
    def __init__(self, options):
        self.options = options
        self.programs = Programs(options.build / "bin")
        self.threads = len(os.sched_getaffinity(0))
        commands = {"llama.cpp": str(options.llama_cpp / "llama-bench")} | dict(p.split("=", 1) for p in options.peer)
        self.peers = [LlamaBench(name, command, self.threads) for name, command in commands.items()]

    def describe_peers(self):
        for peer in self.peers:
            sets = peer.instruction_sets()
            if not sets:
                sys.exit(f"{peer.name} was built without vector instructions, and would be no fair peer")
            print(f"{peer.name}: {', '.join(sets)}; {self.threads} threads")

    def compare_packing(self, folder, scheme):
        ours, theirs = folder / "model.qm", folder / "model.gguf"
        quantize = [self.options.llama_cpp / "llama-quantize", folder / "source.gguf", theirs, PARTNERS[scheme]]
        os.sync()
        our_time = seconds_of(self.programs.pack, folder, ours, scheme)
        their_time = seconds_of(output_of, *quantize, self.threads)
        os.sync()
        print(
            f"  pack     {our_time:7.1f} s      llama.cpp {their_time:7.1f} s      {their_time / our_time:5.2f}x   "
            f"{ours.stat().st_size / 1e6:.0f} MB against {theirs.stat().st_size / 1e6:.0f} MB"
        )
        return ours, theirs

    def compare_phase(self, phase, peer, ours, theirs, layer_weights):
        prefill, decode, samples = PHASES[phase]
        flash = max((0, 1), key=lambda setting: peer.rate(theirs, prefill, decode, setting, samples))
        rounds = []
        for _ in range(self.options.pairs):
            flags = ["--prefill", prefill, "--decode", decode, "--num-samples", samples, "--device", "cpu"]
            result = self.programs.bench(ours, *flags)
            limits = json.loads(output_of(self.options.build / "tests/tools/probe_limits", ours))
            rate, peer_rate = result[f"{phase}_tok_s"], peer.rate(theirs, prefill, decode, flash, samples)
            if phase == "decode":
                limit, used = limits["read_gb_s"], result["bandwidth_gb_s"]
            else:
                limit, used = limits["int8_gops"] or math.nan, 2 * layer_weights * rate / 1e9
            rounds.append((rate, peer_rate, rate / peer_rate, used / limit, limit))
        rate, peer_rate, ratio, share, limit = map(median, zip(*rounds, strict=True))
        unit = "GB/s of memory reads" if phase == "decode" else "GOPS of int8 products"
        print(
            f"  {phase:8} {rate:7.1f} tok/s  {peer.name} {peer_rate:7.1f} tok/s  {ratio:5.2f}x   "
            f"{share:.0%} of {limit:.0f} {unit} ({result['device_description']})"
        )

    def run_shape(self, shape, folder):
        config = SHAPES[shape]
        write_random_checkpoint(folder, config)
        write_gguf(folder / "source.gguf", config)
        layer_weights = sum(math.prod(sides) for name, sides in tensor_shapes(config).items() if "_proj" in name)
        for scheme in self.options.schemes:
            print(f"\n{shape}: {scheme} against {PARTNERS[scheme]}")
            ours, theirs = self.compare_packing(folder, scheme)
            for phase in PHASES:
                for peer in self.peers:
                    self.compare_phase(phase, peer, ours, theirs, layer_weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="qpack's build folder")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="another llama-bench")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["Llama-3.2-1B", "SmolLM2-135M"])
    parser.add_argument("--schemes", nargs="+", choices=PARTNERS, default=["int4wo-128"])
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    benchmark = Benchmark(options)
    benchmark.describe_peers()
    for shape in options.shapes:
        with tempfile.TemporaryDirectory(dir=options.build) as folder:
            benchmark.run_shape(shape, Path(folder))


if __name__ == "__main__":
    main()
