"""A client generated from proto/ alone, as one rank among library ranks."""

import os
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from support import ROOT, raises

import crossdock

CLIENT = Path(__file__).with_name("support") / "grpc_rank.py"


def test_a_generated_client_is_a_rank_like_any_other(fresh, tmp_path):
    protos = sorted((ROOT / "proto").rglob("*.proto"))
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I", ROOT / "proto", *outputs, *protos], check=True)
    # The generated package is also named crossdock, and stands in for the library in that process.
    (tmp_path / "crossdock/__init__.py").touch()
    group = fresh(3)

    def library_rank(comm):
        out, received = comm.all_to_all(np.full((3, 700_000), comm.rank, "i4"))
        assert received == [1, 3 * comm.rank // 2, 1] and out[:, -1].tolist() == [0, *[1] * received[1], 2]
        for cause in ("float32", "not the 24 bytes"):
            raises(crossdock.MismatchError, lambda: comm.all_to_all(np.zeros(6, "i4")), cause, ranks=[1])
        if comm.rank == 0:
            comm.send(comm.recv(1, "ping", step=-2) + 1, 1, "pong")
            comm.send(comm.recv(1, "nothing"), 1, "pong")
        comm.barrier()

    group.start(library_rank, [0, 2])
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    socket = group.socket_of(1)
    client = subprocess.run([sys.executable, "-P", CLIENT, socket], env=environment, capture_output=True, text=True)
    assert client.returncode == 0, client.stderr
    group.results([0, 2])
    assert group.run(lambda comm: raises(crossdock.PeerLostError, comm.barrier, "left").ranks, [0]) == [[1]]


def test_health_reflection_and_oversized_messages(shared):
    socket = shared(1).run(lambda: os.environ["CROSSDOCK_SOCKET"])[0]
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == b"\x08\x01"
        for version in ("v1", "v1alpha"):
            reflect = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
            assert b"crossdock.v1.Agent" in next(reflect(iter([b"\x3a\x00"]), timeout=30))
        with pytest.raises(grpc.RpcError, match="too large"):
            channel.unary_unary("/crossdock.v1.Agent/Barrier")(bytes(5 << 20), timeout=30)
        assert channel.unary_unary("/crossdock.v1.Agent/Status")(b"", timeout=30)
