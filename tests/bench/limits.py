"""Prints how long each refusal takes under a memory cap, and how time and memory grow with ten times the input."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from checkpoints import llama_config, tensor_shapes, write_random_checkpoint
from measure import output_of
from oversized import CASES, run_capped, sound_model
from programs import Programs

SAMPLE = Path(__file__).resolve().parents[1] / "data/sample.txt"
TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content | trim }}{% endfor %}"


def time_refusals(programs, scratch):
    for index, (name, (write, part)) in enumerate(CASES.items()):
        folder = sound_model(scratch / str(index))
        command = write(folder, programs)
        start = time.perf_counter()
        done = run_capped(programs, folder, command)
        remark = "" if done.returncode == 1 and part in done.stderr else f"  NOT REFUSED SO: {done.stderr.strip()}"
        print(f"{name:26} {time.perf_counter() - start:5.2f} s{remark}")


def growing_jobs(folder, scale):
    """At a scale of 1: the 18,000 tensors of Qwen3-30B-A3B with a rule for each, 1 MB of prompt, 8,192 positions."""
    config = llama_config(32, 32, 48, 1, 1, 512, True, 2**17, 1e4) | {"model_type": "qwen3_moe", "head_dim": 32}
    config |= {"num_experts": 128 * scale, "num_experts_per_tok": 8, "moe_intermediate_size": 32}
    experts = write_random_checkpoint(folder / "experts", config)
    rules = {name: "int8wo" for name in tensor_shapes(config) if "experts" in name}
    (folder / "rules.json").write_text(json.dumps(rules))
    small = sound_model(folder / "small")
    (small / "chat_template.jinja").write_text(TEMPLATE)
    (small / "config.json").write_text(json.dumps(llama_config(32, 32, 1, 1, 1, 512, True, 2**17, 1e4)))
    (folder / "prompt.txt").write_bytes(SAMPLE.read_bytes() * (scale * 10**6 // SAMPLE.stat().st_size))
    many, few, bench = folder / "experts.qm", folder / "small.qm", ["--bench", "--num-samples", 1, "--device", "cpu"]
    return {
        "tensors: pack": ["qpack", experts, many],
        "tensors: describe": ["qinfo", many, "--tensors"],
        "tensors: page": ["qinfo", many, "--html", folder / "page.html"],
        "tensors: export": ["qinfo", many, "--export", folder / "export"],
        "tensors: run": ["qrun", many, "--tokens", "1,2", "-n", 2, "--device", "cpu"],
        "rules: pack": ["qpack", experts, many, "--map", folder / "rules.json"],
        "rules: export its codes": ["qinfo", many, "--export", folder / "codes", "--as", "compressed-tensors"],
        "rules: import them": ["qpack", folder / "codes", many],
        None: ["qpack", small, few],
        "prompt bytes": ["qrun", few, "--tokenize", "-f", folder / "prompt.txt"],
        "context: prefill": ["qrun", few, *bench, "--prefill", 8192 * scale, "--decode", 0],
    }


def measure(programs, program, *args):
    with tempfile.NamedTemporaryFile("r") as report:
        output_of("time", "-f", "%e %M", "-o", report.name, programs.bin_dir / program, *args)
        seconds, kilobytes = report.read().split()
    return float(seconds), int(kilobytes) / 1000


def time_growth(programs, scratch):
    usual, tenfold = (
        {name: measure(programs, *command) for name, command in growing_jobs(scratch / f"x{scale}", scale).items()}
        for scale in (1, 10)
    )
    for name in filter(None, usual):
        (seconds, megabytes), (more_seconds, more_megabytes) = usual[name], tenfold[name]
        print(f"{name:26} {seconds:6.2f} -> {more_seconds:6.2f} s   {megabytes:5.0f} -> {more_megabytes:5.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="qpack's build folder")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for part in (time_refusals, time_growth):
        with tempfile.TemporaryDirectory(dir=options.build) as scratch:
            part(Programs(options.build / "bin"), Path(scratch))


if __name__ == "__main__":
    main()
