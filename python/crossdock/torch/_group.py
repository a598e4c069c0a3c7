"""The process group that torch calls. Its method names and signatures are torch's."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable
from datetime import timedelta
from itertools import chain
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store, _allow_inflight_collective_as_graph_input

from _crossdock_torch import NAME
from crossdock._communicator import Communicator
from crossdock._errors import Error, TimeoutError
from crossdock._native import Gate
from crossdock.torch import _collectives as collectives
from crossdock.torch import _forms as forms
from crossdock.torch import _reductions as reductions
from crossdock.torch import _tensors
from crossdock.torch._collectives import Tensors, Turn
from crossdock.torch._compile import untraced_methods
from crossdock.torch._entry import entry
from crossdock.torch._job import SEAT, Job
from crossdock.torch._lane import Lane
from crossdock.torch._point_to_point import PointToPoint
from crossdock.torch._recorder import Log, returned
from crossdock.torch._reductions import OPS, Premultiplied, Reduction
from crossdock.torch._work import Batch, Started, Work

# Seconds that calls nobody waited for may hold up the end of the process.
_EXIT_PATIENCE = 5

# A member's own `name` takes seven times as long as its `value`.
_OP_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

_open: list[ProcessGroup] = []

# Untyped, since its stubs have overloads that torch never calls and differ between versions.
_Base: Any = dist.ProcessGroup


def _op(opts: Any) -> Reduction:
    name = _OP_NAMES[opts.reduceOp.op.value]
    return Premultiplied(opts.reduceOp.__getstate__()[1]) if name == "PREMUL_SUM" else name


def _is_async(opts: Any) -> bool:
    # A graph that takes unfinished tensors as input would not know to wait for them.
    return opts.asyncOp and not _allow_inflight_collective_as_graph_input()


def _fit_a_side_stream(tensors: Tensors) -> bool:
    """It serves one device, and torch would reuse a sparse result's new memory too early."""
    return not any(tensor.is_sparse or tensor.device != tensors[0].device for tensor in tensors if tensor.is_cuda)


def _snapshot(splits: Any) -> Any:
    """The caller may change its splits while an asynchronous call waits."""
    return splits.tolist() if hasattr(splits, "tolist") else copy.copy(splits)


