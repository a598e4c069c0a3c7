"""What status says is wrong, and where."""

import os
import signal
import socket
import time

import numpy as np
import pytest
import scripted
from support import crossdock_run, eventually, metric, nccl, raises, status

import crossdock


def at(rank):
    return f"(rank {rank}: pod pod-{rank}, node {socket.gethostname()})"


def lines(start):
    return [line for line in status(text=True).splitlines() if line.startswith(start)]


def until_all(comm, step, is_done):
    """Steps, and looks only now and then, since that takes long enough to hold the others up."""
    for _ in range(100):
        for _ in range(10):
            step()
        if comm.all_reduce(np.array([is_done()], "u1"), op="min")[0]:
            return
    raise AssertionError("it never happened")


def test_a_straggler_is_named_and_not_the_rank_that_it_makes_late(fresh):
    @fresh(4, heartbeatTimeout="6s").run
    def named(comm):
        first, second = (comm.select(ranks) if comm.rank in ranks else None for ranks in ([1, 3], [0, 1, 2]))

        def step():
            time.sleep(0.05 * (comm.rank == 3))
            [part.barrier() for part in (first, second) if part]

        until_all(comm, step, lambda: comm.rank != 3 or metric("straggler") > 0.2)
        return lines("straggler:"), metric("straggler")

    assert [share > 0 for _, share in named] == [False, False, False, True]
    (line,) = named[0][0]
    assert line.startswith("straggler: rank 3 keeps its peers waiting for") and line.endswith(at(3))


def test_nobody_is_named_for_turns_at_being_slow_or_for_one_long_pause(fresh):
    @fresh(3).run
    def _(comm):
        for step in range(150):
            time.sleep(0.02 * (step % 3 == comm.rank) + 2 * (step == 30 and comm.rank == 0))
            comm.barrier()
        found = status()
        assert all(rank["waits"] for rank in found["ranks"]) and found["stragglers"] == []
        comm.barrier()


def test_a_lost_pod_is_placed_though_its_agent_cannot_say_and_is_not_late(fresh):
    group = fresh(3, heartbeatTimeout="2s")
    group.run(lambda comm: comm.barrier())
    for pid in group.pids[1], (agent := group.agent_pid(1)):
        os.kill(pid, signal.SIGSTOP)
    try:
        errors = group.run(lambda comm: str(raises(crossdock.PeerLostError, comm.barrier, ranks=[1])), [0, 2])
        (text,) = group.run(lambda: status(text=True), [0])
    finally:
        os.kill(agent, signal.SIGCONT)
        os.kill(group.pids[1], signal.SIGCONT)
    assert all(error.endswith(at(1)) for error in errors)
    assert f"\nfailed: {errors[0]}\n" in text and "rank 1 in pod-1: unreachable\n  node: " in text
    assert not any(word in text for word in ("late:", "gpudirect", "pinned"))


def test_a_mismatch_and_a_full_pool_are_shown_with_the_rank_at_fault(fresh):
    group = fresh(3, memory={"hostLimit": "64Mi"})
    odd = lambda comm: comm.all_to_all(np.zeros(3, "f2" if comm.rank == 2 else "f4"))
    error = group.run(lambda comm: str(raises(crossdock.MismatchError, lambda: odd(comm))))[0]
    assert group.run(lambda: eventually(lambda: lines("refused:")), [0]) == [[f"refused: {error} {at(2)}"]]
    (error,) = group.run(lambda comm: str(raises(crossdock.OutOfMemoryError, lambda: comm.empty(2**27, "u1"))), [1])
    group.run(lambda: eventually(lambda: f"refused: {error} {at(1)}" in lines("refused:")), [0])


def test_encryption_refuses_a_transport_that_it_cannot_cover():
    for transport in "rdma", "nccl":
        result = crossdock_run("-n", 2, "--encrypt", "--transport", transport)
        assert result.returncode and f"encryption cannot be had with transport {transport.title()}" in result.stderr


@pytest.mark.parametrize(("each", "transport"), [(1, "shm"), (2, "nccl")])
def test_with_encryption_nccl_is_used_only_within_a_pod(gpus, each, transport):
    @gpus({}, {}, encryption="Required", ranksPerPod=each).run
    def _(comm):
        out, _ = comm.all_to_all(scripted.LikeCupy(np.full(2, comm.rank)), out=scripted.LikeCupy(np.zeros(2, int)))
        comm.synchronize()
        assert scripted.read(out).tolist() == [0, 1] and comm.last_transports()[1 - comm.rank] == transport
        own = eventually(lambda: (own := status()["ranks"][comm.rank]) and "nccl" in own["facts"] and own)
        assert ("NCCL cannot encrypt" in own["facts"]["nccl"]) == (each == 1) and "NcclUnavailable" not in own["slow"]
        assert own["gpu"].startswith("GPU-") and metric("rank_info", rank=comm.rank, gpu=own["gpu"]) == 1
        comm.barrier()


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["Tcp", nccl.PEER_TO_PEER])
def test_a_gpu_is_measured_once_and_its_arrays_cross_an_encrypted_group(fresh, transport):
    @fresh(2, ranksPerPod=2, transport=transport, encryption="Required", preflight="Require").run
    def facts(comm):
        import torch

        out, _ = comm.all_to_all(torch.full([2 << 20], comm.rank, device="cuda"))
        assert out.view(2, -1).sum(1).tolist() == [0, 1 << 20]
        assert comm.last_transports()[1 - comm.rank] == ("tcp" if transport == "Tcp" else "nccl")
        return status()["ranks"][comm.rank]["facts"].get("preflight gpu")

    print(facts)
    assert facts[0].endswith("/s within the GPU") and facts[1] is None


def test_a_preflight_ends_with_inits_timeout_and_a_small_pool_is_no_refusal(fresh):
    group = fresh(2, preflight="Require", memory={"hostLimit": "4Mi"})
    assert group.run(lambda comm: lines("refused:")) == [[], []]
    group = fresh(2, preflight="Require")
    socket_of_0 = group.socket_of(0)
    group.start(lambda: raises(crossdock.Error, crossdock.init) and None, [1])
    eventually(lambda: status(socket_of_0)["missing"] == [0])
    os.kill(group.pids[1], signal.SIGSTOP)
    late = lambda: raises(crossdock.TimeoutError, lambda: crossdock.init(timeout=1), "during the preflight", ranks=[1])
    try:
        group.run(late, [0])
    finally:
        os.kill(group.pids[1], signal.SIGKILL)
