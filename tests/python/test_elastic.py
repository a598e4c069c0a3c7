"""Spares, shrinking, growing and handing over, under `crossdock run`. Ranks go by the RANK that they start with."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from support import crossdock_run, eventually, raises, status

import crossdock
from crossdock import PeerLostError


def view(comm):
    return comm.rank, comm.members, comm.newcomers, comm.all_gather(np.array([int(os.environ["RANK"])]))[0].tolist()


def recover(*lost):
    def rank(comm):
        raises(PeerLostError, comm.barrier, ranks=list(lost))
        return view(comm.rejoin(60))

    return rank


def grow(comm):
    while (grown := comm.grow()) is comm:
        pass
    return view(grown)


def test_a_spare_waits_past_its_timeout_takes_a_lost_seat_and_the_replacement_is_the_next_spare(fresh):
    group = fresh(3, spares=1, flags=["--max-restarts", 2])
    assert group.run(view) == [(rank, [0, 1, 2], [0, 1, 2], [0, 1, 2]) for rank in range(3)]
    group.start(lambda: view(crossdock.init(timeout=1)), [3])
    assert group.run(lambda comm: (time.sleep(1.5), comm.grow() is comm)[1]) == [True] * 3
    os.kill(group.pids[1], signal.SIGKILL)
    group.start(recover(1), [0, 2])
    assert group.results([0, 3, 2]) == [(rank, [0, 1, 2], [1], [0, 3, 2]) for rank in range(3)]
    group.accept()
    group.start(view, [1])
    os.kill(group.pids[0], signal.SIGKILL)
    group.start(recover(0), [3, 2])
    assert group.results([1, 3, 2]) == [(rank, [0, 1, 2], [0], [1, 3, 2]) for rank in range(3)]


def test_survivors_shrink_keep_their_seats_and_rows_and_grow_when_the_pod_is_back(fresh):
    rows = [[5, 0, 2], [1, 3, 4]]
    group = fresh(6, ranksPerPod=2, minSize=3, shrinkAfter="200ms", groupAssignments=rows, flags=["--max-restarts", 2])
    group.run(view)
    for rank in 2, 3:
        os.kill(group.pids[rank], signal.SIGKILL)
    left = [0, 1, 4, 5]

    def smaller(comm):
        assert set(raises(PeerLostError, comm.barrier).ranks) <= {2, 3}
        comm = comm.rejoin(60)
        comm.send(np.array([comm.rank]), (comm.rank + 1) % 4, "ring")
        assert comm.recv((comm.rank - 1) % 4, "ring") == (comm.rank - 1) % 4
        assert "the epoch has no ranks 2-3" in status(text=True)
        bad = np.zeros(4, "f4" if comm.rank == 3 else "f8")
        raises(crossdock.MismatchError, lambda: comm.all_to_all(bad), ranks=[5])
        return view(comm), comm.subgroup().members, comm.experts(6).local

    views, subgroups, experts = zip(*group.run(smaller, left), strict=True)
    assert views == tuple((rank, left, [], left) for rank in range(4))
    assert (subgroups, experts) == (([5, 0], [1, 4], [1, 4], [5, 0]), ([0, 1], [2, 3], [4], [5]))
    group.accept(), group.accept()
    group.start(view, [2, 3])
    group.start(grow, left)
    assert group.results() == [(rank, [*range(6)], [2, 3], [*range(6)]) for rank in range(6)]


def test_survivors_never_form_below_the_least(fresh):
    group = fresh(3, minSize=2, shrinkAfter="0s", flags=["--max-restarts", 2])
    group.run(view)
    for rank in 1, 2:
        os.kill(group.pids[rank], signal.SIGKILL)

    def alone(comm):
        raises(PeerLostError, comm.barrier)
        raises(crossdock.TimeoutError, lambda: comm.rejoin(1), ranks=[1, 2])

    group.run(alone, [0])


def test_a_stuck_rank_is_replaced_and_gets_an_error_when_it_wakes(fresh):
    group = fresh(3, spares=1)
    group.run(view)
    group.start(view, [3])
    os.kill(group.pids[2], signal.SIGSTOP)

    def survive(comm):
        raises(crossdock.TimeoutError, lambda: comm.barrier(0.3), ranks=[2])
        return view(comm.rejoin(60))

    group.start(survive, [0, 1])
    assert group.results([0, 1, 3]) == [(rank, [0, 1, 2], [2], [0, 1, 3]) for rank in range(3)]
    os.kill(group.pids[2], signal.SIGCONT)
    stale = lambda: crossdock._communicator.current().all_reduce(np.ones(4))
    group.run(lambda: str(raises(crossdock.TimeoutError, stale, ranks=[2])), [2])
    assert group.run(lambda comm: comm.all_reduce(np.ones(1)).item(), [0, 1, 3]) == [3] * 3


@pytest.mark.parametrize(("spec", "after"), [({"spares": 1}, [0, 3, 2]), ({"minSize": 2}, [0, 2])])
def test_a_pod_that_is_warned_hands_over_at_the_next_grow_with_its_snapshot(fresh, spec, after):
    group = fresh(3, **spec)
    group.run(view)
    spares = [rank for rank in after if rank > 2]
    group.start(lambda comm: (view(comm), comm.restore([1]))[1], spares)
    if spares:
        socket = group.socket_of(0).replace("pod-0", "pod-3")
        eventually(lambda: status(socket)["ranks"][0]["state"] == "spare")
    os.kill(group.agent_pid(1), signal.SIGTERM)

    def train(comm):
        try:
            for step in range(10**9):
                comm.keep(step, {"x": np.array([comm.rank, step])})
                if (grown := comm.grow()) is not comm:
                    assert view(grown)[3] == after
                    restored = grown.restore([1])
                    assert restored[0] == step
                    return restored
        except SystemExit as exit:
            return exit.code

    group.start(train)
    assert group.results([1]) == [143]
    assert all(kept[1]["x"].tolist() == [1, step] for step, kept in group.results(after))


PROGRAM = """
import os, sys, crossdock
try:
    comm = crossdock.init()
    if os.environ["RANK"] in os.environ["DIE"].split():
        comm.barrier()
        os._exit(7)
    for _ in range(2 if comm.epoch == 1 else 0):
        try:
            comm.barrier()
        except crossdock.PeerLostError:
            comm = comm.rejoin()
            break
    comm.barrier()
    print(f"seat {comm.members[comm.rank]} of {comm.size}\\n", end="")
