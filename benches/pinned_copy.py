"""Copies between the GPU and the host pool, beside torch's bare pinned copy. Run it under `crossdock run -n 1`."""

import statistics
import time
from collections.abc import Callable

import torch

import crossdock

SIZE = 256 << 20


def speed(copy: Callable[[torch.Tensor, torch.Tensor], object], to: torch.Tensor, source: torch.Tensor) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        copy(to, source)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return SIZE / statistics.median(times) / 1e9


def main() -> None:
    device = torch.ones(SIZE, dtype=torch.uint8, device="cuda")
    comm = crossdock.init()
    pooled, bare = comm.empty(SIZE, torch.uint8), torch.empty(SIZE, dtype=torch.uint8, pin_memory=True)
    for name, order in (("device to host", 1), ("host to device", -1)):
        ours = speed(lambda to, source: comm.all_to_all(source, out=to), *(pooled, device)[::order])
        theirs = speed(lambda to, source: to.copy_(source, non_blocking=True), *(bare, device)[::order])
        print(f"{name}: pool {ours:.1f} GB/s, bare {theirs:.1f} GB/s, {ours / theirs:.1%}")


if __name__ == "__main__":
    main()
