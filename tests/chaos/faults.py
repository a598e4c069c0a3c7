"""The faults. Each is a context: it strikes on entry, is lifted on exit, and yields the ranks that it hit."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator, Sequence

import procfs
from group import Group
from network import Network

Fault = Iterator[Sequence[int]]


class Faults:
    """Rank 0 and its agent are never killed, so that whatever they leak adds up."""

    def __init__(self, group: Group, network: Network, dice: random.Random) -> None:
        self.group, self.shape, self.network, self.dice = group, group.shape, network, dice
        self.struck_at = 0.0

    def _signal(self, pids: Sequence[int], number: signal.Signals) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _kill(self, pids: Sequence[int], ranks: Sequence[int]) -> Fault:
        self.group.doomed = max(self.group.doomed, *self.group.board.epoch[list(ranks)])
        self.struck_at = time.monotonic()
        self._signal(pids, signal.SIGKILL)
        self.group.until("the killed to be reaped", lambda: not set(pids) & set(procfs.pids()))
        yield ranks

    def _stop(self, pids: Sequence[int], ranks: Sequence[int]) -> Fault:
        self._signal(pids, signal.SIGSTOP)
        yield ranks
        self._signal(pids, signal.SIGCONT)

    def _cut(self, pids: Sequence[int], ranks: Sequence[int]) -> Fault:
        self.network.cut([port for port, _ in procfs.connections(*pids)], self.group.coordinator_port())
        yield ranks
        self.network.heal()

    def _rank(self, first: int = 0) -> tuple[list[int], list[int]]:
        rank = self.dice.randrange(first, self.shape.size)
        return [self.group.rank(rank)], [rank]

    def _pod(self, first: int = 0, whole: bool = True) -> tuple[list[int], range]:
        pod = self.dice.randrange(first, self.shape.pods)
        ranks = self.shape.ranks_of(pod)
        return [self.group.agent(pod), *(self.group.rank(rank) for rank in ranks if whole)], ranks

    def replace_all(self) -> None:
        """Kills every pod that may be killed."""
        for pod in range(1, self.shape.pods):
            ranks = self.shape.ranks_of(pod)
            next(self._kill([self.group.agent(pod), *map(self.group.rank, ranks)], ranks))

    @contextlib.contextmanager
    def strike(self, name: str) -> Fault:
        match name:
            case "kill rank":
                yield from self._kill(*self._rank(first=1))
            case "kill agent":
                yield from self._kill(*self._pod(first=1, whole=False))
            case "kill pod":
                yield from self._kill(*self._pod(first=1))
            case "stop rank":
                yield from self._stop(*self._rank())
            case "stop agent":
                yield from self._stop(*self._pod(whole=False))
            case "stop pod":
                yield from self._stop(*self._pod())
            case "stop coordinator":
                yield from self._stop([self.group.process.pid], [])
            case "cut pod":
                # Pods share one address, so this one's new calls to its peers get through: a one-way cut.
                yield from self._cut(*self._pod())
            case "cut coordinator":
                yield from self._cut([self.group.process.pid], [])
            case _:
                raise ValueError(name)


# Each fault, as often as it comes in one shuffled deck.
DECK = [
    *["kill rank", "kill agent"] * 3,
    *["stop rank", "cut pod"] * 2,
    *["kill pod", "stop agent", "stop pod", "stop coordinator", "cut coordinator"],
]
