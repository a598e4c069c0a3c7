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


def cells(printed):
    return [line.split(" | ")[1:] for line in printed.splitlines() if line.startswith(("| Cross", "| Gloo"))]


@pytest.mark.parametrize(
    ("suites", "ranks", "rows"), [("messages collectives async", 2, 32), ("links pods rejoin close", 4, 13)]
)
def test_the_other_suites_pass_their_own_checks_and_fill_every_cell(suites, ranks, rows):
    result = compare(*suites.split(), "--ranks", str(ranks), "--sizes", "4Ki", "--only", "Crossdock", "Gloo")
    assert result.returncode == 0, result.stderr
    assert len(cells(result.stdout)) == rows and all(cell.strip(" |") for row in cells(result.stdout) for cell in row)


def test_a_ratio_is_marked_only_where_this_tree_is_worse_than_the_release(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches/compare")
    import figures

    def row(*values):
        return {figures.Cell((0, ""), "Crossdock", str(column)): value for column, value in enumerate(values)}

    ours = figures.combine([row(1.0, 2.2, 0, 5.0), row(9.0, 2.2, 3, 5.0), row(2.08, 2.2, 0, 5.0)])
    assert cells(figures.beside(ours, row(2.0, 2.0, 0))) == [
        ["2.08 / 2.00 = 1.04", "**2.20 / 2.00 = 1.10**", "**3 / 0** |"]
    ]


def test_printed_tables_can_be_pasted_into_the_document(tmp_path):
    document, printed = tmp_path / "performance.md", tmp_path / "printed"
    shutil.copy(ROOT / "docs/performance.md", document)
    printed.write_text(compare("close", "--ranks", "2").stdout)
    result = compare("--paste", printed, "--document", document)
    assert result.returncode == 0, result.stderr
    assert cells(printed.read_text()) and printed.read_text().strip() in document.read_text()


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


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["shm-3"], "no suite"), (["--sizes", "4KB"], "give sizes"), (["--release", "no.whl"], "not a file")],
)
def test_bad_arguments_are_named(arguments, words):
    result = compare(*arguments)
    assert result.returncode != 0 and words in result.stderr and "Traceback" not in result.stderr
