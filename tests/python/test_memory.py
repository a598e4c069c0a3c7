"""Host pools as a user sees them: limits, placement and the debug modes."""

import ctypes
import os
import re
import resource
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import crossdock_run, eventually, metric, raises, status

import crossdock
from crossdock import OutOfMemoryError

MIB = 2**20


def figures(error):
    """The request, the limit, the bytes in use and the largest free block."""
    return [int(figure) for figure in re.findall(r"\((\d+) bytes\)", str(error))]


def limit_of(comm):
    return figures(raises(OutOfMemoryError, lambda: comm.empty(2**50, "u1")))[1]


def exchange_is_right(comm, rows=100_000):
    out, _ = comm.all_to_all(np.full(comm.size * rows, comm.rank, "i4"))
    return bool((out == np.arange(comm.size).repeat(rows)).all())


def container_memory():
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller, "none")
        own = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
        files = [directory / name for directory in (own, *own.parents)]
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()) != "max"]
    return min(limits)


def test_the_default_limit_is_half_of_the_container_and_at_most_64_gib(shared):
    assert shared(2).run(limit_of) == [min(64 * 2**30, container_memory() // 2)] * 2


def test_the_environment_overrides_the_manifests_limit(fresh):
    group = fresh(1, memory={"hostLimit": "8Mi"}, env={"CROSSDOCK_HOST_LIMIT": "24Mi"})
    seen = group.run(lambda comm: (len(comm.empty(24 * MIB, "u1")), limit_of(comm), metric("pool_limit_bytes")))
    assert seen == [(24 * MIB,) * 3]


def test_a_limit_that_cannot_be_read_is_refused_by_name():
    script = "import os, crossdock; os.environ['CROSSDOCK_HOST_LIMIT'] = 'plenty'; crossdock.init()"
    result = crossdock_run("-n", 1, script=script)
    assert result.returncode != 0 and re.search("Error: CROSSDOCK_HOST_LIMIT.*plenty", result.stderr)


@pytest.mark.parametrize("transport", ["Auto", "Tcp"])
def test_one_full_pool_is_the_same_error_on_every_rank_and_the_group_stays_usable(fresh, transport):
    def rank(comm):
        held = comm.empty(10 * MIB, "u1") if comm.rank == 1 else None
        call = lambda: comm.all_to_all(np.ones(3 * MIB, "u1"), [0, 3 * MIB, 0])
        error = raises(OutOfMemoryError, call, "memory.hostLimit", ranks=[1])
        assert exchange_is_right(comm)
        del held
        assert call()[0].sum() == (9 * MIB if comm.rank == 1 else 0)
        return figures(error), metric("collective_errors_total", kind="out_of_memory"), comm.epoch

    results = fresh(3, transport=transport, memory={"hostLimit": "16Mi"}).run(rank)
    (request, limit, in_use, largest_free), errors, epoch = results[0]
    assert results == [results[0]] * 3
    assert (request, limit, in_use, errors, epoch) == (9 * MIB, 16 * MIB, 10 * MIB, 1, 1) and largest_free <= 6 * MIB


def test_the_ranks_of_a_pod_share_its_limit_and_yield_what_is_idle(fresh):
    group = fresh(4, ranksPerPod=2, memory={"hostLimit": "32Mi"})
    take = lambda comm: setattr(sys, "held", comm.empty(20 * MIB, "u1"))
    group.run(lambda comm: None)
    group.run(take, [0, 2])
    (error,) = group.run(lambda comm: raises(OutOfMemoryError, lambda: take(comm), ranks=[1]), [1])
    assert figures(error)[:3] == [20 * MIB, 32 * MIB, 20 * MIB]
    group.run(lambda: delattr(sys, "held"), [0])

    def once_rank_0_has_heard(comm):
        try:
            return take(comm) is None
        except OutOfMemoryError:
            return False

    group.run(lambda comm: eventually(lambda: once_rank_0_has_heard(comm)), [1])
    assert group.run(lambda: metric("pool_bytes", rank=0, state="reserved"), [0]) == [0]


def test_trim_returns_the_pages_of_idle_regions_and_spares_the_rest(fresh):
    def resident():
        return int(re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def rank(comm):
        kept, dropped = comm.empty(20 * MIB, "u1"), comm.empty(40 * MIB, "u1")
        kept[:] = dropped[:] = 7
        del dropped
        reserved, before = metric("pool_bytes", state="reserved"), resident()
        comm.trim()
        assert before - resident() >= 39 * MIB and (kept == 7).all()
        return reserved, metric("pool_bytes", state="reserved"), metric("pool_bytes", state="in_use")

    assert fresh(1).run(rank) == [(60 * MIB, 20 * MIB, 20 * MIB)]


def test_a_numa_node_that_does_not_exist_is_named(shared):
    def rank(comm):
        for node in (4095, -1, 2**40):
            error = raises(crossdock.Error, lambda: comm.empty(1, "u1", numa_node=node), f"node {node} does not exist")
        usable = int(str(error).rpartition(" ")[2])
        return len(comm.empty(5, "u1", numa_node=usable)), exchange_is_right(comm)

    assert shared(2).run(rank) == [(5, True)] * 2


def test_memory_that_was_neither_placed_nor_pinned_says_so(fresh):
    def rank(comm):
        comm.empty(1, "u1")
        return metric("pool_placement", outcome="disabled", numa_node="unknown"), status()["ranks"][0]["facts"]

    ((disabled, facts),) = fresh(1, memory={"numaPolicy": "Disabled"}).run(rank)
    assert disabled == 1 and facts["pinned"].startswith("no") and "node unknown" in facts["pool 0"]


def test_an_8_mib_memlock_limit_does_not_matter(fresh):
    least = min(limit for limit in (8 * MIB, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]) if limit >= 0)
    # Root may lock memory whatever the limit, unless it gives that up.
    drop = ["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"] if os.geteuid() == 0 else []

    def rank(comm):
        x = comm.empty(40 * MIB, "u1")
        assert ctypes.CDLL(None).mlock(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.size)) == -1
        assert "/dev/shm" not in Path("/proc/self/maps").read_text()
        return exchange_is_right(comm, 9 * MIB)

    assert fresh(2, wrapper=["prlimit", f"--memlock={least}", *drop]).run(rank) == [True, True]


@pytest.mark.parametrize("transport", ["Auto", "Tcp"])
def test_all_debug_modes_together_change_no_answer(fresh, transport):
    group = fresh(3, transport=transport, memory={"debug": ["Guard", "NanFill", "Passthrough", "Record", "Checksum"]})
    assert group.run(lambda comm: all(exchange_is_right(comm, rows) for rows in (0, 1, 333, 300_001, 1))) == [True] * 3
    assert "overrun" not in group.log


def test_guard_names_the_allocation_that_record_logged(fresh):
    def rank(comm):
        x = comm.empty(1001, "u1")
        address = x.ctypes.data
        ctypes.memset(address, 0, 1002)
        del x
        error = raises(crossdock.Error, lambda: comm.empty(1, "u1"), "1001 bytes", "past its end")
        return address, str(error), exchange_is_right(comm)

    group = fresh(1, memory={"debug": ["Guard", "Record"]})
    ((address, message, usable),) = group.run(rank)
    logged = re.findall(rf"(allocate|free) id=(\d+) bytes=1001 address={address:#x}", group.log)
    number = re.search(r"allocation (\d+) ", message)[1]
    assert usable and logged == [("allocate", number), ("free", number)]


def test_nan_fill_shows_memory_that_was_never_written(fresh):
    def rank(comm):
        comm.empty(4096, "u1").fill(0)
        return [bool(np.isnan(comm.empty(512, dtype)).all()) for dtype in ("f2", "f4", "f8")]

    assert fresh(1, memory={"debug": ["NanFill"]}).run(rank) == [[True] * 3]


def test_passthrough_keeps_nothing_after_a_free(fresh):
    def rank(comm):
        arrays, reserved = [comm.empty(MIB, "u1") for _ in range(3)], []
        while arrays:
            arrays.pop()
            reserved.append(metric("pool_bytes", state="reserved"))
        return reserved

    assert fresh(1, memory={"debug": ["Passthrough"]}).run(rank) == [[2 * MIB, MIB, 0]]


@pytest.mark.parametrize("transport", ["Auto", "Tcp"])
def test_checksum_names_both_ranks_when_an_input_changes_during_its_call(fresh, transport):
    def fails(comm, x):
        error = raises(crossdock.MismatchError, lambda: comm.all_to_all(x), "from rank 0 to rank 2", "checksum")
        return error.ranks, exchange_is_right(comm)

    def careless(comm):
        x = np.zeros(3 * MIB, "u1")

        def change():
            eventually(lambda: any(call["state"] == "waiting" for call in status()["ranks"][0]["calls"]))
            x[-1] = 1
            os.kill(late, signal.SIGCONT)

        threading.Thread(target=change).start()
        return fails(comm, x)

    group = fresh(3, transport=transport, memory={"debug": ["Checksum"]})
    assert group.run(exchange_is_right) == [True] * 3
    late = group.pids[2]
    os.kill(late, signal.SIGSTOP)
    group.start(careless, [0])
    group.start(lambda comm: fails(comm, np.zeros(3 * MIB, "u1")), [1, 2])
    assert group.results() == [([0, 2], True)] * 3
