"""Installs Open MPI and runs its side of a comparison."""

import functools
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from launch import CACHE, HERE, Field, output

UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS="
CROWDED = "--bind-to none --mca mpi_yield_when_idle 1"
TRANSPORTS = {
    "shm": ["--mca pml ob1 --mca btl self,sm", UCX + "self,sm"],
    "shm-refused": ["--mca pml ob1 --mca btl self,sm --mca smsc ^cma", UCX + "self,posix"],
    "tcp": ["--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"],
    "cuda": ["--mca opal_cuda_support 1 " + UCX + "self,sm,cuda_copy,cuda_ipc"],
}


@functools.cache
def build(program: str) -> Path:
    """Against conda-forge's Open MPI, which unlike Debian's is CUDA-aware."""
    prefix = CACHE / "mpi"
    if not (prefix / "bin/mpirun").exists():
        if not shutil.which("micromamba"):
            sys.exit("Open MPI is installed with micromamba, which is not on the PATH; or pass --only Crossdock Gloo")
        channel = ["-c", "conda-forge", "--override-channels"]
        output("micromamba", "create", "-qy", "-p", prefix, *channel, "openmpi=5", "ucx")
    libraries = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", "-ldl", f"-Wl,-rpath,{prefix}/lib"]
    output("cc", "-O3", HERE / f"{program}.c", "-o", prefix / "bin" / program, *libraries)
    return prefix / "bin" / program


def timings(text: str) -> list[float]:
    return [float(line.split()[1]) for line in text.splitlines() if line.startswith("median_us ")]


def best(field: Field, name: str, jobs: Sequence[str]) -> list[float]:
    """Each job's microseconds on the best of Open MPI's transports. A job is a line of the program's input."""
    if not jobs:
        return []
    binary, times = build(name), [float("inf")] * len(jobs)
    # Ahead of any other MPI that the machine has.
    libraries = f"{binary.parents[1]}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    # Open MPI counts the machine's cores, not those that it was confined to.
    crowded = CROWDED.split() * (field.ranks > len(os.sched_getaffinity(0)))
    for number, flags in enumerate(TRANSPORTS[field.path]):
        turns = [index for index, job in enumerate(jobs) if number == 0 or not job.startswith("copy ")]
        start = [binary.with_name("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", field.ranks]
        plan = "".join(f"{jobs[index]}\n" for index in turns)
        program = [binary, field.device, field.seconds]
        text = output(*field.network, *start, *flags.split(), *crowded, *program, stdin=plan, LD_LIBRARY_PATH=libraries)
        for index, time in zip(turns, timings(text), strict=True):
            times[index] = min(times[index], time)
    return times
