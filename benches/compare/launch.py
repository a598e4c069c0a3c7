"""Starts the ranks of one build of Crossdock."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("CROSSDOCK_CACHE", Path.home() / ".cache/crossdock"))


def output(*command: object, stdin: str = "", **variables: str) -> str:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, env=environment, timeout=600
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))[:300]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


@functools.cache
def delay_line() -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    output("cc", "-O2", "-pthread", HERE.parent / "peers/delay_line.c", "-o", CACHE / "delay_line")
    return CACHE / "delay_line"


@dataclass(frozen=True)
class Build:
    command: Sequence[str]
    site: str = ""
    """The folder that holds its Python package, if that is not the installed one."""

    @staticmethod
    def of_wheel(wheel: Path, site: str) -> "Build":
        output(sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site, wheel)
        return Build([sys.executable, "-P", "-m", "crossdock"], site)

    def output(self, *command: object) -> str:
        # The other wheel only shadows the installed one, whose entry point must then not run.
        shadowing = {"PYTHONPATH": self.site, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        return output(*command, **(shadowing if self.site else {}))

    def has_flag(self, flag: str) -> bool:
        return flag in self.output(*self.command, "bench", "--help")


@dataclass(frozen=True)
class Field:
    """Where the contenders meet."""

    build: Build
    seconds: float
    path: str = "shm"
    ranks: int = 2
    ranks_per_node: int = 0
    """If set, each pod has this many ranks and poses as a node of its own."""
    flags: Sequence[str] = ()
    settings: Sequence[str] = ()
    """Variables for the ranks, as NAME=VALUE."""
    delay: int = 0
    """If set, each TCP packet takes this many microseconds more."""

    @property
    def network(self) -> list[object]:
        """What goes before a launcher's command."""
        return [delay_line(), self.delay] if self.delay else []

    @property
    def device(self) -> str:
        return "cuda" if self.path in ("cuda", "cuda-tcp", "nccl") else "cpu"

    def launch(self, *program: object) -> str:
        transport = {"tcp": "tcp", "cuda-tcp": "tcp", "nccl": "nccl"}.get(self.path, "auto")
        start = [*self.build.command, "run"]
        if self.ranks_per_node:
            start = [sys.executable, str(HERE / "apart.py"), "run", f"--ranks-per-pod={self.ranks_per_node}"]
        return self.build.output(
            *self.network,
            *start,
            "-n",
            self.ranks,
            "--transport",
            transport,
            *self.flags,
            "--",
            "env",
            *self.settings,
            *program,
        )

    def bench(self, sizes: Sequence[str], *flags: str) -> list[dict[str, Any]]:
        """What `crossdock bench` says of each size."""
        common = [
            *["--device=cuda"] * (self.device == "cuda"),
            "--sizes",
            ",".join(sizes),
            "--seconds",
            self.seconds * len(sizes),
            "--json",
        ]
        return json.loads(self.launch(*self.build.command, "bench", *common, *flags))["results"]

    def ask(self, program: str, jobs: Sequence[Sequence[object]]) -> list[dict[str, float]]:
        """The figures for each job, from one start of a program that uses `rank.serve`."""
        if not jobs:
            return []
        with tempfile.TemporaryDirectory() as folder:
            self.launch(sys.executable, HERE / program, self.device, self.seconds, folder, json.dumps(jobs))
            return json.loads(Path(folder, "figures").read_text())
