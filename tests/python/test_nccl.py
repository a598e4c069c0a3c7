"""What is special to NCCL. On one GPU, each rank poses as a host of its own and talks over loopback."""

import os
import signal
import sys

import pytest
from support import eventually, metric, raises, status

import crossdock

pytestmark = pytest.mark.gpu


def ones(count=2**22):
    import torch

    return torch.ones(count, device="cuda")


def test_the_host_does_not_wait_and_status_tells_enqueued_from_completed(fresh):
    @fresh(2, transport="Nccl").run
    def _(comm):
        import torch

        def latest():
            return status()["ranks"][comm.rank]["recent"][0]["state"]

        x = ones().mul_(1)
        comm.all_to_all(x)
        comm.synchronize()
        torch.cuda._sleep(6 * 10**9)
        out, _ = comm.all_to_all(x.mul_(2))
        assert not torch.cuda.current_stream().query() and latest() == "enqueued"
        comm.synchronize()
        assert torch.cuda.current_stream().query() and latest() == "completed" and (out == 2).all()
        facts = status()["ranks"][comm.rank]["facts"]
        assert "network sockets" in facts["nccl"] and {"memlock", "/dev/shm", "gpudirect"} <= set(facts)
        assert "nccl registration" not in facts and metric("fallback", reason="NcclSockets") == 1
        mixed = lambda: comm.all_to_all(x.cpu() if comm.rank else x)
        raises(crossdock.MismatchError, mixed, "not on a GPU", ranks=[1])


def stall(comm):
    """Leaves a call with NCCL that rank 1's GPU does not reach for a long time."""
    import torch

    sys.comm = comm
    comm.all_to_all(ones())
    comm.synchronize()
    if comm.rank == 1:
        torch.cuda._sleep(10**11)
    comm.all_to_all(ones())


def test_a_rank_killed_mid_call_frees_the_stream_and_the_group_rejoins(fresh):
    group = fresh(2, transport="Nccl", flags=["--max-restarts", 1])
    group.run(stall)
    os.kill(group.pids[1], signal.SIGKILL)

    def survivor():
        import torch

        raises(crossdock.PeerLostError, sys.comm.synchronize, ranks=[1])
        torch.cuda.synchronize()
        raises(crossdock.PeerLostError, lambda: sys.comm.all_to_all(ones()), ranks=[1])

    group.run(survivor, [0])
    group.accept()
    assert group.run(lambda comm: (comm.epoch, comm.all_reduce(ones())[-1].item())) == [(2, 2)] * 2


def test_a_call_that_the_gpu_does_not_finish_times_out(fresh):
    group = fresh(2, transport="Nccl")
    group.run(stall)
    group.run(lambda: raises(crossdock.TimeoutError, lambda: sys.comm.synchronize(timeout=1)) and None, [0])
    group.run(lambda: sys.modules["torch"].cuda.synchronize(), [0])


def test_a_failure_after_return_can_end_the_process_first(fresh):
    group = fresh(2, transport="Nccl")
    group.run(lambda comm: comm._exit_on_unconfirmed_failure(True))
    group.run(stall)
    os.kill(group.pids[1], signal.SIGKILL)
    eventually(lambda: "rank 0 failed (exit status: 1)" in group.log)
    assert "ending the process" in group.log
