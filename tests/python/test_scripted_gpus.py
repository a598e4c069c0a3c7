"""Choices and races that one real GPU cannot show, on the scripted driver and NCCL of scripted/gpu.c."""

import ctypes
import os
import signal
import sys
import threading
import time
import types

import numpy as np
import pytest
import scripted
from scripted import GpuArray, LikeJax, script, values_of, word
from support import eventually, metric, raises, status

import crossdock


def exchange(comm):
    """Checks an all-to-all, and returns what carried the block to the next rank."""
    out, _ = comm.all_to_all(GpuArray([10 * comm.rank + peer for peer in range(comm.size)]))
    assert values_of(out) == [10 * peer + comm.rank for peer in range(comm.size)]
    return comm.last_transports()[(comm.rank + 1) % comm.size]


def facts(comm):
    return status()["ranks"][comm.rank]["facts"]


def test_auto_uses_nccl_between_gpus_and_names_no_network_on_one_host(gpus):
    @gpus({}, {}, env={"NCCL_MULTI_RANK_GPU_ENABLE": "1"}).run
    def _(comm):
        assert exchange(comm) == "nccl"
        assert "peer-to-peer" in facts(comm)["nccl"] and "inferred" in facts(comm)["nccl"]
        assert metric("fallback", reason="NcclSockets") == 0


@pytest.mark.parametrize("failing", [0, 2])
def test_under_auto_a_start_that_fails_on_one_rank_falls_back_on_all(gpus, failing):
    @gpus(*[{"fails_to_start": rank == failing} for rank in range(3)], timeout="20s").run
    def _(comm):
        assert [exchange(comm), exchange(comm)] == ["shm", "shm"]
        assert f"did not start on rank {failing}" in facts(comm)["nccl"] and "script says so" in facts(comm)["nccl"]
        assert metric("fallback", reason="NcclUnavailable") == 1
        eventually(lambda: word("live_communicators").value == 0)


def test_where_nccl_is_demanded_a_failed_start_is_an_error_that_names_the_rank(gpus):
    @gpus({}, {"fails_to_start": True}, transport="Nccl").run
    def _(comm):
        raises(crossdock.AbortedError, lambda: exchange(comm), "transport is Nccl", "script says so", ranks=[1])


def test_mig_slices_of_one_card_share_neither_memory_nor_nccl(gpus):
    @gpus({"card": 1, "slice": 1}, {"card": 1, "slice": 2}).run
    def _(comm):
        assert exchange(comm) == "shm" and word("live_communicators").value == 0
        assert "MIG slices" in facts(comm)["nccl"] and " MIG-" in facts(comm)["gpu"]


@pytest.mark.parametrize(
    ("policy", "users", "level"), [("Auto", None, None), ("Never", None, b"LOC"), ("Always", "PIX", b"PIX")]
)
def test_only_a_stated_gpu_direct_policy_reaches_nccl_and_the_users_level_wins(gpus, policy, users, level):
    @gpus({}, {}, gpuDirect=policy, env={"NCCL_NET_GDR_LEVEL": users} if users else {}).run
    def _(comm):
        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        exchange(comm)
        assert getenv(b"NCCL_NET_GDR_LEVEL") == level and getenv(b"NCCL_DEBUG") is None and getenv(b"RANK")
        assert ("overrides this" in facts(comm)["gpudirect"]) == bool(users)


def test_a_call_whose_launch_is_aborted_does_not_return(gpus):
    group = gpus({}, {})
    group.run(lambda comm: exchange(comm) and script(awaits_abort=comm.rank == 0))
    call = lambda comm: comm.all_to_all(LikeJax([1, 2]))

    def aborted(comm):
        error = raises(crossdock.AbortedError, lambda: call(comm), "the loss is NaN")
        assert word("live_communicators").value == 0, "NCCL could still launch"
        return error.ranks

    group.start(aborted, [0])
    group.run(lambda comm: call(comm) and comm.abort("the loss is NaN"), [1])
    assert group.results([0]) == [[1]]


def test_closing_during_a_launch_ends_the_epoch_before_nccl_is_aborted(gpus):
    group = gpus({}, {})
    group.run(lambda comm: exchange(comm) and setattr(sys, "comm", comm))

    def closed_meanwhile(comm):
        script(awaits_abort=1)
        threading.Thread(target=lambda: eventually(lambda: word("launches").value == 2) and comm.close()).start()
        raises(crossdock.AbortedError, lambda: comm.all_to_all(LikeJax([1, 2])), "closed its communicator")

    group.start(closed_meanwhile, [0])
    group.start(lambda comm: comm.all_to_all(LikeJax([1, 2])) and None, [1])
    group.results([0])
    group.links[1].recv()
    assert group.run(lambda: raises(crossdock.AbortedError, sys.comm.synchronize).ranks, [1]) == [[0]]


def test_a_rank_that_is_throttled_still_confirms_its_calls(gpus):
    group = gpus({}, {}, timeout="10s")
    group.run(lambda comm: exchange(comm))
    group.start(lambda comm: [comm.all_to_all(GpuArray([1, 2])) and time.sleep(0.05) for _ in range(5)])
    while not group.links[0].poll():
        for number, seconds in ((signal.SIGSTOP, 0.06), (signal.SIGCONT, 0.04)):
            os.kill(group.pids[0], number)
            time.sleep(seconds)
    group.results()


