"""Prints the PTX of kernels.cu, compiled by the NVRTC in the nvidia-cuda-nvrtc-cu12 wheel."""

import ctypes
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    libraries = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_nvrtc", "lib")
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))
    source = Path(__file__).with_name("kernels.cu").read_bytes()
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    # Volta is the oldest that has __grid_constant__. Without fused multiply-add, results match the host's.
    options = (ctypes.c_char_p * 3)(b"--gpu-architecture=compute_70", b"--std=c++17", b"--fmad=false")
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    name = "nvrtcGetProgramLog" if failed else "nvrtcGetPTX"
    size = ctypes.c_size_t()
    getattr(nvrtc, f"{name}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, name)(program, text)
    if failed:
        sys.exit(text.value.decode())
    sys.stdout.write(text.value.decode())


if __name__ == "__main__":
    main()
