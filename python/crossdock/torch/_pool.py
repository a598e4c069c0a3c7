"""Lets ordinary torch code allocate from the device pool."""

import functools
from typing import Any

import torch

from crossdock import _native
from crossdock._communicator import Communicator, latest
from crossdock._errors import Error


@functools.cache
def _pool(gpu: int) -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, "crossdock_allocate", "crossdock_free")
    # The pool does not keep its allocator alive, so the cache holds both.
    return torch.cuda.MemPool(allocator.allocator()), allocator  # type: ignore[no-untyped-call]


def mem_pool(comm: Communicator | None = None) -> "torch.cuda.MemPool":
    """The current GPU's pool, for `torch.cuda.use_mem_pool`. Peers on the GPU reach its tensors in place."""
    if not torch.cuda.is_available():
        raise Error("mem_pool needs a GPU, and torch finds none")
    _native.serve_torch_allocator((comm or latest())._open())
    pool: torch.cuda.MemPool = _pool(torch.cuda.current_device())[0]
    return pool
