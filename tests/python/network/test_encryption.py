"""What an encrypted group shows to the network, and what becomes of a changed byte."""

import os
import signal
import sys

import numpy as np
import pytest
from support import eventually, metric, raises, status

from crossdock import AbortedError

KINDS = ["small call", "large call", "awaited value", "kept value", "snapshot"]


def payload(kind):
    return np.frombuffer(f"secret {kind};".encode() * (8 if "small" in kind else 30_000), "u1")


def exchange(comm, kind):
    x = payload(kind)
    if "call" in kind:
        np.testing.assert_array_equal(comm.all_to_all(np.tile(x, 2))[0], np.tile(x, 2))
    elif kind == "snapshot":
        comm.keep(1, {"x": x})
        np.testing.assert_array_equal(comm.restore([1 - comm.rank])[1][1 - comm.rank]["x"], x)
    elif comm.rank == 0:
        eventually(lambda: any(call["op"] == "recv" for call in status()["ranks"][1]["calls"]))
        comm.send(x, 1, "k")
    else:
        np.testing.assert_array_equal(comm.recv(0, "k"), x)


def leave_with_the_agent(group):
    group.run(lambda comm: comm.send(payload("kept value"), 1, "kept"), [0])
    group.run(lambda: eventually(lambda: metric("rendezvous_pending", state="values")), [0])
    os.kill(group.pids[0], signal.SIGSTOP)


@pytest.mark.parametrize("encryption", ["None", "Required"])
def test_a_capture_shows_the_payload_only_without_encryption(network, fresh, encryption):
    with network.capture() as seen:
        group = fresh(2, encryption=encryption)
        group.run(lambda comm: [exchange(comm, kind) for kind in KINDS if kind != "kept value"])
        leave_with_the_agent(group)
        assert group.run(lambda comm: comm.recv(0, "kept").tobytes(), [1]) == [payload("kept value").tobytes()]
        os.kill(group.pids[0], signal.SIGCONT)
    assert len(seen) > 2_000_000
    assert [kind for kind in KINDS if f"secret {kind};".encode() in seen] == (KINDS if encryption == "None" else [])
    text = group.run(lambda: status(text=True), [0])[0]
    assert ("\nencrypted: TLS 1.3 across networks; RDMA is not used" in text) == (encryption == "Required")


@pytest.mark.parametrize("kind", ["large call", "kept value", "snapshot"])
def test_a_changed_byte_ends_the_call_and_names_the_link(network, fresh, kind):
    group = fresh(2, flags=["--encrypt"])
    # One rank's snapshot may end the epoch before the other has begun, when `init` would wait for the next.
    group.run(lambda comm: setattr(sys, "comm", comm) or comm.barrier())
    words = "link from rank 0 to rank 1 carried bytes that were changed", "node node-0; rank 1: pod pod-1, node node-1"
    if kind == "kept value":
        leave_with_the_agent(group)
        network.damage("sport", 0)
        group.run(lambda comm: raises(AbortedError, lambda: comm.recv(0, "kept"), *words, ranks=[0, 1]), [1])
        os.kill(group.pids[0], signal.SIGCONT)
    else:
        network.damage("dport", 1)
        call = lambda comm: (exchange(comm, kind), eventually(comm.barrier))
        group.run(lambda: raises(AbortedError, lambda: call(sys.comm), *words, ranks=[0, 1]))
    network.run("nft flush ruleset")
    group.run(lambda comm: exchange(comm.rejoin(60), "large call"))
