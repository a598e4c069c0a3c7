"""Asynchronous calls, threads and streams."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import eventually, raises

import crossdock
from torch_backend import ranks

# About 50 ms of an H100's clock.
LONG = 100_000_000


def test_a_call_returns_before_a_late_peer_and_ends_without_wait(job, device, tmp_path):
    started = [ranks.Signal(tmp_path) for _ in range(ranks.SIZE - 1)]

    @job
    def _(rank):
        x, out = torch.full((400_000,), float(rank), device=device), torch.empty(400_000, device=device)
        if rank == 3:
            for signal in started:
                signal.wait()
        splits = [100_000] * 4
        works = [dist.all_reduce(x, async_op=True), dist.all_to_all_single(out, x, splits, splits, async_op=True)]
        splits.clear()
        splits.append("changed while the call waits")
        if rank != 3:
            assert not any(work.is_completed() for work in works)
            raises(crossdock.TimeoutError, lambda: works[0].wait(timedelta(milliseconds=10)), "still pending")
            started[rank].give()
        eventually(works[1].is_completed)
        assert works[0].is_completed() and (out == 6).all()


def test_calls_keep_their_order_however_each_rank_makes_them(job, device):
    @job
    def _(rank):
        x = torch.zeros(30_000, dtype=torch.int64, device=device)
        x[rank] = 1
        for index in range(20):
            dist.all_reduce(x, async_op=(index + rank) % 3 > 0)
        dist.all_reduce(x)
        assert x[:5].tolist() == [4**20] * 4 + [0]


def test_a_pending_receive_holds_up_nothing_else(job, device):
    @job
    def _(rank):
        first, second = torch.zeros(1, device=device), torch.zeros(1, device=device)
        pending = dist.irecv(first, rank ^ 1, tag=1)
        dist.send(torch.full_like(first, 2), rank ^ 1, tag=2)
        dist.recv(second, rank ^ 1, tag=2)
        assert not pending.is_completed()
        dist.barrier()
        dist.send(torch.ones_like(first), rank ^ 1, tag=1)
        pending.wait()
        assert (first.item(), second.item()) == (1, 2)


def test_a_futures_callback_may_make_a_call_and_wait_for_it(job, device):
    @job
    def _(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        for _ in range(10):
            x, y = torch.ones(5, device=device), torch.ones(7, device=device)
            future = dist.all_reduce(x, async_op=True).get_future().then(again)
            dist.all_reduce(y)
            assert (future.wait() == 16).all() and (y == 4).all()


def test_threads_use_groups_of_their_own(job, device):
    @job
    def _(rank):
        groups = [dist.new_group(), dist.new_group(), dist.new_subgroups(2)[0]]

        def use(index):
            for step in range(30):
                x = torch.full((1 + 1000 * step,), float(index + step), device=device)
                if work := dist.all_reduce(x, group=groups[index], async_op=step % 2 == 0):
                    work.wait()
                assert (x == (index + step) * groups[index].size()).all()

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(use, [(rank + index) % 3 for index in range(3)]))


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["blocking", "wait", "future", "message"])
def test_calls_follow_the_callers_stream_and_wait_orders_another(job, how):
    @job
    def _(rank):
        for slow in (0, 3):
            with torch.cuda.stream(torch.cuda.Stream()):
                x, out = torch.zeros(2**20, device="cuda"), torch.zeros(2**20, 2, device="cuda")[:, 0]
                if rank == slow:
                    torch.cuda._sleep(LONG)
                x.fill_(1)
                out.fill_(-1)
                if how == "message":
                    work = dist.irecv(out, rank ^ 1)
                    dist.send(x, rank ^ 1)
                else:
                    work = dist.all_to_all_single(out, x, async_op=how != "blocking")
                # The input's memory must not be reused while the call still needs it.
                del x
                torch.full((2**20,), -2.0, device="cuda")
                reader = torch.cuda.current_stream() if how == "blocking" else torch.cuda.Stream()
            with torch.cuda.stream(reader):
                if work is not None:
                    (work.get_future() if how == "future" else work).wait()
                assert out.sum().item() == 2**20


@pytest.mark.gpu
def test_the_callers_stream_runs_on_while_a_call_waits(job, tmp_path):
    computed = [ranks.Signal(tmp_path) for _ in range(ranks.SIZE - 1)]

    @job
    def _(rank):
        x, y = torch.ones(2**20, device="cuda"), torch.ones(2**20, device="cuda")
        if rank == 3:
            for signal in computed:
                signal.wait()
        work = dist.all_reduce(x, async_op=True)
        assert (y + y).sum().item() == 2**21
        if rank != 3:
            computed[rank].give()
        work.wait()
        assert (x == 4).all()
