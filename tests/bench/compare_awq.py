"""Our AWQ beside published ones: the seconds that each takes on the same tokens, and the KL that it leaves."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from programs import Programs
from real_inputs import REAL_MODELS, WIKI_TEST, WIKI_TRAIN, real_model, write_manual

PEERS = ["autoawq", "torchao"]
SEQUENCE_TOKENS = 512
PEER_RULES = {"lm_head": "uintx-8-64"}  # their weights as they are, under the head that ours gets


class Comparison:
    def __init__(self, name, folder, options):
        self.source, self.folder, self.options = real_model(name), folder, options
        self.programs = Programs(options.build / "bin")
        self.reference, self.packed = folder / "reference.qm", folder / "packed.qm"
        self.texts = [options.data / WIKI_TEST, write_manual(folder / "manual.txt")]
        self.programs.pack(self.source, self.reference, "none")

    def calibration_ids(self):
        """The sequences that qpack takes, by the rule in docs/calibration.md."""
        ids = self.programs.json("qrun", self.reference, "--tokenize", "--raw", "-f", self.options.data / WIKI_TRAIN)
        count = self.options.sequences
        spare = len(ids) - count * SEQUENCE_TOKENS
        starts = [i * SEQUENCE_TOKENS + i * spare // count for i in range(count)]
        return np.array([ids[start : start + SEQUENCE_TOKENS] for start in starts], np.int32)

    def report(self, label, seconds):
        scoring = ["--reference", self.reference, "--chunks", self.options.chunks]
        results = [self.programs.json("qrun", self.packed, "--perplexity", text, *scoring) for text in self.texts]
        wiki, manual = (f"{result['mean_kl']:.4f} ± {result['mean_kl_error']:.4f}" for result in results)
        print(f"  {label:32} {seconds:7.1f} s   KL on WikiText-2 {wiki}   on the Python manual {manual}")

    def run_ours(self, label, *flags):
        start = time.perf_counter()
        self.programs.run("qpack", self.source, self.packed, *flags)
        self.report(label, time.perf_counter() - start)

    def run_peer(self, library):
        ids, weights = self.folder / "ids.npy", self.folder / library
        np.save(ids, self.calibration_ids())
        command = [sys.executable, Path(__file__).with_name("awq_peer.py"), library, self.source, ids, weights]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
        self.programs.pack(weights, self.packed, PEER_RULES)
        self.report(f"{library} {result['version']}", result["seconds"])

    def run(self):
        awq = ["-q", "awq-uint4-128", "--calib-tokens", self.options.sequences * SEQUENCE_TOKENS]
        self.run_ours("int4wo-128", "-q", "int4wo-128")
        self.run_ours("awq-uint4-128", *awq, "--calib", self.options.data / WIKI_TRAIN)
        self.run_ours("awq-uint4-128, on its own text", *awq)
        for library in self.options.peers:
            self.run_peer(library)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="qpack's build folder")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public test data")
    parser.add_argument("--models", nargs="+", choices=REAL_MODELS, default=list(REAL_MODELS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--sequences", type=int, default=16, help="of 512 calibration tokens")
    parser.add_argument("--chunks", type=int, default=20, help="of each text, to score")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.models:
        print(REAL_MODELS[name])
        with tempfile.TemporaryDirectory(dir=options.build) as folder:
            Comparison(name, Path(folder), options).run()


if __name__ == "__main__":
    main()
