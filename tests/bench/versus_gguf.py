"""Prints, as Markdown, qpack's KL divergence beside llama.cpp's at the same file size, on real models.

Each side calibrates on the same text, and is scored by its own runtime against the float model. What llama.cpp makes
and measures stays in the work folder, and is used again.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import chart
import gguf
import numpy as np
from gguf_quality import GgufPeer
from measure import Turns, seconds_of
from programs import Programs
from quality import print_header, print_row
from real_inputs import ALL_MODELS, WIKI_TEST, WIKI_TRAIN, real_model, write_manual

RIVALS = [("Q4_K_M", True), ("IQ4_XS", True), ("IQ3_S", True), ("Q4_K_M", False)]
STEPS = ["int4wo-128-hqq", "codebook-4-64", "codebook-4-64-rot", "gptq-codebook-4-64", "gptq-codebook-4-64-rot"]
EFFORTS = {  # characters of calibration text, and chunks that are scored
    "smollm2": (140_000, 16),
    "gpt2": (140_000, 16),
    "smollm3": (38_000, 4),
}
KL_TITLES = ["WikiText-2", "Python reference"]


class Contest:
    """On one model."""

    def __init__(self, options, name):
        self.programs, self.reuses = Programs(options.build / "bin"), options.reuse
        self.title, self.source = ALL_MODELS[name].split("/")[1], real_model(name)
        characters, self.chunks = EFFORTS[name]
        self.folder = options.work / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.texts = [options.data / WIKI_TEST, write_manual(options.work / "manual.txt")]
        self.calibration = self.folder / "calibration.txt"
        self.calibration.write_text((options.data / WIKI_TRAIN).read_text("utf-8", "ignore")[:characters], "utf-8")
        converter = next(options.llama_cpp.parent.rglob("convert_hf_to_gguf.py"))
        self.peer = GgufPeer(options.llama_cpp, converter, self.source, self.folder, self.calibration)

    def pack(self, label, *flags):
        path = self.folder / f"{label}.qm"
        return path, seconds_of(self.programs.run, "qpack", self.source, path, *flags)

    def measure(self, label, *flags, calibrated=True):
        record = self.folder / f"{label}.json"
        if self.reuses and record.exists():
            return json.loads(record.read_text())
        if not (floats := self.folder / "floats.qm").exists():
            self.pack("floats", "-q", "none")
        text = ["--calib", self.calibration] if calibrated else []
        path, seconds = self.pack(label, *flags, *text)
        scoring = ["--chunks", self.chunks, "--reference", floats]
        kls = [self.programs.json("qrun", path, "--perplexity", text, *scoring)["mean_kl"] for text in self.texts]
        result = {"bytes": path.stat().st_size, "seconds": seconds, "kls": kls}
        record.write_text(json.dumps(result))
        return result

    def compare_sizes(self):
        """Returns the chart's lines."""
        lines = {"llama.cpp": [], "qpack": []}
        for kind, calibrated in RIVALS:
            theirs = self.peer.quantized(kind, calibrated)
            size, kls = theirs.stat().st_size, [self.peer.mean_kl(theirs, text, self.chunks) for text in self.texts]
            ours = self.measure(theirs.stem, "--size", size, calibrated=calibrated)
            assert ours["bytes"] <= size
            pairs = zip(kls, ours["kls"], strict=True)
            cells = [cell for kl, own in pairs for cell in (f"{kl:.4f}", f"{own:.4f}", f"**{own / kl:.2f}**")]
            label = kind if calibrated else f"{kind}, no text"
            print_row([self.title, label, f"{size / 1e6:.1f}", *cells, f"{ours['seconds']:.0f}"])
            if calibrated:
                lines["llama.cpp"].append((size / 1e6, kls[0], kind))
                lines["qpack"].append((ours["bytes"] / 1e6, ours["kls"][0], ""))
        return lines

    def compare_steps(self):
        results = {f"`{scheme}`": self.measure(scheme, "-q", scheme) for scheme in STEPS}
        results["`--size`"] = self.measure("searched", "--size", results[f"`{STEPS[-1]}`"]["bytes"])
        for label, result in results.items():
            print_row([self.title, label, f"{result['bytes'] / 1e6:.1f}", *(f"{kl:.4f}" for kl in result["kls"])])

    def compare_default(self):
        """Errors are over a spread of the layers that Q4_K_M stores as Q4_K."""
        path, seconds = self.pack("default")
        theirs, floats = gguf.GGUFReader(self.peer.quantized("Q4_K_M", False)), gguf.GGUFReader(self.peer.floats())
        family = floats.fields["general.architecture"].contents()
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
        names = gguf.get_tensor_name_map(architecture, floats.fields[f"{family}.block_count"].contents())
        tensors = self.programs.json("qinfo", path)["tensors"]
        ours = {names.get_name(tensor["name"], (".weight",)): tensor["sqnr_db"] for tensor in tensors}
        originals = {tensor.name: tensor for tensor in floats.tensors}
        ratios = []
        for tensor in [tensor for tensor in theirs.tensors if tensor.tensor_type.name == "Q4_K"][::5]:
            exact, rounded = (gguf.dequantize(one.data, one.tensor_type) for one in (originals[tensor.name], tensor))
            error = math.sqrt(np.sum((rounded - exact) ** 2, dtype=float) / np.sum(exact**2, dtype=float))
            ratios.append(10 ** (-ours[tensor.name] / 20) / error)
        their_seconds = self.peer.seconds_to_quantize("Q4_K_M", False)
        times = [f"{seconds:.1f}", f"{their_seconds:.1f}", f"{their_seconds / seconds:.1f}"]
        print_row([self.title, f"{min(ratios):.3f} to {max(ratios):.3f}", *times])

    def compare_speeds(self):
        """Of the files that compare_sizes() left."""
        files = {"base": self.pack("int4wo", "-q", "int4wo-128")[0], "default": self.pack("default")[0]}
        files |= {f"`--size` of {kind}": self.folder / f"{kind}-imatrix.qm" for kind, _ in RIVALS[:3]}
        flags = ["--prefill", 256, "--decode", 32, "--num-samples", 1, "--device", "cpu"]
        turns = Turns(
            3, **{label: lambda path=path: self.programs.bench(path, *flags) for label, path in files.items()}
        )
        for label in list(files)[1:]:
            shares = [
                turns.median(lambda one, label=label, key=key: one[label][key] / one["base"][key])
                for key in ("bandwidth_gb_s", "prefill_tok_s")
            ]
            print_row([self.title, label, *(f"{share:.0%}" for share in shares)])


