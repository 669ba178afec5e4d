"""Checks and times the CUDA back end on a GPU host, from the folder that `make gpu-bundle` writes (docs/cuda.md).

Each part runs as a process of its own, with a share of the time. Each answer is printed and appended to results.jsonl
as it arrives, so a failure or a hang loses only what that part had still to do.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from checkpoints import SHAPES, write_random_checkpoint
from programs import Programs

BUNDLE = Path(__file__).resolve().parent
TUNING_VARIABLE = "QPACK_CUDA_TUNING"

MAX_KL_FLOAT, MAX_KL_QUANTIZED = 1e-4, 2e-3
ROUTER_TIE = 0.01
CHECKED_SCHEMES = ["none", "int4wo-128", "nf4", "int8wo", "codebook"]
OVERLAP = "overlap=1"
ROUTES = {
    "overlapped": (["--step"], OVERLAP),
    "cublas": ([], "blas_tokens=2"),
    "fused": ([], "blas_tokens=9999"),
    "steps": (["--step"], ""),
}

MAIN_SCHEME = "int4wo-128"
MAIN_SHAPE = "Llama-3.1-8B"  # is timed under the other schemes too
OTHER_SCHEMES = ["nf4", "int8wo", "codebook"]
DEEP = 8192

# What the main shape is timed at besides.
SETTINGS = {
    f"at depth {DEEP}": ["--depth", DEEP],
    f"at depth {DEEP} with an int8 cache": ["--depth", DEEP, "--kv-cache", "int8"],
    "in a batch of 8": ["--batch-size", 8],
}

# As time_variants takes them: depth, sequences, tokens of each, and tuning.
SWEEP = [
    *(f"100:1:1:{tuning}" for tuning in ("", "unrecorded=1", OVERLAP)),
    *(f"100:1:1:{OVERLAP},{tuning}" for tuning in ("unrecorded=1", "early=1", "ahead=4", "stages=3")),
    *(f"{DEEP}:1:1:{tuning}" for tuning in ("", "slices=8")),
    *(f"100:1:{tokens}:" for tokens in (2, 8)),
    *(f"0:1:{tokens}:blas_tokens={least}" for tokens in (32, 64, 128) for least in (1, 9999)),
]


class Run:
    """What a part works with."""

    def __init__(self, options, part):
        self.options = options
        self.part = part
        self.programs = Programs(BUNDLE / "bin")
        self.deadline = time.monotonic() + options.seconds

    def record(self, name, ok, **fields):
        with open(self.options.out / "results.jsonl", "a") as results:
            print(json.dumps({"part": self.part, "name": name, "ok": ok, **fields}), file=results)
        words = " ".join(f"{key}={value:{'.5g' if isinstance(value, float) else ''}}" for key, value in fields.items())
        print(f"{'ok' if ok else 'FAILED':6} {self.part}: {name}: {words}\n", end="", flush=True)

    @contextlib.contextmanager
    def answer(self, name):
        """Records the fields that the block fills in. An exception becomes a failed answer, and the part goes on."""
        fields = {}
        try:
            yield fields
        except Exception as error:
            self.record(name, False, **fields, error=f"{type(error).__name__}: {error}".strip()[:600])
        else:
            self.record(name, True, **fields)

    def environment(self, tuning=""):
        """The bundle's libraries are kept from Python and its compilers. cuBLAS may be the one that PyTorch brought."""
        cublas = [path.parent for entry in sys.path for path in Path(entry).glob("nvidia/*/lib/libcublas.so*")]
        folders = [BUNDLE / "lib", os.environ.get("LD_LIBRARY_PATH"), *cublas, "/usr/local/cuda/lib64"]
        return os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, filter(None, folders))), TUNING_VARIABLE: tuning}

    def check_program(self, name, *command):
        """Runs a cmocka program. It stops a little before the part's end, to say how far it got."""
        log = self.options.out / f"{self.part}-{name}.log"
        with self.answer(name) as fields, open(log, "w") as output:
            seconds = max(round(self.deadline - time.monotonic()) - 3, 1)
            try:
                subprocess.run(
                    command,
                    cwd=BUNDLE,
                    stdout=output,
                    stderr=output,
                    env=self.environment(),
                    timeout=seconds,
                    check=True,
                )
            finally:
                fields.update(passed=log.read_text(errors="replace").count("[       OK ]"), log=log.name)
            if not fields["passed"]:
                raise RuntimeError("no test ran")

    def pack(self, source, out, scheme):
        self.programs.run("qpack", source, out, "-q", scheme, env=self.environment())
        return out

    def packed_shape(self, shape, schemes):
        """Yields each scheme with its file of random weights. The files stay for later parts, the large source not."""
        source = self.options.work / shape
        try:
            for scheme in schemes:
                model = self.options.work / f"{shape}-{scheme}.qm"
                if not model.exists():
                    with self.answer(f"pack {shape} {scheme}") as fields:
                        start = time.monotonic()
                        if not source.exists():
                            write_random_checkpoint(source, SHAPES[shape])
                        self.pack(source, model, scheme)
                        fields.update(seconds=time.monotonic() - start)
                if model.exists():
                    yield scheme, model
        finally:
            shutil.rmtree(source, ignore_errors=True)


