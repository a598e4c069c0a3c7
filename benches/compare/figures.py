"""A suite's figures: taking them in turns, and setting them out as tables."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from document import figure, table

PEERS = ("Open MPI", "Gloo", "NCCL", "Bare copy", "An empty")
ALLOWANCE = 1.05


class Cell(NamedTuple):
    table: tuple[int, str]
    """Its place among the suite's tables, and the words in its corner."""
    row: str
    column: str


# Less is better in each. An int is a count, and a float is a measurement.
Figures = dict[Cell, float]
Wanted = Callable[[str], bool]


def is_peer(row: str) -> bool:
    return row.startswith(PEERS)


def combine(turns: Sequence[Figures]) -> Figures:
    """The most of each count, and the median of each measurement."""
    return {
        cell: (max if isinstance(value, int) else statistics.median)(turn[cell] for turn in turns)
        for cell, value in turns[0].items()
    }


def shown(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else figure(value)


def tables(texts: dict[Cell, str]) -> str:
    def one(which: tuple[int, str]) -> str:
        cells = [cell for cell in texts if cell.table == which]
        rows, columns = dict.fromkeys(cell.row for cell in cells), dict.fromkeys(cell.column for cell in cells)
        lines = [[row, *(texts.get(Cell(which, row, column), "") for column in columns)] for row in rows]
        return table([which[1], *columns], lines)

    return "\n\n".join(map(one, sorted({cell.table for cell in texts})))


def alone(figures: Figures) -> str:
    return tables({cell: shown(value) for cell, value in figures.items()})


def beside(figures: Figures, released: Figures) -> str:
    def ratio(cell: Cell) -> str:
        ours, theirs = figures[cell], released[cell]
        text = f"{shown(ours)} / {shown(theirs)}" + (f" = {ours / theirs:.2f}" if theirs > 0 else "")
        return f"**{text}**" if ours > max(theirs, 0) * ALLOWANCE else text

    return tables({cell: ratio(cell) for cell in figures if cell in released})
