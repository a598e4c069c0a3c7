"""Looks at processes. In the driver's own PID namespace, every one is its descendant."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class Connection(NamedTuple):
    port: int
    # Zero for a listener.
    peer_port: int


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid()]


def read(pid: int, name: str) -> str:
    """Empty if the process has gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def field(pid: int, name: str) -> str:
    """The first word of a line of its status."""
    return next(iter(read(pid, "status").partition(f"\n{name}:")[2].split()), "")


def descriptors(pid: int) -> list[str]:
    targets = []
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                targets.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return targets


def connections(*owners: int) -> list[Connection]:
    held = {target for pid in owners for target in descriptors(pid)}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [Connection(int(row[1][-4:], 16), int(row[2][-4:], 16)) for row in rows if f"socket:[{row[9]}]" in held]
