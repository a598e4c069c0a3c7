"""Moves tokens to the ranks that hold their experts, and the results back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import crossdock.torch


class AllToAll(torch.autograd.Function):
    """Plain torch.distributed, so it runs on any backend."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.reverse = received, sent, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradients[0], *ctx.reverse), None, None, None


all_to_all: Callable[..., Tensor] = AllToAll.apply


@dataclass
class Route:
    """What one dispatch moved, which its combine reverses."""

    sent: list[int]
    received: list[int]
    # The rows that arrived from each rank for each of this rank's experts.
    arrivals: Tensor


@dataclass
class Exchange:
    group: dist.ProcessGroup
    # Use crossdock.torch.alltoall, whose output is pool memory that peers on the node write directly.
    pooled: bool = False

    def _move(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.pooled:
            return crossdock.torch.alltoall(rows, sent, self.group)[0]
        return all_to_all(rows, sent, received, self.group)

    def dispatch(self, rows: Tensor, counts: Tensor) -> tuple[Tensor, Route]:
        """`rows` are sorted by expert, and `counts`, on the CPU, has the rows for each."""
        counts = counts.view(self.group.size(), -1)
        arrivals = torch.empty_like(counts)
        dist.all_to_all_single(arrivals, counts, group=self.group)
        route = Route(counts.sum(1).tolist(), arrivals.sum(1).tolist(), arrivals)
        return self._move(rows, route.sent, route.received), route

    def combine(self, rows: Tensor, route: Route) -> Tensor:
        return self._move(rows, route.received, route.sent)
