"""Keyed send and recv."""

import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import PATHS, eventually, metric, raises, status
from support.pause import paused

import crossdock
from crossdock import AbortedError, CancelledError, MismatchError, OutOfMemoryError, PeerLostError

# test_nccl.py has the values that go through NCCL.
every_path = pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=[pytest.mark.gpu] * (p.device == "cuda")) for p in PATHS if p.transport != "nccl"],
    ids=str,
)


def await_receivers(comm, count):
    eventually(lambda: sum(call["op"] == "recv" for call in status()["ranks"][comm.rank]["calls"]) == count)


@every_path
def test_values_arrive_in_order_whichever_side_comes_first(shared, path):
    @shared(2, path).run
    def _(comm):
        other, shapes = 1 - comm.rank, [(), (0, 2), (3,), (700_001, 2), (3,)]
        comm.all_to_all(path.array([0, 0]))
        before = metric("sent_bytes_total", peer=other, transport=path.transport)
        early = ThreadPoolExecutor().submit(comm.recv, other, "early", 5)
        await_receivers(comm, 1)
        comm.barrier()
        for index, shape in enumerate(shapes):
            x = path.array(np.full(shape, index + comm.rank, "i4"))
            comm.send(x, other, "k\n\0é")
            x[...] = -1
            comm.send(None, other, "k\n\0é", step=1)
        comm.send(path.array([7], "i4"), other, "early", step=5)
        assert path.values(early.result()).tolist() == [7]
        for index, shape in enumerate(shapes):
            np.testing.assert_array_equal(
                path.values(comm.recv(other, "k\n\0é")), np.full(shape, index + other, "i4"), strict=True
            )
            assert comm.recv(other, "k\n\0é", step=1) is None
        assert metric("sent_bytes_total", peer=other, transport=path.transport) - before == 4 * (1 + 6 + 1_400_002 + 1)


@every_path
def test_a_value_is_delivered_while_its_sender_is_stopped_and_after_it_has_left(fresh, path):
    group = fresh(2, transport=path.setting)
    group.run(lambda comm: comm.all_to_all(path.array([0, 0])) and None)
    group.run(lambda comm: [comm.send(path.array(np.full(10**6, n)), 1, "k") for n in (1, 2)], [0])
    url = group.metrics_url(0)
    eventually(lambda: metric("rendezvous_pending", url, state="values") == 2)
    os.kill(group.pids[0], signal.SIGSTOP)
    total = lambda comm: int(path.values(comm.recv(0, "k")).sum())
    assert group.run(total, [1]) == [10**6]
    os.kill(group.pids[0], signal.SIGCONT)
    group.links[0].close()
    eventually(lambda: metric("rank_state", url, state="left"))
    assert group.run(total, [1]) == [2 * 10**6]
    assert group.run(lambda comm: raises(PeerLostError, lambda: comm.recv(0, "k"), "rank 0 left").ranks, [1]) == [[0]]


@pytest.mark.gpu
@pytest.mark.parametrize("path", [p for p in PATHS if p.device == "cuda" and p.transport != "nccl"], ids=str)
def test_the_receiver_may_name_the_device_and_send_does_not_wait_for_the_gpu(shared, path):
    @shared(2, path).run
    def _(comm):
        import torch

        for peer in (comm.rank, 1 - comm.rank) * 2:
            x = torch.ones(10**6, device="cuda").add_(1).zero_()
            comm.send(x, peer, "warm")
            comm.recv(peer, "warm")
            torch.cuda._sleep(10**9)
            comm.send(x.add_(3), peer, "k")
            x.zero_()
            assert not torch.cuda.current_stream().query()
            comm.send(np.full(10**6, 4), peer, "k")
            first, second = comm.recv(peer, "k", device="cpu"), comm.recv(peer, "k", device="cuda")
            assert first.is_cpu and second.is_cuda and (first == 3).all() and (second == 4).all()


def test_dtypes_and_subgroups(shared):
    @shared(4).run
    def _(comm):
        import ml_dtypes

        sub = comm.subgroup()
        for dtype in [">i2", "M8[ns]", "U3", ml_dtypes.bfloat16, np.dtype([("a", "u1"), ("b", "f8", 2)], align=True)]:
            x = np.ones(3, dtype)
            comm.send(x[:1], sub.members[1 - sub.rank], "k")
            sub.send(x, 1 - sub.rank, "k")
            np.testing.assert_array_equal(sub.recv(1 - sub.rank, "k"), x, strict=True)
            assert len(comm.recv(sub.members[1 - sub.rank], "k")) == 1


