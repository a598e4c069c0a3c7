"""A rank's program: times the Python contenders by the method of `crossdock bench`.

usage: python_rank.py DEVICE SECONDS JOBS, where each job in the JSON list is [contender, size, splits, touch]
"""

import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from cases import Case
from loopback import use_loopback

import crossdock.torch

Call = Callable[[], Any]
LEAST_CALLS = 5
# Patterns are written and checked this many words at a time, which takes no memory to speak of.
PIECE = 1 << 17
STEP = 0x1E3779B97F4A7C15


def pieces(x: torch.Tensor, counts: list[int], seeds: list[int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each piece of each block, with the words that belong there."""
    most = PIECE if x.is_cpu else 64 * PIECE
    ramp = torch.arange(min(most, max(counts)), device=x.device) * STEP
    for block, seed in zip(x.split(counts), seeds, strict=True):
        for number, piece in enumerate(block.split(most)):
            yield piece, ramp[: len(piece)] + (seed + (number << 40))


def seed(source: int, target: int, round_: int) -> int:
    return (source * 4099 + target) * 1000003 + round_


@functools.cache
def group_on(backend: str) -> dist.ProcessGroup:
    if not dist.is_initialized():
        dist.init_process_group("crossdock")
    return dist.new_group(backend=backend)


def prepare(name: str, comm: crossdock.Communicator, x: Any, sent: list[int], received: list[int]) -> Call:
    if name == "pooled":
        return lambda: comm.all_to_all(x, sent)[0]
    out = np.empty(sum(received), np.int64) if isinstance(x, np.ndarray) else x.new_empty(sum(received))
    if name == "told":
        return lambda: comm.all_to_all(x, sent, out=out, recv_splits=received)[0]
    group = group_on(name.removesuffix("-counts"))
    counts = torch.tensor(sent, device=x.device)
    answer, counts_first = torch.empty_like(counts), name.endswith("-counts")

    def call() -> Any:
        if counts_first:
            dist.all_to_all_single(answer, counts, group=group)
        dist.all_to_all_single(out, x, answer.tolist() if counts_first else received, sent, group)
        return out

    return call


def as_timed(call: Call, x: torch.Tensor, touch: bool) -> Call:
    if x.is_cuda:
        scratch, stream = torch.empty(1024, device=x.device), torch.cuda.current_stream()

        def until_ready() -> Any:
            if touch:
                scratch.fill_(1)
            out = call()
            stream.synchronize()
            return out

        return until_ready
    lines = x.numpy()[::8]

    def touching() -> Any:
        np.bitwise_or(lines, 0, out=lines)
        out = call()
        np.add.reduce((out if isinstance(out, np.ndarray) else out.numpy())[::8])
        return out

    return touching if touch else call


def measure(comm: crossdock.Communicator, name: str, device: str, seconds: float, case: Case) -> float:
    me, ranks, matrix = comm.rank, range(comm.size), case.matrix(comm.size)
    sent, received = matrix[me], [row[me] for row in matrix]
    x = torch.empty(sum(sent), dtype=torch.int64, device=device)
    given = x.numpy() if device == "cpu" and name in ("pooled", "told") else x
    call = as_timed(prepare(name, comm, given, sent, received), x, case.touch)
    samples: list[float] = []
    started, clock = 0.0, time.perf_counter
    for round_ in itertools.count():
        for piece, words in pieces(x, sent, [seed(me, target, round_) for target in ranks]):
            piece.copy_(words)
        if x.is_cuda:
            torch.cuda.synchronize()
        comm.barrier()
        for _ in range(min(max((32 << 20) // case.bytes, 5), 200) if round_ else 2):
            start = clock()
            out = None
            out = call()
            samples.append(clock() - start)
        if round_ == 0:
            samples, started = [], clock()
        wanted = pieces(torch.as_tensor(out), received, [seed(source, me, round_) for source in ranks])
        if not all(torch.equal(piece, words) for piece, words in wanted):
            sys.exit(f"{name} gave rank {me} wrong bytes")
        if not comm.all_reduce(np.array(len(samples) < LEAST_CALLS or clock() - started < seconds), "max"):
            break
    return float(comm.all_reduce(np.array(statistics.median_low(samples) * 1e6), "max"))


def main() -> None:
    device, seconds, jobs = sys.argv[1:]
    use_loopback()
    comm = crossdock.init()
    for name, *case in json.loads(jobs):
        median = measure(comm, name, device, float(seconds), Case(*case))
        if comm.rank == 0:
            print("median_us", median, flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
