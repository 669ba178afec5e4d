"""Limits and a lack of memory, under a cap on the address space, which a sanitized build cannot run in."""

import subprocess

import pytest
from checkpoints import llama_config, write_random_checkpoint
from oversized import CASES, run_capped, sound_model


@pytest.mark.parametrize("name", CASES)
def test_an_input_past_a_limit_gets_one_message(programs, tmp_path, name):
    write, part = CASES[name]
    done = run_capped(programs, tmp_path, write(sound_model(tmp_path), programs))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert part in done.stderr


@pytest.mark.parametrize("scheme", ["codebook", "awq-uint4"])
def test_a_pack_with_too_little_memory_fails_whole(programs, tmp_path, scheme):
    source = write_random_checkpoint(sound_model(tmp_path / "in"), llama_config(512, 1024, 1, 4, 4, 512, True, 64, 1e4))
    out = tmp_path / "out" / "model.qm"
    out.parent.mkdir()
    command = [programs.bin_dir / "qpack", source, out, "-q", scheme, "--calib-tokens", "64", "-t", "1"]
    subprocess.run(command, capture_output=True, check=True)
    whole, statuses = out.read_bytes(), set()
    for kilobytes in (int(1000 * 1.3**step) for step in range(22)):
        done = subprocess.run(["prlimit", f"--data={kilobytes}000", *command], capture_output=True, check=False)
        statuses.add(done.returncode)
        assert done.returncode == 0 or b"memory" in done.stderr, done.stderr
        assert list(out.parent.iterdir()) == [out] and out.read_bytes() == whole
    assert {0, 1} <= statuses <= {0, 1, 127}  # the last is the loader's
