"""Ranks and agents that die, stop, leave or never come; and groups that recover."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import command, eventually, metric, raises, status
from support.procfs import peer_port

import crossdock
from crossdock import AbortedError, PeerLostError


def exchange(comm, path, **options):
    out, _ = comm.all_to_all(path.array(np.full(comm.size * 100_000, comm.rank + comm.epoch)), **options)
    assert (np.arange(comm.size) + comm.epoch == path.values(out).reshape(comm.size, -1).T).all()
    return out


def await_waiting(agent, *ranks):
    def waiting():
        return all(any(call["state"] == "waiting" for call in status(agent)["ranks"][rank]["calls"]) for rank in ranks)

    eventually(waiting)


def test_a_killed_rank_is_named_and_the_survivors_carry_on_with_its_replacement(fresh, path):
    group = fresh(3, transport=path.setting, flags=["--max-restarts", 1])
    group.run(lambda comm: setattr(sys, "held", (comm, exchange(comm, path), comm.subgroup())) or comm.synchronize())

    def survivor():
        comm, kept, sub = sys.held
        for _ in range(2):
            raises(PeerLostError, lambda: exchange(comm, path), "rank 1 died", ranks=[1])
        new = comm.rejoin()
        exchange(new, path)
        raises(PeerLostError, sub.barrier, ranks=[1])
        assert path.values(kept)[::100_000].tolist() == [1, 2, 3]
        return new.epoch

    group.start(survivor, [0, 2])
    os.kill(group.pids[1], signal.SIGKILL)
    group.accept()
    assert group.run(lambda comm: (exchange(comm, path), os.environ["CROSSDOCK_RESTART_COUNT"])[1], [1]) == ["1"]
    assert group.results([0, 2]) == [2, 2]


@pytest.mark.parametrize("transport", ["Auto", "Tcp"])
def test_a_death_in_a_call_reaches_a_rank_that_waits_for_someone_else(fresh, transport):
    group = fresh(3, transport=transport)
    group.run(lambda comm: comm.barrier())
    group.start(lambda comm: raises(PeerLostError, comm.barrier, "rank 2 died during barrier #2").ranks, [0, 2])
    await_waiting(group.socket_of(1), 0, 2)
    os.kill(group.pids[2], signal.SIGKILL)
    assert group.results([0]) == [[2]]


@pytest.mark.parametrize("linked", [False, True])
def test_a_rank_that_leaves_is_said_to_have_left_and_only_to_those_that_need_it(fresh, linked):
    group = fresh(3)
    group.run(lambda comm: linked and comm.barrier())
    group.run(lambda comm: comm.close(), [0])
    group.run(lambda comm: comm.select([1, 2]).barrier(), [1, 2])
    assert group.run(lambda comm: raises(PeerLostError, comm.barrier, "rank 0 left").ranks, [1]) == [[0]]


@pytest.mark.parametrize("transport", ["Auto", "Tcp"])
def test_destroyed_subgroups_leave_nothing_open(fresh, transport):
    @fresh(3, transport=transport).run
    def _(comm):
        def held():
            return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("crossdock-mailbox")

        comm.all_reduce(np.ones(1))
        before = held()
        for _ in range(20):
            sub = comm.select([2, 0, 1], "stage")
            assert sub.all_reduce(np.ones(1)) == 3
            sub.destroy()
            raises(crossdock.Error, sub.barrier, "destroyed")
        comm.barrier()
        # The last one's sockets may still have bytes to deliver, and its handle has a descriptor.
        assert held()[0] <= before[0] + 5 and held()[1] == before[1]
        raises(crossdock.MismatchError, comm.destroy, "only a subgroup")


def test_what_is_split_from_a_subgroup_stays_apart_from_what_is_split_from_its_successor(shared):
    @shared(2).run
    def _(comm):
        parts = []
        for value in range(2):
            sub = comm.select([0, 1], "again")
            parts.append(sub.split([[0, 1]]))
            parts[-1].send(np.array([value]), 1 - comm.rank, "x")
            sub.destroy()
        assert [part.recv(1 - comm.rank, "x").item() for part in reversed(parts)] == [1, 0]


def test_a_forked_child_does_not_hide_its_parents_death(fresh):
    group = fresh(2)
    group.run(lambda comm: comm.barrier())
    group.start(lambda comm: time.sleep(1000) if os.fork() == 0 else os.kill(os.getpid(), signal.SIGKILL), [1])
    assert group.run(lambda comm: raises(PeerLostError, comm.barrier, "rank 1 died").ranks, [0]) == [[1]]


def test_a_killed_agent_is_named_and_its_ranks_rejoin_through_the_next(fresh):
    group = fresh(4, ranksPerPod=2)

    def rank(comm):
        kept, _ = comm.all_to_all(np.arange(400_000))
        with pytest.raises(PeerLostError) as caught:
            while True:
                comm.barrier()
        comm = comm.rejoin()
        assert (comm.all_to_all(np.arange(400_000))[0] == kept).all()
        return set(caught.value.ranks) <= {2, 3} and caught.value.ranks != [], comm.epoch

    agent = group.socket_of(0)
    group.start(rank)
    eventually(lambda: any(call["op"] == "barrier" for call in status(agent)["ranks"][0]["recent"]))
    os.kill(group.agent_pid(1), signal.SIGKILL)
    assert group.results() == [(True, 2)] * 4


def test_a_frozen_pod_is_lost_and_cannot_disturb_the_next_epoch(fresh):
    group = fresh(3, heartbeatTimeout="2s")
    group.run(lambda comm: comm.barrier())
    frozen = [group.pids[2], group.agent_pid(2)]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    assert group.run(lambda comm: raises(PeerLostError, comm.barrier, "lost rank 2").ranks, [0, 1]) == [[2], [2]]
    group.start(lambda comm: comm.barrier() or comm.epoch, [0, 1])
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: status(group.socket_of(2))["failure"])
    group.start(lambda comm: comm.barrier() or comm.epoch, [2])
    assert group.results() == [2, 2, 2]


def test_a_formed_group_works_and_fails_cleanly_without_its_coordinator(fresh):
    group = fresh(3, heartbeatTimeout="1s")
    group.run(lambda comm: None)
    os.kill(group.process.pid, signal.SIGSTOP)
    try:
        group.run(lambda comm: (time.sleep(2), comm.barrier()))
        os.kill(group.pids[1], signal.SIGKILL)
        assert group.run(lambda comm: raises(PeerLostError, comm.barrier).ranks, [0]) == [[1]]
        eventually(lambda: status(group.socket_of(2))["failure"]["ranks"] == [1])
    finally:
        os.kill(group.process.pid, signal.SIGCONT)


def test_a_timeout_names_only_the_late_rank_which_gets_the_same_error(fresh):
    group = fresh(4, ranksPerPod=2, stallWarning="200ms")
    group.run(lambda comm: setattr(sys, "comm", comm))
    agent = group.socket_of(3)

    def late(call):
        return lambda: str(raises(crossdock.TimeoutError, lambda: call(sys.comm), "for rank 3", ranks=[3]))

    # Ranks 0 and 1 wait for rank 2, which waits for rank 3 in another communicator.
    group.start(late(lambda comm: comm.select([2, 3]).barrier()), [2])
    group.start(late(lambda comm: comm.select([0, 1, 2]).barrier()), [1])
    await_waiting(agent, 1, 2)
    assert status(agent)["late"] == [0, 3] and "waiting for rank 3" in status(agent, text=True)
    eventually(lambda: "has stalled" in group.log)
    group.start(late(lambda comm: comm.select([0, 1, 2]).barrier(timeout=1)), [0])
    messages = group.results([0, 1, 2]) + group.run(late(lambda comm: comm.barrier()), [3])
    assert len(set(messages)) == 1
    eventually(lambda: "rank 3 in pod-1: active" in group.log)
    assert group.run(lambda: sys.comm.rejoin().epoch) == [2] * 4


@pytest.mark.parametrize("frozen", [False, True])
def test_one_agent_reports_a_failure_that_every_rank_saw(fresh, frozen):
    group = fresh(5)
    group.run(lambda comm: comm.barrier())
    agent = group.socket_of(4)
    group.start(lambda comm: raises(PeerLostError, comm.barrier).ranks, [0, 1, 2, 3])
    await_waiting(agent, 0, 1, 2, 3)
    # With the coordinator stopped, each agent proposes the cause before it hears a ruling.
    stopped = [group.process.pid, group.agent_pid(0)] if frozen else [group.process.pid]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    try:
        os.kill(group.pids[4], signal.SIGKILL)
        assert group.results([0, 1, 2, 3]) == [[4]] * 4
        eventually(lambda: "rank 4 in pod-4: died" in group.log)
        # This survey takes as long as any that another agent began.
        status(agent)
        assert group.log.count("rank 4 in pod-4: died") == 1
    finally:
        for pid in stopped:
            os.kill(pid, signal.SIGCONT)


def test_status_in_another_terminal_lists_the_sockets_of_local_jobs(fresh):
    group = fresh(2)
    environment = {name: value for name, value in os.environ.items() if name != "CROSSDOCK_SOCKET"}
    agent = group.socket_of(0)
    result = subprocess.run(command("status"), env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "set CROSSDOCK_SOCKET" in result.stderr and agent in result.stderr


def test_init_times_out_listing_the_missing_ranks(fresh):
    group = fresh(4)
    group.start(lambda: crossdock.init().epoch, [1])
    agent = group.socket_of(3)
    eventually(lambda: status(agent)["missing"] == [0, 2, 3])
    call = lambda: raises(crossdock.TimeoutError, lambda: crossdock.init(timeout=0.5), "ranks 2-3").ranks
    assert group.run(call, [0]) == [[2, 3]]
    assert group.run(lambda comm: comm.epoch, [0, 2, 3]) + group.results([1]) == [1] * 4


def test_abort_reaches_pending_and_later_calls_and_the_first_cause_wins(fresh):
    group = fresh(3)
    group.run(lambda comm: setattr(sys, "comm", comm))
    aborted = lambda: raises(AbortedError, sys.comm.barrier, "rank 1 aborted", "loss\x1b is NaN").ranks
    group.start(aborted, [0])
    group.run(lambda: sys.comm.abort("loss\x1b is NaN"), [1])
    assert group.results([0]) == [[1]]
    group.run(lambda: sys.comm.abort("a later cause"), [2])
    assert group.run(aborted) == [[1]] * 3
    assert "loss\\u{1b} is NaN" in status(group.socket_of(0), text=True)


def test_ctrl_c_interrupts_a_blocked_call(fresh):
    group = fresh(2, wrapper=["env", "--default-signal=INT"])
    group.run(lambda comm: setattr(sys, "comm", comm))
    group.start(lambda comm: raises(KeyboardInterrupt, comm.barrier) and None, [0])
    await_waiting(group.socket_of(1), 0)
    os.kill(group.pids[0], signal.SIGINT)
    group.results([0])
    assert group.run(lambda: raises(AbortedError, sys.comm.barrier, "interrupted").ranks, [1]) == [[0]]


def test_counters_survive_a_rank_and_its_memory_does_not(fresh):
    group = fresh(2, flags=["--max-restarts", 1], memory={"hostLimit": "64Mi"})
    url = group.metrics_url(1)
    group.run(lambda comm: setattr(sys, "kept", [comm.all_to_all(np.ones(2**20, "u1")), comm.empty(50 << 20, "u1")]))
    assert metric("pool_bytes", url, state="in_use") == 51 << 20
    os.kill(group.pids[1], signal.SIGKILL)
    group.accept()
    assert metric("pool_bytes", url) == 0
    group.start(lambda comm: len(comm.empty(60 << 20, "u1")), [1])
    group.run(lambda: eventually(lambda: crossdock.init().epoch == 2), [0])
    assert group.results([1]) == [60 << 20] and metric("sent_bytes_total", url, peer=0) == 2**19


def test_strangers_get_a_bounded_refusal_and_disturb_no_one(fresh):
    group = fresh(2, transport="Tcp")
    group.run(lambda comm: comm.barrier())
    port = peer_port(group, 1)

    def reply(connection, message):
        connection.settimeout(30)
        if message:
            connection.sendall(message)
        return b"".join(iter(lambda: connection.recv(65536), b""))

    def rank_socket():
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect(group.socket_of(1) + ".rank")
        return connection

    silent = socket.create_connection(("127.0.0.1", port))
    for message, cause in [
        (b"GET ", b"over the limit"),
        (b"\0\0\0\2\xff\xff", b"not its protocol"),
        (b"\0\0\0\2\x08\x01", b"lacks the group's secret"),
    ]:
        assert cause in reply(socket.create_connection(("127.0.0.1", port)), message)
    assert b"not a Crossdock request" in reply(rank_socket(), b"\xff" * 100)
    assert b"is over" in reply(rank_socket(), b"x" * 100_000)
    future = rank_socket()
    # A request to describe the pod, from a client that speaks only version 9.
    future.send(b"\x08\x01\x1a\x08\x08\x09\x10\x09\x18\x09\x20\x09")
    assert b"protocol versions 9-9" in future.recv(1000)
    assert group.run(lambda comm: comm.subgroup().barrier() or comm.epoch) == [1, 1]
    assert b"no handshake" in reply(silent, b"")


def test_a_stopped_agent_does_not_hold_a_call_that_needs_memory(fresh):
    group = fresh(2, heartbeatTimeout="10m")
    group.run(lambda comm: setattr(sys, "comm", comm) or comm.barrier())
    os.kill(group.agent_pid(1), signal.SIGSTOP)
    call = lambda: str(
        raises(crossdock.TimeoutError, lambda: sys.comm.all_to_all(np.ones(2**22), timeout=0.5), ranks=[1])
    )
    assert all("usable" not in message for message in group.run(call))


def test_a_pods_idle_memory_goes_to_the_rank_that_needs_it(fresh):
    group = fresh(2, ranksPerPod=2, memory={"hostLimit": "1500Mi"})
    group.run(lambda comm: None)
    for rank in (0, 1):
        assert group.run(lambda comm: len(comm.empty(2**30, "u1")), [rank]) == [2**30]