def test_send_takes_every_array_that_all_to_all_takes(shared):
    @shared(2).run
    def _(comm):
        import ml_dtypes
        import torch

        plain = np.dtype([("a", "i4"), ("b", ">f8"), ("c", "u1", (2, 3))])
        for dtype in [
            plain[["b", "a"]],
            np.dtype({"names": ["whole", "half"], "formats": ["u4", "u2"], "offsets": [0, 0]}),
            np.dtype([(f"field{index}", "f4") for index in range(2000)]),
            np.dtype([("a", "u1"), (("Title", "b"), "f8")], align=True),
            np.dtype([("a", ml_dtypes.bfloat16), ("inner", plain, (2,))]),
            np.dtype((np.record, plain)),
            np.dtype(("i4", [("low", "i2"), ("high", "i2")])),
        ]:
            x = np.frombuffer(np.arange(4 * dtype.itemsize).astype("u1"), dtype).reshape(2, 2)
            comm.all_to_all(x)
            comm.send(x, 1 - comm.rank, "records")
            y = comm.recv(1 - comm.rank, "records")
            assert (str(y.dtype), y.shape) == (str(dtype), x.shape) and bytes(y.view("u1")) == bytes(x.view("u1"))
        comm.send(torch.ones((1,) * 2000), 1 - comm.rank, "deep")
        assert comm.recv(1 - comm.rank, "deep").dim() == 2000


def test_a_rank_can_send_to_itself_and_hand_memory_over(shared):
    @shared(1).run
    def _(comm):
        x = comm.empty(10**6, "u1")
        x[:] = 1
        before = metric("copy_bytes_total")
        comm.send(x, 0, "k")
        comm.send(x, 0, "k", hand_over=True)
        comm.select([0], "another").cleanup(0)
        copy, same = comm.recv(0, "k"), comm.recv(0, "k")
        assert same is x and not np.shares_memory(copy, x) and (copy == 1).all()
        assert metric("copy_bytes_total") - before == 10**6


def test_refusals_name_their_cause(shared):
    @shared(2).run
    def _(comm):
        for call, cause in [
            (lambda: comm.send(None, 2, "k"), "rank 2 is outside"),
            (lambda: comm.recv(-1, "k"), "rank -1 is outside"),
            (lambda: comm.send(None, 0, "é" * 513), "1026 bytes"),
            (lambda: comm.recv(0, 5), "must be a string"),
            (lambda: comm.send(np.array([{}]), 0, "k"), "Python objects"),
            (lambda: comm.send("text", 0, "k"), "not str"),
            (lambda: comm.send(None, 1 - comm.rank, "k", hand_over=True), "to itself"),
        ]:
            raises(MismatchError, call, cause, ranks=[comm.rank])
        comm.send(None, comm.rank, "é" * 512)
        assert comm.recv(comm.rank, "é" * 512, timeout=30) is None


def test_a_cancelled_or_timed_out_receive_loses_no_later_value(shared):
    @shared(2).run
    def _(comm):
        other, token, threads = 1 - comm.rank, crossdock.CancelToken(), ThreadPoolExecutor(3)
        pending = [threads.submit(comm.recv, other, key, cancel=token if key != "c" else None) for key in "abc"]
        await_receivers(comm, 3)
        token.cancel()
        for receive in pending[:2]:
            raises(CancelledError, receive.result, "cancelled")
        raises(crossdock.TimeoutError, lambda: comm.recv(other, "a", timeout=0.1), "still usable", ranks=[other])
        comm.barrier()
        for key in "abc":
            comm.send(np.array(ord(key)), other, key)
        raises(CancelledError, lambda: comm.recv(other, "a", cancel=token))
        assert [comm.recv(other, "a"), comm.recv(other, "b"), pending[2].result()] == [97, 98, 99]


def test_unreceived_values_count_against_the_limit_until_either_side_cleans_up(fresh):
    @fresh(2, memory={"hostLimit": "32Mi"}, timeout="2s").run
    def _(comm):
        x = np.zeros(10 << 20, "u1")
        for cleaner in (0, 1):
            waiter = ThreadPoolExecutor().submit(comm.recv, 0, "never", 1, 60) if comm.rank == 1 else None
            if comm.rank == 0:
                for step in (1, 1, 2):
                    comm.send(x, 1, "k", step)
                raises(OutOfMemoryError, lambda: comm.send(x, 1, "k"), "32 MiB", ranks=[0])
                eventually(lambda: metric("rendezvous_pending", state="receivers") == 1)
            comm.barrier(60)
            if comm.rank == cleaner:
                comm.cleanup(1)
            if comm.rank == 0:
                eventually(lambda: metric("pool_bytes", state="in_use") == 10 << 20)
            comm.barrier()
            if comm.rank == 1:
                raises(CancelledError, waiter.result, "cleaned up")
                assert len(comm.recv(0, "k", 2)) == 10 << 20
            else:
                eventually(lambda: metric("pool_bytes", state="in_use") == 0)
            comm.barrier()