def test_a_failed_call_lets_go_of_an_unknown_librarys_array_before_it_raises(gpus):
    @gpus({}, {}).run
    def _(comm):
        exchange(comm)
        script(busy=1)
        threading.Thread(target=lambda: eventually(lambda: not word("live_communicators")) and script(busy=0)).start()
        raises(crossdock.TimeoutError, lambda: comm.all_to_all(GpuArray([1, 2]), out=GpuArray([0, 0]), timeout=1))
        assert word("busy").value == 0


def test_nccls_all_reduce_takes_nothing_from_the_pool(gpus):
    @gpus({}, {}, memory={"deviceLimit": "64Ki"}).run
    def _(comm):
        x = GpuArray([comm.rank + 1] * 2**18)
        comm.all_reduce(x, out=x)
        assert (x.values == 3).all() and metric("pool_bytes", memory="device") == 0


def test_destroyed_subgroups_give_their_nccl_communicators_back(gpus):
    @gpus({}, {}).run
    def _(comm):
        for _ in range(3):
            sub = comm.select([0, 1], "stage")
            assert exchange(sub) == "nccl"
            sub.destroy()
            eventually(lambda: word("live_communicators").value == 0)


def test_close_waits_for_nccl_even_of_a_subgroup_that_was_dropped(gpus):
    @gpus({}, {}).run
    def _(comm):
        sub = comm.split([[0, 1]])
        exchange(sub)
        script(busy=1)
        sub.all_to_all(LikeJax([1, 2]))
        del sub
        threading.Timer(0.3, lambda: script(busy=0)).start()
        comm.close()
        assert word("busy").value == word("live_communicators").value == 0


@pytest.mark.parametrize("size", [1, 2])
def test_the_host_does_not_wait_and_an_input_lives_until_the_gpu_has_read_it(gpus, size):
    @gpus(*[{}] * size, timeout="5s").run
    def _(comm):
        exchange(comm)
        for call in (comm.all_to_all, lambda x: comm.send(x, comm.rank, "x")):
            script(busy=1)
            x = LikeJax([7] * size)
            call(x)
            freed = x.freed
            del x
            assert freed.alive
            script(busy=0)
            eventually(lambda: not freed.alive)


@pytest.mark.parametrize("kind", ["GpuArray", "LikeTensorFlow"])
def test_the_host_waits_for_a_library_whose_stream_is_not_known(gpus, kind):
    @gpus({}, {}).run
    def _(comm):
        exchange(comm)
        x, out = getattr(scripted, kind)([comm.rank] * 2), GpuArray([9, 9])
        script(busy=1)
        threading.Timer(0.2, lambda: script(busy=0)).start()
        comm.all_to_all(x, out=out)
        assert word("busy").value == 0 and out.values.tolist() == [0, 1]


def test_on_a_full_gpu_other_caches_give_way(gpus):
    @gpus({"capacity": 8 << 20}).run
    def _(comm):
        x, cache = GpuArray([3] * 2**18), [GpuArray([0] * 7 * 2**18)]
        raises(crossdock.OutOfMemoryError, lambda: comm.all_to_all(x), "what the card has free")
        sys.modules["torch._C"] = types.SimpleNamespace(_cuda_emptyCache=cache.clear)
        assert values_of(comm.all_to_all(x)[0]) == [3] * 2**18


def test_an_asynchronous_call_runs_on_a_side_stream_that_wait_or_a_blocking_call_follows(gpus):
    @gpus({}, {}).run
    def _(comm):
        exchange(comm), scripted.queued()
        handle = comm.all_reduce(LikeJax([comm.rank + 1]), async_op=True)
        eventually(handle.done)
        assert scripted.queued() == ["16 follows 0", "all_reduce on 16"]
        comm.all_reduce(LikeJax([1])), comm.all_reduce(LikeJax([1]))
        assert scripted.queued() == ["0 follows 16", "all_reduce on 0", "all_reduce on 0"]
        result = handle.wait()
        assert scripted.queued() == ["0 follows 16"] and values_of(result) == [3]


def test_an_asynchronous_calls_input_lives_until_the_gpu_has_read_it(gpus):
    @gpus({}, {}).run
    def _(comm):
        exchange(comm)
        for finish in (lambda handle: handle.wait(), lambda handle: eventually(handle.done)):
            script(busy=1)
            x = LikeJax([7])
            finish(comm.all_reduce(x, async_op=True))
            freed = x.freed
            del x
            comm.barrier()
            assert freed.alive
            script(busy=0)
            eventually(lambda: not freed.alive)


def test_wait_waits_for_the_gpu_for_a_library_whose_stream_is_not_known(gpus):
    @gpus({}, {}).run
    def _(comm):
        exchange(comm)
        script(busy=1)
        handle = comm.all_reduce(GpuArray([1]), out=GpuArray([9]), async_op=True)
        threading.Timer(0.2, lambda: script(busy=0)).start()
        assert handle.wait().values.tolist() == [2] and word("busy").value == 0


@pytest.mark.parametrize("count", [3, 4001, 100_003])
def test_ranks_may_reduce_from_the_host_and_the_gpu_in_one_call(gpus, count):
    @gpus({}, {}, {}, {}).run
    def _(comm):
        # A rank that is bound to one CPU takes it for its own, and only then shares a small reduction out.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        comm = comm.rejoin()
        for on_gpu in ([], [2], [0, 1, 3]):
            x = np.arange(count, dtype="i4") + comm.rank
            total = values_of(comm.all_reduce(GpuArray(x))) if comm.rank in on_gpu else comm.all_reduce(x).tolist()
            assert total == list(range(6, 4 * count + 6, 4))