class _HostName(str):
    """ShardedTensor takes any backend that does not equal "gloo" for a sign of a GPU."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (NAME, "gloo")


@untraced_methods
class ProcessGroup(_Base):  # type: ignore[misc]
    """Stands in for the whole process group, and for its backend on each device."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, job: Job, torch_ranks: list[int], name: str, is_default: bool) -> None:
        self._log = Log(name, "", torch_ranks)
        comm = job.select(torch_ranks, name)
        super().__init__(comm.rank, comm.size)
        self._job, self._comm, self._torch_ranks, self._is_default = job, comm, torch_ranks, is_default
        self._timeout: float | None = None
        self._devices: list[torch.device] = []
        # The group that has the other backends of a name such as "cpu:gloo,cuda:crossdock", by its types of device.
        self._others: dict[str, Any] = {}
        self._store: Store | None = None
        self._splits = 0
        self._lane = Lane(name, comm)
        self._messages = PointToPoint(job, comm)
        self._batch: list[Work] | None = None
        # Why the group can no longer be used, if it cannot.
        self._ended: str | None = None
        self._gate: Gate | None = None
        _open.append(self)

    def _settle(self, timeout: float | None, store: Store, groups: dict[torch.device, Any]) -> None:
        """While torch is still making the group, any device would lead it to look for a C++ backend."""
        self._timeout = self._log.timeout = timeout
        self._store, self._devices = store, list(groups)
        self._others = {device.type: group for device, group in groups.items() if group is not self}
        if not (self._others or self._log.keeps_frames):
            self._gate = Gate(self._comm, self._log, self._lane)

    def _end(self, cause: str) -> None:
        self._ended, self._gate = cause, None

    def _check_open(self) -> None:
        if self._ended:
            raise Error(f"process group {self._log.name} {self._ended}")

    def _timeout_of(self, opts: Any) -> float | None:
        return given if (given := opts.timeout.total_seconds()) > 0 else self._timeout

    def _batched(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _short(self, op: str, opts: Any, out: Tensor, x: Tensor, choice: object) -> Work | None:
        """Hands the call straight to the native half. None, having done nothing, if it needs more than that."""
        if self._ended:
            return None
        timeout = self._timeout_of(opts)
        try:
            if not _is_async(opts):
                is_done = self._lane.at_once(self._comm._native.on_tensors, op, out, x, choice, timeout)
                return Work([out]) if is_done else None
            if x.is_cuda and _tensors.is_capturing([x]):
                return None
            pending = self._lane.start(self._comm._native.start_on_tensors, op, out, x, choice, timeout)
        except Error as error:
            self._job.explain(error)
            raise
        return None if pending is None else self._batched(Started([out], pending, self._lane, self._job))

    def _start(
        self, op: str, opts: Any, collective: Callable[..., None], outputs: Tensors, inputs: Tensors, *arguments: object
    ) -> Work:
        self._check_open()
        outputs, inputs = _tensors.settled(outputs), _tensors.settled(inputs)
        factors = [one.factor for one in arguments if isinstance(one, Premultiplied) and isinstance(one.factor, Tensor)]
        tensors = inputs + outputs + factors
        turn, is_async = Turn(self._comm, op, self._timeout_of(opts)), _is_async(opts)
        if _tensors.is_capturing(tensors):
            # It becomes part of the graph on the caller's stream, if it takes NCCL's path.
            is_async = False
            if not tensors:
                collective, arguments = collectives.refuse, (_tensors.CAPTURING,)

        def call() -> None:
            try:
                with _tensors.Modeless():
                    collective(turn, outputs, inputs, *arguments)
            except Error as error:
                self._job.explain(error)
                raise

        if is_async and _fit_a_side_stream(tensors) and self._lane.can_defer():
            errand = self._lane.later(call, tensors)
            return self._batched(Work(outputs, errand.outcome, errand.stream, tensors))
        if (given := opts.timeout.total_seconds()) > 0 and not self._lane.drain(given):
            self._give_up(op, given)
        self._lane.now(call, next((tensor.device for tensor in tensors if tensor.is_cuda), None))
        return Work(outputs)

    def _give_up(self, op: str, seconds: float) -> NoReturn:
        """The call's own timeout has passed behind an earlier call, which has a longer one."""
        cause = f"{op} waited {seconds:g}s for an earlier asynchronous call of its process group"
        error = TimeoutError(cause)
        try:
            # If the engine is running that one, this names the ranks that it waits for.
            self._comm.synchronize(0.001)
            self._comm.abort(cause)
        except TimeoutError as verdict:
            error = TimeoutError(f"{cause}, which waits for ranks {verdict.ranks}", verdict.ranks)
        except Error as failure:
            self._job.explain(failure)
            raise
        self._job.explain(error)
        raise error

    def _exchange(self, tensor: Tensor, splits: Any, expected: list[int] | None) -> tuple[Tensor, list[int]]:
        """The communicator's own all-to-all, in its turn among this group's calls."""
        self._check_open()
        on_gpu = isinstance(tensor, Tensor) and tensor.is_cuda and not _tensors.is_capturing([tensor])
        call = self._log.begin(forms.EXCHANGE, (tensor,))
        try:
            result = self._lane.now(
                lambda: self._comm.all_to_all(tensor, splits, recv_splits=expected, timeout=self._timeout),
                tensor.device if on_gpu else None,
            )
        except Error as error:
            self._job.explain(error)
            raise
        if call is not None:
            returned(call, None, is_over=True)
        return result

    @entry(forms.ALL_TO_ALL_SINGLE, "all_to_all")
    def all_to_all_single(self, out: Tensor, x: Tensor, out_rows: Any, x_rows: Any, opts: Any) -> Work:
        if work := self._short("all_to_all", opts, out, x, (out_rows, x_rows)):
            return work
        rows = _snapshot(out_rows), _snapshot(x_rows)
        return self._start("all_to_all", opts, collectives.all_to_all_single, [out], [x], *rows)

    @entry(forms.ALL_TO_ALL)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._start("all_to_all", opts, collectives.all_to_all, outputs, inputs)

    @entry(forms.BROADCAST, "broadcast")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        if len(tensors) == 1 and (work := self._short("broadcast", opts, tensors[0], tensors[0], opts.rootRank)):
            return work
        return self._start("broadcast", opts, collectives.broadcast, tensors, [], opts.rootRank)

    @entry(forms.ALL_REDUCE, "all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        name = _op(opts)
        if len(tensors) == 1 and (work := self._short("all_reduce", opts, tensors[0], tensors[0], OPS.get(name))):
            return work
        return self._start("all_reduce", opts, reductions.all_reduce, tensors, [], name)

    @entry(forms.ALL_REDUCE_COALESCED)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        name = _op(opts)
        if len(tensors) == 1 and (work := self._short("all_reduce", opts, tensors[0], tensors[0], OPS.get(name))):
            return work
        return self._start("all_reduce", opts, collectives.coalesced, tensors, [], reductions.all_reduce, name)

    @entry(forms.REDUCE, "reduce")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._start("reduce_scatter", opts, reductions.reduce, tensors, [], opts.rootRank, _op(opts))

    @entry(forms.ALL_GATHER)
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._start("all_gather", opts, collectives.all_gather, list(chain(*outputs)), inputs)

    @entry(forms.ALL_GATHER_COALESCED)
    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        counts = [len(tensors) for tensors in outputs]
        return self._start("all_gather", opts, collectives.all_gather_lists, list(chain(*outputs)), inputs, counts)

    @entry(forms.ALL_GATHER_SINGLE, "all_gather")
    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        if work := self._short("all_gather", opts, out, x, None):
            return work
        return self._start("all_gather", opts, collectives.all_gather_tensor, [out], [x])

    @entry(forms.ALL_GATHER_SINGLES)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        if len(outputs) == len(inputs) == 1 and (work := self._short("all_gather", opts, outputs[0], inputs[0], None)):
            return work
        return self._start("all_gather", opts, collectives.coalesced, outputs, inputs, collectives.all_gather_tensor)

    @entry(forms.REDUCE_SCATTER)
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        return self._start("reduce_scatter", opts, reductions.reduce_scatter, outputs, list(chain(*inputs)), _op(opts))

    @entry(forms.REDUCE_SCATTER_SINGLE, "reduce_scatter")
    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        name = _op(opts)
        if work := self._short("reduce_scatter", opts, out, x, OPS.get(name)):
            return work
        return self._start("reduce_scatter", opts, reductions.reduce_scatter_tensor, [out], [x], name)

    @entry(forms.REDUCE_SCATTER_SINGLES)
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        name, each = _op(opts), reductions.reduce_scatter_tensor
        is_one = len(outputs) == len(inputs) == 1
        if is_one and (work := self._short("reduce_scatter", opts, outputs[0], inputs[0], OPS.get(name))):
            return work
        return self._start("reduce_scatter", opts, collectives.coalesced, outputs, inputs, each, name)

    @entry(forms.GATHER, "gather")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._start("all_to_all", opts, collectives.gather, list(chain(*outputs)), inputs, opts.rootRank)

    @entry(forms.GATHER_SINGLE)
    def gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        return self._start("all_to_all", opts, collectives.gather_tensor, [out], [x], opts.rootRank)

    @entry(forms.SCATTER, "scatter")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        return self._start("all_to_all", opts, collectives.scatter, outputs, list(chain(*inputs)), opts.rootRank)

    @entry(forms.BARRIER, "barrier")
    def barrier(self, opts: Any) -> Work:
        # With a GPU, it must first wait for that to confirm the earlier calls.
        if not torch.cuda.is_initialized() and _is_async(opts) and not self._ended:  # type: ignore[no-untyped-call]
            pending = self._lane.start(self._comm._native.start_barrier, self._timeout_of(opts))
            if pending is not None:
                return self._batched(Started([], pending, self._lane, self._job))
        return self._start("barrier", opts, collectives.barrier, [], [], self._lane.synchronize)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late for it."""
        opts = dist.BarrierOptions()
        opts.asyncOp = False
        if timeout is not None:
            opts.timeout = max(timeout, timedelta(milliseconds=1))
        try:
            self.barrier(opts).wait()
        except TimeoutError as error:
            # torch documents these words, with the group's own numbers.
            late = [str(index) for index, rank in enumerate(self._comm.members) if rank in error.ranks]
            named = f"Rank {late[0]}" if len(late) == 1 else f"Ranks {', '.join(late)}"
            error.args = (f"{named} failed to pass monitoredBarrier: {error}" if late else str(error),)
            raise

    @entry(forms.SEND)
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        self._check_open()
        return self._messages.send(tensors, peer, tag, self._timeout)

    @entry(forms.RECV)
    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        self._check_open()
        return self._batched(self._messages.recv(tensors, peer, tag, self._timeout))

    @entry(forms.RECV_ANY)
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        self._check_open()
        return self._batched(self._messages.recv(tensors, None, tag, self._timeout))

    recvAnysource = recv_anysource

    # The names that older versions of torch call.
    alltoall_base = all_to_all_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single

    def start_coalescing(self, device: torch.device) -> None:
        if device.type in self._others:
            return self._others[device.type]._start_coalescing(device)  # type: ignore[no-any-return]
        self._batch = []

    def end_coalescing(self, device: torch.device) -> Any:
        if device.type in self._others:
            return self._others[device.type]._end_coalescing(device)
        works, self._batch = self._batch, None
        return Batch(works or [])

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def split_group(self, ranks: list[int], timeout: timedelta | None = None, *more: object, **named: Any) -> Any:
        return dist.split_group(self, [ranks], timeout, group_desc=named.get("group_desc"))

    def merge_remote_group(self, *arguments: object, **named: object) -> None:
        raise Error(f"merge_remote_group is not supported: a {NAME} group has the ranks of one job; use new_group")

    def getBackendName(self) -> str:
        return NAME

    def _get_backend_name(self) -> str:
        return NAME if torch.cuda.device_count() else _HostName(NAME)

    def getGroupName(self) -> str:
        return self._log.name

    def setGroupName(self, name: str) -> None:
        self._log.name = name

    def getGroupDesc(self) -> str:
        return self._log.description

    def setGroupDesc(self, description: str) -> None:
        self._log.description = description

    def get_group_store(self) -> Store | None:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._log.collectives

    def _has_hooks(self) -> bool:
        return False

    def _wait_for_pending_works(self) -> None:
        self._lane.now(lambda: self._lane.synchronize(self._timeout), None)

    def _set_sequence_number_for_group(self) -> None:
        """It starts at zero on every rank."""

    def _enable_collectives_timing(self) -> None:
        """The flight recorder always has the times."""

    @property
    def _device_types(self) -> list[torch.device]:
        return list(self._devices)

    def get_backend(self, device: torch.device) -> Any:
        return self._others[device.type]._get_backend(device) if device.type in self._others else self

    _get_backend = get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self._log.timeout = timeout.total_seconds()
        for other in set(self._others.values()):
            other.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        if not self._ended:
            for other in set(self._others.values()):
                other.abort()
            self._others = {}
            with contextlib.suppress(Error):
                self._comm.abort(f"torch aborted process group {self._log.name}")
            self.shutdown()

    def shutdown(self, patience: float | None = None) -> None:
        """Lets queued calls end first. Destroying the default group also leaves the epoch."""
        if self._ended:
            return
        self._end("was destroyed")
        _open.remove(self)
        for other in set(self._others.values()):
            other.shutdown()
        # torch removes a store's file once the last reference to it has gone.
        self._others, self._store = {}, None
        # After a failure the program destroys the group in order to start again, so that must succeed.
        if not self._lane.close(patience):
            with contextlib.suppress(Error):
                self._comm.abort("its process ended with a call still pending")
            self._lane.close()
        self._messages.close()
        with contextlib.suppress(Error):
            self._comm.synchronize(patience or self._timeout)
        with contextlib.suppress(Error):
            self._comm.destroy()
        self._comm.close()
        if self._is_default:
            close_all()


def close_all() -> None:
    """Ends whatever is left of the job."""
    while _open:
        _open[-1].shutdown(_EXIT_PATIENCE)
    SEAT.leave()


def _disown() -> None:
    """A child has none of the groups' threads, so it would wait for them forever."""
    while _open:
        _open.pop()._end("belongs to the parent process; communicators do not cross fork")


os.register_at_fork(after_in_child=_disown)


def resolve(group: object) -> ProcessGroup:
    """`group`, or the default one, if it is Crossdock's."""
    found = dist.group.WORLD if group is None else group
    if found is None:
        raise Error("there is no default process group; call init_process_group first")
    if not isinstance(found, dist.ProcessGroup):
        raise Error(f"expected a process group that this rank is in, not {found!r}")
    if not isinstance(found, ProcessGroup):
        raise Error(f'the process group has the backend "{found.name()}"; make one with new_group(backend="{NAME}")')
    return found


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind a "crossdock" process group, or the default one, with the same ranks in order.

    Wait for the group's asynchronous calls before making a collective on it.
    """
    return resolve(group)._comm


def set_reduction_order(order: str, group: dist.ProcessGroup | None = None) -> None:
    """Has the group add up floats as `Communicator.with_order` says. Every rank calls it, with no call pending."""
    comm = resolve(group)._comm
    comm._native = comm._native.with_order(order)
