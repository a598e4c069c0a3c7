"""Stream order, and what is special to ranks that share a GPU."""

import ctypes

import numpy as np
import pytest
from support import PATHS, metric, raises

import crossdock

pytestmark = pytest.mark.gpu

# About 50 ms of an H100's clock.
LONG = 100_000_000


@pytest.mark.parametrize("path", [path for path in PATHS if path.device == "cuda"], ids=str)
@pytest.mark.parametrize("pooled_in", [False, True])
@pytest.mark.parametrize("given_out", [None, "plain", "pool"])
def test_calls_follow_the_callers_stream(shared, path, pooled_in, given_out):
    @shared(2, path).run
    def _(comm):
        import torch

        for slow, size in ((0, 2**20), (1, 2**20), (0, 2**10), (1, 2**16)):
            with torch.cuda.stream(torch.cuda.Stream()):
                x, out = (torch.zeros(size, dtype=torch.int32, device="cuda") for _ in range(2))
                x = path.pooled(comm, x) if pooled_in else x
                out = {None: None, "plain": out, "pool": path.pooled(comm, out)}[given_out]
                if comm.rank == slow:
                    torch.cuda._sleep(LONG)
                x.fill_(comm.rank + 1)
                if out is not None:
                    out.fill_(-1)
                result, _ = comm.all_to_all(x, out=out)
                x.fill_(-2)
                assert result.view(2, -1).sum(1).tolist() == [size // 2, size]


def test_a_freed_block_waits_for_the_streams_that_used_it(shared):
    @shared(1).run
    def _(comm):
        import torch

        # A kernel's first launch loads it, which waits for the whole device.
        torch.empty(2**20, dtype=torch.int32, device="cuda").fill_(0)
        side = torch.cuda.Stream()
        for made_on in (side, torch.cuda.current_stream()):
            with torch.cuda.stream(made_on):
                old = comm.empty(2**20, torch.int32, "cuda")
            with torch.cuda.stream(side):
                torch.cuda._sleep(10 * LONG)
                old.fill_(1)
                address = old.data_ptr()
                del old
            new = comm.empty(2**20, torch.int32, "cuda").fill_(2)
            assert new.data_ptr() != address and not side.query(), "it was reused, or the device was synchronized"
            torch.cuda.synchronize()
            assert (new == 2).all()
            assert address in [block.data_ptr() for block in [comm.empty(2**20, torch.int32, "cuda") for _ in range(8)]]
            del new


def test_some_ranks_on_the_cpu_and_some_on_the_gpu(shared):
    @shared(4).run
    def _(comm):
        import torch

        for width in (1, 3_000_001):
            x = (torch.arange(4) + 4 * comm.rank).to(torch.uint8)[:, None].expand(4, width)
            x = [x.numpy(), x.cuda(), x, x.cuda()][comm.rank]
            out, _ = comm.all_to_all(x)
            assert type(out) is type(x) and out.device == x.device
            assert (torch.as_tensor(out).cpu() == (torch.arange(4) * 4 + comm.rank)[:, None]).all()


def test_windows_keep_plain_buffers_within_a_small_device_limit(fresh):
    @fresh(3, memory={"deviceLimit": "16Mi"}).run
    def _(comm):
        import torch

        counts = np.array([[0, 9_000_001, 5], [3, 7, 20_000_003], [0, 1_000_000, 0]])
        block = lambda src, dst: torch.arange(counts[src, dst], dtype=torch.int32, device="cuda") + src + 3 * dst
        expected = torch.cat([block(source, comm.rank) for source in range(3)])
        x = torch.cat([block(comm.rank, target) for target in range(3)])
        assert torch.equal(comm.all_to_all(x, counts[comm.rank], out=torch.empty_like(expected))[0], expected)
        assert set(comm.last_transports()) <= {"self", "cuda", "shm"} and "cuda" in comm.last_transports()
        call = lambda: comm.all_to_all(x, counts[comm.rank])
        raises(crossdock.OutOfMemoryError, call, "memory.deviceLimit", "16 MiB", ranks=[1, 2])
        comm.barrier()


def test_small_plain_buffers_pass_through_pinned_memory_and_say_so(shared):
    @shared(3).run
    def _(comm):
        import torch

        directions = ("device_to_host", "host_to_device", "device_to_device")
        copied = lambda: np.array([metric("copy_bytes_total", direction=direction) for direction in directions])
        for counts in map(np.array, ([[0, 90_001, 5], [3, 7, 200_003], [0, 1, 0]], [[0, 0, 0], [0, 0, 1], [0, 9, 2]])):
            block = lambda src, dst: (torch.arange(counts[src, dst], device="cuda") + src + 3 * dst).to(torch.uint8)
            expected = torch.cat([block(source, comm.rank) for source in range(3)])
            x = torch.cat([block(comm.rank, target) for target in range(3)])
            out, before = torch.full((len(expected) + 9,), 77, dtype=torch.uint8, device="cuda"), copied()
            assert torch.equal(comm.all_to_all(x, counts[comm.rank], out=out)[0], expected)
            assert (out[len(expected) :] == 77).all() and set(comm.last_transports()) == {"self", "shm"}
            assert (copied() - before).tolist() == [len(x), len(expected), 0]


def test_each_pair_of_kinds_is_copied_and_counted_by_what_it_really_is(shared):
    @shared(1).run
    def _(comm):
        import cupy
        import torch

        size = 100_003
        memories = {
            "pageable": lambda: torch.empty(size, dtype=torch.uint8),
            "pinned": lambda: torch.empty(size, dtype=torch.uint8, pin_memory=True),
            "device": lambda: torch.empty(size, dtype=torch.uint8, device="cuda"),
            "managed": lambda: torch.as_tensor(cupy.ndarray(size, "u1", cupy.cuda.malloc_managed(size)), device="cuda"),
        }
        side = {"pageable": "host", "pinned": "host", "device": "device", "managed": "device"}

        def as_numpy(tensor):
            return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(tensor.data_ptr()))

        for source in memories:
            for target in memories:
                for lies in (False, True):
                    x, out = memories[source]().random_(), memories[target]().zero_()
                    torch.cuda.synchronize()
                    direction = f"{side[source]}_to_{side[target]}"
                    before = metric("copy_bytes_total", direction=direction), metric("copy_direction_mismatches_total")
                    # As NumPy arrays, both claim to be on the host.
                    comm.all_to_all(as_numpy(x) if lies else x, out=as_numpy(out) if lies else out)
                    assert torch.equal(out.cpu(), x.cpu()), (source, target)
                    assert metric("copy_bytes_total", direction=direction) - before[0] == size, (source, target)
                    assert metric("copy_direction_mismatches_total") - before[1] == lies * direction.count("device")


