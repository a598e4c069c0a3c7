"""Times Crossdock and its peers in one run, interleaved, on the same splits, with every result checked.

Each suite's tables go to the output and into docs/performance.md, whose plot is drawn again. With --only, --sizes,
--splits, --touch or --ranks nothing is written.
"""

import argparse
import dataclasses
import os
import re
import shutil
import sys
import time
from pathlib import Path

import document
import plot
from cases import cases
from contenders import Field, output
from suites import GPU, MANY_CORES, SUITES, TWO_CORES, Race


def gpu_name() -> str:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    return output(*query).strip() if shutil.which(query[0]) else ""


def pick_suites(names: list[str]) -> list[str]:
    cores = len(os.sched_getaffinity(0))
    lacks = dict.fromkeys(MANY_CORES, "it needs 8 cores" * (cores < 8))
    lacks |= dict.fromkeys(GPU, "" if gpu_name() else "it needs a GPU")
    for name in names or SUITES:
        if name not in SUITES:
            sys.exit(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
        if lacks.get(name):
            if names:
                sys.exit(f"{name} cannot run here: {lacks[name]}")
            print(f"{name} is skipped: {lacks[name]}", file=sys.stderr)
    return [name for name in names or SUITES if not lacks.get(name)]


def caption(name: str, repeats: int) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"
    turns = f"the median of {repeats} turns" if repeats > 1 else "one turn"
    return f"`cargo xtask bench {name}` on {machine}{f' and one {gpu_name()}' if name in GPU else ''}; {turns}."


def sizes(text: str) -> str:
    if not re.fullmatch(r"([1-9]\d*([KMG]i)?,)+", text + ",") or any(not 8 <= c.bytes <= 2**32 for c in cases(text)):
        raise argparse.ArgumentTypeError("give sizes from 8 to 4Gi, such as 256,4Ki,1Mi")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default, all that can run here")
    parser.add_argument("--crossdock", default="crossdock", help="the command to measure")
    parser.add_argument("--document", type=Path, default=Path("docs/performance.md"))
    parser.add_argument("--seconds", type=float, default=0.1, help="the least for each cell and turn")
    parser.add_argument("--repeats", type=positive, default=5, help="the turns that each contender gets")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="rows whose name has one of these")
    parser.add_argument("--ranks", type=positive)
    parser.add_argument("--sizes", type=sizes)
    parser.add_argument("--splits", choices=["equal", "uneven", "skewed"])
    parser.add_argument("--touch", action="store_true", help="as for crossdock bench")
    args = parser.parse_args()

    own_cases = args.sizes or args.splits or args.touch
    publishes = not (own_cases or args.only or args.ranks)
    if publishes and not args.document.is_file():
        sys.exit(f"{args.document} does not exist; name it with --document")
    cores = sorted(os.sched_getaffinity(0))
    for name in pick_suites(args.suites):
        suite, started = SUITES[name], time.monotonic()
        if isinstance(suite, Race):
            tables = [cases(args.sizes or "4Ki,1Mi,16Mi", args.splits or "equal", args.touch)]
            suite = dataclasses.replace(
                suite, ranks=args.ranks or suite.ranks, tables=tables if own_cases else suite.tables
            )
        os.sched_setaffinity(0, cores[:2] if name in TWO_CORES else cores)
        text = suite.run(Field(args.crossdock, "shm", 2, args.seconds), args.repeats, args.only or [""])
        text = f"{caption(name, args.repeats)}\n\n{text}"
        print(text, end="\n\n", flush=True)
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
        if publishes:
            document.write(args.document, name, text)
    if publishes:
        plot.draw(args.document)


if __name__ == "__main__":
    main()
