"""What the four processes that these tests share know of themselves."""

import functools
import os
import traceback
import uuid
from pathlib import Path

import torch.distributed as dist
from support import eventually

import crossdock.torch
from torch_backend import loopback

SIZE = 4
# torch's number for each of Crossdock's ranks. None agree, so every test checks the map.
TORCH_RANKS = [2, 0, 3, 1]
ASSIGNMENTS = [[2, 0], [1, 3]]


def start(backend="crossdock", **options):
    """Returns torch's rank."""
    loopback.confine()
    dist.init_process_group(backend, rank=TORCH_RANKS[int(os.environ["RANK"])], world_size=SIZE, **options)
    return dist.get_rank()


def start_apart(store, backend, **options):
    """With a store of its own: Gloo cannot start twice from one."""
    return start(backend, init_method=f"file://{store}", **options)


def call(function, store):
    """If it fails, the other ranks are told why, rather than left to time out."""
    rank = dist.get_rank() if dist.is_initialized() else start_apart(store, "crossdock")
    try:
        return function(rank)
    except BaseException:
        traceback.print_exc()
        crossdock.torch.communicator().abort("the test failed on this rank; see the log")
        raise


def stop():
    if dist.is_initialized():
        dist.destroy_process_group()
    gloo.cache_clear()


@functools.cache
def gloo():
    return dist.new_group(backend="gloo")


def blamed(*torch_ranks):
    return sorted(TORCH_RANKS.index(rank) for rank in torch_ranks)


class Signal:
    """Orders ranks without the backend."""

    def __init__(self, directory):
        self.path = Path(directory, uuid.uuid4().hex)

    def give(self):
        self.path.touch()

    def wait(self):
        eventually(self.path.exists)
