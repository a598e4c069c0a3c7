"""Calls on ordinary tensors skip the backend's Python, and no caller or peer can tell."""

import contextlib

import torch
import torch.distributed as dist
from support import raises
from torch.distributed import ReduceOp

import crossdock
from crossdock.torch import _recorder
from torch_backend import ranks


def took_shortcut():
    return not isinstance(_recorder.calls[-1], _recorder.Call)


def make_calls(rank, count, group=None):
    """What each call leaves in its tensors."""
    calls = [
        lambda x, y: dist.all_to_all_single(y, x, group=group),
        lambda x, y: dist.all_reduce(x, ReduceOp.MAX, group),
        lambda x, y: dist.all_gather_into_tensor(y, x[:count], group),
        lambda x, y: dist.reduce_scatter_tensor(y[:count], x, group=group),
        lambda x, y: dist.broadcast(x, 2, group),
        lambda x, y: dist.reduce(x if rank == 1 else x.clone(), 1, group=group),
        lambda x, y: dist.gather(x[:count], list(y.chunk(4)) if rank == 3 else None, 3, group),
        lambda x, y: dist.scatter(y[:count], list(x.chunk(4)) if rank == 1 else None, 1, group),
        lambda x, y: dist.barrier(group),
    ]
    for call in calls:
        x = torch.arange(8.0 * count).view(-1, 2) % 1021 + 5 * rank
        call(x, y := torch.zeros_like(x))
        yield x, y


def test_ranks_may_differ_in_whether_they_take_one(job):
    @job
    def _(rank):
        for count in (1, 300, 100_000):
            expected = list(make_calls(rank, count, ranks.gloo()))
            for is_watched in (False, rank % 2 == 1, rank % 2 == 0):
                with torch.autograd.profiler.profile() if is_watched else contextlib.nullcontext():
                    for number, found in enumerate(make_calls(rank, count)):
                        torch.testing.assert_close(found, expected[number])
                        # A barrier takes none once the process has used a GPU.
                        assert took_shortcut() != is_watched or (number == 8 and torch.cuda.is_initialized())


def test_awkward_tensors_take_none(job):
    @job
    def _(rank):
        values = lambda: torch.arange(6.0).view(2, 3) + rank
        for x, is_ordinary in [
            (values().t(), False),
            (values()._neg_view(), False),
            (values().to_sparse(), False),
            (values()[:, :1], False),
            (values()[1:, 1:], True),
            (values()[1, 2], True),
            (values()[:0].t(), True),
            (torch.nn.Parameter(values()), True),
        ]:
            expected = x.detach().to_dense().resolve_neg().clone(memory_format=torch.contiguous_format)
            dist.all_reduce(expected, group=ranks.gloo())
            dist.all_reduce(x)
            assert took_shortcut() == is_ordinary and torch.equal(x.to_dense(), expected)
        nested = torch.nested.nested_tensor([values()])
        raises(crossdock.MismatchError, lambda: dist.all_reduce(nested), "nested")
        (freed := values()[1]).untyped_storage().resize_(0)
        raises(crossdock.MismatchError, lambda: dist.all_reduce(freed), "no memory of its own")


def test_a_tensor_that_shares_its_memory_until_written_gets_its_own(job):
    @job
    def _(rank):
        original = torch.ones(5)
        dist.all_reduce(copy := original._lazy_clone())
        assert took_shortcut() and (original.tolist(), copy.tolist()) == ([1] * 5, [4] * 5)


def test_its_handle_has_the_outputs(job):
    @job
    def _(rank):
        options, tensors = dist.AllreduceOptions(), [x := torch.ones(3)]
        options.asyncOp = False
        work = dist.group.WORLD.allreduce(tensors, options)
        tensors.clear()
        assert took_shortcut() and work.wait() and work.is_completed() and work.exception() is None
        assert work.result()[0] is x and work.get_future().wait()[0].tolist() == [4] * 3


def test_an_asynchronous_one_is_pending_in_the_recorder_and_keeps_its_tensors(job, tmp_path):
    looked = ranks.Signal(tmp_path)

    @job
    def _(rank):
        if rank:
            looked.wait()
        out = torch.zeros(400_000)
        works = [dist.all_to_all_single(out, torch.full_like(out, rank), async_op=True)]
        works.append(dist.all_reduce(out, async_op=True))
        # These would take the first call's input's place, had it been freed.
        others = [torch.full_like(out, -1) for _ in range(4)]
        assert took_shortcut()
        if rank == 0:
            assert not _recorder._is_completed(_recorder.calls[-1])
            looked.give()
        assert works[1].get_future().wait()[0] is out and works[0].wait() and others
        assert torch.equal(out, 4 * torch.arange(4.0).repeat_interleave(100_000))
        assert _recorder._is_completed(_recorder.calls[-1])
