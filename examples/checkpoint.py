"""Runs a long computation that outlives the death of any rank, without restarting the others.

    crossdock run -n 4 --max-restarts 3 -- python examples/checkpoint.py DIRECTORY --crash-at 35

Each rank holds a band of a hot plate. A step spreads heat along the rows and then transposes the plate
with an all-to-all. When a rank dies the survivors rejoin, its replacement calls init, and all go back to
the latest step that every one of them has saved. The result is the same as with no failure.
"""

import argparse
import hashlib
import os
import signal
import sys
from pathlib import Path

import numpy as np

import crossdock

ROWS_PER_RANK = 32
RECOVERABLE = (crossdock.PeerLostError, crossdock.TimeoutError)


def saved(directory: Path, rank: int) -> dict[int, Path]:
    return {int(path.stem.split("-")[-1]): path for path in directory.glob(f"rank-{rank}-step-*.npy")}


def save(comm: crossdock.Communicator, directory: Path, step: int, band: np.ndarray) -> None:
    # Written under another name first, so that a death here leaves no half checkpoint.
    partial = directory / f"rank-{comm.rank}.partial"
    with partial.open("wb") as file:
        np.save(file, band)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(directory / f"rank-{comm.rank}-step-{step}.npy")
    # The older checkpoint is needed until every rank has the new one.
    comm.barrier()
    for older, path in saved(directory, comm.rank).items():
        if older < step:
            path.unlink()


def restore(comm: crossdock.Communicator, directory: Path) -> tuple[int, np.ndarray]:
    own = saved(directory, comm.rank)
    saved_by = np.load(own[max(own)]).shape[1] // ROWS_PER_RANK if own else comm.size
    told, _ = comm.all_to_all(np.tile([max(own, default=0), saved_by], (comm.size, 1)))
    for size in told[:, 1]:
        if size != comm.size:
            sys.exit(f"checkpoint: {directory} was saved by {size} ranks, and this group has {comm.size}")
    step = int(told[:, 0].min())
    if step == 0:
        return 0, np.random.default_rng(comm.rank).random((ROWS_PER_RANK, ROWS_PER_RANK * comm.size))
    return step, np.load(own[step])


def advance(comm: crossdock.Communicator, band: np.ndarray) -> np.ndarray:
    band = 0.9 * band + 0.05 * (np.roll(band, 1, axis=1) + np.roll(band, -1, axis=1))
    tiles, _ = comm.all_to_all(np.ascontiguousarray(band.T))
    return np.hstack(np.split(tiles, comm.size))


def compute(comm: crossdock.Communicator, args: argparse.Namespace) -> np.ndarray:
    start, band = restore(comm, args.directory)
    say(f"rank {comm.rank} starts epoch {comm.epoch} from step {start}")
    for step in range(start + 1, args.steps + 1):
        if step == args.crash_at and comm.rank == comm.size - 1 and "CROSSDOCK_RESTART_COUNT" not in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        band = advance(comm, band)
        if step % args.save_every == 0:
            save(comm, args.directory, step, band)
    return band


def say(line: str) -> None:
    """One write, so that ranks' lines do not mix."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="for checkpoints; a later run carries on from them")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="the last rank kills itself there, once")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be at least 1")
    args.directory.mkdir(parents=True, exist_ok=True)

    comm = crossdock.init()
    while True:
        try:
            band = compute(comm, args)
            break
        except RECOVERABLE as error:
            say(f"rank {comm.rank} rejoins after: {error}")
            comm = comm.rejoin()
    say(f"rank {comm.rank} finished with digest {hashlib.sha256(band.tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, crossdock.Error) as error:
        sys.exit(f"checkpoint: {error}")
