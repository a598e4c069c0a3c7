"""Seeded random calls give what Gloo gives. Gloo gets plain CPU tensors; Crossdock gets every layout."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import crossdock.torch
from torch_backend import ranks

CALLS = 24
NUMBERS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8]
LAYOUTS = ["plain", "plain", "strided", "transposed", "offset", "pool"]


class Call:
    """One call's arguments. What is drawn from `shared` is the same on every rank and for both backends."""

    def __init__(self, seed, group, device, layouts):
        self.group, self.device, self.layouts = group, device, layouts
        self.rank, self.size = group.rank(), group.size()
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.values = torch.Generator().manual_seed(seed * 100 + self.rank)
        self.dtype = self.shared.choice(NUMBERS)
        self.row = self.shared.choice([(), (1,), (3,), (5, 2), (9001,)])
        self.shape = (self.shared.randrange(6), *self.row)
        self.root = self.shared.randrange(self.size)
        self.op = self.shared.choice([ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX])
        self.counts = [[self.shared.choice([0, 0, 1, 2, 7]) for _ in range(self.size)] for _ in range(self.size)]

    def tensor(self, *shape):
        """Small whole numbers, so that no order of reduction rounds."""
        values = torch.randint(-3, 4, shape, generator=self.values).to(self.device, self.dtype)
        match self.own.choice(self.layouts):
            case "plain":
                return values
            case "strided":
                tensor = values.new_empty(*shape, 2)[..., 1]
            case "transposed":
                tensor = values.new_empty(shape[::-1]).permute(list(reversed(range(len(shape)))))
            case "offset":
                tensor = values.new_empty(values.numel() + 1)[1:].view(shape)
            case "pool":
                tensor = crossdock.torch.communicator(self.group).empty(shape, self.dtype, self.device)
        return tensor.copy_(values)

    def tensors(self, wanted=True):
        return [self.tensor(*self.shape) for _ in range(self.size)] if wanted else None

    def make(self, collective, *arguments, **named):
        if self.own.random() < 0.5:
            assert collective(*arguments, group=self.group, async_op=True, **named).wait()
        else:
            assert collective(*arguments, group=self.group, **named) is None


def all_to_all_single(call):
    sent, received = call.counts[call.rank], [row[call.rank] for row in call.counts]
    out, x = call.tensor(sum(received), *call.row), call.tensor(sum(sent), *call.row)
    call.make(dist.all_to_all_single, out, x, received, sent)
    return [out, x]


def all_to_all_single_equal(call):
    out, x = (call.tensor(call.size * call.shape[0], *call.row) for _ in range(2))
    call.make(dist.all_to_all_single, out, x)
    return [out, x]


def all_to_all(call):
    outputs, inputs = call.tensors(), call.tensors()
    if dist.get_backend(call.group) == "gloo":
        # Gloo has no form that takes lists.
        dist.all_to_all_single(stacked := torch.stack(outputs), torch.stack(inputs), group=call.group)
        return [*stacked, *inputs]
    call.make(dist.all_to_all, outputs, inputs)
    return outputs + inputs


def broadcast(call):
    x = call.tensor(*call.shape)
    call.make(dist.broadcast, x, group_src=call.root)
    return [x]


def all_reduce(call):
    x = call.tensor(*call.shared.choice([call.shape, call.shape, ()]))
    call.make(dist.all_reduce, x, call.op)
    return [x]


def reduce(call):
    x = call.tensor(*call.shape)
    call.make(dist.reduce, x, op=call.op, group_dst=call.root)
    return [x] * (call.rank == call.root)


def all_gather(call):
    outputs, x = call.tensors(), call.tensor(*call.shape)
    call.make(dist.all_gather, outputs, x)
    return [*outputs, x]


def all_gather_into_tensor(call):
    rows = 1 + call.shape[0]
    out, x = call.tensor(call.size * rows, *call.row), call.tensor(rows, *call.row)
    call.make(dist.all_gather_into_tensor, out, x)
    return [out, x]


def reduce_scatter(call):
    out, inputs = call.tensor(*call.shape), call.tensors()
    call.make(dist.reduce_scatter, out, inputs, call.op)
    return [out]


def reduce_scatter_tensor(call):
    rows = 1 + call.shape[0]
    out, x = call.tensor(rows, *call.row), call.tensor(call.size * rows, *call.row)
    call.make(dist.reduce_scatter_tensor, out, x, call.op)
    return [out, x]


def gather(call):
    x, outputs = call.tensor(*call.shape), call.tensors(call.rank == call.root)
    call.make(dist.gather, x, outputs, group_dst=call.root)
    return [x, *(outputs or [])]


def scatter(call):
    out, inputs = call.tensor(*call.shape), call.tensors(call.rank == call.root)
    call.make(dist.scatter, out, inputs, group_src=call.root)
    return [out]


def batch_isend_irecv(call):
    shift = call.shared.randrange(1, call.size)
    outputs, inputs = call.tensors(), call.tensors()
    ops = [
        dist.P2POp(op, tensor, group=call.group, group_peer=(call.rank + way * shift) % call.size, tag=index % 2)
        for op, tensors, way in [(dist.irecv, outputs, -1), (dist.isend, inputs, 1)]
        for index, tensor in enumerate(tensors)
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return outputs


COLLECTIVES = [
    *(all_to_all_single, all_to_all_single_equal, all_to_all, broadcast, all_reduce, reduce, gather, scatter),
    *(all_gather, all_gather_into_tensor, reduce_scatter, reduce_scatter_tensor, batch_isend_irecv),
]


def compare(collective, seed, ours, theirs, device):
    found = collective(Call(seed, ours, device, LAYOUTS))
    expected = collective(Call(seed, theirs, "cpu", ["plain"]))
    name = f"{collective.__name__} with seed {seed}"
    torch.testing.assert_close([x.cpu() for x in found], expected, rtol=0, atol=0, msg=lambda why: f"{name}: {why}")


@pytest.mark.parametrize("collective", COLLECTIVES, ids=lambda collective: collective.__name__)
def test_on_the_whole_group(job, device, collective):
    @job
    def _(rank):
        for seed in range(CALLS):
            compare(collective, seed, dist.group.WORLD, ranks.gloo(), device)


def test_mixed_calls_on_a_subgroup(job, device):
    @job
    def _(rank):
        ours, theirs = dist.new_group([0, 1, 3]), dist.new_group([0, 1, 3], backend="gloo")
        if rank != 2:
            for seed in range(1000, 1000 + 4 * CALLS):
                compare(random.Random(seed).choice(COLLECTIVES), seed, ours, theirs, device)


def test_sums_of_real_numbers_are_close_to_gloos_and_have_the_same_bits_everywhere(job, device):
    def sums(rank):
        x = torch.randn(100_003, generator=torch.Generator().manual_seed(rank))
        total, mean = x.to(device, copy=True), x.to(device, copy=True)
        dist.all_reduce(total)
        dist.all_reduce(mean, ReduceOp.AVG)
        dist.all_reduce(x, group=ranks.gloo())
        torch.testing.assert_close([total.cpu(), mean.cpu()], [x, x / ranks.SIZE])
        return total.cpu().numpy().tobytes(), mean.cpu().numpy().tobytes()

    assert len({*job(sums), *job(sums)}) == 1
