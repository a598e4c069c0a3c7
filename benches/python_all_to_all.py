"""A rank's program: times one Python contender by the method of `crossdock bench`.

Rank 0 prints "BYTES MEDIAN_US HOST_US" for each size; the last is the time until the call returned.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import crossdock

Call = Callable[[], Any]


def words(source: int, target: int, round_: int, count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int64) * 0x1E3779B97F4A7C15 + ((source * 4099 + target) * 1000003 + round_)


def prepare(name: str, comm: crossdock.Communicator, x: Any, sent: list[int], received: list[int]) -> Call:
    if name == "crossdock":
        return lambda: comm.all_to_all(x, sent)[0]
    out = x.new_empty(sum(received))
    if name == "crossdock-told":
        return lambda: comm.all_to_all(x, sent, out=out, recv_splits=received)[0]
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group(name.removesuffix("-counts"))
    counts = torch.tensor(sent, device=x.device)
    answer = torch.empty_like(counts)

    def call() -> Any:
        if name.endswith("-counts"):
            dist.all_to_all_single(answer, counts)
        dist.all_to_all_single(out, x, answer.tolist() if name.endswith("-counts") else received, sent)
        return out

    return call


def measure(name: str, device: str, touch: bool, seconds: float, matrix: list[list[int]]) -> None:
    comm = crossdock.init()
    me, sent, received = comm.rank, matrix[comm.rank], [row[comm.rank] for row in matrix]
    x = host = np.empty(sum(sent), np.int64)
    on_gpu = device == "cuda"
    if on_gpu or name != "crossdock":
        import torch

        x = torch.from_numpy(host).to(device)
        scratch = torch.empty(1024, device=device)
    call = prepare(name, comm, x, sent, received)
    run = 1 if touch and not on_gpu else min(max((32 << 20) // host.nbytes, 5), 200)
    samples: list[tuple[float, float]] = []
    round_, started = 0, 0.0
    while True:
        host[:] = np.concatenate([words(me, target, round_, count) for target, count in enumerate(sent)])
        if on_gpu:
            x.copy_(torch.from_numpy(host))
        comm.barrier()
        for _ in range(run + (round_ == 0)):
            out = None
            start = time.perf_counter()
            if on_gpu and touch:
                scratch.fill_(1)
            out = call()
            returned = time.perf_counter()
            if on_gpu:
                torch.cuda.current_stream().synchronize()
            samples += [((time.perf_counter() if on_gpu else returned) - start, returned - start)] * (round_ > 0)
        started = started or time.perf_counter()
        expected = np.concatenate([words(source, me, round_, count) for source, count in enumerate(received)])
        if not np.array_equal(out.cpu() if on_gpu else out, expected):
            sys.exit(f"{name} gave rank {me} wrong bytes")
        round_ += 1
        if not comm.all_reduce(np.array(len(samples) < 10 or time.perf_counter() - started < seconds), "max"):
            break
    medians = comm.all_reduce(np.array([statistics.median(column) for column in zip(*samples, strict=True)]), "max")
    if me == 0:
        print(host.nbytes, *(medians * 1e6), flush=True)


def main() -> None:
    name, device, touch, seconds, matrices = sys.argv[1:]
    # NCCL refuses ranks that share a GPU unless each poses as a host of its own.
    os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    for matrix in json.loads(matrices):
        measure(name, device, touch == "1", float(seconds), matrix)
    if "torch" in sys.modules and sys.modules["torch"].distributed.is_initialized():
        sys.modules["torch"].distributed.destroy_process_group()


if __name__ == "__main__":
    main()
