"""Ranks that share a GPU read each other's plain arrays in place, where those lie in shareable segments."""

import sys

import numpy as np
import pytest
import scripted
from scripted import InSegments, word
from support import eventually, metric, status

EXPANDABLE = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def fact(comm):
    return status()["ranks"][comm.rank]["facts"].get("gpu_in_place", "")


def test_peers_follow_a_segment_that_is_replaced_and_let_go_of_the_old_one(gpus):
    @gpus(*[{"card": 1, "shares": True}] * 3).run
    def _(comm):
        # Rank 2's input cannot be shared, and each block of the others crosses from one segment into the next.
        block = InSegments.SEGMENT + 300_007
        x = InSegments(4) if comm.rank < 2 else scripted.LikeCupy(np.zeros(4 * block, "u1"))
        x.values, out = x.values[5:][: 3 * block], scripted.LikeCupy(np.zeros(3 * block, "u1"))
        held = []
        for round_ in range(3):
            pattern = lambda source: np.resize(np.arange(251, dtype="u1") + source + round_, 3 * block)
            if comm.rank < 2:
                x.replace(round_)
            x.values[:], before = pattern(comm.rank), metric("copy_bytes_total")
            comm.all_to_all(x, out=out)
            expected = np.concatenate([pattern(source)[comm.rank * block :][:block] for source in range(3)])
            assert np.array_equal(out.values, expected)
            # Only rank 2 also copies into its peers' windows.
            assert metric("copy_bytes_total") - before == block * (5 if comm.rank == 2 else 3)
            held.append(word("allocated").value)
        assert comm.last_transports()[comm.rank - 1] == "cuda"
        eventually(lambda: word("allocated").value <= held[0])
        eventually(lambda: fact(comm) == "yes" if comm.rank < 2 else "expandable_segments:True" in fact(comm))
        comm.barrier()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [EXPANDABLE, {}], ids=["expandable", "default"])
def test_torchs_tensors_are_copied_once_with_expandable_segments(fresh, settings):
    @fresh(3, env=settings).run
    def _(comm):
        import torch

        for round_, count in enumerate([9_000_001, 9_000_001, 300_007, 11_000_003]):
            # New memory then comes to lie at the old addresses.
            x = out = None
            torch.cuda.empty_cache()
            x = torch.arange(3 * count + 1, device="cuda", dtype=torch.int32)[1:] * 3 + comm.rank + round_
            out, before = torch.empty_like(x), metric("copy_bytes_total")
            comm.all_to_all(x, out=out)
            assert metric("copy_bytes_total") - before == 4 * count * (3 if settings else 5), fact(comm)
            own = x.view(3, -1)[comm.rank] - comm.rank
            assert torch.equal(out.view(3, -1), torch.stack([own, own + 1, own + 2]))
        eventually(lambda: fact(comm) == "yes" if settings else "expandable_segments:True" in fact(comm))


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_memory_that_torch_gives_back_is_freed_though_a_peer_had_mapped_it(fresh):
    group = fresh(2, env=EXPANDABLE)

    @group.run
    def _(comm):
        import torch

        sys.x, sys.out = (torch.ones(2**30, dtype=torch.uint8, device="cuda") for _ in range(2))
        comm.all_to_all(sys.x, out=sys.out)
        eventually(lambda: fact(comm) == "yes")

    def give_back():
        import torch

        before = torch.cuda.mem_get_info()[0]
        del sys.x
        torch.cuda.empty_cache()
        eventually(lambda: torch.cuda.mem_get_info()[0] > before + 0.9 * 2**30)

    group.run(give_back, [1])
