"""What an idle agent costs, and how soon survivors hear of a kill. It starts its own groups of four ranks."""

import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import crossdock

KILLS = 20
IDLE_SECONDS = 10


def rank() -> None:
    comm = crossdock.init()
    comm.barrier()
    os.write(1, f"{comm.rank} {os.getpid()}\n".encode())
    if sys.argv[1] == "idle":
        signal.pause()
    try:
        while True:
            comm.barrier()
    except crossdock.PeerLostError:
        os.write(1, f"{comm.rank} {time.monotonic()}\n".encode())


def start(mode: str) -> tuple[subprocess.Popen[str], int, int]:
    """A formed group, and the process ids of rank 3 and of its agent."""
    command = ["crossdock", "run", "-n", "4", "--", sys.executable, __file__, mode]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert run.stdout is not None
    pids = dict(run.stdout.readline().split() for _ in range(4))
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    agent = next(pid for pid in children if b"--pod-name=pod-3" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return run, int(pids["3"]), int(agent)


def main() -> None:
    run, _, agent = start("idle")

    def busy() -> int:
        return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{agent}/task").glob("*/schedstat"))

    before = busy()
    time.sleep(IDLE_SECONDS)
    resident = int(Path(f"/proc/{agent}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    print(f"idle agent: {resident / 2**20:.1f} MiB resident, {(busy() - before) / 1e9 / IDLE_SECONDS:.3%} of a core")
    run.terminate()
    run.wait()
    for index, victim in enumerate(("rank", "agent")):
        delays = []
        for _ in range(KILLS):
            run, *pids = start("busy")
            killed = time.monotonic()
            os.kill(pids[index], signal.SIGKILL)
            heard = dict(line.split() for line in run.communicate()[0].splitlines())
            delays.append(1e3 * (max(float(heard[survivor]) for survivor in "012") - killed))
        median, worst = statistics.median(delays), max(delays)
        print(f"killed {victim}: the last survivor raises after {median:.1f} ms, at worst {worst:.1f}")


if __name__ == "__main__":
    rank() if sys.argv[1:] else main()
