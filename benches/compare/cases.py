"""What is exchanged in one measurement."""

import itertools
from dataclasses import dataclass

UNITS = {"Gi": 2**30, "Mi": 2**20, "Ki": 2**10}


@dataclass(frozen=True)
class Case:
    size: str
    """Of each rank's input, as in `4Ki`."""
    splits: str = "equal"
    touch: bool = False

    @property
    def bytes(self) -> int:
        unit = UNITS.get(self.size[-2:])
        return int(self.size[:-2]) * unit if unit else int(self.size)

    @property
    def label(self) -> str:
        size = f"{self.size[:-2]} {self.size[-2:]}B" if self.size[-2:] in UNITS else f"{self.size} B"
        return " ".join([self.splits] * (self.splits != "equal") + ["touched"] * self.touch + [size])

    def matrix(self, ranks: int) -> list[list[int]]:
        """The 8-byte words that each rank sends each, as `Splits::of` in cli/src/bench/pattern.rs has it."""

        def weight(source: int, target: int) -> int:
            place = (target + ranks - source - 1) % ranks
            skewed = 0 if place % 2 else 720_720 // (place // 2 + 1)
            return {"equal": 1, "uneven": 1 + (2 * source + target) % 3, "skewed": skewed}[self.splits]

        def row(source: int) -> list[int]:
            ends = list(itertools.accumulate((weight(source, target) for target in range(ranks)), initial=0))
            words = self.bytes // 8
            return [words * end // ends[-1] - words * start // ends[-1] for start, end in itertools.pairwise(ends)]

        return [row(source) for source in range(ranks)]


def cases(sizes: str, splits: str = "equal", touch: bool = False) -> list[Case]:
    return [Case(size, splits, touch) for size in sizes.split(",")]
