"""A rank's program for whatever is measured through torch.distributed, on Crossdock's backend or a peer's."""

import functools
import gc
import time

import empty_backend
import holdings
import timing
import torch
import torch.distributed as dist
from loopback import use_loopback
from rank import DEVICE, FOLDER, RANK, SIZE, Columns, check, serve, share
from torch_calls import Call

import crossdock

SMALL, LARGE = 4 << 10, 32 << 20
SUBGROUPS, RECEIVES = 100, 1000


@functools.cache
def group_on(backend: str) -> dist.ProcessGroup:
    if backend == "nccl-abortable":
        # The mode that Crossdock uses NCCL in.
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 0
        return dist.new_group(backend="nccl", pg_options=options)
    return dist.new_group(backend=backend)


def call(backend: str, name: str, size: int) -> Columns:
    subject, comm = Call(group_on(backend), name, size), crossdock.init()
    # Back to back, a root could run ahead of its calls' ends. A round trip keeps its own pace.
    before = timing.nothing if name == "round_trip" and DEVICE == "cpu" else comm.barrier
    after = torch.cuda.current_stream().synchronize if DEVICE == "cuda" else timing.nothing
    verify = (lambda _: None) if backend == empty_backend.NAME else subject.verify
    host, done = timing.medians(subject.run, verify, size, before=before, after=after)
    return {"host": host, "done": done}


def asynchronous(backend: str) -> Columns:
    def timed(subject: Call, size: int) -> float:
        return timing.medians(subject.run, subject.verify, size)[1]

    group = group_on(backend)
    columns = {
        "4 KiB, blocking": timed(Call(group, "all_to_all", SMALL), SMALL),
        "4 KiB, `async_op` and `wait`": timed(Call(group, "async_all_to_all", SMALL), SMALL),
    }
    large = Call(group, "all_to_all", LARGE)
    alone = max(share(timed(large, LARGE)))

    def overlapped() -> None:
        work = large.start_all_to_all()
        # As a caller that waits for its GPU, this leaves the core free.
        time.sleep(alone / 1e6)
        work.wait()

    large.run = overlapped
    return columns | {"32 MiB, blocking": alone, "32 MiB, beside work as long": timed(large, LARGE)}


def held() -> Columns:
    return {"descriptors": holdings.descriptors(), "threads": holdings.threads(), "KiB": holdings.resident_kib()}


def gained(before: Columns) -> Columns:
    return {f"more {name}": value - before[name] for name, value in held().items()}


def subgroups(backend: str) -> Columns:
    def use(count: int) -> None:
        for step in range(count):
            group, x = dist.new_group(backend=backend), torch.full([1], step)
            dist.all_reduce(x, group=group)
            check(x.item() == step * SIZE, f"all_reduce on {backend}")
            dist.destroy_process_group(group)

    # What the first ones load and open is kept for good.
    use(3)
    share()
    before, start = held(), time.perf_counter()
    use(SUBGROUPS)
    took = time.perf_counter() - start
    share()
    return {"ms for each": took / SUBGROUPS * 1e3, **gained(before)}


def receives(backend: str) -> Columns:
    """Rank 0 posts them all before rank 1 sends."""
    group, sent = group_on(backend), torch.arange(1, RECEIVES + 1)[:, None]
    Call(group, "round_trip", SMALL).verify(0)
    rows = torch.zeros_like(sent)
    # A full collection takes longer than all of them, and would fall on whichever backend came to it.
    gc.collect()
    before, start = held(), time.perf_counter()
    works = [dist.irecv(row, 1, group, tag) for tag, row in enumerate(rows)] if RANK == 0 else []
    columns = {"ms to post": (time.perf_counter() - start) * 1e3, **gained(before)}
    share()
    start = time.perf_counter()
    if RANK == 1:
        for tag, row in enumerate(sent):
            dist.send(row, 0, group, tag)
    if RANK:
        return {}
    for work in works:
        work.wait()
    check(torch.equal(rows, sent), f"irecv on {backend}")
    return columns | {"ms to receive": (time.perf_counter() - start) * 1e3}


def main() -> None:
    use_loopback()
    empty_backend.register()
    crossdock.init()
    dist.init_process_group("crossdock", f"file://{FOLDER}/store", rank=RANK, world_size=SIZE)
    serve(call, asynchronous, subgroups, receives)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
