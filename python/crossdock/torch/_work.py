"""The handles that calls return."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from crossdock._errors import Error
from crossdock._native import Pending
from crossdock._pending import still_pending
from crossdock.torch._compile import untraced_methods
from crossdock.torch._forms import tensors_in
from crossdock.torch._job import Job
from crossdock.torch._lane import Lane
from crossdock.torch._observers import waited
from crossdock.torch._outcome import Outcome

_DONE = Outcome()
_DONE.end()


@untraced_methods
class Work(dist.Work):
    """One call. Without an `outcome`, it was already made on the caller's thread and stream."""

    # Whether the call had ended when it returned.
    is_over = False

    def __init__(
        self,
        outputs: list[torch.Tensor],
        outcome: Outcome = _DONE,
        stream: torch.cuda.Stream | None = None,
        inputs: list[torch.Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._outputs, self._outcome, self._stream = outputs, outcome, stream
        self._future: Any = None
        self.is_over = outcome is _DONE
        # Pool tensors know nothing of `record_stream`, so they are held until the caller's stream has waited.
        self._inputs = inputs if stream is not None else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Blocks until the peers have arrived. The current stream, not the host, then waits for the GPU."""
        if self._outcome is _DONE:
            return True
        if not waited(self._outcome.wait, max(timeout.total_seconds(), 1e-9) if timeout else None):
            raise still_pending(timeout)
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._outcome.event)
            self._inputs = None
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not self._outcome.is_done:
            return False
        return self._stream is None or self.exception() is not None or bool(self._outcome.event.query())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if self._future is None:
            self._future = _as_torch_future(self._outcome, self._outputs, self._stream)
            self._outcome.then(self._keep)
            if torch._C._current_graph_task_id() != -1:
                # A future's error loses its type. This raises the real one before DDP's own callback looks.
                torch.autograd.Variable._execution_engine.queue_callback(self._outcome.check)
        return self._future

    def _keep(self) -> None:
        """As a callback, it keeps the handle. The flight recorder takes a call without one for completed."""


@untraced_methods
class Finished(Work):
    """A call that took a shortcut, which sets `_written`. An `__init__` in Python would take a microsecond."""

    __slots__ = ("_written",)
    __init__ = dist.Work.__init__
    _outcome, _stream, _future, _inputs, is_over = _DONE, None, None, None, True
    _written: Any

    @property
    def _outputs(self) -> list[torch.Tensor]:  # type: ignore[override]
        return [] if self._written is None else tensors_in(self._written)


@untraced_methods
class Started(Work):
    """A call that the engine runs by itself."""

    def __init__(self, outputs: list[torch.Tensor], pending: Pending, lane: Lane, job: Job) -> None:
        dist.Work.__init__(self)
        self._outputs, self._pending, self._lane, self._job, self._future = outputs, pending, lane, job, None

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            if waited(self._pending.wait, timeout or None):
                return True
        except Error as error:
            self._job.explain(error)
            raise
        raise still_pending(timeout)

    def is_completed(self) -> bool:
        return self._pending.is_complete()

    def exception(self) -> BaseException | None:
        if error := self._pending.error():
            self._job.explain(error)
        return error

    def get_future(self) -> Any:
        if self._future is None:
            is_cuda = self._outputs and self._outputs[0].is_cuda
            self._stream = self._lane.streams[self._outputs[0].device] if is_cuda else None
            self._outcome = Outcome()
            self._lane.after(self._pending, self._end, self._stream is not None)
        return super().get_future()

    def _end(self) -> None:
        if self._stream is not None and self._lane.is_own_thread():
            # Or leaving the stream's context would go back to GPU 0, and create a context there.
            torch.cuda.set_device(self._stream.device)
        self._outcome.end(None, self.exception())


def _as_torch_future(outcome: Outcome, outputs: list[torch.Tensor], stream: torch.cuda.Stream | None) -> Any:
    ended: Any = torch.futures.Future(devices=list({output.device for output in outputs if output.is_cuda}))

    def end() -> None:
        # The future records its own event on the current stream.
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            ended.set_result(None if outcome.error else outputs)

    def value(_: object) -> list[torch.Tensor]:
        outcome.check()
        return outputs

    # C++ callers would take `set_exception`'s argument for the value. Only raising in `then` fails a future.
    future = ended.then(value)
    outcome.then(end)
    return future


@untraced_methods
class Batch(dist.Work):
    """Several calls, such as those made under torch's coalescing manager."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout or timedelta()) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        return torch.futures.collect_all([work.get_future() for work in self._works])
