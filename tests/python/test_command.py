"""The `crossdock` command, and the examples that it runs."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, command, crossdock_run, eventually, manifest, metric
from support.procfs import listeners, state


def is_running(pid):
    try:
        return state(pid) != "Z"
    except OSError:
        return False


def test_the_readme_example_reports_ranks_subgroups_and_transports():
    result = crossdock_run("-f", ROOT / "examples/experts.yaml")
    assert result.returncode == 0 and result.stderr == ""
    assert all(words in result.stdout for words in ("Group 104: 4 ranks", "Subgroup [2, 0]", "Subgroup [1, 3]", "shm"))


@pytest.mark.parametrize(("transport", "buffers"), [("shm", "plain"), ("tcp", "pool")])
def test_bench_reports_the_slowest_rank(transport, buffers):
    bench = command("bench", "--sizes", "4Ki,1Mi", "--buffers", buffers, "--seconds", 0, "--json")
    results = json.loads(crossdock_run("-n", 3, "--transport", transport, "--", *bench).stdout)["results"]
    assert [result["bytes"] for result in results] == [4096, 2**20]
    for result in results:
        assert result["p99_us"] >= result["median_us"] == max(rank["median_us"] for rank in result["ranks"]) > 0
        assert sum(rank["received_bytes"] for rank in result["ranks"]) == 3 * result["bytes"]
        assert all(rank["transports"] == ["self", transport] for rank in result["ranks"])


def test_each_rank_gets_its_environment_and_each_pod_its_port(fresh):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        # Below the range from which the kernel picks, so that the next port is free too.
        port = 10_000 + probe.getsockname()[1] % 20_000
    group = fresh(4, flags=["--ranks-per-pod", 2, "--metrics-port", port])
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CROSSDOCK_SOCKET"]
    ranks, local, sizes, hosts, ports, sockets = zip(
        *group.run(lambda comm: [os.environ[n] for n in names]), strict=True
    )
    assert (ranks, local, set(sizes), set(hosts)) == (tuple("0123"), tuple("0101"), {"4"}, {"127.0.0.1"})
    assert len(set(ports)) == 1 and sockets[0] == sockets[1] != sockets[2] == sockets[3]
    assert metric("epoch", f"http://127.0.0.1:{port + 1}/metrics", group="test", rank=3) == 1

    addresses = [listener.address for listener in listeners(group.process.pid, group.agent_pid(0))]
    assert addresses == ["0100007F"] * 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "-f FILE or -n N"),
        (["-n", 0], "1..=4096"),
        (["-n", 3, "--ranks-per-pod", 2], "does not divide"),
        (["-f", "/nonexistent.yaml"], "nonexistent.yaml"),
        (["-n", 2, "--metrics-port", 65535], "no room"),
        (["-n", 2, "--", "/nonexistent"], "cannot start"),
        (["-n", 1, "--", *command("bench", "--sizes", "4 apples")], "not a size"),
    ],
)
def test_bad_flags_name_their_cause(flags, cause, tmp_path):
    result = crossdock_run(*flags, env={"TMPDIR": str(tmp_path)})
    assert result.returncode != 0 and cause in result.stderr and not list(tmp_path.iterdir())


def test_validate_and_run_name_a_manifests_fault_alike(tmp_path):
    good = subprocess.run(command("validate", ROOT / "examples/experts.yaml"), capture_output=True, text=True)
    assert good.returncode == 0 and "104" in good.stdout
    for verb in (["validate"], ["run", "-f"]):
        bad = subprocess.run(command(*verb, manifest(tmp_path, 2, timout="1s")), capture_output=True, text=True)
        assert bad.returncode != 0 and "timout" in bad.stderr and "timeout" in bad.stderr


def test_a_failed_rank_ends_the_run_and_nothing_is_left(tmp_path):
    script = """if True:
        import os, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stray = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        os.write(1, f"{os.getpid()} {stray.pid} ".encode())
        if os.environ["RANK"] == "1":
            sys.exit(3)
        time.sleep(1)
        print("a report", file=sys.stderr, flush=True)
        time.sleep(1000)
    """
    result = crossdock_run("-n", 2, script=script, env={"TMPDIR": str(tmp_path)})
    assert result.returncode == 3 and "rank 1 failed" in result.stderr and "a report" in result.stderr
    assert [is_running(pid) for pid in result.stdout.split()] == [False] * 4 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_ending_run_itself_leaves_nothing(fresh, how):
    group = fresh(2)
    directory = Path(group.run(lambda comm: os.environ["CROSSDOCK_SOCKET"])[0]).parent
    pids = [*group.pids.values(), group.agent_pid(0), group.agent_pid(1)]
    assert directory.exists()
    group.process.send_signal(how)
    eventually(lambda: not any(map(is_running, pids)) and not directory.exists())


def test_in_a_pod_it_starts_only_that_pods_ranks():
    script = "import crossdock, os; c = crossdock.init(); c.barrier(); os.write(1, b'%d' % c.rank)"
    # The first process of each pod stands in for its container.
    shell = ["sh", "-c", '[ "$LOCAL_RANK" != 0 ] || exec "$@"', "sh"]
    result = crossdock_run(
        "-n", 4, "--ranks-per-pod", 2, "--", *shell, *command("run", "--", sys.executable, "-c", script)
    )
    assert (result.returncode, sorted(result.stdout)) == (0, list("0123")), result.stderr


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_sample_sort_agrees_with_sort(tmp_path, ranks):
    noise = random.Random(1)
    texts = [b"", b"\n", b"b\na", b"same\n" * 1000, b"b\r\na\x00\n\n\xff\n\xc3\xa9\na\ta\na\n", b"x" * 300_000 + b"\nw"]
    texts += [
        noise.randbytes(2_000_000),
        b"".join(path.read_bytes() for path in sorted(ROOT.glob("tests/python/*.py"))),
    ]
    for text in texts:
        (tmp_path / "in").write_bytes(text)
        sort = command("run", "-n", ranks, "--", sys.executable, ROOT / "examples/sample_sort.py", tmp_path / "in")
        assert subprocess.check_output(sort) == subprocess.check_output(["sort"], input=text, env={"LC_ALL": "C"})


def test_bench_times_each_link_and_watch_names_the_rank_that_sleeps(fresh):
    bench = command("bench", "--sizes", "64Ki", "--seconds", 0, "--links", "--json")
    links = json.loads(crossdock_run("-n", 3, "--", *bench).stdout)["links"]
    assert [(link["ranks"], link["transport"]) for link in links] == [([0, 1], "shm"), ([0, 2], "shm"), ([1, 2], "shm")]

    def rank(comm):
        while True:
            time.sleep(0.2 * (comm.rank == 1))
            comm.all_to_all(np.zeros(3000))

    group = fresh(3)
    environment = {**os.environ, "CROSSDOCK_SOCKET": group.run(lambda comm: os.environ["CROSSDOCK_SOCKET"])[0]}
    group.start(rank)
    with subprocess.Popen(command("status", "--watch"), env=environment, stdout=subprocess.PIPE, text=True) as watch:
        eventually(lambda: "straggler: rank 1" in watch.stdout.readline())
        assert "to 2" in watch.stdout.readline() + watch.stdout.readline()
        watch.kill()
