"""Broadcast, all-gather and the reductions."""

import functools
import hashlib

import numpy as np
from support import raises

from crossdock import MismatchError

FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "avg": np.add}


def reference(inputs, op):
    total = functools.reduce(FOLDS[op], inputs)
    return total if op != "avg" else (total / len(inputs)).astype(total.dtype)


def test_reductions_agree_with_a_plain_reference(shared, path):
    @shared(4, path).run
    def _(comm):
        rng = np.random.default_rng(1)
        for dtype in ["i1", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "?"]:
            for op in ["sum", "avg"] if dtype == "c8" else list(FOLDS)[: 4 if dtype in ("i1", "u1", "i2", "?") else 5]:
                for shape in [(), (0, 3), (8, 5), (100_003, 2)]:
                    # Small whole numbers, so that every order of operations is exact.
                    inputs = rng.integers(0 if dtype in ("u1", "?") else -3, 4, (4, *shape)).astype(dtype)
                    x, expected = path.array(inputs[comm.rank]), reference(inputs, op)
                    np.testing.assert_array_equal(
                        path.values(comm.all_reduce(x, op)), expected, f"{dtype} {op}", strict=True
                    )
                    if shape:
                        splits = None if shape[0] % 4 == 0 else [3, 0, 99_000, 1000]
                        part = np.split(expected, 4 if splits is None else np.cumsum(splits)[:-1])[comm.rank]
                        np.testing.assert_array_equal(
                            path.values(comm.reduce_scatter(x, splits, op)), part, strict=True
                        )
                    assert comm.all_reduce(x, op, out=x) is x
                    np.testing.assert_array_equal(path.values(x), expected)


def test_every_rank_and_every_run_gets_the_same_bits(shared, path):
    def rank(comm):
        x = path.array(np.random.default_rng(comm.rank).standard_normal(300_001), "f4")
        return [hashlib.sha256(path.values(comm.all_reduce(x[:count]))).digest() for count in [99, len(x)] * 2]

    results = shared(4, path).run(rank)
    assert results == [results[0][:2] * 2] * 4


def test_bfloat16_sums_round_once_and_nan_wins(shared, path):
    @shared(2, path).run
    def _(comm):
        if path.library == "torch":
            import torch

            both = torch.randn(2, 70_000, generator=torch.Generator().manual_seed(1)).bfloat16()
            assert torch.equal(comm.all_reduce(both[comm.rank].to(path.device)).cpu(), both.float().sum(0).bfloat16())
        if path.transport != "nccl":
            x = path.array([[np.nan, 1.0], [1.0, np.nan]][comm.rank])
            assert all(np.isnan(path.values(comm.all_reduce(x, op))).all() for op in ("min", "max"))


def test_broadcast_and_uneven_all_gather(shared, path):
    @shared(4, path).run
    def _(comm):
        for width in (0, 3, 100_001):
            for root in (0, 3):
                x = path.array(np.full((2, width), comm.rank))
                np.testing.assert_array_equal(path.values(comm.broadcast(x, root)), np.full((2, width), root))
                assert (path.values(x) == comm.rank).all() and comm.broadcast(x, root, out=x) is x
                assert (path.values(x) == root).all()
            for counts in ([2] * 4, [1, 0, 3, 2]):
                out, received = comm.all_gather(path.array(np.full((counts[comm.rank], width), comm.rank)))
                assert received == counts
                np.testing.assert_array_equal(path.values(out), np.repeat(range(4), counts)[:, None] * np.ones(width))
        assert path.values(comm.broadcast(path.array(comm.rank), 2)).tolist() == 2


def test_ranks_that_disagree_all_get_the_error(shared, path):
    @shared(4, path).run
    def _(comm):
        x, large = path.array(np.ones((4, 2), "f4")), path.array(np.ones(400_000, "f4"))
        for right, wrong, cause in [
            (lambda: comm.broadcast(x, 0), lambda: comm.broadcast(x, 1), "root 1"),
            (lambda: comm.broadcast(x, 0), lambda: comm.broadcast(x, 4), "root is 4"),
            (lambda: comm.broadcast(x, 0), lambda: comm.broadcast(x[:2], 0), "shape [2, 2]"),
            (lambda: comm.all_reduce(x), lambda: comm.all_reduce(x, "max"), "op max"),
            (lambda: comm.all_reduce(x), lambda: comm.all_reduce(x, "xor"), "op is 'xor'"),
            (lambda: comm.all_reduce(large), lambda: comm.all_reduce(x), "shape [400000]"),
            (lambda: comm.all_reduce(x), lambda: comm.all_reduce(np.zeros(2, "M8[s]")), "not supported"),
            (lambda: comm.all_reduce(x), lambda: comm.all_reduce(x, out=large), "out is a"),
            (lambda: comm.all_reduce(x), lambda: comm.all_reduce(np.ones(2, "u1"), "avg"), "avg is not supported"),
            (lambda: comm.all_reduce(x[1:]), lambda: comm.all_reduce(x[1:], out=x[:3]), "overlaps"),
            (lambda: comm.all_reduce(x), lambda: comm.all_gather(x), "all_gather"),
            (lambda: comm.reduce_scatter(x), lambda: comm.reduce_scatter(x, [2, 0, 1, 1]), "splits [2, 0, 1, 1]"),
        ]:
            raises(MismatchError, wrong if comm.rank == 2 else right, cause, ranks=[2])
        assert (path.values(comm.all_reduce(x)) == 4).all()