def check_kernels(run):
    with ThreadPoolExecutor() as pool:
        for program in ("test_kernels", "test_models", "test_pick"):
            pool.submit(run.check_program, program, BUNDLE / "bin" / program)


def check_under_sanitizer(run):
    """All at once, since these tools keep the host far busier than the device."""
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    tests = {
        "fused": ["test_kernels", "fused*"],
        "cublas": ["test_kernels", "cublas*"],
        "attention": ["test_kernels", "attention*"],
        "pick": ["test_pick"],
        "steps": ["test_models", "*steps"],
        "graphs": ["test_models", "graphs*"],
    }
    with ThreadPoolExecutor(max_workers=32) as pool:
        for tool in ("memcheck", "racecheck", "initcheck", "synccheck"):
            for name, (program, *pattern) in tests.items():
                command = [sanitizer, "--tool", tool, "--error-exitcode", "9", BUNDLE / "bin" / program, *pattern]
                pool.submit(run.check_program, f"{tool}-{name}", *command)


def mean_kl(truth, other):
    def log_softmax(logits):
        return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)

    truth, other = log_softmax(truth), log_softmax(other)
    return float((np.exp(truth) * (truth - other)).sum(-1).mean())


def logits_up_to_a_tie(model, tokens):
    """Where a router all but ties, rounding may rightly choose another expert, so the text ends before that."""
    chosen = getattr(model.config, "num_experts_per_tok", None)
    output = model(tokens[None], **({"output_router_logits": True} if chosen else {}))
    length = len(tokens)
    for scores in output.router_logits if chosen else []:
        best = scores.topk(chosen + 1).values
        length = min([length, *(best[:, -2] - best[:, -1] < ROUTER_TIE).nonzero().flatten().tolist()])
    return output.logits[0, :length].detach().numpy()


def check_models(run):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    common = {
        "vocab_size": 301,
        "num_hidden_layers": 2,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    llama = {"hidden_size": 240, "intermediate_size": 328, "num_attention_heads": 6, "num_key_value_heads": 2}
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "head_dim": 40}
    families = {
        "qwen3_moe": (transformers.Qwen3MoeConfig(**common, **llama, **experts), torch.bfloat16),
        "llama": (transformers.LlamaConfig(**common, **llama), torch.bfloat16),
        "gpt2": (transformers.GPT2Config(**common, n_embd=136, n_head=4), torch.float32),
    }
    tokens = np.random.default_rng(0).integers(common["vocab_size"], size=70).tolist()

    def compare(name, model, truth, bound, route):
        flags, tuning = ROUTES[route]
        with run.answer(f"{name} {route}") as fields:
            got = run.programs.logits(
                model, tokens[: len(truth)], "--device", "cuda", *flags, env=run.environment(tuning)
            )
            fields.update(tokens=len(truth), kl=mean_kl(truth, got), bound=bound)
            if not fields["kl"] < bound:
                raise ValueError("the logits are too far from transformers'")

    torch.manual_seed(0)
    with ThreadPoolExecutor(max_workers=4) as pool:  # most of a run is CUDA's start
        for family, (config, dtype) in families.items():
            source = run.options.work / family
            transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(source)
            for scheme in CHECKED_SCHEMES:
                model = run.pack(source, run.options.work / f"{family}-{scheme}.qm", scheme)
                run.programs.run("qinfo", model, "--export", model.with_suffix(""), env=run.environment())
                exported = transformers.AutoModelForCausalLM.from_pretrained(model.with_suffix(""), dtype=torch.float32)
                truth = logits_up_to_a_tie(exported, torch.tensor(tokens))
                bound = MAX_KL_FLOAT if scheme == "none" else MAX_KL_QUANTIZED
                for route in ROUTES:
                    pool.submit(compare, f"{family} {scheme}", model, truth, bound, route)


