"""Calls from signal handlers and exit handlers."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from support import crossdock_run, eventually, raises, status

import crossdock


def interrupt(group, call, handler):
    """Runs `handler` on rank 0 while that waits in `call`, which rank 1 has not made. Leaves the call's result."""
    agent, marker = group.socket_of(1), group.directory / "handled"
    marker.unlink(missing_ok=True)

    def wait():
        signal.signal(signal.SIGUSR1, lambda *_: (handler(), marker.touch()))
        return call()

    group.start(wait, [0])
    eventually(lambda: any(call["state"] == "waiting" for call in status(agent)["ranks"][0]["calls"]))
    os.kill(group.pids[0], signal.SIGUSR1)
    eventually(lambda: marker.exists() or group.links[0].poll())


def test_any_method_returns_or_raises_in_a_signal_handler(fresh):
    group = fresh(2, timeout="10m")
    group.run(lambda comm: setattr(sys, "comm", comm))

    def handler():
        comm, x = sys.comm, np.ones(2)
        for call in (comm.all_to_all, comm.all_gather, comm.all_reduce, comm.reduce_scatter, comm.all_to_all):
            raises(crossdock.Error, lambda: call(x), "signal handler", ranks=[0])
        for call in (comm.barrier, lambda: comm.split([[0, 1]]), lambda: comm.all_to_all("no array")):
            raises(crossdock.Error, call, "signal handler")
        assert crossdock.init() is comm and comm.last_transports() == []
        comm.send(comm.empty(2, "f8"), 0, "own")
        assert len(comm.recv(0, "own")) == 2
        comm.select([0]).barrier()
        comm.synchronize(), comm.trim(), comm.cleanup(0)

    total = lambda: sys.comm.all_reduce(np.ones(1)).item()
    interrupt(group, total, handler)
    assert group.run(total, [1]) + group.results([0]) == [2, 2]
    interrupt(group, lambda: raises(crossdock.Error, total, "closed") and None, lambda: sys.comm.close())
    group.results([0])


def test_a_handler_runs_while_cleanup_waits_for_another_pod(fresh):
    group = fresh(2, heartbeatTimeout="10m")
    group.run(lambda comm: None)
    os.kill(agent := group.agent_pid(1), signal.SIGSTOP)

    def interrupted(comm):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        raises(KeyboardInterrupt, lambda: comm.cleanup(0))

    group.run(interrupted, [0])
    os.kill(agent, signal.SIGCONT)


def test_torch_calls_return_or_raise_in_a_signal_handler(fresh):
    group = fresh(2, timeout="10m")

    @group.run
    def _():
        import torch.distributed as dist

        import crossdock.torch  # noqa: F401

        dist.init_process_group("crossdock", store=dist.HashStore(), rank=int(os.environ["RANK"]), world_size=2)

    def total():
        import torch

        torch.distributed.all_reduce(x := torch.ones(1))
        return x.item()

    def handler():
        import torch

        for call in (torch.distributed.barrier, lambda: torch.distributed.barrier(async_op=True).wait(), total):
            raises(crossdock.Error, call, "signal handler")
        raises(crossdock.Error, lambda: crossdock.torch.alltoall(torch.ones(2)), "signal handler")

    interrupt(group, total, handler)
    assert group.run(total, [1]) + group.results([0]) == [2, 2]

    @group.run
    def _():
        import torch.distributed as dist

        # A handler may also find its thread anywhere in a handle's own methods.
        handled = []
        signal.signal(signal.SIGALRM, lambda *_: handled.append(dist.barrier()))
        for count in range(1, 16):
            if dist.get_rank() == 1:
                time.sleep(0.03)
                dist.barrier(), dist.barrier()
                continue
            work = dist.barrier(async_op=True)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while not work.is_completed() or len(handled) < count:
                pass

    destroy = lambda: sys.modules["torch.distributed"].destroy_process_group()
    interrupt(group, lambda: raises(crossdock.Error, total, "closed") and None, destroy)
    group.results([0])


PROGRAMS = {
    "native": """
import crossdock, numpy
comm = crossdock.init()
total = lambda: comm.all_reduce(numpy.ones(1)).item()
""",
    "torch": """
import crossdock.torch, torch, torch.distributed as dist
dist.init_process_group("crossdock", store=dist.HashStore(), rank=int(os.environ["RANK"]), world_size=2)
def total():
    dist.all_reduce(x := torch.ones(1), async_op=True).wait()
    return x.item()
""",
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_exit_handlers_can_communicate_whenever_they_were_registered(kind):
    register = 'atexit.register(lambda: os.write(1, b"%d\\n" % total()))\n'
    result = crossdock_run("-n", 2, script=f"import atexit, os\n{register}{PROGRAMS[kind]}{register}")
    assert (result.returncode, result.stdout.split(), result.stderr) == (0, ["2"] * 4, "")


def test_a_rank_that_just_exits_has_left_and_not_died():
    script = """
import crossdock, os, sys, threading
comm = crossdock.init()
if comm.rank == 0:
    threading.Thread(target=lambda held: threading.Event().wait(), args=[comm], daemon=True).start()
    sys.exit()
try:
    comm.barrier()
except crossdock.PeerLostError as error:
    print(error)
"""
    assert "rank 0 left" in crossdock_run("-n", 2, script=script).stdout