def test_host_memory_that_claims_to_be_on_the_gpu(shared):
    @shared(2).run
    def _(comm):
        import cupy

        host = np.full(200_000, comm.rank, "u1")
        claim = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, 0), 0)
        before = metric("copy_direction_mismatches_total"), metric("copy_bytes_total", direction="host_to_device")
        out, _ = comm.all_to_all(cupy.ndarray(host.shape, "u1", claim))
        assert type(out) is cupy.ndarray and out.reshape(2, -1).sum(1).tolist() == [0, 100_000]
        assert metric("copy_direction_mismatches_total") - before[0] == 1
        assert metric("copy_bytes_total", direction="host_to_device") - before[1] == 200_000


def test_cupy_and_jax_arrays_come_back_as_their_own_kind(fresh):
    @fresh(2, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}).run
    def _(comm):
        import cupy
        import jax.numpy

        for library in (cupy, jax.numpy):
            x = (library.arange(8, dtype="float32") + 10 * comm.rank).reshape(2, 4).T
            out, _ = comm.all_to_all(x)
            assert type(out) is type(x)
            assert out[:, 0].tolist() == [n + 2 * comm.rank for n in (0, 1, 10, 11)]
            assert comm.last_transports()[1 - comm.rank] == "cuda"


@pytest.mark.parametrize("pinned", [True, False])
def test_host_regions_are_pinned_even_if_they_came_before_cuda(fresh, pinned):
    @fresh(1, memory={"pinned": pinned}, wrapper=["prlimit", "--memlock=8388608"]).run
    def _(comm):
        import torch

        early = comm.empty(2**26, torch.uint8)
        assert metric("pool_bytes", memory="host", state="in_use") == 2**26
        torch.zeros(1, device="cuda")
        late = comm.empty(2**26, torch.uint8)
        assert early.is_pinned() == late.is_pinned() == pinned
        assert metric("pool_bytes", memory="pinned" if pinned else "host", state="in_use") == 2**27


