"""Agents that pause for less than `heartbeatTimeout`. They are slow, not dead."""

import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import eventually, metric, raises
from support.pause import paused
from support.procfs import peer_port, tcp_sockets

import crossdock

# Far more requests than a socket holds.
BURST = 1000


def joined(fresh, size=2, **spec):
    group = fresh(size, **spec)
    group.run(lambda comm: setattr(sys, "comm", comm))
    return group


def callers(port):
    return max(socket.queue for socket in tcp_sockets() if socket.is_listening and socket.port == port)


def burst():
    for index in range(BURST):
        sys.comm.send(np.array(index), 1, "k")


def receive_burst():
    assert [sys.comm.recv(0, "k") for _ in range(BURST)] == list(range(BURST))


def test_a_burst_of_sends_outlasts_a_pause_even_if_the_sender_then_vanishes(fresh):
    group = joined(fresh)
    group.run(lambda: setattr(sys, "warm", sys.comm.empty(1, "u1")), [0])
    with paused(group.agent_pid(0)):
        group.start(burst, [0])
        time.sleep(2)
    group.results([0])
    group.start(lambda: os._exit(0), [0])
    group.run(receive_burst, [1])


def test_calls_keep_their_deadlines_behind_a_backlog_and_close_delivers_it(fresh):
    group = joined(fresh, timeout="1s", heartbeatTimeout="1m")
    group.run(lambda: setattr(sys, "warm", sys.comm.empty(1, "u1")), [0])
    with paused(group.agent_pid(0)):
        group.run(burst, [0])
        group.run(lambda: raises(crossdock.TimeoutError, lambda: sys.comm.recv(1, "k", timeout=0)).ranks, [0])
        group.start(lambda: sys.comm.close(), [0])
        time.sleep(1.5)
    group.results([0])
    group.run(receive_burst, [1])


def test_an_agent_that_reads_nothing_for_the_heartbeat_timeout_is_lost(fresh):
    group = joined(fresh, heartbeatTimeout="2s")
    group.run(lambda: setattr(sys, "warm", sys.comm.empty(1, "u1")), [0])
    with paused(group.agent_pid(0)):
        assert group.run(lambda: raises(crossdock.PeerLostError, burst, "silent for 2s").ranks, [0]) == [[0]]


def test_memory_cleanup_and_a_departed_senders_value_wait_for_a_slow_agent(fresh):
    group = joined(fresh, 4, heartbeatTimeout="1m")
    group.run(lambda: sys.comm.send(np.ones(3), 1, "k") or sys.comm.close(), [3])
    group.run(lambda: sys.comm.send(np.ones(9), 2, "k", step=1), [0])
    url = group.metrics_url(0)
    eventually(lambda: metric("rendezvous_pending", url, state="values") == 1)

    def both():
        cleaning = ThreadPoolExecutor().submit(sys.comm.cleanup, 2)
        return len(sys.comm.empty(64 << 20, "u1")), cleaning.result()

    with paused(group.agent_pid(0)), paused(group.agent_pid(3)):
        group.start(both, [0])
        group.start(lambda: sys.comm.recv(3, "k").sum(), [1])
        group.start(lambda: sys.comm.cleanup(1), [2])
        time.sleep(5.5)
    assert group.results([1, 0, 2]) == [3, (64 << 20, None), None]
    assert metric("rendezvous_pending", url, state="values") == 0


def test_a_receive_that_needs_memory_from_a_paused_agent_keeps_its_deadline(fresh):
    group = joined(fresh, transport="Tcp", heartbeatTimeout="10m")
    group.run(lambda: [sys.comm.send(x, 1, "k") for x in (None, np.ones(9))], [0])
    group.run(lambda: sys.comm.recv(0, "k"), [1])
    with paused(group.agent_pid(1)):
        group.run(lambda: raises(crossdock.TimeoutError, lambda: sys.comm.recv(0, "k", timeout=0.2), "usable"), [1])
    assert group.run(lambda: sys.comm.recv(0, "k").sum(), [1]) == [9]


def test_repeating_init_needs_neither_time_nor_the_agent(fresh):
    group = joined(fresh, 1, heartbeatTimeout="1m")
    with paused(group.agent_pid(0)):
        assert group.run(lambda: [crossdock.init(timeout=t) is sys.comm for t in (0, 0.01, None)]) == [[True] * 3]
        group.run(lambda: raises(crossdock.Error, lambda: crossdock.init(group_key=8), "with key 7"))


def test_a_handshake_that_is_answered_late_still_gives_both_ranks_one_link(fresh):
    group = joined(fresh, transport="Tcp", heartbeatTimeout="10m")
    caller, callee, port = group.agent_pid(0), group.agent_pid(1), peer_port(group, 1)
    with contextlib.ExitStack() as pause:
        pause.enter_context(paused(callee))
        group.start(lambda: sys.comm.barrier())
        eventually(lambda: callers(port))
        # Each side gives a handshake 5 s. The callee's start later, so only the caller's run out.
        time.sleep(3)
        with paused(caller):
            pause.close()
            eventually(lambda: any(socket.remote_port == port and socket.queue for socket in tcp_sockets()))
            pause.enter_context(paused(callee))
        time.sleep(2.5)
    group.results()


@pytest.mark.parametrize("errand", ["link", "poll"])
def test_dials_to_a_slow_agent_are_bounded(fresh, errand):
    group = joined(fresh, transport="Tcp", heartbeatTimeout="10m")
    port = peer_port(group, 1)

    def link():
        list(ThreadPoolExecutor(30).map(lambda name: sys.comm.select([0, 1], str(name)).barrier(), range(30)))

    def poll():
        for _ in range(20):
            raises(crossdock.TimeoutError, lambda: sys.comm.recv(1 - sys.comm.rank, "k", timeout=0))

    with paused(group.agent_pid(1)):
        group.start(link if errand == "link" else poll)
        eventually(lambda: callers(port))
        time.sleep(1)
        assert callers(port) <= (8 if errand == "link" else 1)
    group.results()


def test_pings_do_not_pile_up_on_a_slow_agent(fresh):
    group = joined(fresh, 3, heartbeatTimeout="6s")
    group.run(lambda: sys.comm.barrier())
    port = peer_port(group, 2)
    with paused(group.agent_pid(2)):
        group.start(lambda: sys.comm.barrier(), [0, 1])
        time.sleep(3)
        assert 0 < callers(port) <= 2 * 3
    group.start(lambda: sys.comm.barrier(), [2])
    group.results()
