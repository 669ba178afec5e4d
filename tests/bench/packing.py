"""How fast qpack is beside llama-quantize, the hqq package and the disk, and how much memory it takes."""

import ctypes
import math
import os
import statistics

import giants
from checkpoints import SHAPES, tensor_shapes, write_header, write_random_checkpoint
from measure import Turns, output_of, seconds_of


def layer_weights(config, per_token=False):
    share = config["num_experts_per_tok"] / config["num_experts"] if per_token and "num_experts" in config else 1
    matrices = {name: math.prod(sides) for name, sides in tensor_shapes(config).items() if "_proj" in name}
    return sum(weights * (share if "experts" in name else 1) for name, weights in matrices.items())


def seconds_to_write(path, action, *args):
    """From an idle disk, and with no old file to remove."""
    os.sync()
    path.unlink(missing_ok=True)
    os.sync()
    return seconds_of(action, *args)


def write_and_sync(path, size):
    output_of("dd", "if=/dev/zero", f"of={path}", "bs=1M", f"count={size}", "iflag=count_bytes", "conv=fsync")


def hqq_package_seconds(config):
    """One matrix is timed, and stands for all the layers' weights. glibc keeps its memory, which spares page faults."""
    import torch
    from hqq.core.quantize import Quantizer

    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    weights = 0.02 * torch.randn(config["intermediate_size"], config["hidden_size"])
    options = {"nbits": 4, "group_size": 128, "axis": 1, "device": "cpu"}
    return seconds_of(Quantizer.quantize, weights, **options) * layer_weights(config) / weights.numel()


def compare_packing(programs, case, rounds):
    zeros = case.ours.with_suffix(".zeros")
    actions = {
        "ours": lambda: seconds_to_write(case.ours, programs.pack, case.folder, case.ours, case.scheme),
        "disk": lambda: seconds_to_write(zeros, write_and_sync, zeros, case.ours.stat().st_size),
        "theirs": lambda: seconds_to_write(case.theirs, output_of, *case.quantize_command),
    }
    if case.scheme.endswith("hqq"):
        actions["hqq"] = lambda: hqq_package_seconds(case.config)
    turns = Turns(rounds, **actions)
    zeros.unlink()
    print(
        f"  pack     {turns.median('ours'):7.2f} s      llama.cpp {turns.median('theirs'):7.2f} s      "
        f"{turns.ratio('theirs', 'ours'):5.2f}x   the disk alone takes {turns.median('disk'):.2f} s; "
        f"{case.ours.stat().st_size / 1e6:.0f} MB against {case.theirs.stat().st_size / 1e6:.0f} MB"
    )
    if "hqq" in actions:
        print(f"{'':26}hqq package {turns.median('hqq'):5.0f} s      {turns.ratio('hqq', 'ours'):5.1f}x")


def report_peak(programs, folder, label, schemes):
    for scheme in schemes:
        report, packed = folder / "time.txt", folder / "model.qm"
        output_of("time", "-o", report, "-f", "%M %e", programs.bin_dir / "qpack", folder, packed, "-q", scheme)
        packed.unlink()
        kibibytes, seconds = map(float, report.read_text().split())
        print(f"  {label}, {scheme}: {kibibytes * 1024 / 1e6:.0f} MB resident at the peak, {seconds:.1f} s")


def report_memory(programs, folder, schemes):
    for shape in ("Llama-3.2-1B", "Llama-3.1-8B"):
        report_peak(programs, write_random_checkpoint(folder, SHAPES[shape]), shape, schemes)


def report_giants(programs, folder, schemes):
    for name, describe in giants.GIANTS.items():
        write_header(folder, *describe())
        seconds = statistics.median(seconds_of(programs.run, "qpack", folder, "--dry-run") for _ in range(5))
        print(f"  {name}, --dry-run: {seconds:.2f} s")
        report_peak(programs, write_random_checkpoint(folder, *describe(layers=2)), f"{name}, 2 layers", schemes)
