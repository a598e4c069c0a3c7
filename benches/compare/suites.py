"""The tables of docs/performance.md: who is measured on what, and on which kind of machine."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from cases import Case, cases
from contenders import ROWS, Field
from document import figure, table

POOL, MIXED, PLAIN, PYTHON, PYTHON_PLAIN, MPI, MPI_COUNTS, GLOO, NCCL, NCCL_COUNTS, COPY = ROWS
HOST = [POOL, MIXED, PLAIN, PYTHON, MPI, MPI_COUNTS, GLOO, COPY]
SIZES = cases("256,4Ki,64Ki,1Mi,16Mi,256Mi")
FEW = "4Ki,1Mi,16Mi"
SHAPES = [*cases(FEW, "uneven"), *cases(FEW, "skewed"), *cases(FEW, touch=True)]
GPU_SIZES = cases("256,4Ki,1Mi,4Mi,64Mi,256Mi")
GPU_SHAPES = [*cases("1Mi", "uneven"), *cases("1Mi", "skewed"), *cases("4Ki,1Mi,64Mi", touch=True)]


@dataclass(frozen=True)
class Race:
    """Contenders side by side, with a table for each list of cases."""

    path: str
    ranks: int
    rows: Sequence[str]
    tables: Sequence[Sequence[Case]]

    def run(self, field: Field, repeats: int, only: Sequence[str]) -> str:
        field = dataclasses.replace(field, path=self.path, ranks=self.ranks)
        rows = [row for row in self.rows if any(word in row for word in only)]
        # Beside a large block, sending the counts first costs nothing that can be measured.
        cells = [
            (row, case)
            for row in rows
            for columns in self.tables
            for case in columns
            if row != MPI_COUNTS or case.bytes < 2**20
        ]
        turns = [field.measure(cells) for _ in range(repeats)]
        medians = {cell: figure(statistics.median(turn[cell] for turn in turns)) for cell in cells}
        return "\n\n".join(
            table(
                [f"{self.ranks} ranks", *(case.label for case in columns)],
                [[row, *(medians.get((row, case), "") for case in columns)] for row in rows],
            )
            for columns in self.tables
        )


@dataclass(frozen=True)
class Growth:
    """Crossdock alone, as the job grows."""

    # The path, the ranks and the size.
    steps: Sequence[tuple[str, int, str]]

    def run(self, field: Field, repeats: int, only: Sequence[str]) -> str:
        def cells(path: str, ranks: int, size: str, buffers: str) -> list[str]:
            here = dataclasses.replace(field, path=path, ranks=ranks)
            results = [here.report(buffers, [Case(size)])[0] for _ in range(repeats)]
            time = statistics.median(result["median_us"] for result in results)
            extra = max(result["extra_memory_bytes"] for result in results)
            return [figure(time), figure(time / (ranks * Case(size).bytes / 2**20)), f"{extra / 2**20:.0f}"]

        heads = [f"{kind}: {what}" for kind in ("Pool", "Plain") for what in ("µs", "µs a MiB", "extra MiB")]
        rows = [
            [f"{path}, {ranks} ranks, {Case(size).label}"]
            + [cell for buffers in ("pool", "plain") for cell in cells(path, ranks, size, buffers)]
            for path, ranks, size in self.steps
        ]
        return table(["", *heads], rows)


TWO_CORES: dict[str, Race | Growth] = {
    "shm-2": Race("shm", 2, HOST, [SIZES, SHAPES]),
    "tcp-2": Race("tcp", 2, [MIXED, PLAIN, PYTHON, MPI, GLOO], [[*SIZES, *cases("1Mi,16Mi", touch=True)]]),
    "crowded": Race("shm", 8, [MIXED, PLAIN, PYTHON, MPI, GLOO], [cases("4Ki,1Mi")]),
    "growth": Growth(
        [(path, 2, size) for path in ("shm", "tcp") for size in ("64Mi", "640Mi")]
        + [("shm", ranks, "16Mi") for ranks in (2, 4, 8, 16, 32, 64)]
    ),
}
MANY_CORES: dict[str, Race | Growth] = {
    "shm-4": Race("shm", 4, HOST, [SIZES, SHAPES]),
    "shm-8": Race("shm", 8, HOST, [SIZES, SHAPES]),
}
GPU: dict[str, Race | Growth] = {
    "one-gpu": Race("cuda", 4, [POOL, MIXED, PLAIN, PYTHON, PYTHON_PLAIN, MPI, GLOO, COPY], [GPU_SIZES, GPU_SHAPES]),
    "nccl": Race("nccl", 2, [PYTHON_PLAIN, NCCL, PYTHON, NCCL_COUNTS], [cases("256,4Ki,1Mi,16Mi,64Mi")]),
    "gpu-tcp": Race("cuda-tcp", 2, [PYTHON, GLOO], [cases("1Mi,64Mi")]),
}
SUITES = TWO_CORES | MANY_CORES | GPU
