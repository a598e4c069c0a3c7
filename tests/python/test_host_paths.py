"""The ways in which host blocks travel when neither buffer is in a pool, and NumPy's short cut."""

import contextlib
import ctypes
import errno
import gc
import platform
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from support import eventually, metric, raises, status

import crossdock

COUNTS = np.array([[5, 40_000_003, 0], [17_001, 9_000_001, 3], [300_007, 70_001, 1]])


@pytest.fixture
def exchange():
    def call(comm):
        """Makes and checks a call with plain buffers, and returns the bytes that this rank copied."""
        block = lambda src, dst: np.resize(np.arange(251, dtype="u1") + src + 3 * dst, COUNTS[src, dst])
        x = np.concatenate([block(comm.rank, target) for target in range(3)])
        expected = np.concatenate([block(source, comm.rank) for source in range(3)])
        out, before = np.full(len(expected) + 2, 255, "u1"), metric("copy_bytes_total")
        comm.all_to_all(x, COUNTS[comm.rank], out=out[1:])
        assert np.array_equal(out[1:-1], expected) and out[0] == out[-1] == 255
        return metric("copy_bytes_total") - before

    return call


def copies(twice):
    """Each rank copies what it receives, and what it puts in a tray or a ring, or sends with a header."""
    again = (twice | (COUNTS <= 2**14)) & ~np.eye(3, dtype=bool)
    return (COUNTS.sum(0) + (COUNTS * again).sum(1)).tolist()


def copying_threads():
    return sum(path.read_text() == "crossdock-copy\n" for path in Path("/proc/self/task").glob("*/comm"))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kernel_copy", ["0", "1"])
def test_a_second_thread_shares_the_copies_and_sums(fresh, exchange, kernel_copy, threads):
    group = fresh(3, env={"CROSSDOCK_KERNEL_COPY": kernel_copy, "CROSSDOCK_COPY_THREADS": str(threads)})
    assert group.run(exchange) in [copies(twice=True), *[copies(twice=False)] * int(kernel_copy)]

    @group.run
    def _(comm):
        x = np.arange(1_000_003) % 1021
        assert np.array_equal(comm.all_reduce((x + comm.rank).astype("f4")), 3 * x + 3)
        assert copying_threads() == threads - 1


def test_a_full_pool_leaves_the_ring(fresh, exchange):
    @fresh(3, env={"CROSSDOCK_KERNEL_COPY": "0"}, memory={"hostLimit": "32Mi"}).run
    def copied(comm):
        comm.barrier()
        held = []
        with contextlib.suppress(crossdock.OutOfMemoryError):
            while True:
                held.append(comm.empty(2**16, "u1"))
        copied = exchange(comm)
        eventually(lambda: "trays: the host pool had no room" in status(text=True))
        return copied

    assert copied == copies(twice=True)


@pytest.mark.parametrize("count", [20_001, 5_000_003])
def test_a_block_for_several_peers_is_staged_once(fresh, count):
    @fresh(4).run
    def _(comm):
        of = lambda rank: np.resize(np.arange(251, dtype="u1") + rank, count)
        x, everyones, before = of(comm.rank), np.zeros(4 * count, "u1"), metric("copy_bytes_total")
        comm.all_gather(x, out=everyones)
        comm.broadcast(x, 2, out=x)
        assert np.array_equal(x, of(2)) and np.array_equal(everyones, np.concatenate([*map(of, range(4))]))
        assert metric("copy_bytes_total") - before == 6 * count


def test_the_kernel_copies_once_until_seccomp_refuses(fresh, exchange):
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    group = fresh(3, env={"CROSSDOCK_KERNEL_COPY": "1"})

    def let_peers_read():
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # PR_SET_PTRACER_ANY

    def refuse_as_a_container_would():
        number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
        # Load the call's number; if it is process_vm_readv, fail; otherwise allow.
        steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | errno.EPERM), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0

    group.run(let_peers_read)
    allowed = not scope.exists() or int(scope.read_text()) < 2
    assert group.run(exchange) == copies(twice=not allowed)
    group.run(refuse_as_a_container_would, [1])
    to_rank_1 = np.array([[False, True, False]] * 3)
    # The first call finds out, and the second knows.
    assert group.run(exchange) == group.run(exchange) == copies(twice=to_rank_1 | (not allowed))
    group.run(lambda: eventually(lambda: "copied twice: Operation not permitted" in status(text=True)), [1])


@pytest.mark.parametrize("transport", ["Auto", "Tcp"])
def test_memory_beside_the_buffers_does_not_grow_with_them(fresh, transport):
    @fresh(2, transport=transport, env={"CROSSDOCK_KERNEL_COPY": "0"}).run
    def _(comm):
        peak = lambda: int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        x, out = np.full(2**27, comm.rank + 1, "u1"), np.full(2**27, 9, "u1")
        comm.all_to_all(x[: 2**20], out=out)
        before = peak()
        comm.all_to_all(x, out=out)
        assert peak() - before < 2**23 and out.reshape(2, -1).min(1).tolist() == out.reshape(2, -1).max(1).tolist()
        assert (out[0], out[-1]) == (1, 2)


def test_numpy_arrays_behave_alike_once_their_dtype_is_known(fresh):
    @fresh(2).run
    def _(comm):
        for dtype in map(np.dtype, [">u2", "M8[s]", "U3", "u1,f8"]):
            x = np.arange(12).astype(dtype).reshape(2, 3, 2)
            for source in (x, x, x[:, ::2], x[:, :0], np.asfortranarray(x)):
                out, rows = comm.all_to_all(source)
                gc.collect()
                assert (out.dtype, rows, out.flags.writeable, out.flags.c_contiguous) == (dtype, [1, 1], True, True)
                assert np.array_equal(out, source[[comm.rank] * 2])
        x, frozen = np.zeros(2, ">u2"), np.zeros(2, ">u2")
        frozen.flags.writeable = False
        raises(crossdock.MismatchError, lambda: comm.all_to_all(x, out=frozen), "read-only")
        comm.all_to_all(x := np.zeros(2, np.dtype("u1,f8")))
        counts = sys.getrefcount(x), sys.getrefcount(x.dtype)
        held = [comm.all_to_all(x) for _ in range(100)]
        assert len({out.ctypes.data for out, _ in held}) == 100
        del held
        assert (sys.getrefcount(x), sys.getrefcount(x.dtype)) == counts


def test_small_blocks_stay_whole_while_more_calls_wait_for_a_late_peer_than_there_are_slots(fresh, tmp_path):
    @fresh(3).run
    def _(comm):
        comms = [comm.split([[0, 1, 2]]) for _ in range(9)]
        for round_ in range(3):
            started = tmp_path / str(round_)
            if comm.rank != round_:
                eventually(started.exists)
            of = lambda rank, call: np.full(1000, 100 * round_ + 10 * call + rank)
            pending = [one.all_reduce(of(comm.rank, call), async_op=True) for call, one in enumerate(comms)]
            started.touch()
            assert all(np.array_equal(one.wait(), 3 * of(1, call)) for call, one in enumerate(pending))


def test_both_threads_add_up_in_the_callers_floating_point_mode(fresh):
    @fresh(2, env={"CROSSDOCK_COPY_THREADS": "2"}).run
    def _(comm):
        x, upward = np.full(2**23, 2.0**-30 if comm.rank else 1, "f4"), {"x86_64": 0x800, "aarch64": 0x400000}
        assert (comm.all_reduce(x) == 1).all()
        assert ctypes.CDLL("libm.so.6").fesetround(upward[platform.machine()]) == 0
        assert all((comm.all_reduce(x) > 1).all() for _ in range(5))