except SystemExit as exit:
    print(f"exit {exit.code}\\n", end="")
    raise
"""


@pytest.mark.parametrize(
    ("flags", "die", "code", "lines"),
    [
        ("-n 2 --spares 2", "", 0, ["exit 0", "exit 0", "seat 0 of 2", "seat 1 of 2"]),
        ("-n 2 --spares 1", "0", 0, ["seat 0 of 2", "seat 1 of 2"]),
        ("-n 4 --ranks-per-pod 2 --spares 1", "1", 0, [f"seat {seat} of 4" for seat in range(4)]),
        ("-n 3 --min-size 1 --shrink-after 10ms", "0 1", 0, ["seat 2 of 1"]),
        ("-n 2 --min-size 1", "0 1", 7, []),
    ],
)
def test_run_succeeds_when_the_ranks_that_remain_do(flags, die, code, lines):
    result = crossdock_run(*flags.split(), script=PROGRAM, env={"DIE": die})
    assert (result.returncode, sorted(result.stdout.splitlines())) == (code, lines), result.stderr


@pytest.mark.parametrize("flags", ["-n 2 --spares 1", "-n 2 --min-size 1", "-n 1 --spares 1"])
def test_a_failure_that_no_one_made_good_fails_the_run(flags):
    script = "import crossdock, sys; comm = crossdock.init(); comm.barrier(); sys.exit(5 * (comm.rank == 0))"
    assert crossdock_run(*flags.split(), script=script).returncode == 5


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--min-size 3", "more than the group's size, 2"), ("--spares 257", "0..=256"), ("--shrink-after 5", "90s")],
)
def test_bad_flags_name_their_cause(flags, words):
    result = crossdock_run("-n", 2, *flags.split(), "--", sys.executable, "-c", "")
    assert result.returncode != 0 and words in result.stderr


def test_a_group_without_the_new_fields_knows_its_newcomers_and_does_not_grow(fresh):
    group = fresh(2, flags=["--max-restarts", 1])

    @group.run
    def _(comm):
        assert (comm.newcomers, comm.grow(), crossdock.is_elastic()) == ([0, 1], comm, False)
        raises(crossdock.MismatchError, comm.select([0, 1]).grow, "whole group")
        raises(crossdock.MismatchError, comm.grow if comm.rank else comm.barrier, "grow")

    os.kill(group.pids[1], signal.SIGKILL)
    group.accept()
    group.start(view, [1])
    group.start(lambda: view(crossdock._communicator.current().rejoin(60)), [0])
    assert [newcomers for _, _, newcomers, _ in group.results()] == [[1], [1]]
