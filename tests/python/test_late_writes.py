"""A rank that is stopped in a call, and continued after its peer has given up, harms no memory."""

import os
import signal
import sys

import numpy as np
import pytest
from support import PATHS, eventually, metric, raises, status

import crossdock

SIZE = 2**22


def stop_in_a_call(group, rank, call):
    """Stops `rank` once it has sent its header. It has not yet been told where to write."""
    agent = group.socket_of(1 - rank)

    def fail(comm):
        with pytest.raises(crossdock.Error) as caught:
            call(comm)
        return caught.value.ranks

    group.start(fail, [rank])
    eventually(lambda: any(call["state"] == "waiting" for call in status(agent)["ranks"][rank]["calls"]))
    os.kill(group.pids[rank], signal.SIGSTOP)


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=[pytest.mark.gpu] * (p.device == "cuda")) for p in PATHS if p.setting == "Auto"],
    ids=str,
)
@pytest.mark.parametrize("pooled_in", [False, True])
def test_the_callers_out_does_not_change_after_the_call_has_raised(fresh, path, pooled_in):
    # Rank 0 is the one that copies for all, where ranks share a GPU.
    group = fresh(2, heartbeatTimeout="10m")

    def prepare(comm):
        x = path.array(np.ones(2 * SIZE, "u1"))
        sys.x, sys.out = path.pooled(comm, x) if pooled_in else x, path.pooled(comm, x)
        comm.all_to_all(sys.x, out=sys.out)

    def give_up(comm):
        raises(crossdock.TimeoutError, lambda: comm.all_to_all(sys.x, out=sys.out, timeout=1), ranks=[0])
        sys.out[:] = 7
        assert (path.values(sys.out) == 7).all()

    group.run(prepare)
    stop_in_a_call(group, 0, lambda comm: comm.all_to_all(sys.x, out=sys.out))
    # Its agent too, or it would hear of the epoch's end before it could write.
    agent = group.agent_pid(0)
    os.kill(agent, signal.SIGSTOP)
    try:
        group.run(give_up, [1])
        os.kill(group.pids[0], signal.SIGCONT)
        # A rank that only reads finds that its peer gave up, and waits for its agent to say why.
        group.links[0].poll(1)
    finally:
        os.kill(agent, signal.SIGCONT)
    group.results([0])
    assert group.run(lambda: int((path.values(sys.out) != 7).sum()), [1]) == [0]

    def use_it_again(comm):
        return int(path.values(comm.all_to_all(sys.x, out=sys.out)[0]).sum())

    assert group.run(use_it_again) == [2 * SIZE] * 2


def test_the_output_of_a_failed_call_is_not_used_again_while_a_peer_may_write_it(fresh):
    group = fresh(2)
    x = np.ones(2 * SIZE, "u1")

    def give_up(comm):
        sys.comm, address = comm, comm.empty(2 * SIZE, "u1").ctypes.data
        raises(crossdock.TimeoutError, lambda: comm.all_to_all(x, timeout=1), ranks=[1])
        return address == comm.empty(2 * SIZE, "u1").ctypes.data

    group.run(lambda comm: comm.barrier())
    stop_in_a_call(group, 1, lambda comm: comm.all_to_all(x))
    assert group.run(give_up, [0]) == [False]
    os.kill(group.pids[1], signal.SIGCONT)
    assert group.results([1]) == [[1]]
    assert group.run(lambda: sys.comm.trim() or metric("pool_bytes", state="reserved"), [0]) == [0]
