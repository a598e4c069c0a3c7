"""Starts real groups with `crossdock run`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle

from support import nccl

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parents[1]


def command(*arguments):
    return [os.environ.get("CROSSDOCK_BIN") or shutil.which("crossdock"), *map(str, arguments)]


def keep_pods_apart(folder, monkeypatch):
    """In the groups that start from now on, each pod is a node of its own."""
    apart = folder / "crossdock"
    apart.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/benches/compare/apart.py" "$@"\n')
    apart.chmod(0o755)
    monkeypatch.setenv("CROSSDOCK_BIN", str(apart))


def manifest(directory, size, **spec):
    path = Path(directory, "group.json")
    group = {"apiVersion": "crossdock.dev/v1alpha1", "kind": "CommunicatorGroup", "metadata": {"name": "test"}}
    path.write_text(json.dumps({**group, "spec": {"groupKey": 7, "size": size, **spec}}))
    return path


def crossdock_run(*flags, script=None, env=None, timeout=120):
    program = ["--", sys.executable, "-c", script] if script else []
    return subprocess.run(
        command("run", *flags, *program),
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
    )


class Group:
    """Ranks that stay up and run the functions they are sent. One that takes an argument gets `init()`."""

    def __init__(self, size, *, flags=(), env=None, wrapper=(), **spec):
        if spec.get("transport") == nccl.PEER_TO_PEER:
            wrapper, spec["transport"] = [*nccl.wrapper(nccl.PEER_TO_PEER), *wrapper], "Nccl"
        self.size = size
        self.broken = False
        self.links, self.pids = {}, {}
        self.directory = Path(tempfile.mkdtemp())
        self.listener = socket.create_server(str(self.directory / "test.sock"), family=socket.AF_UNIX)
        self.listener.settimeout(120)
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        worker = [*wrapper, sys.executable, "-P", TESTS / "support/worker.py", self.listener.getsockname()]
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                command(
                    "run", "-f", manifest(self.directory, size, **{"timeout": "60s", **spec}), *flags, "--", *worker
                ),
                env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        for _ in range(size + spec.get("spares", 0) * spec.get("ranksPerPod", 1)):
            self.accept()

    def accept(self):
        """Waits for a rank's process, such as a restarted one."""
        connection = self.listener.accept()[0]
        connection.setblocking(True)
        link = Connection(connection.detach())
        rank, pid = link.recv()
        self.links[rank], self.pids[rank] = link, pid

    @property
    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def start(self, function, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            self.links[rank].send_bytes(cloudpickle.dumps(function))

    def results(self, ranks=None):
        was_broken, self.broken = self.broken, True
        awaited = {self.links[rank]: rank for rank in (range(self.size) if ranks is None else ranks)}
        results = dict.fromkeys(awaited.values())
        # In any order, since the others may wait for ever for one that has failed.
        while awaited:
            ready = wait(awaited, 240)
            assert ready, f"ranks {list(awaited.values())} hang\n{self.log}"
            rank = awaited.pop(ready[0])
            try:
                succeeded, result = self.links[rank].recv()
            except EOFError:
                succeeded, result = False, "it died"
            assert succeeded, f"rank {rank}: {result}\n{self.log[-4000:]}"
            results[rank] = result
        self.broken = was_broken
        return list(results.values())

    def run(self, function, ranks=None):
        self.start(function, ranks)
        return self.results(ranks)

    def socket_of(self, rank):
        return self.run(lambda: os.environ["CROSSDOCK_SOCKET"], [rank])[0]

    def metrics_url(self, rank):
        return self.run(lambda: os.environ["CROSSDOCK_METRICS_URL"], [rank])[0]

    def agent_pid(self, pod):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        name = f"--pod-name=pod-{pod}\0".encode()
        return next(int(pid) for pid in children if name in Path(f"/proc/{pid}/cmdline").read_bytes())

    def close(self):
        self.process.terminate()
        for link in self.links.values():
            link.close()
        self.process.wait(60)
        self.listener.close()
        shutil.rmtree(self.directory)
