"""`crossdock run` passes each signal to its ranks once, and leaves nothing behind."""

import contextlib
import fcntl
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import termios
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH

import pytest
from support import command, eventually
from support.procfs import state

PASSED_ON = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2]
ENTRIES = {"binary": command(), "wheel": [sys.executable, "-P", "-m", "crossdock"]}
WRAPPER = ["sh", "-c", '"$@"; echo the wrapper went on', "sh"]

# Notes each signal that it does not ignore, and obeys the files that the test makes.
RANK = """if True:
    import os, signal, sys
    rank = os.environ["RANK"]
    def note(what):
        with open(f"notes-{rank}", "a") as notes:
            notes.write(f"{what}\\n")
    names = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH"]
    heard = [signal.Signals[name] for name in names if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN]
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    note(os.getpid())
    while not os.path.lexists(f"exit-{rank}"):
        if info := signal.sigtimedwait(heard, 0.01):
            # After a stop, Python can return a result that holds no signal.
            if info.si_signo in heard:
                note(signal.Signals(info.si_signo).name)
        if os.path.exists(f"talk-{rank}"):
            os.remove(f"talk-{rank}")
            print(f"rank {rank} read <{sys.stdin.readline().strip()}>", flush=True)
    note("saved")
    sys.exit(int(os.readlink(f"exit-{rank}").removeprefix("code-")))
"""


class Job:
    """One launcher, whose processes are known by the TMPDIR that they inherit."""

    def __init__(self, directory):
        self.directory, self.sockets = directory, directory / "t"
        self.process = self.terminal = None
        self.screen = b""
        self.sockets.mkdir()

    def start(self, words, *, ignored=(), env=None, terminal=False, stdin=subprocess.DEVNULL):
        def prepare():
            for number in [*PASSED_ON, SIGTSTP]:
                signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
            if terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        if terminal:
            self.terminal, stdin = os.openpty()
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(
                words,
                cwd=self.directory,
                env={**os.environ, "TMPDIR": str(self.sockets), **(env or {})},
                stdin=stdin,
                stdout=stdin if terminal else log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=prepare,
            )
        if terminal:
            os.close(stdin)

    def run(self, *flags, entry="binary", wrapper=(), **options):
        self.start(run_words(*flags, entry=entry, wrapper=wrapper), **options)
        self.await_ranks()

    def run_in_shell(self, entry="binary"):
        self.start(["bash", "--norc", "--noediting", "-i"], terminal=True, env={"HISTFILE": ""})
        (self.directory / "job").write_text("exec " + shlex.join(run_words(entry=entry)))
        self.type("stty tostop; sh job\n")
        self.await_ranks()

    def await_ranks(self):
        self.pids = [int(eventually(lambda rank=rank: self.notes(rank))[0]) for rank in range(2)]

    def notes(self, rank):
        path = self.directory / f"notes-{rank}"
        return path.read_text().split() if path.exists() else []

    def heard(self, *numbers):
        """Waits until each rank has had as many signals, and checks that they are these."""
        eventually(lambda: all(len(self.notes(rank)) > len(numbers) for rank in range(2)))
        assert [self.notes(rank)[1:] for rank in range(2)] == [[number.name for number in numbers]] * 2

    def release(self, rank, code=0):
        (self.directory / f"exit-{rank}").symlink_to(f"code-{code}")

    def finish(self, *numbers):
        """Lets the ranks save, and checks that they had only these signals."""
        self.heard(*numbers)
        self.release(0)
        self.release(1)
        self.nothing_is_left()
        assert [self.notes(rank)[1:] for rank in range(2)] == [[*(number.name for number in numbers), "saved"]] * 2

    def processes(self):
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"TMPDIR={self.sockets}\0".encode() in (path / "environ").read_bytes():
                    found[int(path.name)] = (path / "cmdline").read_bytes()
        return found

    def agents(self):
        return [pid for pid, words in self.processes().items() if b"--supervised" in words]

    def nothing_is_left(self):
        eventually(lambda: all(words.startswith(b"bash\0") for words in self.processes().values()))
        eventually(lambda: not list(self.sockets.iterdir()))

    def type(self, text):
        os.write(self.terminal, text.encode())

    def shows(self, text):
        while text.encode() not in self.screen:
            assert select.select([self.terminal], [], [], 60)[0], self.screen
            self.screen += os.read(self.terminal, 4096)

    def hang_up(self):
        os.close(self.terminal)
        self.terminal = None

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, SIGKILL)
        if self.process:
            self.process.wait(60)
        if self.terminal:
            self.hang_up()