def test_abort_and_close_reach_pending_receives_and_rejoin_drops_values(fresh):
    @fresh(2).run
    def _(comm):
        other = 1 - comm.rank
        comm.send(np.ones(10**6), other, "old")
        pending = ThreadPoolExecutor().submit(comm.recv, other, "k")
        await_receivers(comm, 1)
        comm.barrier()
        if comm.rank == 0:
            eventually(lambda: [call["op"] for call in status()["ranks"][1]["calls"]] == ["recv"])
            comm.abort("enough")
        raises(AbortedError, pending.result, "enough", ranks=[0])
        raises(AbortedError, lambda: comm.send(None, 0, "k"), "enough")
        comm = comm.rejoin()
        assert metric("pool_bytes", state="in_use") == 0
        raises(crossdock.TimeoutError, lambda: comm.recv(other, "old", timeout=0))
        pending = ThreadPoolExecutor().submit(comm.recv, comm.rank, "k")
        await_receivers(comm, 1)
        comm.barrier()
        comm.close()
        raises(crossdock.Error, pending.result, "closed")


def test_a_sender_that_dies_is_named(fresh):
    group = fresh(2)
    group.run(lambda comm: setattr(sys, "comm", comm))
    group.start(lambda: raises(PeerLostError, lambda: sys.comm.recv(1, "k"), "rank 1 died").ranks, [0])
    os.kill(group.pids[1], signal.SIGKILL)
    assert group.results([0]) == [[1]]


LARGE = 256 << 20


def begin_receiving(comm):
    for _ in range(20):
        raises(crossdock.TimeoutError, lambda: comm.recv(0, "k", timeout=0), "still usable")
        if metric("pool_bytes", state="in_use") == LARGE:
            return
    raise AssertionError("nothing is kept of what came")


def test_a_receiver_that_polls_or_cancels_gets_large_values_in_order(fresh):
    group = fresh(2, transport="Tcp")
    group.run(lambda comm: setattr(sys, "comm", comm))
    group.run(lambda: [sys.comm.send(x, 1, "k") for x in (np.arange(LARGE // 8), np.arange(3), None)], [0])

    def cancel():
        token = crossdock.CancelToken()
        threading.Timer(0.1, token.cancel).start()
        raises(CancelledError, lambda: sys.comm.recv(0, "k", cancel=token))
        assert metric("pool_bytes", state="in_use") == LARGE

    def poll():
        values = []
        for _ in range(500):
            with contextlib.suppress(crossdock.TimeoutError):
                values.append(sys.comm.recv(0, "k", timeout=0))
            if len(values) == 3:
                break
        assert np.array_equal(values[0], np.arange(LARGE // 8)) and len(values[1]) == 3 and values[2] is None

    group.run(lambda: begin_receiving(sys.comm), [1])
    with paused(group.agent_pid(0)):
        group.run(cancel, [1])
    group.run(poll, [1])


def test_what_a_receive_kept_is_freed_by_either_sides_cleanup_and_by_the_epochs_end(fresh):
    group = fresh(2, transport="Tcp")
    group.run(lambda comm: setattr(sys, "comm", comm))
    cleanup, abort = lambda: sys.comm.cleanup(0), lambda: sys.comm.abort("enough")
    for rank, end in [(1, cleanup), (0, cleanup), (0, abort)]:
        group.run(lambda: sys.comm.send(np.zeros(LARGE, "u1"), 1, "k"), [0])
        group.run(lambda: sys.comm.trim() or begin_receiving(sys.comm), [1])
        group.run(end, [rank])
        group.run(lambda: eventually(lambda: metric("pool_bytes", state="in_use") == 0), [1])
        if end is cleanup:
            group.run(lambda: sys.comm.send(np.array(5), 1, "k"), [0])
            assert group.run(lambda: int(sys.comm.recv(0, "k")), [1]) == [5]


@pytest.mark.parametrize("debug", [[], ["Guard", "NanFill"]], ids=["plain", "debug"])
def test_close_leaves_an_unreceived_value_to_the_agent_and_keeps_nothing(fresh, debug):
    group = fresh(2, memory={"debug": debug})

    def pools():
        links = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in links + lines if "memfd:crossdock" in line]

    def leave(comm):
        if comm.rank == 0:
            comm.send(np.arange(1000), 1, "k")
            comm.close()

    group.run(leave)
    assert group.run(pools, [0]) == [[]]
    assert group.run(lambda comm: comm.recv(0, "k").tolist(), [1]) == [list(range(1000))]
