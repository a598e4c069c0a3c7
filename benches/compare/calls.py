"""The suites that time messages and the other collectives."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import mpi
from all_to_all import TORCH
from cases import Case
from figures import Cell, Figures, Wanted
from launch import Field

RUST, OPEN_MPI = "Crossdock, from Rust", "Open MPI"
EMPTY, ABORTABLE = "An empty backend, through torch", "NCCL, non-blocking"
BACKENDS = {TORCH: "crossdock", EMPTY: "empty", "Gloo": "gloo", "NCCL": "nccl", ABORTABLE: "nccl-abortable"}
TITLES = {"round_trip": "`send` and `recv`, there and back", "counts_first": "`all_to_all`, counts unknown"}


@dataclass(frozen=True)
class Calls:
    """A table for each call, with a column for each size."""

    path: str
    ranks: int
    rows: Sequence[str]
    calls: Sequence[str]
    sizes: Sequence[Case]

    def measure(self, field: Field, wanted: Wanted) -> Figures:
        field = dataclasses.replace(field, path=self.path, ranks=self.ranks)
        rows = [row for row in self.rows if wanted(row) and (row != RUST or field.build.has_flag("--call"))]
        # In this order, the backends take turns at each cell.
        jobs = [
            (call, case, row)
            for call in self.calls
            for case in (self.sizes[:1] if call == "barrier" else self.sizes)
            for row in rows
            if row != EMPTY or case == self.sizes[0]
            # In that mode, torch 2.11's all-to-all fails.
            if row != ABORTABLE or call == "all_reduce"
        ]
        on_torch, on_mpi, on_rust = ([job for job in jobs if job[2] in some] for some in (BACKENDS, [OPEN_MPI], [RUST]))
        answers = field.ask(
            "torch_rank.py", [("call", BACKENDS[row], call, case.bytes) for call, case, row in on_torch]
        )
        times = mpi.best(field, "mpi_calls", [f"{call} {case.bytes}" for call, case, _ in on_mpi])
        for call, alike in itertools.groupby(on_rust, lambda job: job[0]):
            flags = ["--round-trip", "--buffers", "mixed"] if call == "round_trip" else ["--call", call]
            times += [result["median_us"] for result in field.bench([case.size for _, case, _ in alike], *flags)]
        found = dict(zip(on_torch + on_mpi + on_rust, answers + [{"done": time} for time in times], strict=True))

        figures: Figures = {}
        for what, prefix in [("done", "")] + [("host", "host, ")] * (field.device == "cuda"):
            for call, case, row in jobs:
                table = (self.calls.index(call), f"{TITLES.get(call, f'`{call}`')}, {self.ranks} ranks")
                column = "no data" if call == "barrier" else case.label
                figures[Cell(table, row, prefix + column)] = found[call, case, row][what]
        return figures