def run_words(*flags, entry="binary", wrapper=()):
    return [*ENTRIES[entry], "run", "-n", "2", *flags, "--", *wrapper, sys.executable, "-S", "-c", RANK]


@pytest.fixture
def jobs(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        # A short name, since sockets go elsewhere if TMPDIR is long.
        yield lambda: stack.enter_context(contextlib.closing(Job(tmp_path_factory.mktemp("j"))))


@pytest.fixture
def job(jobs):
    return jobs()


@pytest.mark.parametrize("number", PASSED_ON, ids=lambda number: number.name)
@pytest.mark.parametrize(("entry", "send"), [("binary", os.kill), ("binary", os.killpg), ("wheel", os.killpg)])
def test_each_rank_gets_a_signal_once(job, number, entry, send):
    job.run(entry=entry)
    send(job.process.pid, number)
    job.finish(number)
    assert job.process.wait(60) == (0 if number in (SIGUSR1, SIGUSR2) else 128 + number)


def test_only_ctrl_c_puts_a_deadline_on_a_checkpoint(jobs):
    """These share one test, since it takes the launcher's 10 s to show that they do not apply."""
    plain, wrapped, warned, failed_before, interrupted = (jobs() for _ in range(5))
    plain.run("--max-restarts=5")
    plain.process.send_signal(SIGTERM)
    plain.heard(SIGTERM)
    plain.release(0, code=1)
    for job, number in [(wrapped, SIGTERM), (warned, SIGUSR1)]:
        job.run("--max-restarts=5", wrapper=WRAPPER)
        job.process.send_signal(number)
    failed_before.run()
    failed_before.release(0, code=3)
    eventually(lambda: "rank 0 failed" in (failed_before.directory / "log").read_text())
    failed_before.process.send_signal(SIGTERM)

    interrupted.run()
    interrupted.process.send_signal(SIGINT)
    assert interrupted.process.wait(60) == 130
    interrupted.heard(SIGINT, SIGTERM)

    assert plain.notes(0)[1:] == ["SIGTERM", "saved"]
    for job in (plain, failed_before):
        job.release(1)
        job.nothing_is_left()
        assert job.notes(1)[1:] == ["SIGTERM", "saved"]
    wrapped.finish(SIGTERM)
    warned.finish(SIGUSR1)
    assert [job.process.wait(60) for job in (plain, wrapped, warned, failed_before)] == [143, 143, 0, 3]


@pytest.mark.parametrize("wrapper", [[], WRAPPER], ids=["bare", "wrapped"])
def test_a_job_that_goes_on_after_a_warning_still_restarts_a_rank(job, wrapper):
    job.run("--max-restarts=1", wrapper=wrapper)
    for count in (1, 2):
        job.process.send_signal(SIGUSR1)
        job.heard(*[SIGUSR1] * count)
    os.kill(job.pids[0], SIGKILL)
    eventually(lambda: job.notes(0)[-1].isdigit())


def test_a_rank_may_begin_a_session_of_its_own(job):
    job.run(wrapper=["setsid"])
    job.process.send_signal(SIGUSR1)
    job.heard(SIGUSR1)
    job.release(0, code=3)
    job.release(1)
    assert job.process.wait(60) == 3


def test_sigterm_reaches_a_program_in_another_process_group(job):
    job.run(
        wrapper=[*WRAPPER, sys.executable, "-c", "import os, sys; os.setpgrp(); os.execv(sys.argv[1], sys.argv[1:])"]
    )
    job.process.send_signal(SIGTERM)
    job.finish(SIGTERM)


def test_a_stopped_rank_is_woken_to_hear_sigterm(job):
    job.run()
    os.kill(job.pids[0], SIGSTOP)
    eventually(lambda: state(job.pids[0]) == "T")
    job.process.send_signal(SIGTERM)
    job.finish(SIGTERM)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigkill_takes_along_what_runs_under_a_wrapper(job, send):
    job.run(wrapper=WRAPPER)
    send(job.process.pid, SIGKILL)
    job.nothing_is_left()


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_signal_that_is_ignored_at_the_start_stays_ignored(job, entry):
    """As under nohup. A script's background job has SIGINT ignored too, and must still end on that."""
    job.run(entry=entry, ignored=[SIGHUP, SIGINT, SIGQUIT])
    agents = job.agents()
    for pid in [job.process.pid, *job.pids]:
        for number in (SIGHUP, SIGQUIT):
            os.kill(pid, number)
    for pid in agents:
        os.kill(pid, SIGHUP)
    job.process.send_signal(SIGUSR1)
    job.heard(SIGUSR1)
    assert job.agents() == agents and len(agents) == 2
    job.process.send_signal(SIGINT)
    job.finish(SIGUSR1, SIGINT)
    assert job.process.wait(60) == 130


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_terminals_keys_reach_the_ranks_and_rank_0_reads_it(job, entry):
    job.run_in_shell(entry)
    job.type("\x1a")
    job.shows("Stopped")
    eventually(lambda: [state(pid) for pid in job.pids] == ["T", "T"])
    job.type("fg\n")
    eventually(lambda: "T" not in [state(pid) for pid in job.pids])
    for rank in range(2):
        (job.directory / f"talk-{rank}").touch()
    job.type("hello\n")
    job.shows("rank 0 read <hello>")
    job.shows("rank 1 read <>")
    termios.tcsetwinsize(job.terminal, (30, 100))
    job.heard(SIGWINCH)
    job.type("\x1c")
    job.heard(SIGWINCH, SIGQUIT)
    job.type("\x03")
    job.heard(SIGWINCH, SIGQUIT, SIGINT)
    job.type("\x03")
    job.nothing_is_left()


def test_ctrl_z_does_not_freeze_a_job_that_no_shell_could_continue(job):
    job.run(terminal=True)
    job.type("\x1a")
    job.shows("^Z")
    job.type("\x03")
    job.finish(SIGINT)


@pytest.mark.parametrize("shell", [True, False])
def test_a_hang_up_reaches_the_ranks_once(job, shell):
    job.run_in_shell() if shell else job.run(terminal=True)
    job.hang_up()
    if shell:
        job.process.wait(60)
    job.finish(SIGHUP)


def test_a_sigterm_that_is_sent_twice_over_arrives_once(job):
    """`timeout` signals its child, and then its own process group."""
    job.run()
    job.process.send_signal(SIGTERM)
    job.heard(SIGTERM)
    os.killpg(job.process.pid, SIGTERM)
    job.process.send_signal(SIGWINCH)
    job.finish(SIGTERM, SIGWINCH)


def test_ctrl_c_ends_the_wait_for_an_agent_to_start(job):
    # The wheel's agents are Python processes, so they can be held before they are ready.
    hold = "import os, signal, sys\nif 'agent' in sys.orig_argv: open('held', 'w'); signal.pause()"
    (job.directory / "sitecustomize.py").write_text(hold)
    path = os.pathsep.join(filter(None, [str(job.directory), os.environ.get("PYTHONPATH")]))
    job.start(run_words(entry="wheel"), env={"PYTHONPATH": path})
    eventually((job.directory / "held").exists)
    job.process.send_signal(SIGINT)
    assert job.process.wait(60) == 130 and not job.notes(0)
    job.nothing_is_left()


@pytest.fixture(params=["child", "pid 1"])
def init(request):
    """What goes before the command. PID 1 gets only the signals that it has a handler for."""
    if request.param == "child":
        return []
    words = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("PID namespaces are not allowed here")
    return words


def signal_launcher(job, number):
    [pid] = [pid for pid, words in job.processes().items() if not words.startswith(b"unshare\0")]
    os.kill(pid, number)


@pytest.mark.parametrize(("entry", "number"), [("binary", SIGINT), ("binary", SIGTERM), ("wheel", SIGINT)])
def test_a_signal_ends_the_wait_for_a_pods_coordinator(job, jobs, init, entry, number):
    agent = jobs()
    path, token = agent.sockets / "agent.sock", agent.directory / "token"
    token.write_text("token")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = [f"--coordinator=http://127.0.0.1:{silent.getsockname()[1]}", "--peer-port=0", "--metrics-port=0"]
        agent.start(command("agent", "--socket", path, "--token-file", token, *flags))
        eventually(lambda: len(list(agent.sockets.glob("agent.sock*"))) == 2)
        job.start([*init, *run_words(entry=entry)], env={"CROSSDOCK_SOCKET": str(path)})
        # The listener's name is also on each connection that it has accepted.
        eventually(lambda: Path("/proc/net/unix").read_text().count(str(path)) > 2)
        signal_launcher(job, number)
        assert job.process.wait(60) == 128 + number


def test_ctrl_c_ends_the_wait_for_a_manifest(job, init):
    os.mkfifo(job.directory / "pipe")
    job.start([*init, *command("run", "-f", "pipe")])
    with (job.directory / "pipe").open("w"):
        signal_launcher(job, SIGINT)
        assert job.process.wait(60) == 130
