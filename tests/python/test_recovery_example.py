"""examples/checkpoint.py gives the right answer whatever befalls it."""

import functools
import hashlib
import re
import shutil
import sys

import numpy as np
import pytest
from support import ROOT, crossdock_run

SIZE = 3


def run(directory, *arguments, flags=()):
    program = [sys.executable, ROOT / "examples/checkpoint.py", directory, *arguments]
    result = crossdock_run("-n", SIZE, *flags, "--", *program)
    assert result.returncode == 0, result.stderr
    digests = [digest for _, digest in sorted(re.findall(r"rank (\d) finished with digest (\w+)", result.stdout))]
    starts = re.findall(r"rank \d starts epoch (\d+) from step (\d+)", result.stdout)
    return digests, sorted((int(epoch), int(step)) for epoch, step in starts), result


@functools.cache
def expected(steps):
    """The same computation in one process."""
    plate = np.vstack([np.random.default_rng(rank).random((32, 32 * SIZE)) for rank in range(SIZE)])
    for _ in range(steps):
        plate = (0.9 * plate + 0.05 * (np.roll(plate, 1, axis=1) + np.roll(plate, -1, axis=1))).T
    return [hashlib.sha256(band.tobytes()).hexdigest()[:16] for band in np.split(plate, SIZE)]


@pytest.mark.parametrize(("transport", "crash_at", "resumed_from"), [("auto", 35, 30), ("tcp", 41, 40), ("auto", 5, 0)])
def test_survivors_go_back_to_the_checkpoint_and_only_the_dead_rank_restarts(
    tmp_path, transport, crash_at, resumed_from
):
    flags = ["--max-restarts", 1, "--transport", transport]
    digests, starts, result = run(tmp_path, "--steps", 55, "--crash-at", crash_at, flags=flags)
    assert digests == expected(55)
    assert starts == [(1, 0)] * SIZE + [(2, resumed_from)] * SIZE
    assert sorted(re.findall(r"rank (\d) rejoins after: .*rank 2 died", result.stdout)) == ["0", "1"]
    assert re.findall(r"rank (\d) failed", result.stderr) == ["2"]


def test_a_checkpoint_that_one_rank_lacks_is_not_used(tmp_path):
    early, late = tmp_path / "early", tmp_path / "late"
    run(early, "--steps", 10)
    run(late, "--steps", 20)
    shutil.copy(late / "rank-0-step-20.npy", early)
    digests, starts, _ = run(early, "--steps", 30)
    assert (digests, starts) == (expected(30), [(1, 10)] * SIZE)
    assert sorted(path.name for path in early.iterdir()) == [f"rank-{rank}-step-30.npy" for rank in range(SIZE)]


@pytest.mark.parametrize("size", [SIZE - 1, SIZE + 1])
def test_checkpoints_of_another_group_size_are_refused_and_kept(tmp_path, size):
    run(tmp_path, "--steps", 10)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = crossdock_run("-n", size, "--", sys.executable, ROOT / "examples/checkpoint.py", tmp_path)
    assert result.returncode == 1
    assert result.stderr.count(f"saved by {SIZE} ranks, and this group has {size}") == size
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
