"""Drives the scripted GPU of gpu.c from inside a rank."""

import ctypes
import functools
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from crossdock._arrays import received
from crossdock._arrays.codes import NAMES
from crossdock._native import read_capsule


@functools.cache
def _library():
    here, folder = Path(__file__).parent, tempfile.TemporaryDirectory()
    flags = ["-shared", "-fPIC", "-w", "-O1", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{here}"]
    flags += [f"-I{here.parents[2] / 'agent/cuda/kernels'}", "-o", f"{folder.name}/gpu.so"]
    subprocess.run(["c++", *flags, here / "kernels.cpp", "-xc", here / "gpu.c"], check=True)
    return Path(folder.name, "gpu.so").read_bytes()


def build(folder):
    """Makes the libraries, and returns the environment in which ranks find them."""
    library = folder / "libcuda.so.1"
    library.write_bytes(_library())
    (folder / "libnccl.so.2").symlink_to(library)
    return {"LD_LIBRARY_PATH": str(folder), "SCRIPTED_FOLDER": str(folder)}


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def word(name):
    kind = ctypes.c_size_t if name in ("allocated", "capacity") else ctypes.c_int
    return kind.in_dll(driver(), name)


def script(**values):
    for name, value in values.items():
        word(name).value = value


def without_torch():
    """Has values arrive on the scripted GPU, beside whose NCCL torch cannot be loaded."""
    sys.modules["torch"] = None
    received.place = lambda device, from_gpu: (-1 if device == "cpu" or not from_gpu else 0, 0)


def queued():
    """What has been queued since this was last asked. The default stream is 0, and a side stream 16."""
    text = (ctypes.c_char * 4096).in_dll(driver(), "queued")
    found, text.value = text.value.decode().split(";")[:-1], b""
    return found


def _pointer(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")


class GpuArray:
    """An array on the scripted GPU, int32 for a list. `values` is its memory, which a capsule keeps alive."""

    def __init__(self, values):
        address, values = ctypes.c_void_p(), values if isinstance(values, np.ndarray) else np.array(values, "i4")
        assert driver().cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(values.nbytes)) == 0
        memory = (ctypes.c_char * values.nbytes).from_address(address.value)
        self.freed = weakref.finalize(memory, driver().cuMemFree_v2, address)
        self.values = np.ndarray(values.shape, values.dtype, memory)
        self.values[...] = values
        self.shape = self.values.shape

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None):
        capsule = self.values.__dlpack__()
        # The device's type follows the address of the data.
        ctypes.c_int.from_address(_pointer(capsule) + 8).value = 2
        return capsule


class InSegments(GpuArray):
    """Bytes in several shareable allocations side by side, as torch's expandable segments are."""

    SEGMENT = 2**21

    def __init__(self, count):
        self.start, self.each = ctypes.c_void_p(), ctypes.c_size_t(self.SEGMENT)
        driver().cuMemAddressReserve(ctypes.byref(self.start), ctypes.c_size_t(count * self.SEGMENT))
        self.handles = [self._map(number) for number in range(count)]
        self.values = np.frombuffer((ctypes.c_char * (count * self.SEGMENT)).from_address(self.start.value), "u1")

    def _at(self, number):
        return ctypes.c_void_p(self.start.value + number * self.SEGMENT)

    def _map(self, number):
        handle = ctypes.c_long()
        driver().cuMemCreate(ctypes.byref(handle), self.each)
        assert driver().cuMemMap(self._at(number), self.each, ctypes.c_size_t(0), handle) == 0
        return handle

    def replace(self, number):
        """Puts new memory at an old address."""
        driver().cuMemUnmap(self._at(number), self.each)
        driver().cuMemRelease(self.handles[number])
        self.handles[number] = self._map(number)


class LikeJax(GpuArray):
    __module__ = "jaxlib._jax"

    def __array_namespace__(self):
        return self

    def from_dlpack(self, result):
        return result


class LikeCupy(GpuArray):
    """It can be written, and has a stream that calls follow."""

    __module__ = "cupy"

    def __init__(self, values):
        super().__init__(values)
        cuda = SimpleNamespace(get_current_stream=lambda gpu: SimpleNamespace(ptr=0))
        sys.modules.setdefault("cupy", SimpleNamespace(cuda=cuda, from_dlpack=lambda result: result))


class LikeTensorFlow(GpuArray):
    __module__ = "tensorflow.python.framework.ops"

    def __dlpack__(self, *, stream=None):
        if stream is not None:
            raise RuntimeError("no stream can be given")
        return super().__dlpack__()


def read(result, as_dtype=None):
    """A copy of any array on the scripted GPU, once that has run all that is queued."""
    capsule = result.__dlpack__()
    address, shape, _, dtype, *_ = read_capsule(capsule)
    values = np.empty(shape, as_dtype or NAMES[dtype[:2]])
    driver().cuMemcpyAsync(
        ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(address), ctypes.c_size_t(values.nbytes)
    )
    return values


def values_of(result):
    return read(result).tolist()


class Graph:
    def __init__(self, queue):
        self.handle = ctypes.c_void_p()
        driver().cuStreamBeginCapture_v2()
        try:
            queue()
        finally:
            driver().cuStreamEndCapture(0, ctypes.byref(self.handle))
        weakref.finalize(self, driver().cuGraphExecDestroy, self.handle)

    def replay(self):
        driver().cuGraphLaunch(self.handle)
