"""What the ranks and the driver tell each other. It lies in files, so no fault can block either side."""

import json
from pathlib import Path
from typing import Any

import numpy as np

# Longer than any timeout by so much that a loaded machine cannot explain it.
PATIENCE = 60.0


class Board:
    """Each array has an entry for every rank, which only that rank writes; the driver writes `rest`."""

    def __init__(self, directory: Path, size: int, create: bool = False) -> None:
        rows = np.memmap(directory / "board", np.int64, "w+" if create else "r+", shape=(5, size))
        self.epoch, self.rounds, self.checked_bytes, self.joining, self.rest = np.asarray(rows)
        self._events = directory / "events"
        self._events.touch()
        self._offset = 0

    def post(self, **event: Any) -> None:
        with self._events.open("ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")

    def news(self) -> list[dict[str, Any]]:
        with self._events.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]
