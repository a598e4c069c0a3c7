"""Calls that torch allows, but that Gloo refuses or gets wrong, and the calls built on the collectives."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import crossdock.torch
from torch_backend import ranks


def test_the_two_rank_example(job, device):
    def exchange(rank):
        pair = dist.new_subgroups(2)[0]
        values, sent, received = [([1, 1, 1, 1, 3, 3], [4, 2], [4, 3]), ([2, 2, 2, 4], [3, 1], [2, 1])][rank % 2]
        out = torch.empty(sum(received), dtype=torch.int64, device=device)
        dist.all_to_all_single(out, torch.tensor(values, device=device), received, torch.tensor(sent), pair)
        return out.tolist()

    assert job(exchange) == [[1, 1, 1, 1, 2, 2, 2], [3, 3, 4]] * 2


def test_a_tensor_with_no_rows_may_have_any_row_shape(job, device):
    @job
    def _(rank):
        # Rank 0 sends two rows to rank 1. Ranks 2 and 3 never learn the shape of a row.
        x = torch.ones((2, 3, 5) if rank == 0 else (0,) * rank, device=device)
        out = torch.zeros((2, 3, 5) if rank == 1 else (0, 7), device=device)
        dist.all_to_all_single(out, x, [len(out), 0, 0, 0], [0, len(x), 0, 0])
        assert out.sum() == 30 * (rank == 1)


def test_lists_may_be_uneven(job, device):
    @job
    def _(rank):
        def block(rows, value):
            return torch.full((rows, 2), float(value), device=device)

        outputs = [block(source, -1) for source in range(4)]
        dist.all_gather(outputs, block(rank, rank))
        torch.testing.assert_close(outputs, [block(source, source) for source in range(4)])

        dist.all_to_all(outputs, [block(rank, 10 * rank + target) for target in range(4)])
        torch.testing.assert_close(outputs, [block(source, 10 * source + rank) for source in range(4)])

        dist.reduce_scatter(outputs[rank], [block(target, rank + target) for target in range(4)])
        torch.testing.assert_close(outputs[rank], block(rank, 6 + 4 * rank))


def test_input_and_output_may_share_memory(job, device):
    @job
    def _(rank):
        steps = torch.arange(4.0, device=device)[:, None].expand(4, 50_000)
        x = steps + 10 * rank
        dist.all_to_all_single(x, x)
        assert torch.equal(x, 10 * steps + rank)
        dist.all_gather_into_tensor(x, x[rank])
        assert torch.equal(x, 11 * steps)
        dist.reduce_scatter_tensor(x[rank], x)
        assert (x[rank] == 44 * rank).all()


def test_reduce_leaves_other_ranks_alone_and_a_root_may_be_expanded(job, device):
    def values(rank):
        x = torch.tensor([rank + 1.0], device=device)
        dist.reduce(x, 1)
        y = x.expand(2) if rank == 1 else x.new_zeros(2)
        dist.broadcast(y, 1)
        return x.item(), y.tolist()

    assert job(values) == [(total, [10, 10]) for total in (1, 10, 3, 4)]


def test_booleans_and_complex_numbers(job, device):
    @job
    def _(rank):
        for op, expected in [(ReduceOp.SUM, [0, 1, 1]), (ReduceOp.PRODUCT, [0, 0, 1]), (ReduceOp.MIN, [0, 0, 1])]:
            flags = torch.tensor([False, rank == 2, True], device=device)
            dist.all_reduce(flags, op)
            assert flags.view(torch.uint8).tolist() == expected
        x = torch.full((4,), complex(rank, 1), device=device)
        out = x.new_empty(1)
        dist.reduce_scatter_tensor(out, x.conj())
        dist.all_reduce(x)
        assert (out.item(), x.tolist()) == (6 - 4j, [6 + 4j] * 4)


def test_parameters_and_inference_tensors_are_written(job, device):
    @job
    def _(rank):
        parameter = torch.nn.Parameter(torch.full((3, 2), float(rank), device=device).t())
        with torch.inference_mode():
            frozen = torch.full((3, 2), float(rank), device=device).t()
        for tensor in (parameter, frozen):
            dist.all_reduce(tensor, async_op=True).wait()
            dist.all_reduce(tensor)
            assert (tensor == 24).all()


def test_object_collectives(job):
    @job
    def _(rank):
        things = [{"rank": source, "padding": "x" * 1000 * source} for source in range(4)]
        gathered = [None] * 4
        dist.all_gather_object(gathered, things[rank])
        assert gathered == things

        gathered = [None] * 4 if rank == 3 else None
        dist.gather_object(things[rank], gathered, 3)
        assert gathered == (things if rank == 3 else None)

        found = [things[rank]]
        dist.broadcast_object_list(found, 2)
        assert found == [things[2]]

        dist.scatter_object_list(found, things if rank == 1 else None, 1)
        assert found == [things[rank]]

        dist.send_object_list(found, (rank + 1) % 4)
        assert dist.recv_object_list(found, (rank - 1) % 4) == (rank - 1) % 4
        assert found == [things[rank - 1]]


def test_messages_match_by_tag_and_group_and_keep_their_order(job, device):
    @job
    def _(rank):
        other = dist.new_group()
        x = torch.zeros(100_000, device=device)
        for value, tag, group in [(1, 0, None), (2, 0, None), (3, 5, None), (4, 0, other)]:
            dist.send(x.fill_(10 * rank + value), rank ^ 1, group, tag)
        for value, tag, group in [(4, 0, other), (3, 5, None), (1, 0, None), (2, 0, None)]:
            assert dist.recv(x, rank ^ 1, group, tag) == rank ^ 1
            assert (x == 10 * (rank ^ 1) + value).all()

        ops = [dist.P2POp(dist.irecv, x, rank), dist.P2POp(dist.isend, torch.ones_like(x), rank)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops)) and (x == 1).all()


def test_coalesced_calls(job, device):
    @job
    def _(rank):
        for named in (None, torch.device(device)):
            tensors = [torch.ones(length, device=device) for length in (1, 70_000)]
            with dist._coalescing_manager(device=named, async_ops=True) as manager:
                for tensor in tensors:
                    dist.all_reduce(tensor)
            manager.wait()
            assert all((tensor == 4).all() for tensor in tensors)


def test_group_assignments_are_in_torchs_ranks(job):
    rows = [[ranks.TORCH_RANKS[rank] for rank in row] for row in sorted(ranks.ASSIGNMENTS)]
    assert job(lambda rank: crossdock.torch.group_assignments()) == [rows] * 4


def test_alltoall_returns_the_splits_and_has_the_transposed_gradient(job, device):
    @job
    def _(rank):
        comm = crossdock.torch.communicator()
        for group in (None, dist.group.WORLD, comm):
            # Rank r sends j rows to rank j, which weighs what came from r by 10 j + r.
            x = torch.full((6, 2), rank + 1.0, device=device, requires_grad=True)
            out, received = crossdock.torch.alltoall(x, torch.arange(4), group)
            sources = torch.arange(4, device=device).repeat_interleave(rank)[:, None]
            assert received == [rank] * 4 and torch.equal(out, (sources + 1.0).expand(-1, 2))

            (gradient,) = torch.autograd.grad((out**2 * (10 * rank + sources)).sum(), x, create_graph=True)
            weights = 10.0 * torch.tensor([1, 2, 2, 3, 3, 3], device=device)[:, None] + rank
            assert torch.equal(gradient, 2 * x * weights)
            gradient.sum().backward()
            assert torch.equal(x.grad, (2 * weights).expand(-1, 2))

        x = torch.arange(4.0, device=device, requires_grad=True)
        out, received = crossdock.torch.alltoall(x)
        out.mul_(rank).sum().backward()
        assert (out.tolist(), received, x.grad.tolist()) == ([rank * rank] * 4, [1] * 4, [0, 1, 2, 3])
