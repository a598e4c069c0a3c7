"""torch tensors on the CPU and on CUDA."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import _C

from crossdock._arrays import Operand
from crossdock._arrays.codes import CODES
from crossdock._native import Array, DType, use_torch

# A tenth of the cost of torch.cuda.current_stream(). Builds without CUDA lack it.
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

_QUANTIZED = (torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4)


class _DTypes(dict[torch.dtype, DType]):
    def __missing__(self, dtype: torch.dtype) -> DType:
        if dtype in _QUANTIZED:
            raise TypeError(f"a {dtype} tensor would lose its scale; pass its int_repr()")
        name = str(dtype).removeprefix("torch.")
        # Not every torch version takes every float8 code, so those go as integers and are viewed afterwards.
        if name in CODES and not name.startswith("float8"):
            _DLPACK[dtype] = CODES[name]
        self[dtype] = DType(name, dtype.itemsize)
        return self[dtype]


_DLPACK: dict[torch.dtype, tuple[int, int]] = {}
DTYPES = _DTypes()

_REAL = [kind for kind in vars(torch).values() if isinstance(kind, torch.dtype) and not kind.is_complex]
use_torch(
    SimpleNamespace(
        classes=(torch.Tensor, torch.nn.Parameter),
        exchange=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        dtypes={dtype: DTYPES[dtype] for dtype in _REAL if dtype not in _QUANTIZED},
        current_stream=current_stream,
    )
)


def describe(x: torch.Tensor) -> Operand:
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError("a sparse or nested tensor cannot be copied as bytes")
    dtype = DTYPES[x.dtype]
    if not x.is_contiguous() or x.is_conj() or x.is_neg():
        x = x.detach().resolve_conj().resolve_neg().contiguous()
    address = x.data_ptr()
    # Where the storage has been freed, the address is only the view's offset, and so a low one.
    if address < 1 << 40 and x.numel() and address <= x.storage_offset() * x.itemsize:
        raise TypeError(f"this {type(x).__name__} on {x.device} has no memory of its own")
    if x.is_cpu:
        return address, x.shape, dtype, -1, 0, x
    if not x.is_cuda:
        raise TypeError(f"tensors on {x.device.type} are not supported")
    gpu = x.get_device()
    return address, x.shape, dtype, gpu, current_stream(gpu), x


def describe_out(x: torch.Tensor) -> Operand:
    operand = describe(x)
    if operand[5] is not x:
        raise ValueError("out is not contiguous")
    return operand


def streams(x: torch.Tensor) -> Any:
    return current_stream


def wrap(array: Array, like: torch.Tensor) -> torch.Tensor:
    return wrap_as(array, like.dtype)


def wrap_plain(array: Array, like: torch.Tensor) -> torch.Tensor:
    return wrap_as(array, getattr(torch, array.dtype[0]))


def allocator(x: torch.Tensor, made: dict[int, Any]) -> Callable[[list[int], str], int]:
    def allocate(shape: list[int], dtype: str) -> int:
        tensor = x.new_empty(shape, dtype=getattr(torch, dtype))
        made[tensor.data_ptr()] = tensor
        return tensor.data_ptr()

    return allocate


def specimen(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(0)


def wrap_as(array: Array, dtype: torch.dtype) -> torch.Tensor:
    if not array.nbytes:
        return torch.empty(array.shape, dtype=dtype, device="cpu" if array.device < 0 else f"cuda:{array.device}")
    code = _DLPACK.get(dtype)
    if code is None:
        return _C._from_dlpack(array.capsule(0, 8 * dtype.itemsize, current_stream)).view(dtype)
    return _C._from_dlpack(array.capsule(code[0], code[1], current_stream))


def place(device: Any) -> tuple[int, int]:
    """The GPU or -1, and the stream, for something that `torch.device` takes."""
    device = torch.device(device)
    if device.type == "cpu":
        return -1, 0
    if device.type != "cuda":
        raise ValueError(f"device {device} is not supported; use cpu or cuda")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no GPU")
    torch.cuda.init()  # type: ignore[no-untyped-call]
    gpu = torch.cuda.current_device() if device.index is None else device.index
    return gpu, torch.cuda.current_stream(gpu).cuda_stream
