"""What every call of a process group passes on its way in."""

from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input

from crossdock._errors import Error
from crossdock._native import Shortcut
from crossdock.torch import _observers, _recorder
from crossdock.torch._compile import untraced
from crossdock.torch._forms import BARRIER, Form
from crossdock.torch._observers import dispatch_modes, is_profiling
from crossdock.torch._reductions import OPS
from crossdock.torch._work import Batch, Finished, Started, Work

_TOOLS = SimpleNamespace(
    observers=(is_profiling, dispatch_modes),
    uses_cuda=torch.cuda.is_initialized,
    reductions=[(getattr(torch.distributed.ReduceOp, str(theirs)), ours) for theirs, ours in OPS.items()],
    recorder=_recorder,
    must_block=_allow_inflight_collective_as_graph_input,
    finished=Finished,
    started=Started,
)


def entry(form: Form, shortcut: str = "") -> Callable[[Callable[..., Work]], Callable[..., Any]]:
    """Gives a method torch's overloads, leaves other backends their devices, and shows the call to torch's tools.

    `shortcut` names the native half's way of doing all that, and the call, where it is a plain one.
    """
    take = Shortcut(shortcut, form, _TOOLS).take if shortcut else None
    options, count = form.options, len(form.operands) + (form.options is not None)

    def decorate(method: Callable[..., Work]) -> Callable[..., Any]:
        untraced(method)

        @wraps(method)
        def enter(group: Any, *arguments: Any, **named: Any) -> Any:
            if len(arguments) != count or named or type(arguments[-1]) is not (options or int):
                # This is how torch.distributed calls a barrier.
                is_usual = len(arguments) == count - 1 and len(named) == 1 and type(named.get("opts")) is options
                arguments = (*arguments, named["opts"]) if is_usual else form.usual(method.__name__, arguments, named)
            try:
                if take is not None and (work := take(group, arguments)) is not None:
                    return work
            except Error as error:
                group._job.explain(error)
                raise
            theirs = None
            if group._others and (other := _other(form, group, arguments)):
                theirs = getattr(other, _spelt_for(other, method.__name__))(*arguments)
                # Each backend's barrier also waits for its earlier calls.
                if form is not BARRIER:
                    return theirs
            call = group._log.begin(form, arguments)
            if is_profiling() or dispatch_modes():
                work = _observed(form, group, arguments, partial(method, group, *arguments))
            else:
                work = method(group, *arguments)
            if call is not None:
                _recorder.returned(call, work, work.is_over)
            return work if theirs is None else Batch([theirs, work])

        return enter

    return decorate


def _other(form: Form, group: Any, arguments: tuple[Any, ...]) -> Any:
    if form is BARRIER:
        return group._others.get(arguments[0].device.type if arguments[0].device else "cpu")
    tensors = form.inputs(arguments) or form.outputs(arguments)
    return group._others.get(tensors[0].device.type) if tensors else None


def _spelt_for(other: Any, name: str) -> str:
    """Older versions of torch have other names."""
    return name if hasattr(other, name) else OLDER_NAMES[name]


OLDER_NAMES = {
    "all_to_all_single": "alltoall_base",
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "gather_single": "gather_into_tensor",
}


def _observed(form: Form, group: Any, arguments: tuple[Any, ...], call: Callable[[], Work]) -> Any:
    if is_profiling():
        call = partial(_observers.profiled, form, group, arguments, call)
    if dispatch_modes():
        return _observers.dispatched(form, group, arguments, call) or Work(form.outputs(arguments))
    return call()
