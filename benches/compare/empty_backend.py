"""A backend of torch.distributed that moves nothing, to time what torch's side of a call costs any in Python."""

from typing import Any

import torch
import torch.distributed as dist

NAME = "empty"


class Finished(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class Empty(dist.ProcessGroup):
    def getBackendName(self) -> str:
        return NAME

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def call(self, *arguments: object, **named: object) -> dist.Work:
        return Finished()

    alltoall_base = all_to_all_single = allreduce = broadcast = reduce = gather = scatter = barrier = call
    _allgather_base = all_gather_single = _reduce_scatter_base = reduce_scatter_single = call


def register() -> None:
    def make(store: Any, rank: int, size: int, timeout: Any) -> Empty:
        return Empty(rank, size)

    dist.Backend.register_backend(NAME, make, devices=["cpu"])
