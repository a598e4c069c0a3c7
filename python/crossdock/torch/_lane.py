"""Keeps a process group's calls in order.

The engine does that for the calls that are handed straight to it. A helper thread is for what needs Python once
earlier calls have ended: copies of awkward tensors, and futures' callbacks. While it has work, later calls queue there.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from crossdock._arrays.torch_tensors import current_stream
from crossdock._communicator import Communicator
from crossdock._native import Pending
from crossdock.torch import _tensors
from crossdock.torch._locks import is_held, new_lock, unless_held
from crossdock.torch._outcome import Outcome

ResultT = TypeVar("ResultT")


class SideStreams(dict[torch.device, torch.cuda.Stream]):
    def __missing__(self, device: torch.device) -> torch.cuda.Stream:
        # torch deals streams from small pools, and programs seldom draw on the high-priority one.
        self[device] = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        return self[device]


class Errand:
    """A call to be made by another thread, after the GPU work that the caller has queued so far."""

    def __init__(
        self, call: Callable[[], object], tensors: list[torch.Tensor], streams: Mapping[torch.device, torch.cuda.Stream]
    ) -> None:
        self._call = call
        self.outcome = Outcome()
        self.stream: torch.cuda.Stream | None = None
        if tensors and tensors[0].is_cuda:
            device = tensors[0].device
            self.stream = streams[device]
            self._ready = torch.cuda.current_stream(device).record_event()
            for tensor in tensors:
                if tensor.device == device and _tensors.owns_memory(tensor):
                    tensor.record_stream(self.stream)

    def attempt(self) -> tuple[Any, BaseException | None]:
        """Makes the call. Returns the event that marks its end on the GPU, and its error."""
        try:
            if self.stream is not None:
                # Not the context managers: they would go back to GPU 0, and create a context there.
                torch.cuda.set_device(self.stream.device)
                torch.cuda.set_stream(self.stream)
                self.stream.wait_event(self._ready)
            self._call()
            return None if self.stream is None else self.stream.record_event(), None
        except BaseException as error:
            return None, error


class _Streams(dict[torch.device, torch.cuda.Stream]):
    """The engine's own side streams, so that all of a group's asynchronous calls follow each other on the GPU."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __missing__(self, device: torch.device) -> torch.cuda.Stream:
        handle = self._comm._native.side_stream(device.index)
        self[device] = torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]
        return self[device]


