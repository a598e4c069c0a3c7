"""torch's flight recorder. Python cannot write to it, so the latest calls are kept here and added to its dumps."""

from __future__ import annotations

import functools
import itertools
import json
import os
import pickle
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from crossdock._errors import Error
from crossdock.torch._forms import Form, tensors_in

_SETTINGS = ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"]
_DEFAULT_SIZE = 2000
# torch numbers its own groups from 0.
_ids = itertools.count(1 << 20)


class Call:
    __slots__ = ("ended", "form", "frames", "inputs", "log", "made", "numbers", "outputs", "thread", "work")

    log: Log
    form: Form
    numbers: tuple[int, int]
    inputs: list[tuple[torch.Size, torch.dtype]]
    outputs: list[tuple[torch.Size, torch.dtype]]
    frames: list[tuple[str, int, str]]
    thread: int
    made: int
    # When a blocking call returned, or else the handle of one that returned at once.
    ended: int | None
    work: Callable[[], Any] | None


def _is_completed(call: Call) -> bool:
    if call.work is None:
        return call.ended is not None
    # Keeping the handle would keep its tensors, so one that the program has dropped counts as waited for.
    return (work := call.work()) is None or (work.is_completed() and work.is_success())


# A shortcut adds its own, which read alike.
calls: deque[Call] = deque(maxlen=_DEFAULT_SIZE)


@dataclass
class Log:
    """One process group's calls."""

    name: str
    description: str
    ranks: list[int]
    timeout: float | None = None
    collectives: int = 0
    messages: int = 0

    def __post_init__(self) -> None:
        global calls
        self.id = next(_ids)
        name = next(filter(os.environ.get, _SETTINGS), None)
        if name and not os.environ[name].strip().isdecimal():
            raise Error(f"{name} is {os.environ[name]!r}, which is not a whole number; correct or unset it")
        size = int(os.environ[name]) if name else _DEFAULT_SIZE
        if size != calls.maxlen:
            calls = deque(calls, size)
        # A stack costs as much as a small call, so only a program that asks for the recorder pays for it.
        self.keeps_frames = name is not None and size > 0

    def begin(self, form: Form, arguments: tuple[Any, ...]) -> Call | None:
        if form.options is None:
            self.messages += 1
        else:
            self.collectives += 1
        if not calls.maxlen:
            return None
        call = Call()
        try:
            call.inputs = _described(arguments, form.read)
            call.outputs = call.inputs if form.read == form.written else _described(arguments, form.written)
        except (AttributeError, RuntimeError):
            # The call itself says what is wrong with them.
            call.inputs = call.outputs = []
        call.log, call.form, call.numbers = self, form, (self.collectives, self.messages)
        call.thread, call.made, call.ended, call.work = threading.get_ident(), time.time_ns(), None, None
        call.frames = _frames() if self.keeps_frames else []
        calls.append(call)
        return call


def _described(arguments: tuple[Any, ...], index: int | None) -> list[tuple[torch.Size, torch.dtype]]:
    if index is None:
        return []
    operand = arguments[index]
    # A lone tensor is usual, and the general way takes a tenth of a small call's time.
    lone = operand[0] if type(operand) is list and len(operand) == 1 else operand
    if type(lone) is torch.Tensor:
        return [(lone.shape, lone.dtype)]
    return [(tensor.shape, tensor.dtype) for tensor in tensors_in(operand)]


def returned(call: Call, work: Any, is_over: bool) -> None:
    if is_over:
        call.ended = time.time_ns()
    else:
        call.work = weakref.ref(work)


def _frames() -> list[tuple[str, int, str]]:
    found, frame = [], sys._getframe(2).f_back
    while frame is not None:
        found.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return found


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    return torch.empty(0, dtype=dtype, device="cpu").type().removeprefix("torch.").removesuffix("Tensor")


def _entry(call: Call, threads: dict[int | None, str]) -> dict[str, Any]:
    log, is_completed = call.log, _is_completed(call)
    return {
        "record_id": sum(call.numbers) - 1,
        "pg_id": log.id,
        "process_group": (log.name, log.description),
        "collective_seq_id": call.numbers[0],
        "p2p_seq_id": call.numbers[1],
        "op_id": sum(call.numbers),
        "profiling_name": f"crossdock:{call.form.label}",
        "is_p2p": call.form.options is None,
        "input_sizes": [list(shape) for shape, _ in call.inputs],
        "input_dtypes": [_type_name(dtype) for _, dtype in call.inputs],
        "output_sizes": [list(shape) for shape, _ in call.outputs],
        "output_dtypes": [_type_name(dtype) for _, dtype in call.outputs],
        "state": "completed" if is_completed else "scheduled",
        "retired": is_completed,
        "time_created_ns": call.made,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": call.ended,
        "timeout_ms": round(1000 * (log.timeout or 0)),
        "thread_id": str(call.thread),
        "thread_name": threads.get(call.thread, ""),
        "frames": [{"filename": file, "line": line, "name": name} for file, line, name in call.frames],
    }


def _added_to(dump: dict[str, Any], has_frames: bool, only_active: bool | None) -> dict[str, Any]:
    latest, threads = list(calls), {thread.ident: thread.name for thread in threading.enumerate()}
    entries = [_entry(call, threads) for call in latest]
    for call, entry in zip(latest, entries, strict=True):
        log = call.log
        dump["pg_config"][log.name] = {"name": log.name, "desc": log.description, "ranks": str(log.ranks)}
        unknown = dict.fromkeys(
            ["last_enqueued_collective", "last_started_collective", "last_completed_collective"], -1
        )
        status = dump["pg_status"].setdefault(str(log.id), unknown)
        status["last_enqueued_collective"] = log.collectives
        if entry["retired"] and not entry["is_p2p"]:
            status["last_completed_collective"] = entry["collective_seq_id"]
        if not has_frames:
            del entry["frames"]
    entries = [entry for entry in entries if not (only_active and entry["retired"])]
    if entries:
        dump["entries"] = sorted(dump.get("entries", []) + entries, key=lambda entry: entry["time_created_ns"])
    return dump


def join_torchs() -> None:
    as_pickle, as_json = native._dump_fr_trace, native._dump_fr_trace_json  # type: ignore[attr-defined]

    def dump(
        includeCollectives: Any = None, includeStackTraces: Any = None, onlyActive: Any = None, **more: Any
    ) -> Any:
        theirs = as_pickle(includeCollectives, includeStackTraces, onlyActive, **more)
        if includeCollectives is False or not calls:
            return theirs
        return pickle.dumps(_added_to(pickle.loads(theirs), includeStackTraces is not False, onlyActive))

    def dump_json(includeCollectives: Any = None, onlyActive: Any = None, **more: Any) -> Any:
        theirs = as_json(includeCollectives, onlyActive, **more)
        if includeCollectives is False or not calls:
            return theirs
        return json.dumps(_added_to(json.loads(theirs), False, onlyActive)).encode()

    vars(native).update(_dump_fr_trace=dump, _dump_fr_trace_json=dump_json)
