"""Makes an array of a received value, for which the receiver has no example."""

import ast
import importlib
import json
import sys
from typing import Any

from crossdock._arrays import ADAPTERS
from crossdock._native import Array


def origin_of(x: Any) -> str:
    """The library of `x`, and for a NumPy array with fields their exact layout."""
    module = ADAPTERS[type(x)].__name__  # type: ignore[attr-defined]
    if module.endswith("torch_tensors"):
        return "torch"
    if module.endswith("dlpack_arrays"):
        return type(x).__module__.partition(".")[0]
    if x.dtype.fields is None:
        return "numpy"
    return f"numpy {json.dumps(repr(sys.modules['numpy'].lib.format.dtype_to_descr(x.dtype)))}"


def place(device: Any, from_gpu: bool) -> tuple[int, int]:
    """The GPU or -1, and the stream, on which a value is to arrive."""
    device = ("cuda" if from_gpu else "cpu") if device is None else device
    if str(device) == "cpu":
        return -1, 0
    if str(device) == "cuda" and "torch" not in sys.modules and "cupy" in sys.modules:
        cuda = sys.modules["cupy"].cuda
        return cuda.runtime.getDevice(), cuda.get_current_stream().ptr
    from crossdock._arrays import torch_tensors

    return torch_tensors.place(device)


def _numpy_dtype(name: str, fields: str) -> Any:
    import numpy as np

    if fields:
        return np.lib.format.descr_to_dtype(ast.literal_eval(json.loads(fields)))
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))


def wrap(array: Array, origin: str) -> Any:
    """The sender's kind of array, or where this process lacks that library, the nearest that it has."""
    from crossdock._arrays import dlpack_arrays, numpy_arrays

    (library, _, fields), (name, size) = origin.partition(" "), array.dtype
    if library in ("cupy", "jaxlib", "jax", "tensorflow") and library in sys.modules:
        if library != "cupy" or array.device >= 0:
            return dlpack_arrays.wrap_for(array, library)
    elif library == "torch" or array.device >= 0:
        try:
            import torch

            from crossdock._arrays import torch_tensors

            dtype = getattr(torch, name)
            if isinstance(dtype, torch.dtype) and torch_tensors.DTYPES[dtype]:
                return torch_tensors.wrap_as(array, dtype)
        except (ImportError, AttributeError):
            pass
    if array.device >= 0:
        return dlpack_arrays.PoolArray(array)
    try:
        dtype = _numpy_dtype(name, fields)
    except (ImportError, AttributeError):
        dtype = None
    # The name came from another process, so it must not make NumPy read these bytes as object pointers.
    if dtype is None or dtype.hasobject or dtype.itemsize != size:
        dtype = _numpy_dtype(f"V{size}", "")
    return numpy_arrays.wrap_as(array, dtype)