class Lane:
    """One process group's collectives."""

    def __init__(self, name: str, comm: Communicator) -> None:
        self._comm = comm
        self.streams = _Streams(comm)
        # Each task comes with a lock that is released once it has ended. A signal handler may use either.
        self._queue: queue.SimpleQueue[tuple[Callable[[], None], threading.Lock] | None] = queue.SimpleQueue()
        self._latest = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name=f"crossdock group {name}", daemon=True)
        self._queueing, self._turn = new_lock(), new_lock()
        # Whether some thread is in a call that may be made of several.
        self._is_taken = False
        # The engine's calls that may not have ended, oldest first: those that the thread waits for, and the rest.
        self._followed: dict[Pending, Outcome] = {}
        self._started: deque[Pending] = deque()

    def is_own_thread(self) -> bool:
        """True in a future's callback. Its calls cannot be queued, since it may wait for them."""
        return threading.get_ident() == self._thread.ident

    def at_once(self, call: Callable[..., bool], *arguments: object) -> bool:
        """Makes a blocking call that needs no preparation, unless the thread has work. `shortcut.rs` does the same."""
        if self._latest.locked():
            return False
        unless_held(self._queueing)
        if self._started:
            with self._queueing:
                self._forget_ended()
        with unless_held(self._turn):
            return call(*arguments)

    def start(self, call: Callable[..., Pending | None], *arguments: object) -> Pending | None:
        """As `at_once`, for an asynchronous call."""
        unless_held(self._turn)
        with unless_held(self._queueing):
            if self._latest.locked() or self._is_taken:
                return None
            self._forget_ended()
            if pending := call(*arguments):
                self._started.append(pending)
            return pending

    def now(self, call: Callable[[], ResultT], device: torch.device | None) -> ResultT:
        """Makes `call` on this thread, once all earlier ones have ended. `device` is its GPU, if it has one."""
        unless_held(self._queueing)
        if self._latest.locked() and not self.is_own_thread():
            with self._latest:
                pass
        with unless_held(self._turn):
            try:
                self._is_taken = True
                if self._started or self._followed:
                    self._join(None)
                if device is not None:
                    self._comm._native.order_after_started(device.index, current_stream(device.index))
                return call()
            finally:
                self._is_taken = False

    def drain(self, seconds: float) -> bool:
        """Waits for the earlier calls. False if they took longer."""
        deadline, latest = time.monotonic() + seconds, self._latest
        if latest.locked() and not self.is_own_thread():
            if not latest.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
                return False
            latest.release()
        return all(one.join(max(deadline - time.monotonic(), 1e-3)) for one in self._pending())

    def synchronize(self, timeout: float | None) -> None:
        """Waits for the GPU to end the calls made so far."""
        self._comm.synchronize(timeout)
        # The engine does not know of the copies that follow its calls there.
        for stream in list(self.streams.values()):
            stream.synchronize()

    def can_defer(self) -> bool:
        """Starts the thread for `later`. Some versions of Python start none in an exit handler."""
        with unless_held(self._queueing), contextlib.suppress(RuntimeError):
            if self._thread.ident is None:
                self._thread.start()
        return self._thread.is_alive() and not self.is_own_thread()

    def later(self, call: Callable[[], object], tensors: list[torch.Tensor]) -> Errand:
        unless_held(self._turn)
        errand = Errand(call, tensors, self.streams)
        with unless_held(self._queueing):
            self._follow_started()
            self._put(self._in_place(partial(self._run, errand), errand.stream is not None))
        return errand

    def after(self, pending: Pending, callback: Callable[[], None], is_cuda: bool) -> None:
        """Runs `callback` once `pending` has ended, and ahead of the calls that are made from now on."""
        if not pending.is_done() and self.can_defer():
            with unless_held(self._queueing):
                self._follow_started()
            if outcome := self._followed.get(pending):
                return outcome.then(self._in_place(callback, is_cuda))
        pending.join(None)
        callback()

    def _in_place(self, task: Callable[[], None], is_cuda: bool) -> Callable[[], None]:
        """Makes the task's calls launch on NCCL as if this thread had made them now, among those of other groups."""
        if not is_cuda:
            return task
        reservation = self._comm._native.reserve()

        def run() -> None:
            with reservation:
                task()

        return run

    def _forget_ended(self) -> None:
        while self._started and self._started[0].is_done():
            self._started.popleft()

    def _pending(self) -> list[Pending]:
        # In this order, since calls move from the first to the second.
        return [*self._started, *self._followed]

    def _join(self, patience: float | None) -> bool:
        return all(pending.join(patience) for pending in self._pending())

    def _follow_started(self) -> None:
        while self._started:
            pending = self._started[0]
            self._followed[pending] = Outcome()
            self._started.popleft()
            self._put(partial(self._follow, pending))

    def _put(self, task: Callable[[], None]) -> None:
        unfinished = threading.Lock()
        unfinished.acquire()
        self._latest = unfinished
        self._queue.put((task, unfinished))

    def _follow(self, pending: Pending) -> None:
        pending.join(None)
        self._followed.pop(pending).end()

    def _run(self, errand: Errand) -> None:
        with self._turn:
            result = errand.attempt()
        errand.outcome.end(*result)

    def _serve(self) -> None:
        while entry := self._queue.get():
            task, unfinished = entry
            task()
            # Or the tensors would live until the next call.
            del entry, task
            unfinished.release()

    def close(self, patience: float | None = None) -> bool:
        """Lets the queued calls end. False if they took longer than `patience`."""
        has_thread = self._thread.is_alive() and not self.is_own_thread()
        if has_thread:
            self._queue.put(None)
        if is_held(self._turn):
            # A signal handler has interrupted a call, behind which the others may be waiting.
            return True
        if has_thread:
            self._thread.join(patience)
            if self._thread.is_alive():
                return False
        if not self._join(patience):
            return False
        self._started.clear()
        return True
