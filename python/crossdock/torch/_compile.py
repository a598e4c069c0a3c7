"""What torch.compile needs of the backend."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
KindT = TypeVar("KindT")

_libraries: list[torch.library.Library] = []


def untraced(function: FunctionT) -> FunctionT:
    """As `torch.compiler.disable`, which would cost a slow import and a wrapper on each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def untraced_methods(kind: type[KindT]) -> type[KindT]:
    """After a graph break at a collective, the compiler would try each method that torch then calls."""
    for member in vars(kind).values():
        if inspect.isfunction(member):
            untraced(member)
    return kind


def route_all_gather_out(ours: type) -> None:
    """Inductor emits `all_gather_into_tensor_out`, which older versions never pass to a group written in Python."""
    if hasattr(dist.ProcessGroup, "all_gather_single"):
        return
    name = "all_gather_into_tensor_out"
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    _libraries.append(library)

    def route(device: str) -> None:
        original = torch.library.get_kernel(f"_c10d_functional::{name}", device)

        def kernel(keys: Any, tensor: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> Any:
            found: Any = native._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
            if not isinstance(found, ours):
                return original.call_boxed(keys, tensor, size, group, out=out)
            native._register_work(out, found._allgather_base(out, tensor))  # type: ignore[attr-defined]
            return out

        library.impl(name, kernel, device, with_keyset=True)  # type: ignore[no-untyped-call]

    route("CPU")
    route("CUDA")