PARTS = {
    "sizes": (
        Contest.compare_sizes,
        ["Against", "MB", *(c for t in KL_TITLES for c in (t, "Ours", "Ratio")), "Pack, s"],
    ),
    "steps": (Contest.compare_steps, ["Scheme", "MB", *KL_TITLES]),
    "default": (Contest.compare_default, ["Weight error over Q4_K's", "Packing, s", "llama-quantize, s", "Ratio"]),
    "speeds": (Contest.compare_speeds, ["File", "Decoding, of int4wo-128's bytes/s", "Prefill, of its tokens/s"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="qpack's build folder")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public test data")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its programs; its source lies beside them")
    parser.add_argument("--work", type=Path, required=True, help="the work folder")
    parser.add_argument("--reuse", action="store_true", help="keep qpack's earlier results too")
    parser.add_argument("--chart", type=Path, help="the SVG file to draw the sizes in")
    parser.add_argument("--models", nargs="+", choices=ALL_MODELS, default=list(ALL_MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    contests = {name: Contest(options, name) for name in options.models}
    left_out = {("steps", "gpt2"), ("steps", "smollm3"), ("default", "smollm2")}  # SmolLM2 is too narrow for Q4_K
    for part in options.parts:
        compare, titles = PARTS[part]
        print_header(["Model", *titles])
        results = {one.title: compare(one) for name, one in contests.items() if (part, name) not in left_out}
        if part == "sizes" and options.chart:
            chart.draw(options.chart, "mean KL divergence from the float model on WikiText-2; lower is better", results)
        print()


if __name__ == "__main__":
    main()
