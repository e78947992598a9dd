"""The CUDA driver and NVRTC, called as any program calls them."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MAX_DYNAMIC_SHARED_SIZE = 8
NON_BLOCKING = 1
# The values of `CUtensorMapDataType`.
MAP_TYPES = {"fp16": 6, "fp32": 7, "bf16": 9}


class DriverError(Exception):
    """Its argument is the driver's code."""


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if code := getattr(library(), name)(*arguments):
        raise DriverError(code)


def made(name: str, *arguments: Any) -> c_uint64:
    """What a call writes through its first argument."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result


@cache
def nvrtc(name: str) -> str:
    """The PTX of a file in this folder."""
    compiler, program, size = ctypes.CDLL("libnvrtc.so.13"), c_void_p(), c_size_t()
    source = Path(__file__).with_name(name).read_bytes()
    compiler.nvrtcCreateProgram(byref(program), source, name.encode(), 0, None, None)
    failed = compiler.nvrtcCompileProgram(
        program, 2, (c_char_p * 2)(b"-arch=compute_90a", b"--device-int128")
    )
    part = "ProgramLog" if failed else "PTX"
    getattr(compiler, f"nvrtcGet{part}Size")(program, byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(compiler, f"nvrtcGet{part}")(program, text)
    assert not failed, text.value.decode()
    return text.value.decode()


def tensor_map(
    address: c_uint64,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
) -> "ctypes.Array[ctypes.c_char]":
    """Axes are outermost first, as in NumPy, and strides are in bytes. `swizzle` is the driver's code."""
    room = ctypes.create_string_buffer(192)
    result = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    longs, words = c_uint64 * len(shape), c_uint32 * len(shape)
    layout = longs(*shape[::-1]), longs(*strides[-2::-1]), words(*box[::-1]), words(*[1] * len(shape))
    call("cuTensorMapEncodeTiled", result, MAP_TYPES[dtype], len(shape), address, *layout, 0, swizzle, 0, 0)
    return result


class Stream:
    def __init__(self) -> None:
        call("cuInit", 0)
        call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", 0))
        self.handle = made("cuStreamCreate", NON_BLOCKING)

    def allocate(self, size: int) -> c_uint64:
        return made("cuMemAllocAsync", c_size_t(size), self.handle)

    def upload(self, array: Array) -> c_uint64:
        address = self.allocate(array.nbytes)
        call("cuMemcpyHtoDAsync_v2", address, array.tobytes(), c_size_t(array.nbytes), self.handle)
        return address

    def download(self, address: c_uint64, shape: Sequence[int], dtype: Any = np.float32) -> Array:
        array = np.empty(shape, dtype)
        call(
            "cuMemcpyDtoHAsync_v2", c_void_p(array.ctypes.data), address, c_size_t(array.nbytes), self.handle
        )
        return array

    def launch(
        self,
        ptx: str,
        name: str,
        arguments: Sequence[Any],
        blocks: int = 1,
        threads: int = 128,
        shared: int = 0,
        asks_for_shared: bool = True,
    ) -> None:
        function = made("cuModuleGetFunction", made("cuModuleLoadData", ptx.encode()), name.encode())
        if asks_for_shared:
            call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE, shared)
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared, self.handle, pointers, None)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)
