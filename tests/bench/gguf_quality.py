"""llama.cpp's side of the quality benchmark. Every file stays in its folder, and is made only if it is missing."""

import json
import re
import shutil
import sys

from measure import output_of, seconds_of
from safetensors.numpy import load_file, save_file

CHUNK_TOKENS = 512


class GgufPeer:
    """`tools` holds llama.cpp's programs, and `converter` is its convert_hf_to_gguf.py."""

    def __init__(self, tools, converter, source, folder, calibration):
        self.tools, self.converter, self.source = tools, converter, source
        self.folder, self.calibration = folder, calibration

    def made(self, name, make):
        path = self.folder / name
        if not path.exists():
            unfinished = path.with_stem("unfinished")
            make(unfinished)
            unfinished.rename(path)
        return path

    def without_masks(self, folder):
        """The converter refuses the attention masks that gpt2's checkpoint holds."""
        shutil.copytree(self.source, folder)
        tensors = load_file(self.source / "model.safetensors")
        (folder / "model.safetensors").unlink()
        save_file({k: v for k, v in tensors.items() if not k.endswith(".attn.bias")}, folder / "model.safetensors")

    def floats(self):
        config = json.loads((self.source / "config.json").read_text())
        source = self.made("source", self.without_masks) if config["model_type"] == "gpt2" else self.source
        exact_type = "bf16" if config.get("torch_dtype") == "bfloat16" else "f32"
        command = [sys.executable, self.converter, source, "--outtype", exact_type, "--outfile"]
        return self.made("floats.gguf", lambda out: output_of(*command, out))

    def run_on_text(self, tool, model, text, *flags):
        return output_of(self.tools / tool, "-m", model, "-f", text, "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, *flags)

    def importance_matrix(self):
        def make(out):
            self.run_on_text("llama-imatrix", self.floats(), self.calibration, "--no-ppl", "-o", out)

        return self.made("imatrix.gguf", make)

    def quantized(self, kind, calibrated):
        name = f"{kind}{'-imatrix' * calibrated}"

        def make(out):
            flags = ["--imatrix", self.importance_matrix()] if calibrated else []
            seconds = seconds_of(output_of, self.tools / "llama-quantize", *flags, self.floats(), out, kind)
            (self.folder / f"{name}.seconds").write_text(str(seconds))

        return self.made(f"{name}.gguf", make)

    def seconds_to_quantize(self, kind, calibrated):
        return float(self.quantized(kind, calibrated).with_suffix(".seconds").read_text())

    def mean_kl(self, model, text, chunks):
        def score(scored, logits, *flags):
            flags = ["--chunks", chunks, "--kl-divergence-base", logits, *flags]
            return self.run_on_text("llama-perplexity", scored, text, *flags)

        def compare(out):
            logits = self.made(f"{text.stem}-{chunks}.logits", lambda logits: score(self.floats(), logits))
            out.write_text(score(model, logits, "--kl-divergence"))

        report = self.made(f"{model.stem}-{text.stem}-{chunks}.txt", compare).read_text()
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1])
