"""The suites that time the all-to-all."""

import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mpi
from cases import Case
from figures import Cell, Figures, Wanted
from launch import HERE, Field


class Contender(NamedTuple):
    program: str
    mode: str
    settings: tuple[str, ...] = ()


ROWS: dict[str, Contender] = {}
REFUSED, ALONE = "CROSSDOCK_KERNEL_COPY=0", "CROSSDOCK_COPY_THREADS=1"


def row(name: str, program: str, mode: str, *settings: str) -> str:
    ROWS[name] = Contender(program, mode, settings)
    return name


POOL = row("Crossdock, pool input and output", "rust", "pool")
MIXED = row("Crossdock, plain input, pool output", "rust", "mixed")
PLAIN = row("Crossdock, plain input and output", "rust", "plain")
PLAIN_ALONE = row("Crossdock, the same on one thread", "rust", "plain", ALONE)
PLAIN_REFUSED = row("Crossdock, without the kernel's copy", "rust", "plain", REFUSED)
PLAIN_REFUSED_ALONE = row("Crossdock, without it and on one thread", "rust", "plain", REFUSED, ALONE)
ENCRYPTED = row("Crossdock, encrypted, plain input, pool output", "encrypted", "mixed")
PYTHON = row("Crossdock, Python, plain input, pool output", "python", "pooled")
PYTHON_PLAIN = row("Crossdock, Python, plain input and output", "python", "told")
TORCH = row("Crossdock, through torch", "python", "crossdock")
EXPANDABLE = row(
    f"{TORCH}, with expandable segments", "python", "crossdock", "PYTORCH_ALLOC_CONF=expandable_segments:True"
)
MPI = row("Open MPI, `Alltoallv`", "mpi", "v")
MPI_REFUSED = row("Open MPI, without the kernel's copy", "mpi-refused", "v")
MPI_COUNTS = row("Open MPI, counts first", "mpi", "counts")
GLOO = row("Gloo", "python", "gloo")
NCCL = row("NCCL", "python", "nccl")
NCCL_SHARING = row("NCCL 2.30", "python", "nccl")
NCCL_COUNTS = row("NCCL, counts first", "python", "nccl-counts")
COPY = row("Bare copy", "mpi", "copy")

Jobs = list[tuple[str, Case]]


def report(field: Field, buffers: str, cases: Sequence[Case]) -> list[dict[str, Any]]:
    """For cases that differ only in size."""
    flags = ["--buffers", buffers, "--splits", cases[0].splits, *["--touch"] * cases[0].touch]
    return field.bench([case.size for case in cases], *flags)


def from_rust(field: Field, jobs: Jobs) -> list[float]:
    alike = itertools.groupby(jobs, lambda job: (job[0], job[1].splits, job[1].touch))
    reports = (report(field, buffers, [case for _, case in run]) for (buffers, _, _), run in alike)
    return [result["median_us"] for results in reports for result in results]


def encrypted(field: Field, jobs: Jobs) -> list[float]:
    return from_rust(dataclasses.replace(field, flags=["--encrypt"]), jobs)


def from_python(field: Field, jobs: Jobs) -> list[float]:
    # One start for all, since importing torch takes seconds. The contenders take turns at each case.
    turns = sorted(jobs, key=lambda job: (job[1].touch, job[1].splits, job[1].bytes))
    plan = json.dumps([(mode, case.size, case.splits, case.touch) for mode, case in turns])
    text = field.launch(sys.executable, HERE / "python_rank.py", field.device, field.seconds, plan)
    times = dict(zip(turns, mpi.timings(text), strict=True))
    return [times[job] for job in jobs]


def from_mpi(field: Field, jobs: Jobs) -> list[float]:
    lines = ([mode, int(case.touch), *itertools.chain(*case.matrix(field.ranks))] for mode, case in jobs)
    return mpi.best(field, "mpi_rank", [" ".join(map(str, words)) for words in lines])


def from_refused_mpi(field: Field, jobs: Jobs) -> list[float]:
    return from_mpi(dataclasses.replace(field, path="shm-refused"), jobs)


PROGRAMS = {
    "mpi": from_mpi,
    "mpi-refused": from_refused_mpi,
    "rust": from_rust,
    "encrypted": encrypted,
    "python": from_python,
}


def newer_nccl() -> list[str]:
    """The settings under which ranks that share a GPU can use NCCL, if there is one that allows it."""
    if not (library := os.environ.get("CROSSDOCK_TEST_NCCL")):
        print("NCCL is left out, since CROSSDOCK_TEST_NCCL names no libnccl.so.2", file=sys.stderr)
        return []
    return [f"LD_PRELOAD={library}", "NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_NVLS_ENABLE=0"]


@dataclass(frozen=True)
class Race:
    """Contenders side by side, with a table for each list of cases."""

    path: str
    ranks: int
    rows: Sequence[str]
    tables: Sequence[Sequence[Case]]
    delay: int = 0

    def measure(self, field: Field, wanted: Wanted) -> Figures:
        field = dataclasses.replace(field, path=self.path, ranks=self.ranks, delay=self.delay)
        nccl = newer_nccl() if NCCL_SHARING in self.rows and wanted(NCCL_SHARING) else []
        # Beside a large block, sending the counts first costs nothing that can be measured.
        cells = {
            Cell((number, f"{self.ranks} ranks"), row, case.label): case
            for row in filter(wanted, self.rows)
            for number, columns in enumerate(self.tables)
            for case in columns
            if row != MPI_COUNTS or case.bytes < 2**20
            # The release has no encryption.
            if row != ENCRYPTED or not field.build.site
            if row != NCCL_SHARING or nccl
        }
        times: Figures = {}
        starts: dict[tuple[str, tuple[str, ...]], list[Cell]] = {}
        for cell in cells:
            starts.setdefault((ROWS[cell.row].program, ROWS[cell.row].settings), []).append(cell)
        for (program, settings), own in starts.items():
            place = dataclasses.replace(field, settings=[*settings, *nccl * (program == "python")])
            jobs = [(ROWS[cell.row].mode, cells[cell]) for cell in own]
            times.update(zip(own, PROGRAMS[program](place, jobs), strict=True))
        return {cell: times[cell] for cell in cells}


@dataclass(frozen=True)
class Growth:
    """Crossdock alone, as the job grows."""

    # The path, the ranks and the size.
    steps: Sequence[tuple[str, int, str]]

    def measure(self, field: Field, wanted: Wanted) -> Figures:
        figures: Figures = {}
        for (path, ranks, size), buffers in itertools.product(self.steps, ("pool", "plain")):
            case = Case(size)
            (result,) = report(dataclasses.replace(field, path=path, ranks=ranks), buffers, [case])
            time, extra = result["median_us"], round(result["extra_memory_bytes"] / 2**20)
            for what, value in ("µs", time), ("µs a MiB", time / (ranks * case.bytes / 2**20)), ("extra MiB", extra):
                figures[Cell((0, ""), f"{path}, {ranks} ranks, {case.label}", f"{buffers.title()}: {what}")] = value
        return figures
