"""Sharing a GPU's memory and streams with other libraries, and with other ranks."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually

pytestmark = pytest.mark.gpu

# About half a second of an H100's clock.
LONG = 10**9


def test_a_group_of_one_does_not_block_the_host(fresh):
    @fresh(1).run
    def _(comm):
        import torch

        calls = [comm.all_reduce, comm.reduce_scatter, lambda x: comm.broadcast(x, 0)]
        calls += [lambda x: comm.all_to_all(x)[0], lambda x: comm.all_gather(x, out=torch.empty_like(x))[0]]
        x = torch.zeros(2**20, device="cuda")
        # A kernel's first launch and a pool's first region may wait for the device.
        for delay in (1, LONG):
            torch.cuda._sleep(delay)
            results = [call(x.add_(1)) for call in calls]
            assert delay == 1 or not torch.cuda.current_stream().query()
            assert [result.unique().item() - x[0].item() for result in results] == [-4, -3, -2, -1, 0]
            del results


def test_a_block_used_on_one_threads_default_stream_is_not_given_to_anothers(fresh):
    @fresh(1, env={"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}).run
    def _(comm):
        import cupy

        spin = "for (long long start = clock64(); clock64() - start < cycles;);"
        sleep = cupy.RawKernel(f'extern "C" __global__ void sleep(long long cycles) {{ {spin} }}', "sleep")
        x = cupy.ones(2**20, "i4")
        sleep((1,), (1,), (1,))
        old = comm.all_to_all(x)[0]
        cupy.cuda.Device().synchronize()
        sleep((1,), (1,), (2 * LONG,))
        address = old.data.ptr
        del old
        other = ThreadPoolExecutor(1).submit(lambda: comm.all_to_all(x)[0]).result()
        assert other.data.ptr != address and not cupy.cuda.get_current_stream().done and other.sum() == 2**20


@pytest.mark.whole_gpu
def test_torchs_cache_gives_way_on_a_full_gpu(fresh):
    @fresh(1).run
    def _(comm):
        import torch

        # Two of these do not fit together.
        size = torch.cuda.mem_get_info()[0] * 6 // 10
        torch.empty(size, dtype=torch.uint8, device="cuda")
        assert len(comm.empty(size, torch.uint8, "cuda")) == size and torch.cuda.memory_reserved() < size


@pytest.mark.whole_gpu
def test_trimmed_memory_is_freed_though_a_peer_had_mapped_it_and_is_idle(fresh):
    group = fresh(2)

    @group.run
    def _(comm):
        import torch

        sys.x = comm.empty(2**34 * comm.rank, torch.uint8, "cuda")
        comm.all_to_all(sys.x[: 2**24], [2**23 * comm.rank] * 2)
        assert comm.last_transports()[1 - comm.rank] == "cuda" or comm.rank == 0

    def trim(comm):
        import torch

        before = torch.cuda.mem_get_info()[0]
        del sys.x
        comm.trim()
        eventually(lambda: torch.cuda.mem_get_info()[0] > before + 2**33)

    group.run(trim, [1])


def test_ranks_may_reduce_from_the_host_and_the_gpu_in_one_call(fresh):
    @fresh(4).run
    def _(comm):
        import torch

        for on_gpu in ([], [2], [0, 1, 3]):
            x = torch.arange(4001.0, device="cuda" if comm.rank in on_gpu else "cpu") + comm.rank
            assert comm.all_reduce(x, out=x).tolist() == list(range(6, 4 * 4001 + 6, 4))
