"""Times Crossdock and its peers in one run, interleaved, on the same splits, with every result checked.

Prints a Markdown table of microseconds a call: the slowest rank's median, and of those the median over the repeats.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
UNITS = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS="
MPI_FLAGS = {
    "shm": ["--mca pml ob1 --mca btl self,sm", UCX + "self,sm"],
    "tcp": ["--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"],
    "cuda": ["--mca opal_cuda_support 1 " + UCX + "self,sm,cuda_copy,cuda_ipc"],
}

Contender = Callable[[], list[float]]


def splits(kind: str, source: int, size: int, words: int) -> list[int]:
    """As `Splits::of` in cli/src/bench/pattern.rs."""

    def weight(target: int) -> int:
        place = (target + size - source - 1) % size
        skewed = 0 if place % 2 else 720_720 // (place // 2 + 1)
        return {"equal": 1, "uneven": 1 + (2 * source + target) % 3, "skewed": skewed}[kind]

    ends = list(itertools.accumulate(map(weight, range(size)), initial=0))
    return [words * end // ends[-1] - words * start // ends[-1] for start, end in itertools.pairwise(ends)]


def output(*command: object, stdin: str = "") -> str:
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, env=environment, timeout=900
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))[:300]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def install_mpi() -> Path:
    """conda-forge's build, which unlike Debian's is CUDA-aware."""
    prefix = Path(os.environ.get("CROSSDOCK_CACHE", Path.home() / ".cache/crossdock"), "mpi")
    if not (prefix / "bin/mpirun").exists():
        try:
            output(
                "micromamba",
                "create",
                "-qy",
                "-p",
                prefix,
                "-c",
                "conda-forge",
                "--override-channels",
                "openmpi=5",
                "ucx",
            )
        except FileNotFoundError:
            sys.exit("Open MPI is installed with micromamba, which is not on the PATH; or pass --only Crossdock Gloo")
    libraries = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi", "-ldl"]
    output("cc", "-O3", HERE / "mpi_all_to_all.c", "-o", prefix / "bin/mpi_all_to_all", *libraries)
    return prefix / "bin"


def contenders(args: argparse.Namespace) -> dict[str, Contender]:
    sizes = [int(size[:-2]) * UNITS[size[-2:]] if size[-2:] in UNITS else int(size) for size in args.sizes]
    matrices = [[splits(args.splits, rank, args.ranks, size // 8) for rank in range(args.ranks)] for size in sizes]
    device = "cuda" if args.path in ("cuda", "cuda-tcp", "nccl") else "cpu"
    transport = {"tcp": "tcp", "cuda-tcp": "tcp", "nccl": "nccl"}.get(args.path, "auto")
    launch = [args.crossdock, "run", "-n", args.ranks, "--transport", transport, "--"]

    def rust(buffers: str) -> list[float]:
        flags = ["--device", device, "--buffers", buffers, "--splits", args.splits, *["--touch"] * args.touch]
        flags += ["--sizes", ",".join(args.sizes), "--seconds", args.seconds * len(sizes), "--json"]
        return [
            result["median_us"] for result in json.loads(output(*launch, args.crossdock, "bench", *flags))["results"]
        ]

    def python(name: str) -> list[float]:
        script = [sys.executable, HERE / "python_all_to_all.py", name, device, int(args.touch), args.seconds]
        lines = [line.split() for line in output(*launch, *script, json.dumps(matrices)).splitlines()]
        return [float(line[2 if args.host_time else 1]) for line in lines if len(line) == 3 and line[0].isdigit()]

    def mpi(mode: str) -> list[float]:
        tools, runs = install_mpi(), []
        numbers = " ".join(str(count) for matrix in matrices for row in matrix for count in row)
        for flags in MPI_FLAGS[args.path][: 1 if mode == "copy" else None]:
            start = [tools / "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", args.ranks, *flags.split()]
            text = output(*start, tools / "mpi_all_to_all", mode, device, int(args.touch), args.seconds, stdin=numbers)
            runs.append([float(line.split()[1]) for line in text.splitlines() if line[:1].isdigit()])
        return [min(times) for times in zip(*runs, strict=True)]

    if args.path == "nccl":
        return {
            "Crossdock, Python": lambda: python("crossdock"),
            "Crossdock, Python, given `out` and `recv_splits`": lambda: python("crossdock-told"),
            "NCCL through torch": lambda: python("nccl"),
            "NCCL through torch, counts first": lambda: python("nccl-counts"),
        }
    field: dict[str, Contender] = {
        "Crossdock, pool input and output": lambda: rust("pool"),
        "Crossdock, plain input, pool output": lambda: rust("mixed"),
        "Crossdock, plain input and output": lambda: rust("plain"),
        "Crossdock, Python, plain input, pool output": lambda: python("crossdock"),
        "Gloo": lambda: python("gloo"),
    }
    if args.path in MPI_FLAGS:
        field["Open MPI, `Alltoallv`"] = lambda: mpi("v")
        field["Open MPI, counts first"] = lambda: mpi("counts")
        field["Bare copy on each rank"] = lambda: mpi("copy")
    return field


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crossdock", default="crossdock", help="the command to measure")
    parser.add_argument("--path", choices=["shm", "tcp", "cuda", "cuda-tcp", "nccl"], default="shm")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", type=lambda text: text.split(","), default="256,4Ki,64Ki,1Mi,16Mi,64Mi")
    parser.add_argument("--splits", choices=["equal", "uneven", "skewed"], default="equal")
    parser.add_argument("--touch", action="store_true", help="as for crossdock bench")
    parser.add_argument("--host-time", action="store_true", help="for Python rows, the time until the call returns")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each size and repeat")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="rows whose name has one of these")
    args = parser.parse_args()

    field = {name: run for name, run in contenders(args).items() if any(word in name for word in args.only)}
    repeats = [{name: run() for name, run in field.items()} for _ in range(args.repeats)]
    title = f"{args.path}, {args.ranks} ranks, {args.splits}{', touched' * args.touch}"
    print(f"| {title} | {' | '.join(args.sizes)} |\n|---|{'--:|' * len(args.sizes)}")
    for name in field:
        medians = map(statistics.median, zip(*(repeat[name] for repeat in repeats), strict=True))
        print(f"| {name} | {' | '.join(f'{us:,.{2 if us < 10 else 1 if us < 100 else 0}f}' for us in medians)} |")


if __name__ == "__main__":
    main()
