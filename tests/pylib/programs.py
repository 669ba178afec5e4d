"""Runs qpack, qrun and qinfo as a user would."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np


class Programs:
    def __init__(self, bin_dir):
        self.bin_dir = Path(bin_dir)

    def run(self, program, *args, **options):
        """The program's stdout. A failure raises, with its message."""
        command = [str(self.bin_dir / program), *map(str, args)]
        done = subprocess.run(command, capture_output=True, check=False, **options)
        if done.returncode:
            raise RuntimeError(f"{program} ended with {done.returncode}: {done.stderr.decode(errors='replace')}")
        return done.stdout

    def json(self, program, *args, **options):
        return json.loads(self.run(program, *args, "--json", **options))

    def pack(self, source, out, rules):
        """`rules` is a scheme's name or a dict of rules. Returns qpack's report."""
        if isinstance(rules, str):
            return self.json("qpack", source, out, "-q", rules)
        return self.json("qpack", source, out, "--map", "/dev/stdin", input=json.dumps(rules).encode())

    def export(self, model, folder):
        self.run("qinfo", model, "--export", folder)
        return Path(folder)

    def logits(self, model, tokens, *args, **options):
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder) / "logits.npy"
            self.run("qrun", model, "--tokens", ",".join(map(str, tokens)), "--logits", out, *args, **options)
            return np.load(out)

    def bench(self, model, *args):
        return self.json("qrun", model, "--bench", *args)
