"""Measures the operator on the test cluster: python tests/cluster/bench_operator.py [--groups N] [--rounds N]

It prints figures beside their targets, and passes or fails nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from kubectl import KUBECONFIG, Namespace, cluster, install, leader, operator_metrics, system, until
from manifests import APART, IDLE, RUN, group, pod, pod_spec

READY = 'crossdock_operator_groups{phase="Ready"}'
RANK = [*RUN, "--", "crossdock", "bench", "--sizes", "4Ki", "--seconds", "2"]


def time_to_ready(ns: Namespace, name: str, key: int) -> float:
    """From just before the last rank's process starts until a watch shows Ready. The nodes share our clock."""
    pods = [pod(f"{name}-{i}", pod_spec([RANK, IDLE][i], affinity=APART), i, group=name) for i in range(2)]
    ns.apply(group(name, groupKey=key), *pods)
    ns.reaches(name, readyRanks=1)
    ns("wait", "--for=condition=Ready", f"pod/{name}-1")
    phases = ["kubectl", "-n", ns.name, "get", "cg", name, "--watch", "-o", 'jsonpath={.status.phase}{"\\n"}']
    last = [
        "kubectl",
        "-n",
        ns.name,
        "exec",
        f"{name}-1",
        "-c",
        "main",
        "--",
        "sh",
        "-c",
        'date +%s.%N; exec "$@"',
        "sh",
    ]
    with subprocess.Popen(phases, stdout=subprocess.PIPE, text=True) as watch:
        assert watch.stdout
        watch.stdout.readline()
        with subprocess.Popen([*last, *RANK], stdout=subprocess.PIPE, text=True) as rank:
            seen = next(time.time() for phase in watch.stdout if phase.strip() == "Ready")
            watch.terminate()
            started = float(rank.communicate()[0].split()[0])
    ns("delete", "cg,pods", "--all")
    return seen - started


def peak_mib() -> float:
    status = system("exec", until("a leader", leader), "--", "cat", "/proc/1/status")
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def fleet(ns: Namespace, count: int) -> None:
    """Real groups, Jobs and pods. Two nodes cannot run so many, so the pods are gated and their agents simulated."""
    pods = pod_spec(IDLE, schedulingGates=[{"name": "crossdock.dev/benchmark"}])
    groups = [group(f"g{i}", pods, groupKey=i + 1, size=16, ranksPerPod=8, heartbeatTimeout="2m") for i in range(count)]
    ns("create", "-f", "-", text=json.dumps({"apiVersion": "v1", "kind": "List", "items": groups}))
    until("the pods", lambda: ns("get", "pods", "--no-headers").count("\n") == 2 * count, seconds=900)
    print(f"{count} groups with {2 * count} pods, no agent: peak {peak_mib():.0f} MiB", flush=True)

    script = Path(__file__).with_name("simulated_agents.py")
    inside = Path(os.environ["KUBECONFIG"]).with_name("bin") / "inside"
    with subprocess.Popen([inside, sys.executable, script, ns.name]) as agents:
        try:
            until("the groups to form", lambda: operator_metrics()[READY] == count, seconds=900)
            time.sleep(35)
            before = operator_metrics()["crossdock_operator_reconciles_total"]
            time.sleep(30)
            after = operator_metrics()
            print(f"{after[READY]:.0f} groups Ready, {2 * count} agents: peak {peak_mib():.0f} MiB (target: under 200)")
            print(f"reconciles in 30 idle seconds: {after['crossdock_operator_reconciles_total'] - before:.0f}")
        finally:
            agents.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1000, help="groups for the memory figure; 0 skips it")
    parser.add_argument("--rounds", type=int, default=10, help="formations for the time to Ready; 0 skips it")
    args = parser.parse_args()
    if KUBECONFIG:
        sys.exit("the benchmark needs the test cluster's clock and network; unset CROSSDOCK_KUBECONFIG")
    with cluster():
        install()
        ns = Namespace("crossdock-benchmark").ensure()
        try:
            if times := [time_to_ready(ns, f"round{i}", i + 1) for i in range(args.rounds)]:
                median, worst = statistics.median(times) * 1000, max(times) * 1000
                print(
                    f"last rank to Ready: median {median:.0f} ms, worst {worst:.0f} ms (target: under 1000)", flush=True
                )
            if args.groups:
                fleet(ns, args.groups)
        finally:
            ns.remove()


if __name__ == "__main__":
    main()
