"""Starts each contender's ranks, and reads back microseconds a call for each case."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cases import Case

HERE = Path(__file__).resolve().parent
UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS="
CROWDED = "--bind-to none --mca mpi_yield_when_idle 1"
MPI_FLAGS = {
    "shm": ["--mca pml ob1 --mca btl self,sm", UCX + "self,sm"],
    "tcp": ["--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"],
    "cuda": ["--mca opal_cuda_support 1 " + UCX + "self,sm,cuda_copy,cuda_ipc"],
}

# A row's name, with its program and that program's mode.
ROWS = {
    "Crossdock, pool input and output": ("rust", "pool"),
    "Crossdock, plain input, pool output": ("rust", "mixed"),
    "Crossdock, plain input and output": ("rust", "plain"),
    "Crossdock, Python, plain input, pool output": ("python", "crossdock"),
    "Crossdock, Python, plain input and output": ("python", "crossdock-told"),
    "Open MPI, `Alltoallv`": ("mpi", "v"),
    "Open MPI, counts first": ("mpi", "counts"),
    "Gloo": ("python", "gloo"),
    "NCCL": ("python", "nccl"),
    "NCCL, counts first": ("python", "nccl-counts"),
    "Bare copy": ("mpi", "copy"),
}

Times = dict[tuple[str, Case], float]


def output(*command: object, stdin: str = "") -> str:
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, env=environment, timeout=600
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))[:300]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


@functools.cache
def install_mpi() -> Path:
    """conda-forge's build, which unlike Debian's is CUDA-aware."""
    prefix = Path(os.environ.get("CROSSDOCK_CACHE", Path.home() / ".cache/crossdock"), "mpi")
    if not (prefix / "bin/mpirun").exists():
        if not shutil.which("micromamba"):
            sys.exit("Open MPI is installed with micromamba, which is not on the PATH; or pass --only Crossdock Gloo")
        channel = ["-c", "conda-forge", "--override-channels"]
        output("micromamba", "create", "-qy", "-p", prefix, *channel, "openmpi=5", "ucx")
    libraries = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi", "-ldl"]
    output("cc", "-O3", HERE / "mpi_rank.c", "-o", prefix / "bin/mpi_rank", *libraries)
    return prefix / "bin"


def timings(text: str) -> list[float]:
    return [float(line.split()[1]) for line in text.splitlines() if line.startswith("median_us ")]


@dataclass(frozen=True)
class Field:
    """Where the contenders meet."""

    crossdock: str
    path: str
    ranks: int
    seconds: float

    @property
    def device(self) -> str:
        return "cuda" if self.path in ("cuda", "cuda-tcp", "nccl") else "cpu"

    def launch(self, *command: object, stdin: str = "") -> str:
        transport = {"tcp": "tcp", "cuda-tcp": "tcp", "nccl": "nccl"}.get(self.path, "auto")
        return output(self.crossdock, "run", "-n", self.ranks, "--transport", transport, "--", *command, stdin=stdin)

    def report(self, buffers: str, cases: Sequence[Case]) -> list[dict[str, Any]]:
        """What `crossdock bench` says of cases that differ only in size."""
        flags = ["--device", self.device, "--buffers", buffers, "--splits", cases[0].splits, "--json"]
        flags += ["--sizes", ",".join(case.size for case in cases), "--seconds", str(self.seconds * len(cases))]
        return json.loads(self.launch(self.crossdock, "bench", *flags, *["--touch"] * cases[0].touch))["results"]

    def rust(self, jobs: list[tuple[str, Case]]) -> list[float]:
        alike = itertools.groupby(jobs, lambda job: (job[0], job[1].splits, job[1].touch))
        reports = (self.report(buffers, [case for _, case in run]) for (buffers, _, _), run in alike)
        return [result["median_us"] for report in reports for result in report]

    def python(self, jobs: list[tuple[str, Case]]) -> list[float]:
        # One start for all, since importing torch takes seconds. The contenders take turns at each case.
        turns = sorted(jobs, key=lambda job: (job[1].touch, job[1].splits, job[1].bytes))
        plan = json.dumps([(mode, case.size, case.splits, case.touch) for mode, case in turns])
        text = self.launch(sys.executable, HERE / "python_rank.py", self.device, self.seconds, plan)
        times = dict(zip(turns, timings(text), strict=True))
        return [times[job] for job in jobs]

    def mpi(self, jobs: list[tuple[str, Case]]) -> list[float]:
        """The best of Open MPI's transports for each job."""
        tools, best = install_mpi(), dict.fromkeys(jobs, float("inf"))
        # Open MPI counts the machine's cores, not those that it was confined to.
        crowded = CROWDED.split() * (self.ranks > len(os.sched_getaffinity(0)))
        for number, flags in enumerate(MPI_FLAGS[self.path]):
            turns = [job for job in jobs if number == 0 or job[0] != "copy"]
            plan = "".join(
                f"{mode} {int(case.touch)} {' '.join(map(str, itertools.chain(*case.matrix(self.ranks))))}\n"
                for mode, case in turns
            )
            start = [tools / "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", self.ranks, *flags.split()]
            text = output(*start, *crowded, tools / "mpi_rank", self.device, self.seconds, stdin=plan)
            for job, time in zip(turns, timings(text), strict=True):
                best[job] = min(best[job], time)
        return list(best.values())

    def measure(self, cells: Sequence[tuple[str, Case]]) -> Times:
        """One turn for each program."""
        times: Times = {}
        for name, program in (("mpi", self.mpi), ("rust", self.rust), ("python", self.python)):
            if own := [(row, case) for row, case in cells if ROWS[row][0] == name]:
                times.update(zip(own, program([(ROWS[row][1], case) for row, case in own]), strict=True))
        return times