def torch_device():
    """The device that the peers run on, and its name."""
    import torch

    return ("cuda", torch.cuda.get_device_name()) if torch.cuda.is_available() else ("cpu", "the CPU (no GPU)")


def time_models(run):
    with run.answer("copy") as copy:
        import torch_peers

        device, copy["device"] = torch_device()
        copy["gb_s"] = torch_peers.copy_gb_s(device)

    def bench(name, model, *flags):
        flags = ["--bench", "--device", "cuda", "--decode", run.options.decode, "--num-samples", 3, *flags]
        for tuning in ("", OVERLAP):
            with run.answer(f"{name} {tuning}".strip()) as fields:
                fields.update(run.programs.json("qrun", model, *flags, env=run.environment(tuning)))
                if copy.get("device") == fields["device_description"]:
                    fields["share_of_copy"] = fields["bandwidth_gb_s"] / copy["gb_s"]

    for shape in run.options.shapes:
        for scheme, model in run.packed_shape(shape, [MAIN_SCHEME, *(OTHER_SCHEMES if shape == MAIN_SHAPE else [])]):
            bench(f"{shape} {scheme}", model, "--prefill", run.options.prefill)
            if (shape, scheme) != (MAIN_SHAPE, MAIN_SCHEME):
                continue
            for setting, flags in SETTINGS.items():
                bench(f"{shape} {scheme} {setting}", model, "--prefill", 0, *flags)
            for tokens in (20, run.options.prefill):
                time_start(run, f"{shape} {scheme} start with {tokens} tokens", model, tokens)
            check_large_model(run, f"{shape} {scheme}", model)


def generate(run, model, tokens, *flags, tuning=""):
    prompt = ",".join(map(str, range(1, tokens + 1)))
    return run.programs.json("qrun", model, "--tokens", prompt, *flags, env=run.environment(tuning))


def time_start(run, name, model, tokens):
    """A whole process that makes one token, its exit included."""
    with run.answer(name) as fields:
        times = []
        for _ in range(3):
            start = time.monotonic()
            generate(run, model, tokens, "--device", "cuda", "-n", 1)
            times.append(time.monotonic() - start)
        fields["seconds"] = statistics.median(times)


def check_large_model(run, name, model):
    """Only at this size do kernels overlap as they do in use."""
    tokens = list(range(1, 13))
    with run.answer(f"{name} against the CPU") as fields:
        truth = run.programs.logits(model, tokens, "--device", "cpu", "--exact", env=run.environment())
        for route, (flags, tuning) in (ROUTES | {"split": (["--step"], "megabytes=3500")}).items():
            got = run.programs.logits(model, tokens, "--device", "cuda", *flags, env=run.environment(tuning))
            fields[route] = mean_kl(truth, got)
        if not max(fields.values()) < MAX_KL_QUANTIZED:
            raise ValueError("the logits are too far from the CPU's")
    with run.answer(f"{name} repeats under one seed") as fields:
        flags = ["--device", "cuda", "-n", 600, "--seed", 7, "--temperature", 0.8, "--top-k", 50, "--top-p", 0.9]
        texts = [generate(run, model, 20, *flags, tuning=tuning)["tokens"] for tuning in ("", OVERLAP, OVERLAP)]
        fields.update(tokens=len(texts[0]), different=len(set(texts[0])))
        if texts.count(texts[0]) < len(texts):
            raise ValueError("the texts differ")