def test_torch_can_allocate_from_the_pool(fresh):
    @fresh(2, memory={"deviceLimit": "256Mi", "deviceReserve": "64Mi"}).run
    def _(comm):
        import torch

        from crossdock.torch import mem_pool

        with torch.cuda.use_mem_pool(mem_pool()):
            x = torch.full((2**22,), comm.rank + 1.0, device="cuda")
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(2**29, dtype=torch.uint8, device="cuda")
        assert metric("pool_bytes", memory="device", state="in_use") == 2**24
        assert metric("pool_bytes", memory="device", state="reserved") == 2**26
        assert comm.all_to_all(x)[0].view(2, -1).mean(1).tolist() == [1, 2]


@pytest.mark.parametrize(
    "memory", [{"managed": True}, {"debug": ["Passthrough"]}, {"debug": ["Guard", "NanFill", "Checksum"]}]
)
def test_other_kinds_of_device_pool_give_the_same_answers(fresh, memory):
    group = fresh(2, memory=memory)

    @group.run
    def _(comm):
        import torch

        for count in (2, 300_002):
            x = comm.empty(count, torch.float16, "cuda")
            assert "NanFill" not in memory.get("debug", ()) or x.isnan().all()
            assert comm.all_to_all(x.fill_(comm.rank))[0].view(2, -1).mean(1).tolist() == [0, 1]
        assert metric("pool_bytes", memory="managed" if "managed" in memory else "device", state="in_use") > 0
        raises(crossdock.OutOfMemoryError, lambda: comm.empty(2**40, torch.uint8, "cuda"), "what the card has free")
        if "Guard" in memory.get("debug", ()):
            import cupy

            cupy.cuda.runtime.memset(x.data_ptr() + x.nbytes, 0, 1)
            torch.cuda.synchronize()
            del x
            raises(crossdock.Error, lambda: comm.empty(1, torch.uint8, "cuda"), "600004 bytes", "past its end")


def test_compute_sanitizer_finds_nothing(fresh):
    sanitizer = ["compute-sanitizer", "--error-exitcode=9", "--report-api-errors=no"]
    for memory in ({}, {"debug": ["Passthrough"]}):
        group = fresh(2, memory=memory, wrapper=sanitizer, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

        @group.run
        def _(comm):
            import torch

            for first in (0, 1, 2, 4, 15, 17, 16_384, 40_001):
                whole = torch.arange(2 * (first + 33)).to(torch.uint8).view(2, -1)
                expected = torch.cat([row[:first] if comm.rank == 0 else row[first:] for row in whole])
                plain = whole[comm.rank].cuda()
                for x in (plain, comm.empty(len(plain), torch.uint8, "cuda").copy_(plain)):
                    for out in (None, torch.empty_like(expected, device="cuda")):
                        assert torch.equal(comm.all_to_all(x, [first, 33], out=out)[0].cpu(), expected)

        for link in group.links.values():
            link.close()
        assert group.process.wait(120) == 0 and group.log.count("ERROR SUMMARY: 0 errors") == 2, group.log
