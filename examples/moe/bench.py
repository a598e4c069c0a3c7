"""Times the model's dispatch and combine, and its whole step, on Crossdock and its peers in the same processes.

The share of a step that is communication is what it takes more than one in which each rank trains alone.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from exchange import FUSED, PLAIN, POOLED
from model import CHOICES
from torch import Tensor
from trainer import Trainer, parser

VARIANTS = {
    "gloo all_to_all_single": ("gloo", PLAIN),
    "crossdock all_to_all_single": ("crossdock", PLAIN),
    "crossdock.torch.alltoall": ("crossdock", POOLED),
    "crossdock.torch.Experts": ("crossdock", FUSED),
}
NCCL = {"nccl all_to_all_single": ("nccl", PLAIN)}
WARM_UP = 3


class Subject:
    """A trainer, the tokens that it last routed, and the experts that it chose for them in its latest step."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.loss = float("nan")
        self.choices: list[Tensor] = []
        for layer in trainer.experts:
            layer.register_forward_pre_hook(self.record)

    def record(self, _: object, arguments: tuple[Tensor, Tensor, Tensor]) -> None:
        self.tokens, self.chosen, self.weights = (argument.detach() for argument in arguments)
        self.choices.append(self.chosen)

    def strays_from(self, other: "Subject") -> int:
        """How many tokens went to other experts than `other` sent them to."""
        own, theirs = (torch.cat(subject.choices).sort(1).values for subject in (self, other))
        return int((own != theirs).any(1).sum())

    def step(self) -> None:
        self.choices.clear()
        self.loss = self.trainer.step()

    def round_trip(self) -> None:
        exchange: Any = self.trainer.exchanges[0]
        self.returned = exchange.combine(*exchange.dispatch(self.tokens, self.chosen, self.weights))

    def seconds(self, work: Callable[[], None]) -> float:
        """From a common start until this rank's results are complete, on the GPU too."""
        settle = partial(torch.cuda.synchronize, self.trainer.device) if self.trainer.device.type == "cuda" else bool
        settle()
        dist.barrier()
        start = time.perf_counter()
        work()
        settle()
        return time.perf_counter() - start

    def measure(self) -> tuple[float, float]:
        step = self.seconds(self.step)
        round_trip = self.seconds(self.round_trip)
        # A token's weights add up to 1, but for rounding.
        if not torch.allclose(self.returned, self.tokens):
            raise SystemExit("dispatch and combine did not return the tokens that were sent")
        return round_trip, step


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--nccl", action="store_true", help="also on NCCL, which needs 2.30 where ranks share a GPU")
    arguments.add_argument("--json", action="store_true", help="print JSON, not a table")
    options = arguments.parse_args()
    if options.nccl and options.device != "cuda":
        arguments.error("--nccl needs --device cuda")

    # Every variant starts from the same barrier.
    dist.init_process_group("crossdock")
    variants = VARIANTS | (NCCL if options.nccl else {})
    subjects = [Subject(Trainer(options, backend, exchange)) for backend, exchange in variants.values()]
    alone = Subject(Trainer(options, "crossdock", FUSED, alone=True))
    samples, losses, strayed = [], [], []
    for _ in range(WARM_UP + options.steps):
        # The variants take turns, so that a change in the machine's load falls on all of them.
        samples.append([subject.measure() for subject in [*subjects, alone]])
        losses.append([subject.loss for subject in subjects])
        strayed.append([subject.strays_from(subjects[0]) for subject in subjects])
    times, strays = torch.tensor(samples), torch.tensor(strayed)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    dist.all_reduce(strays)
    *medians, (_, least) = (1000 * times[WARM_UP:].median(0).values).tolist()

    results = [
        {
            "variant": name,
            "dispatch_combine_ms": round_trip,
            "step_ms": step,
            "communication": 1 - least / step,
            "loss": losses[-1][index],
            "losses": [each[index] for each in losses],
            "strays": strays[:, index].tolist(),
        }
        for index, (name, (round_trip, step)) in enumerate(zip(variants, medians, strict=True))
    ]
    if dist.get_rank() == 0 and options.json:
        print(json.dumps(results))
    elif dist.get_rank() == 0:
        mebibytes = CHOICES * alone.tokens.nbytes / 2**20
        print(f"{dist.get_world_size()} ranks on {options.device}, each dispatching {mebibytes:.3g} MiB a layer")
        print(f"Median of {options.steps} steps, each timed on its slowest rank; alone, a step takes {least:.1f} ms")
        print("Strays are the tokens of the last step that went to other experts than on Gloo\n")
        print(f"{'':28}{'dispatch+combine':>18}{'whole step':>14}{'communication':>15}{'last loss':>16}{'strays':>8}")
        for result in results:
            line = "{variant:28}{dispatch_combine_ms:15.3f} ms{step_ms:11.1f} ms{communication:15.0%}{loss:16.11f}"
            print(f"{line}{{strays[{len(losses) - 1}]:8}}".format(**result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
