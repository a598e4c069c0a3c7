"""Sorts a text file across the ranks. The output equals that of `LC_ALL=C sort`.

    crossdock run -n 4 -- python examples/sample_sort.py INPUT [OUTPUT]

Each rank reads and sorts a share of the file. The ranks agree on splitters from a sample, send each
line to the rank whose range holds it, and write their ranges in turn.
"""

import argparse
import bisect
import itertools
import os
import stat
import sys

import numpy as np

import crossdock

SAMPLES_PER_RANK = 64


def read_share(path: str, rank: int, size: int) -> list[bytes]:
    """The lines that start in this rank's share of the bytes. Of a pipe, rank 0 reads all."""
    file_status = os.stat(path)
    if not stat.S_ISREG(file_status.st_mode) or file_status.st_size == 0:
        if rank > 0:
            return []
        with open(path, "rb") as file:
            return [line.removesuffix(b"\n") for line in file]
    start, end = (file_status.st_size * share // size for share in (rank, rank + 1))
    lines = []
    with open(path, "rb") as file:
        if start > 0:
            file.seek(start - 1)
            start += len(file.readline()) - 1
        while start < end and (line := file.readline()):
            lines.append(line.removesuffix(b"\n"))
            start += len(line)
    return lines


def joined(lines: list[bytes]) -> bytes:
    return b"\n".join([*lines, b""])


def exchange(comm: crossdock.Communicator, parts: list[list[bytes]]) -> list[bytes]:
    """Sends `parts[j]` to rank j, and returns the lines received, sorted."""
    blocks = [joined(part) for part in parts]
    received, _ = comm.all_to_all(np.frombuffer(b"".join(blocks), np.uint8), [len(block) for block in blocks])
    return sorted(received.tobytes().split(b"\n")[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input")
    parser.add_argument("output", nargs="?", help="default: standard output")
    args = parser.parse_args()

    comm = crossdock.init()
    lines = sorted(read_share(args.input, comm.rank, comm.size))
    sample = exchange(comm, [lines[:: len(lines) // SAMPLES_PER_RANK + 1]] * comm.size) or [b""]
    splitters = [sample[len(sample) * rank // comm.size] for rank in range(1, comm.size)]
    cuts = [0, *(bisect.bisect(lines, splitter) for splitter in splitters), len(lines)]
    lines = exchange(comm, [lines[start:end] for start, end in itertools.pairwise(cuts)])

    for turn in range(comm.size):
        if turn == comm.rank:
            with open(args.output or os.dup(sys.stdout.fileno()), "ab" if turn else "wb") as file:
                file.write(joined(lines))
        comm.barrier()


if __name__ == "__main__":
    try:
        main()
    except (OSError, crossdock.Error) as error:
        sys.exit(f"sample_sort: {error}")
