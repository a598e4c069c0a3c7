"""The comparison with the peers runs, and keeps its document whole. No time is judged here."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, command


def compare(*arguments):
    program = [sys.executable, ROOT / "benches/compare", "--crossdock", *command(), "--seconds", "0", "--repeats", "1"]
    return subprocess.run([*program, *arguments], capture_output=True, text=True, timeout=240)


def test_a_trial_prints_a_time_for_each_cell_and_writes_nothing(tmp_path):
    document = shutil.copy(ROOT / "docs/performance.md", tmp_path)
    flags = ["--sizes", "256,64Ki", "--splits", "skewed", "--touch", "--ranks", "3", "--document", document]
    result = compare("shm-2", *flags, "--only", "Crossdock", "Gloo")
    assert result.returncode == 0, result.stderr
    rows = [line.split("|")[2:-1] for line in result.stdout.splitlines() if line.startswith(("| Cross", "| Gloo"))]
    assert [[float(cell.replace(",", "")) > 0 for cell in row] for row in rows] == [[True, True]] * 5
    assert [path.read_text() for path in tmp_path.iterdir()] == [(ROOT / "docs/performance.md").read_text()]


def test_each_suite_replaces_only_its_own_tables(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches/compare")
    import document
    import plot
    import suites

    source = ROOT / "docs/performance.md"
    path = tmp_path / source.name
    shutil.copy(source, path)
    before = {name: document.read(path, name) for name in suites.SUITES}
    document.write(path, "tcp-2", document.table(["", "1 MiB"], [[suites.MPI, "1,200"], [suites.PLAIN, "0.50"]]))
    after = before | {"tcp-2": {suites.MPI: {"1 MiB": 1200}, suites.PLAIN: {"1 MiB": 0.5}}}
    assert {name: document.read(path, name) for name in suites.SUITES} == after
    plot.draw(path)
    assert all(title in path.with_suffix(".svg").read_text() for title in plot.PANELS.values())


@pytest.mark.parametrize(("arguments", "words"), [(["shm-3"], "no suite"), (["--sizes", "4KB"], "give sizes")])
def test_bad_arguments_are_named(arguments, words):
    result = compare(*arguments)
    assert result.returncode != 0 and words in result.stderr and "Traceback" not in result.stderr
