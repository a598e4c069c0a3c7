"""One rank's part in training: its options, its process groups, and a step."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from exchange import FUSED, Maker
from model import CHOICES, HEAD_WIDTH, Dense, Experts
from torch import Tensor, nn

import crossdock.torch

BALANCE = 0.01


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="any file; it is read as bytes")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where to train")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32", help="of weights and tokens")
    parser.add_argument("--steps", type=positive, default=50, help="optimizer steps")
    parser.add_argument("--layers", type=positive, default=2, help="transformer blocks")
    parser.add_argument("--width", type=positive, default=128, help="features of a token")
    parser.add_argument("--experts", type=positive, default=8, help="experts in each layer")
    parser.add_argument("--context", type=positive, default=128, help="bytes in a sequence")
    parser.add_argument("--batch", type=positive, default=8, help="sequences on each rank")
    return parser


def device_of(options: argparse.Namespace) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SystemExit("--device is cuda, but torch finds no GPU")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def read_text(path: Path, context: int) -> Tensor:
    try:
        text = bytearray(path.read_bytes())
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    if len(text) <= context:
        raise SystemExit(f"{path} has {len(text)} bytes, but --context {context} needs at least {context + 1}")
    return torch.frombuffer(text, dtype=torch.uint8)


def check(options: argparse.Namespace, rows: list[list[int]], exchange: Maker) -> None:
    longest = max(map(len, rows))
    if options.experts < max(CHOICES, longest):
        raise SystemExit(f"--experts must be at least {CHOICES}, and at least the {longest} ranks in a row")
    if exchange is not FUSED and any(options.experts % len(row) for row in rows):
        raise SystemExit(f"sorting in torch needs --experts to be a multiple of the ranks in each of the rows {rows}")
    if options.width % HEAD_WIDTH:
        raise SystemExit(f"--width must be a multiple of {HEAD_WIDTH}")


def own_group(rows: list[list[int]], backend: str) -> dist.ProcessGroup:
    """Every rank makes every group, as torch requires."""
    groups: list[dist.ProcessGroup] = [dist.new_group(row, backend=backend) for row in rows]
    return next(group for group, row in zip(groups, rows, strict=True) if dist.get_rank() in row)


def replica_groups(rows: list[list[int]], experts: int, backend: str) -> list[tuple[dist.ProcessGroup, list[int]]]:
    """For each set of ranks that hold the same experts, this one among them: their group, and those experts."""
    shares = [numpy.array_split(range(experts), len(row)) for row in rows]
    holders = [
        [rank for rank, share in zip(*pair, strict=True) for _ in share] for pair in zip(rows, shares, strict=True)
    ]
    shared: dict[tuple[int, ...], list[int]] = {}
    for expert, ranks in enumerate(zip(*holders, strict=True)):
        shared.setdefault(tuple(sorted(ranks)), []).append(expert)
    groups = {ranks: dist.new_group(list(ranks), backend=backend) for ranks in shared}
    return [(groups[ranks], own) for ranks, own in shared.items() if dist.get_rank() in ranks]


class Trainer:
    """Each row of `groupAssignments` holds one copy of the experts. Every rank holds the dense layers."""

    def __init__(self, options: argparse.Namespace, backend: str, exchange: Maker, alone: bool = False) -> None:
        """With `alone` the rank does as much work, but on its own tokens and with no peers."""
        self.options, self.device = options, device_of(options)
        self.text = read_text(options.text, options.context)
        self.random = torch.Generator().manual_seed(dist.get_rank())

        # torch orders a group's ranks by number.
        rows = [sorted(row) for row in crossdock.torch.group_assignments()]
        check(options, rows, exchange)
        count, dtype = options.experts, getattr(torch, options.dtype)
        if alone:
            self.everyone = row = own_group([[rank] for rank in range(dist.get_world_size())], backend)
            count = max(count // len(rows[0]), CHOICES)
            self.replicas = [(row, list(range(count)))]
        else:
            self.everyone = dist.new_group(backend=backend)
            self.replicas = replica_groups(rows, count, backend)
            row = own_group(rows, backend)

        dense = Dense(options.layers, options.width, count, options.context).to(self.device, dtype)
        self.dense = nn.parallel.DistributedDataParallel(dense, process_group=self.everyone)
        self.exchanges = [exchange(count, row) for _ in range(options.layers)]
        layers = [Experts(layer, options.width, count, own) for layer, own in enumerate(self.exchanges)]
        self.experts = nn.ModuleList(layers).to(self.device, dtype)
        # By layer and number, which are the same whichever rank has the expert.
        self.held: dict[tuple[int, int], nn.Module] = {
            (layer, index): expert
            for layer, (own, module) in enumerate(zip(self.exchanges, layers, strict=True))
            for index, expert in zip(own.local, module.local, strict=True)
        }
        self.optimizer = torch.optim.AdamW([*dense.parameters(), *self.experts.parameters()], lr=2e-3)

    def batch(self) -> Tensor:
        context = self.options.context
        starts = torch.randint(len(self.text) - context, (self.options.batch, 1), generator=self.random)
        return self.text[starts + torch.arange(context + 1)].long().to(self.device)

    def average_expert_gradients(self) -> None:
        """An expert has the gradients of its whole row's tokens, so its replicas' sum covers every rank."""
        for group, indexes in self.replicas:
            experts = [expert for (_, index), expert in self.held.items() if index in indexes]
            gradients = [one.grad for expert in experts for one in expert.parameters() if one.grad is not None]
            total = nn.utils.parameters_to_vector(gradients) / self.everyone.size()
            dist.all_reduce(total, group=group)
            nn.utils.vector_to_parameters(total, gradients)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        modules = {"dense": self.dense, **{f"expert {key}": expert for key, expert in self.held.items()}}
        return {name: one for prefix, module in modules.items() for name, one in module.named_parameters(prefix)}

    def state_dict(self) -> dict[str, Any]:
        parameters = {name: (one, self.optimizer.state[one]) for name, one in self.named_parameters().items()}
        return {"random": self.random.get_state(), "parameters": parameters}

    def load_state_dicts(self, states: dict[int, dict[str, Any]]) -> None:
        """After the group has shrunk or grown, this rank's experts come from whichever seats had them."""
        found = {name: entry for state in states.values() for name, entry in state["parameters"].items()}
        for name, parameter in self.named_parameters().items():
            value, moments = found[name]
            parameter.detach().copy_(value)
            places = {key: parameter.device if moment.dim() else "cpu" for key, moment in moments.items()}
            self.optimizer.state[parameter] = {key: moments[key].to(place, copy=True) for key, place in places.items()}
        world = crossdock.torch.communicator()
        if own := states.get(world.members[world.rank]):
            self.random.set_state(own["random"].clone())

    def step(self) -> float:
        """Returns the mean loss of all ranks."""
        self.optimizer.zero_grad()
        loss, imbalance = self.dense(self.batch(), self.experts)
        (loss + BALANCE * imbalance).backward()
        self.average_expert_gradients()
        self.optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total, group=self.everyone)
        return float(total / self.everyone.size())
