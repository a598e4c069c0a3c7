"""A differentiable all-to-all that works out what each rank receives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock._communicator import Communicator, Counts, latest
from crossdock._errors import Error
from crossdock.torch import _tensors
from crossdock.torch._compile import untraced
from crossdock.torch._group import ProcessGroup, resolve
from crossdock.torch._job import SEAT

# Takes a tensor, its splits and, if they are known, the splits to receive.
Exchange = Callable[[Tensor, Any, list[int] | None], tuple[Tensor, list[int]]]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, exchange: Exchange, splits: Any, expected: list[int] | None) -> Any:
        out, received = exchange(tensor, splits, expected)
        size = len(received)
        sent = [len(tensor) // size] * size if splits is None else [int(count) for count in _listed(splits)]
        ctx.reverse = exchange, list(received), sent
        return out, received

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _AllToAll.apply(gradients[0], *ctx.reverse)[0], None, None, None  # type: ignore[no-untyped-call]


def _listed(splits: Any) -> Any:
    return splits.tolist() if isinstance(splits, Tensor) else splits


def _exchange_of(group: dist.ProcessGroup | Communicator | None) -> Exchange:
    if group is None and not isinstance(dist.group.WORLD, ProcessGroup):
        if SEAT.job is not None and SEAT.job.is_renumbered:
            raise Error("alltoall: torch and Crossdock number the ranks differently in this job, so pass group=")
        group = latest()
    if isinstance(group, Communicator):
        comm = group
        return lambda tensor, splits, expected: comm.all_to_all(tensor, splits, recv_splits=expected)
    return resolve(group)._exchange


@untraced
def alltoall(
    tensor: Tensor, splits: Counts | None = None, group: dist.ProcessGroup | Communicator | None = None
) -> tuple[Tensor, list[int]]:
    """Sends `splits[j]` rows to rank j, or an equal share to each. Returns the rows received and their splits.

    `group` defaults to torch's default process group if that is Crossdock's, and otherwise to the whole
    group. The backward pass is an all-to-all too, so either every rank runs it or none does.
    """
    exchange = _exchange_of(group)
    (tensor,) = _tensors.settled([tensor])
    if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
        result: tuple[Tensor, list[int]] = _AllToAll.apply(tensor, exchange, splits, None)  # type: ignore[no-untyped-call]
        return result
    return exchange(tensor, splits, None)