def time_peers(run):
    import torch_peers

    device, device_name = torch_device()
    for measure in (torch_peers.Decoder.matrices_tok_s, torch_peers.Decoder.compiled_tok_s):
        for kind in ("int4", "bf16"):
            for shape in run.options.shapes[: None if kind == "int4" else 1]:
                with run.answer(f"{shape} {kind} {measure.__name__.removesuffix('_tok_s')}") as fields:
                    fields.update(device=device_name, tok_s=measure(torch_peers.Decoder(SHAPES[shape], kind, device)))


def sweep_variants(run):
    shapes = run.options.shapes
    shape = MAIN_SHAPE if MAIN_SHAPE in shapes else shapes[0]
    for _, model in list(run.packed_shape(shape, [MAIN_SCHEME])):
        for line in run.programs.run("time_variants", model, *SWEEP, env=run.environment()).splitlines():
            times = json.loads(line)
            run.record(f"{shape} {times.pop('variant')}", True, **times)


# In the order in which they run, each with its share of the time. What one leaves goes to those after it.
PARTS = {
    "kernels": (check_kernels, 70),
    "models": (check_models, 50),
    "speed": (time_models, 180),
    "sweep": (sweep_variants, 80),
    "sanitizer": (check_under_sanitizer, 90),
    "peers": (time_peers, 100),
}


def run_part_in_process(options, part, seconds):
    command = [
        sys.executable,
        __file__,
        *sys.argv[1:],
        "--only",
        part,
        "--work",
        options.work,
        "--seconds",
        str(seconds),
    ]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        if process.wait(seconds):
            Run(options, part).record("the part itself", False, error=f"it ended with status {process.returncode}")
    except subprocess.TimeoutExpired:
        Run(options, part).record("the part itself", False, error=f"it was stopped after {seconds:.0f} s")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
        process.wait()


def run_parts(options):
    options.out.mkdir(parents=True, exist_ok=True)
    results = options.out / "results.jsonl"
    results.write_text("")
    host = Run(options, "host")
    with host.answer("bundle") as fields:
        fields["commit"] = (BUNDLE / "COMMIT").read_text().strip()
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
        fields["gpu"] = subprocess.check_output(query, text=True, timeout=20).strip()

    parts = [part for part in PARTS if part in options.parts or not options.parts]
    with tempfile.TemporaryDirectory(dir=options.work) as work:
        options.work = work
        for index, part in enumerate(parts):
            share = PARTS[part][1] / sum(PARTS[later][1] for later in parts[index:])
            run_part_in_process(options, part, share * (host.deadline - time.monotonic()))

    answers = [json.loads(line) for line in results.read_text().splitlines()]
    failed = [f"{answer['part']}: {answer['name']}" for answer in answers if not answer["ok"]]
    print(f"\n{len(answers)} answers are in {results}; {len(failed)} failed.", *failed, sep="\n")
    return 1 if failed else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all if none is named")
    parser.add_argument("--out", type=Path, default="gpu-results", help="the folder for results and logs")
    parser.add_argument("--work", type=Path, default=tempfile.gettempdir(), help="where to make the large files")
    parser.add_argument("--seconds", type=float, default=570, help="the time for all parts together")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[MAIN_SHAPE, "Llama-3.2-1B", "Llama-2-7B"])
    parser.add_argument("--prefill", type=int, default=2048, help="tokens of the timed prompt")
    parser.add_argument("--decode", type=int, default=200, help="tokens of the timed answer")
    parser.add_argument("--only", help=argparse.SUPPRESS)  # in the process of one part
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    if options.only:
        return PARTS[options.only][0](Run(options, options.only))
    return run_parts(options)


if __name__ == "__main__":
    sys.exit(main())
